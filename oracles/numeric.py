"""The numeric oracle: values, inputs after the call, and gradients."""

from collections.abc import Callable, Iterator, Mapping

import torch
from torch import Tensor

from oracles.comparison import Comparison
from oracles.envelope import Envelope
from oracles.observation import Observation
from oracles.pieces import Sample, computable, paired
from oracles.rounding import unit
from oracles.tape import DRAWS, Unjudgeable
from oracles.verdict import PASSED, Kind, Status, Verdict

JUDGED_ELEMENTS = 1 << 20


def check_numbers(
    expected: Observation,
    actual: Observation | None,
    make_envelope: Callable[[Mapping[int, Sample]], Envelope],
    judge_draws: Callable[[list[int]], Verdict] | None = None,
) -> Verdict:
    """Judge `actual` against the reference or, if it is None, judge `expected` itself.

    `judge_draws` is given the positions of the numbers that depend on random ones.
    """
    numbers, got = expected.numbers(), [tensor for _, _, tensor in (actual or expected).numbers()]
    suspects = {
        i: want
        for i, (kind, _, want) in enumerate(numbers)
        if want.numel() and (not _nearly_equal(want, got[i]) if actual else kind is not Kind.MUTATION)
    }
    if not suspects:
        return PASSED
    share = JUDGED_ELEMENTS / sum(want.numel() for want in suspects.values())
    samples = {i: Sample.of(want, got[i], share) for i, want in suspects.items()}
    try:
        envelope = make_envelope(samples)
        if actual is None and not envelope.effort.widened:
            raise Unjudgeable("its tensors are too large")
        if not envelope.finite:
            # 0 * inf in a backward formula depends on how it is written, so such gradients have no right value.
            samples = {i: sample for i, sample in samples.items() if actual and numbers[i][0] is not Kind.GRADIENT}
        comparisons = [
            Comparison(envelope, i, sample, *numbers[i], got[i] if actual else None)
            for i, sample in samples.items()
            if i not in envelope.unknown
        ]
        verdict = _judge(comparisons)
        unknown = samples.keys() & envelope.unknown.keys()
        drawn = [i for i in unknown if DRAWS in envelope.unknown[i] and envelope.effort.widened]  # 64 runs are dear
        if judge_draws and drawn and not verdict.failed:
            by_draws = judge_draws(sorted(drawn))
            verdict, unknown = verdict if by_draws is PASSED else by_draws, unknown.difference(drawn)
        if not verdict.failed and unknown:
            raise Unjudgeable(envelope.unknown[min(unknown)])
        return verdict
    except Unjudgeable as reason:
        return Verdict(Status.INCONCLUSIVE, detail=f"no float64 reference: {reason}")


def _judge(comparisons: list[Comparison]) -> Verdict:
    doubts = []
    for comparison in comparisons:
        if not comparison.is_explained():
            if comparison.is_wrong():
                return _alarm(comparison, [other for other in comparisons if other.kind is comparison.kind])
            doubts.append(f"{comparison.label} differs by more than rounding was seen to explain, but not by enough")
    doubt = next(iter(doubts), None) or next(_blind_spots(comparisons), None)
    return Verdict(Status.INCONCLUSIVE, detail=doubt) if doubt else PASSED


def _blind_spots(comparisons: list[Comparison]) -> Iterator[str]:
    yield from (f"{c.label} depends on a value that may overflow" for c in comparisons if c.differs_by_overflow())
    # One gradient among many is often zero but for noise, so all gradients are weighed together.
    gradients = [comparison for comparison in comparisons if comparison.kind is Kind.GRADIENT]
    for group in [[comparison] for comparison in comparisons if comparison.kind is not Kind.GRADIENT] + [gradients]:
        if 2 * sum(comparison.blind_elements() for comparison in group) > sum(comparison.size for comparison in group):
            yield f"{group[0].label} is too ill-conditioned to judge"


def _alarm(wrong: Comparison, group: list[Comparison]) -> Verdict:
    """A script compares all tensors of a kind at once, so the default tolerances have to suit the whole `group`."""
    shown = wrong.fails_defaults()
    defaults_do = shown and all(comparison.rounds_within_defaults() for comparison in group)
    tolerance = None if defaults_do else wrong.tolerance()
    non_finite = wrong.is_right_where_finite()
    return Verdict(Status.FAILED, wrong.kind, wrong.detail(), tolerance, beyond_defaults=shown, non_finite=non_finite)


def _nearly_equal(want: Tensor, got: Tensor) -> bool:
    rtol = 2 * unit(want.dtype.to_real())
    return all(
        torch.equal(ours, theirs) or (rtol and torch.allclose(theirs, ours, rtol=rtol, atol=0.0, equal_nan=True))
        for ours, theirs in paired(computable(want), computable(got))
    )
