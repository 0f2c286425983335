"""Where the interpreter's builder computes otherwise than a GPU, or not at all. These methods take its own's place."""

import functools
import re
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton._C.libtriton import interpreter as raw
from triton._C.libtriton import ir
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

from fuzzer.torch_internals.interpreting.conditions import DeviceAssertion, Gap
from fuzzer.torch_internals.interpreting.memory import Array

# NumPy has no such types, so the interpreter keeps their bits in unsigned integers.
_NARROW = {"bf16": torch.bfloat16, "fp8e4nv": torch.float8_e4m3fn, "fp8e5": torch.float8_e5m2}
_BITS = {1: torch.uint8, 2: torch.uint16}
_LIBDEVICE: dict[str, Callable[..., Any]] = {
    "nearbyint": torch.round,
    "rint": torch.round,
    "llrint": torch.round,
    "round": lambda x: x.trunc() + (2 * x.frac()).trunc(),
    "fabs": torch.abs,
    "finite": torch.isfinite,
    "powi": torch.pow,
    "cbrt": lambda x: x.abs().pow(1 / 3).copysign(x),
    "rcp": torch.reciprocal,
    "fma": lambda x, y, z: x.double() * y + z,
    "ldexp": lambda x, n: torch.from_numpy(np.ldexp(x.numpy(), n.numpy())),
    "ilogb": lambda x: torch.frexp(x).exponent - 1,
    "tgamma": lambda x: x.lgamma().exp() * torch.where((x < 0) & (x.floor() % 2 == 1), -1, 1),
    "cyl_bessel_i0": torch.special.i0,
    "cyl_bessel_i1": torch.special.i1,
    "j0": torch.special.bessel_j0,
    "j1": torch.special.bessel_j1,
    "y0": torch.special.bessel_y0,
    "y1": torch.special.bessel_y1,
    **{f"{width}{name}": getattr(torch, name) for width in "fd" for name in ("add", "sub", "mul", "div", "sqrt")},
}
# These mean the same in torch.
_ALIKE = """acos acosh asin asinh atan atan2 atanh ceil copysign cos cosh erf erfc erfcx erfinv exp exp2 expm1 floor
fmax fmin fmod hypot isfinite isinf isnan lgamma log log10 log1p log2 nextafter pow rsqrt signbit sin sinh sqrt tan tanh
trunc"""
_LIBDEVICE |= {name: getattr(torch, name, None) or getattr(torch.special, name) for name in _ALIKE.split()}

_INSTRUCTION = re.compile(r"(rcp|fma|ex2|lg2)\.(?:approx|rn)(?:\.ftz)?\.f32 \$0, \$1(, \$2, \$3)?;")
_numpy_type = functools.cache(interpreter._get_np_dtype)


def numpy_type(dtype: Any) -> Any:
    return np.dtype(np.uint64) if dtype.scalar.is_ptr() else _numpy_type(dtype.scalar)


def numbers(handle: Any) -> Array:
    data: Array = handle.data
    if (name := handle.dtype.scalar.name) not in _NARROW:
        return data
    return torch.from_numpy(np.array(data)).view(_NARROW[name]).float().numpy()


def handle_of(values: Array, dtype: Any) -> Any:
    """Rounds to the nearest. A GPU's conversions to float8 saturate."""
    if (narrow := _NARROW.get(dtype.name)) is None:
        return TensorHandle(values.astype(numpy_type(dtype), copy=False), dtype)
    wide = torch.from_numpy(values.astype(np.float32))
    if narrow.itemsize == 1:
        wide = wide.clamp(torch.finfo(narrow).min, torch.finfo(narrow).max)
    return TensorHandle(wide.to(narrow).view(_BITS[narrow.itemsize]).numpy(), dtype)


class Builder(InterpreterBuilder):  # type: ignore[misc]
    def get_bf16(self, value: float) -> Any:
        return handle_of(np.array([value]), tl.bfloat16)

    def get_all_ones_value(self, dtype: Any) -> Any:
        return TensorHandle(~np.zeros(1, numpy_type(dtype)), dtype.scalar)

    def cast_impl(self, source: Any, dtype: Any) -> Any:
        return handle_of(numbers(source), dtype.scalar)

    def create_fp_to_fp(self, source: Any, dtype: Any, rounding: Any) -> Any:
        if rounding == ir.ROUNDING_MODE.RTZ:
            raise Gap("a conversion that rounds toward zero")
        return self.cast_impl(source, dtype)

    def binary_op(self, first: Any, second: Any, operation: Any) -> Any:
        if first.data.dtype == bool and operation in (np.add, np.subtract):
            operation = np.not_equal  # one bit wraps around
        result = operation(numbers(first), numbers(second))
        return handle_of(result, tl.int1 if result.dtype == bool else first.dtype.scalar)

    def unary_op(self, operand: Any, operation: Any) -> Any:
        return handle_of(operation(numbers(operand)), operand.dtype.scalar)

    def create_minnumf(self, first: Any, second: Any) -> Any:
        return self.binary_op(first, second, np.fmin)

    def create_maxnumf(self, first: Any, second: Any) -> Any:
        return self.binary_op(first, second, np.fmax)

    def create_fma(self, x: Any, y: Any, z: Any) -> Any:
        return handle_of(numbers(x).astype(np.float64) * numbers(y) + numbers(z), z.dtype.scalar)

    def create_erf(self, operand: Any) -> Any:
        return _in_torch(torch.erf, [operand], operand.dtype)

    def create_dot(self, first: Any, second: Any, total: Any, *_: Any) -> Any:
        sums = numbers(total)
        product = np.matmul(numbers(first).astype(sums.dtype), numbers(second).astype(sums.dtype))
        return handle_of(product + sums, total.dtype.scalar)

    def create_extern_elementwise(self, _: str, __: str, symbol: str, operands: Any, dtype: Any, ___: bool) -> Any:
        """A symbol ends in `f` for float32, and some in `d` for float64."""
        name = symbol.removeprefix("__nv_").removeprefix("fast_").removesuffix("_rn")
        if (function := _LIBDEVICE.get(name) or _LIBDEVICE.get(name[:-1] * (name[-1] in "fd"))) is None:
            raise Gap(f"libdevice's {name}")
        return _in_torch(function, operands, dtype)

    def create_inline_asm(self, text: str, _: str, operands: Any, types: Any, *__: Any) -> Any:
        if not (match := _INSTRUCTION.fullmatch(text)):
            raise Gap("inline assembly")
        result = _in_torch(_LIBDEVICE[{"ex2": "exp2", "lg2": "log2"}.get(match[1], match[1])], operands, tl.float32)
        return SimpleNamespace(get_result=lambda _: result)

    def create_assert(self, condition: Any, message: str) -> None:
        if not condition:
            raise DeviceAssertion(f"device-side assert triggered: {message}")

    def create_atomic_rmw(self, operation: Any, pointers: Any, value: Any, mask: Any, *order: Any) -> Any:
        """Sums in half precision round at each step. One round takes one update of each element."""
        dtype = value.dtype.scalar
        if operation != ir.ATOMIC_OP.FADD or dtype.primitive_bitwidth != 16:
            return super().create_atomic_rmw(operation, pointers, value, mask, *order)
        addresses, live = interpreter._interpreter.updating(pointers.data, mask.data, 2)
        waiting, before = np.flatnonzero(live), np.zeros(addresses.size, value.data.dtype)
        while len(waiting):
            targets, firsts = np.unique(addresses.flat[waiting], return_index=True)
            lanes, everywhere = waiting[firsts], np.ones(len(targets), bool)
            before[lanes] = old = raw.load(targets, everywhere, before[lanes], before.dtype)
            new = self.binary_op(TensorHandle(old, dtype), TensorHandle(value.data.flat[lanes], dtype), np.add)
            raw.store(targets, new.data, everywhere)
            waiting = np.delete(waiting, firsts)
        return TensorHandle(before.reshape(addresses.shape), dtype)


def _in_torch(function: Callable[..., Any], operands: Any, dtype: Any) -> Any:
    result = function(*(torch.from_numpy(np.array(numbers(operand))) for operand in operands))
    return handle_of(result.numpy(), dtype.scalar)
