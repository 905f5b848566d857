"""The slope along a line, measured as finely as it takes to confirm or refute a claim."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from jaxnet.check.access.compiled import DOUBLE
from jaxnet.check.access.layout import length
from jaxnet.check.slopes import ladder
from jaxnet.check.slopes.differences import Line

SECOND_LADDER = 0.41
"""The second ladder's rungs lie this far between the first one's."""

CLEAR = 10
"""A miss of this many bounds is no accident of the bound."""

FINEST_STAIRS = 1e-5
"""Stairs this much narrower than the input are no feature, but what is left of a tolerance."""


HIDDEN_ROUNDING = 1000
"""How much more than its output a function may round inside, as seen by the finest steps."""

NEAR = 0.01
"""A loop in Python may never end far from the point, so steps go beyond this only if need be."""

ELSEWHERE = np.array([-0.83, -0.19, 0.37, 0.59, 0.97])
"""Shares of a step at which other treads are looked at. They follow no pattern."""


@dataclass(frozen=True)
class Measurement:
    """One ladder along a line, and the slope that it supports."""

    line: Line
    samples: ladder.Samples

    @cached_property
    def best(self) -> ladder.Estimate:
        return ladder.estimate(self.samples)

    @property
    def reach(self) -> float:
        """How far from `best.slope` a valid slope may lie."""
        return float(self.best.bound + self.best.kink)

    @property
    def first_moves(self) -> list[float]:
        """To each side, the smallest step that changes an output, if one does."""
        moved = ~self.samples.still & np.isfinite(self.samples.quotients)
        sides = zip((1, -1), moved, strict=True)
        return [sign * self.samples.steps[side.argmax()] for sign, side in sides if side.any()]

    @property
    def is_on_stairs(self) -> bool:
        """Whether the output stands still, moves to each side, and then stands still again."""
        moves, change = self.first_moves, self.line.change
        if len(moves) < 2 or not self.samples.still[:, 0].all():
            return False
        pairs = ((change(t), change(t * (1 + FINEST_STAIRS))) for t in moves)
        least = HIDDEN_ROUNDING * self.samples.rounding
        return all(abs(a[1]) > least and np.array_equal(a[0], b[0]) for a, b in pairs)

    @property
    def is_terraced(self) -> bool:
        """Whether the first thing that an output does is to leap, by far more than rounding."""
        sizes = np.maximum(np.abs(self.line.point.y), 1)
        changes = (np.abs(self.line.change(t)[0]) / sizes for t in self.first_moves)
        leaps = [share[share > 0].min() for share in changes]
        return bool(leaps and min(leaps) > ladder.FEATURE)

    def excludes(self, slope: float, tolerance: float) -> bool:
        """Whether `slope ± tolerance` lies outside what was measured."""
        return bool(abs(slope - self.best.slope) > self.reach + tolerance)

    def is_outrun_by(self, step: float) -> bool:
        """Whether such a step leaves the domain, or is too wide to measure this slope."""
        secant = self.line.central(4 * step)
        return step > self.best.step / 4 and not abs(secant - self.best.slope) <= CLEAR * self.reach

    def above_stairs(self) -> "Measurement":
        """This measurement or, if it fits on one tread of very fine stairs, one that climbs them.

        Every tread has the same slope, which tells stairs from a ripple or a bend.
        """
        line, samples, step = self.line, self.samples, float(self.best.step)
        keep = samples.steps > CLEAR * FINEST_STAIRS * line.unit
        if step > FINEST_STAIRS * line.unit or keep.sum() < ladder.SHORT:
            return self
        coarse = Measurement(line, samples.at(keep))
        apart = abs(coarse.best.slope - self.best.slope) / CLEAR
        if coarse.best.kink or not apart > coarse.reach + self.reach:
            return self
        treads = [line.central(step, around=t) for t in coarse.best.step * ELSEWHERE]
        return coarse if np.median(np.abs(treads - self.best.slope)) < apart else self


def measure(line: Line, tolerance: float, enough: float) -> Measurement:
    """A short ladder if it confirms the claim to the share `enough`, or else up to two full ones.

    An output that stands still confirms nothing, since a wider step may show stairs.
    """
    claimed, (entries, values) = line.direction.dot(line.claimed), line.direction
    found = Measurement(line, line.short_ladder())
    fine = found.reach <= enough * length(line.claimed[entries] * values) + tolerance
    if fine and not found.excludes(claimed, tolerance) and not found.samples.still.all():
        return found
    compiled = line.point.compiled
    is_cautious = compiled.function.jaxpr is None and line.point.eps == DOUBLE
    for shift in (0, SECOND_LADDER):  # chance alone will not put the claim outside on both
        found = Measurement(line, line.full_ladder(shift, NEAR if is_cautious else 1))
        if is_cautious and not found.reach < NEAR * abs(found.best.slope):
            found = Measurement(line, line.full_ladder(shift))
        if not found.excludes(claimed, tolerance):
            return found.above_stairs()
    return found
