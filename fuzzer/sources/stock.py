"""What the cases of a run can start from, and how likely each is."""

import functools
from collections.abc import Sequence

from fuzzer.model.case import Case
from fuzzer.model.decisions import DECOMPOSITION, LOWERING, STAGES
from fuzzer.model.entries import Entry
from fuzzer.model.errors import InputError, WorkerLost
from fuzzer.model.events import Rewrite
from fuzzer.model.passes import PassSurvey, Target
from fuzzer.model.requests import SurveyPass
from fuzzer.model.vocabulary import OPTION_GROUPS
from fuzzer.runner.runner import Runner
from fuzzer.sources.generator import CORPUS, EXAMPLES, OPERATORS, PATTERNS, RECIPES, Generator, Selection
from oracles import Kind

RARE_SWEEPS = 3  # a recipe's case is often a near miss
NAMED_SWEEPS = 3


class Stock:
    """`patterns`, `operators` and `seeds` go by a genome's source, and `shares` by the kind of source.

    `sweep` has the patterns that a run starts by going through.
    """

    def __init__(
        self, runner: Runner, selection: Selection, corpus: Sequence[Entry] = (), examples: Sequence[Case] = ()
    ) -> None:
        self._runner, self._selection = runner, selection
        self._named = (*selection.passes, *selection.custom)
        self._survey = functools.cache(self._read_survey)
        numbers = [number for name in self._named for number in self.numbers_of(name)]
        operators = [operator for name in selection.custom for operator in self._survey(name).operators]
        self.generator = Generator(runner.catalog, selection, numbers, operators)
        self.patterns = self._weigh_patterns()
        self.operators = self._weigh_operators()
        self.seeds = {f"{EXAMPLES} {i}": case for i, case in enumerate(examples)}
        self.seeds |= {f"{CORPUS} {entry.id}": entry.case for entry in corpus if self._is_seed(entry)}
        self.shares = self._weigh_sources()
        likeliest = sorted(filter(self._is_promising, self.patterns), key=self.patterns.__getitem__)
        self.sweep = [*{source.split(" ", 2)[2]: source for source in likeliest}.values()][::-1]
        self.sweep *= NAMED_SWEEPS if self._named else 1
        self.sweep *= PATTERNS in self.shares and not selection.custom
        if RECIPES in self.shares and not (self._named or selection.families):
            self.sweep += [f"{RECIPES} {aim}" for aim in self.generator.rare_aims] * RARE_SWEEPS

    @property
    def passes_with_patterns(self) -> set[str]:
        return {source.split(" ")[2] for source in self.patterns}

    def numbers_of(self, name: str) -> tuple[int, ...]:
        return self._survey(name).numbers if name in self._runner.catalog.targets else ()

    def _read_survey(self, name: str) -> PassSurvey:
        try:
            return self._runner.executor.run(
                SurveyPass(name, self._runner.custom), fresh=name in self._selection.custom
            )
        except WorkerLost:
            return PassSurvey()  # a pass that ends its worker does so again in its first case

    def _weigh_operators(self) -> dict[str, float]:
        """An empty operator stands for any."""
        selection, weights = self._selection, {}
        if selection.families and OPERATORS not in selection.families:
            return {}
        for target in (target for target in self.generator.targets if target.name in (DECOMPOSITION, LOWERING)):
            devices = [device for device in selection.devices if self.generator.can_run(target, device)]
            for operator in [pattern for name, pattern in selection.patterns if name == target.name] or [""]:
                for device, share in target.shares_of(devices).items():
                    weights[f"{OPERATORS} {device} {target.name} {operator}"] = share
        return weights

    def _weigh_patterns(self) -> dict[str, float]:
        if self._selection.families and PATTERNS not in self._selection.families:
            return {}
        weights = {}
        for target in self.generator.targets:
            devices = [device for device in self._selection.devices if self.generator.can_run(target, device)]
            patterns = self._survey(target.name).patterns if devices and self._is_open(target) else ()
            for pattern in [p for p in patterns if Rewrite(target.name, p) in self._selection.patterns] or patterns:
                weight = 0.15 if target.switch or target.general or target.compile_only else 1.0
                for device, share in target.shares_of(devices).items():
                    weights[f"{PATTERNS} {device} {target.name} {pattern}"] = weight * share
        return weights

    def _is_open(self, target: Target) -> bool:
        """Unless it is named, a pass without patterns is left to the recipes, and so is a fusion that has its own."""
        if target.name in STAGES:
            return False
        aimed_at = _is_opt_in(target) or target.extra
        return target.name in self._named or (target.is_pattern and not (target.unreached or aimed_at))

    def _is_seed(self, entry: Entry) -> bool:
        case, targets, families = entry.case, self._runner.catalog.targets, self._selection.families
        if entry.growth or entry.needs_compiling or entry.identity.kind is Kind.TIMEOUT or entry.identity.signature:
            return False
        chosen = {name for group in OPTION_GROUPS for name in case.config.get(group, ())}
        usable = targets.keys() >= {*case.extra_passes, *chosen} and case.device in self._selection.devices
        wanted = not self._named or entry.identity.pass_name in self._named
        return usable and wanted and (not families or CORPUS in families)

    def _is_promising(self, source: str) -> bool:
        """Not beside recipes, if its pass has only its operators to go by or asks for far more than it declares."""
        _, _, name, pattern = source.split(" ")
        if name in self._selection.custom:
            return bool(pattern)
        is_optional = _is_opt_in(self._runner.catalog.targets[name])
        return bool(pattern and not is_optional) or name not in self.generator.aims

    def _weigh_sources(self) -> dict[str, float]:
        families, kinds = set(self._selection.families), {name.partition(" ")[0] for name in self.seeds}
        promising = list(filter(self._is_promising, self.patterns))
        # A pass with one unnamed pattern, or with none, has only its operators to go by.
        named = 200.0 if any(not source.endswith(" ") for source in promising) else 50.0 if promising else 14.0
        names_operators = any(name[-1] != " " for name in self.operators)
        shares = {
            RECIPES: (35.0 if names_operators else 70.0)
            * bool(not families or families - {PATTERNS, OPERATORS, CORPUS}),
            OPERATORS: (200.0 if names_operators else 12.0 + 28.0 * bool(self._named)) * bool(self.operators),
            PATTERNS: (named if self._named else 24.0) * bool(self.patterns),
            CORPUS: 4.0 * (CORPUS in kinds),
        }
        if EXAMPLES in kinds and not self._selection.examples:
            shares[EXAMPLES] = sum(shares.values()) or 1.0
        elif EXAMPLES in kinds:
            shares = shares if families else {PATTERNS: shares[PATTERNS] / 2 * bool(self._named)}
            shares[EXAMPLES] = 200.0
        if not any(shares.values()):
            raise InputError(f"--family {' and '.join(sorted(families))} has no case for these passes and devices")
        return {source: share for source, share in shares.items() if share}


def _is_opt_in(target: Target) -> bool:
    """Whether it runs only as a chosen fusion, or under freezing."""
    return not target.switch.keys().isdisjoint((*OPTION_GROUPS, "freezing"))
