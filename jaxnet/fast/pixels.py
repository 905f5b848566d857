"""Sparse linear maps on the pixels of batch-last images.

Batch-last images have the axes `(channel, row, column, example)`. *Tiles* have two more in front,
for the row and the column within a tile. However a map moves the pixels, its innermost loop runs
over neighbouring examples, so it vectorises for any kernel, stride and number of channels.
"""

import operator
from collections.abc import Iterable
from functools import reduce
from typing import NamedTuple

import numpy as np
from jax import Array, lax

from jaxnet.fast.apart import apart


class Term(NamedTuple):
    """For each `(entry, tile)` of a result along one axis: where to read, and with what weight."""

    entry: np.ndarray
    tile: np.ndarray
    weight: np.ndarray


class PixelMap:
    """A constant linear map from tiles to tiles: one matrix down the image and one across it.

    Each matrix has the axes `(entry out, tile out, entry in, tile in)` and is mostly zeros.
    """

    def __init__(self, down: np.ndarray, across: np.ndarray) -> None:
        self.down, self.across = down, across

    def transpose(self) -> "PixelMap":
        """The map that takes gradients back."""
        return PixelMap(self.down.transpose(2, 3, 0, 1), self.across.transpose(2, 3, 0, 1))

    def __call__(self, tiles: Array) -> Array:
        """The mapped tiles, made in one pass."""
        if _is_identity(self.down) and _is_identity(self.across):
            return tiles
        return apart(self._apply, tiles)

    def _apply(self, tiles: Array) -> Array:
        # One axis after the other, so that equal neighbours cancel exactly and ties stay ties.
        def along(row: Term) -> Array:
            return total(_times(read(tiles, row, c), across(c.weight)) for c in terms(self.across))

        return total(_times(along(row), down(row.weight)) for row in terms(self.down))


def terms(matrix: np.ndarray) -> list[Term]:
    """The first non-zero of every row of `matrix`, then the second… Short rows end in zeros."""
    rows = matrix.reshape(*matrix.shape[:2], -1)
    count = np.count_nonzero(rows, axis=-1).max(initial=1)
    columns = np.argsort(rows == 0, axis=-1, kind="stable")[..., :count]
    entry, tile = np.divmod(columns, matrix.shape[3])
    weight = np.take_along_axis(rows, columns, -1)
    return [Term(entry[..., k], tile[..., k], weight[..., k]) for k in range(count)]


def read(tiles: Array, row: Term, column: Term) -> Array:
    """What two terms point at, for every channel and example."""
    _, entries, channels, height, width, examples = tiles.shape
    plane = height * width
    pixel = down(row.entry * entries * channels * plane + row.tile * width)
    pixel = pixel + across(column.entry * channels * plane + column.tile)
    channel = lax.iota(np.int32, channels).reshape(1, 1, -1, 1, 1)
    index = pixel[..., 0].astype(np.int32) + plane * channel
    rows = tiles.reshape(-1, examples)
    return rows.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)


def down(table: np.ndarray) -> np.ndarray:
    """A table by `(entry, tile)` down the image, shaped to broadcast against tiles."""
    return table[:, None, None, :, None, None]


def across(table: np.ndarray) -> np.ndarray:
    """The same across the image."""
    return table[None, :, None, None, :, None]


def total(arrays: Iterable[Array]) -> Array:
    """The sum, in order."""
    return reduce(operator.add, arrays)


def _times(tiles: Array, weight: np.ndarray) -> Array:
    return tiles if (weight == 1).all() else tiles * weight.astype(tiles.dtype)


def _is_identity(matrix: np.ndarray) -> bool:
    size = matrix.shape[0] * matrix.shape[1]
    return matrix.shape[:2] == matrix.shape[2:] and (matrix.reshape(size, -1) == np.eye(size)).all()
