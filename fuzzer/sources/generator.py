"""Composes recipes into whole cases."""

import functools
from collections import defaultdict
from collections.abc import Iterable, Set
from dataclasses import dataclass
from typing import Any, NamedTuple

from fuzzer.model import edits
from fuzzer.model.case import Case
from fuzzer.model.collectives import NAMES, USUAL_RANKS, WAIT
from fuzzer.model.decisions import RECOMPUTATION, STAGES
from fuzzer.model.errors import InputError, unknown
from fuzzer.model.events import Rewrite
from fuzzer.model.passes import VERTICAL_FUSION, Catalog, Target
from fuzzer.model.vocabulary import FAKE_CUDA, FLOATS, HALVES, is_gpu, is_narrowed
from fuzzer.sources import affinity
from fuzzer.sources.builder import Builder, Setting
from fuzzer.sources.calls import with_calls
from fuzzer.sources.config import draw_config
from fuzzer.sources.draw import Draw, Source, leading_to, mutated, seeded
from fuzzer.sources.recipes import Recipe, all_recipes, family_names

_DTYPE_WEIGHTS = {"float32": 5.0, "bfloat16": 1.7, "float16": 1.7, "float64": 1.2}
_ODDITY = {1.0: 5.0, 0.3: 3.0, 2.2: 2.0}
MAX_STRESSED_ELEMENTS = 1 << 20
MAX_STRESSED_SIZE = 1 << 14
FROZEN_FOR_FREEZING_PATTERNS = 30  # how many times likelier a frozen model is for a custom pass that needs one
RARE = 0.005  # of the recipes' cases
FOR_COLLECTIVES = 6.0  # how many times likelier they are than all else, for a custom pass that needs a group

# The sources of cases. Those that `--family` can name stand beside the families of recipes.
RECIPES, PATTERNS, EXAMPLES, CORPUS, LARGE = "recipes", "patterns", "examples", "corpus", "large"
OPERATORS, BANK, FRONTIER, KEPT = "operators", "bank", "frontier", "kept"
_OTHER_FAMILIES = (PATTERNS, OPERATORS, BANK, CORPUS, LARGE)


@dataclass(frozen=True)
class Selection:
    """What a run asks for. No `families` means all; no `passes` means every target that torch has."""

    devices: tuple[str, ...] = ("cpu",)
    dtypes: tuple[str, ...] = FLOATS
    families: tuple[str, ...] = ()
    passes: tuple[str, ...] = ()
    custom: tuple[str, ...] = ()
    generates_code: bool = True
    examples: tuple[str, ...] = ()
    patterns: tuple[Rewrite, ...] = ()  # if it has any of a pass's, only those are instantiated


def aims_of(names: Iterable[str]) -> tuple[tuple[str, ...], tuple[Rewrite, ...]]:
    """The passes and the patterns of a selection, from `NAME` and `NAME:PATTERN`."""
    aims = dict.fromkeys(Rewrite(*name.split(":", 1)) for name in names)
    return tuple(dict.fromkeys(aim.name for aim in aims)), tuple(aim for aim in aims if aim.pattern)


def check_selection(selection: Selection) -> None:
    """Refuses what is wrong whichever torch is installed."""
    for family in selection.families:
        if family not in (known := (*family_names(), *_OTHER_FAMILIES)):
            raise unknown("family", family, known)
    for dtype in selection.dtypes:
        if dtype not in FLOATS:
            raise InputError(f"dtype {dtype!r} cannot be fuzzed; choose from {', '.join(FLOATS)}")


class Genome(NamedTuple):
    """The draws that made a case. Replaying them with a few changed gives a near relative.

    `source` names a pattern or a seed, and is empty for recipes. `edits` are the mutator's. `weight` scales how
    often the guidance takes it.
    """

    form: tuple[int, ...]
    detail: tuple[int, ...]
    source: str = ""
    edits: tuple[int, ...] = ()
    weight: float = 1.0


class Drawn(NamedTuple):
    """`edit_chance` is how much the case is in need of the mutator."""

    case: Case
    genome: Genome
    aims: frozenset[str]
    edit_chance: float


class _Opening(NamedTuple):
    recipe: Recipe
    aim: str
    device: str


class Generator:
    def __init__(
        self, catalog: Catalog, selection: Selection, numbers: Iterable[int] = (), operators: Iterable[str] = ()
    ) -> None:
        """`numbers` are more thresholds of the passes that are named. `operators` are those of the custom ones."""
        self._catalog, self._selection = catalog, selection
        check_selection(selection)
        for name in selection.passes:
            if name not in catalog.targets:
                raise unknown("pass", name, catalog.targets)
        for name, pattern in selection.patterns:
            if name in STAGES and pattern not in catalog.targets[name].patterns:
                raise unknown(f"pattern of {name}", pattern, catalog.targets[name].patterns)
        names = selection.passes or (() if selection.custom else catalog.targets)
        self._targets = {name: catalog.targets[name] for name in names if name not in selection.custom}
        families = set(selection.families).difference(_OTHER_FAMILIES)
        every_dtype = not is_narrowed(selection.dtypes)
        self._recipes = [r for r in all_recipes() if r.family in families or not (families or r.exact > every_dtype)]
        self._families = families
        for name in selection.passes:
            self._require_runnable(catalog.targets[name])
        # The sizes of group that the custom passes can work in, if they ask for one.
        self.ranks = min(filter(None, (catalog.targets[name].ranks for name in selection.custom)), key=len, default=())
        self._operators = frozenset(operators)
        collectives = self._operators.intersection(NAMES)
        self.ranks = self.ranks or (USUAL_RANKS if collectives else ())
        favoured = (collectives - {WAIT} or {WAIT}) if self.ranks else self._operators
        self._openings = _favouring(self._weigh_openings(), favoured, FOR_COLLECTIVES if self.ranks else 1.0)
        named = [catalog.targets[name] for name in (*selection.passes, *selection.custom)]
        thresholds = {*(n for target in named for n in target.thresholds), *numbers}
        self._thresholds = sorted(n for n in thresholds if n <= MAX_STRESSED_SIZE) if named else None

    @property
    def targets(self) -> list[Target]:
        """The passes that cases may be made for."""
        return [*self._targets.values(), *(self._catalog.targets[name] for name in self._selection.custom)]

    @functools.cached_property
    def aims(self) -> dict[str, float]:
        """Those of them that a recipe aims at, each with its share of the cases."""
        shares, total = defaultdict[str, float](float), sum(self._openings.values())
        for opening, weight in self._openings.items():
            shares[opening.aim] += weight / total
        return dict(shares)

    @functools.cached_property
    def rare_aims(self) -> list[str]:
        """The default passes that a short run would meet only by luck."""
        return [aim for aim, share in self.aims.items() if aim and share < RARE and not self._targets[aim].switch]

    @functools.cached_property
    def fusing_devices(self) -> list[str]:
        """Those for which a recipe aims at the scheduler's fusions."""
        return sorted({opening.device for opening in self._openings if opening.aim == VERTICAL_FUSION})

    def aimed_at(self, aim: str, key: str, device: str | None = None) -> Drawn:
        fitting = {each: w for each, w in self._openings.items() if each.aim == aim and device in (None, each.device)}
        opening = Draw(seeded(key)).weighted(fitting)
        return self.drawn(mutated([leading_to(opening, self._openings)], 0.0, key), seeded(f"{key}/detail"))

    def switching_on(self, target: Target) -> dict[str, Any]:
        """The plainest config with which a pass runs."""
        plainest = Draw(lambda: 0)
        setting = Setting("cpu", "float32", FLOATS, False, None, False, False, 0.0)
        return draw_config(Builder(plainest, plainest, setting), self._catalog, [target], [])

    def replayed(self, genome: Genome, salt: int) -> Drawn:
        return self.drawn(mutated(genome.form, 0.0, ""), mutated(genome.detail, 0.0, ""), salt)

    @property
    def under_test(self) -> frozenset[str]:
        """The passes whose changes make a case count as rewritten."""
        named = self._selection.passes
        return frozenset(n for n, t in self._targets.items() if named or t.counts) | set(self._selection.custom)

    def case(self, seed: int, index: int, parent: Genome | None = None) -> Drawn:
        """Case number `index` of `seed`: drawn afresh, or as a relative of `parent`."""
        key = f"{seed}/{index}"
        if parent is None:
            return self.drawn(seeded(f"{key}/form"), seeded(f"{key}/detail"))
        form_rate, detail_rate = ((0.0, 1.0), (0.0, 1.0), (0.0, 0.15), (0.1, 0.1))[seeded(key)() % 4]
        return self.drawn(
            mutated(parent.form, form_rate, f"{key}/form"), mutated(parent.detail, detail_rate, key), index
        )

    def drawn(self, form_source: Source, detail_source: Source, salt: int = 0) -> Drawn:
        form, detail = Draw(form_source), Draw(detail_source)
        opening = form.weighted(self._openings)
        setting = self._setting(detail, opening)
        for thresholds in (self._thresholds, None):  # stressed sizes can multiply to too much
            b = Builder(form, detail, setting, thresholds)
            aims = self._write(b, opening)
            if not b.stress.aspects or b.elements <= MAX_STRESSED_ELEMENTS:
                break
        companions = [
            t for t in self._targets.values() if self.can_run(t, opening.device) and "freezing" not in t.switch
        ]
        # A named pass that no recipe aims at still gets its chance.
        aimed = {aim for recipe in self._recipes for aim in recipe.aims}
        aims += [t for t in companions if self._selection.passes and t.name not in aimed]
        aims += [self._catalog.targets[name] for name in b.also if name in self._catalog.targets]
        case = Case(
            tuple(b.inputs),
            tuple(b.nodes),
            b.outputs(),
            setting.device,
            draw_config(b, self._catalog, aims, companions) | ({"freezing": True} if setting.frozen else {}),
            (*self._selection.custom, *dict.fromkeys(target.name for target in aims if target.extra)),
            training=setting.training,
            autocast=setting.autocast,
            tf32=is_gpu(setting.device) and setting.dtype == "float32" and detail.chance(0.2),
            seed=(detail.integer(0, 9999) + salt) % 10_000,
            numbers=tuple(b.numbers),
            ranks=b.ranks,
        )
        case = with_calls(b, edits.pruned(case))
        genome = Genome(tuple(form.recorded), tuple(detail.recorded))
        return Drawn(case, genome, frozenset(filter(None, [opening.aim])), 0.5 if opening.recipe.is_sketch else 0.06)

    def can_run(self, target: Target, device: str) -> bool:
        in_reach = not target.out_of_reach and (self._generates_code(device) or not target.compile_only)
        return in_reach and target.runs_on(device)

    def _generates_code(self, device: str) -> bool:
        return self._selection.generates_code and self._catalog.runs_kernels(device)

    def _suits(self, recipe: Recipe, device: str) -> bool:
        if device != FAKE_CUDA:
            return is_gpu(device) or not recipe.needs_gpu
        return (self._generates_code(device) or not recipe.needs_gpu) and not (recipe.is_sketch and recipe.frozen)

    def _require_runnable(self, target: Target) -> None:
        if any(self.can_run(target, device) for device in self._selection.devices):
            return
        reason = (
            target.unavailable or target.out_of_reach or f"it does not run on {' or '.join(self._selection.devices)}"
        )
        if target.needs_a_gpu and not target.out_of_reach:
            reason = "it needs a real GPU"
        if target.compile_only and FAKE_CUDA in self._selection.devices and target.runs_on(FAKE_CUDA):
            reason = self._catalog.no_interpreter or reason
        if target.compile_only and not self._selection.generates_code:
            reason = "it is applied in lowering, which --level passes leaves out"
        raise InputError(f"pass {target.name!r} cannot be fuzzed here: {reason}")

    def _weigh_openings(self) -> dict[_Opening, float]:
        """Every way to start a case. With a custom pass, or where nothing else is left, recipes run without an aim."""
        devices, openings = self._selection.devices, {}
        for recipe in self._recipes:
            # A whole stage is aimed at only if it is named.
            aims = [aim for aim in recipe.aims if aim not in STAGES or aim in self._selection.passes]
            for aim in aims:
                target = self._targets.get(aim)
                places = [d for d in devices if target and self.can_run(target, d) and self._suits(recipe, d)]
                for device, share in target.shares_of(places).items() if target else ():
                    openings[_Opening(recipe, aim, device)] = recipe.weight / len(aims) * share
        aimed = {opening.recipe.family for opening in openings}
        freezes = any("freezing" in self._catalog.targets[name].switch for name in self._selection.custom)
        for recipe in self._recipes:
            asked_for = bool(self._families) and recipe.family not in aimed
            if (self._selection.custom or not aimed or asked_for) and (not recipe.frozen or asked_for or freezes):
                weight = recipe.weight * (0.25 if recipe.family in ("split_cat", "siblings", "fanout") else 1)
                weight *= FROZEN_FOR_FREEZING_PATTERNS if freezes and recipe.frozen else 1
                places = [device for device in devices if self._suits(recipe, device) or not recipe.is_sketch]
                openings |= {_Opening(recipe, "", d): weight * (0.4 if d == FAKE_CUDA else 1) for d in places}
        return openings

    def _setting(self, draw: Draw, opening: _Opening) -> Setting:
        dtypes = self._selection.dtypes
        dtype = draw.weighted({name: weight for name, weight in _DTYPE_WEIGHTS.items() if name in dtypes})
        frozen = opening.recipe.frozen and opening.device != FAKE_CUDA
        target = self._targets.get(opening.aim)
        cheap = target is not None and target.pre_grad
        trains = draw.chance(0.3 if cheap else 0.22) and not frozen and opening.recipe.trains
        trains = trains or opening.recipe.must_train or opening.aim == RECOMPUTATION
        if opening.aim == "pad_mm" and opening.device == FAKE_CUDA:
            trains = False
        halves = [name for name in HALVES if name in dtypes]
        autocast = draw.pick(halves) if draw.chance(0.06) and halves and dtype == "float32" else None
        if autocast:
            dtypes = ("float32", autocast)
        modules = draw.chance(0.25) or frozen
        oddity, ranks = draw.weighted(_ODDITY), self.ranks or USUAL_RANKS
        return Setting(opening.device, dtype, dtypes, trains, autocast, frozen, modules, oddity, ranks, self._operators)

    def _write(self, b: Builder, first: _Opening) -> list[Target]:
        """Run one recipe, and sometimes more on its results. Gives the passes that they aimed at."""
        aims, opening = [], first
        for _ in range(1 if first.recipe.is_sketch else b.form.weighted({1: 16, 2: 3, 3: 0.6})):
            if opening.aim:
                aims.append(self._targets[opening.aim])
            b.aim = opening.aim
            b.earlier = [*b.earlier, *opening.recipe.write(b)][-8:]
            opening = b.form.weighted(
                {o: w for o, w in self._openings.items() if self._follows(first, o)} or {first: 1}
            )
        return aims

    def _follows(self, first: _Opening, other: _Opening) -> bool:
        if other.device != first.device or other.recipe.frozen or other.recipe.is_sketch:
            return False
        if not (first.aim and other.aim):
            return True
        one, two = self._targets[first.aim], self._targets[other.aim]
        return (two.pre_grad or not one.pre_grad) and not two.compile_only and other.aim != "pad_mm"


def _favouring(openings: dict[_Opening, float], operators: Set[str], times: float) -> dict[_Opening, float]:
    """The recipes that call the rarer of the `operators` get so many `times` the weight of all."""
    totals = defaultdict[Recipe, float](float)
    for opening, weight in openings.items():
        totals[opening.recipe] += weight
    shares, total = affinity.shares_of(totals, operators), times * sum(totals.values())
    return {o: weight * (1 + shares.get(o.recipe, 0) * total / totals[o.recipe]) for o, weight in openings.items()}
