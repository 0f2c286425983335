"""What every sibling group shares: its width, and the one member that differs."""

from collections.abc import Mapping
from dataclasses import dataclass

from fuzzer.sources.builder import Builder
from fuzzer.sources.stress import Feature

DEFAULT_GROUP = 5
_WIDTHS = {(5, 5): 25, (2, 4): 45, (6, 8): 22, (9, 17): 5, (18, 40): 1.2, (41, 130): 0.25, (131, 512): 0.04}


@dataclass(frozen=True)
class SiblingGroup:
    """A pass groups siblings by a key. `quirk` is something that the key may have forgotten."""

    width: int
    quirk: str
    odd_members: frozenset[int]

    def has(self, quirk: str, member: int) -> bool:
        return quirk == self.quirk and member in self.odd_members


def draw_group(b: Builder, quirks: Mapping[str, float]) -> SiblingGroup:
    width = b.stress.count() if b.stress.strikes(Feature.COUNTS) else b.detail.integer(*b.detail.weighted(_WIDTHS))
    if width < DEFAULT_GROUP and not b.odd(0.03):
        b.options["min_fuse_set_size"] = 2
    quirk = b.form.weighted({"": 0.4 * sum(quirks.values()), **quirks})
    if b.detail.chance(0.25):
        return SiblingGroup(width, quirk, frozenset(range(width)))
    if width in (2, DEFAULT_GROUP) and quirk and b.detail.chance(0.7):
        width += 1  # the others still fuse if the pass rightly leaves the odd one out
    member = b.detail.weighted({0: 1, width - 1: 1, -1: 2})
    return SiblingGroup(width, quirk, frozenset({b.detail.integer(0, width - 1) if member < 0 else member}))
