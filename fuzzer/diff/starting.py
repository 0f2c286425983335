"""Sets a review up, once the workers of both sides are there."""

import dataclasses
import functools
from datetime import UTC, datetime
from pathlib import Path

from fuzzer.campaign.harness import Harness
from fuzzer.campaign.plan import Plan
from fuzzer.campaign.running import NewReferee
from fuzzer.diff.aiming import aimed
from fuzzer.diff.blocks import blocks_of
from fuzzer.diff.brief import Brief
from fuzzer.diff.review import Reviewer
from fuzzer.diff.sides import TorchChange, base_of
from fuzzer.model.entries import Entry
from fuzzer.model.events import Rewrite
from fuzzer.model.passes import Catalog
from fuzzer.model.review import Review
from fuzzer.model.summary import Summary


def prepared(harness: Harness, subject: TorchChange, plan: Plan, fixes: dict[str, Entry]) -> tuple[Plan, NewReferee]:
    head = harness.runner
    base = base_of(head, subject)
    # A pass that the change removes keeps its cases.
    catalog = dataclasses.replace(head.catalog, targets=base.catalog.targets | head.catalog.targets)
    harness.runner = dataclasses.replace(head, catalog=catalog)
    harness.torch_path = subject.torch_path
    blocks = blocks_of(subject, base, head)
    plan = aimed(plan, catalog, blocks, list(fixes.values()))
    if subject.changes_nothing:
        plan = dataclasses.replace(plan, cases=0, corpus=())
    return plan, functools.partial(Reviewer, Brief(subject, base, blocks, fixes, _rewrites_in(head.catalog)))


def write_empty_review(subject: TorchChange, root: Path) -> None:
    """The summary for a patch that changes nothing. It takes no worker."""
    version, now = subject.base.version, datetime.now(UTC).isoformat(timespec="seconds")
    review = Review(base=version, notes=list(subject.notes))
    Summary(torch=version, torch_path=subject.torch_path, command="diff", started=now, diff=review).write(root)


def _rewrites_in(catalog: Catalog) -> frozenset[Rewrite]:
    usable = (target for target in catalog.targets.values() if not target.unavailable)
    return frozenset(Rewrite(target.name, pattern) for target in usable for pattern in target.patterns or [""])
