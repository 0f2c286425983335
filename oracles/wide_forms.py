"""What operators compute that have no kernel for float64 on the CPU, in terms of those that have."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def _scaled_mm(a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, bias: Any = None, *_: Any, **__: Any) -> Tensor:
    """With one scale for each tensor, or for each row and column. Any other raises."""
    product = (a @ b) * scale_a * scale_b
    return product if bias is None else product + bias


def _weight_int8pack_mm(x: Tensor, weight: Tensor, scales: Tensor) -> Tensor:
    return x @ weight.t().to(x.dtype) * scales


def _int_mm(a: Tensor, b: Tensor) -> Tensor:
    return torch.mm(a.long(), b.long())


WIDE_FORMS: dict[str, Callable[..., Tensor]] = {
    form.__name__: form for form in (_scaled_mm, _weight_int8pack_mm, _int_mm)
}
