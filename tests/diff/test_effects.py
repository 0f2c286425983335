import pytest

from fuzzer.diff.control import Trial
from fuzzer.diff.effects import Sightings, with_effects
from fuzzer.model.findings import Finding, Novelty
from oracles import Kind


def finding(name, status=Novelty.NEW):
    fields = {"kind": Kind.VALUES, "pass_name": "fuse", "device": "cpu", "dir": name, "confirmed": True, "nodes": 1}
    return Finding(id=name, cause="cause", status=status, count=2, default_config=True, **fields)


def effects(started_well=0, claimed=(), **trials):
    """Each keyword is a kind of finding that was seen, with what the other side made of it."""
    kinds = {
        kind: Sightings([finding(kind)] * (kind in trials), {kind: trials[kind]} if kind in trials else {})
        for kind in ("new", "staying", "gone")
    }
    return [finding for _, finding in with_effects(kinds, {"fuse": started_well}, claimed)]


@pytest.mark.parametrize(
    ("seen", "effect"),
    [
        ({"new": Trial()}, "introduced"),
        ({"new": Trial(spared=False)}, "unchanged"),
        ({"gone": Trial()}, "fixed"),
        ({"staying": Trial(spared=False)}, "unchanged"),
        ({"gone": Trial(), "staying": Trial(spared=False)}, "unchanged"),
        ({"new": Trial(has_cause=True), "started_well": 30}, "unchanged"),
        ({"new": Trial(has_cause=True), "started_well": 0}, "introduced"),
        ({"new": Trial(has_cause=True, guards=True), "started_well": 30}, "introduced"),
    ],
    ids=["new", "seen on the base", "gone", "staying", "rarer", "reached more", "only wrong ones", "guard dropped"],
)
def test_only_a_new_mistake_is_red(seen, effect):
    found = effects(**seen)
    assert {(finding.change, finding.fails_run) for finding in found} == {(effect, effect == "introduced")}


def test_a_claimed_cause_is_red_while_it_shows_after_the_change():
    found = effects(claimed=["cause"], gone=Trial(), staying=Trial(spared=False))
    assert {finding.id: finding.fails_run for finding in found} == {"gone": False, "staying": True}
