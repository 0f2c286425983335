"""Turns a run's plan into one that spends its time on a change."""

import dataclasses
from collections.abc import Sequence

from fuzzer.campaign.plan import Plan
from fuzzer.diff.blocks import Block
from fuzzer.model.entries import Entry
from fuzzer.model.events import Rewrite
from fuzzer.model.passes import Catalog
from fuzzer.sources.generator import Generator


def aimed(plan: Plan, catalog: Catalog, blocks: Sequence[Block], fixes: Sequence[Entry]) -> Plan:
    """At the passes that were named or, without any, at those of the changed lines and of the findings to be fixed."""
    selection = plan.search.selection
    owners = {owner for block in blocks for owner in block.owners}
    owners |= {Rewrite(entry.identity.pass_name) for entry in fixes if entry.identity.pass_name}
    generator = Generator(catalog, selection)
    runnable = {
        name
        for name, target in catalog.targets.items()
        if any(generator.can_run(target, device) for device in selection.devices) and not target.stage
    }
    own = {owner.name for owner in owners} & runnable
    # One that cases do not reach would only lend them its switch, and might take the blame for a pass that it calls.
    names = selection.passes or tuple(sorted({name for name in own if not catalog.targets[name].unreached} or own))
    patterns = tuple(sorted(owner for owner in owners if owner.pattern and Rewrite(owner.name) not in owners))
    search = dataclasses.replace(plan.search, selection=dataclasses.replace(selection, passes=names, patterns=patterns))
    seeds = tuple(entry.case for entry in fixes if catalog.has_device(entry.case.device))
    return dataclasses.replace(plan, search=search, examples=seeds)
