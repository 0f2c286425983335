"""Operators in each of the ways that model code spells them."""

from collections.abc import Sequence
from typing import Any

from fuzzer.model.vocabulary import FLOATS
from fuzzer.sources import operands
from fuzzer.sources.builder import Builder, Shape, Value, broadcast, promoted
from fuzzer.sources.stress import Feature

ACTIVATIONS = {"relu": 5, "gelu": 2, "gelu_tanh": 2, "tanh": 1, "sigmoid": 1, "silu": 1}
_ACTIVATION_SPELLINGS = {
    "relu": ("torch.relu", "F.relu", "Tensor.relu"),
    "tanh": ("torch.tanh", "Tensor.tanh"),
    "sigmoid": ("torch.sigmoid", "Tensor.sigmoid"),
    "silu": ("F.silu",),
    "gelu": ("F.gelu",),
    "gelu_tanh": ("F.gelu",),
}
_INFIX = {"add": "add", "sub": "sub", "mul": "mul", "div": "truediv"}


def activation(b: Builder, x: Value, name: str | None = None) -> Value:
    name = name or b.form.weighted(ACTIVATIONS)
    if name == "relu" and b.odd(0.1) and b.can_write(x):
        result = b.op("F.relu", (x,), {"inplace": True}, like=x)
        if b.detail.chance(0.7):
            b.give(result)
        return result
    kwargs = {"approximate": "tanh"} if name == "gelu_tanh" else {}
    return b.op(b.detail.pick(_ACTIVATION_SPELLINGS[name]), (x,), kwargs, like=x, dtype=floating(x))


def floating(x: Value) -> str:
    return x.dtype if x.dtype in FLOATS else "float32"


def binary(b: Builder, name: str, x: Value, y: Value | float, kwargs: dict[str, Any] | None = None) -> Value:
    """add, sub, mul or div."""
    spellings = [f"torch.{name}", f"Tensor.{name}"]
    op = b.detail.pick(spellings if kwargs else [f"operator.{_INFIX[name]}", *spellings])
    shape, dtype, contiguous = x.shape, x.dtype, x.contiguous
    if isinstance(y, Value):
        shape, contiguous = broadcast(x.shape, y.shape), x.contiguous and y.contiguous
        decisive = [v for v in (x, y) if v.rank and v.dtype in FLOATS] or [x, y]
        dtype = promoted(*(v.dtype for v in decisive))
    if dtype not in FLOATS and (isinstance(y, float) or (name == "div" and not kwargs)):
        dtype = "float32"
    args: tuple[Any, ...] = (x, y)
    if not op.startswith("operator") and b.odd(0.06):
        args, kwargs = (x,), {"other": y, **(kwargs or {})}
    return b.op(op, args, kwargs, like=x, shape=shape, dtype=dtype, contiguous=contiguous)


def scaling(b: Builder, names: Sequence[str] = ("alpha",), probability: float = 0.2) -> dict[str, Any]:
    """`alpha` and `beta` keywords, usually left out."""
    if b.stress.strikes(Feature.CORNERS):
        return {b.detail.pick(names): 0}
    return {name: operands.scalar(b, (0, *operands.SCALARS)) for name in names if b.odd(probability, Feature.NUMBERS)}


def linear(b: Builder, x: Value, weight: Value, bias: Value | None) -> Value:
    style = b.detail.weighted({"positional": 1, "bias": 0.1 * b.setting.oddity, "all": 0.03 * b.setting.oddity})
    args, kwargs = (x, weight, bias)[: 2 if bias is None and b.detail.chance(0.5) else 3], {}
    if style == "bias":
        args, kwargs = (x, weight), {"bias": bias}
    elif style == "all":
        args, kwargs = (), {"input": x, "weight": weight, "bias": bias}
    shape = (*x.shape[:-1], *weight.shape[:-1])
    return b.op("F.linear", args, kwargs, like=x, shape=shape, contiguous=x.contiguous or x.rank <= 2)


def matmul(b: Builder, x: Value, y: Value) -> Value:
    own = ("torch.mm", "Tensor.mm") if x.rank == y.rank == 2 else ("torch.bmm",) if x.rank == y.rank == 3 else ()
    op = b.detail.pick(("operator.matmul", *own, "torch.matmul"))
    return b.op(op, (x, y), like=x, shape=(*x.shape[:-1], y.shape[-1]), contiguous=bool(own) or x.contiguous)


def dimension(b: Builder, dim: int, rank: int, axis: bool = False) -> tuple[tuple[int, ...], dict[str, int]]:
    """A `dim` argument as positional and keyword parts: left out, negative, or under NumPy's name."""
    if b.odd(0.2):
        dim -= rank
    elif dim == 0 and b.detail.chance(0.3):
        return (), {}
    if b.detail.chance(0.3):
        return (dim,), {}
    return (), {"axis" if axis and b.odd(0.1) else "dim": dim}


def join(b: Builder, parts: Sequence[Value], dim: int, stack: bool = False) -> Value:
    first = parts[0].shape
    if stack:
        op, shape = "torch.stack", (*first[:dim], len(parts), *first[dim:])
    else:
        op = "torch.concat" if b.odd(0.04) else "torch.cat"
        shape = (*first[:dim], sum(part.shape[dim] for part in parts), *first[dim + 1 :])
    args, kwargs = dimension(b, dim, len(shape), axis=True)
    tensors = tuple(parts) if b.odd(0.1) else list(parts)
    dtype, contiguous = promoted(*(part.dtype for part in parts)), len(shape) < 4
    if not args and b.odd(0.05):
        return b.op(
            op, (), {"tensors": tensors, **kwargs}, like=parts[0], shape=shape, dtype=dtype, contiguous=contiguous
        )
    return b.op(op, (tensors, *args), kwargs, like=parts[0], shape=shape, dtype=dtype, contiguous=contiguous)


def split(b: Builder, x: Value, sections: Sequence[int], dim: int) -> list[Value]:
    regular = all(size == sections[0] for size in sections[:-1]) and 0 < sections[-1] <= sections[0]
    how: Any = sections[0] if regular and b.detail.chance(0.4) else list(sections)
    op = "Tensor.split" if b.odd(0.25) else "torch.split"
    args, kwargs = dimension(b, dim, x.rank)
    if regular and sections[-1] == sections[0] and b.odd(0.05):
        whole = b.op("torch.chunk", (x, len(sections), *args), kwargs, like=x)
    elif op == "torch.split" and not args and b.odd(0.05):
        whole = b.op(op, (x,), {"split_size_or_sections": how, **kwargs}, like=x)
    else:
        whole = b.op(op, (x, how, *args), kwargs, like=x)
    return b.pieces(whole, x, [resized(x.shape, dim, size) for size in sections])


def unbind(b: Builder, x: Value, dim: int) -> list[Value]:
    args, kwargs = dimension(b, dim, x.rank)
    whole = b.op("Tensor.unbind" if b.odd(0.25) else "torch.unbind", (x, *args), kwargs, like=x)
    return b.pieces(whole, x, [x.shape[:dim] + x.shape[dim + 1 :]] * x.shape[dim])


def reshape(b: Builder, x: Value, shape: Shape, op: str | None = None) -> Value:
    op = op or b.detail.pick(("Tensor.view",) * 3 * x.contiguous + ("Tensor.reshape", "torch.reshape"))
    spelled = list(shape)
    if shape and x.numel and b.detail.chance(0.4):
        spelled[b.detail.integer(0, len(shape) - 1)] = -1
    loose = shape and op != "torch.reshape" and b.detail.chance(0.7)
    return b.op(op, (x, *spelled) if loose else (x, tuple(spelled)), like=x, shape=shape, view=True)


def resized(shape: Shape, dim: int, size: int) -> Shape:
    return (*shape[:dim], size, *shape[dim + 1 :])
