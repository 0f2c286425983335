"""Lets eager run a function that talks to other ranks, without upsetting the order of the program's collectives.

Its first runs really communicate, after a vote that every rank is in eager too. Later runs, which one rank may need
alone, are given what the first one heard.
"""

import contextlib
import datetime
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from fuzzer.torch_internals.capturing import eager_state
from fuzzer.worker.live.snapshot import Unrepeatable
from oracles.modes import PlainCalls
from oracles.replay import Noise
from oracles.rounding import unit
from oracles.shaking import UNSEEN_ROUNDINGS, Varying

JITTERED_RUNS = 3
VOTE_SECONDS = 120.0
_BETWEEN_TWO = ("send", "recv")
_UNFOLLOWED = ("symm_mem", "_dtensor")


class Alone(Unrepeatable):
    """Another rank does not run this call in eager."""


@dataclass
class _Heard:
    """What a collective wrote, and how far that moved when every rank's rounding was varied."""

    outline: str
    values: list[Tensor]
    spreads: list[Tensor]
    work: Any


class Conversation(PlainCalls):
    """That of one compiled call. Each rank has the same `name` for it."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self._name, self._votes = name, 0
        self._heard: list[_Heard] = []
        self._position = self._known = 0
        self._is_live = False

    def run(self) -> AbstractContextManager[Any]:
        """Around one run of eager, inside any other mode."""
        self._position = 0
        return self if eager_state.world_size() > 1 else contextlib.nullcontext()

    @contextlib.contextmanager
    def live(self, again: Callable[[AbstractContextManager[Any]], object]) -> Iterator[None]:
        """Collectives that are new inside are real. `again` repeats that run within a context."""
        self._is_live, noise = True, Noise()
        try:
            yield
            for _ in range(JITTERED_RUNS if len(self._heard) > self._known else 0):
                again(Varying(filler=1, noise=noise))
        finally:
            self._is_live, self._known = False, len(self._heard)
            self.close()

    def sequel(self, name: str) -> "Conversation":
        """For runs that go on past the end of this one's, into a backward pass."""
        other = Conversation(f"{self._name}/{name}")
        other._heard, other._known = list(self._heard), self._known
        return other

    def close(self) -> None:
        """No other rank is to wait for this one."""
        with contextlib.suppress(dist.DistError):  # the rank that holds the store may have ended
            if store := _store():
                store.compare_set(f"{self._name}/{self._votes}", "", "stop")

    def call(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if op.namespace in _UNFOLLOWED or (op.namespace == "c10d" and op.__name__.startswith(_BETWEEN_TWO)):
            raise Unrepeatable(f"it talks to other processes through `{op}`")
        if op.namespace != "c10d":
            return op(*args, **kwargs)
        position, self._position = self._position, self._position + 1
        written = [leaf.detach() for leaf in tree_leaves(args[0]) if isinstance(leaf, Tensor)]
        shapes = tree_map_only(Tensor, lambda x: x.shape, [arg for arg in args if isinstance(arg, Tensor | list)])
        heard, outline = next(iter(self._heard[position:]), None), f"{op} {shapes}"
        if not (heard or self._is_live):
            raise Unrepeatable("it talks to other processes")
        if heard and heard.outline != outline:
            raise Unrepeatable("its collectives differ from one run to the next")
        if heard and position < self._known:
            for tensor, value, spread in zip(written, heard.values, heard.spreads, strict=True):
                tensor.copy_(_uncertain(value, spread))
            return (args[0], heard.work) if len(op._schema.returns) > 1 else heard.work
        self._vote()
        for tensor in written:
            tensor.copy_(tensor)  # the schema does not tell the other modes what is written
        with eager_state.unobserved():
            result = op(*args, **kwargs)
            work = result[-1] if isinstance(result, tuple) else result
            if unboxed := dist.Work.unbox(work):
                unboxed.wait()
            self._note(heard, outline, written, work)
        return result

    def _note(self, heard: _Heard | None, outline: str, written: list[Tensor], work: Any) -> None:
        if heard is None:
            values = [tensor.clone() for tensor in written]
            self._heard.append(_Heard(outline, values, [torch.zeros_like(_wide(value)) for value in values], work))
            return
        for spread, value, tensor in zip(heard.spreads, heard.values, written, strict=True):
            if value.is_floating_point():
                moved, size = ((_wide(tensor) - _wide(value)).abs(), _wide(value).abs())
                floor = _typical(moved) + UNSEEN_ROUNDINGS * unit(size.dtype) * _typical(size)
                spread.copy_(spread.maximum(moved.nan_to_num(0.0, 0.0).clamp(min=floor)))

    def _vote(self) -> None:
        """Whoever decides first decides for all."""
        if not (store := _store()):
            return
        key = f"{self._name}/{self._votes}"
        if store.add(f"{key}/ready", 1) == dist.get_world_size():
            store.compare_set(key, "", "go")
        with contextlib.suppress(dist.DistError):
            store.wait([key], datetime.timedelta(seconds=VOTE_SECONDS))
        if store.compare_set(key, "", "stop") != b"go":
            raise Alone("it talks to a rank that does not make the same call")
        self._votes += 1


def _store() -> Any:
    """A fake group has no other ranks."""
    if eager_state.world_size() < 2 or dist.get_backend() == "fake":
        return None
    return dist.PrefixStore("fusefuzz", dist.distributed_c10d._get_default_store())


def _wide(tensor: Tensor) -> Tensor:
    return tensor if tensor.dtype is torch.float64 or not tensor.is_floating_point() else tensor.float()


def _typical(sizes: Tensor) -> Tensor:
    return sizes.nan_to_num(0.0, 0.0).square().mean().sqrt()


def _uncertain(value: Tensor, spread: Tensor) -> Tensor:
    """Exactly `value`. To the oracles it has a difference in it, whose rounding is as large as `spread`."""
    if not value.is_floating_point():
        return value
    with eager_state.unobserved():
        large = spread / unit(spread.dtype)
    return value - (large - large)
