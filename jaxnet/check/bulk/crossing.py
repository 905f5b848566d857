"""Finite differences of a whole leaf at once: a few cotangents crossed with a few directions.

For a right rule R, c·(f(x + d) − f(x − d)) = R(c)·2d for every cotangent c and small move d. With
both drawn at random, the size of the misses is that of R's error, in length. Each direction is
walked two steps to either side. The third difference of those values is rounding and curvature,
whatever the rule, and the fourth shows kinks.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np

from jaxnet.check.access.adapters import Adapter, Array, Arrays
from jaxnet.check.access.layout import Leaf, Vector, rms
from jaxnet.check.access.site import Site
from jaxnet.check.access.sizes import entry_of, ratio, size, times
from jaxnet.check.bulk.directions import Shape
from jaxnet.check.slopes import ladder
from jaxnet.check.slopes.probes import narrow
from jaxnet.check.verdicts.cotangents import Cotangent
from jaxnet.core.trees import float_info

PLACES = np.array([-2.0, -1, 1, 2])
"""Where along a direction the function is called, in steps."""

SLOPE, THIRD, FOURTH = PLACES / 10, np.array([-1, 2, -2, 1]), np.array([1, -4, -4, 1])
"""The weights of those changes in the best line through them, and in two differences."""

NOISE = 0.4
"""About the most that a slope is off by, for a third difference of 1. Rounding gives a quarter of
this, curvature 0.28, and the best step among scattered kinks 0.38."""

KINKED = 4
"""At a kink, the fourth difference is over this many times the third. Rounding gives 2.6."""

RESOLVED = 0.1
"""A step resolves the function if its noise is below this share of what it measures."""

WIDEST_STEP = 0.25
"""As a share of each entry. Two such steps keep a positive number positive."""


@dataclass(frozen=True)
class Crossing:
    """What some directions gave.

    Attributes:
        shape: What the directions were like.
        step: The step along them.
        grain: The least error of a slope, from rounding one output.
        columns: The trial's cotangents that this is for.
        values: For each direction and cotangent: the slope that was measured, its distance from
            the claim, the third and the fourth difference of that distance, and the third of the
            measured values alone, each over the step.
        is_linear: Whether other cotangents show the step to resolve the function. The noise is
            then no more than the slopes that it is part of.
    """

    shape: Shape
    step: float
    grain: float
    columns: slice
    values: Vector
    is_linear: bool = False

    @property
    def slopes(self) -> Vector:
        return self._row(0)

    @property
    def claims(self) -> Vector:
        return np.asarray(self._row(0) - self._row(1))

    @property
    def size(self) -> float:
        return rms(self.slopes)

    @property
    def claim(self) -> float:
        return rms(self.claims)

    @property
    def miss(self) -> float:
        return rms(self._row(1))

    @property
    def noise(self) -> float:
        """How large the miss of a right rule is, at most. NaN outside the function's domain."""
        # The claim makes up for the rounding of the steps, but a wrong one would add to the noise.
        noise = NOISE * min(rms(self._row(2)), 2 * rms(self._row(4)))
        return math.hypot(min(noise, self.size) if self.is_linear else noise, self.grain)

    @property
    def is_kinked(self) -> bool:
        return self.kink > KINKED * self.noise / NOISE

    @property
    def kink(self) -> float:
        """The most that kinks could explain. One at the point gives a quarter of the fourth."""
        return rms(self._row(3))

    @property
    def safety(self) -> float:
        """By what factor chance may make one of these sizes seem larger than another."""
        return float(1 + 6 / len(self.slopes) ** 0.5)

    @property
    def unseen(self) -> float:
        """The largest error of the claims that is not ruled out."""
        return self.safety * max(self.miss, self.noise / 4)

    @property
    def excess(self) -> float:
        """The part of the miss that noise cannot explain."""
        explained = self.safety * self.noise
        if not self.miss > explained:
            return 0.0
        return self.miss * math.sqrt(1 - (explained / self.miss) ** 2)

    def _row(self, kind: int) -> Vector:
        return self.values[:, kind, self.columns].ravel()


@dataclass(frozen=True, eq=False)
class Trial:
    """One leaf, some cotangents, and the gradient that is claimed under each.

    The first `mixed` cotangents differ only in their random signs, and are counted together.
    """

    site: Site
    leaf: Leaf
    cotangents: list[Cotangent]
    claims: Arrays
    mixed: int
    rng: np.random.Generator
    tick: Callable[[], None]

    def under(self, columns: slice) -> "Trial":
        """The trial with only some of its cotangents, which are counted together."""
        claims = self.claims[columns]
        return replace(self, cotangents=self.cotangents[columns], claims=claims, mixed=len(claims))

    def parts(self, crossing: Crossing) -> list[Crossing]:
        """A crossing under the mixed cotangents, and under each of the others."""
        mixed = replace(crossing, columns=slice(0, self.mixed))
        is_linear = mixed.noise <= RESOLVED * mixed.size
        others = range(self.mixed, len(self.claims))
        return [
            mixed,
            *(replace(crossing, columns=slice(i, i + 1), is_linear=is_linear) for i in others),
        ]

    def terms_under(self, part: Crossing) -> float:
        """The least size of a gradient's terms under a part, as a share of that under the first."""
        counts = part.columns.start == 0 or self.cotangents[part.columns.start].coherent
        return self._lengths[part.columns.start] / self._lengths[0] if counts else 0

    def look(self, shape: Shape, step: float, count: int) -> Crossing:
        """Cross the cotangents with so many new directions."""
        return self._walked(shape, step, (self._direction(shape) for _ in range(count)))

    def miss_over(self, shape: Shape, step: float, count: int) -> float:
        """The claims' relative miss, with the noise in it, by two calls for each direction."""
        directions = (self._direction(shape) for _ in range(count))
        changes = np.array([self._change(d, step) - self._change(d, -step) for d in directions])
        measured, claimed = changes[:, 0].ravel(), changes[:, 1].ravel()
        return ratio(rms(measured - claimed), rms(measured)) if measured.any() else math.inf

    def best_step(self, shape: Shape) -> float:
        """The step with the least noise. The search goes down, and so ends above any stairs."""
        trial, eps = self.under(slice(self.mixed)), self.site.eps
        direction, step = self._direction(shape), min(WIDEST_STEP, 16 * eps ** (1 / 3))
        best, since = (RESOLVED, math.inf, step), 0
        while step > eps**0.8 and not (since == 2 and best[0] < RESOLVED):
            found = trial._walked(shape, step, [direction])
            if not found.size:
                break  # the output stands still, and no finer step will move it
            rank = min(RESOLVED, ratio(found.noise, found.size)), found.noise, step
            best, since = (rank, 0) if rank < best else (best, since + 1)
            step /= ladder.ratio(eps) ** 2
        return best[2]

    def locate(self, crossing: Crossing) -> int:
        """The place of the entry that adds most to the miss of a crossing."""
        direction, step = self._direction(crossing.shape), 2 * crossing.step

        def miss(start: int, stop: int) -> Vector:
            part = self.site.on.compute(_between, direction, start, stop)
            measured, claimed = self._change(part, step) - self._change(part, -step)
            return np.asarray(measured - claimed)

        return narrow(miss, self.leaf.size)

    def at_entry(self, place: int, full: bool) -> ladder.Samples:
        """A short or a full ladder along one entry, under the first cotangent."""
        site, on, trial = self.site, self.site.on, self.under(slice(1))
        direction = on.compute(_axis, site.x[self.leaf.number], place)
        claim, steps = entry_of(on, self.claims[0], place), self._ladder(place, full)

        def change(t: float) -> tuple[float, bool]:
            (measured,), (claimed,) = trial._change(direction, t)
            return measured + t * claim - claimed, not measured

        quotients, still = ladder.climb(change, steps)
        after = site.output(self._moved(direction, steps[-1]))
        arrays = zip(after, site.y, self.cotangents[0].values, strict=True)
        moved = size(on, [on.compute(_terms_that_moved, *three) for three in arrays]).length
        rounding = site.eps * moved or self._grain
        height = max(rounding / site.eps, 1)
        return ladder.Samples(steps, quotients, still, rounding, height, site.eps)

    @cached_property
    def height(self) -> float:
        """The size of the terms of c·f(x), as a length."""
        on = self.site.on
        return size(on, times(on, self.cotangents[0].values, self.site.y)).length

    def _walked(self, shape: Shape, step: float, directions: Iterable[Array]) -> Crossing:
        rows = []
        for direction in directions:
            changes = np.array([self._change(direction, k * step) for k in PLACES]) / step
            measured, missed = changes[:, 0], changes[:, 0] - changes[:, 1]
            rows.append(
                [
                    SLOPE @ measured,
                    SLOPE @ missed,
                    THIRD @ missed,
                    FOURTH @ missed,
                    THIRD @ measured,
                ]
            )
        values, grain = np.array(rows), self._grain
        if values[:, 1].any() and not values[:, 0].any():  # every output may have rounded it away
            grain = self.site.eps * self.height
        return Crossing(shape, step, grain / (4 * step), slice(0, len(self.claims)), values)

    def _change(self, direction: Array, t: float) -> Vector:
        """Under each cotangent, how far a move changes c·f(x), and how far the rule says it does.

        Outputs are subtracted before they are summed, so those that the move leaves alone add no
        noise. The claim is for the move as it was rounded.
        """
        self.tick()
        site, i, x = self.site, self.leaf.number, self._moved(direction, t)
        changes = partial(site.on.numbers, _changes, is_finite=site.is_finite)
        arrays = zip(site.output(x), site.y, *(c.values for c in self.cotangents), strict=True)
        measured = np.sum([changes(*leaf) for leaf in arrays], axis=0)
        return np.array([measured, changes(x[i], site.x[i], *self.claims)])

    def _moved(self, direction: Array, t: float) -> Arrays:
        leaves = range(len(self.site.x))
        return self.site.moved([direction if i == self.leaf.number else None for i in leaves], t)

    def _direction(self, shape: Shape) -> Array:
        site, i = self.site, self.leaf.number
        (uniform,) = site.on.uniform([site.x[i]], self.rng)
        return site.on.compute(shape, site.x[i], self.claims[0], uniform, site.typical[i])

    def _ladder(self, place: int, full: bool) -> Vector:
        site, i = self.site, self.leaf.number
        own, typical = abs(entry_of(site.on, site.x[i], place)), site.typical[i]
        own = own if 0 < own < math.inf else typical
        if not full:
            return np.asarray(max(own, typical) * ladder.short_ladder(site.eps))
        eps = float(float_info(site.compiled.inputs.leaves[i].dtype).eps)
        return np.asarray(own * ladder.full_ladder(eps, min(max(typical / own, 1), 1 / eps)))

    @cached_property
    def _grain(self) -> float:
        peak = size(self.site.on, self.cotangents[0].values).peak
        return self.site.compiled.eps * peak * self.site.height.peak

    @cached_property
    def _lengths(self) -> list[float]:
        return [size(self.site.on, cotangent.values).length for cotangent in self.cotangents]


def _changes(on: Adapter, after: Array, before: Array, *weights: Array, is_finite: bool) -> Arrays:
    changes = on.working(after) - on.working(before)
    changes = changes if is_finite else on.xp.where(after == before, 0.0, changes)
    return [on.dot(on.cast(array, on.dtype(changes)), changes) for array in weights]


def _terms_that_moved(on: Adapter, after: Array, before: Array, weights: Array) -> Array:
    return weights * on.working(before) * (after != before)


def _between(on: Adapter, direction: Array, start: int, stop: int) -> Array:
    places = on.places(direction)
    return direction * ((places >= start) & (places < stop))


def _axis(on: Adapter, x: Array, place: int) -> Array:
    return on.cast(on.places(x) == place, on.dtype(on.working(x)))
