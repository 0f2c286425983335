"""Tries a suspect at larger sizes. Much that grows at first has a cap, and only a real overflow proves a recursion."""

import dataclasses
import math
from collections.abc import Iterator
from dataclasses import dataclass

from fuzzer.model import curves
from fuzzer.model.curves import Rate
from fuzzer.model.measurements import LATE_STAGES, Ending, Measure, Measurement
from fuzzer.model.motif import Motif
from fuzzer.model.vocabulary import OPTION_GROUPS
from fuzzer.scale.measurer import Measurer
from fuzzer.scale.suspects import SUSPICIOUS, Suspect, deepening
from oracles import Kind

# Past Inductor's own caps on the size of a kernel and of a group of fusion candidates.
VERIFYING_NODES = 128
# A script's stack is shallower than a worker's, and it should overflow at the same size.
SPARE_FRAMES = 100


@dataclass(frozen=True)
class VerifiedGrowth:
    """A suspect that held. `points` are sizes with the work or the frames at each, and `costs` is advisory."""

    suspect: Suspect
    points: tuple[tuple[int, int], ...]
    costs: dict[int, Measurement]


def verify(measurer: Measurer, suspect: Suspect) -> VerifiedGrowth | None:
    """With as few passes switched on as will show it."""
    if suspect.kind is Kind.GROWTH and suspect.site.stage not in LATE_STAGES:
        measurer = measurer.without_lowering()
    narrower = (
        motif
        for motif in _narrowed(measurer, suspect)
        if motif == suspect.motif or _shows_at_first(measurer, motif, suspect)
    )
    suspect = dataclasses.replace(suspect, motif=next(narrower, suspect.motif))
    return (_overflows if suspect.kind is Kind.RECURSION else _keeps_growing)(measurer, suspect)


def _narrowed(measurer: Measurer, suspect: Suspect) -> Iterator[Motif]:
    """The pass at fault alone, and then with those that changed the graph."""
    motif, name = suspect.motif, suspect.site.pass_name
    for needed in ({name}, {name, *measurer.measure(motif, suspect.sizes[-1]).fired}):
        config = {
            key: {name: options for name, options in value.items() if name in needed} if key in OPTION_GROUPS else value
            for key, value in motif.case.config.items()
        }
        yield motif.having(config={key: value for key, value in config.items() if value != {}})


def _shows_at_first(measurer: Measurer, narrow: Motif, suspect: Suspect) -> bool:
    size, site = suspect.sizes[-1], suspect.site
    if suspect.kind is Kind.RECURSION:
        return site in measurer.measure(narrow, size).nestings
    return 2 * measurer.work(narrow, site, [size])[0] >= measurer.work(suspect.motif, site, [size])[0]


def _larger(measurer: Measurer, suspect: Suspect) -> tuple[int, ...]:
    """The last three sizes of the doubling, carried on until the graph is large or the budget is spent."""
    motif, size = suspect.motif, suspect.sizes[-1]
    while (
        len(motif.body) * size < VERIFYING_NODES
        and _affordable(measurer, motif, size)
        and measurer.finishes(motif, [2 * size])
    ):
        size *= 2
        if suspect.kind is Kind.GROWTH:
            power = curves.exponent(measurer.work(motif, suspect.site, (size // 4, size // 2, size)))
            if power < SUSPICIOUS or (power >= curves.CUBIC and suspect.site.stage not in LATE_STAGES):
                break  # it has flattened, or it is a pass past doubt and the next size costs eight times as much
    return size // 4, size // 2, size


def _affordable(measurer: Measurer, motif: Motif, size: int) -> bool:
    """Whether twice `size` should fit the budget. A compilation that is cut short costs most and tells nothing."""
    half, whole = (measurer.measure(motif, n).work for n in (size // 2, size))
    return whole * whole < half * Measure(motif.grown(2 * size)).calls


def _keeps_growing(measurer: Measurer, suspect: Suspect) -> VerifiedGrowth | None:
    motif, site, sizes = suspect.motif, suspect.site, suspect.sizes
    if suspect.rate is Rate.EXPONENTIAL:
        step = sizes[0]
        *_, last, beyond = measurer.work(motif, site, (sizes[-1], sizes[-1] + step))
        spent = measurer.measure(motif, sizes[-1] + step).ending is Ending.OVER_BUDGET
        if not spent and beyond < 0.7 * last * suspect.exponent**step:
            return None
    else:
        sizes = _larger(measurer, suspect)
        power = curves.exponent(measurer.work(motif, site, sizes))
        if power < curves.SUPERLINEAR:
            return None
        suspect = dataclasses.replace(suspect, rate=curves.polynomial_rate(power), exponent=power, sizes=sizes)
    if not measurer.finishes(motif, sizes):
        return None
    points = tuple(zip(sizes, measurer.work(motif, site, sizes), strict=True))
    return VerifiedGrowth(suspect, points, {size: measurer.measure(motif, size) for size in sizes})


def overflowing_size(suspect: Suspect) -> int:
    assert suspect.onset is not None
    return suspect.onset + math.ceil(SPARE_FRAMES / suspect.weight)


def _overflows(measurer: Measurer, suspect: Suspect) -> VerifiedGrowth | None:
    """Only the first overflow can be seen, and it may be in another function than the one that was predicted."""
    motif, sizes = suspect.motif, _larger(measurer, suspect)
    if not measurer.finishes(motif, sizes) or not (predicted := deepening(measurer, motif, sizes)):
        return None
    first = predicted[0]
    assert first.onset is not None
    size = overflowing_size(first)
    overflow = measurer.measure(motif, size, counts=False)
    site = next((site for site, nesting in overflow.nestings.items() if nesting.leads), None)
    if overflow.ending is not Ending.OVERFLOWED or site is None or not measurer.concerns(site):
        return None
    costs = {n: measurer.measure(motif, n) for n in sizes}
    seen = site if all(site in m.nestings for m in costs.values()) else first.site
    points = tuple((n, m.nestings[seen].frames) for n, m in costs.items() if seen in m.nestings)
    # Calls made from C count towards the limit too, so the frames that really fitted give the better estimate.
    (before, fewer), (last, frames) = points[-2:]
    fitted = last + math.ceil((overflow.nestings[site].frames - frames) * (last - before) / max(frames - fewer, 1))
    onset = min(first.onset, fitted) if seen == site else first.onset
    found = dataclasses.replace(first, site=site, onset=onset, sizes=(*sizes, size))
    return VerifiedGrowth(found, points, costs | {size: overflow})
