"""The cases that go on to the compile level: some faults exist only in lowering and kernels."""

from collections import Counter, defaultdict, deque
from collections.abc import Collection
from typing import NamedTuple

from fuzzer.model.case import Case
from fuzzer.model.passes import KERNEL_PASSES
from fuzzer.model.summary import Visit
from fuzzer.model.traits import traits_of
from fuzzer.model.vocabulary import is_gpu, runs_kernels
from oracles import Status

EVERY, EVERY_ON_GPU, DEFERRED_EVERY = 60, 4, 3
WAITING_PER_PATTERN = 8
URGENT, KERNELS = "(urgent)", "(kernels)"
MAX_NODES = 48


class Waiting(NamedTuple):
    """`aims` are the passes that it was made for, and `visit` is its first."""

    number: int
    case: Case
    aims: frozenset[str]
    visit: Visit


class CompileSample:
    """Not thread-safe. Lowering patterns can fire nowhere else, so each gets as many turns as all other cases together.

    In a run with no time limit, the sample depends only on the cases' numbers.
    """

    def __init__(self, limited: bool, every: int = EVERY) -> None:
        self._limited, self._every = limited, every
        self._waiting: defaultdict[str, deque[Waiting]] = defaultdict(
            lambda: deque(maxlen=WAITING_PER_PATTERN if limited else None)
        )
        self._turns: Counter[str] = Counter()

    def __bool__(self) -> bool:
        return any(self._waiting.values())

    def offer(self, offered: Waiting, deferred: Collection[str], urgent: bool = False) -> None:
        """`deferred` are the lowering patterns that matched. `urgent` cases share turns as a pattern of their own."""
        number, case, aims, visit = offered
        if not runs_kernels(case.device) or len(case.nodes) > MAX_NODES:
            return
        if urgent:
            name, wanted = URGENT, True
        elif aims & KERNEL_PASSES:
            name, wanted = KERNELS, visit.status is Status.PASSED
        elif deferred:
            # A compilation is dear, so after a pattern's first turn it goes to cases with something unusual.
            name = min(deferred)
            is_due = not self._turns[name] or bool(traits_of(case))
            wanted = is_due if self._limited else number % DEFERRED_EVERY == 0
        else:
            every = min(self._every, EVERY_ON_GPU) if is_gpu(case.device) else self._every
            name, wanted = "", visit.status is Status.PASSED and visit.newly_rewritten and (number - 7) % every == 0
        if wanted:
            self._waiting[name].append(offered)

    def take(self) -> Waiting:
        name = min((name for name, queue in self._waiting.items() if queue), key=self._turns.__getitem__)
        self._turns[name] += 1
        return self._waiting[name].popleft()
