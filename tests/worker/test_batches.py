"""Cases whose C++ is built as one file."""

import pytest
from torch._inductor.codegen.cpp import CppVecOverrides

from fuzzer.model.requests import Probe, ProbeTogether
from fuzzer.model.routes import Route
from fuzzer.worker.dispatch import perform
from oracles import Kind, Status
from tests.cases import call, case_of, relu_of_addmm, tensor, with_planted


def relu(size, **fields):
    return case_of([tensor("x", size)], [call("y", "torch.relu", "x")], **fields)


def test_right_cases_pass_together_with_their_own_sizes_and_rewrites(runner):
    cases = [relu(5), relu(7), relu(7, dynamic=True), relu_of_addmm(training=True)]
    outcomes = runner.executor.run(ProbeTogether(tuple(Probe(case, Route.COMPILE, keeps_code=True) for case in cases)))
    assert [outcome.status for outcome in outcomes] == [Status.PASSED] * 4
    assert [len(outcome.code) for outcome in outcomes] == [1, 1, 1, 2]
    assert ["ks0" in outcome.code[0] for outcome in outcomes[:3]] == [False, False, True]


@pytest.mark.parametrize(("name", "kind"), [("relu_as_abs", Kind.VALUES), ("segfaults", Kind.CRASH)])
def test_a_fault_stays_with_its_own_case_among_others_of_the_same_text(runner, name, kind):
    cases = [relu(9), relu(9, extra_passes=(name,)), relu(9)]
    planted = with_planted(runner, name)
    outcomes = planted.outcomes_of([planted.probe_for(case, Route.COMPILE) for case in cases])
    assert [outcome.failure and outcome.failure.kind for outcome in outcomes] == [None, kind, None]


def test_a_kernel_that_the_compiler_refuses_leaves_the_others_their_verdicts(monkeypatch):
    monkeypatch.setattr(CppVecOverrides, "tan", staticmethod(lambda x: f"{x}.no_such_function()"))
    cases = [case_of([tensor("x", 64)], [call("y", op, "x")]) for op in ("torch.sin", "torch.tan", "torch.cos")]
    outcomes = perform(ProbeTogether(tuple(Probe(case, Route.COMPILE) for case in cases)))
    assert [outcome.status for outcome in outcomes] == [Status.PASSED, Status.FAILED, Status.PASSED]
