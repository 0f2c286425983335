"""How well each source of cases has paid so far: what its cases found, for the time that they took."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from random import Random

# A source starts as if it had had this much of both.
PRIOR_HITS, PRIOR_SECONDS = 0.5, 1.0


class Returns:
    """It goes by the clock, so only a run with a time limit may tell it anything.

    Among sources that find nothing, those that have had the least time are the likeliest.
    """

    def __init__(self) -> None:
        self._hits: defaultdict[str, float] = defaultdict(lambda: PRIOR_HITS)
        self._seconds: defaultdict[str, float] = defaultdict(lambda: PRIOR_SECONDS)

    def note(self, sources: Iterable[str], worth: float, seconds: float) -> None:
        for source in sources:
            self._hits[source] += worth
            self._seconds[source] += seconds

    def weighed(self, weights: Mapping[str, float]) -> list[float]:
        return [weight * self._hits[source] / self._seconds[source] for source, weight in weights.items()]

    def drawn(self, weights: Mapping[str, float], choice: Random) -> str:
        return choice.choices(list(weights), self.weighed(weights))[0]
