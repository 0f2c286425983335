"""Convolutions of every rank with batch norm, in eval and in training, and the layers that freezing rewrites."""

from typing import Any

from fuzzer.model.case import Const, Data, Fill
from fuzzer.model.vocabulary import HALVES
from fuzzer.sources.builder import Builder
from fuzzer.sources.recipes import sketch
from fuzzer.sources.sketch import call, constant, modules, sizes, tensor

_UNARY = ("relu", "relu", "gelu", "silu", "hardswish", "leaky_relu", "hardtanh", "sigmoid", "tanh", "hardsigmoid")


def _convolution(b: Builder, transposed: bool | None = None) -> tuple[Any, int, int]:
    """The result, its channels, and its spatial dimensions."""
    rank, groups = b.form.weighted({2: 4, 1: 2, 3: 1}), b.detail.weighted({1: 4, 2: 2, 3: 0.5})
    transposed = b.form.chance(0.25) if transposed is None else transposed
    inner, outer = (groups * size for size in sizes(b, 2, 3))
    outer = inner if b.detail.chance(0.3) else outer
    kernel = [b.detail.pick((3, 1, 2)) for _ in range(rank)]
    x = tensor(b, b.detail.pick((2, 1, 3)), inner, *[b.detail.pick((5, 6))] * rank)
    weight = tensor(b, *((inner, outer // groups) if transposed else (outer, inner // groups)), *kernel, weight=True)
    bias = tensor(b, outer, weight=True) if b.detail.chance(0.6) else None
    stride, padding, dilation = (b.detail.weighted({usual: 3, usual + 1: 1}) for usual in (1, 0, 1))
    if transposed:
        settings = (stride, padding, int(stride > 1 and b.detail.chance(0.5)), groups, dilation)
    else:
        settings = (stride, padding, dilation, groups)  # type: ignore[assignment]
    space = "aten" if b.aim.endswith("decomposed") else "torch"
    if space == "aten":
        settings = tuple([value] * rank if i != 3 else value for i, value in enumerate(settings))  # type: ignore[assignment]
    overload = (".input" if transposed and rank > 1 else ".default") * (space == "aten")
    return call(b, f"{space}.conv{'_transpose' * transposed}{rank}d{overload}", x, weight, bias, *settings), outer, rank


def _batch_norm(b: Builder, y: Any, channels: int, training: bool = False) -> Any:
    _, F = modules(b)
    mean, variance = constant(b, (channels,)), constant(b, (channels,), data=Data(Fill.POSITIVE))
    weight, bias = (tensor(b, channels, weight=True) if not b.odd(0.12) else None for _ in range(2))
    eps = b.detail.pick((1e-5, 1e-3, 0.5))
    if b.aim.endswith("decomposed"):
        return call(b, "aten.batch_norm.default", y, weight, bias, mean, variance, training, 0.1, eps, False)
    if b.odd(0.2):
        return F.batch_norm(y, mean, variance, weight=weight, bias=bias, training=training, eps=eps)
    return F.batch_norm(y, mean, variance, weight, bias, training, 0.1, eps)


def _activation(b: Builder, y: Any) -> Any:
    torch, F = modules(b)
    name = b.form.pick(_UNARY)
    extra = {"leaky_relu": (b.detail.pick((0.01, 0.5, 2.0)),), "hardtanh": b.detail.pick(((0.0, 6.0), (-1.0, 0.5)))}
    return getattr(torch if name in ("sigmoid", "tanh") else F, name)(y, *extra.get(name, ()))


def _residual(b: Builder, y: Any, other: Any) -> Any:
    torch, _ = modules(b)
    join = b.form.weighted({torch.add: 3, torch.sub: 1})
    return join(*(y, other) if b.form.chance(0.6) else (other, y), **{"alpha": 2} if b.odd(0.25) else {})


@sketch(
    "conv",
    "efficient_conv_bn_eval_graph_transform_inlined",
    "efficient_conv_bn_eval_graph_transform_decomposed",
    weight=1,
)
def convolution_and_batch_norm(b: Builder) -> None:
    _, F = modules(b)
    if b.form.chance(0.15) and not b.aim.endswith("decomposed"):
        rows, inner, channels = sizes(b, 3)
        middle = [channels] * b.odd(0.3)  # batch norm then works on another dimension than the linear's last
        y = F.linear(tensor(b, rows, *middle, inner), tensor(b, channels, inner, weight=True))
    else:
        y, channels, _ = _convolution(b)
    out = _batch_norm(b, y, channels, training=b.odd(0.06) and not b.setting.modules)
    b.give(_activation(b, out) if b.form.chance(0.4) else out, *[y] * b.odd(0.1))


@sketch("conv", "binary_folding", "mkldnn_fusion", "constant_fold", weight=0.7, frozen=True)
def frozen_block(b: Builder) -> None:
    torch, _ = modules(b)
    y, channels, rank = _convolution(b)
    for _ in range(b.form.integer(1, 2)):
        step = b.form.weighted({"norm": 3, "arithmetic": 3, "activation": 3, "residual": 1.5})
        if step == "norm":
            y = _batch_norm(b, y, channels)
        elif step == "arithmetic":
            shape = b.detail.weighted({(channels, *[1] * rank): 4, (1, channels, *[1] * rank): 2, (1,): 1, (): 1})
            name = b.form.pick(("add", "sub", "mul", "div"))
            other = tensor(b, *shape, weight=True, positive=name == "div") if b.form.chance(0.8) else 2.0
            y = getattr(torch, name)(y, other, **{"alpha": 2} if name in ("add", "sub") and b.odd(0.2) else {})
        elif step == "residual":
            y = _residual(b, y, tensor(b, channels, *[1] * rank) if b.odd(0.3) else torch.ones_like(y).cumsum(-1))
        else:
            y = _activation(b, y)
    b.give(y)


@sketch("frozen", "mkldnn_fusion", weight=0.3, frozen=True)
def frozen_layer(b: Builder) -> None:
    """oneDNN takes most linears only in half precision."""
    _, F = modules(b)
    dtype = "bfloat16" if "bfloat16" in b.setting.dtypes and b.detail.chance(0.6) else b.dtype
    *rows, inner, outer = sizes(b, b.form.pick((3, 4)))
    bias = tensor(b, outer, dtype=dtype, weight=True) if b.detail.chance(0.5) else None
    y = F.linear(tensor(b, *rows, inner, dtype=dtype), tensor(b, outer, inner, dtype=dtype, weight=True), bias)
    if b.form.chance(0.6):
        y = _residual(b, y, tensor(b, *rows * b.form.chance(0.6), outer, dtype=dtype, weight=b.detail.chance(0.3)))
    b.give(_activation(b, y) if b.form.chance(0.6) else y)


@sketch("conv", "recover_original_precision_folded_computation_ops", weight=0.05, frozen=True)
def wider_constant(b: Builder) -> None:
    """A half-precision layer, then arithmetic in float32, and a conversion back."""
    _, F = modules(b)
    b.also.append("binary_folding")
    dtype = b.detail.pick([name for name in HALVES if name in b.setting.dtypes] or [b.dtype])
    (rows, inner, outer), window = sizes(b, 3, 4), b.form.pick(((), (1, 1)))
    x = tensor(b, rows, inner, *(3 * size for size in window), dtype=dtype)
    weight, bias = (
        tensor(b, outer, inner, *window, dtype=dtype, weight=True),
        tensor(b, outer, dtype=dtype, weight=True),
    )
    y = (F.conv2d if window else F.linear)(x, weight, bias if b.detail.chance(0.6) else None)
    other = tensor(b, outer, *window, dtype="float32" if "float32" in b.setting.dtypes else dtype, weight=True)
    b.give((y * other if b.form.chance(0.5) else y + other).to(Const(dtype)))
