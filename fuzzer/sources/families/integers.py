"""Integer and bool operands, and products with quantized weights."""

import math

from fuzzer.model.case import Const, Data, Fill
from fuzzer.sources.builder import Builder
from fuzzer.sources.recipes import sketch
from fuzzer.sources.sketch import call, constant, modules, plain, sizes, tensor

_SMALL = Data(Fill.INTEGERS, 5.0)


@sketch("integers", "remove_noop_ops", "constant_fold_uniform_value", weight=0.6, trains=False, exact=True)
def integer_arithmetic(b: Builder) -> None:
    torch, _ = modules(b)
    shape = sizes(b, 2)
    x, y = (plain(b, shape, b.detail.pick(("int64", "int32", "int8", "uint8", "bool")), _SMALL) for _ in range(2))
    x = x * 1 if b.form.chance(0.8) else x + 0
    steps = (
        lambda: x.floor(), lambda: x.round(), lambda: x**1, lambda: x * 0, lambda: x * 1.0,
        lambda: x / 1, lambda: x + 0.0,
        lambda: x * y, lambda: x // 2, lambda: x % 3, lambda: torch.where(y > 0, x, 0), lambda: x.cumsum(-1),
        lambda: x + torch.zeros_like(y), lambda: x * torch.ones_like(y),
    )  # fmt: skip
    for _ in range(b.form.integer(1, 3)):
        x = b.form.pick(steps)()
    b.give(torch.cat([x, y]) if b.form.chance(0.2) else x)


@sketch("integers", "woq_int8", weight=0.3, trains=False, exact=True)
def weight_only_int8(b: Builder) -> None:
    _, F = modules(b)
    dtype = b.dtype if b.odd(0.2) else "bfloat16"
    inner, columns = (b.detail.pick((16, 32, 8, 5, 24)) for _ in range(2))
    x = tensor(b, *sizes(b, b.form.pick((2, 1))), inner, dtype=dtype)
    weight = constant(b, (columns, inner), "int8", Data(Fill.INTEGERS, 100.0))
    shape = b.detail.pick(((1,), (1, columns), ())) if b.odd(0.2) else (columns,)
    scales = constant(b, shape, b.detail.pick(("bfloat16", "float32")) if dtype != "bfloat16" or b.odd(0.1) else dtype)
    y = F.linear(x, weight.to(Const(dtype))) if b.form.chance(0.6) else x @ weight.t().to(Const(dtype))
    b.give(y * scales)


@sketch("integers", "_int_mm_weight_prepack", weight=0.1, frozen=True, exact=True)
def int8_product(b: Builder) -> None:
    """Both operands are quantized, with one scale for all rows or for each."""
    lead, inner, columns = sizes(b, b.form.pick((2, 2, 1))), *(b.detail.pick((16, 32, 8)) for _ in range(2))
    x, rows = plain(b, (*lead, inner), "int8", Data(Fill.INTEGERS, 100.0)), math.prod(lead)
    weight = constant(b, (inner, columns), "int8", Data(Fill.INTEGERS, 100.0))
    per_row = plain(b, b.detail.pick(((rows, 1), (rows, 1), (1, 1))), data=Data(Fill.POSITIVE))
    y = call(b, "torch._int_mm", x.reshape(rows, inner), weight).to(Const(b.dtype))
    y = y * (per_row.expand(rows, columns) if b.form.chance(0.5) else per_row) * constant(b, [columns])
    y = y.reshape(*lead, columns)
    if b.form.chance(0.6):
        y = y + constant(b, [columns])
        y = y.reshape(rows, columns).reshape(*lead, columns) if b.form.chance(0.5) else y
    b.give(y)


@sketch("integers", "concat_linear", weight=0.06, frozen=True, exact=True)
def int8_heads(b: Builder) -> None:
    rows, inner, columns = sizes(b, 3)
    x = plain(b, (rows, inner), "bfloat16")
    for _ in range(b.form.pick((3, 3, 2, 4))):
        width = columns + b.odd(0.1)
        weight = constant(b, (inner, width), "int8", Data(Fill.INTEGERS, 100.0))
        b.give((x @ weight.to(Const("bfloat16"))) * constant(b, (1 if b.odd(0.1) else width,), "bfloat16"))


@sketch("integers", "remove_noop_ops", weight=0.4, trains=False, exact=True, needs_gpu=True)
def float8_product(b: Builder) -> None:
    torch, _ = modules(b)
    rows, inner, columns = (b.detail.pick((16, 32, 48)) for _ in range(3))
    first, second = (plain(b, (), "float32", Data(Fill.POSITIVE)) for _ in range(2))
    weight = plain(b, (columns, inner), "float8_e4m3fn").t()
    if b.form.chance(0.5):
        x = (plain(b, (rows, inner), "float32") / first).clamp(-448, 448).to(torch.float8_e4m3fn)
    else:
        x = plain(b, (rows, inner), "float8_e4m3fn")
    y = call(b, "torch._scaled_mm", x, weight, first, second, out_dtype=Const(b.detail.pick(("bfloat16", "float32"))))
    b.give(b.form.pick((lambda: y * first, lambda: y.relu(), lambda: y))())
