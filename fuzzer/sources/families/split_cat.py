"""Tensors taken apart and put together again, as feature-interaction models do."""

from collections.abc import Sequence

from fuzzer.sources import consumers, operands, spelling
from fuzzer.sources.builder import Builder, Shape, Value
from fuzzer.sources.recipes import recipe
from fuzzer.sources.stress import Feature

_DEFAULT_THRESHOLD = 10  # several passes wait for this many pieces, unless `threshold_to_cat` says otherwise


def _count(b: Builder) -> int:
    if b.stress.strikes(Feature.COUNTS):
        return b.stress.count()
    if b.odd(0.04):  # on both sides of the widths at which a pass may start another group
        return b.detail.pick((8, 16, 32)) + b.detail.pick((1, 0, 1, -1))
    if b.detail.chance(0.15):
        return b.detail.integer(_DEFAULT_THRESHOLD, _DEFAULT_THRESHOLD + 4)
    b.options["threshold_to_cat"] = 2
    return b.detail.integer(2, 6)


def _shape(b: Builder, rank: int) -> Shape:
    return tuple(min(size, 9) or 1 for size in b.sizes(rank)) if not b.odd(0.03, Feature.SIZES) else b.sizes(rank)


def _usual_dim(b: Builder, rank: int) -> int:
    return 1 if rank > 1 and b.detail.chance(0.4) else b.detail.integer(0, rank - 1)


def _split(b: Builder, even: bool, size: int | None = None, count: int | None = None) -> tuple[Value, list[Value], int]:
    shape = _shape(b, b.form.weighted({2: 5, 3: 3, 1: 0.5, 4: 0.3}))
    dim, count = _usual_dim(b, len(shape)), count or _count(b)
    sections = [size or shape[dim]] * count
    if not even:
        sections = [b.detail.integer(0 if b.odd(0.1) else 1, 4) for _ in sections]
    elif sections[-1] > 1 and b.odd(0.1):
        sections[-1] -= 1
    x = operands.operand(b, spelling.resized(shape, dim, sum(sections)))
    return x, spelling.split(b, x, sections, dim), dim


def _chosen(b: Builder, pieces: Sequence[Value]) -> list[Value]:
    """All pieces in order, or a near miss: a run, a subset, another order, a repeat."""
    style = b.form.weighted({"all": 8, "run": 4, "subset": 1, "permuted": 1, "reversed": 0.4, "repeated": 0.7})
    if style == "run":
        start = b.detail.integer(0, (len(pieces) - 1) // 2)
        return list(pieces[start : b.detail.integer(min(start + 2, len(pieces)) - b.odd(0.15), len(pieces)) or 1]) or [
            pieces[0]
        ]
    if style == "subset":
        return [piece for piece in pieces if not b.detail.chance(0.3)] or [pieces[-1]]
    if style == "repeated":
        return [*pieces, *pieces[: b.detail.integer(1, len(pieces))]]
    return b.detail.shuffled(pieces) if style == "permuted" else list(pieces[:: -1 if style == "reversed" else 1])


def _rejoin(b: Builder, pieces: Sequence[Value], dim: int, stack: bool) -> Value:
    """Join some of `pieces`, perhaps among strangers, usually where they were cut."""
    parts = _chosen(b, pieces)
    alike = len({part.shape for part in parts}) == 1
    stack = (stack and alike) or not parts[0].rank
    if alike and (b.odd(0.3) or dim >= parts[0].rank + stack):
        dim = b.detail.integer(0, parts[0].rank - (not stack))
    for _ in range(b.form.weighted({0: 6, 1: 2, 2: 0.7})):
        shape = parts[0].shape if stack or b.detail.chance(0.5) else spelling.resized(parts[0].shape, dim, b.size())
        stranger = operands.operand(b, shape, b.other_dtype() if b.odd(0.15) else parts[0].dtype)
        parts.insert(b.detail.pick((0, len(parts), len(parts) // 2)), stranger)
    if b.odd(0.08):
        consumers.update(b, b.detail.pick(pieces))
    return spelling.join(b, parts, dim, stack)


def _finish(b: Builder, source: Value, pieces: Sequence[Value], dim: int, stack: bool) -> list[Value]:
    joined = [_rejoin(b, pieces, dim, stack) for _ in range(b.form.weighted({1: 5, 2: 1}))]
    if b.odd(0.08):
        consumers.update(b, source)
    if b.odd(0.2):
        consumers.consume(b, b.detail.pick(pieces))
    return [result for value in joined for result in consumers.consume(b, value)]


@recipe(
    "split_cat", "split_cat_pass", "merge_getitem_cat_pass", "mutate_cat_pass", "split_cat_to_slices_pass",
    "split_stack_to_cats_pass", "split_cat_aten_pass", "splitwithsizes_cat_replace", weight=8,
)  # fmt: skip
def split_then_join(b: Builder) -> list[Value]:
    stack = b.form.chance({"split_stack_to_cats_pass": 0.9, "split_cat_pass": 0.3, "": 0.3}.get(b.aim, 0.04))
    x, pieces, dim = _split(b, even=stack or b.form.chance(0.6))
    return _finish(b, x, pieces, dim, stack)


@recipe("split_cat", "merge_splits_pass", "split_cat_pass", weight=1.2)
def split_twice(b: Builder) -> list[Value]:
    x, pieces, dim = _split(b, even=b.form.chance(0.5), size=b.detail.integer(2, 6), count=b.detail.integer(2, 4))
    finer: list[Value] = []
    always, same_dim = b.detail.integer(0, len(pieces) - 1), True
    for i, piece in enumerate(pieces):
        inner = b.detail.integer(0, x.rank - 1) if b.odd(0.15) else dim
        if i != always and b.detail.chance(0.5):
            finer.append(piece)
            continue
        cut, same_dim = b.detail.integer(1, max(piece.shape[inner] - 1, 1)), same_dim and inner == dim
        sections = [cut, piece.shape[inner] - cut] if piece.shape[inner] > cut else [piece.shape[inner]]
        finer += spelling.split(b, piece, sections, inner)
        if b.odd(0.1):
            consumers.consume(b, piece)
    if same_dim and (b.aim == "split_cat_pass" or b.form.chance(0.3)):
        return _finish(b, x, finer, dim, stack=False)
    return consumers.consume_group(b, _chosen(b, finer))


@recipe("split_cat", "remove_split_with_size_one_pass", weight=0.4)
def split_into_one(b: Builder) -> list[Value]:
    x, pieces, _ = _split(b, even=True, count=2 if b.odd(0.1) else 1)
    if b.odd(0.2):
        consumers.update(b, x)
    return consumers.consume(b, pieces[0])


@recipe("split_cat", "split_cat_pass", "unbind_stack_pass", weight=0.7)
def split_then_squeeze(b: Builder) -> list[Value]:
    x, pieces, dim = _split(b, even=True, size=1)
    squeezed = []
    bare = b.odd(0.1)
    for piece in _chosen(b, pieces) if b.odd(0.3) else pieces:
        op, spelled = b.detail.pick(("torch.squeeze", "Tensor.squeeze")), dim - x.rank * b.odd(0.05)
        args, kwargs = ((), {}) if bare else ((spelled,), {}) if b.detail.chance(0.5) else ((), {"dim": spelled})
        shape = [size for i, size in enumerate(piece.shape) if (size != 1 if bare else i != dim)]
        squeezed.append(b.op(op, (piece, *args), kwargs, like=piece, shape=shape, view=True))
    if b.aim == "unbind_stack_pass" or b.form.chance(0.4):
        return _finish(b, x, squeezed, dim, stack=True)
    return consumers.consume_group(b, squeezed)


@recipe(
    "split_cat", "unbind_stack_pass", "unbind_cat_to_view_pass", "unbind_stack_to_slices_pass",
    "select_cat_aten_pass", weight=3.6,
)  # fmt: skip
def unbind_then_join(b: Builder) -> list[Value]:
    stack = b.form.chance(0.1 if "_cat_" in b.aim else 0.85)
    shape = _shape(b, b.form.weighted({3: 5, 2: 2, 4: 0.5}))
    dim = _usual_dim(b, len(shape))
    x = operands.operand(b, spelling.resized(shape, dim, _count(b)))
    if "aten" in b.aim and b.form.chance(0.6):
        rest, spelled = shape[:dim] + shape[dim + 1 :], dim - x.rank * b.odd(0.15)
        indices = range(x.shape[dim])
        pieces = [
            b.op("torch.select", (x, spelled, i), like=x, shape=rest, contiguous=False, view=True) for i in indices
        ]
    else:
        pieces = spelling.unbind(b, x, dim)
    return _finish(b, x, pieces, dim, stack)


@recipe("split_cat", "move_reshape_out_of_split_stack_pass", "move_view_after_cat_aten_pass", weight=1.8)
def reshape_then_join(b: Builder) -> list[Value]:
    x, pieces, dim = _split(b, even=True, size=b.detail.pick((1, 1, 2, 4, 6)))
    pieces = [piece for piece in pieces if piece.shape == pieces[0].shape]
    old, count = pieces[0].shape, pieces[0].numel
    shapes = [old[:dim] + old[dim + 1 :]] * 3 * (old[dim] == 1) + [
        (count,),
        old[::-1],
        (1, *old),
        (old[0], count // (old[0] or 1)),
    ]
    if old[dim] % 2 == 0:
        shapes.append((*old[:dim], 2, old[dim] // 2, *old[dim + 1 :]))
    shape, op = b.detail.pick(shapes), "Tensor.reshape" if b.odd(0.15) else "torch.reshape"
    views = [b.op(op, (piece, shape), like=piece, shape=shape, view=True) for piece in pieces]
    return _finish(b, x, views, dim, stack=b.form.chance(0.1 if "aten" in b.aim else 0.9))


def _joined(b: Builder, rank: int, dim: int) -> tuple[list[Value], Value]:
    shape = _shape(b, rank)
    parts = [
        operands.operand(b, spelling.resized(shape, dim, b.size()), b.other_dtype() if b.odd(0.08) else None)
        for _ in range(b.detail.integer(1 if b.odd(0.1) else 2, 4))
    ]
    return parts, spelling.join(b, parts, dim)


@recipe("split_cat", "sink_cat_after_pointwise", weight=1)
def cat_then_activation(b: Builder) -> list[Value]:
    rank = b.form.pick((2, 2, 3, 1))
    parts, x = _joined(b, rank, b.detail.integer(0, rank - 1))
    if b.form.chance(0.3):
        x = spelling.reshape(b, x, b.detail.pick(((x.numel,), x.shape[::-1])))
    if b.odd(0.1):
        consumers.update(b, b.detail.pick((x, *parts)))
    if b.odd(0.08):
        b.give(b.detail.pick((x, *parts)))
    return consumers.consume(b, spelling.activation(b, x, b.form.weighted({"relu": 4, "tanh": 3, "sigmoid": 0.5})))


@recipe("split_cat", "cat_splitwithsizes_replace", "cat_slice_cat", weight=0.15)
def cat_then_cut(b: Builder) -> list[Value]:
    dim = 0 if b.odd(0.2) else 1
    parts, x = _joined(b, 2, dim)
    if b.aim == "cat_slice_cat" or (not b.aim and b.form.chance(0.5)):
        end = b.detail.integer(-2, x.shape[dim] + 1)
        shape = spelling.resized(x.shape, dim, len(range(x.shape[dim])[:end]))
        index = (slice(None), slice(0, end)) if dim else slice(0, end)
        head = b.op("operator.getitem", (x, index), like=x, shape=shape, contiguous=False, view=True)
        return consumers.consume(b, spelling.join(b, [x, head], dim))
    sections = [part.shape[dim] for part in parts]
    return consumers.consume_group(b, spelling.split(b, x, sections[:: -1 if b.odd(0.2) else 1], dim))


@recipe("split_cat", "cat_linear", weight=0.7)
def cat_then_linear(b: Builder) -> list[Value]:
    rank = b.form.pick((2, 2, 3))
    rows, dim = _shape(b, rank - 1), 0 if b.odd(0.05) else rank - 1
    widths = [b.detail.pick((8, 16, 32, 64, 12, 3)) for _ in range(b.detail.integer(2, 3))]
    dtypes = [b.other_dtype() if b.odd(0.1) else b.dtype for _ in widths]
    parts = [operands.operand(b, (*rows, w if dim else widths[0]), t) for w, t in zip(widths, dtypes, strict=True)]
    x, columns = spelling.join(b, parts, dim), b.size()
    if b.odd(0.15):
        consumers.update(b, b.detail.pick((x, *parts)))
    bias = None if b.odd(0.3) else operands.tensor(b, (columns,), x.dtype, weight=True)
    return consumers.consume(
        b, spelling.linear(b, x, operands.tensor(b, (columns, x.shape[-1]), x.dtype, weight=True), bias)
    )


@recipe("split_cat", "einsum_to_pointwise_pass", weight=0.7)
def einsum_with_bias(b: Builder) -> list[Value]:
    sizes = dict(zip("bnio", _shape(b, 4), strict=True))
    left, right, result = b.form.pick((("bni", "bnio", "bno"), ("bni", "nio", "bno"), ("bni", "bnio", "bno")))
    if b.odd(0.35):
        left, right, result = (
            "".join(b.detail.shuffled(word)) if b.detail.chance(0.5) else word for word in (left, right, result)
        )
    x, weight = (operands.operand(b, [sizes[letter] for letter in word]) for word in (left, right))
    equation = f"{left},{right}->{result}"
    if b.odd(0.06):
        equation, result = f"{left},{right}", "".join(sorted(set(left) ^ set(right)))
    shape = tuple(sizes[letter] for letter in result)
    y = b.op("torch.einsum", (equation, x, weight), like=x, shape=shape, contiguous=False)
    bias = operands.tensor(b, operands.broadcastable(b, shape) if b.odd(0.3) else shape[1:], weight=True)
    if b.odd(0.2):
        return consumers.consume(b, spelling.binary(b, "add", bias, y, spelling.scaling(b)))
    return consumers.consume(b, b.op("operator.add", (y, bias), like=y))
