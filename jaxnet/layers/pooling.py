"""Pooling: each channel's maximum or mean over windows. None of it has parameters."""

from dataclasses import KW_ONLY, dataclass
from itertools import accumulate
from typing import Any, Literal

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxnet.core.layer import LayerError, Mode, Output, Params
from jaxnet.core.trees import widen
from jaxnet.core.validate import require_count
from jaxnet.layers.windows import (
    ImageLayer,
    Padding,
    Size,
    Slide,
    settle_padding,
    settle_sizes,
    slide_over,
)


@dataclass(frozen=True)
class _SlidingPool(ImageLayer):
    """The settings that `MaxPool` and `MeanPool` share."""

    window: Size
    _: KW_ONLY
    stride: Size | None = None
    padding: Padding = "VALID"

    def __post_init__(self) -> None:
        if self.stride is None:
            object.__setattr__(self, "stride", self.window)
        settle_sizes(self, "window", "stride")
        settle_padding(self, self.padding)
        if isinstance(self.padding, tuple) and (np.max(self.padding, 1) >= self.window).any():
            raise LayerError(
                self,
                f"padding is {self.padding}, expected less than the window {self.window}, "
                "so that every window holds a pixel",
            )

    def slides(self, shape: tuple[int, ...]) -> tuple[Slide, Slide]:
        """How the window moves down and across images of `shape`."""
        return slide_over(self, shape, self.window, self.stride or self.window, self.padding)

    def check_input(self, x: Array) -> None:
        super().check_input(x)
        self.slides(x.shape)

    def gives(self, given: Output) -> Output:
        return given

    def _windows(self, x: Array) -> "_Windows":
        return _Windows(x, *(slide.pixels() for slide in self.slides(x.shape)))


@dataclass(frozen=True)
class MaxPool(_SlidingPool):
    """y = the window's largest entry, so dy goes to that one entry.

    A tie pays the first in row-major order, and padding never wins. The stride defaults to the
    window. Where windows overlap, their gradients add up.
    """

    def forward(self, params: Params, x: Array, mode: Mode) -> tuple[Array, Any]:
        y, winner = self._windows(x).max()
        return y, (x, winner)

    def backward(self, params: Params, saved: Any, dy: Array) -> tuple[Params, Array]:
        x, winner = saved
        return {}, self._windows(x).pay_winners(winner, dy)


@dataclass(frozen=True, kw_only=True)
class MeanPool(_SlidingPool):
    """y = the mean of the window's n entries, so dy / n goes to each of them.

    Padding counts towards n, as zeros, only with `count_padding`. The stride defaults to the
    window. Where windows overlap, their gradients add up.
    """

    count_padding: bool = False

    def forward(self, params: Params, x: Array, mode: Mode) -> tuple[Array, Array]:
        return self._windows(x).mean(self.count_padding), x

    def backward(self, params: Params, saved: Array, dy: Array) -> tuple[Params, Array]:
        return {}, self._windows(saved).pay_all(dy, self.count_padding)


@dataclass(frozen=True)
class PyramidPool(ImageLayer):
    """The maximum or mean over an l×l grid of bins for each level l, joined into one row.

    Of n pixels, bin i takes those from ⌊i·n / l⌋ up to ⌈(i + 1)·n / l⌉, so no bin is empty and
    any image gives channels·Σl² outputs, ordered by level, row, column and channel. Each bin
    passes its gradient back as a window of `MaxPool` or `MeanPool` does, and they add up.
    """

    levels: tuple[int, ...] = (1, 2, 4)
    kind: Literal["max", "mean"] = "max"

    def __post_init__(self) -> None:
        if not isinstance(self.levels, tuple | list) or not self.levels:
            raise LayerError(self, f"levels is {self.levels!r}, expected a tuple such as (1, 2, 4)")
        for level in self.levels:
            require_count("PyramidPool: a level", level)
        if self.kind not in ("max", "mean"):
            raise LayerError(self, f"kind is {self.kind!r}, expected 'max' or 'mean'")
        object.__setattr__(self, "levels", tuple(self.levels))

    def forward(self, params: Params, x: Array, mode: Mode) -> tuple[Array, Any]:
        grids = [self._bins(x, level) for level in self.levels]
        pooled = [bins.max() if self.kind == "max" else (bins.mean(), None) for bins in grids]
        rows = [y.reshape(len(x), np.prod(y.shape[1:])) for y, _ in pooled]
        return jnp.concatenate(rows, 1), (x, [winner for _, winner in pooled])

    def backward(self, params: Params, saved: Any, dy: Array) -> tuple[Params, Array]:
        x, winners = saved
        channels, dx = x.shape[-1], jnp.zeros_like(x)
        ends = list(accumulate(level**2 * channels for level in self.levels))
        for level, winner, row in zip(
            self.levels, winners, jnp.split(dy, ends[:-1], 1), strict=True
        ):
            bins, grid = self._bins(x, level), row.reshape(len(x), level, level, channels)
            dx += bins.pay_winners(winner, grid) if self.kind == "max" else bins.pay_all(grid)
        return {}, dx

    def gives(self, given: Output) -> Output:
        return given

    def _bins(self, x: Array, level: int) -> "_Windows":
        def lines(n: int) -> np.ndarray:
            i = np.arange(level)
            starts, stops = i * n // level, -(-(i + 1) * n // level)
            pixels = np.arange(max(stops - starts))[:, None] + starts
            return np.where(pixels < stops, pixels, -1)  # pad the shorter bins

        return _Windows(x, *map(lines, x.shape[1:3]))


class _Windows:
    """A grid of windows on the images `x`, with the two pooling rules.

    Entry (a, b) of window (i, j) is pixel (rows[a, i], columns[b, j]), or padding if the image
    has no such pixel. Entries are laid out as `(batch, entry, i, j, channels)`.
    """

    def __init__(self, x: Array, rows: np.ndarray, columns: np.ndarray) -> None:
        height, width = x.shape[1:3]
        rows, columns = (
            lines.reshape(-1, *lines.shape[2:])
            for lines in np.broadcast_arrays(rows[:, None, :, None], columns[:, None, :])
        )
        self.x = x
        self.pixels = np.s_[:, rows.clip(0, height - 1), columns.clip(0, width - 1)]
        real = (rows >= 0) & (rows < height) & (columns >= 0) & (columns < width)
        self.real = real[None, ..., None]

    def max(self) -> tuple[Array, Array]:
        """Each window's maximum, and which entry it is. A NaN counts as the largest."""
        entries = jnp.where(self.real, self.x[self.pixels], -jnp.inf)
        # Where every pixel is −∞ too, the first real entry wins and not the padding before it.
        winner = jnp.maximum(entries.argmax(1), self.real.argmax(1))
        # Selecting the winner makes autodiff pay it alone, where `max` would split a tie.
        return jnp.where(self._is(winner), entries, 0).sum(1), winner

    def pay_winners(self, winner: Array, dy: Array) -> Array:
        """The gradient of `max`."""
        return self._add_up(jnp.where(self._is(winner), dy[:, None], 0))

    def mean(self, count_padding: bool = False) -> Array:
        """Each window's mean."""
        total = widen(jnp.where(self.real, self.x[self.pixels], 0)).sum(1)
        return self._per_entry(total, count_padding).astype(self.x.dtype)

    def pay_all(self, dy: Array, count_padding: bool = False) -> Array:
        """The gradient of `mean`."""
        share = self._per_entry(widen(dy), count_padding)
        return self._add_up(jnp.where(self.real, share[:, None], 0))

    def _is(self, winner: Array) -> Array:
        return winner[:, None] == np.arange(self.real.shape[1]).reshape(1, -1, 1, 1, 1)

    def _per_entry(self, total: Array, count_padding: bool) -> Array:
        return total / jnp.asarray((self.real | count_padding).sum(1), total.dtype)

    def _add_up(self, dentries: Array) -> Array:
        """For each pixel, the sum over the entries that it appears as."""
        dx = jnp.zeros_like(self.x, dentries.dtype).at[self.pixels].add(dentries)
        return dx.astype(self.x.dtype)
