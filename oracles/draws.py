"""Judges results that depend on random numbers by their distribution, when the two sides do not draw alike.

Each side runs many times. Of two functions with one distribution, neither gives the larger value in nearly all pairs
of runs. That holds for any distribution, so nothing has to be known about the operator.
"""

from collections.abc import Callable, Collection

import torch
from torch import Tensor

from oracles.observation import Observation
from oracles.verdict import PASSED, Status, Verdict

RUNS = 32
# By chance, one side is larger in this share of the pairs about once in a billion comparisons.
ONE_SIDED = 0.9
# A difference counts from this share of the values, so that rounding never does.
MARGIN = 0.04
MAX_ELEMENTS = 512
_STATISTICS = ("mean size", "mean", "deviation", "minimum", "maximum", "share of non-finite values")


Run = Callable[[], Observation]


def check_draws(reference: Run, candidate: Run, positions: Collection[int]) -> Verdict:
    """For the numbers at `positions`: some statistics of each tensor, and its first elements one by one."""
    numbers = reference().numbers()
    theirs, ours = ([_measured(run(), positions) for _ in range(RUNS)] for run in (reference, candidate))
    for position in positions:
        kind, label, _ = numbers[position]
        if len({run[position].shape for run in (*theirs, *ours)}) > 1:
            return Verdict(Status.INCONCLUSIVE, detail=f"the shape of {label} depends on random numbers")
        want, got = (torch.stack([run[position] for run in side]) for side in (theirs, ours))
        margin = MARGIN * (want.abs().median(0).values + want[:, 0].median())
        margin[len(_STATISTICS) - 1] = 0.0
        gaps = got[:, None] - want[None]
        shares = torch.maximum(*((sign * gaps > margin).double().mean((0, 1)) for sign in (1, -1)))
        if shares[worst := int(shares.argmax())] >= ONE_SIDED:
            what = _STATISTICS[worst] if worst < len(_STATISTICS) else f"element {worst - len(_STATISTICS)}"
            detail = (
                f"{label} has another distribution: over {RUNS} runs its {what} is about "
                f"{got[:, worst].median():.4g}, and {want[:, worst].median():.4g} in eager"
            )
            return Verdict(Status.FAILED, kind, detail, by_draws=True)
    return PASSED


def _measured(seen: Observation, positions: Collection[int]) -> dict[int, Tensor]:
    numbers, measured = seen.numbers(), {}
    for position in positions:
        flat = numbers[position][2].detach().flatten().cpu().double()
        values, non_finite = flat.nan_to_num(0.0, 0.0, 0.0), (~flat.isfinite()).double().mean()
        statistics = (values.abs().mean(), values.mean(), values.std(correction=0), *values.aminmax(), non_finite)
        measured[position] = torch.cat([torch.stack(statistics), values[:MAX_ELEMENTS]])
    return measured
