"""Matrix products with a bias and an activation: plain, of other ranks, and on misaligned operands."""

from fuzzer.sources import consumers, operands, spelling
from fuzzer.sources.builder import Builder, Shape, Value
from fuzzer.sources.recipes import recipe
from fuzzer.sources.stress import Feature

_UNFUSE = ("unfuse_bias_add_to_pointwise",)
_AIMS = ("addmm", "addmm_activation", *_UNFUSE)


def bias_for(b: Builder, shape: Shape, refusable: bool = False) -> Value:
    """Usually one value per column; else any shape that broadcasts, or one that the operator must refuse."""
    if refusable and b.odd(0.012):
        shape = b.detail.pick(((2, *shape), (1, *shape), (*shape[:-1], shape[-1] + 1)))
    elif b.odd(0.4, Feature.BROADCASTS):
        shape = operands.broadcastable(b, shape)
    elif not b.detail.chance(0.15):
        shape = shape[-1:]
    return operands.weight(b, shape)


def product(b: Builder, x: Value, columns: int) -> Value:
    return spelling.matmul(b, x, operands.weight(b, (x.shape[-1], columns)))


def fused_affine(b: Builder, x: Value, columns: int) -> Value:
    weight = operands.weight(b, (x.shape[1], columns))
    shape = (x.shape[0], columns)
    args = (bias_for(b, shape, refusable=True), x, weight)
    op = b.detail.pick(("torch.addmm", "Tensor.addmm"))
    return b.op(op, args, spelling.scaling(b, ("beta", "alpha"), 0.25), like=x, shape=shape, contiguous=True)


def linear_affine(b: Builder, x: Value, columns: int) -> Value:
    weight = operands.weight(b, (columns, x.shape[-1]))
    shape: Shape = (columns,)
    if b.odd(0.06, Feature.BROADCASTS) and x.rank > 1:
        shape = b.detail.pick(((), (1,), (1, columns)))
    return spelling.linear(b, x, weight, None if b.odd(0.1) else operands.weight(b, shape))


def summed_affine(b: Builder, x: Value, columns: int) -> Value:
    result = product(b, x, columns)
    if b.odd(0.08):
        consumers.update(b, b.detail.pick((x, result)))
    addend: Value | float
    if b.odd(0.04):
        addend = operands.scalar(b)
    elif b.form.chance(0.15):
        addend = product(b, operands.operand(b, (*x.shape[:-1], b.size())), columns)
    elif b.odd(0.05):  # larger than the product, so that addmm cannot hold it
        addend = operands.tensor(b, (b.detail.integer(1, 3), *result.shape))
    elif b.odd(0.1):
        addend = operands.tensor(b, operands.broadcastable(b, result.shape), b.other_dtype(integers=True))
    else:
        addend = bias_for(b, result.shape)
    if b.odd(0.08):
        b.give(result)
    integer = isinstance(addend, Value) and addend.dtype == "int64"
    name, kwargs = "sub" if b.odd(0.05) else "add", None if integer else spelling.scaling(b, probability=0.15)
    if isinstance(addend, Value) and b.form.chance(0.5):
        return spelling.binary(b, name, addend, result, kwargs)
    return spelling.binary(b, name, result, addend, kwargs)


def layers(b: Builder, x: Value) -> list[Value]:
    """One or more affine layers, each with the activation and consumers that decide whether it fuses."""
    forms = {summed_affine: 1.0, linear_affine: 1.0, fused_affine: 1.5 * (x.rank == 2)}
    if b.aim == "addmm":
        forms[summed_affine] = 30
    elif b.aim in _UNFUSE:
        forms[summed_affine] = 0.1
    if b.stress.at_corner:  # the one form that takes both scalars
        forms[fused_affine] *= 4
    depth = b.form.weighted({1: 8, 2: 2, 3: 0.5})
    for layer in range(depth):
        columns = x.shape[-1] if b.detail.chance(0.15) else b.size()
        affine = b.form.weighted(forms)(b, x, columns)
        if b.aim == "addmm_activation" and not b.odd(0.1):
            x = spelling.activation(b, affine, b.form.weighted({"relu": 3, "gelu": 1, "gelu_tanh": 1}))
        elif b.form.chance(0.6):
            x = spelling.activation(b, affine)
        else:
            x = affine
        if x is not affine and b.odd(0.12):
            consumers.consume(b, affine)
        if x.dtype != b.dtype or not x.rank or layer == depth - 1:
            return consumers.consume(b, x, pointwise=b.aim in _UNFUSE and x is affine)
    return [x]


def _perhaps_tiled(b: Builder) -> None:
    b.tiling = b.setting.device != "cpu" and b.detail.chance(0.8 if b.aim == "addmm_activation" else 0.2)


@recipe("addmm", *_AIMS, weight=5)
def affine_layers(b: Builder) -> list[Value]:
    _perhaps_tiled(b)
    return layers(b, operands.subject(b, 2))


@recipe("addmm", "bmm_to_mm", "unfuse_bias_baddbmm_to_pointwise", weight=0.6)
def batched_affine(b: Builder) -> list[Value]:
    x = operands.operand(b, (1, *b.sizes(2))) if b.aim == "bmm_to_mm" else operands.subject(b, 3)
    weight = operands.weight(b, (x.shape[0], x.shape[2], b.size()))
    shape = (*x.shape[:2], weight.shape[2])
    if b.form.chance(0.7 if b.aim == "bmm_to_mm" else 0.3):
        result = spelling.binary(b, "add", spelling.matmul(b, x, weight), bias_for(b, shape), spelling.scaling(b))
    else:
        args, kwargs = (bias_for(b, shape, refusable=True), x, weight), spelling.scaling(b, ("beta", "alpha"), 0.3)
        result = b.op("torch.baddbmm", args, kwargs, like=x, shape=shape, contiguous=True)
    return consumers.consume(b, result, pointwise=True)


@recipe("linear3d", "addmm_activation", *_UNFUSE, weight=1.5)
def linear_of_any_rank(b: Builder) -> list[Value]:
    """ATen folds a contiguous 3D input into one addmm, and takes another path for every other input."""
    _perhaps_tiled(b)
    x = operands.subject(b, b.form.weighted({3: 8, 4: 1, 1: 1}))
    if x.rank > 2 and b.form.chance(0.2):
        shape = (x.shape[1], x.shape[0], *x.shape[2:])
        x = b.op("Tensor.transpose", (x, 0, 1), like=x, shape=shape, contiguous=False, view=True)
    if b.form.chance(0.3):
        return layers(b, x)
    name = b.form.weighted({"relu": 3, "gelu": 1, "gelu_tanh": 1}) if b.aim == "addmm_activation" else None
    affine = linear_affine(b, x, b.size())
    if b.odd(0.1):
        consumers.consume(b, affine)
        return consumers.consume(b, b.op("torch.relu", (affine,), like=affine))
    return consumers.consume(b, spelling.activation(b, affine, name))


@recipe("misaligned", *_AIMS, weight=1.5)
def misaligned_layers(b: Builder) -> list[Value]:
    b.misaligning = True
    _perhaps_tiled(b)
    return layers(b, operands.subject(b, b.form.pick((2, 2, 3))))
