"""The settings that changed code reads. Half of that code may lie behind one, and a new feature all of it."""

import re
from collections.abc import Iterable, Mapping
from random import Random

from msgspec.structs import replace

from fuzzer.diff.blocks import Block
from fuzzer.model.case import Case
from fuzzer.model.vocabulary import is_safe_setting

FLIP_CHANCE = 0.3
_SETTING = re.compile(r"\b(?:inductor_)?config(?:\.|,\s*[\"'])([\w.]+)")
# These change what a case has to look like, or make one compilation last as long as a review.
_NOT_VARIED = re.compile(r"freezing$|autotune|benchmark|cpp_wrapper|cudagraph")


def flipped_flags(blocks: Iterable[Block], defaults: Mapping[str, bool]) -> dict[str, bool]:
    """Each flag that a changed function, or a function of its file that names it, reads, with its other value."""
    texts = {text for block in blocks for place in block.places for text in place.surroundings}
    named = sorted({key for text in texts for key in _SETTING.findall(text)} & defaults.keys())
    return {key: not defaults[key] for key in named if is_safe_setting(key, True) and not _NOT_VARIED.search(key)}


def with_some(case: Case, flags: Mapping[str, bool], key: str) -> Case:
    """What the case sets itself stays."""
    choice = Random(f"{key}/flags")
    drawn = {flag: value for flag, value in flags.items() if choice.random() < FLIP_CHANCE}
    return replace(case, config=drawn | case.config)
