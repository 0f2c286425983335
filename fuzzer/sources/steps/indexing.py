"""Steps that read by indices, and steps that write, which the scheduler has to keep in order."""

from typing import Any

from fuzzer.model.vocabulary import FLOATS
from fuzzer.sources.sketch import DEVICE, plain
from fuzzer.sources.steps.strand import MAX_RANK, NUMBERS, Strand, step


def _count(s: Strand, dim: int) -> int:
    return s.upto(s.shape[dim] + 2)


def _own(s: Strand) -> Any:
    """The end's values in a storage that may be written: a computed copy, or an input that the caller sees."""
    if s.chance(0.75) or s.b.setting.training:
        return s.x.clone() if s.chance(0.6) else s.x + s.x
    return plain(s.b, s.shape, s.dtype).add_(s.x) if s.chance(0.5) else plain(s.b, s.shape, s.dtype)


@step(4, growth=3)
def lookup(s: Strand) -> None:
    dim = s.dim()
    size, count = s.shape[dim], _count(s, dim)
    ways = (
        lambda: s.x.index_select(dim, s.indices([count], size)),
        lambda: s.x[s.at(dim, s.indices([count], size, negative=True))],
        lambda: s.x.gather(dim, s.indices(s.sized(dim, count), size)),
        lambda: s.x[s.at(dim, (s.torch.arange(count, device=DEVICE) * s.pick((1, 2, -1, 3)) + s.upto(3, -3)) % size)],
    )
    s.to(s.pick(ways)(), s.sized(dim, count))


@step(1, low=2, growth=3)
def paired_lookup(s: Strand) -> None:
    count = _count(s, 0)
    rows, columns = (s.indices([count], size, negative=True) for size in s.shape[:2])
    s.to(s.x[rows, columns], (count, *s.shape[2:]))


@step(0.7, FLOATS, low=2, high=2, growth=8)
def embedding(s: Strand) -> None:
    shape, ignored = (2, _count(s, 0)), s.pick((None, 0, -1))
    s.to(s.F.embedding(s.indices(shape, s.shape[0]), s.x, padding_idx=ignored), (*shape, s.shape[1]))


@step(0.6, NUMBERS, high=MAX_RANK - 1, ties=True)
def buckets(s: Strand) -> None:
    edges = s.mate([s.upto(9)]).sort().pieces(1)[0]
    s.to(s.torch.bucketize(s.x, edges, right=s.chance(0.5)), dtype="int64")


@step(3, NUMBERS, growth=3, ways=3)
def accumulation(s: Strand) -> None:
    dim = s.dim()
    size, count = s.shape[dim], _count(s, dim)
    shape = s.sized(dim, count)
    how, own = s.pick(("sum", "amax", "amin", "mean")), s.chance(0.6)
    ways = (
        lambda: s.x.index_add(dim, s.indices([count], size), s.mate(shape), alpha=s.pick((1, 1, 2))),
        lambda: s.x.scatter_add(dim, s.indices(shape, size), s.mate(shape)),
        lambda: s.x.scatter_reduce(dim, s.indices(shape, size), s.mate(shape), how, include_self=own),
        lambda: s.x.scatter(dim, s.indices(shape, size), s.number()),
        lambda: s.x.index_fill(dim, s.indices([count], size), s.number()),
        lambda: s.x.index_put((s.indices([count], s.shape[0], negative=True),), s.mate((count, *s.shape[1:])), True),
    )
    s.to(s.pick(ways)())


@step(4, NUMBERS, ways=3)
def partial_update(s: Strand) -> None:
    dim, target = s.dim(), _own(s)
    span, length = s.span(dim)
    if s.chance(0.3):
        s.b.give((target * 2).contiguous())  # a reader that has to come first
    place, shape = s.at(dim, span), s.sized(dim, length)
    if s.chance(0.3):
        place, shape = s.at(dim, s.upto(s.shape[dim] - 1, -s.shape[dim])), s.reduced([dim])
    if s.chance(0.4):
        getattr(target[place], s.pick(("add_", "mul_", "copy_")[:: 1 + s.b.setting.training]))(s.mate(shape))
    else:
        target[place] = s.pick((s.number, lambda: s.mate(shape), lambda: s.x[place] * 2))()
    s.to(target)


@step(2.5, NUMBERS, ties=True, ways=3)
def update_from_itself(s: Strand) -> None:
    """The new values are computed from other elements of the same tensor, so they need a buffer of their own."""
    dim, target = s.dim(), _own(s)
    size = s.shape[dim]
    if size > 1 and s.chance(0.3):
        early, late = s.b.detail.shuffled([s.at(dim, slice(None, -1)), s.at(dim, slice(1, None))])
        target[early] = target[late].clone() if s.chance(0.5) else target[late] + 1
    else:
        ways = (
            lambda: target.flip(dim),
            lambda: target.roll(1, dim),
            lambda: target.amax(dim, True),
            lambda: target.index_select(dim, s.indices([size], size)),
            lambda: target.narrow(dim, 0, 1) * 2,
        )
        getattr(target, s.pick(("add_", "copy_", "mul_")))(s.pick(ways)())
    s.to(target)


@step(1.5, NUMBERS)
def update_by_index(s: Strand) -> None:
    dim, target = s.dim(), _own(s)
    size, count = s.shape[dim], s.upto(s.shape[dim])
    if s.chance(0.4):
        target[s.mate(s.shape[: s.upto(s.rank)], "bool")] = s.number()
    else:
        distinct = (s.torch.arange(count, device=DEVICE) + s.indices([1], size)) % size
        target[s.at(dim, distinct)] = s.mate(s.sized(dim, count))
    s.to(target)
