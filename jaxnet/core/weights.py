"""Weights for the examples of a batch, or for the positions within them."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxnet.core.trees import Tree, float_info, is_array, is_traced, widen
from jaxnet.core.validate import count_examples, first_false


def check_weights(weights: Any, whole: bool = True) -> None:
    """Refuse weights that give no mean. A part of the data, unlike the `whole`, may weigh 0."""
    if not is_array(weights) or jnp.iscomplexobj(weights):
        came = getattr(weights, "dtype", type(weights).__name__)
        raise TypeError(f"the weights are of type {came}, expected one array of real numbers")
    if is_traced(weights):
        return
    values = np.asarray(weights)
    if not (valid := np.isfinite(values) & (values >= 0)).all():
        index = first_false(valid)
        raise ValueError(
            f"the weights hold {values[index]} at index {index}, "
            "expected finite numbers of at least 0"
        )
    largest = float(values.max(initial=0))
    if whole and not largest:
        raise ValueError("the weights are all 0, expected at least one to be positive")
    # The square root leaves room for their sum, and for their products with the losses.
    limit = math.sqrt(float_info(jnp.result_type(float)).max)
    if largest > limit or (whole and largest < 1 / limit):
        raise ValueError(
            f"the largest weight is {largest:g}, expected it to lie from {1 / limit:.0e} to "
            f"{limit:.0e}; only their ratios matter, so divide the weights by it"
        )


def weights_or_ones(weights: Array | None, x: Tree) -> Array:
    """The weights of a batch, in which by default each example of `x` has the weight 1."""
    return jnp.ones(count_examples("x", x), bool) if weights is None else weights


def divisor(weights: Array) -> Array:
    """Σw. Under `jit`, where nothing can raise, bad weights give NaN, and all zeros give 1."""
    total = jnp.where(weights < 0, jnp.nan, jnp.asarray(weights, float)).sum()
    return jnp.where(total == 0, 1, total)


def as_rows(y: Tree, target: Tree, weights: Any) -> tuple[Tree, Tree, Any]:
    """Outputs, targets and weights with one row for each weight, so that a position is an example.

    A row of weight 0 may hold any target. It gets the heaviest row's, which a loss can take.
    """
    if weights.shape[1:] == (1,):  # a column, as a data frame gives
        weights = weights[:, 0]

    def rows(name: str, leaf: Any) -> Any:
        if leaf.shape[: weights.ndim] != weights.shape:
            raise ValueError(
                f"the weights have shape {weights.shape}, expected one for each example or for "
                f"each position of the {name}, whose shape is {leaf.shape}"
            )
        return leaf.reshape(weights.size, *leaf.shape[weights.ndim :])

    def harmless(leaf: Any) -> Any:
        leaf = xp.asarray(rows("targets", leaf))
        return xp.where(counted(flat, leaf), leaf, leaf[flat.argmax()][None])

    xp, flat = jnp if is_traced((target, weights)) else np, weights.reshape(-1)
    return jax.tree.map(lambda leaf: rows("output", leaf), y), jax.tree.map(harmless, target), flat


def counted(weights: Any, rows: Any) -> Any:
    """Which of `rows` have any weight, shaped to broadcast against them."""
    return (weights != 0).reshape(-1, *[1] * (rows.ndim - 1))


def weighted_sum(values: Array, weights: Array) -> Array:
    """Σ w·value over the rows, in at least float32. Those of weight 0 may hold anything."""
    kept = jnp.where(counted(weights, values), widen(values), 0)
    return (kept * jnp.expand_dims(weights, range(1, kept.ndim)).astype(kept.dtype)).sum(0)
