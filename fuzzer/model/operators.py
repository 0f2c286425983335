"""What is known of an operator, however a node spells it: its name, what it writes, and whether it is a view.

The parent process never imports torch, so what the naming conventions do not tell is listed here.
tests/model/test_operators.py checks each list against the installed torch's schemas and against eager.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple

from fuzzer.model.case import Arg, Case, ListOf, Node, Ref, TupleOf, refs_in

CUSTOM, QUANTIZED, ONEDNN, COLLECTIVES = "ops", "quantized_decomposed", "onednn", "_c10d_functional"
# Libraries of torch's own, whose operators are spelled `library.name.overload`.
LIBRARIES = ("aten", "prims", QUANTIZED, ONEDNN, COLLECTIVES)
FLEX = "torch.nn.attention.flex_attention"
ASSERTION = "_assert_tensor_metadata"  # torch.export puts one before each cast
_DRAWING = re.compile(
    r"^rand|dropout|attention|bernoulli|normal_?$|normal_f|uniform|exponential|geometric|cauchy|poisson|nomial|rrelu"
    r"|gumbel|_standard_gamma|dirichlet|fractional|lstm|gru|rnn"
)

INFIX = {
    "add": "+", "sub": "-", "mul": "*", "truediv": "/", "floordiv": "//", "mod": "%", "pow": "**", "matmul": "@",
    "and_": "&", "or_": "|", "xor": "^", "lshift": "<<", "rshift": ">>",
    "lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!=",
}  # fmt: skip
PREFIX = {"neg": "-", "pos": "+", "invert": "~"}
AUGMENTED = {
    "iadd": "+=", "isub": "-=", "imul": "*=", "itruediv": "/=", "ifloordiv": "//=", "imod": "%=", "ipow": "**=",
    "iand": "&=", "ior": "|=", "ixor": "^=", "ilshift": "<<=", "irshift": ">>=",
}  # fmt: skip


class Spelling(NamedTuple):
    """`namespace` is `torch`, `Tensor`, `F`, `operator`, `attribute`, one of LIBRARIES, `ops` or a module.

    A custom operator is spelled `ops.library.name.overload`.
    """

    namespace: str
    name: str
    overload: str = ""


class _Parameter(NamedTuple):
    position: int
    keyword: str
    default: Arg = None


class _SideEffect(NamedTuple):
    """Arguments that are written although the name does not say so: always, or if `switch` is given and not off."""

    targets: tuple[_Parameter, ...]
    switch: _Parameter | None = None


def _at(start: int, *keywords: str) -> tuple[_Parameter, ...]:
    return tuple(_Parameter(position, keyword) for position, keyword in enumerate(keywords, start))


_RUNNING = ("running_mean", "running_var")
# By name, with the positions of ATen's schema. The schemas of those with a switch do not admit to the write.
_SIDE_EFFECTS = {
    **dict.fromkeys(
        ("batch_norm", "native_batch_norm", "_native_batch_norm_legit", "_batch_norm_impl_index", "cudnn_batch_norm",
         "miopen_batch_norm"),
        _SideEffect(_at(3, *_RUNNING), _Parameter(5, "training")),
    ),
    "instance_norm": _SideEffect(_at(3, *_RUNNING), _Parameter(5, "use_input_stats")),
    "batch_norm_update_stats": _SideEffect(_at(1, *_RUNNING)),
    **dict.fromkeys(
        ("_batch_norm_with_update", "batch_norm_gather_stats", "batch_norm_gather_stats_with_counts"),
        _SideEffect(_at(3, *_RUNNING)),
    ),
    **dict.fromkeys(("rrelu_with_noise", "rrelu_with_noise_"), _SideEffect(_at(1, "noise"))),
    **dict.fromkeys(
        ("fused_moving_avg_obs_fake_quant", "_fused_moving_avg_obs_fq_helper"),
        _SideEffect(_at(3, "running_min", "running_max", "scale", "zero_point")),
    ),
    "_amp_update_scale_": _SideEffect(_at(1, "growth_tracker")),
    **dict.fromkeys(
        ("fbgemm_linear_fp16_weight", "fbgemm_linear_fp16_weight_fp32_activation"), _SideEffect(_at(3, "output"))
    ),
}  # fmt: skip
_INPLACE_FLAG_POSITIONS = {
    1: ("relu", "relu6", "selu", "silu", "mish", "hardsigmoid", "hardswish"),
    2: ("elu", "celu", "leaky_relu"),
    3: ("threshold", "hardtanh", "dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout",
        "feature_alpha_dropout"),
    4: ("rrelu",),
}  # fmt: skip
# The wrappers in torch.nn.functional have parameters of their own.
_FUNCTIONAL_SIDE_EFFECTS = {
    "batch_norm": _SideEffect(_at(1, *_RUNNING), _Parameter(5, "training")),
    "instance_norm": _SideEffect(_at(1, *_RUNNING), _Parameter(5, "use_input_stats", default=True)),
    "embedding": _SideEffect(_at(1, "weight"), _Parameter(3, "max_norm")),
    "embedding_bag": _SideEffect(_at(1, "weight"), _Parameter(3, "max_norm")),
    **{
        name: _SideEffect(_at(0, "input"), _Parameter(position, "inplace"))
        for position, names in _INPLACE_FLAG_POSITIONS.items()
        for name in names
    },
}
# What ATen's overloads call their `out`. Backward and private operators that only read one count as writing it.
_RESULT_KEYWORDS = frozenset({
    *(f"out{i}" for i in range(7)), "output", "result", "grad_input", "grad_weight", "grad_bias", "save_mean",
    "save_invstd", "reserve", "total_weight", "is_target", "buffer", "hist", "bin_edges", "max_values", "min_indices",
    "mantissa", "inverse", "info", "solution", "residuals", "rank", "singular_values", "eigenvalues", "eigenvectors",
    "eigvals", "eigvecs", "sign", "logabsdet", "Vh", *"HLMPQRSUVX",
})  # fmt: skip
# The same, for keywords that name an operand elsewhere.
_OWN_RESULT_KEYWORDS = {
    **dict.fromkeys(
        ("cummax", "cummin", "kthvalue", "median", "nanmedian", "mode", "sort", "topk"), ("values", "indices")
    ),
    **dict.fromkeys(
        ("adaptive_max_pool2d", "adaptive_max_pool3d", "fractional_max_pool2d", "fractional_max_pool3d",
         "max_pool2d_with_indices", "max_pool3d_with_indices"),
        ("indices",),
    ),
    **dict.fromkeys(("max", "min", "aminmax"), ("max", "min")),
    **dict.fromkeys(
        ("_linalg_det", "_linalg_slogdet", "_linalg_solve_ex", "linalg_lu_factor", "linalg_lu_factor_ex",
         "linalg_ldl_factor", "linalg_ldl_factor_ex"),
        ("LU", "LD", "pivots"),
    ),
    "frexp": ("exponent",),
    "geqrf": ("a", "tau"),
}  # fmt: skip
_VIEWS = frozenset({
    "adjoint", "alias", "as_strided", "broadcast_to", "chunk", "conj", "detach", "diagonal", "dsplit", "expand",
    "expand_as", "hsplit", "imag", "linalg_diagonal", "mH", "mT", "matrix_H", "moveaxis", "movedim", "narrow",
    "numpy_T", "permute", "real", "select", "slice", "split", "split_with_sizes", "squeeze", "swapaxes", "swapdims",
    "t", "tensor_split", "transpose", "unbind", "unflatten", "unfold", "unsqueeze", "view", "view_as",
    "view_as_complex", "view_as_real", "vsplit", "view_of", "view_of_dtype", "broadcast_in_dim", "collapse_view",
    "split_dim",
})  # fmt: skip
READING_DATA = ("item", "nonzero")  # they give the compiler a number or a size of which it has no example
LOOKUP, INDEXED_WRITE = "any lookup", "any indexed write"
_LOOKUPS = ("index", "index_select", "gather", "take", "take_along_dim", "embedding")
_INDEXED_WRITES = re.compile(r"index_(put|add|copy|fill)|put|scatter(_add|_reduce)?")
_VIEWING_ATTRIBUTES = ("T", "H", "data")
# Views if the operand's strides allow it, and copies otherwise.
COPYING_AT_NEED = frozenset({"reshape", "reshape_as", "flatten", "ravel", "contiguous"})


def spelling_of(op: str) -> Spelling:
    if op.partition(".")[0] in LIBRARIES and "." in op:
        return Spelling(*op.split(".", 2))
    if op.startswith(f"{CUSTOM}.") and op.count(".") > 1:
        return Spelling(CUSTOM, *op.split(".", 3)[2:])
    namespace, _, name = op.rpartition(".")
    return Spelling(namespace, name)


def name_of(node: Node) -> str:
    """`sin` for `torch.sin`, `Tensor.sin` and `aten.sin.default`. The ids of findings are made from these names."""
    return spelling_of(node.op).name


def is_custom(node: Node) -> bool:
    return spelling_of(node.op).namespace == CUSTOM


def may_draw(node: Node) -> bool:
    """Whether its name is that of an operator which takes random numbers, always or with some arguments."""
    return bool(_DRAWING.search(name_of(node)))


def draws_alike(case: Case) -> bool:
    """Whether the compiled function has to draw eager's random numbers. Dropout fills its mask in another order."""
    by_layout = any(word in name_of(node) for node in case.nodes for word in ("dropout", "_like", "attention"))
    return bool(case.config.get("fallback_random")) and not by_layout


def has_effect(node: Node) -> bool:
    """Whether it belongs to the program even if nothing uses its result."""
    return mutates(node) or name_of(node) == ASSERTION


def is_statement(node: Node) -> bool:
    """Whether Python spells it as a statement, which has no value: `x[i] = v`."""
    return node.op == "operator.setitem" and len(node.args) == 3 and not node.kwargs


def stand_in(name: str, operand: Ref) -> Node:
    """The plainest call that rounds, for a place where a fault needs some computation but no particular one."""
    return Node(name, "operator.mul", (operand, 3))


def is_stand_in(node: Node) -> bool:
    return bool(node.args) and isinstance(node.args[0], Ref) and node == stand_in(node.name, node.args[0])


def mutates(node: Node) -> bool:
    return bool(written_by(node))


def written_by(node: Node) -> tuple[Ref, ...]:
    """The arguments whose data, shape or strides the call may change."""
    return tuple(dict.fromkeys(refs_in(list(_written(node)))))


def _written(node: Node) -> Iterator[Arg]:
    namespace, name, _ = spelling_of(node.op)
    if namespace == CUSTOM:
        given = dict[int | str, Arg](enumerate(node.args)) | node.kwargs
        yield from map(given.get, node.writes)
        return
    if _updates_first(namespace, name):
        yield _first(node)
    effect = (_FUNCTIONAL_SIDE_EFFECTS if namespace == "F" else _SIDE_EFFECTS).get(name)
    if effect and (effect.switch is None or _is_on(_given(node, effect.switch))):
        yield from (_given(node, target) for target in effect.targets)
    for keyword, arg in node.kwargs.items():
        of_aten = keyword in _RESULT_KEYWORDS or keyword in _OWN_RESULT_KEYWORDS.get(name, ())
        if keyword == "out" or (namespace == "aten" and of_aten):
            yield arg


def _updates_first(namespace: str, name: str) -> bool:
    if namespace == "operator" or name.endswith("__"):
        return name.strip("_") in (*AUGMENTED, "setitem")
    return name.endswith(("_", "_inplace"))


def _is_on(switch: Arg) -> bool:
    return switch is not None and switch is not False  # a max_norm of 0 is on


def _given(node: Node, parameter: _Parameter) -> Arg:
    if parameter.position < len(node.args):
        return node.args[parameter.position]
    return node.kwargs.get(parameter.keyword, parameter.default)


def _first(node: Node) -> Arg:
    keywords = ("self", "input", "tensor", "weight", "out")
    return next(iter(node.args), None) or next((node.kwargs[key] for key in keywords if key in node.kwargs), None)


def is_view(node: Node) -> bool:
    """Whether the result shares its first operand's storage, as those in COPYING_AT_NEED do where they can."""
    namespace, name, _ = spelling_of(node.op)
    if node.op == "operator.getitem":
        return not any(map(_gathers, node.args[1:]))
    if namespace == "attribute" and name in _VIEWING_ATTRIBUTES:
        return True
    return namespace not in ("F", CUSTOM) and (name in _VIEWS or name in COPYING_AT_NEED)  # F.unfold is im2col


def access_of(node: Node) -> str | None:
    """How it reads or writes at the positions that a tensor holds, if it does."""
    name = name_of(node).removesuffix("_")
    if name in ("getitem", "setitem"):
        return (LOOKUP if name == "getitem" else INDEXED_WRITE) if any(map(_gathers, node.args[1:2])) else None
    return LOOKUP if name in _LOOKUPS else INDEXED_WRITE if _INDEXED_WRITES.fullmatch(name) else None


def _gathers(index: Arg) -> bool:
    """Whether indexing with this copies. A reference counts as a tensor, unless it is a slice's bound."""
    if isinstance(index, TupleOf):
        return any(isinstance(item, TupleOf) or _gathers(item) for item in index.items)
    return isinstance(index, Ref | ListOf | bool)
