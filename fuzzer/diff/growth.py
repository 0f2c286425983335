"""Compile-time growth that a change adds: what grows too fast after it, and clearly less before."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from fuzzer.model import curves
from fuzzer.model.findings import Finding
from fuzzer.model.measurements import PASS_MARK, Measurement, Site
from fuzzer.model.motif import Motif
from fuzzer.runner.runner import Runner
from fuzzer.scale.measurer import Measurer
from fuzzer.scale.survey import grouped, verified
from fuzzer.scale.suspects import Suspect, deepening, screen
from oracles import Kind

# By this factor the superlinear work has to rise, or the size that overflows the stack to fall.
CLEARLY_MORE = 2.0


def added_growth(base: Runner, head: Runner, motif: Motif, passes: Sequence[str], root: Path) -> Iterator[Finding]:
    """With `passes`, only those are looked at, and lowering is left out."""
    before, after = Measurer(base, passes), Measurer(head, passes)
    groups = grouped(after, [screen(after, motif)])
    yield from verified(after, [group for group in groups if _is_added(group[0], before, after)], root, ())


def _is_added(suspect: Suspect, before: Measurer, after: Measurer) -> bool:
    motif, sizes = suspect.motif, tuple(suspect.sizes[-1] // factor for factor in (4, 2, 1))
    if not before.finishes(motif, sizes):
        return False
    if suspect.kind is Kind.RECURSION:
        onsets = (old.onset or 0 for old in deepening(before, motif, sizes))
        return all(onset > CLEARLY_MORE * (suspect.onset or 0) for onset in onsets)
    old, new = (curves.excess([_work(m.measure(motif, n), suspect.site) for n in sizes]) for m in (before, after))
    return new > CLEARLY_MORE * max(old, 0)


def _work(measurement: Measurement, site: Site) -> int:
    """That of the whole pass, or else of the stage, since a change may move work from one function to another."""
    if site.pass_name is None:
        return sum(tally.work for path, tally in measurement.tallies.items() if path == (site.stage,))
    mark = PASS_MARK + site.pass_name
    return sum(tally.work for path, tally in measurement.tallies.items() if path[-1] == mark and mark not in path[:-1])
