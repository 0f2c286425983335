"""What is to be reviewed."""

import functools
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from fuzzer.diff.blocks import Block, tracing_of
from fuzzer.diff.sides import TorchChange
from fuzzer.diff.tally import is_altered
from fuzzer.diff.texts import TextBlock
from fuzzer.model.case import Case
from fuzzer.model.decisions import is_below
from fuzzer.model.entries import Entry
from fuzzer.model.events import Arc, Rewrite, jumps_in
from fuzzer.model.outcomes import GIVEN_UP, Outcome
from fuzzer.model.requests import Tracing
from fuzzer.model.routes import Route
from fuzzer.runner.runner import Runner

TRACED_THROUGHOUT_EVERY, BUILT_ANYWAY_EVERY = 8, 4
BEFORE = "before "


@dataclass(frozen=True)
class Brief:
    """`fixes` are the findings that the change should fix, by how the user named them.

    `kept` are the rewrites that the head still has.
    """

    subject: TorchChange
    base: Runner
    blocks: Sequence[Block]
    fixes: dict[str, Entry]
    kept: frozenset[Rewrite]
    texts: Sequence[TextBlock] = ()

    @functools.cached_property
    def tracing(self) -> tuple[Tracing, Tracing]:
        """For the head, and for the base."""
        added, removed = ((b.file, b.added) for b in self.blocks), ((b.file, b.removed) for b in self.blocks)
        return tracing_of(added), tracing_of(removed)

    @property
    def tracing_throughout(self) -> tuple[Tracing, Tracing]:
        """What a pass puts into a graph runs later, when that is traced or lowered. Tracing that long is slow."""
        head, base = (side._replace(everywhere=bool(side.spans)) for side in self.tracing)
        return head, base

    def tracing_for(self, case: Case, route: Route) -> tuple[Tracing, Tracing]:
        throughout = route is Route.COMPILE or case.seed % TRACED_THROUGHOUT_EVERY == 0
        return self.tracing_throughout if throughout else self.tracing

    @property
    def needs_compiling(self) -> bool:
        return bool(self.texts) or any(block.needs_compiling for block in self.blocks)

    @property
    def lies_below(self) -> bool:
        """Whether some of the change is known to be below the graph passes."""
        return self.needs_compiling or any(is_below(file) for block in self.blocks for file, _ in block.sites)

    def may_affect(self, case: Case, head: Outcome, base: Outcome) -> bool:
        """From the two rehearsals. Equal code gives equal results, unless it meets a change when it is built or run."""
        if head.detail == GIVEN_UP:
            return False
        if is_altered(head, base) or head.lost or base.lost:
            return True
        if not self.subject.is_patch and case.seed % BUILT_ANYWAY_EVERY == 0:  # the binaries may differ
            return True
        if any(text.may_be_in(head) for text in self.texts if not text.is_template):
            return True
        return any(block.result(head.branches, base.branches, head.fired).reached for block in self.running_blocks)

    @functools.cached_property
    def running_blocks(self) -> list[Block]:
        """Those that may do more than to generate code."""
        return [block for block in self.blocks if not all(is_below(file) for file, _ in block.sites)]

    @property
    def has_shared_code(self) -> bool:
        """Whether a function that is changed, or that uses a change, is in no pass or stage. Any case may run that."""
        sites = (site for block in self.blocks for site in block.sites)
        outside = (place for file, place in sites if not (is_below(file) or "/_inductor/runtime/" in file))
        return any(place.function and not place.owners for place in outside)

    @functools.cached_property
    def telling_side(self) -> int | None:
        """0 for the head or 1 for the base, if a case that calls none of its changed functions meets no change."""
        if any(text.is_template for text in self.texts):
            return None
        if not all(place.function for block in self.blocks for place in block.places):
            return None
        seen = [[h.places or (h.within and is_below(b.file)) for h in (b.added, b.removed)] for b in self.blocks]
        return next((side for side in (0, 1) if all(pair[side] for pair in seen)), None)

    def jumps_to_the_change(self, features: Collection[str], or_near: bool = False) -> set[tuple[str, Arc]]:
        """Those that end on a changed line, `or_near` on its approach. The base's files start with BEFORE."""
        return {
            (file, jump)
            for block in self.blocks
            for file, half in ((block.file, block.added), (BEFORE + block.file, block.removed))
            for jump in jumps_in(file, features)
            if jump[1] in (half.approach if or_near else half.places)
        }

    def may_have_run(self, head: Outcome) -> bool:
        return bool(head.branches) or not self.tracing[0].spans
