"""What the text of changed code says about the cases that reach it: settings, words, numbers and dtypes."""

import itertools
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence, Set
from random import Random
from typing import Any, NamedTuple

from msgspec.structs import replace

from fuzzer.diff.blocks import Block
from fuzzer.model.case import Case
from fuzzer.model.vocabulary import OPTION_GROUPS, device_kind, is_safe_setting
from fuzzer.sources.kernel_settings import VARIATIONS

FLIP_CHANCE, SWITCH_CHANCE, SHARED_CHANCE = 0.3, 0.7, 0.5
_SETTING = re.compile(r"\b(?:inductor_)?config(?:\.|,\s*[\"'])([\w.]+)")
# These change what a case has to look like, or make one compilation last as long as a review.
_NOT_VARIED = re.compile(r"freezing$|autotune|benchmark|cpp_wrapper|cudagraph")
_PART = re.compile(r"[A-Z]?[a-z][a-z0-9]*|[A-Z]+(?![a-z])")
_PLAIN_WORDS = frozenset({
    "is", "has", "can", "get", "set", "to", "as", "of", "with", "for", "in", "use", "enable", "create", "make", "fn",
    "inner", "codegen", "triton", "cpp", "simd", "kernel", "scheduling", "scheduler", "overrides", "node", "nodes",
})  # fmt: skip
_DTYPES = ("float16", "bfloat16", "float64", "bool", "uint8", "int8", "int16", "int32", "int64")
_NUMBER = re.compile(r"(?<![\w.])\d{2,6}(?![\w.])")


class Flip(NamedTuple):
    """Without a kind of `device`, it is for any."""

    settings: Mapping[str, Any]
    chance: float
    device: str = ""


def flipped_flags(blocks: Sequence[Block], defaults: Mapping[str, bool]) -> list[Flip]:
    """Each flag that a changed function reads, or a function of its file that names it.

    A flag that is off and is named like the changed code is switched on more often, since that may all lie behind it.
    """
    texts = {text for block in blocks for place in block.places for text in place.surroundings}
    chances, phrases = {key: FLIP_CHANCE for text in texts for key in _SETTING.findall(text)}, phrases_of(blocks)
    chances |= {key: SWITCH_CHANCE for key, is_on in defaults.items() if not is_on and phrases & _phrases(key)}
    varied = (key for key in sorted(chances.keys() & defaults.keys()) if not _NOT_VARIED.search(key))
    return [Flip({key: not defaults[key]}, chances[key]) for key in varied if is_safe_setting(key, True)]


def lifted_gates(blocks: Sequence[Block], known: Set[str]) -> list[Flip]:
    """Those of the usual variations that set a number which a changed function names, such as its threads."""
    text = " ".join(_functions(blocks))

    def is_named(settings: Mapping[str, Any]) -> bool:
        return any(type(value) is int and key.rpartition(".")[2] in text for key, value in settings.items())

    return [Flip(settings, FLIP_CHANCE) for settings in VARIATIONS if known >= settings.keys() and is_named(settings)]


def settings_behind(leads: Sequence[Sequence[Case]], known: Set[str]) -> list[Flip]:
    """`leads` has the bank's cases for each function. It may lie behind the settings that all of those share.

    The more of the functions do so, the more often those settings are used.
    """
    shared = Counter[tuple[str, tuple[tuple[str, Any], ...]]]()
    for first, *others in leads:
        common = {key: value for key, value in first.config.items() if all(c.config.get(key) == value for c in others)}
        if common and known >= common.keys() and common.keys().isdisjoint(("freezing", *OPTION_GROUPS)):
            shared[device_kind(first.device), tuple(sorted(common.items()))] += 1
    return [Flip(dict(items), SHARED_CHANCE * count / len(leads), device) for (device, items), count in shared.items()]


def phrases_of(blocks: Iterable[Block]) -> frozenset[str]:
    """Two words that follow each other in a name of the changed code, such as `mixorder`. They may name a feature."""
    places = (place for block in blocks for place in block.places)
    return frozenset(phrase for place in places for name in (*place.scope, *place.words) for phrase in _phrases(name))


def _phrases(name: str) -> set[str]:
    pairs = itertools.pairwise(part.lower() for part in _PART.findall(name))
    return {first + second.removesuffix("s") for first, second in pairs if _PLAIN_WORDS.isdisjoint((first, second))}


def callees_of(blocks: Iterable[Block]) -> frozenset[str]:
    """The names of the changed functions. One of a single word, such as `store`, would be that of many others too."""
    names = (name for block in blocks for place in block.places for name in place.scope[-1:])
    return frozenset(name for name in names if len(_PART.findall(name)) > 1)


def with_some(case: Case, flips: Iterable[Flip], key: str) -> Case:
    """What the case sets itself stays."""
    choice = Random(f"{key}/flags")
    usable = (flip for flip in flips if flip.device in ("", device_kind(case.device)))
    chosen = (flip.settings for flip in usable if choice.random() < flip.chance)
    drawn = {name: value for settings in chosen for name, value in settings.items()}
    return replace(case, config=drawn | case.config)


def words_of(blocks: Iterable[Block]) -> tuple[str, ...]:
    """Those of the changed statements, their conditions and their functions' names, whole and in parts."""
    places = [place for block in blocks for half in (block.added, block.removed) for place in half.places.values()]
    names = {name for place in places for name in (*place.scope[-1:], *place.words)}
    return tuple(sorted({word.lower().strip("_") for name in names for word in (name, *_PART.findall(name))}))


def numbers_of(blocks: Iterable[Block]) -> tuple[int, ...]:
    """Those in the changed functions, any of which may be a threshold."""
    return tuple(sorted({int(number) for text in _functions(blocks) for number in _NUMBER.findall(text)} - {0}))


def dtypes_of(blocks: Sequence[Block]) -> tuple[str, ...]:
    """Those that the changed statements name or, failing that, their functions. float32 is common enough as it is."""
    in_functions = {name for text in _functions(blocks) for name in re.findall(r"torch\.(\w+)", text)}
    named = ([name for name in _DTYPES if name in words] for words in (words_of(blocks), in_functions))
    return tuple(next(filter(None, named), ()))


def _functions(blocks: Iterable[Block]) -> set[str]:
    return {place.surroundings[0] for block in blocks for place in block.places if place.surroundings}
