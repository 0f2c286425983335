import contextlib
import operator

import pytest
import torch
from msgspec.structs import replace

from fuzzer.model import files
from fuzzer.model.outcomes import Failure
from fuzzer.model.passes import CustomPass, PassForm, Stage
from fuzzer.model.requests import RunRepro
from fuzzer.model.routes import Route
from fuzzer.report.function_text import function_text
from fuzzer.report.markup import fenced
from fuzzer.report.repro import repro_script
from fuzzer.report.repro_guards import core_of
from fuzzer.sources.generator import Generator, Selection
from fuzzer.torch_internals.running import program, ranks
from oracles import Kind
from tests.cases import PLANTED, call, case_of, relu_of_addmm, tensor, with_planted

X = tensor("x", 4, 6)
RELU = case_of([X], [call("y", "torch.relu", "x")])
FAULTS = [
    ("relu_as_abs", Stage.POST_GRAD_PRE, RELU, Kind.VALUES),
    ("widens_relu", Stage.POST_GRAD_PRE, RELU, Kind.DTYPE),
    ("raises", Stage.POST_GRAD_PRE, RELU, Kind.CRASH),
    ("stale_metadata", Stage.POST_GRAD_PRE, RELU, Kind.SHAPE),
    (
        "lifts_cast",
        Stage.PRE_GRAD,
        case_of([X], [call("y", "Tensor.t", "x"), call("z", "Tensor.double", "y")]),
        Kind.DTYPE,
    ),
    ("transposes_relu", Stage.PRE_GRAD, RELU, Kind.STRIDE),
    (
        "drops_clone",
        Stage.PRE_GRAD,
        case_of([X], [*RELU.nodes, call("z", "Tensor.clone", "y")], ["y", "z"]),
        Kind.ALIAS,
    ),
    ("drops_clone", Stage.PRE_GRAD, case_of([X], [call("y", "Tensor.clone", "x")]), Kind.ALIAS),
    (
        "drops_update",
        Stage.PRE_GRAD,
        case_of([X], [call("y", "torch.relu", "x"), call("u", "Tensor.add_", "x", 1)], ["y"]),
        Kind.MUTATION,
    ),
    (
        "detaches_relu",
        Stage.PRE_GRAD,
        replace(RELU, inputs=(replace(X, requires_grad=True),), training=True),
        Kind.GRADIENT,
    ),
]


@pytest.mark.parametrize(("name", "stage", "case", "kind"), FAULTS, ids=[fault[0] for fault in FAULTS])
def test_a_script_exits_1_with_the_fault_0_once_it_is_fixed_and_125_without_the_pass(
    runner, tmp_path, name, stage, case, kind
):
    case = replace(case, extra_passes=(name,))
    failure = with_planted(runner, name, stage).probe(case, Route.AOT).failure
    assert failure.kind is kind
    own = tmp_path / "it's mine.py"
    own.write_text(PLANTED.read_text())
    script = repro_script(case, failure, "title", [PassForm(CustomPass.from_file(own, name, stage))])

    def status():
        return runner.executor.run(RunRepro(script, files.dumps(case)))

    assert status() == 1
    own.write_text(f"def {name}(graph): pass")
    assert status() == 0
    own.unlink()
    assert status() == 125


def test_a_script_sees_that_only_the_backward_of_eager_refuses(runner):
    nodes = [call("y", "torch.exp", "x"), call("u", "Tensor.add_", "y", 1)]
    case = case_of([replace(X, requires_grad=True)], nodes, ["y"], training=True, extra_passes=("drops_update",))
    failure = with_planted(runner, "drops_update", Stage.PRE_GRAD).probe(case, Route.PRE_GRAD).failure
    assert failure.kind is Kind.ACCEPTS_INVALID
    script = repro_script(case, failure, "", [PassForm(CustomPass.from_file(PLANTED, "drops_update", Stage.PRE_GRAD))])
    assert runner.executor.run(RunRepro(script, files.dumps(case))) == 1


def test_a_script_cannot_tell_without_its_torch_pass_or_its_device(runner):
    for change in ({"config": {"pre_grad_fusion_options": {"batch_nothing": {}}}}, {"device": "cuda:63"}):
        script = repro_script(replace(RELU, **change), Failure(Kind.VALUES, ""), "title")
        assert runner.executor.run(RunRepro(script, "")) == 125


def test_the_core_of_a_typical_script_is_short():
    case = replace(relu_of_addmm(), config={"pre_grad_fusion_options": {"batch_linear": {}}})
    lines = core_of(repro_script(case, Failure(Kind.VALUES, ""), "title")).splitlines()
    assert len([line for line in lines if line and not line.startswith("#")]) <= 15


def test_a_title_stays_a_comment():
    script = repro_script(RELU, Failure(Kind.VALUES, ""), "a\nraise SystemExit\r\x0craise SystemExit # coding: rot13")
    assert all(line.startswith("#") for line in script.splitlines() if "SystemExit" in line)
    compile(script.encode(), "repro.py", "exec")


def test_text_cannot_close_its_code_block():
    assert fenced("```\nx").startswith("````\n")


def test_siblings_and_chains_become_loops():
    towers = [call(f"y{i}", "F.linear", f"x{i}", f"w{i}") for i in range(50)]
    inputs = [tensor(f"{role}{i}", 2, 2) for i in range(50) for role in "xw"]
    text = function_text(case_of(inputs, towers, [node.name for node in towers]), "cpu", folded=True)
    assert text.lines == ["def f(xs, ws):", "    return [F.linear(x, w) for x, w in zip(xs, ws)]"]
    chain = case_of([tensor("v0", 2)], [call(f"v{i + 1}", "torch.sin", f"v{i}") for i in range(900)])
    assert "    for _ in range(900):" in function_text(chain, "cpu", folded=True).lines


def test_item_assignments_stay_statements():
    nodes = [call(f"u{i}", "operator.setitem", "x", 0, 1.0) for i in range(5)]
    text = function_text(case_of([X], [*nodes, call("y", "torch.relu", "x")]), "cpu", folded=True)
    assert text.lines[1:] == [*["    x0[0] = 1.0"] * 5, "    return torch.relu(x0)"]


def test_calls_that_count_up_become_a_loop():
    def last_line(indices):
        picks = [call(f"y{i}", "torch.select", "x", 0, i) for i in indices]
        case = case_of([tensor("x", 9, 2)], picks, [node.name for node in picks])
        return function_text(case, "cpu", folded=True).lines[-1]

    assert last_line([1, 2, 3, 4]) == "    return [torch.select(x0, 0, i) for i in range(1, 5)]"
    assert " for " not in last_line([1, 3, 2])


def test_the_folded_text_computes_what_the_case_does(runner):
    """Every tensor is the same constant pattern, since folding changes the order in which data is drawn."""
    generator, compared = Generator(runner.catalog, Selection()), 0

    class Patterned:
        def __getattr__(self, name):
            def draw(*args, **kwargs):
                torch.default_generator.manual_seed(0)
                return getattr(torch, name)(*args, **kwargs)

            return draw if name.startswith("rand") else getattr(torch, name)

    def results(case, folded):
        text = function_text(case, "cpu", folded)
        scope = {"torch": Patterned(), "F": torch.nn.functional, "operator": operator, "rank": 0, "ranks": case.ranks}
        exec("\n".join([*text.lines, *(f"{name} = {value}" for name, value in text.arguments.items())]), scope)
        torch.manual_seed(0)
        with torch.no_grad(), ranks.among_twins(case.ranks) if case.ranks else contextlib.nullcontext():
            return scope["f"](*(scope[name] for name in text.arguments))

    for case in (generator.case(0, number)[0] for number in range(300)):
        if not case.autocast and program.describe_values(case):
            torch.testing.assert_close(results(case, True), results(case, False), rtol=0, atol=0, equal_nan=True)
            compared += 1
    assert compared > 250
