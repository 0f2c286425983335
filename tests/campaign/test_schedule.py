"""Whole runs of one worker on a fake clock."""

import math

import pytest

from fuzzer.campaign import schedule as schedules
from fuzzer.campaign.schedule import SHARES, Schedule, Work, usual_shares


class Run:
    def __init__(self, seconds, lean=False, for_graphs=False):
        self.now = 0.0
        self.schedule = Schedule(0.0, seconds, usual_shares(lean, for_graphs), clock=lambda: self.now)

    def work(self, ready, cost=0.1, red=True, until=math.inf):
        """What was done, with when each task began."""
        done = []
        while self.now < until and (work := self.schedule.choose(ready, red)):
            done.append((self.now, work))
            self.schedule.begin(0, work)
            self.now += cost
            self.schedule.begin(0, None)
        return done

    def share(self, work):
        spent = self.schedule.spent()
        return spent.get(work, 0.0) / sum(spent.values())


def test_endless_work_of_every_kind_gets_its_share_and_the_search_the_rest():
    run = Run(3600)
    run.work(set(Work))
    rest = 1 - SHARES[Work.TRIAGE]
    for work, share in SHARES.items():
        assert run.share(work) == pytest.approx(share * (1 if work is Work.TRIAGE else rest), abs=0.01)
    assert run.share(Work.SEARCH) > rest / 4


@pytest.mark.parametrize(("for_graphs", "share"), [(False, 0.5), (True, 0.1)])
def test_about_half_goes_to_generated_code_unless_graph_passes_are_aimed_at(for_graphs, share):
    run = Run(3600, for_graphs=for_graphs)
    run.work(set(Work) - {Work.TRIAGE})
    assert run.share(Work.COMPILE) == pytest.approx(share, abs=0.05)


def test_a_run_that_does_not_minimize_gives_triage_less():
    run = Run(600, lean=True)
    run.work({Work.SEARCH, Work.TRIAGE})
    assert run.share(Work.TRIAGE) == pytest.approx(schedules.LEAN_TRIAGE_SHARE, abs=0.02)


def test_the_search_starts_at_once_and_the_corpus_does_not_eat_a_short_run():
    run = Run(20)
    done = run.work({Work.SEARCH, Work.CORPUS, Work.COMPILE, Work.SCALE})
    assert {work for moment, work in done if moment < 3} == {Work.SEARCH}
    assert 0 < run.share(Work.CORPUS) <= SHARES[Work.CORPUS]
    assert run.share(Work.SCALE) == 0


def test_near_the_end_only_a_run_that_is_still_green_starts_triage():
    for red, last in ((True, Work.SEARCH), (False, Work.TRIAGE)):
        done = Run(600).work({Work.SEARCH, Work.TRIAGE, Work.COMPILE}, red=red)
        assert {work for moment, work in done if moment > 600 - schedules.CLOSING_SECONDS} == {last}
        assert done[-1][0] < 600


def test_only_triage_on_which_the_verdict_hangs_gets_overtime():
    run = Run(60)
    run.schedule.begin(0, Work.SEARCH)
    run.now = 60.0
    assert run.schedule.is_over(red=False)
    run.schedule.begin(0, Work.TRIAGE)
    assert (run.schedule.is_over(red=True), run.schedule.is_over(red=False)) == (True, False)
    assert run.schedule.choose(set(Work), red=False) is None
    run.now += schedules.OVERTIME_SECONDS
    assert run.schedule.is_over(red=False)


def test_without_a_time_limit_failures_come_first_and_the_corpus_last():
    choose = Run(math.inf).schedule.choose
    assert choose({Work.SEARCH, Work.TRIAGE, Work.CORPUS}, red=True) is Work.TRIAGE
    assert choose({Work.SEARCH, Work.CORPUS}, red=True) is Work.SEARCH
    assert choose({Work.CORPUS}, red=True) is Work.CORPUS
    assert choose(set(), red=True) is None


def test_recognising_a_failure_is_charged_to_triage_and_not_to_the_search_that_met_it():
    run = Run(60)
    for work, cost in ((Work.SEARCH, 3), (Work.TRIAGE, 1), (None, 5)):
        run.schedule.begin(0, work)
        run.now += cost
    assert run.schedule.spent() == {Work.SEARCH: 3, Work.TRIAGE: 1}


def test_replays_that_triage_calls_for_are_reported_as_such_and_leave_the_other_entries_their_share():
    run = Run(600)
    run.schedule.begin(0, Work.TRIAGE)
    run.now += 20
    run.schedule.lend(0, Work.CORPUS, 15)
    run.schedule.begin(0, Work.SEARCH)
    run.now += 10
    assert run.schedule.account() == {Work.SEARCH: 10, Work.TRIAGE: 5, Work.CORPUS: 15}
    assert run.schedule.choose({Work.SEARCH, Work.CORPUS}, red=True) is Work.CORPUS
