"""What the cases of a run can start from, and how likely each is."""

import functools
from collections.abc import Sequence

from msgspec.structs import replace

from fuzzer.model.case import Case
from fuzzer.model.decisions import CODE_GENERATION, DECOMPOSITION, LOWERING, SCHEDULING, STAGES
from fuzzer.model.entries import Entry
from fuzzer.model.errors import InputError, WorkerLost
from fuzzer.model.events import Rewrite
from fuzzer.model.operators import READING_DATA, name_of
from fuzzer.model.passes import BELOW_THE_PASSES, HORIZONTAL_FUSION, VERTICAL_FUSION, PassSurvey, Target
from fuzzer.model.requests import SurveyPass
from fuzzer.model.vocabulary import OPTION_GROUPS, device_kind, is_narrowed
from fuzzer.runner.runner import Runner
from fuzzer.sources import bank
from fuzzer.sources.generator import BANK, CORPUS, EXAMPLES, OPERATORS, PATTERNS, RECIPES, Generator, Selection
from fuzzer.sources.sweep import Sweep
from oracles import Kind

RARE_SWEEPS = 3  # a recipe's case is often a near miss
NAMED_SWEEPS = 3
MOST_LEADS, FEW_OPERATORS = 48, 6
_OF_ANY_KERNEL = (LOWERING, SCHEDULING, CODE_GENERATION, VERTICAL_FUSION, HORIZONTAL_FUSION)


class Stock:
    """`patterns`, `operators` and `seeds` go by a genome's source, and `shares` by the kind of source.

    `leads` are the bank's seeds for torch's `functions`. Every other one of the first cases is one of them.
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
        self._survey = functools.cache(self._read_survey)
        numbers = [number for name in self._named for number in self.numbers_of(name)]
        operators = [operator for name in selection.custom for operator in self._survey(name).operators]
        self.generator = Generator(runner.catalog, selection, numbers, operators)
        self.patterns = self._weigh_patterns()
        self.operators = self._weigh_operators()
        # The more operators a change concerns, the likelier it is that their single calls do not reach it.
        self._named_operators = len({name.rpartition(" ")[2] for name in self.operators} - {""})
        self.names_few_operators = 0 < self._named_operators <= FEW_OPERATORS
        self.seeds = {f"{EXAMPLES} {i}": case for i, case in enumerate(examples)}
        self.seeds |= {f"{CORPUS} {entry.id}": entry.case for entry in corpus if self._is_seed(entry)}
        self.stages = frozenset(name for name in (*self.generator.aims, *selection.passes) if name in BELOW_THE_PASSES)
        banked = {f"{BANK} {i}": case for i, case in enumerate(self._banked(functions))}
        self.leads = list(banked)[:MOST_LEADS] if functions else []
        self.seeds |= banked
        self.shares = self._weigh_sources()
        self.sweep = self._plan_sweep()

    @property
    def passes_with_patterns(self) -> set[str]:
        return {source.split(" ")[2] for source in self.patterns}

    def members_of(self, kind: str) -> dict[str, float]:
        """The sources of a kind, with their weights. Those of recipes go by their aims."""
        if kind == RECIPES:
            return {f"{RECIPES} {aim}": share for aim, share in self.generator.aims.items()}
        seeds = (name for name in self.seeds if name.startswith(kind))
        return {PATTERNS: self.patterns, OPERATORS: self.operators}.get(kind) or dict.fromkeys(seeds, 1.0)

    def numbers_of(self, name: str) -> tuple[int, ...]:
        return self._survey(name).numbers if name in self._runner.catalog.targets else ()

    def _read_survey(self, name: str) -> PassSurvey:
        try:
            return self._runner.executor.run(
                SurveyPass(name, self._runner.custom), fresh=name in self._selection.custom
            )
        except WorkerLost:
            return PassSurvey()  # a pass that ends its worker does so again in its first case

    def _plan_sweep(self) -> Sweep:
        selection, sources = self._selection, dict[Rewrite, str]()
        if PATTERNS in self.shares and not selection.custom:
            likeliest = sorted(filter(self._is_promising, self.patterns), key=self.patterns.__getitem__)
            sources = {Rewrite(*source.split(" ")[2:]): source for source in likeliest}
        opening = [*sources.values()][::-1] * (NAMED_SWEEPS if self._named else 1)
        if RECIPES in self.shares and not (self._named or selection.families):
            opening += [f"{RECIPES} {aim}" for aim in self.generator.rare_aims] * RARE_SWEEPS
            sources |= {Rewrite(aim): f"{RECIPES} {aim}" for aim in sorted(self.generator.aims) if aim}
        targets = self._runner.catalog.targets
        return Sweep(opening, {source: each for each, source in sources.items() if not targets[each.name].switch})

    def _banked(self, functions: Sequence[str]) -> list[Case]:
        """On the run's own devices. Without `functions`, all of them serve a run that is for any operator's kernels."""
        selection, catalog = self._selection, self._runner.catalog
        is_wanted = selection.generates_code and self.stages and (BANK in selection.families or not selection.families)
        is_general = not selection.patterns and not self.stages.isdisjoint(_OF_ANY_KERNEL)
        if not is_wanted or is_narrowed(selection.dtypes) or not (functions or is_general):
            return []
        # The compiler may refuse most relatives of a case that reads a size from data, which only a review can excuse.
        plain = (case for case in bank.shipped().cases if all(name_of(node) not in READING_DATA for node in case.nodes))
        cases = bank.shipped().leading_to(functions) if functions else plain
        devices = {device_kind(device): device for device in filter(catalog.runs_kernels, selection.devices)}
        return [replace(case, device=devices[kind]) for case in cases if (kind := device_kind(case.device)) in devices]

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
        single = 200.0 if self.names_few_operators else 80.0 if self._named_operators else 40.0
        shares = {
            RECIPES: (35.0 if self.names_few_operators else 70.0)
            * bool(not families or families - {PATTERNS, OPERATORS, BANK, CORPUS}),
            OPERATORS: single * bool(self.operators),
            PATTERNS: (named if self._named else 24.0) * bool(self.patterns),
            BANK: (60.0 if self._named else 14.0) * (BANK in kinds),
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
