"""Calls whose result torch leaves open, so that two right implementations may differ."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


def why_undefined(name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> str | None:
    """For an ATen operator, by its name without a closing underscore."""
    if name in ("_to_copy", "copy", "convert_element_type"):
        source, target = (args[1], args[0].dtype) if name == "copy" else (args[0], kwargs.get("dtype", args[-1]))
        if isinstance(target, torch.dtype) and isinstance(source, Tensor) and _overflows(source, target):
            return f"a value that {target} cannot hold is converted to it"
    if name in ("index_put", "scatter", "index_copy") and _collides(name, args, kwargs):
        return f"{name} writes one element twice, and either value may stay"
    return None


def _overflows(source: Tensor, target: torch.dtype) -> bool:
    if not source.is_floating_point() or target.is_floating_point or target.is_complex or target is torch.bool:
        return False
    limits = torch.iinfo(target)
    return not bool(((source > limits.min - 1.0) & (source < limits.max + 1.0)).all())


def _collides(name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    counts = torch.zeros(args[0].shape, dtype=torch.int32, device=args[0].device)
    if name == "index_put":
        if (args[3:] or [kwargs.get("accumulate")])[0] or args[2].numel() == 1:
            return False
        counts = torch.ops.aten.index_put(counts, args[1], counts.new_ones(()), True)
    elif name == "index_copy":
        return bool(args[2].unique().numel() < args[2].numel())
    elif isinstance(args[3], Tensor) and "reduce" not in kwargs:
        counts.scatter_add_(args[1], args[2].long(), torch.ones_like(args[2], dtype=torch.int32))
    return bool((counts > 1).any())
