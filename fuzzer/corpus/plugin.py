"""The pytest plugin that makes each corpus entry a test, and can judge what any other test compiles.

pytest loads it for everyone who has fusefuzz installed, so it imports the rest only once it has met an entry.
It must also load in any pytest that they have, so its annotations are never evaluated.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from pathlib import Path

import pytest

NOTE = "fusefuzz"
SNIFFED_BYTES = 1 << 14
_ENTRY_NAME = re.compile(
    r"\w+-(crash|values|dtype|shape|stride|alias|mutation|gradient|accepts-invalid|timeout|recursion|growth"
    r"|out-of-bounds|unwritten|race|block-size)-[0-9a-f]{6}"
)


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("fusefuzz", "fusefuzz corpus")
    group.addoption("--fusefuzz-device", metavar="D", help="Try every entry on this device instead of its own.")
    group.addoption(
        "--fusefuzz-level",
        choices=("passes", "compile"),
        help="passes: judge no generated code. compile: try every entry with plain torch.compile.",
    )
    group.addoption("--fusefuzz-growth", action="store_true", help="Also measure the entries about growth.")
    group.addoption(
        "--fusefuzz-custom-pass",
        action="append",
        default=[],
        metavar="FILE.py:NAME[@STAGE]",
        help="A pass of your own that entries name. Repeatable.",
    )
    group.addoption("--fusefuzz-validate", action="store_true", help="Judge whatever each test compiles.")
    group.addoption("--fusefuzz-save", metavar="DIR", help="The same, and write each graph there, for --example.")
    parser.addini("fusefuzz_custom_passes", "As --fusefuzz-custom-pass, relative to the root folder.", "linelist")


@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Iterator[None]:
    save, run = item.config.getoption("fusefuzz_save"), item.runtest
    if not (save or item.config.getoption("fusefuzz_validate")):
        yield
        return
    import fuzzer

    def validated() -> None:
        with fuzzer.validating(level=item.config.getoption("fusefuzz_level") or "compile", save=save):
            run()

    vars(item)["runtest"] = validated
    yield
    del vars(item)["runtest"]


def pytest_collect_file(file_path: Path, parent: pytest.Collector) -> pytest.Collector | None:
    if not is_entry(file_path):
        return None
    from fuzzer.corpus.items import EntryFile

    return EntryFile.from_parent(parent, path=file_path)


if not hasattr(pytest, "StashKey"):
    del pytest_collect_file  # before pytest 7 it would be refused for its arguments, and every run with it


def is_entry(path: Path) -> bool:
    """By its name, so that a damaged entry is an error. A renamed one is known by content, in a folder `corpus`."""
    if path.suffix != ".json":
        return False
    if _ENTRY_NAME.fullmatch(path.stem):
        return True
    if path.parent.name != "corpus":
        return False
    try:
        with path.open("rb") as file:
            head = file.read(SNIFFED_BYTES)
    except OSError:
        return False
    return all(b'"%s"' % key in head for key in (b"format", b"identity", b"kind", b"records", b"case"))


def pytest_terminal_summary(terminalreporter: pytest.TerminalReporter) -> None:
    if notes := sorted(_notes(terminalreporter)):
        terminalreporter.section("fusefuzz corpus")
        for note in notes:
            terminalreporter.line(note)
        terminalreporter.line("`fusefuzz corpus record` stores what this torch does.")


def _notes(reporter: pytest.TerminalReporter) -> Iterator[str]:
    """They travel in the reports, since under xdist the tests run in other processes."""
    for reports in reporter.stats.values():
        for report in reports:
            if isinstance(report, pytest.TestReport) and report.when == "call":
                yield from (str(text) for name, text in report.user_properties if name == NOTE)
