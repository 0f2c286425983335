"""Edits any case, whatever made it. An edit is kept only if eager still runs the case."""

import contextlib
import functools
import itertools
import math
from collections.abc import Sequence
from random import Random
from typing import NamedTuple

from msgspec.structs import replace

from fuzzer.model import collectives, edits, files, traits
from fuzzer.model.case import Case, Data, Fill
from fuzzer.model.errors import InputError, WorkerLost
from fuzzer.model.operators import is_custom
from fuzzer.model.outcomes import Values
from fuzzer.model.requests import ReadParameters
from fuzzer.model.vocabulary import FLOATS, is_gpu
from fuzzer.runner.runner import Runner
from fuzzer.sources.mutations import calls, context, growth, operands, origins, shapes, symbols
from fuzzer.sources.mutations.subject import UNBIASED, WEIGHTS, Bias, Edit, NothingToEdit, Subject, weights_for

KINDS_TRIED, TRIES_PER_KIND, DRAWS_OF_CALLS = 4, 4, 8
MAX_BROADCAST = 1 << 19
# In a list of edits, the one that makes a wide or deep graph. One below it cuts the case down, and one above it is the
# seed of an ordinary edit.
ENLARGE = 0

_MODULES = (calls, context, growth, operands, origins, shapes, symbols)  # importing them fills WEIGHTS


class Draft(NamedTuple):
    case: Case
    values: Values


class Mutator:
    def __init__(self, runner: Runner, dtypes: tuple[str, ...]) -> None:
        self._runner, self._dtypes = runner, dtypes
        self._parameters = functools.cache(self._read_parameters)

    def apply(self, case: Case, seeds: Sequence[int], bias: Bias = UNBIASED) -> Case:
        """The same seeds make the same edits. A case that eager refuses stays as it is."""
        if not seeds or not (draft := self.draft_of(case)):
            return case
        for seed in seeds:
            draft = self.step(draft, seed, bias)
        return draft.case

    def draft_of(self, case: Case) -> Draft | None:
        """None if eager refuses the case."""
        if not (values := self._values(case)):
            return None
        is_captured = any(spec.data.fill is Fill.CAPTURED for spec in case.inputs)
        if is_captured and (like := self._values(drawn := with_data_like(case, values))):
            return Draft(drawn, like)
        return Draft(case, values)

    def step(self, draft: Draft, seed: int, bias: Bias) -> Draft:
        """With one more edit, if one fits."""
        choice = Random(seed or f"{draft.case.seed}/{len(draft.case.nodes)}")
        weights = weights_for(bias.for_kernels, bias.words)
        subject = Subject(*draft, choice, self._dtypes, self._parameters, bias)
        kinds = choice.choices(list(weights), list(weights.values()), k=KINDS_TRIED)
        if seed <= ENLARGE:
            kinds = [context.many_repeats if seed == ENLARGE else growth.smaller]
        return next(filter(None, (self._edited(subject, kind) for kind in kinds)), draft)

    def neighbours(self, case: Case) -> list[Case]:
        """One edit away, by every kind of edit. A guard most often misses another way to write the same calls."""
        return [other for _, other in self.named_neighbours(case)]

    def named_neighbours(self, case: Case) -> list[tuple[str, Case]]:
        """Each with the name of its edit."""
        values, found = self._values(case), list[tuple[str, Case]]()
        for edit in filter(WEIGHTS.get, weights_for(False, frozenset())) if values else ():
            for draw in range(DRAWS_OF_CALLS if edit.__module__ == calls.__name__ else 1):
                subject = Subject(case, values, Random(f"{edit.__name__}/{draw}"), self._dtypes, self._parameters)
                if (edited := self._edited(subject, edit)) and all(edited.case != other for _, other in found):
                    found.append((edit.__name__, edited.case))
        return found

    def made_finite(self, case: Case) -> Case:
        """A drawn variance or scale is often negative, and then every result is NaN. Smaller inputs are tried first."""
        values, free = (
            self._values(case),
            [spec for spec in case.inputs if spec.dtype in FLOATS and spec.data == Data()],
        )
        if _is_finite(case, values):
            return case
        for names in [
            *({spec.name} for spec in sorted(free, key=lambda s: s.layout.extent)[:6]),
            {s.name for s in free},
        ]:
            inputs = tuple(replace(s, data=Data(Fill.POSITIVE)) if s.name in names else s for s in case.inputs)
            if (values := self._values(positive := replace(case, inputs=inputs))) and _is_finite(positive, values):
                return positive
        return case

    def _edited(self, subject: Subject, edit: Edit) -> Draft | None:
        for _ in range(TRIES_PER_KIND):
            with contextlib.suppress(NothingToEdit, InputError):
                case = files.checked(edits.pruned(edit(subject)))
                is_new = case != subject.case and case.nodes and _keeps_replicas(subject.case, case)
                is_huge = subject.bias.for_kernels and _broadcast_size(case) > max(
                    _broadcast_size(subject.case), MAX_BROADCAST
                )
                if is_new and not is_huge and (values := self._values(case)):
                    # A result that is all NaN hides every fault, so only an edit that is meant to may bring one.
                    spoils = _is_finite(subject.case, subject.values) and not _is_finite(case, values)
                    if not spoils or traits.has(case, "non-finite data") or subject.chance(0.05):
                        return Draft(case, values)
        return None

    def _values(self, case: Case) -> Values:
        """An index out of range leaves a GPU unusable, so the CPU is asked first wherever it can run the case."""
        if is_gpu(case.device) and not _needs_gpu(case) and not self._values(replace(case, device="cpu")):
            return {}
        return self._runner.describe(case, thorough=True)

    def _read_parameters(self, name: str) -> Sequence[tuple[str, str]]:
        with contextlib.suppress(WorkerLost):
            return self._runner.executor.run(ReadParameters(name))
        return ()


def seed_of_edit(choice: Random) -> int:
    return choice.randrange(ENLARGE + 1, 1 << 31)


def with_data_like(case: Case, values: Values) -> Case:
    """With drawn data of about the same range in place of captured data, which fits only one layout."""
    inputs = (
        replace(spec, data=values[spec.name, None].data or Data()) if spec.data.fill is Fill.CAPTURED else spec
        for spec in case.inputs
    )
    return replace(case, inputs=tuple(inputs))


def _keeps_replicas(old: Case, new: Case) -> bool:
    """A pass may rely on a value that is the same on all ranks, and no graph says which those are."""
    same = {item.name for item in old.definitions()} - collectives.varying(old) if old.ranks else set()
    return same.isdisjoint(collectives.varying(new))


def _broadcast_size(case: Case) -> int:
    """A long row and a long column give a result that takes seconds just to compute."""
    sizes = [0]
    for first, second in itertools.combinations({spec.layout.shape for spec in case.inputs}, 2):
        dims = list(itertools.zip_longest(first[::-1], second[::-1], fillvalue=1))
        if all(min(dim) in (1, max(dim)) for dim in dims):
            sizes.append(math.prod(map(max, dims)))
    return max(sizes)


def _needs_gpu(case: Case) -> bool:
    return any(map(is_custom, case.nodes)) or any(spec.dtype.startswith("float8") for spec in case.inputs)


def _is_finite(case: Case, values: Values) -> bool:
    results = (values.get((ref.name, ref.index)) for ref in case.outputs)
    return not any(result and result.data and result.data.poison for result in results)
