"""Steps that give one value several readers, which makes loops reorder, tile in two dimensions and share results."""

from typing import Any

from fuzzer.model.vocabulary import FLOATS, is_narrowed
from fuzzer.sources.steps.strand import NUMBERS, Strand, step


def _turned(s: Strand) -> Any:
    """An operand of the end's shape whose elements lie in another order."""
    order = s.b.detail.shuffled(range(s.rank)) if s.rank > 2 else [1, 0]
    return s.mate([s.shape[dim] for dim in order]).permute(*(order.index(dim) for dim in range(s.rank)))


def _surrounded(s: Strand, reduced: Any, shape: tuple[int, ...], dtype: str) -> Any:
    ways = (
        lambda: reduced,
        lambda: reduced * 2,
        lambda: s.F.pad(reduced, (s.upto(8, 0), s.upto(2, 0)), value=s.pick((0, 1))),
        lambda: s.torch.cat(s.b.detail.shuffled([reduced, s.mate((*shape[:-1], s.upto(5)), dtype)]), -1),
    )
    return s.pick(ways)()


@step(4, NUMBERS, low=2)
def turned_operand(s: Strand) -> None:
    turned = _turned(s)
    s.known.append(s.known[-1]._replace(x=turned, shape=s.shape, dtype=s.dtype))
    s.to(s.x + turned if s.chance(0.6) else s.x * turned)


@step(4, NUMBERS, low=2, ways=8)
def several_readers(s: Strand) -> None:
    names = ["sum", "sum", "amax", "mean" if s.dtype in FLOATS else "amin"]
    if not is_narrowed(s.b.setting.dtypes):
        names.append("argmax")
    for dim in s.b.detail.shuffled(range(s.rank))[: s.upto(3, 2)]:
        name, keep = s.pick(names), s.chance(0.4)
        dtype = {"sum": s.summed_dtype, "argmax": "int64"}.get(name, s.dtype)
        s.b.give(_surrounded(s, getattr(s.x, name)(dim, keep), s.reduced([dim], keep), dtype).contiguous())
    if s.chance(0.5):
        s.b.give(s.x.transpose(0, -1).contiguous() if s.chance(0.5) else s.x.flatten() + s.mate([s.numel]))
