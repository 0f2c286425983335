"""Records the ATen calls of one eager run, forward and backward, so that they can be run again in float64.

A tensor is recorded as a place in a storage. Views, in-place updates and aliased inputs then need no special case.
"""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch._C import DispatchKey
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode

from oracles.pieces import PIECE
from oracles.undefined import OpenElements, why_undefined

DRAWS = "draws random numbers"


class Unjudgeable(Exception):
    """No float64 reference can be had for this run; the message says why."""


@dataclass(frozen=True, slots=True)
class Place:
    storage: int
    dtype: torch.dtype
    device: torch.device
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int

    @property
    def numel(self) -> int:
        return math.prod(self.shape)


@dataclass(frozen=True, slots=True)
class Step:
    """`args` and `kwargs` have a Place for each tensor, and `operands` lists them.

    `written` are the operands that the operator changes, and `results` has None for what is not a new tensor.
    `obstacle` says why the step cannot be replayed.
    """

    op: Any
    args: list[Any]
    kwargs: dict[str, Any]
    operands: list[Place]
    results: list[Place | None]
    written: list[Place]
    tf32: bool
    obstacle: str | None

    @property
    def name(self) -> str:
        """Without the overload, and the same for an update in place."""
        return _name_of(self.op)

    @property
    def made(self) -> list[Place]:
        return [place for place in self.results if place] + self.written


class Tape(TorchDispatchMode):
    """It keeps no intermediate result alive, so a recorded run needs little more memory than a plain one."""

    supports_higher_order_operators = True

    def __init__(self, keeps_draws: bool = False) -> None:
        """With `keeps_draws`, what a random operator gave counts as an input."""
        super().__init__()
        self._keeps_draws = keeps_draws
        self.steps: list[Step] = []
        self.initial: dict[int, Tensor] = {}  # the contents of each storage that the run did not make
        self.borrowed: set[int] = set()  # those of `initial` that are no copy: they are large, and nothing writes them
        self.sizes: dict[int, int] = {}
        self._dtypes: dict[int, torch.dtype] = {}
        self._open = OpenElements()
        self._seen: list[StorageWeakRef] = []  # keeps the storages' addresses distinct, but not their data

    def place(self, tensor: Tensor, made_here: bool = False) -> Place:
        storage = tensor.untyped_storage()
        key = storage._cdata
        if key not in self.sizes:
            self._seen.append(StorageWeakRef(storage))
            self._dtypes[key] = tensor.dtype
            self.sizes[key] = size = storage.nbytes() // tensor.element_size()
            if not made_here:
                self.initial[key] = tensor.detach().as_strided((size,), (1,), 0)
                self.borrowed.add(key)
                if size <= PIECE:  # batch normalization writes its statistics without saying so
                    self._copy(key)
        shape, offset = tuple(tensor.shape), int(tensor.storage_offset())
        return Place(key, tensor.dtype, tensor.device, shape, tensor.stride(), offset)

    def obstacle(self, place: Place) -> str | None:
        """Why a result that lies there cannot be judged."""
        return self._open.REASON if place.storage in self._open.marks else self._oddity(place)

    def _oddity(self, place: Place) -> str | None:
        is_plain = place.dtype == self._dtypes[place.storage] and not place.dtype.is_complex
        return None if is_plain else "it uses complex numbers or reinterprets bits"

    def _copy(self, key: int) -> None:
        if key in self.borrowed:
            self.borrowed.remove(key)
            self.initial[key] = self.initial[key].to("cpu", copy=True)

    def _placed(self, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [self._placed(item) for item in value]
        return self.place(value) if isinstance(value, Tensor) else value

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if isinstance(func, torch._ops.HigherOrderOperator):
            return self._inner_calls(func, args, kwargs or {})
        kwargs = kwargs or {}
        placed_args, placed_kwargs = self._placed(args), {key: self._placed(value) for key, value in kwargs.items()}
        schema = func._schema.arguments
        given = dict(zip((argument.name for argument in schema), placed_args, strict=False)) | placed_kwargs
        written = places_in([given.get(a.name) for a in schema if a.alias_info is not None and a.alias_info.is_write])
        if "batch_norm" in func.__name__ and given.get("training") and not written:  # its schema does not say so
            written = places_in([given.get("running_mean"), given.get("running_var")])
        if torch.Tag.inplace_view in func.tags:
            written = []
        for place in written:
            self._copy(place.storage)
        undefined = func.namespace in ("aten", "prims") and why_undefined(_name_of(func), args, kwargs)
        result = func(*args, **kwargs)
        new = [t if isinstance(t, Tensor) and self._is_new(t) else None for t in flatten(result)]
        results = [None if t is None else self.place(t, made_here=True) for t in new]
        # Anything else is a view, which a Place already describes.
        if written or any(results) or torch.Tag.data_dependent_output in func.tags:
            operands = places_in(list(given.values()))
            obstacle = next(filter(None, map(self._oddity, operands + places_in(results))), None)
            obstacle = obstacle or undefined or self._open.follow(func, _name_of(func), args, kwargs, result)
            if torch.Tag.nondeterministic_seeded in func.tags and _draws(func, given):
                if self._keeps_draws and isinstance(result, Tensor) and (operands == written or "like" in str(func)):
                    self._keep(result)
                    return result
                obstacle = f"{func} {DRAWS}"
            tf32 = any(place.device.type == "cuda" for place in operands) and _allows_tf32(func)
            self.steps.append(Step(func, placed_args, placed_kwargs, operands, results, written, tf32, obstacle))
        return result

    def _keep(self, drawn: Tensor) -> None:
        places = [self.place(drawn), self.place(drawn.clone())]
        self.steps.append(Step(torch.ops.aten.copy_.default, places, {}, places, [None], places[:1], False, None))

    def _inner_calls(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """A higher-order operator is recorded as the calls that it makes. Those of a Triton kernel cannot be seen."""
        if "kernel" in func.name() or (plain := func.py_kernels.get(DispatchKey.CompositeExplicitAutograd)) is None:
            raise NotImplementedError(f"it calls {func}")
        with self:
            if func is not torch.ops.higher_order.cond:
                return plain(*args, **kwargs)
            condition, if_true, if_false, operands = args
            return (if_true if condition else if_false)(*operands)

    def _is_new(self, tensor: Tensor) -> bool:
        return tensor.untyped_storage()._cdata not in self.sizes


def _name_of(op: Any) -> str:
    return str(op.overloadpacket.__name__.removesuffix("_"))


def places_in(value: Any) -> list[Place]:
    return [item for item in flatten(value) if isinstance(item, Place)]


def flatten(value: Any) -> list[Any]:
    return [leaf for item in value for leaf in flatten(item)] if isinstance(value, list | tuple) else [value]


def _draws(func: Any, given: dict[str, Any]) -> bool:
    if "attention" in func.__name__:
        return bool(given.get("dropout_p"))
    return "dropout" not in func.__name__ or (given.get("train") is not False and given.get("p") != 0)


def _allows_tf32(func: Any) -> bool:
    """A product with a vector uses none in eager, but a compiler may make it a product of matrices."""
    name = func.overloadpacket.__name__.removesuffix("_")
    multiplies = name.endswith(("mm", "mv", "dot", "addmm_activation"))
    return "conv" in name or (multiplies and torch.backends.cuda.matmul.allow_tf32)
