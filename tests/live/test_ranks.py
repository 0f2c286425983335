"""Scripts of several ranks."""

import dataclasses
import threading
from pathlib import Path

from fuzzer.campaign.repro_runs import run_repro
from fuzzer.model import edits, traits
from fuzzer.model.requests import Script
from fuzzer.model.routes import Route
from fuzzer.report.repro import repro_script
from fuzzer.runner import following
from oracles import Kind

PROGRAM = Path(__file__).with_name("ranks_program.py")
DATA_PARALLEL = Path(__file__).with_name("data_parallel_program.py")


def followed(tmp_path, start, fault):
    return following.follow(Script(PROGRAM, (start, fault, str(tmp_path / "store"))), threading.Event())


def test_right_ranks_pass_although_they_round_otherwise(tmp_path):
    seen = followed(tmp_path, "subprocess", "none")
    assert (seen.wrong, seen.doubts, seen.ending, seen.calls) == ([], [], None, 36)
    assert seen.judged >= 32 and seen.inexact and seen.gradients


def test_a_wrong_collective_in_backward_is_seen_on_each_rank(tmp_path):
    seen = followed(tmp_path, "fork", "gradient")
    assert {wrong.kind for wrong in seen.wrong} == {Kind.GRADIENT}
    assert all(any(f"on rank {rank}" in wrong.outline for wrong in seen.wrong) for rank in "01")


def test_ranks_that_wait_for_each_other_are_wrong(tmp_path, monkeypatch):
    monkeypatch.setattr(following, "DEADLOCK_SECONDS", 4.0)
    assert {wrong.kind for wrong in followed(tmp_path, "fork", "hang").wrong} == {Kind.TIMEOUT}


def test_a_script_for_torchrun_gets_one_verdict(fusefuzz, tmp_path, monkeypatch):
    result = fusefuzz("check", PROGRAM, "--out", "out", "--workers=1", "--", "variables", "result", tmp_path / "store")
    assert (result.returncode, result.summary["files"][0]["verdict"]) == (1, "failed")
    for name, value in {"TORCHELASTIC_RUN_ID": "x", "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "RANK": "1"}.items():
        monkeypatch.setenv(name, value)
    later = fusefuzz("check", PROGRAM, "--out", "other")
    assert (later.returncode, later.stdout, later.summary) == (0, "", None)


def test_the_parts_into_which_ddp_cuts_a_graph_are_judged_and_can_be_replayed(runner, tmp_path):
    seen = following.follow(Script(DATA_PARALLEL, ranks=2), threading.Event())
    assert ({wrong.kind for wrong in seen.wrong}, seen.doubts, seen.ending) == ({Kind.VALUES}, [], None)
    runner = dataclasses.replace(runner, custom=seen.graph_calls[0].custom)
    case = edits.with_inputs(seen.graph_calls[0].case, traits.with_recipe)
    failure = runner.probe(case, Route.AOT).failure
    (script := tmp_path / "repro.py").write_text(repro_script(case, failure, "", runner.pass_forms(case)))
    assert run_repro(script) == "fails"
