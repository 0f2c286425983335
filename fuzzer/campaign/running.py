"""Runs a campaign in a folder, from its stored state to its summary."""

import contextlib
import dataclasses
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Protocol

from fuzzer.campaign.campaign import Campaign
from fuzzer.campaign.harness import Harness
from fuzzer.campaign.plan import Plan
from fuzzer.campaign.referee import AgainstEager, Referee, Setting
from fuzzer.campaign.resuming import claim
from fuzzer.campaign.run_folder import DATABASE
from fuzzer.campaign.seeding import read_examples
from fuzzer.campaign.store import Store
from fuzzer.model import summary as summaries
from fuzzer.model.findings import Finding, Novelty
from fuzzer.model.passes import Catalog
from fuzzer.model.routes import Level
from fuzzer.model.summary import PassCounts, Summary, Visit
from fuzzer.model.vocabulary import FAKE_CUDA
from fuzzer.sources.generator import Generator
from oracles import Status

TICK_SECONDS = 0.25
# Fewer cases would often miss even a fault that one case in twenty has.
FEWEST_CASES, FEWEST_REWRITTEN = 50, 10
NewReferee = Callable[[Setting], Referee]


class CampaignWatcher(Protocol):
    def tick(self, summary: Callable[[], Summary]) -> None: ...

    def found(self, finding: Finding) -> None: ...


def default_devices(catalog: Catalog, level: Level | None) -> tuple[str, ...]:
    if catalog.gpus:
        return ("cpu", "cuda")  # each worker's `cuda` is the next GPU in turn
    return ("cpu",) if level is Level.COMPILE and catalog.no_interpreter else ("cpu", FAKE_CUDA)


def run_campaign(
    harness: Harness, plan: Plan, started: float, watcher: CampaignWatcher, new_referee: NewReferee = AgainstEager
) -> Summary:
    """Ctrl-C ends the campaign as its time limit would."""
    runner, search = harness.runner, plan.search
    interprets = FAKE_CUDA in search.selection.devices and search.level is None
    runner = runner.with_interpreter_tried() if interprets else runner
    for device in search.selection.devices if search.level is not Level.PASSES else ():
        if search.level or runner.catalog.runs_kernels(device):
            runner.require_compiler(device)
    Generator(runner.catalog, search.selection)  # refuses a bad selection before anything is written
    harness.devices = search.selection.devices
    seeds = read_examples(runner, search.selection)
    runner, plan = seeds.runner, dataclasses.replace(plan, examples=plan.examples + seeds.cases)
    with contextlib.closing(Store(harness.root / DATABASE)) as store:
        claim(store, search, harness.runner)
        earlier = Summary.read(harness.root) if (harness.root / summaries.FILE).exists() else Summary(torch="")
        setting = Setting(runner, plan, harness.root, store, started, watcher.found)
        campaign = Campaign(setting, new_referee(setting))
        campaign.start()
        try:
            with contextlib.suppress(KeyboardInterrupt):
                while not campaign.wait(TICK_SECONDS):
                    watcher.tick(campaign.summary)
            campaign.finish()
        finally:
            summary = harness.summary = campaign.summary(complete=True)
            summary.warnings += [*seeds.warnings, *sorted(setting.mixer.warnings)]
            if interprets and runner.catalog.no_interpreter:
                note = summary.warnings.append if harness.runner.catalog.no_interpreter else summary.lacks_verdict
                note(f"Triton kernels were not tested: {runner.catalog.no_interpreter}")
            summary.seed, summary.started = search.seed, earlier.started
            summary.seconds, summary.cpu_seconds = earlier.seconds, earlier.cpu_seconds
        note_doubts(summary, plan, (visit for _, visit in store.visits()))
    return summary


def note_doubts(summary: Summary, plan: Plan, visits: Iterable[Visit]) -> None:
    """Say why a run without findings would be no evidence. What fired in a case without a verdict was not tested."""
    judged = [visit for visit in visits if visit.status in (Status.PASSED, Status.FAILED)]
    count, run, selection = sum(visit.first for visit in judged), summary.cases.run, plan.search.selection
    named = dict.fromkeys((*selection.custom, *selection.passes))
    tested = Counter(name for visit in judged for name in visit.rewrote)
    cut_short = (plan.cases is None or run < plan.cases) and not any(f.fails_run for f in summary.findings)
    if not count:
        why = (
            f"all {run} were invalid or inconclusive" if run else "the run ended before its first; give it more --time"
        )
        summary.lacks_verdict(f"no case was judged: {why}")
    elif count < FEWEST_CASES and cut_short:
        summary.lacks_verdict(f"only {count} cases were judged before the run ended; a verdict takes {FEWEST_CASES}")
    if count and not (named or summary.diff) and not any(visit.newly_rewritten for visit in judged):
        summary.lacks_verdict(f"no pass under test rewrote any of the {count} cases that were judged")
    for name in () if summary.diff else named:  # a review goes by the changed lines
        fired = summary.passes.setdefault(name, PassCounts()).rewrote
        if name not in tested:
            how = "fired only in cases without a verdict" if fired else f"never fired in {run} cases"
            hint = "; try another @STAGE, or an --example" * (name in selection.custom and not fired)
            summary.lacks_verdict(f"{name} {how}, so this run says nothing about it{hint}")
        elif tested[name] < FEWEST_REWRITTEN and cut_short and count >= FEWEST_CASES:
            summary.lacks_verdict(
                f"{name} rewrote only {tested[name]} of the cases; a verdict takes {FEWEST_REWRITTEN}"
            )
    for name, pattern in () if summary.diff else selection.patterns:
        if name in tested and not any((name, pattern) in visit.patterns for visit in judged):
            summary.lacks_verdict(f"{name}:{pattern} was in none of the {count} cases that were judged")
    for finding in (finding for finding in summary.findings if finding.is_undecided):
        summary.lacks_verdict(f"{finding.id} is neither confirmed nor ruled out: {finding.obstacle}")
    for finding in summary.findings:
        if finding.status is Novelty.FLAKY and finding.is_silent and not summary.diff:  # a review has its own rule
            summary.lacks_verdict(f"{finding.id} was a wrong result that did not come again; its case is kept")
    if left := summary.cases.untriaged:
        # Where torch's own faults are at large, a few are always under way when a run ends.
        warn = summary.lacks_verdict if named or summary.diff else summary.warnings.append
        warn(f"{left} failures were not triaged, and may be new faults; --resume goes on with them")
