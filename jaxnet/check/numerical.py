"""Gradients by finite differences, entry by entry."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxnet.check.access.compiled import Function, Program, jit_if_faithful, settings
from jaxnet.check.access.layout import Leaf, Vector
from jaxnet.check.access.point import Point, point_of
from jaxnet.check.access.pullbacks import as_called, reverse_mode, scalar_function
from jaxnet.check.access.site import site_as_run
from jaxnet.check.access.widest import widest
from jaxnet.check.attempts import public
from jaxnet.check.engine import PATIENCE
from jaxnet.check.programs import jaxprs
from jaxnet.check.slopes import ladder
from jaxnet.core.programs.jitted import Jitted
from jaxnet.core.programs.primitives import Trait
from jaxnet.core.progress import progress_bar
from jaxnet.core.trees import Tree, float_info, is_traced, partition, refill

_BATCH_ENTRIES = 2**20
"""A batch of evaluations holds at most this many parameters, or one copy of them."""

_CHUNK = 4096
"""How many entries' ladders are held at a time."""


class NumericalEstimate(NamedTuple):
    """Three float64 trees shaped like the parameters: the slope, its error bound and its step."""

    slope: Tree
    bound: Tree
    step: Tree


@public
def numerical_grad(
    f: Callable[[Tree], Any], params: Tree, *, eps: float | Array | None = None, sides: int = 2
) -> Tree:
    """The gradient of the scalar `f(params)` by finite differences, shaped like `params`.

    Args:
        f: The function. It is jitted and batched over the entries, unless it is NumPy code.
        params: The point. Leaves that are not floats are left alone, and come back as None.
        eps: The step of the textbook formula, which then runs exactly as written, in the dtype
            of `params` with products at full precision, also under `jit` and `vmap`. By default
            each entry gets the step that suits it, in float64 if `f` allows; see
            `numerical_estimate`.
        sides: 2 for (f(θ + ε) − f(θ − ε)) / 2ε, or 1 for (f(θ + ε) − f(θ)) / ε.
    """
    if sides not in (1, 2):
        raise ValueError(f"sides is {sides!r}, expected 1 or 2")
    if eps is not None and not is_traced(eps) and not (np.ndim(eps) == 0 and 0 < eps < np.inf):
        raise ValueError(f"eps is {eps!r}, expected one positive number, or None")
    function, floats = _prepared(f, params)
    if eps is None:
        slopes = _adaptive(function, floats, sides).slope
        return jax.tree.map(_like, slopes, floats)

    leaves, evaluate = jax.tree.leaves(floats), _evaluator(function, floats)

    ends = np.cumsum([np.size(leaf) for leaf in leaves])

    def slope(which: int, report: Callable[..., None]) -> Any:
        leaf = leaves[which]
        x = leaf.ravel() if isinstance(leaf, jax.Array) else np.ravel(leaf)
        step = jnp.asarray(eps, x.dtype) if isinstance(x, jax.Array) else x.dtype.type(eps)
        everything, changes = np.arange(x.size), []
        here = function(floats, None) if sides == 1 else None
        for at in (
            [everything] if is_traced((x, step)) or not x.size else _chunks(everything, ends[-1])
        ):
            below = evaluate(leaves, which, at, x[at] - step) if sides == 2 else here
            changes.append(jax.block_until_ready(evaluate(leaves, which, at, x[at] + step) - below))
            report(ends[which] - x.size + at.max(initial=-1) + 1)
        change = (jnp if isinstance(changes[0], jax.Array) else np).concatenate(changes)
        return _like((change / (sides * eps)).reshape(np.shape(leaf)), leaf)

    # A GPU's default products round to 1e-3, which would swamp any difference.
    with jax.default_matmul_precision("highest"), _progress(floats) as report:
        return refill(floats, [slope(which, report) for which in range(len(leaves))])


@public
def numerical_estimate(f: Callable[[Tree], Any], params: Tree) -> NumericalEstimate:
    """`numerical_grad`'s default estimate, with each entry's error bound and chosen step.

    At a kink the slope is the mean of the two sides, and the bound covers both.
    """
    return _adaptive(*_prepared(f, params), sides=2)


def _prepared(f: Callable[[Tree], Any], params: Tree) -> tuple[Function, Tree]:
    floats, others = partition(params)
    leaves = jax.tree.leaves(floats)
    if not leaves or any(map(np.iscomplexobj, leaves)):
        came = "complex numbers" if leaves else "no floats"
        raise TypeError(f"params holds {came}, expected real floats")
    called = as_called(f, scalar_function(f, others), floats)
    return called.function, called.floats


def _progress(floats: Tree) -> AbstractContextManager[Callable[..., None]]:
    total = sum(np.size(leaf) for leaf in jax.tree.leaves(floats))
    return progress_bar("entry", total, not is_traced(floats), PATIENCE)


def _chunks(entries: Vector, size: int) -> list[Vector]:
    """Runs of entries that each take a moment, for a function of `size` numbers."""
    count = int(np.clip(_BATCH_ENTRIES * 16 // max(size, 1), 16, _CHUNK))
    return [entries[start : start + count] for start in range(0, len(entries), count)]


def _first_result(program: Program, floats: Tree, _: Tree) -> Any:
    return program.function(floats)[0]


def _like(slope: Any, leaf: Any) -> Any:
    if isinstance(leaf, jax.Array):
        return jnp.asarray(slope, leaf.dtype)
    return np.asarray(slope, np.asarray(leaf).dtype)


def _evaluator(function: Function, floats: Tree) -> Callable[..., Any]:
    """`(leaves, which, entries, values) ->` the function with one entry of one leaf set to each."""
    _, jaxpr = jit_if_faithful(function, floats, None)

    def with_leaf(leaves: list[Any], which: int, flat: Any) -> Any:
        changed = [*leaves[:which], flat.reshape(np.shape(leaves[which])), *leaves[which + 1 :]]
        return function(refill(floats, changed), None)

    def in_python(leaves: list[Any], which: int, entries: Any, values: Any) -> Any:
        def one(entry: int, value: Any) -> Any:
            flat = np.array(leaves[which]).ravel()
            flat[entry] = value
            return with_leaf(leaves, which, _like(flat, leaves[which]))

        return np.array([one(*pair) for pair in zip(entries, np.asarray(values), strict=True)])

    def mapped(which: int, leaves: list[Array], entries: Array, values: Array) -> Any:
        flat = leaves[which].ravel()
        is_foreign = jaxprs.holds(jaxpr, Trait.RAW_BUFFERS | Trait.KERNEL)
        batch = min(16, _BATCH_ENTRIES // max(flat.size, 1))
        return lax.map(
            lambda pair: with_leaf(leaves, which, flat.at[pair[0]].set(pair[1])),
            (entries, values),
            batch_size=batch if batch > 1 and not is_foreign else None,
        )

    by_leaf = cache(lambda which: Jitted(mapped, which))
    return in_python if jaxpr is None else lambda leaves, i, *more: by_leaf(i)(leaves, *more)


def _adaptive(function: Function, floats: Tree, sides: int) -> NumericalEstimate:
    if is_traced(floats):
        raise TypeError(
            "choosing steps needs values: under jit or vmap, give numerical_grad an eps"
        )
    with np.errstate(all="ignore"), jax.default_matmul_precision("highest"):
        as_run = site_as_run(reverse_mode(function), floats, None)
        point = point_of(widest(as_run, floats, with_rule=False))
        inputs = point.compiled.inputs
        with settings(point.compiled.wide), _progress(floats) as report:
            arguments = point.compiled.tree(inputs.unpack(point.x))
            if (
                promoted := point.compiled.function
            ).jaxpr and point.compiled is not as_run.compiled:
                function = partial(_first_result, promoted)
            evaluate = partial(_evaluator(function, arguments), jax.tree.leaves(arguments))
            results = np.zeros((3, inputs.size))
            for which, leaf in enumerate(inputs.leaves):
                in_leaf = partial(evaluate, which)
                for entries in _chunks(leaf.entries, inputs.size):
                    results[:, entries] = _estimates(in_leaf, point, leaf, entries, sides)
                    report(entries[-1] + 1)
    shaped = ([row[leaf.span].reshape(leaf.shape) for leaf in inputs.leaves] for row in results)
    return NumericalEstimate(*(refill(floats, leaves) for leaves in shaped))


def _estimates(
    evaluate: Callable[..., Any], point: Point, leaf: Leaf, entries: Vector, sides: int
) -> Vector:
    """Slope, bound and step by a short ladder, and by a full one where that is not wide."""
    eps, y = point.compiled.eps, float(point.y[0])
    rounding = float(point.rounding[0])

    def climb(entries: Vector, steps: Vector) -> Vector:
        x = point.x[entries, None].astype(np.float64)
        points = np.array([x + steps, x - steps][:sides]).astype(leaf.dtype)
        where = np.broadcast_to(entries[:, None] - leaf.span.start, points.shape)
        values = np.asarray(evaluate(where.ravel(), points.ravel()), np.float64)
        changes = np.full((2, *steps.shape), np.nan)
        changes[:sides] = values.reshape(points.shape) - y
        quotients = changes / np.broadcast_to(points.astype(np.float64) - x, changes.shape)
        size = max(abs(y), 1)
        best = ladder.estimate(ladder.Samples(steps, quotients, changes == 0, rounding, size, eps))
        return np.array([best.slope, best.bound + best.kink, best.step])

    sizes = point.sizes[entries, None].astype(np.float64)
    results = climb(entries, np.maximum(sizes, point.typical(leaf)) * ladder.short_ladder(eps))
    usual = np.nanmedian(np.abs(results[0])) if np.isfinite(results[0]).any() else 0
    blunt = ~(results[1] <= max(eps**0.5, 1e-7) * np.maximum(np.abs(results[0]), usual))
    if blunt.any():
        reach = max(point.typical(leaf), 1) / np.clip(sizes[blunt].min(), eps**2, 1)
        steps = sizes[blunt] * ladder.full_ladder(float(float_info(leaf.dtype).eps), reach)
        results[:, blunt] = climb(entries[blunt], steps)
    return results
