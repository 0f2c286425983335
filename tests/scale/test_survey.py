import dataclasses
import json
from pathlib import Path

import pytest
from msgspec.structs import replace

from fuzzer.model import entries, files
from fuzzer.model.findings import Novelty
from fuzzer.model.measurements import Ending, Site
from fuzzer.model.passes import CustomPass, Stage
from fuzzer.model.requests import RunRepro
from fuzzer.model.summary import Summary
from fuzzer.runner.runner import Runner
from fuzzer.scale.known import growth_fault
from fuzzer.scale.measurer import Measurer
from fuzzer.scale.replay import still_grows
from fuzzer.scale.sampling import sample
from fuzzer.scale.survey import motifs_for, survey
from oracles import Kind

PLANTED = Path(__file__).with_name("planted_growth.py")


def runner_with(pool, attribute, name=None, stage=Stage.POST_GRAD_PRE):
    return Runner.open(pool, (CustomPass.from_file(PLANTED, attribute, stage, name),))


def surveyed(runner, root, families=("repeated_squaring",), device="cpu", corpus=()):
    names, summary = [runner.custom[0].name], Summary(torch=runner.catalog.torch)
    survey(
        Measurer(runner, names), motifs_for(runner, families, [device], 0, names), root, corpus, summary, lambda _: None
    )
    return summary


def entry_of(finding, root):
    case = files.load(root / finding.dir / "case.json")
    made = entries.Entry(
        id=finding.id, title="", identity=finding.identity, records=(), growth=finding.growth, case=case
    )
    return entries.load(entries.save(made, root / "corpus"))


@pytest.mark.parametrize("name", ["linear", "capped"])
def test_a_pass_that_scales_is_no_finding(pool, tmp_path, name):
    summary = surveyed(runner_with(pool, name), tmp_path)
    assert (summary.findings, summary.warnings, summary.cases.run, summary.cases.inconclusive) == ([], [], 1, 0)


@pytest.mark.parametrize(
    ("name", "stage", "device", "exponent"),
    [
        ("quadratic", Stage.PRE_GRAD, "cpu", 2),
        ("cubic", Stage.POST_GRAD_POST, "fake-cuda", 3),
        ("exponential", Stage.JOINT, "cpu", 2),
    ],
)
def test_growth_gets_its_class_pass_and_function(pool, tmp_path, name, stage, device, exponent):
    [finding] = surveyed(runner_with(pool, name, stage=stage), tmp_path, device=device).findings
    assert (finding.kind, finding.pass_name, finding.growth.rate) == (Kind.GROWTH, name, name)
    assert finding.growth.function == f"planted_growth.{name}"
    assert finding.cause == growth_fault(finding.identity).id
    assert PLANTED.read_text().splitlines()[finding.source.line - 1].startswith(f"def {name}(")
    assert "| n | Operators | Calls |" in (tmp_path / finding.dir / "issue.md").read_text()
    assert finding.growth.exponent == pytest.approx(exponent, abs=0.2)
    assert finding.confirmed is (True if device == "cpu" else None)
    measurements = json.loads((tmp_path / finding.dir / "measurements.json").read_text())
    assert (measurements["format"], measurements["unit"]) == (1, "calls")
    assert [size for size, _ in measurements["series"][0]["points"]] == list(finding.growth.sizes)


def test_the_backward_graph_is_measured(pool):
    runner = runner_with(pool, "quadratic_in_backward", "p")
    measurer, site = Measurer(runner, ["p"]), Site("", "p", "planted_growth.quadratic")
    [motif] = motifs_for(runner, ["trained_linears"], ["cpu"], 0, ["p"])
    assert measurer.work(motif, site, [2])[0] > 0
    assert measurer.work(motif.having(training=False), site, [2]) == [0]


def test_lowering_and_the_scheduler_are_counted_the_same_whatever_ran_before(runner):
    [motif] = motifs_for(runner, ["fanout"], ["cpu"], 0, [])
    first = Measurer(runner).measure(motif, 4)
    Measurer(runner).measure(motif, 6)
    second = Measurer(runner).measure(motif, 4)
    stages = [(stage,) for stage in ("pre_grad", "joint", "post_grad", "lowering", "scheduler")]
    assert first.ending is Ending.FINISHED
    assert [first.tallies[s].work for s in stages] == pytest.approx([second.tallies[s].work for s in stages], rel=0.01)


def test_recursion_is_confirmed_near_its_onset(pool, tmp_path):
    runner = runner_with(pool, "recursive", "p", Stage.PRE_GRAD)
    [finding] = surveyed(runner, tmp_path).findings
    growth, measurer = finding.growth, Measurer(runner, ["p"])
    assert (finding.kind, finding.pass_name, growth.function) == (Kind.RECURSION, "p", "planted_growth.recursive.depth")
    endings = [measurer.measure(growth.motif, growth.onset + step, counts=False).ending for step in (-4, 4)]
    assert endings == [Ending.FINISHED, Ending.OVERFLOWED]
    assert runner.executor.run(RunRepro((tmp_path / finding.dir / "repro.py").read_text(), "")) == 1
    entry = entry_of(finding, tmp_path)
    assert still_grows(runner, entry) is True
    assert still_grows(runner_with(pool, "linear", "p", Stage.PRE_GRAD), entry) is False


def test_known_growth_and_its_fix(pool, tmp_path):
    planted = tmp_path / "planted_growth.py"
    planted.write_text(PLANTED.read_text())
    runner = Runner.open(pool, (CustomPass.from_file(planted, "exponential", Stage.POST_GRAD_PRE),))
    [finding] = surveyed(runner, tmp_path).findings
    entry, script = entry_of(finding, tmp_path), (tmp_path / finding.dir / "repro.py").read_text()
    milder = replace(entry, growth=replace(entry.growth, rate="quadratic"))
    statuses = [surveyed(runner, tmp_path, corpus=[known]).findings[0].status for known in (entry, milder)]
    assert statuses == [Novelty.KNOWN, Novelty.NEW]
    assert still_grows(runner, entry) is True
    assert runner.executor.run(RunRepro(script, "")) == 1

    planted.write_text("def exponential(graph):\n    for node in graph.nodes:\n        pass\n")
    fixed = Runner.open(pool, (dataclasses.replace(runner.custom[0], source=planted.read_text()),))
    assert still_grows(fixed, entry) is False
    assert runner.executor.run(RunRepro(script, "")) == 0
    planted.unlink()
    assert runner.executor.run(RunRepro(script, "")) == 125


def test_a_motif_that_cannot_be_measured_is_a_warning(pool, tmp_path):
    summary = surveyed(runner_with(pool, "raising"), tmp_path)
    assert (summary.findings, summary.cases.inconclusive) == ([], 1)
    assert "ValueError: planted" in summary.warnings[0]


def test_sampling_finds_a_fault_once(pool, tmp_path):
    runner = runner_with(pool, "quadratic", stage=Stage.PRE_GRAD)
    [finding] = sample(runner, tmp_path, 0, 0, ["cpu"], ["quadratic"], [])
    assert finding.pass_name == "quadratic"
    assert {path.name for path in (tmp_path / finding.dir).iterdir()} == {
        "case.json", "repro.py", "issue.md", "measurements.json", "evidence.json"
    }  # fmt: skip
    assert (finding.private, (tmp_path / "private" / finding.id / "passes").is_dir()) == (("sources",), True)
    assert sample(runner, tmp_path, 0, 0, ["cpu"], ["quadratic"], []) == []


def test_command(fusefuzz):
    result = fusefuzz(
        "scale", "--family", "repeated_squaring", "--device", "cpu", "--custom-pass", f"{PLANTED}:exponential",
        "--workers", 1, "--no-corpus", "--out", "out",
    )  # fmt: skip
    assert result.returncode == 1, result.stderr
    assert [(f["kind"], f["pass"], f["status"]) for f in result.summary["findings"]] == [
        ("growth", "exponential", "new")
    ]


def test_command_refuses_an_unknown_family(fusefuzz):
    result = fusefuzz("scale", "--family", "fanot")
    assert result.returncode == 2
    assert "did you mean 'fanout'" in result.stderr
