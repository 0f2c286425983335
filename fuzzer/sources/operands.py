"""Operands: new inputs with their layouts and data, and values that earlier parts of the graph made."""

from collections.abc import Sequence

from fuzzer.model.case import Data, Fill, Input, Layout, Ref, dense_strides
from fuzzer.model.vocabulary import FLOATS, NON_FINITE
from fuzzer.sources.builder import Builder, Shape, Value
from fuzzer.sources.stress import Feature

SCALARS = (2, 0.5, 0, -1, 3, 1, -0.5, 1.5, 0.0, 1.0, -2, 0.1, 7, 0.3)
_OFFSETS = (1, 2, 3, 4, 5, 6, 7, 8, 16)


def tensor(
    b: Builder, shape: Sequence[int], dtype: str | None = None, *, weight: bool = False, positive: bool = False
) -> Value:
    """A new input. Weights are parameters where the case stands for modules."""
    shape, dtype = tuple(shape), dtype or b.dtype
    layout, broadcasts = _layout(b, shape)
    parameter = weight and b.setting.modules and dtype in FLOATS
    name, base = f"x{len(b.inputs)}", None
    if b.inputs and not (positive or b.setting.frozen) and b.odd(0.06 if b.misaligning else 0.004):
        owner = b.detail.pick(b.inputs)
        if owner.dtype == dtype and owner.base is None and owner.data.fill is not Fill.POSITIVE:
            base = owner.name
    trained = b.setting.training and dtype in FLOATS and not b.odd(0.12)
    data = Data() if base else _data(b, dtype, positive)
    b.inputs.append(Input(name, layout, dtype, data, base, parameter, trained))
    writable = not (broadcasts or parameter or positive or b.setting.training)
    return Value(Ref(name), shape, dtype, layout.strides is None, writable)


def operand(b: Builder, shape: Sequence[int], dtype: str | None = None) -> Value:
    """A tensor of this shape: one that the graph has already, one computed from an input, or an input."""
    shape, dtype = tuple(shape), dtype or b.dtype
    known = [value for value in b.earlier if (value.shape, value.dtype) == (shape, dtype)]
    if b.form.chance(0.6) and known:
        return b.detail.pick(known)
    if b.form.chance(0.06) and len(shape) >= 2:
        return _transposed(b, shape, dtype)
    value = tensor(b, shape, dtype)
    return _computed(b, value) if b.form.chance(0.06) and dtype in FLOATS else value


def weight(b: Builder, shape: Sequence[int], dtype: str | None = None) -> Value:
    """A weight or a bias. Passes tend to assume that it is an input which nothing else uses."""
    shape, dtype = tuple(shape), dtype or b.dtype
    if not b.stress.strikes(Feature.WEIGHTS):
        return tensor(b, shape, dtype, weight=True)
    alike = [spec for spec in b.inputs if (spec.layout.shape, spec.dtype) == (shape, dtype)]
    if alike and b.detail.chance(0.6):
        spec = b.detail.pick(alike)
        return Value(Ref(spec.name), shape, dtype, spec.layout.strides is None, writable=False)
    if len(shape) >= 2 and b.detail.chance(0.4):
        return _transposed(b, shape, dtype)
    return _computed(b, tensor(b, shape, dtype, weight=True))


def _transposed(b: Builder, shape: Shape, dtype: str) -> Value:
    turned = tensor(b, (*shape[:-2], shape[-1], shape[-2]), dtype)
    return b.op("Tensor.transpose", (turned, -1, -2), like=turned, shape=shape, contiguous=False, view=True)


def _computed(b: Builder, value: Value) -> Value:
    return b.op(b.detail.pick(("torch.sin", "torch.neg", "torch.abs")), (value,), like=value)


def subject(b: Builder, rank: int) -> Value:
    """What a recipe works on: preferably a result of the recipe before it, so that the families chain."""
    known = [value for value in b.earlier if value.rank == rank and value.dtype == b.dtype and value.numel < 1 << 13]
    return b.detail.pick(known) if known else operand(b, b.sizes(rank))


def broadcastable(b: Builder, shape: Shape) -> Shape:
    """A shape that broadcasts to `shape`: any suffix of it, with some sizes made 1."""
    whole = b.stress.at_corner or b.stress.strikes(Feature.BROADCASTS)
    suffix = shape if whole else shape[b.detail.integer(0, len(shape)) :]
    return tuple(1 if b.detail.chance(0.4) else size for size in suffix)


def scalar(b: Builder, usual: Sequence[float] = SCALARS) -> float:
    return b.stress.number() if b.stress.strikes(Feature.NUMBERS) else b.detail.pick(usual)


def _offset(b: Builder) -> int:
    if b.stress.strikes(Feature.OFFSETS):
        return b.stress.offset()
    return b.detail.pick(_OFFSETS) if (b.detail.chance(0.6) if b.misaligning else b.odd(0.025)) else 0


def _layout(b: Builder, shape: Shape) -> tuple[Layout, bool]:
    offset = _offset(b)
    if not shape or not (b.detail.chance(0.3) if b.misaligning else b.odd(0.05, Feature.LAYOUTS)):
        return Layout(shape, None, offset), False
    style = b.detail.weighted({"permuted": 5, "padded": 3, "stepped": 1, "expanded": 1.5})
    if style == "permuted":
        order = b.detail.shuffled(range(len(shape))) if len(shape) > 2 else range(len(shape))[::-1]
        strides = dense_strides(shape, order)
    elif style == "padded":  # a slice of wider rows, whose leading dimension is odd
        strides = dense_strides((*shape[:-1], (shape[-1] + 1) | 1))
    elif style == "stepped":
        strides = tuple(2 * step for step in dense_strides(shape))
    else:
        dim = b.detail.integer(0, len(shape) - 1)
        kept = dense_strides((*shape[:dim], 1, *shape[dim + 1 :]))
        strides = (*kept[:dim], 0, *kept[dim + 1 :])
    return Layout(shape, None if strides == dense_strides(shape) else strides, offset), style == "expanded"


def _data(b: Builder, dtype: str, positive: bool) -> Data:
    if positive:
        return Data(Fill.POSITIVE)
    if dtype not in FLOATS or b.odd(0.04):
        return Data(Fill.INTEGERS, 3.0)
    if b.odd(0.015):
        return Data(poison=b.detail.pick(NON_FINITE))
    return Data(Fill.CONSTANT, b.detail.pick((0.0, 1.0))) if b.odd(0.005) else Data()
