"""`fake-cuda` at the compile level: Triton's kernels under its interpreter."""

import subprocess
import sys

import pytest

pytest.importorskip("triton")

from msgspec.structs import replace
from torch._inductor.codegen.triton import TritonKernel

from fuzzer.model import files
from fuzzer.model.case import Const, Data, Fill, Ref
from fuzzer.model.routes import Route
from fuzzer.model.vocabulary import FAKE_CUDA, TEMPLATE_CONFIGS
from fuzzer.report.repro import repro_script
from oracles import Kind, Status
from tests.cases import call, case_of, relu_of_addmm, tensor
from tests.worker.planted_codegen import EDITS, editing

SINE = case_of([tensor("x", 40)], [call("y", "torch.sin", "x")], device=FAKE_CUDA)
PLANTING = "from tests.worker.planted_codegen import plant; plant({!r})\n"


@pytest.fixture
def plant(monkeypatch):
    return lambda *edit: monkeypatch.setattr(TritonKernel, "codegen_kernel", editing(*edit))


def interpreted(runner, inputs, nodes, **fields):
    return runner.probe(case_of(inputs, nodes, device=FAKE_CUDA, **fields), Route.COMPILE, keeps_code=True)


def test_a_constant_that_a_decomposition_converts_is_on_the_same_device(runner):
    nodes = [call("c", "torch.tensor", 2, device=Const("device")), call("y", "torch.fmin", "x", "c")]
    assert interpreted(runner, [tensor("x", 5)], nodes).status is Status.PASSED


@pytest.mark.parametrize("dtype", ["float64", "bfloat16", "float16"])
def test_right_kernels_pass_in_each_precision(runner, dtype):
    nodes = [
        call("a", "torch.mul", "x", 0.1),
        call("b", "torch.erfc", "a"),
        call("c", "torch.cumsum", "b", 1),
        call("y", "torch.softmax", "c", 0),
    ]
    outcome = interpreted(runner, [tensor("x", 9, 37, dtype=dtype, requires_grad=True)], nodes, training=True)
    assert outcome.status is Status.PASSED
    assert "triton.jit" in outcome.code[0]
    assert "cpp_fused" not in outcome.code[0]


@pytest.mark.parametrize(
    ("nodes", "config", "sign"),
    [
        ([call("y", "torch.cat", ["s", "w"], 1), call("z", "torch.neg", "y")], {}, "fused_abs_cat_neg"),
        ([call("y", "torch.sum", "s")], {"triton.cooperative_reductions": True}, "RSPLIT"),
        ([call("y", "torch.argmax", "s", 1)], {"triton.persistent_reductions": False}, "R0_BLOCK):"),
        ([call("b", "Tensor.to", "s", Const("uint8")), call("y", "torch.bitwise_not", "b")], {}, "~"),
    ],
)
def test_the_branches_for_a_gpu_are_taken(runner, nodes, config, sign):
    nodes = [call("s", "torch.abs", "x"), *nodes]
    outcome = interpreted(runner, [tensor("x", 8, 8200), tensor("w", 8, 3)], nodes, config=config)
    assert outcome.status is Status.PASSED
    assert sign in outcome.code[0]


def test_a_template_runs_with_its_epilogue(runner):
    config = {"max_autotune_gemm": True, "max_autotune_gemm_backends": "TRITON", TEMPLATE_CONFIGS: 1}
    outcome = runner.probe(replace(relu_of_addmm(), device=FAKE_CUDA, config=config), Route.COMPILE, keeps_code=True)
    assert outcome.status is Status.PASSED
    assert "tl.dot" in outcome.code[0]


def test_sums_in_any_order_of_the_blocks_are_no_race(runner):
    inputs = [tensor("x", 4, 8), tensor("i", 300, dtype="int64", data=Data(Fill.INDEX, 4.0)), tensor("s", 300, 8)]
    outcome = interpreted(runner, inputs, [call("y", "torch.index_add", "x", 0, "i", "s")])
    assert outcome.status is Status.PASSED
    assert "atomic_add" in outcome.code[0]


@pytest.mark.parametrize("name", EDITS)
def test_each_kind_is_named_with_its_kernel_line_and_buffer(here, plant, name):
    plant(*EDITS[name])
    failure = here.probe(SINE, Route.COMPILE).failure
    assert failure.kind is Kind(name)
    place = failure.in_kernel.place
    assert place.kernel.startswith("triton_poi_fused_sin")
    assert place.buffer.startswith("arg" if name == "out-of-bounds" else "buf0")
    assert ("tl.load" if name == "out-of-bounds" else "tl.store") in place.text
    assert str(place) in failure.detail
    compile(repro_script(SINE, failure, "title"), "repro.py", "exec")


@pytest.mark.gpu
@pytest.mark.parametrize("name", EDITS)
def test_the_repro_of_each_kind_fails_on_a_gpu_only_while_the_fault_is_there(here, plant, tmp_path, name):
    plant(*EDITS[name])
    script = repro_script(SINE, here.probe(SINE, Route.COMPILE).failure, "title")
    for planting, status in ((PLANTING.format(name), 1), ("", 0)):
        (path := tmp_path / "repro.py").write_text(planting + script)
        result = subprocess.run([sys.executable, path], capture_output=True, text=True)
        assert result.returncode == status, result.stderr


def test_a_plainly_wrong_kernel_is_wrong_values(here, plant):
    plant(r"\.sin\(", ".cos(")
    failure = here.probe(SINE, Route.COMPILE).failure
    assert (failure.kind, failure.in_kernel) == (Kind.VALUES, None)


def test_integer_arguments_have_the_width_of_the_signature(here, plant):
    """In 32 bits, the product would wrap around to zero."""
    plant(r"(tl\.store\(.*, )(tmp\d+), xmask\)", r"\1tl.where(ks0 * 65536 * 65536 > 0, \2, 0.0), xmask)")
    nodes = [call("t", "torch.flip", "x", [0]), call("y", "torch.sin", "t")]
    outcome = interpreted(here, [tensor("x", 40)], nodes, dynamic=True)
    assert "ks0 * 65536" in outcome.code[0]
    assert outcome.status is Status.PASSED


def test_a_gap_is_named_and_is_neither_a_pass_nor_a_finding(here, plant):
    plant(r"\w+\.sin\((\w+)\)", r"libdevice.sinpi(\1)")
    outcome = here.probe(SINE, Route.COMPILE)
    assert (outcome.status, outcome.gap) == (Status.INCONCLUSIVE, "libdevice's sinpif")


def test_a_kernel_that_triton_cannot_compile_is_a_crash_and_no_gap(here, plant):
    plant(r"\.sin\((\w+)\)", r".sin(undefined)")
    assert here.probe(SINE, Route.COMPILE).failure.kind is Kind.CRASH


@pytest.mark.parametrize("name", EDITS)
def test_a_campaign_catches_each_kind(fusefuzz, tmp_path, monkeypatch, name):
    (tmp_path / "site").mkdir()
    in_workers = f"import sys\nif 'fuzzer.worker.zygote' in sys.orig_argv: {PLANTING.format(name)}"
    (tmp_path / "site/sitecustomize.py").write_text(in_workers)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"), prepend=":")
    (tmp_path / "sine.json").write_text(files.dumps(SINE))
    narrowed = ("--device", FAKE_CUDA, "--example", "sine.json", "--dtype", "float32", "--level", "compile")
    short = ("--cases", 12, "--max-findings", 1, "--seed", 1, "--workers", 1, "--no-minimize")
    result = fusefuzz("run", *narrowed, *short, "--out", "run")
    assert result.returncode == 1
    finding = next(finding for finding in result.summary["findings"] if finding["kind"] == name)
    assert finding["interpreted"]
    assert "seen under the interpreter" in result.stdout
    assert f"fusefuzz check run/{finding['dir']}" in result.stdout
    assert "under Triton's interpreter" in (tmp_path / "run" / finding["dir"] / "issue.md").read_text()


def test_without_triton_a_run_says_what_it_left_out(fusefuzz, tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.modules['triton'] = None")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    result = fusefuzz("run", "--device", FAKE_CUDA, "--cases", 2, "--workers", 1, "--no-minimize", "--out", "run")
    assert any("kernels were not tested: Triton is not installed" in text for text in result.summary["warnings"])


def test_attention_in_training_gets_a_verdict_without_a_cuda_context(runner):
    inputs = [tensor(name, 2, 2, 4, 8, requires_grad=True) for name in "qkv"]
    nodes = [
        call("t", "Tensor.transpose", "k", -2, -1),
        call("s", "torch.matmul", "q", "t"),
        call("m", "Tensor.mul", "s", 0.5),
        call("p", "Tensor.softmax", "m", dim=-1),
        call("y", "torch.matmul", "p", "v"),
    ]
    assert interpreted(runner, inputs, nodes, training=True).status is Status.PASSED


def test_statistics_that_differ_between_the_devices_hide_no_fault_beside_them(here, plant):
    nodes = [call("n", "torch.native_layer_norm", "x", [6], None, None, 1e-5), call("y", "torch.sin", "x")]
    case = case_of([tensor("x", 4, 6, dtype="bfloat16")], nodes, device=FAKE_CUDA)
    case = replace(case, outputs=(Ref("n", 1), Ref("y")))
    assert "statistics" in here.probe(case, Route.COMPILE, screening=True).gap
    plant(r"\.sin\(", ".cos(")
    outcome = here.probe(case, Route.COMPILE, screening=True)
    assert (outcome.failure.kind, outcome.variant.outputs) == (Kind.VALUES, (Ref("y"),))
