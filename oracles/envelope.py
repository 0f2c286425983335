"""A per-element bound on rounding error: how far a float64 replay moves when every step is jittered."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from oracles.observation import Function, observe
from oracles.rounding import Rounding, rounding_of, unit
from oracles.tape import Place, Step, Tape, Unjudgeable, flatten

SPREAD_FACTOR = 4.0
# A rewrite may reorder a sum, so float16 values this close to the largest one might overflow on one side only.
HALF_HEADROOM = 8.0


class Envelope:
    """`exact` is the float64 value of each of the observation's numbers, and `spread` how far samples strayed from it.

    An infinite spread marks an element that rounding, or an infinity on the way, can turn into anything.
    """

    def __init__(self, function: Function, args: Sequence[Any], gradients: bool) -> None:
        self._tape = Tape()
        # The fused attention kernels of a GPU have no float64 form.
        with sdpa_kernel(SDPBackend.MATH), self._tape:
            seen = observe(function, args, gradients)
        self._places = [self._tape.place(tensor) for _, _, tensor in seen.numbers()]
        if self._tape.obstacle:
            raise Unjudgeable(self._tape.obstacle)
        self._roundings = [rounding_of(step) for step in self._tape.steps]
        self._generator = torch.Generator().manual_seed(0)
        self.samples = 0
        first = _Replay(self._tape, None, None)
        self.exact = self._run(first)
        self.finite = first.finite
        self.spread = [torch.zeros_like(value) for value in self.exact]

    def sample_until(self, count: int) -> None:
        while self.samples < count:
            # Two samples stand other values in for infinities, which marks every element that depends on one.
            stand_in = {0: math.nan, 1: 1.0}.get(self.samples) if not self.finite else None
            values = self._run(_Replay(self._tape, self._generator, stand_in))
            self.spread = [
                torch.maximum(spread, distance(value, exact))
                for spread, value, exact in zip(self.spread, values, self.exact, strict=True)
            ]
            self.samples += 1

    def bound(self, position: int) -> Tensor:
        dtype = self._places[position].dtype
        size = self.exact[position].abs().nan_to_num(0.0, 0.0)
        return SPREAD_FACTOR * self.spread[position] + 2 * (unit(dtype) * size + _underflow(dtype))

    def _run(self, replay: "_Replay") -> list[Tensor]:
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            for step, rounding in zip(self._tape.steps, self._roundings, strict=True):
                replay.run(step, rounding)
            return [replay.view(place).double() for place in self._places]


def distance(a: Tensor, b: Tensor) -> Tensor:
    """|a - b|, which is 0 between equal non-finite values and infinite between unequal ones."""
    same = (a == b) | (a.isnan() & b.isnan())
    return (a - b).abs().nan_to_num(math.inf, math.inf).masked_fill(same, 0.0)


def _underflow(dtype: torch.dtype) -> float:
    """The absolute error near zero. Kernels may flush denormals, except float16's, which are normal in float32."""
    if not dtype.is_floating_point:
        return 0.0
    info = torch.finfo(dtype)
    return info.tiny * (info.eps if dtype is torch.float16 else 1.0)


def _widened(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype.is_floating_point else dtype


class _Replay:
    """One float64 run of a tape on the CPU: exact without a generator, jittered with one."""

    def __init__(self, tape: Tape, generator: torch.Generator | None, stand_in: float | None) -> None:
        self._sizes = tape.sizes
        self._storages = {key: data.to(_widened(data.dtype), copy=True) for key, data in tape.initial.items()}
        self._generator = generator
        self._stand_in = stand_in
        self.finite = generator is not None or all(bool(data.isfinite().all()) for data in self._storages.values())

    def view(self, place: Place) -> Tensor:
        if place.storage not in self._storages:
            self._storages[place.storage] = torch.zeros(self._sizes[place.storage], dtype=_widened(place.dtype))
        return self._storages[place.storage].as_strided(place.shape, place.strides, place.offset)

    def run(self, step: Step, rounding: Rounding) -> None:
        name = step.op.__name__
        if "empty" in name:
            return
        args = self._operand(step.args, step, rounding)
        kwargs = {key: self._operand(value, step, rounding) for key, value in step.kwargs.items()}
        if "mm" in name and kwargs.get("alpha") == 0 and not all(matrix.isfinite().all() for matrix in args[1:3]):
            raise Unjudgeable("whether alpha=0 passes a NaN on is up to the BLAS library")
        try:
            if name.startswith("nan_to_num"):
                args = _with_limits_of(step.args[0].dtype, args)
            results = flatten(step.op(*args, **kwargs))
        except (RuntimeError, IndexError) as error:
            raise Unjudgeable(f"{step.op} has no float64 form here: {error}") from error
        if rounding.centres and self._generator is not None and results[0] is not None and results[0].numel():
            results[0] = results[0] + self._noise(results[0], rounding.centres) * _centred_size(step, args, results)
        made = [] if step.written else zip(step.results, results, strict=True)
        for place, value in [*made, *((place, self.view(place)) for place in step.written)]:
            if place is None or value is None:
                continue
            if value.shape != place.shape:
                raise Unjudgeable(f"the shape that {step.op} returns depends on the data or the device")
            if place.dtype.is_floating_point and rounding.results and value.numel():
                value = self._rounded(value, place.dtype, rounding, args)
            self.view(place).copy_(value)

    def _operand(self, arg: Any, step: Step, rounding: Rounding) -> Any:
        if isinstance(arg, list):
            return [self._operand(item, step, rounding) for item in arg]
        if isinstance(arg, torch.dtype):
            return _widened(arg)
        if isinstance(arg, torch.device):
            return torch.device("cpu")
        if not isinstance(arg, Place):
            return arg
        value = self.view(arg)
        if arg in step.written or not arg.dtype.is_floating_point:
            return value
        if self._stand_in is not None and not rounding.strict:
            value = value.masked_fill(value.isinf(), self._stand_in)
        if self._generator is not None and rounding.operands:
            return self._noise(value, rounding.operands).add_(1).mul_(value)
        return value.clone() if arg.offset else value

    def _rounded(self, value: Tensor, dtype: torch.dtype, rounding: Rounding, args: list[Any]) -> Tensor:
        if self._generator is None:
            self._check_range(value, dtype)
            return value
        floor: Tensor | float = _underflow(dtype) + rounding.absolute
        if rounding.gated:
            floor = _gated_size(args, value) * rounding.absolute + _underflow(dtype)
        size = value.abs().nan_to_num_(0.0, 0.0)
        return self._noise(value, 1.0).mul_(size.mul_(unit(dtype)).add_(floor)).add_(value)

    def _check_range(self, value: Tensor, dtype: torch.dtype) -> None:
        largest = float(value.abs().max())
        if not math.isfinite(largest):
            self.finite = False
            largest = float(value.abs().nan_to_num(0.0, 0.0).max())
        if largest * (HALF_HEADROOM if dtype is torch.float16 else 1.0) > torch.finfo(dtype).max:
            raise Unjudgeable(f"an intermediate value is at or past the range of {dtype}")

    def _noise(self, like: Tensor, size: float) -> Tensor:
        return torch.empty(like.shape, dtype=torch.float64).uniform_(-size, size, generator=self._generator)


def _gated_size(args: list[Any], result: Tensor) -> Tensor:
    """The size of what a gate multiplies: the first operand or, in glu's backward, the product of two."""
    sizes: list[Tensor] = [arg.abs().nan_to_num(0.0, 0.0) for arg in args[:2] if isinstance(arg, Tensor)]
    return sizes[0] if sizes[0].shape == result.shape or len(sizes) == 1 else sizes[0].max() * sizes[1].max()


def _centred_size(step: Step, args: list[Any], results: list[Tensor]) -> Tensor:
    """The size of what a normalization subtracts: the mean or, in backward, the mean gradient.

    Rounding it shifts a whole row, which no change of the operands can imitate.
    """
    named = dict(zip((argument.name for argument in step.op._schema.arguments), args, strict=False))
    if "grad_out" in named:
        subtracted, scale = named["grad_out"].abs().max(), named.get("rstd", named.get("save_invstd"))
    else:
        subtracted, scale = results[1:3]
    if scale is None or not scale.numel():  # batch normalization with running statistics subtracts an operand
        return torch.zeros(())
    size: Tensor = (subtracted * scale).abs().nan_to_num(0.0, 0.0)
    if named.get("weight") is not None:
        size = size * named["weight"].abs().nan_to_num(0.0, 0.0).max()
    return size if size.dim() == results[0].dim() and "layer" in step.op.__name__ else size.max()


def _with_limits_of(dtype: torch.dtype, args: list[Any]) -> list[Any]:
    """The arguments of nan_to_num with its defaults written out, since they depend on the dtype."""
    if not dtype.is_floating_point:
        return args
    defaults = [None, 0.0, torch.finfo(dtype).max, torch.finfo(dtype).min]
    return [default if arg is None else arg for arg, default in zip([*args, None, None, None], defaults, strict=False)]
