"""The operators that a case may call: those that compute tensors, and none that reach outside the process."""

import contextlib
import functools
import importlib
import operator
import re
from collections.abc import Callable, Collection, Hashable, Iterator
from typing import Any

import torch
import torch.nn.attention.flex_attention
import torch.nn.functional as F
import torch.utils.checkpoint
from torch import _prims
from torch._ops import OpOverload, OpOverloadPacket

from fuzzer.model import collectives, own_operators
from fuzzer.model.case import Call, Case, Parameter, Ref
from fuzzer.model.errors import InputError, UnknownOperator, unknown
from fuzzer.model.operators import (
    ASSERTION,
    AUGMENTED,
    COLLECTIVES,
    CUSTOM,
    FLEX,
    INFIX,
    ONEDNN,
    PREFIX,
    QUANTIZED,
    is_statement,
    spelling_of,
)
from fuzzer.torch_internals.finding.code_lines import remember_source

ATTRIBUTES = ("T", "mT", "H", "mH", "real", "imag", "data", "shape", "ndim")
_PYTHON = (*INFIX, *PREFIX, *AUGMENTED, "getitem", "setitem", "abs")
_METHODS = (
    "float", "half", "bfloat16", "double", "int", "long", "short", "bool", "byte", "char", "type", "cpu", "cuda",
    "size", "numel", "dim", "stride", "item", "new_tensor",
)  # fmt: skip
_FUNCTIONS = ("tensor", "as_tensor", "sym_max", "sym_min", "sym_float", "sym_int", "numel")
_HIGHER_ORDER = (
    "torch.cond",
    "torch.while_loop",
    "torch._higher_order_ops.scan",
    "torch._higher_order_ops.map",
    "torch._higher_order_ops.invoke_quant_packed",
    "torch.utils.checkpoint.checkpoint",
    f"{FLEX}.flex_attention",
    f"{FLEX}.create_block_mask",
)
_QUANTIZING = re.compile(rf"{QUANTIZED}::.*|{ONEDNN}::q(linear|conv)_pointwise")
_FORBIDDEN = frozenset({"from_file", "save", "load", "set_", "set", "set_data", "backward", "_backward", "wait"})
_LIBRARIES_OF_TORCH = re.compile(
    r"aten|_?c10d.*|.*prims?|profiler|inductor.*|onednn|mkl.*|_?quantized.*|symm_mem|fsdp|_?dtensor|streams|export|onnx.*"
    r"|coor|debug.*|_torch.*|_inductor.*|rng.*|flex_lib|torch_attn|torch_nn|_native|bucketing|device_mesh"
)
_admitted: set[str] = set()
_before_users: list[set[str]] = []
_NAMESPACES = {
    "torch": torch,
    "Tensor": torch.Tensor,
    "torch._C._nn": torch._C._nn,
    "torch.linalg": torch.linalg,
    "torch.special": torch.special,
    "torch.fft": torch.fft,
}


@functools.cache
def _table() -> dict[str, Callable[..., Any] | None]:
    with contextlib.suppress(ImportError):  # it registers the operators of quantized graphs
        importlib.import_module("torch.ao.quantization.fx._decomposed")
    every = [schema for schema in torch._C._jit_get_all_schemas() if _gives_tensors(schema)]
    schemas = [schema for schema in every if schema.name.startswith("aten::")]
    computing = {schema.name[6:] for schema in schemas} - _FORBIDDEN
    table: dict[str, Any] = {f"operator.{name}": getattr(operator, name) for name in _PYTHON}
    for name, value in vars(F).items():
        written_there = getattr(value, "__module__", None) == F.__name__ and not name.startswith("_")
        if callable(value) and (written_there or name in computing or name == "logsigmoid"):
            table[f"F.{name}"] = value
    for space, owner in _NAMESPACES.items():
        stem = space.rpartition(".")[2]
        for name in dir(owner):
            if (name in computing or f"{stem}_{name}" in computing) and callable(getattr(owner, name)):
                table[f"{space}.{name}"] = getattr(owner, name)
    table |= {f"Tensor.{name}": getattr(torch.Tensor, name) for name in _METHODS}
    table |= {f"torch.{name}": getattr(torch, name) for name in _FUNCTIONS}
    table |= {op: operator.attrgetter(op.removeprefix("torch."))(torch) for op in _HIGHER_ORDER}
    table |= {f"attribute.{name}": operator.attrgetter(name) for name in ATTRIBUTES}
    # ATen's own entries are looked up when first used; there are thousands.
    table |= {f"aten.{name}": None for name in computing}
    table |= {f"aten.{s.name[6:]}.{s.overload_name or 'default'}": None for s in schemas if s.name[6:] in computing}
    for schema in (schema for schema in every if _QUANTIZING.fullmatch(schema.name) and _only_computes(schema)):
        packet = schema.name.replace("::", ".")
        table |= dict.fromkeys((packet, f"{packet}.{schema.overload_name or 'default'}"))
    for name in collectives.NAMES if torch.distributed.is_available() else ():
        importlib.import_module("torch.distributed._functional_collectives")  # it registers their fakes
        table |= dict.fromkeys((f"{COLLECTIVES}.{name}", f"{COLLECTIVES}.{name}.default"))
    for name in _prims.__all__:
        operator_of_prims = getattr(_prims, name, None)
        if isinstance(operator_of_prims, OpOverload) and _only_computes(operator_of_prims._schema):
            table |= dict.fromkeys((str(operator_of_prims), str(operator_of_prims.overloadpacket)))
    return table


def _gives_tensors(schema: Any) -> bool:
    """Optimizers update lists of tensors with operators that return nothing."""
    has_effect = schema.name.startswith(("aten::_foreach_", f"aten::{ASSERTION}"))
    return has_effect or any("Tensor" in str(result.type) for result in schema.returns)


def _only_computes(schema: Any) -> bool:
    return (
        not schema.is_mutable and not schema.name.endswith(("_make_token", "_sink_tokens")) and _gives_tensors(schema)
    )


@contextlib.contextmanager
def admitting(earlier_too: bool = False) -> Iterator[set[str]]:
    """Cases may call the operators that are registered inside, which is where users' files are run. Gives those."""
    _before_users.append(before := set() if earlier_too else _registered())
    admitted: set[str] = set()
    try:
        yield admitted
    finally:
        _before_users.pop()
        admitted |= {name for name in _registered() - before if not _is_torchs(name)}
        _admitted.update(admitted)


def _registered() -> set[str]:
    return {name.partition(".")[0] for name in torch._C._dispatch_get_all_op_names()}


def _is_torchs(name: str) -> bool:
    """torch registers some libraries of its own only when a module is first imported."""
    return bool(_LIBRARIES_OF_TORCH.fullmatch(name.partition("::")[0]))


def _is_admitted(name: str) -> bool:
    return name in _admitted or (bool(_before_users) and name not in _before_users[0] and not _is_torchs(name))


def spellings() -> Collection[str]:
    return _table().keys()


def resolve(op: str) -> Callable[..., Any]:
    table = _table()
    if spelling_of(op).namespace == CUSTOM:
        return _custom(op)
    if op not in table:
        raise UnknownOperator(str(unknown("operator", op, table)))
    return table[op] or operator.attrgetter(op)(torch.ops)


@functools.cache
def _define_own(name: str) -> None:
    """Triton reads a kernel's source."""
    source, file = own_operators.OWN_OPERATORS[name].source + "\n", f"{own_operators.LIBRARY}_{name}.py"
    remember_source(file, source)
    try:
        exec(compile(source, file, "exec"), {"torch": torch, "__name__": own_operators.LIBRARY})
    except ImportError as error:
        raise UnknownOperator(f"the operator {name} needs {error.name}, which is not installed") from None
    _admitted.add(f"{own_operators.LIBRARY}::{name}")


def _custom(op: str) -> OpOverload:
    name = "::".join(op.split(".")[1:3])
    if (own := name.removeprefix(f"{own_operators.LIBRARY}::")) in own_operators.OWN_OPERATORS:
        _define_own(own)
    with contextlib.suppress(AttributeError):
        if _is_admitted(name) and isinstance(found := operator.attrgetter(op)(torch), OpOverload):
            return found
    raise InputError(f"unknown operator {op!r}; give the file that defines {name} with --custom-pass or --example")


def writes_of(op: str, positions: int, keywords: Collection[str]) -> tuple[int | str, ...]:
    """What a call of a custom operator with these arguments changes."""
    parameters = _custom(op)._schema.arguments if spelling_of(op).namespace == CUSTOM else ()
    written = [(i, p.name) for i, p in enumerate(parameters) if p.alias_info is not None and p.alias_info.is_write]
    return tuple(i if i < positions else name for i, name in written if i < positions or name in keywords)


def of_method(name: str, args: tuple[Any, ...]) -> tuple[str, tuple[Any, ...]]:
    """The operator and the arguments for a call of a tensor's method. `__radd__` and its like are operators."""
    plain = {"div": "truediv", "rdiv": "rtruediv", "idiv": "itruediv"}.get(name.strip("_"), name.strip("_"))
    for stem, operands in [(plain, args), (plain.removeprefix("r"), args[::-1])] * name.endswith("__"):
        for spelled in {stem, f"{stem}_"}.intersection(_PYTHON):
            return f"operator.{spelled}", operands
    return f"Tensor.{name}", args


@functools.cache
def schemas_of(name: str) -> tuple[Any, ...]:
    """Those of ATen's overloads of this name that a case may call, but for the ones with an `out`."""
    found = (schema for schema in torch._C._jit_get_schemas_for_operator(f"aten::{name}") if f"aten.{name}" in _table())
    return tuple(s for s in found if "Tensor" in str(s) and not any(p.is_out for p in s.arguments))


def optional_parameters(name: str) -> tuple[tuple[str, str], ...]:
    parameters = (parameter for schema in schemas_of(name) for parameter in schema.arguments)
    return tuple(dict.fromkeys((p.name, str(p.real_type)) for p in parameters if p.has_default_value()))


@functools.cache
def _names() -> dict[Any, str]:
    # The first spelling wins, and `torch.` is preferred to `F.` for a function that both export.
    ranked = sorted(_table().items(), key=lambda item: item[0].count(".") * 2 + item[0].startswith("F."), reverse=True)
    return {function: op for op, function in ranked if function and not op.startswith("Tensor.")}


def name_of(function: Any) -> str | None:
    """The name under which a case calls `function`, if it may."""
    function = getattr(function, "_opoverload", function)
    if not isinstance(function, OpOverload | OpOverloadPacket):
        return _names().get(function) if isinstance(function, Hashable) else None
    if str(function) in _table():
        return str(function)
    if isinstance(function, OpOverloadPacket):
        overloads = function.overloads()
        return name_of(getattr(function, overloads[0])) if len(overloads) == 1 else None
    return f"{CUSTOM}.{function}" if _is_admitted(function._schema.name) else None


def check_operators(case: Case) -> None:
    inner = (part.node for node in case.nodes for part in node.parts() if isinstance(part, Call))
    for node in (*case.nodes, *inner):
        resolve(node.op)
        if (writes := writes_of(node.op, len(node.args), node.kwargs)) != node.writes:
            raise InputError(f"node {node.name!r}: by the schema of {node.op}, `writes` must be {list(writes)}")
        on_tensor = spelling_of(node.op).namespace in ("Tensor", "attribute") or is_statement(node)
        if on_tensor and not (node.args and isinstance(node.args[0], Ref | Call | Parameter)):
            raise InputError(f"node {node.name!r}: the first argument of {node.op} must be a tensor")
