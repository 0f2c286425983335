"""The reducer against plain predicates, with eager as the only torch in it."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from fuzzer.model import edits, files
from fuzzer.model.case import Const, Data, Fill, Ref
from fuzzer.model.errors import Stopped
from fuzzer.sources.generator import Generator, Selection
from fuzzer.torch_internals.running.program import describe_values
from fuzzer.triage.minimize.problem import Problem, complexity
from fuzzer.triage.minimize.reducer import reduce
from fuzzer.triage.minimize.structure import use_stand_ins
from fuzzer.triage.reduction import telling_operators
from tests.cases import call, case_of, tensor


def reduced(case, predicate, **options):
    return reduce(Problem(case, lambda c: predicate(c) and bool(describe_values(c)), describe_values, **options))


def has(op):
    return lambda case: any(node.op == op for node in case.nodes)


def chain(depth, odd_at):
    nodes = [call(f"v{i + 1}", "torch.erf" if i == odd_at else "torch.sin", f"v{i}") for i in range(depth)]
    return case_of([tensor("v0", 7, 9)], nodes)


@pytest.mark.parametrize("width", [1, 3])
def test_a_deep_chain_shrinks_to_its_one_operator(width):
    case, minimal = reduced(chain(2000, 1234), has("torch.erf"), width=width)
    assert (minimal, [node.op for node in case.nodes], case.inputs[0].layout.shape) == (True, ["torch.erf"], (2,))


def test_a_wide_fanout_shrinks_to_the_group_that_it_needs():
    inputs, nodes = [], []
    for i in range(512):
        dtype = "float64" if i == 300 else "float32"
        inputs += [tensor(f"x{i}", 6, 8, dtype=dtype), tensor(f"w{i}", 5, 8, dtype=dtype)]
        nodes.append(call(f"y{i}", "F.linear", f"x{i}", f"w{i}"))
    wide = case_of(inputs, nodes, [node.name for node in nodes])
    case, _ = reduced(wide, lambda case: len(case.nodes) >= 5 and len({spec.dtype for spec in case.inputs}) == 2)
    assert len(case.nodes) == 5
    assert max(size for spec in case.inputs for size in spec.layout.shape) == 2


def test_a_case_that_eager_refuses_loses_the_consumers_of_the_refused_call():
    nodes = [call("y", "torch.index_select", "x", 0, "i"), call("s", "torch.sin", "y"), call("c", "torch.cos", "s")]
    beyond_the_end = tensor("i", 2, dtype="int64", data=Data(Fill.CONSTANT, 99.0))
    refused = case_of([tensor("x", 3), beyond_the_end], nodes)
    problem = Problem(
        refused,
        lambda case: has("torch.index_select")(case) and not describe_values(case),
        lambda case: describe_values(case, or_as_traced=True),
    )
    assert [node.op for node in reduce(problem)[0].nodes] == ["torch.index_select"]


def test_sizes_that_are_sums_shrink_with_their_parts():
    nodes = [call("c", "torch.cat", ["a", "b"], dim=1), call("y", "F.linear", "c", "w")]
    big = case_of([tensor("a", 9, 12), tensor("b", 9, 20), tensor("w", 7, 32)], nodes)
    case, _ = reduced(big, lambda case: len(case.nodes) == 2 and len(case.inputs) == 3)
    assert max(size for spec in case.inputs for size in spec.layout.shape) == 4


def test_results_of_several_ranks_are_not_taken_for_pieces():
    given = replace(case_of([tensor("x", 4, 4)], [call("y", "torch.linalg.inv_ex", "x")]), outputs=(Ref("y", 0),))
    assert reduced(given, has("torch.linalg.inv_ex"))[0].inputs[0].layout.shape == (2, 2)


@pytest.mark.parametrize(("device", "keywords"), [("cpu", set()), ("fake-cuda", {"device"})])
def test_a_tensor_that_the_program_makes_stays_on_a_pretended_gpu(device, keywords):
    given = case_of([], [call("y", "torch.arange", 5, device=Const("device"))], device=device)
    assert set(reduced(given, has("torch.arange"))[0].nodes[0].kwargs) == keywords


def test_computed_numbers_that_the_fault_does_not_need_are_spelled_out():
    nodes = [
        call("n", "Tensor.size", "x", 0),
        call("h", "operator.floordiv", "n", 2),
        call("k", "Tensor.item", "c"),
        call("y", "torch.clamp", "x", "h", "k"),
    ]
    given = case_of([tensor("x", 9), tensor("c", dtype="int64", data=Data(Fill.CONSTANT, 7.0))], nodes)
    assert [node.args[1] for node in reduced(given, has("torch.clamp"))[0].nodes] == [4]
    needing_size = reduced(given, lambda case: has("torch.clamp")(case) and has("Tensor.size")(case))[0]
    assert not has("Tensor.item")(needing_size)


def test_a_size_that_the_fault_needs_is_found_exactly():
    case, _ = reduced(
        case_of([tensor("x", 100)], [call("y", "torch.sin", "x")]), lambda c: c.inputs[0].layout.shape[0] >= 37
    )
    assert case.inputs[0].layout.shape == (37,)


def test_a_node_that_only_hands_on_a_nan_is_dropped():
    nodes = [call("t", "Tensor.t", "x"), call("y", "torch.erf", "t")]
    big = case_of([tensor("x", 2, 3, data=Data(poison="nan"))], nodes)

    def erf_of_nan(case):
        rows = {spec.layout.shape for spec in case.inputs if spec.data.poison}
        return has("torch.erf")(case) and ((2, 3) if len(case.nodes) == 2 else (3, 2)) in rows

    assert len(reduced(big, erf_of_nan)[0].nodes) == 1


def test_an_update_that_is_only_a_consumer_becomes_an_ordinary_call():
    big = case_of([tensor("x", 2)], [call("y", "torch.erf", "x"), call("z", "Tensor.relu_", "y")], ["y"])
    case, _ = reduced(big, lambda case: len(case.nodes) == 2)
    assert [node.op for node in case.nodes] == ["torch.erf", "torch.relu"]


def test_a_size_of_one_grows_if_that_lets_the_others_shrink():
    def is_not_tiny_outer_product(case):
        (rows, inner), (_, columns) = (spec.layout.shape for spec in case.inputs)
        return inner > 1 or rows * columns >= 200

    big = case_of([tensor("x", 25, 1), tensor("w", 1, 8)], [call("y", "torch.mm", "x", "w")])
    case, _ = reduced(big, lambda c: [len(s.layout.shape) for s in c.inputs] == [2, 2] and is_not_tiny_outer_product(c))
    assert [spec.layout.shape for spec in case.inputs] == [(2, 2), (2, 2)]


def test_the_best_so_far_is_kept_when_the_workers_stop():
    answers = iter(range(3))

    def stops_soon(case):
        if next(answers, None) is None:
            raise Stopped
        return True

    case, minimal = reduced(chain(64, 0), stops_soon)
    assert (minimal, len(case.nodes) < 64) == (False, True)


@settings(derandomize=True, deadline=None, max_examples=25)
@given(st.integers(0, 10_000), st.integers(0, 100))
def test_the_result_is_well_formed_simpler_and_one_minimal(runner, number, pick):
    original = Generator(runner.catalog, Selection()).case(0, number)[0]
    wanted = has(original.nodes[pick % len(original.nodes)].op)
    if not describe_values(original):
        return
    case, _ = reduced(original, wanted)
    assert files.checked(case) == case
    assert wanted(case)
    assert complexity(case)[:-2] <= complexity(original)[:-2]
    values = describe_values(case)
    for node in case.nodes:
        shorter = edits.cut(case, values, {node.name})
        assert not (shorter and shorter.outputs and wanted(edits.pruned(shorter)) and describe_values(shorter))


def test_an_operator_that_only_supplies_a_computed_tensor_gives_way_to_a_stand_in():
    def erf_of_a_result(case):
        return len(case.nodes) == 2 and case.nodes[1].op == "torch.erf" and Ref("v1") in case.nodes[1].refs()

    problem = Problem(chain(2, 1), erf_of_a_result, describe_values)
    case, _ = reduce(problem, (use_stand_ins,))
    assert telling_operators(case) == ("erf",)
