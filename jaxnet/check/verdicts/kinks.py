"""Kinks and ties, where a rule is right if it blends the gradients of neighbouring points."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from jaxnet.check.access.layout import Leaf, Vector
from jaxnet.check.slopes.differences import Direction, length
from jaxnet.check.verdicts.claims import Claim, Gradient, slack

NEIGHBOURS = 16
"""How many opposite pairs of neighbouring points are sampled."""


@dataclass(frozen=True, eq=False)
class Neighbourhood:
    """The gradients a few roundings away from the point.

    They are autodiff's if there is any. Otherwise they are the rule's own, and can only say
    where to look: finite differences then decide.
    """

    claim: Claim
    gradient: Gradient
    rng: np.random.Generator

    @cached_property
    def jumps(self) -> Vector:
        """The entries whose gradient is discontinuous here."""
        return self._gaps(*self._box)

    @cached_property
    def outside(self) -> Vector:
        """The entries whose claim lies outside the range of their neighbours' gradients."""
        low, high = self._box
        margin = self.claim.tolerance + np.where(self.jumps, 0, high - low)
        values = self.claim.values
        return np.asarray(~((values >= low - margin) & (values <= high + margin)))

    def blends(self, direction: Direction, measured: float, margin: float) -> bool:
        """Whether the claimed and the measured slope are both blends of the neighbours' slopes.

        Finite differences see only the two sides of a line. That is all there is to a convex
        kink, but not to the middle of three tied numbers, or to a sum of kinks of mixed sign.
        """
        if not self.jumps[direction.entries].any():
            return False
        slopes = np.array([direction.dot(g) for g in self._samples(slack(self._eps))])
        slopes = np.sort(slopes[np.isfinite(slopes)])[1:-1]  # one may have landed on a tie again
        if len(slopes) < 2:
            return False
        spread = slopes[-1] - slopes[0]
        low, high = (side[direction.entries] for side in self._box)
        rooms = np.nan_to_num(np.abs(direction.values) * (high - low))
        if len(rooms) > 1 and spread > rooms.max() / 100:
            margin += rooms.sum()  # no sample would find the corners of so many kinks
        elif (np.diff(slopes) > spread / 1000).sum() > 4:
            margin += spread  # nor all the values of one entry that many kinks feed
        both = (direction.dot(self.claim.values), measured)
        return all(slopes[0] - margin <= slope <= slopes[-1] + margin for slope in both)

    def ties(self, leaf: Leaf) -> Iterator[Direction]:
        """Directions that move a group of tied entries as one. The tie then has no kink."""
        x = self.claim.site.x
        tied = np.unique(np.abs(x[leaf.span][self.jumps[leaf.span]]))
        near = self.jumps.copy()
        near[leaf.span] = True
        for value in self.rng.permutation(tied[np.isfinite(tied)])[:8]:
            entries = np.flatnonzero((np.abs(x) == value) & near)
            if len(entries) > 1:
                yield Direction(entries, np.where(x[entries] < 0, -1.0, 1.0))

    def share(self, entries: Vector) -> float:
        """How much gradient the claim pays to some tied entries, over what a neighbour pays."""
        entries = entries[self.jumps[entries]]
        paid = [np.abs(gradient[entries]).sum() for gradient in self._samples(slack(self._eps))]
        return float(np.abs(self.claim.values[entries]).sum() / np.nanmedian(paid))

    def escape(self, leaf: Leaf, claimed: Vector, cotangent: Vector) -> Direction | None:
        """A direction in which `claimed` leaves the subdifferential of a convex or concave kink.

        This is Gilbert's search for the nearest point of a convex set. It catches a gradient
        that is valid entry by entry but too long, such as all ones for a norm at the origin.
        """
        site, entries = self.claim.site, leaf.entries[self.jumps[leaf.span]]
        if not 1 < len(entries) <= 100_000:
            return None
        radius = slack(self._eps) * float(site.sizes[entries].max())

        def towards(v: Vector) -> Vector:
            x = site.x.astype(np.float64)
            x[entries] += radius * v / np.abs(v).max()
            return self.gradient(site.machine.inputs.rounded(x), cotangent)[entries]

        offsets = self.rng.standard_normal((NEIGHBOURS, len(entries)))
        offsets = np.concatenate([offsets, -offsets])
        gradients = np.array([towards(v) for v in offsets])
        growth = gradients * offsets
        bend = np.sign(growth.sum())
        # At a convex kink, the gradient found in a direction is the steepest in that direction.
        slopes = bend * offsets @ gradients.T
        steepest = slopes.diagonal() >= slopes.max(1) - np.ptp(slopes) / 100
        if not (steepest.all() and (bend * growth.sum(0) >= 0).all()):
            return None
        target, nearest = claimed[entries], gradients.mean(0)
        for _ in range(32):
            v = target - nearest
            if not length(v) > 1e-3 * length(target):
                break
            corner = towards(bend * v)
            if (target - corner) @ v > length(v) ** 2 / 10:
                return Direction(entries, v / np.abs(v).max())
            stride = corner - nearest
            nearest = nearest + np.clip(v @ stride / (stride @ stride), 0, 1) * stride
        return None

    @property
    def _eps(self) -> float:
        return self.claim.site.machine.eps

    @cached_property
    def _box(self) -> tuple[Vector, Vector]:
        low, high = np.full((2, len(self.claim.values)), np.nan)
        for count, gradient in enumerate(self._samples(self._eps ** (5 / 6)), 1):
            low, high = np.fmin(low, gradient), np.fmax(high, gradient)
            if count == 4 and not self._gaps(low, high).any():
                break
        return low, high

    def _gaps(self, low: Vector, high: Vector) -> Vector:
        steep = self._eps**0.28  # far more than a smooth gradient changes in a few roundings
        return np.asarray(high - low > steep * np.fmax(high, -low) + self.claim.tolerance)

    def _samples(self, distance: float) -> Iterator[Vector]:
        site = self.claim.site
        for _ in range(NEIGHBOURS):
            offset = self.rng.uniform(-1, 1, len(site.x))
            offset = (offset + np.sign(offset) / 2) * distance * site.sizes
            for x in (site.x + offset, site.x - offset):
                yield self.gradient(site.machine.inputs.rounded(x), site.cotangent)
