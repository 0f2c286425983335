"""Runs the nightly workflow's own shell steps, with its options set for a very short night."""

import json
import os
import re
import shutil
import subprocess
import sys
from fnmatch import fnmatch
from pathlib import Path

import pytest

from fuzzer.campaign import run_folder
from fuzzer.model import entries, private
from fuzzer.model.case import Case, Input, Layout, Node, Ref
from fuzzer.model.findings import Identity
from oracles import Kind

yaml = pytest.importorskip("yaml")
ROOT = Path(__file__).parents[1]
WORKFLOW = ROOT / ".github" / "workflows" / "nightly.yml"
PLANTED = """
import torch

def planted(graph):
    for node in graph.nodes:
        if node.target is torch.ops.aten.relu.default:
            node.target = torch.ops.aten.abs.default
"""


@pytest.fixture
def step(tmp_path):
    workflow = yaml.safe_load(WORKFLOW.read_text())
    scripts = {step.get("name"): step.get("run") for job in workflow["jobs"].values() for step in job["steps"]}
    (tools := tmp_path / "bin").mkdir()
    for name, module in (("fusefuzz", "fuzzer"), ("pytest", "pytest -p fuzzer.corpus.plugin")):
        (tools / name).write_text(f'#!/bin/sh\nexec "{sys.executable}" -m {module} "$@"\n')
        (tools / name).chmod(0o755)
    runner = {"PATH": f"{tools}:{os.environ['PATH']}", "GITHUB_STEP_SUMMARY": "summary.md"}

    def run(name, status=0, **variables):
        environment = {**os.environ, **workflow["env"], **runner, "SEED": "1", "SHARDS": "2", **variables}
        command = ["bash", "--noprofile", "--norc", "-eo", "pipefail", "-c", scripts[name]]
        result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert result.returncode == status, result.stdout + result.stderr

    return run


def test_a_night_is_red_only_for_what_is_new(step, tmp_path):
    (tmp_path / "planted.py").write_text(PLANTED)
    program = (Input("x", Layout((4, 4))),), (Node("y", "torch.relu", (Ref("x"),)),), (Ref("y"),)
    identity, case = Identity(Kind.VALUES, "planted"), Case(*program, extra_passes=("planted",))
    fixed_long_ago = (entries.Record("1.0.0", "cpu", True), entries.Record("1.1.0", "cpu", False))
    entry = entries.Entry(id=identity.id, title="planted", identity=identity, records=fixed_long_ago, case=case)
    small = "--workers 1 --device cpu --no-corpus --custom-pass planted.py:planted"
    step("Campaign", 4, PART="2", RUN_OPTIONS=f"{small} --cases 0 --level passes")
    shutil.rmtree(tmp_path / "runs/2")

    entries.save(entry, tmp_path / "corpus")
    (tmp_path / "guidance.json").write_text('{"format": 1, "hits": {"from last night": 1}}')
    step("Corpus", 1, PART="corpus", PYTEST_OPTIONS="--fusefuzz-custom-pass=planted.py:planted")
    assert "the fault is back" in (tmp_path / "runs/corpus-corpus.xml").read_text()
    step("Campaign", PART="2", RUN_OPTIONS=f"{small} --cases 2 --level passes --no-minimize")
    assert "from last night" in json.loads((tmp_path / "runs/2/guidance.json").read_text())["hits"]
    assert (tmp_path / "guidance.json").read_text() == (tmp_path / "runs/2/guidance.json").read_text()
    step("Scale", PART="scale", SCALE_OPTIONS=f"{small} --family fanout")

    def report(status, **variables):
        shutil.rmtree(tmp_path / "report", ignore_errors=True)
        (tmp_path / "summary.md").write_text("")
        step("Report", status, **variables)
        return (tmp_path / "summary.md").read_text()

    assert "planted gives wrong values" in report(1)
    assert "2 runs" in report(0, ACCEPT="true")
    step("Keep as the baseline")
    assert "nothing new" in report(0)
    baseline = json.loads((tmp_path / "baseline/summary.json").read_text())
    baseline["passes"]["vanished"] = {"enabled": 9, "rewrote": 9}
    (tmp_path / "baseline/summary.json").write_text(json.dumps(baseline))
    assert "1 pass no longer reached" in report(1)


def test_a_campaign_has_the_last_green_torch_as_its_base_unless_it_tests_a_custom_pass(step, tmp_path):
    (tmp_path / "bin/fusefuzz").write_text('#!/bin/sh\necho "$@" > arguments\n')
    (tmp_path / "bin/python").write_text("#!/bin/sh\necho 2.0.0\n")
    (tmp_path / "bin/python").chmod(0o755)
    step("Install the base", GITHUB_ENV="variables")
    assert (tmp_path / "variables").read_text() == f"BEFORE={tmp_path}/bin/python\n"
    for options, has_base in (("--time 1m", True), ("--custom-pass mine.py:mine", False)):
        step("Campaign", PART="1", RUN_OPTIONS=options, BEFORE="earlier")
        assert ("--base earlier" in (tmp_path / "arguments").read_text()) is has_base


def test_the_upload_of_a_night_leaves_out_what_is_private():
    steps = yaml.safe_load(WORKFLOW.read_text())["jobs"]["fuzz"]["steps"]
    (upload,) = (step for step in steps if step.get("uses", "").startswith("actions/upload-artifact"))
    included, *excluded = upload["with"]["path"].split()
    kept = [f"{private.FOLDER}/id/passes/p/p.py", run_folder.DATABASE, f"{run_folder.DATABASE}-journal"]
    shared = ["summary.json", "findings/id/case.json"]
    sent = [name for name in kept + shared if not any(fnmatch(f"!{included}/1/{name}", rule) for rule in excluded)]
    assert sent == shared


def test_no_action_runs_on_node_20():
    first_on_node_24 = {"checkout": 5, "setup-python": 6, "cache": 5, "upload-artifact": 6, "download-artifact": 7}
    text = "".join(path.read_text() for path in (*WORKFLOW.parent.glob("*.yml"), ROOT / "action.yml"))
    used = re.findall(r"uses: actions/([\w-]+)\S*@v(\d+)", text)
    assert len(used) == text.count("uses:") - text.count("uses: ./")
    assert [name for name, version in used if int(version) < first_on_node_24[name]] == []


@pytest.mark.skipif(not shutil.which("actionlint"), reason="no actionlint")
def test_the_workflows_pass_actionlint():
    result = subprocess.run(["actionlint", *WORKFLOW.parent.glob("*.yml")], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout
