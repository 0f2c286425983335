"""Parallel linears: towers on their own inputs, heads on a shared one, and branches that feed each other."""

from fuzzer.sources import consumers, operands, spelling
from fuzzer.sources.builder import Builder, Value
from fuzzer.sources.groups import SiblingGroup, draw_group
from fuzzer.sources.recipes import recipe

_QUIRKS = {
    "dtype": 2, "no bias": 1.5, "bias shape": 2, "columns": 1, "rows": 0.4, "alpha": 1.5, "beta": 1.5,
    "dependent": 1, "input updated": 1.5, "weight updated": 0.7, "shared weight": 0.6, "vector weight": 0.3,
}  # fmt: skip


def _branch(b: Builder, group: SiblingGroup, i: int, x: Value, columns: int, style: str, earlier: list[Value]) -> Value:
    """One linear. `earlier` has the weights of the branches before it, and gets this one's."""
    columns += group.has("columns", i) * (1 + i % 3)
    shape = (columns, x.shape[-1]) if style.startswith("linear") else (x.shape[-1], columns)
    if group.has("vector weight", i) and style.startswith("linear"):
        return spelling.linear(b, x, operands.weight(b, shape[1:], x.dtype), None)
    reuse = group.has("shared weight", i) and earlier and (earlier[0].shape, earlier[0].dtype) == (shape, x.dtype)
    weight = earlier[0] if reuse else operands.weight(b, shape, x.dtype)
    earlier.append(weight)
    result_shape = (*x.shape[:-1], columns)
    bias = None
    if style.endswith("bias") != group.has("no bias", i):
        bias_shape = operands.broadcastable(b, result_shape) if group.has("bias shape", i) else (columns,)
        bias = operands.weight(b, bias_shape, x.dtype)
    if style.startswith("linear"):
        return spelling.linear(b, x, weight, bias)
    if bias is None:
        return spelling.matmul(b, x, weight)
    kwargs = {name: operands.scalar(b) for name in ("alpha", "beta") if group.has(name, i)}
    return b.op("torch.addmm", (bias, x, weight), kwargs, like=x, shape=result_shape, contiguous=True)


@recipe("fanout", "batch_linear", "batch_linear_lhs", "batch_linear_post_grad", "group_linear", weight=7)
def parallel_linears(b: Builder) -> list[Value]:
    group = draw_group(b, _QUIRKS)
    shared = b.form.chance(0.95 if b.aim == "batch_linear_lhs" else 0.3)
    by_function = b.aim in ("batch_linear", "batch_linear_lhs") and not b.odd(0.03)
    style = b.form.weighted({"linear bias": 3, "linear": 1, "addmm bias": 4 * (not by_function), "mm": not by_function})
    x = operands.subject(b, 3 if style.startswith("linear") and b.odd(0.06) else 2)
    columns = x.shape[-1] if group.quirk == "dependent" else b.size()
    if group.quirk == "bias shape" and x.shape[0] and b.detail.chance(0.4):
        columns = x.shape[0]
    results: list[Value] = []
    weights: list[Value] = []
    for i in range(group.width):
        dtype = b.other_dtype() if group.has("dtype", i) and not b.setting.autocast else b.dtype
        shape = spelling.resized(x.shape, 0, x.shape[0] + group.has("rows", i))
        if group.has("dependent", i) and results:
            source = b.detail.pick(results)
            source = spelling.activation(b, source, "tanh") if group.width > 8 or b.form.chance(0.5) else source
        elif (shared or i == 0) and (shape, dtype) == (x.shape, x.dtype):
            source = x
        else:
            source = operands.tensor(b, shape, dtype)
        results.append(_branch(b, group, i, source, columns, style, weights))
        if group.width < 20 or len(group.odd_members) == 1:
            if group.has("input updated", i):
                consumers.update(b, source)
            if group.has("weight updated", i):
                consumers.update(b, weights[-1])
    return consumers.consume_group(b, results)


@recipe("frozen", "concat_linear", "mkldnn_fusion", weight=0.3)
def frozen_heads(b: Builder) -> list[Value]:
    """Projections of one input, as in attention. Freezing joins their constant weights."""
    quirk = b.form.pick(("", "", "bias shape", "columns", "alpha", "beta", "no bias", "input updated"))
    width = b.form.pick((3, 3, 2, 4))
    group = SiblingGroup(
        width, quirk, frozenset(range(width)) if b.detail.chance(0.3) else frozenset({b.detail.integer(0, width - 1)})
    )
    style = b.form.pick(("linear bias", "linear", "addmm bias", "mm"))
    x, columns = operands.subject(b, 3 if style.startswith("linear") and b.form.chance(0.3) else 2), b.size()
    results = []
    for i in range(width):
        results.append(_branch(b, group, i, x, columns, style, []))
        if group.has("input updated", i):
            consumers.update(b, x)
    return consumers.consume_group(b, results)


@recipe("frozen", "binary_folding", "mkldnn_fusion", weight=0.35)
def frozen_scale_and_shift(b: Builder) -> list[Value]:
    """A linear followed by arithmetic with constants, which freezing folds into its weights."""
    group = SiblingGroup(1, b.form.pick(("", "", "bias shape", "alpha", "beta")), frozenset({0}))
    style = b.form.pick(("linear bias", "linear", "addmm bias", "mm"))
    x = operands.subject(b, 3 if style.startswith("linear") and b.form.chance(0.3) else 2)
    y = _branch(b, group, 0, x, b.size(), style, [])
    for _ in range(b.form.weighted({1: 3, 2: 1})):
        name = b.form.pick(("add", "sub", "mul", "div"))
        shape = operands.broadcastable(b, y.shape) if b.odd(0.3) else y.shape[-1:]
        constant: Value | float = operands.scalar(b) or 2
        if b.form.chance(0.7):
            dtype = b.other_dtype() if b.odd(0.1) else b.dtype
            constant = operands.tensor(b, shape, dtype, weight=True, positive=name == "div")
        if b.odd(0.06):
            b.give(y)
        y = spelling.binary(
            b, name, y, constant, spelling.scaling(b, probability=0.3) if name in ("add", "sub") else None
        )
    return consumers.consume(b, y)
