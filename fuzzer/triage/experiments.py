"""Compiles a shrunk failure below the graph passes in other ways, to learn what mends it and what runs only for it."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import msgspec

from fuzzer.model.case import Case, Input, Layout, ListOf, Node, Ref
from fuzzer.model.decisions import DECOMPOSITION, LOWERING, RECOMPUTATION, Footprint
from fuzzer.model.events import Rewrite
from fuzzer.model.outcomes import Origin
from fuzzer.model.requests import Probe
from fuzzer.model.routes import Route, least_route
from fuzzer.model.vocabulary import FAKE_CUDA, FLOATS, is_safe_setting
from fuzzer.runner.runner import Runner
from fuzzer.triage.faults import Failing
from oracles import Kind, Status

MAX_OPERATORS, MAX_CHECKS, MAX_NEIGHBOURS = 8, 10, 4
NO_VECTORS = {"cpp.simdlen": 0}
# Settings that are no flags, or that make the compiler do more. The narrowest are first.
_OTHER_SETTINGS: tuple[dict[str, Any], ...] = (
    {"unroll_reductions_threshold": 1},
    {"emulate_precision_casts": True},
    {"max_fusion_size": 1},
)


class Switch(NamedTuple):
    """One way to compile a case otherwise: with a `decision` refused, or with `settings`.

    It `is_common` if it changes the compilation of nearly any program.
    """

    decision: Rewrite | None = None
    settings: Mapping[str, Any] = {}
    is_common: bool = False


@dataclass
class Experiments:
    """`own` is the footprint of the failure, and `usual` that of an everyday program.

    `mending` are the switches with which the case passes, the narrowest first. `right` has the footprints of similar
    compilations that pass, and `wrong` those of others that fail alike.
    """

    failing: Failing
    own: Footprint
    usual: Footprint
    mending: list[Switch] = field(default_factory=list)
    right: list[Footprint] = field(default_factory=list)
    wrong: list[Footprint] = field(default_factory=list)
    other_backend: Status | None = None
    on_other_backend: Footprint = field(default_factory=Footprint)

    @property
    def refusals(self) -> list[Rewrite]:
        return [switch.decision for switch in self.mending if switch.decision]


def experiments_on(runner: Runner, failing: Failing) -> Experiments:
    case, route = failing.case, max(failing.route, Route.TRACE, least_route(failing.case))
    plain = runner.probe_for(case, route, validates=False)
    builds = failing.failure.kind is Kind.CRASH and failing.failure.origin is Origin.GENERATED_CODE
    (own,) = runner.footprints([plain], builds and not failing.outcome.lost)
    neighbours = [replace(plain, case=other) for other in failing.neighbours[-MAX_NEIGHBOURS:]]
    usual, *right = runner.footprints([replace(plain, case=_everyday(case)), *neighbours])
    found = Experiments(failing, own, usual, right=right)
    switches = _switches(runner, found, route)
    passed = runner.passing([_switched(plain, switch) for switch in switches], together=not builds)
    found.mending = [switch for switch, mends in zip(switches, passed, strict=True) if mends]
    _split_groups(runner, plain, found)
    if route is Route.COMPILE:
        _add_contrasts(runner, plain, found)
    return found


def _switched(probe: Probe, switch: Switch) -> Probe:
    case = msgspec.structs.replace(probe.case, config=probe.case.config | dict(switch.settings))
    return replace(probe, case=case, without=frozenset(filter(None, [switch.decision])))


def _everyday(like: Case) -> Case:
    """What it runs is in nearly any compilation: broadcasting, a view, a fusion and a reduction."""
    dtype = next((spec.dtype for spec in like.inputs if spec.dtype in FLOATS), "float32")
    shapes = {"x": (6, 4, 35), "w": (35,), "y": (24, 35)}
    inputs = tuple(Input(name, Layout(shape), dtype, requires_grad=like.training) for name, shape in shapes.items())
    nodes = (
        Node("a", "torch.mul", (Ref("x"), Ref("w"))),
        Node("b", "torch.flatten", (Ref("a"), 0, 1)),
        Node("c", "torch.add", (Ref("b"), Ref("y"))),
        Node("d", "torch.sum", (Ref("c"), ListOf((1,)), True)),
        Node("e", "torch.mul", (Ref("d"), 2)),
        Node("f", "torch.add", (Ref("c"), Ref("e"))),
    )
    is_dynamic = like.dynamic or any(spec.dynamic_dims for spec in like.inputs)
    return Case(inputs, nodes, (Ref("f"), Ref("e")), like.device, training=like.training, dynamic=is_dynamic)


def _switches(runner: Runner, found: Experiments, route: Route) -> list[Switch]:
    """A failure that needs no generated code is in a decomposition or a recomputation, if it is in any decision."""
    own, usual, case = found.own, found.usual, found.failing.case

    def refusing(most: int, *stages: str) -> list[Switch]:
        made = [Switch(each, is_common=each in usual.owners) for each in own.owners if each.name in stages]
        return sorted(made, key=lambda switch: switch.is_common)[:most]

    switches = refusing(2 * MAX_OPERATORS, DECOMPOSITION) + refusing(MAX_OPERATORS, RECOMPUTATION)
    flags = [key for key in own.flags if is_safe_setting(key, False)]
    switches += [Switch(settings={key: False}) for key in flags if key not in usual.flags or key in case.config]
    if route is Route.COMPILE:
        checks = {each.name for each in own.owners} - {DECOMPOSITION, RECOMPUTATION, LOWERING}
        switches += [switch for switch in refusing(MAX_CHECKS, *checks) if not switch.is_common]
        switches += refusing(MAX_OPERATORS, LOWERING)
        common = [{key: False for key in flags if key in usual.flags and key not in case.config}, *_OTHER_SETTINGS]
        common += [NO_VECTORS] * (case.device == "cpu")
        switches += [Switch(None, each, True) for each in common if each and each.keys() <= runner.catalog.settings]
    return sorted(switches, key=lambda switch: switch.is_common)


def _split_groups(runner: Runner, plain: Probe, found: Experiments) -> None:
    """The flags that every program reads were switched off together. Splitting finds one that mends, if any does."""
    for group in [switch for switch in found.mending if len(switch.settings) > 1]:
        keys = list(group.settings)
        while len(keys) > 1:
            parts = [part for part in (keys[0::4], keys[1::4], keys[2::4], keys[3::4]) if part]
            passed = runner.passing([_switched(plain, Switch(None, dict.fromkeys(part, False))) for part in parts])
            keys = next((part for part, mends in zip(parts, passed, strict=True) if mends), [])
        place = found.mending.index(group)
        found.mending[place : place + 1] = [Switch(None, {key: False}, True) for key in keys]


def _add_contrasts(runner: Runner, plain: Probe, found: Experiments) -> None:
    """A fallback tells nothing of the lines inside a lowering, but the other switches leave most of them in use."""
    case, failure = plain.case, found.failing.failure
    telling = [s for s in found.mending if not s.decision or s.decision.name not in (DECOMPOSITION, LOWERING)]
    probes = [_switched(plain, switch) for switch in telling[:MAX_NEIGHBOURS]]
    device = FAKE_CUDA if case.device == "cpu" else "cpu"
    other, fails_too = replace(plain, case=msgspec.structs.replace(case, device=device)), False
    if runner.catalog.runs_kernels(device):
        outcome = runner.outcome_of(other)
        fails_too = outcome.failure is not None and (outcome.failure.kind is Kind.CRASH) == (failure.kind is Kind.CRASH)
        if fails_too or outcome.status is Status.PASSED:
            found.other_backend, probes = outcome.status, [*probes, other]
    found.right += runner.footprints(probes)
    if found.other_backend:
        found.on_other_backend = found.right[-1]
    if fails_too:
        found.wrong.append(found.right.pop())
