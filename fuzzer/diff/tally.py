"""What the cases that ran on both sides have shown, apart from their failures."""

from collections import Counter

from msgspec import Struct, field

from fuzzer.diff.control import hides_others
from fuzzer.model.events import Rewrite
from fuzzer.model.outcomes import Outcome
from fuzzer.model.review import Firing
from oracles import Kind, Status


def is_altered(head: Outcome, base: Outcome) -> bool:
    return (head.digest, head.deferred, head.status) != (base.digest, base.deferred, base.status)


class Tally(Struct):
    """The jumps and `fired` are those of cases that could have shown a new fault: most old ones hide it.

    `started_well` counts, by pass, the cases that it rewrites rightly, and that it left or crashed on before.
    """

    compared: int = 0
    altered: int = 0
    failed_alike: int = 0
    head_jumps: set[str] = field(default_factory=set)
    base_jumps: set[str] = field(default_factory=set)
    fired: set[Rewrite] = field(default_factory=set)
    firing: dict[str, Firing] = field(default_factory=dict)
    started_well: dict[str, int] = field(default_factory=dict)

    def add(self, head: Outcome, base: Outcome, fails_alike: bool) -> None:
        self.compared += 1
        self.altered += is_altered(head, base)
        self.failed_alike += fails_alike
        hidden = fails_alike and head.failure and hides_others(head.failure)
        if not hidden and head.status is not Status.INCONCLUSIVE:
            self.head_jumps |= head.branches
            self.base_jumps |= base.branches
            self.fired |= {*head.fired, *base.fired}
        if {head.status, base.status} & {Status.INCONCLUSIVE} or head.lost or base.lost:
            return
        if head.status is Status.PASSED:
            before = () if base.failure and base.failure.kind is Kind.CRASH else base.fired
            started = Counter({rewrite.name for rewrite in head.fired if rewrite not in before})
            self.started_well = dict(started + Counter(self.started_well))
        # A pass that raises keeps those after it from running.
        if any(outcome.failure and outcome.failure.inside for outcome in (head, base)):
            return
        for rewrite in {*head.fired, *base.fired}:
            firing = self.firing.setdefault(" ".join(rewrite).strip(), Firing())
            firing.both += rewrite in head.fired and rewrite in base.fired
            firing.started += rewrite not in base.fired
            firing.stopped += rewrite not in head.fired
