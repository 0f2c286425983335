"""What happens to a value once it is made. A pass that is right for one consumer is often wrong for another."""

from collections.abc import Callable, Sequence

from fuzzer.model.case import Const
from fuzzer.model.vocabulary import FLOATS
from fuzzer.sources import operands, spelling
from fuzzer.sources.builder import Builder, Value
from fuzzer.sources.stress import Feature

Consumer = Callable[[Builder, Value], Value]
_BOUNDS: tuple[dict[str, float], ...] = ({"min": 0}, {"min": -1, "max": 1}, {"max": 0.5}, {"min": 0, "max": 6})
_UNARY = ("torch.neg", "torch.abs", "torch.sin", "torch.cos", "torch.erf", "torch.square", "F.leaky_relu", "F.softplus")


def unary(b: Builder, x: Value) -> Value:
    return b.op(b.form.pick(_UNARY), (x,), like=x)


def bounded(b: Builder, x: Value) -> Value:
    """Functions with a limited domain or range, behind what keeps their argument inside it."""
    name = b.form.pick(("exp", "sqrt", "rsqrt", "log", "reciprocal", "pow"))
    if name == "exp":
        return b.op("torch.exp", (b.op("torch.tanh", (x,), like=x),), like=x)
    safe = b.op("operator.add", (b.op("torch.abs", (x,), like=x), 1), like=x)
    return b.op(f"torch.{name}", (safe, b.detail.pick((2, 0.5, -1, 1, 0))) if name == "pow" else (safe,), like=x)


def with_scalar(b: Builder, x: Value) -> Value:
    name, number = b.form.pick(("mul", "add", "sub", "div")), operands.scalar(b)
    if name in ("mul", "sub") and b.detail.chance(0.2):
        return b.op(f"operator.{name}", (number, x), like=x)
    kwargs = spelling.scaling(b, probability=0.1) if name in ("add", "sub") else None
    return spelling.binary(b, name, x, (number or 4) if name == "div" else number, kwargs)


def with_tensor(b: Builder, x: Value) -> Value:
    name = b.form.pick(("add", "mul", "sub", "div"))
    shape = operands.broadcastable(b, x.shape) if b.odd(0.3, Feature.BROADCASTS) else x.shape
    dtype = b.other_dtype() if b.odd(0.1) else x.dtype
    if name == "div":
        return spelling.binary(b, name, x, operands.tensor(b, shape, dtype, positive=True))
    other = x if b.form.chance(0.1) else operands.operand(b, shape, dtype)
    first, second = (other, x) if b.form.chance(0.4) else (x, other)
    return spelling.binary(b, name, first, second, None if name == "mul" else spelling.scaling(b))


def selecting(b: Builder, x: Value) -> Value:
    name = b.form.pick(("clamp", "maximum", "minimum", "where"))
    if name == "clamp":
        return b.op("torch.clamp", (x,), b.detail.pick(_BOUNDS), like=x)
    other = operands.operand(b, x.shape, x.dtype)
    args = (b.op("operator.gt", (other, 0), like=other, dtype="bool"), x, other) if name == "where" else (x, other)
    return b.op(f"torch.{name}", args, like=x, contiguous=x.contiguous and other.contiguous)


def cast(b: Builder, x: Value) -> Value:
    dtype = b.other_dtype()
    converted = b.op("Tensor.to", (x, Const(dtype)), like=x, dtype=dtype, view=True)
    return b.op("Tensor.to", (converted, Const(x.dtype)), like=x, view=True) if b.form.chance(0.4) else converted


def reduction(b: Builder, x: Value) -> Value:
    if not x.rank or not x.numel or b.form.chance(0.15):
        return b.op("Tensor.sum", (x,), like=x, shape=(), contiguous=True)
    name, dim = (
        b.form.pick(("sum", "mean", "softmax", "amax", "log_softmax", "layer_norm")),
        b.detail.integer(0, x.rank - 1),
    )
    spelled = dim - x.rank * b.detail.chance(0.5)
    if name == "layer_norm":
        return b.op("F.layer_norm", (x, x.shape[-1:]), like=x)
    if name.endswith("softmax"):
        return b.op(f"torch.{name}", (x, spelled), like=x)
    if b.detail.chance(0.3):
        return b.op(f"Tensor.{name}", (x, spelled), {"keepdim": True}, like=x, shape=spelling.resized(x.shape, dim, 1))
    return b.op(f"Tensor.{name}", (x, spelled), like=x, shape=x.shape[:dim] + x.shape[dim + 1 :])


def view(b: Builder, x: Value) -> Value:
    name = b.form.pick(("flat", "flat", "transpose", "unsqueeze", "slice", "regroup", "permute"))
    if name == "flat" or not x.rank:
        return spelling.reshape(b, x, (x.numel,))
    dim = b.detail.integer(0, x.rank - 1)
    if name == "unsqueeze":
        return b.op("Tensor.unsqueeze", (x, dim), like=x, shape=(*x.shape[:dim], 1, *x.shape[dim:]), view=True)
    if name == "slice":
        part = b.detail.pick((slice(1, None), slice(None, -1), slice(None, None, 2), slice(None)))
        shape = spelling.resized(x.shape, dim, len(range(x.shape[dim])[part]))
        index = (*[slice(None)] * dim, part) if dim else part
        return b.op("operator.getitem", (x, index), like=x, shape=shape, contiguous=False, view=True)
    if name == "regroup":
        return spelling.reshape(b, x, x.shape[::-1])
    if name == "permute":
        order = b.detail.shuffled(range(x.rank))
        return b.op(
            "Tensor.permute", (x, *order), like=x, shape=[x.shape[d] for d in order], contiguous=False, view=True
        )
    shape = spelling.resized(spelling.resized(x.shape, dim, x.shape[-1]), x.rank - 1, x.shape[dim])
    return b.op("Tensor.transpose", (x, dim, -1), like=x, shape=shape, contiguous=False, view=True)


def copy(b: Builder, x: Value) -> Value:
    op = b.form.pick(("Tensor.clone", "Tensor.contiguous", "Tensor.detach"))
    return b.op(op, (x,), like=x, contiguous=x.contiguous or op == "Tensor.contiguous", view=True)


def update(b: Builder, x: Value) -> Value:
    """Change `x` in place, directly or through a view. Where that is not allowed, nothing happens."""
    if b.can_write(x):
        target = view(b, x) if b.form.chance(0.3) else x
        op, args = b.detail.pick(
            (("Tensor.add_", (1,)), ("Tensor.mul_", (2,)), ("Tensor.relu_", ()), ("operator.iadd", (3,)))
        )
        b.op(op, (target, *args), like=target, view=True)
    return x


POINTWISE: dict[Consumer, float] = {
    spelling.activation: 3,
    with_scalar: 3,
    with_tensor: 3,
    unary: 2,
    selecting: 1,
    bounded: 0.6,
}
ANY: dict[Consumer, float] = {**POINTWISE, view: 4, reduction: 2.5, update: 2.5, cast: 1, copy: 0.7}


def step(b: Builder, x: Value, among: dict[Consumer, float] = ANY) -> Value:
    return b.form.weighted(among)(b, x) if x.dtype in FLOATS else x


def consume(b: Builder, x: Value, pointwise: bool = False) -> list[Value]:
    """Give `x` no consumer, one or several, and sometimes return it as well. Gives what the graph may build on."""
    count = b.form.weighted({1: 6, 2: 2, 3: 0.7} if pointwise else {0: 6, 1: 4, 2: 1.5, 4: 0.3})
    results = [step(b, x, POINTWISE if pointwise and not b.odd(0.1) else ANY) for _ in range(count)]
    results = [step(b, result) if b.form.chance(0.2) else result for result in results]
    b.give(*results)
    if not results or b.odd(0.15):
        b.give(x)
    return results or [x]


def consume_group(b: Builder, group: Sequence[Value]) -> list[Value]:
    """Consumers for siblings: none, one member's alone, the same for all, or a join of all."""
    style = b.form.weighted({"none": 4, "one": 4, "each": 1.5 if len(group) < 40 else 0, "join": 2})
    if style == "join" and len({member.shape for member in group}) == 1:
        stack = not group[0].rank or b.form.chance(0.5)
        joined = spelling.join(b, group, b.detail.integer(0, group[0].rank - (not stack)), stack)
        if b.odd(0.2):
            b.give(b.detail.pick(group))
        return consume(b, joined)
    results = list(group)
    if style == "each":
        shared = b.form.weighted({spelling.activation: 3, with_scalar: 1, view: 1, update: 0.5})
        name = b.form.weighted(spelling.ACTIVATIONS)
        same: Consumer = (lambda b, x: spelling.activation(b, x, name)) if shared is spelling.activation else shared
        results = [step(b, member, {same: 1}) for member in group]
    elif style == "one":
        chosen = b.detail.integer(0, len(group) - 1)
        results[chosen] = step(b, group[chosen], {view: 3, update: 4, reduction: 1, with_tensor: 1, with_scalar: 1})
    b.give(*results)
    return results
