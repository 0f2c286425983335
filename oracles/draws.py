"""Judges results that depend on random numbers by their distribution, when the two sides do not draw alike.

Each side runs many times. Of two functions with one distribution, neither gives the larger value in nearly all pairs
of runs. That holds for any distribution, so nothing has to be known about the operator.
"""

import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from oracles.envelope import effort_for
from oracles.observation import Function, InputMaker, Observation, observe
from oracles.replay import is_finite
from oracles.rounding import unit
from oracles.tape import DRAWS, Tape
from oracles.verdict import PASSED, Kind, Status, Verdict

RUNS = 32
# By chance, one side is larger in this share of the pairs about once in a billion comparisons.
ONE_SIDED = 0.9
# A difference counts from this share of the values, so that rounding never does.
MARGIN = 0.04
MAX_ELEMENTS = 512
# A single result is out of place this many deviations from so many others, if each draw had at least so many numbers.
FAR_OUT, FEW_RUNS, MANY_DRAWS = 16.0, 8, 64
_STATISTICS = ("mean size", "mean", "deviation", "minimum", "maximum", "share of non-finite values")


def check_draws(
    reference: Function,
    candidate: Function,
    make_inputs: InputMaker,
    gradients: bool,
    tape: Tape,
    positions: Collection[int],
) -> Verdict:
    """For the numbers at `positions`: some statistics of each tensor, and its first elements one by one."""
    if not effort_for(tape).widened:
        return Verdict(Status.INCONCLUSIVE, detail=f"it {DRAWS}, and is too large to be run {2 * RUNS} times")

    def runs(function: Function, jitter: float = 0.0) -> list[dict[int, Tensor]]:
        return [
            _measured(_run(function, make_inputs(), gradients, seed, jitter), positions) for seed in range(1, RUNS + 1)
        ]

    numbers = observe(reference, make_inputs(), gradients).numbers()
    if not all(is_finite(tensor.detach()) for _, _, tensor in numbers):
        return Verdict(Status.INCONCLUSIVE, detail=f"it {DRAWS}, and its results are not finite")
    theirs, ours = runs(reference), runs(candidate)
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
        if (worst := _one_sided(got, want, margin + 2 * rounding)) is None:
            return Verdict(Status.INCONCLUSIVE, detail=f"{label} is random, and ill-conditioned")
        what = _STATISTICS[worst] if worst < len(_STATISTICS) else f"element {worst - len(_STATISTICS)}"
        detail = (
            f"{label} has another distribution: over {RUNS} runs its {what} is about "
            f"{got[:, worst].median():.4g}, and {want[:, worst].median():.4g} in eager"
        )
        return Verdict(Status.FAILED, kind, detail, by_draws=True, outline=f"{label} has another distribution")
    return PASSED


def check_one_draw(
    reseeded: Callable[[int], Observation], actual: Observation, tape: Tape, positions: Collection[int]
) -> Verdict:
    """For a candidate that cannot be run again: whether its outputs lie far outside those of eager with other seeds.

    That tells only of sums of many small effects. After a few draws, or a choice among many, any result may be rare.
    """
    numbers, drawn = actual.numbers(), tape.depending_on(lambda step: step.is_open)
    made = [place for step in tape.steps for place in step.made if place.storage in drawn]
    chooses = any(not place.dtype.is_floating_point and place.dtype.itemsize > 1 for place in made)
    few = any(step.is_open and step.made[0].numel < MANY_DRAWS for step in tape.steps if step.made)
    outputs = [i for i in positions if numbers[i][0] is Kind.VALUES and numbers[i][2].is_floating_point()]
    if chooses or few or not outputs:
        return PASSED
    first = reseeded(0).numbers()

    def measured(seen: Observation) -> dict[int, Tensor]:
        own, statistics = seen.numbers(), _measured(seen, outputs)
        gaps = {i: (own[i][2].detach() - first[i][2].detach()).abs().nan_to_num(0.0, 0.0).double() for i in outputs}
        return {i: torch.cat([statistics[i][:3], gaps[i].mean().cpu()[None]]) for i in outputs}

    runs, ours = [measured(reseeded(seed)) for seed in range(1, FEW_RUNS + 1)], measured(actual)
    for position in outputs:
        want, (kind, label, tensor) = torch.stack([run[position] for run in runs]), numbers[position]
        margin = FAR_OUT * want.std(0) + max(MARGIN, 8 * unit(tensor.dtype)) * want[:, 0].max()
        if ((ours[position] - want.mean(0)).abs() > margin).any():
            detail = f"{label} is random, but unlike that of any of {FEW_RUNS} runs of eager with other seeds"
            return Verdict(Status.FAILED, kind, detail, by_draws=True)
    return PASSED


def _run(function: Function, args: Sequence[Any], gradients: bool, seed: int, jitter: float) -> Observation:
    _seed(-seed)
    for tensor in tree_leaves(list(args)) if jitter else ():
        if isinstance(tensor, Tensor) and tensor.is_floating_point() and tensor.itemsize > 1:
            stored = tensor.detach().as_strided((tensor.untyped_storage().nbytes() // tensor.itemsize,), (1,), 0)
            stored.mul_(torch.empty_like(stored).uniform_(1 - jitter, 1 + jitter))
    _seed(seed)
    return observe(function, args, gradients)


def _seed(seed: int) -> None:
    """For each backend that is not in use, `torch.manual_seed` formats a stack trace, which takes longer than a run."""
    torch.default_generator.manual_seed(seed)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed_all(seed)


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
