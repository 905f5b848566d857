"""The shapes at which rules tend to fail, among those that a function is seen to accept."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import chain, combinations, islice, zip_longest
from typing import TypeAlias

import numpy as np
from jax.extend import core

from jaxnet.check.hunting.values import Arrays, divided_length, redrawn
from jaxnet.check.programs import jaxprs
from jaxnet.core.programs.primitives import Jaxpr

Shapes: TypeAlias = tuple[tuple[int, ...], ...]

Dimension: TypeAlias = tuple[tuple[int, int], ...]
"""Axes that must change together, each as `(array, axis)`."""

SIZES = (131, 1, 1031, 3, 16_411, 64, 2, 33, 17, 129, 7, 257, 63)
"""Primes past the usual blocks, sizes that vanish or broadcast, and those around powers of two."""

MOST_ENTRIES = 2**17
"""No shape is tried with more entries than this, or than twice the example's."""

MOST_GROUPINGS = 40
"""How many ways of changing equal sizes together are traced."""


def dimensions(shapes: Shapes, accepts: Callable[[Shapes], bool], is_wary: bool) -> list[Dimension]:
    """The smallest groups of equal axes that can change their size, learnt by trying.

    Compiled code may write out of bounds where it should refuse. So if `is_wary`, equal axes of
    different arrays stay equal, but for the leading ones if all together cannot change.
    """
    axes = defaultdict(list)
    for array, shape in enumerate(shapes):
        for axis, size in enumerate(shape):
            axes[size].append((array, axis))
    found: list[Dimension] = []
    for size, equal in axes.items():
        if is_wary and len({array for array, _ in equal}) > 1:
            groups = tuple(equal), tuple(pair for pair in equal if not pair[1])
            found += islice((g for g in groups if g and accepts(resized(shapes, g, 2 * size))), 1)
            continue
        few = (group for count in range(1, len(equal)) for group in combinations(equal, count))
        for group in chain(islice(few, MOST_GROUPINGS), [tuple(equal)]):
            if not any(set(known) <= set(group) for known in found):
                found += [group] * accepts(resized(shapes, group, 2 * size))
        rest = tuple(axis for axis in equal if not any(axis in known for known in found))
        if rest and len(rest) < len(equal) and accepts(resized(shapes, rest, 2 * size)):
            found.append(rest)
    return found


def special_shapes(
    shapes: Shapes,
    free: Sequence[Dimension],
    blocks: Sequence[int],
    accepts: Callable[[Shapes], bool],
    broadcasts: Callable[[Shapes], bool],
    lone_axes: int | None,
    rng: np.random.Generator,
) -> Iterator[Shapes]:
    """Each dimension at special sizes, single axes broadcast, and all at once, small and large.

    Only the first `lone_axes` of an array are broadcast, if that is given.
    """
    sizes = [*SIZES[:2], *(n + step for n in blocks for step in (1, -1)), *SIZES[2:]]
    limit, seen = max(MOST_ENTRIES, 2 * entries_in(shapes)), {shapes}

    def fits(new: Shapes) -> bool:
        return new not in seen and entries_in(new) <= limit and accepts(new)

    def alone() -> Iterator[Shapes]:
        for size in sizes:
            for dimension in free:  # a function may take only multiples of what it was given
                options = (size, size_of(shapes, dimension) * (min(size, SIZES[0] // 4) | 1))
                yield from islice(filter(fits, (resized(shapes, dimension, n) for n in options)), 1)

    def broadcast() -> Iterator[Shapes]:
        others = sorted({size for shape in shapes for size in shape})
        for array, shape in enumerate(shapes):
            for axis, size in enumerate(shape[:lone_axes]):
                one = ((array, axis),)
                new = filter(
                    fits, (resized(shapes, one, n) for n in (others if size == 1 else [1]))
                )
                is_tied = size > 1 and any(one[0] in group and len(group) > 1 for group in free)
                yield from filter(broadcasts, new) if is_tied else new
        for array, shape in enumerate(shapes if lone_axes != 0 else ()):
            yield from filter(fits, [(*shapes[:array], shape[1:], *shapes[array + 1 :])])

    def together() -> Iterator[Shapes]:
        for _ in sizes if len(free) > 1 else ():
            new = shapes
            for i in rng.permutation(len(free)):
                changed = resized(new, free[i], int(rng.choice(sizes)))
                new = changed if fits(changed) else new
            yield from filter(fits, [new])

    def largest() -> Iterator[Shapes]:
        new = shapes
        for dimension in list(free) * MOST_ENTRIES.bit_length():
            longer = resized(new, dimension, 2 * size_of(new, dimension))
            new = longer if entries_in(longer) <= limit else new
        yield from filter(fits, [new])

    streams = alone(), broadcast(), chain(largest(), together())
    for new in chain.from_iterable(zip_longest(streams[0], *streams)):
        if new is not None and new not in seen:
            seen.add(new)
            yield new


def blocks_in(programs: Sequence[Jaxpr], shapes: Shapes) -> list[int]:
    """Sizes and counts in programs that the arguments do not have: those of blocks and tiles."""
    variables = (v for p in programs for e in jaxprs.equations(p) for v in (*e.invars, *e.outvars))
    sizes = {size for variable in variables for size in getattr(variable.aval, "shape", ())}
    atoms = (v for p in programs for e in jaxprs.equations(p) for v in e.invars)
    literals = (np.asarray(atom.val) for atom in atoms if isinstance(atom, core.Literal))
    sizes |= {int(n) for n in literals if n.dtype.kind == "i" and not n.shape}
    sizes -= {size for shape in shapes for size in shape}
    return sorted(n for n in sizes if isinstance(n, int) and n > 2 and n % 4 == 0)[:2]


def breaks_indices(example: Arrays, shapes: Shapes) -> bool:
    """Whether integers would lose a meaning that the example shows them to have.

    The sizes or the ends of groups must fit their axis, and one index for each row must stay one.
    """
    pairs = list(zip(example, shapes, strict=True))

    def splits_groups(array: np.ndarray, new: tuple[int, ...]) -> bool:
        length = divided_length(array, example)
        is_cut = any(a.shape.count(length) > shape.count(length) for a, shape in pairs)
        return bool(length) and (new != array.shape or is_cut)

    def picks_more(array: np.ndarray, new: tuple[int, ...]) -> bool:
        peers = [a.shape for a in example if a.ndim == array.ndim == len(new)]
        axes = zip(array.shape, new, *peers, strict=True) if peers else ()
        return any(old == 1 < size and max(others) > 1 for old, size, *others in axes)

    return any(splits_groups(*p) or picks_more(*p) for p in pairs if p[0].dtype.kind in "iu")


def with_shapes(example: Arrays, shapes: Shapes, rng: np.random.Generator) -> Arrays:
    """Ordinary values in other shapes."""
    pairs = zip(example, shapes, strict=True)
    return with_valid_indices(
        [a if a.shape == s else redrawn(a, s, rng) for a, s in pairs], example, example
    )


def with_valid_indices(arrays: Arrays, before: Arrays, example: Arrays) -> Arrays:
    """Integers kept inside every axis that they may have indexed, since JAX would clamp them."""
    lengths = [
        (old, new)
        for a, b in zip(before, arrays, strict=True)
        for order in (1, -1)  # if an axis has gone, the others may be counted from either end
        for old, new in zip(a.shape[::order], b.shape[::order], strict=False)
        if 0 < new < old
    ]

    def valid(array: np.ndarray) -> np.ndarray:
        limits = [new for old, new in lengths if array.max(initial=0) <= old]
        return np.where(array > 0, array % min(limits), array) if limits else array

    are_indices = (a.dtype.kind in "iu" and not divided_length(a, example) for a in example)
    return [valid(a) if is_one else a for a, is_one in zip(arrays, are_indices, strict=True)]


def resized(shapes: Shapes, dimension: Dimension, size: int) -> Shapes:
    """The shapes with one dimension at another size."""
    return tuple(
        tuple(size if (array, axis) in dimension else old for axis, old in enumerate(shape))
        for array, shape in enumerate(shapes)
    )


def size_of(shapes: Shapes, dimension: Dimension) -> int:
    """A dimension's length."""
    return max(shapes[array][axis] for array, axis in dimension)


def shapes_of(arrays: Arrays) -> Shapes:
    """The shape of each array."""
    return tuple(array.shape for array in arrays)


def entries_in(shapes: Shapes) -> int:
    """How many entries the arrays have together."""
    return sum(map(math.prod, shapes))
