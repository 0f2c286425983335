"""The cases that go on to the compile level: some faults exist only in lowering and kernels."""

from collections import Counter, defaultdict, deque
from collections.abc import Collection

from msgspec.structs import replace

from fuzzer.model.case import Case
from fuzzer.model.summary import Visit
from fuzzer.model.traits import traits_of
from fuzzer.model.vocabulary import is_gpu, runs_kernels
from oracles import Status

EVERY, DEFERRED_EVERY, AUTOTUNE_EVERY = 60, 3, 16
WAITING_PER_PATTERN = 8
URGENT = "(urgent)"
MAX_NODES, MAX_AUTOTUNED_NODES = 40, 10


class CompileSample:
    """Not thread-safe. Lowering patterns can fire nowhere else, so each gets as many turns as all other cases together.

    In a run with no time limit, the sample depends only on the cases' numbers.
    """

    def __init__(self, limited: bool, every: int = EVERY) -> None:
        self._limited, self._every = limited, every
        self._waiting: defaultdict[str, deque[tuple[int, Case, Visit]]] = defaultdict(
            lambda: deque(maxlen=WAITING_PER_PATTERN if limited else None)
        )
        self._turns: Counter[str] = Counter()

    def __bool__(self) -> bool:
        return any(self._waiting.values())

    def offer(self, number: int, case: Case, visit: Visit, deferred: Collection[str], urgent: bool = False) -> None:
        """`deferred` are the lowering patterns that matched. `urgent` cases share turns as a pattern of their own."""
        if not runs_kernels(case.device) or len(case.nodes) > MAX_NODES:
            return
        if urgent:
            name, wanted = URGENT, True
        elif deferred:
            # A compilation is dear, so after a pattern's first turn it goes to cases with something unusual.
            name = min(deferred)
            is_due = not self._turns[name] or bool(traits_of(case))
            wanted = is_due if self._limited else number % DEFERRED_EVERY == 0
        else:
            name, wanted = (
                "",
                visit.status is Status.PASSED and visit.newly_rewritten and (number - 7) % self._every == 0,
            )
        if wanted:
            self._waiting[name].append((number, case, visit))

    def take(self) -> tuple[int, Case, Visit]:
        name = min((name for name, queue in self._waiting.items() if queue), key=self._turns.__getitem__)
        self._turns[name] += 1
        return self._waiting[name].popleft()


def perhaps_autotuned(case: Case) -> Case:
    """A few GPU cases compile with Triton templates competing for their products."""
    if not is_gpu(case.device) or case.seed % AUTOTUNE_EVERY or len(case.nodes) > MAX_AUTOTUNED_NODES:
        return case
    return replace(case, config={**case.config, "max_autotune_gemm": True, "max_autotune_gemm_backends": "ATEN,TRITON"})
