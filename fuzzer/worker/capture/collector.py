"""Makes cases of the calls of a program's graphs."""

import contextlib
import dataclasses
import inspect
import itertools
import re
import sys
import warnings
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, fx

from fuzzer.model import collectives, files, pickled, vocabulary
from fuzzer.model.case import Case
from fuzzer.model.errors import InputError
from fuzzer.model.mapped import DataFile
from fuzzer.model.passes import CustomPass, Stage
from fuzzer.model.transcript import GraphCall, Transcript
from fuzzer.torch_internals.capturing import eager_state
from fuzzer.torch_internals.capturing.eager_state import Switches
from fuzzer.torch_internals.capturing.interception import Compiled, Form, unheard
from fuzzer.torch_internals.capturing.setups import HOOKS, Setup
from fuzzer.worker.capture import cutting
from fuzzer.worker.capture.graphs import Converter
from fuzzer.worker.live.snapshot import Snapshot, Unrepeatable
from fuzzer.worker.live.storages import fresh
from oracles.differential import describe
from oracles.tape import multiplies_in_tf32

# For one graph: all its cases, those that differ from another in their data alone, and those of wrong calls.
MAX_CASES, MAX_REPEATS, MAX_SUSPECTS = 12, 3, 3
MAX_REPEATED_BYTES = 256 << 20
# Settings that only decide what is logged or cached, or how many processes compile.
_BOOKKEEPING = re.compile(
    r"^trace\.|debug|dump|(^|[._])(log|save|store)|logging|cache(?!_sdpa|_blocking)|profil|metric|descriptive_names|"
    r"compile_threads|worker|subproc|timeout|repro_|unlift_effect_tokens|selective_decompose|functionalize_rng|unsafe_data_ptr"
)


@dataclass(frozen=True)
class Sighting:
    """One call of a graph."""

    compiled: Compiled
    args: Sequence[Any]
    switches: Switches

    def kept(self, snapshot: Snapshot | None = None) -> "Sighting":
        """For later. It has copies of all but the weights, and what the `snapshot` can bring back."""

        def lasts(_: int, tensor: Tensor) -> bool:
            return isinstance(tensor, torch.nn.Parameter) or bool(snapshot and id(tensor) in snapshot.tensors)

        return dataclasses.replace(self, args=fresh(self.args, lasts))


@dataclass
class _Graph:
    number: int
    calls: list[GraphCall] = field(default_factory=list)
    repeats: int = 0


class Collector:
    """Adds to its `transcript`, with large data in `data`. If it `keeps_all`, more than first calls are wanted."""

    def __init__(self, data: DataFile | None, keeps_all: bool) -> None:
        self.transcript, self.keeps_all, self._data = Transcript(), keeps_all, data
        self._graphs = weakref.WeakKeyDictionary[Compiled, _Graph]()
        self._numbers = itertools.count(1)
        self._custom: dict[str, CustomPass] = {}

    def on_graph(self, compiled: Compiled, examples: Sequence[Any]) -> None:
        """The compiler may never return, so a graph is captured now if it need not be run for that."""
        self.transcript.graphs += 1
        args = [each.node.hint if isinstance(each, torch.SymInt | torch.SymFloat) else each for each in examples]
        if compiled.form is not Form.INDUCTOR_GRAPH or eager_state.is_tracing():
            return
        with contextlib.suppress(Exception), warnings.catch_warnings(action="ignore"):  # its first call tries again
            if not cutting.needs_cutting(compiled.reference, args):
                self.add(Sighting(compiled, args, Switches.current()))

    def on_call(self, sighting: Sighting) -> None:
        if sighting.compiled not in self._graphs:
            self.add(sighting)

    def add(self, sighting: Sighting, suspect: bool = False) -> None:
        if sighting.compiled not in self._graphs:
            self._graphs[sighting.compiled] = _Graph(next(self._numbers))
        graph = self._graphs[sighting.compiled]
        peers = [call for call in graph.calls if call.suspect == suspect]
        # Cutting runs the graph, so one call has to do.
        if len(peers) >= (MAX_SUSPECTS if suspect else MAX_CASES) or any(c.left_out or not c.case for c in peers):
            return
        call = dataclasses.replace(self._captured(graph.number, sighting), suspect=suspect)
        if call in peers:
            return
        if call.case and not suspect and _outline(call.case) in (peer.case and _outline(peer.case) for peer in peers):
            size = sum(len(spec.data.captured) for spec in call.case.inputs)
            if graph.repeats >= MAX_REPEATS or graph.repeats * size > MAX_REPEATED_BYTES:
                return
            graph.repeats += 1
        graph.calls.append(call)
        self.transcript.graph_calls.append(call)

    def _captured(self, number: int, sighting: Sighting) -> GraphCall:
        module, args, setup, left_out = sighting.compiled.reference, sighting.args, sighting.compiled.setup, list[str]()
        assert setup
        try:
            with unheard(), eager_state.apart_from_program(), sighting.switches.applied():
                if cutting.needs_cutting(module, args):
                    module, args, left_out = cutting.held_part(module, args)
                if not any(node.op.startswith("call") for node in module.graph.nodes):
                    return GraphCall(number, None, left_out=tuple(left_out))
                custom = self._custom_passes(setup.settings)
                case, places = self._case_of(module, args, setup, tuple(each.name for each in custom))
        except (Exception, Unrepeatable) as error:
            reason = str(error) if isinstance(error, InputError | Unrepeatable) else describe(error)
            return GraphCall(number, None, f"graph {number} cannot be held in a case: {reason}")
        return GraphCall(number, case, "", places, custom, _omissions(setup, case), tuple(left_out))

    def _case_of(
        self, module: fx.GraphModule, args: Sequence[Any], setup: Setup, extra: tuple[str, ...]
    ) -> tuple[Case, dict[str, str]]:
        graph = Converter(module, args)
        if (kind := graph.device.type) not in ("cpu", "cuda"):
            raise InputError(f"it runs on {kind}")
        with eager_state.unobserved():
            inputs = graph.inputs(self._data)
        case = Case(
            inputs,
            tuple(graph.nodes),
            graph.outputs,
            str(graph.device) if graph.device.index else kind,
            {key: _plain(value) for key, value in setup.settings.items() if vocabulary.is_safe_setting(key, value)},
            extra,
            training=torch.is_grad_enabled() and any(spec.requires_grad for spec in inputs),
            autocast=str(torch.get_autocast_dtype(kind))[6:] if torch.is_autocast_enabled(kind) else None,
            tf32=kind == "cuda" and multiplies_in_tf32(),
        )
        if collectives.has_any(case) or (extra and eager_state.world_size() and not case.training):
            case = collectives.spread(case, eager_state.world_size())
        return files.checked(case), graph.places

    def _custom_passes(self, settings: dict[str, Any]) -> tuple[CustomPass, ...]:
        found = []
        for hook, stage in HOOKS.items():
            installed = settings.get(hook) or ()
            for function in installed if isinstance(installed, list | tuple) else (installed,):
                try:
                    found.append(self._named(_locate(function, stage) or pickled.as_custom_pass(function, stage)))
                except InputError as error:
                    raise InputError(f"the {hook} cannot be replayed: {error}") from None
        return tuple(found)

    def _named(self, custom: CustomPass) -> CustomPass:
        """A number tells apart passes of one name, and one pass at two stages."""
        names = itertools.chain([custom.name], (f"{custom.name}_{i}" for i in itertools.count(2)))
        candidates = (dataclasses.replace(custom, name=name) for name in names)
        return next(named for named in candidates if self._custom.setdefault(named.name, named) == named)


def _omissions(setup: Setup, case: Case) -> tuple[str, ...]:
    lost = [key for key in setup.settings if key not in case.config and key not in HOOKS]
    names = [f"config {key}" for key in lost if not _BOOKKEEPING.search(key)]
    names += [name for name in setup.others if not _BOOKKEEPING.search(name)]
    moved = [(hook, stage.hook) for hook, stage in HOOKS.items() if hook != stage.hook and setup.settings.get(hook)]
    return (
        *(f"it was replayed without {name}" for name in names),
        *(f"its {hook} was replayed as a {other}" for hook, other in moved),
    )


def _locate(function: Any, stage: Stage) -> CustomPass | None:
    """The file and the name under which a pass that a script installed can be loaded again."""
    definition = function if inspect.isfunction(function) else type(function)
    owners = (sys.modules["__main__"], sys.modules.get(definition.__module__))
    for wanted in (definition, function) if _takes_no_arguments(definition) else (function,):
        for module in reversed(owners):
            name = next((name for name, value in vars(module).items() if value is wanted), None) if module else None
            if name and (file := getattr(module, "__file__", None)):
                found, spec = CustomPass.from_file(Path(file), name, stage), getattr(module, "__spec__", None)
                # A package's own `__init__` may register the operators that the pass names.
                return dataclasses.replace(found, path=file, module=spec.name) if spec and spec.parent else found
    return None


def _takes_no_arguments(definition: Any) -> bool:
    return inspect.isclass(definition) and definition.__init__ is object.__init__


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    return [_plain(item) for item in value] if isinstance(value, list | tuple) else value


def _outline(case: Case) -> object:
    return [(spec.layout, spec.data.poison) for spec in case.inputs]
