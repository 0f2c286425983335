"""Steps that work on each element alone."""

from fuzzer.model.case import Const
from fuzzer.model.operators import ASSERTION
from fuzzer.model.vocabulary import FLOATS, ITEM_BYTES, is_narrowed
from fuzzer.sources import operands, sketch
from fuzzer.sources.sketch import DEVICE
from fuzzer.sources.steps.strand import ANY, INTEGERS, NUMBERS, Strand, step

_EVERYWHERE = (
    "sin", "cos", "tanh", "sigmoid", "exp", "expm1", "exp2", "erf", "erfc", "atan", "asinh", "sinh", "cosh", "sinc",
    "floor", "ceil", "round", "trunc", "frac", "nan_to_num", "deg2rad",
)  # fmt: skip
_OF_POSITIVES = ("log", "log2", "log10", "log1p", "sqrt", "rsqrt", "reciprocal", "lgamma")
_ACTIVATIONS = (
    "relu", "gelu", "silu", "mish", "elu", "selu", "celu", "softplus", "softsign", "hardswish", "hardsigmoid",
    "hardtanh", "relu6", "leaky_relu", "logsigmoid", "tanhshrink", "hardshrink", "softshrink",
)  # fmt: skip
_COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")


def _other(s: Strand, dtype: str | None = None) -> object:
    return s.mate(operands.broadcastable(s.b, s.shape) if s.chance(0.4) else s.shape, dtype)


@step(5, FLOATS, low=0)
def function(s: Strand) -> None:
    if s.chance(0.25):
        s.to(getattr(s.torch, s.pick(_OF_POSITIVES))(s.x.abs() + 0.5))
    else:
        s.to(getattr(s.torch, s.pick(_EVERYWHERE))(s.x))


@step(4, FLOATS, low=0)
def activation(s: Strand) -> None:
    F, x, slope = s.F, s.x, s.pick((0.5, 2.0, 0.1))
    with_options = (
        lambda: F.gelu(x, approximate="tanh"),
        lambda: F.softplus(x, beta=slope, threshold=s.pick((20, 1))),
        lambda: F.elu(x, slope),
        lambda: F.leaky_relu(x, s.number()),
        lambda: F.threshold(x, slope, s.number()),
        lambda: F.hardtanh(x, -slope, 1.0),
    )
    s.to(s.pick(with_options)() if s.chance(0.25) else getattr(F, s.pick(_ACTIVATIONS))(x))


@step(2, NUMBERS, low=0)
def signs(s: Strand) -> None:
    s.to(getattr(s.torch, s.pick(("abs", "neg", "sign", "square", "relu")))(s.x))


@step(9, NUMBERS, low=0)
def arithmetic(s: Strand) -> None:
    name = s.pick(("add", "mul", "sub", "add", "mul", "maximum", "minimum", "fmax", "fmin"))
    other = s.number() if name in ("add", "mul", "sub") and s.chance(0.3) else _other(s)
    scale = {"alpha": s.number()} if name in ("add", "sub") and s.chance(0.15) else {}
    s.to(getattr(s.torch, name)(s.x, other, **scale))


@step(2.5, NUMBERS, low=0)
def division(s: Strand) -> None:
    torch, x, signed = s.torch, s.x, s.dtype != "uint8"
    by = s.pick((2, 3, 7)) if s.chance(0.5) else s.new(operands.broadcastable(s.b, s.shape), positive=True)
    by = -by if signed and s.chance(0.4) else by
    ways = (
        lambda: torch.div(x, by, rounding_mode="floor") if s.b.setting.training else x // by,  # `//` has no gradient
        lambda: torch.div(x, by, rounding_mode="trunc"),
        lambda: torch.fmod(x, by),
        lambda: x % by,
    )
    if s.chance(0.4):
        s.to(x / by, dtype=s.dtype if s.dtype in FLOATS else "float32")
    else:
        s.to(s.pick(ways)())


@step(1, NUMBERS, low=0)
def power(s: Strand) -> None:
    if s.dtype in FLOATS and s.chance(0.5):
        s.to(s.pick((lambda: 2**s.x, lambda: (s.x.abs() + 0.5) ** s.pick((0.5, -1, -2, 1.5, -0.5))))())
    else:
        s.to(s.x ** s.pick((2, 3, 1, 0)))


@step(2, FLOATS, low=0)
def of_several(s: Strand) -> None:
    torch, x = s.torch, s.x
    ways = (
        lambda: getattr(torch, s.pick(("atan2", "hypot", "logaddexp", "copysign")))(x, _other(s)),
        lambda: torch.lerp(x, s.mate(), s.pick((0.3, 0.8, 1.0, 0.0)) if s.chance(0.5) else _other(s)),
        lambda: torch.addcmul(x, _other(s), _other(s), value=s.number()),
        lambda: torch.addcdiv(x, _other(s), s.new(s.shape, positive=True), value=s.number()),
        lambda: torch.xlogy(x, s.new(s.shape, positive=True)),
        lambda: torch.round(x, decimals=s.pick((1, -1, 2))),
    )
    s.to(s.pick(ways)())


@step(2, NUMBERS, low=0)
def clamp(s: Strand) -> None:
    low, high = (_other(s), _other(s)) if s.chance(0.3) else (s.number(), s.number())
    s.to(s.x.clamp(**s.pick(({"min": low}, {"max": high}, {"min": low, "max": high}))))


@step(4, NUMBERS, low=0)
def selection(s: Strand) -> None:
    torch, x = s.torch, s.x
    if s.chance(0.5):
        mask = _other(s, "bool")
    else:
        mask = getattr(torch, s.pick(_COMPARISONS))(x, _other(s) if s.chance(0.5) else s.number())
    if s.chance(0.4):
        s.to(x.masked_fill(mask, s.number()))
    else:
        s.to(torch.where(mask, x, _other(s) if s.chance(0.6) else s.number()))


@step(1, NUMBERS, low=0)
def comparison(s: Strand) -> None:
    if s.chance(0.25):
        s.to(getattr(s.torch, s.pick(("isnan", "isinf", "isfinite", "logical_not")))(s.x), dtype="bool")
    else:
        other = _other(s) if s.chance(0.5) else s.pick((0, 1, 0.5, -1, 2.5, 0.1))
        s.to(getattr(s.torch, s.pick(_COMPARISONS))(s.x, other), dtype="bool")


@step(4, (*INTEGERS, "bool"), low=0)
def bits(s: Strand) -> None:
    if s.dtype != "bool" and s.chance(0.3):
        s.to(s.x << s.upto(3) if s.chance(0.5) else s.x >> s.upto(3))
    else:
        names = ("bitwise_and", "bitwise_or", "bitwise_xor", *("add", "mul", "maximum") * (s.dtype == "bool"))
        s.to(~s.x if s.chance(0.2) else getattr(s.torch, s.pick(names))(s.x, _other(s)))


@step(3, low=0)
def cast(s: Strand) -> None:
    floats = s.b.setting.dtypes
    if is_narrowed(floats) or s.chance(0.6):
        s.cast(s.pick(floats))
        return
    dtype = s.pick(("int64", "int32", "bool", *ANY[len(FLOATS) :]))
    if s.dtype in FLOATS and ITEM_BYTES[dtype] < 4 and dtype != "bool":  # what does not fit is undefined
        s.to(s.x.clamp(0 if dtype == "uint8" else -100, 100))
    s.cast(dtype)


@step(0.3, low=0, aim="remove_assert_ops")
def asserted(s: Strand) -> None:
    sketch.call(s.b, f"aten.{ASSERTION}.default", s.x, layout=Const("strided"))


@step(3, (*INTEGERS, "bool"), low=0)
def promotion(s: Strand) -> None:
    other = s.mate(dtype=s.b.dtype)
    s.to(s.x * other if s.chance(0.5) else other + s.x, dtype=s.b.dtype)


@step(1.5, NUMBERS)
def positions(s: Strand) -> None:
    """Values that Inductor folds into index arithmetic."""
    size, start, stride = s.shape[-1], s.pick((0, 0, 1, -3, 5)), s.pick((1, 1, 2, -1, 3))
    row = s.torch.arange(start, start + size * stride, stride, device=DEVICE)
    by = s.pick((2, 3, -2, 4))
    row = s.pick((lambda: row, lambda: row // by, lambda: row % by, lambda: row * row, lambda: row > by))()
    s.to(s.x + row.to(Const(s.dtype)))


@step(0.7, NUMBERS, low=0)
def constant(s: Strand) -> None:
    filled = s.torch.full(s.pick((s.shape, ())), s.number(), dtype=Const(s.dtype), device=DEVICE)
    s.to(s.pick((lambda: s.x * filled, lambda: filled - s.x, lambda: s.x + filled * filled))())
