"""Runs a case's interpreted kernels in other ways that a GPU might, and names what its result depends on.

Whether a result is wrong is always the oracles' verdict against eager, so rounding and open results raise no alarm.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from torch import Tensor

from fuzzer.model.case import Case
from fuzzer.model.outcomes import Failure, InKernel, KernelLine
from fuzzer.torch_internals.interpreting.conditions import SMALL, Conditions, Run, under
from fuzzer.torch_internals.running import program
from oracles import Kind, Status, Verdict
from oracles.numeric import nearly_equal
from oracles.observation import observe
from oracles.verdict import NUMERIC

# It is a finite number in every floating-point type, and not zero, which a sum or a padding would hide.
OTHER_FILL = 0x3C


class Dependence(NamedTuple):
    kind: Kind
    seen: InKernel

    def of(self, failure: Failure) -> Failure:
        what = {
            Kind.UNWRITTEN: "memory that nothing wrote reaches a result",
            Kind.RACE: "the result depends on the order of the blocks",
            Kind.BLOCK_SIZE: "the result depends on the block size",
        }[self.kind]
        sizes = ", ".join(f"{name}={size}" for name, size in self.seen.blocks.items())
        detail = f"{what}{f' (with {sizes})' * bool(sizes)}: {self.seen.place}; {failure.detail}"
        seen = dataclasses.replace(self.seen, shown_as=failure.kind)
        return dataclasses.replace(failure, kind=self.kind, detail=detail, in_kernel=seen)


class _Seen(NamedTuple):
    """`results` are those of the calls before the first that raised."""

    run: Run
    results: list[Tensor]

    def is_like(self, other: "_Seen") -> bool:
        if len(self.results) != len(other.results):
            return False
        pairs = zip(self.results, other.results, strict=True)
        return all(ours.shape == theirs.shape and nearly_equal(ours, theirs) for ours, theirs in pairs)


class KernelChecks:
    """`compare` judges a case against eager, and gives the verdict and the number of the call that failed."""

    def __init__(
        self, case: Case, compiled: Callable[..., Any], compare: Callable[[Case], tuple[Verdict, int]]
    ) -> None:
        self._case, self._compiled, self._compare = case, compiled, compare
        self._seen = functools.cache(self._run)

    def failure(self) -> tuple[Verdict, int, Conditions] | None:
        """For a case that is right as it usually runs. An error is given as it is, a gap's too."""
        usual = self._seen(Conditions())
        for conditions in self._others():
            if not self._seen(conditions).is_like(usual):
                verdict, call = self._judged(conditions)
                if verdict.failed:
                    return verdict, call, conditions
        return None

    def dependence(self, wrong: Conditions) -> Dependence | None:
        """For conditions under which the numbers are wrong."""
        seen = self._seen(wrong)
        refilled = dataclasses.replace(wrong, fill=OTHER_FILL if wrong.fill != OTHER_FILL else Conditions().fill)
        if not self._seen(refilled).is_like(seen):
            first, second = (self._run(each, seeks_unwritten=True).run.unwritten for each in (wrong, refilled))
            if place := next((place for place in first if place in second), None):
                return Dependence(Kind.UNWRITTEN, InKernel(place, self._blocks(seen, place), fill=wrong.fill))
        for place in seen.run.conflicts:
            alone = dataclasses.replace(wrong, only=place.kernel)
            orders = [self._seen(dataclasses.replace(alone, backwards=backwards)) for backwards in (False, True)]
            if not orders[0].is_like(orders[1]):
                return Dependence(Kind.RACE, InKernel(place, self._blocks(seen, place), wrong.backwards))
        return self._on_block_size(wrong)

    def _on_block_size(self, wrong: Conditions) -> Dependence | None:
        """The kernel whose blocks alone turn the verdict."""
        usual = self._seen(Conditions())
        for other in [wrong] if wrong.config else self._resizings():
            for name, (place, blocks) in self._seen(other).run.blocks.items():
                alone, usual_blocks = Conditions(config=other.config, only=name), self._blocks(usual, place)
                if blocks != usual_blocks and not self._seen(alone).is_like(usual):
                    verdict = self._judged(alone)[0]
                    if verdict.kind in NUMERIC if wrong.config else verdict.status is Status.PASSED:
                        return Dependence(Kind.BLOCK_SIZE, InKernel(place, blocks if wrong.config else usual_blocks))
        return None

    def _others(self) -> Iterator[Conditions]:
        """Another fill or order is tried only where a load or a store was seen that it could matter to."""
        for conditions in (Conditions(), *self._resizings()):
            yield conditions
            run = self._seen(conditions).run
            if run.unwritten:
                yield dataclasses.replace(conditions, fill=OTHER_FILL)
            if run.conflicts:
                yield dataclasses.replace(conditions, backwards=True)

    def _resizings(self) -> list[Conditions]:
        return [Conditions(config=config) for config in (SMALL, *range(1, self._seen(Conditions()).run.configs))]

    def _blocks(self, seen: _Seen, place: KernelLine) -> dict[str, int]:
        return seen.run.blocks.get(place.kernel, (place, {}))[1]

    def _judged(self, conditions: Conditions) -> tuple[Verdict, int]:
        with under(Run(conditions)):
            return self._compare(self._case)

    def _run(self, conditions: Conditions, seeks_unwritten: bool = False) -> _Seen:
        case, results = self._case, []
        with under(Run(conditions, seeks_unwritten)) as run:
            for call in range(len(case.later_calls) + 1):
                try:
                    seen = observe(self._compiled, program.input_maker(case, call)(), case.training)
                except Exception:
                    break
                results += [tensor.detach() for _, _, tensor in seen.numbers()]
        return _Seen(run, results)
