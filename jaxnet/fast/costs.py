"""A model of what a convolution costs on a CPU, by XLA's own routine and by each tiling.

The figures are picoseconds on two cores with AVX-512. They are a least-squares fit to the times of
random convolutions under jax 0.10 and 0.12, and only their ratios matter.
"""

import math
from functools import lru_cache
from typing import NamedTuple

from jaxnet.fast.pixels import BATCH_LAST, PixelMap
from jaxnet.fast.tilings import Tiling, tilings
from jaxnet.layers.conv import Conv

PASS = 70e6  # starting an operation on several threads

MOVED_ENTRY = 20  # an entry that a `PixelMap` writes
READ_RUN = 1200  # a run of the last axis that it reads
SWAPPED_ENTRY = 1500  # an entry of an image that changes its order

PRODUCT = 9.5  # a multiplication in a matmul
OPERAND = 210  # an entry of the tiles or of the products, which the matmul reads or writes
DW_OPERAND = 320  # the same in dw, which sums over the tiles

XLA_OUTPUT = 1000  # an output of XLA's convolution
XLA_PRODUCT = 11  # a multiplication in it
TURNED_ENTRY = 150  # an entry that is transposed for its dw
POOLED_ENTRY = 1500  # an output that is pooled apart
NARROW_TAP = 2200  # with few features XLA copies patches: a pixel of one
NARROW_ENTRY = 140  # a channel of that pixel
ODD_ENTRY = 460  # the same, if the channels do not come in eights

NARROW = 16
"""So many features count as few. With more, fewer channels than this save XLA nothing."""

POOLING_READS = 8
"""Finding a window's winner and paying it cost so many reads for each of its entries."""

PANEL = 32
"""A matmul computes this many columns at once."""

FIRST_CHANNELS = 4
"""A layer with no more channels is taken to be the first, whose dx nothing reads."""

MOST_ENTRIES = 2**26
"""No image is cut into tiles of more entries than this, which bounds the memory."""


class Route(NamedTuple):
    """A tiling, or None for XLA's convolution, and its cost."""

    tiling: Tiling | None
    cost: float


@lru_cache(maxsize=256)
def cheapest(conv: Conv, shape: tuple[int, ...], order: str, pooled: bool, trains: bool) -> Route:
    """The best route for images in `order`, whose `shape` is given with the channels last."""
    job = _Job(conv, shape, order, trains)
    found = tilings(conv.slides(shape), order, pooled)
    routes = [Route(None, job.by_xla(pooled)), *(Route(t, job.by_tiles(t)) for t in found)]
    return min(routes, key=lambda route: route.cost)


class _Job:
    def __init__(self, conv: Conv, shape: tuple[int, ...], order: str, trains: bool) -> None:
        self.examples, self.channels, self.features = shape[0], shape[3], conv.features
        self.slides, self.is_batch_last = conv.slides(shape), order == BATCH_LAST
        self.trains, self.needs_dx = trains, trains and self.channels > FIRST_CHANNELS

    def by_xla(self, pooled: bool) -> float:
        examples, channels, features = self.examples, self.channels, self.features
        pixels, taps, stops = (
            math.prod(getattr(slide, name) for slide in self.slides)
            for name in ("length", "size", "count")
        )
        entries = examples * (pixels * channels + stops * features)
        cost = _xla(examples * stops, taps, channels, features)
        if pooled and not self.trains and features > NARROW:  # XLA then pools as it goes
            cost -= XLA_OUTPUT * examples * stops * features
        if self.trains:
            cost += _xla(taps * channels, stops, examples, features) + TURNED_ENTRY * entries
            cost += POOLED_ENTRY * examples * stops * features * pooled
        if self.needs_dx:
            cost += _xla(examples * pixels, taps, features, channels)
        return cost + SWAPPED_ENTRY * entries * (1 + self.trains) * self.is_batch_last

    def by_tiles(self, tiling: Tiling) -> float:
        cut, mix, place = tiling
        count = len(mix) * self.examples * cut.down.shape[1] * cut.across.shape[1]
        wide, deep = mix.shape[1] * self.features, mix.shape[2] * self.channels
        if count * max(wide, deep) > MOST_ENTRIES:
            return math.inf

        def matmul(rows: int, columns: int, operand: float = OPERAND) -> float:
            padded = columns if self.is_batch_last else _padded(columns)
            return float(count * (PRODUCT * rows * padded + operand * (rows + columns)))

        cost = (
            self._move(cut, self.channels) + matmul(deep, wide) + self._move(place, self.features)
        )
        if self.trains:
            cost += self._move(place.transpose(), self.features) + matmul(deep, wide, DW_OPERAND)
        if self.trains and "a" in place.target:
            runs = self.features if self.is_batch_last else self.examples
            cost += (
                POOLING_READS
                * READ_RUN
                * runs
                * math.prod(place.down.shape[:2] + place.across.shape[:2])
            )
        if self.needs_dx:
            cost += matmul(wide, deep) + self._move(cut.transpose(), self.channels)
        return cost

    def _move(self, pixels: PixelMap, channels: int) -> float:
        count = math.prod(pixels.down.shape[:2] + pixels.across.shape[:2])
        runs = channels if self.is_batch_last else self.examples
        each = MOVED_ENTRY * self.examples * channels + READ_RUN * runs * (reads := pixels.reads)
        return PASS + count * each if reads else 0


def _xla(pixels: int, taps: int, channels: int, features: int) -> float:
    if features > NARROW:
        tap = _padded(features) * XLA_PRODUCT * max(channels, NARROW)
    else:
        tap = NARROW_TAP + channels * (ODD_ENTRY if channels % 8 else NARROW_ENTRY)
    return PASS + pixels * (XLA_OUTPUT * features + taps * tap)


def _padded(columns: int) -> int:
    return -(-columns // PANEL) * PANEL
