import pytest
import torch

from fuzzer import AddmmActivation
from fuzzer.model.case import Data, Input, Layout
from fuzzer.model.events import Rewrite
from fuzzer.model.passes import ADDMM_ACTIVATION, CustomPass
from fuzzer.model.routes import Route
from fuzzer.model.vocabulary import FLOATS, HALVES
from fuzzer.runner.runner import Runner
from oracles import Status

GPU = pytest.param("cuda", marks=pytest.mark.gpu)
DEVICES = ["cpu", "fake-cuda", GPU]
ADDMM = "torch.addmm(b, x, w)"
NAN_BIAS = Input("b", Layout((24,)), data=Data(poison="nan"))
UNGUARDED = """
from unittest import mock
from fuzzer.torch_internals import addmm_activation

def unguarded(graph):
    with mock.patch.object(addmm_activation, "_reaches_epilogue", lambda affine: True):
        addmm_activation.AddmmActivation()(graph)
"""


@pytest.fixture
def fusions(runner, program):
    """How many fused calls the pass makes of a program, which must agree with eager either way."""

    def count(text, shapes=None, route=Route.AOT, **settings):
        case = program(text, shapes, extra_passes=(ADDMM_ACTIVATION,), **settings)
        only = Rewrite(ADDMM_ACTIVATION)
        outcome = runner.probe(case, route, only=frozenset({only}), watch=only, screening=True)
        assert outcome.status is Status.PASSED, outcome.failure
        return outcome.watched.after.count("aten._addmm_activation") if outcome.watched else 0

    return count


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "affine",
    [
        ADDMM,
        "torch.addmm(y, x, w, alpha=-2, beta=0.5)",
        "torch.addmm(b, x, w, beta=0)",
        "torch.add(torch.mm(x, w), b)",
        "torch.add(b, torch.mm(x, w))",
        "torch.add(torch.mm(x, w), b, alpha=3)",
        "torch.add(b, torch.mm(x, w), alpha=3)",
        "F.linear(x3, wt, b)",
        "torch.add(torch.matmul(x3, w), b)",
    ],
)
def test_every_form_is_fused(fusions, affine, device):
    assert fusions(f"torch.relu({affine})", dtype="float16", device=device) == 1


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", FLOATS)
def test_gelu_is_fused_only_where_the_kernel_computes_that_form_to_the_dtypes_precision(fusions, dtype, device):
    fused = [
        form
        for form in ("none", "tanh")
        if fusions(f"F.gelu(F.linear(x3, wt, b), approximate={form!r})", dtype=dtype, device=device)
    ]
    assert fused == (["none"] if device == "cpu" else ["tanh"] if dtype in HALVES else [])


@pytest.mark.parametrize("device", ["fake-cuda", GPU])
@pytest.mark.parametrize(
    ("affine", "shapes", "settings", "expected"),
    [
        ("F.linear(x, wt, b)", {}, {}, 1),
        ("F.linear(x, wt, b)", {}, {"tf32": True}, 0),
        (ADDMM, {}, {}, 0),
        (ADDMM, {"x": (6, 17), "w": (17, 24)}, {"dtype": "float64"}, 1),
        (ADDMM, {"x": (6, 17), "w": (17, 24)}, {"dtype": "bfloat16"}, 0),
        (ADDMM, {"x": Input("x", Layout((6, 32), offset=1), "bfloat16")}, {"dtype": "bfloat16"}, 0),
        (ADDMM, {"x": Input("x", Layout((6, 32), (1, 6)), "bfloat16")}, {"dtype": "bfloat16"}, 0),
    ],
)
def test_on_cuda_relu_is_fused_only_where_the_kernel_keeps_nan(fusions, affine, shapes, settings, expected, device):
    assert fusions(f"torch.relu({affine})", shapes, device=device, **settings) == expected


@pytest.mark.gpu
@pytest.mark.parametrize("route", [Route.DYNAMO, Route.COMPILE])
def test_nan_is_kept_when_a_later_call_has_a_misaligned_weight(runner, program, route):
    shapes = {"x": (8, 8), "w": (8, 8), "b": Input("b", Layout((8,)), "float16", Data(poison="nan"))}
    settings = {
        "device": "cuda",
        "extra_passes": ("addmm_activation",),
        "later_calls": ({"w": Layout((8, 8), offset=2)},),
    }
    outcome = runner.probe(program(f"torch.relu({ADDMM})", shapes, "float16", **settings), route)
    assert (outcome.status, Rewrite("addmm_activation") in outcome.fired) == (Status.PASSED, True)


def test_without_strict_it_fuses_there_too(runner, program, tmp_path):
    (path := tmp_path / "lax.py").write_text("import fuzzer\nlax = fuzzer.AddmmActivation(strict=False)\n")
    runner = Runner.open(runner.executor, (CustomPass.parse(f"{path}:lax"),))
    for text in (f"torch.relu({ADDMM})", f"F.gelu({ADDMM}, approximate='tanh')"):
        outcome = runner.probe(program(text, device="fake-cuda", extra_passes=("lax",)), Route.AOT)
        assert (outcome.status, Rewrite("lax") in outcome.fired) == (Status.PASSED, True)
    assert AddmmActivation().uuid() != AddmmActivation(strict=False).uuid()


def test_training_fuses_relu_but_not_gelu(fusions):
    assert fusions(f"torch.mm(torch.relu({ADDMM}), v)", training=True) == 1
    assert fusions(f"torch.mm(F.gelu({ADDMM}), v)", training=True) == 0


def test_layers_in_a_row_are_all_fused(fusions):
    assert fusions("torch.relu(torch.add(torch.matmul(F.gelu(F.linear(x3, wt, b)), v), c))", {"c": (5,)}) == 2


def test_dynamic_shapes_are_fused(fusions):
    later = ({"x3": Layout((5, 7, 32))},)
    assert fusions("torch.relu(F.linear(x3, wt, b))", route=Route.DYNAMO, dynamic=True, later_calls=later) == 1


@pytest.mark.parametrize(
    ("text", "shapes"),
    [
        (f"torch.relu(h := {ADDMM}), h", {}),
        ("torch.relu(torch.add(h := torch.mm(x, w), b)), h", {}),
        ("torch.relu(torch.add(h := torch.mm(x, w), h))", {}),
        (f"torch.relu({ADDMM})", {"x": (6, 0), "w": (0, 24)}),
        ("torch.relu(torch.add(torch.mm(x, w), 2))", {}),
        ("torch.relu(torch.add(torch.mm(x, w), b))", {"b": (2, 6, 24)}),
        ("torch.relu(torch.add(torch.mm(x, w), b))", {"b": Input("b", Layout((24,)), "float64")}),
        ("torch.relu(torch.add(torch.mm(x, w), b, alpha=0))", {"b": NAN_BIAS}),
        ("torch.relu(torch.add(torch.matmul(x3, w), b))", {"b": (3, 24)}),
        ("torch.relu(torch.add(y, torch.mm(x, w)))", {"y": Input("y", Layout((6, 24), (1, 6)))}),
    ],
    ids=[
        "sum is returned", "product is returned", "product is its own bias", "no inner size", "number as bias",
        "bias widens the result", "bias of another dtype", "zero times NaN", "bias across a folded dimension",
        "transposed result",
    ],
)  # fmt: skip
def test_what_the_operator_cannot_express_is_left_alone(fusions, text, shapes):
    assert fusions(text, shapes) == 0


@pytest.mark.parametrize("device", ["fake-cuda", GPU])
@pytest.mark.parametrize(
    "affine",
    ["torch.addmm(b, x, w, alpha=0)", "torch.addmm(b, x, w, alpha=1e-60)", "torch.add(b, torch.mm(x, w), alpha=1e-60)"],
)
def test_a_product_that_is_scaled_to_nothing_is_left_alone(fusions, affine, device):
    shapes = {"x": (1, 4), "w": (4, 4), "b": (1, 4)}
    assert fusions(f"F.gelu({affine}, approximate='tanh')", shapes, dtype="float16", device=device) == 0


@pytest.mark.parametrize(
    ("rows", "inner", "alpha", "status"), [(1, 4, 0, "failed"), (2, 0, 1, "failed"), (2, 4, 0, "passed")]
)
def test_fake_cuda_has_the_short_cuts_that_the_pass_avoids(runner, program, tmp_path, rows, inner, alpha, status):
    (path := tmp_path / "unguarded.py").write_text(UNGUARDED)
    runner = Runner.open(runner.executor, (CustomPass.parse(f"{path}:unguarded"),))
    shapes = {"x": (rows, inner), "w": (inner, 24), "b": (1, 24)}
    case = program(
        f"torch.relu(torch.addmm(b, x, w, alpha={alpha}))",
        shapes,
        "float64",
        device="fake-cuda",
        extra_passes=("unguarded",),
    )
    assert runner.probe(case, Route.AOT).status == status


def test_only_consumers_that_are_all_pointwise_prevent_it(fusions):
    assert fusions(f"torch.mul(torch.relu({ADDMM}), y)") == 0
    assert fusions(f"torch.sin(Tensor.transpose(torch.relu({ADDMM}), 0, 1))") == 0
    assert fusions(f"torch.mul(h := torch.relu({ADDMM}), y), torch.mm(h, v)") == 1


@pytest.mark.parametrize("device", ["cpu", GPU])
def test_it_can_be_switched_on_in_torch_compile(device):
    def layer(x, weight, bias):
        return torch.nn.functional.linear(x, weight, bias).relu()

    # Eight rows, since torch may pad six if its timing of them says so.
    inputs = [torch.randn(shape, device=device) for shape in ((2, 4, 32), (24, 32), (24,))]
    compiled = torch.compile(layer, options={"post_grad_custom_pre_pass": AddmmActivation()})
    torch.testing.assert_close(compiled(*inputs), layer(*inputs))
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        compiled(*inputs)
    assert "aten::_addmm_activation" in {event.name for event in profile.events()}
