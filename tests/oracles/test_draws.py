"""Random operators, and results that torch leaves open."""

import contextlib

import pytest
import torch
import torch.nn.functional as F

from oracles import Status, compare, compare_with_float64
from oracles.differential import compare_metered


def inputs():
    torch.manual_seed(0)
    return [torch.randn(8, 16)]


def after_another_draw(function):
    return lambda x: (torch.rand(1), function(x))[1]


@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        (lambda x: F.dropout(x, 0.5), lambda x: F.dropout(x, 0.5) * 0.5),
        (lambda x: torch.randint(0, 5, x.shape), lambda x: torch.randint(0, 6, x.shape)),
        (torch.rand_like, torch.randn_like),
        (lambda x: x + 0.01 * torch.randn_like(x), lambda x: x.flip(0) + 0.01 * torch.randn_like(x)),
    ],
    ids=["scale", "range", "distribution", "order"],
)
def test_other_draws_pass_and_another_distribution_fails(right, wrong):
    assert compare(right, after_another_draw(right), inputs).status is Status.PASSED
    verdict = compare(right, wrong, inputs)
    assert (verdict.failed, verdict.by_draws) == (True, True)


def test_draws_that_must_match_are_judged_by_value():
    def verdict(candidate):
        return compare_metered(
            lambda x: x * torch.rand(16) / 3, candidate, inputs, False, contextlib.nullcontext(), True
        )

    assert verdict(lambda x: x / 3 * torch.rand(16) * 7 / 7).status is Status.PASSED
    assert verdict(lambda x: x * torch.rand(16) / 3.001).failed


def test_rounding_of_large_scores_is_no_other_distribution():
    def scores():
        torch.manual_seed(0)
        return [(torch.randn(16, 8, 16) * scale).bfloat16() for scale in (30, 1, 1)]

    def attention(q, k, v):
        return F.dropout((q @ k.mT).softmax(-1), 0.1) @ v

    def widened(*operands):
        return after_another_draw(lambda _: attention(*(x.float() for x in operands)).bfloat16())(None)

    assert not compare(attention, widened, scores).failed


@pytest.mark.parametrize(
    ("function", "status"),
    [
        (lambda x, order: x.index_put((torch.zeros(8, dtype=torch.long),), x[order]), Status.PASSED),
        (lambda x, order: (x * 1e3).to(torch.int8)[order], Status.INCONCLUSIVE),
    ],
    ids=["one element written twice", "a float out of an integer's range"],
)
def test_an_undefined_result_is_no_failure(function, status):
    forward, backward = torch.arange(8), torch.arange(8).flip(0)
    verdict = compare(lambda x: function(x, forward), lambda x: function(x, backward), inputs)
    assert verdict.status is status


@pytest.mark.parametrize(("strides", "status"), [((1, 1), Status.INCONCLUSIVE), ((2, 3), Status.FAILED)])
def test_a_scatter_into_elements_that_overlap_has_no_one_right_result(strides, status):
    def scattered(x):
        return x.flatten().as_strided((3, 2), strides).select_scatter(x[7, :2], 0, 1)

    def into_a_copy(x):
        return x.flatten().as_strided((3, 2), strides).contiguous().select_scatter(x[7, :2], 0, 1)

    assert compare(scattered, lambda x: 2 * into_a_copy(x), inputs).status is status


def test_a_clamp_of_whole_numbers_is_exact():
    def quantized(low):
        return lambda x: (x * 100).round().clamp(low, 127).to(torch.int8)

    assert compare(quantized(-128), quantized(-127), inputs).failed


def test_fused_attention_may_round_its_gradients_in_its_own_way():
    def operands():
        torch.manual_seed(0)
        return [(torch.randn(2, 4, 8, 16) * scale).requires_grad_() for scale in (30, 1, 1)]

    def plain(q, k, v):
        return (q @ k.mT / 4).softmax(-1) @ v

    def wrong(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, scale=0.251)

    assert compare(plain, F.scaled_dot_product_attention, operands, gradients=True).status is Status.PASSED
    assert compare(plain, wrong, operands, gradients=True).failed


@pytest.mark.gpu
def test_operators_that_only_a_gpu_has_get_a_reference():
    def operands():
        torch.manual_seed(0)
        a, b = (torch.randn(32, 32, device="cuda").to(torch.float8_e4m3fn) for _ in range(2))
        return [a, b, torch.tensor(0.5, device="cuda"), torch.randn(4, 3, 5, 5, device="cuda")]

    def run(a, b, scale, image):
        ones = torch.ones(3, device="cuda")
        product = torch._scaled_mm(a, b.t(), scale, scale, out_dtype=torch.float32)
        return product, F.batch_norm(image, None, None, ones, ones, training=True)

    assert compare_with_float64(run, operands).status is Status.PASSED
    assert compare(run, lambda *args: [y * 1.05 for y in run(*args)], operands).failed
