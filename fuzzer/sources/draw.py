"""The one interface through which the generator decides anything."""

import itertools
import random
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

T = TypeVar("T")
RANGE = 1 << 16
Source = Callable[[], int]
"""Gives the next number below RANGE. Zero always leads to the plainest choice, which Hypothesis shrinks towards."""


def seeded(seed: str) -> Source:
    generator = random.Random(seed)
    return lambda: generator.getrandbits(16)


def mutated(recorded: Sequence[int], rate: float, seed: str) -> Source:
    """Replays `recorded`, drawing anew at the given rate and past its end."""
    generator, remaining = random.Random(seed), iter(recorded)

    def source() -> int:
        old = next(remaining, None)
        return generator.getrandbits(16) if old is None or generator.random() < rate else old

    return source


def leading_to(choice: T, weights: Mapping[T, float]) -> int:
    """The number for which `Draw.weighted` gives that choice."""
    before = sum(weights[other] for other in itertools.takewhile(lambda other: other != choice, weights))
    return int((before + weights[choice] / 2) / sum(weights.values()) * RANGE)


class Draw:
    def __init__(self, source: Source) -> None:
        self._source = source
        self.recorded: list[int] = []

    def fraction(self) -> float:
        self.recorded.append(self._source())
        return self.recorded[-1] / RANGE

    def chance(self, probability: float) -> bool:
        return self.fraction() >= 1 - probability

    def integer(self, low: int, high: int) -> int:
        """From `low` to `high`, both included."""
        return low + int(self.fraction() * (high - low + 1))

    def pick(self, choices: Sequence[T]) -> T:
        return choices[self.integer(0, len(choices) - 1)]

    def weighted(self, weights: Mapping[T, float]) -> T:
        point = self.fraction() * sum(weights.values())
        for choice, weight in weights.items():
            point -= weight
            if point < 0:
                return choice
        return next(iter(weights))

    def shuffled(self, items: Sequence[T]) -> list[T]:
        return sorted(items, key=lambda _: self.fraction())
