"""Updates in place and copies, around which reinplacing and no-op removal decide what may share memory."""

from typing import Any

from fuzzer.model.case import Const
from fuzzer.sources.builder import Builder
from fuzzer.sources.recipes import sketch
from fuzzer.sources.sketch import DEVICE, indices, modules, own_operator, plain, sizes, tensor

_AIMS = ("reinplace_inplaceable_ops", "remove_noop_ops")


def _same_values(b: Builder, x: Any, rows: int, columns: int) -> Any:
    """A copy or a view that changes no value."""
    torch, F = modules(b)
    ways = (
        lambda: x.clone(), lambda: x[0:], lambda: x[:, :columns], lambda: x.view(rows, columns), lambda: x.repeat(1, 1),
        lambda: F.pad(x, (0, 0)), lambda: torch.cat([x]), lambda: x**1, lambda: x.to(Const(b.dtype), copy=True),
        lambda: x * 1, lambda: x + 0, lambda: x.t().t(), lambda: x.flatten().view(rows, columns),
        lambda: torch.slice_scatter(x.sin(), x, 0, 0, rows), lambda: x.t().contiguous().t(),
    )  # fmt: skip
    return b.form.pick(ways)()


def _buffer(b: Builder, rows: int, columns: int) -> Any:
    torch, _ = modules(b)
    kind = b.form.weighted({"input": 5, "computed": 2, "same": 2, "zeros": 1})
    if kind == "zeros":
        return torch.zeros(rows, columns, dtype=Const(b.dtype), device=DEVICE)
    x = plain(b, (rows, columns))
    return x if kind == "input" else x.cos() if kind == "computed" else _same_values(b, x, rows, columns)


def _write(b: Builder, target: Any, source: Any, rows: int, columns: int) -> Any:
    """Puts some or all of `source` into `target`. Gives `target`, or a new tensor if the call is not in place."""
    torch, _ = modules(b)
    part = b.detail.pick(
        (slice(0, None), slice(None), (slice(0, None), slice(None)), ..., 0, slice(1, None), (slice(None), -1),
         slice(None, None, 2), (slice(None), slice(0, columns)), slice(0, rows - 1))
    )  # fmt: skip
    how = b.form.weighted({"item": 6, "copy": 2, "index": 4, "scatter": 3, "slice": 2, "other": 2})
    end = "_" * b.form.chance(0.6)
    if how == "item":
        target[part] = source[part] if b.detail.chance(0.9) else 2.0
    elif how == "copy":
        (target[part].copy_(source[part]) if b.detail.chance(0.5) else target.copy_(source))
    elif how == "index":
        order = torch.arange(rows, device=DEVICE).flip(0) if b.form.chance(0.6) else indices(b, (1,), rows)
        values = source if b.nodes[-1:] and b.nodes[-1].name == order.ref.name else source[:1]
        name = b.form.pick(("index_put", "index_put", "index_add", "index_copy"))
        if name != "index_put":
            return getattr(target, name + end)(0, order, values)
        return getattr(target, name + end)((order,), values, accumulate=b.detail.chance(0.3))
    elif how == "scatter":
        name = b.form.pick(("scatter", "scatter", "scatter_add"))
        return getattr(target, name + end)(0, indices(b, (1, columns), rows), source[:1])
    elif how == "slice":
        if b.form.chance(0.3):
            return torch.select_scatter(target, source[0], 0, b.detail.pick((0, -1)))
        start = b.detail.pick((0, 0, 1))
        return torch.slice_scatter(target, source[start:], 0, start, b.detail.pick((rows, None, rows + 3)))
    else:
        ways = (
            lambda: target.add_(source),
            lambda: target.masked_fill_(source > 0, 1),
            lambda: target.diagonal().zero_(),
        )
        b.form.pick(ways)()
    return target


def _afterwards(b: Builder, tensors: list[Any]) -> None:
    for _ in range(b.form.integer(1, 3)):
        x, what = b.form.pick(tensors), b.form.weighted({"update": 3, "view": 1, "read": 2, "copy": 1})
        if what == "read":
            tensors.append(x * 2)
        elif what == "copy":
            x.copy_(b.form.pick(tensors))
        else:
            (x[0] if what == "view" else x).mul_(3)
    b.give(*(x for x in tensors if b.form.chance(0.45)), tensors[-1])


@sketch("updates", *_AIMS, "reorder_for_locality", weight=3.5, trains=False)
def write_then_use(b: Builder) -> None:
    rows, columns = sizes(b, 2)
    target, source = _buffer(b, rows, columns), _buffer(b, rows, columns)
    early = [_same_values(b, b.form.pick((target, source)), rows, columns)] if b.form.chance(0.3) else []
    result = _write(b, target, source, rows, columns)
    if b.form.chance(0.25):
        result = _write(b, result, b.form.pick((source, *early)).neg(), rows, columns)
    _afterwards(b, [target, source, *early, result])


@sketch("updates", "remove_noop_ops", weight=1.0, trains=False)
@sketch("updates", "pointless_view", "pointless_view_pair", "pointless_permute_pair", weight=0.3, trains=False)
def copy_then_update(b: Builder) -> None:
    rows, columns = sizes(b, 2)
    tensors = [_buffer(b, rows, columns)]
    for _ in range(b.form.integer(1, 2)):
        tensors.append(_same_values(b, tensors[-1], rows, columns))
    _afterwards(b, tensors)


@sketch("updates", "slice_scatter_chunking_pass", *_AIMS[:1], weight=0.5, trains=False)
def fill_in_chunks(b: Builder) -> None:
    torch, _ = modules(b)
    (rows, columns), count = sizes(b, 2, 4), b.form.integer(2, 4)
    out = torch.empty(count * rows, columns, dtype=Const(b.dtype), device=DEVICE)
    weight = plain(b, (columns, columns)) if b.form.chance(0.5) else None
    chunks = [plain(b, (rows, columns)) for _ in range(count)]
    for i in b.detail.shuffled(range(count)) if b.odd(0.2) else range(count):
        chunk = chunks[i] if weight is None else chunks[i] @ weight
        if b.aim == "slice_scatter_chunking_pass":
            out = torch.slice_scatter(out, chunk, 0, i * rows, (i + 1) * rows)
        else:
            out[i * rows : (i + 1) * rows] = chunk
    if b.odd(0.3):
        chunks[0].add_(1)
    b.give(out)


@sketch("updates", "partitioned_scatter_optimization_pass", weight=0.1, trains=False)
def crowded_accumulation(b: Builder) -> None:
    """Thousands of updates of a few rows, as in the gradient of an embedding."""
    (rows, columns), count = sizes(b, 2, 5), b.detail.pick((4096, 4100, 8192, 4095))
    target, order = _buffer(b, rows, columns), indices(b, (count,), rows)
    values = plain(b, (count, columns) if not b.odd(0.15) else (columns,))
    b.give(getattr(target, b.form.pick(("index_put", "index_put_")))((order,), values, accumulate=True))


@sketch(
    "updates", "reinplace_inplaceable_ops", "decompose_triton_kernel_wrapper_functional",
    "decompose_user_kernel_wrapper_functional", weight=0.15, trains=False, needs_gpu=True,
)  # fmt: skip
def users_kernel(b: Builder) -> None:
    """The compiler lets it write in place only if nothing needs the old values afterwards."""
    rows, columns = sizes(b, 2)
    x = plain(b, (rows, columns))
    x = x.sin() if b.form.chance(0.5) else x
    target = x.clone() if b.form.chance(0.6) else x
    part, size = b.form.pick(((lambda: target[-1], columns), (lambda: target.view(-1), rows * columns)))
    own_operator(b, "triton_add_into", part(), tensor(b, size))
    b.give(target * 2, *[x + 1] * b.form.chance(0.7))
