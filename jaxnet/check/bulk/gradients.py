"""Every gradient of whole arrays under one cotangent, each computed when it is first needed."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from typing import Any, NamedTuple

import numpy as np

from jaxnet.check.access.adapters import Adapter, Array, Arrays
from jaxnet.check.access.compiled import SINGLE, Program
from jaxnet.check.access.layout import Leaf
from jaxnet.check.access.site import Site
from jaxnet.check.access.sizes import distance, size, times
from jaxnet.check.bulk.crossing import Crossing, Trial
from jaxnet.check.slopes import precision
from jaxnet.check.verdicts.cotangents import Cotangent, Variant
from jaxnet.check.verdicts.rooms import slack

FLIPS = 2
"""How many other signs of a cotangent show the size of terms that cancel under its own."""

FAR, FAR_IF_FINE = 5, 64
"""How many roundings away the outer points lie, so that they cross more kinks than the rule's own
rounding does. A fine dtype crosses very few, and has digits to spare."""

STEADY = 16
"""A jump is this many times what the gradient drifts by on either side of it."""


class Around(NamedTuple):
    """One leaf's gradient within a few roundings of the point.

    Attributes:
        drift: How far it changes smoothly in one rounding.
        flips: How far it changes by kinks inside the function that a few roundings happen to cross.
        low: Its least value where it jumps, and elsewhere its value at the point.
        high: Its greatest.
    """

    drift: Array
    flips: Array
    low: Array
    high: Array


@dataclass(frozen=True, eq=False)
class Gradients:
    """The gradients, leaf by leaf.

    Attributes:
        as_run: The site in the user's dtypes.
        wide: The site at the next precision, which may be the same.
        cotangent: The cotangent.
        rng: The source of directions and signs.
        rtol: The error that the user accepts, as a share of each leaf's gradient.
        tick: Called now and then during long work, so that progress can be shown.
    """

    as_run: Site
    wide: Site
    cotangent: Cotangent
    rng: np.random.Generator
    rtol: float
    tick: Callable[[], None]

    def weighted(self, cotangent: Cotangent) -> "Gradients":
        """The same under another cotangent."""
        return replace(self, cotangent=cotangent)

    @property
    def on(self) -> Adapter:
        return self.as_run.on

    @property
    def has_autodiff(self) -> bool:
        return self.wide.compiled.autodiff is not None

    @property
    def formula(self) -> Site:
        """The widest site at which the rule runs."""
        return self.wide if self.wide.runs_rule else self.as_run

    @cached_property
    def hand(self) -> Arrays:
        """The rule's gradient as the user gets it."""
        return self.run(self.as_run, self.as_run.compiled.rule)

    @cached_property
    def claimed(self) -> Arrays:
        """The rule's gradient at its widest."""
        site = self.formula
        return self.hand if site is self.as_run else self.run(site, site.compiled.rule)

    @cached_property
    def autodiff(self) -> Arrays:
        """Autodiff's gradient at the next precision."""
        return self.run(self.wide, self.wide.compiled.autodiff)

    @cached_property
    def plain(self) -> Arrays | None:
        """Autodiff's in the user's dtypes, if a wider one can show what it loses there."""
        program = (
            self.has_autodiff and self.wide is not self.as_run and self.as_run.compiled.autodiff
        )
        return self.run(self.as_run, program) if program else None

    @property
    def best(self) -> Arrays:
        """The best gradient that comes cheap: autodiff's, or else the formula's."""
        return self.autodiff if self.has_autodiff else self.claimed

    @cached_property
    def flipped(self) -> list["Gradients"]:
        """The same under the cotangent with other signs, if there are several outputs."""
        on, values = self.on, self.cotangent.values
        count = FLIPS * (self.as_run.compiled.outputs.size > 1)
        flips = (times(on, values, on.signs(values, self.rng)) for _ in range(count))
        return [self.weighted(Cotangent("mixed signs", flip)) for flip in flips]

    @cached_property
    def scale(self) -> Arrays:
        """Each entry's size, or that of its terms if they cancel, which other signs reveal."""
        columns = zip(self.best, *(other.best for other in self.flipped), strict=True)
        return [self.on.compute(_largest, *column) for column in columns]

    @cached_property
    def around(self) -> list["Around"]:
        """The best gradient as x moves by one rounding and by a few, to either side."""
        site, program = self._best_program
        nudge, step = site.nudge(self.rng), self.as_run.eps
        far = FAR if step > SINGLE else FAR_IF_FINE
        row = [self.run(site, program, site.moved(nudge, k * step)) for k in (-far, -1, 1, far)]
        columns = zip(self.best, *row, strict=True)
        return [Around(*self.on.compute(_around, *column, far=far)) for column in columns]

    @cached_property
    def share_inside(self) -> float:
        return precision.share_inside(self.as_run, self.wide)

    def vanishing(self, leaf: Leaf) -> float:
        """For a leaf whose gradient is zero or mere noise, the slope that its size stands for."""
        (site, program), on, i = self._best_program, self.on, leaf.number
        outputs = site.compiled.outputs.size
        weight, height = size(on, self.cotangent.values).length, self.as_run.height.length
        terms = weight / min(outputs, leaf.size) ** 0.5  # each entry may feed many outputs
        usual = terms * max(height / outputs**0.5, 1) / site.typical[i]
        if size(on, [self.scale[i]]).length > slack(4 * site.eps) * usual * leaf.size**0.5:
            return 0
        # Noise changes wholly when the inputs move by a few roundings, and the cotangent is scaled.
        mixed, x = next(iter(self.flipped), self), site.moved(site.nudge(self.rng), 8 * site.eps)
        near = site.gradient(program, times(on, mixed.cotangent.values, 0.7), x)[i]
        (here,) = times(on, [mixed.best[i]], 0.7)
        return usual if size(on, [here]).length <= 4 * distance(on, [here], [near]).length else 0

    def is_negligible(self, leaf: Leaf, found: Crossing) -> bool:
        """Whether a gradient is noise, or could not move the outputs by one rounding."""
        return found.claim <= self.wide.eps * self.wide.height.length or bool(self.vanishing(leaf))

    def under(self, variant: Variant, program: Program | None) -> Arrays:
        """What a program gives when the cotangent comes as a variant."""
        self.tick()
        weights = [float(weight) for weight, _ in variant.terms]
        terms = [self.as_run.gradient(program, part) for _, part in variant.terms]
        return [self.on.compute(_weighted, list(a), weights) for a in zip(*terms, strict=True)]

    def trial(self, leaf: Leaf, tried: list["Gradients"], claims: Arrays, mixed: int) -> Trial:
        """A trial by differences of what is claimed under each of some cotangents."""
        claims = [self.on.compute(_usable, claim, self.wide.x[leaf.number]) for claim in claims]
        cotangents = [gradients.cotangent for gradients in tried]
        return Trial(self.wide, leaf, cotangents, claims, mixed, self.rng, self.tick)

    def widest_dtype(self, leaf: Leaf) -> np.dtype[Any]:
        """The dtype in which the formula is judged."""
        return self.formula.compiled.inputs.leaves[leaf.number].dtype

    def run(self, site: Site, program: Program | None, x: Arrays | None = None) -> Arrays:
        """What a program gives under this cotangent."""
        self.tick()
        return site.gradient(program, self.cotangent.values, x)

    @property
    def _best_program(self) -> tuple[Site, Program | None]:
        if self.has_autodiff:
            return self.wide, self.wide.compiled.autodiff
        return self.formula, self.formula.compiled.rule


def _usable(on: Adapter, claim: Array, x: Array) -> Array:
    return on.finite(on.cast(claim, on.dtype(on.working(x))))


def _largest(on: Adapter, first: Array, *others: Array) -> Array:
    sizes = on.xp.abs(on.finite(on.working(first)))
    return on.xp.maximum(sizes, _largest(on, *others)) if others else sizes


def _around(on: Adapter, here: Array, *row: Array, far: int) -> tuple[Array, ...]:
    xp, here = on.xp, on.working(here)
    far_left, left, right, far_right = (xp.where(xp.isfinite(a), on.working(a), here) for a in row)
    drift = xp.minimum(xp.abs(left - far_left), xp.abs(far_right - right)) / (far - 1)
    flips = xp.abs((far_right - right) - (left - far_left))
    low, high = (reduce(pick, (left, right), here) for pick in (xp.minimum, xp.maximum))
    jumps = high - low > STEADY * drift
    return (
        on.finite(drift),
        on.finite(flips),
        xp.where(jumps, low, here),
        xp.where(jumps, high, here),
    )


def _weighted(on: Adapter, terms: Arrays, weights: list[float]) -> Array:
    first, *rest = (on.working(a) * weight for a, weight in zip(terms, weights, strict=True))
    return sum(rest, first)
