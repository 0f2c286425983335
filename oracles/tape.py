"""Records the ATen calls of one eager run, forward and backward, so that they can be run again in float64.

A tensor is recorded as a place in a storage. Views, in-place updates and aliased inputs then need no special case.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode


class Unjudgeable(Exception):
    """No float64 reference can be had for this run; the message says why."""


@dataclass(frozen=True, slots=True)
class Place:
    storage: int
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int


@dataclass(frozen=True, slots=True)
class Step:
    """`args` and `kwargs` have a Place for each tensor. `written` are the arguments that the operator changes."""

    op: Any
    args: list[Any]
    kwargs: dict[str, Any]
    results: list[Place | None]
    written: list[Place]
    tf32: bool


class Tape(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.steps: list[Step] = []
        self.initial: dict[int, Tensor] = {}  # the contents of each storage that the run did not make
        self.sizes: dict[int, int] = {}
        self.obstacle: str | None = None
        self._first_seen: dict[int, Tensor] = {}  # keeps storages alive, so that their addresses stay distinct

    def place(self, tensor: Tensor, made_here: bool = False) -> Place:
        storage = tensor.untyped_storage()
        key = storage._cdata
        if key not in self._first_seen:
            self._first_seen[key] = tensor
            self.sizes[key] = size = storage.nbytes() // tensor.element_size()
            if not made_here:
                self.initial[key] = tensor.detach().as_strided((size,), (1,), 0).to("cpu", copy=True)
        if tensor.dtype != self._first_seen[key].dtype or tensor.is_complex():
            self.obstacle = "it uses complex numbers or reinterprets bits"
        return Place(key, tensor.dtype, tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()))

    def _placed(self, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [self._placed(item) for item in value]
        return self.place(value) if isinstance(value, Tensor) else value

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        placed_args, placed_kwargs = self._placed(args), {key: self._placed(value) for key, value in kwargs.items()}
        result = func(*args, **kwargs)
        schema = func._schema.arguments
        given = dict(zip((argument.name for argument in schema), placed_args, strict=False)) | placed_kwargs
        if torch.Tag.nondeterministic_seeded in func.tags and _draws(func, given):
            self.obstacle = f"{func} draws random numbers"
        written = [given.get(a.name) for a in schema if a.alias_info is not None and a.alias_info.is_write]
        if torch.Tag.inplace_view in func.tags:
            written = []
        known = len(self._first_seen)
        results = [self.place(t, made_here=True) if isinstance(t, Tensor) else None for t in flatten(result)]
        if written or len(self._first_seen) > known:  # anything else is a view, which a Place already describes
            on_gpu = any(isinstance(t, Tensor) and t.is_cuda for t in args)
            places = [item for item in flatten(written) if isinstance(item, Place)]
            self.steps.append(Step(func, placed_args, placed_kwargs, results, places, on_gpu and _allows_tf32(func)))
        return result


def flatten(value: Any) -> list[Any]:
    return [leaf for item in value for leaf in flatten(item)] if isinstance(value, list | tuple) else [value]


def _draws(func: Any, given: dict[str, Any]) -> bool:
    if "attention" in func.__name__:
        return bool(given.get("dropout_p"))
    return "dropout" not in func.__name__ or (given.get("train") is not False and given.get("p") != 0)


def _allows_tf32(func: Any) -> bool:
    return "conv" in func.__name__ or ("mm" in func.__name__ and torch.backends.cuda.matmul.allow_tf32)
