"""Kinks and ties, where a rule is right if it blends the gradients of neighbouring points."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from jaxnet.check.access.layout import Leaf, Vector, length
from jaxnet.check.slopes.differences import Direction
from jaxnet.check.verdicts.gradients import NEIGHBOURS, Gradients
from jaxnet.check.verdicts.rooms import slack

FIRST_LOOK = 4
"""If this many neighbours show no jump, there is none."""

FEW = 4
"""With more distinct slopes than this along one entry, the samples may have missed some."""

NEGLIGIBLE = 0.01
"""A share of the spread of some slopes that does not tell them apart."""

STEADY = 16
"""A jump is this many times what the gradient drifts by on either side of it."""

TIES = 8
"""How many groups of tied entries are tried in one leaf."""

LARGEST_KINK = 100_000
"""The most entries whose subdifferential is searched as a whole."""


@dataclass(frozen=True, eq=False)
class Neighbourhood:
    """The gradients a few roundings away from the point.

    They are autodiff's if there is any. Otherwise they are the rule's own, and can only say
    where to look: finite differences then decide.
    """

    gradients: Gradients
    tolerance: Vector

    @cached_property
    def jumps(self) -> Vector:
        """The entries whose gradient is discontinuous here, yet steady on each side."""
        low, high = self._box
        if not (jumps := self._gaps(low, high)).any():
            return jumps
        drift = self.gradients.sensitivity * self.gradients.step
        return np.asarray(jumps & (high - low > STEADY * drift))

    @cached_property
    def outside(self) -> Vector:
        """The entries whose claim lies outside the range of their neighbours' gradients."""
        (low, high), claimed = self._box, self.gradients.claimed
        margin = self.tolerance + np.where(self.jumps, 0, high - low)
        return np.asarray(~((claimed >= low - margin) & (claimed <= high + margin)))

    def blends(self, direction: Direction, slopes: tuple[float, ...], margin: float) -> bool:
        """Whether these slopes are all blends of the neighbours' slopes along a direction."""
        if not self.jumps[direction.entries].any():
            return False
        seen = np.array([direction.dot(g) for g in self.gradients.neighbours(slack(self._eps))])
        seen = np.sort(seen[np.isfinite(seen)])[1:-1]  # one may have landed on a tie again
        if len(seen) < 2:
            return False
        spread = seen[-1] - seen[0]
        low, high = (side[direction.entries] for side in self._box)
        rooms = np.nan_to_num(np.abs(direction.values) * (high - low))
        if len(rooms) > 1 and spread > NEGLIGIBLE * rooms.max():
            margin += rooms.sum()  # no sample would find the corners of so many kinks
        elif (np.diff(seen) > NEGLIGIBLE * spread / len(seen)).sum() > FEW:
            margin += spread  # nor all the values of one entry that many kinks feed
        return all(seen[0] - margin <= slope <= seen[-1] + margin for slope in slopes)

    def ties(self, leaf: Leaf) -> Iterator[Direction]:
        """Directions that move a group of tied entries as one. The tie then has no kink."""
        x = self.gradients.formula.x
        tied = np.unique(np.abs(x[leaf.span][self.jumps[leaf.span]]))
        near = self.jumps.copy()
        near[leaf.span] = True
        for value in self.gradients.rng.permutation(tied[np.isfinite(tied)])[:TIES]:
            entries = np.flatnonzero((np.abs(x) == value) & near)
            if len(entries) > 1:
                yield Direction(entries, np.where(x[entries] < 0, -1.0, 1.0))

    def share(self, entries: Vector) -> float:
        """How much gradient the claim pays to some tied entries, over what a neighbour pays."""
        entries = entries[self.jumps[entries]]
        paid = [np.abs(g[entries]).sum() for g in self.gradients.neighbours(slack(self._eps))]
        return float(np.abs(self.gradients.claimed[entries]).sum() / np.nanmedian(paid))

    def escape(self, leaf: Leaf, positive: Gradients) -> Direction | None:
        """A direction in which the claim leaves the subdifferential of a convex or concave kink.

        This is Gilbert's search for the nearest point of a convex set. It catches a gradient
        that is valid entry by entry but too long, such as all ones for a norm at the origin.
        A positive cotangent keeps a sum of convex outputs convex.
        """
        point, entries = positive.formula, leaf.entries[self.jumps[leaf.span]]
        if not 1 < len(entries) <= LARGEST_KINK:
            return None
        radius = slack(self._eps) * float(point.sizes[entries].max())

        def towards(v: Vector) -> Vector:
            x = point.x.astype(np.float64)
            x[entries] += radius * v / np.abs(v).max()
            return positive.nearby(x)[entries]

        offsets = positive.rng.standard_normal((NEIGHBOURS, len(entries)))
        offsets = np.concatenate([offsets, -offsets])
        gradients = np.array([towards(v) for v in offsets])
        growth = gradients * offsets
        bend = np.sign(growth.sum())
        # At a convex kink, the gradient found in a direction is the steepest in that direction.
        slopes = bend * offsets @ gradients.T
        steepest = slopes.diagonal() >= slopes.max(1) - NEGLIGIBLE * np.ptp(slopes)
        if not (steepest.all() and (bend * growth.sum(0) >= 0).all()):
            return None
        target, nearest = positive.claimed[entries], gradients.mean(0)
        for _ in offsets:
            v = target - nearest
            if not length(v) > NEGLIGIBLE / 10 * length(target):
                break
            corner = towards(bend * v)
            if (target - corner) @ v > length(v) ** 2 / 10:  # a plane clearly parts the two
                return Direction(entries, v / np.abs(v).max())
            stride = corner - nearest
            nearest = nearest + np.clip(v @ stride / (stride @ stride), 0, 1) * stride
        return None

    @property
    def _eps(self) -> float:
        return self.gradients.formula.eps

    @cached_property
    def _box(self) -> tuple[Vector, Vector]:
        low, high = np.full((2, len(self.tolerance)), np.nan)
        a_few_roundings = self._eps ** (5 / 6)
        for count, gradient in enumerate(self.gradients.neighbours(a_few_roundings), 1):
            low, high = np.fmin(low, gradient), np.fmax(high, gradient)
            if count == FIRST_LOOK and not self._gaps(low, high).any():
                break
        return low, high

    def _gaps(self, low: Vector, high: Vector) -> Vector:
        steep = self._eps**0.28  # far more than a smooth gradient changes in a few roundings
        return np.asarray(high - low > steep * np.fmax(high, -low) + self.tolerance)
