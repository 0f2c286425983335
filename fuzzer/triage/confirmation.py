"""Confirms a finding with plain torch.compile, with and without its pass, and gathers what its report shows."""

import contextlib
from dataclasses import replace

import msgspec

from fuzzer.model import operators, traits
from fuzzer.model.case import Case, Node, Ref
from fuzzer.model.errors import Stopped
from fuzzer.model.evidence import AGREES, WITHOUT_PASS, Evidence
from fuzzer.model.outcomes import Origin, Outcome
from fuzzer.model.routes import Route
from fuzzer.runner.runner import Runner
from fuzzer.triage.causes import Cause
from fuzzer.triage.faults import Failing, is_due_to, without
from oracles import Kind, Status

CUT_SHORT = "the run ended before torch.compile had answered"
_PRODUCTS = ("mm", "matmul", "linear")


def as_reported(failing: Failing) -> Failing:
    """On a GPU, pad_mm times a product with unaligned sizes before other passes see it, and an invalid one then raises.

    That would hide the fault from the repro, although the same call with aligned sizes has it.
    """
    case = failing.case
    timed = case.device != "cpu" and not case.config.get("force_shape_pad")
    multiplies = any(operators.name_of(node).endswith(_PRODUCTS) for node in case.nodes)
    if failing.failure.kind is Kind.ACCEPTS_INVALID and timed and multiplies:
        return replace(failing, case=msgspec.structs.replace(case, config=case.config | {"shape_padding": False}))
    return failing


def confirm(runner: Runner, failing: Failing, evidence: Evidence, compiles: bool) -> Failing | None:
    """Fills in `evidence`. Gives the failure by a fuller route if there it turns out not to be the culprit's.

    A short route leaves out stages that may go wrong in the same way, and then the repro would outlive the fix.
    """
    device = runner.catalog.confirming_device(failing.case.device) if compiles else None
    try:
        if device:
            case = msgspec.structs.replace(failing.case, device=device)
            return _compile(runner, replace(failing, case=case), evidence, is_moved=case != failing.case)
        outcome = failing.probe(runner, route=Route.TRACE, only=None) if failing.route < Route.TRACE else None
        fuller = Failing(failing.case, outcome, Route.TRACE) if outcome else None
        if failing.culprit and fuller and failing.failure.shows_like(fuller.outcome.failure):
            return fuller if is_due_to(runner, fuller, {failing.culprit.name}) is False else None
    except Stopped:
        evidence.obstacle = CUT_SHORT if device and evidence.confirmed is None else ""
    return None


def by_original(runner: Runner, original: Failing, cause: Cause) -> Evidence | None:
    """Lowering treats tiny tensors in its own ways, so a case may show before shrinking what it does not after.

    It may also hold another fault of the same pass, and that confirms nothing.
    """
    evidence = Evidence(original.failure, event=cause.event)
    confirm(runner, original, evidence, compiles=True)
    if not evidence.confirmed:
        return None
    if not cause.fault.traits:
        return evidence if evidence.failure.kind is original.failure.kind else None
    device = runner.catalog.confirming_device(original.case.device)
    case = msgspec.structs.replace(traits.without(original.case, cause.fault.traits[0]), device=device)
    with contextlib.suppress(Stopped):
        control = original.probe(runner, case, Route.COMPILE, only=None, validates=False)
        if control.status is not Status.INCONCLUSIVE and not evidence.failure.shows_like(control.failure):
            return evidence
    return None


def with_results_used(runner: Runner, failing: Failing) -> Failing | None:
    """torch.compile makes an output anew if it is a view of an input, whatever the passes did. Not so its users."""
    if failing.failure.kind is not Kind.VALUES:
        return None
    users = tuple(Node(f"{ref.name}.used{i}", "operator.mul", (ref, 2)) for i, ref in enumerate(failing.case.outputs))
    outputs = tuple(Ref(user.name) for user in users)
    case = msgspec.structs.replace(failing.case, nodes=failing.case.nodes + users, outputs=outputs)
    with contextlib.suppress(Stopped):
        if failing.failure.shows_like((outcome := failing.probe(runner, case)).failure):
            return replace(failing, case=case, outcome=outcome)
    return None


def _compile(runner: Runner, failing: Failing, evidence: Evidence, is_moved: bool) -> Failing | None:
    own, culprit = failing.failure, failing.culprit
    is_plain = failing.route is Route.COMPILE and failing.only is None and not is_moved
    outcome = failing.outcome if is_plain else failing.probe(runner, route=Route.COMPILE, only=None)
    failure, compiled = outcome.failure, Failing(failing.case, outcome, Route.COMPILE)
    # A difference between eager and float64 is no evidence about the compiler, nor the other way round.
    if failure and (failure.origin is Origin.EAGER) != (own.origin is Origin.EAGER):
        failure, outcome = None, Outcome(Status.PASSED)
    if own.origin is not Origin.EAGER:
        evidence.ablation["inductor"] = result_of(outcome)
    if own.in_kernel:  # a GPU lets these pass, unless it happens to run the kernel in the same way
        shows = failure is not None and failure.kind is (own.in_kernel.shown_as or Kind.CRASH)
        evidence.confirmed = shows or None
        return None
    if outcome.status is Status.INCONCLUSIVE or (
        failure and failure.kind is Kind.TIMEOUT is not own.kind and not culprit
    ):
        evidence.obstacle = outcome.detail
        return None
    due: bool | None = failure is not None
    if failure and culprit:
        control = without(runner, compiled, {culprit.name})
        evidence.ablation[WITHOUT_PASS] = result_of(control)
        due = is_due_to(runner, compiled, {culprit.name}, control)
        if due is None or (not due and failure.kind is Kind.TIMEOUT):
            evidence.obstacle = f"without the pass: {control.detail}"
            return None
    evidence.confirmed = due
    if failure and due:
        evidence.failure = failure
    return compiled if failure and not due and own.shows_like(failure) else None


def add_context(runner: Runner, failing: Failing, evidence: Evidence) -> None:
    """The other backends and the nearest case that passes, as far as they can be had before the workers are stopped."""
    if failing.failure.kind is Kind.TIMEOUT:
        return
    with contextlib.suppress(Stopped):
        if failing.route is not Route.COMPILE:
            evidence.nearest = _nearest_passing(runner, failing)
        device = runner.catalog.confirming_device(failing.case.device)
        for backend in ("eager", "aot_eager") if device and "inductor" in evidence.ablation else ():
            case = msgspec.structs.replace(failing.case, device=device)
            evidence.ablation[backend] = result_of(runner.probe(case, Route.COMPILE, backend=backend))


def _nearest_passing(runner: Runner, failing: Failing) -> tuple[str, Case] | None:
    case = failing.case
    others = [(f"without {trait}", traits.without(case, trait)) for trait in traits.traits_of(case)]
    if failing.culprit and case.config and failing.culprit.name not in case.extra_passes:
        others.append(("under the default config", msgspec.structs.replace(case, config={}, extra_passes=())))
    passing = (other for other in others if failing.probe(runner, other[1], validates=False).status is Status.PASSED)
    return next(passing, None)


def result_of(outcome: Outcome) -> str:
    if outcome.failure:
        return f"fails ({outcome.failure.kind})"
    results = {Status.PASSED: AGREES, Status.INVALID: "raises, as eager does"}
    return results.get(outcome.status, "inconclusive")
