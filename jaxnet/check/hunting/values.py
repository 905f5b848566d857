"""The values at which rules tend to fail, made from an ordinary example."""

from collections.abc import Iterator, Sequence
from itertools import permutations, zip_longest
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from jax.extend import core

from jaxnet.check.programs import jaxprs
from jaxnet.core.programs.primitives import Jaxpr, Trait, has
from jaxnet.core.trees import float_info, is_inexact

Arrays: TypeAlias = list[Any]
"""The array leaves of a function's arguments, as NumPy arrays."""

SCALES = (100, 1e-4, 10, 0.03, 1e4, 1e-8, 1e8, 1e-20)
"""Factors that bring out saturation, a forgotten epsilon, an overflow and an underflow.

They stop short of 1e18, whose square leaves no sound rule any room in float32.
"""

LANDMARKS = (0, 1, -1, 100, -100, 20, -20, 1e4, -1e4, 1e-12, 0.5, -np.inf)
"""Entries at which functions commonly bend, saturate, end or are masked."""

BESIDE = (0, -0.01, 0.01, -1e-4, 1e-4, -0.1, 0.1)
"""How far from a threshold to look. A rule and its function may switch at slightly other places."""

MOST_THRESHOLDS = 8


class Candidate(NamedTuple):
    """A point to try, what is special about it, and the ordinary point of the same shapes."""

    kind: str
    arrays: Arrays
    ordinary: Arrays


def special_points(
    example: Arrays, thresholds: Sequence[float], is_traced: bool, rng: np.random.Generator
) -> Iterator[Candidate]:
    """Every special value of each array, of all floats together, and of pairs, in turn."""
    floats = [i for i, array in enumerate(example) if is_inexact(array) and array.size]

    def changed(group: list[int]) -> Iterator[Candidate]:
        streams = [special_values(example[i], thresholds, is_traced, rng) for i in group]
        for found in zip(*streams, strict=False):
            new = dict(zip(group, (array for _, array in found), strict=True))
            yield Candidate(found[0][0], [new.get(i, a) for i, a in enumerate(example)], example)

    def tied() -> Iterator[Candidate]:
        for i, j in permutations(floats, 2):
            if example[i].size >= example[j].size:
                twin = np.resize(example[j], example[i].shape).astype(example[i].dtype)
                arrays = [twin if k == i else array for k, array in enumerate(example)]
                yield Candidate("ties between arguments", arrays, example)

    def regrouped() -> Iterator[Candidate]:
        for i in dividers:
            for kind, new in _of_groups(example[i]):
                yield Candidate(
                    kind, [new if k == i else a for k, a in enumerate(example)], example
                )

    dividers = [i for i, array in enumerate(example) if divided_length(array, example)]
    groups = [[i] for i, array in enumerate(example) if array.size and i not in dividers]
    groups += [floats] * (len(floats) > 1)
    for candidates in zip_longest(*map(changed, groups), tied(), regrouped()):
        yield from filter(None, candidates)


def special_values(
    array: Any, thresholds: Sequence[float], is_traced: bool, rng: np.random.Generator
) -> Iterator[tuple[str, Any]]:
    """One array's special values, the likeliest first. Integers stay among those that it holds."""
    if is_inexact(array):
        # Without a trace, nothing shows what a dtype costs beyond the range of its own digits.
        least = 0 if is_traced else min(float(float_info(array.dtype).eps), 1e-4)
        scales = [scale for scale in SCALES if min(scale, 1 / scale) >= least]
        wide = array.astype(np.result_type(array.dtype, float))
        found = _of_floats(wide, array.dtype, scales, thresholds, rng)
    else:
        found = _of_masks(array, rng) if array.dtype == bool else _of_indices(array, rng)
    for kind, values in found:
        yield kind, np.broadcast_to(values, array.shape).astype(array.dtype)


def divided_length(array: Any, example: Arrays) -> int:
    """The length of the axis that an array seems to divide into groups, by sizes or ends, or 0."""
    if array.dtype.kind not in "iu" or array.ndim != 1 or len(array) < 2:
        return 0
    sizes = np.diff(array) if array[0] == 0 else array
    lengths = {n for other in example if is_inexact(other) for n in other.shape}
    return int(sizes.sum()) if sizes.min() > 0 and sizes.max() > 1 and sizes.sum() in lengths else 0


def redrawn(array: Any, shape: tuple[int, ...], rng: np.random.Generator) -> Any:
    """Ordinary values like those of `array`, in any shape. Floats are all distinct."""
    drawn = rng.choice(array.ravel(), shape) if array.size else np.zeros(shape, array.dtype)
    return np.asarray(
        drawn * rng.uniform(0.7, 1, shape) if is_inexact(array) else drawn, array.dtype
    )


def thresholds_in(programs: Sequence[Jaxpr]) -> list[float]:
    """The constants that programs compare against, which show where their branches are."""
    found: dict[float, None] = {}
    for equation in (equation for program in programs for equation in jaxprs.equations(program)):
        # A call hides which of its constants are compared, as the bounds of `clip` are.
        inner = jaxprs.body(equation)
        compares = jaxprs.holds(inner, Trait.COMPARES) if inner else has(equation, Trait.COMPARES)
        for atom in equation.invars if compares else ():
            if isinstance(atom, core.Literal) and is_inexact(atom.aval) and not np.ndim(atom.val):
                found[abs(complex(atom.val))] = None
    return [value for value in found if 0 < value < np.inf][:MOST_THRESHOLDS]


def _of_floats(
    x: Any,
    dtype: Any,
    scales: Sequence[float],
    thresholds: Sequence[float],
    rng: np.random.Generator,
) -> Iterator[tuple[str, Any]]:
    def some(value: Any, share: float = 0.3) -> Any:
        chosen = rng.random(x.shape) < share
        chosen = chosen | (np.arange(x.size) == rng.integers(x.size)).reshape(x.shape)
        return np.where(chosen, value, x)

    yield "zeros", some(0, share=0)
    yield "zeros", 0
    yield "ties", some(x.max(), share=0.5)
    yield "ties", np.round(x / (np.abs(x).mean() or 1))
    yield "ones", 1
    yield "other signs", -x
    for scale in scales:
        yield "tiny and huge scales", x * scale
    for along in (0, -1):
        yield "zeros", _with_slice(x, along, 0, rng)
        yield "repeated rows", np.take(x, [0], along) if x.ndim else x
    yield "zeros", np.maximum(x.real, 0)
    for value in (
        sign * limit * (1 + near) for near in BESIDE for limit in thresholds for sign in (1, -1)
    ):
        yield "the program's thresholds", some(value)
    for value in LANDMARKS:
        yield "the edges of the domain", some(value)
    for sign in (1, -1):
        yield "the edges of the domain", some(sign * (1 - 4 * float(float_info(dtype).eps)))
        yield "large offsets", x + sign * 100
        yield "tiny and huge scales", sign * 30 * np.abs(x)
    if x.ndim >= 2:
        eye = np.eye(*x.shape[-2:])
        for matrix in (eye, eye * np.resize([2, 2, -0.5], x.shape[-1]), x[..., :1] * x[..., :1, :]):
            yield "singular and degenerate matrices", matrix


def _of_masks(mask: Any, rng: np.random.Generator) -> Iterator[tuple[str, Any]]:
    for along in (0, -2, -1):
        yield "empty mask rows", _with_slice(mask, along, False, rng)
    yield from (("other masks", values) for values in (False, True, ~mask))


def _of_indices(indices: Any, rng: np.random.Generator) -> Iterator[tuple[str, Any]]:
    for values in (redrawn(indices, indices.shape, rng), indices.min(), indices.max()):
        yield "repeated indices", values
    yield "other orders", np.flip(indices)


def _of_groups(array: Any) -> Iterator[tuple[str, Any]]:
    """Other groups of the same rows. Ends start at 0, and may stop short of padding."""
    are_ends = array[0] == 0
    sizes = np.diff(array) if are_ends else array
    for place in dict.fromkeys([len(sizes) // 2, 0, len(sizes) - 1]) if len(sizes) > 1 else ():
        for kind, left in ("an empty group", 0), ("a group of one", 1):
            new = sizes.copy()
            new[place - 1] += new[place] - left
            new[place] = left
            yield kind, np.cumsum([0, *new], dtype=array.dtype) if are_ends else new
    if are_ends and sizes[-1] > 1:
        yield "rows past the last group", array - (array == array[-1])


def _with_slice(array: Any, along: int, value: Any, rng: np.random.Generator) -> Any:
    """A copy with one whole row, or column, set to `value`."""
    if not array.ndim:
        return value
    array, along = array.copy(), along % array.ndim
    np.moveaxis(array, along, 0)[rng.integers(array.shape[along])] = value
    return array
