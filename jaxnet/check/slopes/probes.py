"""Many entries at once: random directions, and halving them to find the entry at fault."""

from collections.abc import Iterator
from operator import itemgetter

import numpy as np

from jaxnet.check.access.layout import Vector
from jaxnet.check.access.point import Point, away_from_zero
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
        yield Direction(entries, x * away_from_zero(hashed))
    # Of about equal size everywhere: it reaches the entries near 0.
    typical = point.typical(point.compiled.inputs.leaf_at(entries[0]))
    sizes = np.maximum(point.sizes[entries], typical) * (point.sizes[entries] > 0)
    yield Direction(entries, sizes * away_from_zero(rng.uniform(-1, 1, len(entries))))
    # Along the gradient: a small common factor adds up instead of cancelling.
    if claimed[entries].any():
        yield Direction(entries, sizes * np.sign(claimed[entries]))


def narrow(line: Line, step: float) -> int:
    """The entry that adds most to the miss along a line, by keeping the worse half."""

    def miss(direction: Direction) -> float:
        part = Line(line.point, direction, line.claimed)
        slope = (4 * part.central(step) - part.central(2 * step)) / 3
        return float(np.nan_to_num(abs(slope - direction.dot(line.claimed))))

    direction = Direction(*(a[line.direction.values != 0] for a in line.direction))
    whole = miss(direction)
    while len(direction.entries) > 1:
        first, second = map(Direction, *(np.array_split(a, 2) for a in direction))
        if (part := miss(first)) < whole / 10:  # the rest is in the second half
            direction = second
        elif abs(part - whole) < whole / 10:
            direction = first
        else:
            whole, direction = max((part, first), (miss(second), second), key=itemgetter(0))
    return int(direction.entries[0])
