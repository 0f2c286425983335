"""Every kind of spelling must give Dynamo one whole graph. At a graph break it would run eager, and always agree."""

import pytest
import torch
from msgspec.structs import replace

from fuzzer.model import operators
from fuzzer.model.case import Const, Data, Fill, Ref
from fuzzer.model.source import function_source
from fuzzer.model.vocabulary import SCOPES
from fuzzer.torch_internals.running import operator_table, program
from tests.cases import call, case_of, tensor

INPUTS = (
    *(tensor(name, 2, 2, data=Data(Fill.POSITIVE)) for name in "xy"),
    *(tensor(name, 2, 2, dtype="int64", data=Data(Fill.POSITIVE)) for name in "ij"),
    tensor("z", 2, 2, dtype="complex64"),
    tensor("one", 1),
    tensor("index", 2, dtype="int64", data=Data(Fill.INDEX, 2)),
    tensor("mask", 2, 2, dtype="bool"),
)
BITWISE = ("&", "|", "^", "<<", ">>")
INDICES = (0, -1, (), (0,), (0, 1), slice(None), (..., slice(1, None, 2)), None, True, [1, 0], "index", "mask")
CASTS = ("float", "half", "bfloat16", "double", "int", "long", "short", "bool", "byte", "char", "cpu")
KINDS = {
    "binary": [
        (f"operator.{name}", *("ij" if symbol.removesuffix("=") in BITWISE else "xy"))
        for name, symbol in (operators.INFIX | operators.AUGMENTED).items()
    ],
    "reflected": [(f"operator.{name}", 2, "i") for name in operators.INFIX if name != "matmul"],
    "unary": [(f"operator.{name}", "i") for name in (*operators.PREFIX, "abs")],
    "getitem": [("operator.getitem", "x", index) for index in INDICES],
    "setitem": [*(("operator.setitem", "x", index, -1.5) for index in INDICES), ("operator.setitem", "x", ..., "y")],
    "attributes": [(f"attribute.{name}", "z") for name in operator_table.ATTRIBUTES],
    "methods": [
        *((f"Tensor.{name}", "one") for name in (*CASTS, "size", "numel", "dim", "stride", "item")),
        ("Tensor.type", "x", Const("float16")),
        ("Tensor.new_tensor", "x", [1, 2]),
        ("Tensor.to", "x", Const("device")),
        ("Tensor.add_", "x", "y"),
        *((op, "i", "j") for op in operator_table.spellings() if op.startswith("Tensor.__")),
    ],
    "functions": [
        ("torch.tensor", [1.0, Const("-inf")]),
        ("torch.as_tensor", "x"),
        ("torch.numel", "x"),
    ],
    "namespaces": [
        *((op, "x") for op in ("torch.sin", "F.relu", "F.gelu", "F.logsigmoid", "torch._C._nn.gelu")),
        *((op, "x") for op in ("torch.linalg.vector_norm", "torch.special.expit", "torch.fft.fft")),
        *((op, "x", "y") for op in ("F.linear", "aten.mm", "aten.mm.default", "aten.add.Tensor", "aten.mul_.Tensor")),
    ],
    "sizes that depend on data": [("torch.nonzero", "x"), ("Tensor.masked_select", "x", "mask")],
}


def assert_one_graph(nodes, **options):
    case, graphs = case_of(INPUTS, nodes, ["x", *(node.name for node in nodes)]), []
    function, inputs = program.function_of(case), program.input_maker(case)
    torch._dynamo.reset()
    with torch._dynamo.config.patch(program.WHOLE_GRAPH):
        results = torch.compile(
            function, backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True, **options
        )(*inputs())
    assert len(graphs) == 1
    torch.testing.assert_close(results, function(*inputs()), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("kind", KINDS)
def test_a_kind_of_spelling_is_one_graph(kind):
    assert_one_graph([call(f"n{i}", *spelled) for i, spelled in enumerate(KINDS[kind])])


def test_arithmetic_on_dynamic_sizes_is_one_graph():
    nodes = [call(name, f"torch.sym_{name}", "size", 3) for name in ("max", "min")]
    nodes += [call("float", "torch.sym_float", "size"), call("int", "torch.sym_int", "float")]
    assert_one_graph([call("size", "Tensor.size", "x", 0), *nodes, call("y2", "torch.mul", "y", "max")], dynamic=True)


def test_scopes_are_one_graph():
    nodes = [replace(call(f"n{i}", "torch.mm", "x", "y"), scopes=(scope,)) for i, scope in enumerate(SCOPES)]
    assert_one_graph([*nodes, replace(call("set", "operator.setitem", "x", 0, 1), scopes=SCOPES[::3])])


def test_no_python_operator_or_attribute_is_left_out():
    tried = {spelled[0] for kind in KINDS.values() for spelled in kind}
    assert {op for op in operator_table.spellings() if op.startswith(("operator.", "attribute."))} <= tried


def test_item_assignment_is_a_statement():
    case = case_of(INPUTS[:2], [call("set", "operator.setitem", "x", (slice(0, None), 1), Ref("y"))], ["x"])
    assert function_source(case).splitlines()[1:] == ["    x0[0:, 1] = x1", "    return [x0]"]
