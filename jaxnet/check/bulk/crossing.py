"""Finite differences of a whole leaf at once: a few cotangents crossed with a few directions.

For a right rule R, c·(f(x + d) − f(x − d)) = R(c)·2d for every cotangent c and small move d. With
both drawn at random, the size of the misses is that of R's error, in length. Each direction is
walked two steps to either side. The third difference of those values is rounding and curvature,
whatever the rule, and the fourth shows kinks.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np

from jaxnet.check.access.adapters import Adapter, Array, Arrays
from jaxnet.check.access.layout import Leaf, Vector, rms
from jaxnet.check.access.site import Site, away_from_zero, in_proportion
from jaxnet.check.access.sizes import entry_of, peak_and_length, size, times
from jaxnet.check.slopes import ladder
from jaxnet.check.slopes.probes import narrow
from jaxnet.core.trees import float_info

Shape: TypeAlias = Callable[[Adapter, Array, Array, Array, Any], Array]
"""`(on, x, claimed, uniform, typical) ->` a direction, from numbers in (−1, 1) shaped like x."""

PLACES = np.array([-2.0, -1, 1, 2])
"""Where along a direction the function is called, in steps."""

SLOPE, THIRD, FOURTH = PLACES / 10, np.array([-1, 2, -2, 1]), np.array([1, -4, -4, 1])
"""The weights of those changes in the best line through them, and in two differences."""

NOISE, KINK = 0.4, 0.25
"""The most that a slope is off by, for a third and a fourth difference of 1. Rounding alone gives
0.1 of the third, curvature 0.28, and kinks scattered within the steps 0.46."""

RESOLVED = 0.1
"""A step resolves the function if its noise is below this share of what it measures."""

WIDEST_STEP = 0.25
"""As a share of each entry. Two such steps keep a positive number positive."""


def evenly(on: Adapter, x: Array, claimed: Array, uniform: Array, typical: Any) -> Array:
    """Of about equal size everywhere: it reaches the entries near 0."""
    sizes = on.xp.abs(on.finite(on.working(x)))
    return on.xp.where(sizes > typical, sizes, typical) * away_from_zero(on, uniform)


def by_size(on: Adapter, x: Array, claimed: Array, uniform: Array, typical: Any) -> Array:
    """In proportion to each entry: it stays inside a domain such as x > 0, and off a kink at 0."""
    return in_proportion(on, x, uniform, typical)


def keeping_ties(on: Adapter, x: Array, claimed: Array, uniform: Array, typical: Any) -> Array:
    """The same by a hash of each entry's size, so that zeros stay put and ties stay tied."""
    x, salt = on.finite(on.working(x)), on.xp.reshape(uniform, (-1,))[0]
    hashed = on.xp.sin(on.xp.abs(x) * ((3000 + 1000 * salt) / typical) + 10 * salt)
    return x * away_from_zero(on, hashed)


def where_zero(on: Adapter, x: Array, claimed: Array, uniform: Array, typical: Any) -> Array:
    """Only where the rule claims no slope, so that the other entries add no noise."""
    return on.finite(on.working(x)) * away_from_zero(on, uniform) * (claimed == 0)


def uphill(on: Adapter, x: Array, claimed: Array, uniform: Array, typical: Any) -> Array:
    """Along the claimed gradient, where all entries add up and move even a coarse scalar."""
    return on.xp.abs(in_proportion(on, x, uniform, typical)) * on.xp.sign(claimed)


@dataclass(frozen=True)
class Crossing:
    """What some directions gave. Each array has a row for each, and a column for each cotangent.

    Attributes:
        shape: What the directions were like.
        step: The step along them.
        grain: The least error of a slope, from rounding one output.
        slopes: The slopes that were measured.
        misses: Those, less what the rule claims.
        thirds: The third differences, over the step.
        fourths: The fourth ones.
    """

    shape: Shape
    step: float
    grain: float
    slopes: Vector
    misses: Vector
    thirds: Vector
    fourths: Vector

    def under(self, columns: slice) -> "Crossing":
        """Only under some of the cotangents."""
        arrays = self.slopes, self.misses, self.thirds, self.fourths
        return Crossing(self.shape, self.step, self.grain, *(a[:, columns] for a in arrays))

    @property
    def claims(self) -> Vector:
        return np.asarray(self.slopes - self.misses)

    @property
    def size(self) -> float:
        return rms(self.slopes.ravel())

    @property
    def miss(self) -> float:
        return rms(self.misses.ravel())

    @property
    def noise(self) -> float:
        """How large the miss of a right rule is, at most. NaN outside the function's domain."""
        return math.hypot(NOISE * rms(self.thirds.ravel()), self.grain)

    @property
    def kink(self) -> float:
        """How much more it may be if the point is on kinks."""
        return KINK * rms(self.fourths.ravel())

    @property
    def safety(self) -> float:
        """By what factor chance may make one of these sizes seem larger than another."""
        return float(1 + 6 / self.misses.size**0.5)

    def excess(self, kink: float = 0.0) -> float:
        """The part of the miss that noise cannot explain."""
        explained = self.safety * math.hypot(self.noise, kink)
        if not self.miss > explained:
            return 0.0
        return self.miss * math.sqrt(1 - (explained / self.miss) ** 2)


@dataclass(frozen=True, eq=False)
class Trial:
    """One leaf, some cotangents, and the gradient that is claimed under each.

    The first `mixed` cotangents have random signs. Only those steer the choice of a step.
    """

    site: Site
    leaf: Leaf
    cotangents: list[Arrays]
    claims: Arrays
    mixed: int
    rng: np.random.Generator
    tick: Callable[[], None]

    def look(self, shape: Shape, step: float, count: int) -> Crossing:
        """Cross the cotangents with so many new directions."""
        rows = [self._walk(self._direction(shape), step) for _ in range(count)]
        return Crossing(shape, step, self._grain / (4 * step), *np.swapaxes(rows, 0, 1))

    def best_step(self, shape: Shape) -> float:
        """The step with the least noise. From the widest down, so it stops above any stairs."""
        direction, eps, mixed = self._direction(shape), self.site.eps, slice(self.mixed)
        growth, step = ladder.ratio(eps) ** 2, min(WIDEST_STEP, 16 * eps ** (1 / 3))
        found: list[tuple[float, float, float]] = []
        while step > eps and not (
            len(found) > 2 and min(found[:-2]) < min(*found[-2:], (RESOLVED,))
        ):
            slopes, _, thirds, _ = self._walk(direction, step)[:, mixed]
            noise = np.nan_to_num(
                math.hypot(NOISE * rms(thirds), self._grain / (4 * step)), nan=math.inf
            )
            share = np.nan_to_num(np.divide(noise, rms(slopes)), nan=math.inf)
            found.append((min(share, RESOLVED), noise, step))
            step /= growth
            if not slopes.any() and len(found) > 1:
                found.pop()  # the output stands still, and no finer step will move it
                break
        return min(found)[2]

    def locate(self, crossing: Crossing, column: int) -> int:
        """The place of the entry that adds most to the miss, by keeping the worse half."""
        on, step = self.site.on, 2 * crossing.step
        direction = self._direction(crossing.shape)
        columns = slice(self.mixed) if column < self.mixed else slice(column, column + 1)
        trial = replace(self, cotangents=self.cotangents[columns], claims=self.claims[columns])

        def miss(start: int, stop: int) -> Vector:
            part = on.compute(_between, direction, start, stop)
            measured, claimed = trial.change(part, step) - trial.change(part, -step)
            return np.asarray(measured - claimed)

        return narrow(miss, self.leaf.size)

    def at_entry(self, place: int, column: int, full: bool) -> ladder.Samples:
        """A ladder along one entry, under one cotangent."""
        site, on, x = self.site, self.site.on, self.site.x[self.leaf.number]
        only = slice(column, column + 1)
        trial = replace(self, cotangents=self.cotangents[only], claims=self.claims[only])
        direction, claim = on.compute(_axis, x, place), entry_of(on, self.claims[column], place)
        own, typical = (
            abs(np.nan_to_num(entry_of(on, x, place), posinf=0, neginf=0)),
            site.typical[self.leaf.number],
        )
        steps = max(own, typical) * ladder.short_ladder(site.eps)
        if full:
            eps = float(float_info(site.compiled.inputs.leaves[self.leaf.number].dtype).eps)
            steps = (own or typical) * ladder.full_ladder(eps, max(typical / (own or typical), 1))
        quotients, still = np.full((2, len(steps)), np.nan), np.zeros((2, len(steps)), bool)
        for side, rung in np.ndindex(quotients.shape):
            t = (1, -1)[side] * steps[rung]
            if rung == 0 or np.isfinite(quotients[side, rung - 1]):  # or the domain has ended
                (measured,), (claimed,) = trial.change(direction, t)
                quotients[side, rung], still[side, rung] = (
                    (measured - claimed) / t + claim,
                    not measured,
                )
        moved = zip(
            site.output(site.moved(self._alone(direction), steps[-1])),
            site.y,
            self.cotangents[column],
            strict=True,
        )
        heights = [
            on.numbers(_height_of_moved, *arrays)[1]
            for arrays in moved
            if math.prod(arrays[1].shape)
        ]
        rounding = site.eps * math.hypot(*heights) or self._grain
        return ladder.Samples(
            steps, quotients, still, rounding, max(rounding / site.eps, 1), site.eps
        )

    def change(self, direction: Array, t: float) -> Vector:
        """Under each cotangent, how far a move changes Φ, and how far the rule says that it does.

        Outputs are subtracted before they are summed, so those that the move leaves alone add no
        noise. The claim is for the move as it was rounded.
        """
        self.tick()
        site, on, i = self.site, self.site.on, self.leaf.number
        x = site.moved(self._alone(direction), t)
        measured = np.zeros(len(self.cotangents))
        for after, before, *weights in zip(site.output(x), site.y, *self.cotangents, strict=True):
            measured += on.numbers(_changes, after, before, weights, is_finite=site.is_finite)
        claimed = on.numbers(_changes, x[i], site.x[i], self.claims, is_finite=site.is_finite)
        return np.array([measured, claimed])

    @cached_property
    def height(self) -> float:
        """The size of Φ's terms, as a length."""
        return size(self.site.on, times(self.site.on, self.cotangents[0], self.site.y)).length

    @cached_property
    def _grain(self) -> float:
        site = self.site
        return site.compiled.eps * size(site.on, self.cotangents[0]).peak * site.height.peak

    def _alone(self, direction: Array) -> list[Array | None]:
        return [direction if i == self.leaf.number else None for i in range(len(self.site.x))]

    def _direction(self, shape: Shape) -> Array:
        site, i = self.site, self.leaf.number
        (uniform,) = site.on.uniform([site.x[i]], self.rng)
        return site.on.compute(shape, site.x[i], self.claims[0], uniform, site.typical[i])

    def _walk(self, direction: Array, step: float) -> Vector:
        measured, claimed = np.swapaxes([self.change(direction, k * step) for k in PLACES], 0, 1)
        missed = measured - claimed
        return np.array([SLOPE @ measured, SLOPE @ missed, THIRD @ missed, FOURTH @ missed]) / step


def _changes(on: Adapter, after: Array, before: Array, weights: Arrays, is_finite: bool) -> Arrays:
    changes = on.working(after) - on.working(before)
    changes = changes if is_finite else on.xp.where(after == before, 0.0, changes)
    return [on.dot(on.cast(array, on.dtype(changes)), changes) for array in weights]


def _height_of_moved(
    on: Adapter, after: Array, before: Array, weights: Array
) -> tuple[Array, Array]:
    return peak_and_length(on, weights * on.working(before) * (after != before))


def _between(on: Adapter, direction: Array, start: Any, stop: Any) -> Array:
    places = on.places(direction)
    return direction * ((places >= start) & (places < stop))


def _axis(on: Adapter, x: Array, place: Any) -> Array:
    return on.cast(on.places(x) == place, on.dtype(on.working(x)))
