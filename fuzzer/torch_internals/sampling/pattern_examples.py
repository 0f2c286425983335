"""Arguments for a pattern's search function: like the examples that it was registered with, or guessed."""

import inspect
import math
from random import Random
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from fuzzer.torch_internals.finding.registrations import Registration

SMALL_ELEMENTS, MAX_ELEMENTS = 1 << 13, 1 << 20
SCALES = (2.0, 4.0, 0.5, 0.125, 3.0)
_SIZES = (2, 3, 4, 6, 8, 12, 16, 5, 7, 32)


def random_tensor(shape: Any, dtype: torch.dtype, device: str) -> Tensor:
    with torch._C.DisableTorchFunction():  # it is an input, and no call to be recorded
        data = torch.randn(shape) if dtype.is_floating_point or dtype.is_complex else torch.randint(2, shape)
        return data.to(device, dtype)


def arguments_for(pattern: Registration, choice: Random, device: str, dtypes: list[torch.dtype]) -> list[Any]:
    names = list(inspect.signature(pattern.search).parameters)
    if pattern.examples is None:
        size, rank, dtype = choice.choice((4, 8, 16)), choice.choice((2, 2, 3, 4)), choice.choice(dtypes)
        given = iter([_guessed(choice, size, rank, dtype, device) for _ in names])
    else:
        given = iter(_varied(pattern.examples, choice, device, dtypes))
    return [pattern.scalars[name] if name in pattern.scalars else next(given) for name in names]


def _guessed(choice: Random, size: int, rank: int, dtype: torch.dtype, device: str) -> Tensor:
    """With one size throughout, most operators take any operands. The mutator tells the sizes apart later."""
    shape = choice.choices([(size,) * rank, (size,), (size, size), (1,), ()], (10, 4, 1, 1, 0.5))[0]
    odd = (torch.int64, torch.bool, torch.int8, torch.float32)
    return random_tensor(shape, choice.choice(odd) if choice.random() < 0.12 else dtype, device)


def _varied(examples: tuple[Any, ...], choice: Random, device: str, dtypes: list[torch.dtype]) -> Any:
    """Other sizes and another dtype are best chosen here, where the function works out what follows from them."""
    tensors = [leaf for leaf in tree_leaves(examples) if isinstance(leaf, Tensor)]
    largest = max((tensor.numel() for tensor in tensors), default=0)
    old = sorted({size for tensor in tensors for size in tensor.shape if size > 1})
    sizes: dict[int, int] = {}
    if largest > MAX_ELEMENTS or choice.random() < (0.85 if largest > SMALL_ELEMENTS else 0.4):
        sizes = dict(zip(old, choice.sample(_SIZES[:7] if len(old) < 7 else _SIZES * len(old), len(old)), strict=True))
    own = next((tensor.dtype for tensor in tensors if tensor.is_floating_point() and tensor.itemsize > 1), None)
    dtype = own if own in dtypes and choice.random() < 0.7 else choice.choice(dtypes)

    def like(example: Tensor) -> Any:
        # A number cannot be a pattern's parameter, so examples have a tensor without dimensions in its place.
        if not example.dim() and example.is_floating_point() and choice.random() < 0.7:
            return choice.choice(SCALES)
        shape = [sizes.get(size, size) for size in example.shape]
        tensor = random_tensor(shape, dtype if example.dtype == own else example.dtype, device)
        tensor = tensor.new_empty_strided(shape, _strides_like(example, shape)).copy_(tensor)
        return tensor.requires_grad_(example.requires_grad)

    return tree_map_only(Tensor, like, list(examples))


def _strides_like(example: Tensor, shape: list[int]) -> list[int]:
    """In the same order and with the same gaps, which decide whether a reshape is traced as a view or as a copy."""
    strides, own_extent, extent = [0] * len(shape), 1, 1
    for dim in sorted(range(len(shape)), key=lambda dim: (example.stride(dim), -dim)):
        strides[dim] = extent * max(math.ceil(example.stride(dim) / own_extent), 1)
        own_extent, extent = max(example.stride(dim) * example.size(dim), own_extent), strides[dim] * max(shape[dim], 1)
    return strides
