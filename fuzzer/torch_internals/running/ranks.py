"""Runs the ranks of a case in one thread, on torch's process group for threads.

A rank runs until it meets a collective that another has not reached. It is then undone, and starts again once the
others have had their turn. So nothing hangs, the order is always the same, and a dispatch mode sees all ranks.
"""

import contextlib
import functools
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor
from torch._guards import TracingContext
from torch.utils._pytree import tree_leaves, tree_map_only

from fuzzer.model.collectives import ALONE, WITHOUT_SHARED_MEMORY
from fuzzer.torch_internals.capturing.eager_state import world_size

Function = Callable[..., Any]
_BACKEND = "fusefuzz"


@dataclass(frozen=True)
class Ranks:
    """A function for each rank, as one function. It takes the arguments of all in turn, and gives their results."""

    functions: Sequence[Function]

    def __call__(self, *args: Any) -> list[Any]:
        size, count = len(self.functions), len(args) // len(self.functions)
        exchange, results = _Exchange(size), dict[int, Any]()
        while len(results) < size:
            before = exchange.progress, len(results)
            for rank in sorted(set(range(size)) - results.keys()):
                own = args[rank * count : (rank + 1) * count]
                with contextlib.suppress(_TooEarly), _undone_if_early(own), _as_member(_Turn(exchange, rank)):
                    results[rank] = self.functions[rank](*own)
            if (exchange.progress, len(results)) == before:
                raise exchange.disagreement(min(map(len, exchange.calls)))
        return [result for rank in range(size) for result in results[rank]]


def each(function: Function, change: Callable[[Function], Function]) -> Function:
    """`change` of a function or, for that of several ranks, of each rank's."""
    return Ranks([change(own) for own in function.functions]) if isinstance(function, Ranks) else change(function)


@contextlib.contextmanager
def among_twins(size: int) -> Iterator[None]:
    """As rank 0, where all others have the same data. torch's functions spell each wait out, as they do in a trace."""
    with (
        _as_member(_Turn(_Exchange(size), 0, has_twins=True)),
        mock.patch("torch.distributed._functional_collectives._are_we_tracing", lambda: True),
    ):
        yield


def alone() -> contextlib.AbstractContextManager[None]:
    """Inside, a process group is set up at once. Unless it has one rank, its collectives do nothing."""
    exec("\n".join(ALONE), scope := dict[str, Any](contextlib=contextlib, dist=dist, mock=mock, os=os))
    return scope["alone"]()  # type: ignore[no-any-return]


def dismiss_group() -> int:
    """Ends the default group, which a user's file may have set up, and gives its size if it had several ranks."""
    if size := world_size():
        dist.destroy_process_group()
    return size if size > 1 else 0


class RanksDisagree(RuntimeError):
    """Real ones would hang, or mix up their data."""


class _TooEarly(BaseException):
    """Another rank has yet to reach this collective. No handler of errors is to catch this."""


class _Call(NamedTuple):
    """`outline` is what all ranks have to agree on."""

    outline: str
    data: Any


class _Exchange:
    """The collectives that each rank has called so far."""

    def __init__(self, size: int) -> None:
        self.calls: list[list[_Call]] = [[] for _ in range(size)]

    @property
    def progress(self) -> int:
        return sum(map(len, self.calls))

    def disagreement(self, index: int) -> RanksDisagree:
        outlines = [own[index].outline if index < len(own) else "none" for own in self.calls]
        other = next(rank for rank, outline in enumerate(outlines) if outline != outlines[0])
        sides = f"rank 0 calls {outlines[0]}, and rank {other} {outlines[other]}"
        return RanksDisagree(f"in collective number {index + 1}, {sides}")


class _Turn:
    """One run of one rank. A collective takes effect only when it is waited for, so a use before that shows."""

    def __init__(self, exchange: _Exchange, rank: int, has_twins: bool = False) -> None:
        self.rank, self.size = rank, len(exchange.calls)
        self._exchange, self._has_twins = exchange, has_twins
        self._started: list[Any] = []
        self._actions: list[Callable[[], None] | None] = []

    def start(self, collective: Any, data: Any) -> Any:
        """What a pass asks of the others while it compiles is answered by twins, since they compile later."""
        parts = [tensor.numel() for tensor in _tensors_in(data)]
        if type(collective).__name__ in ("AllGather", "ReduceScatter") and parts != parts[:1] * (self.size + 1):
            raise RuntimeError(f"the tensor does not have an equal part for each of {self.size} ranks")
        if self._has_twins or TracingContext.try_get():
            collective.work([data if rank == self.rank else _copied(data) for rank in range(self.size)])
            return _work_type()(lambda: None)
        calls, index = self._exchange.calls, len(self._started)
        self._started.append(data)
        if index == len(calls[self.rank]):
            calls[self.rank].append(_Call(_outline(collective, data), _copied(data)))
        if any(len(own) <= index for own in calls):
            raise _TooEarly
        if len({own[index].outline for own in calls}) > 1:
            raise self._exchange.disagreement(index)
        _spoil_results(data)
        given = [data if rank == self.rank else _copied(own[index].data) for rank, own in enumerate(calls)]
        self._actions.append(functools.partial(collective.work, given))
        return _work_type()(functools.partial(self._finish, index))

    def _finish(self, last: int) -> None:
        """Collectives end in the order in which they began."""
        for index, action in enumerate(self._actions[: last + 1]):
            self._actions[index] = None
            if action:
                action()

    def end(self) -> None:
        """torch keeps each collective until it is waited for."""
        self._actions.clear()
        for tensor in _tensors_in(self._started) if torch._C._distributed_c10d._get_work_registry_size() else ():
            torch.ops._c10d_functional.wait_tensor(tensor)


def _tensors_in(data: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(data) if isinstance(leaf, Tensor)]


def _copied(data: Any) -> Any:
    return tree_map_only(Tensor, Tensor.clone, data)


def _outline(collective: Any, data: Any) -> str:
    """The parts of an all-to-all may have any size."""
    kind, first = type(collective).__name__, _tensors_in(data)[-1]
    how = (getattr(getattr(collective, name, ""), "op", getattr(collective, name, "")) for name in ("op", "src"))
    size = "" if "AllToAll" in kind else f"{first.numel()} elements of "
    return " ".join(filter(None, (kind, *map(str, how), f"on {size}{first.dtype}")))


def _spoil_results(data: Any) -> None:
    """Fresh memory may hold the right result from an earlier turn. A collective in place has only one list."""
    given = {tensor.untyped_storage()._cdata for tensor in _tensors_in(data[1:])}
    for tensor in _tensors_in(data[0]) if isinstance(data, tuple) else ():
        if tensor.untyped_storage()._cdata not in given:
            tensor.detach().fill_(torch.nan if tensor.is_floating_point() else 1)


@contextlib.contextmanager
def _undone_if_early(args: Sequence[Any]) -> Iterator[None]:
    """Every turn draws the same random numbers."""
    tensors = _tensors_in(args)
    storages = [x.detach().as_strided((x.untyped_storage().nbytes() // x.itemsize,), (1,), 0) for x in tensors]
    saved = _copied(storages)
    try:
        with torch.random.fork_rng({tensor.device for tensor in tensors if tensor.is_cuda}):
            yield
    except _TooEarly:
        for storage, contents in zip(storages, saved, strict=True):
            storage.copy_(contents)
        raise


@contextlib.contextmanager
def _as_member(turn: _Turn) -> Iterator[None]:
    def started(collective: Any, group: Any) -> Any:
        return SimpleNamespace(join=lambda rank, data: turn.start(collective, data))

    with (
        mock.patch.multiple(_group_type(), _start_coll=started, _end_coll=lambda *_: None),
        mock.patch.object(sys, "excepthook", sys.excepthook),  # a group wraps it, and switches autograd's threads off
        torch.autograd.set_multithreading_enabled(torch._C._is_multithreading_enabled()),
    ):
        dist.init_process_group(_BACKEND, rank=turn.rank, world_size=turn.size, store=dist.HashStore())
        try:
            yield
        finally:
            turn.end()
            dist.destroy_process_group()


@functools.cache
def _group_type() -> Any:
    """Its own backend would wait for the other ranks' threads."""
    from torch.testing._internal.distributed.multi_threaded_pg import ProcessLocalGroup

    exec("\n".join(WITHOUT_SHARED_MEMORY), {"torch": torch})
    torch.library.impl("_c10d_functional::all_gather_into_tensor_out", ("cpu", "cuda"), _gather_into)
    dist.Backend.register_backend(
        _BACKEND, lambda store, rank, size, timeout: ProcessLocalGroup(rank, size), devices=["cpu", "cuda"]
    )
    return ProcessLocalGroup


def _gather_into(own: Tensor, size: int, name: str, *, out: Tensor) -> Tensor:
    """The operator's own kernel calls a method that a group in Python cannot override."""
    work = dist.distributed_c10d._resolve_process_group(name).allgather([list(out.chunk(size))], [own])  # type: ignore[arg-type]
    torch._C._distributed_c10d._register_work(out, work)
    return out


@functools.cache
def _work_type() -> Any:
    """A build of torch may lack torch.distributed."""

    class Work(dist.Work):
        def __init__(self, finish: Callable[[], None]) -> None:
            super().__init__()
            self._finish = finish

        def wait(self, timeout: Any = None) -> bool:
            self._finish()
            return True

    return Work
