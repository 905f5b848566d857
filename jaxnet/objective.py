"""A network, a loss and a penalty as one number to minimise."""

from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxnet.core.arrays import as_batch
from jaxnet.core.layer import Layer, Mode, Params, require_layer, run_backward, run_forward
from jaxnet.core.loss import Loss
from jaxnet.core.sharding import with_automatic_axes
from jaxnet.core.trace import LayerTrace, trace
from jaxnet.core.trees import Tree, is_inexact, is_traced, widen
from jaxnet.core.validate import count_examples, require_finite, require_number, require_rows
from jaxnet.core.weights import as_rows, check_weights, divisor, weighted_sum, weights_or_ones
from jaxnet.fast.choose import fastest
from jaxnet.fast.gram import GramBlocks, plan_blocks

Batch: TypeAlias = Any
"""For an `Objective`, `(x, target)` or `(x, target, weights)`, with one row per example."""

Measure: TypeAlias = Callable[[Tree, Tree], Tree]
"""`(y, target) -> arrays with one value for each row`, such as whether it is classified right."""


@dataclass(frozen=True)
class Objective:
    """J = the mean loss over the batch + l2/2 · Σw², for the leaves w with two or more axes.

    A batch `(x, target, weights)` makes it a weighted mean, over examples or over positions.

    Calling it gives J in plain JAX, so `jax.grad(objective)` owes nothing to the hand rules.
    `grad` and `value_and_grad` use the hand rules alone. Compiled for a CPU or a GPU, they and
    `value` reach the same results by the shortcuts in `jaxnet.fast`.
    """

    net: Layer
    loss: Loss
    l2: float = 0.0

    def __post_init__(self) -> None:
        require_layer("net", self.net)
        if not isinstance(self.loss, Loss):
            raise TypeError(
                f"loss is {self.loss!r}, expected a jaxnet.Loss instance such as MeanSquaredError()"
            )
        require_number("l2", self.l2, least=0)
        name, given = type(self.loss).__name__, self.net.gives("scores")
        if self.loss.takes == "scores" and given != "scores":
            raise ValueError(
                f"{name} expects logits, but the network ends in Softmax or Sigmoid: drop that "
                "layer, or use CrossEntropy after Softmax and BinaryCrossEntropy after Sigmoid"
            )
        if self.loss.takes == "distribution" and given == "probabilities":
            raise ValueError(
                f"{name} expects probabilities that sum to 1, but the network ends in Sigmoid, "
                "whose outputs would all be driven to 1: end in Softmax, or use BinaryCrossEntropy"
            )

    def __call__(self, params: Params, batch: Batch, mode: Mode = Mode()) -> Array:
        """J."""

        def plain(params: Params, batch: Batch, mode: Mode) -> Array:
            x, target, weights = batch
            return _forward(self.net, self.loss, params, x, target, _shares(weights, batch), mode)[
                1
            ]

        return with_automatic_axes(plain, params, unpack(batch), mode) + self.penalty(params)

    def value(
        self, params: Params, batch: Batch, mode: Mode = Mode(), measure: Measure | None = None
    ) -> Any:
        """J for evaluation. With a `measure`, the pair of J and that measure's weighted sum."""
        value, sums = with_automatic_axes(
            partial(self._fastest, _forward, measure), params, unpack(batch), mode
        )
        is_redefined = type(self).__call__ is not Objective.__call__
        value = self(params, batch, mode) if is_redefined else value + self.penalty(params)
        return (value, *sums) if measure else value

    def grad(self, params: Params, batch: Batch, mode: Mode = Mode()) -> Params:
        """The gradient of J, by hand."""
        return self.value_and_grad(params, batch, mode)[1]

    def value_and_grad(
        self, params: Params, batch: Batch, mode: Mode = Mode()
    ) -> tuple[Array, Params]:
        """J and its gradient, by hand."""
        (value, _), grads = self.backpropagate(params, batch, mode)
        return value, grads

    def backpropagate(
        self, params: Params, batch: Batch, mode: Mode = Mode(), measure: Measure | None = None
    ) -> tuple[Any, Params]:
        """`((J, next state), gradient)`: all that a training step needs.

        With a `measure`, its weighted sum comes third, after the state.
        """
        (value, state, grads), sums = with_automatic_axes(
            partial(self._fastest, _both_ways, measure), params, unpack(batch), mode
        )
        if self.l2 or type(self) is not Objective:  # a subclass may have a penalty of its own
            grads = jax.tree.map(jnp.add, grads, self.penalty_grad(params))
        return (value + self.penalty(params), state, *sums), grads

    def trace(
        self, params: Params, batch: Batch, mode: Mode = Mode()
    ) -> OrderedDict[str, LayerTrace]:
        """Each layer's input, output and gradients of the mean loss, by name and in order."""
        x, target, weights = batch = unpack(batch)

        def gradient_at(y: Tree) -> Tree:
            shares = _shares(weights, batch)
            return self.loss.batch_value_and_grad(require_rows(x, y), target, shares)[1]

        return trace(self.net, params, x, mode, gradient_at)

    def penalty(self, params: Params) -> Array | float:
        """l2/2 · Σw²."""
        weights = filter(_is_weight, jax.tree.leaves(params)) if self.l2 else ()
        return float(self.l2) / 2 * sum((widen(w) ** 2).sum() for w in weights)

    def penalty_grad(self, params: Params) -> Params:
        """l2 · w for the weights, and zeros for the other leaves."""
        return jax.tree.map(
            lambda w: float(self.l2) * w if _is_weight(w) else jnp.zeros_like(w), params
        )

    def check_targets(
        self, y: Tree, target: Tree, weights: Any = None, *, whole: bool = True
    ) -> None:
        """Raise a `ValueError` unless targets and weights suit outputs shaped like `y`.

        The weights may all be 0 in a part of the data, which is not the `whole`.
        """
        if self.net.gives("scores") == "distribution" and y.shape[-1] == 1:
            raise ValueError(
                "the network ends in a Softmax of one output, which is always 1; use Sigmoid"
            )
        if weights is not None:
            check_weights(weights, whole)
            hollow = jax.tree.map(lambda a: np.broadcast_to(np.zeros((), a.dtype), a.shape), y)
            y, target, weights = as_rows(hollow, target, weights)
        if weights is None or is_traced(weights) or weights.any():
            self.loss.check_target(y, target)

    def gram_blocks(
        self, optimizer: Any, params: Params, data: Batch, batch_size: int
    ) -> "tuple[Objective, GramBlocks] | None":
        """The objective and the plan that take the same SGD steps faster, if there are such."""
        if type(self) is not Objective or self.l2:  # a penalty moves every weight at every step
            return None
        blocks = plan_blocks(self.net, optimizer, params, data[0], batch_size)
        return (replace(self, net=blocks.net), blocks) if blocks else None

    def _fastest(
        self, sweep: Any, measure: Measure | None, params: Params, batch: Batch, mode: Mode
    ) -> tuple[Any, list[Tree]]:
        """The result of `_forward` or `_both_ways`, and a list of the measure's sum if any."""

        def compute(net: Layer, loss: Loss, x: Tree, target: Tree, weights: Array | None) -> Any:
            y, result = sweep(net, loss, params, x, target, _shares(weights, batch), mode)
            if measure is None:
                return result, []
            y, target, weights = as_rows(y, target, weights_or_ones(weights, x))
            return result, [jax.tree.map(lambda v: weighted_sum(v, weights), measure(y, target))]

        options = {"trains": sweep is _both_ways, "reads_output": bool(measure)}
        return fastest(compute, self.net, self.loss, params, batch, mode, **options)  # type: ignore[no-any-return]


def _forward(
    net: Layer, loss: Loss, params: Params, x: Tree, target: Tree, shares: Any, mode: Mode
) -> tuple[Tree, Array]:
    """The output and the loss."""
    y = require_rows(x, net(params, x, mode))
    return y, loss.batch_value(y, target, shares)


def _both_ways(
    net: Layer, loss: Loss, params: Params, x: Tree, target: Tree, shares: Any, mode: Mode
) -> tuple[Tree, tuple[Array, Tree, Params]]:
    """The output, and the loss with the next state and the gradient."""
    y, saved = run_forward(net, params, x, mode)
    value, dy = loss.batch_value_and_grad(require_rows(x, y), target, shares)
    grads, _ = run_backward(net, params, x, saved, dy)
    learning = mode.train and mode.state is not None
    return y, (value, net.next_state(mode.state, saved) if learning else mode.state, grads)


def _shares(weights: Array | None, batch: Batch) -> Array | None:
    """The shares in the batch's mean of the `weights`, which are those of all or a part of it."""
    if weights is None:
        return None
    total = count_examples("x", batch[0]) if batch[2] is None else divisor(batch[2])
    return jnp.asarray(weights, float) / total


def unpack(batch: Batch) -> tuple[Tree, Tree, Array | None]:
    """Inputs, targets and any weights, as arrays of the same length that are free of NaN."""
    require_batch("batch", batch)
    x, target, *weighted = batch = as_batch("batch", list(batch))
    count_examples("batch", batch)
    if not weighted:
        require_finite("batch", batch)
        return x, target, None
    check_weights(*weighted)
    require_finite("batch", (x, as_rows(None, target, *weighted)[1]))
    return x, target, weighted[0]


def require_batch(name: str, batch: Batch) -> None:
    """Refuse anything but `(x, target)` and `(x, target, weights)`."""
    if not isinstance(batch, tuple | list) or len(batch) not in (2, 3):
        size = f" of length {len(batch)}" if isinstance(batch, tuple | list) else ""
        raise TypeError(
            f"{name} is a {type(batch).__name__}{size}, "
            "expected the pair (x, target) or (x, target, weights)"
        )


def total_weight(batch: Batch) -> Array | int:
    """How much a batch counts in a mean over several: Σw, or else its number of examples."""
    return widen(batch[2]).sum() if len(batch) == 3 else count_examples("batch", batch)


def _is_weight(leaf: Any) -> bool:
    return is_inexact(leaf) and jnp.ndim(leaf) >= 2
