"""The examples are taken from docs/custom-passes.md and run as they stand."""

import functools
import importlib.util
import re
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import Phase, given, settings
from msgspec.structs import replace

import fuzzer
from fuzzer.api.arguments import located
from fuzzer.model.case import Data, Fill
from fuzzer.model.events import Rewrite
from fuzzer.model.outcomes import Outcome
from fuzzer.model.passes import Stage
from fuzzer.model.routes import Route
from oracles import Status
from tests.cases import PLANTED, call, case_of, relu_of_addmm, tensor, with_planted

ROOT = Path(__file__).parents[2]
QUICK = {"level": "passes", "devices": "cpu", "families": "addmm", "workers": 1}


def idle(graph):
    pass


def drops_relu(graph):
    for node in graph.nodes:
        if str(node.target) == "aten.relu.default":
            node.replace_all_uses_with(node.args[0])


class Scaled:
    def __init__(self, factor=None):
        if factor:
            self.factor = factor

    def __call__(self, graph):
        pass


DOUBLED = Scaled(2)


@pytest.fixture
def example(tmp_path, monkeypatch):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "custom-passes.md").read_text(), re.DOTALL)
    path = tmp_path / "test_unfuse.py"
    path.write_text("\n\n".join(block for block in blocks if "def test_" in block))
    spec = importlib.util.spec_from_file_location(path.stem, path)
    module = importlib.util.module_from_spec(spec)
    monkeypatch.setitem(sys.modules, spec.name, module)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    spec.loader.exec_module(module)
    return module


def test_the_worked_example_fails_with_a_minimized_repro(example):
    with pytest.raises(AssertionError, match=r"unfuse_addmm fails on cpu \(values\)") as failure:
        example.test_unfuse_addmm()
    message = str(failure.value)
    assert len(re.findall(r"\.addmm\(.*beta=0", message)) == 1
    assert Path(message.splitlines()[1].removesuffix(":")).read_text() in message


def test_the_gated_mlp_pass_is_caught_with_no_example(tmp_path):
    (block,) = re.findall(r"```python\n(# gated.py.*?)```", (ROOT / "docs" / "custom-passes.md").read_text(), re.DOTALL)
    (tmp_path / "gated.py").write_text(block)
    with pytest.raises(AssertionError, match="fuse fails on cpu"):
        fuzzer.fuzz_pass(f"{tmp_path}/gated.py:fuse", devices="cpu", level="passes", workers=1, out=tmp_path / "out")
    (issue,) = tmp_path.glob("out/findings/*/issue.md")
    assert re.search("`fused` .* does not allow for an input that is not contiguous", issue.read_text())


def test_the_example_of_the_oracles(example):
    example.test_two_forms_of_silu()


def test_a_correct_pass_gives_the_summary(tmp_path):
    summary = fuzzer.fuzz_pass(fuzzer.AddmmActivation(), cases=30, out=tmp_path, **QUICK)
    assert (summary["cases"]["run"], summary["findings"]) == (30, [])
    assert summary["passes"]["AddmmActivation"]["rewrote"] == summary["cases"]["rewritten"] > 0
    assert (tmp_path / "summary.json").exists()


def test_a_pass_that_never_fires_fails():
    with pytest.raises(AssertionError, match="idle never fired in 3 cases at stage joint"):
        fuzzer.fuzz_pass(idle, stage="joint", cases=3, **QUICK)


def test_drawn_cases_pass_with_a_correct_pass_and_fail_with_a_faulty_one():
    @settings(deadline=None, max_examples=25, derandomize=True, database=None, phases=[Phase.generate])
    @given(case=fuzzer.cases(passes="addmm_activation", dtypes="fp32"))
    def check(custom_pass, rewritten, case):
        rewritten.append(fuzzer.check_case(case, custom_pass))

    check(fuzzer.AddmmActivation, rewritten := [])
    assert any(rewritten)
    with pytest.raises(AssertionError, match=r"(?s)def f\(.*drops_relu.*torch\.compile"):
        check(drops_relu, [])


def test_an_inconclusive_case_does_not_count_as_rewritten(runner, monkeypatch):
    outcome = Outcome(Status.INCONCLUSIVE, fired=(Rewrite("addmm_activation"),), detail="a graph break")
    monkeypatch.setattr("fuzzer.api.drawn.shared_runner", lambda custom: runner)
    monkeypatch.setattr(type(runner), "probe", lambda *_, **__: outcome)
    with pytest.warns(UserWarning, match="inconclusive: a graph break"):
        assert not fuzzer.check_case(relu_of_addmm())


@pytest.mark.parametrize(
    ("given_pass", "name"),
    [(idle, "idle"), (Scaled, "Scaled"), (Scaled(), "Scaled"), (DOUBLED, "DOUBLED"), (f"{__file__}:idle", "idle")],
    ids=["function", "class", "stateless instance", "named instance", "string"],
)
def test_a_pass_is_found_by_its_file_and_name(given_pass, name):
    found = located(given_pass, "pre_grad")
    assert (Path(found.path), found.attribute, found.stage) == (Path(__file__).resolve(), name, Stage.PRE_GRAD)


@pytest.mark.parametrize(
    ("given_pass", "name"),
    [(lambda graph: None, "anonymous"), (Scaled(3), "Scaled"), (functools.partial(idle), "idle")],
)
def test_a_pass_without_a_name_is_rebuilt_in_the_workers(runner, given_pass, name):
    assert name in type(runner).open(runner.executor, (located(given_pass, None),)).catalog.targets


@pytest.mark.parametrize(
    ("given_pass", "options", "cause"),
    [
        (3, {}, "not 3"),
        (idle, {"stage": "late"}, "unknown stage"),
        (idle, {"level": "kernels"}, "unknown level"),
        (idle, {"dtypes": ["int64"]}, "cannot be fuzzed"),
        (idle, {"cases": 0}, "at least 1"),
    ],
)
def test_bad_arguments_are_refused(given_pass, options, cause):
    with pytest.raises(fuzzer.InputError, match=cause):
        fuzzer.fuzz_pass(given_pass, **options)


def test_a_file_that_fuzzes_when_imported_is_refused(runner, tmp_path):
    path = tmp_path / "eager_script.py"
    path.write_text("import fuzzer\ndef idle(graph): pass\nfuzzer.fuzz_pass(idle)\n")
    with pytest.raises(fuzzer.InputError, match="calls fusefuzz when imported"):
        type(runner).open(runner.executor, (located(f"{path}:idle", None),))


def test_the_api_loads_without_torch():
    code = "import sys; from fuzzer import fuzz_pass, cases, check_case; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], cwd=ROOT).returncode == 0


def test_a_pass_is_not_blamed_for_an_invalid_call_that_tracing_let_through(runner):
    index = tensor("i", 2, dtype="int64", data=Data(Fill.CONSTANT, 99.0))
    case = case_of([tensor("x", 3), index], [call("y", "torch.index_select", "x", 0, "i")])
    planted = with_planted(runner, "clamps_index", Stage.PRE_GRAD)
    outcome = planted.probe(replace(case, extra_passes=("clamps_index",)), Route.PRE_GRAD)
    assert outcome.failure.kind == "accepts-invalid"
    assert fuzzer.check_case(case, f"{PLANTED}:clamps_index@pre_grad")
