"""Runs the user's own function in eager, on the state that a snapshot holds, and leaves no trace of it."""

import collections
import contextlib
import contextvars
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from fuzzer.torch_internals.capturing import eager_state
from fuzzer.worker.live.confinement import Guard, Writes, muted
from fuzzer.worker.live.conversation import Conversation
from fuzzer.worker.live.effects import LENGTH, Effects
from fuzzer.worker.live.holders import ABSENT, ATOMS, Attributes, Holder
from fuzzer.worker.live.snapshot import HeldTensor, Slot, Snapshot, Unrepeatable, geometry
from fuzzer.worker.live.storages import storages_of

T = TypeVar("T")


class EagerRun:
    """The first run happens at once, and raises Unrepeatable if the function does what cannot be undone.

    It gives `effects`, or else an `error`. `slots` are the places that it changed, `written` the storages, and
    `generators` the states in which it left torch's. All runs expect the program to be as the snapshot has it.
    Unless it `shows_all` in its effects, it has put results into text, or has none.
    """

    def __init__(self, snapshot: Snapshot, conversation: Conversation, as_if_compiling: bool = False) -> None:
        self.snapshot, self._conversation, self._as_if_compiling = snapshot, conversation, as_if_compiling
        self.effects, self.slots, self.written = Effects(), list[Slot](), set[int]()
        self.error: Exception | None = None
        self.generators: list[Tensor] = []
        stand_ins = _StandIns(snapshot)
        self._writes = writes = Writes(snapshot.storages, stand_ins.includes)
        guard = Guard(lambda frame: stand_ins.put_in(snapshot.hold_globals(frame)), writes.before_launch)
        with self._undone(stand_ins), _without_numpys_draws():
            try:
                with writes, conversation.run(), guard.watching():
                    result = contextvars.copy_context().run(snapshot.call)
            except Exception as error:
                self.error, result = error, None
            except SystemExit:
                raise Unrepeatable("it ends the program") from None
            self.generators, self.written = eager_state.generator_states(), writes.written | snapshot.storages.changed()
            if not snapshot.storages.can_restore(self.written):
                raise Unrepeatable("it writes to a weight behind torch's back, which could not be undone")
            if self.error is None:
                self.slots = _distinct(stand_ins.changes(self.written))
                self.effects = Effects.read(snapshot, result, self.slots, self.written)
        self.needs_gradient, self.effects.roots = set(self.effects.roots), {}
        self.has_drawn, self.asked_if_compiling = writes.has_drawn, guard.asked_if_compiling
        kinds = [isinstance(value, str) for value in self.effects.values.values() if value is not None]
        self.shows_all = bool(kinds) and not (any(kinds) or guard.has_spoken)

    def again(self, context: AbstractContextManager[Any], seed: int | None = None) -> Effects:
        return self._rerun(
            context, self._conversation, lambda effects, _: Effects(effects.values, {}, effects.shared), seed
        )

    def gradients(
        self,
        context: AbstractContextManager[Any],
        conversation: Conversation,
        upstream: Mapping[str, Tensor],
        sources: Sequence[HeldTensor],
    ) -> list[Tensor | None]:
        """Of the `sources`, given those of some roots by their labels."""

        def backward(effects: Effects, stand_ins: _StandIns) -> list[Tensor | None]:
            if not (labels := [label for label in upstream if label in effects.roots]):
                return [None] * len(sources)
            leaves, roots = list(map(stand_ins.leaf_for, sources)), [effects.roots[label] for label in labels]
            with _without_hooks(leaves), torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
                return list(torch.autograd.grad(roots, leaves, [upstream[key] for key in labels], allow_unused=True))

        return self._rerun(context, conversation, backward)

    def _rerun(
        self,
        context: AbstractContextManager[Any],
        conversation: Conversation,
        finish: Callable[[Effects, "_StandIns"], T],
        seed: int | None = None,
    ) -> T:
        with self._undone(stand_ins := _StandIns(self.snapshot)), context, conversation.run():
            if seed is not None:
                torch.manual_seed(seed)
            result = contextvars.copy_context().run(self.snapshot.call)
            return finish(Effects.read(self.snapshot, result, self.slots, self.written), stand_ins)

    @contextlib.contextmanager
    def _undone(self, stand_ins: "_StandIns") -> Iterator[None]:
        versions = self._writes.versions
        versions.update({key: (tensor, tensor._version) for key, (tensor, _) in versions.items()})
        try:
            stand_ins.put_in(list(self.snapshot.contents))
            with muted(), eager_state.uncompiled(self._as_if_compiling), self.snapshot.switches.applied():
                yield
        finally:
            self.snapshot.restore()
            for tensor, version in versions.values():
                eager_state.set_version(tensor, version)


class _Result(torch.autograd.Function):
    """The same elements, as a tensor that is no leaf and no view, so that it may be updated in place."""

    @staticmethod
    def forward(context: Any, leaf: Tensor) -> Tensor:
        return leaf.data

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, ...]:
        return gradients


class _StandIns:
    """Other tensors with the same storages, so that eager changes no shape, version or history that the program has.

    Weights stay themselves, since optimizers look them up by identity.
    """

    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot
        self._tensors: dict[int, Tensor] = {}
        self._leaves: dict[int, Tensor] = {}
        self._contents: dict[Holder, dict[Any, Any]] = {}

    def put_in(self, holders: Iterable[Holder]) -> None:
        for holder in holders:
            self._contents[holder] = contents = self._snapshot.contents[holder]
            others = {key: other for key, value in contents.items() if (other := self._for(value)) is not value}
            if others:
                self._contents[holder] = contents | others
                holder.write(contents | others)

    def includes(self, tensor: Tensor) -> bool:
        return any(tensor is own for own in self._tensors.values())

    def leaf_for(self, held: HeldTensor) -> Tensor:
        return self._leaves.get(id(held.tensor), held.tensor)

    def changes(self, written: set[int]) -> Iterator[Slot]:
        """The slots that hold something else now, or a tensor that has changed."""
        for holder, before in self._contents.items():
            now = holder.read()
            for position, key in enumerate(now | before):
                old, new = before.get(key, ABSENT), now.get(key, ABSENT)
                if _is_lazy(key, old, new):
                    continue
                if old is not new or self._has_changed(self._snapshot.contents[holder].get(key), written):
                    yield Slot(holder, key, holder.label_of(key, position))
            if len(now) != len(before) and type(holder.owner) is not type and not isinstance(holder, Attributes):
                yield from [Slot(holder, LENGTH, f"len({holder.label})")] if holder.label else ()

    def _has_changed(self, value: Any, written: set[int]) -> bool:
        if isinstance(value, tuple):
            return any(self._has_changed(item, written) for item in value)
        if (held := self._snapshot.tensors.get(id(value))) is None:
            return False
        used = self._tensors.get(id(value), value)
        if held.data is not held.tensor and geometry(used) != geometry(held.data):
            return True
        return bool(written) and any(storage._cdata in written for storage in storages_of(used))

    def _for(self, value: Any) -> Any:
        if isinstance(value, tuple) and (type(value) is tuple or hasattr(value, "_fields")):
            items = list(map(self._for, value))
            return (
                value if all(a is b for a, b in zip(items, value, strict=True)) else tuple.__new__(type(value), items)
            )
        held = self._snapshot.tensors.get(id(value))
        if held is None or held.is_weight or id(value) in self._snapshot.keys:
            return value
        if held.edge is None and (type(value) is not Tensor or value.is_nested):
            return value
        if id(value) not in self._tensors:
            self._tensors[id(value)] = self._made_for(held)
        return self._tensors[id(value)]

    def _made_for(self, held: HeldTensor) -> Tensor:
        is_plain = type(held.tensor) is Tensor
        with eager_state.unobserved() if is_plain else contextlib.nullcontext(), torch.inference_mode(False):
            tensor = held.data.data
            if held.requires_grad:
                self._leaves[id(held.tensor)] = tensor.requires_grad_()
                tensor = _Result.apply(tensor)
        if is_plain:
            tensor.__dict__ = vars(held.tensor)
        return tensor


@contextlib.contextmanager
def _without_numpys_draws() -> Iterator[None]:
    """Its functions are not of a kind that the guard is told of."""
    before: Any = np.random.get_state()
    try:
        yield
    finally:
        after: Any = np.random.get_state()
        if not all(map(np.array_equal, before, after)):
            np.random.set_state(before)
            raise Unrepeatable("it draws random numbers from NumPy")


def _is_lazy(key: Any, old: Any, new: Any) -> bool:
    """A private attribute that is filled on first use, such as a hash. Compiled code may never need it."""
    return isinstance(key, str) and key.startswith("_") and (old is None or old is ABSENT) and type(new) in ATOMS


def _distinct(slots: Iterable[Slot]) -> list[Slot]:
    """Two closures may each have a variable of one name."""
    seen, distinct = collections.Counter[str](), []
    for slot in slots:
        seen[slot.label] += 1
        distinct.append(
            slot if seen[slot.label] == 1 else Slot(slot.holder, slot.key, f"{slot.label} #{seen[slot.label]}")
        )
    return distinct


@contextlib.contextmanager
def _without_hooks(leaves: list[Tensor]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for hooks in filter(None, (leaf._backward_hooks for leaf in leaves)):
            stack.callback(hooks.update, dict(hooks))
            hooks.clear()
        yield
