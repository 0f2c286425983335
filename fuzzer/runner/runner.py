"""The parent's handle on the workers: it asks about cases, and always gets an outcome."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from fuzzer.model import datasets
from fuzzer.model.case import Case, Ref
from fuzzer.model.decisions import Footprint
from fuzzer.model.errors import InputError, Stopped, UnknownOperator, WorkerLost, unknown
from fuzzer.model.events import Rewrite
from fuzzer.model.habits import Habits, are_kept
from fuzzer.model.operators import is_custom
from fuzzer.model.outcomes import DIED, GAP, IN_EAGER, IN_ORACLES, TOO_COSTLY, Failure, Origin, Outcome, Values
from fuzzer.model.passes import ADDMM_ACTIVATION, Catalog, CustomPass, PassForm, built_in_passes
from fuzzer.model.requests import (
    CollectEnvironment,
    Describe,
    DigestSite,
    Inspect,
    Probe,
    ProbeTogether,
    ProveToolchain,
    ReadCatalog,
    ReadPassForm,
    Rehearse,
)
from fuzzer.model.routes import Route
from fuzzer.model.vocabulary import FAKE_CUDA
from fuzzer.runner.executor import Executor
from fuzzer.runner.vetting import prove_toolchain
from oracles import Kind, Status

T = TypeVar("T")


@dataclass(frozen=True)
class Runner:
    """A case that breaks the `habits` is invalid."""

    executor: Executor
    catalog: Catalog
    custom: tuple[CustomPass, ...]
    habits: Habits = field(default_factory=dict)
    _digests: dict[DigestSite, str] = field(default_factory=dict, init=False, compare=False, repr=False)

    @classmethod
    def open(cls, executor: Executor, custom: tuple[CustomPass, ...] = ()) -> "Runner":
        names = [custom_pass.name for custom_pass in custom]
        if repeated := {name for name in names if names.count(name) > 1}:
            raise InputError(f"two custom passes are named {min(repeated)!r}; findings could not tell them apart")
        passes = (*custom, *(built_in for built_in in built_in_passes() if built_in.name not in names))
        try:
            return cls(executor, executor.run(ReadCatalog(passes)), passes)
        except WorkerLost as lost:
            raise InputError(f"loading the custom passes failed: {lost.reason}") from None

    def probe(self, case: Case, route: Route, fresh: bool = False, **options: Any) -> Outcome:
        return self.outcome_of(self.probe_for(case, route, **options), fresh)

    def probe_for(self, case: Case, route: Route, **options: Any) -> Probe:
        return Probe(case, route, self.passes_of(case), **options)

    def outcome_of(self, probe: Probe, fresh: bool = False) -> Outcome:
        """Judge a case. A dead or stuck worker is a failure of the case, unless the oracles were at work."""
        route = probe.route
        if probe.is_interpreted and self.catalog.no_interpreter:
            return Outcome(Status.INCONCLUSIVE, detail=GAP + self.catalog.no_interpreter)
        if self.habits and any(map(is_custom, probe.case.nodes)) and not self.describe(probe.case):
            return Outcome(Status.INVALID, detail="it calls an operator as no example does")
        try:
            return self.executor.run(probe, fresh)
        except UnknownOperator as error:
            return Outcome(Status.INVALID, detail=str(error))
        except WorkerLost as lost:
            if lost.from_outside:
                return Outcome(Status.INCONCLUSIVE, detail=lost.reason)
            if lost.note == IN_ORACLES:
                return Outcome(Status.INCONCLUSIVE, detail=TOO_COSTLY)
            if lost.note == IN_EAGER:
                return Outcome(Status.INCONCLUSIVE, detail=f"in eager, {lost.reason}")
            if probe.screening and not (lost.timed_out or lost.note):
                return self._by_each_dataset(replace(probe, screening=False), fresh)
            origin = Origin.GENERATED_CODE if route is Route.COMPILE and not lost.timed_out else Origin.LOWERING
            inside = Rewrite(*lost.note.split(" ")) if lost.note else None
            failure = Failure(
                Kind.TIMEOUT if lost.timed_out else Kind.CRASH,
                lost.reason,
                "" if lost.timed_out else DIED,
                inside=inside,
                origin=origin if route is Route.COMPILE else Origin.DECOMPOSITION,
            )
            return Outcome(Status.FAILED, failure, (inside,) if inside else (), detail=lost.reason, lost=True)

    def _by_each_dataset(self, probe: Probe, fresh: bool) -> Outcome:
        """A worker that has died cannot say on which data it did."""
        own = self.outcome_of(probe, fresh)
        others = [*datasets.variants(probe.case, with_edges=True), *(datasets.extremes(probe.case) * probe.thorough)]
        for other in others if own.status is Status.PASSED else ():
            if (outcome := self.outcome_of(replace(probe, case=other, valid_only=True), fresh)).failure:
                return replace(outcome, variant=other)
        return Outcome(Status.INCONCLUSIVE, detail="its worker died once") if own.status is Status.PASSED else own

    def outcomes_of(self, probes: Sequence[Probe]) -> Iterator[Outcome]:
        """Their C++ is built together. A case that does not pass so, or whose worker is lost, is probed alone."""
        for probe, outcome in zip(probes, self.built_together(probes), strict=True):
            yield outcome if outcome and outcome.status is Status.PASSED else self.outcome_of(probe)

    def built_together(self, probes: Sequence[Probe]) -> list[Outcome | None]:
        """None for each that a batch cannot judge. A failure may be due to a neighbour, so it is only a lead."""
        together, found = {i: probe for i, probe in enumerate(probes) if probe.suits_batch}, {}
        with contextlib.suppress(WorkerLost, UnknownOperator):
            if len(together) > 1:
                found = dict(zip(together, self.executor.run(ProbeTogether(tuple(together.values()))), strict=True))
        return [found.get(i) for i in range(len(probes))]

    def rehearse(self, case: Case, launches: bool, limit: float | None = None, **options: Any) -> Outcome:
        probe = self.probe_for(case, Route.COMPILE, **options)
        with contextlib.suppress(WorkerLost, UnknownOperator):
            return self.executor.run(Rehearse(probe, launches, limit))
        return Outcome(Status.INCONCLUSIVE, lost=True)

    def passing(self, probes: Sequence[Probe], together: bool = True) -> list[bool]:
        """Whether each passes. All workers take a share, whose C++ may be built `together`."""

        def share(part: Sequence[Probe]) -> list[bool]:
            outcomes = zip(part, self.built_together(part) if together else [None] * len(part), strict=True)
            return [(outcome or self.outcome_of(probe)).status is Status.PASSED for probe, outcome in outcomes]

        return self._shared(share, probes)

    def footprints(self, probes: Sequence[Probe], builds: bool = False) -> list[Footprint]:
        """Empty for one that costs its worker."""

        def share(part: Sequence[Probe]) -> list[Footprint]:
            with contextlib.suppress(WorkerLost, UnknownOperator):
                return self.executor.run(Inspect(tuple(part), builds))
            return [share([probe])[0] for probe in part] if len(part) > 1 else [Footprint()]

        return self._shared(share, probes)

    def _shared(self, work: Callable[[Sequence[Probe]], list[T]], probes: Sequence[Probe]) -> list[T]:
        width = max(min(self.executor.width, len(probes) // 2), 1)
        with ThreadPoolExecutor(width) as threads:
            parts = list(threads.map(work, (probes[first::width] for first in range(min(width, len(probes))))))
        return [parts[position % width][position // width] for position in range(len(probes))]

    def describe(
        self, case: Case, or_as_traced: bool = False, thorough: bool = False, captures: frozenset[Ref] = frozenset()
    ) -> Values:
        try:
            values = self.executor.run(Describe(case, self.passes_of(case), or_as_traced, thorough, captures))
        except (WorkerLost, UnknownOperator):
            return {}
        return values if are_kept(self.habits, case, values) else {}

    def digest(self, request: DigestSite) -> str:
        if request not in self._digests:
            self._digests[request] = self.executor.run(request)
        return self._digests[request]

    def environment(self) -> str:
        """What `collect_env` prints, or nothing once the workers are stopped."""
        with contextlib.suppress(Stopped, WorkerLost):
            return self.executor.run(CollectEnvironment())
        return ""

    def passes_of(self, case: Case) -> tuple[CustomPass, ...]:
        """Those that it switches on and, if it calls a custom operator, all others whose files could define that."""
        known = {custom_pass.name: custom_pass for custom_pass in self.custom}
        for name in case.extra_passes:
            if name not in known:
                raise InputError(f"{unknown('pass', name, known)}. Give a custom pass's file with --custom-pass")
        others = [name for name in known if name != ADDMM_ACTIVATION] * any(map(is_custom, case.nodes))
        return tuple(known[name] for name in dict.fromkeys((*case.extra_passes, *others)))

    def pass_forms(self, case: Case) -> list[PassForm]:
        forms = []
        for custom in self.passes_of(case):
            if custom.name not in case.extra_passes:
                forms.append(PassForm(custom, is_installed=False))
                continue
            try:
                forms.append(PassForm(custom, *self.executor.run(ReadPassForm(custom))))
            except (Stopped, WorkerLost):
                forms.append(PassForm(custom, is_class=f"class {custom.attribute}" in custom.source))
        return forms

    def require_compiler(self, device: str) -> None:
        """Raises InputError, with the cause, unless code for `device` can be built. Asking again is free."""
        if not self.catalog.runs_kernels(device):
            raise InputError(f"{device} cannot run kernels: {self.catalog.no_interpreter}")
        prove_toolchain(self.executor.run, ProveToolchain(device))

    def with_interpreter_tried(self) -> "Runner":
        """It may not fit a new release of torch or Triton. The passes of `fake-cuda` can still be tested then."""
        try:
            if self.catalog.runs_kernels(FAKE_CUDA):
                self.require_compiler(FAKE_CUDA)
        except InputError as error:
            return replace(self, catalog=replace(self.catalog, no_interpreter=str(error)))
        return self
