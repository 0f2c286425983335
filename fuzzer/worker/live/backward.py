"""Follows the program's own backward pass through the part of the autograd graph that one compiled call made."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from fuzzer.torch_internals.capturing import eager_state
from fuzzer.worker.live.snapshot import HeldTensor

Edge = tuple[Any, int]
# What came in, by the labels of the roots, and what went out to each source. Or why that is not known.
Flow = tuple[dict[str, Tensor], list[tuple[HeldTensor, Tensor | None]]] | str


class Backward:
    """The region has the nodes with `numbers`. `on_flow` is called in each backward pass that goes through it.

    The hooks belong to the region's nodes, so nothing here refers to those, which would keep them alive for good.
    `on_node` is told when compiled code of the region starts and ends.
    """

    def __init__(
        self,
        roots: Mapping[str, Tensor],
        tensors: Sequence[HeldTensor],
        numbers: range,
        on_flow: Callable[[Flow], None],
        on_node: Callable[[bool], None],
    ) -> None:
        self._on_flow: Callable[[Flow], None] | None = on_flow
        self._on_node, self._sources = on_node, [held for held in tensors if held.requires_grad]
        self._entries = {
            (root.grad_fn._sequence_nr(), root.output_nr): label
            for label, root in reversed(list(roots.items()))
            if root.grad_fn is not None and root.grad_fn._sequence_nr() in numbers
        }
        self._exits: dict[int, Any] = {}  # by the position of a source, the node that takes its gradient
        self._obstacle, self._is_running = "", False
        self._upstream: dict[str, Tensor] = {}
        self._inner: dict[tuple[int, int], Tensor] = {}
        self._found: dict[int, Tensor] = {}
        self._last = self._attach(_region(roots, numbers), numbers)

    def _attach(self, nodes: list[Any], numbers: range) -> int | None:
        """Gives the number of the node at which all is known, if there is one such node."""
        by_edge = {held.edge or id(held.tensor): i for i, held in enumerate(self._sources)}
        entered, leaving = {number for number, _ in self._entries}, []
        for node in nodes:
            inner, outer = dict[int, tuple[int, int]](), dict[int, int]()
            for position, (target, index) in enumerate(node.next_functions):
                leaf = getattr(target, "variable", None)
                if target is None:
                    continue
                if target._sequence_nr() in numbers:
                    inner |= {position: (target._sequence_nr(), index)} if target._sequence_nr() in entered else {}
                elif (source := by_edge.get((target, index) if leaf is None else id(leaf))) is not None:
                    outer[position], self._exits[source] = source, target
                elif leaf is None:
                    self._obstacle = "they go to a tensor that the call was not seen to be given"
            if node.name() == "CheckpointFunctionBackward":
                self._obstacle = "reentrant checkpointing runs a backward pass of its own"
            number, is_compiled = node._sequence_nr(), node.name() == "CompiledFunctionBackward"
            if number in entered or is_compiled:
                node.register_prehook(_untraced(self._before, number, is_compiled))
            if inner or outer or is_compiled:
                node.register_hook(_untraced(self._after, number, is_compiled, inner, outer))
            leaving += [number] if outer else []
        return leaving[0] if len(leaving) == 1 else None

    def _before(self, number: int, is_compiled: bool, gradients: Sequence[Tensor | None]) -> None:
        if is_compiled:
            self._on_node(True)
        if self._on_flow is None:
            return
        if not self._is_running:
            self._is_running = True
            eager_state.at_end_of_backward(_untraced(self._finish))
        for index, total in enumerate(gradients):
            inner = self._inner.pop((number, index), None)
            if total is None or (inner is not None and torch.equal(total, inner)):
                continue
            if label := self._entries.get((number, index)):
                self._upstream[label] = total.detach().clone() if inner is None else (total - inner).detach()

    def _after(
        self,
        number: int,
        is_compiled: bool,
        inner: dict[int, tuple[int, int]],
        outer: dict[int, int],
        gradients: Sequence[Tensor | None],
        _: Any,
    ) -> None:
        if is_compiled:
            self._on_node(False)
        if not self._is_running:
            return
        for places, sums in ((inner, self._inner), (outer, self._found)):
            for position, place in places.items():
                if (gradient := gradients[position]) is not None:
                    gradient = gradient.detach()
                    sums[place] = sums[place] + gradient if place in sums else gradient  # type: ignore[index]
        if number == self._last:  # later, autograd would copy each gradient that is still held here
            self._finish()

    def _finish(self) -> None:
        if not (self._is_running and self._on_flow):
            return
        on_flow, upstream, found, self._is_running = self._on_flow, self._upstream, self._found, False
        self._upstream, self._inner, self._found = {}, {}, {}
        sources = [
            (held, found.get(i))
            for i, held in enumerate(self._sources)
            if i not in self._exits or eager_state.is_wanted(self._exits[i])
        ]
        # After `create_graph`, a later pass may enter the region anywhere.
        if not eager_state.keeps_graph() or torch.is_grad_enabled():
            self._on_flow, self._sources, self._exits = None, [], {}
        if upstream and sources:
            on_flow(self._obstacle or (upstream, sources))


def _untraced(function: Callable[..., None], *args: Any) -> Callable[..., None]:
    """A backward pass may run inside a compiled function."""
    hook = functools.partial(function, *args)
    return torch.compiler.disable(lambda *given: hook(*given))  # type: ignore[no-any-return]


def _region(roots: Mapping[str, Tensor], numbers: range) -> list[Any]:
    waiting, nodes = [root.grad_fn for root in roots.values()], dict[int, Any]()
    while waiting:
        node = waiting.pop()
        if node is not None and (number := node._sequence_nr()) in numbers and number not in nodes:
            nodes[number] = node
            waiting += [target for target, _ in node.next_functions]
    return list(nodes.values())
