"""What a worker answers about a case."""

from dataclasses import dataclass, field
from enum import StrEnum
from typing import NamedTuple

from fuzzer.model.case import Case, Data, Layout
from fuzzer.model.events import Event, Rewrite
from oracles import Kind, Status

DIED = "process death"
# What a worker announces while the oracles are at work, and the verdict if it is lost then.
IN_ORACLES = "<oracles>"
IN_EAGER = "<eager>"
TOO_COSTLY = "its tensors are too large for a float64 reference within the limits"
GIVEN_UP = "generating its code took far longer than that of other cases"

GAP = "the interpreter has a gap: "


class Origin(StrEnum):
    """Where a failure arises that stays with every pass off."""

    EAGER = "eager"
    DECOMPOSITION = "decomposition"
    LOWERING = "lowering"
    GENERATED_CODE = "generated code"


class KernelLine(NamedTuple):
    """`line` counts from the kernel's `def`. `buffer` is the wrapper's name for the tensor."""

    kernel: str
    line: int
    text: str
    buffer: str

    def __str__(self) -> str:
        return f"{self.buffer}, in line {self.line} of {self.kernel}: `{self.text}`"


@dataclass(frozen=True)
class InKernel:
    """Where the interpreter saw a failure, and how that kernel was run. A GPU may run it in the same way.

    `shown_as` is how the results differ. An overrun needs none to: its offset from an `argument` leaves `bounds`.
    """

    place: KernelLine
    blocks: dict[str, int] = field(default_factory=dict, hash=False)
    backwards: bool = False
    fill: int | None = None
    shown_as: Kind | None = None
    argument: str = ""
    bounds: tuple[int, int] = (0, 0)


@dataclass(frozen=True)
class Failure:
    """`signature` tells failures of one kind apart without depending on sizes: for a crash, where it was raised."""

    kind: Kind
    detail: str
    signature: str = ""
    tolerance: float | None = None
    inside: Rewrite | None = None  # the pass that was running when it raised
    origin: Origin | None = None  # where it would be, if no pass is at fault
    output: int | None = None  # which output is an alias
    graph_check: bool = False  # the program still runs right, but a custom pass left a broken graph
    beyond_defaults: bool | None = None  # whether torch.testing's default tolerances show a numeric failure
    by_draws: bool = False  # it shows only in the distribution over many runs
    non_finite: bool = False  # it shows only where eager has NaN or infinity
    guarded: bool = False  # it shows only with guard bytes around the inputs
    traceback: str = ""  # of what was raised
    event: Event | None = None  # the first rewrite that raised, or whose two sides disagree
    raised_in: Event | None = None  # the line of torch's that raised, where no pass was running
    in_kernel: InKernel | None = None
    diverged: Event | None = None  # with no such event, the first decomposition or buffer that disagrees with eager

    @property
    def suspect(self) -> Rewrite | None:
        """The pass that was seen to go wrong, if any was."""
        return self.event.rewrite if self.event else self.inside

    def shows_like(self, other: "Failure | None") -> bool:
        """Whether a user would see the same. Experiments with other passes or routes can ask no more than that."""
        return other is not None and (self.kind, self.signature) == (other.kind, other.signature)


@dataclass(frozen=True)
class Outcome:
    """`fired` is in the order in which the passes run. `deferred` matched, but can only run at the compile level."""

    status: Status
    failure: Failure | None = None
    fired: tuple[Rewrite, ...] = ()
    deferred: tuple[Rewrite, ...] = ()
    detail: str = ""
    variant: Case | None = None  # the same case with the other data on which it failed
    touched: dict[str, frozenset[str]] = field(default_factory=dict)  # the operators that each custom pass replaced
    watched: Event | None = None  # the first change that the watched pass made
    met: Case | None = None  # the graph before that change, if it is a pre-grad one
    branches: frozenset[str] = frozenset()
    regions: tuple[tuple[Rewrite, frozenset[str]], ...] = ()  # the nodes that each rewrite took, if asked for
    lost: bool = False  # the worker died or was stopped, so nothing is known of what fired
    digest: str = ""  # of every graph that a rewrite made, if asked for
    signs: dict[str, int] = field(default_factory=dict)  # Inductor's counters and the final operators, if asked for
    code: tuple[str, ...] = ()  # each module that Inductor generated, if asked for
    decisions: tuple[Rewrite, ...] = ()  # those below the graph passes
    nearby: frozenset[str] = frozenset()  # the jumps in code that leads to what was traced
    seconds: float = field(default=0.0, compare=False)  # that it took, in a review

    @property
    def gap(self) -> str:
        """What kept the stand-in for a GPU from a verdict, if anything did."""
        return self.detail.removeprefix(GAP) if self.detail.startswith(GAP) else ""

    @property
    def runs_right(self) -> bool:
        """A broken graph that still computes the right results hides no other fault."""
        return self.failure.graph_check if self.failure else self.status is Status.PASSED

    @property
    def fired_names(self) -> set[str]:
        return {rewrite.name for rewrite in (*self.fired, *self.decisions)}


class TensorInfo(NamedTuple):
    """`data` is a recipe for values like the tensor's, where that was asked for."""

    layout: Layout
    dtype: str
    requires_grad: bool
    on_cpu: bool
    data: Data | None = None
    per_rank: bool = False


# What each tensor of a case is, by name and index.
Values = dict[tuple[str, int | None], TensorInfo]
