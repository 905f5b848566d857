"""The geometry of a sliding window, which the layers and their faster twins share."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np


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


class Sliding(Protocol):
    """A layer that slides a window over images."""

    def slides(self, shape: tuple[int, ...]) -> tuple[Slide, Slide]:
        """How the window moves down and across images of `shape`."""
