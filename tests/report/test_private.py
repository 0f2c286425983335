"""Weights and source files stay out of all that is shared.

exposed_run.zip holds a `check` of two scripts as release 0.2.0 wrote it, with weights and sources in the findings' own
folders. It is never regenerated.
"""

import base64
import dataclasses
import functools
import gzip
import json
import pickle
import shutil
import struct
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from msgspec.structs import replace

from fuzzer.campaign import given
from fuzzer.campaign.investigation import Investigator, Policy
from fuzzer.cli import display
from fuzzer.model import entries, files, pickled
from fuzzer.model.case import Data, Fill
from fuzzer.model.errors import InputError
from fuzzer.model.findings import Finding
from fuzzer.model.outcomes import Failure
from fuzzer.model.passes import CustomPass, Stage
from fuzzer.model.private import Private, needs_values
from fuzzer.model.requests import RunRepro
from fuzzer.model.routes import Route
from fuzzer.model.summary import Summary
from fuzzer.report.folder import write_issues
from fuzzer.report.redaction import redacted_finding, redacted_warning
from fuzzer.report.repro import repro_script
from fuzzer.triage.faults import Failing
from fuzzer.triage.reduction import Effort, identify
from oracles import Kind, compare
from tests.cases import call, case_of, tensor, with_planted
from tests.markers import WEIGHT, WORD, leaks, markers_in

SOURCES = {
    "private_limits.py": f"CEILING = 1000.0  # {WORD}\n",
    "private_passes.py": f"""\
import torch
from private_limits import CEILING

def wraps(graph):
    for node in graph.find_nodes(op="call_function", target=torch.ops.aten.relu.default):
        with graph.inserting_before(node):
            wrapped = graph.call_function(torch.ops.aten.fmod.Scalar, (node.args[0], CEILING))  # {WORD}
        wrapped.meta.update(node.meta)
        node.args = (wrapped,)

def trips(graph):
    for node in graph.find_nodes(op="call_function", target=torch.ops.aten.tanh.default):
        {WORD} = node.meta["absent"]
""",
    "private_operators.py": f"""\
import torch

@torch.library.custom_op("private_test::same", mutates_args=())
def same(x: torch.Tensor) -> torch.Tensor:
    return x.clone()  # {WORD}

same.register_fake(lambda x: torch.empty_like(x))
""",
}
WEIGHTS = tensor("w", 2, 2, data=Data(Fill.CAPTURED, captured=struct.pack("4f", WEIGHT, -1, WEIGHT, 2)))
BOTH = {"weight", "source"}


def found_in(folder, *left_out):
    return set().union(*leaks(folder, *left_out).values())


def investigated(investigator, case):
    failing = Failing(case, investigator.runner.probe(case, Route.AOT), Route.AOT)
    return investigator.count(investigator.investigate(failing, Effort(keeps_kind=True)), case)


@pytest.fixture(scope="module")
def checked(runner, tmp_path_factory):
    """`wraps` is wrong only on large values, such as the weights. `trips` raises on any, after a custom operator."""
    home, root = tmp_path_factory.mktemp("own"), tmp_path_factory.mktemp("run")
    for name, text in SOURCES.items():
        (home / name).write_text(text)
    own = [CustomPass.from_file(home / "private_passes.py", name, Stage.POST_GRAD_PRE) for name in ("wraps", "trips")]
    own.append(CustomPass.from_file(home / "private_operators.py", "", Stage.POST_GRAD_PRE, name="operators"))
    runner = dataclasses.replace(runner, custom=tuple(own), catalog=runner.catalog.with_extra(own))
    investigator = Investigator(runner, root, Policy(shrinks=False, confirms=False))
    relu = case_of([WEIGHTS], [call("y", "torch.relu", "w")], extra_passes=("wraps",))
    nodes = [call("s", "ops.private_test.same.default", "w"), call("y", "torch.tanh", "s")]
    tanh = case_of([WEIGHTS], nodes, extra_passes=("trips",))
    wrong, crash = investigated(investigator, relu), investigated(investigator, tanh)
    assert investigated(investigator, tanh).count == 2
    whole = identify(Failing(tanh, outcome := runner.probe(tanh, Route.AOT), Route.AOT, None, outcome.failure.inside))
    assert (crash.id, WORD in whole.signature) == (whole.id, True)
    Summary(torch=runner.catalog.torch, findings=[wrong, crash]).write(root)
    write_issues(root, [wrong, crash])
    shutil.rmtree(home)
    return root, wrong, crash


def test_the_search_undoes_encodings(tmp_path):
    rebuilt = pickled.rebuilding("p", functools.partial(print, "x" * 80, WORD, WEIGHT), None).encode()
    packed = base64.b64encode(gzip.compress(pickle.dumps((WORD, torch.tensor([WEIGHT])))))
    escaped = "".join(f"\\u{ord(letter):04x}" for letter in f"{WORD} {WEIGHT:e}").encode()
    assert [markers_in(data) for data in (rebuilt, packed, escaped, b"nothing")] == [BOTH, BOTH, BOTH, set()]


def test_only_the_private_part_of_a_run_has_the_markers(checked, capsys):
    root, wrong, crash = checked
    assert (wrong.private, crash.private) == (("values", "sources"), ("sources",))
    assert leaks(root, "private") == {}
    assert (found_in(root / "private" / wrong.id), found_in(root / "private" / crash.id)) == (BOTH, {"source"})
    assert {path.name for path in (root / "private").rglob("*.py")} == SOURCES.keys()
    assert leaks(root / "private" / wrong.id)["issue.md"] == BOTH
    assert "--with-private" in (root / wrong.dir / "issue.md").read_text()
    display.print_cause([wrong], root)
    assert f"values and sources are in {root / 'private' / wrong.id}" in capsys.readouterr().out


def test_a_failure_that_drawn_data_shows_has_no_private_values(runner, tmp_path):
    case = case_of(
        [WEIGHTS], [call("y", "torch.relu", "w"), call("z", "torch.neg", "y")], extra_passes=("relu_as_abs",)
    )
    investigator = Investigator(with_planted(runner, "relu_as_abs"), tmp_path, Policy(shrinks=False, confirms=False))
    filed = files.load(tmp_path / investigated(investigator, case).dir / "case.json")
    assert (filed.nodes, needs_values(filed), leaks(tmp_path)) == (case.nodes, False, {})


def test_the_built_in_pass_is_no_private_source(runner):
    case = case_of([tensor("x", 2)], [call("y", "torch.relu", "x")], extra_passes=("addmm_activation",))
    script = repro_script(case, Failure(Kind.VALUES, "differs"), "", runner.pass_forms(case))
    assert ("from fuzzer import AddmmActivation" in script, "private" in script, ".py" in script) == (
        True,
        False,
        False,
    )
    assert runner.executor.run(RunRepro(script, "", {})) == 0


def test_a_report_has_them_only_if_asked(checked, fusefuzz, runner, tmp_path):
    root, wrong, _ = checked
    assert fusefuzz("report", root, "--out", "shared").returncode == 1
    assert leaks(tmp_path / "shared") == {}
    assert all("--with-private" in (tmp_path / "shared" / name).read_text() for name in ("report.md", "report.html"))
    lacking = subprocess.run([sys.executable, tmp_path / "shared" / wrong.dir / "repro.py"], capture_output=True)
    assert (lacking.returncode, f"private/{wrong.id}/passes/wraps" in lacking.stderr.decode()) == (125, True)
    assert b"--with-private" in lacking.stderr

    fusefuzz("report", root, "--with-private", "--out", "whole")
    assert (found_in(tmp_path / "whole"), leaks(tmp_path / "whole", "private")) == (BOTH, {})
    script = f"import runpy; runpy.run_path({str(tmp_path / 'whole' / wrong.dir / 'repro.py')!r})"
    assert runner.executor.run(RunRepro(script, "")) == 1
    (tmp_path / "whole/private" / wrong.id / "case.json").unlink()
    assert runner.executor.run(RunRepro(script, "")) == 125


def test_a_finding_is_read_with_its_real_values_or_refused(checked, fusefuzz, tmp_path):
    root, wrong, _ = checked
    assert [given.read(path).inputs for path in (root / wrong.dir, root / wrong.dir / "case.json")] == [(WEIGHTS,)] * 2
    assert "holds tensor values" in fusefuzz("corpus", "add", root / wrong.dir).stdout
    assert entries.load(tmp_path / "corpus" / f"{wrong.id}.json").case.inputs == (WEIGHTS,)
    shared = shutil.copytree(root, tmp_path / "shared", ignore=shutil.ignore_patterns("private"))
    with pytest.raises(InputError, match=f"values are missing. They are in private/{wrong.id}/case.json"):
        given.read(shared / wrong.dir)
    assert fusefuzz("corpus", "add", shared / wrong.dir, "--corpus", "other").returncode == 2

    shutil.copytree(root / "private" / wrong.id, shared / wrong.dir / "private")
    files.save(replace(files.as_stored(shared / wrong.dir / "case.json"), seed=5), shared / wrong.dir / "case.json")
    edited = given.read(shared / wrong.dir)
    assert (edited.inputs, edited.seed) == ((WEIGHTS,), 5)
    fusefuzz("report", shared, "--out", "again")
    assert leaks(tmp_path / "again") == {}


def test_a_link_brings_no_folder_into_a_report(checked, fusefuzz, tmp_path):
    linked = shutil.copytree(checked[0], tmp_path / "run", ignore=shutil.ignore_patterns("private"))
    (linked / "private").symlink_to(checked[0] / "private")
    assert fusefuzz("report", linked, "--with-private", "--out", "out").returncode == 1
    assert leaks(tmp_path / "out") == {}


def test_the_run_of_an_earlier_release_is_stripped_or_copied_whole(fusefuzz, tmp_path):
    shutil.unpack_archive(Path(__file__).with_name("exposed_run.zip"), tmp_path)
    stored, before = leaks(tmp_path / "run"), Summary.read(tmp_path / "run").findings
    assert (stored["summary.json"], before[0].kind) == (BOTH, Kind.VALUES)
    assert WEIGHT in struct.unpack("16f", given.read(tmp_path / "run" / before[0].dir).inputs[0].data.captured)

    shared = fusefuzz("report", "run", "--out", "shared").summary
    assert [(f["id"], f["private"]) for f in shared["findings"]] == [(f.id, ["values", "sources"]) for f in before]
    assert leaks(tmp_path / "shared") == {}
    lacking = subprocess.run([sys.executable, tmp_path / "shared" / before[0].dir / "repro.py"], capture_output=True)
    assert (lacking.returncode, b"--with-private" in lacking.stderr) == (125, True)
    with pytest.raises(InputError, match="values are missing"):
        given.read(tmp_path / "shared" / before[0].dir)

    fusefuzz("report", "run", "--with-private", "--out", "whole")
    for path in (path for path in (tmp_path / "run/findings").rglob("*.*") if path.name != "issue.md"):
        assert (tmp_path / "whole" / path.relative_to(tmp_path / "run")).read_bytes() == path.read_bytes()

    # A case that cannot be read may hold anything, and the first release stored no evidence.
    (case := tmp_path / "run" / before[0].dir / "case.json").write_text(json.dumps([case.read_text()]))
    (case.parent / "evidence.json").unlink()
    assert fusefuzz("report", "run", "--out", "damaged").returncode == 1
    assert leaks(tmp_path / "damaged") == {}


@pytest.mark.parametrize("weights", [torch.full((3,), WEIGHT), torch.full((3,), 31337)], ids=["float", "integer"])
def test_what_is_left_of_a_difference_is_the_outline(weights):
    verdict = compare(torch.neg, torch.abs, lambda: [weights.clone()])
    finding = Finding(id="a", kind=verdict.kind, pass_name=None, device="cpu", nodes=1, dir="a", detail=verdict.detail)
    assert "31337" in verdict.detail
    assert redacted_finding(finding, (Private.VALUES,)).detail == verdict.outline
    assert redacted_warning(f"a.py: graph 1 differs: {verdict.detail}") == f"a.py: graph 1 differs: {verdict.outline}"
