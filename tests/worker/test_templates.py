"""Kernels that are not made of loops alone: templates for C++, flex attention, users' own, and the C++ wrapper."""

import importlib.util

import pytest
from msgspec.structs import replace
from torch._inductor.fx_passes import freezing_patterns
from torch._inductor.kernel import mm

from fuzzer.model import files, traits
from fuzzer.model.case import Node, Ref
from fuzzer.model.events import Rewrite
from fuzzer.model.outcomes import Failure
from fuzzer.model.own_operators import spelled
from fuzzer.model.passes import TEMPLATE, TEMPLATE_EPILOGUE, CustomPass, PassForm, Stage
from fuzzer.model.requests import RunRepro
from fuzzer.model.routes import Route
from fuzzer.model.vocabulary import FAKE_CUDA
from fuzzer.report.repro import repro_script
from fuzzer.sources.generator import Generator, Selection
from fuzzer.sources.kernel_settings import for_compiling
from fuzzer.torch_internals.finding import registry
from fuzzer.torch_internals.hooking.recording import Recording
from fuzzer.triage.attribution import attribute
from fuzzer.triage.faults import Failing
from oracles import Kind, Status
from tests.cases import PLANTED, call, case_of, relu_of_addmm, tensor, with_planted

NEEDS_TRITON = pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="no Triton")
INTERPRETED = pytest.param(FAKE_CUDA, marks=NEEDS_TRITON)
GPUS = [INTERPRETED, pytest.param("cuda", marks=pytest.mark.gpu)]


def drawn(runner, device, aim, is_wanted):
    generator = Generator(runner.catalog, Selection((device,), ("float32",), ("kernels",), (aim,)))
    cases = filter(is_wanted, (generator.case(0, index).case for index in range(500)))
    return for_compiling(
        min(cases, key=lambda case: sum(s.layout.extent for s in case.inputs)), runner.catalog.settings
    )


def with_relu_after(case):
    """The planted pass then has something to get wrong."""
    node = Node("last", "torch.relu", (case.outputs[0],))
    return replace(case, nodes=(*case.nodes, node), outputs=(Ref("last"),), extra_passes=("relu_as_abs",))


def assert_repro_fails(runner, case):
    form = PassForm(CustomPass.from_file(PLANTED, "relu_as_abs", Stage.POST_GRAD_PRE))
    script = repro_script(case, Failure(Kind.VALUES, ""), "title", [form])
    assert runner.executor.run(RunRepro(script, files.dumps(case)), fresh=True) == 1


@pytest.mark.parametrize("device", GPUS)
def test_a_users_triton_kernels_run_as_a_part_of_the_generated_code(runner, device):
    nodes = [
        Node("t", spelled("triton_twice"), (Ref("y"),)),
        call("v", "Tensor.select", "x", 1, 2),
        Node("u", spelled("triton_add_into"), (Ref("v"), Ref("t")), writes=(0,)),
        call("z", "torch.sin", "x"),
    ]
    case = case_of([tensor("x", 300, 3), tensor("y", 300)], nodes, device=device)
    outcome = runner.probe(case, Route.COMPILE, keeps_code=True)
    assert outcome.status is Status.PASSED, outcome.detail
    assert all(f"def {name}_kernel" in outcome.code[0] for name in ("twice", "add_into"))
    assert runner.probe(replace(case, device="cpu"), Route.COMPILE).status is Status.INVALID
    if device == "cuda":
        assert_repro_fails(runner, with_relu_after(case))


@pytest.mark.parametrize("device", [INTERPRETED])
def test_the_passes_over_a_users_kernel_wait_for_the_compile_level_without_a_gpu(runner, device):
    generator = Generator(runner.catalog, Selection((device,), passes=("reinplace_inplaceable_ops",)))
    cases = (generator.case(0, index).case for index in range(300))
    case = next(case for case in cases if any("triton" in node.op for node in case.nodes))
    outcome = runner.probe(case, Route.AOT)
    assert (outcome.status, outcome.deferred) == (Status.INCONCLUSIVE, outcome.fired)
    assert outcome.fired


@pytest.mark.parametrize("device", GPUS)
def test_flex_attention_with_a_mask_is_judged_from_its_template(runner, device):
    case = drawn(runner, device, TEMPLATE, lambda case: any("block_mask" in node.kwargs for node in case.nodes))
    outcome = runner.probe(files.checked(case), Route.COMPILE)
    assert (outcome.status, Rewrite(TEMPLATE) in outcome.fired) == (Status.PASSED, True), outcome.detail
    assert runner.probe(traits.in_one_dtype(case, "float64"), Route.COMPILE).status is Status.INVALID
    wrong = with_planted(runner, "relu_as_abs").probe(with_relu_after(case), Route.COMPILE, validates=False)
    assert wrong.failure.kind is Kind.VALUES
    if device == "cuda":
        assert_repro_fails(runner, with_relu_after(case))


def test_a_template_for_cpp_and_its_epilogue_are_seen_and_can_be_switched_off(runner):
    case = drawn(runner, "cpu", TEMPLATE_EPILOGUE, lambda case: any(node.op == "torch.sin" for node in case.nodes))
    fired, without = (
        {rewrite.name for rewrite in runner.rehearse(case, False, without=frozenset(off)).fired}
        for off in ((), [Rewrite(TEMPLATE)])
    )
    assert (TEMPLATE in fired, TEMPLATE in without) == (True, False)
    assert runner.probe(case, Route.COMPILE).status is Status.PASSED


def test_a_template_that_raises_is_blamed_and_not_called_flaky(runner, here, monkeypatch):
    case = drawn(runner, "cpu", TEMPLATE_EPILOGUE, lambda case: any(node.op == "F.linear" for node in case.nodes))
    monkeypatch.setattr(mm.CppGemmTemplate, "add_choices", lambda *_, **__: {}["planted"])
    found = attribute(here, Failing(case, here.probe(case, Route.COMPILE, validates=False), Route.COMPILE))
    assert found.culprit == Rewrite(TEMPLATE)


@pytest.mark.parametrize(
    ("device", "aim"), [pytest.param(FAKE_CUDA, "vertical_fusion", marks=NEEDS_TRITON), ("cpu", TEMPLATE)]
)
def test_no_case_is_altered_by_chance(runner, device, aim):
    """A review that sees one altered trusts that its change was tried."""
    case = drawn(runner, device, aim, lambda case: "triton_add" in str(case.nodes) or case.config.get("freezing"))
    assert runner.rehearse(case, False).digest == runner.rehearse(case, False).digest


def test_a_pragma_is_a_part_of_the_code_and_a_comment_is_not():
    def digest(code):
        return Recording(code=[code]).digest()

    assert digest("  #pragma omp atomic\nx += 1") != digest("  #pragma omp simd\nx += 1")
    assert digest("# one\nweight = None  # 7f01") == digest("# two\nweight = None  # 7f02")
    assert digest("// weight 7f01\nx = y // 2") == digest("// weight 7f02\nx = y // 2") != digest("x = y // 3")


def test_a_cpp_wrapper_is_rehearsed_without_being_built(runner):
    outcome = runner.rehearse(replace(relu_of_addmm(), config={"cpp_wrapper": True}), False, keeps_code=True)
    assert (outcome.status, "CppWrapperCodeCache" in outcome.code[0]) == (Status.PASSED, True)


def test_a_pass_that_leaves_a_lowering_in_the_graph_waits_for_the_compile_level(runner):
    generator = Generator(runner.catalog, Selection(passes=("grouped_gemm_pass",)))
    outcome = runner.probe(generator.case(0, 0).case, Route.DYNAMO)
    assert Rewrite("grouped_gemm_pass") in set(outcome.deferred) - set(outcome.fired)


def test_every_pattern_of_freezing_can_be_aimed_at(runner):
    registry.load_patterns()
    lists = ((matcher, entries) for matcher in freezing_patterns.pass_patterns for entries in matcher.patterns.values())
    names = {registry.rewrite_of(entry, matcher).name for matcher, entries in lists for entry in entries}
    assert names <= runner.catalog.targets.keys()
