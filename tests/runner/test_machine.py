"""Trouble with the machine, before a run or in the middle of one, is never a verdict on a case."""

import os
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from fuzzer.model import files
from fuzzer.model.case import Data
from fuzzer.model.errors import InputError, WorkerLost
from fuzzer.model.outcomes import Failure, Origin, Outcome
from fuzzer.model.requests import Probe, ProveToolchain
from fuzzer.model.routes import Route
from fuzzer.runner.pool import LocalPool
from fuzzer.runner.runner import Runner
from fuzzer.runner.vetting import Vetting
from oracles import Kind, Status
from tests.cases import call, case_of, tensor
from tests.jobs import Call, fail_a_capture

RELU = case_of([tensor("x", 4)], [call("y", "torch.relu", "x")])
# While `broken` exists it has no Python headers. While `doomed` does, its worker is killed halfway through the header.
COMPILER = """#!/bin/bash
cd_here=$(dirname "$0"); kept=()
for argument in "$@"; do
  case "$argument" in
    *include/python3*) [ -e "$cd_here/broken" ] && continue;;
    *.gch*|*.pch*) if rm "$cd_here/doomed" 2>/dev/null; then
        echo half > "$argument"; touch "$cd_here/broken"; kill -KILL $PPID; exit 1
      fi;;
  esac
  kept+=("$argument")
done
exec {real} "${{kept[@]}}"
"""


def test_a_broken_compiler_is_named_and_no_half_header_or_shared_cache_is_left(tmp_path, monkeypatch):
    (compiler := tmp_path / "g++").write_text(COMPILER.format(real=shutil.which(os.environ.get("CXX", "g++"))))
    compiler.chmod(0o755)
    (temporary := tmp_path / "tmp").mkdir()
    monkeypatch.setenv("CXX", str(compiler))
    monkeypatch.setenv("TMPDIR", str(temporary))
    monkeypatch.setattr("tempfile.tempdir", None)
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(temporary / "users"))
    monkeypatch.setenv("TORCHINDUCTOR_VEC_ISA_OK", "1")  # spares each new worker ten seconds
    monkeypatch.delenv("FUSEFUZZ_HEADER_CACHE")
    with LocalPool(1, gpu=False) as pool:
        runner = Runner.open(pool)
        runner.require_compiler("cpu")
        (tmp_path / "doomed").touch()
        with pytest.raises(InputError, match=r"trivial program.*Python\.h"):
            runner.probe(RELU, Route.COMPILE)
        assert not (tmp_path / "doomed").exists()
        assert all(header.stat().st_size > 1 << 20 for header in temporary.rglob("*.[gp]ch"))
        with pytest.raises(InputError, match=r"Python\.h"):
            runner.require_compiler("cpu")
        assert [path.name.partition("-")[0] for path in temporary.iterdir()] == ["fusefuzz"]
    assert not list(temporary.iterdir())


def test_a_full_temporary_folder_is_named(pool, runner):
    pool.run(Call(exec, ("from fuzzer.worker import machine; machine.LEAST_FREE_BYTES = 1 << 60",)))
    try:
        with pytest.raises(InputError, match=r"no space left.*TMPDIR"):
            runner.require_compiler("cpu")
    finally:
        pool.run(Call(os.getpid), fresh=True)


def test_a_script_writes_to_none_of_the_users_caches(tmp_path):
    from fuzzer.campaign.repro_runs import run_repro

    names = ("TMPDIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")
    (tmp_path / "repro.py").write_text(f"import os\nprint(*map(os.environ.get, {names}), file=open('seen', 'w'))")
    assert run_repro(tmp_path / "repro.py") == "passes"
    scratch, *caches = map(Path, (tmp_path / "seen").read_text().split())
    assert ([cache.parent for cache in caches], scratch.exists()) == ([scratch] * 2, False)


def crash(detail, origin=Origin.LOWERING):
    return Outcome(Status.FAILED, Failure(Kind.CRASH, detail, origin=origin))


PASSED, BROKEN = Outcome(Status.PASSED), InputError("broken")
KILLED = crash("CppCompileError: C++ compile error", Origin.GENERATED_CODE)
NO_MEMORY = crash("OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 MiB")


def machine(*answers):
    def run(job, fresh):
        if isinstance(answer := scripted.left.pop(0), Exception):
            raise answer
        assert isinstance(job, Probe if answer else ProveToolchain)
        return answer

    scripted = SimpleNamespace(run=run, left=list(answers))
    return scripted


@pytest.mark.parametrize(
    ("answers", "status"),
    [
        ((PASSED,), Status.PASSED),
        ((crash("KeyError"), None), Status.FAILED),
        ((crash("KeyError"), BROKEN, None, PASSED), Status.PASSED),
        ((KILLED, None, PASSED), Status.PASSED),
        ((KILLED, None, KILLED, None), Status.FAILED),
        ((NO_MEMORY, None, PASSED), Status.PASSED),
        ((NO_MEMORY, None, NO_MEMORY, None), Status.INCONCLUSIVE),
    ],
)
def test_a_crash_is_believed_only_on_a_sound_machine(answers, status):
    scripted = machine(*answers)
    outcome = Vetting().probe(scripted.run, Probe(RELU, Route.COMPILE), False)
    assert (outcome.status, bool(outcome.failure), scripted.left) == (status, status is Status.FAILED, [])


def test_what_the_cpp_compiler_has_said_twice_on_a_sound_machine_is_believed_at_once():
    first, shrunk = (crash(f"CppCompileError: no match for tmp{n}", Origin.GENERATED_CODE) for n in (7, 2))
    scripted, vetting = machine(first, None, first, None, shrunk, KILLED, None, PASSED), Vetting()
    statuses = [vetting.probe(scripted.run, Probe(RELU, Route.COMPILE), False).status for _ in range(3)]
    assert (statuses, scripted.left) == ([Status.FAILED, Status.FAILED, Status.PASSED], [])


@pytest.mark.parametrize(
    "first", [crash("KeyError"), KILLED, NO_MEMORY, Outcome(Status.INVALID), WorkerLost("SIGBUS", False)]
)
def test_a_broken_machine_gives_neither_a_yes_nor_a_no(first):
    with pytest.raises(InputError, match="broken"):
        Vetting().probe(machine(first, BROKEN, BROKEN).run, Probe(RELU, Route.COMPILE), False)


@pytest.mark.parametrize(
    "fields",
    [
        {"dtype": "int8", "data": Data(value=1000.0)},
        {"dtype": "int64", "data": Data(poison="nan")},
        {"dtype": "int64", "requires_grad": True},
    ],
)
def test_inputs_that_cannot_be_built_are_bad_input(runner, fields):
    with pytest.raises(InputError, match=r"cannot be built|requires_grad"):
        runner.probe(files.checked(replace(RELU, inputs=(tensor("x", 4, **fields),))), Route.AOT)


@pytest.mark.gpu
def test_triton_is_proved_and_its_missing_c_compiler_is_named(runner, monkeypatch):
    runner.require_compiler("cuda")
    runner.executor.run(ProveToolchain("cuda", afresh=True))
    monkeypatch.setenv("CC", "/bin/false")
    with LocalPool(1, gpu=True) as pool:
        with pytest.raises(InputError, match="cannot be compiled for cuda"):
            Runner.open(pool).require_compiler("cuda")
        with pytest.raises(InputError, match="cannot be compiled for cuda"):
            pool.run(Probe(replace(RELU, device="cuda"), Route.COMPILE))


@pytest.mark.gpu
def test_a_cuda_graph_that_fails_to_be_captured_does_not_cost_the_next_case():
    with LocalPool(1, gpu=True) as pool:
        pool.run(Call(fail_a_capture))
        assert Runner.open(pool).probe(replace(RELU, device="cuda"), Route.AOT).status is Status.PASSED
