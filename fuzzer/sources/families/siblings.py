"""Sibling groups of the other operators that have a batch fusion."""

from typing import Any

from fuzzer.sources import consumers, operands, spelling
from fuzzer.sources.builder import Builder, Value
from fuzzer.sources.groups import SiblingGroup, draw_group
from fuzzer.sources.recipes import recipe

_COMMON = {"dtype": 2.0, "shape": 0.5, "dependent": 1.2, "input updated": 1.5, "same input": 0.5}
# For each operator: how the batch fusion expects it, and sets of arguments by name.
_UNARY: dict[str, tuple[str, tuple[dict[str, Any], ...]]] = {
    "relu": ("F.relu", ({}, {"inplace": False}, {"inplace": True})),
    "tanh": ("torch.tanh", ({},)),
    "sigmoid": ("torch.sigmoid", ({},)),
    "detach": ("torch.detach", ({},)),
    "nan_to_num": (
        "torch.nan_to_num",
        ({}, {"nan": 1.0}, {"nan": 0.0, "posinf": 2.0}, {"nan": 0.5, "posinf": 3.0, "neginf": -3.0}),
    ),
    "clamp": ("torch.clamp", ({"min": -0.5, "max": 0.5}, {"min": 0.0}, {"min": -1, "max": 0.25}, {"max": 0.0})),
    "dropout": ("F.dropout", ({"p": 0.5, "training": False}, {"p": 0.0}, {"p": 1.0}, {"p": 0.1, "training": False})),
}


def _sources(b: Builder, group: SiblingGroup, integers: bool = False) -> list[Value]:
    """One operand for each member: inputs, or the pieces of one tensor."""
    x = operands.subject(b, b.form.weighted({2: 8, 1: 1, 3: 2, 0: 0.3}))
    origin = b.form.weighted({"inputs": 6, "split": 2, "unbind": 1})
    if origin == "split" and x.numel and x.rank:
        dim = b.detail.integer(0, x.rank - 1)
        whole = operands.operand(b, spelling.resized(x.shape, dim, x.shape[dim] * group.width))
        sources = spelling.split(b, whole, [x.shape[dim]] * group.width, dim)
    elif origin == "unbind":
        sources = spelling.unbind(b, operands.operand(b, (group.width, *x.shape)), 0)
    else:
        sources = [x, *(operands.tensor(b, x.shape) for _ in range(group.width - 1))]
    dtype = b.other_dtype(integers)
    for i in sorted(group.odd_members):
        if group.quirk == "dtype":
            sources[i] = operands.tensor(b, x.shape, dtype)
        elif group.quirk == "shape":
            sources[i] = operands.tensor(b, (2, *x.shape))
        elif group.quirk == "same input":
            sources[i] = sources[i - 1]
    return sources


def _source(group: SiblingGroup, i: int, sources: list[Value], results: list[Value]) -> Value:
    return results[-1] if group.has("dependent", i) and results else sources[i]


def _in_order_of_use(b: Builder, group: SiblingGroup, results: list[Value]) -> list[Value]:
    """A fusion meets the members in this order, so it has to see a dependency from either end."""
    return results[::-1] if group.quirk == "dependent" and b.detail.chance(0.5) else results


def _after(b: Builder, group: SiblingGroup, i: int, source: Value) -> None:
    if group.has("input updated", i) and (group.width < 20 or len(group.odd_members) == 1):
        consumers.update(b, source)


@recipe("siblings", *(f"batch_{name}" for name in _UNARY), weight=7)
def unary_siblings(b: Builder) -> list[Value]:
    name = b.form.pick(list(_UNARY))
    name = b.aim.rpartition("batch_")[2].removeprefix("aten_") if b.aim else name
    op, argument_sets = _UNARY[name]
    group = draw_group(b, {**_COMMON, "arguments": 3 * (len(argument_sets) > 1), "spelling": 1})
    usual, unusual = b.detail.pick(argument_sets[:2] if name == "relu" else argument_sets), b.detail.pick(argument_sets)
    positional = b.odd(0.3)
    sources = _sources(b, group, integers=name != "dropout")
    results: list[Value] = []
    for i in range(group.width):
        x, arguments = _source(group, i, sources, results), unusual if group.has("arguments", i) else usual
        if arguments.get("inplace") and not b.can_write(x):
            arguments = {}
        args: tuple[Any, ...] = (x,)
        if group.has("spelling", i):
            args, arguments = (), {"input": x, **arguments}
        elif positional and "inplace" not in arguments and list(arguments) != ["max"]:
            args, arguments = (x, *arguments.values()), {}
        keeps_dtype = name in ("relu", "detach", "nan_to_num")
        dtype = x.dtype if keeps_dtype else spelling.floating(x)
        results.append(b.op(op, args, arguments, like=x, dtype=dtype, view=name in ("detach", "dropout")))
        _after(b, group, i, x)
    if b.aim in ("batch_detach", "batch_nan_to_num", "batch_clamp", "batch_dropout") and b.form.chance(0.5):
        b.give(*results)  # these fusions also key on the first user, which this makes the same for all
        return results
    return consumers.consume_group(b, _in_order_of_use(b, group, results))


@recipe("siblings", "batch_aten_relu", "batch_aten_tanh", "batch_aten_sigmoid", weight=1.5)
def activation_siblings(b: Builder) -> list[Value]:
    b.aim = b.aim or b.form.pick(("batch_aten_relu", "batch_aten_tanh", "batch_aten_sigmoid"))
    return unary_siblings(b)


@recipe("siblings", "batch_aten_add", "batch_aten_sub", "batch_aten_mul", "batch_aten_div", weight=3)
def binary_siblings(b: Builder) -> list[Value]:
    name = b.form.pick(("add", "sub", "mul", "div"))
    name = b.aim.rpartition("_")[2] if b.aim else name
    group = draw_group(b, {**_COMMON, "keyword": 3 * (name != "mul"), "other dtype": 1, "broadcast": 1, "scalar": 1})
    sources = _sources(b, group, integers=True)
    other_dtype, number = b.other_dtype(integers=True), operands.scalar(b)
    keyword = {"rounding_mode": b.detail.pick(("floor", "trunc"))} if name == "div" else {"alpha": number}
    results: list[Value] = []
    for i in range(group.width):
        x = _source(group, i, sources, results)
        other: Value | float = number or 2
        if not group.has("scalar", i):
            shape = operands.broadcastable(b, x.shape) if group.has("broadcast", i) else x.shape
            dtype = other_dtype if group.has("other dtype", i) else x.dtype
            other = operands.tensor(b, shape, dtype, positive=name == "div")
        results.append(spelling.binary(b, name, x, other, keyword if group.has("keyword", i) else None))
        _after(b, group, i, x)
    return consumers.consume_group(b, _in_order_of_use(b, group, results))


@recipe("siblings", "batch_layernorm", weight=1.5)
def layer_norm_siblings(b: Builder) -> list[Value]:
    group = draw_group(
        b, {**_COMMON, "eps": 1.5, "no weight": 1, "no bias": 1, "normalized shape": 1, "float32 weight": 1}
    )
    sources = [x if x.rank and x.numel else operands.tensor(b, (3, 4), x.dtype) for x in _sources(b, group)]
    has_weight, has_bias, by_keyword = not b.odd(0.2), not b.odd(0.2), b.odd(0.2)
    depth, eps = 2 if b.odd(0.2) else 1, b.detail.pick((1e-5, None, 1e-2))
    results: list[Value] = []
    for i in range(group.width):
        x = _source(group, i, sources, results)
        normalized = x.shape[-(3 - depth if group.has("normalized shape", i) else depth) :]
        widens = group.has("float32 weight", i) and x.dtype != "float64" and "float32" in b.setting.dtypes
        dtype = "float32" if widens and not b.setting.device.startswith("cuda") else x.dtype
        weight, bias = (
            operands.tensor(b, normalized, dtype, weight=True) if present != group.has(quirk, i) else None
            for present, quirk in ((has_weight, "no weight"), (has_bias, "no bias"))
        )
        own_eps = 0.5 if group.has("eps", i) else eps
        rest = {"weight": weight, "bias": bias} | ({} if own_eps is None else {"eps": own_eps})
        args, kwargs = ((), rest) if by_keyword else (tuple(rest.values()), {})
        results.append(b.op("F.layer_norm", (x, normalized, *args), kwargs, like=x))
        _after(b, group, i, x)
    return consumers.consume_group(b, _in_order_of_use(b, group, results))


@recipe("siblings", "unbind_stack_aten_pass", "unbind_stack_pass", weight=0.9)
def layered_siblings(b: Builder) -> list[Value]:
    """Two groups in a row. One batch fusion unbinds what the next one stacks, and a later pass cancels the two."""
    names = b.detail.shuffled(("relu", "tanh", "sigmoid"))[:2]
    if b.aim:
        b.also += [f"batch_{'aten_' * ('aten' in b.aim)}{name}" for name in names]
    group = draw_group(b, {"permuted": 1, "used twice": 1, "dropped": 1})
    x = operands.subject(b, 2)
    members = [x, *(operands.tensor(b, x.shape) for _ in range(group.width - 1))]
    members = [b.op(_UNARY[names[0]][0], (member,), like=member) for member in members]
    if group.quirk in ("used twice", "dropped"):
        b.give(members.pop() if group.quirk == "dropped" else b.detail.pick(members))
    members = b.detail.shuffled(members) if group.quirk == "permuted" else members
    return consumers.consume_group(b, [b.op(_UNARY[names[1]][0], (member,), like=member) for member in members])
