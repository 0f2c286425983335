"""What a campaign is asked to do."""

import math
from dataclasses import dataclass
from pathlib import Path

from fuzzer.model.case import Case
from fuzzer.model.routes import Level
from fuzzer.sources.generator import Selection


@dataclass(frozen=True)
class Search:
    """All that decides which cases a run makes. It is stored, and a resumed run keeps it."""

    selection: Selection
    seed: int = 0
    level: Level | None = None
    shard: tuple[int, int] = (0, 1)
    guided: bool = True
    coverage: bool = False

    def number(self, position: int) -> int:
        """The number of the run's case at `position`. Shards take turns, so no two have a number in common."""
        return position * self.shard[1] + self.shard[0]


@dataclass(frozen=True)
class Plan:
    search: Search
    seconds: float = math.inf
    cases: int | None = None
    max_findings: int | None = None
    minimize: bool = True
    corpus: tuple[Path, ...] = ()
    guidance: Path | None = None
    examples: tuple[Case, ...] = ()  # seeds for the mutator, such as those cut from the selection's examples
    functions: tuple[str, ...] = ()  # of torch's, whose cases in the bank come first

    @property
    def is_limited(self) -> bool:
        return self.seconds < math.inf
