"""The verdicts of files, with the outcomes of their cases given."""

from types import SimpleNamespace

import pytest

from fuzzer.campaign import checking
from fuzzer.campaign.checking import Checker, Submitted
from fuzzer.campaign.investigation import Investigator, Policy
from fuzzer.campaign.judging import Judged
from fuzzer.model.errors import Stopped
from fuzzer.model.events import Rewrite
from fuzzer.model.outcomes import Failure, Outcome
from fuzzer.model.routes import Route
from fuzzer.triage.faults import Failing
from oracles import Kind, Status
from tests.cases import relu_of_addmm

FIRED = (Rewrite("normalization_pass"), Rewrite("remove_noop_ops"))


@pytest.fixture
def check(runner, tmp_path, monkeypatch):
    def interrupted(*_):
        raise Stopped

    def run(*outcomes, extra=()):
        left, lines = list(outcomes), []
        monkeypatch.setattr(
            checking,
            "judge_given",
            lambda _, case, *__: Judged(Failing(case, left.pop(0) or interrupted(), Route.COMPILE)),
        )
        monkeypatch.setattr(Investigator, "investigate", interrupted)
        watcher = SimpleNamespace(doing=lambda step: None, said=lines.append, shrunk=lambda case: None)
        checker = Checker(Investigator(runner, tmp_path, Policy()), "fake-cuda", extra, 1.0, watcher)
        checker.check([Submitted(f"{i}.json", relu_of_addmm()) for i in range(len(outcomes))])
        return checker.summary, lines

    return run


def test_nothing_that_was_cut_short_or_ran_in_eager_has_passed(check):
    summary, lines = check(
        Outcome(Status.PASSED, fired=FIRED),
        Outcome(Status.INCONCLUSIVE, detail="a graph break"),
        Outcome(Status.FAILED, Failure(Kind.VALUES, "differs"), FIRED),
        None,
    )
    assert [result.verdict for result in summary.files] == ["passed", "inconclusive", "failed", "inconclusive"]
    assert lines == [
        "0.json: passed on fake-cuda (remove_noop_ops fired)",
        "1.json: inconclusive on fake-cuda: a graph break",
        "2.json: failed on fake-cuda (normalization_pass, remove_noop_ops fired): differs",
    ]
    assert (summary.cases.untriaged, len(summary.no_verdict)) == (1, 3)


def test_a_custom_pass_that_fired_in_no_judged_case_was_not_tested(check):
    fired = (Rewrite("addmm_activation"),)
    summary, _ = check(Outcome(Status.PASSED), Outcome(Status.INCONCLUSIVE, fired=fired), extra=["addmm_activation"])
    assert summary.no_verdict[-1].startswith("addmm_activation never fired")
    assert check(Outcome(Status.PASSED, fired=fired), extra=["addmm_activation"])[0].no_verdict == []
