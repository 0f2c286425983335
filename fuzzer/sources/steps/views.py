"""Steps that move elements about, which lowering turns into index arithmetic and masked loads."""

import math

from fuzzer.model.case import Const
from fuzzer.model.vocabulary import FLOATS, ITEM_BYTES
from fuzzer.sources.steps.strand import INTEGERS, MAX_RANK, NUMBERS, Strand, step


@step(5, low=2)
def permutation(s: Strand) -> None:
    order = s.b.detail.shuffled(range(s.rank)) if s.rank > 2 else [1, 0]
    s.to(s.x.permute(*order), [s.shape[dim] for dim in order])


@step(4, low=0)
def reshape(s: Strand) -> None:
    shape, left = [], s.numel
    for _ in range(s.upto(3, 0)):
        shape.append(s.pick([size for size in range(1, min(left, 64) + 1) if left % size == 0][-6:]))
        left //= shape[-1]
    s.to(s.x.reshape(*shape, -1), (*shape, left))


@step(4)
def part(s: Strand) -> None:
    dim = s.dim()
    if s.rank > 1 and s.chance(0.25):
        s.to(s.x.select(dim, s.upto(s.shape[dim] - 1, -s.shape[dim])), s.reduced([dim]))
    else:
        span, length = s.span(dim)
        s.to(s.x[s.at(dim, span)], s.sized(dim, length))


@step(1.5, low=0, high=MAX_RANK - 1, growth=4)
def broadcast(s: Strand) -> None:
    dim = s.upto(s.rank, 0)
    shape = (*s.shape[:dim], s.upto(4), *s.shape[dim:])
    s.to(s.x.unsqueeze(dim).expand(*shape), shape)


@step(1.5, growth=3)
def repetition(s: Strand) -> None:
    dim, times = s.dim(), s.upto(3, 2)
    counts = [times if i == dim % s.rank else 1 for i in range(s.rank)]
    repeated = s.x.repeat(*counts) if s.chance(0.5) else s.x.repeat_interleave(times, dim=dim)
    s.to(repeated, s.sized(dim, s.shape[dim] * times))


@step(2)
def rotation(s: Strand) -> None:
    s.to(s.x.flip(s.dim()) if s.chance(0.5) else s.x.roll(s.pick((1, -1, 3, -5, 0, 17)), s.dim()))


@step(4, growth=3)
def join(s: Strand) -> None:
    dim, count = s.dim(), s.upto(2)
    if s.rank < MAX_RANK and s.chance(0.3):
        parts = s.b.detail.shuffled([s.x, *(s.mate() for _ in range(count))])
        dim %= s.rank + 1
        s.to(s.torch.stack(parts, dim), (*s.shape[:dim], count + 1, *s.shape[dim:]))
        return
    sizes = [s.pick((s.shape[dim], s.upto(s.shape[dim]))) for _ in range(count)]
    parts = s.b.detail.shuffled([s.x, *(s.mate(s.sized(dim, size)) for size in sizes)])
    s.to(s.torch.cat(parts, dim), s.sized(dim, s.shape[dim] + sum(sizes)))


@step(2.5, NUMBERS, growth=4)
def padding(s: Strand) -> None:
    size, modes = s.shape[-1], ("reflect", "replicate", "circular")
    if s.rank in (2, 3) and s.dtype in FLOATS and s.chance(0.5):
        left, right = (s.upto(min(size - 1, 3), 0) for _ in range(2))
        padded = s.F.pad(s.x, (left, right), mode=s.pick(modes))
    else:
        left, right = s.upto(3, -(size > 2)), s.upto(3, -(size > 2))
        padded = s.F.pad(s.x, (left, right), value=s.number())
    s.to(padded, s.sized(-1, size + left + right))


@step(1, high=MAX_RANK - 1, growth=4)
def windows(s: Strand) -> None:
    dim = s.dim()
    size, stride = s.upto(min(s.shape[dim], 4)), s.upto(3)
    s.to(s.x.unfold(dim, size, stride), (*s.sized(dim, (s.shape[dim] - size) // stride + 1), size))


@step(1.5, low=2)
def triangle(s: Strand) -> None:
    rows, columns = s.shape[-2:]
    offset = s.upto(min(columns - 1, 2), -min(rows - 1, 2))
    if s.chance(0.4):
        s.to(s.x.diagonal(offset, -2, -1), (*s.shape[:-2], min(rows + min(offset, 0), columns - max(offset, 0))))
    else:
        s.to(getattr(s.x, s.pick(("tril", "triu")))(offset))


@step(1.5)
def halves(s: Strand) -> None:
    dim = s.dim()
    if s.shape[dim] % 2 == 0:
        first, second = s.x.chunk(2, dim).pieces(2)
        if s.chance(0.5):
            s.to(first * second, s.sized(dim, s.shape[dim] // 2))
        else:
            s.to(s.torch.cat([second, first], dim))


@step(1.5)
def copy(s: Strand) -> None:
    forms = ("contiguous_format", *("channels_last",) * 2 * (s.rank == 4))
    s.to(s.x.clone(memory_format=Const(s.pick(forms))) if s.chance(0.6) else s.x.contiguous())


@step(2.5, INTEGERS, growth=8)
def reinterpretation(s: Strand) -> None:
    """The same bytes as items of another size. Those of a computed float would show its rounding."""
    row = s.shape[-1] * ITEM_BYTES[s.dtype]
    dtype = s.pick([name for name in INTEGERS if name != s.dtype and row % ITEM_BYTES[name] == 0])
    dense = s.x.clone(memory_format=Const("contiguous_format"))
    s.to(dense.view(Const(dtype)), s.sized(-1, row // ITEM_BYTES[dtype]), dtype)


@step(0.4, low=2)
def restriding(s: Strand) -> None:
    rows, columns = s.shape[0], math.prod(s.shape[1:])
    dense = s.x.clone(memory_format=Const("contiguous_format"))
    s.to(dense.as_strided((columns, rows), s.pick(((1, columns), (rows, 1), (1, 1)))), (columns, rows))
