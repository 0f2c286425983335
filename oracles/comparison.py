"""One tensor against its reference and its bound."""

import math

import torch
from torch import Tensor

from oracles.bounds import JUMP_FACTOR, SPREAD_FACTOR, THOROUGH, Bounds
from oracles.pieces import Sample, distance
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
# Many elements that are each within their bounds can be wrong together: from this many, and this share of a value.
DRIFT_ELEMENTS, DRIFT_SHARE = 256, 0.01
# torch.testing's relative and absolute tolerances. Other dtypes must be equal.
DEFAULTS = {
    torch.float16: (1e-3, 1e-5), torch.bfloat16: (1.6e-2, 1e-5),
    torch.float32: (1.3e-6, 1e-5), torch.float64: (1e-7, 1e-7),
}  # fmt: skip


class Comparison:
    """`got` is judged, and eager's own error is allowed for. If `got` is None, eager's `want` is judged itself."""

    def __init__(
        self,
        envelope: Bounds,
        position: int,
        sample: Sample,
        kind: Kind,
        label: str,
        want: Tensor,
        got: Tensor | None,
        finite: bool = True,
    ) -> None:
        """Unless the program is `finite`, 0 * inf in a backward formula gives whatever its way of writing gives."""
        if envelope.shapes[position] != want.shape:
            raise Unjudgeable("the function does not give the same shapes twice")
        self.label, self.kind, self.size = label, kind, want.numel()
        self._envelope, self._position, self._sample = envelope, position, sample
        self._eager, self._candidate = want, got
        self._exact, self._want = envelope.exact[position], sample.want
        self._got = sample.got
        self._error, self._eager_error = distance(self._got, self._exact), distance(self._want, self._exact)
        self._typical = envelope.typical[position]
        self._allowed = torch.zeros_like(self._exact, dtype=torch.bool)
        self._overflowed = self._allowed
        if envelope.may_overflow(position) or (kind is Kind.GRADIENT and not finite):
            self._overflowed = ~(self._got.isfinite() & self._want.isfinite())

    def allow(self, right: Tensor) -> None:
        """These elements are known to be right."""
        self._allowed = self._sample.taken(right).bool()

    def is_explained(self) -> bool:
        """Whether rounding explains every element. The bound is widened for as long as it does not."""
        for _ in self._envelope.widening(self._position):
            if not (self._outside().any() or self._drifts()):
                return True
            if self._is_glaring():
                break
        return False

    def eager_strays(self) -> bool:
        """Whether eager itself is far from the reference, in an element that rounding does not explain."""
        return bool((self._outside() & self._strays(self._envelope.bound(self._position))).any())

    def is_wrong(self) -> bool:
        """Whether what rounding has not explained is beyond doubt."""
        if self._drifts():
            return True
        if self._envelope.effort is not THOROUGH and self._envelope.has_kink(self._position):
            return self._share(self._wrong()) > KINK_SHARE
        return bool(self._wrong().any())

    def differs_by_overflow(self) -> bool:
        other = self._exact if self._candidate is None else self._want
        return bool((self._overflowed & ~self._excused() & (distance(self._got, other) > 0)).any())

    def blind_elements(self) -> float:
        """How many elements differ from eager and the reference, while the bound would let them be anything."""
        loose = (self._bound() > BLIND_SHARE * self._typical) & ~self._excused()
        differs = torch.minimum(distance(self._got, self._want), self._error)
        return self.size * self._share(loose & (differs > 0.05 * self._typical))

    def is_as_close_as_eager(self) -> bool:
        """Whether it typically errs no more than eager does, or than eager's runs with other roundings do."""
        return any(
            self._median(self._error)
            <= max(2 * self._median(self._eager_error), self._median(self._envelope.spread[self._position]))
            < math.inf
            for _ in self._envelope.widening(self._position)
        )

    def outline(self) -> str:
        wrong, indices = self._wrong(), self._sample.indices
        count = f"{int(wrong.sum())} of {self.size} elements"
        if indices is not None:
            count = f"{len(indices[wrong].unique())} of {len(indices.unique())} elements sampled from {self.size}"
        return f"{self.label} is wrong in {count}"

    def example(self) -> str:
        worst, indices = self._worst(), self._sample.indices
        got, want, exact, allowed = (float(t[worst]) for t in (self._got, self._want, self._exact, self._bound()))
        flat, shape = torch.tensor(worst) if indices is None else indices[worst], self._eager.shape
        index = [int(i) for i in torch.unravel_index(flat, shape)] if shape else []
        references = [f"eager gives {want:.9g}"] * (self._candidate is not None)
        references += [f"float64 gives {exact:.9g}"] * self._envelope.effort.widened
        errors = f"error {abs(got - exact):.3g}; rounding explains {allowed:.3g}"
        if self._drifts():
            errors = f"median error {self._median(self._error):.3g}; rounding explains {self._drift_bound():.3g}"
        return f"at {index} it is {got:.9g}, {', '.join(references)} ({errors})"

    def is_right_where_finite(self) -> bool:
        return not bool((self._wrong() & self._want.isfinite()).any())

    def fails_defaults(self) -> bool:
        """Whether torch.testing.assert_close refuses it, against eager or, if eager is on trial, against float64."""
        rtol, atol = DEFAULTS.get(self._eager.dtype, (0.0, 0.0))
        other = self._exact if self._candidate is None else self._want
        return not torch.allclose(self._got, other, rtol, atol, equal_nan=True)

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
        """Eager's own error is allowed for where it is one of rounding."""
        bound = self._envelope.bound(self._position)
        if self._candidate is None or not self._eager.is_floating_point():
            return bound
        return bound + 2 * self._eager_error.masked_fill(self._strays(bound), 0.0)

    def _strays(self, bound: Tensor) -> Tensor:
        size = self._exact.abs().nan_to_num(0.0, 0.0).clamp(min=self._typical)
        return self._eager_error > (GLARING_BOUNDS * bound).clamp(max=BLIND_SHARE * size + bound)

    def _excused(self) -> Tensor:
        """The elements that have one of the values which torch allows."""
        envelope, position = self._envelope, self._position
        choices = JUMP_FACTOR * envelope.choices[position]
        chosen = (choices > 0) & (distance(self._got, self._want) <= choices + envelope.bound(position))
        return self._allowed | envelope.unwritten[position] | chosen

    def _outside(self, bounds: float = 1.0) -> Tensor:
        bound = bounds * self._bound()
        outside = (self._error > bound) & ~(self._overflowed | self._excused())
        return outside if self._candidate is None else outside & (distance(self._got, self._want) > 0)

    def _drifts(self) -> bool:
        if self._candidate is None or self._sample.fair < DRIFT_ELEMENTS or not self._eager.is_floating_point():
            return False
        error = self._median(self._error.masked_fill(self._overflowed | self._excused(), 0.0))
        return error > max(self._drift_bound(), DRIFT_SHARE * self._typical)

    def _drift_bound(self) -> float:
        return self._envelope.drift[self._position] + 2 * self._median(self._eager_error)

    def _median(self, values: Tensor) -> float:
        return float(values[: self._sample.fair].median())

    def _wrong(self) -> Tensor:
        if self._drifts():
            return self._outside() | (self._error > self._drift_bound())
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
