"""Triton builds and checks a block's type anew at every operation, which takes most of the interpreter's time."""

from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime.interpreter import TensorHandle

_types: dict[tuple[str, tuple[int, ...]], Any] = {}
_initialize = tl.tensor.__init__


def block_type(element: Any, shape: tuple[int, ...]) -> Any:
    if (key := (element.name, shape)) not in _types:
        _types[key] = tl.block_type(element, list(shape))
    return _types[key]


def with_element_ty(block: Any, element: Any) -> Any:
    return block_type(element, tuple(block.shape.values))


def initialize(tensor: Any, handle: Any, type: Any) -> None:
    """All but its handle follows from a tensor's type."""
    if (usual := vars(type).get("_tensor_fields")) is None:
        _initialize(tensor, None, type)
        usual = type._tensor_fields = dict(vars(tensor))
    vars(tensor).update(usual, handle=handle)


def broadcast(first: Any, second: Any) -> tuple[Any, Any]:
    """The interpreter keeps a scalar as an array of one element."""
    if not (first.type.is_block() or second.type.is_block()):
        return first, second
    ours, theirs = first.handle.data.shape, second.handle.data.shape
    shape = ours if theirs in (ours, (1,)) else np.broadcast_shapes(ours, theirs)
    return _spread(first, shape), _spread(second, shape)


def _spread(tensor: Any, shape: tuple[int, ...]) -> Any:
    data = tensor.handle.data
    if data.shape == shape and tensor.type.is_block():
        return tensor
    (spread := np.empty(shape, data.dtype))[...] = data
    return tl.tensor(TensorHandle(spread, tensor.dtype), block_type(tensor.dtype, shape))
