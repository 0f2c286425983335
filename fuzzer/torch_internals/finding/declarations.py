"""What a pass tells of the graphs that it wants, found by following its code and the objects that it holds."""

import contextlib
import dis
import functools
import inspect
import itertools
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch._inductor.lowering import lowerings
from torch._inductor.pattern_matcher import PatternMatcherPass
from torch._library.custom_ops import OPDEFS
from torch._ops import OpOverload, OpOverloadPacket

from fuzzer.model.passes import CustomPass
from fuzzer.torch_internals.finding import registry
from fuzzer.torch_internals.finding.code_lines import is_ours, unwrapped
from fuzzer.torch_internals.hooking import custom
from fuzzer.torch_internals.running import operator_table

SMALLEST, LARGEST = 3, 1 << 20
MAX_OBJECTS = 50_000
_OWNERS = {"aten": torch.ops.aten, "prims": torch.ops.prims, "torch": torch, "F": torch.nn.functional}
# Users' passes recognize nodes with torch's helpers. The operators that one names count, though not what it calls.
_HELPERS = "torch._inductor.fx_passes"
# Where partials, methods, custom operators and Triton's kernels keep their functions.
_HOLDERS = ("func", "args", "keywords", "__func__", "__self__", "__wrapped__", "_init_fn", "fn", "fget")


@dataclass
class Declarations:
    """`entries` are the pass's patterns, by name. `operators` and `numbers` are those that its code names."""

    entries: dict[str, list[Any]] = field(default_factory=dict)
    operators: dict[Any, None] = field(default_factory=dict)
    numbers: set[int] = field(default_factory=set)

    def add_entry(self, name: str, entry: Any) -> None:
        if all(entry is not known for known in self.entries.setdefault(name, [])):
            self.entries[name].append(entry)


@functools.cache
def of_torch(name: str) -> Declarations:
    registry.load_patterns()
    found, declared = registry.registry(), Declarations()
    for rewrite, entry, _ in found.entries():
        if rewrite.name == name:
            declared.add_entry(rewrite.pattern, entry)
    roots = [part for entries in declared.entries.values() for entry in entries for part in functions_of(entry)]
    roots += [found.functions[name].function] if name in found.functions else [registry.fusions().get(name)]
    _Walk(declared, {getattr(root, "__module__", "") for root in roots}.__contains__).follow(roots)
    return declared


def code_behind(groups: Iterable[list[Any]], follows: Callable[[str], bool]) -> Iterator[set[types.CodeType]]:
    """For each group of objects their code, and that of all which they name in the modules that it `follows`."""
    walk = _Walk(Declarations(), follows)
    return (set(filter(inspect.iscode, walk.follow(roots))) for roots in groups)


@functools.cache
def of_custom(custom_pass: CustomPass) -> Declarations:
    function, declared = custom.load(custom_pass), Declarations()
    entries, used = list(registry.registry().entries()), custom.tried_once(custom_pass).matchers
    lent = [entry for _, entry, _ in entries if registry.owner_of(entry) == custom_pass.name]
    for entry in lent:
        declared.add_entry(registry.pattern_name(entry), entry)
    roots = [part for entry in lent for part in functions_of(entry)]
    only_added_to = {matcher for _, _, matcher in entries}.difference(used)
    _Walk(declared, None, only_added_to).follow([function, *used, *roots])
    return declared


def functions_of(entry: Any) -> list[Any]:
    return [*(registry.function_of(entry, role) for role in ("search_fn", "replace_fn")), registry.guard_of(entry)]


class _Walk:
    """Follows the code of the `modules` that pass a test or, without one, all that is neither torch's nor Python's.

    It does not look into the objects that are `closed`.
    """

    def __init__(
        self, declared: Declarations, modules: Callable[[str], bool] | None, closed: Iterable[Any] = ()
    ) -> None:
        self._declared, self._modules = declared, modules
        # It holds each object, whose id is then no other's.
        self._known: dict[int, tuple[Any, list[Any]]] = {id(item): (item, []) for item in closed}

    def follow(self, roots: list[Any]) -> list[Any]:
        """All that is reached."""
        seen: dict[int, Any] = {}
        waiting = list(roots)
        for item in itertools.islice(waiting, MAX_OBJECTS):
            if id(item) not in seen:
                seen[id(item)] = item
                if id(item) not in self._known:
                    self._known[id(item)] = item, [part for part in self._parts(item) if part is not None]
                waiting += self._known[id(item)][1]
        return list(seen.values())

    def _is_followed(self, definition: Any) -> bool:
        module = str(getattr(definition, "__module__", ""))
        if self._modules is not None:
            return self._modules(module)
        file = getattr(sys.modules.get(module), "__file__", None) or ""
        foreign = ("torch", "triton", "numpy", "sympy", *sys.stdlib_module_names)
        return module.partition(".")[0] not in foreign and not is_ours(file)

    def _parts(self, item: Any) -> Iterator[Any]:
        if type(item) is int and SMALLEST <= item <= LARGEST:
            self._declared.numbers.add(item)
        elif isinstance(item, OpOverload | OpOverloadPacket):
            self._note(item)
            yield OPDEFS.get("::".join(str(item).split(".")[:2]))
        elif isinstance(item, PatternMatcherPass):
            for entry in itertools.chain(*item.patterns.values()) if self._modules is None else ():
                self._declared.add_entry(registry.pattern_name(entry), entry)
                yield from functions_of(entry)
        elif item is lowerings:  # a pattern that looks one up would seem to run them all
            return
        elif isinstance(item, dict | list | tuple | set | frozenset):
            members = [*item, *item.values()] if isinstance(item, dict) else item
            yield from sorted(members, key=str) if isinstance(item, set | frozenset) else members
        elif inspect.isfunction(item) and self._is_followed(item := unwrapped(item)) and inspect.isfunction(item):
            for cell in item.__closure__ or ():
                with contextlib.suppress(ValueError):  # it is empty
                    yield cell.cell_contents
            yield from (item.__defaults__, item.__kwdefaults__, *self._named_in(item.__code__, item.__globals__))
        elif inspect.isfunction(item) and self._modules is None and str(item.__module__).startswith(_HELPERS):
            named = self._named_in(item.__code__, item.__globals__)
            yield from (part for part in named if isinstance(part, OpOverloadPacket))
        elif self._is_followed(kind := item if inspect.isclass(item) else type(item)):
            yield from (dict(getattr(item, "__dict__", {})), kind, *kind.__bases__)
        elif not isinstance(item, types.ModuleType | types.CodeType | type | str | torch.Tensor):
            yield from (inspect.getattr_static(item, name, None) and getattr(item, name, None) for name in _HOLDERS)

    def _named_in(self, code: types.CodeType, scope: dict[str, Any]) -> Iterator[Any]:
        yield code
        for constant in code.co_consts:
            yield from self._named_in(constant, scope) if inspect.iscode(constant) else [constant]
        owner = None
        for instruction in dis.get_instructions(code):
            name = instruction.argval
            if instruction.opname in ("LOAD_ATTR", "LOAD_METHOD") and inspect.ismodule(owner):
                owner = getattr(owner, name, None)
            elif instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF", "LOAD_FAST"):
                owner = scope.get(name, _OWNERS.get(name)) if "FAST" not in instruction.opname else _OWNERS.get(name)
            else:
                owner = None
            if inspect.isroutine(owner) and str(getattr(owner, "__module__", "")).startswith("torch"):
                self._note(owner)
            yield owner

    def _note(self, operator: Any) -> None:
        if operator_table.name_of(operator):
            self._declared.operators[operator] = None
