"""Steps that compute with a tensor's sizes. With dynamic shapes those are symbols, which reach indices and values."""

from fuzzer.model.case import Const
from fuzzer.sources.sketch import DEVICE
from fuzzer.sources.steps.strand import NUMBERS, Strand, step


@step(2, NUMBERS, ways=2)
def size_as_operand(s: Strand) -> None:
    size = s.x.size(s.dim())
    ways = (
        lambda: size,
        lambda: size // 2,
        lambda: size % 3,
        lambda: (3 - size) // 2,
        lambda: s.torch.sym_min(size, 4),
    )
    number, kind = s.pick(ways)(), {"dtype": Const(s.dtype), "device": DEVICE}
    uses = (
        lambda: s.x * number,
        lambda: s.x + s.torch.full((), number, **kind),
        lambda: s.x + (s.torch.arange(s.x.size(-1), device=DEVICE) + number).to(Const(s.dtype)),
        lambda: s.x.clamp(max=number),
    )
    s.to(s.pick(uses)())


@step(0.8, NUMBERS, ways=2)
def past_32_bits(s: Strand) -> None:
    """Positions and sizes grow past 2³¹ and come back. Inductor narrows them to 32 bits where its bounds allow that."""
    size, large = s.x.size(-1), 2 ** s.pick((29, 30, 31, 32)) + s.pick((0, -1, -3, 1))
    positions = s.torch.arange(size, device=DEVICE)
    ways = (
        lambda: positions * large,
        lambda: positions + large,
        lambda: positions - size * large,
        lambda: (positions - 2) * (positions + large),
    )
    backs = (lambda n: n // large, lambda n: n % 7, lambda n: n > large, lambda n: n.clamp(-3, 3), lambda n: n >> 28)
    s.to(s.x + s.pick(backs)(s.pick(ways)()).to(Const(s.dtype)))


@step(2)
def part_by_size(s: Strand) -> None:
    """Its length may come out as 1."""
    dim = s.dim()
    size, known, by = s.x.size(dim), s.shape[dim], s.upto(3, 2)
    span, length = s.pick(
        (
            lambda: (slice(size // by, None), known - known // by),
            lambda: (slice(None, (size + by - 1) // by), -(-known // by)),
            lambda: (slice(size - 1, None), 1),
            lambda: (slice(None, s.torch.sym_min(size, by)), min(known, by)),
        )
    )()
    s.to(s.x[s.at(dim, span)], s.sized(dim, length))


@step(3, low=2)
def regrouping(s: Strand) -> None:
    """No size is spelled out, so each stays a symbol."""
    if s.chance(0.6):
        first = s.upto(s.rank - 2, 0)
        merged = (*s.shape[:first], s.shape[first] * s.shape[first + 1], *s.shape[first + 2 :])
        s.to(s.x.flatten(first, first + 1), merged)
    else:
        s.to(s.x.reshape(s.x.size(-1), -1), (s.shape[-1], s.numel // s.shape[-1]))
