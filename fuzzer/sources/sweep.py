"""The patterns and recipes that a run goes through first, so that no rewrite is left to luck."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from fuzzer.model.events import Rewrite

EVERY = 4
MOST_RETRIES = 16


class Sweep:
    """One case in EVERY starts from the next of the `opening` sources.

    After those, each source whose rewrite is still `awaited` gets more turns, if the run tells what has fired.
    """

    def __init__(self, opening: Sequence[str], awaited: Mapping[str, Rewrite]) -> None:
        self.opening, self._awaited = opening, awaited
        self._fired, self._retries = set[Rewrite](), Counter[str]()

    def note(self, fired: Iterable[Rewrite]) -> None:
        self._fired.update(each for rewrite in fired for each in (rewrite, Rewrite(rewrite.name)))

    def source_of(self, index: int) -> str | None:
        turn, place = divmod(index, EVERY)
        if place != 1:
            return None
        if turn < len(self.opening):
            return self.opening[turn]
        missing = (source for source, rewrite in self._awaited.items() if self._fired and rewrite not in self._fired)
        source = min(missing, key=self._retries.__getitem__, default=None)
        if source is None or self._retries[source] >= MOST_RETRIES:
            return None
        self._retries[source] += 1
        return source
