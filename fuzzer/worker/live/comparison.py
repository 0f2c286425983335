"""Gives the verdict on one compiled call: its result and its changes to the program, and later its gradients."""

import contextlib
import itertools
import re
import traceback
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from fuzzer.torch_internals.capturing import eager_state
from fuzzer.torch_internals.capturing.interception import Form
from fuzzer.worker.live.conversation import Conversation
from fuzzer.worker.live.eager_run import EagerRun
from fuzzer.worker.live.effects import RESULT, Effects, Existing, parts_of
from fuzzer.worker.live.holders import ABSENT
from fuzzer.worker.live.snapshot import HeldTensor, Snapshot
from fuzzer.worker.live.storages import storages_of
from oracles import Kind, Status, Verdict
from oracles.differential import describe
from oracles.draws import check_one_draw
from oracles.numeric import check_numbers, nearly_equal
from oracles.observation import Observation
from oracles.structure import check_aliasing, check_strides, check_types
from oracles.tape import Tape
from oracles.verdict import PASSED

# Where torch keeps its own books, which Dynamo keeps in another way.
_TORCHS_BOOKS = re.compile(r"\._\w*hooks\w*|\._opt_called|\._is_full_backward_hook|_warned_|__warningregistry__")


class CallComparison:
    """Eager runs first, at once. Raises Unrepeatable if it cannot.

    A package's results may have other strides, and only a function answers for Python's state.
    Afterwards it is `inexact` if the two differed by more than a last place, and `is_random` if they drew apart.
    `copies` are results that in eager lie in the program's own memory, which matters only if it updates them.
    """

    def __init__(self, snapshot: Snapshot, form: Form, conversation: Conversation) -> None:
        self.snapshot, self._form, self._conversation = snapshot, form, conversation
        self._backward_passes = itertools.count()
        with conversation.live(lambda context: self.eager.error or self.eager.again(context)):
            self.eager = EagerRun(snapshot, conversation)
        self.inexact = self.is_random = False
        self.roots: dict[str, Tensor] = {}
        self.copies: dict[str, Tensor] = {}

    def of_result(self, result: Any, graphs_drew: bool) -> Verdict:
        """After the real call. Eager may differ by asking `is_compiling`, so it gets a second try with the answer."""
        changed, generators = self.snapshot.storages.changed(), eager_state.generator_states()
        verdict = self._compare(result, changed, generators, graphs_drew)
        if verdict.status is not Status.PASSED and self.eager.asked_if_compiling:
            with self.snapshot.revisited():
                other = EagerRun(self.snapshot, self._conversation, as_if_compiling=True)
            if other.error is None:
                self.eager = other
                verdict = self._compare(result, changed, generators, graphs_drew)
            elif self.eager.error is None:
                verdict = _doubt(
                    f"it differs from eager, where `is_compiling` says no: {verdict.outline or verdict.detail}"
                )
        self.eager.effects = Effects()
        return verdict

    def _compare(self, result: Any, changed: set[int], generators: list[Tensor], graphs_drew: bool) -> Verdict:
        if self.eager.error is not None:
            return _without_eager(self.eager.error)
        actual, expected = Effects.read(self.snapshot, result, self.eager.slots, changed), self.eager.effects
        self.roots = actual.roots
        if label := self._holder_of(changed - self.eager.written):
            return _wrong(Kind.MUTATION, f"{label} is changed, and eager leaves it as it is")
        if not self.snapshot.storages.can_restore(changed):
            return _doubt("it changed a weight that eager does not change")
        may_draw_alike = not graphs_drew or eager_state.are_equal(generators, self.eager.generators)
        is_random = self.eager.has_drawn and graphs_drew
        with self.snapshot.revisited():
            if self._exactly(expected, actual):
                # A dispatch mode makes eager take other paths, and Python's own values may vary from run to run.
                plain = self.eager.again(contextlib.nullcontext())
                varying = {label for label, want in expected.values.items() if _differ(want, plain.values.get(label))}
                if wrong := self._exactly(plain, actual, varying):
                    return _doubt(f"it draws random numbers, and {wrong.outline}") if is_random else wrong
                expected = plain
            labels = [k for k, want in expected.values.items() if _is_number(want) and self._counts(k, want)]
            labels = [k for k in labels if _is_number(actual.values.get(k))]
            labels = [
                k
                for k in labels
                if not nearly_equal(*(_numbers(side, [k], expected)[0] for side in (expected, actual)))
            ]
            if not labels:
                self.is_random = is_random and not may_draw_alike
                return PASSED
            self.inexact = True
            verdict = self._numerically(expected, actual, labels, True) if may_draw_alike else None
            if verdict is None or (is_random and verdict.status is not Status.PASSED):
                self.is_random = is_random
                verdict = self._numerically(expected, actual, labels, False)
            return verdict

    def _counts(self, label: str, value: Any) -> bool:
        if isinstance(value, Tensor):
            return True
        return (RESULT in label or self._form is Form.FUNCTION) and not _TORCHS_BOOKS.search(label)

    def _holder_of(self, storages: set[int]) -> str | None:
        tensors = self.snapshot.tensors.values() if storages else ()
        return next((h.label for h in tensors if any(s._cdata in storages for s in storages_of(h.data))), None)

    def _exactly(self, expected: Effects, actual: Effects, ignored: set[str] | None = None) -> Verdict | None:
        for label, want in expected.values.items():
            got, is_result = actual.values.get(label, ABSENT), RESULT in label
            if label in (ignored or ()) or not self._counts(label, want):
                continue
            if isinstance(want, Tensor) and isinstance(got, Tensor):
                if not is_result and not got.dim():  # Dynamo moves an optimizer's step count to the device
                    got = got.to(want.device)
                if wrong := check_types(*(Observation([], [each], [], [label]) for each in (want, got))):
                    return _wrong(wrong.kind or Kind.SHAPE, wrong.detail)
            elif _differ(want, got) and not (_is_number(want) and _is_number(got) and _are_scalars(want, got)):
                kind = Kind.MUTATION if not is_result else Kind.SHAPE if label.startswith("len(") else Kind.VALUES
                return _wrong(kind, f"{label} is not what eager makes it", f"{_shown(got)}, expected {_shown(want)}")
        if lost := [k for k in self.eager.needs_gradient - actual.roots.keys() if k in actual.values and RESULT in k]:
            return _wrong(Kind.GRADIENT, f"{min(lost)} requires no gradient, and in eager it does")
        return self._in_layout(expected, actual) if self._form is not Form.PACKAGE else None

    def _in_layout(self, expected: Effects, actual: Effects) -> Verdict | None:
        labels = [k for k, want in expected.values.items() if RESULT in k and isinstance(want, Tensor)]
        if shared := [label for label in labels if label in actual.shared - expected.shared]:
            return _wrong(Kind.ALIAS, f"{shared[0]} shares memory with an input; in eager it does not")
        copied = (label for label in labels if label in expected.shared - actual.shared)
        self.copies = {label: got for label in copied if isinstance(got := actual.values.get(label), Tensor)}
        labels = [label for label in labels if label not in expected.shared and label in actual.values]
        sides = [Observation([], [side.values[label] for label in labels], [], labels) for side in (expected, actual)]
        wrong = check_aliasing(*sides) or check_strides(*sides)
        return wrong and _wrong(wrong.kind or Kind.ALIAS, wrong.detail)

    def _numerically(self, expected: Effects, actual: Effects, labels: list[str], keeps_draws: bool) -> Verdict:
        labels = sorted(labels, key=lambda label: RESULT not in label)
        results = sum(RESULT in label for label in labels)

        def observed(effects: Effects) -> Observation:
            numbers = _numbers(effects, labels, expected)
            return Observation(numbers[results:], numbers[:results], [], labels)

        def by_draws(tape: Tape, positions: list[int]) -> Verdict:
            def reseeded(seed: int) -> Observation:
                return observed(self.eager.again(contextlib.nullcontext(), seed))

            return check_one_draw(reseeded, observed(actual), tape, positions)

        def rerun(context: AbstractContextManager[Any]) -> Observation:
            return observed(self.eager.again(context))

        return check_numbers(observed(expected), observed(actual), rerun, by_draws, keeps_draws)

    def of_gradients(
        self, upstream: Mapping[str, Tensor], found: Sequence[tuple[HeldTensor, Tensor | None]]
    ) -> Verdict:
        """`upstream` came in through the roots with those labels, and `found` went out to the sources."""
        if not self.snapshot.storages.can_restore(self.snapshot.storages.changed()):
            return _doubt("a weight was changed before its gradient was complete")
        with self.snapshot.revisited():
            sources = [source for source, _ in found]
            conversation = self._conversation.sequel(f"backward {next(self._backward_passes)}")

            def gradients(context: AbstractContextManager[Any]) -> list[Tensor | None]:
                return self.eager.gradients(context, conversation, upstream, sources)

            with conversation.live(gradients):
                sides = _side_by_side(found, gradients(contextlib.nullcontext()))
            if not sides:
                return _doubt("a gradient is of another class of tensor than in eager")
            expected, actual, places = sides
            if wrong := check_types(expected, actual):
                return _wrong(Kind.GRADIENT, wrong.detail)
            if all(map(nearly_equal, expected.gradients, actual.gradients)):
                return PASSED
            self.inexact = True

            def rerun(context: AbstractContextManager[Any]) -> Observation:
                again = gradients(context)
                parts = [
                    like.new_zeros(like.shape) if (gradient := again[i]) is None else parts_of(gradient)[path]
                    for (i, path), like in zip(places, expected.gradients, strict=True)
                ]
                return Observation([], [], parts, expected.labels)

            return check_numbers(expected, actual, rerun, keeps_draws=True)


def _side_by_side(
    found: Sequence[tuple[HeldTensor, Tensor | None]], wanted: Sequence[Tensor | None]
) -> tuple[Observation, Observation, list[tuple[int, str]]] | None:
    """Eager's gradients and the program's, in plain parts, and for each part its source's position and its path."""
    pairs = [(_dense(want, got), _dense(got, want)) for (_, got), want in zip(found, wanted, strict=True)]
    if any(want.keys() != got.keys() for want, got in pairs):
        return None
    places = [(i, path) for i, (want, _) in enumerate(pairs) for path in want]
    labels = [f"the gradient of {found[i][0].label}{path}" for i, path in places]
    expected, actual = (Observation([], [], [pairs[i][side][path] for i, path in places], labels) for side in (0, 1))
    return expected, actual, places


def _dense(gradient: Tensor | None, other: Tensor | None) -> dict[str, Tensor]:
    """No gradient is the same as one of zeros."""
    if gradient is not None:
        return parts_of(gradient)
    return {} if other is None else {path: torch.zeros_like(part) for path, part in parts_of(other).items()}


def _without_eager(error: Exception) -> Verdict:
    """Only a refusal by an operator or by the program's own code shows that the compiled call should not have run."""
    frames = [frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__)]
    is_ours = frames[-1].startswith(("fuzzer.", "oracles.", "torch._")) and frames[-1] != "torch._ops"
    if is_ours or isinstance(error, NotImplementedError | MemoryError | torch.OutOfMemoryError):
        return _doubt(f"eager cannot run it: {describe(error)}")
    return _wrong(Kind.ACCEPTS_INVALID, f"it runs, but eager raises {type(error).__name__}", describe(error))


def _is_number(value: Any) -> bool:
    return isinstance(value, Tensor | float | complex) or (isinstance(value, int) and abs(value) < 1 << 63)


def _are_scalars(*values: Any) -> bool:
    """Whose difference rounding may explain."""
    return not any(isinstance(value, Tensor) for value in values)


def _numbers(effects: Effects, labels: list[str], like: Effects) -> list[Tensor]:
    """Python's floats count as float32, in which a compiler may have computed them."""
    return list(_as_tensors((effects.values[label], like.values[label]) for label in labels))


def _as_tensors(pairs: Any) -> Iterator[Tensor]:
    for value, like in pairs:
        if isinstance(like, Tensor):
            yield value.to(like.device)
        else:
            is_whole = isinstance(like, int) and isinstance(value, int)
            yield torch.tensor(int(value)) if is_whole else torch.tensor(value * 1.0)


def _differ(want: Any, got: Any) -> bool:
    """Tensors are left to the oracles, and so are the digits in a text, which may be those of a rounded number."""
    if isinstance(want, Tensor) or isinstance(got, Tensor):
        return not (isinstance(want, Tensor) and isinstance(got, Tensor))
    if isinstance(want, str) and isinstance(got, str):
        return re.sub(r"\d*\.\d+", "", want) != re.sub(r"\d*\.\d+", "", got)
    return bool(want != got and (want == want or got == got))


def _shown(value: Any) -> str:
    if isinstance(value, Tensor | Existing) or value is ABSENT:
        return "missing" if value is ABSENT else "a tensor" if isinstance(value, Tensor) else "an existing object"
    return repr(value)[:80]


def _wrong(kind: Kind, outline: str, values: str = "") -> Verdict:
    return Verdict(Status.FAILED, kind, f"{outline}: {values}" if values else outline, outline=outline)


def _doubt(reason: str) -> Verdict:
    return Verdict(Status.INCONCLUSIVE, detail=reason)
