"""The corpus by cause, the most harmful first."""

from collections.abc import Sequence
from typing import NamedTuple

from fuzzer.model.entries import Entry, release
from fuzzer.model.findings import Finding
from fuzzer.report import markup
from fuzzer.report.causes import Group, by_cause
from fuzzer.report.changes import counted
from fuzzer.report.markdown import cause_heading

NO_REPORT = "none linked"


class Listing(NamedTuple):
    """Each cause has a row of plain text for each of its entries, with a column for each version of torch."""

    header: list[str]
    causes: list[tuple[Group, list[list[str]]]]

    @property
    def tally(self) -> str:
        entries = sum(len(rows) for _, rows in self.causes)
        return f"{counted(len(self.causes), 'cause')}, {counted(entries, 'entry', 'entries')}."


def listing_of(corpus: Sequence[Entry]) -> Listing:
    versions = sorted({_version(record.torch) for entry in corpus for record in entry.records}, key=release)
    rows = {e.id: [e.id, e.title, *(_cell(e, v) for v in versions), e.upstream or NO_REPORT] for e in corpus}
    causes = [(group, [rows[finding.id] for finding in group.findings]) for group in by_cause(map(_ranked, corpus))]
    return Listing(["id", "title", *(f"torch {version}" for version in versions), "upstream"], causes)


def markdown(listing: Listing) -> str:
    parts = [listing.tally]
    for group, rows in listing.causes:
        cells = ([*map(markup.escaped, row[:-1]), markup.link(row[-1])] for row in rows)
        parts += [*cause_heading(group, rows[0][1]), markup.table([*map(markup.escaped, listing.header)], cells)]
    return "\n\n".join(parts)


def _ranked(entry: Entry) -> Finding:
    """As much of a finding as its rank and its cause need."""
    return Finding(
        id=entry.id,
        kind=entry.identity.kind,
        pass_name=entry.identity.pass_name,
        device=entry.case.device,
        confirmed=any(record.confirmed for record in entry.records) or None,
        nodes=len(entry.case.nodes),
        dir="",
        default_config=not (entry.case.config or entry.case.extra_passes),
        cause=entry.cause,
        source=entry.source,
        forgot=entry.forgot,
    )


def _version(torch: str) -> str:
    return torch.partition("+")[0]


def _cell(entry: Entry, version: str) -> str:
    """Devices are named unless there is only the CPU, so that fake-cuda is never taken for a GPU."""
    records = [record for record in entry.records if _version(record.torch) == version]
    parts = []
    for word, fails in (("fails", True), ("passes", False)):
        if places := sorted({record.hardware or record.device for record in records if record.fails is fails}):
            parts.append(word if all(r.device == "cpu" for r in records) else f"{word} on {', '.join(places)}")
    return "; ".join(parts) or "-"
