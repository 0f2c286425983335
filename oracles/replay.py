"""Runs a tape again: exactly, or with every step jittered by its rounding error."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from oracles.modes import is_unwritten
from oracles.pieces import PIECE, computable, pieces, shift
from oracles.rounding import SUMMING_COARSELY, Rounding, divides_whole, rounding_of, underflow, unit
from oracles.tape import Place, Step, Tape, Unjudgeable, flatten
from oracles.wide_forms import WIDE_FORMS

Reader = Callable[[Place], Tensor | None]


class Program:
    """What all replays of a tape share. With `widened` they run in float64 on the CPU, and otherwise as eager did."""

    def __init__(self, tape: Tape, kept: list[Place], widened: bool) -> None:
        self.tape, self.widened = tape, widened
        self.steps = dict(enumerate(tape.steps))  # those that can be replayed
        self.narrowest = max((unit(place.dtype) for step in tape.steps for place in step.made), default=0.0)
        self.roundings = [rounding_of(step, self.narrowest) for step in tape.steps]
        # Steps that have no float64 form. A whole quotient has none: 0.5 // 0.1 depends on how 0.1 was rounded.
        self.narrow = {i for i, step in self.steps.items() if widened and divides_whole(step.name, step.kwargs)}
        last_use = {place.storage: i for i, step in self.steps.items() for place in (*step.operands, *step.made)}
        # A result that nothing reads may have any shape, as a batch norm's statistics do in evaluation.
        self.read = {place.storage for step in tape.steps for place in step.operands} | {p.storage for p in kept}
        self.softmax_gradients = {s.args[0].storage for s in tape.steps if s.name == "_softmax_backward_data"}
        self.expiring: list[list[int]] = [[] for _ in tape.steps]
        for storage in last_use.keys() - {place.storage for place in kept}:
            self.expiring[last_use[storage]].append(storage)

    def downstream(self, sources: set[int]) -> set[int]:
        """The storages that depend on any of these steps."""
        reached: set[int] = set()
        for index, step in self.steps.items() if sources else ():
            if index in sources or any(place.storage in reached for place in step.operands):
                reached.update(place.storage for place in step.made)
        return reached


class Noise:
    """Uniform between -1 and 1. Drawing costs more than most operators, so large tensors get parts of one draw."""

    def __init__(self) -> None:
        self._generator = torch.Generator().manual_seed(0)
        self._drawn: dict[tuple[torch.device, torch.dtype], Tensor] = {}

    def like(self, piece: Tensor) -> Tensor:
        """For at most PIECE elements. The result must not be changed."""
        count, dtype = piece.numel(), torch.promote_types(piece.dtype, torch.float32)
        if count <= PIECE // 8:
            return self._draw(count, piece.device, dtype).view(piece.shape)
        if (piece.device, dtype) not in self._drawn:
            self._drawn[piece.device, dtype] = self._draw(2 * PIECE, piece.device, dtype)
        start = int(torch.randint(2 * PIECE - count, (), generator=self._generator))
        return self._drawn[piece.device, dtype][start : start + count].view(piece.shape)

    def _draw(self, count: int, device: torch.device, dtype: torch.dtype) -> Tensor:
        return torch.empty(count, dtype=dtype).uniform_(-1, 1, generator=self._generator).to(device)


class Replay:
    """One run of a program: exact without `noise`. `stand_in` replaces infinities where formulas differ on them."""

    def __init__(self, program: Program, noise: Noise | None = None, stand_in: float | None = None) -> None:
        self._program, self._noise, self._stand_in = program, noise, stand_in
        self._storages: dict[int, Tensor] = {}
        self._terms: dict[int, Tensor] = {}  # for each element of a product, the root of its terms' summed squares

    def view(self, place: Place) -> Tensor:
        if place.storage not in self._storages:
            tape, (device, dtype) = self._program.tape, self._home(place.device, place.dtype)
            self._storages[place.storage] = (
                tape.initial[place.storage].to(device, dtype, copy=place.storage not in tape.borrowed)
                if place.storage in tape.initial
                else torch.zeros(tape.sizes[place.storage], dtype=dtype, device=device)
            )
        return self._storages[place.storage].as_strided(place.shape, place.strides, place.offset)

    def release(self, index: int) -> None:
        """Frees what no step after this one needs."""
        for storage in self._program.expiring[index]:
            self._storages.pop(storage, None)

    def run(self, index: int, instead: Reader | None = None) -> None:
        """`instead` may give other values for the step's operands."""
        step, rounding = self._program.steps[index], self._program.roundings[index]
        if is_unwritten(step.name) or not step.made:
            return
        try:
            floor = self._compute(index, instead)
        except Unjudgeable:
            raise
        except Exception as error:  # a custom operator may raise anything
            raise Unjudgeable(f"{step.op} cannot be replayed: {error}") from error
        if self._noise and rounding.results:
            for place in step.made:
                if place.dtype.is_floating_point:
                    relative = unit(place.dtype) + rounding.drift
                    jitter(self.view(place), self._noise, relative, floor, underflow(place.dtype))

    def _compute(self, index: int, instead: Reader | None) -> Tensor | float:
        """Stores the step's results, and gives their absolute error."""
        step, rounding = self._program.steps[index], self._program.roundings[index]
        args = self._operand(step.args, step, rounding, instead)
        kwargs = {key: self._operand(value, step, rounding, instead) for key, value in step.kwargs.items()}
        if step.name == "nan_to_num":
            args = _with_limits_of(step.args[0].dtype, args)
        is_sized = self._noise and step.written and (rounding.gated or rounding.per_dividend)
        given = [arg.clone() if isinstance(arg, Tensor) else arg for arg in args] if is_sized else args
        results = flatten(self._call(index, args, kwargs))
        for place, value in zip(step.results, results, strict=True):
            if (
                place is not None
                and value is not None
                and (place is step.results[0] or place.storage in self._program.read)
            ):
                if value.shape != place.shape:
                    raise Unjudgeable(f"the shape that {step.op} returns depends on the data or the device")
                self.view(place).copy_(value)
        if self._noise and step.made[0].numel:
            if step.name in ("bmm", "mm") and step.made[0].storage in self._program.softmax_gradients:
                self._terms[step.made[0].storage] = (args[0].square() @ args[1].square()).sqrt_().contiguous()
            if rounding.centres and step.results[0]:
                lost = rounding.centres * _centred_size(step, args, results)
                jitter(self.view(step.results[0]), self._noise, 0.0, lost)
            if rounding.per_row:
                weights, largest = _row_sizes(step, args, results[0], self._terms_of(step.args[0]))
                jitter(lost := torch.zeros_like(largest), self._noise, 0.0, largest * rounding.per_row)
                self.view(step.made[0]).add_((weights * lost).nan_to_num_(0.0, 0.0, 0.0))
                return (weights * largest).abs().nan_to_num_(0.0, 0.0).mul_(rounding.per_row)
            if rounding.shifts:
                return rounding.shifts * magnitude(torch.as_tensor(args[0]).nan_to_num(0.0, 0.0, 0.0))
            if rounding.per_dividend:
                dividend = torch.as_tensor(given[0], device=results[0].device)
                return dividend.abs().nan_to_num(0.0, 0.0, 0.0) * rounding.per_dividend
            if rounding.gated:
                return _gated_size(given, step.made[0]).mul_(rounding.absolute)
        return rounding.absolute

    def _terms_of(self, place: Place) -> Tensor | None:
        terms = self._terms.pop(place.storage, None)
        return None if terms is None else terms.as_strided(place.shape, place.strides, place.offset)

    def _call(self, index: int, args: list[Any], kwargs: dict[str, Any]) -> Any:
        step = self._program.steps[index]
        if index not in self._program.narrow:
            try:
                form = WIDE_FORMS.get(step.name) if self._program.widened else None
                return (form or step.op)(*args, **kwargs)
            except Exception:
                if self._noise or not self._program.widened:
                    raise
                self._program.narrow.add(index)
        own = _as_recorded(step.args, args[: len(step.args)])
        own_keywords = {key: _as_recorded(step.kwargs[key], value) for key, value in kwargs.items()}
        result = step.op(*own, **own_keywords)
        recorded, passed = flatten([step.args, [*step.kwargs.values()]]), flatten([own, [*own_keywords.values()]])
        for place, value in zip(recorded, passed, strict=True):
            if isinstance(place, Place) and place in step.written:
                self.view(place).copy_(value)
        return [value.cpu() if isinstance(value, Tensor) else value for value in flatten(result)]

    def _home(self, device: torch.device, dtype: torch.dtype) -> tuple[torch.device, torch.dtype]:
        if not self._program.widened:
            return device, dtype
        return torch.device("cpu"), torch.float64 if dtype.is_floating_point else dtype

    def _operand(self, arg: Any, step: Step, rounding: Rounding, instead: Reader | None) -> Any:
        if isinstance(arg, list):
            return [self._operand(item, step, rounding, instead) for item in arg]
        if isinstance(arg, torch.dtype):
            return self._home(torch.device("cpu"), arg)[1]
        if isinstance(arg, torch.device):
            return self._home(arg, torch.bool)[0]
        if not isinstance(arg, Place):
            return arg
        value, other = self.view(arg), instead(arg) if instead else None
        if rounding.converts and self._noise:
            value = value.to(self._home(arg.device, step.made[0].dtype)[1])
        elif arg in step.written or not arg.dtype.is_floating_point:
            value = value if other is None else value.copy_(other)
            if self._noise and rounding.operands and value.is_floating_point():
                jitter(value, self._noise, rounding.operands, None)
            return value
        value = value if other is None else other
        if step.name in SUMMING_COARSELY and value.itemsize == 2:
            value = value.float()
        if self._stand_in is not None and not rounding.strict:
            value = value.masked_fill(value.isinf(), self._stand_in)
        if self._noise and rounding.operands:
            value = value.clone(memory_format=torch.contiguous_format)
            jitter(value, self._noise, rounding.operands, None)
            return value
        return value.clone() if arg.offset else value


def magnitude(tensor: Tensor) -> float:
    """The largest absolute value, or NaN if there is one."""
    tensor = computable(tensor)
    return float(torch.maximum(tensor.amax(), -tensor.amin())) if tensor.numel() else 0.0


def is_finite(tensor: Tensor) -> bool:
    return not tensor.is_floating_point() or math.isfinite(magnitude(tensor))


def jitter(tensor: Tensor, noise: Noise, relative: float, floor: Tensor | float | None, tiny: float = 0.0) -> None:
    """In place, and once for each element of a broadcast tensor. An infinity stays what it is.

    `tiny` is what underflow may lose. An exact zero has lost nothing, and so keeps its sign.
    """
    stored = tuple(slice(None if stride else 1) for stride in tensor.stride())
    floors = pieces(floor.expand(tensor.shape)[stored]) if isinstance(floor, Tensor) else None
    for piece in pieces(tensor if all(tensor.stride()) else tensor[stored]):
        drawn = noise.like(piece)
        if floor is None and piece.dtype is drawn.dtype:
            piece.mul_(drawn.mul(relative).add_(1))
        else:
            size = piece.abs().to(drawn.dtype).nan_to_num_(0.0, 0.0).mul_(relative)
            size.add_(size.sign(), alpha=tiny)
            shift(piece, size.add_(next(floors) if floors else floor or 0.0).mul_(drawn))


def _as_recorded(recorded: Any, value: Any) -> Any:
    """An argument with the dtype and the device that it had in eager."""
    if isinstance(recorded, list):
        return [_as_recorded(*pair) for pair in zip(recorded, value, strict=True)]
    return value.to(recorded.device, recorded.dtype) if isinstance(recorded, Place) else recorded


def _gated_size(args: list[Any], result: Place) -> Tensor:
    """The size of what a gate multiplies: the first operand or, in glu's backward, the product of two."""
    tensors = [arg for arg in args[:2] if isinstance(arg, Tensor)]
    size: Tensor = tensors[0].abs().nan_to_num_(0.0, 0.0)
    if size.shape == result.shape or len(tensors) == 1:
        return size
    return size.max() * tensors[1].abs().nan_to_num_(0.0, 0.0).max()


def _row_sizes(step: Step, args: list[Any], result: Tensor, terms: Tensor | None) -> tuple[Tensor, Tensor]:
    """A softmax's weights, and the size of each row's largest score or, in backward, gradient.

    Fused attention keeps one such number for a row. Its rounding moves the whole row, and does not average out.
    """
    if "backward" in step.name:
        sizes = args[0].abs() if terms is None else torch.maximum(args[0].abs(), terms)
        return args[1], sizes.amax(args[2], keepdim=True).nan_to_num(0.0, 0.0)
    return result, args[0].amax(args[1], keepdim=True).abs().nan_to_num(0.0, 0.0)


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
