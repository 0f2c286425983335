"""What was seen of a user's program while it ran."""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

from fuzzer.model.case import Case
from fuzzer.model.passes import CustomPass
from oracles import Kind

# A status file starts with a pickled Running. A child of the script's process that compiles writes a byte past that.
RUNNING_BYTES = 4096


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
