"""Loads passes from users' files and installs them in Inductor's hooks."""

import contextlib
import functools
import importlib
import inspect
import sys
import types
import uuid
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch._inductor import config, custom_graph_pass
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx import Graph
from torch.fx.experimental.proxy_tensor import make_fx

from fuzzer.model.errors import InputError, unknown
from fuzzer.model.events import Rewrite
from fuzzer.model.passes import CustomPass, Stage
from fuzzer.torch_internals import pass_forms
from fuzzer.torch_internals.finding import registrations
from fuzzer.torch_internals.finding.code_lines import remember_source
from fuzzer.torch_internals.hooking import hooks
from fuzzer.torch_internals.hooking.graph_checks import check_graph
from fuzzer.torch_internals.hooking.journal import Change
from fuzzer.torch_internals.hooking.recording import Recording
from fuzzer.torch_internals.hooking.snapshots import calls_of
from fuzzer.torch_internals.running import operator_table, ranks
from fuzzer.torch_internals.running.fake_cuda import labelled_cuda
from oracles.differential import describe

_InferenceAware: Any = getattr(custom_graph_pass, "CustomInferenceAwareGraphPass", custom_graph_pass.CustomGraphPass)
group_sizes: dict[CustomPass, int] = {}


@functools.cache
def _executed(path: str, source: str) -> types.ModuleType:
    module = types.ModuleType(f"fusefuzz_pass_{uuid.uuid4().hex}")
    module.__file__ = path
    sys.modules[module.__name__] = module
    remember_source(path, source)
    exec(compile(source, path, "exec"), vars(module))
    return module


def _imported(custom: CustomPass) -> types.ModuleType:
    module = importlib.import_module(custom.module)
    if Path(str(module.__file__)).read_text(encoding="utf-8-sig") != custom.source:
        raise ImportError(f"a worker finds {custom.module} at {module.__file__}, with other contents")
    return module


@functools.cache
def _module(custom: CustomPass) -> types.ModuleType:
    if str(custom.home) not in sys.path:
        sys.path.append(str(custom.home))
    # The file may also be a script that installs the pass and compiles with it; neither should happen here.
    settings = {key: getattr(config, key) for key in (stage.hook for stage in Stage)}
    group = ranks.alone() if custom.joins_a_group else contextlib.nullcontext()
    try:
        with config.patch(settings), mock.patch.object(torch, "compile", _not_compiled), group, _watched(custom):
            return _imported(custom) if custom.module else _executed(custom.path, custom.source)
    except (Exception, SystemExit) as error:
        if not custom.attribute:  # a script may well fail further on, and an operator that it lacks is named later
            return types.ModuleType(custom.name)
        raise InputError(f"{custom.path}: the custom pass's file does not load: {describe(error)}") from None


@contextlib.contextmanager
def _watched(custom: CustomPass) -> Iterator[None]:
    """Around users' code, which may register patterns and operators, and set up a process group."""
    try:
        with registrations.owned_by(custom.name if custom.attribute else ""), operator_table.admitting():
            yield
    finally:
        group_sizes[custom] = ranks.dismiss_group() or group_sizes.get(custom, 0)


def load_all(passes: Sequence[CustomPass]) -> None:
    for custom in passes:
        load(custom) if custom.attribute else _module(custom)


def _not_compiled(function: Any = None, **_: Any) -> Any:
    return _not_compiled if function is None else function


@functools.cache
def load(custom: CustomPass) -> Callable[..., Any]:
    names = vars(_module(custom))
    if custom.attribute not in names:
        known = [name for name, value in names.items() if callable(value) or hasattr(value, "patterns")]
        raise InputError(f"{custom.path}: {unknown('custom pass', custom.attribute, known)}")
    found: Any = names[custom.attribute]
    try:
        with _watched(custom):
            found = _instance_of(found)
        inspect.signature(pass_forms.callable_of(found)).bind(
            *[None] * (1 + (wants_inference(found) or pass_forms.takes_examples(found)))
        )
    except Exception as error:
        raise InputError(f"{custom.path}: {custom.attribute} cannot be called on a graph: {describe(error)}") from None
    return found  # type: ignore[no-any-return]


def _instance_of(found: Any) -> Any:
    return found() if inspect.isclass(found) else found


def load_form(custom: CustomPass) -> tuple[bool, bool, bool]:
    """The fields of its PassForm."""
    is_class = inspect.isclass(vars(_module(custom))[custom.attribute])
    return is_class, wants_inference(load(custom)), tried_once(custom).is_adapted


class Trial(NamedTuple):
    """What a pass does with a trivial graph. It may build its `matchers` only then."""

    matchers: list[Any]
    is_adapted: bool


@functools.cache
def tried_once(custom: CustomPass) -> Trial:
    function, is_adapted = load(custom), False
    with (
        hooks.recorded(Recording(busy=True)),
        registrations.matchers_used() as used,
        operator_table.admitting(),
        FakeTensorMode(),
        contextlib.suppress(Exception),  # a pass that raises is a finding of its first case
    ):
        module = make_fx(torch.sin)(torch.empty(4))
        is_adapted = pass_forms.run_on(module.graph, function, *[True] * wants_inference(function))
    return Trial(list(used), is_adapted)


def wants_inference(function: Any) -> bool:
    return _InferenceAware is not custom_graph_pass.CustomGraphPass and isinstance(function, _InferenceAware)


def hook_settings(passes: Sequence[CustomPass], recording: Recording, fake_cuda: bool) -> dict[str, Any]:
    """The Inductor config that runs `passes`, each in its stage and in the given order."""
    stages = {stage: [custom for custom in passes if custom.stage is stage] for stage in Stage}
    return {stage.hook: _Hook(members, recording, fake_cuda) for stage, members in stages.items() if members}


class _Hook(_InferenceAware):  # type: ignore[misc]
    def __init__(self, passes: list[CustomPass], recording: Recording, fake_cuda: bool) -> None:
        self._passes = [(custom, load(custom)) for custom in passes]
        self._recording = recording
        self._relabels = fake_cuda and passes[0].stage in (Stage.PRE_GRAD, Stage.JOINT)

    def __deepcopy__(self, memo: Any) -> "_Hook":
        return self

    def __reduce__(self) -> Any:
        return str, ("custom pass",)  # Inductor pickles its config for logs

    def uuid(self) -> None:
        return None

    def __call__(self, graph: Graph, is_inference: bool = True) -> None:
        for custom, function in self._passes:
            if self._recording.allows_part_of(custom.name):
                others = (is_inference,) if wants_inference(function) else ()
                # Autograd aborts the process on a fake CUDA tensor that requires a gradient, and the CPU's autocast
                # skips one, so that a pass would compute other dtypes than the graph has.
                ambient = torch.is_grad_enabled() or torch.is_autocast_enabled("cpu")
                relabels = self._relabels and (custom.stage is Stage.JOINT or not ambient)
                with labelled_cuda(graph) if relabels else contextlib.nullcontext():
                    action = functools.partial(pass_forms.run_on, graph, function, *others)
                    self._run(Change(Rewrite(custom.name), graph, function), action)

    def _run(self, change: Change, action: Callable[[], Any]) -> None:
        recording, graph, name = self._recording, change.graph, change.rewrite.name
        before, used = calls_of(graph), {node for node in graph.nodes if node.users}
        recording.run_host(change, action)
        if change.rewrite not in recording.fired:
            return
        replaced = {
            call.name
            for node, call in before.items()
            if call.op.startswith("call")
            and (node._erased or call.target != node.target or (node in used and not node.users))
        }
        recording.touched[name] = recording.touched.get(name, frozenset()) | replaced
        if not recording.lowers and recording.broken_graph is None:
            changed = [node for node, call in calls_of(graph).items() if before.get(node) != call]
            recording.broken_graph = check_graph(graph, changed, change.rewrite)
