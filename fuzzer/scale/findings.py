"""Turns a verified fault into a finding, and writes its folder."""

from collections.abc import Sequence
from pathlib import Path

from msgspec.structs import replace

from fuzzer.model import storage
from fuzzer.model.curves import Rate
from fuzzer.model.entries import Entry
from fuzzer.model.evidence import Evidence
from fuzzer.model.findings import Finding, Growth, Identity, Novelty
from fuzzer.model.measurements import LATE_STAGES
from fuzzer.model.outcomes import Failure, Origin
from fuzzer.model.vocabulary import is_real
from fuzzer.report import folder, plots
from fuzzer.report.growth_repro import growth_script
from fuzzer.report.observed import Cost
from fuzzer.scale import known
from fuzzer.scale.measurer import Measurer
from fuzzer.scale.suspects import Suspect
from fuzzer.scale.verification import VerifiedGrowth
from oracles import Kind


def finding_of(measurer: Measurer, suspect: Suspect, corpus: Sequence[Entry]) -> Finding:
    """A custom pass has one finding of each kind, so its identity leaves out the function."""
    site, motif, runner = suspect.site, suspect.motif, measurer.runner
    custom = site.pass_name in measurer.under_test
    identity = Identity(suspect.kind, site.pass_name, signature="" if custom else site.function)
    growth = Growth(suspect.rate, round(suspect.exponent, 2), site.function, suspect.onset, suspect.sizes, motif)
    entry = known.entry_for(identity, corpus, runner.catalog.torch)
    worse = entry and entry.growth and known.is_worse(growth, entry.growth)
    detail = f"{_symptom(growth)}, on the motif {motif.name}"
    if worse and entry and entry.growth:
        detail += f"; the corpus has it as {entry.growth.rate}, {entry.growth.exponent}"
    finding = Finding(
        id=identity.id,
        kind=suspect.kind,
        pass_name=site.pass_name,
        device=motif.case.device,
        status=Novelty.KNOWN if entry and not worse else Novelty.NEW,
        confirmed=is_real(motif.case.device) or None,
        nodes=motif.nodes_at(suspect.sizes[-1]),
        dir=f"findings/{identity.id}",
        detail=detail,
        identity=identity,
        default_config=not (motif.case.config or motif.case.extra_passes),
        origin=Origin.LOWERING if site.pass_name is None and site.stage in LATE_STAGES else None,
        growth=growth,
        cause=known.growth_fault(identity).id,
        fault=known.growth_fault(identity),
    )
    return finding.sighted(runner.catalog, motif.case)


def _symptom(growth: Growth) -> str:
    if growth.onset:
        return f"{growth.function} raises RecursionError from about {growth.onset} repeats"
    fit = (
        f"times {growth.exponent} for each repeat" if growth.rate == Rate.EXPONENTIAL else f"exponent {growth.exponent}"
    )
    return f"the work of {growth.function} is {growth.rate} ({fit})"


def write_finding(
    measurer: Measurer, root: Path, fault: VerifiedGrowth, corpus: Sequence[Entry], count: int = 1
) -> Finding:
    runner, suspect, amounts = measurer.runner, fault.suspect, dict(fault.points)
    site, motif = suspect.site, suspect.motif
    source = next((m.sources[site.function] for m in fault.costs.values() if site.function in m.sources), None)
    finding = replace(finding_of(measurer, suspect, corpus), count=count, source=source)
    assert finding.growth is not None
    title, forms = f"{_symptom(finding.growth)}. Seen on torch {runner.catalog.torch}.", runner.pass_forms(motif.case)
    script = growth_script(finding.growth, title, forms, site.stage in LATE_STAGES)
    costs = [Cost(n, motif.nodes_at(n), amounts.get(n), m.seconds, m.peak_bytes) for n, m in fault.costs.items()]
    evidence = Evidence(Failure(suspect.kind, finding.detail), finding.confirmed, environment=runner.environment())
    largest = motif.grown(suspect.sizes[-1])
    finding = folder.write_finding(root, finding, largest, script, evidence, runner.catalog, forms, costs)
    measurements = {
        "format": plots.MEASUREMENTS_FORMAT,
        "unit": "frames" if suspect.kind is Kind.RECURSION else "calls",
        "series": [{"label": f"{site.function} on {motif.name}", "points": fault.points}],
    }
    storage.write_document(root / finding.dir / plots.MEASUREMENTS, measurements)
    return finding
