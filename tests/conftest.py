"""Fixtures for all tests. Faults are planted as custom passes, so no test depends on one of torch's own."""

import dataclasses
import json
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from fuzzer.runner.pool import LocalPool, machine_has_gpu
from fuzzer.runner.runner import Runner

ROOT = Path(__file__).parents[1]


def pytest_collection_modifyitems(items):
    for item in items:
        if "gpu" in item.keywords and not machine_has_gpu():
            item.add_marker(pytest.mark.skip(reason="no GPU"))


@pytest.fixture(scope="session")
def pool():
    """One warm worker for each test process. Starting it takes seconds, so tests share it and never stop it."""
    with LocalPool(1, gpu=machine_has_gpu()) as shared:
        yield shared


@pytest.fixture(scope="session")
def runner(pool):
    return Runner.open(pool)


@pytest.fixture
def here(runner):
    """Its jobs run in this process, where a fault can be planted."""
    from fuzzer.worker.dispatch import perform  # it imports torch

    return dataclasses.replace(runner, executor=SimpleNamespace(run=lambda job, fresh=False: perform(job), width=1))


@pytest.fixture(scope="session", autouse=True)
def importable():
    """The processes that tests start import this checkout, also where it is not installed, and act as in CI."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CI", "true")
        patch.setenv("PYTHONPATH", str(ROOT), prepend=":")
        yield


@pytest.fixture(scope="session", autouse=True)
def header_cache(tmp_path_factory, request):
    """The C++ header is precompiled once for all the pools of a session, those of xdist's other processes included."""
    base = tmp_path_factory.getbasetemp()
    with pytest.MonkeyPatch.context() as patch:
        shared = base.parent if hasattr(request.config, "workerinput") else base
        patch.setenv("FUSEFUZZ_HEADER_CACHE", os.environ.get("FUSEFUZZ_HEADER_CACHE") or str(shared / "headers"))
        yield


@pytest.fixture
def fusefuzz(tmp_path):
    """Runs the command in `tmp_path`. The result also has the `summary` of the folder given as --out."""

    def run(*arguments):
        arguments = list(map(str, arguments))
        result = subprocess.run(
            [sys.executable, "-m", "fuzzer", *arguments], cwd=tmp_path, capture_output=True, text=True
        )
        written = tmp_path / arguments[arguments.index("--out") + 1] / "summary.json" if "--out" in arguments else None
        result.summary = json.loads(written.read_text()) if written and written.exists() else None
        return result

    return run
