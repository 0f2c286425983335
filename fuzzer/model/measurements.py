"""What is asked of a worker that measures one compilation, and what it answers."""

from dataclasses import dataclass, field
from enum import StrEnum
from typing import NamedTuple

from fuzzer.model.case import Case
from fuzzer.model.events import Source
from fuzzer.model.passes import CustomPass
from fuzzer.model.requests import Request

# The call budget ends an exponential at the same point on every machine. The other limits are for work done in C.
BASE_CALLS = 500_000
CALLS_PER_NODE = 150_000
BASE_SECONDS = 60.0
SECONDS_PER_NODE = 0.05
MEMORY_BYTES = 4 << 30

Path = tuple[str, ...]
"""A stage, then the functions on the stack, outermost first. A running pass is among them, with PASS_MARK."""
PASS_MARK = "@"
STAGES = ("pre_grad", "joint", "post_grad", "lowering", "scheduler")
LATE_STAGES = STAGES[-2:]


class Ending(StrEnum):
    FINISHED = "finished"
    OVER_BUDGET = "ran past its budget of calls"
    OVERFLOWED = "overflowed the stack"
    OVER_LIMIT = "ran past its limit of CPU time or memory"
    RAISED = "raised"


class Site(NamedTuple):
    """A function, and the pass in which it ran. Outside any pass, `stage` alone says where."""

    stage: str
    pass_name: str | None
    function: str


class CallCount(NamedTuple):
    """How often a function was entered from outside itself, and the work done until it returned."""

    entries: int
    work: int


class Nesting(NamedTuple):
    """The most frames that one function had on the stack, that stack's depth, and the recursion limit at the time.

    It `leads` if no other function had more frames on that stack.
    """

    frames: int
    depth: int
    limit: int
    leads: bool


@dataclass(frozen=True)
class Measurement:
    """After an overflow, `nestings` describes the stack that overflowed. `seconds` and `peak_bytes` are advisory."""

    ending: Ending
    tallies: dict[Path, CallCount] = field(default_factory=dict)
    nestings: dict[Site, Nesting] = field(default_factory=dict)
    fired: tuple[str, ...] = ()
    detail: str = ""
    seconds: float = 0.0
    peak_bytes: int = 0
    sources: dict[str, Source] = field(default_factory=dict)  # where each function that could be blamed begins

    @property
    def work(self) -> int:
        return sum(tally.work for path, tally in self.tallies.items() if len(path) == 1)


@dataclass(frozen=True)
class Measure(Request[Measurement]):
    """Compile `case` up to code generation, or without `lowers` up to lowering.

    Counting adds frames and takes time, so it is off when the question is whether the stack really overflows.
    """

    case: Case
    custom: tuple[CustomPass, ...] = ()
    lowers: bool = True
    counts: bool = True

    @property
    def calls(self) -> int:
        return BASE_CALLS + CALLS_PER_NODE * len(self.case.nodes) * (1 + 2 * self.case.training)

    @property
    def own_seconds(self) -> float:
        return BASE_SECONDS + SECONDS_PER_NODE * len(self.case.nodes)

    @property
    def seconds(self) -> float:
        """With room for warming up, and for compiling twice in a worker that cannot fork."""
        return BASE_SECONDS + 2 * self.own_seconds


def site_of(path: Path) -> Site:
    passes = [part.removeprefix(PASS_MARK) for part in path if part.startswith(PASS_MARK)]
    return Site(path[0], passes[0] if passes else None, path[-1].removeprefix(PASS_MARK))
