"""What a report says of a change to torch, as tables of plain text."""

from collections.abc import Sequence
from typing import NamedTuple

from fuzzer.model.review import Review
from fuzzer.report.changes import Changes
from fuzzer.report.issue import title_of


class Table(NamedTuple):
    title: str
    header: tuple[str, ...]
    rows: Sequence[tuple[str, ...]]


def review_tables(review: Review | None) -> list[Table]:
    if review is None:
        return []
    blocks = [
        (f"{block.file}:{block.line}", ", ".join(block.passes), "yes" if block.reached else "NO", block.account)
        for block in review.blocks
    ]
    counts = (review.base, *(f"{count:,}" for count in (review.compared, review.altered, review.failed_alike)))
    tables = [
        Table("The change", ("torch before it", "Cases on both sides", "Altered", "Failed alike"), [counts]),
        Table("Changed lines", ("Place", "Passes", "Reached", "What ran"), blocks),
        Table("Rewrites that start or stop firing", ("Rewrite", "How"), _firing(review)),
        Table("Claimed fixes", ("Finding", "Result"), [*review.fixes.items()]),
        Table("Notes", ("Note",), [(note,) for note in review.notes]),
    ]
    return [table for table in tables if table.rows]


def earlier_torches(changes: Changes) -> list[Table]:
    """For each other torch on which the scripts of the new findings were run, which of them it has."""
    answers = {"passes": "does not have it", "fails": "has it too"}
    return [
        Table(
            f"New findings on torch {version}",
            ("Finding", "What", "That torch"),
            [(f.id, title_of(f), answers.get(f.versions[version], f.versions[version])) for f in changes.new],
        )
        for version in changes.tried_on
        if changes.new
    ]


def _firing(review: Review) -> list[tuple[str, ...]]:
    return [(name, firing.account) for name, firing in review.changed_firing.items()]
