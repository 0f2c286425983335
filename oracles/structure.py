"""The exact oracles: shape, dtype, aliasing and strides."""

from collections import defaultdict
from collections.abc import Iterator

import torch
from torch import Tensor

from oracles.observation import Observation
from oracles.pieces import pieces
from oracles.verdict import Kind, Status, Verdict, failure


def check_types(expected: Observation, actual: Observation) -> Verdict | None:
    if len(expected.outputs) != len(actual.outputs):
        return failure(Kind.SHAPE, f"{len(actual.outputs)} outputs, expected {len(expected.outputs)}")
    for (kind, label, want), (_, _, got) in zip(expected.tensors(), actual.tensors(), strict=True):
        if want.shape != got.shape:
            detail = f"{label} has shape {tuple(got.shape)}, expected {tuple(want.shape)}"
            return failure(Kind.SHAPE if kind is Kind.VALUES else kind, detail)
        if want.dtype != got.dtype or want.device != got.device:
            detail = f"{label} is {got.dtype} on {got.device}, expected {want.dtype} on {want.device}"
            return failure(Kind.DTYPE if kind is Kind.VALUES else kind, detail)
    return None


def check_aliasing(expected: Observation, actual: Observation) -> Verdict | None:
    """Outputs may share a storage, as batch fusion makes them do, but no element that eager keeps apart."""
    before, after = expected.inputs + expected.outputs, actual.inputs + actual.outputs
    count = len(actual.inputs)
    for first, second in _overlaps(after):
        if second >= count and not any(_overlaps([before[first], before[second]])):
            other = f"input {first}" if first < count else f"output {first - count}"
            detail = f"output {second - count} shares memory with {other}; in eager it does not"
            storages = {tensor.untyped_storage().data_ptr() for tensor in expected.inputs}
            plain = len(before) == count + 1 and before[second].untyped_storage().data_ptr() not in storages
            return Verdict(Status.FAILED, Kind.ALIAS, detail, output=None if plain else second - count)
    return None


def check_strides(expected: Observation, actual: Observation) -> Verdict | None:
    """Only dense results are held to their strides: no compiler promises to keep the gaps of a slice."""
    for i, (want, got) in enumerate(zip(expected.outputs, actual.outputs, strict=True)):
        if want.numel() and _is_dense(want) and _real_strides(want) != _real_strides(got):
            return failure(Kind.STRIDE, f"output {i} has strides {got.stride()}, expected {want.stride()}")
    return None


def _real_strides(tensor: Tensor) -> list[tuple[int, int]]:
    return [(step, size) for size, step in zip(tensor.shape, tensor.stride(), strict=True) if size > 1]


def _is_dense(tensor: Tensor) -> bool:
    wanted = 1
    for step, size in sorted(_real_strides(tensor)):
        if step != wanted:
            return False
        wanted *= size
    return True


def _overlaps(tensors: list[Tensor]) -> Iterator[tuple[int, int]]:
    """Pairs of positions whose tensors have a byte in common. Each tensor marks its bytes, so the time is linear."""
    by_storage = defaultdict(list)
    for position, tensor in enumerate(tensors):
        if tensor.numel():
            by_storage[tensor.untyped_storage().data_ptr()].append(position)
    for positions in by_storage.values():
        if len(positions) < 2:
            continue
        unit = min(tensors[position].element_size() for position in positions)
        size = tensors[positions[0]].untyped_storage().nbytes() // unit
        owners = torch.zeros(size, dtype=torch.uint8 if len(positions) < 256 else torch.int32)
        for mark, position in enumerate(positions, 1):
            tensor = tensors[position]
            width = tensor.element_size() // unit
            real = _real_strides(tensor)
            sizes = [size for step, size in real if step] + [width]
            steps = [step * width for step, _ in real if step] + [1]
            cells = owners.as_strided(sizes, steps, int(tensor.storage_offset()) * width)
            marks = {found for piece in pieces(cells) for found in _marks_in(piece)}
            yield from ((positions[found - 1], position) for found in sorted(marks - {0}))
            cells.fill_(mark)


def _marks_in(cells: Tensor) -> list[int]:
    low, high = int(cells.amin()), int(cells.amax())
    return [low] if low == high else cells.flatten().bincount().nonzero().flatten().tolist()
