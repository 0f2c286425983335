"""Works out a shrunk failure's cause: the function that went wrong, and the condition that its guard forgot.

Both are names, so a cause outlives a release that moves or rewords lines.
"""

from dataclasses import dataclass, replace

import msgspec

from fuzzer.model import edits, operators, traits
from fuzzer.model.case import Case, Fill, Node
from fuzzer.model.errors import Stopped
from fuzzer.model.events import Aspect, Event, Rewrite, Source
from fuzzer.model.findings import cause_id
from fuzzer.model.joins import JOIN_EDITS
from fuzzer.model.outcomes import DIED, Origin
from fuzzer.model.routes import Route
from fuzzer.model.traits import IN_PLACE
from fuzzer.model.vocabulary import FLOATS
from fuzzer.runner.runner import Runner
from fuzzer.triage import disguises, reduction
from fuzzer.triage.faults import Failing
from oracles import Kind

STRIDED, OFFSET, NON_FINITE, SCALES = "strided input", "storage offset", "non-finite data", ("alpha", "beta")
# What a guard can forget. Other traits, such as half precision, count only where none of these is needed.
_CONDITIONS = {*traits.NODE_EDITS, traits.MIXED, NON_FINITE}
# A base class can check these for all its subclasses, since they are not about any one operator.
_SHARED_CONDITIONS = {traits.MIXED, IN_PLACE, STRIDED}
# After autograd these are only ways to get a certain graph.
_TRACED_AWAY = {"training", "autocast"}
# With these a decomposition converts its operands before it computes.
_CONVERTING = {traits.MIXED, "half precision", "integers"}
# Each pair shares its lowering and its formula for gradients.
_TWINS = {name: name.replace("min", "max") for name in ("amin", "argmin", "cummin", "fmin", "min", "minimum")}
_LOUD = (Aspect.SHAPE, Aspect.DTYPE, Aspect.INVALID)
_WRONGS = {
    Aspect.INVALID: "leaves a graph that cannot run",
    Aspect.SHAPE: "gives a result of another shape",
    Aspect.DTYPE: "gives a result of another dtype",
    Aspect.VALUES: "gives other values",
    Aspect.GRADIENT: "gives other gradients",
    Aspect.STRIDE: "gives a result with other strides",
    Aspect.ACCEPTS: "runs a call that eager refuses",
}
_WORDS = {
    "alpha": "an `alpha`", "beta": "a `beta`", "rounding_mode": "a `rounding_mode`", "axis": "`axis=` for `dim=`",
    IN_PLACE: "an update in place", STRIDED: "an input that is not contiguous", "later call": "a second call",
    "empty tensor": "an empty tensor", OFFSET: "a storage offset",
}  # fmt: skip


@dataclass(frozen=True)
class Cause:
    """`needs` are the traits of a case without which the fault goes, and `operators` those that it must have.

    `is_vague` if another fault of the same function could have the same id. `is_guess` if the workers were stopped
    before the experiments were done.
    """

    id: str
    event: Event | None
    forgot: str
    needs: tuple[str, ...] = ()
    operators: tuple[str, ...] = ()
    is_vague: bool = False
    is_guess: bool = False

    @property
    def source(self) -> Source | None:
        return self.event.source if self.event else None


def cause_of(runner: Runner, failing: Failing) -> Cause:
    """From as many experiments as can be run before the workers are stopped."""
    event = _own_event(failing)
    if event and event.lapse:
        return Cause(cause_id(event.rewrite.name, event.lapse.name), event, f"`{event.rewrite.name}` {event.lapse}.")
    try:
        if plainer := disguises.strides_behind(runner, failing) or disguises.values_behind(runner, failing):
            return replace(cause_of(runner, plainer), needs=traits.conditions_of(failing.case))
        event = event or _watched(runner, failing)
        if stopped := _stopped_inside(failing, event):
            return stopped
        if event and event.aspect is Aspect.ALIAS:
            return _wrong_result(failing, event)
        failing = reduction.isolated(runner, failing)
        # Shrinking leaves a join as it is, and a corpus entry's case may keep what only showed the fault.
        for trait in traits.conditions_of(failing.case) if failing.route < Route.COMPILE else ():
            failing = failing.retried(runner, traits.without(failing.case, trait)) or failing
        return _wrong_result(
            failing, event, _loses_both_scales(runner, failing), disguises.alias_behind(runner, failing)
        )
    except Stopped:
        return replace(_stopped_inside(failing, event) or _wrong_result(failing, event), is_guess=True)


def telling_traits(failing: Failing) -> tuple[str, ...]:
    """Those of its traits that could be a part of its cause. With wrong strides, others only make something notice."""
    found, event = traits.conditions_of(failing.case), failing.failure.event
    return tuple(t for t in found if t == STRIDED) if event and event.aspect is Aspect.STRIDE else found


def _function(failing: Failing, event: Event | None) -> str:
    culprit = failing.graph_pass
    if event and event.function and (culprit or event.aspect):
        return event.function
    return culprit.name if culprit else "no_pass"


def _wrong_result(
    failing: Failing, event: Event | None, both_scales: bool = False, alias: Failing | None = None
) -> Cause:
    culprit, function, needs = failing.graph_pass, _function(failing, event), telling_traits(failing)
    aspect = (event and event.aspect) or Aspect.of((alias or failing).failure.kind)
    if culprit and aspect is Aspect.VALUES and failing.failure.non_finite and NON_FINITE not in needs:
        needs = (*needs, NON_FINITE)  # the program computes what an input could have held
    named = () if culprit else _operators_at_fault((alias or failing).case)
    if failing.failure.kind is Kind.CRASH and failing.failure.signature not in ("", Origin.EAGER):
        named = ()
    if aspect is Aspect.STRIDE and STRIDED in needs and _CONVERTING.intersection(needs):
        named = ()  # the strides are lost in converting the operand, whichever operator follows
    passes = f"`{failing.culprit.name}`" if failing.culprit else "every pass off"
    subject = f"`{function}`" if culprit else f"With {passes}, {' with '.join(named) or 'the program'}"
    if aspect is Aspect.ALIAS:
        forgot = f"{subject} hands on a view where eager makes a tensor of its own."
        return Cause(cause_id(function, aspect, *named), event, forgot, needs if alias else (), named)
    conditions, specific = _conditions({*needs, *SCALES * both_scales}, aspect, event)
    if event and event.has_common_guard:
        # Its patterns are registered for each dtype and for training, so those only decide which of them fires.
        conditions = conditions & {NON_FINITE} or conditions & traits.NODE_EDITS.keys() or conditions & {OFFSET}
        specific = bool(conditions)
        function = event.shared if specific or aspect in _LOUD else function
    elif event and event.shared and specific and conditions <= _SHARED_CONDITIONS:
        function = event.shared
    elif event and event.pattern and (aspect is Aspect.STRIDE or conditions & JOIN_EDITS.keys()):
        # These are for a pattern's guard to check, whichever of its helpers or replacements builds the result.
        function = event.rewrite.pattern or event.rewrite.name
    key = sorted(conditions)
    if not (specific and culprit) or aspect is Aspect.STRIDE:
        key += [aspect, failing.failure.signature, *sorted(_TWINS.get(name, name) for name in named)]
    if culprit and not specific:  # nothing says that two passes which share the function also share the mistake
        key += [culprit.name, *reduction.touched(failing, culprit.name)]
    elif culprit and culprit.pattern and culprit.name in failing.case.extra_passes:
        key += culprit  # users' patterns and replacements all have the same few names
    words = (" or " if both_scales else " together with ").join(_WORDS.get(c, c) for c in sorted(conditions))
    # Traits say nothing about indices or captured data.
    is_plain = not needs and all(s.dtype in FLOATS and s.data.fill is not Fill.CAPTURED for s in failing.case.inputs)
    why = (
        f": it does not allow for {words}"
        if words
        else ", and no unusual trait of the case is needed for that" * is_plain
    )
    return Cause(cause_id(function, *key), event, f"{subject} {_WRONGS[aspect]}{why}.", needs, named, not specific)


def _stopped_inside(failing: Failing, event: Event | None) -> Cause | None:
    """Where the culprit or torch itself does not come to a good end, the place says more than the case."""
    failure, culprit, function = failing.failure, failing.graph_pass, _function(failing, event)
    if failure.kind is Kind.RECURSION and failure.signature:
        return Cause(cause_id(failure.signature, failure.kind), event, f"`{failure.signature}` overflows the stack.")
    if event and event.aspect is Aspect.RAISES:
        # A missing key is a fact about the graph, which a base class can check.
        keyed_on = event.shared if event.shared and event.raised.startswith("KeyError") else function
        what = event.raised
        if event.has_common_guard:
            keyed_on, what = event.shared, what.partition(" when called by")[0]
        return Cause(cause_id(keyed_on, what), event, f"No guard keeps `{function}` from {event.raised}.")
    if failure.kind is Kind.TIMEOUT or failure.signature == DIED or (failure.inside and failure.inside == culprit):
        ending = "ends its process" if failure.kind is Kind.CRASH else "does not end"
        ending = f"leaves a graph that fails the check of its {failure.signature}" if failure.graph_check else ending
        subject = f"`{function}`" if failure.inside else f"The compilation{f' after `{function}`' * bool(culprit)}"
        named = () if culprit else _operators_at_fault(failing.case)
        return Cause(
            cause_id(function, failure.kind, failure.signature, *named), event, f"{subject} {ending}.", (), named
        )
    return None


def _conditions(needs: set[str], aspect: Aspect, event: Event | None) -> tuple[set[str], bool]:
    """What the fault needs as the rewrite sees it, and whether that is specific enough to tell mistakes apart."""
    if aspect is Aspect.STRIDE:  # other traits only decide whether anything notices
        return needs & {STRIDED}, STRIDED in needs
    if event and aspect is Aspect.DTYPE and (event.mixes_dtypes or event.pattern):  # whichever dtypes it is about
        needs = needs | {traits.MIXED}
    joins = [trait for trait in JOIN_EDITS if trait in needs]  # the second may only be how the first is reached
    if direct := needs & _CONDITIONS | set(joins[:1]):
        return direct, True
    return needs - (_TRACED_AWAY if event and event.aspect and not event.pre_grad else set()), False


def _operators_at_fault(case: Case) -> tuple[str, ...]:
    """With no pass at fault. Before an update, what comes earlier only supplies a tensor that is no input."""
    telling = reduction.telling_operators(case)
    in_order = [name for name in map(operators.name_of, case.nodes) if name in telling]
    return tuple(in_order[-1:]) if traits.has(case, IN_PLACE) else telling


def _own_event(failing: Failing) -> Event | None:
    event = failing.failure.event
    if failing.graph_pass is None:
        return failing.failure.raised_in
    return event if event and event.rewrite.name == failing.graph_pass.name else None


def _watched(runner: Runner, failing: Failing) -> Event | None:
    """The culprit's first change, or where it is defined if it kills its worker."""
    culprit = failing.culprit
    if culprit is None:
        return None
    is_visible = failing.graph_pass and not failing.outcome.lost
    seen = failing.probe(runner, watch=culprit, validates=False).watched if is_visible else None
    target = runner.catalog.targets.get(culprit.name)
    return seen or Event(Rewrite(culprit.name), target.source if target else None)


def _loses_both_scales(runner: Runner, failing: Failing) -> bool:
    """If the same line goes wrong for `beta` as for `alpha`, one fix cures both."""

    def swapped(node: Node) -> Node:
        other = dict(zip(SCALES, SCALES[::-1], strict=True))
        return msgspec.structs.replace(node, kwargs={other.get(key, key): arg for key, arg in node.kwargs.items()})

    case, event = edits.with_nodes(failing.case, swapped), failing.failure.event
    other = failing.retried(runner, case) if event and case != failing.case else None
    return bool(event and other and other.failure.event and other.failure.event.source == event.source)
