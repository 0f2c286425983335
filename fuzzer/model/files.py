"""Case files: reading, checking and writing. Nothing here runs any part of a case."""

import functools
import keyword
import math
import re
from pathlib import Path
from typing import Any

import msgspec
from msgspec import NODEFAULT
from msgspec.structs import replace

from fuzzer.model import private, storage, vocabulary
from fuzzer.model.case import (
    FORMAT,
    Arg,
    Call,
    Case,
    Const,
    Fill,
    Input,
    Lambda,
    Layout,
    ListOf,
    Node,
    Number,
    Parameter,
    Ref,
    Slice,
    Stored,
    TupleOf,
    storage_sizes,
)
from fuzzer.model.collectives import MAX_RANKS
from fuzzer.model.errors import InputError, unknown
from fuzzer.model.operators import may_draw, mutates

NAME = "case.json"
MAX_NODES = 200_000
MAX_CALLS = 64
MAX_RANK = 16
MAX_TENSOR_BYTES = 8 << 30

_OPERATOR = re.compile(r"[A-Za-z_]\w*(\.[A-Za-z_]\w*){1,4}", re.ASCII)
_fields = functools.cache(msgspec.structs.fields)


def load(path: Path) -> Case:
    return from_document(storage.read_document(path, "case file", FORMAT), path)


def from_document(document: dict[str, Any], path: Path) -> Case:
    """The checked case in the decoded file. That of a finding gets its values from the finding's private part."""
    case = _converted(document, path)
    if private.lacks_values(case):
        places = [place / NAME for place in private.places_for(path.resolve().parent)]
        if not (kept := [place for place in places if place.is_file()]):
            missing = Path(*places[0].parts[-3:])
            raise InputError(f"{path}: its captured values are missing. They are in {missing}; {private.HOW_TO_GET}")
        case = private.with_values(case, as_stored(kept[0]))
    try:
        return checked(case)
    except InputError as error:
        raise InputError(f"{path}: not a valid case: {error}") from None


def as_stored(path: Path) -> Case:
    """The case in a file, unchecked, and with only the values that this file has."""
    return _converted(storage.read_document(path, "case file", FORMAT), path)


def _converted(document: dict[str, Any], path: Path) -> Case:
    try:
        return msgspec.convert({key: value for key, value in document.items() if key != "format"}, Case)
    except msgspec.ValidationError as error:
        raise InputError(f"{path}: not a valid case: {error}") from None


def to_document(value: Any) -> Any:
    """A case, or a part of one, as JSON values without the fields that have their default."""
    if isinstance(value, Stored):
        pairs = ((field, getattr(value, field.name)) for field in _fields(type(value)))
        return {f.name: to_document(v) for f, v in pairs if v != (f.default if f.default_factory is NODEFAULT else {})}
    if isinstance(value, dict):
        return {key: to_document(item) for key, item in value.items()}
    return [to_document(item) for item in value] if isinstance(value, tuple) else msgspec.to_builtins(value)


def dumps(case: Case) -> str:
    return storage.by_lines({"format": FORMAT, **to_document(case)})


def save(case: Case, path: Path) -> None:
    storage.write_text(path, dumps(case))


def checked(case: Case) -> Case:
    """`case` with canonical dtype names, or InputError if it is inconsistent or past a limit."""
    if len(case.nodes) + len(case.inputs) > MAX_NODES:
        raise InputError(f"more than the limit of {MAX_NODES:,} nodes and inputs")
    if len(case.later_calls) > MAX_CALLS:
        raise InputError(f"more than the limit of {MAX_CALLS} later calls")
    if not 0 <= case.seed < 2**63:
        raise InputError("the seed must be between 0 and 2**63")
    vocabulary.device_name(case.device)
    vocabulary.check_config(case.config)
    case = replace(
        case,
        inputs=tuple(replace(spec, dtype=vocabulary.dtype_name(spec.dtype)) for spec in case.inputs),
        nodes=tuple(node.map(_canonical_constant) for node in case.nodes),
        autocast=None if case.autocast is None else vocabulary.dtype_name(case.autocast),
    )
    if not all(values and all(map(math.isfinite, values)) for values in case.numbers):
        raise InputError("each of `numbers` needs at least one value, and all must be finite")
    if not any(spec.per_rank for spec in case.inputs) <= case.ranks <= MAX_RANKS:
        raise InputError(f"`ranks` must be at most {MAX_RANKS}, and at least 1 if an input is `per_rank`")
    _check_graph(case)
    check_inputs(case)
    return case


def check_inputs(case: Case) -> None:
    for call in range(len(case.later_calls) + 1):
        _check_inputs_of_call(case.inputs_of_call(call))


def _canonical_constant(arg: Arg) -> Arg:
    if isinstance(arg, Const) and arg.name not in vocabulary.CONSTANTS:
        return Const(vocabulary.dtype_name(arg.name))
    return arg


def _check_graph(case: Case) -> None:
    defined: set[str] = set()
    for item in case.definitions():
        if isinstance(item, Node):
            _check_node(item, defined)
            _check_parts(item, (*item.args, *item.kwargs.values()), len(case.numbers), None)
        if item.name in defined:
            raise InputError(f"{item.name!r} is defined twice")
        defined.add(item.name)
    for ref in case.outputs:
        if ref.name not in defined:
            raise InputError(f"output {ref.name!r} is not defined")
    inputs = {spec.name for spec in case.inputs}
    for layouts in case.later_calls:
        for name in layouts.keys() - inputs:
            raise InputError(f"a later call names {name!r}, which is not an input")


def _check_node(node: Node, defined: set[str]) -> None:
    if not _OPERATOR.fullmatch(node.op):
        raise InputError(f"unknown operator {node.op!r}; operators are spelled like 'torch.addmm' or 'Tensor.view'")
    for key in node.kwargs:
        if not (key.isascii() and key.isidentifier()) or keyword.iskeyword(key) or key.startswith("__"):
            raise InputError(f"node {node.name!r}: {key!r} is not a keyword argument's name")
    for scope in node.scopes:
        if scope not in vocabulary.SCOPES:
            raise unknown("scope", scope, vocabulary.SCOPES)
    for ref in node.refs():
        if ref.name not in defined:
            raise InputError(f"node {node.name!r} uses {ref.name!r}, which is not defined before it")


def _check_parts(node: Node, args: tuple[Arg, ...], numbers: int, arity: int | None) -> None:
    """`arity` is that of the lambda around `args`, if there is one."""
    for arg in args:
        match arg:
            case Number(index) if not 0 <= index < numbers:
                raise InputError(f"node {node.name!r} uses number {index}, but the case has {numbers}")
            case Parameter(index) if not 0 <= index < (arity or 0):
                raise InputError(f"node {node.name!r} uses parameter {index}, which no lambda around it has")
            case Lambda(items, own):
                if arity is not None or not 0 <= own <= MAX_RANK or not any(arg is top for top in node.args):
                    raise InputError(f"node {node.name!r}: a lambda is a positional argument, with 0 to 16 parameters")
                _check_parts(node, items, numbers, own)
            case Call(items, _, keywords):
                if arity is None or len(set(keywords)) != len(keywords) or len(keywords) > len(items):
                    raise InputError(f"node {node.name!r}: a call lies in a lambda, and has an item for each keyword")
                _check_node(arg.node, {ref.name for ref in node.refs()})
                named = arg.node.map(lambda part: Ref("") if isinstance(part, Parameter | Call) else part)
                if mutates(named) or may_draw(named):
                    raise InputError(f"node {node.name!r}: a lambda may neither update a tensor nor draw numbers")
                _check_parts(node, items, numbers, arity)
            case ListOf(items) | TupleOf(items) | Slice(items):
                _check_parts(node, items, numbers, arity)


def _check_layout(name: str, layout: Layout) -> None:
    if len(layout.shape) > MAX_RANK:
        raise InputError(f"input {name!r} has more than the limit of {MAX_RANK} dimensions")
    if len(layout.steps) != len(layout.shape):
        raise InputError(f"input {name!r} needs one stride for each dimension")
    if min((layout.offset, *layout.shape, *layout.steps)) < 0:
        raise InputError(f"input {name!r} has a negative size, stride or offset")
    if max((math.prod(layout.shape), *layout.shape, *layout.steps)) > MAX_TENSOR_BYTES:
        raise InputError(f"input {name!r} is past the limit of {MAX_TENSOR_BYTES >> 30} GiB of tensor bytes")


def _check_inputs_of_call(inputs: tuple[Input, ...]) -> None:
    owners: dict[str, Input] = {}
    for spec in inputs:
        _check_layout(spec.name, spec.layout)
        if spec.data.poison not in (None, *vocabulary.NON_FINITE):
            raise unknown("poison", str(spec.data.poison), vocabulary.NON_FINITE)
        if spec.requires_grad and not spec.dtype.startswith(("float", "bfloat", "complex")):
            raise InputError(f"input {spec.name!r} has requires_grad, which a tensor of {spec.dtype} cannot have")
        if spec.base is None:
            owners[spec.name] = spec
        elif spec.base not in owners or owners[spec.base].dtype != spec.dtype:
            raise InputError(f"the base of input {spec.name!r} must be an earlier input of its dtype with no base")
    needed = {name: size * vocabulary.ITEM_BYTES[owners[name].dtype] for name, size in storage_sizes(inputs).items()}
    if sum(needed.values()) > MAX_TENSOR_BYTES:
        raise InputError(f"the inputs are past the limit of {MAX_TENSOR_BYTES >> 30} GiB of tensor bytes")
    for name, spec in owners.items():
        if spec.data.fill is Fill.CAPTURED and len(spec.data.captured) < needed[name]:
            raise InputError(f"input {name!r} has {len(spec.data.captured)} captured bytes but needs {needed[name]}")
