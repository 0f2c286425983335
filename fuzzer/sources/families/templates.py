"""Programs of the `kernels` family whose main kernel comes from a template: products, and flex attention."""

import math
from collections.abc import Callable
from typing import Any

from fuzzer.model.decisions import LOWERING, SCHEDULING
from fuzzer.model.operators import FLEX
from fuzzer.model.passes import TEMPLATE, TEMPLATE_EPILOGUE, TEMPLATE_PROLOGUE
from fuzzer.sources.builder import Builder
from fuzzer.sources.families.kernels import SIZES
from fuzzer.sources.recipes import sketch
from fuzzer.sources.sketch import DEVICE, call, constant, plain
from fuzzer.sources.steps import layers, pointwise, views
from fuzzer.sources.steps.control import lambda_of
from fuzzer.sources.steps.growing import extend, give
from fuzzer.sources.steps.strand import End, Strand

_WIDTHS = (16, 32, 24, 17, 64, 5, 130)
_SIBLINGS = "grouped_gemm_pass"


@sketch("kernels", TEMPLATE_EPILOGUE, TEMPLATE_PROLOGUE, TEMPLATE, weight=1.5, trains=False, needs_gpu=True)
def fused_product(b: Builder) -> None:
    rows = [b.detail.weighted(SIZES) + 1 for _ in range(b.form.integer(1, 2))]
    s = Strand(b, [], (*rows, b.detail.pick(_WIDTHS)), b.dtype)
    extend(s, b.form.integer(b.aim == TEMPLATE_PROLOGUE, 2), pointwise)
    if s.dtype != b.dtype:
        s.cast(b.dtype)
    layers.linear(s)
    extend(s, b.form.integer(b.aim == TEMPLATE_EPILOGUE, 2), pointwise)
    extend(s, b.form.integer(0, 2))
    give(s)


@sketch("kernels", TEMPLATE_EPILOGUE, TEMPLATE, weight=0.2, frozen=True)
@sketch("kernels", _SIBLINGS, weight=0.02, frozen=True)
def product_with_constant(b: Builder) -> None:
    """The template for C++ packs its weight, unless the product is batched. Siblings may share one kernel."""
    rows, dtype = [b.detail.weighted(SIZES) for _ in range(b.form.integer(1, 2))], _templated_dtype(b)
    if b.aim == _SIBLINGS and "bfloat16" in b.setting.dtypes:  # oneDNN takes float32 only in some builds
        dtype = "bfloat16"
    inner, width = (b.detail.pick(_WIDTHS) for _ in range(2))
    x, known = plain(b, (*rows, inner), dtype), list[End]()
    for _ in range(b.form.integer(2, 3) if b.aim == _SIBLINGS else b.form.pick((1, 1, 2))):
        s = Strand(b, known, (*rows, width), dtype)
        if len(rows) > 1 and b.aim != _SIBLINGS and s.chance(0.3):
            s.to(x @ plain(b, (rows[0], inner, width), dtype))
        else:
            bias = constant(b, [width], dtype) if s.chance(0.6) else None
            s.to(s.F.linear(x, constant(b, (width, inner), dtype), bias))
        extend(s, b.form.chance(0.3), views)
        extend(s, b.form.integer(b.aim == TEMPLATE_EPILOGUE, 2), pointwise)
        give(s)


@sketch("kernels", TEMPLATE, weight=0.15, trains=False)
@sketch("kernels", LOWERING, SCHEDULING, weight=0.05, trains=False)
def flex_attention(b: Builder) -> None:
    """Each score is changed by its value, its position, or a tensor that is read there. Whole blocks may be masked."""
    (batch, heads, group), dtype = (b.detail.pick(each) for each in ((1, 2), (1, 2, 3), (1, 1, 2))), _templated_dtype(b)
    rows, keys = (b.detail.pick((1, 5, 16, 33, 33, 130)) for _ in range(2))
    s = Strand(b, [], (batch, heads * group, rows, width := b.detail.pick((16, 32, 24))), dtype)
    k, v = (s.new((batch, heads, keys, width)) for _ in range(2))
    by_head, by_key = (plain(b, [size], "float32") for size in (heads * group, keys))
    masks: tuple[Callable[..., Any], ...] = (
        lambda item, head, row, key: row >= key,
        lambda item, head, row, key: (row - key).abs() <= 20,
        lambda item, head, row, key: (row - key + item + head) % 3 != 1,
    )
    changes: tuple[Callable[..., Any], ...] = (
        lambda score, item, head, row, key: score + (row - key) * by_head[head] * 0.1,
        lambda score, item, head, row, key: score + by_key[key],
        lambda score, *_: (score / 2).tanh() * 2,
        lambda score, *where: s.torch.where(s.pick(masks)(*where), score, s.pick((-math.inf, 0.0))),
    )
    options: dict[str, Any] = {"scale": s.pick((None, None, 0.3)), "enable_gqa": group > 1}
    if s.chance(0.4) and (mask := lambda_of(s, 4, s.pick(masks))):
        options["block_mask"] = call(b, f"{FLEX}.create_block_mask", mask, batch, heads * group, rows, keys, DEVICE)
    change = lambda_of(s, 5, s.pick(changes)) if s.chance(0.8) else None
    b.give(call(b, f"{FLEX}.flex_attention", s.x, k, v, change, **options).contiguous())


def _templated_dtype(b: Builder) -> str:
    """There is no template for float64."""
    return next((name for name in (b.dtype, *b.setting.dtypes) if name != "float64"), b.dtype)
