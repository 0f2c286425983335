"""Sets a review up, once the workers of both sides are there."""

import dataclasses
import functools
from pathlib import Path

from fuzzer.campaign.harness import Harness
from fuzzer.campaign.plan import Plan
from fuzzer.campaign.running import NewCampaign
from fuzzer.diff.aiming import aimed
from fuzzer.diff.blocks import blocks_of
from fuzzer.diff.brief import Brief
from fuzzer.diff.review import Reviewer
from fuzzer.diff.sides import Pools, Subject
from fuzzer.model.entries import Entry
from fuzzer.model.errors import InputError


def prepared(harness: Harness, subject: Subject, plan: Plan, fixes: dict[str, Entry]) -> tuple[Plan, NewCampaign]:
    head = harness.runner
    assert isinstance(head.executor, Pools)
    base = head.executor.base.result()
    for runner, side in ((base, subject.base), (head, subject.head)):
        if not Path(runner.catalog.home).samefile(side.home):
            raise InputError(f"the workers load the torch in {runner.catalog.home}, not the one in {side.home}")
    # A pass that the change removes keeps its cases.
    catalog = dataclasses.replace(head.catalog, targets=base.catalog.targets | head.catalog.targets)
    harness.runner = dataclasses.replace(head, catalog=catalog)
    harness.torch_path = subject.torch_path
    blocks = blocks_of(subject, base, head)
    plan = aimed(plan, catalog, blocks, list(fixes.values()))
    if subject.is_patch and not subject.files:
        plan = dataclasses.replace(plan, cases=0, corpus=())
    return plan, functools.partial(Reviewer, Brief(subject, base, blocks, fixes))
