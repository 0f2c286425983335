"""How far each element may be from its reference, given how far other runs of the same program strayed."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from oracles.pieces import Sample, distance
from oracles.rounding import underflow, unit

SPREAD_FACTOR = 4.0
JUMP_FACTOR = 2.0  # less, since the replays that jump go further than rounding does


@dataclass(frozen=True)
class ReplayPlan:
    """How a program of at most `work` is replayed. The stages are numbers of replays, after which to look again.

    More replays only widen the bound, so a pass needs few and an alarm needs all.
    """

    work: float
    widened: bool
    stages: tuple[int, ...]
    kink_samples: int
    kink_stages: tuple[int, ...]
    max_risks: int


THOROUGH = ReplayPlan(3 << 20, True, (2, 8, 48), 8, (4, 12, 32), 8)
EFFORTS = (THOROUGH, ReplayPlan(1 << 25, True, (2, 8), 4, (4, 8), 2), ReplayPlan(math.inf, False, (2, 8), 4, (4, 8), 2))


class Bounds:
    """For the sampled elements of some of an observation's numbers, by their positions among those.

    `exact` has their reference values. `spread` is how far jittered runs strayed from those, `jumps` how far runs did
    that crossed a kink or overflowed, and `choices` how far those did that chose another of the results which torch
    allows. An infinite spread marks an element that rounding, or an infinity on the way, can turn into anything.
    `drift` is the largest median deviation of any one run. `unwritten` marks what eager does not write.
    """

    shapes: list[tuple[int, ...]]

    def __init__(
        self,
        effort: ReplayPlan,
        samples: Mapping[int, Sample],
        exact: dict[int, Tensor],
        dtypes: Mapping[int, torch.dtype],
    ) -> None:
        self.effort, self.exact, self.replays, self.narrowest = effort, exact, 0, 0.0
        self._fair, self._dtype_of = {i: samples[i].fair for i in exact}, dtypes
        self.typical = {i: float(x[: self._fair[i]].nan_to_num(0.0, 0.0, 0.0).abs().mean()) for i, x in exact.items()}
        self.spread = {i: torch.zeros_like(value) for i, value in exact.items()}
        self.jumps, self.choices, self.drift = dict(self.spread), dict(self.spread), dict.fromkeys(exact, 0.0)
        self.unwritten = {i: torch.zeros_like(value, dtype=torch.bool) for i, value in exact.items()}

    def has_kink(self, position: int) -> bool:
        raise NotImplementedError

    def may_overflow(self, position: int) -> bool:
        return False

    def widening(self, position: int) -> Iterator[None]:
        """Does ever more runs, and pauses whenever the bound at `position` is worth another look."""
        raise NotImplementedError

    def bound(self, position: int) -> Tensor:
        spread, size = self.spread[position], self.exact[position].abs().nan_to_num(0.0, 0.0)
        jumps, dtype = torch.maximum(self.jumps[position], spread), self._dtype_of[position]
        if self.effort is not THOROUGH:  # few replays leave some elements with little spread by chance
            spread = 2 * spread.clamp(min=float(spread[: self._fair[position]].nan_to_num(0.0, 0.0).median()))
        if self.has_kink(position):  # a replay that has lost half of its digits has crossed one
            spread = torch.minimum(spread, math.sqrt(self.narrowest) * size.clamp(min=self.typical[position]))
        last_places = unit(dtype) * size + underflow(dtype)
        return torch.maximum(SPREAD_FACTOR * spread, JUMP_FACTOR * jumps) + 2 * last_places

    def widen(self, deviations: dict[int, Tensor], values: Mapping[int, Tensor]) -> None:
        for i, value in values.items():
            deviation = distance(value, self.exact[i])
            deviations[i] = torch.maximum(deviations[i], deviation)
            factor = 1.0 if deviations is self.spread else JUMP_FACTOR
            self.drift[i] = max(self.drift[i], factor * float(deviation[: self._fair[i]].median()))

    def add_unseen(self, other: "Bounds", position: int) -> None:
        """Takes over what runs of another kind have shown, where these runs were blind to it."""
        unseen = other.spread[position] > SPREAD_FACTOR**2 * self.spread[position]
        self.spread[position] = other.spread[position].where(unseen, self.spread[position])
        self.choices[position], self.unwritten[position] = other.choices[position], other.unwritten[position]
        if 2 * int((unseen | (other.choices[position] > 0)).sum()) > len(unseen):
            self.drift[position] = max(self.drift[position], other.drift[position])
