"""Scripts in a process of their own, and blocks in this one."""

import os
import signal
import subprocess
import sys
import textwrap
import threading
import warnings

import psutil
import pytest
import torch

import fuzzer
from fuzzer.campaign.replays import Role, replays_of
from fuzzer.model.requests import Script
from fuzzer.model.transcript import GraphCall, Transcript, WrongCall
from fuzzer.runner.following import follow
from fuzzer.torch_internals.capturing import interception
from oracles import Kind
from tests.cases import relu_of_addmm
from tests.live.programs import complaint, judged

aten = torch.ops.aten


@pytest.fixture
def followed(tmp_path):
    def run(text):
        (tmp_path / "script.py").write_text(textwrap.dedent(text))
        return follow(Script(tmp_path / "script.py"), threading.Event())

    return run


def test_a_script_has_its_own_variables_and_a_compiled_call_that_kills_it_is_wrong(followed):
    seen = followed("""
        import os, sys
        assert "torch" not in sys.modules
        os.environ["TORCHINDUCTOR_FREEZING"] = "1"
        import torch
        torch.compile(torch.sin, backend="eager")(torch.ones(2))
        assert torch._inductor.config.freezing
        torch.compile(lambda x: x + 1, backend=lambda *_: lambda x: os.abort())(torch.ones(2))
    """)
    assert [wrong.outline for wrong in seen.wrong] == [
        "call 1 of <lambda> (script.py:8): the process was killed by SIGABRT"
    ]
    assert (seen.calls, seen.judged, seen.ending) == (2, 2, None)


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_another_process_is_judged_and_a_death_outside_a_call_leaves_no_verdict(followed, method):
    seen = followed(f"""
        import multiprocessing, os, torch
        def work():
            torch.compile(torch.sin, backend="eager")(torch.ones(2))
            torch.compile(lambda x: x + 1, backend=lambda *_: lambda x: os.abort())(torch.ones(2))
        if __name__ == "__main__":
            (child := multiprocessing.get_context({method!r}).Process(target=work)).start()
            child.join()
            os.abort()
    """)
    assert [wrong.outline for wrong in seen.wrong] == ["call 1 of <lambda> (script.py:5): the process crashed"]
    assert (seen.calls, seen.judged, seen.ending) == (2, 2, "it was killed by SIGABRT")


def test_a_package_is_compared_with_its_exported_program(tmp_path):
    class Loaded:
        def __call__(self, x):
            return x.t() * 2

    class Doubles(torch.nn.Module):
        def forward(self, x):
            return x * 2

    (path := tmp_path / "model.pt2").write_bytes(b"package")
    x = torch.arange(4.0).view(2, 2)
    with judged() as seen:
        interception._compile_package(lambda _: path, torch.export.export(Doubles(), (x,)))
        interception._load_package(lambda _: Loaded(), path)(x)
    assert "an AOTInductor package" in complaint(seen)


def test_a_block_is_judged_by_its_generated_code(monkeypatch):
    from torch._inductor import config, lowering

    monkeypatch.setitem(lowering.lowerings, aten.erf.default, lowering.lowerings[aten.tanh.default])
    with (
        config.patch(fx_graph_cache=False),
        pytest.raises(AssertionError, match=r"call 1 of <lambda>.* the result is wrong"),
        fuzzer.validating() as summary,
    ):
        torch.compile(lambda x: x.erf())(torch.randn(8))
    (file,) = summary["files"]
    assert (file["verdict"], file["calls"], file["judged"], len(file["wrong"])) == ("failed", 1, 1, 1)


def test_a_block_that_was_judged_gives_no_warning():
    with warnings.catch_warnings(record=True) as caught, fuzzer.validating() as summary:
        torch.compile(lambda batches: next(batches).sin(), backend="eager")(iter([torch.ones(2)]))
    assert [each for each in caught if "fusefuzz" in str(each.message)] == []
    assert summary["files"][0]["verdict"] == "passed"


def test_a_replay_decides_only_where_nothing_real_ran():
    def roles(*calls, device=None, wrong=(), was_judged=True):
        transcript = Transcript(graph_calls=list(calls), wrong=list(wrong))
        return [replay.role for replay in replays_of(transcript, device, (), was_judged)]

    first, suspect = GraphCall(1, relu_of_addmm()), GraphCall(2, relu_of_addmm(), suspect=True)
    assert roles(first) == roles(first, device="cpu") == [Role.VALIDATES]
    assert roles(first, device="cuda") == roles(first, was_judged=False) == [Role.DECIDES]
    assert roles(first, suspect, wrong=[WrongCall(Kind.VALUES, "", "")]) == [Role.EXPLAINS, Role.VALIDATES]


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere the weights are not kept in a file")
def test_a_killed_check_leaves_no_weights_and_no_script_behind(tmp_path):
    (scratch := tmp_path / "scratch").mkdir()
    os.mkfifo(pipe := tmp_path / "pipe")
    (tmp_path / "script.py").write_text(
        "import os, time, torch\nfrom torch._inductor.compile_fx import compile_fx\n"
        f"def waits(*_, **__):\n    with open({str(pipe)!r}, 'w') as pipe: pipe.write(str(os.getpid()))\n"
        "    time.sleep(600)\n"
        "weights = torch.frombuffer(bytearray(b'mark' * (1 << 19)), dtype=torch.float32)\n"
        "torch.compile(torch.sin, backend=lambda *given: compile_fx(*given, inner_compile=waits))(weights)\n"
    )
    command = [sys.executable, "-m", "fuzzer", "check", "script.py", "--workers=1", "--device=cpu"]
    with subprocess.Popen(command, cwd=tmp_path, env=os.environ | {"TMPDIR": str(scratch)}) as check:
        script = psutil.Process(int(pipe.read_text()))
        check.send_signal(signal.SIGKILL)
    while script.is_running() and script.status() != psutil.STATUS_ZOMBIE:
        psutil.wait_procs([script], 0.1)
    stored = [path for path in tmp_path.rglob("*") if path.is_file() and b"markmark" in path.read_bytes()]
    assert stored == []
