"""Calls that have no defined result, so that nothing which depends on one can be judged."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves


class OpenElements:
    """Follows single results that are not defined through pointwise calls, since `where` may yet drop them."""

    REASON = "a value is converted to an integer type that cannot hold it, or the sign of a NaN is read"

    def __init__(self) -> None:
        self.marks: dict[int, Tensor] = {}  # for all the elements of a storage

    def follow(self, op: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> str | None:
        """After a call. Gives the reason if it has read open elements, and it is not known where they went."""
        position, find = _LEAVING_OPEN.get(name if op.namespace in ("aten", "prims") else "", (0, None))
        if not (find or self.marks):
            return None
        operands = [arg for arg in tree_leaves((args, kwargs)) if isinstance(arg, Tensor)]
        marks = [self._of(operand) for operand in operands]
        if find and isinstance(source := args[position], Tensor):
            marks.append(find(source, result.dtype))
        if all(mark is None for mark in marks) or name.endswith("_like") or name.startswith("new_"):
            return None
        if name == "where" and len(operands) == 3:
            marks[1:] = (m if m is None else m & taken for m, taken in zip(marks[1:], (args[0], ~args[0]), strict=True))
        if not (find or torch.Tag.pointwise in op.tags) or not isinstance(result, Tensor):
            return self.REASON
        for mark in (mark for mark in marks if mark is not None and mark.any()):
            size = result.untyped_storage().nbytes() // result.element_size()
            flat = self.marks.setdefault(result.untyped_storage()._cdata, result.new_zeros(size, dtype=torch.bool))
            flat.as_strided(result.shape, result.stride(), result.storage_offset()).logical_or_(mark.to(flat.device))
        return None

    def _of(self, tensor: Tensor) -> Tensor | None:
        flat = self.marks.get(tensor.untyped_storage()._cdata) if self.marks else None
        return None if flat is None else flat.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def why_undefined(name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> str | None:
    """For an ATen operator, by its name without a closing underscore."""
    if name in ("native_batch_norm", "cudnn_batch_norm") and args[5]:
        storages = [arg.untyped_storage()._cdata if isinstance(arg, Tensor) else i for i, arg in enumerate(args[:5])]
        if any(storages.count(written) > 1 for written in storages[3:]):
            return f"{name} updates a statistic that it also reads as another operand"
    if "mm" in name and kwargs.get("alpha") == 0 and not all(matrix.isfinite().all() for matrix in args[1:3]):
        return "whether alpha=0 passes a NaN on is up to the BLAS library"
    converts = name in ("sum", "nansum", "prod", "cumsum", "cumprod") and kwargs.get("dtype")
    if converts and _overflowing(args[0], kwargs["dtype"]) is not None:
        return f"{name} converts a value to an integer type that cannot hold it"
    if name.startswith("max_unpool") and args[1].numel():
        places, order = args[1].flatten(-int(name[-2])).sort()
        if ((places.diff() == 0) & (args[0].flatten(-int(name[-2])).gather(-1, order).diff() != 0)).any():
            return f"{name} writes two values to one element"
    if name in ("bucketize", "searchsorted") and kwargs.get("sorter") is None:
        edges = torch.atleast_1d(args[name == "bucketize"])
        if edges.isnan().any() or not (edges[..., :-1] <= edges[..., 1:]).all():
            return f"{name} is given boundaries that are not sorted"
    return None


def why_left_open(name: str, made: Sequence[Tensor]) -> str | None:
    """For the tensors that a call has written. Which of several values an element keeps depends on the kernel."""
    if name.startswith(("empty", "new_empty", "as_strided", "fill", "zero")) or not any(map(_overlaps_itself, made)):
        return None
    return f"{name} writes to a tensor whose elements overlap"


def _overlaps_itself(tensor: Tensor) -> bool:
    """Leaving out broadcast dimensions, for which torch refuses the write or makes a copy."""
    if tensor.layout is not torch.strided or tensor.is_contiguous():
        return False
    steps = sorted((step, size) for step, size in zip(tensor.stride(), tensor.shape, strict=True) if step and size > 1)
    reach = list(itertools.accumulate(((size - 1) * step for step, size in steps), initial=0))
    if all(step > reached for (step, _), reached in zip(steps, reach, strict=False)):
        return False
    places = torch.arange(reach[-1] + 1).as_strided([size for _, size in steps], [step for step, _ in steps])
    return places.numel() > reach[-1] + 1 or bool(places.unique().numel() < places.numel())


def _overflowing(source: Tensor, target: torch.dtype) -> Tensor | None:
    if not source.is_floating_point() or target.is_floating_point or target.is_complex or target is torch.bool:
        return None
    limits = torch.iinfo(target)
    fits = (source > limits.min - 1.0) & (source < limits.max + 1.0)
    return None if fits.all() else ~fits


def _not_numbers(source: Tensor, _: torch.dtype) -> Tensor | None:
    return marks if (marks := source.isnan()).any() else None


# By operator, the operand that decides, and what finds the elements of it that leave the result open.
_LEAVING_OPEN = {
    **dict.fromkeys(("_to_copy", "convert_element_type"), (0, _overflowing)),
    "copy": (1, _overflowing),
    "signbit": (0, _not_numbers),
    "copysign": (1, _not_numbers),
}
