"""The blocks of a language model, as serving engines' passes expect to meet them."""

import math
from typing import Any

from fuzzer.model.case import Const, Data, Fill
from fuzzer.sources.builder import Builder
from fuzzer.sources.recipes import sketch
from fuzzer.sources.sketch import DEVICE, modules, plain, sizes, tensor


def _hidden(b: Builder) -> tuple[Any, list[int]]:
    shape = [*sizes(b, b.form.pick((1, 2, 1))), b.detail.pick((8, 16, 4, 6, 32, 64))]
    return tensor(b, *shape), shape


def rms_norm(b: Builder, x: Any, width: int) -> Any:
    torch, F = modules(b)
    weight, eps = tensor(b, width, weight=True), b.detail.pick((1e-6, 1e-5, 1e-6, 1e-2))
    if b.form.chance(0.12):
        return F.rms_norm(x, (width,), weight, eps)
    widens = b.form.chance(0.5) and "float32" in b.setting.dtypes
    x = x.to(torch.float32) if widens else x
    variance = (x.pow(2) if b.form.chance(0.8) else x * x).mean(-1, keepdim=True)
    y = x * torch.rsqrt(variance + eps) if b.form.chance(0.8) else x / torch.sqrt(variance + eps)
    y = y.to(Const(b.dtype)) if widens else y
    return weight * y if b.form.chance(0.5) else y * weight


def quantized(b: Builder, x: Any) -> Any:
    torch, _ = modules(b)
    if b.form.chance(0.5):
        scale = x.abs().amax(-1, keepdim=True).clamp(min=1e-3) / 127
    else:
        scale = plain(b, b.detail.pick(((), (1,))), data=Data(Fill.POSITIVE))
    steps = (x / scale).round().clamp(-128, 127)
    return steps.to(torch.int8) if b.form.chance(0.6) else steps * scale


@sketch("transformer", "pointless_convert", "reciprocal_sqrt_to_rsqrt", "merge_std_var", weight=0.8)
def norm(b: Builder) -> None:
    torch, F = modules(b)
    x, shape = _hidden(b)
    if b.form.chance(0.35):
        x = x + tensor(b, *shape)
        b.give(x)
    if b.aim == "merge_std_var":
        b.give(x.var(-1, keepdim=True), x.std(-1, keepdim=True, correction=int(not b.odd(0.2))))
    elif b.aim == "reciprocal_sqrt_to_rsqrt":
        b.give((x - x.mean(-1, keepdim=True)) * (1 / torch.sqrt(x.var(-1, keepdim=True) + 1e-5)))
    elif b.form.chance(0.25):
        b.give(F.layer_norm(x, shape[-1:], tensor(b, shape[-1], weight=True), tensor(b, shape[-1], weight=True)))
    else:
        y = rms_norm(b, x, shape[-1])
        b.give(quantized(b, y) if b.form.chance(0.3) else y)


@sketch("transformer", "reorder_for_locality", weight=0.5)
def gated_mlp(b: Builder) -> None:
    _, F = modules(b)
    (x, shape), inner, form = _hidden(b), b.detail.pick((8, 4, 6, 16)), b.form.pick(("chunk", "slices", "two", "given"))
    if form == "given":
        gate, up, inner = x, tensor(b, *shape), shape[-1]
    elif form == "two":
        gate, up = (F.linear(x, tensor(b, inner, shape[-1], weight=True)) for _ in range(2))
    else:
        both = F.linear(x, tensor(b, 2 * inner, shape[-1], weight=True))
        gate, up = both.chunk(2, -1).pieces(2) if form == "chunk" else (both[..., :inner], both[..., inner:])
    gate = b.form.pick((F.silu, F.silu, F.gelu, lambda g: F.gelu(g, approximate="tanh")))(gate)
    y = gate * up if b.form.chance(0.8) else up * gate
    if b.form.chance(0.4):
        y = F.linear(y, tensor(b, shape[-1], inner, weight=True))
    b.give(quantized(b, y) if b.form.chance(0.15) else y)


@sketch("transformer", "remove_noop_ops", weight=0.4)
def rotary_embedding(b: Builder) -> None:
    torch, _ = modules(b)
    (batch, heads, length), half = sizes(b, 3, 4), b.detail.pick((4, 2, 8, 3))
    style = b.form.pick(("rotate half", "rotate half", "two halves", "interleaved"))
    cos, sin = (tensor(b, length, 2 * half if style == "rotate half" else half) for _ in range(2))
    for _ in range(b.form.integer(1, 2)):
        x = tensor(b, batch, heads, length, 2 * half)
        if style == "interleaved":
            even, odd = x[..., ::2], x[..., 1::2]
            b.give(torch.stack([even * cos - odd * sin, odd * cos + even * sin], -1).flatten(-2))
            continue
        first, second = x.chunk(2, -1).pieces(2) if b.form.chance(0.4) else (x[..., :half], x[..., half:])
        if style == "rotate half":
            b.give(x * cos + torch.cat([-second, first], dim=-1) * sin)
        else:
            b.give(torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1))


@sketch("transformer", "div_softmax_pattern", "mul_softmax_pattern", weight=0.5)
def temperature(b: Builder) -> None:
    """One for all, for each row, or for each class. It may be negative, and the scores so large that they overflow."""
    shape = sizes(b, b.form.pick((2, 3, 2, 1)), 4)
    x, dim = (
        plain(b, shape, data=Data(value=b.detail.pick((1.0, 1.0, 100.0)))),
        b.detail.integer(-len(shape), len(shape) - 1),
    )
    own = [size if b.detail.chance(0.5) else 1 for size in shape]
    own[dim] = shape[dim] if b.odd(0.3) else 1
    own = [2, *own] if b.odd(0.1) else own[b.detail.integer(0, len(own)) * b.detail.chance(0.4) :]
    scale = tensor(b, *own) if b.form.chance(0.7) else b.detail.pick((2.0, -2.0, 0.5, -0.5, 3, -3))
    divides = b.aim == "div_softmax_pattern" or (not b.aim and b.form.chance(0.5))
    b.give((x / scale if divides else x * scale).softmax(dim))


@sketch(
    "transformer", "fuse_attention", "div_softmax_pattern", "mul_softmax_pattern", "_decompose_cpu_flash_attention",
    weight=1.2,
)  # fmt: skip
def attention(b: Builder) -> None:
    torch, F = modules(b)
    (batch, heads, length), width = sizes(b, 3, 5), b.detail.pick((8, 4, 16))
    keys = length if b.detail.chance(0.6) else length + 2
    if b.form.chance(0.5):
        q, k, v = (tensor(b, batch, rows, heads, width).transpose(1, 2) for rows in (length, keys, keys))
    else:
        q, k, v = (tensor(b, batch, heads, rows, width) for rows in (length, keys, keys))
    if b.aim == "_decompose_cpu_flash_attention":
        b.give(F.scaled_dot_product_attention(q, k, v, is_causal=b.odd(0.1), scale=0.3 if b.odd(0.3) else None))
        return
    scores = q @ k.transpose(-2, -1)
    scale = b.detail.pick((-2.0, 0.5, 3)) if b.odd(0.2) else math.sqrt(width)
    scores = scores * (1 / scale) if b.aim == "mul_softmax_pattern" or b.form.chance(0.3) else scores / scale
    mask = b.form.weighted({"none": 3, "added": 2, "causal": 1}) if b.aim == "fuse_attention" or not b.aim else "none"
    if mask == "added":
        scores = scores + tensor(b, *b.detail.pick(((batch, 1, 1, keys), (length, keys), (1, heads, length, keys))))
    elif mask == "causal":
        scores = scores.masked_fill(torch.ones(length, keys, dtype=torch.bool, device=DEVICE).triu(1), -math.inf)
    weights = scores.softmax(-1)
    b.give(weights if b.aim.endswith("softmax_pattern") else weights @ v, *[weights] * b.odd(0.05))
