"""The mistakes of a first course. Each is named only if an experiment bears it out."""

import math
from collections.abc import Iterator
from itertools import combinations, product

import numpy as np

from jaxnet.check.access.adapters import Adapter, Array, Arrays
from jaxnet.check.access.sizes import count_zeros, entry_of
from jaxnet.check.attempts import aside
from jaxnet.check.reports.suspect import MENDS, Suspect
from jaxnet.check.reports.words import axes_named

LONGEST_KERNEL = 64
"""No axis that is longer than this is taken for a kernel's."""

MOST_CALLS = 12
"""One hypothesis runs the rule at most this often."""

MOST_AXES = 5
"""In a leaf with up to so many axes, statistics may be taken over any of them."""

FEWEST = 3
"""So many entries must be off by one factor, since any one is off by some."""

Axes = tuple[int, ...]


@aside()
def textbook_mistake(suspect: Suspect) -> str:
    """The first of them that holds, in words."""
    site = suspect.site.compiled
    if any(a.is_complex for a in site.inputs.leaves + site.outputs.leaves):
        return ""
    tests = _constant_statistics, _overwritten, _input_for_output, _unflipped, _factor_in_part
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
                "statistics are taken as constants: the rule leaves out the gradient that flows "
                f"through the {what} of the input, over {axes_named(axes)}"
            )
    return ""


def _overwritten(s: Suspect) -> str:
    """Several outputs look an entry up, and no other. The rule keeps the first term or the last."""
    if len(s.dy) != 1:
        return ""
    places = {s.place}
    if s.off is not None and s.site.is_small and s.off.any():
        places |= set(np.flatnonzero(s.on.to_host(s.off))[[0, -1]].tolist())
    kept = {"last", "first"}
    for place in places:
        (terms,), hand = s.terms(place), entry_of(s.on, s.hand, place)
        first, last, total = s.on.numbers(_ends_and_sum, terms)
        ends = {"first": first, "last": last}
        kept = {end for end in kept if MENDS**2 * abs(hand - ends[end]) < abs(hand - total)}
        if not (hand and kept) or s.on.numbers(_overlap, terms, *s.terms_of_others(place))[0]:
            return ""
    return (
        f"terms are overwritten, not added: of an entry's uses, only the {max(kept)} counts. With "
        "repeated indices, even d[i] += dy adds only once. Use np.add.at, JAX's .at[i].add or "
        "PyTorch's index_add_"
    )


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
        if s.is_mended_by(mirrored) or s.is_mended_by(on.compute(_flipped, mirrored, axes=axes)):
            return (
                f"the rule runs the wrong way along {axes_named(axes)}: is a kernel not flipped, "
                "or a shift or a running sum not reversed?"
            )
    return ""


def _factor_in_part(s: Suspect) -> str:
    """The wrong entries are all off by one factor."""
    if s.off is None or not s.slope or s.leaf.size - count_zeros(s.on, s.off) < FEWEST:
        return ""
    factor = entry_of(s.on, s.hand, s.place) / s.slope
    if not (
        abs(factor - 1) > 0.01
        and factor
        and s.is_mended_by(s.on.compute(_over, s.hand, s.off, factor))
    ):
        return ""
    what = (
        "its sign is flipped"
        if abs(factor + 1) < 0.01
        else f"it is off by a factor of {factor:.3g}"
    )
    return f"where the gradient is wrong, {what}"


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

    hand, x, (centres_hand, centres_x) = on.working(hand), on.working(x), _STATISTICS[what]
    hand, x = hand - mean(hand) if centres_hand else hand, x - mean(x) if centres_x else x
    return hand if centres_x is None else hand - x * on.finite(mean(hand * x) / mean(x * x))


def _projected_at(on: Adapter, hand: Array, x: Array, index: Axes, groups: list[Axes]) -> Arrays:
    """That at one entry, for each group of axes and each statistic."""
    found = []
    for axes, what in product(groups, _STATISTICS):
        through = tuple(slice(None) if i in axes else n for i, n in enumerate(index))
        group = _projected(on, hand[through], x[through], tuple(range(len(axes))), what)
        found.append(group[tuple(index[i] for i in axes)])
    return found


def _ends_and_sum(on: Adapter, terms: Array) -> tuple[Array, ...]:
    """The first and the last that are not 0."""
    xp, terms = on.xp, on.xp.reshape(terms, (-1,))
    first, last = (a[xp.argmax(on.cast(a != 0, np.int8))] for a in (terms, xp.flip(terms)))
    return first, last, xp.sum(terms)


def _overlap(on: Adapter, first: Array, second: Array) -> tuple[Array]:
    return (on.xp.any((first != 0) & (second != 0)),)


def _over(on: Adapter, hand: Array, off: Array, factor: float) -> Array:
    return on.xp.where(off, on.working(hand) / factor, on.working(hand))


def _flipped(on: Adapter, array: Array, axes: Axes) -> Array:
    return on.xp.flip(array, axis=axes)


_STATISTICS = {
    "mean": (True, None),
    "variance": (False, True),
    "mean and the variance": (True, True),
    "root mean square": (False, False),
}
"""Whether each takes the mean out of the gradient, and out of x if its part along x goes too."""
