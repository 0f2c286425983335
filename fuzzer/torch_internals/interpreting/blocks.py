"""The block sizes with which a kernel runs. Each is one that Inductor's own tuner could arrive at."""

import math
import re
from typing import Any

from torch._inductor.runtime.runtime_utils import next_power_of_2

from fuzzer.torch_internals.interpreting.conditions import SMALL

# Each block and each turn of its loop costs about the same whatever its size, up to about this many elements.
MAX_STEPS, MAX_BLOCK_ELEMENTS = 12, 1 << 16
BLOCK = re.compile(r"([XYZ]|R\d_)BLOCK(_\d+)?")


def chosen(tuner: Any, arguments: dict[str, Any], config: int) -> dict[str, int]:
    """`tuner` is the kernel as Inductor loads it. The first config is enlarged where it would take many steps."""
    own: dict[str, int] = dict(tuner.configs[min(max(config, 0), len(tuner.configs) - 1)].kwargs)
    if tuner.custom_kernel or not (sizes := _sizes(tuner, arguments, own)):
        return own
    if config == SMALL:
        usual, parts = chosen(tuner, arguments, 0), 4 if len(sizes) == 1 else 2
        for name, size in sizes.items():
            while usual[name] > next_power_of_2(size) // parts and _allows(tuner, own, name, usual[name] // 2):
                usual[name] //= 2
        return usual
    whole = math.prod(size for name, size in tuner.size_hints.items() if f"{name.upper()}BLOCK" not in own)
    while True:
        steps = {name: -(-size // own[name]) for name, size in sizes.items()}
        growing = [name for name in sizes if steps[name] > 2 and _allows(tuner, own, name, 2 * own[name])]
        is_large = whole * math.prod(own[name] for name in sizes) >= MAX_BLOCK_ELEMENTS
        if math.prod(steps.values()) <= MAX_STEPS or is_large or not growing:
            return own
        own[max(growing, key=steps.__getitem__)] *= 2


def _sizes(tuner: Any, arguments: dict[str, Any], config: dict[str, int]) -> dict[str, int]:
    """The length that each block divides. The parts of a combo kernel share their blocks."""
    lengths = {**tuner.inductor_meta.get("combo_grid_meta", {}), **arguments}
    sizes = {}
    for name in config:
        if match := BLOCK.fullmatch(name):
            pattern = rf"{match[1].lower()}numel{match[2] or '(_[0-9]+)?'}"
            if found := [size for key, size in lengths.items() if re.fullmatch(pattern, key) and size]:
                sizes[name] = max(found)
    return sizes


def _allows(tuner: Any, config: dict[str, int], name: str, block: int) -> bool:
    """The wrapper sizes the scratch space of blocks that work together for the configs that it knows."""
    limits, meta = tuner.coordesc_tuner, tuner.inductor_meta
    if meta["grid_type"] in ("CooperativeReductionGrid", "SplitScanGrid") or meta.get("strict_reduction_rblock"):
        return False
    if name == "XBLOCK" and config.get("RSPLIT_SIZE", block) % max(block, 1):
        return False
    if block < config[name]:
        return not limits.value_too_small(name, block) and block >= meta.get("tma_min_block_sizes", {}).get(name, 1)
    return name in limits.tunable_fields and not limits.value_too_large(name, block)
