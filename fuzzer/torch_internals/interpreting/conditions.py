"""What a GPU is free to choose when it runs kernels, and what the kernels were seen to do under one such choice."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field

from fuzzer.model.outcomes import InKernel, KernelLine
from fuzzer.torch_internals.running import poison

SMALL = -1


class Gap(Exception):
    """Something that a GPU can do, and its stand-in cannot. The message names it."""


class OutOfBounds(Exception):
    """`bounds` are the offsets from the argument's own address that lie in it."""

    def __init__(self, access: str, message: str, argument: int, line: int, bounds: tuple[int, int]) -> None:
        super().__init__(message)
        self.access, self.argument, self.line, self.bounds = access, argument, line, bounds
        self.seen: InKernel | None = None


class DeviceAssertion(Exception):
    """A kernel's own check has failed, as for an index out of range."""


@dataclass(frozen=True)
class Conditions:
    """`fill` is every byte of a fresh buffer. `config` is a position among a kernel's configs, or SMALL.

    With `only`, the kernels of other names run in order and with their first config.
    """

    fill: int = poison.BYTE
    config: int = 0
    backwards: bool = False
    only: str | None = None

    def of_kernel(self, name: str) -> "Conditions":
        return self if self.only in (None, name) else Conditions(self.fill)


@dataclass
class Run:
    """`configs` is the most that a kernel had, and `blocks` has the sizes with which each ran.

    `conflicts` are stores to an element that another block touches too. `unwritten` are loads of the fill. Only
    `seeks_unwritten` keeps the buffers, to add those in which some of it is left.
    """

    conditions: Conditions = Conditions()
    seeks_unwritten: bool = False
    configs: int = 1
    blocks: dict[str, tuple[KernelLine, dict[str, int]]] = field(default_factory=dict)
    conflicts: dict[KernelLine, None] = field(default_factory=dict)
    unwritten: dict[KernelLine, None] = field(default_factory=dict)
    writers: dict[int, KernelLine] = field(default_factory=dict)  # by the address of a storage


_runs: list[Run] = []


def current() -> Run:
    return _runs[-1] if _runs else Run()


@contextlib.contextmanager
def under(run: Run) -> Iterator[Run]:
    _runs.append(run)
    try:
        yield run
    finally:
        _runs.pop()
