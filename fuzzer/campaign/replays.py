"""Chooses which captured graphs of a program are replayed, and what each replay may show."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto

from msgspec.structs import replace

from fuzzer.model import vocabulary
from fuzzer.model.case import Case, Data, Fill
from fuzzer.model.operators import is_custom
from fuzzer.model.transcript import GraphCall, Transcript


class Role(Enum):
    DECIDES = auto()  # it is all that ran of what was asked for: a case file, or a graph with another device or pass
    EXPLAINS = auto()  # it comes from a call that was wrong, or got no verdict
    VALIDATES = auto()  # the program agreed with eager as a whole, and this tries its rewrites one by one


@dataclass(frozen=True)
class Replay:
    """`places` and `omissions` are those of a GraphCall."""

    case: Case
    role: Role = Role.DECIDES
    graph: int = 1
    places: dict[str, str] = field(default_factory=dict)
    omissions: tuple[str, ...] = ()


def replays_of(transcript: Transcript, device: str | None, extra: Sequence[str], was_judged: bool) -> list[Replay]:
    """With the `extra` passes, and on `device`. Those that may explain a wrong call come first."""
    calls = sorted((call for call in transcript.graph_calls if call.case), key=lambda call: call.graph)
    replays = [
        replay
        for _, own in itertools.groupby(calls, lambda call: call.graph)
        for replay in _of_graph(list(own), device, extra, was_judged, bool(transcript.wrong))
    ]
    return sorted(replays, key=lambda replay: replay.role is not Role.EXPLAINS)


def placed(case: Case, device: str | None, extra: Sequence[str]) -> Case:
    return replace(case, device=device or case.device, extra_passes=tuple(dict.fromkeys((*case.extra_passes, *extra))))


def _of_graph(
    calls: list[GraphCall], device: str | None, extra: Sequence[str], was_judged: bool, is_wrong: bool
) -> Iterator[Replay]:
    def replay(case: Case, role: Role) -> Replay:
        return Replay(case, role, calls[0].graph, calls[0].places, calls[0].omissions)

    cases = [call.case for call in calls if call.case]
    suspects = [call.case for call in calls if call.case and call.suspect]
    first = cases[0]
    if suspects:
        in_turn = _in_turn([first, *suspects]) if is_wrong else []
        yield from (replay(case, Role.EXPLAINS) for case in (*suspects, *in_turn))
    if not was_judged or placed(first, device, extra) != first:
        distinct = [case for i, case in enumerate(cases) if case not in cases[:i]]
        yield from (replay(placed(case, device, extra), Role.DECIDES) for case in (*distinct, *_in_turn(distinct)))
    # To load a custom operator, the script would have to be run again.
    elif not suspects and (first.extra_passes or not any(map(is_custom, first.nodes))):
        yield replay(first, Role.VALIDATES)


def _in_turn(calls: list[Case]) -> list[Case]:
    """One case that makes all the calls, if their layouts differ."""
    first = calls[0]
    changes = (
        {new.name: new.layout for old, new in zip(first.inputs, call.inputs, strict=True) if old.layout != new.layout}
        for call in calls[1:]
        if call.nodes == first.nodes
    )
    if not (later := tuple(filter(None, changes))):
        return []
    resized = {name for layouts in later for name in layouts}
    recipes = {True: Data(), False: Data(Fill.INDEX, 2.0)}
    inputs = tuple(
        replace(s, data=recipes[s.dtype in vocabulary.FLOATS]) if s.name in resized else s for s in first.inputs
    )
    return [replace(first, inputs=inputs, later_calls=later)]
