"""Products that passes rewrite for their sizes or their neighbours: thin, unaligned, summed or permuted."""

from fuzzer.sources import consumers, operands, spelling
from fuzzer.sources.builder import Builder, Value
from fuzzer.sources.families.addmm import bias_for, fused_affine, linear_affine, product
from fuzzer.sources.recipes import recipe

_MEMORY_BOUND_ROWS = 10240  # decompose_mm's threshold on a GPU; on the CPU it is a single row


def _any_product(b: Builder, batch: int, rows: int, inner: int, columns: int) -> list[Value]:
    form = b.form.pick(("mm", "addmm", "addmm", "linear", "bmm"))
    if form == "bmm":
        x = operands.operand(b, (batch, min(rows, 3) if batch > 64 else rows, inner))
        return consumers.consume(b, spelling.matmul(b, x, operands.weight(b, (batch, inner, columns))))
    affine = {"mm": product, "addmm": fused_affine, "linear": linear_affine}[form]
    return consumers.consume(b, affine(b, operands.operand(b, (rows, inner)), columns))


@recipe("matmul", "decompose_mm_pass", weight=1.5)
def memory_bound_product(b: Builder) -> list[Value]:
    if b.setting.device == "cpu" or not b.aim:
        rows = 2 if b.odd(0.08) else 1
        return _any_product(
            b, rows, rows, *(b.detail.pick((17, 20, 33, 64)) if b.detail.chance(0.6) else b.size() for _ in "kn")
        )
    rows = _MEMORY_BOUND_ROWS + (b.detail.pick((-1, 1, 7)) if b.odd(0.2) else 0)
    return _any_product(
        b, rows, rows, b.detail.pick((31, 32)) if b.odd(0.03) else b.detail.integer(1, 4), b.detail.integer(1, 3)
    )


@recipe("matmul", "pad_mm", weight=1)
def unaligned_product(b: Builder) -> list[Value]:
    return _any_product(b, b.detail.integer(1, 4), *b.sizes(3))


@recipe("matmul", "mm_plus_mm", weight=0.3)
def sum_of_products(b: Builder) -> list[Value]:
    rows, inner, columns = b.sizes(3)
    first = product(b, operands.operand(b, (rows, inner)), columns)
    other_rows, other_inner, other_columns = (1 if b.odd(0.1) else rows), b.size() if b.odd(0.3) else inner, columns
    dtype = b.other_dtype() if b.odd(0.1) else b.dtype
    second = spelling.matmul(
        b, operands.tensor(b, (other_rows, other_inner), dtype), operands.tensor(b, (other_inner, other_columns), dtype)
    )
    return consumers.consume(b, spelling.binary(b, "add", first, second, spelling.scaling(b, probability=0.3)))


def _swap(b: Builder, rank: int) -> list[int]:
    """Of the last two dimensions, or a narrow miss."""
    order = [*range(rank - 2), rank - 1, rank - 2]
    return b.detail.shuffled(order) if b.odd(0.12) else order


def _permuted(b: Builder, x: Value, order: list[int] | None = None) -> Value:
    order = order or _swap(b, x.rank)
    spelled = [dim - x.rank for dim in order] if b.odd(0.15) else order
    args = (tuple(spelled),) if b.odd(0.1) else spelled
    return b.op(
        "Tensor.permute", (x, *args), like=x, shape=[x.shape[dim] for dim in order], contiguous=False, view=True
    )


@recipe("matmul", "linear_permute_fusion", "permute_linear_fusion", "permute_matmul_fusion", weight=2)
def permuted_product(b: Builder) -> list[Value]:
    aim = b.form.pick(("linear_permute_fusion", "permute_linear_fusion", "permute_matmul_fusion"))
    aim = b.aim or aim
    x = source = operands.subject(b, 4 if b.odd(0.15) else 3)
    if aim != "linear_permute_fusion" and (aim == "permute_linear_fusion" or b.form.chance(0.7)):
        x = _permuted(b, x)
        if b.odd(0.1):
            consumers.update(b, source)
    if aim == "permute_matmul_fusion":
        shape = (*x.shape[:-2], x.shape[-1], b.size())
        if x is source or b.form.chance(0.5):
            order = _swap(b, x.rank)
            other = _permuted(b, operands.tensor(b, tuple(shape[order.index(dim)] for dim in range(x.rank))), order)
        else:
            other = operands.tensor(b, shape)
        op = b.detail.pick(("torch.matmul", "torch.bmm")[: 1 + (x.rank == 3)])
        y = b.op(op, (x, other), like=x, shape=(*x.shape[:-1], shape[-1]), contiguous=False)
        return consumers.consume(b, y)
    columns = x.shape[-2] if b.odd(0.2) else b.size()
    bias = None if b.odd(0.2) else bias_for(b, (columns,))
    y = spelling.linear(b, x, operands.weight(b, (columns, x.shape[-1])), bias)
    if aim == "linear_permute_fusion":
        if b.odd(0.15):
            consumers.consume(b, y)
        y = _permuted(b, y)
    return consumers.consume(b, y)
