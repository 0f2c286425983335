"""A per-element bound on rounding error: how far a replay of eager moves when every step is jittered."""

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from oracles.kinks import Kinks
from oracles.observation import Function, InputMaker, observe
from oracles.pieces import Sample, distance, paired
from oracles.replay import Noise, Program, Replay
from oracles.rounding import multiplications, underflow, unit
from oracles.survey import Survey
from oracles.tape import Place, Tape, Unjudgeable

SPREAD_FACTOR = 4.0
JUMP_FACTOR = 2.0  # less, since the replays that jump go further than rounding does
MAX_KINK_ELEMENTS = 1 << 25
# In units of the time that it takes to jitter one element.
_STEP_WORK, _MULTIPLICATIONS_PER_WORK = 2000, 64
# What an overflow gives, and the noise above which an element at risk overflows: all do, or half of them.
_OVERFLOWS = ((math.inf, -2.0), (-math.inf, -2.0), (math.nan, -2.0), (math.inf, 0.0), (-math.inf, 0.0))


@dataclass(frozen=True)
class Effort:
    """How a program of at most `work` is replayed. The stages are numbers of replays, after which to look again.

    More replays only widen the bound, so a pass needs few and an alarm needs all.
    """

    work: float
    widened: bool
    stages: tuple[int, ...]
    kink_samples: int
    kink_stages: tuple[int, ...]
    max_risks: int


THOROUGH = Effort(3 << 20, True, (2, 8, 48), 8, (4, 12, 32), 8)
EFFORTS = (THOROUGH, Effort(1 << 25, True, (2, 8), 4, (4, 8), 2), Effort(math.inf, False, (2, 8), 4, (4, 8), 2))


class Envelope:
    """For the sampled elements of some of the observation's numbers, by their positions among those.

    `exact` has their reference values, and `spread` how far jittered replays strayed from them. An infinite spread
    marks an element that rounding, or an infinity on the way, can turn into anything. A position without a reference
    is in `unknown` instead, with the reason.
    """

    def __init__(
        self,
        function: Function,
        make_inputs: InputMaker,
        gradients: bool,
        samples: Mapping[int, Sample],
        keeps_draws: bool,
    ) -> None:
        tape, places = _recorded(Tape(keeps_draws), function, make_inputs, gradients)
        work = sum(
            _STEP_WORK
            + sum(place.numel for place in (*step.operands, *step.made))
            + multiplications(step) // _MULTIPLICATIONS_PER_WORK
            for step in tape.steps
        )
        self.effort = next(effort for effort in EFFORTS if work <= effort.work)
        self._program = Program(tape, [places[i] for i in samples if i < len(places)], self.effort.widened)
        self._survey = Survey(self._program, self.effort.max_risks)
        with _plain_mode():
            first = self._survey.run()
        self.finite, self.shapes = self._survey.finite, [place.shape for place in places]
        reasons = {i: tape.obstacle(place) or self._survey.unknown.get(place.storage) for i, place in enumerate(places)}
        self.unknown = {i: reason for i in samples if (reason := reasons.get(i, "the outputs differ between calls"))}
        self._judged = {i: (places[i], sample) for i, sample in samples.items() if i not in self.unknown}
        self.exact = self._values(first)
        self.spread = {i: torch.zeros_like(value) for i, value in self.exact.items()}
        self._jumps = dict(self.spread)
        self._noise, self._kinks = Noise(), Kinks(self._program)
        self._at_risk = self._program.downstream({index for index, _ in self._survey.risks})
        self.replays = self._crossed = 0
        self._untried = [(risk, *how) for risk in self._survey.risks for how in _OVERFLOWS]

    def has_kink(self, position: int) -> bool:
        return self._judged[position][0].storage in self._kinks.reached

    def may_overflow(self, position: int) -> bool:
        return self._judged[position][0].storage in self._at_risk

    def widening(self, position: int) -> Iterator[None]:
        """Runs ever more replays, and pauses whenever the bound at `position` is worth another look."""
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

    def bound(self, position: int) -> Tensor:
        place, sample = self._judged[position]
        spread = self.spread[position]
        if self.effort is not THOROUGH:  # few replays leave some elements with little spread by chance
            spread = 2 * spread.clamp(min=float(spread[: sample.fair].nan_to_num(0.0, 0.0).median()))
        last_places = unit(place.dtype) * self.exact[position].abs().nan_to_num(0.0, 0.0) + underflow(place.dtype)
        return torch.maximum(SPREAD_FACTOR * spread, JUMP_FACTOR * self._jumps[position]) + 2 * last_places

    def _jitter_until(self, count: int) -> None:
        while self.replays < count:
            # Two replays stand other values in for infinities, which marks every element that depends on one.
            stand_in = None if self.finite else {0: math.nan, 1: 1.0}.get(self.replays)
            self._widen(self.spread, self._run(Replay(self._program, self._noise, stand_in)))
            self.replays += 1

    def _cross_until(self, count: int) -> None:
        with _plain_mode():
            if not self._crossed:
                factor = SPREAD_FACTOR * (1 if self.effort is THOROUGH else 2)
                self._kinks.measure(self._noise, self.effort.kink_samples, factor)
            while self._crossed < count:
                self._widen(self._jumps, self._values(self._kinks.cross(self._noise, self._crossed)))
                self._crossed += 1

    def _overflow(self) -> None:
        """An overflow mostly ends in infinity or NaN, which shows. This finds where it ends in a wrong number."""
        while self._untried:
            values = self._overflowed(*self._untried.pop())
            self._widen(self._jumps, {i: value.where(value.isfinite(), self.exact[i]) for i, value in values.items()})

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

    def _widen(self, deviations: dict[int, Tensor], values: dict[int, Tensor]) -> None:
        for i, value in values.items():
            deviations[i] = torch.maximum(deviations[i], distance(value, self.exact[i]))


@contextlib.contextmanager
def _without_cudnn() -> Iterator[None]:
    before, torch.backends.cudnn.enabled = torch.backends.cudnn.enabled, False
    try:
        yield
    finally:
        torch.backends.cudnn.enabled = before


def _recorded(tape: Tape, function: Function, make_inputs: InputMaker, gradients: bool) -> tuple[Tape, list[Place]]:
    args = make_inputs()
    try:
        # Fused attention and cuDNN's norms have no float64 form. Dynamo, which eager's torch.cond calls, would
        # give up for good on any function that it meets under a tape.
        with sdpa_kernel(SDPBackend.MATH), _without_cudnn(), torch.compiler.set_stance("force_eager"), tape:
            seen = observe(function, args, gradients)
        return tape, [tape.place(tensor) for _, _, tensor in seen.numbers()]
    except Exception as error:  # it has run before, so it uses what a tape cannot hold, such as a sparse tensor
        raise Unjudgeable(f"its operators cannot be recorded: {str(error).partition(chr(10))[0]}") from error


@contextlib.contextmanager
def _plain_mode() -> Iterator[None]:
    with torch.no_grad(), torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
        yield
