"""What is asked of a worker that judges a case, and what it answers. Nothing here imports torch."""

from dataclasses import dataclass, field
from enum import IntEnum, StrEnum
from typing import NamedTuple

from fuzzer.case.edits import mutates
from fuzzer.case.model import Case, Layout
from fuzzer.passes import Catalog, CustomPass
from oracles import Kind, Status

# CPU seconds for one probe. They only end runs that are stuck; `fusefuzz scale` finds mere slowness.
PASSES_SECONDS = 8.0
COMPILE_SECONDS = 150.0
SECONDS_PER_NODE = 0.1
FULL_PIPELINE_EVERY = 25


class Level(StrEnum):
    PASSES = "passes"
    COMPILE = "compile"


class Route(IntEnum):
    """How much of the compiler runs, cheapest first. All but COMPILE belong to the passes level."""

    PRE_GRAD = 0  # pre-grad passes alone
    TRACE = 1  # every pass, on a plain trace; for inference without updates in place
    AOT = 2  # every pass, through AOTAutograd, without Dynamo
    DYNAMO = 3  # the same behind Dynamo, which dynamic shapes, later calls and freezing need
    COMPILE = 4  # plain torch.compile


class Rewrite(NamedTuple):
    """A pass, or one pattern of it. In a set of switches, the empty pattern stands for all of the pass."""

    name: str
    pattern: str = ""


class Origin(StrEnum):
    """Where a failure arises that stays with every pass off."""

    EAGER = "eager"
    DECOMPOSITION = "decomposition"
    LOWERING = "lowering"
    GENERATED_CODE = "generated code"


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

    def resembles(self, other: "Failure | None") -> bool:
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
    graphs: tuple[str, str] | None = None  # before and after the watched pass
    branches: frozenset[str] = frozenset()
    lost: bool = False  # the worker died or was stopped, so nothing is known of what fired


@dataclass(frozen=True)
class Probe:
    """A job: judge `case` by one route.

    With `only`, no other pass runs; those in `without` never do. `screening` marks a case's first visit, which also
    tries more data if a pass fired. `valid_only` spares compiling a case that eager refuses.
    """

    case: Case
    route: Route
    custom: tuple[CustomPass, ...] = ()
    only: frozenset[Rewrite] | None = None
    without: frozenset[Rewrite] = frozenset()
    screening: bool = False
    valid_only: bool = False
    watch: Rewrite | None = None
    backend: str = "inductor"
    coverage: bool = False
    patience: float = 1.0

    @property
    def seconds(self) -> float:
        base = COMPILE_SECONDS if self.route is Route.COMPILE else PASSES_SECONDS
        size = (len(self.case.nodes) + len(self.case.inputs)) * (1 + len(self.case.later_calls))
        captured = sum(len(spec.data.captured) for spec in self.case.inputs)
        once = PASSES_SECONDS * bool(self.case.config.get("freezing"))  # its patterns are built at first use
        return self.patience * (base + size * SECONDS_PER_NODE * (1 + 2 * self.case.dynamic)) + captured / 1e6 + once

    def perform(self) -> Outcome:
        from fuzzer.execute.judge import judge

        return judge(self)


class Value(NamedTuple):
    layout: Layout
    dtype: str
    requires_grad: bool
    on_cpu: bool


@dataclass(frozen=True)
class Describe:
    """A job: what each tensor of `case` is in eager, by name and index. See `describe_values`."""

    case: Case
    or_as_traced: bool = False

    @property
    def seconds(self) -> float:
        return Probe(self.case, Route.AOT).seconds

    def perform(self) -> dict[tuple[str, int | None], Value]:
        from fuzzer.execute.program import describe_values

        return describe_values(self.case, self.or_as_traced)


def least_route(case: Case) -> Route:
    """The cheapest route that can hold `case`."""
    needs_dynamo = (
        case.dynamic
        or case.later_calls
        or case.config.get("freezing")
        or any(spec.dynamic_dims for spec in case.inputs)
        or (any(spec.base for spec in case.inputs) and any(map(mutates, case.nodes)))
        or any(node.scopes for node in case.nodes)
    )
    return Route.DYNAMO if needs_dynamo else Route.PRE_GRAD


def screening_route(case: Case, catalog: Catalog) -> Route:
    """The cheapest route that runs every pass that `case` switches on."""
    chosen = [
        target for target in catalog.targets.values() if (target.switch or target.extra) and target.enabled_in(case)
    ]
    early = bool(chosen) and all(target.pre_grad for target in chosen)
    # A few pre-grad cases go the whole way, where the default passes meet what the early ones made.
    return max(least_route(case), Route.PRE_GRAD if early and case.seed % FULL_PIPELINE_EVERY else Route.TRACE)
