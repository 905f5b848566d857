"""From a failing point to the smallest, plainest one that fails too, and what is special there.

Each pass offers simpler points and keeps those that still fail. A new shape costs a compilation,
so shapes are tried by the screen alone, and the full check confirms only the last.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np

from jaxnet.check.hunting.shapes import (
    Dimension,
    resized,
    shapes_of,
    size_of,
    with_shapes,
    with_valid_indices,
)
from jaxnet.check.hunting.source import wave
from jaxnet.check.hunting.target import Target
from jaxnet.check.hunting.values import Arrays, Candidate, divided_length
from jaxnet.core.trees import is_inexact

Test = Callable[[Arrays], bool]

MOST_TRIES = 40
"""How many simpler points one pass may try."""

WORK, FEWEST_CHECKS = 2**18, 6
"""How many entries the full checks of one pass may cover, and the fewest checks that it gets."""

LISTED = 4
"""Up to this many special entries are listed one by one."""

BLOCKS = 2 ** np.arange(1, 10)
"""The block sizes that a pattern of failing lengths is compared with."""


def shrink(target: Target, found: Candidate, free: Sequence[Dimension]) -> tuple[Arrays, str]:
    """The simplest failing point, and a description of what makes it fail."""
    found = found._replace(arrays=fewer_special_entries(_rationed(target, found), found))
    if _ranks(found.arrays) == _ranks(target.example):
        smaller = found
        for dimension in sorted(free, key=lambda d: -size_of(shapes_of(found.arrays), d)):
            smaller = shorter(target, smaller, dimension)
        found = smaller if smaller is found or target.judge(smaller.arrays) == "wrong" else found
    special = [a != b for a, b in zip(found.arrays, found.ordinary, strict=True)]
    arrays = plainer_numbers(_rationed(target, found), found.arrays, special)
    facts = [
        *_special_values(target, arrays, special, found.kind),
        *_special_sizes(target, found, free),
    ]
    words = " and ".join(filter(None, facts))
    # For a tie, it is not the value that matters but that it comes twice.
    is_tie = found.kind.startswith(("ties", "repeated")) and words and found.kind not in words
    return arrays, f"{words} ({found.kind})" if is_tie else words


def fewer_special_entries(fails: Test, found: Candidate) -> Arrays:
    """Give entries their ordinary values back, in ever smaller runs."""
    arrays, tries = found.arrays, 0
    for i, ordinary in enumerate(found.ordinary):
        is_whole = divided_length(ordinary, found.ordinary)  # groups must go on adding up
        runs = [] if is_whole else [np.flatnonzero(arrays[i] != ordinary)]
        while runs and tries < MOST_TRIES:
            run, tries = runs.pop(0), tries + 1
            mended = arrays[i].copy()
            mended.flat[run] = ordinary.flat[run]
            if len(run) and fails(simpler := _with(arrays, i, mended)):
                arrays = simpler
            elif len(run) > 1:
                runs += np.array_split(run, 2)
    return arrays


def shorter(target: Target, found: Candidate, dimension: Dimension) -> Candidate:
    """Cut one dimension down: to 1, 2 or 3, or else by halving the range that is left."""

    def at(size: int) -> Candidate | None:
        for start in _starts(found, dimension, size):
            cut = partial(
                _cut, example=target.example, dimension=dimension, window=slice(start, start + size)
            )
            new = Candidate(found.kind, cut(found.arrays), cut(found.ordinary))
            if target.accepts(shapes_of(new.arrays)) and target.screen(new.arrays) == "suspect":
                return new
        return None

    low, high = 3, size_of(shapes_of(found.arrays), dimension)
    if smallest := next(filter(None, map(at, range(1, min(low + 1, high)))), None):
        return smallest
    best = found
    while (middle := (low + high) // 2 | 1) < high and middle > low:  # odd sizes fail the most
        new = at(middle)
        best, low, high = (new, low, middle) if new else (best, middle, high)
    return best


def plainer_numbers(fails: Test, arrays: Arrays, special: Arrays) -> Arrays:
    """Make the entries that do not matter 1 or easy to write, and round those that do."""
    for i, array in [pair for pair in enumerate(arrays) if is_inexact(pair[1])][:MOST_TRIES]:
        ordinary = np.ones_like(array), *([wave(array)] if array.size > LISTED**2 else [])
        options = [np.where(special[i], array, values) for values in ordinary]
        plain = (_rounded(values, digits) for values in [*options, array] for digits in (1, 3))
        simpler = (
            _with(arrays, i, values)
            for values in [*plain, *options]
            if not np.array_equal(values, array)
        )
        arrays = next((new for new in simpler if fails(new)), arrays)
    return arrays


def _special_values(target: Target, arrays: Arrays, special: Arrays, kind: str) -> Iterator[str]:
    for label, array, marks in zip(target.labels, arrays, special, strict=True):
        values = np.unique(array[marks])
        if marks.size > 1 and marks.all() and len(values) == 1:
            yield f"all of {label} is {_number(values[0])}"
        elif marks.sum() > LISTED and len(values) == 1:
            yield f"{marks.sum()} entries of {label} are {_number(values[0])}"
        elif marks.sum() > LISTED:
            yield f"{label} has {kind}"
        elif marks.any():
            places = [tuple(map(int, index)) for index in np.argwhere(marks)]
            yield ", ".join(f"{label}{list(at) or ''} = {_number(array[at])}" for at in places)


def _special_sizes(target: Target, found: Candidate, free: Sequence[Dimension]) -> Iterator[str]:
    """The sizes that matter, if the shapes are what makes the point fail."""
    if found.kind != "shapes":
        return
    shapes, usual = shapes_of(found.arrays), shapes_of(target.example)

    def fails_at(dimension: Dimension, size: int) -> bool:
        new = resized(shapes, dimension, size)
        arrays = with_shapes(target.example, new, np.random.default_rng(target.settings.seed))
        return target.accepts(new) and target.screen(arrays) == "suspect"

    for dimension in free if _ranks(found.arrays) == _ranks(target.example) else ():
        size, (array, axis) = size_of(shapes, dimension), dimension[0]
        if size == size_of(usual, dimension) or fails_at(dimension, size_of(usual, dimension)):
            continue
        ends = ((int(b), int(-(-size // b) * b)) for b in BLOCKS if size % b and b < 2 * size)
        block, end = next(((b, end) for b, end in ends if not fails_at(dimension, end)), (0, 0))
        if block > 2 and fails_at(dimension, end + 1) and not fails_at(dimension, end + block):
            name = f"axis {axis} of {target.labels[array]}"
            yield f"{name} is not a multiple of {block}, from {size} on"
            return
    pairs = zip(target.labels, shapes, usual, strict=True)
    yield ", ".join(f"{label} has shape {new}" for label, new, old in pairs if new != old)


def _starts(found: Candidate, dimension: Dimension, size: int) -> list[int]:
    """Where a window of this size may start so as to hold the first special entry."""
    starts = {0}
    for array, axis in dimension:
        places = np.nonzero(found.arrays[array] != found.ordinary[array])[axis]
        if len(places):
            starts = {min(int(places.min()), found.arrays[array].shape[axis] - size)}
    return [max(start, 0) for start in starts]


def _cut(arrays: Arrays, example: Arrays, dimension: Dimension, window: slice) -> Arrays:
    def index(array: int) -> tuple[slice, ...]:
        cut = ((array, axis) in dimension and n > 1 for axis, n in enumerate(arrays[array].shape))
        return tuple(window if is_cut else slice(None) for is_cut in cut)

    return with_valid_indices(
        [np.asarray(a[index(i)]) for i, a in enumerate(arrays)], arrays, example
    )


def _rationed(target: Target, found: Candidate) -> Test:
    """Whether a point fails. Once the full checks are used up, none is known to."""
    entries = sum(array.size for array in found.arrays)
    checks = iter(range(max(WORK // entries, FEWEST_CHECKS), 0, -1))

    def fails(arrays: Arrays) -> bool:
        is_suspect = target.screen(arrays) == "suspect"
        return is_suspect and bool(next(checks, 0)) and target.judge(arrays) == "wrong"

    return fails


def _with(arrays: Arrays, place: int, array: np.ndarray) -> Arrays:
    return [*arrays[:place], np.asarray(array, arrays[place].dtype), *arrays[place + 1 :]]


def _ranks(arrays: Arrays) -> list[int]:
    return [array.ndim for array in arrays]


def _rounded(array: np.ndarray, digits: int) -> np.ndarray:
    if array.dtype.kind == "c":
        return np.asarray(_rounded(array.real, digits) + 1j * _rounded(array.imag, digits))
    return np.reshape([float(f"{float(v):.{digits}g}") for v in array.flat], array.shape).astype(
        array.dtype
    )


def _number(value: np.generic) -> str:
    return f"{value.item():.6g}" if is_inexact(value) else str(value)
