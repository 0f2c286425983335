from fuzzer.model.events import Rewrite
from fuzzer.sources.sweep import EVERY, MOST_RETRIES, Sweep

AWAITED = {"one": Rewrite("attention", "1"), "two": Rewrite("attention", "2"), "whole": Rewrite("cat")}


def sources(sweep):
    return list(filter(None, map(sweep.source_of, range(100 * EVERY))))


def test_a_run_that_does_not_tell_what_fired_has_only_the_opening():
    assert sources(Sweep(["one", "two"], AWAITED)) == ["one", "two"]


def test_only_a_rewrite_that_has_not_fired_gets_more_turns():
    sweep = Sweep(["one", "two"], AWAITED)
    sweep.note([Rewrite("attention", "1"), Rewrite("cat", "any pattern")])
    assert sources(sweep) == ["one", *["two"] * (1 + MOST_RETRIES)]
