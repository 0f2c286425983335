"""Steering by the branches of lowering, the scheduler and code generation, and by indices that go wrong."""

from random import Random

from torch._inductor.sizevars import SizeVarAllocator
from torch.utils._sympy.functions import ModularIndexing

from fuzzer.campaign.frontier import Frontier
from fuzzer.model.outcomes import Outcome
from fuzzer.model.requests import Probe
from fuzzer.model.routes import Route
from fuzzer.worker.dispatch import perform
from oracles import Kind, Status
from tests.cases import call, case_of, tensor


def of(op, *args):
    return case_of([tensor("x", 4, 6)], [call("y", op, "x", *args)])


def test_only_a_right_case_with_a_new_branch_is_kept_and_the_latest_comes_first():
    frontier, choice = Frontier(), Random(0)
    assert frontier.parent(choice) is None
    frontier.learn(of("torch.sin"), Outcome(Status.PASSED, branches=frozenset("ab")))
    frontier.learn(of("torch.cos"), Outcome(Status.PASSED, branches=frozenset("a")))
    frontier.learn(of("torch.tan"), Outcome(Status.FAILED, branches=frozenset("c")))
    assert {frontier.parent(choice).nodes[0].op for _ in range(20)} == {"torch.sin"}
    frontier.learn(of("torch.exp"), Outcome(Status.PASSED, branches=frozenset("c")))
    assert [frontier.parent(choice).nodes[0].op for _ in range(3)] == ["torch.exp"] * 3


def test_each_case_reports_its_own_branches(runner):
    cases = [of("torch.cummin", 1)] * 2 + [of("torch.triu", 1)]
    first, again, other = (runner.rehearse(case, launches=False, scouts=True).branches for case in cases)
    assert any(jump.startswith("torch/_inductor/lowering.py:") for jump in again - other)
    assert len(again - first) < len(other - first)


def test_an_index_that_is_wrong_only_at_other_sizes_is_shown_by_a_call_with_those(monkeypatch):
    right = SizeVarAllocator._simplify_with_ranges

    def _simplify_with_ranges(self, expr, var_ranges):
        """As if no loop were longer than 7."""
        expr = right(self, expr, var_ranges)
        halves = [term for term in expr.atoms(ModularIndexing) if term.args[1] == 2]
        return expr.xreplace({term: ModularIndexing(*term.args[:2], 7) for term in halves})

    code = _simplify_with_ranges.__code__.replace(
        co_filename=right.__code__.co_filename, co_qualname=right.__qualname__
    )
    monkeypatch.setattr(_simplify_with_ranges, "__code__", code)
    monkeypatch.setattr(SizeVarAllocator, "_simplify_with_ranges", _simplify_with_ranges)
    case = case_of(
        [tensor("x", 6)], [call("y", "Tensor.repeat_interleave", "x", 2), call("z", "torch.roll", "y", 1)], dynamic=True
    )
    outcome = perform(Probe(case, Route.COMPILE, screening=True, scouts=True, validates=False))
    assert outcome.failure.kind is Kind.VALUES
    assert outcome.variant.later_calls[0]["x"].shape[0] > 7
    assert perform(Probe(case, Route.COMPILE, screening=True)).status is Status.PASSED
