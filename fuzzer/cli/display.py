"""What the commands print: a live view on a terminal, and plain lines anywhere else."""

import contextlib
import math
import shlex
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.live import Live
from rich.text import Text

from fuzzer.campaign.harness import Harness
from fuzzer.campaign.plan import Plan
from fuzzer.model.case import Case
from fuzzer.model.findings import Effect, Finding, Novelty
from fuzzer.model.summary import Summary
from fuzzer.report.causes import by_cause
from fuzzer.report.changes import counted
from fuzzer.report.folder import private_folder
from fuzzer.report.issue import title_of

LOG_EVERY_SECONDS = 15.0
NEAR_MISSES_SHOWN = 20


class _PlainConsole(Console):
    """Messages quote users' text and exceptions, so none of it is read as markup or sent as a control character."""

    def __init__(self, stderr: bool = False) -> None:
        super().__init__(markup=False, highlight=False, emoji=False, soft_wrap=True, stderr=stderr)

    def render_str(self, text: str, **options: Any) -> Text:
        visible = "".join(c if c.isprintable() or c in "\n\t" else ascii(c)[1:-1] for c in text)
        return super().render_str(visible, **options)


console, errors = _PlainConsole(), _PlainConsole(stderr=True)


def one_line(text: str) -> str:
    """Keeps quoted text from passing for lines of our own, or for the commands that CI reads from a log."""
    return " ".join(text.splitlines())


class Progress:
    """One status line: redrawn in place on a terminal, and printed now and then in a log."""

    def __init__(self, live: Live | None) -> None:
        self._live, self._logged = live, time.monotonic()

    def show(self, line: Callable[[], str]) -> None:
        if self._live:
            self._live.update(Text(line(), style="bold"))
        elif time.monotonic() - self._logged >= LOG_EVERY_SECONDS:
            self._logged = time.monotonic()
            console.print(line())


@contextlib.contextmanager
def progress() -> Iterator[Progress]:
    with Live(console=console, transient=True) if console.is_terminal else contextlib.nullcontext() as live:
        yield Progress(live)


class CampaignView:
    def __init__(self, status: Progress, started: float, seconds: float) -> None:
        self._status, self._started, self._seconds = status, started, seconds
        self._announced: set[str] = set()

    def tick(self, summary: Callable[[], Summary]) -> None:
        self._status.show(lambda: self._line(summary()))

    def found(self, finding: Finding) -> None:
        if finding.fails_run and finding.cause not in self._announced:
            self._announced.add(finding.cause)
            console.print(f"{standing(finding)}: {finding.id}: {title_of(finding)}")

    def _line(self, summary: Summary) -> str:
        elapsed, cases = time.monotonic() - self._started, summary.cases
        reached = sum(counts.rewrote > 0 for counts in summary.passes.values())
        left = f", {max(self._seconds - elapsed, 0):.0f} s left" if self._seconds < math.inf else ""
        return (
            f"{cases.run} cases ({cases.run / elapsed:.1f}/s), {cases.rewritten / max(cases.run, 1):.0%} rewritten, "
            f"{reached} passes reached, {len(_new_causes(summary))} new causes{left}"
        )


class CheckView:
    def __init__(self, status: Progress) -> None:
        self._status = status

    def said(self, line: str) -> None:
        console.print(one_line(line))

    def doing(self, step: str) -> None:
        self._status.show(lambda: one_line(step))

    def shrunk(self, case: Case) -> None:
        self._status.show(lambda: f"shrinking: {len(case.nodes)} operators, {len(case.inputs)} inputs")


def standing(finding: Finding) -> str:
    confirmation = {True: "confirmed", False: "not shown by torch.compile", None: "not tried with torch.compile"}
    if finding.interpreted:
        on_gpu = {True: " and confirmed on a GPU", False: " and not on a GPU", None: ""}
        confirmation = {key: f"seen under the interpreter{words}" for key, words in on_gpu.items()}
    word = "not fixed" if finding.survives else finding.change or finding.status
    return f"{word}, {confirmation[finding.confirmed]}"


def print_start(harness: Harness, plan: Plan) -> None:
    selection, width = plan.search.selection, harness.runner.executor.width
    place = f"torch {harness.runner.catalog.torch} ({harness.torch_path}) on {', '.join(selection.devices)}"
    aim = f"; aimed at {', '.join(selection.passes)}" if selection.passes else ""
    console.print(f"{place}; seed {plan.search.seed}; {counted(width, 'worker')}{aim}")


def print_review(summary: Summary, root: Path) -> None:
    review, groups = summary.diff, by_cause(summary.findings)
    assert review
    for block in review.blocks:
        console.print(f"{block.file}:{block.line}: {block.account}", style="" if block.reached else "bold red")
    for name, firing in review.changed_firing.items():
        console.print(f"{name} {firing.account}")
    for group in sorted(groups, key=lambda group: any(finding.fails_run for finding in group.findings)):
        lead = next((finding for finding in group.findings if finding.fails_run), group.lead)
        if not lead.fails_run:
            word = "undecided" if lead.is_news else lead.change or lead.status
            console.print(f"{word}: {lead.id}: {title_of(lead)}")
            continue
        console.print(f"\n{'NOT FIXED' if lead.survives else 'INTRODUCED'}: {title_of(lead)}", style="bold")
        console.print(f"  {lead.id}: {standing(lead)}, on {lead.device}")
        if lead.changed_lines:
            console.print(
                f"  its case runs the change at {', '.join(f'{s.file}:{s.line}' for s in lead.changed_lines)}"
            )
        print_cause([lead, *(finding for finding in group.findings if finding is not lead)], root)
    for name, fate in review.fixes.items():
        console.print(one_line(f"--fixes {name}: {fate}"))
    settled = [group for group in groups if any(f.fails_run or not f.is_news for f in group.findings)]
    counts = ", ".join(f"{sum(group.lead.change is effect for group in settled)} {effect}" for effect in Effect)
    console.print(
        f"\ntorch {review.base} before, and {summary.torch} after: {review.compared} cases on both. The change "
        f"alters {review.altered}; {review.failed_alike} fail alike.\nCauses: {counts}.\nResults are in {root}"
    )
    print_warnings(summary.warnings)


def print_summary(summary: Summary, root: Path) -> None:
    for miss in summary.near_misses[:NEAR_MISSES_SHOWN]:
        console.print(one_line(f"near miss: {miss}"))
    if (left := len(summary.near_misses) - NEAR_MISSES_SHOWN) > 0:
        console.print(f"summary.json has {left} more near misses")
    """A block for each new cause, the most harmful first. All else is only counted."""
    for findings in _new_causes(summary):
        console.print(f"\nNEW: {title_of(findings[0])}", style="bold")
        console.print(f"  {findings[0].id}: {standing(findings[0])}, on {findings[0].device}")
        print_cause(findings, root)
    console.print()
    print_tally(summary, root)
    print_warnings(summary.warnings)


def print_cause(findings: Sequence[Finding], root: Path) -> None:
    """Where and what the mistake is. `findings` share a cause, and the first leads."""
    if source := next((finding.source for finding in findings if finding.source), None):
        console.print(f"  at {source.file}:{source.line}, in {source.function}")
    if forgot := next((finding.forgot for finding in findings if finding.forgot), ""):
        console.print(f"  {one_line(forgot)}")
    others = ", ".join(finding.id for finding in findings[1:])
    console.print(f"  cause {findings[0].cause}{f'; also shows as {others}' * bool(others)}")
    issues = [root / finding.dir / "issue.md" for finding in findings]
    console.print(f"  {next((issue for issue in issues if issue.exists()), issues[0])}")
    if findings[0].interpreted:
        console.print(f"  repro.py needs a GPU. Without one: fusefuzz check {shlex.quote(str(root / findings[0].dir))}")
    for finding in (finding for finding in findings if finding.private):
        kept = private_folder(root, finding)
        console.print(f"  your {' and '.join(finding.private)} are in {kept}, which `fusefuzz report` leaves out")


def print_tally(summary: Summary, root: Path) -> None:
    cases, findings = summary.cases, summary.findings
    rewritten = "" if summary.files else f"{cases.rewritten} rewritten, "  # each file has had its rewrites listed
    console.print(
        f"torch {summary.torch}: {cases.run} cases, {rewritten}{cases.invalid} invalid, "
        f"{cases.inconclusive} inconclusive."
    )
    if summary.gaps:
        gaps = "; ".join(f"{name} ({count})" for name, count in Counter(summary.gaps).most_common())
        console.print(one_line(f"Gaps of the interpreter, which left cases without a verdict: {gaps}."))
    new = {finding.cause for finding in findings if finding.fails_run}
    known = {finding.cause for finding in findings if finding.status is Novelty.KNOWN} - new
    others = [finding for finding in findings if finding.status is not Novelty.KNOWN and not finding.fails_run]
    harmless = Counter(map(_why_harmless, others))
    console.print(f"Causes: {len(new)} new, {len(known)} known.")
    if harmless:
        console.print(f"Not counted as new: {', '.join(f'{n} {why}' for why, n in harmless.items())}.")
    for finding in (finding for finding in others if finding.change is Effect.UNCHANGED or finding.private):
        console.print(f"  {_why_harmless(finding)}: {finding.id}: {title_of(finding)}")
        console.print(f"    {counted(finding.count, 'case')}; see {root / finding.dir}")
    if cases.elsewhere:
        console.print(
            f"{counted(cases.elsewhere, 'case')} failed without the passes under test too, so not by their fault."
        )
    if known and not summary.files:
        console.print(f"`fusefuzz report {shlex.quote(str(root))} --out DIR` describes the known causes too.")
    console.print(f"Results are in {root}")


def _why_harmless(finding: Finding) -> str:
    if finding.status is Novelty.FLAKY:
        return "flaky"
    if not finding.is_news:
        return "on the base too" if finding.change else "in eager alone"
    return "undecided" if finding.obstacle else "not shown by torch.compile"


def print_warnings(warnings: Iterable[str]) -> None:
    for warning in warnings:
        errors.print(f"WARNING: {one_line(warning)}", style="bold red")


def _new_causes(summary: Summary) -> list[list[Finding]]:
    causes: dict[str, list[Finding]] = {}
    for finding in sorted(summary.findings, key=lambda finding: finding.rank):
        if finding.fails_run:
            causes.setdefault(finding.cause, []).append(finding)
    return list(causes.values())
