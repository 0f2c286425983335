import pytest

from fuzzer.model import resizing, traits
from fuzzer.model.case import Const
from fuzzer.model.vocabulary import FLOATS
from fuzzer.sources.examples import seeds_of
from fuzzer.sources.generator import Selection
from fuzzer.sources.mixer import Mixer
from fuzzer.sources.mutations.subject import Bias
from fuzzer.sources.mutator import ENLARGE, Mutator
from tests.cases import call, case_of, relu_of_addmm, tensor


def heads(width=12):
    """Its literals are a product and a half of other sizes."""
    nodes = [
        call("v", "Tensor.view", "x", 5, 2, width // 2),
        call("p", "Tensor.permute", "v", [1, 0, 2]),
        call("s", "torch.add", "p", "b"),
        call("y", "torch.softmax", "s", -1),
    ]
    return case_of([tensor("x", 5, width), tensor("b", 5, width // 2)], nodes)


@pytest.fixture(scope="module")
def mutants(runner):
    mutator = Mutator(runner, FLOATS)
    return [mutator.apply(heads(), [seed, seed + 1000]) for seed in range(1, 400)]


def test_eager_accepts_every_mutant(runner, mutants):
    assert all(runner.describe(case, thorough=True) for case in mutants)
    assert sum(case != heads() for case in mutants) > 390


def test_mutants_have_every_ingredient(runner, mutants):
    rare = Mutator(runner, FLOATS).neighbours(heads())
    assert any("out" in node.kwargs for case in rare for node in case.nodes)
    found = {trait for case in (*mutants, *rare) for trait in traits.traits_of(case)}
    assert set(traits.EDITS) - found <= {
        "tf32",
        "beta",
        "rounding_mode",
        "axis",
        "empty tensor",
        "integers",
        "later call",
        "number argument",
        "several ranks",
    }
    assert "int64" in {spec.dtype for case in mutants for spec in case.inputs}
    orders = {node.args[1] for case in mutants for node in case.nodes if node.name == "p" and len(node.args) > 1}
    assert len(orders) > 2
    assert {len(case.inputs[-1].layout.shape) for case in mutants} >= {0, 1, 2, 3}
    assert any(isinstance(node.kwargs.get("dtype"), Const) for case in mutants for node in case.nodes)
    assert any(len(case.outputs) > 1 for case in mutants)


def test_a_scale_for_all_becomes_one_for_each_row_and_for_each_column(runner):
    scaled = case_of([tensor("x", 3, 8), tensor("scale", 1)], [call("y", "torch.mul", "x", "scale")])
    mutants = [Mutator(runner, FLOATS).apply(scaled, [seed]) for seed in range(1, 150)]
    assert {(3, 1), (8,), (3, 8)} <= {case.inputs[1].layout.shape for case in mutants if len(case.inputs) == 2}


def test_a_sample_for_kernels_gets_rows_for_vectors_and_a_batch_above_one(runner):
    case = case_of([tensor("x", 1, 4, 5), tensor("y", 1, 5, 5)], [call("z", "torch.bmm", "x", "y")])
    mutants = [Mutator(runner, FLOATS).apply(case, [seed], Bias(for_kernels=True)) for seed in range(1, 120)]
    shapes = [mutant.inputs[0].layout.shape for mutant in mutants if len(mutant.inputs[0].layout.shape) == 3]
    assert sum(columns > 16 for _, _, columns in shapes) >= 10
    assert sum(batch in (2, 3, 7) and rest == [4, 5] for batch, *rest in shapes) >= 3


def test_the_same_seeds_make_the_same_mutant(runner, mutants):
    assert Mutator(runner, FLOATS).apply(heads(), [7, 1007]) == mutants[6]


@pytest.mark.parametrize("mapping", [{12: 20}, {6: 10}])
def test_sizes_that_follow_from_others_change_with_them(runner, mapping):
    assert resizing.resized(heads(), runner.describe(heads()), mapping) == heads(20)


def test_one_dtype_stays_that_dtype(runner):
    mixer = Mixer(runner, Selection(dtypes=("bfloat16",), families=("patterns", "transformer")))
    found = set().union(*(traits.dtypes_of(mixer.case(0, number).case) for number in range(60)))
    assert found & set(FLOATS) == {"bfloat16"}


def test_an_enlarged_case_has_more_than_64_products_or_as_many_as_a_pass_names(runner):
    def products(thresholds, seed):
        case = Mutator(runner, FLOATS).apply(relu_of_addmm(alpha=seed), [seed, ENLARGE], Bias(thresholds))
        return sum("addmm" in node.op for node in case.nodes)

    assert min(products((), seed) for seed in range(1, 5)) > 64
    assert max(products((300,), seed) for seed in range(1, 5)) >= 299


def test_large_cases_have_their_share_and_more_while_a_pass_has_not_fired(runner, monkeypatch):
    monkeypatch.setattr(Mutator, "apply", lambda self, case, *_: case)
    mixer = Mixer(runner, Selection(passes=("batch_linear",)))
    usual, searching = (
        sum(mixer.case(0, number, None, has_lead).source == "large" for number in range(200, 900))
        for has_lead in (True, False)
    )
    assert 2 < usual < searching / 3


def test_a_region_is_cut_from_a_large_example_and_made_small(runner):
    chain = [call(f"t{i}", "torch.tanh", f"t{i - 1}" if i else "x") for i in range(50)]
    nodes = [*chain, call("m", "torch.mm", "t49", "w"), call("y", "torch.add", "m", "b"), call("z", "torch.cos", "y")]
    case = case_of([tensor("x", 300, 200), tensor("w", 200, 400), tensor("b", 400)], nodes)
    regions = [seed for seed in seeds_of(runner, [case], {"addmm"}) if [n.name for n in seed.nodes] == ["m", "y"]]
    assert min(max(spec.layout.extent for spec in seed.inputs) for seed in regions) < 400


def test_a_list_of_tensors_is_reordered_and_gains_and_loses_members(runner):
    case = case_of([tensor(name, 2, 3) for name in "abc"], [call("y", "torch.cat", ["a", "b", "c"])])
    mutants = [Mutator(runner, FLOATS).apply(case, [seed], Bias(words=frozenset({"order"}))) for seed in range(1, 120)]
    joins = [next(node for node in each.nodes if node.name == "y") for each in mutants]
    lists = {"".join(ref.name[0] for ref in join.refs()) for join in joins}
    assert lists >= {"bac", "ab"}
    assert any(len(names) > len(set(names)) for names in lists)
    assert any(spec.layout.shape == (0,) for each in mutants for spec in each.inputs)


@pytest.mark.parametrize(("words", "trait"), [("kwargs alpha", "alpha"), ("stride", "strided input")])
def test_what_the_changed_code_asks_about_is_edited_more_often(runner, words, trait):
    def count(bias):
        return sum(traits.has(Mutator(runner, FLOATS).apply(relu_of_addmm(), [n], bias), trait) for n in range(1, 150))

    assert count(Bias(words=frozenset(words.split()))) > 3 * max(count(Bias()), 3)


def test_programs_for_the_scheduler_are_made_for_a_device_that_lacks_them(runner):
    mixer = Mixer(runner, Selection(families=("kernels", "split_cat", "addmm", "siblings")))

    def count():
        return sum("vertical_fusion" in mixer.case(0, number).aims for number in range(80))

    usual, mixer.lacks_programs = count(), lambda device: device == "cpu"
    assert count() > max(2 * usual, 30)
