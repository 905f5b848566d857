"""The mistakes of a first course. Each is named only if undoing it gives the true gradient."""

import math
from collections.abc import Iterator
from itertools import combinations, product

import numpy as np

from jaxnet.check.access.adapters import Adapter, Array, Arrays
from jaxnet.check.reports.suspect import MENDS, Suspect
from jaxnet.check.reports.words import axes_named

LONGEST_KERNEL = 64
"""No axis that is longer than this is taken for a kernel's."""

MOST_CALLS = 12
"""One hypothesis runs the rule at most this often."""

MOST_AXES = 5
"""In a leaf with up to so many axes, statistics may be taken over any of them."""

WITNESSES = 3
"""At how many wrong entries a sum must be seen to keep one term."""

Axes = tuple[int, ...]


def textbook_mistake(suspect: Suspect) -> str:
    """The first of them that holds, in words."""
    site = suspect.site.compiled
    if any(a.is_complex for a in site.inputs.leaves + site.outputs.leaves):
        return ""
    tests = _constant_statistics, _overwritten, _input_for_output, _unflipped
    return next(filter(None, (test(suspect) for test in tests)), "")


def _constant_statistics(s: Suspect) -> str:
    """A norm's gradient is the direct one, less its parts along 1 and along x − mean(x)."""
    shape, on = s.leaf.shape, s.on
    if not any(math.prod(y.shape) == s.leaf.size for y in s.site.y):
        return ""
    index = s.leaf.index(s.leaf.span.start + s.place)
    long = [i for i, n in enumerate(shape) if n > 1]
    groups = [axes for n in range(len(long)) for axes in combinations(long, n + 1)]
    # The worst entry's own group rules out nearly every guess, at little cost.
    groups = groups if len(long) <= MOST_AXES else [(long[-1],), tuple(long[:-1])]
    guesses = on.numbers(_projected_at, s.hand, s.x, index, groups=tuple(groups))
    for (axes, what), guess in zip(product(groups, _STATISTICS), guesses, strict=True):
        if s.is_near(guess) and s.is_mended_by(
            on.compute(_projected, s.hand, s.x, axes=axes, what=what)
        ):
            return (
                f"statistics are taken as constants: the {what} over {axes_named(axes)} "
                "depends on the input too, and the rule leaves out that part of the gradient"
            )
    return ""


def _overwritten(s: Suspect) -> str:
    """Several outputs, or rows of them, add to an entry, and the rule keeps one term."""
    if len(s.dy) != 1 or not (shape := s.dy[0].shape):
        return ""
    places = [s.place]
    if s.off is not None and s.site.is_small:
        places += np.flatnonzero(s.on.to_host(s.off))[: WITNESSES - 1].tolist()
    counts = []
    for place in places:
        (terms,) = s.terms(place)
        for depth in range(1, len(shape) + 1):
            count, first, last, total, hand = s.on.numbers(
                _terms, terms, s.hand, place, depth=depth
            )
            kept = "last" if abs(hand - last) <= abs(hand - first) else "first"
            miss = min(abs(hand - last), abs(hand - first))
            if (
                hand
                and 1 < count < math.prod(shape[:depth])
                and MENDS**2 * miss < abs(hand - total)
            ):
                counts.append((count, kept))
                break
        else:
            return ""
    return (
        "terms are overwritten, not added: this entry is used {} times, and only the {} use "
        "counts. With repeated indices, d[i] = dy and d[i] += dy keep one. Use np.add.at, "
        "d.at[i].add or index_add_"
    ).format(*counts[0])


def _input_for_output(s: Suspect) -> str:
    """The rule is right when it is given y for x, or it gives the gradient at y."""
    if len(s.site.y) != 1 or tuple(s.site.y[0].shape) != s.leaf.shape:
        return ""
    if s.is_mended_by(s.rule(_with(s.site.x, s.leaf.number, s.site.y[0]))):
        return (
            "the input is used where the output belongs: the rule is right if it gets y = f(x) in "
            "place of x"
        )
    if s.is_right_at(_with(s.wide.x, s.leaf.number, s.wide.y[0])):
        return (
            "the output is used where the input belongs: the rule gives the gradient at y = f(x), "
            "not at x"
        )
    return ""


def _unflipped(s: Suspect) -> str:
    """The rule is right with a kernel flipped, or its result is, or it is right in a mirror."""
    on, leaf, x, is_small = s.on, s.leaf, s.site.x, s.site.is_small
    for axes in _neighbouring(leaf.shape, LONGEST_KERNEL):
        if s.is_mended_by(on.compute(_flipped, s.hand, axes=axes)):
            return f"the gradient comes out flipped along {axes_named(axes)}: flip it back"
    kernels = [
        (other, axes)
        for other in s.site.compiled.inputs.leaves
        if other.number != leaf.number and (is_small or other.size < leaf.size)
        for axes in _neighbouring(other.shape, LONGEST_KERNEL)
    ]
    for other, axes in kernels[:MOST_CALLS]:
        flipped = on.compute(_flipped, x[other.number], axes=axes)
        if s.is_mended_by(s.rule(_with(x, other.number, flipped))):
            return (
                f"a kernel is not flipped: the rule is right if the array of shape {other.shape} "
                f"is flipped along {axes_named(axes)}"
            )
    is_alike = is_small and len(s.dy) == 1 and s.dy[0].ndim == len(leaf.shape)
    for axes in list(_neighbouring(leaf.shape, leaf.size))[:MOST_CALLS] if is_alike else ():
        mirrored = s.rule(dy=[on.compute(_flipped, s.dy[0], axes=axes)])
        if s.is_mended_by(on.compute(_flipped, mirrored, axes=axes)):
            return (
                f"the rule runs the wrong way along {axes_named(axes)}: is a kernel not flipped, "
                "or a shift or a running sum not reversed?"
            )
    return ""


def _neighbouring(shape: Axes, longest: int) -> Iterator[Axes]:
    """Up to three axes in a row, each of which could be flipped."""
    for count in 1, 2, 3:
        for axes in (tuple(range(i, i + count)) for i in range(len(shape) - count + 1)):
            if all(1 < shape[i] <= longest for i in axes):
                yield axes


def _with(arrays: Arrays, number: int, array: Array) -> Arrays:
    return [*arrays[:number], array, *arrays[number + 1 :]]


def _projected(on: Adapter, hand: Array, x: Array, axes: Axes, what: str) -> Array:
    def mean(array: Array) -> Array:
        return on.xp.mean(array, axis=axes, keepdims=True)

    hand, x, (is_centred, is_scaled) = on.working(hand), on.working(x), _STATISTICS[what]
    if is_centred:
        hand, x = hand - mean(hand), x - mean(x)
    return hand - x * on.finite(mean(hand * x) / mean(x * x)) if is_scaled else hand


def _projected_at(on: Adapter, hand: Array, x: Array, index: Axes, groups: list[Axes]) -> Arrays:
    """That at one entry, for each group of axes and each statistic."""
    found = []
    for axes, what in product(groups, _STATISTICS):
        through = tuple(slice(None) if i in axes else n for i, n in enumerate(index))
        group = _projected(on, hand[through], x[through], tuple(range(len(axes))), what)
        found.append(group[tuple(index[i] for i in axes)])
    return found


def _terms(on: Adapter, terms: Array, hand: Array, place: int, depth: int) -> tuple[Array, ...]:
    """With the axes after `depth` summed: the count of terms, the first, the last and their sum."""
    xp = on.xp
    sums = xp.sum(xp.reshape(terms, (math.prod(terms.shape[:depth]), -1)), axis=1)
    counts = on.cast(sums != 0, np.int8)
    first, last = (a[xp.argmax(b)] for a, b in ((sums, counts), (xp.flip(sums), xp.flip(counts))))
    return (
        xp.count_nonzero(sums),
        first,
        last,
        xp.sum(sums),
        on.working(xp.reshape(hand, (-1,))[place]),
    )


def _flipped(on: Adapter, array: Array, axes: Axes) -> Array:
    return on.xp.flip(array, axis=axes)


_STATISTICS = {
    "mean": (True, False),
    "mean or the variance": (True, True),
    "root mean square": (False, True),
}
