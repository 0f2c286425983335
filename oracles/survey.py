"""The exact replay of a program, and what it shows: which results have no reference, and which may overflow."""

import math

import torch
from torch import Tensor

from oracles.pieces import computable, pieces
from oracles.replay import Program, Replay, is_finite, magnitude
from oracles.rounding import underflow
from oracles.tape import Place, Step, Unjudgeable

# A rewrite may reorder a sum, so float16 values this close to the largest one might overflow on one side only.
HALF_HEADROOM = 8.0
# These make an attention mask, and bring it to the scores. All formulas agree on what they make of an infinity.
_MASKING = frozenset({"full_like", "new_full", "fill", "_to_copy", "add", "where"})
_LOGARITHMS = frozenset({"log", "log2", "log10", "log1p"})  # no infinity of theirs is an overflow


class OutOfRange(Unjudgeable):
    """A value on the way is too large or too small for its dtype."""


class Survey:
    """Takes the steps that cannot be replayed out of `program`, with all that depends on them.

    `unknown` has the reason for each storage that such a step makes. `risks` marks the elements that may overflow,
    for at most `max_risks` results. It is `finite` if the only other values are a mask's negative infinities, or
    depend on no floating-point input.
    """

    def __init__(self, program: Program, max_risks: int) -> None:
        self._program, self._max_risks = program, max_risks
        self.unknown: dict[int, Unjudgeable] = {}
        self.risks: dict[tuple[int, Place], Tensor] = {}
        tape = program.tape
        self._fed = {storage for storage, data in tape.initial.items() if data.is_floating_point()}
        self.finite = all(_at_most_masked(data) for data in tape.initial.values())

    def is_out_of_range(self, storage: int) -> bool:
        """Whether eager may give infinity or NaN there, and a kernel that rounds less often a right number."""
        return isinstance(self.unknown.get(storage), OutOfRange)

    def run(self) -> Replay:
        replay = Replay(self._program)
        for index, step in list(self._program.steps.items()):
            inherited = (self.unknown[place.storage] for place in step.operands if place.storage in self.unknown)
            try:
                if obstacle := Unjudgeable(step.obstacle) if step.obstacle else next(inherited, None):
                    raise obstacle
                _check_divisor(step, replay)
                replay.run(index)
                if any(place.storage in self._fed for place in step.operands):
                    self._fed.update(place.storage for place in step.made)
                for place in step.made if self._program.roundings[index].results else ():
                    self._check_range(index, place, replay)
            except Unjudgeable as reason:
                if not step.made:  # Python has read the value, and anything may depend on it
                    raise
                self.unknown |= dict.fromkeys((place.storage for place in step.made), type(reason)(*reason.args))
                del self._program.steps[index]
            replay.release(index)
        return replay

    def _check_range(self, index: int, place: Place, replay: Replay) -> None:
        if not place.dtype.is_floating_point:
            return
        step, value = self._program.steps[index], replay.view(place)
        out_of_range = OutOfRange(f"an intermediate value is at or past the range of {place.dtype}")
        largest = magnitude(value)
        if not math.isfinite(largest):
            self.finite &= place.storage not in self._fed or (step.name in _MASKING and _at_most_masked(value))
            largest = max(magnitude(piece.nan_to_num(0.0, 0.0, 0.0)) for piece in pieces(value))
            is_narrow = not self._program.widened or index in self._program.narrow
            if is_narrow and step.name not in _LOGARITHMS and _was_given_finite_values(step, replay):
                raise out_of_range
        limit = torch.finfo(place.dtype).max / (HALF_HEADROOM if place.dtype is torch.float16 else 1.0)
        if largest > limit:
            if len(self.risks) >= self._max_risks:
                raise out_of_range
            # A sum may overflow on the way to a small result.
            sums = self._program.roundings[index].operands and torch.Tag.pointwise not in step.op.tags
            self.risks[index, place] = value.isfinite() if sums else value.isfinite() & (value.abs() > limit)


def _check_divisor(step: Step, replay: Replay) -> None:
    """An epsilon of 1e-12 is 0 in float16, so eager divides by zero where the reference does not."""
    if step.name == "div" and isinstance(place := step.args[1], Place) and place.dtype is torch.float16:
        for piece in pieces(replay.view(place)):
            if ((piece != 0) & (piece.abs() < underflow(place.dtype))).any():
                raise OutOfRange(f"a divisor is too small for {place.dtype}")


def _was_given_finite_values(step: Step, replay: Replay) -> bool:
    tensors = [replay.view(place) for place in step.operands if place not in step.written]
    numbers = [torch.tensor(x) for x in (*step.args, *step.kwargs.values()) if type(x) is float]
    return all(map(is_finite, tensors + numbers))


def _at_most_masked(tensor: Tensor) -> bool:
    """Whether it has neither NaN nor positive infinity."""
    return not (tensor.is_floating_point() and tensor.numel()) or float(computable(tensor).amax()) < math.inf
