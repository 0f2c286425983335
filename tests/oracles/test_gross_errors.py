"""Each rule that widens a bound, or excuses an element, still refuses a gross error. What torch leaves open passes."""

import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from oracles import Kind, Status, compare
from tests.oracles.test_limits import as_if_large  # noqa: F401

ROWS = torch.arange(16) % 4


def on_a_boundary(x):
    """Multiples of 0.1, as readings are."""
    return (x.detach().abs() * 10).round() / 10


def behind_an_infinity(x, w):
    return x.masked_fill(torch.eye(16, dtype=torch.bool), math.inf).clamp(max=2).exp() * w


def half_written(x, w):
    out = torch.empty(32, 16, dtype=x.dtype)
    out[:16] = x @ w
    return out[:16]


# By the rule that each one brings into play.
PROGRAMS = {
    "a long sum": lambda x, w: x.repeat(1, 64) @ w.repeat(64, 1) / 64,
    "a whole quotient of inputs": lambda x, w: on_a_boundary(x) // torch.full_like(w, 0.1),
    "a whole quotient by a scalar": lambda x, w: torch.div(on_a_boundary(x), 0.1, rounding_mode="floor"),
    "a floor at its jump": lambda x, w: (x.round() * 3 / 3).floor(),
    "a conversion at its jump": lambda x, w: (x.round() * 3 / 3).long(),
    "a remainder": lambda x, w: x.round() % 1 + w.remainder(0.3),
    "a threshold at its jump": lambda x, w: F.threshold(x.round(), 1, -3),
    "a mask": lambda x, w: torch.where(x @ w > 0, x, w),
    "a bounded function": lambda x, w: (x * 20).tanh(),
    "a gate": lambda x, w: F.gelu(x * 3),
    "a softmax": lambda x, w: (x @ w).softmax(1),
    "attention": lambda x, w: F.scaled_dot_product_attention(x[None], w[None], w[None]),
    "a norm": lambda x, w: F.layer_norm(x + 4, (16,)),
    "resampling": lambda x, w: F.interpolate(x[None, None], scale_factor=1.5, mode="bilinear"),
    "a running sum": lambda x, w: x.cumsum(1),
    "a scattered sum": lambda x, w: w.index_add(0, ROWS, x),
    "a write without a sum": lambda x, w: w.index_put((torch.arange(16).flip(0),), x),
    "writes that meet": lambda x, w: w.index_put((ROWS,), x),
    "a pole": lambda x, w: 1 / (x @ w),
    "a value near overflow": lambda x, w: (x * 3000) @ w / 3000,
    "an infinity on the way": behind_an_infinity,
    "ties": lambda x, w: w.gather(1, x.round().topk(3).indices),
    "fresh memory": half_written,
    "a value that Python reads": lambda x, w: x * w.abs().mean().item(),
    "complex numbers": lambda x, w: torch.fft.fft(x.float()).abs(),
    "a kernel that no tape sees": lambda x, w: torch.from_numpy(x.detach().float().numpy() * 2) + w,
    "random numbers": lambda x, w: F.dropout(x @ w, 0.1),
}
ERRORS = {
    "shifted": lambda y: y + 4 * max(int(y.detach().float().nan_to_num(0, 0, 0).abs().median()), 1),
    "tripled": lambda y: y * 3,
    "negated": lambda y: -y,
    "not a number": lambda y: y * math.nan if y.is_floating_point() else y - 1000,
}


def inputs_of(dtype, seed, grad=False):
    def make():
        generator = torch.Generator().manual_seed(seed)
        return [torch.randn(16, 16, generator=generator).to(dtype).requires_grad_(grad) for _ in range(2)]

    return make


@pytest.mark.parametrize("program", PROGRAMS.values(), ids=PROGRAMS)
@settings(max_examples=5, deadline=None, derandomize=True)
@given(
    error=st.sampled_from(sorted(ERRORS)),
    dtype=st.sampled_from([torch.float32, torch.float16, torch.bfloat16]),
    seed=st.integers(0, 1000),
)
def test_no_rule_lets_a_gross_error_pass(program, error, dtype, seed):
    verdict = compare(program, lambda x, w: ERRORS[error](program(x, w)), inputs_of(dtype, seed))
    assert verdict.status is not Status.PASSED
    if dtype is torch.float32 and error == "shifted":
        assert verdict.kind is Kind.VALUES, verdict.detail


@pytest.mark.usefixtures("as_if_large")
@pytest.mark.parametrize("name", ["a long sum", "a whole quotient of inputs", "a floor at its jump", "a mask"])
def test_nor_in_a_large_program(name):
    program = PROGRAMS[name]
    assert compare(program, lambda x, w: program(x, w) + 4, inputs_of(torch.float32, 0)).kind is Kind.VALUES


def test_a_whole_quotient_of_inputs_has_one_right_value():
    def make():
        return [torch.tensor([0.25, 0.5, 1.0, 3.5]), torch.full((4,), 0.1)]

    assert compare(torch.floor_divide, lambda a, b: (a / b).floor(), make).kind is Kind.VALUES
    assert compare(lambda a, b: a * 3 // b, lambda a, b: (a * 3 / b).floor(), make).status is Status.PASSED


def test_an_integer_that_float64_cannot_hold_is_judged_exactly():
    verdict = compare(lambda x: x * 31, lambda x: x * 31 + 1, lambda: [torch.tensor([1 << 57])])
    assert (verdict.kind, verdict.outline) == (Kind.VALUES, "output 0 is wrong in 1 of 1 elements")


def test_gradients_are_judged_beside_an_infinity():
    def halved(x, w):
        return behind_an_infinity(x, (w + w.detach()) / 2)

    assert compare(behind_an_infinity, halved, inputs_of(torch.float32, 0, True), gradients=True).kind is Kind.GRADIENT


def test_a_small_error_in_every_element_shows_through_the_rounding_of_many_layers():
    def model(skipped=None, dtype=torch.bfloat16):
        def run(h, *weights):
            for layer, weight in enumerate(weights):
                h = h if layer == skipped else h.to(dtype) + h.to(dtype).tanh() @ weight.to(dtype)
            return h.bfloat16()

        return run

    def make():
        generator = torch.Generator().manual_seed(0)
        return [(torch.randn(32, 32, generator=generator) / (50 if i else 1)).bfloat16() for i in range(13)]

    assert compare(model(), model(dtype=torch.float32), make).status is Status.PASSED
    assert "median error" in compare(model(), model(skipped=5), make).detail


def tied():
    return [(torch.arange(64.0) % 2).view(2, 32)]


def by_sorting(x):
    return x.sort(descending=True, stable=True).indices[..., :3].contiguous()


def test_any_of_several_equal_elements_may_be_chosen_but_no_other_and_none_twice():
    def top(x):
        return x.topk(3).indices

    assert compare(top, by_sorting, tied).status is Status.PASSED
    assert compare(top, lambda x: by_sorting(x) + 20, tied).status is Status.PASSED
    assert compare(top, lambda x: by_sorting(x) + 1, tied).kind is Kind.VALUES
    assert compare(top, lambda x: by_sorting(x) * 0 + 21, tied).kind is Kind.VALUES
    assert compare(by_sorting, lambda x: by_sorting(x) + 20, tied).kind is Kind.VALUES
    assert compare(lambda x: x.argmax(1), lambda x: x.argmax(1) + 2, tied).kind is Kind.VALUES


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (lambda x: x.topk(3).indices.float().sqrt(), lambda x: (by_sorting(x) + 26).float().sqrt()),
        (
            lambda x: x.argsort()[:, :3],
            lambda x: (by_sorting(x) + 25).new_empty(2, 32)[:, :3].copy_(by_sorting(x) + 25),
        ),
        (lambda x: x.median(1).indices, lambda x: torch.tensor([2, 8])),
        (lambda x: x.cumsum(1).topk(3, sorted=False).values, lambda x: x.cumsum(1).topk(3).values.flip(1)),
        (lambda x: x[0, :1].index_put((ROWS[::4],), x[0, 3:7]), lambda x: x[0, 1:2] * 1),
        (lambda x: x.new_empty(4).index_fill_(0, ROWS[:2], 3), lambda x: torch.tensor([3, 3, math.nan, 7])),
        (lambda x: x.new_empty(4), lambda x: torch.full((4,), math.nan)),
    ],
)
def test_what_the_manual_leaves_open_passes(ours, theirs):
    verdict = compare(ours, theirs, tied)
    assert verdict.status is Status.PASSED, verdict.detail


def test_a_subclass_is_judged_by_its_inner_tensors():
    from torch.testing._internal.two_tensor import TwoTensor

    def make():
        return [TwoTensor(*inputs_of(torch.float32, 0)())]

    assert compare(lambda x: x / 3, lambda x: (x + x + x) / 9, make).status is Status.PASSED
    assert compare(lambda x: x / 3, lambda x: TwoTensor(x.a / 3, x.b / 3.001), make).kind is Kind.VALUES
