"""Judges results that depend on random numbers by their distribution, when the two sides do not draw alike.

Each side runs many times. Of two functions with one distribution, neither gives the larger value in nearly all pairs
of runs. That holds for any distribution, so nothing has to be known about the operator.
"""

import functools
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from oracles.observation import Function, InputMaker, Observation, observe
from oracles.replay import is_finite
from oracles.rounding import unit
from oracles.verdict import PASSED, Kind, Status, Verdict

RUNS = 32
# By chance, one side is larger in this share of the pairs about once in a billion comparisons.
ONE_SIDED = 0.9
# A difference counts from this share of the values, so that rounding never does.
MARGIN = 0.04
MAX_ELEMENTS = 512
_STATISTICS = ("mean size", "mean", "deviation", "minimum", "maximum", "share of non-finite values")


def check_draws(
    reference: Function, candidate: Function, make_inputs: InputMaker, gradients: bool, positions: Collection[int]
) -> Verdict:
    """For the numbers at `positions`: some statistics of each tensor, and its first elements one by one."""

    def runs(function: Function, jitter: float = 0.0) -> list[dict[int, Tensor]]:
        return [
            _measured(_run(function, make_inputs(), gradients, seed, jitter), positions) for seed in range(1, RUNS + 1)
        ]

    numbers, theirs, ours = observe(reference, make_inputs(), gradients).numbers(), runs(reference), runs(candidate)
    jittered = functools.cache(lambda: runs(reference, 2 * max(unit(tensor.dtype) for _, _, tensor in numbers)))
    for position in positions:
        kind, label, _ = numbers[position]
        if len({run[position].shape for run in (*theirs, *ours)}) > 1:
            return Verdict(Status.INCONCLUSIVE, detail=f"the shape of {label} depends on random numbers")
        want, got = (torch.stack([run[position] for run in side]) for side in (theirs, ours))
        # A gradient is often zero but for the rounding of its neighbours.
        peers = [i for i in positions if numbers[i][0] is kind is Kind.GRADIENT] or [position]
        margin = MARGIN * (want.abs().median(0).values + max(theirs[0][i][0] for i in peers))
        margin[len(_STATISTICS) - 1] = 0.0
        if _one_sided(got, want, margin) is None:
            continue
        # With the same draws, what inputs that are rounded in another way do to the result is no fault.
        rounding = (torch.stack([run[position] for run in jittered()]) - want).abs().amax(0)
        finite = all(is_finite(tensor.detach()) for _, _, tensor in numbers)
        if not finite or (worst := _one_sided(got, want, margin + 2 * rounding)) is None:
            return Verdict(Status.INCONCLUSIVE, detail=f"{label} is random, and not finite or ill-conditioned")
        what = _STATISTICS[worst] if worst < len(_STATISTICS) else f"element {worst - len(_STATISTICS)}"
        detail = (
            f"{label} has another distribution: over {RUNS} runs its {what} is about "
            f"{got[:, worst].median():.4g}, and {want[:, worst].median():.4g} in eager"
        )
        return Verdict(Status.FAILED, kind, detail, by_draws=True)
    return PASSED


def _run(function: Function, args: Sequence[Any], gradients: bool, seed: int, jitter: float) -> Observation:
    torch.manual_seed(-seed)
    for tensor in tree_leaves(list(args)) if jitter else ():
        if isinstance(tensor, Tensor) and tensor.is_floating_point() and tensor.itemsize > 1:
            stored = tensor.detach().as_strided((tensor.untyped_storage().nbytes() // tensor.itemsize,), (1,), 0)
            stored.mul_(torch.empty_like(stored).uniform_(1 - jitter, 1 + jitter))
    torch.manual_seed(seed)
    return observe(function, args, gradients)


def _one_sided(got: Tensor, want: Tensor, margin: Tensor) -> int | None:
    gaps = got[:, None] - want[None]
    shares = torch.maximum(*((sign * gaps > margin).double().mean((0, 1)) for sign in (1, -1)))
    return int(shares.argmax()) if shares.max() >= ONE_SIDED else None


def _measured(seen: Observation, positions: Collection[int]) -> dict[int, Tensor]:
    numbers, measured = seen.numbers(), {}
    for position in positions:
        flat = numbers[position][2].detach().flatten().cpu().double()
        values, non_finite = flat.nan_to_num(0.0, 0.0, 0.0), (~flat.isfinite()).double().mean()
        statistics = (values.abs().mean(), values.mean(), values.std(correction=0), *values.aminmax(), non_finite)
        measured[position] = torch.cat([torch.stack(statistics), values[:MAX_ELEMENTS]])
    return measured
