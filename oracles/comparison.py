"""One tensor against its reference and its bound."""

import torch
from torch import Tensor

from oracles.envelope import SPREAD_FACTOR, THOROUGH, Envelope
from oracles.pieces import Sample, computable, distance, paired
from oracles.tape import Unjudgeable
from oracles.verdict import Kind

# A bound above this share of the tensor's typical size tells nothing.
BLIND_SHARE = 0.5
# Without float64 the reference has eager's own error, so only a difference of this share of a value counts.
GROSS_SHARE = 0.02
# Few replays miss some kinks among millions, but not at this share of the elements.
KINK_SHARE = 0.02
# An error of so many bounds, in this share of the elements, needs no more replays.
GLARING_BOUNDS, GLARING_SHARE = 100.0, 0.1
GLARING_REPLAYS = {False: 2, True: 8}  # before that is believed; a small program has few elements to go by
# torch.testing's relative and absolute tolerances. Other dtypes must be equal.
DEFAULTS = {
    torch.float16: (1e-3, 1e-5), torch.bfloat16: (1.6e-2, 1e-5),
    torch.float32: (1.3e-6, 1e-5), torch.float64: (1e-7, 1e-7),
}  # fmt: skip


class Comparison:
    """`got` is judged, and eager's own error is allowed for. If `got` is None, eager's `want` is judged itself."""

    def __init__(
        self,
        envelope: Envelope,
        position: int,
        sample: Sample,
        kind: Kind,
        label: str,
        want: Tensor,
        got: Tensor | None,
    ) -> None:
        if envelope.shapes[position] != want.shape:
            raise Unjudgeable("the function does not give the same shapes twice")
        self.label, self.kind, self.size = label, kind, want.numel()
        self._envelope, self._position, self._sample = envelope, position, sample
        self._eager, self._candidate = want, got
        self._exact, self._want = envelope.exact[position], sample.taken(want)
        self._got = self._want if got is None else sample.taken(got)
        self._error, self._eager_error = distance(self._got, self._exact), distance(self._want, self._exact)
        self._typical = self._exact[: sample.fair].nan_to_num(0.0, 0.0, 0.0).abs().mean()
        self._overflowed = torch.zeros_like(self._exact, dtype=torch.bool)
        if envelope.may_overflow(position):
            self._overflowed = ~(self._got.isfinite() & self._want.isfinite())

    def is_explained(self) -> bool:
        """Whether rounding explains every element. The bound is widened for as long as it does not."""
        for _ in self._envelope.widening(self._position):
            if not self._outside().any():
                return True
            if self._is_glaring():
                break
        return False

    def is_wrong(self) -> bool:
        """Whether what rounding has not explained is beyond doubt."""
        if self._envelope.effort is not THOROUGH and self._envelope.has_kink(self._position):
            return self._share(self._wrong()) > KINK_SHARE
        return bool(self._wrong().any())

    def differs_by_overflow(self) -> bool:
        other = self._exact if self._candidate is None else self._want
        return bool((self._overflowed & (distance(self._got, other) > 0)).any())

    def blind_elements(self) -> float:
        """How many elements differ from eager while the bound would let them be anything."""
        loose, differs = self._bound() > BLIND_SHARE * self._typical, distance(self._got, self._want)
        return self.size * self._share(loose & (differs > 0.05 * self._typical))

    def detail(self) -> str:
        wrong, worst, indices = self._wrong(), self._worst(), self._sample.indices
        got, want, exact, allowed = (float(t[worst]) for t in (self._got, self._want, self._exact, self._bound()))
        flat, shape = torch.tensor(worst) if indices is None else indices[worst], self._eager.shape
        index = [int(i) for i in torch.unravel_index(flat, shape)] if shape else []
        count = f"{int(wrong.sum())} of {self.size} elements"
        if indices is not None:
            count = f"{len(indices[wrong].unique())} of {len(indices.unique())} elements sampled from {self.size}"
        references = [f"eager gives {want:.9g}"] * (self._candidate is not None)
        references += [f"float64 gives {exact:.9g}"] * self._envelope.effort.widened
        return (
            f"{self.label} is wrong in {count}: at {index} it is {got:.9g}, "
            f"{', '.join(references)} (error {abs(got - exact):.3g}; rounding explains {allowed:.3g})"
        )

    def is_right_where_finite(self) -> bool:
        return not bool((self._wrong() & self._want.isfinite()).any())

    def fails_defaults(self) -> bool:
        """Whether torch.testing.assert_close refuses it, against eager or, if eager is on trial, against float64."""
        pairs = (
            [(self._got, self._exact)]
            if self._candidate is None
            else paired(computable(self._candidate), computable(self._eager))
        )
        rtol, atol = DEFAULTS.get(self._eager.dtype, (0.0, 0.0))
        return not all(torch.allclose(got, want, rtol, atol, equal_nan=True) for got, want in pairs)

    def rounds_within_defaults(self) -> bool:
        """Whether a right result would pass them. It may err as much as eager does, and in the other direction."""
        has_own_error = self._candidate is not None and self._envelope.effort.widened
        noise = 2 * self._eager_error if has_own_error else self._envelope.spread[self._position] / 2
        rtol, atol = DEFAULTS.get(self._eager.dtype, (0.0, 0.0))
        return bool((noise <= atol + rtol * self._exact.abs().nan_to_num(0.0, 0.0)).all())

    def tolerance(self) -> float:
        """One number for a script: above all the noise if the fault allows, and always below the fault."""
        worst, loosest = self._worst(), float(self._bound().nan_to_num(0.0, 0.0).max())
        fault = abs(float(self._got[worst] - (self._exact if self._candidate is None else self._want)[worst]))
        return min(max(2 * loosest, DEFAULTS[torch.float32][1]), fault / 2)

    def _bound(self) -> Tensor:
        bound = self._envelope.bound(self._position)
        return bound if self._candidate is None else bound + 2 * self._eager_error

    def _outside(self, bounds: float = 1.0) -> Tensor:
        return (self._error > bounds * self._bound()) & ~self._overflowed

    def _wrong(self) -> Tensor:
        size = self._exact.abs().nan_to_num(0.0, 0.0)
        # A large value without one certain digit is near a pole, where no number of replays finds the worst.
        at_pole = (SPREAD_FACTOR * self._envelope.spread[self._position] > size) & (size > size.median())
        wrong = self._outside() & ~at_pole
        if self._envelope.effort.widened:
            return wrong
        return wrong & (self._error > GROSS_SHARE * size.clamp(min=size[: self._sample.fair].median()))

    def _is_glaring(self) -> bool:
        envelope, position = self._envelope, self._position
        if envelope.replays < GLARING_REPLAYS[envelope.effort is THOROUGH] or envelope.has_kink(position):
            return False
        if envelope.may_overflow(position):
            return False
        return self._share(self._outside(GLARING_BOUNDS) & self._wrong()) > GLARING_SHARE

    def _worst(self) -> int:
        return int(self._error.masked_fill(~self._wrong(), -1.0).argmax())

    def _share(self, marked: Tensor) -> float:
        return int(marked[: self._sample.fair].sum()) / max(self._sample.fair, 1)
