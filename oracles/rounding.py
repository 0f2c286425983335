"""How much each ATen operator may round, in any correct implementation."""

import functools
import math
from dataclasses import dataclass
from typing import Any

import torch

from oracles.choices import arguments
from oracles.tape import Place, Step

TF32_UNIT = 2.0**-10
LONGEST_CHAIN = 4096  # of terms that a kernel may add one by one. Inductor's C++ sums in stages from there on

# These move or select values, and round only when they change the dtype.
_EXACT = frozenset({
    "_to_copy", "copy", "clone", "cat", "stack", "repeat", "flip", "roll", "constant_pad_nd", "tril", "triu",
    "index", "index_select", "gather", "embedding", "where", "masked_fill", "slice_scatter", "select_scatter",
    "slice_backward", "select_backward", "relu", "threshold_backward", "neg", "abs", "sgn", "sign",
    "max", "min", "amax", "amin", "maximum", "minimum", "argmax", "argmin", "sort", "topk", "max_pool2d_with_indices",
    "eq", "ne", "lt", "le", "gt", "ge", "isnan", "isinf", "zeros", "zeros_like", "new_zeros", "zero", "ones",
    "ones_like", "new_ones", "arange", "lift_fresh_copy", "floor", "ceil", "round", "trunc",
})  # fmt: skip
# These select too, but may bring in a scalar that the dtype cannot hold.
_SELECTING = frozenset({"clamp", "clamp_min", "clamp_max", "hardtanh", "nan_to_num", "full", "full_like", "fill"})
# These jump at a value of an operand, and take that operand as it is. Only their results are rounded.
_DECIDING = frozenset({
    "threshold", "hardshrink", "heaviside", "copysign", "histc", "hardtanh_backward", "hardshrink_backward",
    "softshrink_backward", "leaky_relu_backward", "hardsigmoid_backward",
})  # fmt: skip
# So do these, which may subtract a rounded multiple of the divisor.
_REMAINDERS = frozenset({"remainder", "fmod", "frac"})
# IEEE 754 fixes what these make of an infinity. Elsewhere an equivalent formula may turn one into NaN.
_STRICT = _EXACT | _SELECTING | {"add", "sub", "rsub", "mul", "div", "tanh", "sigmoid"}
# Usual formulas for these subtract from 1, so their error is absolute rather than relative to the result.
_BOUNDED = frozenset({"tanh", "sigmoid", "erf", "erfc", "sin", "cos", "expm1", "log", "log1p", "_log_softmax", "elu"})
_GATED = frozenset({
    "gelu", "silu", "mish", "softplus", "gelu_backward", "silu_backward", "hardswish", "glu_backward",
    "soft_margin_loss_backward",
})  # fmt: skip
# ATen's CPU kernels for these round a value near 1 to the result's dtype, not to float32.
_COARSE = frozenset({"_log_softmax", "glu_backward"})
_CENTRING = frozenset(f"native_{kind}_norm{end}" for kind in ("layer", "group", "batch") for end in ("", "_backward"))
# ATen's CPU kernels for these sum a parameter's gradient over the batch in half precision.
SUMMING_COARSELY = frozenset({"native_layer_norm_backward", "native_group_norm_backward", "embedding_dense_backward"})
# These add a source into the places that an index names, and all of it may land in one.
_SCATTERING = frozenset(
    {"index_put", "_index_put_impl", "put", "index_add", "index_reduce", "scatter_add", "scatter_reduce"}
)
_PRODUCTS = frozenset({"mm", "bmm", "addmm", "baddbmm", "addbmm", "mv", "addmv", "dot", "_addmm_activation"})


@dataclass(frozen=True, slots=True)
class Rounding:
    """Relative errors of a step's operands and results, and an absolute one (times what it gates if `gated`)."""

    operands: float = 0.0
    results: bool = False
    absolute: float = 0.0
    gated: bool = False
    strict: bool = True
    centres: float = 0.0  # the relative error of a mean that a normalization subtracts
    drift: float = 0.0  # a relative error of the result that does not average out over its terms
    per_row: float = 0.0  # the same, times the largest size in each row of a softmax's first operand
    shifts: float = 0.0  # the same, times the largest size in the first operand
    per_dividend: float = 0.0  # the same, times the size of each element's own first operand
    converts: bool = False  # its operands are integers, which it rounds to its result's dtype


@functools.cache
def unit(dtype: torch.dtype) -> float:
    """Twice the largest relative error of one rounding. float64 gets more, since the reference rounds as well."""
    if not dtype.is_floating_point:
        return 0.0
    return torch.finfo(dtype).eps * (4 if dtype is torch.float64 else 1)


def underflow(dtype: torch.dtype) -> float:
    """The absolute error near zero. Kernels may flush denormals, except float16's, which are normal in float32."""
    if not dtype.is_floating_point:
        return 0.0
    info = torch.finfo(dtype)
    return info.tiny * (info.eps if dtype is torch.float16 else 1.0)


def multiplications(step: Step) -> int:
    """About how many a matrix product or a convolution takes. Other operators take few for each element."""
    if step.name in _PRODUCTS:
        return step.made[0].numel * _terms(step.name, step.operands, step.made)
    if "convolution" in step.name and len(step.operands) > 1 and step.made:
        weight = step.operands[2 if "backward" in step.name else 1]
        return step.made[0].numel * math.prod(weight.shape[1:])
    return 0


def divides_whole(name: str, kwargs: dict[str, Any]) -> bool:
    return name == "floor_divide" or (name == "div" and kwargs.get("rounding_mode") == "floor")


def rounds_operands(name: str, kwargs: dict[str, Any]) -> bool:
    """Whether a right kernel for this operator may act as if its operands were a little off."""
    takes_as_is = name in _EXACT or name in _SELECTING or name in _DECIDING or name in _REMAINDERS
    return bool(kwargs.get("decimals")) or not (takes_as_is or divides_whole(name, kwargs))


def rounding_of(step: Step, narrowest: float) -> Rounding:
    """`narrowest` is the unit of the program's narrowest dtype, to which a fused kernel may round."""
    name, operands, results = step.name, step.operands, step.made
    coarsest = max((unit(place.dtype) for place in results), default=0.0)
    name = (
        {"convert_element_type": "_to_copy"}.get(name, name) if step.op.namespace in ("aten", "prims") else f"{name}*"
    )
    if name == "linspace" and coarsest:  # an element near zero is a sum that cancels, with or without a fused product
        ends = [abs(end) for end in step.args[:2] if isinstance(end, int | float)]
        return Rounding(coarsest, True, min(coarsest, unit(torch.float32)) * max(ends, default=0.0))
    if name in _EXACT and not step.kwargs.get("decimals"):
        narrows = any(unit(place.dtype) < coarsest and place.dtype is not torch.bool for place in operands)
        return Rounding(results=narrows)
    if name in _SELECTING and results:
        return Rounding(results=not _holds_exactly(step))
    if not rounds_operands(name, step.kwargs):
        return Rounding(results=True, strict=False, per_dividend=coarsest if name in _REMAINDERS else 0.0)
    if name in _SCATTERING and not arguments(step.op, step.args, step.kwargs).get("accumulate", True):
        return Rounding()
    if step.op.namespace not in ("aten", "prims"):
        coarsest = max(
            coarsest, unit(torch.float32)
        )  # a user's kernel may well compute in float32 whatever it is given
    # Half-precision kernels compute and accumulate in float32.
    inner, terms = min(coarsest, unit(torch.float32)), _terms(name, operands, results)
    error = max(coarsest, inner * math.sqrt(terms))
    if name == "_scaled_mm":  # tensor cores sum 8-bit floats with about 14 bits, and cut the rest off
        return Rounding(max(error, TF32_UNIT), True, strict=False, drift=TF32_UNIT)
    if step.tf32 and coarsest == unit(torch.float32):
        # A kernel may cut its operands short instead of rounding them, so that every term shrinks.
        return Rounding(max(error, TF32_UNIT), True, strict=False, drift=TF32_UNIT)
    absolute = 2 * (coarsest if name in _COARSE else inner) if name in _BOUNDED or name in _GATED else 0.0
    if name in ("_softmax", "_safe_softmax", "_log_softmax"):
        # The sum of exponentials rounds however small the operand is, so no relative change of that can imitate it.
        total = inner * math.sqrt((operands[0].shape or (1,))[step.args[1]])
        logarithmic = name == "_log_softmax"
        if logarithmic:
            return Rounding(error, True, absolute + total, strict=False)
        # The safe form is attention's own, whose fused kernels round the weights to the dtype of the values.
        total += narrowest * (name == "_safe_softmax")
        # Fused attention keeps the logarithm of that sum for backward, and it rounds as the largest score does.
        return Rounding(error, True, absolute, strict=False, drift=total, per_row=inner)
    if name.startswith(("upsample_", "grid_sampler")) and "nearest" not in name and operands and results:
        # The place between two samples rounds as a coordinate does, and the slope there may be any.
        # CUDA computes a grid's in the grid's own dtype.
        extent = max((*operands[0].shape[2:], *results[0].shape[2:], 1))
        return Rounding(error, True, strict=False, shifts=(coarsest if "grid" in name else inner) * extent)
    if name == "_softmax_backward_data":  # fused attention subtracts a product that it has rounded in another way
        return Rounding(error, True, strict=False, per_row=2 * max(coarsest, narrowest))
    is_pointwise = bool(coarsest) and torch.Tag.pointwise in step.op.tags
    converts = is_pointwise and not any(
        place.dtype.is_floating_point or place.dtype is torch.bool for place in operands
    )
    centres = 2 * inner * (name in _CENTRING)
    # Each term that is added to a running sum rounds by the size of that sum, and equal terms all round the same way.
    # That comes to at most a quarter of a unit for each, and a bound is four times what a replay deviates.
    is_chain = torch.Tag.reduction in step.op.tags or name in _SCATTERING or name == "cumsum"
    drift = inner * min(terms, LONGEST_CHAIN) / 16 * is_chain
    return Rounding(error, True, absolute, name in _GATED, name in _STRICT, centres, drift, converts=converts)


def _holds_exactly(step: Step) -> bool:
    """Whether the result's dtype holds the operands and each number that the call was given."""
    dtype, numbers = step.made[0].dtype, [x for x in (*step.args, *step.kwargs.values()) if type(x) in (int, float)]
    small = all(abs(number) <= 256 and number == int(number) for number in numbers)
    return small and dtype.itemsize > 1 and all(place.dtype == dtype for place in step.operands)


def _terms(name: str, operands: list[Place], results: list[Place]) -> int:
    """About how many terms are summed into one element of the result."""
    if not operands or not results:
        return 1
    if name in _PRODUCTS:
        return max(operands[-2].shape[-1], 1)
    if "conv" in name:
        return max(math.prod(place.shape[1:]) for place in operands)
    if name.endswith("*"):  # a user's operator may sum over any dimension
        return max((1, *(size for place in operands for size in place.shape)))
    if name in _SCATTERING:
        return max((1, *(size for place in operands[1:] for size in place.shape)))
    if "norm" in name or "softmax" in name or "attention" in name or "cum" in name:
        return max((*operands[0].shape, 1))
    return max(math.prod(operands[0].shape) // max(math.prod(results[0].shape), 1), 1)
