"""Pooling by passes over the entries of a window, with no copy of the windows."""

from dataclasses import dataclass
from functools import reduce
from itertools import product
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxnet.core.layer import Layer, Mode, Params
from jaxnet.core.trees import widen
from jaxnet.fast.apart import apart
from jaxnet.fast.pixels import PixelMap, spread, terms, total
from jaxnet.layers.pooling import MaxPool, MeanPool
from jaxnet.layers.windows import Slide

LARGEST_WINDOW = 49
"""The code of a twin grows with the entries in its window."""


@dataclass(frozen=True)
class PoolByEntries(Layer):
    """The twin of a `MaxPool`. It keeps one byte for each window: the number of the winner."""

    plain: MaxPool
    order: str

    def forward(self, params: Params, x: Array, mode: Mode) -> tuple[Array, Any]:
        rows, columns = self.plain.slides(x.shape)
        sides = [(0, 0), *((s.before, max(s.overhang, 0)) for s in (rows, columns)), (0, 0)]

        def pool(x: Array) -> tuple[Array, Array]:
            padded = jnp.pad(x, sides, constant_values=-jnp.inf)
            places = np.ndindex(rows.size, columns.size)
            y, winner = first_max(
                [_every(_every(padded, 1, rows, a), 2, columns, b) for a, b in places]
            )
            # Where every pixel is −∞ too, the first real entry wins and not the padding before it.
            a, b = (_holds(s).any(2).argmax(0) for s in (rows, columns))
            first_real = (a[:, None] * columns.size + b)[None, ..., None]
            return y, jnp.maximum(winner, first_real.astype(np.int8))

        y, winner = apart(pool, x)
        return y, (x, winner)

    def backward(self, params: Params, saved: Any, dy: Array) -> tuple[Params, Array]:
        x, winner = saved
        rows, columns = self.plain.slides(x.shape)
        ranks = PixelMap(_ranks(rows), _ranks(columns), self.order, self.order)

        def pay(winner: Array, dy: Array) -> Array:
            """Each pixel asks the windows that hold it whether it won."""
            shares = []
            for row, column in product(terms(ranks.down), terms(ranks.across)):
                a = spread(row.weight, "ah", self.order) - 1
                b = spread(column.weight, "bw", self.order) - 1
                number = np.where((a < 0) | (b < 0), -1, a * columns.size + b).astype(np.int8)
                won = ranks.read(winner, row, column) == number
                shares.append(jnp.where(won, ranks.read(dy, row, column), 0))
            return total(shares)

        return {}, apart(pay, winner, dy)


@dataclass(frozen=True)
class MeanByEntries(Layer):
    """The twin of a `MeanPool`, which is a linear map on the pixels.

    The plain rules treat the first and the last axis alike, so they too take either order.
    """

    plain: MeanPool
    order: str

    def forward(self, params: Params, x: Array, mode: Mode) -> tuple[Array, Array]:
        slides, means = self.plain.slides(x.shape), self._means(x)
        if means.reads <= LARGEST_WINDOW:
            return means(widen(x)).astype(x.dtype), x
        if all(s.size == s.length and s.count == 1 and not s.before for s in slides):
            return widen(x).mean((1, 2), keepdims=True).astype(x.dtype), x
        return self.plain.forward({}, x, mode)

    def backward(self, params: Params, saved: Array, dy: Array) -> tuple[Params, Array]:
        if (shares := self._means(saved).transpose()).reads <= LARGEST_WINDOW:
            return {}, shares(widen(dy))
        return self.plain.backward({}, saved, dy)

    def _means(self, x: Array) -> PixelMap:
        def along(slide: Slide) -> np.ndarray:
            members = _holds(slide).sum(0)[None, :, None, :]
            count = slide.size if self.plain.count_padding else members.sum(3, keepdims=True)
            return np.asarray(members / count)

        down, across = map(along, self.plain.slides(x.shape))
        return PixelMap(down, across, self.order, self.order)


def first_max(entries: list[Array]) -> tuple[Array, Array]:
    """The largest of `entries` at each position, and the number of the first that equals it."""
    y = reduce(jnp.maximum, entries)
    winner = jnp.zeros(y.shape, jnp.int8)
    for number in reversed(range(len(entries))):
        winner = jnp.where(entries[number] == y, number, winner)
    return y, winner


def _every(padded: Array, axis: int, slide: Slide, entry: int) -> Array:
    """One entry of every window along `axis`."""
    stop = entry + (slide.count - 1) * slide.stride + 1
    return lax.slice_in_dim(padded, entry, stop, slide.stride, axis)


def _holds(slide: Slide) -> np.ndarray:
    """By `(entry, window, pixel)`, whether that entry of that window is that pixel."""
    return np.asarray(slide.pixels()[..., None] == np.arange(slide.length))


def _ranks(slide: Slide) -> np.ndarray:
    """From windows to pixels: which entry the pixel is, counted from 1, or 0 if it is none."""
    ranks = np.tensordot(np.arange(1, slide.size + 1), _holds(slide), 1)
    return ranks.T[None, :, None, :]
