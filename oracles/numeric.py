"""The numeric oracle: values, inputs after the call, and gradients."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from oracles.bounds import Bounds
from oracles.comparison import Comparison
from oracles.envelope import Envelope, effort_for, recorded
from oracles.modes import is_unwritten
from oracles.observation import Observation, Rerun
from oracles.pieces import Sample, computable, hollow, paired
from oracles.rounding import rounding_of, unit
from oracles.shaking import Shaken
from oracles.tape import DRAWS, Place, Step, Tape, Unjudgeable
from oracles.verdict import PASSED, Kind, Status, Verdict

JUDGED_ELEMENTS = 1 << 20
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
# It is given eager's tape, and the positions of the numbers that depend on random ones.
DrawJudge = Callable[[Tape, list[int]], Verdict]


def check_numbers(
    expected: Observation,
    actual: Observation | None,
    rerun: Rerun,
    judge_draws: DrawJudge | None = None,
    keeps_draws: bool = False,
) -> Verdict:
    """Judge `actual` against the reference or, if it is None, judge `expected` itself.

    With `keeps_draws` both sides have drawn the same numbers, which then count as inputs.
    The gradients of both are as large as a model, so they are let go once they are sampled.
    """
    if not (samples := _samples(expected, actual)):
        return PASSED
    for side in (expected, actual or expected):
        side.gradients[:] = map(hollow, side.gradients)
    numbers, got = expected.numbers(), [tensor for _, _, tensor in (actual or expected).numbers()]
    try:
        if actual is None:
            return _judge_eager(numbers, samples, *recorded(rerun, keeps_draws))
        return _Differences(numbers, got, samples, rerun).judge(judge_draws, keeps_draws)
    except Unjudgeable as reason:
        return _doubt(f"no float64 reference: {reason}")


def _samples(expected: Observation, actual: Observation | None) -> dict[int, Sample]:
    """Of the numbers that differ."""
    pairs = enumerate(zip(expected.numbers(), (actual or expected).numbers(), strict=True))
    suspects = {
        i: (want, got if actual else want)
        for i, ((kind, _, want), (_, _, got)) in pairs
        if want.numel() and (not nearly_equal(want, got) if actual else kind is not Kind.MUTATION)
    }
    size = sum(want.numel() for want, _ in suspects.values())
    return {i: Sample(want, got, JUDGED_ELEMENTS / size) for i, (want, got) in suspects.items()}


def _judge_eager(
    numbers: list[tuple[Kind, str, Tensor]], samples: dict[int, Sample], tape: Tape, places: list[Place]
) -> Verdict:
    if not effort_for(tape).widened:
        raise Unjudgeable("its tensors are too large")
    if len(places) != len(numbers):
        raise Unjudgeable("the outputs differ between calls")
    envelope = Envelope(tape, places, samples)
    chosen = tape.depending_on(lambda step: step.chooses or is_unwritten(step.name) or _rounds_a_limit(step))
    known = [i for i in samples if envelope.finite and i not in envelope.unknown and places[i].storage not in chosen]
    verdict = _judge([Comparison(envelope, i, samples[i], *numbers[i], None) for i in known])
    if envelope.finite and envelope.unknown and not verdict.failed:
        raise Unjudgeable(envelope.unknown[min(envelope.unknown)])
    return verdict


class _Differences:
    """Each tensor that differs is judged in the sharpest way that is open to it: exactly, by replays, or by reruns."""

    def __init__(
        self, numbers: list[tuple[Kind, str, Tensor]], got: list[Tensor], samples: dict[int, Sample], rerun: Rerun
    ) -> None:
        self._numbers, self._got, self._samples, self._rerun = numbers, got, samples, rerun

    def judge(self, judge_draws: DrawJudge | None, keeps_draws: bool) -> Verdict:
        try:
            tape, places = recorded(self._rerun, keeps_draws)
        except Unjudgeable:
            shaken = Shaken(self._rerun, self._samples, may_draw=keeps_draws)
            return _judge([self._comparison(shaken, i) for i in self._samples])
        if len(places) != len(self._numbers):
            raise Unjudgeable("the outputs differ between calls")
        if wrong := self._exact_difference(tape, places):
            return wrong
        open_, drawn = tape.depending_on(lambda step: step.is_open), tape.depending_on(_draws)
        left = [i for i in self._samples if places[i].storage in open_ or tape.is_undefined(places[i])]
        verdict = self._within_bounds(tape, places, {i: s for i, s in self._samples.items() if i not in left})
        random = [i for i in left if places[i].storage in drawn] if judge_draws else []
        if judge_draws and random and not verdict.failed and (by_draws := judge_draws(tape, random)) is not PASSED:
            return by_draws
        if not verdict.failed and (undefined := [places[i] for i in left if i not in random]):
            reasons = (step.obstacle for step in tape.steps if step.is_open)
            raise Unjudgeable(tape.obstacle(undefined[0]) or next(reasons))
        return verdict

    def _exact_difference(self, tape: Tape, places: list[Place]) -> Verdict | None:
        """Integers that depend on nothing rounded have one right value, which float64 may not even hold."""
        whole = [i for i in self._samples if not self._got[i].is_floating_point()]
        rounded = tape.depending_on(_may_differ) if whole else set()
        for i in (i for i in whole if places[i].storage not in rounded and not tape.is_undefined(places[i])):
            (kind, label, want), got = self._numbers[i], self._got[i]
            wrong = (want != got).nonzero()
            index, outline = wrong[0].tolist(), f"{label} is wrong in {len(wrong)} of {want.numel()} elements"
            values = f"at {index} it is {got[*index].item()}, eager gives {want[*index].item()}"
            detail = f"{outline}: {values} (nothing in it is rounded)"
            return Verdict(Status.FAILED, kind, detail, beyond_defaults=True, outline=outline)
        return None

    def _within_bounds(self, tape: Tape, places: list[Place], samples: dict[int, Sample]) -> Verdict:
        if not samples:
            return PASSED
        shaken = functools.cache(lambda: Shaken(self._rerun, samples, may_draw=True))
        try:
            envelope = Envelope(tape, places, samples)
        except Unjudgeable:
            return _judge([self._comparison(shaken(), i) for i in samples])

        def comparison(i: int) -> Comparison:
            if i in envelope.unknown:
                own = self._comparison(shaken(), i)
                if i in envelope.out_of_range:
                    own.allow(~self._numbers[i][2].isfinite())
                return own
            own = self._comparison(envelope, i, envelope.finite)
            if ties := tape.ties.get(places[i].storage):
                own.allow(ties.allows(self._got[i], places[i].strides, places[i].offset))
            if ties or own.is_explained():
                return own
            if own.eager_strays():  # the tape has missed a kernel, or it is eager that is wrong
                return self._comparison(shaken(), i)
            if tape.has_gaps:
                self._comparison(shaken(), i).is_explained()
                envelope.add_unseen(shaken(), i)
            return own

        return _judge([comparison(i) for i in samples])

    def _comparison(self, bounds: Bounds, i: int, finite: bool = True) -> Comparison:
        return Comparison(bounds, i, self._samples[i], *self._numbers[i], self._got[i], finite)


def _rounds_a_limit(step: Step) -> bool:
    """Whether it compares with a number that float64 holds more exactly than the operand's dtype does."""
    if step.name not in _COMPARISONS or not (dtype := step.operands[0].dtype).is_floating_point:
        return False
    return any(torch.tensor(arg, dtype=dtype).item() != arg for arg in step.args if isinstance(arg, int | float))


def _draws(step: Step) -> bool:
    return step.is_open and DRAWS in str(step.obstacle)


def _may_differ(step: Step) -> bool:
    rounding, places = rounding_of(step, 0.0), (*step.operands, *step.made)
    rounds = rounding.results and any(place.dtype.is_floating_point or place.dtype.is_complex for place in places)
    return rounds or step.is_open or step.chooses or is_unwritten(step.name)


def _doubt(reason: str) -> Verdict:
    return Verdict(Status.INCONCLUSIVE, detail=reason)


def _judge(comparisons: list[Comparison]) -> Verdict:
    doubts = []
    for comparison in comparisons:
        if not comparison.is_explained():
            if comparison.is_wrong():
                return _alarm(comparison, [other for other in comparisons if other.kind is comparison.kind])
            doubts.append(f"{comparison.label} differs by more than rounding was seen to explain, but not by enough")
    doubts += [
        f"{c.label} depends on a value that may overflow, or is not finite"
        for c in comparisons
        if c.differs_by_overflow()
    ]
    if doubts:
        return _doubt(doubts[0])
    if not (blind := _blind_groups(comparisons, Comparison.blind_elements)):
        return PASSED
    detail = f"{blind[0][0].label} is too ill-conditioned to judge"
    members = [comparison for group in blind for comparison in group]
    strays = _blind_groups(members, lambda c: c.blind_elements() and not c.is_as_close_as_eager() and c.size)
    return Verdict(Status.INCONCLUSIVE, detail=detail, is_noise=not strays)


def _blind_groups(comparisons: list[Comparison], blind: Callable[[Comparison], float]) -> list[list[Comparison]]:
    """One gradient among many is often zero but for noise, so all gradients are weighed together."""
    gradients = [comparison for comparison in comparisons if comparison.kind is Kind.GRADIENT]
    groups = [[comparison] for comparison in comparisons if comparison.kind is not Kind.GRADIENT] + [gradients]
    return [group for group in groups if 2 * sum(map(blind, group)) > sum(comparison.size for comparison in group)]


def _alarm(wrong: Comparison, group: list[Comparison]) -> Verdict:
    """A script compares all tensors of a kind at once, so the default tolerances have to suit the whole `group`."""
    shown = wrong.fails_defaults()
    defaults_do = shown and all(comparison.rounds_within_defaults() for comparison in group)
    tolerance = None if defaults_do else wrong.tolerance()
    return Verdict(
        Status.FAILED,
        wrong.kind,
        f"{wrong.outline()}: {wrong.example()}",
        tolerance,
        beyond_defaults=shown,
        non_finite=wrong.is_right_where_finite(),
        outline=wrong.outline(),
    )


def nearly_equal(want: Tensor, got: Tensor) -> bool:
    rtol = 2 * unit(want.dtype.to_real())
    return all(
        torch.equal(ours, theirs) or (rtol and torch.allclose(theirs, ours, rtol=rtol, atol=0.0, equal_nan=True))
        for ours, theirs in paired(computable(want), computable(got))
    )
