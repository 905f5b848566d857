"""The precision that a function is measured to have, whatever dtypes it takes and returns.

A kernel may round float32 operands to TF32, run under `autocast`, or accept float64 and compute a
step in float32. Its output then moves by fits and starts, or stands still, over a small step.
"""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from jaxnet.check.access.adapters import Adapter, Array, Arrays
from jaxnet.check.access.compiled import BRAIN, DOUBLE, SINGLE
from jaxnet.check.access.site import Site
from jaxnet.check.access.sizes import count_of, distance, size, times

FINE, SMALL_STEP, COARSE = 3e-7, 2.0**-13, 2.0**-6
"""Steps, as shares of each entry: a few roundings of float32, less than one of TF32, and a few of
bfloat16. Over each, a smooth function in the next finer dtype is all but a straight line."""

ROUNDINGS = 32
"""A third difference of a function that is as fine as its dtype is within this many roundings."""

DRAWS = 3
"""How many random points a size is taken from. One alone can be small by chance."""

GROWTH = 16
"""From the small step to the coarse one, rounding grows by less than this. Curvature grows more."""


ROUGH = 0.02
"""Noise beyond this share of the outputs is no rounding, but a leap or a very steep part."""

INSIDE = 4
"""A function that rounds a value inside is off by over 1/4 of what one rounding of x does."""


class Roughness(NamedTuple):
    """The outputs at four points in a row, as lengths.

    Attributes:
        noise: Their third difference, which a smooth function hardly has.
        change: The distance from the first to the last.
        slope: That distance for a step of 1: how far the inputs' own size moves the outputs.
    """

    noise: float
    change: float
    slope: float


def roughness(site: Site, step: float, rng: np.random.Generator, leaf: int = -1) -> Roughness:
    """Move every leaf, or the one given. All points lie to one side, since x may be on a kink."""
    direction = [d if leaf in (-1, i) else None for i, d in enumerate(site.nudge(rng))]
    rows = [site.output(site.moved(direction, k * step)) for k in (1, 2, 3, 4)]
    third = [site.on.compute(_third_difference, *values) for values in zip(*rows, strict=True)]
    change = distance(site.on, rows[0], rows[-1]).length
    if not (change or count_of(site.on, "isfinite", third)):
        change = math.nan  # the points lie outside the domain
    return Roughness(size(site.on, third).length, change, change / (3 * step))


def is_rough(site: Site, eps: float) -> bool:
    """Whether the function fails to resolve a step that one of precision `eps` would."""
    rng = np.random.default_rng(0)
    step, share = (FINE, SINGLE / 100) if eps == DOUBLE else (SMALL_STEP, ROUNDINGS * eps)
    height = site.height.length

    def once() -> bool:
        found = roughness(site, step, rng)
        return not found.change or share * (height / 4 + found.slope) < found.noise < ROUGH * height

    return once() and once()  # one step alone may cross a kink


def measured(site: Site) -> float:
    """The share by which the inputs would have to be off to explain the noise in the outputs.

    It is the dtypes' precision unless the function is seen to be smooth at a coarser one.
    """
    eps, rng = max(site.compiled.eps, site.compiled.declared_eps), np.random.default_rng(0)
    if eps > SINGLE or not is_rough(site := _off_zeros(site), eps):
        return eps
    if eps == DOUBLE and not is_rough(site, SINGLE):
        return SINGLE
    fine = roughness(site, SMALL_STEP, rng)
    most = GROWTH * fine.noise if fine.change else math.inf
    own = ROUNDINGS / 8 * SINGLE * site.height.length  # what rounding the outputs explains
    # A leaf whose path is coarse may be lost beside another that goes round it, so each is moved.
    leaves = (roughness(site, COARSE, rng, leaf) for leaf in range(len(site.x)))
    shares = [(min(r.noise, most) - own) / r.slope for r in leaves if r.noise < r.change]
    return min(max([eps, *shares]), BRAIN)


def leaps(site: Site) -> bool:
    """Whether the outputs leap by more than their dtype rounds, over a small or a coarse step."""
    rng = np.random.default_rng(0)
    rows = (roughness(site, step, rng) for step in (SMALL_STEP, COARSE))
    floor = ROUNDINGS * site.compiled.eps * site.height.length
    return any(found.noise > max(floor, found.change / 8) for found in rows)


def share_inside(as_run: Site, wide: Site) -> float:
    """From 0 to 1, how nearly the function loses as much as one rounding of its input would cost.

    It is near 0 for one that computes in float32 from half-precision arguments.
    """
    if wide is as_run:
        return 1
    rng, on, lost, moved = np.random.default_rng(0), as_run.on, 0.0, 0.0
    for _ in range(DRAWS):
        x = as_run.moved(as_run.nudge(rng), as_run.eps)
        exact = wide.output(x)
        lost += distance(on, as_run.output(x), exact).length
        moved += distance(on, exact, wide.y).length
    return min(INSIDE * lost / moved, 1) if moved else 1


def is_whole(site: Site) -> bool:
    """Whether the outputs are whole numbers, here and far away, so that they have no slope."""
    on, rng = site.on, np.random.default_rng(0)

    def holds(y: Arrays) -> bool:
        return all(on.numbers(_are_whole, array)[0] for array in y)

    if site.eps > SINGLE or site.height.peak * SINGLE > 1 / 16 or not holds(site.y):
        return False
    points = (site.moved(site.nudge(rng), step) for step in (1 / 64, 1 / 2))
    return all(holds(site.output(times(on, x, share))) for x in points for share in (1.0, 1 / 32))


def _off_zeros(site: Site) -> Site:
    """A point nearby without zeros, which hide the rounding of whatever they multiply."""
    if not site.has_zeros:
        return site
    nudged = zip(site.x, site.nudge(np.random.default_rng(0)), strict=True)
    x = site.moved([site.on.compute(_where_zero, *pair) for pair in nudged], 1)
    there = replace(site, x=x, y=site.output(x))
    return there if there.finite_outputs >= site.finite_outputs else site


def _where_zero(on: Adapter, x: Array, nudge: Array) -> Array:
    return on.xp.abs(nudge) * (x == 0)


def _are_whole(on: Adapter, array: Array) -> tuple[Array]:
    return (on.xp.all(array == on.xp.round(array)),)


def _third_difference(on: Adapter, *values: Array) -> Array:
    first, second, third, fourth = map(on.working, values)
    return (fourth - first) - 3 * (third - second)
