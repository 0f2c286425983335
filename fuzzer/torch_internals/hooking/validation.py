"""Runs the graph before a change against the graph after it, and finds the first node at which they part."""

import contextlib
import copy
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from fuzzer.model.case import Case, Layout
from fuzzer.model.events import Aspect
from fuzzer.model.vocabulary import FAKE_CUDA, real_device
from fuzzer.torch_internals.hooking.journal import Change
from fuzzer.torch_internals.hooking.snapshots import NodeRaised, Snapshot, position_of, recorded_value
from fuzzer.torch_internals.running import fake_cuda, program
from fuzzer.torch_internals.running.ranks import Ranks, RanksDisagree
from oracles import Kind, Verdict, compare

# Later steps may undo these, so they count only if the whole program fails in such a way.
_MENDABLE = (Kind.STRIDE, Kind.ALIAS, Kind.ACCEPTS_INVALID)
_RAISING = (Kind.CRASH, Kind.RECURSION, Kind.TIMEOUT)


@dataclass(frozen=True)
class Difference:
    """`old` is the node of the earlier graph whose place `new` took. Either is None if it is not known.

    Unless it `is_located`, the two are only the first pair of the change, and were not seen to differ.
    """

    aspect: Aspect
    detail: str
    old: Node | None = None
    new: Node | None = None
    is_located: bool = False


class NodeValue(NamedTuple):
    """A node's tensor, with its data and version from before any update."""

    tensor: Tensor
    data: Tensor
    version: int

    @property
    def is_updated(self) -> bool:
        """Directly, or through any view of its storage."""
        return self.tensor._version != self.version


Values = dict[Node, NodeValue]


@dataclass(frozen=True)
class Validator:
    """`inputs` are those of the call that failed, and `arguments` what its graphs were given, by placeholder.

    With ranks, `changes` are those of each in turn.
    """

    case: Case
    inputs: list[Tensor]
    arguments: Mapping[str, Any]
    changes: Sequence[Change] = ()

    def difference(self, change: Change, failure: Kind) -> Difference | None:
        """None if the two sides agree, or if they cannot be compared."""
        peers = self._on_each_rank(change)
        before, after = [c.before for c in peers if c.before], [c.after for c in peers if c.after]
        if not len(peers) == len(before) == len(after) > 0 or any(map(_needs_lowering, after)):
            return None
        gradients = change.pre_grad and self.case.training
        given = [self._given(snapshot, rank) for rank, snapshot in enumerate(before)]

        def inputs() -> list[Any]:
            return [value for own in copy.deepcopy(given) for value in own.values()]

        def function(snapshots: list[Snapshot], keep: Callable[[Node, Any], None] | None = None) -> Callable[..., Any]:
            own = [
                self._function(snapshot, change.pre_grad, names, keep if rank == 0 else None)
                for rank, (snapshot, names) in enumerate(zip(snapshots, given, strict=True))
            ]
            return Ranks(own) if self.case.ranks else own[0]

        verdict = compare(function(before), function(after), inputs, gradients=gradients)
        if verdict.kind is None or (verdict.kind in _MENDABLE and failure not in _MENDABLE):
            return None
        if verdict.kind is Kind.CRASH and failure not in _RAISING and change.pre_grad:
            return None  # tracing took this graph, and it ran in the end
        with torch.set_grad_enabled(gradients):
            values = (_values(functools.partial(function, side), inputs()) for side in (before, after))
            return _located(change, verdict, *values)

    def _on_each_rank(self, change: Change) -> Sequence[Change]:
        """Empty for a later rank's change, and if the passes did not do as much on each."""
        if self.case.ranks < 2:
            return [change]
        count, rest = divmod(len(self.changes), self.case.ranks)
        place = next((i for i, other in enumerate(self.changes[:count]) if other is change), None)
        peers = () if rest or place is None else self.changes[place::count]
        return peers if all(peer.rewrite == change.rewrite for peer in peers) else ()

    def _function(
        self, snapshot: Snapshot, pre_grad: bool, given: dict[str, Any], keep: Callable[[Node, Any], None] | None = None
    ) -> Callable[..., Any]:
        if sizes := _sizes(snapshot, given):  # a pass may write one straight into a node, which only tracing can run
            snapshot = snapshot.with_arguments(lambda argument: _concrete(argument, sizes))

        def perform(node: Node, function: Any, args: Any, kwargs: Any) -> Any:
            if not pre_grad and function is torch.ops.aten.view.default:
                function = torch.ops.aten.reshape.default  # lowering treats the two alike
            if self.case.device == FAKE_CUDA:
                function, args, kwargs = fake_cuda.on_cpu(self.case, function, args, kwargs)
            result = function(*args, **kwargs)
            if keep:
                keep(node, result)
            return result

        def run(*args: Any) -> Any:
            return snapshot.run(dict(zip(given, args, strict=True)), perform)

        return program.under_autocast(self.case, run) if pre_grad else run

    def _given(self, snapshot: Snapshot, rank: int) -> dict[str, Any]:
        placeholders = [node for node, call in snapshot.calls.items() if call.op == "placeholder"]
        inputs = self.inputs[rank * len(self.inputs) // (self.case.ranks or 1) :]
        given: dict[str, Any] = {node.name: self._tensor_for(node, inputs) for node in placeholders}
        sizes = _sizes(snapshot, given)
        for node in (node for node in placeholders if given[node.name] is None):
            given[node.name] = self.arguments.get(node.name, _concrete(recorded_value(node), sizes))
        return given

    def _tensor_for(self, node: Node, inputs: list[Tensor]) -> Tensor | None:
        """What reached the placeholder. Where the graph never ran, it is the case's input, or else random data."""
        wanted, candidates = recorded_value(node), [self.arguments.get(node.name)]
        if (position := position_of(node)) is not None:
            candidates += inputs[position : position + 1]
        if wanted is None:
            return next((tensor for tensor in reversed(candidates) if isinstance(tensor, Tensor)), None)
        if not isinstance(wanted, Tensor):
            return None
        fitting = [tensor for tensor in candidates if isinstance(tensor, Tensor) and _fits(tensor, wanted)]
        return fitting[0] if fitting else _random_like(wanted, real_device(self.case.device))


def _values(function: Callable[[Callable[[Node, Any], None]], Callable[..., Any]], inputs: list[Any]) -> Values:
    """As far as the graph runs. `function` makes one that tells its argument of each result."""
    values = {}

    def keep(node: Node, result: Any) -> None:
        if isinstance(result, Tensor) and result.layout is torch.strided:
            values[node] = NodeValue(result, result.detach().clone(), result._version)

    with contextlib.suppress(NodeRaised, RanksDisagree):
        function(keep)(*inputs)
    return values


def _needs_lowering(snapshot: Snapshot) -> bool:
    return any(hasattr(call.target, "_inductor_lowering_function") for call in snapshot.calls.values())


def _sizes(snapshot: Snapshot, given: Mapping[str, Any]) -> dict[Any, int]:
    """What each symbolic size of the graph's inputs is in this call."""
    return {
        symbol.node.expr: size
        for node, call in snapshot.calls.items()
        if call.op == "placeholder"
        and isinstance(tensor := given.get(node.name), Tensor)
        and isinstance(wanted := recorded_value(node), Tensor)
        for symbol, size in zip(list[Any](wanted.shape), tensor.shape, strict=True)
        if isinstance(symbol, torch.SymInt)
    }


def _concrete(value: Any, sizes: Mapping[Any, int]) -> Any:
    if isinstance(value, torch.SymInt) and (expression := value.node.expr.subs(sizes)).is_number:
        return int(expression)
    return _hint(value)


def _hint(number: Any) -> Any:
    return number.node.hint if isinstance(number, torch.SymInt | torch.SymFloat | torch.SymBool) else number


def _fits(tensor: Tensor, wanted: Tensor) -> bool:
    sizes = zip(tensor.shape, wanted.shape, strict=False)
    same_sizes = all(not isinstance(expected, int) or size == expected for size, expected in sizes)
    return same_sizes and (tensor.dtype, tensor.dim()) == (wanted.dtype, wanted.dim())


def _random_like(wanted: Tensor, device: str) -> Tensor:
    shape, strides = (tuple(_hint(n) or 0 for n in numbers) for numbers in (wanted.shape, wanted.stride()))
    data = torch.randn(Layout(shape, strides).extent, generator=torch.Generator().manual_seed(0))
    return (data if wanted.is_floating_point() else data > 0).to(device, wanted.dtype).as_strided(shape, strides)


def _located(change: Change, verdict: Verdict, before: Values, after: Values) -> Difference:
    """A wrong dtype makes the next product raise, a wrong stride the next view, and an alias spreads the next update.

    So what the outputs show is traced back to a replaced node, wherever one differs in a way that can explain it.
    """
    assert verdict.kind and change.before and change.after
    raised = verdict.error.node if verdict.kind is Kind.CRASH and isinstance(verdict.error, NodeRaised) else None
    if raised and raised in change.made:
        return Difference(Aspect.INVALID, verdict.detail, new=raised)
    pairs = [(old, new) for old, new in _successors(change) if old in before and new in after]
    shown = Aspect.of(verdict.kind)
    exact = {Aspect.SHAPE: [shown], Aspect.DTYPE: [shown], Aspect.ALIAS: [shown, Aspect.STRIDE]}
    suspects = [(aspect, pairs) for aspect in exact.get(shown) or [Aspect.ALIAS, Aspect.STRIDE]]
    if shown in (Aspect.VALUES, Aspect.GRADIENT, Aspect.INVALID):
        updated = [(old, new) for old, new in pairs if before[old].is_updated or after[new].is_updated]
        # An update that no longer reaches its tensor is wrong whatever the strides of the copy.
        in_reach = [
            (old, new) for old, new in updated if not _only_one_is_view((new, old), after, before, change.before)
        ]
        later = [(aspect, pairs if raised else in_reach) for aspect, _ in suspects]
        suspects = [
            (Aspect.SHAPE, pairs),
            (Aspect.DTYPE, pairs),
            (Aspect.ALIAS, updated),
            (Aspect.VALUES, pairs),
            *later,
        ]
    for aspect, among in suspects:
        for old, new in among:
            if _differ(aspect, (old, new), before, after, change.after):
                return Difference(aspect, verdict.detail, old, new, is_located=True)
    return Difference(shown, verdict.detail, *next(iter(pairs), (None, None)))


def _successors(change: Change) -> list[tuple[Node, Node]]:
    """Each node that was replaced or edited, with what stands for it afterwards."""
    assert change.before and change.after
    pairs = []
    for old in (node for node in change.before.calls if node in change.replaced or node in change.made):
        chain = [old]
        while chain[-1] in change.replaced and change.replaced[chain[-1]][0] not in chain:
            chain.append(change.replaced[chain[-1]][0])
        pairs.append((old, chain[-1]))
    # When two calls swap places, the first may be edited so that it stands for the second, and no longer for itself.
    heirs = {new for old, new in pairs if new is not old}
    return [(old, new) for old, new in pairs if new is not old or old not in heirs]


def _differ(aspect: Aspect, pair: tuple[Node, Node], before: Values, after: Values, graph: Snapshot) -> bool:
    (was, old_data, _), (now, new_data, _) = before[pair[0]], after[pair[1]]
    if aspect in (Aspect.SHAPE, Aspect.DTYPE):
        return was.shape != now.shape if aspect is Aspect.SHAPE else was.dtype != now.dtype
    if was.shape != now.shape or not was.numel():
        return False
    if aspect is Aspect.VALUES:  # only a gross difference, since the verdict on the outputs has dealt with rounding
        old_data, new_data = (data.double() if data.is_floating_point() else data for data in (old_data, new_data))
        scale = float(old_data.abs().nan_to_num(0.0, 0.0, 0.0).max()) if old_data.is_floating_point() else 0.0
        return was.dtype == now.dtype and not torch.allclose(old_data, new_data, 0.05, 0.02 * scale, equal_nan=True)
    if aspect is Aspect.STRIDE:
        return was.squeeze().stride() != now.squeeze().stride()
    return _only_one_is_view(pair, before, after, graph)


def _only_one_is_view(pair: tuple[Node, Node], first: Values, second: Values, graph: Snapshot) -> bool:
    """Whether the second of the pair shares the storage of one of its sources in `graph`, and the first does not."""
    own, view = first[pair[0]].tensor, second[pair[1]].tensor
    kept = (first.keys() & second.keys() & graph.sources_of(pair[1])) - {pair[0]}
    return any(_shares(view, second[node].tensor) and not _shares(own, first[node].tensor) for node in kept)


def _shares(one: Tensor, other: Tensor) -> bool:
    return one.untyped_storage().data_ptr() == other.untyped_storage().data_ptr()
