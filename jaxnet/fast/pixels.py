"""Sparse linear maps on the pixels of images, in any order of their axes.

An order is spelt with `n`, `h`, `w` and `c` for the example, row, column and channel. *Tiles* have
two more axes, `a` and `b`, for the row and the column within a tile. A map moves whole runs of the
last axis, which is `n` or `c`, so it vectorises for any kernel and stride.
"""

import math
import operator
from collections.abc import Iterable
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
from jax import Array, lax

from jaxnet.fast.apart import apart

CHANNELS_LAST, BATCH_LAST = "nhwc", "chwn"


class Use(NamedTuple):
    """What a twin is for: images in this `order`, and a backward pass if it `trains`."""

    order: str
    trains: bool


class Term(NamedTuple):
    """For each `(entry, tile)` of a result along one axis: where to read, and with what weight."""

    entry: np.ndarray
    tile: np.ndarray
    weight: np.ndarray


class PixelMap(NamedTuple):
    """A constant linear map from the order `source` to the order `target`.

    It is one matrix down the image and one across it. Each has the axes
    `(entry out, tile out, entry in, tile in)` and is mostly zeros.
    """

    down: np.ndarray
    across: np.ndarray
    source: str
    target: str

    def transpose(self) -> "PixelMap":
        """The map that takes gradients back."""
        down, across = (matrix.transpose(2, 3, 0, 1) for matrix in self[:2])
        return PixelMap(down, across, self.target, self.source)

    @property
    def reads(self) -> int:
        """How many entries each entry of the result is made from, or 0 if it is the source."""
        if self.source == self.target and _is_identity(self.down) and _is_identity(self.across):
            return 0
        return _count_terms(self.down) * _count_terms(self.across)

    def __call__(self, array: Array, after: Array | None = None) -> Array:
        """The mapped array, made in one pass, and not before `after` is."""
        return apart(self._apply, array, after=after) if self.reads else array

    def read(self, array: Array, row: Term, column: Term) -> Array:
        """What two terms point at, for every channel and example."""
        *outer, inner = array.shape
        steps = {axis: math.prod(outer[i + 1 :]) for i, axis in enumerate(self.source[:-1])}
        (other,) = set(steps) & set("nc")
        places = (
            (lax.iota(np.int32, outer[self.source.index(other)]) * steps[other], other),
            (np.int32(row.entry * steps.get("a", 0) + row.tile * steps["h"]), "ah"),
            (np.int32(column.entry * steps.get("b", 0) + column.tile * steps["w"]), "bw"),
        )
        index = total(spread(table, axes, self.target[:-1]) for table, axes in places)
        runs = array.reshape(-1, inner)
        return runs.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)

    def _apply(self, array: Array) -> Array:
        def times(part: Array, term: Term, axes: str) -> Array:
            weight: np.ndarray = spread(term.weight.astype(part.dtype), axes, self.target)
            return part if (weight == 1).all() else part * weight

        # One axis after the other, so that equal neighbours cancel exactly and ties stay ties.
        def along(row: Term) -> Array:
            return total(times(self.read(array, row, c), c, "bw") for c in terms(self.across))

        return total(times(along(row), row, "ah") for row in terms(self.down))


def swapped(images: Array, after: Array | None = None) -> Array:
    """From the channels last to the batch last, or back, and not before `after` is made."""
    return apart(lambda images: images.swapaxes(0, 3), images, after=after)  # type: ignore[no-any-return]


def terms(matrix: np.ndarray) -> list[Term]:
    """The first non-zero of every row of `matrix`, then the second… Short rows end in zeros."""
    rows = matrix.reshape(*matrix.shape[:2], -1)
    count = _count_terms(matrix)
    columns = np.argsort(rows == 0, axis=-1, kind="stable")[..., :count]
    entry, tile = np.divmod(columns, matrix.shape[3])
    weight = np.take_along_axis(rows, columns, -1)
    return [Term(entry[..., k], tile[..., k], weight[..., k]) for k in range(count)]


def spread(table: Any, axes: str, order: str) -> Any:
    """A table with these `axes`, shaped to broadcast against an array in `order`."""
    sizes = dict(zip(axes, table.shape, strict=True))
    turned = table.transpose(np.argsort([order.find(axis) for axis in axes]))
    return turned.reshape([sizes.get(axis, 1) for axis in order])


def total(arrays: Iterable[Array]) -> Array:
    """The sum, in order."""
    return reduce(operator.add, arrays)


def _count_terms(matrix: np.ndarray) -> int:
    return int(np.count_nonzero(matrix, axis=(2, 3)).max(initial=1))


def _is_identity(matrix: np.ndarray) -> bool:
    size = matrix.shape[0] * matrix.shape[1]
    return matrix.shape[:2] == matrix.shape[2:] and (matrix.reshape(size, -1) == np.eye(size)).all()
