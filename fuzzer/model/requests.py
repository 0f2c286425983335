"""What can be asked of a worker. fuzzer/worker/dispatch.py says which function answers each request."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Generic, NamedTuple, TypeVar

from fuzzer.model.case import Case, Ref
from fuzzer.model.decisions import Footprint
from fuzzer.model.events import Rewrite, Source
from fuzzer.model.mapped import DataFile
from fuzzer.model.outcomes import Outcome, Values
from fuzzer.model.passes import Catalog, CustomPass, PassCode, PassSurvey
from fuzzer.model.routes import Route
from fuzzer.model.transcript import Transcript
from fuzzer.model.vocabulary import FAKE_CUDA

T_co = TypeVar("T_co", covariant=True)
# CPU seconds for one probe. They only end runs that are stuck; `fusefuzz scale` finds mere slowness.
PASSES_SECONDS = 8.0
COMPILE_SECONDS = 150.0
SECONDS_PER_NODE, SECONDS_IN_BATCH = 0.1, 3.0
# Compiling a program with more nodes can take minutes.
SLOW_TO_COMPILE_NODES = 150
# A user's large graph takes longer for each node than the limits of generated cases allow for.
PATIENCE = 4.0
SCRIPT_SECONDS = 600.0
# The suffix of a model that `torch.export.save` wrote. It stands for a script that compiles and calls the model.
EXPORTED = ".pt2"
# The exit status by which a script tells `git bisect run` to skip a commit.
CANNOT_TELL = 125
# The variable that names a folder in which workers share Inductor's precompiled header.
HEADER_CACHE = "FUSEFUZZ_HEADER_CACHE"
# The variable that has the folder of the installed torch and that of its patched copy, as a JSON list.
OVERLAY = "FUSEFUZZ_OVERLAY"


class Request(Generic[T_co]):
    """Picklable work whose answer is a T_co."""

    @property
    def seconds(self) -> float:
        """Its limit of CPU time."""
        return COMPILE_SECONDS


@dataclass(frozen=True)
class Reply:
    """`spent` asks for the worker to be replaced, as after a CUDA fault that poisons its context."""

    result: object = None
    error: BaseException | None = None
    spent: bool = False


class Span(NamedTuple):
    """The lines of a function. `file` starts at `torch/`."""

    file: str
    first: int
    last: int


class Tracing(NamedTuple):
    """The functions whose jumps are wanted. Unless `everywhere`, only passes call them.

    `watched` has lines, each with its file and the variables whose values count there.
    Below the passes, a function is nearby if it calls one of the `callees`, or has one of the `phrases` in its name.
    """

    spans: tuple[Span, ...] = ()
    everywhere: bool = False
    watched: tuple[tuple[str, int, frozenset[str]], ...] = ()
    callees: frozenset[str] = frozenset()
    phrases: frozenset[str] = frozenset()


@dataclass(frozen=True)
class Probe(Request[Outcome]):
    """Judge `case` by one route.

    With `only`, no other pass runs; those in `without` never do. `screening` marks a case's first visit, which also
    tries more data if a pass fired, and extreme data as well if it is `thorough`. `valid_only` spares compiling a case
    that eager refuses. With `validates`, a failure comes with the first rewrite whose two sides disagree. With
    `tracing`, the outcome has a digest too. If it `scouts`, it has the branches below the passes that are new to its
    worker.
    Unless it `compares`, the case is only compiled and run, to see what fires. `prelude` is run first, and changes
    torch for good, so it is for a fresh worker.
    """

    case: Case
    route: Route
    custom: tuple[CustomPass, ...] = ()
    only: frozenset[Rewrite] | None = None
    without: frozenset[Rewrite] = frozenset()
    screening: bool = False
    thorough: bool = False
    scouts: bool = False
    valid_only: bool = False
    validates: bool = True
    watch: Rewrite | None = None
    backend: str = "inductor"
    coverage: bool = False
    regions: bool = False
    patience: float = 1.0
    tracing: Tracing | None = None
    signs: bool = False
    keeps_code: bool = False
    compares: bool = True
    prelude: str = ""

    @property
    def suits_batch(self) -> bool:
        """A later call may compile anew, and Dynamo would then serve the first call with that code too."""
        is_plain = not (self.coverage or self.tracing or self.signs or self.case.later_calls or self.case.ranks)
        has_kernels_apart = self.case.device == "cpu" and not self.case.config.get("cpp_wrapper")
        return self.route is Route.COMPILE and has_kernels_apart and is_plain

    @property
    def is_interpreted(self) -> bool:
        return self.route is Route.COMPILE and self.case.device == FAKE_CUDA and self.backend == "inductor"

    @property
    def seconds(self) -> float:
        base = COMPILE_SECONDS if self.route is Route.COMPILE else PASSES_SECONDS
        size = (len(self.case.nodes) + len(self.case.inputs)) * (1 + len(self.case.later_calls))
        captured = sum(len(spec.data.captured) for spec in self.case.inputs)
        once = PASSES_SECONDS * bool(self.case.config.get("freezing"))  # its patterns are built at first use
        return self.patience * (base + size * SECONDS_PER_NODE * (1 + 2 * self.case.dynamic)) + captured / 1e6 + once


@dataclass(frozen=True)
class ProbeTogether(Request[list[Outcome | None]]):
    """The outcomes when their C++ is built as one file, with None for each that has none so."""

    probes: tuple[Probe, ...]

    @property
    def seconds(self) -> float:
        return max(probe.seconds for probe in self.probes) + SECONDS_IN_BATCH * len(self.probes)


@dataclass(frozen=True)
class Rehearse(Request[Outcome]):
    """Compile a case, but build no C++ and judge nothing. The outcome has its branches, and a digest of its code.

    Triton's kernels are interpreted only if it `launches` them. It is given up after a `limit` of CPU seconds.
    """

    probe: Probe
    launches: bool = True
    limit: float | None = None

    @property
    def seconds(self) -> float:
        return self.probe.seconds


@dataclass(frozen=True)
class Inspect(Request[list[Footprint]]):
    """What of torch each probe's compilation runs. Unless it `builds`, C++ is only generated."""

    probes: tuple[Probe, ...]
    builds: bool = False

    @property
    def seconds(self) -> float:
        return PATIENCE * max(probe.seconds for probe in self.probes)


@dataclass(frozen=True)
class Describe(Request[Values]):
    """What each tensor of `case` is in eager. See `describe_values`."""

    case: Case
    custom: tuple[CustomPass, ...] = ()
    or_as_traced: bool = False
    thorough: bool = False
    captures: frozenset[Ref] = frozenset()

    @property
    def seconds(self) -> float:
        return Probe(self.case, Route.AOT).seconds


@dataclass(frozen=True)
class CheckOperators(Request[None]):
    """Raises InputError unless this torch, or the file of one of the passes, has each operator of `case`."""

    case: Case
    custom: tuple[CustomPass, ...] = ()


@dataclass(frozen=True)
class ReadParameters(Request[tuple[tuple[str, str], ...]]):
    """The name and type of each parameter of an operator that has a default, from ATen's schemas."""

    name: str


@dataclass(frozen=True)
class SurveyPass(Request[PassSurvey]):
    """What a pass declares, once it is loaded. `custom` has the pass unless it is torch's."""

    name: str
    custom: tuple[CustomPass, ...]


@dataclass(frozen=True)
class MapPasses(Request[dict[Rewrite, PassCode]]):
    """The code of each of torch's rewrites, with the functions that lie in `files` or among the passes."""

    files: tuple[str, ...]


@dataclass(frozen=True)
class MapOperators(Request[list[Rewrite]]):
    """The decompositions and lowerings that run the functions of `spans`, or a backend's methods of these `names`.

    If there are none, it gives the few whose own code has the rarest of the `words`.
    """

    spans: tuple[Span, ...]
    names: tuple[str, ...]
    words: tuple[str, ...] = ()


@dataclass(frozen=True)
class Instantiate(Request[Case | None]):
    """A program that eager accepts, and that has the form of a pattern or calls operators which a pass names.

    `key` decides what is tried, and `dtypes` are the floating-point types to choose from.
    """

    rewrite: Rewrite
    custom: tuple[CustomPass, ...]
    device: str
    dtypes: tuple[str, ...]
    key: int
    ranks: tuple[int, ...] = ()  # the sizes of group to choose from, if the pass needs one


@dataclass(frozen=True)
class SampleOperator(Request[Case | None]):
    """One call from torch's OpInfo, on drawn data. If an ATen `operator` is named, the call leads to it.

    If it is `direct`, the case calls that operator itself, with arguments like those that reached it. Unless it is
    `persistent`, only OpInfos with a name like the operator's are searched for it.
    """

    operator: str
    device: str
    dtypes: tuple[str, ...]
    key: int
    direct: bool = False
    persistent: bool = True


@dataclass(frozen=True)
class ReadCatalog(Request[Catalog]):
    """What torch offers where the workers are. It also loads `custom`, to fail early if one is broken."""

    custom: tuple[CustomPass, ...] = ()


@dataclass(frozen=True)
class DigestTorch(Request[dict[str, str]]):
    """A digest of each of torch's source files and binaries, by its path from `torch/` on."""


@dataclass(frozen=True)
class DigestSite(Request[str]):
    """A digest of the code of a pass that has a line at `source`. With no `source`, it is of the compiler."""

    source: Source | None = None
    pass_name: str = ""
    custom: tuple[CustomPass, ...] = ()
    with_passes: bool = False


@dataclass(frozen=True)
class ReadExcerpt(Request[str]):
    """The lines around one of torch's."""

    source: Source


@dataclass(frozen=True)
class ProveToolchain(Request[None]):
    """Raises InputError, with the cause, unless a trivial program compiles for `device`.

    `afresh` takes a new one all the way through torch.compile. Otherwise each worker tries once, and on the CPU leaves
    out torch's headers, which take seconds.
    """

    device: str
    afresh: bool = False


@dataclass(frozen=True)
class CollectEnvironment(Request[str]):
    """What `python -m torch.utils.collect_env` prints where the workers are."""


@dataclass(frozen=True)
class ReadPassForm(Request[tuple[bool, bool, bool]]):
    """The first fields of a custom pass's PassForm."""

    custom: CustomPass


@dataclass(frozen=True)
class RunRepro(Request[int]):
    """A repro script's exit status: 1, 0 or CANNOT_TELL. It runs in the worker, where torch is loaded.

    `files` are put beside it, by relative path: a worker on another machine needs the copies of custom passes.
    """

    script: str
    case_file: str
    files: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class CountBranches(Request[dict[str, tuple[int, int]]]):
    """Each pass's branch coverage, from the features that a run has reached."""

    features: frozenset[str]
    custom: tuple[CustomPass, ...]


@dataclass(frozen=True)
class Script:
    """A program of the user's. The cases of its graphs keep large values in `data`.

    If it `keeps_all`, cases are made of many calls of each graph, and otherwise of the first and of wrong ones.
    `prelude` runs as soon as it has imported the compiler. With `ranks`, so many are started as torchrun would.
    """

    path: Path
    arguments: tuple[str, ...] = ()
    data: DataFile | None = None
    keeps_all: bool = False
    prelude: str = ""
    ranks: int = 0


@dataclass(frozen=True)
class CaptureScript(Request[Transcript]):
    """For a fresh worker. The script's graphs run in eager, and no call is judged."""

    script: Script

    @property
    def seconds(self) -> float:
        return SCRIPT_SECONDS
