"""When a run without findings is no evidence."""

import pytest

from fuzzer.campaign.plan import Plan, Search
from fuzzer.campaign.running import FEWEST_CASES, note_doubts
from fuzzer.model.findings import Finding, Novelty
from fuzzer.model.summary import Summary, Visit
from fuzzer.sources.generator import Selection
from oracles import Kind, Status


def visits(count, status=Status.PASSED, rewrote=("addmm",)):
    return [Visit(status, "cpu/float32", ("addmm",), rewrote, bool(rewrote), False)] * count


def summary_of(made, cases=None, passes=(), untriaged=0, findings=()):
    summary = Summary(torch="", findings=list(findings))
    for visit in made:
        summary.count(visit)
    summary.cases.untriaged = untriaged
    note_doubts(summary, Plan(Search(Selection(passes=passes)), 60.0, cases), made)
    return summary


@pytest.mark.parametrize(
    ("made", "options", "reason"),
    [
        ([], {}, "no case was judged"),
        (visits(60, Status.INCONCLUSIVE) + visits(60, Status.INVALID), {}, "all 120 were invalid or inconclusive"),
        (visits(7), {}, "only 7 cases"),
        (visits(7), {"cases": 8}, "only 7 cases"),
        (visits(7) + visits(99, Status.INCONCLUSIVE), {}, "only 7 cases"),
        (visits(99, rewrote=()) + visits(1, Status.INCONCLUSIVE), {}, "no pass under test rewrote"),
        (visits(99), {"passes": ("addmm", "pad_mm")}, "pad_mm never fired in 99 cases"),
        (visits(99, rewrote=()) + visits(2), {"passes": ("addmm",)}, "addmm rewrote only 2 of the cases"),
        (
            visits(99, rewrote=()) + visits(1, Status.INCONCLUSIVE),
            {"passes": ("addmm",)},
            "fired only in cases without",
        ),
    ],
)
def test_a_run_without_a_verdict_says_why(made, options, reason):
    summary = summary_of(made, **options)
    (warning,) = summary.warnings
    assert reason in warning
    assert summary.no_verdict == [warning]


def test_enough_cases_or_all_that_were_asked_for_are_a_verdict():
    assert summary_of(visits(FEWEST_CASES)).warnings == summary_of(visits(7), cases=7).warnings == []


def test_untriaged_failures_are_only_warned_of():
    summary = summary_of(visits(FEWEST_CASES), untriaged=3)
    assert (summary.no_verdict, "3 failures were not triaged" in summary.warnings[0]) == ([], True)


@pytest.mark.parametrize(("kind", "has_verdict"), [(Kind.VALUES, False), (Kind.GRADIENT, False), (Kind.TIMEOUT, True)])
def test_a_wrong_result_that_did_not_repeat_is_not_green(kind, has_verdict):
    once = Finding(id="a", kind=kind, pass_name=None, device="cpu", nodes=1, dir="a", status=Novelty.FLAKY)
    assert (summary_of(visits(FEWEST_CASES), findings=[once]).no_verdict == []) is has_verdict
