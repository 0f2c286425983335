"""The systems under test are really reached: these tests look at the kernels that a judged case calls."""

import pytest
import torch
from msgspec.structs import replace
from torch.utils._python_dispatch import TorchDispatchMode

from fuzzer.model.case import Input, Layout
from fuzzer.model.requests import Probe
from fuzzer.model.routes import Route, least_route
from fuzzer.sources.generator import Generator, Selection
from fuzzer.torch_internals.hooking.recording import Recording
from fuzzer.torch_internals.running import routes
from fuzzer.torch_internals.running.program import function_of, input_maker
from oracles import Status

GPU = pytest.param("cuda", marks=pytest.mark.gpu)
UNFUSE = "unfuse_bias_add_to_pointwise"


class Products(TorchDispatchMode):
    """Notes each matrix product that runs, and how many bytes each operand lies past a 16-byte boundary."""

    def __init__(self):
        super().__init__()
        self.names, self.misalignments = [], []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if (name := func.overloadpacket.__name__) in ("mm", "addmm", "bmm", "baddbmm"):
            self.names.append(name)
            self.misalignments.append([operand.data_ptr() % 16 for operand in args])
        return func(*args, **(kwargs or {}))


def products_of(case):
    """Those of eager, and those of the graph that the passes leave."""
    eager, make_inputs, seen = function_of(case), input_maker(case), (Products(), Products())
    with routes.compiler(Probe(case, Route.AOT), eager, Recording()) as compiled:
        compiled(*make_inputs())
        for function, products in zip((eager, compiled), seen, strict=True):
            inputs = make_inputs()
            with products:
                function(*inputs)
    return seen


def unfuses(runner, case, route=Route.AOT):
    return UNFUSE in {rewrite.name for rewrite in runner.probe(case, route).fired}


@pytest.mark.parametrize("device", ["cpu", GPU])
def test_a_hundred_linears_become_twenty_bmm(runner, program, device):
    shapes = {f"{name}{i}": shape for i in range(100) for name, shape in (("x", (4, 8)), ("w", (6, 8)))}
    config = {"post_grad_fusion_options": {"batch_linear_post_grad": {"max_fuse_set_size": 5}}}
    case = program(", ".join(f"F.linear(x{i}, w{i})" for i in range(100)), shapes, device=device, config=config)
    eager, compiled = products_of(case)
    assert (eager.names, compiled.names) == (["mm"] * 100, ["bmm"] * 20)
    assert runner.probe(case, Route.AOT).status is Status.PASSED


@pytest.mark.parametrize("device", ["cpu", GPU])
def test_only_a_contiguous_3d_linear_is_one_addmm_and_both_are_judged(runner, program, device):
    folded = program("F.linear(x3, wt, b)", device=device)
    strided = program("F.linear(x3, wt, b)", {"x3": Input("x3", Layout((2, 3, 32), (32, 64, 1)))}, device=device)
    assert [products.names for products in products_of(folded)] == [["addmm"], ["addmm"]]
    assert all(products.names in (["mm"], ["bmm"]) for products in products_of(strided))
    assert [runner.probe(case, Route.AOT).status for case in (folded, strided)] == [Status.PASSED] * 2


def test_the_linear3d_family_makes_both_kinds(runner):
    generator = Generator(runner.catalog, Selection(dtypes=("float32",), families=("linear3d",)))
    paths = set()
    for case in (generator.case(0, number)[0] for number in range(80)):
        if sum(node.op == "F.linear" for node in case.nodes) == 1 and len(case.inputs) == 3:
            with Products() as products:
                function_of(case)(*input_maker(case)())
            paths |= {tuple(products.names)} if len(case.inputs[0].layout.shape) == 3 else set()
    assert ("addmm",) in paths
    assert paths & {("mm",), ("bmm",)}


@pytest.mark.parametrize(
    ("device", "route"), [("fake-cuda", Route.AOT), pytest.param("cuda", Route.COMPILE, marks=GPU.marks)]
)
@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("torch.sin(torch.addmm(b, x, w))", True),
        ("torch.sin(F.linear(x3, wt, b))", True),
        ("torch.sin(h := torch.addmm(b, x, w)), torch.mul(h, y)", True),
        ("torch.addmm(b, x, w)", False),
        ("torch.sin(h := torch.addmm(b, x, w)), h", False),
        ("torch.sin(h := torch.addmm(b, x, w)), torch.mm(h, v)", False),
    ],
)
def test_addmm_is_unfused_on_a_gpu_if_every_consumer_is_pointwise(runner, program, text, expected, device, route):
    assert unfuses(runner, program(text, device=device), route) == expected
    assert not unfuses(runner, program(text))


@pytest.mark.gpu
def test_generated_cases_are_unfused_alike_on_a_pretended_gpu_and_a_real_one(runner):
    generator = Generator(runner.catalog, Selection(devices=("fake-cuda",), passes=(UNFUSE,)))
    cases = [generator.case(0, number)[0] for number in range(40)]
    pretended, real = (
        {
            i
            for i, case in enumerate(cases)
            if unfuses(runner, replace(case, device=device), max(least_route(case), Route.AOT))
        }
        for device in ("fake-cuda", "cuda")
    )
    assert pretended == real
    assert 0 < len(real) < len(cases)


@pytest.mark.parametrize("device", ["cpu", GPU])
def test_operands_of_mixed_alignment_reach_the_kernel_as_they_are(runner, program, device):
    layouts = {"b": Layout((24,), offset=1), "x3": Layout((2, 3, 32), offset=4), "wt": Layout((24, 32))}
    inputs = {name: Input(name, layout, "float16") for name, layout in layouts.items()}
    case = program("F.linear(x3, wt, b)", inputs, device=device)
    assert [products.misalignments for products in products_of(case)] == [[[2, 8, 0]]] * 2
    assert runner.probe(case, Route.AOT).status is Status.PASSED


@pytest.mark.parametrize("device", ["cpu", GPU])
def test_an_input_that_loses_its_alignment_is_copied_on_a_gpu_as_inductor_does(runner, program, device):
    case = program("Tensor.add_(x, 1), torch.mm(x, w)", device=device, later_calls=({"x": Layout((6, 32), offset=1)},))
    with routes.compiler(Probe(case, Route.DYNAMO), function_of(case), Recording()) as compiled:
        compiled(*input_maker(case)())
        inputs = input_maker(case, 1)()
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            compiled(*inputs)
    assert inputs[0].data_ptr() % 16 == 4
    assert ("aten::clone" in {event.name for event in profile.events()}) == (device == "cuda")
    assert runner.probe(case, Route.DYNAMO).status is Status.PASSED


def test_the_misaligned_family_mixes_alignments_within_one_product(runner):
    generator = Generator(runner.catalog, Selection(dtypes=("float16",), families=("misaligned",)))
    with Products() as products:
        for case in (generator.case(0, number)[0] for number in range(30)):
            if runner.describe(case):
                function_of(case)(*input_maker(case)())
    assert sum(len(set(offsets)) > 1 for offsets in products.misalignments) > len(products.names) / 2
    assert any(0 in offsets and 2 in offsets for offsets in products.misalignments)
