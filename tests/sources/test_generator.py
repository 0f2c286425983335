import dataclasses
import math
from collections import Counter

import pytest
import torch

from fuzzer.model import files, traits
from fuzzer.model.errors import InputError
from fuzzer.model.routes import screening_route
from fuzzer.sources.builder import MAX_ELEMENTS, Builder, Setting
from fuzzer.sources.draw import Draw, seeded
from fuzzer.sources.generator import Generator, Selection
from fuzzer.sources.mixer import Mixer
from fuzzer.sources.recipes import family_names
from fuzzer.sources.sweep import EVERY
from fuzzer.torch_internals.running import program
from oracles.observation import observe

BOTH = ("cpu", "fake-cuda")


def cases(runner, count, seed=0, **selection):
    generator = Generator(runner.catalog, Selection(**{"devices": BOTH, **selection}))
    return [generator.case(seed, index)[0] for index in range(count)]


def test_a_pass_that_is_out_of_reach_is_not_aimed_at_and_says_why(runner):
    target = dataclasses.replace(runner.catalog.targets["batch_linear"], out_of_reach="it needs a huge tensor")
    catalog = dataclasses.replace(runner.catalog, targets=runner.catalog.targets | {target.name: target})
    generator = Generator(catalog, Selection(families=("fanout",)))
    assert not any(target.enabled_in(generator.case(0, index)[0]) for index in range(60))
    with pytest.raises(InputError, match="it needs a huge tensor"):
        Generator(catalog, Selection(passes=(target.name,)))


def test_a_size_of_zero_does_not_lift_the_limit_on_the_others():
    draw = Draw(seeded("sizes"))
    builder = Builder(draw, draw, Setting("cpu", "float32", ("float32",), False, None, False, False, oddity=9))
    shapes = [builder.sizes(5) for _ in range(5000)]
    extents = [math.prod(filter(None, shape)) for shape in shapes if 0 in shape]
    assert len(extents) > 100
    assert max(extents) <= MAX_ELEMENTS * 2**3  # past the limit, each further size is 2


def test_a_case_depends_only_on_its_seed_and_number(runner):
    generator = Generator(runner.catalog, Selection(BOTH))
    assert [generator.case(0, index)[0] for index in reversed(range(30))][::-1] == cases(runner, 30)
    assert cases(runner, 30, seed=1) != cases(runner, 30)


@pytest.mark.parametrize("family", family_names())
def test_eager_accepts_all_but_the_deliberate_near_misses(runner, family):
    torch.set_num_threads(1)
    refused = []
    for case in cases(runner, 150, families=(family,)):
        assert files.checked(case) == case
        try:
            observe(program.under_autocast(case, program.function_of(case)), program.input_maker(case)(), case.training)
        except RuntimeError as error:
            refused.append(str(error))
    assert len(refused) <= 5, refused


def test_every_trait_and_wide_fanouts_are_made(runner):
    made = cases(runner, 2500)
    found = Counter(trait for case in made for trait in traits.traits_of(case))
    assert set(traits.EDITS) - set(found) == {"tf32", "several ranks"}  # for a real GPU, and after shrinking
    assert max(len(case.nodes) for case in made) > 60


def test_a_parameter_keeps_its_alignment_in_a_later_call(runner):
    moved = Counter(
        spec.parameter
        for case in cases(runner, 600, families=("misaligned",))
        for call in case.later_calls
        for spec in case.inputs
        if call.get(spec.name, spec.layout).offset != spec.layout.offset
    )
    assert moved[False] > 50
    assert not moved[True]


def test_one_dtype_means_that_dtype_alone(runner):
    assert set().union(*map(traits.dtypes_of, cases(runner, 300, dtypes=("bfloat16",)))) == {"bfloat16"}


@pytest.mark.parametrize(
    "name",
    [
        "batch_linear",
        "batch_aten_mul",
        "split_cat_pass",
        "unfuse_bias_add_to_pointwise",
        "pad_mm",
        "permute_linear_fusion",
    ],
)
def test_a_named_pass_really_fires(runner, name):
    outcomes = (runner.probe(case, screening_route(case, runner.catalog)) for case in cases(runner, 12, passes=(name,)))
    assert sum(name in {rewrite.name for rewrite in outcome.fired} for outcome in outcomes) >= 3


@pytest.mark.parametrize(
    ("selection", "message"),
    [
        (Selection(families=("fanuot",)), "did you mean 'fanout'"),
        (Selection(passes=("batch_linaer",)), "did you mean 'batch_linear'"),
        (Selection(passes=("pad_mm",)), "does not run on cpu"),
        (Selection(passes=("template_prologue",)), "does not run on cpu"),
        (Selection(dtypes=("int64",)), "cannot be fuzzed"),
    ],
)
def test_a_bad_selection_names_its_cause(runner, selection, message):
    with pytest.raises(InputError, match=message):
        Generator(runner.catalog, selection)


def test_a_run_starts_with_a_case_for_each_rare_default_pass(runner):
    mixer = Mixer(runner, Selection(BOTH))
    rare, sweep = set(mixer._generator.rare_aims), mixer._stock.sweep.opening
    slots = [number * EVERY + 1 for number, source in enumerate(sweep) if source.startswith("recipes")]
    assert rare >= {"qcat", "remove_assert_ops"} and "batch_linear" not in rare
    assert {aim for index in slots for aim in mixer.case(0, index).aims} == rare
