"""Sets a review up, once the workers of both sides are there."""

import contextlib
import dataclasses
import functools
import tempfile
from datetime import UTC, datetime
from pathlib import Path

from fuzzer.campaign.harness import Harness
from fuzzer.campaign.plan import Plan
from fuzzer.campaign.running import NewReferee
from fuzzer.campaign.seeding import read_examples
from fuzzer.diff.added_tests import script_of
from fuzzer.diff.aiming import aimed, aims_below
from fuzzer.diff.blocks import blocks_of
from fuzzer.diff.brief import Brief
from fuzzer.diff.leads import leading_functions
from fuzzer.diff.review import Reviewer
from fuzzer.diff.sides import TorchChange, base_of
from fuzzer.diff.texts import text_blocks
from fuzzer.model.case import Case
from fuzzer.model.entries import Entry
from fuzzer.model.errors import InputError
from fuzzer.model.events import Rewrite
from fuzzer.model.passes import Catalog
from fuzzer.model.review import Review
from fuzzer.model.summary import Summary
from fuzzer.runner.runner import Runner


def prepared(harness: Harness, subject: TorchChange, plan: Plan, fixes: dict[str, Entry]) -> tuple[Plan, NewReferee]:
    head = harness.runner
    base = base_of(head, subject)
    # A pass that the change removes keeps its cases.
    catalog = dataclasses.replace(head.catalog, targets=base.catalog.targets | head.catalog.targets)
    harness.runner = dataclasses.replace(head, catalog=catalog)
    harness.torch_path = subject.torch_path
    blocks, texts = blocks_of(subject, base, head), list(text_blocks(subject))
    brief = Brief(subject, base, blocks, fixes, _rewrites_in(head.catalog), texts)
    plan = aimed(plan, catalog, brief, aims_below(head, brief))
    plan = dataclasses.replace(plan, examples=plan.examples + _seeds_of_tests(harness.runner, subject, plan))
    plan = dataclasses.replace(plan, functions=leading_functions(brief) if brief.lies_below else ())
    if subject.changes_nothing:
        plan = dataclasses.replace(plan, cases=0, corpus=())
    return plan, functools.partial(Reviewer, brief)


def _seeds_of_tests(runner: Runner, subject: TorchChange, plan: Plan) -> tuple[Case, ...]:
    """Tests that compile nothing which a case can hold give none."""
    if not (script := script_of(subject.tests)):
        return ()
    with tempfile.TemporaryDirectory() as folder, contextlib.suppress(InputError):
        (path := Path(folder, "added.py")).write_text(script, encoding="utf-8")
        return read_examples(runner, dataclasses.replace(plan.search.selection, examples=(str(path),))).cases
    return ()


def write_empty_review(subject: TorchChange, root: Path) -> None:
    """The summary for a patch that changes nothing. It takes no worker."""
    version, now = subject.base.version, datetime.now(UTC).isoformat(timespec="seconds")
    review = Review(base=version, notes=list(subject.notes))
    Summary(torch=version, torch_path=subject.torch_path, command="diff", started=now, diff=review).write(root)


def _rewrites_in(catalog: Catalog) -> frozenset[Rewrite]:
    usable = (target for target in catalog.targets.values() if not target.unavailable)
    return frozenset(Rewrite(target.name, pattern) for target in usable for pattern in target.patterns or [""])
