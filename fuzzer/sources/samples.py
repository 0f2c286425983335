"""The cases that take a worker to make: instances of patterns, and samples of operators."""

import contextlib
from typing import NamedTuple

from msgspec.structs import replace

from fuzzer.model.case import Case
from fuzzer.model.edits import with_inputs
from fuzzer.model.errors import InputError, WorkerLost
from fuzzer.model.events import Rewrite
from fuzzer.model.requests import Instantiate, SampleOperator
from fuzzer.model.vocabulary import FLOATS, is_narrowed
from fuzzer.runner.runner import Runner
from fuzzer.sources.generator import Selection
from fuzzer.sources.mutations.subject import UNBIASED, Bias
from fuzzer.sources.mutator import Mutator
from fuzzer.sources.steps.strand import INTEGERS
from fuzzer.sources.stock import Stock

# One instance in so many is in float32, in which most patterns are registered.
PLAIN_EVERY = 4
# In a review, one sample of an operator in so many calls it directly, and not through the function that leads to it.
DIRECT_EVERY = 3
LOSSES_IN_A_ROW = 3


class Focus(NamedTuple):
    """What a review adds: the torch from before, whose patterns count too, and what the changed code names."""

    base: Runner
    bias: Bias = UNBIASED


class Samples:
    """A `key` decides each case. What keeps a source from giving any is added to the `warnings`."""

    def __init__(
        self, runner: Runner, selection: Selection, stock: Stock, mutator: Mutator, warnings: set[str]
    ) -> None:
        self._runner, self._selection, self._stock, self._mutator = runner, selection, stock, mutator
        self._warnings, self._losses = warnings, 0

    def of_pattern(self, rewrite: Rewrite, device: str, key: int, focus: Focus | None) -> Case | None:
        target = self._runner.catalog.targets[rewrite.name]
        plain = key % PLAIN_EVERY == 0 and "float32" in self._selection.dtypes
        dtypes, ranks = ("float32",) if plain else self._selection.dtypes, self._stock.generator.ranks
        request = Instantiate(rewrite, self._runner.custom, device, dtypes, key, ranks)
        runners = [self._runner]
        if focus and rewrite.name in focus.base.catalog.targets:
            runners.insert(key // PLAIN_EVERY % 2, focus.base)
        with contextlib.suppress(WorkerLost):
            if case := next(filter(None, (runner.executor.run(request) for runner in runners)), None):
                config = self._stock.generator.switching_on(target) | case.config
                case = replace(case, config=config, extra_passes=(target.name,) * target.extra)
                frozen = with_inputs(
                    case, lambda s: replace(s, parameter=s is not case.inputs[0] and s.dtype in FLOATS)
                )
                return self._mutator.made_finite(frozen if config.get("freezing") else case)
        return None

    def of_operator(self, operator: str, device: str, key: int, focus: Focus | None) -> Case | None:
        floats = self._selection.dtypes
        dtypes = floats if is_narrowed(floats) else (*floats, *floats, *INTEGERS, "bool")
        if focus and key // DIRECT_EVERY % 2:
            dtypes += tuple(name for name in focus.bias.dtypes if name in dtypes) * len(dtypes)
        try:
            is_direct = bool(focus and operator) and key % DIRECT_EVERY == 0
            request = SampleOperator(operator, device, dtypes, key, is_direct, self._stock.names_few_operators)
            case = self._runner.executor.run(request)
        except WorkerLost as lost:  # eager dies on a few samples
            self._losses += 1
            if self._losses == LOSSES_IN_A_ROW:
                self._warnings.add(f"torch's OpInfo gave no sample, {LOSSES_IN_A_ROW} times in a row: {lost.reason}")
            return None
        except InputError as error:  # the other sources can go on
            self._warnings.add(str(error))
            return None
        self._losses = 0
        return case
