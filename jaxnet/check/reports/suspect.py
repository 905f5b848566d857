"""A gradient that has not passed, and the experiments that may be run on it."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from jaxnet.check.access.adapters import NUMPY, Adapter, Array, Arrays
from jaxnet.check.access.layout import Leaf, length
from jaxnet.check.access.site import Site, in_proportion
from jaxnet.check.access.sizes import difference, distance, entry_of, ratio, times

DIRECTIONS = 4
"""Without a trusted gradient, a guess is tested along so many random directions."""

MENDS = 20
"""A guess mends a gradient if its error is this many times smaller."""


@dataclass(frozen=True, eq=False)
class Suspect:
    """One leaf's gradient under one cotangent.

    Attributes:
        site: Where the rule gave it.
        wide: The site at the best precision.
        leaf: The leaf.
        dy: The cotangent.
        hand: What the rule gave.
        place: The place of the worst entry.
        slope: The true gradient there, or NaN.
        trusted: The whole true gradient, if there is one.
        off: With that, the entries that are beyond their room.
    """

    site: Site
    wide: Site
    leaf: Leaf
    dy: Arrays
    hand: Array
    place: int
    slope: float
    trusted: Array | None = None
    off: Array | None = None

    @property
    def on(self) -> Adapter:
        return self.site.on

    @property
    def x(self) -> Array:
        return self.site.x[self.leaf.number]

    def rule(self, x: Arrays | None = None, dy: Arrays | None = None) -> Array:
        """What the rule gives for this leaf at another point, or under another cotangent."""
        site = self.site
        return site.gradient(site.compiled.rule, dy or self.dy, x or site.x)[self.leaf.number]

    def is_mended_by(self, guess: Array) -> bool:
        """Whether another gradient is far nearer to the truth than the rule's."""
        is_near = self.is_near(entry_of(self.on, guess, self.place))
        return is_near and self._gain * self._error(guess) < self._to_beat

    def is_near(self, guess: float) -> bool:
        """The same for a guess at the worst entry alone."""
        miss = abs(entry_of(self.on, self.hand, self.place) - self.slope)
        return MENDS / 2 * abs(guess - self.slope) < miss

    def is_right_at(self, x: Arrays) -> bool:
        """Whether the rule's gradient is the true one of another point."""
        x = self.wide.compiled.inputs.rounded_arrays(self.on, x)
        there = replace(self, wide=replace(self.wide, x=x, y=self.wide.output(x)), trusted=None)
        here = replace(self, trusted=None)
        shares = [ratio(a._error(self.hand), a._error_of_zeros) for a in (here, there)]
        return self._gain * shares[1] < min(shares[0], 1)

    def terms(self, place: int) -> Arrays:
        """For one entry, what each output adds to the true gradient."""
        left, right = self._to_either_side(place)
        moved = right[0] - left[0]
        changes = [
            self.on.compute(difference, *pair) for pair in zip(right[1], left[1], strict=True)
        ]
        return times(self.on, changes, 1 / moved if moved else math.nan)

    @property
    def _gain(self) -> float:
        """By how much a guess must lessen the error. Among very few numbers, chance does more."""
        return float(MENDS ** max(1, DIRECTIONS / self.leaf.size))

    @cached_property
    def _to_beat(self) -> float:
        """The rule's error or, since one wild entry is easy to tame, that of mere zeros."""
        return min(self._error(self.hand), self._error_of_zeros)

    @cached_property
    def _error_of_zeros(self) -> float:
        return self._error(*times(self.on, [self.hand], 0.0))

    def _error(self, guess: Array) -> float:
        """A measure of its distance from the truth, or NaN."""
        on = self.on
        if not math.isfinite(on.numbers(_sum, guess)[0]):
            return math.nan
        if self.trusted is not None:
            return distance(on, [guess], [self.trusted]).length
        return length(np.array([on.numbers(_dot, guess, dx)[0] - rise for dx, rise in self._rises]))

    @cached_property
    def _rises(self) -> list[tuple[Array, float]]:
        """Some short random moves, and how far each changes the outputs under the cotangent."""
        on, i, rng, rises = self.on, self.leaf.number, np.random.default_rng(0), []
        for uniform in on.uniform([self.x] * DIRECTIONS, rng):
            direction = on.compute(in_proportion, self.wide.x[i], uniform, self.wide.typical[i])
            (start, fall), (end, rise) = (self._moved(direction, sign) for sign in (-1, 1))
            rises.append(
                (on.compute(difference, end, start), self._total(rise) - self._total(fall))
            )
        return rises

    def terms_of_others(self, place: int) -> Arrays:
        """Each output's weighted change when all entries of the leaf but one move."""
        on, x = self.on, self.wide.x[self.leaf.number]
        (uniform,) = on.uniform([x], np.random.default_rng(0))
        direction = on.compute(in_proportion, x, uniform, self.wide.typical[self.leaf.number])
        return self._moved(on.compute(_but_at, direction, place), 1)[1]

    def slope_at(self, place: int) -> tuple[float, float]:
        """The slope at one entry, and how far a kink, a curve or rounding may have moved it."""
        sides = self._to_either_side(place)
        left, right = (np.divide(self._total(terms), moved) for moved, terms in sides)
        step, terms = sides[1]
        arrays = zip(self.dy, self.wide.y, terms, strict=True)
        moved = math.hypot(*(self.on.numbers(_length_moved, *three)[0] for three in arrays))
        return (left + right) / 2, abs(right - left) + np.divide(4 * self.wide.eps * moved, step)

    def _to_either_side(self, place: int) -> list[tuple[float, Arrays]]:
        """For a step of one entry down and one up: its length, and the terms of its effect."""
        on, i = self.on, self.leaf.number
        here = entry_of(on, self.wide.x[i], place)
        direction = on.compute(_along, self.wide.x[i], place, max(abs(here), self.wide.typical[i]))
        moves = (self._moved(direction, sign) for sign in (-1, 1))
        return [(entry_of(on, x, place) - here, terms) for x, terms in moves]

    def _moved(self, direction: Array, sign: int) -> tuple[Array, Arrays]:
        """The leaf one step along a direction, and each output's change times its cotangent."""
        wide, i = self.wide, self.leaf.number
        directions = [direction if n == i else None for n in range(len(wide.x))]
        x = wide.moved(directions, sign * wide.eps ** (1 / 3) / 2)
        arrays = zip(self.dy, wide.output(x), wide.y, strict=True)
        return x[i], [self.on.compute(_weighted_change, *three) for three in arrays]

    def _total(self, terms: Arrays) -> float:
        return float(sum(self.on.numbers(_sum, array)[0] for array in terms))


def on_host(site: Site) -> Site:
    """A small site in NumPy."""
    x, y = (list(map(NUMPY.take, arrays)) for arrays in (site.x, site.y))
    return replace(site, on=NUMPY, x=x, y=y)


def _along(on: Adapter, like: Array, place: int, value: Any) -> Array:
    return on.cast(on.places(like) == place, on.dtype(on.working(like))) * value


def _but_at(on: Adapter, direction: Array, place: int) -> Array:
    return direction * (on.places(direction) != place)


def _weighted_change(on: Adapter, dy: Array, after: Array, before: Array) -> Array:
    return dy * on.xp.where(after == before, 0.0, difference(on, after, before))


def _length_moved(on: Adapter, dy: Array, y: Array, terms: Array) -> tuple[Array]:
    sizes = on.xp.where(terms == 0, 0.0, on.finite(dy * on.working(y)))
    return (on.xp.sqrt(on.dot(sizes, sizes)),)


def _sum(on: Adapter, array: Array) -> tuple[Array]:
    return (on.xp.sum(on.working(array)),)


def _dot(on: Adapter, guess: Array, move: Array) -> tuple[Array]:
    return (on.dot(on.cast(guess, on.dtype(move)), on.finite(move)),)
