"""Steps that work on the blocks or lanes of rows, or on all of them, as quantization and rotary embeddings do."""

from typing import Any

from fuzzer.model.vocabulary import FLOATS
from fuzzer.sources.steps.strand import MAX_RANK, NUMBERS, Strand, step

_BLOCKS = (2, 3, 4, 8, 8, 16, 16, 32, 32, 64, 128)


def scaled_by_row(s: Strand) -> None:
    ways = (
        lambda: s.x * (s.x.square().mean(-1, True) + 1).rsqrt(),
        lambda: s.x / (s.x.abs().amax(-1, True) + 1),
        lambda: s.x - s.x.sum(-1, True),
        lambda: s.x.softmax(-1),
    )
    s.to(s.pick(ways)())


def _earlier(s: Strand) -> Any:
    """Mostly the end, and otherwise a value like it that may be what the end was computed from."""
    return s.x if s.chance(0.75) else s.mate()


@step(1.5, FLOATS, high=MAX_RANK - 1, ways=4)
def block_statistic(s: Strand) -> None:
    """One for each block of a row or of a column. It may meet its block again."""
    dim = s.rank - 1 - (s.rank > 1 and s.chance(0.2))
    size = s.shape[dim]
    block = s.pick([part for part in _BLOCKS if size % part == 0 and part < size][-6:] or [size])
    read = _earlier(s).unflatten(dim, (-1, block))
    read = s.pick((lambda: read, read.abs, read.abs, read.square))()
    statistic = getattr(read, s.pick(("amax", "amax", "amin", "sum", "sum", "mean")))(dim + 1, True)
    scale = s.pick((lambda: statistic.abs() + 1, lambda: (statistic / 3).clamp(min=0.25)))()
    if s.chance(0.25):
        s.to(s.pick((statistic, scale)).squeeze(dim + 1), s.sized(dim, size // block))
        return
    if s.chance(0.5):
        s.b.give(scale.squeeze(dim + 1).contiguous())
    if s.chance(0.75):
        s.to((s.x.unflatten(dim, (-1, block)) / scale).flatten(dim, dim + 1))
    else:
        s.to(s.x * scale.squeeze(dim + 1).repeat_interleave(block, dim))


@step(1.0, NUMBERS, high=MAX_RANK - 1, ways=3)
def lanes(s: Strand) -> None:
    """Neighbours in a row are combined into fewer elements, or into as many."""
    size, source = s.shape[-1], _earlier(s)
    count = s.pick([part for part in (2, 2, 4) if size % part == 0] or [1])
    grouped = source.unflatten(-1, (-1, count)) if s.chance(0.6) else None
    each = [source[..., i::count] if grouped is None else grouped[..., i] for i in range(count)]
    pairs = list(zip(each, each[1:] + each[:1], strict=True))[: s.pick((1, 1, count, max(count - 1, 1)))]
    ways = (lambda a, b: a + b * 16, lambda a, b: a * b, lambda a, b: a - b, s.torch.maximum)
    results = [s.pick(ways)(*pair) for pair in pairs]
    if len(results) > 1 and s.chance(0.7):
        s.to(s.torch.stack(results, -1).flatten(-2), s.sized(-1, size // count * len(results)))
    else:
        s.b.give(*(result.contiguous() for result in results[1:]))
        s.to(results[0], s.sized(-1, size // count))


@step(0.4, FLOATS)
def whole_statistic(s: Strand) -> None:
    """A large one is split, and may take over the rows of a reduction before it."""
    statistic = getattr(s.x.abs(), s.pick(("amax", "sum", "mean")))()
    s.b.give(statistic)
    if s.chance(0.5):
        s.to(s.x / (statistic + 1))
