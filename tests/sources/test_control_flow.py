"""Cases with functions for higher-order operators, and with numbers that change from call to call."""

import json
from pathlib import Path

import pytest
import torch
from msgspec.structs import replace

from fuzzer.model import files, traits
from fuzzer.model.case import Call, Const, Lambda, Node, Number, Parameter, Ref, TupleOf
from fuzzer.model.errors import InputError
from fuzzer.model.outcomes import Failure
from fuzzer.model.passes import CustomPass, PassForm, Stage
from fuzzer.model.requests import RunRepro
from fuzzer.model.routes import Route, least_route
from fuzzer.report.function_text import function_text
from fuzzer.report.repro import repro_script
from fuzzer.sources.generator import Generator, Selection
from fuzzer.torch_internals.running import operator_table, program
from oracles import Kind, Status, compare
from tests.cases import PLANTED, call, case_of, tensor, with_planted

FIRST = Parameter(0)


def branching(result):
    other = Lambda((Call((FIRST,), "torch.cos"),), 1)
    node = Node("y", "torch.cond", (Ref("c"), Lambda((result,), 1), other, TupleOf((Ref("x"),))))
    return case_of([tensor("c", dtype="bool"), tensor("x", 3)], [call("s", "torch.sin", "x"), node])


def test_a_branch_that_cannot_run_makes_a_case_invalid_whichever_is_taken(runner):
    cases = [replace(branching(Call((FIRST, 7), "Tensor.view")), seed=seed) for seed in range(6)]
    taken = [bool(program.input_maker(case)()[0]) for case in cases]
    assert runner.probe(cases[taken.index(False)], Route.DYNAMO).status is Status.INVALID
    assert program.keeps_contracts(branching(Call((FIRST,), "torch.sin")))


def test_a_lambda_that_dynamo_meets_after_a_graph_break_is_no_crash(runner):
    body = Lambda((Call((FIRST, Ref("x")), "torch.minimum"),), 1)
    nodes = [call("s", "torch.sin", "x"), Node("y", "torch._higher_order_ops.invoke_quant_packed", (body, Ref("s")))]
    assert runner.probe(case_of([tensor("x", 3)], nodes), Route.DYNAMO).failure is None


def test_the_kernels_family_writes_each_kind_and_all_of_them_can_be_stored(runner):
    generator = Generator(runner.catalog, Selection(families=("kernels",)))
    cases = [case for index in range(500) if (case := generator.case(0, index).case).has_lambdas or case.numbers]
    names = {node.op.rpartition(".")[2] for case in cases for node in case.nodes}
    assert names >= {"cond", "while_loop", "scan", "checkpoint"}
    assert any(len(set(values)) > 1 and case.later_calls for case in cases for values in case.numbers)
    for case in cases:
        assert files.from_document(json.loads(files.dumps(case)), Path()) == case
        assert least_route(case) is Route.DYNAMO


def test_what_a_lambda_reads_is_computed_outside_it_in_a_script():
    lines = function_text(branching(Call((FIRST, Ref("s")), "operator.add")), "cpu", folded=True).lines
    assert lines[1].strip() == "y0 = torch.sin(x1)"
    assert "lambda q0: q0 + y0" in lines[2]


@pytest.mark.parametrize(
    ("result", "complaint"),
    [
        (Call((FIRST,), "os.system('ls')"), "unknown operator"),
        (Call(("file",), "torch.load"), "unknown operator"),
        (Call((FIRST, 1), "torch.sum", ("dim=0), print(",)), "keyword"),
        (Call((FIRST, Const("version")), "Tensor.to"), "dtype"),
        (Call((FIRST, 1), "Tensor.add_"), "neither update"),
        (Parameter(1), "parameter 1"),
        (Number(0), "number 0"),
        (Ref("y"), "not defined before"),
        (Lambda((FIRST,), 1), "positional argument"),
    ],
)
def test_a_lambda_can_do_no_more_than_a_node(result, complaint):
    with pytest.raises(InputError, match=complaint):
        operator_table.check_operators(files.checked(branching(result)))


def test_a_wrong_result_of_a_scan_is_told_from_rounding():
    def scanned(scale):
        def combine(carry, row):
            return (carry + row).sin() * scale / scale**2 * scale, carry.clone()

        return lambda start, rows: torch._higher_order_ops.scan(combine, start, rows)[0]

    def inputs():
        return [torch.linspace(-1, 1, 50), torch.linspace(-3, 3, 150).view(3, 50)]

    with torch.compiler.set_stance("force_eager"):
        assert compare(scanned(1.0), scanned(0.3), inputs).status is Status.PASSED
        assert compare(scanned(1.0), lambda *args: scanned(1.0)(*args) * 1.001, inputs).kind is Kind.VALUES


def test_each_call_gets_its_own_number_in_the_worker_and_in_the_script(runner):
    nodes = [Node("m", "operator.mul", (Ref("x"), Number(0))), call("y", "torch.relu", "m")]
    case = case_of([tensor("x", 4, requires_grad=True)], nodes, numbers=((0.0, -2.5),), later_calls=({}, {}))
    assert [program.input_maker(case, call)()[1] for call in range(3)] == [0.0, -2.5, -2.5]
    assert traits.without(case, "number argument").nodes[0].args == (Ref("x"), -2.5)

    case = replace(case, extra_passes=("relu_as_abs",))
    assert with_planted(runner, "relu_as_abs").probe(case, Route.DYNAMO).detail.startswith("in call 2")
    form = PassForm(CustomPass.from_file(PLANTED, "relu_as_abs", Stage.POST_GRAD_PRE))
    script = repro_script(replace(case, training=True), Failure(Kind.GRADIENT, ""), "title", [form])
    assert runner.executor.run(RunRepro(script, files.dumps(case)), fresh=True) == 1
