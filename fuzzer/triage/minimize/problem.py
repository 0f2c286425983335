"""What reduction passes work on: the best case so far, and a way to try simpler ones."""

import hashlib
import itertools
import math
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import msgspec

from fuzzer.model import edits, files
from fuzzer.model.case import Case, Data, Fill
from fuzzer.model.errors import InputError
from fuzzer.model.operators import is_stand_in, mutates
from fuzzer.model.outcomes import Values
from fuzzer.model.traits import dtypes_of

T = TypeVar("T")
# Spellings and operators that a plainer one can often stand in for.
PLAINER_OPERATORS = {
    **dict.fromkeys(("F.gelu", "F.silu", "torch.tanh", "torch.sigmoid", "F.relu", "Tensor.relu"), "torch.relu"),
    **{
        f"Tensor.{name}": f"torch.{name}"
        for name in ("tanh", "sigmoid", "addmm", "split", "unbind", "add", "sub", "div")
    },
    **dict.fromkeys(("torch.mm", "Tensor.mm", "torch.matmul", "torch.bmm"), "operator.matmul"),
    **{
        "Tensor.mul": "operator.mul",
        "torch.concat": "torch.cat",
        "operator.iadd": "Tensor.add_",
        "torch.stack": "torch.cat",
    },
}


class OutOfTime(Exception):
    """The budget for this minimization has ended."""


def complexity(case: Case) -> tuple[Any, ...]:
    """The order in which cases are simpler. Every accepted step descends in it, so shrinking ends."""
    layouts = [spec.layout for spec in case.inputs] + [v for call in case.later_calls for v in call.values()]
    dtypes = dtypes_of(case)
    oddities = (
        sum(map(bool, (case.training, case.autocast, case.dynamic, case.tf32, case.device != "cpu")))
        + len(case.later_calls)
        + len(case.numbers)
        + case.ranks
        + len(case.extra_passes)
        + sum(len(node.kwargs) + len(node.scopes) + mutates(node) + ("axis" in node.kwargs) for node in case.nodes)
        + sum(bool(layout.offset) + bool(layout.strides) + (0 in layout.shape) for layout in layouts)
        + sum(
            bool(spec.base) + spec.parameter + spec.requires_grad + bool(spec.data.poison) + len(spec.dynamic_dims)
            for spec in case.inputs
        )
        + sum((spec.data != Data()) + (spec.data.fill is Fill.CAPTURED) for spec in case.inputs)
    )
    encoded = msgspec.json.encode(case)
    return (
        len(case.nodes),
        -sum(map(is_stand_in, case.nodes)),
        len(dtypes),
        sum(spec.dtype != "float32" for spec in case.inputs),
        dtypes != {"float32"},
        oddities,
        sum(len(list(node.refs())) for node in case.nodes) + len(case.outputs),
        sum(len(layout.shape) for layout in layouts),
        sum(math.prod(layout.shape) for layout in layouts),
        sum(2 * (node.op in PLAINER_OPERATORS) + node.op.startswith("Tensor.") for node in case.nodes),
        len(encoded),
        encoded,
    )


class Problem:
    """`shows_fault` says whether a case still has the fault. Up to `width` candidates are tried at once."""

    def __init__(
        self,
        case: Case,
        shows_fault: Callable[[Case], bool],
        describe: Callable[[Case], Values],
        width: int = 1,
        seconds: float = math.inf,
        on_progress: Callable[[Case], None] = lambda case: None,
    ) -> None:
        self.case = case
        self._shows_fault, self._describe, self._width, self._on_progress = shows_fault, describe, width, on_progress
        self._deadline = time.monotonic() + seconds
        self._complexity = complexity(case)
        self._tried: set[bytes] = set()
        self._values: Values | None = None

    @property
    def values(self) -> Values:
        """What each tensor of the current case is."""
        if self._values is None:
            self._values = self._describe(self.case)
        return self._values

    def first(self, candidates: Iterable[Case | None]) -> int | None:
        """Adopt the first candidate that is simpler and has the fault, and give its position."""
        fresh = ((i, found) for i, candidate in enumerate(candidates) if (found := self._untried(candidate)))
        while batch := list(itertools.islice(fresh, self._width)):
            if time.monotonic() > self._deadline:
                raise OutOfTime
            cases = [case for _, (case, _) in batch]
            if len(batch) == 1:
                answers = [self._shows_fault(cases[0])]
            else:
                with ThreadPoolExecutor(len(batch)) as threads:
                    answers = list(threads.map(self._shows_fault, cases))
            self._tried.update(_digest(rank) for (_, (_, rank)), good in zip(batch, answers, strict=True) if not good)
            if any(answers):
                position, (self.case, self._complexity) = batch[answers.index(True)]
                self._values = None
                self._on_progress(self.case)
                return position
        return None

    def exhaust(self, candidates: Callable[[], Iterable[Case | None]]) -> None:
        """Adopt candidates, asking for new ones after each success, until none is left."""
        while self.first(candidates()) is not None:
            pass

    def in_chunks(self, items: Callable[[], Sequence[T]], *edits: Callable[[set[T]], Case | None]) -> None:
        """Delta debugging: apply each edit to all of `items`, then to halves, and so on down to single ones."""
        size = len(items())
        while size:
            end = len(items())
            while end > 0:
                current = items()
                ends = range(min(end, len(current)), 0, -size)
                chunks = (set(current[max(stop - size, 0) : stop]) for stop in ends)
                position = self.first(edit(chunk) for chunk in chunks for edit in edits)
                end = 0 if position is None else ends[position // len(edits)] - size
            size = min(size // 2, len(items()))

    def _untried(self, candidate: Case | None) -> tuple[Case, tuple[Any, ...]] | None:
        if candidate is None or candidate == self.case:
            return None
        candidate = edits.pruned(candidate)
        if not candidate.nodes or not (candidate.outputs or any(map(mutates, candidate.nodes))):
            return None
        try:
            files.check_inputs(candidate)
        except InputError:  # a reduction guesses at sizes
            return None
        rank = complexity(candidate)
        return (candidate, rank) if rank < self._complexity and _digest(rank) not in self._tried else None


def _digest(rank: tuple[Any, ...]) -> bytes:
    return hashlib.blake2b(rank[-1], digest_size=12).digest()
