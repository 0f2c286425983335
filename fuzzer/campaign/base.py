"""The torch of `run --base`. A failure is a regression only if that torch does not have it."""

import dataclasses
from dataclasses import dataclass

from msgspec.structs import replace

from fuzzer.model.entries import Entry
from fuzzer.model.errors import Stopped
from fuzzer.model.evidence import Evidence
from fuzzer.model.findings import Effect, Finding
from fuzzer.model.outcomes import Failure, Outcome
from fuzzer.runner.runner import Runner
from fuzzer.scale.replay import still_grows
from fuzzer.triage.confirmation import result_of
from fuzzer.triage.faults import Failing
from fuzzer.triage.other_torch import compiled_on, is_spared, repeated_on
from oracles import Status

CUT_SHORT = "the run ended before the base had answered"


@dataclass(frozen=True)
class Base:
    """A Control. What the base gives no answer on is neither a regression nor cleared: it leaves no verdict."""

    runner: Runner

    def compared(self, failing: Failing) -> Failing:
        """Failures that the base has are kept apart from the others, so that an old fault hides no regression."""
        return dataclasses.replace(failing, change=_effect(failing.failure, repeated_on(self.runner, failing)))

    def wants(self, failing: Failing) -> bool:
        """Shrinking keeps a regression a regression, and an old fault an old one."""
        if failing.change is None:
            return True
        outcome = repeated_on(self.runner, failing)
        if failing.change is Effect.INTRODUCED:
            return is_spared(failing.failure, outcome)
        return _effect(failing.failure, outcome) is Effect.UNCHANGED

    def examine(self, name: str, failing: Failing, evidence: Evidence) -> Effect | None:
        try:
            outcome = repeated_on(self.runner, failing)
            effect, evidence.ablation["passes on the base"] = _effect(failing.failure, outcome), result_of(outcome)
            if effect is Effect.INTRODUCED and evidence.confirmed and "inductor" in evidence.ablation:
                outcome = compiled_on(self.runner, failing.case)
                effect, evidence.ablation["inductor on the base"] = (
                    _effect(evidence.failure, outcome),
                    result_of(outcome),
                )
        except Stopped:
            evidence.obstacle = evidence.obstacle or CUT_SHORT
            return failing.change
        if effect is Effect.UNCHANGED:
            evidence.obstacle = ""
        elif outcome.status in (Status.INCONCLUSIVE, Status.INVALID) and not is_spared(failing.failure, outcome):
            evidence.obstacle = evidence.obstacle or f"the base gave no answer: {outcome.detail}"
        return effect

    def of_growth(self, finding: Finding) -> Finding:
        assert finding.identity and finding.growth and finding.growth.motif
        case, growth = finding.growth.motif.case, finding.growth
        entry = Entry(id=finding.id, title="", identity=finding.identity, records=(), growth=growth, case=case)
        grows = still_grows(self.runner, entry)
        obstacle = "its growth could not be measured on the base" if grows is None else ""
        return replace(finding, change=Effect.UNCHANGED if grows else Effect.INTRODUCED, obstacle=obstacle)


def _effect(failure: Failure, base: Outcome) -> Effect:
    return Effect.UNCHANGED if base.failure and not is_spared(failure, base) else Effect.INTRODUCED
