"""Finds Inductor's graph passes by reading the functions that run its stages, so that a new release's are found too.

The hooks wrap what is found here, and the catalog lists it.
"""

import ast
import functools
import importlib
import importlib.util
import inspect
import re
import textwrap
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch._inductor import config, pattern_matcher
from torch._inductor.fx_passes import freezing_patterns, group_batch_fusion, joint_graph, post_grad, pre_grad, split_cat

from fuzzer.model.events import Rewrite
from fuzzer.torch_internals.finding import switches
from fuzzer.torch_internals.finding.code_lines import unwrapped

Function = Callable[..., Any]
# Later stages cannot take a graph that these have not been over, so they are recorded but never switched off.
_REQUIRED = re.compile(r"^(decompose|canonicalize|respecialize|recover)_|^constant_fold$")
_PASS_RESULT = re.compile(r"None|Graph|_empty|bool|int")
# The first is hooked for each fusion that it runs, and the second only orders nodes that wait for each other.
_NOT_PASSES = (group_batch_fusion.apply_group_batch_fusion, pattern_matcher.stable_topological_sort)
# Passes that are a module of patterns, whose handlers have names such as `fn`.
_MODULE_PASSES = ("binary_folding", "mkldnn_fusion", "fuse_attention")


@dataclass(frozen=True)
class FunctionPass:
    """A pass that is called on a graph. If it `counts`, its caller expects the number of changes."""

    name: str
    function: Function
    pre_grad: bool
    counts: bool

    @property
    def required(self) -> bool:
        return bool(_REQUIRED.search(self.name))

    @property
    def needs_lowering(self) -> bool:
        """Whether it puts a lowering itself into the graph, which only code generation can run."""
        code = getattr(self.function, "__code__", None)
        return code is not None and any(name.endswith("_lowering") for name in code.co_names)


@dataclass
class Registry:
    """`stages` run the passes. With each of those and each matcher is whether it comes before autograd.

    `switches` has the config without which a matcher, or a function of that name, does not run.
    """

    stages: dict[Function, bool]
    functions: dict[str, FunctionPass] = field(default_factory=dict)
    matchers: dict[Any, bool] = field(default_factory=dict)
    switches: dict[Any, dict[str, Any]] = field(default_factory=dict)
    fusion_drivers: tuple[Function, ...] = _NOT_PASSES[:1]  # what runs each batch fusion, before it is hooked

    def entries(self) -> Iterator[tuple[Rewrite, Any, Any]]:
        """The patterns that are registered so far, each with its matcher."""
        for matcher in self.matchers:
            for entries in matcher.patterns.values():
                yield from ((rewrite_of(entry, matcher), entry, matcher) for entry in entries)


@functools.cache
def registry() -> Registry:
    later = (joint_graph.joint_graph_passes, freezing_patterns.freezing_passes, post_grad.post_grad_passes)
    found = Registry({pre_grad.pre_grad_passes: True} | dict.fromkeys(later, False))
    importlib.import_module("torch._inductor.fx_passes.binary_folding")  # freezing names it before it imports it
    for stage, early in found.stages.items():
        read_stage(stage, early, found, {"freezing": True} if stage is freezing_patterns.freezing_passes else {})
    return found


def read_stage(caller: Function, early: bool, found: Registry, outer: dict[str, Any] | None = None) -> None:
    tree = _tree(caller)
    gates = switches.around_names(tree)
    counted = {ast.unparse(n.value).partition("(")[0] for n in ast.walk(tree) if isinstance(n, ast.AugAssign)}
    for name, value in _named_in(tree, inspect.unwrap(caller).__globals__).items():
        members = value.values() if isinstance(value, dict) else value if isinstance(value, list) else [value]
        matchers = [member for member in members if isinstance(member, pattern_matcher.PatternMatcherPass)]
        switch = {**(outer or {}), **gates.get(name, {})}
        found.matchers |= dict.fromkeys(matchers, early)
        found.switches |= dict.fromkeys(matchers, switch)
        if not _takes_a_graph(value) or value in found.stages or value in _NOT_PASSES:
            continue
        named = inspect.unwrap(value).__code__.co_names if inspect.isfunction(value) else ()
        if "GraphTransformObserver" in named and "globals" not in named:  # it runs other passes, and names them
            read_stage(value, early, found, switch)
        else:
            counts = name in counted or inspect.signature(value).return_annotation in (int, bool, "int", "bool")
            name = getattr(value, "__name__", name)
            found.functions.setdefault(name, FunctionPass(name, value, early, counts))
            found.switches.setdefault(name, switch)


def _tree(function: Function) -> ast.AST:
    return ast.parse(textwrap.dedent(inspect.getsource(function)))


def _named_in(tree: ast.AST, scope: dict[str, Any]) -> dict[str, Any]:
    """What a function's names stand for, those that it imports and those behind a module's name included."""
    scope = dict(scope)
    for node in (node for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)):
        name = importlib.util.resolve_name("." * node.level + (node.module or ""), scope["__package__"])
        try:
            module = importlib.import_module(name)
        except ImportError:
            continue  # a build without it never takes that branch
        scope |= {alias.asname or alias.name: getattr(module, alias.name, None) for alias in node.names}

    def value_of(node: ast.AST) -> Any:
        if isinstance(node, ast.Attribute):
            owner = value_of(node.value)
            return vars(owner).get(node.attr) if inspect.ismodule(owner) else None
        return scope.get(node.id) if isinstance(node, ast.Name) else None

    return {ast.unparse(node): value for node in ast.walk(tree) if (value := value_of(node)) is not None}


def _takes_a_graph(value: Any) -> bool:
    function = value if inspect.isfunction(value) else vars(type(value)).get("__call__")
    if not inspect.isfunction(function) or not function.__module__.startswith("torch._inductor"):
        return False
    signature = inspect.signature(value)
    graphs = (
        parameter.name in ("graph", "gm", "g") or re.search(r"\bGraph(Module)?\W?\W?$", str(parameter.annotation))
        for parameter in signature.parameters.values()
    )
    return any(graphs) and bool(_PASS_RESULT.search(str(signature.return_annotation)))


def fusions() -> dict[str, Any]:
    """The classes of the batch fusions, by the name of their option."""
    return {**group_batch_fusion.PRE_GRAD_FUSIONS, **group_batch_fusion.POST_GRAD_FUSIONS}


def function_of(entry: Any, role: str) -> Function | None:
    """A pattern's handler. A traced pattern has none, and gives its `search_fn` or its `replace_fn`."""
    function = getattr(entry, "handler", None)
    check = inspect.unwrap(entry.extra_check)
    if function is None and inspect.isfunction(check):
        function = inspect.getclosurevars(check).nonlocals.get(role)
    return function and unwrapped(function)


def guard_of(entry: Any) -> Any:
    check = inspect.unwrap(entry.extra_check)
    return (function_of(entry, "extra_check") if not hasattr(entry, "handler") else None) or check


def pattern_name(entry: Any) -> str:
    """For a pattern of a custom pass. Those of different classes are often all called `pattern`."""
    function = function_of(entry, "search_fn")
    return re.sub(r"<locals>\.|\s", "", getattr(function, "__qualname__", type(function).__name__))


def needs_lowering(entry: Any) -> bool:
    """Whether it leaves a node that only code generation can run."""
    code = getattr(getattr(entry, "handler", None), "__code__", None)
    marks = code is not None and "_inductor_lowering_function" in code.co_names
    return marks or isinstance(entry, pattern_matcher.LoweringPatternEntry)


@functools.cache
def load_patterns() -> None:
    """torch registers most of its patterns when their stage first runs, and some only for the device at hand."""
    pre_grad.lazy_init()
    for device in [torch.device("cuda", 0)] * torch.cuda.is_available() + [torch.device("cpu")]:
        joint_graph.lazy_init(device)
    post_grad.lazy_init()
    with config.patch({"cpp.weight_prepack": True}):
        freezing_patterns.lazy_init()
    for matcher in freezing_patterns.pass_patterns:  # registering makes that list longer
        registry().matchers[matcher], registry().switches[matcher] = False, {"freezing": True}


def owner_of(entry: Any) -> str:
    """The custom pass whose file registered it, if any did."""
    return str(vars(entry).get("fusefuzz_owner", ""))


def rewrite_of(entry: Any, matcher: Any) -> Rewrite:
    if owner := owner_of(entry):
        return Rewrite(owner, pattern_name(entry))
    function = function_of(entry, "search_fn")
    name = getattr(function, "__name__", None) or getattr(entry, "pattern_name", None) or "pattern"
    module = getattr(function, "__module__", "").rpartition(".")[2]
    if matcher.pass_name in split_cat.PRE_GRAD_PATTERNS or matcher.pass_name in split_cat.POST_GRAD_PATTERNS:
        return Rewrite(matcher.pass_name, name)
    if module == "freezing_patterns" and re.search("fus(e|ion)_pattern", name):
        return Rewrite("concat_linear")  # its patterns, like pad_mm's, are one rewrite for several operators
    if module == "pad_mm":
        return Rewrite(module)
    return Rewrite(module, name) if module in _MODULE_PASSES else Rewrite(name)
