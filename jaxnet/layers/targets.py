"""Targets as users give them, turned into arrays shaped like the network's output.

A wrong shape is always an error. A wrong value is an error where values are known; under `jit`,
where nothing can raise, it becomes NaN, which spreads to the loss and the gradient.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxnet.core.trees import is_array, is_traced
from jaxnet.core.validate import first_false

ROW_SUM_SLACK = 0.02
"""How far from 1 a row of probabilities may sum: enough for bfloat16, or two printed digits."""


def real_targets(target: Any, shape: tuple[int, ...]) -> Any:
    """One finite number for each output. `(n,)` and `(n, 1)` stand for each other."""
    _require_numbers(target)
    if target.shape != shape and (*target.shape, 1) != shape and target.shape != (*shape, 1):
        raise ValueError(
            f"the targets have shape {target.shape}, expected the output's shape {shape}; "
            "class labels need jax.nn.one_hot for this loss"
        )
    return _screened(target, lambda t: abs(t) < np.inf, "finite numbers").reshape(shape)


def binary_targets(target: Any, shape: tuple[int, ...]) -> Any:
    """One probability for each output."""
    target = real_targets(target, shape)
    return _screened(target, lambda t: (t >= 0) & (t <= 1), "values from 0 to 1")


def class_targets(target: Any, shape: tuple[int, ...]) -> Any:
    """Labels shaped `(..., 1)`, or rows of probabilities shaped like the output."""
    _require_numbers(target)
    if len(shape) < 2 or shape[-1] < 2:
        raise ValueError(
            f"the output has shape {shape}, expected (batch, classes) with two or more classes; "
            "for a single output use SigmoidCrossEntropy or BinaryCrossEntropy"
        )
    *rows, count = shape
    if target.shape == shape:
        return _screened(
            binary_targets(target, shape),
            lambda t: abs(t.astype("float32").sum(-1, keepdims=True) - 1) <= ROW_SUM_SLACK,
            "rows of probabilities that sum to 1 (one_hot gives zeros for a label out of range)",
        )
    if target.shape not in (tuple(rows), (*rows, 1)):
        raise ValueError(
            f"the targets have shape {target.shape}, expected labels of shape {tuple(rows)} "
            f"or probabilities of shape {shape}"
        )

    def is_label(t: Any) -> Any:
        if t.dtype.kind in "iu":  # `count` may not fit in a uint8
            return (t >= 0) & (t <= min(count - 1, np.iinfo(t.dtype).max))
        t = t.astype(jnp.promote_types(t.dtype, "float32"))
        return (t >= 0) & (t < count) & (t.round() == t)

    expected = f"whole labels from 0 to {count - 1}, counted from 0, for {count} outputs"
    return _screened(target, is_label, expected).reshape(*rows, 1)


class Classes(NamedTuple):
    """Targets t that are labels, which are never spelt out as rows of zeros with a one.

    Attributes:
        labels: The class of each row, shaped `(..., 1)`.
        t: 1 for each row, or NaN if its label is bad.
    """

    labels: Array
    t: Array

    def pick(self, values: Array) -> Array:
        """The entries of `values` that t does not make 0."""
        return jnp.take_along_axis(values, self.labels, -1, mode="promise_in_bounds")

    def add(self, values: Array, picked: Array) -> Array:
        """`values` plus `picked` at those entries."""
        *rows, _ = jnp.indices(self.labels.shape, sparse=True)
        entries = values.at[(*rows, self.labels)]
        return entries.add(picked, mode="promise_in_bounds", unique_indices=True)


class Mixtures(NamedTuple):
    """Targets t that are rows of probabilities, with the methods of `Classes`."""

    t: Array

    def pick(self, values: Array) -> Array:
        return values

    def add(self, values: Array, picked: Array) -> Array:
        return values + picked


def classes(target: Any, y: Array) -> Classes | Mixtures:
    """`class_targets` in the dtype of `y`."""
    t = jnp.asarray(class_targets(target, y.shape), y.dtype)
    return Mixtures(t) if t.shape == y.shape else as_labels(t)


def as_labels(t: Array) -> Classes:
    """Labels from `class_targets`, in a float dtype that can hold a bad one's NaN."""
    is_bad = jnp.isnan(t)
    return Classes(jnp.where(is_bad, 0, t).astype(jnp.int32), jnp.where(is_bad, t, 1))


def _require_numbers(target: Any) -> None:
    if not is_array(target):
        raise TypeError(
            f"the targets are of type {type(target).__name__}, expected one NumPy or JAX array"
        )
    if not (target.dtype.kind in "biuf" or jnp.issubdtype(target.dtype, jnp.floating)):
        raise TypeError(
            f"the targets have dtype {target.dtype}, expected real numbers; "
            "np.unique(names, return_inverse=True) turns class names into labels"
        )


def _screened(target: Any, is_valid: Callable[[Any], Any], expected: str) -> Any:
    if is_traced(target):
        return jnp.where(is_valid(target), target, jnp.nan)
    target = np.asarray(target)
    with np.errstate(invalid="ignore"):
        valid = is_valid(target)
    if not valid.all():
        index = first_false(valid)
        index = index if valid.shape == target.shape else index[:-1]
        found = "NaN" if np.isnan(target[index]).any() else target[index]
        raise ValueError(f"the targets hold {found} at index {index}, expected {expected}")
    return target
