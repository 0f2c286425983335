import pytest

from fuzzer.diff.control import CrossCheck
from fuzzer.diff.effects import Sightings, with_effects
from fuzzer.model.findings import Finding, Novelty
from oracles import Kind


def finding(name, status=Novelty.NEW):
    fields = {"kind": Kind.VALUES, "pass_name": "fuse", "device": "cpu", "dir": name, "confirmed": True, "nodes": 1}
    return Finding(id=name, cause="cause", status=status, count=2, default_config=True, **fields)


def effects(claimed=(), **trials):
    """Each keyword is a kind of finding that was seen, with what the other side made of it."""
    kinds = {
        kind: Sightings([finding(kind)] * (kind in trials), {kind: trials[kind]} if kind in trials else {})
        for kind in ("new", "staying", "gone")
    }
    return [finding for _, finding in with_effects(kinds, claimed)]


@pytest.mark.parametrize(
    ("seen", "effect"),
    [
        ({"new": CrossCheck()}, "introduced"),
        ({"new": CrossCheck(spared=False)}, "unchanged"),
        ({"gone": CrossCheck()}, "fixed"),
        ({"staying": CrossCheck(spared=False)}, "unchanged"),
        ({"gone": CrossCheck(), "staying": CrossCheck(spared=False)}, "unchanged"),
    ],
    ids=["new", "seen on the base", "gone", "staying", "rarer"],
)
def test_only_a_new_mistake_is_red(seen, effect):
    found = effects(**seen)
    assert {(finding.change, finding.fails_run) for finding in found} == {(effect, effect == "introduced")}


def test_a_claimed_cause_is_red_while_it_shows_after_the_change():
    found = effects(claimed=["cause"], gone=CrossCheck(), staying=CrossCheck(spared=False))
    assert {finding.id: finding.fails_run for finding in found} == {"gone": False, "staying": True}
