"""The lists in `operators` against the installed torch: its schemas, its signatures, and what eager does."""

import inspect

import pytest
import torch
import torch.nn.functional as F

from fuzzer.model import operators
from fuzzer.model.case import Data, Fill, Node, Ref
from fuzzer.torch_internals.running import operator_table, program
from tests.cases import call, case_of, tensor

# Fused optimizers and loss scaling, whose `out` overloads only functionalization calls.
OPTIMIZERS = ("_fused_sgd", "_fused_ada", "_amp_")


def aten_schemas():
    for schema in torch._C._jit_get_all_schemas():
        op = f"{schema.name.replace('::', '.')}.{schema.overload_name or 'default'}"
        if op in operator_table.spellings() and schema.arguments and str(schema.arguments[0].type) == "Tensor":
            yield op, schema


@pytest.mark.parametrize(
    ("op", "name"),
    [
        ("torch.sin", "sin"),
        ("Tensor.sin", "sin"),
        ("aten.sin", "sin"),
        ("aten.sin.default", "sin"),
        ("aten.convolution.default", "convolution"),
        ("aten.add_.Tensor", "add_"),
        ("operator.truediv", "truediv"),
        ("torch._C._nn.linear", "linear"),
    ],
)
def test_the_name_is_the_same_in_every_spelling(op, name):
    assert operators.name_of(Node("y", op)) == name


@pytest.mark.parametrize("by_keyword", [False, True])
def test_what_a_schema_says_is_written_is_seen_and_nothing_else(by_keyword):
    checked = 0
    for op, schema in aten_schemas():
        given = {a.name: Ref(a.name) if "Tensor" in str(a.type) else True for a in schema.arguments}
        leading = [a.name for a in schema.arguments if not (a.kwarg_only or by_keyword)]
        node = Node("y", op, tuple(map(given.pop, leading)), given)
        declared = {Ref(a.name) for a in schema.arguments if a.alias_info and a.alias_info.is_write}
        seen, name = set(operators.written_by(node)), operators.name_of(node)
        assert declared <= seen or name.startswith(OPTIMIZERS), schema
        undeclared = {ref.name for ref in seen - declared} - {"running_mean", "running_var"}
        assert not undeclared or "backward" in name or name.startswith("_"), schema
        checked += bool(declared)
    assert checked > 1000


def test_every_inplace_flag_is_seen_in_its_position():
    flagged = {
        name: f for name, f in vars(F).items() if inspect.isfunction(f) and f"F.{name}" in operator_table.spellings()
    }
    flagged = {name: list(inspect.signature(f).parameters) for name, f in flagged.items()}
    flagged = {name: parameters.index("inplace") for name, parameters in flagged.items() if "inplace" in parameters}
    assert len(flagged) > 10
    for name, position in flagged.items():
        before = ("x", *[0.5] * (position - 1))
        assert operators.written_by(call("y", f"F.{name}", *before, True)) == (Ref("x"),), name
        assert operators.mutates(call("y", f"F.{name}", "x", inplace=True)), name
        assert not operators.mutates(call("y", f"F.{name}", *before, False)), name


INPUTS = (
    *(tensor(name, 4, 3, 2, data=Data(Fill.POSITIVE)) for name in "xy"),
    *(tensor(name, 3, data=Data(Fill.POSITIVE)) for name in ("mean", "var")),
    *(tensor(name, 8, dtype="int64", data=Data(Fill.POSITIVE)) for name in "ij"),
    tensor("table", 4, 3),
    tensor("bags", 2, 2, dtype="int64", data=Data(Fill.INDEX, 4)),
)
STATS = (None, None, "mean", "var")
CALLS = [
    call("r", "F.batch_norm", "x", "mean", "var"),
    call("r", "F.batch_norm", "x", "mean", "var", training=True),
    call("r", "F.batch_norm", "x", "mean", "var", None, None, True),
    call("r", "F.batch_norm", "x", None, None, training=True),
    call("r", "F.instance_norm", "x", "mean", "var"),
    call("r", "F.instance_norm", "x", "mean", "var", use_input_stats=False),
    call("r", "F.instance_norm", "x"),
    *(
        call("r", op, "x", *STATS, on, 0.1, 1e-5, *rest)
        for on in (True, False)
        for op, rest in (
            ("torch.batch_norm", [False]),
            ("torch.instance_norm", [False]),
            ("aten._batch_norm_impl_index.default", [False]),
            ("aten.native_batch_norm.default", []),
            ("aten._native_batch_norm_legit", []),
        )
    ),
    call("r", "torch.batch_norm_update_stats", "x", "mean", "var", 0.1),
    call("r", "F.embedding", "i", "table"),
    call("r", "F.embedding", "i", "table", max_norm=0.1),
    call("r", "F.embedding", "i", "table", None, 0.0),
    call("r", "F.embedding_bag", "bags", "table", max_norm=0.1),
    call("r", "F.threshold", "x", 9.0, 0.0, True),
    call("r", "torch.add", "x", "x", out=Ref("y")),
    call("r", "torch.add", "x", "x", out=None),
    call("r", "torch.neg_", input=Ref("x")),
    call("r", "aten.clamp.Tensor", "x", min=Ref("y")),
    call("r", "operator.setitem", "x", 0, 7.0),
    *(call("r", op, "i", "j") for op in ("operator.and_", "operator.or_", "Tensor.__and__", "aten.__xor__.Tensor")),
    *(call("r", op, "i", "j") for op in ("operator.ixor", "operator.ilshift", "Tensor.__ixor__", "Tensor.add_")),
    *(call("r", op, "table") for op in ("attribute.T", "attribute.data", "Tensor.flatten", "aten.t.default")),
    call("r", "Tensor.unfold", "x", 0, 2, 1),
    call("r", "F.unfold", "x", 2),
    *(
        call("r", "operator.getitem", "x", index)
        for index in (0, (..., slice(1), None), "i", [0, 1], (0, (0, 1)), True)
    ),
]


@pytest.mark.parametrize("node", CALLS, ids=lambda node: node.op)
def test_writes_and_views_are_those_of_eager(node):
    case = case_of(INPUTS, [node])
    make = program.input_maker(case)
    after = make()
    (result,) = program.function_of(case)(*after)
    changed = {Ref(spec.name) for spec, old, new in zip(INPUTS, make(), after, strict=True) if not old.equal(new)}
    assert set(operators.written_by(node)) == changed
    if not changed and isinstance(result, torch.Tensor):
        storages = {given.untyped_storage().data_ptr() for given in after}
        assert operators.is_view(node) == (result.untyped_storage().data_ptr() in storages)


def test_views_are_those_of_the_schemas():
    aliasing, seen = set(), set()
    for op, schema in aten_schemas():
        node, first = Node("y", op), schema.arguments[0].alias_info
        if first and not first.is_write:
            aliasing.add(operators.name_of(node))
        if operators.is_view(node):
            seen.add(operators.name_of(node))
    assert seen <= aliasing
    conversions = {
        "to",
        "cpu",
        "cuda",
        "as_tensor",
        "pin_memory",
        "positive",
        "resolve_conj",
        "resolve_neg",
        "lift_fresh",
    }
    sparse = {"coalesce", "values", "indices", "row_indices", "col_indices", "crow_indices", "ccol_indices"}
    others = {"slice_inverse", "rename", "refine_names", "align_to"}
    assert {name for name in aliasing - seen if not name.startswith("_")} <= {*conversions, *sparse, *others}
