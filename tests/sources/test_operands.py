"""Edits that change what the compiler knows of a number or an operand."""

from random import Random

import pytest
import torch
from torch.fx.experimental.symbolic_shapes import free_symbols, free_unbacked_symbols

from fuzzer.model import datasets, edits, files
from fuzzer.model.case import Data, Fill
from fuzzer.model.vocabulary import FLOATS
from fuzzer.sources.mutations import context, growth, origins, symbols
from fuzzer.sources.mutations.subject import Bias, NothingToEdit, Subject
from fuzzer.torch_internals.running import program
from tests.cases import call, case_of, tensor

IN_A_REVIEW = Bias(for_kernels=True, is_compared=True)
TILED = case_of([tensor("x", 6, 9)], [call("p", "Tensor.repeat", "x", 3, 4), call("y", "torch.mul", "p", 0.7)])


def mutants(case, edit, count=12, bias=IN_A_REVIEW):
    values, found = program.describe_values(case), []
    for seed in range(count):
        try:
            found.append(files.checked(edits.pruned(edit(Subject(case, values, Random(seed), FLOATS, tuple, bias)))))
        except NothingToEdit:
            continue
    return found


def results(case):
    return program.function_of(case)(*program.input_maker(case)())


def traced(case):
    """What Dynamo knows of the operands of each call."""
    graphs = []

    def backend(module, _):
        graphs.append(module.graph)
        return module

    torch._dynamo.reset()
    with torch._dynamo.config.patch(program.WHOLE_GRAPH):
        torch.compile(program.function_of(case), backend=backend, dynamic=case.dynamic)(*program.input_maker(case)())
    calls = [node for node in graphs[-1].nodes if getattr(node.target, "__name__", node.target) in ("repeat", "mul")]
    return [operand.meta["example_value"] for node in calls for operand in node.all_input_nodes]


@pytest.mark.parametrize(
    ("edit", "unknowns"),
    [
        (symbols.number_from_size, free_symbols),
        (symbols.number_as_argument, free_symbols),
        (symbols.number_from_data, free_unbacked_symbols),
    ],
)
def test_a_hidden_number_keeps_its_value_and_reaches_the_compiler_as_a_symbol(edit, unknowns):
    cases = mutants(TILED, edit)
    assert len(cases) > 8
    for case in cases:
        torch.testing.assert_close(results(case), results(TILED), atol=0, rtol=0.01)
    tiling = next(case for case in cases if case.nodes[-2] != TILED.nodes[0])
    assert any(unknowns(operand) for operand in traced(tiling) if isinstance(operand, torch.SymInt))


def test_a_size_that_depends_on_data_keeps_the_results():
    case = mutants(TILED, symbols.size_from_data)[0]
    torch.testing.assert_close(results(case), results(TILED))
    assert free_unbacked_symbols(traced(case)[0])


@pytest.mark.parametrize("edit", [symbols.number_from_data, symbols.size_from_data])
def test_what_the_compiler_may_refuse_is_only_written_for_a_comparison(edit):
    assert not mutants(TILED, edit, bias=Bias(for_kernels=True))


def test_a_number_that_may_be_a_size_gets_no_extreme_value():
    cases = mutants(TILED, symbols.number_from_data)
    assert {other.inputs[1].data.fill for case in cases for other in datasets.extremes(case)} == {Fill.CONSTANT}


def test_an_operand_that_the_graph_makes_keeps_its_form_and_an_index_its_range():
    index = tensor("i", 2, 4, dtype="int64", data=Data(Fill.INDEX, 3.0))
    lookup = case_of([tensor("x", 2, 3), index], [call("y", "torch.gather", "x", 1, "i")])
    cases = mutants(lookup, origins.made_operand, 40)
    assert {case.nodes[0].op for case in cases} == {"torch.full", "torch.tensor", "torch.arange"}
    assert {(len(case.inputs), results(case)[0].shape, results(case)[0].dtype) for case in cases} == {
        (1, (2, 4), torch.float32)
    }


def test_an_integer_operand_becomes_a_view_of_wider_and_of_narrower_items():
    doubled = case_of([tensor("x", 3, 8, dtype="int16")], [call("y", "torch.add", "x", "x")])
    cases = mutants(doubled, origins.reinterpreted_operand, 40)
    assert {case.inputs[0].layout.shape[-1] for case in cases} == {2, 4, 8, 16}
    assert {(results(case)[0].shape, results(case)[0].dtype) for case in cases} == {((3, 8), torch.int16)}


def test_a_result_is_written_into_its_own_operand():
    flipped = case_of([tensor("x", 5)], [call("y", "torch.flip", "x", [0])])
    case = next(case for case in mutants(flipped, context.written_back) if case.nodes[-1].op == "Tensor.copy_")
    (before,), (after,) = program.input_maker(case)(), program.input_maker(case)()
    program.function_of(case)(after)
    assert after.equal(before.flip(0))


def test_a_step_that_the_changed_code_names_is_drawn_more_often():
    def count(*words):
        cases = mutants(TILED, growth.further_step, 150, Bias(for_kernels=True, words=frozenset(words)))
        return sum(any(node.op == "torch.cat" for node in case.nodes) for case in cases)

    assert count("cat") > 2 * max(count("nothing"), 3)
