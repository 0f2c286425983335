"""A script exits 1 only for its own fault, and 0 only when it has run to its end."""

import dataclasses
import os
import shutil
import subprocess
import sys

import pytest
from msgspec.structs import replace

from fuzzer.model.evidence import Evidence
from fuzzer.model.findings import Finding
from fuzzer.model.outcomes import DIED, Failure
from fuzzer.model.passes import CustomPass, PassForm, Stage
from fuzzer.model.requests import RunRepro
from fuzzer.report import folder
from fuzzer.report.repro import repro_script
from oracles import Kind
from tests.cases import call, case_of, tensor

RELU = case_of([tensor("x", 4, 6)], [call("y", "torch.relu", "x")])
CRASH, WRONG = Failure(Kind.CRASH, "KeyError: 'planted'"), Failure(Kind.VALUES, "")


def form_with(tmp_path, body):
    (path := tmp_path / "own" / "mine.py").parent.mkdir(exist_ok=True)
    path.write_text(f"import os, sys\ndef mine(graph):\n    {body}\n")
    return PassForm(CustomPass.from_file(path, "mine", Stage.PRE_GRAD))


def status_of(script, *flags, **environment):
    return subprocess.run([sys.executable, *flags, script], env=os.environ | environment, cwd="/").returncode


@pytest.mark.parametrize(
    ("body", "failure", "status"),
    [
        ("raise KeyError('planted')", CRASH, 1),
        ("raise ValueError('another fault')", CRASH, 125),
        ("import absent_module", CRASH, 125),
        ("pass\nraise KeyError('while loading')", CRASH, 125),
        ("assert False", WRONG, 125),
        ("sys.exit(0)", WRONG, 125),
        ("sys.exit(0)", Failure(Kind.CRASH, "SystemExit: 0"), 1),
        ("sys.exit(0)", Failure(Kind.CRASH, "it ended", DIED), 1),
    ],
)
def test_only_the_fault_itself_is_status_1(runner, tmp_path, body, failure, status):
    script = repro_script(RELU, failure, "", [form_with(tmp_path, body)])
    assert runner.executor.run(RunRepro(script, "")) == status


@pytest.mark.parametrize("script", ["", "raise SystemExit('words')", "raise ValueError", "raise SystemExit(3)"])
def test_a_script_that_gives_no_verdict_cannot_tell(runner, script):
    assert runner.executor.run(RunRepro(script, "")) == 125


def test_a_pass_that_moved_to_the_other_group_still_runs(runner):
    case = replace(RELU, config={"post_grad_fusion_options": {"batch_linear": {}}})
    check = "assert 'batch_linear' in options['pre_grad_fusion_options']; compiled = "
    assert runner.executor.run(RunRepro(repro_script(case, WRONG, "").replace("compiled = ", check, 1), "")) == 0


def test_rounding_beyond_the_defaults_does_not_outlive_a_fix(runner):
    failure = dataclasses.replace(WRONG, tolerance=0.5, beyond_defaults=True)
    script = repro_script(RELU, failure, "")
    assert "assert_close(actual, expected)" in script
    off_by = [script.replace("torch.compile(f, fullgraph=True)", f"lambda x: f(x) + {error}") for error in (0.1, 1)]
    assert [runner.executor.run(RunRepro(text, "")) for text in off_by] == [0, 1]


def test_a_machine_without_torch_or_a_compiler_cannot_tell(tmp_path):
    (script := tmp_path / "repro.py").write_text(repro_script(RELU, Failure(Kind.CRASH, ""), ""))
    assert status_of(script, "-I", "-S") == 125
    assert status_of(script, CXX=str(tmp_path / "absent"), TORCHINDUCTOR_CACHE_DIR=str(tmp_path)) == 125


def test_a_pass_that_ends_the_process_shows_in_a_folder_that_has_moved(runner, tmp_path):
    form = form_with(tmp_path, "from tools.leaving import leave; leave(0)")
    (tools := tmp_path / "own" / "tools").mkdir()
    (tools / "leaving.py").write_text("from .system import leave")
    (tools / "system.py").write_text("from os import _exit as leave")
    (tools / "unrelated.py").write_text("")
    failure = Failure(Kind.CRASH, "it ended", DIED)
    finding = Finding(id="a", kind=Kind.CRASH, pass_name="mine", device="cpu", nodes=1, dir="a")
    script = repro_script(RELU, failure, "", [form])
    folder.write_finding(tmp_path, finding, RELU, script, Evidence(failure), runner.catalog, [form])
    shutil.rmtree(tmp_path / "own")
    moved = (tmp_path / "a").rename(tmp_path / "downloaded")
    (tmp_path / "private/a").rename(moved / "private")
    assert {path.name for path in (moved / "private").rglob("*.py")} == {"mine.py", "leaving.py", "system.py"}
    assert status_of(moved / "repro.py") == 1
