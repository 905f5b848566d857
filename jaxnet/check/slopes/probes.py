"""Many entries at once: random directions, and halving them to find the entry at fault."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from jaxnet.check.access.adapters import NUMPY
from jaxnet.check.access.layout import Vector, length
from jaxnet.check.access.point import Point
from jaxnet.check.access.site import away_from_zero
from jaxnet.check.slopes.differences import Direction, Line


def probes(
    point: Point, entries: Vector, claimed: Vector, rng: np.random.Generator
) -> Iterator[Direction]:
    """Up to three directions through some entries of one leaf, each with its own strength."""
    x = np.nan_to_num(point.x[entries].astype(np.float64), posinf=0, neginf=0)
    # In proportion to each entry, by a hash of its size: it stays inside a domain such as
    # x > 0, leaves zeros on their kinks and keeps ties tied.
    bits = np.abs(x).view(np.uint64)
    mixer = rng.integers(2**63, dtype=np.uint64) | np.uint64(1)
    hashed = ((bits ^ (bits >> np.uint64(29))) * mixer).view(np.int64) / 2.0**63
    if x.any():
        yield Direction(entries, x * away_from_zero(NUMPY, hashed))
    # Of about equal size everywhere: it reaches the entries near 0.
    typical = point.typical(point.compiled.inputs.leaf_at(entries[0]))
    sizes = np.maximum(point.sizes[entries], typical) * (point.sizes[entries] > 0)
    yield Direction(entries, sizes * away_from_zero(NUMPY, rng.uniform(-1, 1, len(entries))))
    # Along the gradient: a small common factor adds up instead of cancelling.
    if claimed[entries].any():
        yield Direction(entries, sizes * np.sign(claimed[entries]))


def narrow(miss: Callable[[int, int], Any], count: int) -> int:
    """Of so many entries, the one that adds most to a miss, by keeping the worse half.

    `miss(start, stop)` is that of a run of them, under one cotangent or several.
    """
    start, stop = 0, count
    whole = np.nan_to_num(miss(start, stop))
    while stop - start > 1:
        middle = (start + stop + 1) // 2
        first = np.nan_to_num(miss(start, middle))
        if _size(first) >= _size(whole - first):
            whole, stop = first, middle
        elif _size(first) < _size(whole) / 10:  # the second half has it all
            start = middle
        else:
            whole, start = np.nan_to_num(miss(middle, stop)), middle
    return start


def worst_entry(line: Line, step: float) -> int:
    """The entry that adds most to the miss along a line."""
    entries, values = (a[line.direction.values != 0] for a in line.direction)

    def miss(start: int, stop: int) -> float:
        part = Line(line.point, Direction(entries[start:stop], values[start:stop]), line.claimed)
        slope = (4 * part.central(step) - part.central(2 * step)) / 3
        return float(np.nan_to_num(slope - part.direction.dot(line.claimed), nan=np.inf))

    return int(entries[narrow(miss, len(entries))])


def _size(miss: Any) -> float:
    return length(np.ravel(miss))
