"""Sizes, single entries and products of arrays, worked out where the arrays lie."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from jaxnet.check.access.adapters import Adapter, Array, Arrays, size_of

SAFE = 1e12
"""float32 holds the squares of numbers from the inverse of this up to it, and sums of them."""


class Size(NamedTuple):
    """Of an array's finite entries: the largest, and the Euclidean length."""

    peak: float
    length: float


def size(on: Adapter, arrays: Sequence[Array]) -> Size:
    """The size of some arrays together."""
    parts = [_size_of_one(on, array) for array in arrays if size_of(array)]
    peaks, lengths = zip((0.0, 0.0), *parts, strict=True)
    return Size(max(peaks), math.hypot(*lengths))


def distance(on: Adapter, first: Sequence[Array], second: Sequence[Array]) -> Size:
    """The size of the differences between two lists of arrays."""
    return size(on, [on.compute(difference, a, b) for a, b in zip(first, second, strict=True)])


def ratio(part: float, whole: float) -> float:
    """`part / whole`, but 0 if there is no part, and infinite if either is unknown."""
    if not part:
        return 0.0
    return part / whole if whole and not math.isnan(part / whole) else math.inf


def count_of(on: Adapter, test: str, arrays: Sequence[Array]) -> int:
    """How many entries pass one of the array API's tests, such as `isnan`."""
    return sum(on.numbers(_passing, array, test=test)[0] for array in arrays)


def count_zeros(on: Adapter, array: Array) -> int:
    """How many entries are 0."""
    return size_of(array) - int(on.numbers(_nonzero, array)[0])


def entry_of(on: Adapter, array: Array, place: int) -> float:
    """One entry, by its number in row-major order."""
    return float(on.numbers(_entry, array, place)[0]) + 0.0  # adding 0 drops the sign of −0


def place_of_largest(on: Adapter, array: Array) -> int:
    """The number of the finite entry with the largest size."""
    return int(on.numbers(_place_of_largest, array)[0])


def times(on: Adapter, arrays: Sequence[Array], factors: float | Arrays) -> Arrays:
    """Each array times one number, or times its twin."""
    factors = factors if isinstance(factors, list) else [factors] * len(arrays)
    return [on.compute(_product, *pair) for pair in zip(arrays, factors, strict=True)]


def length_of(on: Adapter, array: Array, peak: Array) -> Array:
    """The Euclidean length, without overflow or underflow, given about the largest entry."""
    unit = on.xp.where((peak > 0) & (peak < math.inf), peak, on.xp.ones_like(peak))
    shares = array / unit
    return unit * on.xp.sqrt(on.dot(shares, shares))


def difference(on: Adapter, first: Array, second: Array) -> Array:
    """`first − second` in the working dtype."""
    return on.working(first) - on.working(second)


def _size_of_one(on: Adapter, array: Array) -> Size:
    """Most arrays can be squared as they are, which takes a third of the passes over them."""
    low, high, square = on.numbers(_extremes_and_square, array)
    if SAFE**-1 < (peak := max(high, -low)) < SAFE and math.isfinite(square):
        return Size(peak, math.sqrt(square))
    return Size(*on.numbers(_peak_and_length, array))


def _extremes_and_square(on: Adapter, array: Array) -> tuple[Array, ...]:
    array = on.working(array)
    return on.xp.min(array), on.xp.max(array), on.dot(array, array)


def _peak_and_length(on: Adapter, array: Array) -> tuple[Array, Array]:
    sizes = on.xp.abs(on.finite(on.working(array)))
    peak = on.xp.max(sizes)
    return peak, length_of(on, sizes, peak)


def _product(on: Adapter, values: Array, factor: Any) -> Array:
    return values * factor


def _nonzero(on: Adapter, array: Array) -> tuple[Array]:
    return (on.xp.count_nonzero(array),)


def _entry(on: Adapter, array: Array, place: Array) -> tuple[Array]:
    return (on.working(on.xp.reshape(array, (-1,))[place]),)


def _place_of_largest(on: Adapter, array: Array) -> tuple[Array]:
    return (on.xp.argmax(on.xp.reshape(on.xp.abs(on.finite(on.working(array))), (-1,))),)


def _passing(on: Adapter, array: Array, test: str) -> tuple[Array]:
    return (on.xp.count_nonzero(getattr(on.xp, test)(array)),)
