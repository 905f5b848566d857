"""Where the windows of a convolution or a pooling fall on an image."""

from dataclasses import dataclass
from numbers import Integral
from typing import Any, Literal, TypeAlias

import numpy as np
from jax import Array

from jaxnet.core.layer import FloatLayer, Layer, LayerError

Size: TypeAlias = int | tuple[int, int]
"""One number for both axes, or `(height, width)`."""

Padding: TypeAlias = Literal["SAME", "VALID"] | int | tuple[Size, Size]
"""`"SAME"`, `"VALID"`, one number for every side, or `((top, bottom), (left, right))`."""


@dataclass(frozen=True)
class Slide:
    """A window sliding along one axis of an image.

    At its i-th stop, its a-th entry is pixel i·stride + a·dilation − before. Pixels outside
    0 … length − 1 are padding.
    """

    length: int
    size: int
    stride: int
    dilation: int
    before: int
    after: int

    @property
    def span(self) -> int:
        """How many pixels one window stretches over."""
        return (self.size - 1) * self.dilation + 1

    @property
    def count(self) -> int:
        """How many stops it makes, which is the length of the output."""
        return (self.before + self.length + self.after - self.span) // self.stride + 1

    @property
    def overhang(self) -> int:
        """How far the last window reaches past the image: negative if it leaves pixels unused."""
        return (self.count - 1) * self.stride + self.span - self.before - self.length

    def pixels(self) -> np.ndarray:
        """The pixel of each entry at each stop, shaped `(size, count)`."""
        entries, stops = np.arange(self.size), np.arange(self.count)
        return entries[:, None] * self.dilation + stops * self.stride - self.before


class ImageLayer(FloatLayer):
    """A layer on images of shape `(batch, height, width, channels)`."""

    def check_input(self, x: Array) -> None:
        super().check_input(x)
        if x.ndim != 4 or 0 in x.shape[1:]:
            hint = "; add a missing channel axis with x[..., None]" if x.ndim == 3 else ""
            raise LayerError(
                self,
                f"the input has shape {x.shape}, expected (batch, height, width, channels){hint}",
            )


def slide_over(
    layer: Layer, shape: tuple[int, ...], size: Size, stride: Size, padding: Any, dilation: Size = 1
) -> tuple[Slide, Slide]:
    """How a window moves down and across images of `shape`. It must fit at least once."""

    def along(axis: int) -> Slide:
        length = shape[1 + axis]
        entries, step, gap = (pair(setting)[axis] for setting in (size, stride, dilation))
        if padding == "SAME":  # just enough for ⌈length / stride⌉ stops, with any odd pixel last
            total = max((entries - 1) * gap - (length - 1) % step, 0)
            return Slide(length, entries, step, gap, total // 2, total - total // 2)
        return Slide(length, entries, step, gap, *((0, 0) if padding == "VALID" else padding[axis]))

    down, across = along(0), along(1)
    if down.count < 1 or across.count < 1:
        raise LayerError(
            layer,
            f"the window spans {down.span}×{across.span} pixels, expected it to fit in the "
            f"{down.length}×{across.length} image with padding {padding!r}",
        )
    return down, across


def pair(size: Size) -> tuple[int, int]:
    """`size` for each of the two axes."""
    return size if isinstance(size, tuple) else (size, size)


def settle_sizes(layer: Layer, *names: str) -> None:
    """Check the named settings and store each as a pair, so that equal layers compare equal."""
    for name in names:
        size = getattr(layer, name)
        if not all(_is_count(n, least=1) for n in _both(size)):
            raise LayerError(
                layer, f"{name} is {size!r}, expected a positive integer or a pair of them"
            )
        object.__setattr__(layer, name, tuple(map(int, _both(size))))


def settle_padding(layer: Layer, padding: Any) -> None:
    """Check `padding`, and store it as a word or as `((top, bottom), (left, right))`."""
    if not (isinstance(padding, str) and padding in ("SAME", "VALID")):
        sides = [_both(axis) for axis in _both(padding)]
        if not all(_is_count(n, least=0) for axis in sides for n in axis):
            raise LayerError(
                layer,
                f"padding is {padding!r}, expected 'SAME', 'VALID', an integer of at least 0 "
                "or ((top, bottom), (left, right))",
            )
        padding = tuple((int(before), int(after)) for before, after in sides)
    object.__setattr__(layer, "padding", padding)


def _both(setting: Any) -> tuple[Any, ...]:
    is_pair = isinstance(setting, tuple | list) and len(setting) == 2
    return tuple(setting) if is_pair else (setting, setting)


def _is_count(value: object, least: int) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool) and int(value) >= least
