"""The report as one HTML page, which loads nothing."""

import difflib
import math
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

import jinja2

from fuzzer.model.findings import Finding
from fuzzer.model.summary import Summary
from fuzzer.report import plots
from fuzzer.report.causes import by_cause
from fuzzer.report.changes import Changes, counted
from fuzzer.report.filters import filters_for
from fuzzer.report.issue import title_of
from fuzzer.report.markdown import CONFIRMED
from fuzzer.report.merging import Merged
from fuzzer.report.programs import program_tables, wrong_line
from fuzzer.report.redaction import private_note
from fuzzer.report.repro_guards import core_of
from fuzzer.report.review import earlier_torches, review_tables
from fuzzer.report.sightings import sightings_of

TEMPLATE = "page.html.jinja"
MAX_SHOWN_CHARACTERS = 40_000
SHADES = 4


@dataclass(frozen=True)
class Card:
    """`diff` is lines that start with a space, + or -. `graph` is given instead where the pass never returned."""

    sightings: list[str]
    script: str
    diff: list[str]
    graph: str
    plot: plots.Plot | None


@dataclass(frozen=True)
class ReachMap:
    """`places` are the columns, as `device/dtype`."""

    places: list[str]
    most: int

    @classmethod
    def of(cls, summary: Summary) -> "ReachMap":
        reached = [item for counts in summary.passes.values() for item in counts.reached.items()]
        places = sorted({place for place, _ in reached}, key=lambda place: place.partition("/"))
        return cls(places, max((count for _, count in reached), default=0))

    @property
    def devices(self) -> list[tuple[str, list[str]]]:
        groups = groupby((place.partition("/") for place in self.places), key=lambda parts: parts[0])
        return [(device, [parts[2] for parts in group]) for device, group in groups]

    def shade(self, count: int) -> int:
        """From 0, for none, to SHADES. It is logarithmic, since the first few cases matter most."""
        return math.ceil(SHADES * math.log1p(count) / math.log1p(self.most)) if count > 0 else 0


def page_text(merged: Merged, changes: Changes) -> str:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"title_of": title_of, "counted": counted, "grouped": "{:,.0f}".format}
    environment.filters["private_note"] = private_note
    return environment.get_template(TEMPLATE).render(
        summary=merged.summary,
        runs=merged.runs,
        changes=changes,
        groups=sorted(by_cause(merged.summary.findings), key=lambda group: not changes.is_new(group)),
        cards={finding.id: _card(merged, finding) for finding in merged.summary.findings},
        filters=filters_for(merged.summary.findings, changes),
        reach=ReachMap.of(merged.summary),
        timeline=plots.timeline(merged.runs),
        confirmed=CONFIRMED,
        wrong_programs=list(map(wrong_line, changes.wrong_programs)),
        tables=[*program_tables(merged.summary.files), *review_tables(merged.summary.diff), *earlier_torches(changes)],
        width=plots.WIDTH,
        height=plots.HEIGHT,
    )


def _card(merged: Merged, finding: Finding) -> Card:
    folder = merged.folder_of(finding)
    script, before, after = (_text(folder / name) for name in ("repro.py", "before.txt", "after.txt"))
    diff = list(difflib.unified_diff(before.splitlines(), after.splitlines(), lineterm="", n=12))[3:] if after else []
    sightings = sightings_of(finding, merged.runs)
    return Card(sightings, core_of(script), diff, "" if diff else before, plots.growth_plot(folder))


def _text(path: Path) -> str:
    if path.is_symlink() or not path.is_file():
        return ""
    with path.open(encoding="utf-8", errors="replace") as file:
        text = file.read(MAX_SHOWN_CHARACTERS)
        return text.rstrip() + f"\n# ... the rest is in {path.name}" * bool(file.read(1))
