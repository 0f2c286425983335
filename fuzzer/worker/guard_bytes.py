"""Bytes around the inputs of generated code. A read of them gives NaN or -1, and a write to them is seen."""

import torch

from fuzzer.model.case import Case, storage_sizes
from fuzzer.model.operators import name_of
from fuzzer.model.source import GUARD_BYTE

MAX_ELEMENTS = 1 << 22


def fit(case: Case) -> bool:
    """A storage between guards cannot grow."""
    resizes = any(name_of(node).startswith(("resize", "set_")) or "out" in node.kwargs for node in case.nodes)
    return not resizes and sum(storage_sizes(case.inputs).values()) <= MAX_ELEMENTS


def are_intact(guards: list[torch.Tensor]) -> bool:
    places = {guard.device for guard in guards}
    return all(bool((torch.cat([g for g in guards if g.device == place]) == GUARD_BYTE).all()) for place in places)
