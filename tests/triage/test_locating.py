"""Faults below the graph passes are traced to their decision and their function, and get a way round."""

import difflib
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import sympy
import torch
from torch._inductor import lowering, scheduler
from torch._inductor.decomposition import select_decomp_table
from torch.utils._sympy.functions import FloorDiv, ModularIndexing
from torch.utils._sympy.value_ranges import ValueRanges

from fuzzer.diff import sides
from fuzzer.model.case import Data, Fill
from fuzzer.model.decisions import DECOMPOSITION, LOWERING, RECOMPUTATION, SCHEDULING, Footprint
from fuzzer.model.events import Rewrite, Source
from fuzzer.model.routes import Route
from fuzzer.torch_internals.stages import indices
from fuzzer.torch_internals.stages.footprints import Follower
from fuzzer.triage import workarounds
from fuzzer.triage.attribution import attribute
from fuzzer.triage.causes import cause_of
from fuzzer.triage.experiments import Experiments
from fuzzer.triage.faults import Failing
from fuzzer.triage.known import KnownFault, KnownFaults
from fuzzer.triage.locating import located
from fuzzer.triage.suspects import suspect_of
from oracles import Status
from tests.cases import call, case_of, tensor

aten = torch.ops.aten
SILU, TANH = Rewrite(DECOMPOSITION, "aten.silu"), Rewrite(LOWERING, "aten.tanh")
CHAIN = [call("a", "torch.cos", "x"), call("b", "F.silu", "a"), call("c", "torch.sum", "b", 1, True)]
CHAIN += [call("d", "torch.tanh", "c"), call("e", "torch.mul", "d", "x")]


def wrong_silu(x):
    return x * x.tanh()


def failing(runner, case, route):
    return attribute(runner, Failing(case, runner.probe(case, route), route))


def test_each_stage_has_decisions_that_can_be_refused_alone(runner):
    nodes = [call("a", "F.silu", "x"), call("b", "torch.tanh", "a"), call("c", "torch.sin", "b")]
    case = case_of([tensor("x", 8, requires_grad=True)], nodes, training=True)
    made = runner.probe(case, Route.COMPILE).decisions
    saved = Rewrite(RECOMPUTATION, "aten.tanh")
    assert {SILU, TANH, saved} <= set(made)
    refused = runner.probe(case, Route.COMPILE, without=frozenset({SILU, saved}))
    assert (refused.status, {SILU, TANH, saved} & set(refused.decisions)) == (Status.PASSED, {TANH})
    for name, pattern in (SILU, TANH, Rewrite(SCHEDULING, "Scheduler.can_fuse")):
        assert pattern in runner.catalog.targets[name].patterns


def test_a_wrong_decomposition_is_named_and_is_the_site_of_its_fault(here, monkeypatch):
    monkeypatch.setitem(select_decomp_table(), aten.silu.default, wrong_silu)
    found = failing(here, case_of([tensor("x", 4, 8)], CHAIN), Route.TRACE)
    assert (found.failure.diverged.rewrite, found.failure.diverged.region) == (SILU, ("b",))
    place, ways = located(here, found)
    assert (place.rewrite, place.source.function) == (SILU, "wrong_silu")
    assert "make_fallback(torch.ops.aten.silu," in ways[0]
    assert "torch.nn.functional.silu = torch.compiler.disable(" in ways[-1]
    cause = cause_of(here, found, place)
    assert cause.fault.site == "decomposition aten.silu"

    known = KnownFaults(here, (), lambda entry: None)
    known.add(KnownFault("first", cause.id, cause.fault))
    assert known.explain(found)[0].name == "first"
    monkeypatch.undo()
    monkeypatch.setitem(select_decomp_table(), aten.cos.default, lambda x: x.sin())
    assert known.explain(failing(here, found.case, Route.TRACE))[0] is None


@pytest.mark.parametrize("device", ["cpu", "fake-cuda", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("training", [False, True])
def test_the_first_wrong_buffer_is_found_among_right_ones(here, monkeypatch, device, training):
    """In training, only backward has a sine."""
    wrong = aten.sin.default if training else aten.tanh.default
    monkeypatch.setitem(lowering.lowerings, wrong, lowering.lowerings[aten.sigmoid.default])
    nodes = [call("p", "torch.mm", "x", "w"), call("q", "torch.relu", "p"), call("r", "torch.mm", "q", "w")]
    nodes += [call("s", "torch.cos" if training else "torch.tanh", "r"), call("t", "torch.mm", "s", "w")]
    case = case_of(
        [tensor(name, 4, 4, requires_grad=training) for name in "xw"], nodes, training=training, device=device
    )
    diverged = here.probe(case, Route.COMPILE).failure.diverged
    assert diverged.region == ("s",)
    assert diverged.rewrite.pattern.startswith("cpp" if device == "cpu" else "triton")
    assert str(wrong) in diverged.matched


def test_a_check_that_allows_a_wrong_fusion_is_named(here, monkeypatch):
    def fusable_anyhow(self, *_, **__):
        return True

    monkeypatch.setattr(scheduler.Scheduler, "fusable_weak_dep", fusable_anyhow)
    nodes = [call("i", "Tensor.index_fill_", "x", 0, "at", 2.0), call("y", "torch.flip", "x", [0])]
    nodes.append(call("u", "Tensor.add_", "x", "y"))
    case = case_of([tensor("x", 40, 16), tensor("at", 2, dtype="int64", data=Data(Fill.INDEX, 9.0))], nodes, ["u"])
    place, _ = located(here, failing(here, case, Route.COMPILE))
    assert place.rewrite == Rewrite(SCHEDULING, "Scheduler.fusable_weak_dep")
    assert place.source.function.endswith("fusable_anyhow")
    assert "kernel(" in place.kernel


def test_with_nothing_observed_there_is_no_suspect(runner):
    case = case_of([tensor("x", 4)], [call("y", "torch.sin", "x")])
    failure = SimpleNamespace(route=Route.COMPILE, culprit=None, failure=SimpleNamespace(diverged=None), case=case)
    assert suspect_of(Experiments(failure, Footprint(), Footprint())) is None


def test_an_index_is_checked_over_its_ranges_as_a_kernel_computes_it():
    i, big = sympy.Symbol("i", integer=True, nonnegative=True), 2**33
    assert not indices.difference(FloorDiv(i, 4) * 4 + ModularIndexing(i, 1, 4), i, {i: big})
    assert "one is" in indices.difference(ModularIndexing(i, 1, big - 1), i, {i: big})
    negative = ModularIndexing(-i - 1, 1, 12, evaluate=False)
    assert not indices.difference(i * i, ValueRanges(0, big**2), {i: ValueRanges(-big, big)})
    assert "is taken to lie in" in indices.difference(i * i, ValueRanges(0, 2**31), {i: ValueRanges(0, big)})
    assert "the other -1" in indices.difference(ModularIndexing(11 - i, 1, 12, evaluate=False), negative, {i: 12})


@pytest.mark.parametrize(
    "decision", [SILU, Rewrite(RECOMPUTATION, "aten.tanh"), Rewrite(SCHEDULING, "Scheduler.can_fuse")]
)
def test_the_lines_of_a_workaround_refuse_their_decision(runner, decision):
    nodes = [call("a", "F.silu", "x"), call("b", "torch.tanh", "a"), call("c", "torch.sin", "b")]
    case = case_of([tensor("x", 8, requires_grad=True)], nodes, ["c", "a"], training=True, device="fake-cuda")
    lines = workarounds.lines_for(decision, Source("torch/_inductor/scheduler.py", "", 1))
    route = Route.COMPILE if decision.name == SCHEDULING else Route.AOT
    assert decision in runner.probe(case, route).decisions
    outcome = runner.probe(case, route, fresh=True, prelude=lines)
    assert (outcome.status, decision in outcome.decisions) == (Status.PASSED, False)


MODEL = """
import torch
from torch import nn

class Shift(nn.Module):
    def __init__(self, by):
        super().__init__()
        self.by, self.mix = by, nn.Linear(8, 8)

    def forward(self, x):
        x = self.mix(x).tanh()
        return torch.fmod(x, self.by)

model = nn.Sequential(Shift(0.5), Shift(0.75), Shift(0.5), Shift(0.25))
with torch.no_grad():
    torch.compile(model)(torch.randn(4, 8))
"""
PLANTED = """
def planted_fmod(x, by, fmod=lowerings[aten.fmod.Scalar]):
    if by == 0.75:
        return lowerings[aten.neg.default](x)
    return fmod(x, by)
lowerings[aten.fmod.Scalar] = planted_fmod
"""


def test_a_wrong_program_gets_its_layer_the_line_in_torch_a_way_round_and_a_test(
    runner, fusefuzz, tmp_path, monkeypatch
):
    file = "torch/_inductor/lowering.py"
    lines = Path(runner.catalog.home, file).read_text().splitlines(keepends=True)
    patch = "".join(difflib.unified_diff(lines, lines + PLANTED.splitlines(keepends=True), file, file))
    sound, faulty = dict(os.environ), sides.of_patch(patch, tmp_path / "torch").head.installation.environment
    for name, value in (faulty | {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "cache")}).items():
        monkeypatch.setenv(name, value)
    (tmp_path / "model.py").write_text(MODEL)
    result = fusefuzz("check", "model.py", "--workers", "1", "--no-corpus", "--out", "out")
    (finding,) = result.summary["findings"]
    assert (finding["in_program"], finding["nodes"]) == (f"{tmp_path}/model.py:12, in 1", 1)
    assert (finding["source"]["file"], finding["source"]["function"]) == (file, "planted_fmod")
    assert "make_fallback(torch.ops.aten.fmod," in finding["workaround"]
    folder = tmp_path / "out" / finding["dir"]
    assert all(part in (folder / "issue.md").read_text() for part in ("def planted_fmod", "kernel(", "### Workaround"))

    test = folder / "test_regression.py"
    for arguments in (["check", "--select=E,F,W,B,C4,SIM,UP"], ["format", "--check"]):
        assert (
            subprocess.run([sys.executable, "-m", "ruff", *arguments, "--isolated", "--no-cache", test]).returncode == 0
        )
    for environment, status in ((os.environ, 1), (sound | {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "cache")}, 0)):
        assert subprocess.run([sys.executable, test], env=environment, capture_output=True).returncode == status


def test_an_error_from_code_that_cannot_be_hashed_is_followed():
    code = compile("1 / 0", "made by Dynamo", "exec")
    with pytest.raises(ZeroDivisionError) as raised:
        exec(code.replace(co_consts=(*code.co_consts, {})))
    (follower := Follower()).note_error(raised.value)
    assert follower.footprint.raised == []
