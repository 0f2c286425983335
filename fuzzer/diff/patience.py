"""How long a review waits for a case's code. One case in twenty would take as long as all the others together."""

import statistics
from collections import deque

from fuzzer.model.case import Case

FIRST_SECONDS, LEAST_SECONDS, REMEMBERED = 1.0, 0.6, 40
UNLIMITED_EVERY = 8  # so that neither a change that only dear cases reach is missed, nor a hang


class Patience:
    """Twice what four in five of the latest cases took. So it grows if many are given up."""

    def __init__(self) -> None:
        self._seconds = deque([FIRST_SECONDS] * 2, REMEMBERED)

    def limit_for(self, case: Case) -> float | None:
        usual = statistics.quantiles(list(self._seconds), n=5, method="inclusive")[-1]
        return None if case.seed % UNLIMITED_EVERY == 0 else max(2 * usual, LEAST_SECONDS)

    def note(self, seconds: float) -> None:
        self._seconds.append(seconds)
