"""The report in Markdown, short enough for a CI job's summary."""

from collections.abc import Sequence

from fuzzer.report.causes import Group, by_cause
from fuzzer.report.changes import Changes, counted
from fuzzer.report.issue import title_of
from fuzzer.report.markup import code, escaped, prose, table
from fuzzer.report.merging import Merged
from fuzzer.report.programs import program_tables, why_wrong
from fuzzer.report.redaction import private_note
from fuzzer.report.review import earlier_torches, review_tables
from fuzzer.report.sightings import sightings_of

# GitHub refuses a step's summary of more than 1 MiB.
MAX_ROWS = 300
CONFIRMED = {True: "yes", False: "no", None: "not tried"}


def markdown_text(merged: Merged, changes: Changes) -> str:
    summary, cases = merged.summary, merged.summary.cases
    reached = [name for name, counts in summary.passes.items() if counts.rewrote]
    unreached = [name for name in summary.passes if name not in reached]
    parts = [
        f"# fusefuzz: {changes.headline}",
        f"torch {escaped(summary.torch)}, {counted(len(merged.runs), 'run')}, {summary.cpu_seconds:,.0f} CPU seconds. "
        f"{counted(cases.run, 'case')}: {cases.rewritten:,} rewritten, {cases.invalid:,} invalid, "
        f"{cases.inconclusive:,} inconclusive. Failures not triaged: {cases.untriaged:,}. "
        f"Passes reached: {len(reached)} of {len(summary.passes)}.",
    ]
    wrong = [[result.file, why_wrong(result)] for result in changes.wrong_programs]
    parts += _section("Wrong programs", ["File", "What is wrong"], wrong)
    parts += _section("Warnings", ["Warning"], [[warning] for warning in summary.warnings])
    for section in (*program_tables(summary.files), *review_tables(summary.diff), *earlier_torches(changes)):
        parts += _section(*section)
    parts += _section("Passes no longer reached", ["Pass", "Counts"], list(changes.lost_passes.items()))
    groups, room = by_cause(summary.findings), MAX_ROWS
    for title, new in (("New causes", True), ("Other causes", False)):
        chosen = [group for group in groups if changes.is_new(group) is new]
        parts += [f"## {title}"] * bool(chosen)
        for position, group in enumerate(chosen):
            if room <= 0:
                parts.append(f"{len(chosen) - position:,} more are in report.html.")
                break
            parts += _cause(group, merged, changes)
            room -= len(group.findings)
    rows = [[gone.finding.id, gone.absence, gone.reason] for gone in changes.gone]
    parts += _section("In the baseline, and not here", ["Finding", "Verdict", "Why"], rows)
    if unreached and not summary.diff:
        parts += ["## Passes that rewrote nothing", escaped(", ".join(unreached))]
    return "\n\n".join(parts) + "\n"


def cause_heading(group: Group, title: str) -> list[str]:
    place = f" at {code(group.place)}" * bool(group.place)
    return [f"### {escaped(title)}", f"Cause {code(group.cause)}{place}. {prose(group.forgot)}".rstrip()]


def _cause(group: Group, merged: Merged, changes: Changes) -> list[str]:
    rows = [
        [
            f.id,
            title_of(f),
            changes.standing(f),
            CONFIRMED[f.confirmed],
            str(f.count),
            " ".join(sightings_of(f, merged.runs)),
        ]
        for f in group.findings
    ]
    header = ["Finding", "What", "Status", "Confirmed", "Hits", "Where"]
    notes = [f"{escaped(f.id)}: {private_note(f.private)}" for f in group.findings[:MAX_ROWS] if f.private]
    return [*cause_heading(group, title_of(group.lead)), *_table(header, rows), *notes]


def _section(title: str, header: Sequence[str], rows: Sequence[Sequence[str]]) -> list[str]:
    return [f"## {title}", *_table(header, rows)] if rows else []


def _table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> list[str]:
    rest = [f"{len(rows) - MAX_ROWS:,} more are in report.html."] * (len(rows) > MAX_ROWS)
    return [table(header, ([*map(escaped, row)] for row in rows[:MAX_ROWS])), *rest]
