"""Records the ATen calls of one eager run, forward and backward, so that they can be run again in float64.

A tensor is recorded as a place in a storage. Views, in-place updates and aliased inputs then need no special case.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from oracles import choices
from oracles.modes import PlainCalls, draws, is_unwritten, name_of, written_by
from oracles.pieces import PIECE
from oracles.undefined import OpenElements, why_left_open, why_undefined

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
    `obstacle` says why the step cannot be replayed. It `is_open` if nothing can be known of its result from one run:
    it draws, or torch does not define it. It `chooses` if torch allows it several results.
    """

    op: Any
    args: list[Any]
    kwargs: dict[str, Any]
    operands: list[Place]
    results: list[Place | None]
    written: list[Place]
    tf32: bool
    obstacle: str | None
    is_open: bool = False
    chooses: bool = False

    @property
    def name(self) -> str:
        return name_of(self.op)

    @property
    def made(self) -> list[Place]:
        return [place for place in self.results if place] + self.written


class Tape(PlainCalls):
    """It keeps no intermediate result alive, so a recorded run needs little more memory than a plain one.

    It `has_gaps` if a replay may not vary as the run could: values went through Python, memory was left as it was
    found, or a call had a choice. `ties` has those choices that are indices, by their storage.
    """

    def __init__(self, keeps_draws: bool = False) -> None:
        """With `keeps_draws`, what a random operator gave counts as an input."""
        super().__init__()
        self._keeps_draws = keeps_draws
        self.steps: list[Step] = []
        self.initial: dict[int, Tensor] = {}  # the contents of each storage that the run did not make
        self.borrowed: set[int] = set()  # those of `initial` that are no copy: they are large, and nothing writes them
        self.sizes: dict[int, int] = {}
        self.has_gaps = False
        self.ties: dict[int, choices.Ties] = {}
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
        return self._open.REASON if self.is_undefined(place) else self._oddity(place)

    def depending_on(self, is_source: Callable[[Step], bool]) -> set[int]:
        """The storages that such steps make, and those that are computed from them."""
        reached: set[int] = set()
        for step in self.steps:
            if is_source(step) or any(place.storage in reached for place in step.operands):
                # Python reads the value of a step that makes nothing, and anything may depend on it.
                reached.update([place.storage for place in step.made] or self.sizes)
        return reached

    def is_undefined(self, place: Place) -> bool:
        return place.storage in self._open.marks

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

    def call(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        placed_args, placed_kwargs = self._placed(args), {key: self._placed(value) for key, value in kwargs.items()}
        name, updated = name_of(op), list(written_by(op, args, kwargs))
        written = [self.place(tensor) for tensor in updated]
        for place in written:
            self._copy(place.storage)
            self.ties.pop(place.storage, None)
        undefined = why_undefined(name, args, kwargs) if op.namespace in ("aten", "prims") else None
        result = op(*args, **kwargs)
        new = [t if isinstance(t, Tensor) and self._is_new(t) else None for t in flatten(result)]
        results = [None if t is None else self.place(t, made_here=True) for t in new]
        is_read = torch.Tag.data_dependent_output in op.tags
        self.has_gaps |= is_read or is_unwritten(name) or name == "lift_fresh"
        # Anything else is a view, which a Place already describes.
        if written or any(results) or is_read:
            operands = places_in([placed_args, list(placed_kwargs.values())])
            undefined = undefined or self._open.follow(op, name, args, kwargs, result)
            undefined = undefined or why_left_open(name, [*updated, *(t for t in new if t is not None)])
            if draws(op, args, kwargs):
                if self._keeps_draws and isinstance(result, Tensor) and (operands == written or "like" in name):
                    self._keep(result)
                    return result
                undefined = f"{op} {DRAWS}"
            chooses = op.namespace == "aten" and self._has_choice(name, choices.arguments(op, args, kwargs), result)
            obstacle = undefined or next(filter(None, map(self._oddity, operands + places_in(results))), None)
            tf32 = any(place.device.type == "cuda" for place in operands) and _allows_tf32(name)
            self.steps.append(
                Step(
                    op, placed_args, placed_kwargs, operands, results, written, tf32, obstacle, bool(undefined), chooses
                )
            )
        return result

    def call_opaque(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError(f"it calls {op}")

    def _has_choice(self, name: str, given: dict[str, Any], result: Any) -> bool:
        if not choices.has_choice(name, given, result):
            return False
        self.has_gaps = True
        if given.get("sorted", True) and (ties := choices.ties_of(name, given, result)):
            self.ties[self.place(result[1]).storage] = ties
        return True

    def _keep(self, drawn: Tensor) -> None:
        places = [self.place(drawn), self.place(drawn.clone())]
        self.steps.append(Step(torch.ops.aten.copy_.default, places, {}, places, [None], places[:1], False, None))

    def _is_new(self, tensor: Tensor) -> bool:
        return tensor.untyped_storage()._cdata not in self.sizes


def places_in(value: Any) -> list[Place]:
    return [item for item in flatten(value) if isinstance(item, Place)]


def flatten(value: Any) -> list[Any]:
    return [leaf for item in value for leaf in flatten(item)] if isinstance(value, list | tuple) else [value]


def _allows_tf32(name: str) -> bool:
    """A product with a vector uses none in eager, but a compiler may make it a product of matrices."""
    multiplies = name.endswith(("mm", "mv", "dot", "addmm_activation"))
    return "conv" in name or (multiplies and multiplies_in_tf32())


def multiplies_in_tf32() -> bool:
    """Asking `allow_tf32` would raise in a program that has set `fp32_precision`, which follows both."""
    return bool(torch.backends.cuda.matmul.fp32_precision == "tf32")
