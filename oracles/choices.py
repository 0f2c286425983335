"""Calls for which torch allows several results: ties, writes that meet in one element, and some signs."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

_SELECTIONS = frozenset({"topk", "sort", "kthvalue", "median", "nanmedian", "mode"})
_WRITES = frozenset({"index_put", "scatter", "index_copy"})
# Of 0 and -0, eager's own loops give the first or the second, by the dtype and by the element's place in a vector.
_EXTREMES = frozenset({"maximum", "minimum", "fmax", "fmin"})
# The results of a factorization whose signs may all be flipped together.
_FACTORS = {"_linalg_eigh": (1,), "linalg_eig": (1,), "_linalg_svd": (0, 2), "linalg_qr": (0, 1)}


@dataclass(frozen=True)
class Ties:
    """The indices `chosen` along `dim`. In the place of each, that of any equal element of `source` would do."""

    source: Tensor
    chosen: Tensor
    dim: int

    def allows(self, other: Tensor, strides: Sequence[int], offset: int) -> Tensor:
        """Which elements of `other` are such indices, and name no element twice. It stands for a view of `chosen`."""
        size, count = self.source.shape[self.dim], self.chosen.numel()
        # The elements outside the view get indices that are all different, and out of range.
        whole = torch.empty_like(self.chosen).copy_(torch.arange(size, size + count).view(self.chosen.shape))
        whole.as_strided(other.shape, strides, offset).copy_(other)
        ordered, order = whole.sort(self.dim)
        again = ordered.diff(dim=self.dim, prepend=ordered.narrow(self.dim, 0, 1) - 1) == 0
        again |= again.roll(-1, self.dim)
        inside = whole.clamp(0, size - 1)
        equal = _same(self.source.gather(self.dim, inside), self.source.gather(self.dim, self.chosen))
        right = torch.empty_like(self.chosen, dtype=torch.bool).scatter_(self.dim, order, ~again)
        return right.logical_and_(equal & (inside == whole)).as_strided(other.shape, strides, offset)


def arguments(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    """By name, with the defaults."""
    defaults = {argument.name: argument.default_value for argument in op._schema.arguments}
    return defaults | dict(zip(defaults, args, strict=False)) | kwargs


def ties_of(name: str, given: dict[str, Any], result: Any) -> Ties | None:
    if name not in _SELECTIONS or not isinstance(result, tuple) or given.get("stable") or not result[1].numel():
        return None
    source, dim, chosen = given["self"], given["dim"], result[1]
    if not source.dim():
        return None
    ordered = source.sort(dim).values
    neighbours = (ordered.narrow(dim, start, source.shape[dim] - 1) for start in (0, 1))
    if not _same(*neighbours).any():
        return None
    return Ties(source.clone(), chosen if chosen.dim() == source.dim() else chosen.unsqueeze(dim), dim)


def has_choice(name: str, given: dict[str, Any], result: Any) -> bool:
    """After a call of an ATen operator, by its name without a closing underscore."""
    if name in _EXTREMES:
        return bool(_opposite_zeros(given).any())
    if name in _WRITES:
        writes = _writes(name, given)
        return writes is not None and writes[0].unique().numel() < writes[0].numel()
    return name in _FACTORS or (name == "topk" and not given["sorted"]) or ties_of(name, given, result) is not None


def choose_again(name: str, given: dict[str, Any], result: Any, variant: int) -> None:
    """Overwrites the result of a call that `has_choice`. The first wins in variant 0, the last in 1, and then any.

    Of writes that meet, the largest wins in variant 2 and the smallest in 3, so that all others lie between.
    """
    if name in _EXTREMES:
        result.masked_fill_(_opposite_zeros(given), -0.0 if variant % 2 else 0.0)
        return
    if name in _WRITES and (writes := _writes(name, given)):
        places, values = writes
        if variant in (2, 3):
            order = values.cpu().real.double().argsort(descending=variant == 3)
        else:
            order = _order(len(places), variant).flip(0)
        flat = result.flatten().to("cpu", copy=True).scatter_(0, places.cpu()[order], values.cpu()[order])
        result.copy_(flat.view(result.shape))
        return
    if name in _FACTORS:
        for position in _FACTORS[name] if variant % 2 else ():
            result[position].neg_()
        return
    source, dim, (values, chosen) = given["self"], given["dim"], result
    order = _order(source.shape[dim], variant).to(source.device)
    shuffled = source.index_select(dim, order)
    if name in ("topk", "sort"):
        best = shuffled.sort(dim=dim, descending=bool(given.get("largest") or given.get("descending")), stable=True)
        count = chosen.shape[dim]
        kept = (torch.arange(count) if given.get("sorted", True) else _order(count, variant)).to(source.device)
        values.copy_(best.values.index_select(dim, kept))
        chosen.copy_(order[best.indices.index_select(dim, kept)])
    else:
        first = _same(shuffled, values if values.dim() == source.dim() else values.unsqueeze(dim)).byte().argmax(dim)
        chosen.copy_(order[first].view(chosen.shape))


def _order(count: int, variant: int) -> Tensor:
    if variant < 2:
        return torch.arange(count).flip(0) if variant else torch.arange(count)
    return torch.randperm(count, generator=torch.Generator().manual_seed(variant))


def _opposite_zeros(given: dict[str, Any]) -> Tensor:
    first, second = given["self"], given["other"]
    return (first == 0) & (second == 0) & (first.signbit() != second.signbit())  # type: ignore[no-any-return]


def _same(first: Tensor, second: Tensor) -> Tensor:
    return (first == second) | (first.isnan() & second.isnan())


def _writes(name: str, given: dict[str, Any]) -> tuple[Tensor, Tensor] | None:
    """The flat position and the value of each write, unless they are summed or all write the same."""
    target, values = given["self"], given.get("values", given.get("src", given.get("source")))
    if given.get("accumulate") or given.get("reduce") or values is None or values.numel() == 1 or not target.dim():
        return None
    numbered = torch.arange(target.numel(), device=target.device).view(target.shape)
    if name == "index_put":
        places = torch.ops.aten.index(numbered, given["indices"])
        values = values.reshape(values.shape[max(values.dim() - places.dim(), 0) :]).expand(places.shape)
    elif name == "index_copy":
        places = numbered.index_select(given["dim"], given["index"])
    else:
        places = numbered.gather(given["dim"], given["index"])
        values = values[tuple(map(slice, places.shape))]
    return places.flatten(), values.flatten().to(target.dtype)
