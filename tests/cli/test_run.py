"""`fusefuzz run` as users call it. Each test starts its own workers, so each checks several things."""

import importlib.util
import os
import signal
import sqlite3
import subprocess
import sys
import time

import psutil
import pytest

from tests.cases import PLANTED

QUICK = ("--workers", 1, "--device", "cpu", "--family", "addmm", "--no-corpus", "--seed", 3)


def planted(name):
    return "--custom-pass", f"{PLANTED}:{name}"


def test_a_faulty_pass_is_found_confirmed_and_minimized(fusefuzz, tmp_path):
    result = fusefuzz("run", *QUICK, *planted("drops_alpha"), "--cases", 200, "--max-findings", 1, "--out", "out")
    (finding,) = result.summary["findings"]
    assert result.returncode == 1, result.stderr
    assert [finding[key] for key in ("pass", "kind", "status", "confirmed", "nodes")] == [
        "drops_alpha",
        "values",
        "new",
        True,
        1,
    ]
    assert {"case.json", "repro.py", "issue.md"} <= set(os.listdir(tmp_path / "out" / finding["dir"]))
    assert result.summary["cpu_seconds"] > 1
    again = fusefuzz("run", *QUICK, "--cases", 1, "--out", "out")
    assert (again.returncode, "already holds results" in again.stderr, again.summary) == (2, True, result.summary)


def test_a_pass_that_never_fires_is_said_so_and_the_torch_is_named(fusefuzz):
    options = ("--level", "passes", "--cases", 25, "--no-strict", "--out", "out")
    result = fusefuzz("run", *QUICK, *planted("never_fires"), *options)
    assert (result.returncode, result.summary["findings"], result.summary["cases"]["rewritten"]) == (0, [], 0)
    assert "WARNING: never_fires never fired in 25 cases" in result.stderr
    folder = os.path.dirname(importlib.util.find_spec("torch").origin)
    assert (result.summary["torch_path"], folder in result.stdout.splitlines()[0]) == (folder, True)


def test_a_run_that_judges_nothing_is_no_pass(fusefuzz):
    result = fusefuzz("run", *QUICK, "--level", "passes", "--cases", 0, "--exit-zero", "--out", "out")
    assert (result.returncode, len(result.summary["warnings"])) == (4, 1)
    assert "WARNING: no case was judged" in result.stderr


def started_run(tmp_path, *arguments):
    """A run that has judged some cases."""
    command = [sys.executable, "-m", "fuzzer", "run", *map(str, arguments), "--out", "out"]
    process = subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.DEVNULL)
    while process.poll() is None:
        time.sleep(0.05)
        try:
            with sqlite3.connect(f"file:{tmp_path}/out/run.sqlite?mode=ro", uri=True) as database:
                if database.execute("SELECT count(*) FROM visits").fetchone()[0] >= 10:
                    return process
        except sqlite3.OperationalError:
            continue
    raise AssertionError("the run ended early")


def test_a_killed_run_leaves_no_worker_and_resumes_to_the_same_counts(fusefuzz, tmp_path):
    arguments = (*QUICK, *planted("relu_as_clamp"), "--level", "passes", "--no-guidance", "--cases", 60)
    process = started_run(tmp_path, *arguments)
    process.send_signal(signal.SIGSTOP)
    assert "another fusefuzz command" in fusefuzz("run", *arguments, "--out", "out").stderr
    workers = psutil.Process(process.pid).children(recursive=True)
    process.kill()
    process.wait()
    _, alive = psutil.wait_procs(workers, timeout=30)
    assert workers
    assert not [worker for worker in alive if worker.status() != psutil.STATUS_ZOMBIE]
    resumed = fusefuzz("run", *arguments, "--out", "out", "--resume").summary
    whole = fusefuzz("run", *arguments, "--workers", 2, "--out", "whole").summary
    assert (resumed["cases"], resumed["passes"]) == (whole["cases"], whole["passes"])
    assert resumed["cases"]["run"] == 60


def test_ctrl_c_keeps_the_results(fusefuzz, tmp_path):
    process = started_run(tmp_path, *QUICK, *planted("relu_as_clamp"), "--level", "passes", "--no-strict")
    process.send_signal(signal.SIGINT)
    assert process.wait() == 0
    assert fusefuzz("run", "--seed", "x", "--out", "out").summary["cases"]["run"] >= 10


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (("--family", "fanuot"), "did you mean 'fanout'"),
        (("--dtype", "bfloat"), "did you mean 'bfloat16'"),
        (("--device", "tpu"), "unknown device"),
        (("--time", "soon"), "not a duration"),
        (("--shard", "5/4"), "must be I/N"),
        (("--resume",), "nothing to resume"),
        (("--custom-pass", "missing.py:f"), "cannot read"),
        (("--custom-pass", f"{PLANTED}:raises@late"), "unknown stage"),
        (("--device", "cuda:63"), "is absent"),
    ],
)
def test_bad_usage_exits_2_with_one_message(fusefuzz, tmp_path, arguments, cause):
    result = fusefuzz("run", *arguments, "--out", "out")
    assert (result.returncode, len(result.stderr.splitlines())) == (2, 1)
    assert cause in result.stderr
    assert not (tmp_path / "out").exists()


def test_a_missing_compiler_is_named(fusefuzz, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    result = fusefuzz("run", "--device", "cpu", "--cases", 1, "--out", "out")
    assert (result.returncode, "no C++ compiler" in result.stderr) == (2, True)


def test_an_old_torch_is_named(fusefuzz, tmp_path, monkeypatch):
    (tmp_path / "old").mkdir()
    (tmp_path / "old" / "torch.py").write_text("__version__ = '2.2.0'")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "old"), prepend=":")
    result = fusefuzz("run", "--out", "out")
    assert (result.returncode, "torch 2.2.0 is unsupported" in result.stderr) == (2, True)
