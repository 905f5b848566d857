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

PASS = 70e6
"""Starting an operation on several threads."""

MOVED_ENTRY, READ_RUN = 20, 1200
"""An entry that a `PixelMap` writes, and a run that it reads."""

TURNED_ENTRY, SWAPPED_ENTRY = 150, 1500
"""An entry of an image that is transposed for XLA's dw, and of one that changes its order."""

PRODUCT, OPERAND, DW_OPERAND = 9.5, 210, 320
"""In a matmul, a multiplication and an entry of a long operand. Summing over it costs more."""

XLA_OUTPUT, XLA_PRODUCT, POOLED_ENTRY = 1000, 11, 300
"""In XLA's convolution, an output and a multiplication. Then an entry that is pooled apart."""

NARROW, NARROW_TAP, NARROW_ENTRY, ODD_ENTRY = 16, 2200, 140, 460
"""Up to so many features, XLA copies each patch: a pixel of it, and a channel. Channels that do
not come in eights cost more. With more features, fewer channels than this save nothing."""

POOLING_READS = 8
"""Finding a window's winner and paying it cost so many reads for each of its entries."""

PANEL = 32
"""A matmul computes this many columns at once."""

FIRST_CHANNELS = 4
"""A layer with no more channels is taken to be the first, whose dx nothing reads."""

LONGEST_SIDE, MOST_ENTRIES = 512, 2**26
"""No image with a longer side is tiled, nor any into more entries, which bounds the memory."""


class Route(NamedTuple):
    """A tiling, or None for XLA's convolution, and its cost."""

    tiling: Tiling | None
    cost: float


@lru_cache(maxsize=256)
def cheapest(conv: Conv, shape: tuple[int, ...], order: str, pooled: bool, trains: bool) -> Route:
    """The best route for images in `order`, whose `shape` is given with the channels last."""
    job = _Job(conv, shape, order, trains)
    found = tilings(conv.slides(shape), order, pooled) if max(shape[1:3]) <= LONGEST_SIDE else ()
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
