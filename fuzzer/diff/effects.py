"""Says of each cause whether the change introduced it, fixed it, or left it."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

from msgspec.structs import replace

from fuzzer.diff.control import CrossCheck
from fuzzer.model.findings import Effect, Finding, Novelty


class Sightings(NamedTuple):
    """The findings of one kind of case, and by their ids what the other side made of them."""

    findings: Collection[Finding]
    trials: Mapping[str, CrossCheck]


def with_effects(kinds: Mapping[str, Sightings], claimed: Collection[str]) -> list[tuple[str, Finding]]:
    """`new` are from cases that fail only after the change, `gone` only before it, and `staying` on both sides.

    `claimed` are the causes that the change should fix. Each id is given once, with its kind.
    """
    seen = [
        (kind, finding, trials.get(finding.id, CrossCheck()).spared)
        for kind, (findings, trials) in kinds.items()
        for finding in findings
    ]
    sound = [(kind, finding, spared) for kind, finding, spared in seen if finding.status is not Novelty.FLAKY]
    introduced = {finding.cause for kind, finding, spared in sound if kind == "new" and spared}
    remaining = {name for kind, finding, spared in sound if kind != "gone" or not spared for name in _names(finding)}
    results: dict[str, tuple[str, Finding]] = {}
    for kind, finding, spared in seen:
        if finding.status is Novelty.FLAKY:
            effect = None
        elif finding.cause in introduced:
            effect = Effect.INTRODUCED
        else:
            effect = Effect.UNCHANGED if _names(finding) & remaining else Effect.FIXED
        shows = effect is not None and (kind != "gone" or not spared)
        survives = shows and not _names(finding).isdisjoint(claimed)
        if kind == "new" or (effect and effect is not Effect.INTRODUCED):
            results.setdefault(finding.id, (kind, replace(finding, change=effect, survives=survives)))
    return list(results.values())


def _names(finding: Finding) -> set[str]:
    """An entry may give a fault another cause on one side than the fault's own id, which it has on the other."""
    return {finding.cause, finding.fault.id} if finding.fault else {finding.cause}
