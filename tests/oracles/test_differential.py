import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F

from oracles import Kind, Status, compare, compare_with_float64
from oracles.bounds import EFFORTS

DTYPES = [torch.float32, torch.float16, torch.bfloat16, torch.float64]


def maker(*shapes, dtype=torch.float32, grad=False, seed=0, change=lambda tensors: None):
    def make():
        generator = torch.Generator().manual_seed(seed)
        tensors = [torch.randn(shape, generator=generator).to(dtype) for shape in shapes]
        change(tensors)
        return [tensor.requires_grad_(grad) for tensor in tensors]

    return make


AFFINE = ((16,), (8, 33), (33, 16))


def fused(b, x, w):
    return torch.addmm(b, x, w).relu()


def in_pieces(b, x, w):
    return (x[:, :11] @ w[:11] + b + x[:, 11:] @ w[11:]).relu()


@pytest.mark.parametrize("dtype", DTYPES)
def test_another_order_of_summation_is_no_alarm_in_values_or_gradients(dtype):
    makers = (maker(*AFFINE, dtype=dtype, grad=True, seed=seed) for seed in range(15))
    assert {compare(fused, in_pieces, make, gradients=True).status for make in makers} == {Status.PASSED}


def test_an_error_of_parts_in_ten_thousand_is_caught():
    assert compare(F.gelu, lambda x: F.gelu(x, approximate="tanh"), maker((64,))).kind is Kind.VALUES


def test_one_wrong_small_element_is_caught_beside_large_ones():
    def spread(tensors):
        tensors[0][0] *= 1e6

    wrong = torch.tensor([0, 0, 0, 1e-3])
    assert compare(lambda x: x * 3, lambda x: x * 3 + wrong, maker((4,), change=spread)).kind is Kind.VALUES


def poisoned(tensors):
    tensors[0][0] = torch.nan


def test_nan_must_be_where_eager_has_it_and_nowhere_else():
    make = maker(*AFFINE, change=poisoned)
    assert compare(fused, in_pieces, make).status is Status.PASSED
    assert compare(fused, lambda *args: fused(*args).nan_to_num(), make).kind is Kind.VALUES
    assert (
        compare(lambda b, x, w: torch.addmm(b, x, w, beta=0), lambda b, x, w: 0 * b + x @ w, make).kind is Kind.VALUES
    )


def test_an_equivalent_formula_may_turn_an_infinity_into_nan():
    def infinite(tensors):
        tensors[0][0] = -torch.inf

    assert not compare(F.silu, lambda x: torch.where(x.isinf(), 0, F.silu(x)), maker((8,), change=infinite)).failed


@pytest.mark.parametrize(
    ("reference", "candidate", "kind"),
    [
        (torch.relu, lambda x: x.relu().double(), Kind.DTYPE),
        (torch.relu, lambda x: x.relu()[None], Kind.SHAPE),
        (torch.relu, lambda x: x.t().contiguous().t().relu(), Kind.STRIDE),
        (torch.clone, lambda x: x, Kind.ALIAS),
        (lambda x: (x + 1, x + 1), lambda x: (x + 1,) * 2, Kind.ALIAS),
        (torch.relu, lambda x: x.relu_().clone(), Kind.MUTATION),
        (torch.relu, lambda x: x.view(7), Kind.CRASH),
        (lambda x: x.view(7), torch.relu, Kind.ACCEPTS_INVALID),
        (lambda x: x.argmax(0), lambda x: x.argmin(0), Kind.VALUES),
    ],
)
def test_each_kind_of_difference(reference, candidate, kind):
    assert compare(reference, candidate, maker((4, 6))).kind is kind


def test_a_wrong_gradient_behind_right_values():
    verdict = compare(
        torch.tanh, lambda x: x.tanh().detach() + (x - x.detach()), maker((9,), grad=True), gradients=True
    )
    assert verdict.kind is Kind.GRADIENT


def test_outputs_may_share_a_storage_without_overlapping():
    verdict = compare(lambda x, y: (x + 1, y + 1), lambda x, y: (torch.stack([x, y]) + 1).unbind(), maker((3,), (3,)))
    assert verdict.status is Status.PASSED


def test_strides_of_size_one_dimensions_mean_nothing():
    assert compare(torch.relu, lambda x: x.relu().as_strided((1, 5), (77, 1)), maker((1, 5))).status is Status.PASSED


def test_what_both_sides_refuse_is_invalid():
    assert compare(lambda x: x.view(7), lambda x: x @ x, maker((4, 6))).status is Status.INVALID


@pytest.mark.parametrize(
    ("reference", "candidate", "dtype"),
    [
        (lambda x: (x + 1e9) - 1e9, lambda x: x + 1, torch.float32),
        (lambda x: (x * 6e4) / 6e4, lambda x: x + 0, torch.float16),
    ],
)
def test_what_cannot_be_judged_is_inconclusive(reference, candidate, dtype):
    assert compare(reference, candidate, maker((64,), dtype=dtype)).status is Status.INCONCLUSIVE


def test_float64_judges_a_kernel_that_is_wrong_on_both_sides():
    @torch.library.custom_op("planted::double", mutates_args=())
    def double(x: torch.Tensor) -> torch.Tensor:
        return x * (2.001 if x.storage_offset() else 2)

    assert compare_with_float64(double, lambda: [maker((9,))()[0][1:]]).kind is Kind.VALUES
    assert compare_with_float64(double, maker((9,))).status is Status.PASSED


def test_the_rounding_of_a_mean_is_no_alarm():
    def by_hand(x):
        return (x - x.mean(-1, keepdim=True)) * (x.var(-1, correction=0, keepdim=True) + 1e-5).rsqrt()

    assert not compare(lambda x: F.layer_norm(x, (2,)), by_hand, maker((20_000, 2))).failed


def test_eager_layer_norm_agrees_with_float64_even_where_all_cancels():
    for width in (1, 2):
        make = maker((5000, width), (width,), grad=True)
        verdict = compare_with_float64(lambda x, w: F.layer_norm(x, w.shape, w), make, gradients=True)
        assert verdict.status is Status.PASSED


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("function", [lambda x: x.log_softmax(-1), F.glu], ids=["log_softmax", "glu"])
def test_eager_agrees_with_float64_where_a_kernel_rounds_a_value_near_one(function, dtype):
    make = maker((1500, 4), dtype=dtype, grad=True)
    assert compare_with_float64(lambda x: function(x * 4), make, gradients=True).status is Status.PASSED


def test_the_package_stands_alone():
    code = "import oracles, sys; oracles.compare; sys.exit(any(m.startswith('fuzzer') for m in sys.modules))"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.parametrize("logarithmic", [True, False])
def test_the_sum_inside_a_long_softmax_rounds_even_if_the_operand_is_tiny(logarithmic):
    def inputs():
        return [torch.randn(3894, 3, dtype=torch.float64, generator=torch.Generator().manual_seed(0)).relu() * 1e-3]

    def spelled_out(x, error=0.0):
        shifted = x - x.amax(0)
        total = shifted.exp().sum(0) * (1 + error)
        return shifted - total.log() if logarithmic else shifted.exp() / total

    def eager(x):
        return x.log_softmax(0) if logarithmic else x.softmax(0)

    assert compare(eager, spelled_out, inputs).status is Status.PASSED
    assert compare(eager, lambda x: spelled_out(x, 1e-11), inputs).failed


def test_an_update_of_a_broadcast_tensor_is_judged():
    def run(image, mean, variance):
        return F.batch_norm(image, mean.expand(3), variance.abs().expand(3), training=True)

    make = maker((4, 3, 5, 5), (1,), (1,))
    assert compare_with_float64(run, make).status is Status.PASSED
    assert compare(run, lambda *args: run(*args) * 1.01, make).kind is Kind.VALUES


@pytest.fixture(params=["in float64", "as a large program"])
def any_effort(request, monkeypatch):
    if request.param == "as a large program":
        monkeypatch.setattr("oracles.bounds.EFFORTS", EFFORTS[-1:])


@pytest.mark.parametrize("mask_is_input", [False, True])
def test_masked_attention_is_judged_in_values_and_gradients(any_effort, mask_is_input):
    seen = torch.ones(6, 6, dtype=torch.bool).tril()

    def make():
        return [*maker(*[(2, 2, 6, 8)] * 3, grad=True)(), torch.where(seen, 0.0, -torch.inf)]

    def attention(q, k, v, mask):
        return F.scaled_dot_product_attention(q, k, v, mask if mask_is_input else seen)

    def spelled_out(q, k, v, mask):
        return (q @ k.mT / 8**0.5 + mask).softmax(-1) @ v

    def wrong_gradient(q, k, v, mask):
        return attention(q, k, 1.5 * v - 0.5 * v.detach(), mask)

    assert compare(attention, spelled_out, make, gradients=True).status is Status.PASSED
    assert compare(attention, lambda q, *rest: attention(q * 1.2, *rest), make).kind is Kind.VALUES
    assert compare(attention, wrong_gradient, make, gradients=True).kind is Kind.GRADIENT


def test_gradients_may_be_summed_more_precisely_than_in_eager(any_effort):
    def norm(x, weight, bias):
        y = F.layer_norm(x, (16,), weight, bias)
        return y[0] * 600 + y[1:].sum(0)  # beside the first row, half precision loses the others

    def widened(*args, gain=1.0):
        x, weight, bias = (arg.float() for arg in args)
        return norm(x, weight * gain - weight.detach() * (gain - 1), bias).bfloat16()

    make = maker((4000, 16), (16,), (16,), dtype=torch.bfloat16, grad=True)
    assert compare(norm, widened, make, gradients=True).status is Status.PASSED
    assert compare(norm, lambda *args: widened(*args, gain=4.0), make, gradients=True).kind is Kind.GRADIENT


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_fused_attention_may_round_its_weights(dtype):
    def attention(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, scale=0.3)

    makers = [maker(*[(4, 4, 2, 2)] * 3, dtype=dtype, seed=seed) for seed in range(20)]
    assert {compare_with_float64(attention, make).status for make in makers} == {Status.PASSED}
    assert compare(attention, lambda *args: attention(*args) * 1.2, makers[0]).kind is Kind.VALUES


def test_a_conversion_that_overflows_is_judged_only_once_where_has_dropped_it(any_effort):
    distances = torch.arange(8)

    def buckets(x, near=2, gain=1):
        far = ((distances + 0.5 * (distances > 0)).log() * 2).long() + 2
        return x * torch.where(distances < near, distances, far.minimum(torch.full_like(far, 5))) * gain

    make = maker((8,), grad=True)
    assert compare(buckets, lambda x: buckets(x, gain=1.1), make).kind is Kind.VALUES
    assert compare(buckets, lambda x: buckets(2 * x - x.detach()), make, gradients=True).kind is Kind.GRADIENT
    for kept in (lambda x: buckets(x, near=0), lambda x: buckets(x, near=0).sum()):
        verdict = compare(kept, lambda x, kept=kept: kept(x) * 1.01, make)
        assert verdict.status is Status.INCONCLUSIVE
        assert "cannot hold" in verdict.detail


def test_a_nan_behind_alpha_zero_may_be_passed_on_or_not():
    def inputs():
        return [torch.ones(4, 2).half(), torch.full((4, 3), torch.nan).half(), torch.ones(3, 2).half()]

    verdict = compare(lambda b, x, w: torch.addmm(b, x, w, alpha=0), lambda b, x, w: b.clone(), inputs)
    assert (verdict.status, "BLAS" in verdict.detail) == (Status.INCONCLUSIVE, True)


def test_fused_attention_may_round_a_rows_sum_whose_terms_cancel():
    def spelled_out(q, k, v):
        return (q @ k.transpose(-2, -1) / 2).softmax(-1) @ v

    def fused_attention(q, k, v, excess=0.0):
        return F.scaled_dot_product_attention(q, k, v, scale=0.5) + excess * (q - q.detach())

    make = maker(*[(8, 6, 6, 6)] * 3, grad=True, change=lambda tensors: [x.fill_(1) for x in tensors[1:]])
    assert not compare(spelled_out, fused_attention, make, gradients=True).failed
    assert compare(spelled_out, lambda *qkv: fused_attention(*qkv, 1e-4), make, gradients=True).kind is Kind.GRADIENT
