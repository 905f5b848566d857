"""A leaf's gradient beside the trusted one, as a row keeps them."""

import math
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any

import numpy as np

from jaxnet.check.access.adapters import NUMPY, Array, adapter_of, is_tensor
from jaxnet.check.access.layout import Leaf, Vector, length
from jaxnet.check.access.site import Site
from jaxnet.check.access.sizes import entry_of, ratio

FEWEST = 16
"""Fewer entries than this say nothing of how much of a larger leaf is wrong."""

MOST = 0.7
"""Unless the wrong entries hold this share of the error's length, it is spread over the leaf."""


@dataclass(frozen=True, eq=False, repr=False)
class Errors:
    """The arrays are real, as a site's are, and stay on their device until they are looked at.

    Attributes:
        hand: The rule's gradient.
        trusted: The true one, with NaN where it was not measured. A survey's is on the host.
        off: The entries that are beyond their room, if there is one for each.
        x: The leaf itself.
        unit: What turns the last axis into a complex number, in the user's convention, or 0.
        index: The worst entry.
        worst: The rule's number and the true one there.
        room: How far apart they may be, if only a survey has found that entry.
    """

    hand: Array
    trusted: Array
    off: Array | None
    x: Array
    unit: complex
    index: tuple[int, ...]
    worst: tuple[complex, complex]
    room: float = math.nan

    @cached_property
    def gradients(self) -> tuple[Vector, Vector]:
        """The two in NumPy, shaped like the leaf."""
        hand, trusted = map(_on_host, (self.hand, self.trusted))
        if not self.unit:
            return hand, trusted
        return hand[..., 0] + self.unit * hand[..., 1], trusted[..., 0] + self.unit * trusted[
            ..., 1
        ]

    @cached_property
    def gaps(self) -> Vector:
        """How far each entry is off: NaN if that is unknown, and infinitely if it is not finite."""
        hand, trusted = self.gradients
        with np.errstate(all="ignore"):
            gaps = np.where(np.isfinite(hand), np.abs(hand - trusted), np.inf)
        return np.where(hand == trusted, 0, gaps)

    @cached_property
    def wrong(self) -> Vector | None:
        """Which entries of the leaf are wrong, or None if the error is spread over all of them."""
        if self.off is None:
            return None
        off, lost = NUMPY.take(self.off), np.isinf(self.gaps)
        off = np.asarray(off.any(-1) if self.unit else off)
        if lost.any():
            return np.asarray(off | lost)
        return off if _length(self.gaps[off]) >= MOST * _length(self.gaps) else None

    @property
    def share(self) -> float:
        """The length of the error over that of the true gradient."""
        return ratio(_length(self.gaps), _length(np.abs(self.gradients[1])))

    def values(self) -> Vector | None:
        """The leaf, if it is real."""
        return None if self.unit else _on_host(self.x)

    def __reduce__(self) -> tuple[Any, ...]:
        """Another process may have neither this device nor float64."""
        parts = [getattr(self, field.name) for field in fields(self)]
        return Errors, tuple(NUMPY.take(a) if adapter_of(a) is not NUMPY else a for a in parts)


def errors_of(
    site: Site, leaf: Leaf, hand: Array, trusted: Array, off: Array | None, place: int
) -> Errors:
    """The errors of a leaf at a site. `place` is that of the worst one."""
    unit = (1j if is_tensor(leaf.like) else -1j) if leaf.is_complex else 0

    def entry(array: Array) -> complex:
        on = adapter_of(array)
        if not unit:
            return entry_of(on, array, place)
        real, imaginary = (entry_of(on, array, place // 2 * 2 + part) for part in (0, 1))
        return complex(real, unit.imag * imaginary)

    index = leaf.index(leaf.span.start + place)
    x = site.x[leaf.number]
    x = x.clone() if is_tensor(x) else x  # the user's own tensor may change later
    return Errors(hand, trusted, off, x, unit, index, (entry(hand), entry(trusted)))


def _on_host(array: Array) -> Vector:
    values: Vector = NUMPY.take(array)
    return values if values.itemsize >= 4 else values.astype(np.float32)


def _length(sizes: Vector) -> float:
    """Of those that are finite."""
    return length(sizes[np.isfinite(sizes)])
