"""The cases that go on to the compile level: some faults exist only in lowering and kernels."""

from collections import deque
from collections.abc import Collection

from msgspec.structs import replace

from fuzzer.case.model import Case
from fuzzer.case.vocabulary import FAKE_CUDA, is_gpu
from fuzzer.report.summary import Visit

EVERY, DEFERRED_EVERY, AUTOTUNE_EVERY = 60, 3, 16
MAX_NODES, MAX_AUTOTUNED_NODES = 40, 10


class CompileSample:
    """Not thread-safe. Without a `capacity` the sample depends only on the cases' numbers."""

    def __init__(self, capacity: int | None) -> None:
        self.waiting: deque[tuple[int, Case, Visit]] = deque()
        self._capacity = capacity
        self._tried: set[str] = set()

    def offer(self, number: int, case: Case, visit: Visit, deferred: Collection[str]) -> None:
        """`deferred` are lowering patterns that matched. They can fire nowhere else, so each one's first goes first."""
        if case.device == FAKE_CUDA or len(case.nodes) > MAX_NODES:
            return
        if self._capacity and not self._tried.issuperset(deferred):
            self._tried.update(deferred)
            self.waiting.appendleft((number, case, visit))
        elif self._capacity is None or len(self.waiting) < self._capacity:
            chosen = number % DEFERRED_EVERY == 0 if deferred else visit.newly_rewritten and number % EVERY == 7
            self.waiting.extend([(number, case, visit)] * chosen)


def perhaps_autotuned(case: Case) -> Case:
    """A few GPU cases compile with Triton templates competing for their products."""
    if not is_gpu(case.device) or case.seed % AUTOTUNE_EVERY or len(case.nodes) > MAX_AUTOTUNED_NODES:
        return case
    return replace(case, config={**case.config, "max_autotune_gemm": True, "max_autotune_gemm_backends": "ATEN,TRITON"})
