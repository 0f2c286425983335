"""What a search for a named pass makes common in some of its cases.

Such a search has one pass to spend all its cases on, and the usual sizes and layouts soon have nothing more to show.
Each case stresses a few aspects and leaves the others plain, so that the pass still fires.
"""

from collections.abc import Sequence
from enum import Enum, auto

from fuzzer.sources.draw import Draw


class Feature(Enum):
    SIZES = auto()
    OFFSETS = auto()
    LAYOUTS = auto()
    NUMBERS = auto()  # alpha, beta and other scalars
    BROADCASTS = auto()  # with equal sizes, which let a wrong broadcast run
    WEIGHTS = auto()  # computed or shared, where a model usually has a parameter of its own
    COUNTS = auto()  # of siblings, and of the pieces of a split
    CALLS = auto()  # dynamic shapes and later calls
    CORNERS = auto()  # sizes of 1, scalars of 0 and broadcasts together, since a kernel's short cut may need them all


STRESSED_CHANCE = 0.5
# The last two make a case several times as slow.
_CASE_SHARES = {
    Feature.SIZES: 0.4, Feature.OFFSETS: 0.18, Feature.LAYOUTS: 0.15, Feature.NUMBERS: 0.3, Feature.BROADCASTS: 0.15,
    Feature.WEIGHTS: 0.2, Feature.COUNTS: 0.15, Feature.CALLS: 0.03, Feature.CORNERS: 0.15,
}  # fmt: skip
_SIZE_RANGES = {(1, 1): 2.0, (0, 0): 1.5, (9, 40): 3.0, (41, 130): 0.7}
_TILES = (16, 32, 48, 64, 96, 128, 192, 256, 512, 1024)
_MAX_OFFSET, _MAX_COUNT, _MAX_WIDTH = 1024, 130, 260


class Stress:
    """The stressed aspects of one case, and their values. `thresholds` are numbers that the pass's source mentions."""

    def __init__(self, draw: Draw, thresholds: Sequence[int] | None) -> None:
        """With None for `thresholds`, nothing is stressed and nothing drawn."""
        self._draw, self._thresholds = draw, thresholds or ()
        self.aspects = {
            aspect for aspect, share in _CASE_SHARES.items() if thresholds is not None and draw.chance(share)
        }
        self.at_corner = Feature.CORNERS in self.aspects
        if self.at_corner:
            self.aspects |= {Feature.NUMBERS, Feature.BROADCASTS}
            self.aspects -= {Feature.SIZES}
        # Several dimensions take this one size, since thresholds often ask the same of all of them.
        self._size = self._any_size() if Feature.SIZES in self.aspects else 0

    def strikes(self, aspect: Feature) -> bool:
        """Whether the next value of this aspect is to come from here."""
        return aspect in self.aspects and self._draw.chance(STRESSED_CHANCE)

    def size(self) -> int:
        return self._any_size() if self._draw.chance(0.35) else self._size

    def corner_size(self) -> int | None:
        """For about one of a product's three sizes."""
        return self._draw.weighted({None: 2.0, 1: 1.0, 0: 0.05}) if self.at_corner else None

    def offset(self) -> int:
        return self._near_threshold(_MAX_OFFSET) or self._draw.integer(*self._draw.weighted({(1, 8): 3, (9, 130): 1}))

    def count(self) -> int:
        return self._near_threshold(_MAX_WIDTH) or self._draw.integer(7, 34)

    def number(self) -> float:
        if self.at_corner:
            return 0
        size = self._near_threshold(_MAX_COUNT) or self._draw.pick((4, 10, 0.01, 0.25, 1.001, 1 / 3, 20.5))
        return -size if self._draw.chance(0.3) else size

    def _any_size(self) -> int:
        if near := self._near_threshold():
            return near
        if self._draw.chance(0.2):
            return self._draw.pick(_TILES) + self._draw.pick((0, 1, -1))
        return self._draw.integer(*self._draw.weighted(_SIZE_RANGES))

    def _near_threshold(self, largest: int | None = None) -> int | None:
        """Half of the time, a number on either side of a threshold, or of a multiple of one."""
        thresholds = [threshold for threshold in self._thresholds if largest is None or threshold <= largest]
        if not thresholds or not self._draw.chance(0.5):
            return None
        return self._draw.pick(thresholds) * self._draw.weighted({1: 6, 2: 1}) + self._draw.weighted(
            {0: 3, 1: 2, -1: 1}
        )
