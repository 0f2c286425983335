"""Gathers the calls of a script's compiled graphs into cases."""

import contextlib
import dataclasses
import inspect
import itertools
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from msgspec.structs import replace
from torch import fx

from fuzzer.model import files, pickled, vocabulary
from fuzzer.model.case import Case, Data, Fill
from fuzzer.model.errors import InputError
from fuzzer.model.passes import CustomPass, Stage
from fuzzer.model.requests import Captured
from fuzzer.torch_internals.interception import HOOKS, Compile, intercepting
from fuzzer.worker.capture import cutting
from fuzzer.worker.capture.graphs import Converter
from oracles import Status, Verdict
from oracles.differential import compare, describe

MAX_CASES_PER_GRAPH = 12
# Past this much data, a graph's call is only kept if it has new layouts or new non-finite data.
MAX_REPEATED_BYTES = 256 << 20
# Settings that only decide what is logged or cached, or how many processes compile.
_BOOKKEEPING = re.compile(
    r"^trace\.|debug|dump|(^|[._])(log|save|store)|logging|cache(?!_sdpa|_blocking)|profil|metric|descriptive_names|"
    r"compile_threads|worker|subproc|timeout|repro_|unlift_effect_tokens|selective_decompose|functionalize_rng|unsafe_data_ptr"
)


@contextlib.contextmanager
def collecting(compiles: bool, folder: Path | None = None) -> Iterator["Collector"]:
    collector = Collector(compiles, folder)
    torch._dynamo.reset()  # what was compiled earlier would not come to Inductor again
    try:
        with intercepting(collector.on_graph):
            yield collector
    finally:
        collector.is_open = False


class Collector:
    """If it `compiles`, the graphs run as Inductor compiles them. Otherwise they run in eager.

    With a `folder`, the cases keep their large data there.
    """

    def __init__(self, compiles: bool, folder: Path | None) -> None:
        self.is_open, self._compiles, self._folder = True, compiles, folder
        self.notes: list[str] = []
        self.unjudged: list[str] = []
        self._differences: list[str] = []
        self.custom: dict[str, CustomPass] = {}
        self.refusals: list[str] = []
        self._left_out: list[str] = []
        self._graphs: list[_Calls] = []

    def _omissions(self) -> tuple[str, ...]:
        dropped = [
            f"graph {number}: {calls.dropped} calls were not replayed, only {len(calls.kept)} others"
            for number, calls in enumerate(self._graphs, 1)
            if calls.dropped
        ]
        return tuple(dict.fromkeys([*self._left_out, *dropped]))

    def captured(self, ending: str | None = None) -> Captured:
        pairs = [(case, calls.places) for calls in self._graphs for case in _as_cases(calls.kept)]
        cases, places = tuple(case for case, _ in pairs), tuple(places for _, places in pairs)
        return Captured(
            cases,
            tuple(self.custom.values()),
            tuple(self.refusals),
            ending,
            self._omissions(),
            tuple(dict.fromkeys(self.notes)),
            tuple(dict.fromkeys(self.unjudged)),
            tuple(self._differences),
            places,
        )

    def on_graph(
        self,
        module: fx.GraphModule,
        examples: Sequence[Any],
        settings: dict[str, Any],
        others: list[str],
        really_compile: Compile,
    ) -> Callable[..., Any]:
        calls = _Calls()
        self._graphs.append(calls)
        number = len(self._graphs)
        extra, done = self._custom_passes(settings, number), False
        config = {key: _plain(value) for key, value in settings.items() if vocabulary.is_safe_setting(key, value)}
        lost = [*(f"config {key}" for key in settings if key not in config and key not in HOOKS), *others]
        self._left_out += [f"it was replayed without {name}" for name in lost if not _is_bookkeeping(name)]
        cuts = cutting.needs_cutting(module, examples)
        compiled = really_compile() if self._compiles else self._whole(number, really_compile) if cuts else None

        def run(*args: Any) -> Any:
            nonlocal done
            if self.is_open and not done:
                held, given, done = module, list(args), cuts  # cutting runs the graph, so one call has to do
                try:
                    if cuts:
                        held, given = self._cut(number, module, args, compiled)
                    if any(node.op.startswith("call") for node in held.graph.nodes):
                        calls.add(*_case_of(held, given, config, extra, self._folder))
                except InputError as error:
                    done = True
                    self.refusals.append(f"graph {number} cannot be held in a case: {error}")
            return compiled(*args) if compiled and self._compiles else module(*args)

        return run

    def _whole(self, number: int, really_compile: Compile) -> Callable[..., Any] | None:
        try:
            return really_compile()
        except Exception as error:
            self._differences.append(f"graph {number} does not compile: {describe(error)}")
            return None

    def _cut(
        self, number: int, module: fx.GraphModule, args: Sequence[Any], compiled: Callable[..., Any] | None
    ) -> tuple[fx.GraphModule, list[Any]]:
        """No worker can be sent what a case cannot hold, so the whole graph is compared with eager here."""
        held, given, left_out = cutting.held_part(module, args)
        part, doubt = f"graph {number}: {', '.join(left_out)}", ""
        if compiled:
            trains = torch.is_grad_enabled() and any(getattr(arg, "requires_grad", False) for arg in args)
            # The graph was traced for this grad mode, whether or not any input wants a gradient.
            sides = [torch.set_grad_enabled(torch.is_grad_enabled())(side) for side in (module.forward, compiled)]
            try:
                with torch.random.fork_rng():
                    verdict = compare(sides[0], sides[1], lambda: cutting.fresh(args), gradients=trains)
            except Exception as error:  # the oracles know only dense tensors
                verdict = Verdict(Status.INCONCLUSIVE, detail=describe(error))
            if verdict.failed:
                self._differences.append(f"graph {number} differs from eager: {verdict.detail}")
            elif verdict.status is not Status.PASSED:
                doubt = verdict.detail or verdict.status
        if left_out and doubt:
            self.unjudged.append(f"{part} ({doubt})")
        elif left_out:
            self.notes.append(f"{part}: judged only as a part of the whole graph")
        return held, given

    def _custom_passes(self, settings: dict[str, Any], number: int) -> tuple[str, ...]:
        names = []
        for hook, stage in HOOKS.items():
            installed = settings.get(hook) or ()
            for function in installed if isinstance(installed, list | tuple) else (installed,):
                try:
                    names.append(self._name_for(_locate(function, stage) or pickled.as_custom_pass(function, stage)))
                except InputError as error:
                    self.refusals.append(f"graph {number}: the {hook} cannot be replayed: {error}")
                if hook != stage.hook:
                    self._left_out.append(f"its {hook} was replayed as a {stage.hook}")
        return tuple(names)

    def _name_for(self, custom: CustomPass) -> str:
        """A number tells apart passes of one name, and one pass at two stages."""
        names = itertools.chain([custom.name], (f"{custom.name}_{i}" for i in itertools.count(2)))
        candidates = (dataclasses.replace(custom, name=name) for name in names)
        return next(named.name for named in candidates if self.custom.setdefault(named.name, named) == named)


class _Calls:
    """The different calls of one graph. When there are too many, those that only differ in their data go first."""

    def __init__(self) -> None:
        self.kept: list[Case] = []
        self.places: dict[str, str] = {}
        self.dropped = 0

    def add(self, case: Case, places: dict[str, str]) -> None:
        self.places = places
        if case in self.kept:
            return
        self.kept.append(case)
        outlines = [_outline(call) for call in self.kept]
        repeats = [i for i, outline in enumerate(outlines) if outline in outlines[:i]]
        size = sum(len(spec.data.captured) for i in repeats[1:] for spec in self.kept[i].inputs)
        if len(self.kept) > MAX_CASES_PER_GRAPH or size > MAX_REPEATED_BYTES:
            del self.kept[repeats[-1] if repeats else -1]
            self.dropped += 1


def _is_bookkeeping(name: str) -> bool:
    return bool(_BOOKKEEPING.search(name.removeprefix("config ")))


def _locate(function: Any, stage: Stage) -> CustomPass | None:
    """The file and the name under which a pass that a script installed can be loaded again."""
    definition = function if inspect.isfunction(function) else type(function)
    owners = (sys.modules["__main__"], sys.modules.get(definition.__module__))
    for wanted in (definition, function) if _takes_no_arguments(definition) else (function,):
        for module in reversed(owners):
            name = next((name for name, value in vars(module).items() if value is wanted), None) if module else None
            if name and (file := getattr(module, "__file__", None)):
                return CustomPass.from_file(Path(file), name, stage)
    return None


def _takes_no_arguments(definition: Any) -> bool:
    return inspect.isclass(definition) and definition.__init__ is object.__init__


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    return [_plain(item) for item in value] if isinstance(value, list | tuple) else value


def _case_of(
    module: fx.GraphModule, args: Sequence[Any], config: dict[str, Any], extra: tuple[str, ...], folder: Path | None
) -> tuple[Case, dict[str, str]]:
    graph = Converter(module, args)
    inputs, kind = graph.inputs(folder), graph.device.type
    if kind not in ("cpu", "cuda"):
        raise InputError(f"it runs on {kind}")
    case = Case(
        inputs,
        tuple(graph.nodes),
        graph.outputs,
        str(graph.device) if graph.device.index else kind,
        config,
        extra,
        training=torch.is_grad_enabled() and any(spec.requires_grad for spec in inputs),
        autocast=str(torch.get_autocast_dtype(kind))[6:] if torch.is_autocast_enabled(kind) else None,
        tf32=kind == "cuda" and torch.backends.cuda.matmul.allow_tf32,
    )
    return files.checked(case), graph.places


def _outline(case: Case) -> object:
    return [(spec.layout, spec.data.poison) for spec in case.inputs]


def _as_cases(calls: list[Case]) -> list[Case]:
    """Each call with its own data, and one case that makes them all in turn if their layouts differ."""
    if not calls:
        return []
    first = calls[0]
    later = [
        changed
        for call in calls[1:]
        if call.nodes == first.nodes
        and (
            changed := {
                new.name: new.layout
                for old, new in zip(first.inputs, call.inputs, strict=True)
                if old.layout != new.layout
            }
        )
    ]
    if not later:
        return calls
    resized = {name for layouts in later for name in layouts}
    recipes = {True: Data(), False: Data(Fill.INDEX, 2.0)}
    inputs = tuple(
        replace(s, data=recipes[s.dtype in vocabulary.FLOATS]) if s.name in resized else s for s in first.inputs
    )
    return [*calls, replace(first, inputs=inputs, later_calls=tuple(later))]
