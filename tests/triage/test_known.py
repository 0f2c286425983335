"""A failure is known only if it has an entry's site, mistake and facts, and goes away without those facts."""

import dataclasses
from unittest import mock

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from fuzzer.campaign.investigation import Investigator, Policy
from fuzzer.model import entries, files
from fuzzer.model.events import Source
from fuzzer.model.faults import Fault
from fuzzer.model.passes import CustomPass, Stage
from fuzzer.model.requests import DigestSite
from fuzzer.model.routes import Route
from fuzzer.runner.runner import Runner
from fuzzer.triage.attribution import attribute
from fuzzer.triage.causes import cause_of, plainest
from fuzzer.triage.faults import Failing
from fuzzer.triage.minimize import reducer, structure
from fuzzer.triage.reduction import Effort, shrink
from oracles import Status
from tests.cases import PLANTED, call, case_of, relu_of_addmm, tensor, with_planted

MERGING = Policy(shrinks=False, confirms=False, merges=True)
RELU = case_of([tensor("x", 4)], [call("y", "torch.relu", "x")])
KEEPS_BETA = 'kept = {key: value for key, value in node.kwargs.items() if key != "alpha"}'


@pytest.fixture
def planted(runner, tmp_path):
    """An investigator whose pass `name` has had `old` replaced by `new`."""

    def make(name, corpus=(), old="", new=""):
        custom, text = CustomPass.from_file(PLANTED, name, Stage.POST_GRAD_PRE), PLANTED.read_text()
        assert old in text
        text = text.replace(old, new)
        custom = dataclasses.replace(custom, source=text, path=str(tmp_path / f"{hash(text)}.py"))
        own = dataclasses.replace(runner, custom=(custom,), catalog=runner.catalog.with_extra([custom]))
        return Investigator(own, tmp_path, MERGING, corpus)

    return make


def failing(runner, case):
    case = replace(case, extra_passes=(runner.custom[0].name,))
    return Failing(case, runner.probe(case, Route.TRACE), Route.TRACE)


def entry_for(investigator, case):
    found = investigator.findings[investigator.investigate(failing(investigator.runner, case), Effort())]
    case = files.load(investigator.root / found.dir / "case.json")
    entry = entries.Entry(id=found.id, title="", identity=found.identity, records=(), route="trace", case=case)
    return entry.seen_as(found.fault, found.digest)


def explained(investigator, case):
    return investigator.explain(failing(investigator.runner, case))


def test_a_known_failure_costs_one_probe_and_hides_no_other_in_its_case(planted):
    entry = entry_for(planted("two_faults"), relu_of_addmm(alpha=3))
    investigator = planted("two_faults", [entry])
    name, rest = explained(investigator, relu_of_addmm("float16", alpha=2))
    assert (name, rest.case.nodes[0].kwargs) == (entry.id, {})
    assert investigator.explain(rest) == (None, rest)
    again = failing(investigator.runner, relu_of_addmm(alpha=-1))
    with mock.patch.object(Runner, "probe", autospec=True, side_effect=Runner.probe) as probe:
        assert (investigator.explain(again), probe.call_count) == ((entry.id, None), 1)


def test_after_an_edit_an_entry_with_a_fact_explains_only_what_goes_away_without_it(planted):
    entry = entry_for(planted("drops_alpha"), relu_of_addmm(alpha=3))
    harmless = planted("drops_alpha", [entry], KEEPS_BETA, KEEPS_BETA + " | {}")
    assert explained(harmless, relu_of_addmm(alpha=2)) == (entry.id, None)
    name, rest = explained(planted("drops_alpha", [entry], KEEPS_BETA, 'kept = {"alpha": 5}'), relu_of_addmm(alpha=2))
    assert (name, rest.case.nodes[0].kwargs) == (None, {})
    # It fires only on an alpha, so taking that out shows nothing about the edit.
    guarded = planted("drops_alpha", [entry], KEEPS_BETA, 'if not node.kwargs: continue\n        kept = {"alpha": 5}')
    assert explained(guarded, relu_of_addmm(alpha=2))[0] is None


def test_an_entry_with_no_fact_explains_only_while_its_source_is_unchanged(planted):
    entry = entry_for(planted("relu_as_abs"), RELU)
    commented = planted("relu_as_abs", [entry], "def relu_as_abs", "# a remark\n\ndef relu_as_abs")
    assert explained(commented, RELU) == (entry.id, None)
    assert explained(planted("relu_as_abs", [entry], "aten.abs", "aten.neg"), RELU)[0] is None


def test_an_alias_in_an_entry_merges_another_fault_into_its_cause(planted):
    both = {"old": KEEPS_BETA, "new": "kept = {}"}
    entry = replace(entry_for(planted("drops_alpha", **both), relu_of_addmm(alpha=3)), cause="scales")
    assert explained(planted("drops_alpha", [entry], **both), relu_of_addmm(beta=2))[0] is None
    merged = planted("drops_alpha", [entry.seen_as(Fault("drops_alpha", "values", ("beta",)), "")], **both)
    assert merged.findings[explained(merged, relu_of_addmm(beta=2))[0]].cause == "scales"


def test_an_entry_of_the_first_release_gets_its_fault_when_it_is_needed(planted):
    old = replace(entry_for(planted("two_faults"), relu_of_addmm(alpha=3)), faults=(), digests=(), cause="old")
    investigator = planted("two_faults", [old])
    assert investigator.findings[explained(investigator, relu_of_addmm(alpha=2))[0]].cause == "old"
    assert explained(investigator, relu_of_addmm("float16"))[0] is None


def test_a_site_s_digest_leaves_out_only_the_handlers_of_other_passes(runner, tmp_path):
    text = "def guard(): return 1\n@register_graph_pattern(guard)\ndef own(): return 2\n"
    text += "@register_fusion('mine')\nclass Sibling: x = 3\n@register_graph_pattern()\ndef other(): return 4\n"

    def digest(number):
        (path := tmp_path / f"passes{number}.py").write_text(text.replace(str(number), "9"))
        return runner.digest(DigestSite(Source(str(path), "own", 3), "mine"))

    assert [digest(number) == digest(0) for number in (1, 2, 3, 4)] == [False, False, False, True]


@st.composite
def programs(draw, **keywords):
    """An addmm among operators and traits that have nothing to do with it."""
    dtype, rows = draw(st.sampled_from(["float32", "float64"])), draw(st.integers(2, 6))
    strides = draw(st.sampled_from([None, (1, rows)]))
    inputs = [tensor("b", 3, dtype=dtype), tensor("x", rows, 4, dtype=dtype, strides=strides)]
    nodes = [call("v0", "torch.addmm", "b", "x", "w", **keywords, beta=draw(st.sampled_from([1, 2])))]
    for op in draw(st.lists(st.sampled_from(["torch.sin", "Tensor.neg", "Tensor.t", "torch.exp"]), max_size=2)):
        nodes.append(call(f"v{len(nodes)}", op, nodes[-1].name))
    nodes.append(call("y", "torch.relu", nodes[-1].name))
    return case_of([*inputs, tensor("w", 4, 3, dtype=dtype)], nodes, ["v0", "y"], seed=draw(st.integers(0, 99)))


def quick(examples):
    return settings(max_examples=examples, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))


@quick(6)
@given(programs(alpha=3))
def test_shrinking_and_renaming_keep_a_fault(runner, case):
    runner = with_planted(runner, "drops_alpha")
    first = attribute(runner, failing(runner, case))
    assert attribute(runner, failing(runner, structure.tidied(case))).fault == first.fault
    least, _ = shrink(runner, first, Effort(), reducer.ESSENTIAL)
    needed = cause_of(runner, plainest(runner, least)).fault
    assert needed == Fault("drops_alpha", "values", ("alpha",))
    assert needed.covers(first.fault)


@quick(15)
@given(programs(alpha=3))
def test_a_right_rewrite_raises_no_alarm(runner, case):
    runner = with_planted(runner, "relu_as_clamp")
    outcome = runner.probe(replace(case, extra_passes=("relu_as_clamp",)), Route.TRACE, screening=True)
    assert (outcome.status, "relu_as_clamp" in outcome.fired_names) == (Status.PASSED, True)
