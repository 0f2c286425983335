"""Cases drawn by Hypothesis, and a way to judge them one at a time. All share one worker, which starts at first use."""

import atexit
import functools
import warnings

from hypothesis import strategies as st
from msgspec.structs import replace

from fuzzer.api import arguments
from fuzzer.api.arguments import Names, PassLike
from fuzzer.model.case import Case
from fuzzer.model.errors import InputError
from fuzzer.model.passes import CustomPass
from fuzzer.model.routes import Level, Route, screening_route
from fuzzer.report.repro import repro_script
from fuzzer.runner.pool import LocalPool, machine_has_gpu
from fuzzer.runner.runner import Runner
from fuzzer.sources.draw import RANGE
from fuzzer.sources.generator import Generator, Selection
from fuzzer.triage.faults import Failing, lies_elsewhere
from oracles import Status


def cases(
    *, devices: Names = "cpu", dtypes: Names = (), families: Names = (), passes: Names = ()
) -> st.SearchStrategy[Case]:
    """A strategy for the cases that campaigns make. With `passes`, they aim at those of torch's own."""
    selection = arguments.selection_of(devices or "cpu", dtypes, families, passes)
    # Hypothesis resolves a deferred strategy before it starts to time draws, and starting the worker takes seconds.
    return st.deferred(lambda: _drawn(_generator(selection)))


def check_case(
    case: Case, custom_pass: PassLike | None = None, *, stage: str | None = None, level: str = Level.PASSES.value
) -> bool:
    """Judge one case, and return whether a pass under test rewrote it. Raises AssertionError with a repro script.

    With `custom_pass`, that pass alone is under test: a failure that stays without it is not raised.
    A case that gets no verdict tested nothing, so it gives False; an inconclusive one also gives a warning.
    """
    __tracebackhide__ = True
    compiles = arguments.level_of(level) is Level.COMPILE
    if not isinstance(case, Case):
        raise InputError(f"expected a case drawn from fuzzer.cases(), not {type(case).__name__}")
    custom = () if custom_pass is None else (arguments.located(custom_pass, stage),)
    runner = shared_runner(custom)
    runner.catalog.require_device(case.device)
    if compiles:
        runner.require_compiler(case.device)
    under_test = {name for name, target in runner.catalog.targets.items() if target.counts}
    if custom:
        case, under_test = replace(case, extra_passes=(custom[0].name,)), {custom[0].name}
    route = Route.COMPILE if compiles else screening_route(case, runner.catalog)
    outcome = runner.probe(case, route, screening=True)
    case = outcome.variant or case
    if (failure := outcome.failure) and not (
        custom and lies_elsewhere(runner, Failing(case, outcome, route), under_test)
    ):
        title = f"{failure.kind}: {failure.detail}"
        raise AssertionError(f"{title}\n\n{repro_script(case, failure, title, runner.pass_forms(case), False)}")
    if outcome.status is Status.INCONCLUSIVE:
        warnings.warn(f"the case is inconclusive: {outcome.detail}", stacklevel=2)
    judged = outcome.status in (Status.PASSED, Status.FAILED)
    return judged and any(rewrite.name in under_test for rewrite in outcome.fired)


@st.composite
def _drawn(draw: st.DrawFn, generator: Generator) -> Case:
    source = functools.partial(draw, st.integers(0, RANGE - 1))
    return generator.drawn(source, source)[0]


def _generator(selection: Selection) -> Generator:
    catalog = shared_runner(()).catalog
    for device in selection.devices:
        catalog.require_device(device)
    return Generator(catalog, selection)


@functools.cache
def shared_runner(custom: tuple[CustomPass, ...]) -> Runner:
    return Runner.open(_pool(), custom)


@functools.cache
def _pool() -> LocalPool:
    arguments.refuse_inside_worker()
    pool = LocalPool(1, machine_has_gpu())
    atexit.register(pool.close)
    return pool
