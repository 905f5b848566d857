"""Where the wrong entries of a leaf lie, in words: the shortest description that holds them all."""

import math
from collections.abc import Iterator
from functools import reduce
from typing import NamedTuple

import numpy as np

from jaxnet.check.access.layout import Vector
from jaxnet.check.reports.words import axes_named, listed

MOST_RUNS = 5
"""No more stretches of one axis than this are listed."""

BLOCK = 0.75
"""More stretches are one block if they fill this share of it: some are right by chance."""

NO_CHANCE = 4.0
"""The logarithm of the odds against chance, at which a region is worth naming."""


class Region(NamedTuple):
    """Some entries of a leaf.

    Attributes:
        words: They follow "all".
        cover: Which entries, as an array that broadcasts to the leaf.
        choices: The logarithm of how many such regions there are, any of which chance might fill.
    """

    words: str
    cover: Vector
    choices: float


def region_of(wrong: Vector, measured: Vector, x: Vector | None, name: str) -> str:
    """Such as "in rows 4080 to 4095", or nothing if they seem scattered. `x` is the leaf."""
    count, total = int(np.count_nonzero(wrong)), int(np.count_nonzero(measured))
    if not 1 < count < total:
        return ""

    def odds(region: Region) -> float:
        covered = int(np.count_nonzero(measured & region.cover))
        return _log_ways(total, count) - _log_ways(covered, count) - region.choices

    stretches = [
        found for axis in range(wrong.ndim) if (found := _stretches(wrong, measured, axis))
    ]
    box, whole = stretches, _box(stretches, wrong.ndim)
    for part in stretches:
        rest = [other for other in box if other is not part]
        box = rest if odds(_box(rest, wrong.ndim)) > odds(_box(box, wrong.ndim)) else box
    regions = [_box(box, wrong.ndim), *_in_planes(wrong), *_in_memory(wrong)]
    best = max([*regions, *(() if x is None else _by_value(wrong, x, name))], key=odds)
    if odds(best) > NO_CHANCE:
        return best.words
    is_filled = total == wrong.size and np.count_nonzero(measured & whole.cover) == count
    return whole.words * bool(is_filled and count <= total / 2 and "such as" not in whole.words)


def _stretches(wrong: Vector, measured: Vector, axis: int) -> Region | None:
    """The indices along one axis that hold wrong entries, unless all do."""
    others, length = tuple(np.delete(range(wrong.ndim), axis)), wrong.shape[axis]
    hit, seen = np.array(wrong.any(others)), np.flatnonzero(measured.any(others))
    indices, ranks = np.flatnonzero(hit), np.flatnonzero(hit[seen])
    breaks, count = np.flatnonzero(np.diff(ranks) > 1), len(indices)
    if len(breaks) >= MOST_RUNS and count > BLOCK * (np.ptp(ranks) + 1):
        breaks = breaks[:0]
    names = {1: [("entry", "entries")], 2: [("row", "rows"), ("column", "columns")]}
    name = names.get(wrong.ndim, [("index", "indices")] * wrong.ndim)[axis][count > 1]
    if count > 3 and len(breaks) == count - 1 and np.ptp(np.diff(indices)) == 0:
        words = "{} {}, {}, {} and so on to {}".format(name, *indices[[0, 1, 2, -1]])
        choices = 3 * math.log(length)
    elif len(breaks) >= MOST_RUNS:
        words = f"{count:,} of the {name}, such as {listed(map(str, indices[:3]))},"
        choices = _log_ways(len(seen), count) + math.log(length)
    else:
        runs = list(zip(indices[[0, *breaks + 1]], indices[[*breaks, -1]], strict=True))
        for start, end in runs:
            hit[start:end] = True
        texts = [[f"{a} to {b}"] if b > a + 1 else map(str, range(a, b + 1)) for a, b in runs]
        words = f"{name} {listed(text for part in texts for text in part)}"
        choices = max(len(set(np.ravel(runs)) - {0, length - 1}), 1) * math.log(length)
    words = f"{words} of axis {axis}" if wrong.ndim > 2 else words.rstrip(",")
    return None if hit[seen].all() else Region(words, np.expand_dims(hit, others), choices)


def _box(stretches: list[Region], rank: int) -> Region:
    words = ("in " if rank == 2 else "at ") + ", and ".join(a.words for a in stretches)
    cover = reduce(np.logical_and, [a.cover for a in stretches], np.array(True))
    return Region(words, cover, sum(a.choices for a in stretches))


def _in_planes(wrong: Vector) -> Iterator[Region]:
    """Along the edge of two neighbouring axes, or on one side of their diagonal."""
    for axes in ((i, i + 1) for i in range(wrong.ndim - 1)):
        others = tuple(np.delete(range(wrong.ndim), axes))
        hit, of = np.asarray(wrong.any(others)), f" of {axes_named(axes)}" * (wrong.ndim > 2)
        rows, columns = np.ogrid[: hit.shape[0], : hit.shape[1]]
        downs, across = (np.minimum(a, a.max() - a) for a in (rows, columns))
        width = next(w for w in range(1, 10) if w == 9 or not hit[w:-w, w:-w].any())
        edge = "on the edge" if width == 1 else f"within {width} of the edge"
        near, far = (hit[:width], hit[:, :width]), (hit[-width:], hit[:, -width:])
        is_one_side = any(strip.sum() == hit.sum() for strip in (*near, *far))
        for words, cover in {
            edge: ((downs < width) | (across < width)) & (not is_one_side),
            "on the diagonal": rows == columns,
            "above the diagonal": rows < columns,
            "below the diagonal": rows > columns,
            "off the diagonal": rows != columns,
        }.items():
            if not (hit & ~cover).any():
                yield Region(words + of, np.expand_dims(cover, others), math.log(10))


def _in_memory(wrong: Vector) -> Iterator[Region]:
    """One stretch in row-major order, as a kernel's last block is."""
    first, last = wrong.argmax(), wrong.size - 1 - wrong.ravel()[::-1].argmax()
    cover = np.zeros(wrong.shape, bool)
    cover.flat[first : last + 1] = True
    start, end = (list(map(int, np.unravel_index(place, wrong.shape))) for place in (first, last))
    if wrong.ndim > 1:
        yield Region(f"between the entries {start} and {end}", cover, 2 * math.log(wrong.size))


def _by_value(wrong: Vector, x: Vector, name: str) -> Iterator[Region]:
    """Where the leaf itself has some sign, value or size."""
    values, any_number = x[wrong], math.log(x.size)
    low, high, least, most = values.min(), values.max(), abs(values).min(), abs(values).max()
    if low == high:
        yield Region(f"where {name} is {low + 0:.3g}", x == low, 1)
    if high < 0:
        yield Region(f"where {name} is negative", x < 0, 1)
    if low > 0:
        yield Region(f"where {name} is positive", x > 0, 1)
    if np.isfinite(most):
        yield Region(f"where {name} is about {low:.3g} or more", x >= low, any_number)
        yield Region(f"where {name} is about {high:.3g} or less", x <= high, any_number)
        yield Region(
            f"where |{name}| is about {least:.3g} or more", abs(x) >= least, any_number + 1
        )
        yield Region(f"where |{name}| is about {most:.3g} or less", abs(x) <= most, any_number + 1)


def _log_ways(total: int, count: int) -> float:
    """In how many ways `count` entries can lie among `total`."""
    return math.lgamma(total + 1) - math.lgamma(count + 1) - math.lgamma(total - count + 1)
