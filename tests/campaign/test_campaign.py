"""Campaigns in this process, on a pool that outlives them."""

import contextlib
import dataclasses
import errno
import functools
import shutil
import time
from pathlib import Path
from unittest import mock

import pytest

from fuzzer.campaign.base import Base
from fuzzer.campaign.harness import Harness
from fuzzer.campaign.investigation import Investigator, Policy
from fuzzer.campaign.plan import Plan, Search
from fuzzer.campaign.referee import AgainstEager
from fuzzer.campaign.resuming import Digests
from fuzzer.campaign.running import run_campaign
from fuzzer.campaign.store import Store
from fuzzer.model import entries, files
from fuzzer.model.errors import InputError, Stopped
from fuzzer.model.evidence import Evidence
from fuzzer.model.outcomes import Failure, Outcome
from fuzzer.model.passes import CustomPass, Stage
from fuzzer.model.routes import Level, Route
from fuzzer.sources.generator import Selection
from fuzzer.triage.faults import Failing
from fuzzer.triage.reduction import Effort
from oracles import Kind, Status
from tests.cases import PLANTED, call, case_of, relu_of_addmm, tensor, with_planted


@pytest.fixture
def campaign(runner, tmp_path, monkeypatch):
    monkeypatch.setattr(runner.executor, "stop", lambda: None)

    def run(name, cases, folder="out", corpus=(), base=None, **search):
        harness = Harness(with_planted(runner, name), tmp_path / folder)
        harness.root.mkdir(exist_ok=True)
        selection = Selection(families=("addmm",), custom=(name,), generates_code=False)
        plan = Plan(Search(selection, level=Level.PASSES, **search), cases=cases, corpus=corpus)
        return run_campaign(harness, plan, time.monotonic(), mock.Mock(), functools.partial(AgainstEager, base=base))

    return run


def test_a_fault_hit_many_times_is_one_finding_and_a_corpus_makes_it_known_until_it_is_fixed(
    campaign, runner, tmp_path
):
    (finding,) = campaign("drops_alpha", 45).findings
    assert (finding.count > 2, finding.status) == (True, "new")
    case = files.load(tmp_path / "out" / finding.dir / "case.json")
    for fails, status in ((True, "known"), (False, "new")):
        records = (entries.Record("2.0.0", "cpu", True), entries.Record(runner.catalog.torch, "cpu", fails))
        entries.save(
            entries.Entry(id=finding.id, title="", identity=finding.identity, records=records, case=case),
            tmp_path / "corpus",
        )
        (again,) = campaign("drops_alpha", 1, status, (tmp_path / "corpus",)).findings
        assert (again.id, again.status) == (finding.id, status)


def test_only_what_the_base_lacks_is_red_even_at_the_site_of_an_old_fault(runner, tmp_path):
    def version(function):
        custom = CustomPass.from_file(PLANTED, function, Stage.POST_GRAD_PRE, name="fuse")
        return dataclasses.replace(runner, custom=(custom,), catalog=runner.catalog.with_extra([custom]))

    head, base = version("relu_as_abs"), Base(version("relu_as_abs_if_wide"))
    investigator = Investigator(head, tmp_path, Policy(confirms=False, merges=True), control=base)

    def finding(size):
        case = case_of([tensor("x", size)], [call("y", "torch.relu", "x")], extra_passes=("fuse",))
        name, rest = investigator.explain(Failing(case, head.probe(case, Route.TRACE), Route.TRACE))
        return investigator.findings[name or investigator.investigate(rest, Effort())]

    old, regression = finding(40), finding(20)
    assert [(f.change, f.fails_run) for f in (old, regression)] == [("unchanged", False), ("introduced", True)]
    assert (old.fault, finding(50).id, finding(10).id) == (regression.fault, old.id, regression.id)


def test_a_resumed_run_must_keep_its_base(campaign, runner):
    campaign("relu_as_clamp", 1, base=Base(with_planted(runner, "relu_as_clamp")))
    with pytest.raises(InputError, match="made with --base"):
        campaign("relu_as_clamp", 2)


@pytest.mark.parametrize("answer", [Outcome(Status.INCONCLUSIVE, detail="too large"), Stopped])
def test_a_base_that_gives_no_answer_clears_nothing(answer):
    failing = Failing(relu_of_addmm(), Outcome(Status.FAILED, Failure(Kind.VALUES, "")), Route.TRACE)
    evidence = Evidence(failing.failure)
    change = Base(mock.Mock(probe=mock.Mock(side_effect=[answer]))).examine("id", failing, evidence)
    assert (change != "unchanged", "base" in evidence.obstacle) == (True, True)


def test_branch_coverage_of_a_custom_pass_is_counted(campaign):
    taken, total = campaign("raises", 0, coverage=True).passes["raises"].branches
    assert (taken, total) == (0, 2)
    assert campaign("relu_as_clamp", 10, "other", coverage=True).passes["relu_as_clamp"].branches == (2, 2)


def test_shards_have_no_case_in_common():
    numbers = [Search(Selection(), shard=(i, 3)).number(position) for i in range(3) for position in range(10)]
    assert sorted(numbers) == list(range(30))


def test_a_resumed_run_must_keep_its_settings(campaign):
    campaign("relu_as_clamp", 1, seed=1)
    with pytest.raises(InputError, match="seed was 1"):
        campaign("relu_as_clamp", 2, seed=2)


def test_a_run_that_stored_no_digests_is_resumed_and_checked_from_then_on(campaign, runner, tmp_path):
    """The archive has a run of 4 cases, as it was written before there were digests. It is never regenerated."""
    shutil.unpack_archive(Path(__file__).with_name("run_without_digests.zip"), tmp_path / "out")
    with contextlib.closing(Store(tmp_path / "out/run.sqlite")) as store:
        store.set_fact("torch", runner.catalog.torch)
    assert campaign("relu_as_clamp", 6).cases.run == 6
    with contextlib.closing(Store(tmp_path / "out/run.sqlite")) as store:
        digests = store.fact("digests", Digests)
        digests["torch"]["torch/_inductor/lowering.py"] = "before an edit"
        store.set_fact("digests", digests)
    with pytest.raises(InputError, match=r"torch has changed \(torch/_inductor/lowering.py differs\)"):
        campaign("relu_as_clamp", 7)


def test_a_full_disk_ends_the_run_and_loses_nothing(campaign):
    add_visit = Store.add_visit

    def fills(store, number, *rest):
        if number == 5:
            store._database.execute("PRAGMA max_page_count = 1")
            store.set_fact("ballast", "x" * 100_000)
        add_visit(store, number, *rest)

    with mock.patch.object(Store, "add_visit", fills), pytest.raises(OSError, match="cannot be written") as raised:
        campaign("relu_as_clamp", 9)
    assert raised.value.errno == errno.ENOSPC
    assert campaign("relu_as_clamp", 9).cases.run == 9


@pytest.mark.parametrize("name", ["drops_alpha", "never_fires"])
def test_a_fault_of_ours_costs_one_case_and_hides_no_finding(campaign, monkeypatch, tmp_path, name):
    make = AgainstEager.case
    monkeypatch.setattr(AgainstEager, "case", lambda self, n, *rest: 1 / 0 if n == 3 else make(self, n, *rest))
    if name == "never_fires":
        with pytest.raises(ZeroDivisionError):
            campaign(name, 45)
    else:
        summary = campaign(name, 45)
        assert (summary.cases.run, len(summary.findings)) == (44, 1)
        assert any("ZeroDivisionError" in warning for warning in summary.warnings)
