"""Screening: measures a motif at small sizes, and names the functions whose work or stack grows too fast."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from fuzzer.model import curves
from fuzzer.model.curves import Rate
from fuzzer.model.measurements import PASS_MARK, STAGES, CallCount, Ending, Measurement, Path, Site, site_of
from fuzzer.model.motif import Motif
from fuzzer.scale.measurer import Measurer
from oracles import Kind

SIZES = (4, 8, 16, 32)
SCREENING_NODES = 140
# Linear work dilutes an exponent at small sizes, so screening asks for less than a verdict does.
SUSPICIOUS = 1.3
# Any compiler has cheap quadratic steps. One counts if, at HORIZON_NODES, it is about twice all the linear work.
HORIZON_NODES = 1000
SIGNIFICANT_CALLS = 20_000_000
SIGNIFICANT_IN_CUSTOM_PASS = 200_000
# No cubic grows tenfold when the size doubles. Stopping there saves running an exponential into its budget.
EXPLOSIVE_FACTOR = 10
EXPLOSIVE_CALLS = 20_000
LARGEST_OVERFLOW_NODES = 6000


@dataclass(frozen=True)
class Suspect:
    """`exponent` is the factor per repeat for an exponential. `weight` is projected work, or for a stack its slope."""

    kind: Kind
    motif: Motif
    site: Site
    rate: Rate
    exponent: float
    sizes: tuple[int, ...]
    weight: float
    onset: int | None = None


@dataclass(frozen=True)
class Screening:
    """`sizes` are those that finished, and `last` is the measurement at which screening stopped."""

    motif: Motif
    sizes: tuple[int, ...]
    last: Measurement
    suspects: tuple[Suspect, ...]


def screen(measurer: Measurer, motif: Motif) -> Screening:
    sizes: list[int] = []
    steep = False
    for size in SIZES:
        if len(sizes) >= 3 and motif.nodes_at(size) > SCREENING_NODES:
            break
        last = measurer.measure(motif, size)
        if last.ending is not Ending.FINISHED:
            steep = last.ending is Ending.OVER_BUDGET
            break
        sizes.append(size)
        if len(sizes) > 1 and _explodes(measurer.measure(motif, size // 2), last):
            steep = True
            if _is_exponential(measurer, motif, size):
                break
    found: list[Suspect] = []
    if len(sizes) >= 3 or (sizes and steep):
        doubling = (sizes[-1] // 4, sizes[-1] // 2, sizes[-1])
        if measurer.finishes(motif, doubling):
            found += _without_consequences(
                [*growing(measurer, motif, doubling, steep), *deepening(measurer, motif, doubling)]
            )
    return Screening(motif, tuple(sizes), last, tuple(found))


def _without_consequences(suspects: list[Suspect]) -> list[Suspect]:
    """What an exponential step makes is exponential to handle, so only the heaviest of the first stage is kept.

    Nor can such a motif be grown until a stack overflows.
    """
    exponential = [suspect for suspect in suspects if suspect.rate is Rate.EXPONENTIAL]
    if not exponential:
        return suspects
    return [min(exponential, key=lambda suspect: (STAGES.index(suspect.site.stage), -suspect.weight))]


def _explodes(smaller: Measurement, larger: Measurement) -> bool:
    return any(
        path in smaller.tallies and tally.work > max(EXPLOSIVE_CALLS, EXPLOSIVE_FACTOR * smaller.tallies[path].work)
        for path, tally in larger.tallies.items()
    )


def _is_exponential(measurer: Measurer, motif: Motif, size: int) -> bool:
    return any(s.rate is Rate.EXPONENTIAL for s in growing(measurer, motif, (size // 4, size // 2, size), steep=True))


def growing(measurer: Measurer, motif: Motif, sizes: tuple[int, ...], steep: bool) -> Iterator[Suspect]:
    """`sizes` double. If the work is `steep`, one more size tells an exponential from a polynomial."""
    even = tuple(range(sizes[0], sizes[-1] + 1, sizes[0]))
    measurements = [measurer.measure(motif, size) for size in sizes]
    for site in dict.fromkeys(map(site_of, _responsible(measurements))):
        if not measurer.concerns(site):
            continue
        work = measurer.work(motif, site, sizes)
        weight = curves.projected(work, HORIZON_NODES / (len(motif.body) * sizes[-1]))
        if weight < (SIGNIFICANT_IN_CUSTOM_PASS if measurer.under_test else SIGNIFICANT_CALLS):
            continue
        if (
            steep
            and measurer.finishes(motif, even)
            and (base := curves.base(measurer.work(motif, site, even), sizes[0]))
        ):
            yield Suspect(Kind.GROWTH, motif, site, Rate.EXPONENTIAL, base, even, weight)
        elif (power := curves.exponent(work)) >= SUSPICIOUS:
            rate = curves.polynomial_rate(max(power, curves.SUPERLINEAR))
            yield Suspect(Kind.GROWTH, motif, site, rate, power, sizes, weight)


def _responsible(measurements: Sequence[Measurement]) -> Iterator[Path]:
    """Follows the excess down the call tree, to the last function that is entered only a linear number of times.

    Its callers merely inherit the growth, and its callees are merely called too often.
    """
    children = defaultdict(list)
    for path in sorted(measurements[-1].tallies):
        children[path[:-1]].append(path)

    def series(path: Path) -> list[CallCount]:
        return [measurement.tallies.get(path, CallCount(0, 0)) for measurement in measurements]

    def own_excess(path: Path) -> float:
        entries, work = zip(*series(path), strict=True)
        too_often = curves.exponent(entries) >= SUSPICIOUS or (entries[-1] and not entries[0])
        return 0 if too_often else max(curves.excess(work), 0)

    waiting = list(children[()])
    while waiting:
        path = waiting.pop()
        below = {child: amount for child in children[path] if (amount := own_excess(child))}
        is_function = len(path) > 1 and not path[-1].startswith(PASS_MARK)
        if is_function and 2 * sum(below.values()) < own_excess(path):
            yield path
            below = {child: amount for child, amount in below.items() if child[-1].startswith(PASS_MARK)}
        waiting += below


def deepening(measurer: Measurer, motif: Motif, sizes: tuple[int, ...]) -> list[Suspect]:
    """The recursions that keep pace with the size, the first to overflow first."""
    measurements, found = [measurer.measure(motif, size) for size in sizes], []
    for site, last in measurements[-1].nestings.items():
        series = [m.nestings[site] for m in measurements if site in m.nestings]
        if not last.leads or not measurer.concerns(site) or len(series) < 2 or site not in measurements[-2].nestings:
            continue
        added = last.frames - series[-2].frames
        # A recursion with a cap of its own falls behind its earlier pace.
        keeps_pace = len(series) < 3 or added >= 1.8 * (series[-2].frames - series[-3].frames) > 0
        slope = (last.depth - series[-2].depth) / (sizes[-1] - sizes[-2])
        if keeps_pace and added >= max((sizes[-1] - sizes[-2]) / 2, 2) and slope > 0:
            onset = sizes[-1] + math.ceil((last.limit - last.depth) / slope)
            if motif.nodes_at(onset) <= LARGEST_OVERFLOW_NODES:
                found.append(Suspect(Kind.RECURSION, motif, site, Rate.LINEAR, 1.0, sizes, slope, onset))
    return sorted(found, key=lambda suspect: (suspect.onset, suspect.site.function))
