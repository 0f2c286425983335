"""A per-element bound on rounding error: how far a replay of eager moves when every step is jittered."""

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from oracles import bounds
from oracles.bounds import SPREAD_FACTOR, THOROUGH, Bounds
from oracles.kinks import Kinks
from oracles.observation import Rerun
from oracles.pieces import Sample, paired
from oracles.replay import Noise, Program, Replay
from oracles.rounding import multiplications
from oracles.survey import Survey
from oracles.tape import Place, Tape, Unjudgeable

MAX_KINK_ELEMENTS = 1 << 25
# In units of the time that it takes to jitter one element.
_STEP_WORK, _MULTIPLICATIONS_PER_WORK = 2000, 64
# What an overflow gives, and the noise above which an element at risk overflows: all do, or half of them.
_OVERFLOWS = ((math.inf, -2.0), (-math.inf, -2.0), (math.nan, -2.0), (math.inf, 0.0), (-math.inf, 0.0))


class Envelope(Bounds):
    """For the numbers that lie at `places` of the tape. A position without a reference is in `unknown`, with why."""

    def __init__(self, tape: Tape, places: list[Place], samples: Mapping[int, Sample]) -> None:
        effort = effort_for(tape)
        self._program = Program(tape, [places[i] for i in samples], effort.widened)
        self._survey = Survey(self._program, effort.max_risks)
        with _plain_mode():
            first = self._survey.run()
        self.finite, self.shapes = self._survey.finite, [place.shape for place in places]
        reasons = {i: tape.obstacle(places[i]) or self._survey.unknown.get(places[i].storage) for i in samples}
        self.unknown = {i: str(reason) for i, reason in reasons.items() if reason}
        self.out_of_range = {i for i in self.unknown if self._survey.is_out_of_range(places[i].storage)}
        self._judged = {i: (places[i], sample) for i, sample in samples.items() if i not in self.unknown}
        super().__init__(effort, samples, self._values(first), {i: places[i].dtype for i in samples})
        self.narrowest = self._program.narrowest
        self._noise, self._kinks = Noise(), Kinks(self._program)
        self._at_risk = self._program.downstream({index for index, _ in self._survey.risks})
        self._crossed = 0
        self._untried = [(risk, *how) for risk in self._survey.risks for how in _OVERFLOWS]

    def has_kink(self, position: int) -> bool:
        return self._judged[position][0].storage in self._kinks.reached

    def may_overflow(self, position: int) -> bool:
        return self._judged[position][0].storage in self._at_risk

    def widening(self, position: int) -> Iterator[None]:
        for count in self.effort.stages:
            self._jitter_until(count)
            yield
        if self.has_kink(position) and self._kinks.elements <= MAX_KINK_ELEMENTS:
            for count in self.effort.kink_stages:
                self._cross_until(count)
                yield
        if self.may_overflow(position):
            self._overflow()
            yield

    def _jitter_until(self, count: int) -> None:
        while self.replays < count:
            # Two replays stand other values in for infinities, which marks every element that depends on one.
            stand_in = None if self.finite else {0: math.nan, 1: 1.0}.get(self.replays)
            self.widen(self.spread, self._run(Replay(self._program, self._noise, stand_in)))
            self.replays += 1

    def _cross_until(self, count: int) -> None:
        with _plain_mode():
            if not self._crossed:
                factor = SPREAD_FACTOR * (1 if self.effort is THOROUGH else 2)
                self._kinks.measure(self._noise, self.effort.kink_samples, factor)
            while self._crossed < count:
                self.widen(self.jumps, self._values(self._kinks.cross(self._noise, self._crossed)))
                self._crossed += 1

    def _overflow(self) -> None:
        """An overflow mostly ends in infinity or NaN, which shows. This finds where it ends in a wrong number."""
        while self._untried:
            values = self._overflowed(*self._untried.pop())
            self.widen(self.jumps, {i: value.where(value.isfinite(), self.exact[i]) for i, value in values.items()})

    def _overflowed(self, risk: tuple[int, Place], result: float, above: float) -> dict[int, Tensor]:
        replay = Replay(self._program, self._noise)

        def overflow(index: int) -> None:
            if index == risk[0]:
                for piece, marked in paired(replay.view(risk[1]), self._survey.risks[risk]):
                    piece.masked_fill_(marked & (self._noise.like(piece) > above), result)

        return self._run(replay, overflow)

    def _run(self, replay: Replay, after_step: Callable[[int], None] = lambda _: None) -> dict[int, Tensor]:
        with _plain_mode():
            for index in self._program.steps:
                replay.run(index)
                after_step(index)
                replay.release(index)
        return self._values(replay)

    def _values(self, replay: Replay) -> dict[int, Tensor]:
        try:
            return {i: sample.taken(replay.view(place)) for i, (place, sample) in self._judged.items()}
        except IndexError:
            raise Unjudgeable("the function does not give the same shapes twice") from None


def effort_for(tape: Tape) -> bounds.ReplayPlan:
    work = sum(
        _STEP_WORK
        + sum(place.numel for place in (*step.operands, *step.made))
        + multiplications(step) // _MULTIPLICATIONS_PER_WORK
        for step in tape.steps
    )
    return next(effort for effort in bounds.EFFORTS if work <= effort.work)


@contextlib.contextmanager
def _without_cudnn() -> Iterator[None]:
    before, torch.backends.cudnn.enabled = torch.backends.cudnn.enabled, False
    try:
        yield
    finally:
        torch.backends.cudnn.enabled = before


def recorded(rerun: Rerun, keeps_draws: bool) -> tuple[Tape, list[Place]]:
    """One run of eager, and where its numbers lie."""
    tape = Tape(keeps_draws)
    try:
        with sdpa_kernel(SDPBackend.MATH), _without_cudnn():  # fused attention and cuDNN's norms have no float64 form
            seen = rerun(tape)
        return tape, [tape.place(tensor) for _, _, tensor in seen.numbers()]
    except Exception as error:  # it has run before, so it uses what a tape cannot hold, such as a sparse tensor
        raise Unjudgeable(f"its operators cannot be recorded: {str(error).partition(chr(10))[0]}") from error


@contextlib.contextmanager
def _plain_mode() -> Iterator[None]:
    with torch.no_grad(), torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
        yield
