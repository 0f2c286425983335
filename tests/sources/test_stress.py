import dataclasses
import itertools
import math
from collections import Counter

import pytest

from fuzzer.model.case import Ref
from fuzzer.model.passes import CustomPass, Stage
from fuzzer.sources.generator import MAX_STRESSED_ELEMENTS, Generator, Selection
from fuzzer.torch_internals.running import program


def cases_for(runner, source, count, **selection):
    custom = CustomPass("p", Stage.POST_GRAD_PRE, "p.py", source, "p")
    generator = Generator(runner.catalog.with_extra([custom]), Selection(custom=("p",), **selection))
    return [generator.case(0, index)[0] for index in range(count)]


def share(cases, has):
    return sum(map(has, cases)) / len(cases)


@pytest.mark.parametrize(
    ("family", "has"),
    [
        ("addmm", lambda case, n: any(n in spec.layout.shape for spec in case.inputs)),
        ("addmm", lambda case, n: any(spec.layout.shape == (n, n) for spec in case.inputs)),
        ("addmm", lambda case, n: any(spec.layout.offset == n for spec in case.inputs)),
        ("addmm", lambda case, n: any(node.kwargs.get("alpha") == n for node in case.nodes)),
        ("fanout", lambda case, n: sum("mm" in node.op or "linear" in node.op for node in case.nodes) == n),
    ],
    ids=["size", "square", "offset", "alpha", "siblings"],
)
def test_a_number_in_the_pass_is_tried_far_more_than_another(runner, family, has):
    cases = cases_for(runner, "def p(graph): return len(graph) > 57", 1500, families=(family,))
    assert share(cases, lambda case: has(case, 57)) > 0.005 + 3 * share(cases, lambda case: has(case, 77))


def test_without_any_number_a_custom_pass_still_meets_every_small_size_and_computed_biases(runner):
    cases = cases_for(runner, "def p(graph): ...", 3000, families=("addmm",))
    sizes = Counter(size for case in cases for spec in case.inputs for size in spec.layout.shape)
    assert sizes.keys() >= set(range(41))

    def computes_a_bias(case):
        return any("addmm" in n.op and n.args[0] in [Ref(other.name) for other in case.nodes] for n in case.nodes)

    assert share(cases, computes_a_bias) > 0.01


def test_large_numbers_do_not_multiply_to_a_huge_case(runner):
    cases = cases_for(runner, "def p(graph): return 4096, 16384", 1500, families=("pointwise", "split_cat", "linear3d"))
    values = [program.describe_values(case) for case in cases]
    largest = max(math.prod(value.layout.shape) for described in values for value in described.values())
    assert 16384 <= largest <= MAX_STRESSED_ELEMENTS


def test_the_numbers_of_a_pass_that_is_not_named_change_no_case(runner):
    target = dataclasses.replace(runner.catalog.targets["addmm_activation"], thresholds=(57,))
    catalogs = (
        runner.catalog,
        dataclasses.replace(runner.catalog, targets=runner.catalog.targets | {target.name: target}),
    )
    first, second = ([Generator(catalog, Selection()).case(0, i)[0] for i in range(100)] for catalog in catalogs)
    assert first == second


def test_some_cases_are_called_again_with_every_size_larger_and_smaller(runner):
    def changes_all(case):
        first = case.inputs[0]
        shapes = [call[first.name].shape for call in case.later_calls if first.name in call]
        return case.dynamic and shapes == [tuple(n + step for n in first.layout.shape) for step in (1, -1)]

    assert share(cases_for(runner, "def p(graph): ...", 1500, families=("addmm",)), changes_all) > 0.005


def test_a_later_call_does_not_cube_a_large_size(runner):
    cases = cases_for(runner, "def p(graph): return 128", 4000, families=("misaligned",))
    sizes = [math.prod(layout.shape) for case in cases for call in case.later_calls for layout in call.values()]
    assert len(sizes) > 1000
    assert max(sizes) < MAX_STRESSED_ELEMENTS


def test_a_zero_scalar_meets_each_size_of_one_and_a_matrix_as_bias(runner):
    def at_corner(case, zero, dimension):
        shapes = {Ref(spec.name): spec.layout.shape for spec in case.inputs}
        for node in case.nodes:
            if node.op.endswith(".addmm") and node.kwargs == {zero: 0} and shapes.keys() >= set(node.args):
                bias, x, weight = (shapes[arg] for arg in node.args)
                if len(bias) == 2 and [size == 1 for size in (*x, weight[1])] == [i == dimension for i in range(3)]:
                    return True
        return False

    cases = cases_for(runner, "def p(graph): ...", 6000, families=("addmm",))
    for zero, dimension in itertools.product(("alpha", "beta"), range(3)):
        assert sum(at_corner(case, zero, dimension) for case in cases) >= 2
