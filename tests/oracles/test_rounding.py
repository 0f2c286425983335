"""Right implementations that round in their own way pass, and ones that are slightly wrong do not."""

import itertools

import pytest
import torch
import torch.nn.functional as F

from oracles import Kind, Status, compare
from oracles.differential import compare_with_float64
from tests.oracles.test_differential import maker


def test_a_running_sum_may_round_each_partial_sum():
    def one_by_one(x):
        return torch.stack(list(itertools.accumulate(x)))

    make = maker((2000, 40))
    assert compare(lambda x: x.cumsum(0), one_by_one, make).status is Status.PASSED
    assert compare(lambda x: x.cumsum(0), lambda x: x.cumsum(0) + 1e-3, make).kind is Kind.VALUES


@pytest.mark.parametrize("count", [300, 4000])
@pytest.mark.parametrize("change", [torch.Tensor.abs_, lambda x: x.fill_(0.1)], ids=["one sign", "equal"])
@pytest.mark.parametrize("reduce", [torch.sum, torch.mean])
def test_terms_that_do_not_cancel_may_be_added_one_by_one_but_none_left_out(reduce, change, count):
    def one_by_one(start):
        return lambda x: sum(x[start:]) / (count if reduce is torch.mean else 1)

    make = maker((count, 64), change=lambda tensors: change(tensors[0]))
    assert compare(lambda x: reduce(x, 0), one_by_one(0), make).status is Status.PASSED
    assert compare(lambda x: reduce(x, 0), one_by_one(1), make).kind is Kind.VALUES


@pytest.mark.parametrize(
    ("update", "formula"),
    [
        (lambda x: F.hardswish(x, inplace=True), lambda x: x * (x / 6 + 0.5).clamp(0, 1)),
        (lambda x: x.mul_(30).exp_(), lambda x: (x * 30 * 1.4426950408889634).exp2()),
        (lambda x: x.tan_(), lambda x: (x / 3 * 3).tan()),
    ],
)
def test_an_update_in_place_may_round_as_the_call_that_makes_a_tensor(update, formula):
    def make():
        return [torch.linspace(-2.999, 2.0, 500)]

    assert compare(update, lambda x: x.copy_(formula(x)), make).status is Status.PASSED
    assert compare(update, lambda x: x.copy_(formula(x) * 1.0001), make).kind is Kind.VALUES


@pytest.mark.parametrize("name", ["sum", "prod", "cumsum"])
@pytest.mark.parametrize(
    ("first", "status"), [(2.0, Status.FAILED), (300.0, Status.INCONCLUSIVE), (torch.nan, Status.INCONCLUSIVE)]
)
def test_a_reduction_into_integers_is_defined_only_for_values_that_they_hold(name, first, status):
    def reduced(x):
        return getattr(x, name)(0, dtype=torch.int8)

    assert compare(reduced, lambda x: reduced(x) + 1, lambda: [torch.tensor([first, 3.0])]).status is status


@pytest.mark.parametrize("name", ["index_put", "index_add", "scatter_add"])
def test_a_scatter_may_round_each_addition_to_one_place(name):
    index = torch.arange(6000) % 3
    scattered = {
        "index_put": lambda x, rows: x.index_put((index,), rows, accumulate=True),
        "index_add": lambda x, rows: x.index_add(0, index, rows),
        "scatter_add": lambda x, rows: x.scatter_add(0, index[:, None].expand(-1, 40), rows),
    }[name]
    make = maker((3, 40), (6000, 40))
    assert compare_with_float64(scattered, make).status is Status.PASSED
    assert compare(scattered, lambda x, rows: scattered(x, rows) + 0.02, make).kind is Kind.VALUES


@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
def test_resampling_may_round_its_coordinates(mode):
    def resampled(x):
        return F.interpolate(x, scale_factor=2.5, mode=mode)

    make = maker((1, 2, 60, 60))
    assert compare_with_float64(resampled, make).status is Status.PASSED
    assert compare(resampled, lambda x: resampled(x) + 1e-3, make).kind is Kind.VALUES


@pytest.mark.parametrize(
    ("edges", "status"),
    [([0.0, 1.0], Status.FAILED), ([1.0, 0.0], Status.INCONCLUSIVE), ([torch.nan], Status.INCONCLUSIVE)],
)
def test_buckets_are_defined_only_for_sorted_boundaries(edges, status):
    def buckets(x):
        return torch.bucketize(x, torch.tensor(edges))

    assert compare(buckets, lambda x: 3 - buckets(x), maker((50,))).status is status


def test_a_sparse_gradient_is_judged_by_its_values():
    def lookup(sparse, scale=1):
        return lambda x: F.embedding(torch.tensor([0, 2]), x, sparse=sparse) * scale

    make = maker((4, 3), grad=True)
    assert compare(lookup(True), lookup(False), make, gradients=True).status is Status.PASSED
    assert compare(lookup(False), lookup(True, 2), make, gradients=True).failed


def test_an_epsilon_that_float16_cannot_hold_raises_no_alarm():
    def zeros():
        return [torch.zeros(2, 3, dtype=torch.float16)]

    assert not compare_with_float64(F.normalize, zeros).failed


def test_a_statistic_that_is_also_a_weight_gives_no_verdict():
    def normed(early):
        return lambda x, mean, var: F.batch_norm(x, mean, var, mean.clone() if early else mean, None, True)

    assert compare(normed(False), normed(True), maker((4, 3), (3,), (3,))).status is Status.INCONCLUSIVE


@pytest.mark.parametrize(("error", "status"), [(0.0, Status.PASSED), (1e-12, Status.FAILED)])
def test_linspace_may_round_near_zero_as_its_ends_do(error, status):
    def spelled_out():
        return torch.arange(16, dtype=torch.float64) * (2.5 / 15) - 1 + error

    assert compare(lambda: torch.linspace(-1, 1.5, 16, dtype=torch.float64), spelled_out, list).status is status


def test_an_integer_operand_may_be_rounded_to_the_results_dtype():
    def make():
        return [torch.tensor([2**24 + 1, 2**27 + 3, 5], dtype=torch.int32)]

    assert compare(torch.sin, lambda x: x.double().sin().float(), make).status is not Status.FAILED
    assert compare(torch.sin, lambda x: x.sin() + 0.01, make).kind is Kind.VALUES


def test_a_kernel_need_not_lose_an_epsilon_that_eager_does():
    def make():
        return [torch.tensor([[0.0, 0.0], [3.0, 4.0]], dtype=torch.float16)]

    assert compare(F.normalize, lambda x: F.normalize(x.float()).half(), make).status is Status.PASSED
    assert compare(F.normalize, lambda x: F.normalize(x.float()).half() * 2, make).kind is Kind.VALUES


def test_the_sign_of_an_eigenvector_is_a_choice():
    def other(scale):
        return lambda x: (torch.linalg.eigh(x)[0] * scale, -torch.linalg.eigh(x)[1])

    assert compare(torch.linalg.eigh, other(1), maker((4, 4))).status is Status.PASSED
    assert compare(torch.linalg.eigh, other(2), maker((4, 4))).kind is Kind.VALUES


def test_which_value_unpooling_keeps_for_a_repeated_index_is_open():
    def unpooled(places, flips):
        return lambda x: F.max_unpool1d(*(each.flip(-1) if flips else each for each in (x, torch.tensor([places]))), 2)

    assert compare(unpooled([1, 1], False), unpooled([1, 1], True), maker((1, 2))).status is Status.INCONCLUSIVE
    assert compare(unpooled([1, 2], False), unpooled([2, 1], False), maker((1, 2))).kind is Kind.VALUES


@pytest.mark.parametrize("dtype", [torch.int32, torch.float32])
def test_any_of_many_writes_to_one_element_may_win(dtype):
    def make():
        return [torch.zeros(2, 40, dtype=dtype), (1 + 99 * torch.eye(40)).to(dtype)]

    def written(x, rows):
        return x.index_put((torch.zeros(len(rows), dtype=torch.long),), rows)

    assert compare(written, lambda x, rows: written(x, rows.amax(0, True)), make).status is Status.PASSED
    assert compare(written, lambda x, rows: written(x, rows + 500), make).kind is Kind.VALUES


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_eager_rounds_a_number_that_it_compares_with(dtype):
    def make():
        return [torch.tensor([0.7, 0.1, 2.0], dtype=dtype)]

    assert compare_with_float64(lambda x: (x == 0.7, x > 0.1), make).status is Status.PASSED
    assert compare(lambda x: x > 0.1, lambda x: x.double() > 0.1, make).kind is Kind.VALUES


@pytest.mark.parametrize("reduction", ["none", "mean"])
def test_the_gradient_of_a_soft_margin_may_subtract_from_one(reduction):
    def make():
        return [torch.linspace(4, 12, 40).requires_grad_()]

    def loss(x):
        return F.soft_margin_loss(x, torch.ones(40), reduction=reduction)

    def with_gradient(factor):
        def written_out(x):
            slope = (x.detach().sigmoid() - 1) * factor * (x - x.detach())
            return loss(x.detach()) + (slope.mean() if reduction == "mean" else slope)

        return written_out

    assert not compare(loss, with_gradient(1), make, gradients=True).failed
    assert compare(loss, with_gradient(1.05), make, gradients=True).kind is Kind.GRADIENT
