"""Screens many motifs, then verifies each suspect once. No result depends on the workers' number or pace."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

from fuzzer.model import curves
from fuzzer.model.curves import Rate
from fuzzer.model.entries import Entry
from fuzzer.model.events import Rewrite
from fuzzer.model.findings import Finding
from fuzzer.model.measurements import Ending
from fuzzer.model.motif import Motif
from fuzzer.model.outcomes import Outcome
from fuzzer.model.routes import Route
from fuzzer.model.summary import Summary, visit_of
from fuzzer.model.vocabulary import is_real
from fuzzer.runner.runner import Runner
from fuzzer.scale.families import FAMILIES, RANDOM
from fuzzer.scale.findings import write_finding
from fuzzer.scale.measurer import Measurer
from fuzzer.scale.random_motifs import random_motif
from fuzzer.scale.suspects import Screening, Suspect, screen
from fuzzer.scale.verification import VerifiedGrowth, verify
from oracles import Kind, Status

T = TypeVar("T")
R = TypeVar("R")
RANDOM_MOTIFS = 3
RANDOM_MOTIFS_WHEN_ASKED = 24
MOTIFS_PER_SUSPECT = 2
# Below these, noise decides how time and memory seem to grow.
NOTABLE_SECONDS = 10.0
NOTABLE_BYTES = 1 << 30


def motifs_for(
    runner: Runner, families: Sequence[str], devices: Sequence[str], seed: int, custom: Sequence[str]
) -> list[Motif]:
    """Beside a real device, `fake-cuda` gets only the families that GPU passes look at, unless they were named."""
    motifs = []
    for name in families or (*FAMILIES, RANDOM):
        if name == RANDOM:
            numbers = range(RANDOM_MOTIFS_WHEN_ASKED if families else RANDOM_MOTIFS)
            motifs += [motif for n in numbers if (motif := random_motif(runner, seed, n, devices, custom))]
            continue
        for device in devices:
            if is_real(device) or FAMILIES[name].gpu or families or len(devices) == 1:
                motifs.append(FAMILIES[name].motif(name, device, runner.catalog).having(extra_passes=tuple(custom)))
    return motifs


def survey(
    measurer: Measurer,
    motifs: Sequence[Motif],
    root: Path,
    corpus: Sequence[Entry],
    summary: Summary,
    say: Callable[[str], None],
) -> None:
    """Adds to `summary` as it goes, so that an interrupted survey keeps what it has."""
    screenings = []
    for screening in _in_order(measurer.runner, lambda motif: screen(measurer, motif), motifs):
        screenings.append(screening)
        _count(measurer, screening, summary)
        motif, suspected = screening.motif, len(screening.suspects)
        say(f"{motif.name} on {motif.case.device}: {f'{suspected} to verify' if suspected else 'nothing to verify'}")
    for finding in verified(measurer, grouped(measurer, screenings), root, corpus):
        summary.findings.append(finding)
        say(f"{finding.status}: {finding.id}: {finding.detail}")


def grouped(measurer: Measurer, screenings: Iterable[Screening]) -> list[list[Suspect]]:
    """The suspects of each pass or function, worst first. A motif can show one overflow, whatever else recurses."""
    groups: dict[Hashable, list[Suspect]] = defaultdict(list)
    for screening in screenings:
        stacks = [suspect for suspect in screening.suspects if suspect.kind is Kind.RECURSION]
        if stacks:
            groups[frozenset(_blamed(measurer, suspect) for suspect in stacks)].append(stacks[0])
        for suspect in screening.suspects:
            if suspect.kind is Kind.GROWTH:
                groups[_blamed(measurer, suspect)].append(suspect)
    return [sorted(group, key=_precedence) for group in groups.values()]


def verified(
    measurer: Measurer, groups: Sequence[list[Suspect]], root: Path, corpus: Sequence[Entry]
) -> Iterator[Finding]:
    def first_fault(group: list[Suspect]) -> VerifiedGrowth | None:
        others = {(suspect.motif.name, suspect.motif.case.device): suspect for suspect in reversed(group)}
        attempts = [suspect for suspect in group if suspect in others.values()][:MOTIFS_PER_SUSPECT]
        return next(filter(None, (verify(measurer, suspect) for suspect in attempts)), None)

    written = set()
    for group, fault in zip(groups, _in_order(measurer.runner, first_fault, groups), strict=True):
        if fault and _blamed(measurer, fault.suspect) not in written:
            written.add(_blamed(measurer, fault.suspect))
            count = len({(suspect.motif.name, suspect.motif.case.device) for suspect in group})
            yield write_finding(measurer, root, fault, corpus, count)


def _blamed(measurer: Measurer, suspect: Suspect) -> tuple[Kind, str | None]:
    return suspect.kind, suspect.site.pass_name if measurer.under_test else suspect.site.function


def _precedence(suspect: Suspect) -> tuple[object, ...]:
    """The worst class, then what is simplest to show. Ties keep the motifs' order, which small noise cannot change."""
    motif = suspect.motif
    size = round(motif.nodes_at(suspect.onset) / 200) if suspect.onset else len(motif.body)
    return -list(Rate).index(suspect.rate), not is_real(motif.case.device), motif.name.startswith(RANDOM), size


def _in_order(runner: Runner, work: Callable[[T], R], items: Sequence[T]) -> Iterator[R]:
    threads = ThreadPoolExecutor(runner.executor.width)
    try:
        yield from threads.map(work, items)
    finally:
        threads.shutdown(wait=False, cancel_futures=True)


def _count(measurer: Measurer, screening: Screening, summary: Summary) -> None:
    motif, last, catalog = screening.motif, screening.last, measurer.runner.catalog
    measured = len(screening.sizes) >= 3 or screening.suspects
    outcome = Outcome(Status.PASSED if measured else Status.INCONCLUSIVE, fired=tuple(map(Rewrite, last.fired)))
    under_test = measurer.under_test or [name for name, target in catalog.targets.items() if target.counts]
    summary.count(visit_of(motif.case, outcome, Route.DYNAMO, catalog, under_test))
    place = f"{motif.name} on {motif.case.device}"
    if last.ending is not Ending.FINISHED and not (last.ending is Ending.OVER_BUDGET and screening.suspects):
        summary.warnings.append(f"{place} {last.ending} after {len(screening.sizes)} sizes. {last.detail}".strip())
    elif len(screening.sizes) >= 3 and not screening.suspects:
        costs = [measurer.measure(motif, size) for size in screening.sizes]
        for what, amounts, notable in (
            ("CPU time", [cost.seconds for cost in costs], NOTABLE_SECONDS),
            ("memory", [float(cost.peak_bytes) for cost in costs], NOTABLE_BYTES),
        ):
            if amounts[-1] > notable and curves.exponent(amounts) >= curves.SUPERLINEAR:
                summary.warnings.append(f"{place}: {what} grows faster than the calls do, so work done in C may grow")
