"""Stands in for Inductor while a user's script runs, and reads how Inductor would have been set up."""

import contextlib
import copy
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import torch
from torch._functorch import config as functorch_config
from torch._inductor import compile_fx, config, pattern_matcher
from torch.fx import Graph, GraphModule

from fuzzer.model.passes import Stage

# Gives what to call in a graph's place. It is also given Inductor's settings that differ from the defaults, and the
# names of whatever else the script has changed about compilation.
# Its last argument gives the graph as Inductor really compiles it.
Compile = Callable[[], Callable[..., Any]]
OnGraph = Callable[[GraphModule, Sequence[Any], dict[str, Any], list[str], Compile], Callable[..., Any]]
HOOKS = {stage.hook: stage for stage in Stage} | {"joint_custom_pre_pass": Stage.JOINT}


@contextlib.contextmanager
def intercepting(on_graph: OnGraph) -> Iterator[None]:
    defaults, other_defaults = copy.deepcopy((_defaults(config), _other_settings()))
    original = compile_fx.compile_fx

    def backend(
        module: GraphModule,
        examples: Sequence[Any],
        inner_compile: Any = None,
        config_patches: Any = None,
        decompositions: Any = None,
        *more: Any,
        **keywords: Any,
    ) -> Any:
        def compiled() -> Any:
            own = [inner_compile or compile_fx.compile_fx_inner, config_patches, decompositions]
            with mock.patch.object(compile_fx, "compile_fx", original):  # it calls itself
                return original(module, examples, *own, *more, **keywords)

        with config.patch(config_patches or {}):
            changed = _changes(_settings(config), defaults)
        others = list(_changes(_other_settings(), other_defaults))
        given = {"inner_compile": inner_compile, "decompositions": decompositions}
        others += [f"its own {name}" for name, value in given.items() if value is not None]
        if any(matcher is own for own in _matchers_of_torch() for matcher in extended):
            others.append("the patterns that it added to torch's own passes")
        return torch.compiler.disable(on_graph(_copied(module), examples, changed, others, compiled))

    with mock.patch.object(compile_fx, "compile_fx", backend), _noting_registrations() as extended:
        yield


def _copied(module: GraphModule) -> GraphModule:
    """Passes edit the graph in place."""
    graph = Graph()
    graph.output(graph.graph_copy(module.graph, {}))
    return GraphModule(module, graph)


def _defaults(module: Any) -> dict[str, Any]:
    """The caller may have changed a setting before the block began."""
    return {key: module._config[key].default for key in _settings(module)}


def _settings(module: Any) -> dict[str, Any]:
    return {key: getattr(module, key) for key, entry in module._config.items() if getattr(entry, "alias", None) is None}


def _other_settings() -> dict[str, Any]:
    return {
        **{f"torch._functorch.config.{key}": value for key, value in _settings(functorch_config).items()},
        "torch.set_default_dtype": torch.get_default_dtype(),
        "torch.use_deterministic_algorithms": torch.are_deterministic_algorithms_enabled(),
        "torch.backends.mkldnn.enabled": torch.backends.mkldnn.enabled,
    }


def _changes(settings: dict[str, Any], defaults: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in settings.items() if value != defaults.get(key)}


@contextlib.contextmanager
def _noting_registrations() -> Iterator[list[Any]]:
    """Gives a list that collects the matchers in which code from outside torch registers a pattern."""
    extended, register = [], pattern_matcher.PatternEntry.register

    def noting(entry: Any, pass_dicts: Any, *args: Any, **kwargs: Any) -> None:
        modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(sys._getframe()))
        caller = next(name for name in modules if name not in (__name__, pattern_matcher.__name__, "contextlib"))
        if not caller.startswith("torch."):
            extended.append(pass_dicts)
        register(entry, pass_dicts, *args, **kwargs)

    with mock.patch.object(pattern_matcher.PatternEntry, "register", noting):
        yield extended


def _matchers_of_torch() -> Iterator[Any]:
    for name, module in list(sys.modules.items()):
        for value in vars(module).values() if name.startswith("torch._inductor.fx_passes.") else ():
            members = value.values() if isinstance(value, dict) else value if isinstance(value, list) else (value,)
            yield from (member for member in members if isinstance(member, pattern_matcher.PatternMatcherPass))
