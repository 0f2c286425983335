"""Looks for the rewrite that made a case fail, in the compilation that has just shown the failure."""

import contextlib
import functools
import time
from collections.abc import Callable
from typing import Any

from msgspec.structs import replace

from fuzzer.model import edits, files
from fuzzer.model.case import Case, Ref, storage_sizes
from fuzzer.model.errors import InputError
from fuzzer.model.events import Event, Rewrite
from fuzzer.model.outcomes import Failure
from fuzzer.model.requests import Probe
from fuzzer.model.routes import Route
from fuzzer.torch_internals.hooking import explanation
from fuzzer.torch_internals.hooking.journal import Change
from fuzzer.torch_internals.hooking.recording import Recording
from fuzzer.torch_internals.hooking.snapshots import Snapshot, position_of
from fuzzer.torch_internals.hooking.validation import Difference, Validator
from fuzzer.torch_internals.running import program
from fuzzer.torch_internals.stages import buffers
from fuzzer.torch_internals.stages.decompositions import DecompositionCheck
from fuzzer.worker.capture.graphs import Converter
from oracles import Kind
from oracles.observation import observe

# Validation holds every value of two graphs at once. Past this, switching passes off takes less memory.
MAX_VALIDATED_ELEMENTS = 1 << 23
_WRONG_RESULTS = (Kind.VALUES, Kind.GRADIENT, Kind.MUTATION, Kind.SHAPE, Kind.DTYPE)


def event_at_fault(
    probe: Probe,
    case: Case,
    call: int,
    failure: Failure,
    compiled: Callable[..., Any],
    recording: Recording,
    deadline: float,
) -> Event | None:
    """`case` has the data, and `call` is the call, that failed. `deadline` is in the process's CPU time."""
    assert recording.journal
    changes = list(recording.journal.changes)
    if not changes or not probe.validates or sum(storage_sizes(case.inputs).values()) > MAX_VALIDATED_ELEMENTS:
        return explanation.first_at_fault(changes, case, lambda _: None)
    make_inputs = program.input_maker(case, call)
    arguments = recording.arguments = dict[str, Any]()
    runs = failure.kind not in (Kind.CRASH, Kind.RECURSION) and probe.route is not Route.COMPILE
    if runs and not case.ranks and not all(change.pre_grad for change in changes):
        with contextlib.suppress(Exception):  # a flaky graph is validated on the case's inputs alone
            observe(compiled, make_inputs(), case.training)
    recording.arguments = None
    validator = Validator(case, make_inputs(), arguments, changes)

    def differ(change: Change) -> Difference | None:
        return validator.difference(change, failure.kind) if time.process_time() < deadline else None

    return explanation.first_at_fault(changes, case, differ)


def first_divergence(
    probe: Probe, case: Case, call: int, failure: Failure, compiled: Callable[..., Any], recording: Recording
) -> Event | None:
    """For a wrong result: the first wrong buffer, or else a decomposition that disagrees with its operator."""
    if failure.kind not in _WRONG_RESULTS or failure.by_draws or probe.route is Route.PRE_GRAD:
        return None
    make_inputs = program.input_maker(case, call)
    if probe.route is Route.COMPILE and not case.ranks:
        graphs = [buffers.Lowered.of(*each) for each in recording.lowered]
        run = functools.partial(observe, compiled, make_inputs(), case.training)
        if found := buffers.first_wrong(graphs, run, functools.partial(explanation.origins_of, case=case)):
            return found
    check, inputs = DecompositionCheck(functools.partial(explanation.running_node, case)), make_inputs()
    eager = program.in_eager(case, program.function_of(case))
    with contextlib.suppress(Exception), check.checking():
        observe(eager, inputs, case.training)
    return check.wrong if check.wrong and check.wrong.rewrite in recording.decisions else None


def watched(changes: list[Change], case: Case, rewrite: Rewrite | None) -> tuple[Event | None, Case | None]:
    """The first change of a pass and, if it is a pre-grad one, the graph that it met as a case."""
    change = next((change for change in changes if rewrite in (change.rewrite, Rewrite(change.rewrite.name))), None)
    if change is None:
        return None, None
    met = _as_case(change.before, case) if change.pre_grad and change.before else None
    return explanation.event_of(change, case), met


def _as_case(snapshot: Snapshot, case: Case) -> Case | None:
    """With the inputs and settings of `case`. None if a case cannot hold the graph."""
    with contextlib.suppress(InputError, LookupError):
        module, inputs = snapshot.module(), dict(enumerate(program.input_maker(case)()))
        places = {node.name: position_of(node) or 0 for node in module.graph.find_nodes(op="placeholder")}
        converter = Converter(module, [inputs[place] for place in places.values()])
        program_only = replace(case, nodes=tuple(converter.nodes), outputs=converter.outputs)
        own = {Ref(name): Ref(case.inputs[place].name) for name, place in places.items()}
        return files.checked(edits.pruned(edits.substituted(program_only, own)))
    return None
