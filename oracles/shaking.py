"""A bound on rounding error that needs no replay: eager itself runs again, with each call's operands jittered.

It is coarser than the envelope, but it also follows values through Python, through kernels that no tape sees, and
through complex numbers. The same runs make other choices wherever torch's manual leaves one.
"""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from oracles import choices
from oracles.bounds import EFFORTS, Bounds
from oracles.modes import PlainCalls, draws, is_unwritten, name_of, written_by
from oracles.observation import Rerun
from oracles.pieces import Sample, distance
from oracles.replay import Noise, jitter
from oracles.rounding import rounds_operands, unit
from oracles.tape import DRAWS, Unjudgeable

VARIANTS = 6
# A kernel that is not seen gets no jitter, so each element is allowed this many roundings of the typical one.
UNSEEN_ROUNDINGS = 8


class Shaken(Bounds):
    """Its reference is eager's own result. Unless it `may_draw`, a function that draws random numbers is refused."""

    def __init__(self, rerun: Rerun, samples: Mapping[int, Sample], may_draw: bool) -> None:
        self._rerun, self._samples, self._may_draw, self._noise = rerun, samples, may_draw, Noise()
        self.shapes: list[tuple[int, ...]] = []
        self._dtypes: list[torch.dtype] = []
        exact = self._values(first := Varying(filler=1))
        super().__init__(EFFORTS[-1], samples, exact, dict(enumerate(self._dtypes)))
        self.narrowest = first.narrowest
        for filler in (0, math.nan) if first.has_filled else ():
            for i, value in self._values(Varying(filler)).items():
                self.unwritten[i] = self.unwritten[i] | (distance(value, exact[i]) > 0)
        for variant in range(VARIANTS) if first.has_chosen else ():
            self.widen(self.choices, self._values(Varying(1, variant=variant)))

    def has_kink(self, position: int) -> bool:
        return self.narrowest > 0

    def widening(self, position: int) -> Iterator[None]:
        for count in self.effort.stages:
            while self.replays < count:
                self.widen(self.spread, self._values(Varying(1, noise=self._noise)))
                self.replays += 1
            yield

    def bound(self, position: int) -> Tensor:
        unseen = UNSEEN_ROUNDINGS * unit(self._dtypes[position]) * self.typical[position]
        return super().bound(position) + unseen

    def _values(self, mode: "Varying") -> dict[int, Tensor]:
        try:
            numbers = [tensor for _, _, tensor in self._rerun(mode).numbers()]
        except Exception as error:
            raise Unjudgeable(f"it cannot be run with jitter: {str(error).partition(chr(10))[0]}") from error
        if mode.has_drawn and not self._may_draw:
            raise Unjudgeable(f"it {DRAWS}")
        shapes = [tuple(tensor.shape) for tensor in numbers]
        if self.shapes and shapes != self.shapes:
            raise Unjudgeable("the function does not give the same shapes twice")
        self.shapes, self._dtypes = shapes, [tensor.dtype for tensor in numbers]
        return {i: sample.taken(numbers[i]) for i, sample in self._samples.items()}


class Varying(PlainCalls):
    """Fresh memory holds `filler`. With `noise` calls are jittered, and with a `variant` they choose as that does."""

    def __init__(self, filler: float, noise: Noise | None = None, variant: int | None = None) -> None:
        super().__init__()
        self._filler, self._noise, self._variant = filler, noise, variant
        self.has_filled = self.has_chosen = self.has_drawn = False
        self.narrowest = 0.0

    def call(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        name, written = name_of(op), written_by(op, args, kwargs)
        self.has_drawn |= draws(op, args, kwargs)
        rounds = rounds_operands(name, kwargs) and not (op.is_view or torch.Tag.inplace_view in op.tags)
        if rounds and self._noise:
            args = tree_map_only(Tensor, lambda x: x if any(x is w for w in written) else self._jittered(x), args)
        result = op(*args, **kwargs)
        for tensor in tree_leaves(result) if rounds else ():
            if isinstance(tensor, Tensor):
                self.narrowest = max(self.narrowest, unit(tensor.dtype.to_real()))
        if is_unwritten(name) and result.layout is torch.strided:
            holds_nan = result.is_floating_point() or result.is_complex()
            result.fill_(self._filler if holds_nan or not math.isnan(self._filler) else 127)
            self.has_filled = True
        if op.namespace == "aten" and choices.has_choice(name, given := choices.arguments(op, args, kwargs), result):
            self.has_chosen = True
            if self._variant is not None:
                choices.choose_again(name, given, result, self._variant)
        return result

    def _jittered(self, tensor: Tensor) -> Tensor:
        assert self._noise
        if tensor.layout is not torch.strided or tensor.itemsize == 1 or not (size := unit(tensor.dtype.to_real())):
            return tensor
        copy = tensor.resolve_conj().clone()
        jitter(torch.view_as_real(copy) if copy.is_complex() else copy, self._noise, size, None)
        return copy
