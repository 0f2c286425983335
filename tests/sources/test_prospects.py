"""Choosing among edits before any is compiled."""

from random import Random

from fuzzer.model.vocabulary import FLOATS
from fuzzer.sources.circumstances import circumstances_of
from fuzzer.sources.climbing import climbed
from fuzzer.sources.mutations.subject import Bias
from fuzzer.sources.mutator import Mutator, seed_of_edit
from fuzzer.sources.prospects import Prospect, Prospects
from tests.cases import call, case_of, tensor


def reduced(op="torch.amax", shape=(5, 5), dim=1, dtype="float32"):
    return case_of([tensor("x", *shape, dtype=dtype)], [call("y", op, "x", dim)])


def prospect(runner, case):
    return Prospect.of(case, runner.describe(case))


def test_a_call_is_described_by_its_operands_constants_and_neighbours(runner):
    nodes = [
        call("a", "torch.neg", "x"),
        call("b", "Tensor.t", "a"),
        call("c", "torch.sum", "b", 0),
        call("d", "torch.signbit", "c"),
    ]
    case = case_of([tensor("x", 1, 37, dtype="bfloat16")], nodes)
    (summing,) = (each for each in circumstances_of(case, runner.describe(case)) if each.operator == "sum")
    assert summing.facts >= {"0 bfloat16", "0 ragged first", "0 1 last", "0 view of result", "1=0", "before sign"}


def test_what_was_tried_is_less_new_and_so_is_a_size_that_changes_nothing(runner):
    prospects = Prospects()
    for case in (reduced(), reduced(dim=0), reduced(dtype="float16")):
        prospects.note_tried(prospect(runner, case))
    cases = reduced(), reduced(shape=(6, 5)), reduced(dim=0, dtype="float16"), reduced(dtype="int8")
    same, alike, new_pair, new_dtype = (prospects.novelty(prospect(runner, case).calls) for case in cases)
    assert same == alike < new_pair < new_dtype


def test_it_learns_which_cases_pay_and_which_take_long(runner):
    prospects = Prospects()
    lessons = [(reduced(dtype="bool"), 8, 0.1), (reduced(), 0, 0.1), (reduced("torch.amin", dtype="bool"), 8, 3)]
    for case, worth, seconds in lessons * 10:
        prospects.learn(prospect(runner, case), worth, seconds)
    unseen = (reduced(op, (9, 40), 0, dtype) for op, dtype in [("torch.amax", "bool"), ("torch.amin", "bool")])
    paying, slow = (prospects.promise(prospect(runner, case)) for case in unseen)
    assert paying > 2 * max(slow, prospects.promise(prospect(runner, reduced(shape=(9, 40), dim=0))))


def test_chosen_edits_try_more_than_drawn_ones_and_can_be_made_again(runner):
    mutator, bias, prospects = Mutator(runner, FLOATS), Bias(for_kernels=True), Prospects()
    draft, chosen, drawn = mutator.draft_of(reduced()), set(), set()

    def facts_of(calls):
        return {fact for each in calls if each.operator == "amax" for fact in each.facts}

    for choice in map(Random, range(20)):
        best = climbed(draft, lambda draft, seed: mutator.step(draft, seed, bias), prospects, choice)
        prospects.note_tried(best.prospect)
        assert mutator.apply(draft.case, best.edits, bias) == best.draft.case
        chosen |= facts_of(best.prospect.calls)
        plain = mutator.apply(draft.case, [seed_of_edit(choice) for _ in best.edits], bias)
        drawn |= facts_of(prospect(runner, plain).calls)
    assert len(chosen) > len(drawn)
