"""Every gradient at one point under one cotangent, and the scales on which they are compared."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property, reduce
from itertools import chain, cycle, islice
from typing import Any

import numpy as np

from jaxnet.check.access.compiled import DOUBLE, SINGLE, Widened
from jaxnet.check.access.layout import Vector, rms
from jaxnet.check.access.point import Point
from jaxnet.check.access.site import Site
from jaxnet.check.programs import loops
from jaxnet.check.programs.jaxprs import constants_eps
from jaxnet.check.slopes.precision import DRAWS
from jaxnet.check.verdicts.rooms import slack

NEIGHBOURS = 16
"""How many opposite pairs of neighbouring points are sampled, at most."""


@dataclass(frozen=True, eq=False)
class Gradients:
    """The gradients, entry by entry.

    Attributes:
        as_run: The point in the user's dtypes.
        wide: The point at the best precision, which may be the same.
        sites: The sites that these two were made from.
        rng: The source of probes and neighbours.
        rtol: The error that the user accepts, as a share of each leaf's gradient.
        tick: Called now and then during long work, so that progress can be shown.
    """

    as_run: Point
    wide: Point
    sites: tuple[Site, Site]
    rng: np.random.Generator
    rtol: float = 0.0
    tick: Callable[[], None] = lambda: None
    _allowed: dict[object, Vector] = field(default_factory=dict, init=False)

    def weighted(self, cotangent: Vector) -> "Gradients":
        """The same under another cotangent."""
        as_run = self.as_run.weighted(cotangent)
        wide = as_run if self.wide is self.as_run else self.wide.weighted(cotangent)
        return replace(self, as_run=as_run, wide=wide)

    @cached_property
    def hand(self) -> Vector:
        """The rule's gradient as the user gets it."""
        return self.as_run.gradient(self.as_run.compiled.rule)

    @cached_property
    def formula(self) -> Point:
        """The widest point at which the rule runs, and is finite wherever it is for the user."""
        runs = np.isfinite(self._wide_hand[np.isfinite(self.hand)]).all()
        return self.wide if runs and self.wide.runs_rule else self.as_run

    @property
    def claimed(self) -> Vector:
        """The rule's gradient at that point."""
        return self.hand if self.formula is self.as_run else self._wide_hand

    @cached_property
    def autodiff(self) -> Vector:
        """Autodiff's gradient at the best precision, or NaN if there is none."""
        return self.wide.gradient(self.wide.compiled.autodiff)

    @cached_property
    def constants_eps(self) -> float:
        """How good the numbers written into the formula are. In float32 code, no better."""
        compiled = self.formula.compiled
        if self.formula is self.as_run or not isinstance(compiled, Widened):
            return self.formula.eps
        source, floor = compiled.source, min(SINGLE, self.as_run.eps)
        jaxprs = [source.function.jaxpr, source.rule and source.rule.jaxpr]
        rounded = max(map(constants_eps, jaxprs)) if all(jaxprs) else self.formula.eps
        return max(
            min(max(source.eps, self.formula.eps), rounded), floor
        )  # a rule cannot be coarser than its function

    @cached_property
    def unseen_share(self) -> float:
        """How far a rule without a trace may approximate in a wider dtype than the user's.

        It may round or iterate inside, as long as the user's dtype could never show that.
        """
        rule, eps = self.formula.compiled.rule, self.as_run.eps
        is_unseen = self.formula is not self.as_run and rule and not rule.jaxpr and eps > DOUBLE
        return max(eps / 16, slack(SINGLE) / 2) if is_unseen else 0

    @property
    def reference_point(self) -> Point:
        """The point in the widest dtype that has autodiff, or else in the widest with the rule."""
        return self.wide if self.wide.compiled.autodiff else self.formula

    def nearby(self, x: Vector | None = None, cotangent: Vector | None = None) -> Vector:
        """The best gradient that comes cheap: autodiff's, or else the formula's."""
        self.tick()
        compiled = self.reference_point.compiled
        x = self.reference_point.x if x is None else compiled.inputs.rounded(x)
        return self.reference_point.gradient(compiled.autodiff or compiled.rule, x, cotangent)

    def neighbours(self, distance: float) -> Iterator[Vector]:
        """`nearby` at opposite pairs of points, about this share of each entry away."""
        for _ in range(NEIGHBOURS):
            offset = distance * self.reference_point.nudge(self.rng)
            yield from (
                self.nearby(self.reference_point.x + offset),
                self.nearby(self.reference_point.x - offset),
            )

    @cached_property
    def scale(self) -> Vector:
        """Each entry's size, or that of its terms if they cancel, which other signs reveal."""
        signed = (self.nearby(None, signs * self.wide.cotangent) for signs in self.signs)
        return largest(chain([self.autodiff, self.claimed], signed))  # autodiff may be blind

    @cached_property
    def may_cancel(self) -> Vector:
        """The entries that are 0, and all of a leaf in which the outputs' signs matter: sums."""
        sizes = [
            np.abs(self.nearby(None, cotangent))
            for cotangent in self.sign_flipped_cotangents(DRAWS + 1)
        ]
        size = np.max(sizes, axis=0)
        is_sum = self.by_leaf(np.any, np.ptp(sizes, axis=0) > self.step**0.5 * size)
        return np.asarray(is_sum.astype(bool) | ((size == 0) & (self.hand != 0)))

    @property
    def step(self) -> float:
        """A share of x wide enough for noise not to count, and for a saturated slope to change."""
        return max(slack(self.reference_point.eps), 4 * SINGLE)

    @cached_property
    def sensitivity(self) -> Vector:
        """How fast each entry changes as the inputs change in proportion, kinks aside."""
        step = self.step

        def change(offset: Vector, cotangent: Vector) -> Vector:
            near, far = (
                self.nearby(self.reference_point.x + k * offset, cotangent) for k in (1, 2)
            )
            return np.asarray(np.abs(far - near))

        offsets = (step * self.reference_point.nudge(self.rng) for _ in range(DRAWS))
        pairs = zip(offsets, self.sign_flipped_cotangents(DRAWS), strict=True)
        return largest(np.fmin(change(a, c), change(-a, c)) for a, c in pairs) / step

    @cached_property
    def autodiff_loss(self) -> Vector | None:
        """How far plain autodiff is off in the user's dtypes, here and a rounding away."""
        as_run, plain = self.as_run, self.as_run.compiled.autodiff
        if not (self.wide.compiled.autodiff and plain):
            return None
        if self.wide is as_run:  # with nothing finer to compare with, see what is not smooth
            steps = (as_run.eps**0.4 * as_run.nudge(self.rng) for _ in range(DRAWS))
            return largest(np.fmin(self._roughness(a), self._roughness(-a)) for a in steps)
        offsets = [0, *(2 * as_run.eps * as_run.nudge(self.rng) for _ in range(DRAWS))]
        points = (as_run.compiled.inputs.rounded(as_run.x + offset) for offset in offsets)
        pairs = zip(points, self.sign_flipped_cotangents(DRAWS + 1), strict=True)
        return largest(as_run.gradient(plain, x, c) - self.nearby(x, c) for x, c in pairs)

    @cached_property
    def resolvable(self) -> Vector:
        """The slope that moves the outputs which an entry feeds by their own size.

        Times eps, it is the least slope that those outputs can show. A slope that dies away
        quickly has less room in which to act.
        """
        point = self.as_run
        heights = np.abs(point.cotangent) * self._heights
        fed = np.full(len(point.x), np.nan)
        if self.signs:
            ones = ~point.unweighted
            fed = np.divide(
                *(largest(self.nearby(None, s * w) for s in self.signs) for w in (heights, ones))
            )
        fed[~np.isfinite(fed)] = rms(heights[~point.unweighted])
        decay = np.nan_to_num(self.sensitivity / self.scale, posinf=0)
        return np.asarray(np.nan_to_num(fed * (1 + decay) / point.sizes, posinf=0))

    @cached_property
    def vanishing(self) -> Vector:
        """For a leaf whose gradient is zero or mere noise, the slope that its size stands for."""
        point, level = self.as_run, np.zeros(len(self.as_run.x))
        sizes = np.abs(point.cotangent) * np.maximum(np.nan_to_num(np.abs(point.y), posinf=0), 1)
        step = 4 * self.reference_point.eps
        for leaf in point.compiled.inputs.leaves:
            usual = rms(sizes[~point.unweighted]) / point.typical(leaf)
            if rms(self.scale[leaf.span]) > slack(max(step, self.constants_eps)) * usual:
                continue
            # Noise changes wholly when the inputs move by a few roundings.
            cotangent = self.wide.cotangent * (self.signs[0] if self.signs else 1)
            places = (
                self.reference_point.x + k * step * self.reference_point.nudge(self.rng)
                for k in range(DRAWS + 1)
            )
            here, *near = (np.nan_to_num(self.nearby(x, cotangent)[leaf.span]) for x in places)
            if rms(here) <= 4 * rms(largest(there - here for there in near)):
                level[leaf.span] = usual
        return level

    @cached_property
    def level(self) -> Vector:
        """For each entry, the size of its leaf's gradient, of which errors are a share."""
        return np.maximum(self.by_leaf(np.max, self.scale), self.vanishing)

    @cached_property
    def accepted(self) -> Vector:
        """The room that `rtol` gives. Only a solver may be a little off a gradient of zero."""
        is_solver = loops.iterates(self.wide.compiled.function.jaxpr)
        return self.rtol * (self.level if is_solver else self.by_leaf(np.max, self.scale))

    def allowed(self, allowance: Callable[["Gradients", float], Vector], eps: float) -> Vector:
        """An allowance, worked out once."""
        if (allowance, eps) not in self._allowed:
            self._allowed[allowance, eps] = allowance(self, eps)
        return self._allowed[allowance, eps]

    def by_leaf(self, summary: Callable[[Vector], Any], values: Vector) -> Vector:
        """A summary of each leaf's values, repeated for its entries."""
        parts = [values[leaf.span] for leaf in self.as_run.compiled.inputs.leaves]
        return np.repeat([summary(a) if len(a) else 0 for a in parts], list(map(len, parts)))

    @cached_property
    def signs(self) -> list[Vector]:
        """Random signs for the outputs, half of each, if there are several outputs."""
        halves = np.resize(np.array([1, -1], np.int8), len(self.wide.y))
        return [self.rng.permuted(halves) for _ in range(DRAWS * (len(halves) > 1))]

    def sign_flipped_cotangents(self, count: int) -> Iterator[Vector]:
        """The cotangent and others of its size, since terms may cancel under this one alone."""
        return (sign * self.wide.cotangent for sign in islice(cycle([1, *self.signs]), count))

    @property
    def _heights(self) -> Vector:
        """Each output's size, or that of the terms that it is measured to round, as GELU's tail."""
        as_run, wide = self.as_run, self.wide
        if wide is as_run or (as_run.compiled.function.jaxpr and wide.compiled.autodiff):
            return largest([as_run.y])  # autodiff shows what such terms cost
        heights, is_dead = largest([as_run.y]), as_run.y == 0
        for _ in range(DRAWS):
            x = as_run.compiled.inputs.rounded(as_run.x + SINGLE**0.5 * as_run.nudge(self.rng))
            y = as_run.output(x)
            terms = largest([2 * (y - wide.output(x)) / as_run.eps])
            heights = np.maximum(heights, np.where(terms > 4 * np.abs(y), terms, 0))
            is_dead &= y == 0
        # An output that stays 0 resolves nothing that float32 would lose beside the others.
        return np.where(is_dead, np.maximum(heights, rms(heights) * SINGLE / as_run.eps), heights)

    def _roughness(self, offset: Vector) -> Vector:
        """A third difference, all on one side of the point, since it may be a kink."""
        values = [self.nearby(self.reference_point.x + k * offset) for k in (1, 2, 3, 4)]
        return np.asarray(np.abs(np.diff(values, 3, axis=0)[0]))

    @cached_property
    def _wide_hand(self) -> Vector:
        return (
            self.hand
            if self.wide is self.as_run
            else self.wide.gradient(self.wide.compiled.rule if self.wide.runs_rule else None)
        )


def largest(vectors: Iterable[Vector]) -> Vector:
    """Each entry's largest size among the vectors in which it is finite, or 0."""
    return np.asarray(reduce(np.maximum, (np.nan_to_num(np.abs(v), posinf=0) for v in vectors)))
