"""What was seen of a user's program while it ran."""

import contextlib
import pickle
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from fuzzer.model.case import Case
from fuzzer.model.passes import CustomPass
from oracles import Kind

MEETING_PLACE = "FUSEFUZZ_MEETING_PLACE"  # the variable that has its folder
ENDED_EARLY = "it was ended early"  # the ending of a process when another has failed


@dataclass(frozen=True)
class GraphCall:
    """One call of the `graph` with that number, as Inductor was given it. Without a `case`, `refusal` says why.

    `places` has, by the names of nodes, where each call stands in the program. `omissions` say what the case lacks of
    how the program set the compiler up, and `left_out` names the operators that were cut out of it.
    It is `suspect` if it was made by a compiled call that was wrong, or that got no verdict.
    """

    graph: int
    case: Case | None
    refusal: str = ""
    places: dict[str, str] = field(default_factory=dict)
    custom: tuple[CustomPass, ...] = ()
    omissions: tuple[str, ...] = ()
    left_out: tuple[str, ...] = ()
    suspect: bool = False


@dataclass(frozen=True)
class WrongCall:
    """`outline` may be shared. `detail` also has values of the user's tensors, and is for the console."""

    kind: Kind
    outline: str
    detail: str


class Running(NamedTuple):
    """The compiled code that is running, if it has a `name`. It `is_valid` if eager has run it. `step` only grows."""

    name: str = ""
    is_valid: bool = False
    step: int = 0


@dataclass(frozen=True)
class MeetingPlace:
    """The folder through which the processes of a script tell what they do. It holds none of the script's data."""

    folder: Path

    @property
    def socket(self) -> Path:
        return self.folder / "socket"

    @property
    def script(self) -> Path:
        return self.folder / "script"

    def running_file(self, pid: int) -> Path:
        return self.folder / f"{pid}.running"

    def fatal_error_file(self, pid: int) -> Path:
        return self.folder / f"{pid}.fatal"

    def running_in(self, pid: int) -> Running:
        with contextlib.suppress(OSError, EOFError, pickle.UnpicklingError, ValueError):  # it may be half written
            return pickle.loads(self.running_file(pid).read_bytes())  # type: ignore[no-any-return]
        return Running()

    def has_crashed(self, pid: int) -> bool:
        return self.fatal_error_file(pid).exists() and self.fatal_error_file(pid).stat().st_size > 0


@dataclass
class Transcript:
    """Of the program's compiled `calls`, `judged` were compared with eager. `graphs` counts what a backend was given.

    `doubts` say what got no verdict, and `notes` what was judged in a weaker way. It is `inexact` if some result was
    only within the bound of rounding, and has `gradients` if the program asked for any.
    `ending` says how the program ended, if not normally. It `is_complete` if the process lived to say so.
    """

    calls: int = 0
    judged: int = 0
    graphs: int = 0
    wrong: list[WrongCall] = field(default_factory=list)
    doubts: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    inexact: bool = False
    gradients: bool = False
    ending: str | None = None
    is_complete: bool = False
    graph_calls: list[GraphCall] = field(default_factory=list)

    def suspect_last_graph(self) -> None:
        if self.graph_calls and not self.graph_calls[-1].suspect:
            self.graph_calls.append(replace(self.graph_calls[-1], suspect=True))


def merged(transcripts: Sequence[Transcript]) -> Transcript:
    """Those of a program's processes, as one. A graph that several have captured is one graph."""
    whole, numbers = Transcript(is_complete=transcripts[0].is_complete), dict[object, int]()
    for process, part in enumerate(transcripts):
        whole.calls, whole.judged = whole.calls + part.calls, whole.judged + part.judged
        whole.graphs, whole.wrong = whole.graphs + part.graphs, whole.wrong + part.wrong
        whole.doubts = list(dict.fromkeys(whole.doubts + part.doubts))
        whole.notes = list(dict.fromkeys(whole.notes + part.notes))
        whole.inexact, whole.gradients = whole.inexact or part.inexact, whole.gradients or part.gradients
        whole.ending = min(filter(None, (whole.ending, part.ending)), key=ENDED_EARLY.__eq__, default=None)
        for call in part.graph_calls:
            is_shared = call.case and call.case.ranks
            key = (call.graph, repr(call.case.nodes)) if call.case and is_shared else (call.graph, process)
            whole.graph_calls.append(replace(call, graph=numbers.setdefault(key, len(numbers) + 1)))
    return whole
