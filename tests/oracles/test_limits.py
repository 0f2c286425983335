"""What stands in the way of a float64 reference does not hide a gross difference, and raises no alarm."""

import dataclasses
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F

from oracles import Kind, Status, bounds, compare, numeric, pieces
from oracles.differential import compare_with_float64
from tests.oracles.test_differential import fused, in_pieces, maker

AFFINE = ((16,), (1024, 33), (33, 16))


@pytest.fixture(params=[1, 2], ids=["few replays", "own dtype"])
def as_if_large(request, monkeypatch):
    monkeypatch.setattr(bounds, "EFFORTS", (dataclasses.replace(bounds.EFFORTS[request.param], work=1e99),))
    monkeypatch.setattr(numeric, "JUDGED_ELEMENTS", 2000)
    monkeypatch.setattr(pieces, "PIECE", 3000)


@pytest.mark.usefixtures("as_if_large")
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_a_large_program_passes_or_fails_like_a_small_one(dtype):
    def halved_gradient(b, x, w):
        return fused(b, (x + x.detach()) / 2, w)

    make = maker(*AFFINE, dtype=dtype, grad=True)
    assert compare(fused, in_pieces, make, gradients=True).status is Status.PASSED
    assert compare(fused, lambda b, x, w: fused(b, 2 * x, w), make).kind is Kind.VALUES
    assert compare(fused, lambda b, x, w: fused(b, x.neg_(), -w), make).kind is Kind.MUTATION
    if dtype is not torch.bfloat16:  # there the bound of a long sum is as large as this fault
        assert compare(fused, halved_gradient, make, gradients=True).kind is Kind.GRADIENT


@pytest.mark.usefixtures("as_if_large")
def test_the_sample_has_a_single_wrong_element():
    def one_wrong(*args):
        result = in_pieces(*args)
        result[777, 5] += 3
        return result

    assert "at [777, 5]" in compare(fused, one_wrong, maker(*AFFINE)).detail


@pytest.mark.usefixtures("as_if_large")
@pytest.mark.parametrize("then", [torch.reciprocal, torch.floor, torch.exp, lambda y: y.argmax(1), F.dropout])
def test_a_large_program_that_is_unstable_raises_no_alarm(then):
    def by_halves(b, x, w):
        return then(x[:, :11] @ w[:11] + b + x[:, 11:] @ w[11:])

    assert not compare(lambda *args: then(torch.addmm(*args)), by_halves, maker(*AFFINE, dtype=torch.bfloat16)).failed


def test_judging_takes_little_more_memory_than_running():
    code = """if True:
        import resource, torch, oracles
        def inputs(): return [torch.ones(1 << 24)]
        def peak(): return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1 << 16)
        oracles.compare(torch.sin, torch.cos, lambda: [torch.ones(1)])
        before = peak()
        print(oracles.compare(lambda x: x * 2 + 1, lambda x: x * 2, inputs).kind, peak() - before)
    """
    kind, tensors = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout.split()
    assert kind == Kind.VALUES
    assert float(tensors) < 12  # two calls hold 4 of them, and a replay in float64 would take 24 more


def test_an_alias_is_found_in_any_piece(monkeypatch):
    monkeypatch.setattr(pieces, "PIECE", 8)
    verdict = compare(lambda x: (x[:99] + 0, x[98:] + 0), lambda x: ((y := x + 0)[:99], y[98:]), maker((200,)))
    assert (verdict.kind, verdict.output) == (Kind.ALIAS, 1)


@torch.library.custom_op("planted::single_only", mutates_args=())
def single_only(x: torch.Tensor) -> torch.Tensor:
    assert x.dtype is torch.float32
    return x.sin()


@torch.library.custom_op("planted::single_only_", mutates_args=("x",))
def single_only_(x: torch.Tensor) -> None:
    x.copy_(single_only(x))


@pytest.mark.parametrize("then", [single_only, lambda y: single_only_(y) or y])
def test_an_operator_without_a_float64_form_runs_in_its_own_dtype(then):
    def reference(*args):
        return then(fused(*args))

    assert compare(reference, lambda *args: then(in_pieces(*args)), maker(*AFFINE)).status is Status.PASSED
    assert compare(reference, lambda *args: then(fused(*args) + 0.01), maker(*AFFINE)).kind is Kind.VALUES


@pytest.mark.parametrize("other", [lambda x: torch.fft.fft(x).abs(), lambda x: x.view(torch.int32) + 1])
def test_what_has_no_reference_does_not_hide_a_fault_beside_it(other):
    assert compare(lambda x: (other(x), x + 1), lambda x: (other(x), x + 2), maker((64,))).kind is Kind.VALUES
    assert compare(lambda x: other(x) + 1, lambda x: other(x) + 2, maker((64,))).kind is Kind.VALUES


def test_a_random_number_that_python_reads_raises_no_alarm():
    def shifted(x):
        return x + torch.rand(()).item()

    assert compare(shifted, shifted, maker((64,))).status is Status.PASSED


def test_the_branch_that_a_cond_takes_is_judged():
    def branched(y):
        return torch.cond(y.sum() > 0, torch.sin, torch.cos, (y,))

    def reference(*args):
        return branched(fused(*args))

    assert compare(reference, lambda *args: branched(in_pieces(*args)), maker(*AFFINE)).status is Status.PASSED
    assert compare(reference, lambda *args: fused(*args).cos(), maker(*AFFINE)).kind is Kind.VALUES


def large_halves(tensors):
    tensors[1] *= 1000


@pytest.mark.parametrize("then", [torch.neg, torch.relu])
def test_values_near_the_range_of_float16_are_judged(then):
    def reference(b, x, w):
        return then(x @ w + b)

    make = maker(*AFFINE, dtype=torch.float16, change=large_halves)
    assert compare(reference, lambda *args: then(torch.addmm(*args)), make).status is Status.PASSED
    assert compare(reference, lambda b, x, w: then(x @ w.flip(0) + b), make).kind is Kind.VALUES


@pytest.mark.parametrize("then", [torch.neg, torch.relu, torch.reciprocal, lambda y: y - y > -1])
def test_an_overflow_on_one_side_raises_no_alarm(then):
    make = maker(*AFFINE, dtype=torch.float16, change=large_halves)
    assert not compare(lambda b, x, w: then(x @ w), lambda b, x, w: then(x @ (w * 4) / 4), make).failed


def passes_script(actual, expected, verdict):
    options = {} if verdict.tolerance is None else {"rtol": 0, "atol": verdict.tolerance}
    try:
        torch.testing.assert_close(actual, expected, **options)
    except AssertionError:
        return False
    return True


@pytest.mark.parametrize(
    ("dtype", "inner", "error", "beyond_defaults", "uses_defaults"),
    [
        (torch.float32, 8, 1e-3, True, True),
        (torch.float64, 8, 1e-5, True, True),
        (torch.bfloat16, 8, 1.0, True, True),
        (torch.float16, 8, 0.5, True, True),
        (torch.float64, 8, 1e-9, False, False),
        (torch.float32, 20_000, 10.0, True, False),  # its rounding alone is beyond them
    ],
)
def test_the_default_tolerances_are_used_where_they_tell_wrong_from_right(
    dtype, inner, error, beyond_defaults, uses_defaults
):
    make = maker((8, inner), (inner, 8), dtype=dtype)
    verdict = compare(torch.mm, lambda x, w: x @ w + error, make)
    assert (verdict.beyond_defaults, verdict.tolerance is None) == (beyond_defaults, uses_defaults)
    x, w = make()
    assert not passes_script(x @ w + error, x @ w, verdict)
    assert passes_script((x.double() @ w.double()).to(dtype), x @ w, verdict)


@pytest.mark.gpu
@pytest.mark.parametrize("product", [torch.mv, lambda x, v: torch.mm(x, v[:, None])[:, 0]])
def test_tf32_may_cut_every_term_of_a_long_sum_short(request, product):
    def cut(tensor):
        return (tensor.view(torch.int32) & -(1 << 13)).view(torch.float32).double()

    def make():
        return [tensor.abs().cuda() for tensor in maker((8, 8192), (8192,))()]

    def in_tf32(x, v):
        return product(cut(x), cut(v)).float()

    assert compare(product, in_tf32, make).kind is Kind.VALUES
    request.addfinalizer(lambda: setattr(torch.backends.cuda.matmul, "allow_tf32", False))
    torch.backends.cuda.matmul.allow_tf32 = True
    assert compare(product, in_tf32, make).status is Status.PASSED
    assert compare(product, lambda x, v: 1.02 * in_tf32(x, v), make).kind is Kind.VALUES


@pytest.mark.parametrize("read", [torch.signbit, lambda x: torch.ones(3).copysign(x)])
def test_the_sign_of_a_nan_is_open_and_that_of_a_zero_is_not(read):
    def flipped(where):
        return lambda x: read(torch.where(where(x.sqrt()), -x.sqrt(), x.sqrt()))

    def judged(values, where):
        return compare(lambda x: read(x.sqrt()), flipped(where), lambda: [torch.tensor(values)])

    assert judged([-1.0, 0.0, 4.0], torch.isnan).status is Status.INCONCLUSIVE
    assert judged([1.0, 0.0, 4.0], torch.logical_not).kind is Kind.VALUES


def test_memory_that_nothing_wrote_is_no_fault_of_eagers():
    def half_written(x):
        y = torch.empty(4, 3)
        with torch._C._DisableTorchDispatch():
            y.fill_(1e26)  # what the allocator happened to hold
        y[:2] = x
        return [y]

    assert not compare_with_float64(half_written, maker((3,))).failed


@pytest.mark.parametrize("extreme", [torch.maximum, torch.minimum, torch.fmax, torch.fmin])
def test_either_of_two_opposite_zeros_is_their_extreme(extreme):
    def judged(first, second, other):
        def angle(function):
            return lambda x, y: torch.atan2(function(x, y), torch.tensor(-1.0))

        return compare(angle(extreme), angle(other), lambda: [torch.tensor(first), torch.tensor(second)]).status

    def flipped(x, y):
        return torch.where(x == y, -extreme(x, y), extreme(x, y))

    assert judged([0.0, 1.0], [-0.0, 2.0], flipped) is Status.PASSED
    assert judged([0.0, 1.0], [0.0, 2.0], flipped) is Status.FAILED
    assert judged([0.0, 1.0], [-0.0, 2.0], lambda x, y: flipped(x, y) * 1.2) is Status.FAILED
