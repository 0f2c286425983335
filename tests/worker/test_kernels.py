"""What exists only in generated code: guard bytes, the scheduler's fusions, templates and CUDA graphs."""

import dataclasses
from pathlib import Path

import pytest
from msgspec.structs import replace
from torch._inductor import scheduler

from fuzzer.model import files
from fuzzer.model.case import Data, Fill, Layout
from fuzzer.model.passes import (
    HORIZONTAL_FUSION,
    KERNEL_PASSES,
    TEMPLATE,
    TEMPLATE_EPILOGUE,
    VERTICAL_FUSION,
    CustomPass,
    PassForm,
    Stage,
)
from fuzzer.model.requests import RunRepro
from fuzzer.model.routes import Route
from fuzzer.model.vocabulary import TEMPLATE_CONFIGS
from fuzzer.report.repro import repro_script
from fuzzer.torch_internals.running import program
from fuzzer.triage.attribution import attribute
from fuzzer.triage.causes import cause_of
from fuzzer.triage.faults import Failing
from fuzzer.triage.reduction import identify
from oracles import Kind, Status
from tests.cases import call, case_of, relu_of_addmm, tensor, with_planted

PASSES = Path(__file__).with_name("planted_kernels.py")
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
ZERO = tensor("i", 1, dtype="int64", data=Data(Fill.INDEX, 1.0))


def fired(outcome):
    return {rewrite.name for rewrite in outcome.fired} & KERNEL_PASSES


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("name", "kind"), [("reads_outside", Kind.VALUES), ("writes_outside", Kind.MUTATION)])
def test_a_step_outside_an_input_shows_and_its_repro_shows_it_too(runner, device, name, kind):
    custom = CustomPass.from_file(PASSES, name, Stage.POST_GRAD_POST)
    runner = dataclasses.replace(runner, custom=(custom,), catalog=runner.catalog.with_extra([custom]))
    nodes = [call("y", "torch.relu", "x"), call("j", "torch.neg", "i")]
    case = case_of([tensor("x", 5), ZERO], nodes, ["y", "j"], device=device, extra_passes=(name,))
    failure = runner.probe(case, Route.COMPILE, validates=False).failure
    assert (failure.kind, failure.guarded) == (kind, True)
    script = repro_script(case, failure, "title", [PassForm(custom)])
    assert runner.executor.run(RunRepro(script, files.dumps(case))) == 1


def test_a_fault_that_needs_no_guard_bytes_gets_none_in_its_repro(runner):
    case = case_of([tensor("x", 5)], [call("y", "torch.relu", "x")], extra_passes=("relu_as_abs",))
    failure = with_planted(runner, "relu_as_abs").probe(case, Route.COMPILE).failure
    assert (failure.kind, failure.guarded) == (Kind.VALUES, False)


def test_guard_bytes_change_neither_data_nor_layout_nor_alignment():
    case, guards = case_of([tensor("x", 3, 4, strides=(1, 5), offset=3)], [call("y", "torch.neg", "x")]), []
    (plain,), (guarded,) = program.input_maker(case)(), program.input_maker(case, 0, guards)()
    assert guarded.equal(plain)
    assert program.layout_of(guarded) == program.layout_of(plain) == Layout((3, 4), (1, 5), 3)
    assert guarded.data_ptr() % 64 == plain.data_ptr() % 64
    assert guards[0].data_ptr() + guards[0].nbytes == guarded.untyped_storage().data_ptr()


def test_a_wrong_fusion_of_kernels_is_named_as_a_pass(here, monkeypatch):
    """The planted scheduler puts a reader into one loop with the writer of other elements."""
    nodes = [call("y", "torch.sin", "x"), call("f", "torch.flip", "y", [0]), call("u", "Tensor.copy_", "x", "f")]
    case = case_of([tensor("x", 64)], nodes)
    assert here.probe(case, Route.COMPILE).status is Status.PASSED
    monkeypatch.setattr(scheduler.Scheduler, "can_fuse_vertical", lambda *_, **__: True)
    found = attribute(here, Failing(case, here.probe(case, Route.COMPILE), Route.COMPILE))
    assert identify(found).pass_name == VERTICAL_FUSION
    assert cause_of(here, found).source.file.endswith("scheduler.py")


@pytest.mark.parametrize("device", DEVICES)
def test_siblings_fuse_unless_that_is_switched_off(runner, device):
    nodes = [call("y", "torch.sin", "x"), call("z", "torch.cos", "x")]
    case = case_of([tensor("x", 64)], nodes, ["y", "z"], device=device)
    assert fired(runner.probe(case, Route.COMPILE)) == {HORIZONTAL_FUSION}
    assert not fired(runner.probe(case, Route.COMPILE, only=frozenset()))


@pytest.mark.gpu
def test_a_template_and_its_epilogue_are_seen_and_can_be_switched_off(runner):
    config = {"max_autotune_gemm": True, "max_autotune_gemm_backends": "TRITON", TEMPLATE_CONFIGS: 1}
    case = replace(relu_of_addmm(), device="cuda", config=config | {"benchmark_epilogue_fusion": False})
    outcome, without = runner.probe(case, Route.COMPILE), runner.probe(case, Route.COMPILE, only=frozenset())
    assert fired(outcome) == {TEMPLATE, TEMPLATE_EPILOGUE}
    assert (outcome.status, without.status, fired(without)) == (Status.PASSED, Status.PASSED, set())


@pytest.mark.gpu
def test_cuda_graphs_raise_no_alarm_and_hide_no_fault(runner):
    calls = ({}, {"x": Layout((4, 8), offset=16)})
    case = replace(relu_of_addmm(training=True), device="cuda", config={"triton.cudagraphs": True}, later_calls=calls)
    assert runner.probe(case, Route.COMPILE).status is Status.PASSED
    assert (
        with_planted(runner, "relu_as_abs").probe(replace(case, extra_passes=("relu_as_abs",)), Route.COMPILE).failure
    )


def test_an_index_out_of_range_is_kept_from_a_gpu():
    def lookup(below, device):
        index = tensor("i", 50, dtype="int64", data=Data(Fill.INDEX, below))
        return case_of([tensor("x", 3), index], [call("y", "torch.index_select", "x", 0, "i")], device=device)

    assert program.would_trip_a_gpu(lookup(9.0, "cuda"))
    assert not program.would_trip_a_gpu(lookup(3.0, "cuda"))
    assert not program.would_trip_a_gpu(lookup(9.0, "cpu"))
