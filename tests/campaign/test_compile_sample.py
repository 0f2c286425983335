"""Which cases go on to the compile level, and when."""

from collections import Counter

import pytest
from msgspec.structs import replace

from fuzzer.campaign.compile_sample import WAITING_PER_PATTERN, CompileSample, Waiting
from fuzzer.model.outcomes import Outcome
from fuzzer.model.passes import VERTICAL_FUSION
from fuzzer.model.routes import Route
from fuzzer.model.summary import visit_of
from fuzzer.sources.generator import OPERATORS, RECIPES
from oracles import Status
from tests.cases import relu_of_addmm

CASE = relu_of_addmm()


@pytest.fixture
def sample(runner):
    return CompileSample(runner.catalog, limited=True, batches=True)


@pytest.fixture
def offer(runner, sample):
    def each(numbers, source=RECIPES, urgent=False):
        visit = replace(visit_of(CASE, Outcome(Status.PASSED), Route.TRACE, runner.catalog, frozenset()), source=source)
        for number in numbers:
            sample.offer(Waiting(number, CASE, frozenset({VERTICAL_FUSION}), visit), (), urgent)

    return each


def test_cases_for_cpp_wait_for_a_batch_unless_one_is_urgent(sample, offer):
    offer(range(2))
    assert (sample.is_ready(3), sample.is_ready(2)) == (False, True)
    offer([2], urgent=True)
    assert sorted(waiting.number for waiting in sample.take(10, 32)) == [0, 1, 2]


def test_a_case_that_was_awaited_is_not_crowded_out(sample, offer):
    assert sample.awaits(CASE, RECIPES)
    offer(range(100))
    assert (sample.awaits(CASE, RECIPES), sample.awaits(CASE, OPERATORS)) == (False, True)
    assert [waiting.number for waiting in sample.take(1, 100)] == list(range(WAITING_PER_PATTERN))


def test_single_calls_leave_most_turns_to_programs_that_fuse(sample, offer):
    offer(range(100), OPERATORS)
    offer(range(100, 200))
    assert 10 < sum(waiting.number >= 100 for waiting in sample.take(1, 16)) < 16


def test_patterns_that_are_seldom_met_do_not_give_the_cpu_more_turns_than_another_device(runner, sample):
    visit = replace(visit_of(CASE, Outcome(Status.PASSED), Route.TRACE, runner.catalog, frozenset()), source=RECIPES)
    taken = Counter()
    for number in range(200):
        sample.offer(Waiting(number, CASE, frozenset(), visit), {f"pattern {number}"})
        for device in ("cpu", "fake-cuda") * 8:
            sample.offer(Waiting(number, replace(CASE, device=device), frozenset({VERTICAL_FUSION}), visit), ())
        taken.update(waiting.case.device for waiting in sample.take(4, 8))
    assert abs(taken["cpu"] - taken["fake-cuda"]) <= 8
