"""The cases that go on to the compile level: some faults exist only in lowering and kernels."""

from collections import defaultdict, deque
from collections.abc import Collection
from typing import NamedTuple

from fuzzer.model.case import Case
from fuzzer.model.passes import BELOW_THE_PASSES, Catalog
from fuzzer.model.summary import Visit
from fuzzer.model.traits import traits_of
from fuzzer.model.vocabulary import is_gpu
from fuzzer.sources.generator import BANK, FRONTIER, OPERATORS, RECIPES
from oracles import Status

EVERY, EVERY_ON_GPU, DEFERRED_EVERY = 60, 4, 3
WAITING_PER_PATTERN = 24
URGENT, KERNELS = "(urgent)", "(kernels)"
MAX_NODES = 48
# For one of any other kind of case. Recipes have the programs in which most is fused.
TURNS = {KERNELS + RECIPES: 6, KERNELS + FRONTIER: 2, KERNELS + OPERATORS: 2, KERNELS + BANK: 2}


class Waiting(NamedTuple):
    """`aims` are the passes that it was made for, and `visit` is its first."""

    number: int
    case: Case
    aims: frozenset[str]
    visit: Visit


class _Queue(NamedTuple):
    name: str
    device: str


class CompileSample:
    """Not thread-safe. The devices take turns. Lowering patterns can fire nowhere else, so each has turns of its own.

    In a run with no time limit, the sample depends only on the cases' numbers. If it `batches`, cases for C++ are
    taken several at a time. A device's `costs` make its turns rarer.
    """

    def __init__(self, catalog: Catalog, limited: bool, every: int = EVERY, batches: bool = False) -> None:
        self.batches, self.costs = batches, dict[str, float]()
        self._catalog, self._limited, self._every = catalog, limited, every
        self._waiting: defaultdict[_Queue, deque[Waiting]] = defaultdict(
            lambda: deque(maxlen=WAITING_PER_PATTERN if limited else None)
        )
        self._turns: defaultdict[_Queue | str, float] = defaultdict(float)  # of each queue, and of each device

    def is_ready(self, least: int) -> bool:
        return bool(self._due(least))

    def _due(self, least: int) -> list[_Queue]:
        """Cases for C++ wait until there are at `least` so many, since one alone takes twice as long."""
        queues = [queue for queue, waiting in self._waiting.items() if waiting]
        is_full = sum(len(self._waiting[queue]) for queue in queues if queue.device == "cpu") >= least
        is_urgent = _Queue(URGENT, "cpu") in queues
        return [queue for queue in queues if is_full or is_urgent or queue.device != "cpu"]

    def awaits(self, case: Case, source: str) -> bool:
        """Whether there is room for a case that is aimed below the passes. It does not lose its place to later ones."""
        return self._can_take(case) and self.has_room(source, case.device)

    def has_room(self, source: str, device: str) -> bool:
        """Any thread may ask."""
        return not self._limited or len(self._waiting.get(_Queue(KERNELS + source, device), ())) < WAITING_PER_PATTERN

    def _can_take(self, case: Case) -> bool:
        return self._catalog.runs_kernels(case.device) and len(case.nodes) <= MAX_NODES

    def offer(self, offered: Waiting, deferred: Collection[str], urgent: bool = False) -> None:
        """`deferred` are the lowering patterns that matched. `urgent` cases share turns as a pattern of their own."""
        number, case, aims, visit = offered
        if not self._can_take(case):
            return
        if urgent:
            name, wanted = URGENT, True
        elif aims & BELOW_THE_PASSES:
            name, wanted = KERNELS + visit.source, visit.status is Status.PASSED and self.awaits(case, visit.source)
        elif deferred:
            # A compilation is dear, so after a pattern's first turn it goes to cases with something unusual.
            name = min(deferred)
            is_due = not self._turns[_Queue(name, case.device)] or bool(traits_of(case))
            wanted = is_due if self._limited else number % DEFERRED_EVERY == 0
        else:
            every = min(self._every, EVERY_ON_GPU) if is_gpu(case.device) else self._every
            name, wanted = "", visit.status is Status.PASSED and visit.newly_rewritten and (number - 7) % every == 0
        if wanted:
            self._waiting[_Queue(name, case.device)].append(offered)

    def take(self, least: int = 1, most: int = 1) -> list[Waiting]:
        """Only C++ gains from several at once."""
        taken: list[Waiting] = []
        queues = self._due(least)
        device = min((queue.device for queue in queues), key=self._turns.__getitem__, default="")
        for _ in range(most if device == "cpu" else 1):
            if queues := [queue for queue in queues if queue.device == device and self._waiting[queue]]:
                queue = min(queues, key=self._turns.__getitem__)
                self._turns[queue] += 1 / TURNS.get(queue.name, 1)
                self._turns[device] += self.costs.get(device, 1.0)
                taken.append(self._waiting[queue].popleft())
        return taken
