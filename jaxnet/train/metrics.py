"""Metrics, and the sums that keep them exact over batches of any size."""

from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxnet.core.batches import count_rows
from jaxnet.core.trees import Tree, is_array, widen

Metric: TypeAlias = Callable[[Tree, Tree], Array]
"""`(y, target) -> one value for each example`."""

Metrics: TypeAlias = tuple[tuple[str, Metric], ...]


def accuracy(y: Array, target: Array, *, threshold: float = 0.5) -> Array:
    """1 for each example, or each position of a sequence, whose highest output is its target's.

    Targets are labels or rows of probabilities; a row with several classes, or none, gives NaN.
    A single output says "yes" above `threshold`, which `fit` and `evaluate` set to 0 if the
    `Objective`'s loss takes logits.
    """
    y, target = jnp.asarray(y), jnp.asarray(target)
    y = y[:, None] if y.ndim == 1 else y
    if target.shape not in (y.shape, y.shape[:-1], (*y.shape[:-1], 1)):
        raise ValueError(
            f"accuracy got targets of shape {target.shape} for outputs of shape {y.shape}, "
            f"expected labels of shape {y.shape[:-1]} or rows of the outputs' shape"
        )
    defined = ~jnp.isnan(y).any(-1)
    if y.shape[-1] == 1:
        right = (y[..., 0] > threshold) == (target.reshape(y.shape[:-1]) > 0.5)
    elif target.shape == y.shape:
        right = y.argmax(-1) == target.argmax(-1)
        defined &= target.sum(-1, jnp.float32).round() == 1
    else:
        right = y.argmax(-1) == target.reshape(y.shape[:-1])
    return jnp.where(defined, right.astype(jnp.float32), jnp.nan)


class Tally(NamedTuple):
    """Σ w·value and Σ w, for the loss and each metric. Without weights, each w is 1."""

    sums: OrderedDict[str, Any]
    weights: OrderedDict[str, Any]

    @staticmethod
    def of(loss: Array, weight: Any, metrics: Mapping[str, tuple[Array, Any]]) -> "Tally":
        """The tally of one batch, from its mean loss and each metric's sum, with their weights."""
        weight = jnp.asarray(weight, loss.dtype)
        total = jnp.where(weight == 0, 0, loss * weight)  # a mean of nothing may be NaN
        pairs = OrderedDict(loss=(total, weight), **metrics)
        return Tally(
            OrderedDict((name, total) for name, (total, _) in pairs.items()),
            OrderedDict((name, jnp.asarray(w, loss.dtype)) for name, (_, w) in pairs.items()),
        )

    @property
    def weight(self) -> Any:
        """That of the loss."""
        return self.weights["loss"]

    def total(self) -> "Tally":
        """The sum of a stack of tallies."""
        return jax.tree.map(jnp.sum, self)  # type: ignore[no-any-return]

    def after(self, earlier: "Tally | None") -> "Tally":
        """`earlier` plus a stack of tallies, on the host. They are added one by one, in float64,
        so that it makes no difference where the stacks were cut."""
        earlier = earlier or jax.tree.map(lambda _: np.float64(0), self)
        return jax.tree.map(lambda a, b: np.append(a, b).cumsum()[-1], earlier, self)  # type: ignore[no-any-return]

    def means(self) -> dict[str, Any]:
        """The weighted means, which are NaN if nothing was counted."""
        with np.errstate(invalid="ignore"):
            return {name: total / self.weights[name] for name, total in self.sums.items()}


def as_metrics(metrics: Mapping[str, Metric] | None) -> Metrics:
    """The pairs of names and functions. Anything else is refused."""
    if metrics is not None and not isinstance(metrics, Mapping):
        raise TypeError(
            f"metrics is a {type(metrics).__name__}, expected a dict such as "
            "{'accuracy': jaxnet.accuracy}"
        )
    for name, metric in (metrics or {}).items():
        require_metric_name(name)
        if not callable(metric):
            raise TypeError(
                f"metrics[{name!r}] is {metric!r}, expected a function (y, target) such as "
                "jaxnet.accuracy"
            )
    return tuple((metrics or {}).items())


def measured(metrics: Metrics, y: Tree, target: Tree) -> OrderedDict[str, Array]:
    """Each metric's value for each example."""
    if (
        is_array(y)
        and is_array(target)
        and y.shape in ((*target.shape, 1), target.shape[:-1])
        and y.size == target.size
    ):
        target = target.reshape(y.shape)  # or y − target would broadcast to a square
    count = count_rows(y)
    return OrderedDict((name, _for_each_example(name, f(y, target), count)) for name, f in metrics)


def _for_each_example(name: str, values: Any, count: int) -> Array:
    """A metric's values as floats. Where an example has several, it has their mean."""
    if not is_array(values) or values.shape[:1] != (count,):
        came = f"shape {values.shape}" if is_array(values) else f"a {type(values).__name__}"
        raise ValueError(
            f"the metric {name!r} gave {came}, expected one value for each of {count} examples"
        )
    return widen(jnp.asarray(values)).reshape(count, -1).mean(1)


def require_metric_name(name: object) -> None:
    """Refuse a name that the history has another use for."""
    if not isinstance(name, str) or name == "loss" or name.startswith("validation_"):
        raise ValueError(
            f"a metric is named {name!r}, expected a string other than 'loss' that does not "
            "start with 'validation_'"
        )
