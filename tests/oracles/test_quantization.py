"""A value near the boundary of a step of quantization may round either way. Any other difference is a fault."""

import pytest
import torch
import torch.ao.quantization.fx._decomposed

from oracles import Kind, Status, compare, numeric

library = torch.ops.quantized_decomposed
SCALE, ZERO, LOW, HIGH = 0.013, 3, -128, 127


def inputs():
    torch.manual_seed(0)
    return [torch.randn(64, 64), torch.randn(64, 64) / 8, torch.rand(64) / 50 + 0.01]


def per_tensor(scale=SCALE, zero=ZERO, high=HIGH):
    return lambda x, weight, _: library.quantize_per_tensor(x @ weight, scale, zero, LOW, high, torch.int8)


def per_channel(axis):
    zeros = torch.zeros(64, dtype=torch.int64)
    return lambda x, weight, scales: library.quantize_per_channel(
        x @ weight, scales, zeros, axis, LOW, HIGH, torch.int8
    )


def test_another_rounding_of_the_operand_may_cross_a_step():
    def on_boundaries():
        return [(torch.arange(-100, 100) + 0.5) * SCALE / 3]

    def reference(x):
        return library.quantize_per_tensor(x * 3, SCALE, ZERO, LOW, HIGH, torch.int8)

    def fused(x):
        return ((x * (3 / SCALE)).round() + ZERO).clamp(LOW, HIGH).to(torch.int8)

    assert not torch.equal(reference(*on_boundaries()), fused(*on_boundaries()))
    assert not compare(reference, fused, on_boundaries).failed

    def in_float64(x, weight, _):
        return (((x.double() @ weight.double()) / SCALE).round() + ZERO).clamp(LOW, HIGH).to(torch.int8)

    assert compare(per_tensor(), in_float64, inputs).status is Status.PASSED


@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        (per_tensor(), per_tensor(scale=SCALE * 1.01)),
        (per_tensor(), per_tensor(zero=ZERO + 1)),
        (per_tensor(), per_tensor(high=HIGH - 1)),
        (per_channel(0), per_channel(1)),
    ],
    ids=["scale", "zero point", "clamp", "axis"],
)
def test_a_wrong_parameter_is_a_fault(right, wrong):
    assert compare(right, wrong, inputs).kind is Kind.VALUES


def test_a_large_float8_result_is_judged_by_a_sample(monkeypatch):
    monkeypatch.setattr(numeric, "JUDGED_ELEMENTS", 1024)

    def large():
        return [torch.linspace(-400, 400, 1 << 13)]

    def narrowed(scale):
        return lambda x: (x * scale).to(torch.float8_e4m3fn)

    assert compare(narrowed(1.0), narrowed(0.5), large).kind is Kind.VALUES


def test_the_step_of_a_nan_is_not_defined():
    def make():
        return [torch.tensor([torch.nan, 0.5])]

    def stored(x):
        return library.quantize_per_tensor(x, SCALE, ZERO, LOW, HIGH, torch.int8)

    assert compare(stored, lambda x: stored(x.nan_to_num(1.0)), make).status is Status.INCONCLUSIVE
