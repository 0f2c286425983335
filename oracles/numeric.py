"""The numeric oracle: values, inputs after the call, and gradients."""

from collections.abc import Callable

import torch
from torch import Tensor

from oracles.envelope import Envelope, distance
from oracles.observation import Observation
from oracles.rounding import unit
from oracles.tape import Unjudgeable
from oracles.verdict import PASSED, Kind, Status, Verdict, failure

# More samples only widen the bound, so a pass needs few. An alarm needs enough to have crossed every nearby kink.
SAMPLE_STAGES = (2, 8, 48)
# A bound above this share of the tensor's typical size tells nothing.
BLIND_SHARE = 0.5
DEFAULT_ATOL = 1e-5  # torch.testing's, for float32


def check_numbers(expected: Observation, actual: Observation | None, make_envelope: Callable[[], Envelope]) -> Verdict:
    """Judge `actual` against the float64 reference or, if it is None, judge `expected` itself."""
    numbers = expected.numbers()
    if actual is None:
        suspects = {i: tensor for i, (kind, _, tensor) in enumerate(numbers) if kind is not Kind.MUTATION}
    else:
        pairs = zip(numbers, actual.numbers(), strict=True)
        suspects = {i: got for i, ((_, _, want), (_, _, got)) in enumerate(pairs) if not _nearly_equal(want, got)}
    if not suspects:
        return PASSED
    try:
        envelope = make_envelope()
        if not envelope.finite:
            if actual is None:
                return PASSED
            # 0 * inf in a backward formula depends on how it is written, so such gradients have no right value.
            suspects = {i: got for i, got in suspects.items() if numbers[i][0] is not Kind.GRADIENT}
        comparisons = [
            _Comparison(envelope, i, *numbers[i], got, trust_eager=actual is not None) for i, got in suspects.items()
        ]
        return _judge(envelope, comparisons)
    except Unjudgeable as reason:
        return Verdict(Status.INCONCLUSIVE, detail=f"no float64 reference: {reason}")


def _judge(envelope: Envelope, comparisons: list["_Comparison"]) -> Verdict:
    outside = comparisons
    for samples in SAMPLE_STAGES:
        envelope.sample_until(samples)
        outside = [comparison for comparison in outside if comparison.exceeds()]
        if not outside:
            break
    if outside:
        return outside[0].alarm()
    # One gradient among many is often zero but for noise, so all gradients are weighed together.
    gradients = [comparison for comparison in comparisons if comparison.kind is Kind.GRADIENT]
    for group in [[comparison] for comparison in comparisons if comparison.kind is not Kind.GRADIENT] + [gradients]:
        if 2 * sum(comparison.blind_elements() for comparison in group) > sum(comparison.size for comparison in group):
            return Verdict(Status.INCONCLUSIVE, detail=f"{group[0].label} is too ill-conditioned to judge")
    return PASSED


def _nearly_equal(want: Tensor, got: Tensor) -> bool:
    if torch.equal(want, got):
        return True
    if not (want.is_floating_point() or want.is_complex()):
        return False
    return torch.allclose(got, want, rtol=2 * unit(want.dtype.to_real()), atol=0.0, equal_nan=True)


class _Comparison:
    """One tensor against its float64 reference."""

    def __init__(
        self, envelope: Envelope, position: int, kind: Kind, label: str, want: Tensor, got: Tensor, trust_eager: bool
    ) -> None:
        self.label, self.kind, self.size = label, kind, want.numel()
        self._envelope, self._position, self._trust_eager = envelope, position, trust_eager
        self._want, self._got = (tensor.detach().cpu().double() for tensor in (want, got))
        self._exact = envelope.exact[position]
        if self._exact.shape != self._want.shape:
            raise Unjudgeable("the function does not give the same shapes twice")
        self._error = distance(self._got, self._exact)
        self._eager_error = distance(self._want, self._exact)

    def _bound(self) -> Tensor:
        bound = self._envelope.bound(self._position)
        return bound + 2 * self._eager_error if self._trust_eager else bound

    def exceeds(self) -> bool:
        return bool((self._error > self._bound()).any())

    def blind_elements(self) -> int:
        """How many elements differ from eager while the bound would let them be anything."""
        if not self._trust_eager:
            return 0
        typical = self._exact.nan_to_num(0.0, 0.0, 0.0).abs().mean()
        blind = (self._bound() > BLIND_SHARE * typical) & (distance(self._got, self._want) > 0.05 * typical)
        return int(blind.sum())

    def alarm(self) -> Verdict:
        bound = self._bound()
        wrong = self._error > bound
        worst = int(self._error.masked_fill(~wrong, -1.0).argmax())
        got, want, exact, allowed = (float(t.flatten()[worst]) for t in (self._got, self._want, self._exact, bound))
        index = [int(i) for i in torch.unravel_index(torch.tensor(worst), bound.shape)] if bound.dim() else []
        eager = f"eager gives {want:.9g}, " if self._trust_eager else ""
        detail = (
            f"{self.label} is wrong in {int(wrong.sum())} of {wrong.numel()} elements: at {index} it is {got:.9g}, "
            f"{eager}float64 gives {exact:.9g} (error {abs(got - exact):.3g}; rounding explains {allowed:.3g})"
        )
        # One number for a script to compare with: above all the noise if the fault allows, and always below the fault.
        loosest, fault = float(bound.nan_to_num(0.0, 0.0).max()), abs(got - want if self._trust_eager else got - exact)
        if loosest <= DEFAULT_ATOL and not fault <= 0.05 * max(abs(want), 0.01):
            return failure(self.kind, detail)
        return failure(self.kind, detail, tolerance=min(max(2 * loosest, DEFAULT_ATOL), fault / 2))
