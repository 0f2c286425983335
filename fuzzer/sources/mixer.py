"""Makes a campaign's cases: chooses a source for each, and has the mutator edit what that gives."""

import dataclasses
import functools
import hashlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from random import Random
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from fuzzer.model import traits
from fuzzer.model.case import Case, storage_sizes
from fuzzer.model.entries import Entry
from fuzzer.model.events import Rewrite
from fuzzer.model.passes import BELOW_THE_PASSES, VERTICAL_FUSION
from fuzzer.model.routes import Route, screening_route
from fuzzer.model.vocabulary import FLOATS
from fuzzer.runner.runner import Runner
from fuzzer.sources.climbing import Attempt, climbed
from fuzzer.sources.costs import traced_size
from fuzzer.sources.generator import (
    BANK,
    CORPUS,
    EXAMPLES,
    KEPT,
    LARGE,
    OPERATORS,
    PATTERNS,
    RECIPES,
    Drawn,
    Genome,
    Selection,
)
from fuzzer.sources.mutations.subject import UNBIASED, Bias
from fuzzer.sources.mutator import ENLARGE, Mutator, seed_of_edit
from fuzzer.sources.prospects import Prospect, Prospects
from fuzzer.sources.returns import Returns
from fuzzer.sources.samples import PLAIN_EVERY, Focus, Samples
from fuzzer.sources.stock import Stock
from fuzzer.sources.thinning import Thinning

# One case in so many is wide or deep. It is more while no pass under test has fired, since size may be what it takes.
LARGE_EVERY, LARGE_EVERY_WITHOUT_LEAD, PATIENCE = 90, 12, 150
# A large case that is traced takes as long as a hundred others. Unless passes are named, one in so many is kept.
TRACED_LARGE_EVERY = 4
MAX_EDITS, MAX_ENLARGED_COST, DRAWS = 5, 7, 8
# A large case costs as much as fifty others. Those above this cost are a tenth of the rest, and take half the time.
THRIFT, DEAR_COST, REDRAWS = 8, 32, 3
FULL_ELEMENTS = 32
_EDIT_COUNTS = {
    RECIPES: (1,),
    PATTERNS: (0, 1, 1, 1, 2, 2, 3),
    OPERATORS: (0, 0, 1, 1, 2, 3),
    BANK: (1, 2, 3),
    CORPUS: (1, 2, 3),
    EXAMPLES: (0, 1, 1, 1, 2, 2, 2, 3, 4),
}
_MANY_EDITS = (1, 1, 2, 2, 2, 3, 3, 4)  # for a case that is compiled, which takes far longer than any edit
LEAST_RETURN = 0.25
ON_DEMAND = 0.5  # of the fresh cases, while a device lacks programs to compile


@dataclass(frozen=True)
class Made:
    """`aims` are the passes that the case was made for."""

    case: Case
    genome: Genome
    source: str
    aims: frozenset[str] = frozenset()
    prospect: Prospect | None = None

    @classmethod
    def of(cls, drawn: Drawn) -> "Made":
        return cls(drawn.case, drawn.genome, RECIPES, drawn.aims)

    @property
    def sources(self) -> set[str]:
        """Its kind of source, and its own one of that kind."""
        return {self.source, self.genome.source or f"{RECIPES} {min(self.aims, default='')}"}


class _Start(NamedTuple):
    """A case, and the `edits` that it is still to get."""

    made: Made
    edits: tuple[int, ...] = ()


class Mixer:
    """Case number `index` of a seed depends only on its parent, and on what the workers' torch accepts.

    With a `focus`, time is short, and dear cases are rarer. With `prospects`, a case depends on all before it: its
    source goes by the `returns`, and one that is aimed below the passes is the best of several. What a program for the
    scheduler finds comes too late for the returns, so those are also made for each device that `lacks_programs`.
    """

    def __init__(
        self,
        runner: Runner,
        selection: Selection,
        corpus: Sequence[Entry] = (),
        examples: Sequence[Case] = (),
        functions: Sequence[str] = (),
    ) -> None:
        self._runner, self._selection = runner, selection
        self._named = (*selection.passes, *selection.custom)
        self.focus: Focus | None = None
        self.prospects: Prospects | None = None
        self.lacks_programs: Callable[[str], bool] = lambda device: False
        self.warnings, self.returns, self._kept = set[str](), Returns(), dict[str, Made]()
        self._thinning = Thinning(runner.catalog, () if self._named else corpus)
        self._stock = Stock(runner, selection, corpus, examples, functions)
        self._generator, self._mutator = self._stock.generator, Mutator(runner, selection.dtypes)
        self._samples = Samples(runner, selection, self._stock, self._mutator, self.warnings)
        self.under_test = self._generator.under_test

    def case(self, seed: int, index: int, parent: Genome | None = None, has_lead: bool = True) -> Made:
        """Without a lead, no case that reached a pass under test is known yet."""
        choice = Random(f"{seed}/{index}/source")
        if start := self._planned(index, choice):
            return self._finished(start)
        if large := self._large(seed, index, parent, has_lead, choice):
            return self._finished(_Start(large))
        start = parent and self._relative(seed, index, parent, choice)
        if self.focus:  # a review looks for what a change does to known faults too
            return self._finished(self._thrifty(start or self._fresh(seed, index, choice), seed, index, choice))
        made = self._finished(start or self._on_demand(seed, index, choice) or self._fresh(seed, index, choice))
        return dataclasses.replace(made, case=self._thinning.applied(made.case, made.aims, choice))

    def note_fired(self, fired: Iterable[Rewrite]) -> None:
        self._stock.sweep.note(fired)

    def kept(self, made: Made, weight: float) -> Genome:
        """A genome for this very case, with its settings, so that edits can add up.

        It weighs less if its tensors are too small to show much.
        """
        name = f"{KEPT} {hashlib.sha256(msgspec.json.encode(made.case)).hexdigest()[:16]}"
        self._kept[name] = made
        fullness = min(max(storage_sizes(made.case.inputs).values(), default=0) / FULL_ELEMENTS + 0.2, 1.0)
        return Genome((), (), name, weight=weight * fullness)

    def relative_of(self, made: Made, index: int, choice: Random) -> Made:
        """That very case with a few more edits."""
        return self._finished(_once_more(made, index, choice))

    def _planned(self, index: int, choice: Random) -> _Start | None:
        leads, sweep = self._stock.leads, self._stock.sweep
        is_lead = index % 2 == 0 and index < 2 * len(leads)  # some take long, and an operator's own samples may do
        source = leads[index // 2] if is_lead else sweep.source_of(index)
        if source is None:
            return None
        key = seed_of_edit(choice) // PLAIN_EVERY * PLAIN_EVERY
        if source.startswith(RECIPES):
            drawn = self._generator.aimed_at(source.partition(" ")[2], str(key))
            return _Start(Made.of(drawn))
        return self._start_of(Genome((key,), (), source), index)

    def _thrifty(self, start: _Start, seed: int, index: int, choice: Random) -> _Start:
        """Most cases that promise little for their time give way to another."""
        for draw in range(REDRAWS if choice.randrange(THRIFT) else 0):
            if (promise := self._promise(start.made)) < choice.random():
                other = self._fresh(seed, -(index + 1) * DRAWS - draw, choice)
                start = other if self._promise(other.made) > promise else start
        return start

    def _promise(self, made: Made) -> float:
        """From 1 up, it is worth its time. The guidance has already weighed a kept case."""
        if self.prospects and self._bias(made).for_kernels:
            if made.genome.source == KEPT:
                return 1.0
            return self.prospects.promise(Prospect.of(made.case, self._runner.describe(made.case)))
        is_cheap = screening_route(made.case, self._runner.catalog) is Route.PRE_GRAD
        return 1.0 if is_cheap else (DEAR_COST / max(traced_size(made.case), 1)) ** 4

    def _fresh(self, seed: int, index: int, choice: Random) -> _Start:
        for source in choice.choices(list(self._stock.shares), self._weigh_kinds(), k=DRAWS):
            counts = _MANY_EDITS if self.focus and source == OPERATORS else _EDIT_COUNTS[source]
            changes = tuple(seed_of_edit(choice) for _ in range(choice.choice(counts)))
            if source == RECIPES:
                break
            name = self.returns.drawn(self._stock.members_of(source), choice)
            if start := self._start_of(Genome((seed_of_edit(choice),), (), name), index, changes):
                return start
        if self.prospects:
            aim = self.returns.drawn(self._stock.members_of(RECIPES), choice).partition(" ")[2]
            drawn = self._generator.aimed_at(aim, f"{seed}/{index}")
        else:
            drawn = self._generator.case(seed, index)
        return _from_recipe(drawn, choice)

    def _on_demand(self, seed: int, index: int, choice: Random) -> _Start | None:
        devices = list(filter(self.lacks_programs, self._generator.fusing_devices))
        if not devices or RECIPES not in self._stock.shares or choice.random() >= ON_DEMAND:
            return None
        return _from_recipe(
            self._generator.aimed_at(VERTICAL_FUSION, f"{seed}/{index}", choice.choice(devices)), choice
        )

    def _weigh_kinds(self) -> list[float]:
        """A kind of source may lose or gain a few times its share, but none is given up."""
        rates = self.returns.weighed(dict.fromkeys(self._stock.shares, 1.0))
        return [
            share * max(rate / max(rates), LEAST_RETURN)
            for share, rate in zip(self._stock.shares.values(), rates, strict=True)
        ]

    def _relative(self, seed: int, index: int, parent: Genome, choice: Random) -> _Start | None:
        if made := self._kept.get(parent.source):
            return _once_more(made, index, choice)
        if not parent.source and choice.random() < (0.3 if parent.edits else 0.7):
            drawn = self._generator.case(seed, index, parent)
            return _Start(Made.of(drawn))
        more = tuple(seed_of_edit(choice) for _ in range(choice.choice((1, 1, 2))))
        kept = [edit for edit in parent.edits if choice.random() > len(parent.edits) / (2 * MAX_EDITS)]
        return self._start_of(parent._replace(edits=tuple(kept[len(more) - MAX_EDITS :])), index, more)

    def _large(self, seed: int, index: int, parent: Genome | None, has_lead: bool, choice: Random) -> Made | None:
        """Repeats of a small case: of one that has passed if there is any, since a large failure is slow to triage."""
        every = LARGE_EVERY if has_lead or not self._named or index < PATIENCE else LARGE_EVERY_WITHOUT_LEAD
        families = self._selection.families
        is_due = (not families or LARGE in families) and choice.randrange(every * (THRIFT if self.focus else 1)) == 0
        if not is_due and families != (LARGE,):
            return None
        starts = (self._fresh(seed, -(index * DRAWS + draw + 1), choice) for draw in range(DRAWS))
        bases = (self._edited(start.made, start.edits) for start in starts)
        known = parent and self._start_of(parent, index)
        made = known.made if known else next(bases)
        while traced_size(made.case) > MAX_ENLARGED_COST and (other := next(bases, None)):
            made = min(made, other, key=lambda candidate: traced_size(candidate.case))
        case = made.case
        for trait in ("training", "dynamic shapes", "later call") if traced_size(case) > MAX_ENLARGED_COST else ():
            case = traits.without(case, trait)
        case = self._mutator.apply(replace(case, seed=index % 10_000), [ENLARGE], Bias(self._bias(made).thresholds))
        is_cheap = screening_route(case, self._runner.catalog) is Route.PRE_GRAD
        is_kept = families or self._named or is_cheap or choice.randrange(TRACED_LARGE_EVERY) == 0
        return Made(case, made.genome, LARGE, made.aims) if is_kept else None

    def _start_of(self, genome: Genome, index: int, more: tuple[int, ...] = ()) -> _Start | None:
        """None if its source gives nothing, as when the genome is from a run with other examples."""
        made = self._unedited(genome._replace(edits=()), index)
        return _Start(self._edited(made, genome.edits), more) if made else None

    def _unedited(self, genome: Genome, index: int) -> Made | None:
        if not genome.source:
            drawn = self._generator.replayed(genome, index)
            return Made(drawn.case, genome, RECIPES, drawn.aims)
        source, choice = genome.source.partition(" ")[0], Random(key := next(iter(genome.form), 0))
        if genome.source in self._stock.patterns:
            _, device, name, pattern = genome.source.split(" ")
            case, aims = self._samples.of_pattern(Rewrite(name, pattern), device, key, self.focus), frozenset({name})
        elif genome.source in self._stock.operators:
            _, device, name, operator = genome.source.split(" ")
            case, aims = self._samples.of_operator(operator, device, key, self.focus), frozenset({name})
        else:
            case, aims = self._stock.seeds.get(genome.source), self._stock.stages if source == BANK else frozenset()
        if case is None:
            return None
        if source == CORPUS and (needs := traits.conditions_of(case)) and choice.random() < 0.8:
            case = traits.without(case, choice.choice(needs))  # or most relatives would fail as the entry does
        if traits.dtypes_of(case) & set(FLOATS) - set(self._selection.dtypes):
            case = traits.in_one_dtype(case, choice.choice(self._selection.dtypes))
        extra = tuple(dict.fromkeys((*self._selection.custom, *case.extra_passes)))
        case = replace(case, extra_passes=extra, seed=index % 10_000)
        is_refused = source in (BANK, CORPUS) and not self._runner.describe(case, or_as_traced=True)
        return None if is_refused else Made(case, genome, source, aims)

    def _finished(self, start: _Start) -> Made:
        """With its edits, or with better ones. A custom pass may ask for its rank in any graph."""
        is_rated = start.made.source != LARGE and self._bias(start.made).for_kernels
        made = self._best(start, self.prospects) if self.prospects and is_rated else self._edited(*start)
        ranks = made.case.ranks or min(self._generator.ranks, default=0)
        case = replace(traits.without(made.case, "training"), ranks=ranks) if ranks else made.case
        return dataclasses.replace(made, case=case)

    def _edited(self, made: Made, edits: tuple[int, ...]) -> Made:
        return _with_edits(made, self._mutator.apply(made.case, edits, self._bias(made)), edits)

    def _best(self, start: _Start, prospects: Prospects) -> Made:
        """Edits that cut a case down are made as they are."""
        is_open = any(edit > ENLARGE for edit in start.edits)
        made = start.made if is_open else self._edited(*start)
        if not (draft := self._mutator.draft_of(made.case)):
            return made
        step = functools.partial(self._mutator.step, bias=self._bias(made))
        best = climbed(draft, step, prospects, Random(start.edits[0])) if is_open else Attempt.of(draft)
        prospects.note_tried(best.prospect)
        return dataclasses.replace(_with_edits(made, best.draft.case, best.edits), prospect=best.prospect)

    def _bias(self, made: Made) -> Bias:
        aims = made.aims or self._named
        named = self.focus.bias._replace(is_compared=True) if self.focus else UNBIASED
        numbers = {number for name in (self._named or aims) for number in self._stock.numbers_of(name)}
        thresholds = tuple(sorted(numbers.union(named.thresholds)))
        return named._replace(thresholds=thresholds, for_kernels=bool(aims) and BELOW_THE_PASSES.issuperset(aims))


def _from_recipe(drawn: Drawn, choice: Random) -> _Start:
    count = choice.randint(1, 3) * (choice.random() < drawn.edit_chance)
    return _Start(Made.of(drawn), tuple(seed_of_edit(choice) for _ in range(count)))


def _once_more(made: Made, index: int, choice: Random) -> _Start:
    """The larger a case is, the likelier it is cut down."""
    shrinks = choice.random() < min((len(made.case.nodes) - 2) / 16, 0.6)
    count = choice.choice(_MANY_EDITS[: 3 if shrinks else None])
    edits = tuple(-seed_of_edit(choice) if shrinks else seed_of_edit(choice) for _ in range(count))
    case = replace(made.case, seed=index % 10_000)
    return _Start(Made(case, Genome((), (), KEPT), made.source, made.aims), edits)


def _with_edits(made: Made, case: Case, edits: tuple[int, ...]) -> Made:
    return dataclasses.replace(made, case=case, genome=made.genome._replace(edits=made.genome.edits + edits))
