"""The kinds of random direction along which a whole leaf is moved. Each has its own strength."""

from collections.abc import Callable
from typing import TypeAlias

from jaxnet.check.access.adapters import Adapter, Array
from jaxnet.check.access.site import away_from_zero, in_proportion

Shape: TypeAlias = Callable[[Adapter, Array, Array, Array, float], Array]
"""A direction from the leaf, its claimed gradient, numbers in (−1, 1) and a usual entry's size."""


def evenly(on: Adapter, x: Array, claimed: Array, uniform: Array, typical: float) -> Array:
    """Of about equal size everywhere: it reaches the entries near 0."""
    sizes = on.xp.abs(on.finite(on.working(x)))
    return on.xp.where(sizes > typical, sizes, typical) * away_from_zero(on, uniform)


def by_size(on: Adapter, x: Array, claimed: Array, uniform: Array, typical: float) -> Array:
    """In proportion to each entry: it stays inside a domain such as x > 0, and off a kink at 0."""
    return in_proportion(on, x, uniform, typical)


def keeping_ties(on: Adapter, x: Array, claimed: Array, uniform: Array, typical: float) -> Array:
    """The same by a hash of each entry's size, so that zeros stay put and ties stay tied."""
    x, salt = on.finite(on.working(x)), on.xp.reshape(uniform, (-1,))[0]
    hashed = on.xp.sin(on.xp.abs(x) / typical * (3000 + 1000 * salt) + 10 * salt)
    return x * away_from_zero(on, hashed)


def where_zero(on: Adapter, x: Array, claimed: Array, uniform: Array, typical: float) -> Array:
    """Only where the rule claims no slope, so that the other entries add no noise."""
    return on.finite(on.working(x)) * away_from_zero(on, uniform) * (claimed == 0)


def uphill(on: Adapter, x: Array, claimed: Array, uniform: Array, typical: float) -> Array:
    """Along the claimed gradient, where all entries add up and move even a coarse scalar."""
    return on.xp.abs(in_proportion(on, x, uniform, typical)) * on.xp.sign(claimed)
