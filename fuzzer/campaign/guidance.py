"""Steers generation: cases that reached something rare are kept, and later cases are their relatives.

What is learnt takes effect a fixed number of cases later, so case number i does not depend on which worker was quicker.
"""

import random
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import NamedTuple

import msgspec
from msgspec import Struct

from fuzzer.model import storage
from fuzzer.model.errors import InputError
from fuzzer.model.outcomes import Outcome
from fuzzer.sources.generator import Genome

FORMAT = 1
FILE = "guidance.json"
EPOCH = 48
# What a case can learn from lies this far back, so that one slow case does not hold up many workers.
LAG, LEAST_LAG = 640, 24
# A named pass may have a single feature, whose cases then have to stand for every graph that it rewrites.
KEPT_PER_FEATURE, KEPT_PER_NAMED_FEATURE = 4, 64
KIN_DRAWS = 2  # cases whose structures start with the same draws are relatives
MAX_DRAWS = 1500  # larger cases are slow, and their relatives would be too
EDGE, EDGE_SHARE = "just missed: ", 0.25


class Temper(NamedTuple):
    """The guidance acts on what it has learnt every `epoch` cases.

    Kept cases compete with a `fresh_weight`, until some case has reached the `goal`.
    """

    epoch: int = EPOCH
    fresh_weight: float = 0.0
    goal: str = ""


class _Pool(NamedTuple):
    members: list[tuple[str, Genome]]
    weights: list[float]
    fresh_weight: float


PATIENT = Temper()


class Memory(Struct):
    """How often each feature was reached, and cases that reached it. A feature is a rewrite or a branch."""

    format: int = FORMAT
    hits: dict[str, int] = {}
    genomes: dict[str, list[Genome]] = {}

    @classmethod
    def read(cls, path: Path) -> "Memory":
        try:
            return msgspec.convert(storage.read_document(path, "guidance file", FORMAT), cls)
        except msgspec.ValidationError as error:
            raise InputError(f"{path}: not a valid guidance file: {error}") from None


class Lesson(NamedTuple):
    """What a case has reached. It has no `genome` if it is not worth relatives."""

    genome: Genome | None
    features: frozenset[str]


def features_of(outcome: Outcome, under_test: Collection[str]) -> frozenset[str]:
    rewrites = {" ".join(rewrite) for rewrite in (*outcome.fired, *outcome.decisions) if rewrite.name in under_test}
    replaced = {f"{name} {' '.join(sorted(ops))}" for name, ops in outcome.touched.items() if name in under_test}
    return frozenset(rewrites | replaced | outcome.branches) if rewrites else outcome.branches


class Guidance:
    """Not thread-safe. Positions count this run's cases from 0; `share` of them are relatives once any is kept."""

    def __init__(self, share: float, memory: Memory, named: bool, temper: Temper = PATIENT) -> None:
        self.memory, self._length, self._temper = memory, temper.epoch, temper
        self._share, self._absorbed, self._named = share, 0, named
        self._waiting: dict[int, tuple[Genome | None, Iterable[str]]] = {}
        self._pools = {0: self._snapshot()}
        self._inherited: dict[int, str] = {}  # the feature for which a running case's parent was kept

    def lag(self, position: int) -> int:
        """How many cases may be under way. A search for a named pass cannot wait long for its first lead."""
        return min(LAG, max(position * self._length // (3 * EPOCH), LEAST_LAG)) if self._named else LAG

    def _epoch(self, position: int) -> int:
        """The last epoch that a case may learn from."""
        return max(position - self.lag(position), 0) // self._length

    def is_ready(self, position: int) -> bool:
        return not self._share or self._epoch(position) in self._pools

    def parent(self, seed: int, position: int) -> Genome | None:
        choice = random.Random(f"{seed}/{position}/parent")
        if choice.random() >= self._share:
            return None
        members, weights, fresh = self._pools[self._epoch(position)]
        if not members or (fresh and choice.uniform(0, sum(weights) + fresh) > sum(weights)):
            return None
        self._inherited[position], genome = choice.choices(members, weights)[0]
        return genome

    def has_lead(self, position: int) -> bool:
        """Whether a case was kept that this one could be a relative of."""
        return not self._share or bool(self._pools[self._epoch(position)].members)

    def learn(self, position: int, genome: Genome | None, features: Iterable[str]) -> None:
        """Every position must be reported once. No `genome` means that the case is not worth relatives."""
        sought, reached = self._inherited.pop(position, None), set(features)
        # Faults sit at a guard's edge, so a mutant that has just stopped firing is kept too. Its own are not.
        if genome and genome.edits and sought and sought not in reached and not sought.startswith(EDGE):
            reached.add(EDGE + sought)
        self._waiting[position] = genome, reached
        while self._absorbed in self._waiting:
            self._absorb(*self._waiting.pop(self._absorbed))
            self._absorbed += 1
            if self._absorbed % self._length == 0:
                self._pools[self._absorbed // self._length] = self._snapshot()
                self._pools.pop(self._epoch(self._absorbed) - 1, None)

    def _absorb(self, genome: Genome | None, features: Iterable[str]) -> None:
        hits, ordered = self.memory.hits, sorted(features)
        for feature in ordered:
            hits[feature] = hits.get(feature, 0) + 1
        if genome and ordered and len(genome.form) + len(genome.detail) <= MAX_DRAWS:
            # Only its rarest feature keeps a case, which bounds the memory by the features that tell cases apart.
            kept = self.memory.genomes.setdefault(min(ordered, key=hits.__getitem__), [])
            # It takes the place of its own kin, which would otherwise crowd out all other graphs.
            others = [other for other in kept if _line_of(other) != _line_of(genome)]
            kept[:] = [*others, genome][-(KEPT_PER_NAMED_FEATURE if self._named else KEPT_PER_FEATURE) :]

    def _snapshot(self) -> _Pool:
        weights: dict[tuple[str, Genome], float] = {}
        for feature, kept in sorted(self.memory.genomes.items()):
            hits, share = self.memory.hits.get(feature.removeprefix(EDGE), 1), EDGE_SHARE if EDGE in feature else 1
            weights |= {(feature, genome): share * genome.weight / (len(kept) * hits) for genome in kept}
        fresh_weight = 0.0 if self._temper.goal in self.memory.hits else self._temper.fresh_weight
        return _Pool(list(weights), list(weights.values()), fresh_weight)


def _line_of(genome: Genome) -> object:
    return genome.source, genome.form[:KIN_DRAWS]
