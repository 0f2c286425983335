"""Searches for small cases that take new branches below the graph passes, and writes the fewest that take them all.

    python tools/fill_bank.py [--minutes M] [--seed S] [--out FILE]

It starts from the bank's own cases, so running it on a newer torch brings the bank up to date. Only code is generated:
nothing is built or judged, so the search learns nothing of any fault.
"""

import argparse
import ast
import functools
import itertools
import re
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Container, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from random import Random
from typing import NamedTuple

from msgspec.structs import replace

from fuzzer.diff.owners import first_line
from fuzzer.model.case import Arg, Case, Ref, storage_sizes
from fuzzer.model.decisions import LOWERING, SCHEDULING
from fuzzer.model.outcomes import Outcome
from fuzzer.model.passes import TEMPLATE
from fuzzer.model.source import plain_names
from fuzzer.model.vocabulary import FLOATS
from fuzzer.runner.pool import LocalPool, available_cores
from fuzzer.runner.runner import Runner
from fuzzer.sources import bank
from fuzzer.sources.costs import cost_of, traced_size
from fuzzer.sources.generator import KEPT, Genome, Selection
from fuzzer.sources.kernel_settings import UNTIMED, for_compiling
from fuzzer.sources.mixer import FULL_ELEMENTS, Made, Mixer
from fuzzer.sources.mutator import Mutator, seed_of_edit
from fuzzer.sources.prospects import Prospects
from fuzzer.sources.samples import Focus
from oracles import Status

DEVICES = ("cpu", "fake-cuda")
CUT_DOWN, RELATIVES, UNAIMED = 0.45, 0.3, 0.08  # each is a share of the cases that the one before leaves
FADING, RARE, FEW_NODES = 0.6, 3, 3
MAX_SIZE, MAX_SECONDS, MOST_PER_FUNCTION = 40, 4.0, 24
_CALLED = re.compile(r"\b(?!\w*fused)([A-Za-z_]\w{4,})[<(]")


class Held(NamedTuple):
    case: Case
    cost: float
    features: frozenset[int]


class Holdings:
    """The cheapest case for each feature: a jump in torch's code, or a name that generated code calls."""

    def __init__(self) -> None:
        self.numbers: dict[str, int] = {}
        self.cheapest: dict[int, Held] = {}
        self.hits = Counter[int]()
        self.parents: list[Case] = []
        self.weights: list[float] = []
        self.cuts = Counter[int]()

    def offer(self, case: Case, outcome: Outcome, cost: float) -> None:
        code = (re.sub(r"(?m)^\s*#.*$", "", text) for text in outcome.code)
        names = outcome.branches.union(*map(_CALLED.findall, code))
        held = Held(case, cost, frozenset(self.numbers.setdefault(name, len(self.numbers)) for name in names))
        self.hits.update(held.features)
        won = [each for each in held.features if each not in self.cheapest or cost < self.cheapest[each].cost]
        self.cheapest |= dict.fromkeys(won, held)
        if rare := sum(self.hits[each] <= RARE for each in won):
            self.parents.append(case)
            self.weights.append(rare**0.3 / cost)

    def parent(self, choice: Random) -> Case:
        (place,) = choice.choices(range(len(self.parents)), self.weights)
        self.weights[place] *= FADING
        return self.parents[place]

    def to_cut_down(self, choice: Random) -> Case | None:
        """A large case that is still the cheapest for some feature."""
        large = {id(held): held for held in self.cheapest.values() if len(held.case.nodes) > FEW_NODES}
        if not large:
            return None
        weights = [len(held.case.nodes) * FADING ** self.cuts[key] for key, held in large.items()]
        (key,) = choice.choices(list(large), weights)
        self.cuts[key] += 1
        return large[key].case

    def covering(self, features: Iterable[int], cheapest: dict[int, Held]) -> list[Held]:
        """Those for the rarest features come first."""
        covered, chosen = set[int](), []
        for feature in sorted(features, key=self.hits.__getitem__):
            if feature not in covered:
                chosen.append(cheapest[feature])
                covered |= chosen[-1].features
        return chosen

    def as_bank(self, torch: str, home: Path) -> bank.Bank:
        kept = self.covering(self.cheapest, self.cheapest)
        by_function = defaultdict[str, list[int]](list)
        cheapest = {each: held for held in sorted(kept, key=lambda held: -held.cost) for each in held.features}
        for name, number in self.numbers.items():
            file, _, jump = name.partition(":")
            by_function[_functions_in(home / file).get(int(jump.split(":")[0]), "") if jump else name].append(number)
        leads = {name: self.covering(own, cheapest)[:MOST_PER_FUNCTION] for name, own in by_function.items() if name}
        listed = {id(held) for own in leads.values() for held in own}
        kept = [held for held in kept if id(held) in listed]
        places = {id(held): place for place, held in enumerate(kept)}
        uses = {name: [places[id(held)] for held in own] for name, own in leads.items()}
        return bank.Bank(bank.FORMAT, torch, [_tidied(held.case) for held in kept], uses)


def _untimed(case: Case, settings: Container[str]) -> Case:
    return replace(case, config={key: value for key, value in UNTIMED.items() if key in settings} | case.config)


def _tidied(case: Case) -> Case:
    """With short names, and without the settings that every case gets."""
    names = plain_names(case)

    def renamed(arg: Arg) -> Arg:
        return Ref(names[arg.name], arg.index) if isinstance(arg, Ref) else arg

    return replace(
        case,
        inputs=tuple(replace(spec, name=names[spec.name], base=names.get(spec.base)) for spec in case.inputs),
        nodes=tuple(replace(node.map(renamed), name=names[node.name]) for node in case.nodes),
        outputs=tuple(map(renamed, case.outputs)),
        later_calls=tuple({names[name]: layout for name, layout in call.items()} for call in case.later_calls),
        config={key: value for key, value in case.config.items() if key not in UNTIMED},
        seed=0,
    )


@functools.cache
def _functions_in(path: Path) -> dict[int, str]:
    return {
        line: name
        for name, node in bank.functions_of(ast.parse(path.read_text(encoding="utf-8")))
        for line in range(first_line(node), node.end_lineno + 1)
    }


class Search:
    def __init__(self, runner: Runner, holdings: Holdings, seed: int, earlier: Iterable[Case]) -> None:
        self._runner, self._holdings, self._seed, self._earlier = (
            runner,
            holdings,
            seed,
            iter([_untimed(case, runner.catalog.settings) for case in earlier]),
        )
        self._mutator = Mutator(runner, FLOATS)
        self._aimed = Mixer(runner, Selection(DEVICES, passes=(LOWERING, SCHEDULING, TEMPLATE)))
        self._unaimed = Mixer(runner, Selection(DEVICES))
        self._aimed.prospects, self._aimed.focus = Prospects(), Focus(runner)
        self._numbers, self._lock = itertools.count(), threading.Lock()

    def work_until(self, deadline: float) -> None:
        while (case := next(self._earlier, None)) or time.monotonic() < deadline:
            case = case or self._drawn(next(self._numbers))
            if traced_size(case) > MAX_SIZE or case.extra_passes or not (values := self._runner.describe(case)):
                continue
            outcome = self._runner.rehearse(case, launches=False, scouts=True, keeps_code=True)
            # A case with few elements, or with a setting, shows less of what users meet.
            is_full = max(storage_sizes(case.inputs).values(), default=0) >= FULL_ELEMENTS
            cost = cost_of(case, values) * (1.0 if is_full else 1.4) + len(case.config.keys() - UNTIMED) / 4
            if outcome.status is Status.PASSED and outcome.seconds < MAX_SECONDS:
                with self._lock:
                    self._holdings.offer(case, outcome, cost)

    def _drawn(self, number: int) -> Case:
        choice = Random(f"{self._seed}/{number}/bank")
        if choice.random() < CUT_DOWN:
            with self._lock:
                large = self._holdings.to_cut_down(choice)
            if large and (smaller := self._mutator.apply(large, [-seed_of_edit(choice)])) != large:
                return smaller
        if self._holdings.parents and choice.random() < RELATIVES:
            with self._lock:
                parent = Made(self._holdings.parent(choice), Genome((), ()), KEPT, frozenset({LOWERING}))
            made = self._aimed.relative_of(parent, number, choice)
        else:
            made = (self._unaimed if choice.random() < UNAIMED else self._aimed).case(self._seed, number)
        return for_compiling(made.case, self._runner.catalog.settings)


def fill(holdings: Holdings, earlier: Iterable[Case], minutes: float, seed: int) -> bank.Bank:
    with LocalPool(available_cores(), gpu=False) as pool, ThreadPoolExecutor(pool.width) as threads:
        runner = Runner.open(pool)
        search = Search(runner, holdings, seed, earlier)
        list(threads.map(search.work_until, [time.monotonic() + 60 * minutes] * pool.width))
    return holdings.as_bank(runner.catalog.torch, Path(runner.catalog.home))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--minutes", type=float, default=20)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, default=bank.PATH)
    options = parser.parse_args()
    filled = fill(Holdings(), bank.shipped().cases, options.minutes, options.seed)
    filled.write(options.out)
    print(f"{len(filled.cases)} cases for {len(filled.uses)} functions of torch {filled.torch}")


if __name__ == "__main__":
    main()
