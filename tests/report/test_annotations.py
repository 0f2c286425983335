from pathlib import Path

from fuzzer.model.review import BlockResult, Lines, Review
from fuzzer.model.summary import Summary
from fuzzer.report.annotations import annotations_text
from fuzzer.report.changes import compare


def test_a_file_name_cannot_end_an_annotation_or_start_another():
    block = BlockResult("torch/a,b::%0A\r\n::stop-commands::x.py", 3, (), False, Lines(missed=(3,)), Lines())
    summary = Summary(torch="2.13.0", diff=Review(base="2.13.0", blocks=[block]))
    (line,) = annotations_text(summary, compare(summary, None), Path()).splitlines()
    _, properties, message = line.split("::")
    assert [part.partition("=")[0] for part in properties.split(",")] == ["warning file", "line", "title"]
    assert "%250A" in properties
    assert message == "0 of 1 added lines ran"
