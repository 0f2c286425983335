"""Calls the operators of a pattern's tree, and finds by trying what the tree leaves open: shapes, dtypes, constants."""

import inspect
import operator
from collections.abc import Sequence
from random import Random
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._inductor import pattern_matcher as pm
from torch._ops import OpOverloadPacket
from torch.utils._pytree import tree_leaves

from fuzzer.model.collectives import GROUP
from fuzzer.torch_internals.finding.registrations import parts_of
from fuzzer.torch_internals.running import operator_table
from fuzzer.torch_internals.sampling.pattern_examples import SCALES, random_tensor

TRIES_PER_CALL = 10
_ATEN_NAMES = {"truediv": "div", "concat": "cat"}
# They read memory that the case does not describe, or trust a caller inside torch to have checked their arguments.
_UNDEFINED = ("empty", "as_strided", "resize", "backward", "unsafe", "mkldnn", "cudnn", "._")
_QUANTIZING: dict[str, tuple[Any, ...]] = {"zero_point": (0, 3, -20), "quant_min": (-128,), "quant_max": (127,)}


class Parameter(NamedTuple):
    name: str
    kind: str
    is_optional: bool = False
    by_keyword: bool = False


_ANY_TENSOR = Parameter("", "Tensor")


def can_grow(pattern: Any) -> bool:
    """Whether a case may call some operator at each place of the tree."""
    return all(_callable_in(part) for part in parts_of(pattern) if isinstance(part, pm._TargetExpr))


def is_defined(function: Any) -> bool:
    return not any(word in str(operator_table.name_of(function)) for word in _UNDEFINED)


def _callable_in(pattern: Any) -> list[Any]:
    if pattern.op == "call_method":
        return list(pattern.fns)
    usable = (function for function in pattern.fns if operator_table.name_of(function) and is_defined(function))
    return [function for function in usable if not any(p.is_out for p in _schema_arguments(function))]


def _schema_arguments(function: Any) -> list[Any]:
    return list(function._schema.arguments) if hasattr(function, "_schema") else []


class Grower:
    """All tensors get one size and mostly one rank, so that most operators take them. The mutator does the rest."""

    def __init__(self, choice: Random, device: str, dtypes: list[torch.dtype]) -> None:
        self._choice, self._device, self._dtypes = choice, device, dtypes
        self._size, self._rank = choice.choice((2, 4, 4, 6, 8)), choice.choice((1, 2, 2, 2, 3, 3, 4))
        self._dtype = choice.choice(dtypes)
        self._is_quantizing = False  # between the limits of a step of quantization and its dtype
        self._bound: dict[Any, Any] = {}

    def grow(self, pattern: Any) -> list[Any]:
        """The pattern's results. Raises if no way was found."""
        roots = pattern.outputs if isinstance(pattern, pm.MultiOutputPattern) else [pattern]
        return [self._value(root, _ANY_TENSOR) for root in roots]

    def chain(self, functions: Sequence[Any]) -> list[Any]:
        """Each function is given the result of the one before it."""
        result = None
        for function in functions:
            result = self._call([function], None, {}, next(iter(tree_leaves(result)), None))
        return [result]

    def _value(self, pattern: Any, parameter: Parameter) -> Any:
        if isinstance(pattern, list | tuple):
            member = parameter._replace(kind="Tensor" if "Tensor" in parameter.kind else "int")
            return [self._value(item, member) for item in pattern]
        if not isinstance(pattern, pm.PatternExpr):
            return self._device if isinstance(pattern, torch.device) else pattern
        key = getattr(pattern, "name", None) or id(pattern)
        if key not in self._bound:
            self._bound[key] = self._made(pattern, parameter)
        return self._bound[key]

    def _made(self, pattern: Any, parameter: Parameter) -> Any:
        if isinstance(pattern, pm.ListOf):
            return [self._repeat(pattern.pattern, position) for position in range(2)]
        if isinstance(pattern, pm.RepeatedExpr):
            return [self._repeat(pattern.inner_pattern, position) for position in range(2)]
        if isinstance(pattern, pm._TargetExpr):
            return self._call(_callable_in(pattern), getattr(pattern, "args", None), getattr(pattern, "kwargs", {}))
        return self._guess(parameter)

    def _repeat(self, pattern: Any, position: int) -> Any:
        """One more match of a pattern. What has several users, such as a split, is common to all matches."""
        parts = parts_of(pattern)
        shared = {id(inner) for part in parts if getattr(part, "users", 1) != 1 for inner in parts_of(part)}
        for part in (part for part in parts if id(part) not in shared):
            self._bound.pop(getattr(part, "name", None) or id(part), None)
            if operator.getitem in getattr(part, "fns", ()) and isinstance(part.args[1], pm.PatternExpr):
                self._bound[id(part.args[1])] = position
                shared.add(id(part.args[1]))
        return self._value(pattern, _ANY_TENSOR)

    def _call(self, functions: list[Any], args: Any, kwargs: dict[str, Any], first: Any = None) -> Any:
        for part in tree_leaves([args, kwargs]):
            if isinstance(part, pm._TargetExpr):
                self._value(part, _ANY_TENSOR)
        before = dict(self._bound)
        for tries_left in reversed(range(TRIES_PER_CALL)):
            try:
                return self._attempt(self._choice.choice(functions), args, kwargs, first)
            except Exception:
                if not tries_left:
                    raise
                self._bound = dict(before)

    def _attempt(self, function: Any, args: Any, kwargs: dict[str, Any], first: Any) -> Any:
        parameters = self._parameters(function)
        if args is None:
            wanted = [p for p in parameters if not p.is_optional or self._choice.random() < 0.15]
            operands = [self._guess(p) for p in wanted if not (p.is_optional or p.by_keyword)]
            keywords = {p.name: self._guess(p) for p in wanted if p.is_optional or p.by_keyword}
            places = [i for i, operand in enumerate(operands) if isinstance(operand, Tensor)]
            if first is not None:
                operands[self._choice.choice([places[0], *places])] = first
        else:
            operands = [self._value(arg, parameters[position]) for position, arg in enumerate(args)]
            by_name = {parameter.name: parameter for parameter in parameters}
            keywords = {key: self._value(arg, by_name.get(key, Parameter(key, "int"))) for key, arg in kwargs.items()}
        result = (getattr(Tensor, function) if isinstance(function, str) else function)(*operands, **keywords)
        lacks_wait = args is None and "group_name" in (parameter.name for parameter in parameters)
        return torch.ops._c10d_functional.wait_tensor.default(result) if lacks_wait else result

    def _parameters(self, function: Any) -> list[Parameter]:
        """From the function's own schema, or else from that of an operator of the same name."""
        if function is operator.getitem:
            return [_ANY_TENSOR, Parameter("index", "int")]
        if isinstance(function, OpOverloadPacket):
            function = getattr(function, self._choice.choice(function.overloads()))
        name = function if isinstance(function, str) else function.__name__
        schemas = operator_table.schemas_of(_ATEN_NAMES.get(name, name))
        arguments = _schema_arguments(function) or self._choice.choice(schemas).arguments
        found = {p.name: Parameter(p.name, str(p.real_type), p.has_default_value(), p.kwarg_only) for p in arguments}
        if not inspect.isfunction(function) or "args" in (own := inspect.signature(function).parameters):
            return list(found.values())
        others = [parameter for parameter in found.values() if parameter.name not in own]
        return [
            (found.get(name) or (others.pop(0) if others else Parameter(name, "bool")))._replace(
                name=name, is_optional=parameter.default is not parameter.empty
            )
            for name, parameter in own.items()
        ]

    def _guess(self, parameter: Parameter) -> Any:
        name, kind, pick, size, rank = parameter.name, parameter.kind, self._choice.choice, self._size, self._rank
        if name in ("group_name", "reduce_op", "group_size"):
            given = {"group_name": GROUP, "reduce_op": pick(("sum", "sum", "avg", "max"))}
            return given.get(name) or torch.distributed.get_world_size()
        if name in _QUANTIZING and "Tensor" not in kind:
            self._is_quantizing = self._is_quantizing or name == "quant_min"
            return pick(_QUANTIZING[name])
        if name == "dtype" and self._is_quantizing:
            self._is_quantizing = False
            return torch.int8
        if "Tensor" in kind:
            if "List" in kind:
                return [self._tensor(name) for _ in range(1 if "ind" in name else pick((2, 2, 3)))]
            return pick(SCALES) if name == "other" and self._choice.random() < 0.3 else self._tensor(name)
        if "List" in kind:
            if name.startswith("dim"):
                return pick([self._choice.sample(range(rank), rank), [pick(range(rank))], [-1]])
            return pick([[size] * rank, [size] * rank, [-1, size], [size, -1], [-1], [size // 2] * 2, [size], [1], [0]])
        if "ScalarType" in kind:
            return pick([*self._dtypes, self._dtype, torch.float32 if torch.float32 in self._dtypes else self._dtype])
        fixed = {"Device": self._device, "Layout": torch.strided, "MemoryFormat": torch.contiguous_format}
        for word, value in (fixed | dict.fromkeys(("Generator", "str"))).items():
            if word in kind:
                return value
        if "bool" in kind:
            return name not in ("pin_memory", "requires_grad", "training", "inplace") and pick((False, True))
        if "int" in kind.lower():
            return pick(range(-1, rank)) if name.startswith("dim") else pick((0, 1, 1, 2, size // 2, size))
        return pick((1, 1, 0, 2, *SCALES))

    def _tensor(self, name: str) -> Tensor:
        shape = [self._size] * self._choice.choices((self._rank, 1, 2, 3), (12, 2, 2, 1))[0]
        if self._choice.random() < 0.15:
            shape[self._choice.randrange(len(shape))] = 1
        dtype = torch.int64 if "ind" in name else torch.bool if name in ("mask", "condition") else self._dtype
        return random_tensor(shape, dtype, self._device)
