from pathlib import Path

from fuzzer.cli import display
from fuzzer.model.events import Source
from fuzzer.model.findings import Finding, Novelty
from fuzzer.model.summary import Summary
from oracles import Kind


def finding(name, kind=Kind.VALUES, **fields):
    return Finding(id=name, kind=kind, pass_name="addmm", device="cpu", nodes=1, dir=f"findings/{name}", **fields)


def test_each_new_cause_has_one_block_and_the_rest_one_line(capsys):
    source = Source("torch/_inductor/fx_passes/post_grad.py", "addmm", 1820)
    findings = [
        finding("strides", Kind.STRIDE, cause="alpha"),
        finding("wrong", cause="alpha", source=source, forgot="It ignores \x1b[2Jalpha.\n::error::"),
        *(finding(f"old{i}", status=Novelty.KNOWN, cause=f"old{i % 2}") for i in range(127)),
        finding("sometimes", status=Novelty.FLAKY),
        finding("unseen", confirmed=False),
        finding("yours", confirmed=False, count=125, private=["sources"]),
    ]
    display.print_summary(Summary(torch="2.13", findings=findings, warnings=["a \x07bell\x9b"]), Path("my out"))
    printed, warned = capsys.readouterr()
    assert printed.count("NEW: ") == 1
    assert (
        "  at torch/_inductor/fx_passes/post_grad.py:1820, in addmm\n  It ignores \\x1b[2Jalpha. ::error::\n" in printed
    )
    assert "also shows as strides\n  my out/findings/wrong/issue.md\n" in printed
    assert "`fusefuzz report 'my out' --out DIR`" in printed
    assert "1 new, 2 known.\nNot counted as new: 1 flaky, 2 not shown" in printed
    assert "    125 cases; see my out/findings/yours\n" in printed
    assert not any(name in printed for name in ("old", "sometimes", "unseen"))
    assert warned == "WARNING: a \\x07bell\\x9b\n"
