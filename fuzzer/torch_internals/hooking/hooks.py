"""Wraps every pass and pattern of Inductor, to see which really change a graph and to switch them off one by one.

Inductor's counters also count handlers that change nothing, so the graph itself is compared.
"""

import contextlib
import copy
import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch import Tensor
from torch._inductor import pattern_matcher
from torch._inductor.fx_passes import group_batch_fusion
from torch.fx import Graph, GraphModule, Node

from fuzzer.model.events import Rewrite
from fuzzer.torch_internals.finding import registrations, registry
from fuzzer.torch_internals.hooking import kernel_hooks
from fuzzer.torch_internals.hooking.journal import Change
from fuzzer.torch_internals.hooking.recording import Recording
from fuzzer.torch_internals.hooking.snapshots import whole_state

Function = Callable[..., Any]
_active: list[Recording] = []


@contextlib.contextmanager
def recorded(recording: Recording) -> Iterator[None]:
    _install()
    _active.append(recording)
    try:
        yield
    finally:
        _active.pop()


def note_call(graph: Graph, args: Sequence[Any]) -> None:
    """Keep a copy of what a compiled graph is called with, if the recording asks for that."""
    if _active and (arguments := _active[-1].arguments) is not None:
        names = (node.name for node in graph.find_nodes(op="placeholder"))
        values = copy.deepcopy([arg.detach() if isinstance(arg, Tensor) else arg for arg in args])
        arguments.update(zip(names, values, strict=False))


def _listening(to_patterns: bool = False) -> Recording | None:
    """Whatever else of torch's a custom pass calls is a part of that pass."""
    recording = _active[-1] if _active else None
    return recording if recording and not recording.busy and (to_patterns or not recording.host) else None


@functools.cache
def _install() -> None:
    registrations.keep_examples()
    kernel_hooks.install(_listening)
    apply = pattern_matcher.PatternMatcherPass.apply

    def apply_hooked(matcher: Any, graph: Any) -> Any:
        registrations.note_use(matcher)
        for entries in matcher.patterns.values():
            for entry in entries:
                if "apply" not in vars(entry):
                    _hook_entry(entry, registry.rewrite_of(entry, matcher))
        return apply(matcher, graph)

    pattern_matcher.PatternMatcherPass.apply = apply_hooked
    found, fusing = registry.registry(), group_batch_fusion.apply_group_batch_fusion
    wrappers = {id(fusing): _hooked_fusion(fusing)}
    wrappers |= {id(stage): _hooked_stage(stage, early) for stage, early in found.stages.items()}
    wrappers |= {id(known.function): _hooked_function(known) for known in found.functions.values()}
    for name, module in list(sys.modules.items()):
        for key, value in list(vars(module).items()) if name.startswith("torch._inductor") else ():
            if id(value) in wrappers:
                setattr(module, key, wrappers[id(value)])


def _graph_among(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Graph | None]:
    subject = next((arg for arg in (*args, *kwargs.values()) if isinstance(arg, Graph | GraphModule)), None)
    return subject, subject.graph if isinstance(subject, GraphModule) else subject


def _hooked_stage(original: Function, pre_grad: bool) -> Function:
    @functools.wraps(original)
    def hooked(*args: Any, **kwargs: Any) -> Any:
        recording, (_, graph) = _listening(), _graph_among(args, kwargs)
        if recording is None or recording.journal is None or graph is None:
            return original(*args, **kwargs)
        stage = Change(Rewrite(original.__name__), graph, original, pre_grad=pre_grad)
        with recording.journal.stage(stage, recording.note):
            return original(*args, **kwargs)

    return hooked


def _hook_entry(entry: Any, own: Rewrite) -> None:
    check, apply, function = entry.extra_check, entry.apply, registry.function_of(entry, "replace_fn")
    pattern = registry.pattern_name(entry)

    def change_of(match: Any, recording: Recording) -> Change:
        rewrite = Rewrite(recording.host, pattern) if recording.host else own
        return Change(rewrite, match.graph, function, entry, list(match.nodes), dict(match.kwargs))

    @functools.wraps(check)
    def checked(match: Any) -> Any:
        if (recording := _listening(to_patterns=True)) is None:
            return check(match)
        change = change_of(match, recording)
        if not recording.allows(change.rewrite):
            return False
        matches = recording.guard(change, lambda: check(match))
        if not recording.lowers and registry.needs_lowering(entry):
            if matches:
                recording.deferred[change.rewrite] = None
            return False
        return matches

    def applied(match: Any, graph: Graph, node: Node) -> Any:
        if (recording := _listening(to_patterns=True)) is None:
            return apply(match, graph, node)

        def state(graph: Graph) -> object:
            near = [(n.target, n.args, n.kwargs, len(n.users)) for n in match.nodes]
            return len(graph.nodes), len(graph._graph_namespace._used_names), near

        return recording.run(change_of(match, recording), state, lambda: apply(match, graph, node))

    entry.extra_check, entry.apply = checked, applied


def _hooked_fusion(original: Function) -> Function:
    def hooked(graph: Graph, rule: Any) -> Any:
        if (recording := _listening()) is None:
            return original(graph, rule)
        names = (name for name, kind in registry.fusions().items() if type(rule) is kind)
        change = Change(Rewrite(next(names, type(rule).__name__)), graph, rule.fuse)
        if recording.allows(change.rewrite):
            # The fusion sorts the graph even when it fuses nothing, so order is left out of the state.
            return recording.run(change, lambda graph: set(graph.nodes), lambda: original(graph, rule))
        return None

    return hooked


def _hooked_function(known: registry.FunctionPass) -> Function:
    original, rewrite, required = known.function, Rewrite(known.name), known.required
    needs_lowering = known.needs_lowering

    @functools.wraps(original)
    def hooked(*args: Any, **kwargs: Any) -> Any:
        recording, (subject, graph) = _listening(), _graph_among(args, kwargs)
        tidies_a_pattern = sys._getframe(1).f_globals is vars(pattern_matcher)
        if recording is None or graph is None or tidies_a_pattern:
            return original(*args, **kwargs)
        is_deferred = needs_lowering and not recording.lowers
        if is_deferred and recording.allows(rewrite):
            recording.deferred[rewrite] = None
        if is_deferred or not (required or recording.allows(rewrite)):
            return 0 if known.counts else subject
        return recording.run(Change(rewrite, graph, original), whole_state, lambda: original(*args, **kwargs))

    return hooked
