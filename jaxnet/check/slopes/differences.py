"""Finite differences of Φ along one direction."""

from dataclasses import dataclass
from functools import cached_property, reduce
from typing import NamedTuple

import numpy as np

from jaxnet.check.access.layout import SAMPLE, Vector, length
from jaxnet.check.access.point import Point
from jaxnet.check.slopes import ladder
from jaxnet.core.trees import float_info


class Direction(NamedTuple):
    """A vector that is 0 outside `entries`."""

    entries: Vector
    values: Vector

    def dot(self, gradient: Vector) -> float:
        """The slope along this direction that a gradient stands for."""
        return float((gradient[self.entries] * self.values).sum())


def axis(entry: int) -> Direction:
    """The direction of one entry."""
    return Direction(np.array([entry]), np.ones(1))


@dataclass(frozen=True)
class Line:
    """Φ(x + t·direction), beside the gradient that is claimed for it."""

    point: Point
    direction: Direction
    claimed: Vector

    def position(self, t: float) -> Vector:
        """x + t·direction, as nearly as the dtypes allow."""
        x = self.point.x.copy()
        x[self._places] += t * self.direction.values
        return self.point.compiled.inputs.rounded(x)

    def change(self, t: float) -> tuple[Vector, float]:
        """The change in each output, and in Φ.

        Outputs are subtracted before they are summed, so those that the step leaves alone add no
        noise. The claimed gradient makes up for the rounding of the step itself.
        """
        point, places = self.point, self._places
        x = self.position(t)
        changes = point.output(x) - point.y
        changes[point.unweighted] = 0
        missed = t * self.direction.values - np.subtract(x[places], point.x[places], dtype=float)
        amends = np.einsum("i,i", self.claimed[places], missed)
        if np.isnan(amends):  # an infinite entry cannot move
            amends = np.nansum(self.claimed[places] * missed)
        return changes, float(np.einsum("i,i", changes, point.cotangent) + amends)

    def central(self, t: float, around: float = 0.0) -> float:
        """The two-sided quotient."""
        return (self.change(around + t)[1] - self.change(around - t)[1]) / (2 * t)

    def short_ladder(self) -> ladder.Samples:
        """Samples about the best step for an ordinary function."""
        point, unit = self.point, self.unit
        if len(entries := self.direction.entries) == 1:  # it may be near 0 by chance
            unit = max(unit, point.typical(point.compiled.inputs.leaf_at(entries[0])))
        return self._sample(unit * ladder.short_ladder(point.eps))

    def full_ladder(self, shift: float = 0.0, share: float = 1.0) -> ladder.Samples:
        """Samples from the smallest step that moves x, up to a share of x's size, or of 1."""
        point, (entries, values) = self.point, self.direction
        leaf = point.compiled.inputs.leaf_at(entries[0])
        size = max(float(point.sizes[entries].max()), point.typical(leaf), 1)
        unit = self.unit
        if not point.x[entries].any():  # zeros have no size: go down as far as the claim implies
            height = np.abs(point.cotangent).max() * max(
                np.abs(point.y[point.cotangent != 0]).max(initial=0), 1
            )
            implied = height / np.abs(self.direction.dot(self.claimed))
            unit = float(np.fmin(unit, implied)) or unit  # an infinite claim implies nothing
        reach = share * size / float(np.abs(values).max()) / unit
        eps = float(float_info(leaf.dtype).eps)
        return self._sample(unit * ladder.full_ladder(eps, reach, shift))

    def moved(self, steps: Vector) -> Vector:
        """The outputs that any of these steps changes, to either side."""
        changes = (self.change(t)[0] for t in (*steps, *-steps))
        return np.asarray(reduce(np.logical_or, (np.nan_to_num(c) != 0 for c in changes)))

    @cached_property
    def _places(self) -> slice | Vector:
        """The direction's entries, as a slice if they are one, which is several times faster."""
        entries = self.direction.entries
        return slice(entries[0], entries[-1] + 1) if (np.diff(entries) == 1).all() else entries

    @cached_property
    def unit(self) -> float:
        """The step that changes a usual entry of the direction by its own size."""
        entries, values = (a[:: 1 + len(a) // SAMPLE] for a in self.direction)
        moving = values != 0
        units = self.point.sizes[entries[moving]] / np.abs(values[moving])
        return float(np.median(units)) if units.any() else 1.0

    def _sample(self, steps: Vector) -> ladder.Samples:
        point = self.point
        depends = np.zeros(len(point.y), bool)

        def change(t: float) -> tuple[float, bool]:
            changes, total = self.change(t)
            moved = changes != 0
            np.logical_or(depends, moved, out=depends, where=np.isfinite(total))
            return total, not moved.any()

        quotients, still = ladder.climb(change, steps)
        # If nothing moved, any one output might have, had it more digits.
        rounding = length(point.rounding[depends]) if depends.any() else point.rounding.max()
        size = max(rounding / point.eps, float(np.abs(point.cotangent).max()))
        return ladder.Samples(steps, quotients, still, rounding, size, point.eps)
