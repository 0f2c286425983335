"""Says of each cause whether the change introduced it, fixed it, or left it."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

from msgspec.structs import replace

from fuzzer.diff.control import Trial
from fuzzer.model.findings import Effect, Finding, Novelty


@dataclass(frozen=True)
class Sightings:
    """The findings of one kind of case, and by their ids what the other side made of them."""

    findings: Collection[Finding]
    trials: Mapping[str, Trial]

    def trial(self, finding: Finding) -> Trial:
        return self.trials.get(finding.id, Trial())

    def causes(self, findings: Collection[Finding] | None = None) -> set[str]:
        """Under the ids of both sides."""
        chosen = self.findings if findings is None else findings
        return {cause for finding in chosen for cause in (finding.cause, self.own_id_there(finding)) if cause}

    def own_id_there(self, finding: Finding) -> str:
        return "" if self.trial(finding).spared else self.trial(finding).other_cause


def with_effects(
    kinds: Mapping[str, Sightings], started_well: Mapping[str, int], claimed: Collection[str]
) -> list[tuple[str, Finding]]:
    """`new` are from cases that fail only after the change, `gone` only before it, and `staying` on both sides.

    `claimed` are the causes that the change should fix. Each id is given once, with its kind.
    """
    new, staying, gone = kinds["new"], kinds["staying"], kinds["gone"]
    old = staying.causes() | gone.causes()

    def is_introduced(finding: Finding) -> bool:
        trial = new.trial(finding)
        if not trial.spared or trial.guards or not (trial.has_cause or finding.cause in old):
            return trial.spared
        # The pass has the fault already. If it mostly does well on what it newly takes, it is merely reached more.
        return started_well.get(finding.pass_name or "", 0) < finding.count

    sound = [finding for finding in new.findings if finding.status is not Novelty.FLAKY]
    introduced = {finding.cause for finding in sound if is_introduced(finding)}
    remaining = staying.causes() | new.causes(sound)
    remaining |= {finding.cause for finding in gone.findings if not gone.trial(finding).spared}
    results: dict[str, tuple[str, Finding]] = {}
    for kind, origin in kinds.items():
        for finding in origin.findings:
            names = origin.causes([finding])
            if finding.status is Novelty.FLAKY:
                effect = None
            elif finding.cause in introduced:
                effect = Effect.INTRODUCED
            else:
                effect = Effect.UNCHANGED if names & remaining else Effect.FIXED
            shows = origin is not gone or not gone.trial(finding).spared
            survives = shows and effect is not None and not names.isdisjoint(claimed)
            if origin is new or (effect and effect is not Effect.INTRODUCED):
                results.setdefault(finding.id, (kind, replace(finding, change=effect, survives=survives)))
    return list(results.values())
