"""One review from end to end, through the action's step. The torch from before is an overlay with planted faults."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from fuzzer.diff import sides
from fuzzer.model import entries
from fuzzer.model.case import Case, Input, Layout, Node, Ref
from fuzzer.model.findings import Identity
from oracles import Kind
from tests.diff.patch_text import patch_between
from tests.diff.planted_change import AFTER, BEFORE

yaml = pytest.importorskip("yaml")
ACTION = yaml.safe_load((Path(__file__).parents[2] / "action.yml").read_text())
FILE = "torch/_inductor/fx_passes/post_grad.py"


def claim(folder, name, op, *layouts):
    inputs = tuple(Input(f"x{i}", layout) for i, layout in enumerate(layouts))
    case = Case(inputs, (Node("y", op, tuple(Ref(spec.name) for spec in inputs)),), (Ref("y"),))
    identity = Identity(Kind.VALUES, name)
    return entries.save(entries.Entry(id=identity.id, title=name, identity=identity, records=(), case=case), folder)


def test_a_review_tells_what_a_patch_breaks_fixes_and_leaves_untested(runner, tmp_path):
    text = Path(runner.catalog.home, FILE).read_text()
    before, after = (
        sides.of_patch(patch_between(text, text + end, FILE), tmp_path / name).head
        for name, end in (("a", BEFORE), ("b", AFTER))
    )
    native = patch_between("int a;\n", "int b;\n", "c10/a.cpp")
    (tmp_path / "change.diff").write_text(patch_between(text + BEFORE, text + AFTER, FILE) + native)
    whole = claim(tmp_path, "to_be_fixed", "torch.cosh", Layout((3, 2)))
    half = claim(tmp_path, "to_be_half_fixed", "torch.hypot", Layout((3, 2), (1, 3)), Layout((3, 2)))
    options = (
        "--cases 40 --seed 1 --workers 1 --level passes --device cpu --dtype float32 --family patterns --no-corpus"
    )
    variables = {"PYTHON": sys.executable, "PASSES": "", "PATCH": "change.diff", "TIME": "20m"}
    variables |= {"OPTIONS": f"{options} --fixes {whole.name} --fixes {half.name}", "RUNNER_TEMP": str(tmp_path)}
    (script,) = (step["run"] for step in ACTION["runs"]["steps"] if step.get("name") == "Review")
    result = subprocess.run(
        ["bash", "-eo", "pipefail", "-c", script],
        cwd=tmp_path,
        env=os.environ | before.installation.environment | variables | {"GITHUB_STEP_SUMMARY": "summary.md"},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 1, result.stdout + result.stderr
    assert before.text_of(FILE) == text + BEFORE

    summary = json.loads((tmp_path / "fusefuzz-run/summary.json").read_text())
    changes = {(f["pass"], f["change"]) for f in summary["findings"] if str(f["pass"]).startswith("to_be")}
    assert changes == {
        ("to_be_broken", "introduced"),
        ("to_be_misled", "introduced"),
        ("to_be_fixed", "fixed"),
        ("to_be_half_fixed", "unchanged"),
    }
    fates = summary["diff"]["fixes"]
    assert (fates[whole.name], fates[half.name].partition(",")[0]) == ("fixed", "survives")

    lines = (text + AFTER).splitlines()
    broken, untested = (next(i for i, line in enumerate(lines, 1) if word in line) for word in ("sinh(-", "that many"))
    assert f"NOT TESTED: no case reached the change at {FILE}:{untested}" in summary["no_verdict"]
    assert any(reason.startswith("NOT REVIEWED: c10/a.cpp") for reason in summary["no_verdict"])
    assert f"::error file={FILE},line={broken},title=to_be_broken gives wrong values::" in result.stdout
    assert f"::warning file={FILE},line={untested}," in result.stdout
    assert "to_be_half_fixed | starts firing in 0 cases and stops in" in (tmp_path / "summary.md").read_text()

    folder = next(finding["dir"] for finding in summary["findings"] if finding["pass"] == "to_be_broken")
    test = tmp_path / "fusefuzz-run" / folder / "test_regression.py"
    assert "# the pass fires" in test.read_text()
    issue = test.with_name("issue.md").read_text()
    assert all(row in issue for row in ("before the change | passes", "with the change | fails"))
    for side, status in ((before, 0), (after, 1)):
        ran = subprocess.run(
            [sys.executable, test], env=os.environ | side.installation.environment, capture_output=True
        )
        assert (ran.returncode, b"AssertionError" in ran.stderr) == (status, bool(status)), ran.stderr.decode()


@pytest.mark.skipif(not shutil.which("actionlint"), reason="no actionlint")
def test_the_steps_of_the_action_pass_actionlint(tmp_path):
    """It reads only workflows, so they are given to it as one."""
    job = {"runs-on": "ubuntu-latest", "steps": ACTION["runs"]["steps"]}
    workflow = {"on": {"workflow_call": {"inputs": {name: {"type": "string"} for name in ACTION["inputs"]}}}}
    (tmp_path / "action.yml").write_text(yaml.safe_dump(workflow | {"jobs": {"review": job}}))
    result = subprocess.run(["actionlint", tmp_path / "action.yml"], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout
