"""Quantized models as PT2E leaves them: pairs of quantize and dequantize around the operators of a float model."""

from collections.abc import Callable, Sequence
from typing import Any

from fuzzer.model.case import Const, Data, Fill
from fuzzer.model.passes import VERTICAL_FUSION
from fuzzer.sources.builder import Builder
from fuzzer.sources.recipes import sketch
from fuzzer.sources.sketch import call, constant, modules, plain, sizes, tensor

_RANGES = {("uint8", 0, 255): 5.0, ("int8", -128, 127): 3.0, ("int8", -127, 127): 1.0, ("uint8", 0, 127): 1.0}
_INT4 = (-8, 7, Const("int8"))
FLOAT8_LARGEST = {"float8_e4m3fn": 448.0, "float8_e5m2": 57344.0}
# Normal data lies within so many deviations. A narrower range saturates.
_REACH = {4.0: 5.0, 8.0: 1.0, 1.0: 1.5, 0.25: 0.5}
_OF_LINEARS = ("dequant_promotion", "qlinear_weight_prepack", "qlinear_post_op_fusion")


def _op(b: Builder, name: str, *args: Any, **kwargs: Any) -> Any:
    return call(b, f"quantized_decomposed.{name}", *args, **kwargs)


def _scales(b: Builder, shape: Sequence[int], step: float) -> Any:
    return constant(b, shape, "float32", Data(Fill.POSITIVE)) * step


def _static(b: Builder, x: Any, spread: float = 1.0, between: Callable[[Any], Any] = lambda q: q) -> Any:
    """`spread` is about the deviation of the values. `between` may move the quantized ones."""
    dtype, low, high = b.detail.weighted(_RANGES)
    scale = float(f"{2 * b.detail.weighted(_REACH) * spread / (high - low):.3g}")
    zero = (low + high + 1) // 2 + b.detail.pick((0, 0, 3, -20, (low - high) // 2))
    form, limits = "default", (low, high, Const(dtype))
    if b.odd(0.1):
        form, scale = "tensor", _scales(b, (), scale)
        zero = constant(b, (), "int64", Data(Fill.CONSTANT, float(zero)))
    q = between(_op(b, f"quantize_per_tensor.{form}", x, scale, zero, *limits))
    return _op(b, f"dequantize_per_tensor.{form}", q, scale, zero, *limits)


def _dynamic(b: Builder, x: Any) -> Any:
    """Inductor's decomposition of `choose_qparams` makes a CPU tensor, so other devices get one scale for each row."""
    if b.setting.device != "cpu":
        return _per_token(b, x)
    dtype, low, high = b.detail.weighted(_RANGES)
    limits = (low, high, Const(dtype))
    scale, zero = _op(b, "choose_qparams.tensor", x, low, high, 2**-12, Const(dtype)).pieces(2)
    q = _op(b, "quantize_per_tensor.tensor", x, scale, zero, *limits)
    return _op(b, "dequantize_per_tensor.tensor", q, scale, zero, *limits)


def _per_token(b: Builder, x: Any) -> Any:
    limits = (-128, 127, Const("int8"))
    scales, zeros = _op(b, "choose_qparams_per_token_asymmetric.default", x, Const("int8")).pieces(2)
    q = _op(b, "quantize_per_token.default", x, scales, zeros, *limits)
    return _op(b, "dequantize_per_token.default", q, scales, zeros, *limits, Const("float32"))


def _per_channel(b: Builder, x: Any, shape: Sequence[int], spread: float = 1.0) -> Any:
    axis, limits = b.detail.integer(0, len(shape) - 1), (-128, 127, Const("int8"))
    scales = _scales(b, [shape[axis]], b.detail.weighted(_REACH) * spread / 127)
    zeros = constant(b, [shape[axis]], "int64", Data(Fill.INDEX, 9.0))
    q = _op(b, "quantize_per_channel.default", x, scales, zeros, axis, *limits)
    return _op(b, "dequantize_per_channel.default", q, scales, zeros, axis, *limits)


def _float8(b: Builder, x: Any, spread: float = 1.0) -> Any:
    dtype = b.detail.weighted({"float8_e4m3fn": 3, "float8_e5m2": 1})
    largest = FLOAT8_LARGEST[dtype]
    if b.form.chance(0.5):
        scale = x.abs().amax(-1, keepdim=True).clamp(min=1e-3) / largest
    else:
        scale = _scales(b, (), b.detail.weighted(_REACH) * spread / largest)
    return (x / scale).clamp(-largest, largest).to(Const(dtype)).to(Const("float32")) * scale


def _activation(b: Builder, x: Any, shape: Sequence[int], spread: float = 1.0) -> Any:
    ways: dict[Callable[[], Any], float] = {
        lambda: _static(b, x, spread): 8,
        lambda: _dynamic(b, x): 2,
        lambda: _per_token(b, x): 1,
        lambda: _per_channel(b, x, shape, spread): 1,
        lambda: _float8(b, x, spread): 1,
    }
    return b.form.weighted(ways)()


def _weight(b: Builder, shape: Sequence[int]) -> Any:
    """Its values lie within about 1."""
    form = b.form.weighted(
        {"channel": 8, "tensor": 1, "group": 1.5, "packed": 1.5} if len(shape) == 2 else {"channel": 1}
    )
    if form in ("channel", "tensor"):
        stored, limits = constant(b, shape, "int8", Data(Fill.INTEGERS, 127.0)), (-128, 127, Const("int8"))
        if form == "tensor":
            return _op(b, "dequantize_per_tensor.default", stored, 0.01, 0, *limits)
        channels = [shape[axis := int(b.odd(0.1))]]
        zeros = constant(b, channels, "int64", Data(Fill.INDEX, 5.0) if b.odd(0.1) else Data(Fill.CONSTANT, 0.0))
        return _op(b, "dequantize_per_channel.default", stored, _scales(b, channels, 0.008), zeros, axis, *limits)
    (rows, inner), size = shape, b.detail.pick((4, 8))
    if form == "packed":
        both = constant(b, (rows, inner // 2), "uint8", Data(Fill.INDEX, 256.0))
        stored = modules(b)[0].stack([both & 15, both >> 4], -1).flatten(-2).to(Const("int8")) - 8
    else:
        stored = constant(b, shape, "int8", Data(Fill.INTEGERS, 7.0))
    scales, zeros = (
        _scales(b, (rows, inner // size), 0.1),
        constant(b, (rows, inner // size), "int8", Data(Fill.INDEX, 2.0)),
    )
    return _op(b, "dequantize_per_channel_group.default", stored, scales, zeros, *_INT4, size, Const("float32"))


def _ending(b: Builder, y: Any, shape: Sequence[int], spread: float) -> None:
    """What backends fuse into a quantized product: a residual, an activation, and the next layer's quantization."""
    _, F = modules(b)
    if b.form.chance(0.25):
        other = plain(b, shape, "float32")
        y = y + (_static(b, other) if b.form.chance(0.5) else other)
    y = b.form.pick((lambda y: y, F.relu, F.relu, F.gelu, F.silu, F.hardswish, F.relu6))(y)
    b.give(_static(b, y, spread) if b.form.chance(0.5) else y)


@sketch("quantized", VERTICAL_FUSION, weight=0.5, trains=False, exact=True)
def between_layers(b: Builder) -> None:
    torch, F = modules(b)
    shape = [*sizes(b, b.form.integer(1, 3), 6), b.detail.pick((8, 16, 6, 33))]
    shape = [b.detail.pick((4, 6))] * len(shape) if b.detail.chance(0.25) else shape  # a wrong axis can then run
    x = tensor(b, *shape, dtype="float32")
    steps: tuple[Callable[[], tuple[Any, list[int]]], ...] = (
        lambda: (x.transpose(0, -1), [shape[-1], *shape[1:-1], shape[0]]),
        lambda: (x.permute(*range(len(shape))[::-1]), shape[::-1]),
        lambda: (x.reshape(*shape[::-1]), shape[::-1]),
        lambda: (b.detail.pick((F.relu, F.gelu, F.silu, torch.tanh))(x), shape),
        lambda: (F.layer_norm(x, shape[-1:]) if b.detail.chance(0.5) else F.rms_norm(x, shape[-1:], None, 1e-5), shape),
        lambda: (x + _static(b, plain(b, shape, "float32")), shape),
        lambda: (torch.cat([x, _static(b, plain(b, shape, "float32"))], -1), [*shape[:-1], 2 * shape[-1]]),
        lambda: (_static(b, x, between=lambda q: q.flip(-1)), shape),
    )
    for position in range(b.form.integer(1, 3)):
        x, shape = b.form.pick(steps)()
        x = _activation(b, x, shape) if not position or b.form.chance(0.6) else x
    b.give(x.contiguous())


@sketch("quantized", "quant_lift_up", "qreshape", "qcat", "qmaxpool2d", weight=0.15, trains=False, exact=True)
def moved_values(b: Builder) -> None:
    """Values are only moved or chosen, so the integers themselves can be, if the steps stay the same."""
    (torch, F), (dtype, low, high) = modules(b), b.detail.weighted(_RANGES)
    shape, steps = [*sizes(b, 2, 4), 4, b.detail.pick((4, 6))], (0.05, b.detail.pick((0, 3)), low, high, Const(dtype))

    def dequantized() -> Any:
        q = plain(b, shape, dtype, Data(Fill.INDEX if dtype == "uint8" else Fill.INTEGERS, 100.0))
        return _op(b, "dequantize_per_tensor.default", q, *((0.07, *steps[1:]) if b.odd(0.1) else steps))

    moves = {
        "quant_lift_up": lambda x: call(
            b, "aten.transpose.int", call(b, "aten.permute.default", x, [0, 2, 1, 3]), 2, 3
        ),
        "qreshape": lambda x: x.reshape(shape[0], -1),
        "qcat": lambda x: torch.cat([x, dequantized()], b.detail.integer(-1, 3)),
        "qmaxpool2d": lambda x: F.max_pool2d(x, b.detail.pick((2, 3)), 2, b.detail.pick((0, 1))),
    }
    moved = moves[b.aim or b.form.pick(list(moves))](dequantized())
    b.give(_op(b, "quantize_per_tensor.default", moved, *((0.1, *steps[1:]) if b.odd(0.1) else steps)))


@sketch("quantized", VERTICAL_FUSION, weight=0.3, trains=False, exact=True)
@sketch("quantized", "mkldnn_fusion", *_OF_LINEARS, weight=0.2, frozen=True, exact=True)
def quantized_linear(b: Builder) -> None:
    _, F = modules(b)
    rows, inner, columns = sizes(b, b.form.pick((1, 1, 2))), b.detail.pick((16, 8, 32)), b.detail.pick((8, 16, 5, 32))
    columns = inner if b.detail.chance(0.25) else columns
    x = _activation(b, _strided_rows(b, rows, inner), (*rows, inner))
    for _ in range(b.form.weighted({1: 5, 2: 1, 3: 1})):
        bias = constant(b, [columns], "float32") if b.form.chance(0.7) else None
        _ending(b, F.linear(x, _weight(b, (columns, inner)), bias), (*rows, columns), inner**0.5 / 2)


def _strided_rows(b: Builder, rows: Sequence[int], inner: int) -> Any:
    """A linear of rank 3 becomes a batched product if its operand is not contiguous."""
    if len(rows) > 1 and b.form.chance(0.4):
        return plain(b, (*rows[::-1], inner), "float32").transpose(0, 1)
    return plain(b, (*rows, inner), "float32")


@sketch("quantized", "linear_dynamic_fp16_weight_prepack", weight=0.03, frozen=True, exact=True)
def linear_with_half_weight(b: Builder) -> None:
    _, F = modules(b)
    rows, inner, columns = sizes(b, b.form.pick((1, 2))), b.detail.pick((16, 8, 5)), b.detail.pick((8, 16, 5))
    weight = constant(b, (columns, inner), "float32")
    for dtype in ("float16", "float32"):
        weight = _op(b, "convert_element_type.no_fuse", weight, Const(dtype))
    x = _strided_rows(b, rows, inner)
    y = F.linear(x, weight, constant(b, [columns], "float32") if b.form.chance(0.7) else None)
    b.give(y.relu() if b.form.chance(0.5) else y)


@sketch("quantized", VERTICAL_FUSION, weight=0.1, trains=False, exact=True)
@sketch("quantized", "mkldnn_fusion", "qconv_weight_prepack", weight=0.12, frozen=True, exact=True)
def quantized_convolution(b: Builder) -> None:
    _, F = modules(b)
    (batch, channels, count), size, width = sizes(b, 3, 4), b.detail.pick((3, 1)), b.detail.pick((4, 6))
    x = _static(b, plain(b, (batch, channels, width, width), "float32"))
    bias = constant(b, [count], "float32") if b.form.chance(0.7) else None
    y, spread = F.conv2d(x, _weight(b, (count, channels, size, size)), bias, 1, size // 2), size * channels**0.5 / 2
    if b.form.chance(0.2):
        b.give(_static(b, F.max_pool2d(_static(b, y, spread), 2), spread))
    else:
        _ending(b, y, (batch, count, width, width), spread)


def _lowered_operands(b: Builder, shape: Sequence[int], weight: Sequence[int], channels: int) -> tuple[Any, ...]:
    """For oneDNN's products, which torchao's passes make. Packing int8 cannot be traced, and float8 needs none."""
    x, float8 = plain(b, shape, "float32"), Const("float8_e4m3fn")
    stored, zeros = (
        constant(b, weight, "float32").to(float8),
        constant(b, [channels], "int64", Data(Fill.CONSTANT, 0.0)),
    )
    return x.to(float8), b.detail.pick((0.5, 0.03)), 0, stored, _scales(b, [channels], 0.5), zeros


@sketch("quantized", "qlinear", "qlinear_binary", weight=0.06, frozen=True, exact=True)
def lowered_linear(b: Builder) -> None:
    rows, inner, columns = sizes(b, b.form.pick((1, 1, 2))), b.detail.pick((16, 8, 32)), b.detail.pick((8, 16, 5, 32))
    product = _lowered_operands(b, (*rows, inner), (inner, columns), columns)
    bias, result = constant(b, [columns], "float32") if b.form.chance(0.7) else None, (1.0, 0, Const("float32"))
    ending = (b.detail.pick(("none", "relu")), (), "")
    if b.aim == "qlinear_binary":
        other, adding = plain(b, (*rows, columns), "float32"), (1.0, 0, "add", 1.0)
        b.give(call(b, "onednn.qlinear_pointwise.binary", *product, other, bias, *result, *adding, *ending))
    else:
        b.give(call(b, "onednn.qlinear_pointwise.default", *product, bias, *result, *ending))


@sketch("quantized", "qconv", weight=0.03, frozen=True, exact=True)
def lowered_convolution(b: Builder) -> None:
    (batch, channels, count), size = sizes(b, 3, 4), b.detail.pick((3, 1))
    product = _lowered_operands(b, (batch, channels, 4, 6), (count, channels, size, size), count)
    bias = constant(b, [count], "float32") if b.form.chance(0.7) else None
    window = ([b.detail.pick((1, 2))] * 2, [size // 2] * 2, [1, 1], 1)
    ending = (1.0, 0, Const("float32"), b.detail.pick(("none", "relu")), (), "")
    b.give(call(b, "onednn.qconv_pointwise.default", *product, bias, *window, *ending))
