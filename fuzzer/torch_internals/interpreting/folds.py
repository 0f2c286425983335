"""Reductions and scans that combine whole blocks, where the interpreter's own call Python for each element."""

from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime.interpreter import TensorHandle

from fuzzer.torch_internals.interpreting.arithmetic import handle_of, numbers
from fuzzer.torch_internals.interpreting.memory import Array
from fuzzer.torch_internals.interpreting.shapes import block_type


def reduce(input: Any, axis: Any, combine_fn: Any, keep_dims: Any = False, **_: Any) -> Any:
    """Neighbours are paired, which keeps the order for a function that does not commute."""
    if isinstance(input, tl.tensor):
        return reduce((input,), axis, combine_fn, keep_dims)[0]
    axis, rank = getattr(axis, "value", axis), input[0].handle.data.ndim
    data = [x.handle.data.ravel() if axis is None else np.moveaxis(x.handle.data, axis, 0) for x in input]
    if combine_fn is tl.standard._sum_combine and not input[0].dtype.is_bool():
        total = numbers(TensorHandle(data[0], input[0].dtype)).sum(0, keepdims=True)
        data = [handle_of(total, input[0].dtype).data]
    while len(data[0]) > 1:
        data = _combined(combine_fn, input, [part[::2] for part in data], [part[1::2] for part in data])
    if keep_dims:
        data = [part.reshape((1,) * rank) if axis is None else np.moveaxis(part, 0, axis) for part in data]
    elif data[0].ndim == 1:
        return tuple(tl.tensor(TensorHandle(part, x.dtype), x.dtype) for part, x in zip(data, input, strict=True))
    return tuple(_block(part if keep_dims else part[0], x) for part, x in zip(data, input, strict=True))


def associative_scan(input: Any, axis: Any, combine_fn: Any, reverse: Any = False, **_: Any) -> Any:
    """In each round, an element takes in the one that is twice as far behind it as in the round before."""
    if isinstance(input, tl.tensor):
        return associative_scan((input,), axis, combine_fn, reverse)[0]
    axis, step, distance = getattr(axis, "value", axis), -1 if reverse else 1, 1
    data = [np.moveaxis(x.handle.data, axis, 0)[::step] for x in input]
    while distance < len(data[0]):
        later = _combined(combine_fn, input, [np.roll(part, distance, 0) for part in data], data)
        data = [np.concatenate([old[:distance], new[distance:]]) for old, new in zip(data, later, strict=True)]
        distance *= 2
    return tuple(_block(np.moveaxis(part[::step], 0, axis), x) for part, x in zip(data, input, strict=True))


def _combined(function: Any, like: Any, left: list[Array], right: list[Array]) -> list[Array]:
    results = function(*map(_block, left, like), *map(_block, right, like))
    results = (results,) if isinstance(results, tl.tensor) else results
    if [result.dtype for result in results] != [x.dtype for x in like]:
        raise TypeError(f"{function.__name__} does not return the types of its operands")
    return [np.broadcast_to(result.handle.data, left[0].shape) for result in results]


def _block(data: Array, like: Any) -> Any:
    return tl.tensor(TensorHandle(np.ascontiguousarray(data), like.dtype), block_type(like.dtype, data.shape))
