"""What the cases that ran on both sides have shown, apart from their failures."""

from collections.abc import Collection

from msgspec import Struct, field
from msgspec.structs import replace

from fuzzer.diff.control import hides_others
from fuzzer.model.events import Rewrite
from fuzzer.model.outcomes import GIVEN_UP, Outcome
from fuzzer.model.review import Firing
from oracles import Status

# A guard that has only become narrower may well refuse each of fewer cases.
FEWEST_LOST_CASES = 5


def is_altered(head: Outcome, base: Outcome) -> bool:
    return (head.digest, head.deferred, head.status) != (base.digest, base.deferred, base.status)


class Tally(Struct):
    """The jumps and `fired` are those of cases that could have shown a new fault.

    Most old ones hide it, and a failure shows none if the base has no verdict on its case.
    """

    compared: int = 0
    altered: int = 0
    failed_alike: int = 0
    head_jumps: set[str] = field(default_factory=set)
    base_jumps: set[str] = field(default_factory=set)
    fired: set[Rewrite] = field(default_factory=set)
    firing: dict[str, Firing] = field(default_factory=dict)

    def add(self, head: Outcome, base: Outcome, fails_alike: bool) -> None:
        self.compared += head.detail != GIVEN_UP
        self.altered += is_altered(head, base)
        self.failed_alike += fails_alike
        hidden = fails_alike and hides_others(head)
        is_unmatched = head.failure is not None and base.status is Status.INCONCLUSIVE
        if not (hidden or is_unmatched) and head.status is not Status.INCONCLUSIVE:
            self.head_jumps |= head.branches
            self.base_jumps |= base.branches
            self.fired |= {*head.fired, *base.fired}
        if {head.status, base.status} & {Status.INCONCLUSIVE} or head.lost or base.lost:
            return
        # A pass that raises keeps those after it from running.
        if any(outcome.failure and outcome.failure.inside for outcome in (head, base)):
            return
        now, then = ({*outcome.fired, *outcome.deferred} for outcome in (head, base))
        for rewrite in now | then:
            firing = self.firing.setdefault(_label(rewrite), Firing())
            firing.both += rewrite in now and rewrite in then
            firing.started += rewrite not in then
            firing.stopped += rewrite not in now

    def judged_firing(self, kept: Collection[Rewrite]) -> dict[str, Firing]:
        """`firing`, with those of the `kept` rewrites marked that are lost."""
        silent = (self._if_silent(rewrite) for rewrite in kept)
        lost = {label for stopped in silent if sum(stopped.values()) >= FEWEST_LOST_CASES for label in stopped}
        return {label: replace(firing, lost=label in lost) for label, firing in sorted(self.firing.items())}

    def maybe_lost(self, name: str, kept: Collection[Rewrite]) -> bool:
        """Whether a pass fired only before the change, but in too few cases to call any of its rewrites lost."""
        counts = (sum(self._if_silent(rewrite).values()) for rewrite in kept if rewrite.name == name)
        return bool(self._if_silent(Rewrite(name))) and 0 < max(counts, default=0) < FEWEST_LOST_CASES

    def _if_silent(self, rewrite: Rewrite) -> dict[str, int]:
        """By label, the cases in which a pattern or a whole pass stopped firing. Empty if it fired after the change."""
        own = {label: f for label, f in self.firing.items() if _label(rewrite) in (label, label.partition(" ")[0])}
        if any(firing.both or firing.started for firing in own.values()):
            return {}
        return {label: firing.stopped for label, firing in own.items()}


def _label(rewrite: Rewrite) -> str:
    return " ".join(rewrite).strip()
