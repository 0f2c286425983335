"""The unusual things that a case can have. Those that survive minimization tell one fault of a pass from another.

Each trait comes with the edit that takes it away, which the minimizer and the duplicate check both use.
"""

import functools
from collections.abc import Callable, Iterable

from msgspec.structs import replace

from fuzzer.model import collectives, edits
from fuzzer.model.case import Arg, Case, Const, Data, Fill, Input, Node, Ref
from fuzzer.model.joins import JOIN_EDITS
from fuzzer.model.operators import is_custom, mutates, name_of
from fuzzer.model.vocabulary import FLOATS, HALVES

Edit = Callable[[Case], Case]
# The leading parameters of operators that the generator may spell by keyword.
_PARAMETERS = {
    "linear": ("input", "weight", "bias"),
    "layer_norm": ("input", "normalized_shape", "weight", "bias"),
    "split": ("tensor", "split_size_or_sections"),
    **dict.fromkeys(("cat", "concat", "stack"), ("tensors",)),
    **dict.fromkeys(("mm", "bmm"), ("input", "mat2")),
}
_FUNCTIONAL = {"operator.iadd": "operator.add", "operator.isub": "operator.sub", "operator.imul": "operator.mul"}
_ONLY_ATEN_HAS_A_TWIN = (
    "copy_", "fill_", "zero_", "uniform_", "normal_", "exponential_", "cauchy_", "geometric_", "log_normal_", "random_",
)  # fmt: skip

MIXED, IN_PLACE, NON_FINITE = "mixed dtypes", "in-place", "non-finite data"
STRIDED, OFFSET = "strided input", "storage offset"


def without_keyword(key: str, node: Node) -> Node:
    return replace(node, kwargs={name: arg for name, arg in node.kwargs.items() if name != key})


def leading_parameters(node: Node) -> tuple[str, ...]:
    return _PARAMETERS.get(name_of(node), ("input", "other"))


def _positional(node: Node) -> Node:
    for name in leading_parameters(node)[len(node.args) :]:
        if name not in node.kwargs:
            break
        node = replace(without_keyword(name, node), args=(*node.args, node.kwargs[name]))
    return node


def _dim_for_axis(node: Node) -> Node:
    return replace(node, kwargs={"dim" if key == "axis" else key: arg for key, arg in node.kwargs.items()})


def _out_of_place(node: Node) -> Node:
    if not mutates(node) or node.op.startswith("aten.") or is_custom(node):
        return node
    if name_of(node) in _ONLY_ATEN_HAS_A_TWIN:
        return replace(node, op=f"aten.{name_of(node).removesuffix('_')}")
    if "inplace" in node.kwargs:
        return without_keyword("inplace", node)
    return replace(node, op=_FUNCTIONAL.get(node.op, node.op if node.op.endswith("__") else node.op.removesuffix("_")))


def updates_as_results(case: Case) -> Case:
    """Each update in place as an ordinary call, whose result is used where the updated tensor was."""
    latest: dict[Ref, Ref] = {}
    nodes = []
    for node in case.nodes:
        plain = _out_of_place(node)
        nodes.append(plain.map(lambda arg: latest.get(arg, arg) if isinstance(arg, Ref) else arg))
        if plain != node and node.args and isinstance(node.args[0], Ref):
            latest[node.args[0]] = Ref(node.name)
    outputs = tuple(latest.get(ref, ref) for ref in case.outputs) or tuple(latest.values())
    return replace(case, nodes=tuple(nodes), outputs=outputs)


def _is_index(spec: Input) -> bool:
    return spec.dtype not in FLOATS and (spec.data.fill in (Fill.INDEX, Fill.CAPTURED) or spec.dtype == "bool")


def with_recipe(spec: Input) -> Input:
    """With drawn data in place of captured data, which fits only one layout."""
    if spec.data.fill is not Fill.CAPTURED:
        return spec
    return replace(spec, data=Data(poison=spec.data.poison) if spec.dtype in FLOATS else Data(Fill.INDEX, 2.0))


def retyped(spec: Input, dtype: str) -> Input:
    if _is_index(spec) or spec.dtype == dtype:
        return spec
    return replace(spec, dtype=dtype, data=Data() if spec.data.fill is Fill.CAPTURED else spec.data)


def in_one_dtype(case: Case, dtype: str = "float32") -> Case:
    def constant(arg: Arg) -> Arg:
        return Const(dtype) if isinstance(arg, Const) and arg.name in FLOATS else arg

    return edits.with_nodes(edits.with_inputs(case, lambda spec: retyped(spec, dtype)), lambda node: node.map(constant))


def dtypes_of(case: Case) -> set[str]:
    arguments = (arg for node in case.nodes for arg in (*node.args, *node.kwargs.values()))
    casts = {arg.name for arg in arguments if isinstance(arg, Const) and arg.name in FLOATS}
    return casts | {spec.dtype for spec in case.inputs if not _is_index(spec)}


def _if_dtypes(present: Callable[[set[str]], object]) -> Edit:
    return lambda case: in_one_dtype(case) if present(dtypes_of(case)) else case


def _without_training(case: Case) -> Case:
    if not case.training:
        return case
    return edits.with_inputs(replace(case, training=False), lambda spec: replace(spec, requires_grad=False))


def _static(case: Case) -> Case:
    return edits.with_inputs(replace(case, dynamic=False), lambda spec: replace(spec, dynamic_dims=()))


def _not_empty(case: Case) -> Case:
    return edits.with_layouts(case, lambda layout: edits.reshaped(layout, tuple(size or 2 for size in layout.shape)))


NODE_EDITS: dict[str, Callable[[Node], Node]] = {
    **{key: functools.partial(without_keyword, key) for key in ("alpha", "beta", "rounding_mode")},
    "keyword operands": _positional,
    "axis": _dim_for_axis,
    IN_PLACE: _out_of_place,
}
INPUT_EDITS: dict[str, Callable[[Input], Input]] = {
    NON_FINITE: lambda spec: replace(spec, data=replace(spec.data, poison=None)),
    "shared storage": lambda spec: replace(spec, base=None),
}
EDITS: dict[str, Edit] = {
    "later call": lambda case: replace(case, later_calls=()),
    "dynamic shapes": _static,
    "number argument": edits.with_fixed_numbers,
    "several ranks": collectives.on_one_rank,
    "training": _without_training,
    "autocast": lambda case: replace(case, autocast=None),
    "tf32": lambda case: replace(case, tf32=False),
    **{name: functools.partial(edits.with_inputs, change=edit) for name, edit in INPUT_EDITS.items()},
    OFFSET: lambda case: edits.with_layouts(case, lambda layout: replace(layout, offset=0)),
    STRIDED: lambda case: edits.with_layouts(case, lambda layout: replace(layout, strides=None)),
    "empty tensor": _not_empty,
    **{name: functools.partial(edits.with_nodes, change=edit) for name, edit in NODE_EDITS.items()},
    MIXED: _if_dtypes(lambda dtypes: len(dtypes) > 1),
    "half precision": _if_dtypes(lambda dtypes: dtypes.intersection(HALVES)),
    "float64": _if_dtypes(lambda dtypes: "float64" in dtypes),
    "integers": _if_dtypes(lambda dtypes: dtypes.difference(FLOATS)),
}
ALL = EDITS | JOIN_EDITS
_OF_DTYPE = frozenset({"half precision", "float64", "integers"})


def has(case: Case, trait: str) -> bool:
    return trait in ALL and ALL[trait](case) != case


def telling(found: Iterable[str]) -> set[str]:
    """Which dtypes are mixed is left out: it varies between cases of one fault."""
    found = set(found)
    return found - _OF_DTYPE if MIXED in found else found


def traits_of(case: Case) -> tuple[str, ...]:
    return tuple(sorted(telling(name for name in EDITS if has(case, name))))


def conditions_of(case: Case) -> tuple[str, ...]:
    """Its traits, and those of its joins, which no id holds."""
    return (*traits_of(case), *(name for name in JOIN_EDITS if has(case, name)))


def without(case: Case, trait: str) -> Case:
    return edits.pruned(ALL[trait](case))
