"""The precision that a function is measured to have, whatever dtypes it takes and returns.

A kernel may round float32 operands to TF32, run under `autocast`, or accept float64 and compute a
step in float32. Its output then moves by fits and starts, or stands still, over a small step.
"""

import math
from typing import NamedTuple

import numpy as np

from jaxnet.check.access.adapters import Adapter, Array
from jaxnet.check.access.compiled import BRAIN, DOUBLE, SINGLE
from jaxnet.check.access.site import Site
from jaxnet.check.access.sizes import distance, size

FINE, SMALL_STEP, COARSE = 3e-7, 2.0**-13, 2.0**-6
"""Steps, as shares of each entry: a few roundings of float32, less than one of TF32, and a few of
bfloat16. Over each, a smooth function in the next finer dtype is all but a straight line."""

ROUNDINGS = 32
"""A third difference of a function that is as fine as its dtype is within this many roundings."""

GROWTH = 16
"""From the small step to the coarse one, rounding grows by less than this. Curvature grows more."""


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
    return Roughness(size(site.on, third).length, change, change / (3 * step))


def is_rough(site: Site, eps: float) -> bool:
    """Whether the function fails to resolve a step that one of precision `eps` would."""
    rng = np.random.default_rng(0)
    step, share = (FINE, SINGLE / 100) if eps == DOUBLE else (SMALL_STEP, ROUNDINGS * eps)

    def once() -> bool:
        found = roughness(site, step, rng)
        return not found.change or found.noise > share * (site.height.length + found.slope)

    return once() and once()  # one step alone may cross a kink


def measured(site: Site) -> float:
    """The share by which the inputs would have to be off to explain the noise in the outputs.

    It is the dtypes' precision unless the function is seen to be smooth at a coarser one.
    """
    eps, rng = site.compiled.eps, np.random.default_rng(0)
    if eps > SINGLE or not is_rough(site, eps):
        return eps
    if eps == DOUBLE and not is_rough(site, SINGLE):
        return SINGLE
    fine = roughness(site, SMALL_STEP, rng)
    most = GROWTH * fine.noise if fine.change else math.inf
    own = ROUNDINGS / 4 * SINGLE * site.height.length  # what rounding the outputs explains
    # A leaf whose path is coarse may be lost beside another that goes round it, so each is moved.
    leaves = (roughness(site, COARSE, rng, leaf) for leaf in range(len(site.x)))
    shares = [(min(r.noise, most) - own) / r.slope for r in leaves if r.noise < r.change]
    return min(max([eps, *shares]), BRAIN)


def _third_difference(on: Adapter, *values: Array) -> Array:
    first, second, third, fourth = map(on.working, values)
    return (fourth - first) - 3 * (third - second)
