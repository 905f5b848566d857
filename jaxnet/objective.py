"""A network, a loss and a penalty as one number to minimise."""

from collections import OrderedDict
from dataclasses import dataclass
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array

from jaxnet.core.chain import require_layer
from jaxnet.core.layer import Layer, Mode, Params, is_builtin, run_backward, run_forward
from jaxnet.core.loss import Loss
from jaxnet.core.trace import LayerTrace, trace
from jaxnet.core.trees import Tree, cast_like, is_inexact, mismatch, widen
from jaxnet.core.validate import count_examples, require_finite, require_number
from jaxnet.fast.choose import fastest

Batch: TypeAlias = Any
"""For an `Objective`, the pair `(x, target)`. Every array has one row per example."""


@dataclass(frozen=True)
class Objective:
    """J = the mean loss over the batch + l2/2 · Σw², for the leaves w with two or more axes.

    Calling it gives J in plain JAX, so `jax.grad(objective)` owes nothing to the hand rules.
    `grad` and `value_and_grad` use the hand rules alone.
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
        if self.loss.takes_logits and self.net.gives_probabilities(False):
            raise ValueError(
                f"{type(self.loss).__name__} expects logits, but the network ends in Softmax or "
                "Sigmoid: drop that layer, or use CrossEntropy after Softmax and "
                "BinaryCrossEntropy after Sigmoid"
            )

    def __call__(self, params: Params, batch: Batch, mode: Mode = Mode()) -> Array:
        """J."""
        x, target = unpack(batch)
        losses, _ = run_loss(self.loss, self.net(params, x, mode), target)
        return widen(losses).mean() + self.penalty(params)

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
        self, params: Params, batch: Batch, mode: Mode = Mode()
    ) -> tuple[tuple[Array, Tree], Params]:
        """`((J, next state), gradient)`: all that a training step needs.

        Compiled for a CPU, it reaches the same results by the shortcuts in `jaxnet.fast`.
        """

        def both_ways(net: Layer, batch: Batch, shares: Array | None = None) -> Any:
            x, target = batch
            y, saved = run_forward(net, params, x, mode)
            value, dy = self._mean_loss(y, target, shares)
            grads, _ = run_backward(net, params, x, saved, dy)
            learning = mode.train and mode.state is not None
            return (value, net.next_state(mode.state, saved) if learning else mode.state), grads

        (value, state), grads = fastest(both_ways, self.net, self.loss, params, unpack(batch), mode)
        if self.l2 or not is_builtin(self):  # a subclass may have a penalty of its own
            grads = jax.tree.map(jnp.add, grads, self.penalty_grad(params))
        return (value + self.penalty(params), state), grads

    def trace(
        self, params: Params, batch: Batch, mode: Mode = Mode()
    ) -> OrderedDict[str, LayerTrace]:
        """Each layer's input, output and gradients of the mean loss, by name and in order."""
        x, target = unpack(batch)
        return trace(self.net, params, x, mode, lambda y: self._mean_loss(y, target)[1])

    def penalty(self, params: Params) -> Array | float:
        """l2/2 · Σw²."""
        weights = filter(_is_weight, jax.tree.leaves(params)) if self.l2 else ()
        return float(self.l2) / 2 * sum((widen(w) ** 2).sum() for w in weights)

    def penalty_grad(self, params: Params) -> Params:
        """l2 · w for the weights, and zeros for the other leaves."""
        return jax.tree.map(
            lambda w: float(self.l2) * w if _is_weight(w) else jnp.zeros_like(w), params
        )

    def _mean_loss(self, y: Tree, target: Tree, shares: Array | None = None) -> tuple[Array, Tree]:
        """The mean loss, or each example's share of it if given, and its gradient for `y`."""
        losses, saved = run_loss(self.loss, y, target)
        if shares is None:
            value, dlosses = widen(losses).mean(), jnp.full_like(losses, 1 / len(losses))
        else:
            dlosses = shares.astype(losses.dtype)
            value = (losses * dlosses).sum()
        return value, run_loss_backward(self.loss, y, saved, dlosses)


def unpack(batch: Batch) -> tuple[Tree, Tree]:
    """Inputs and targets, of the same length and free of NaN."""
    require_pair("batch", batch)
    count_examples("batch", batch)
    require_finite("batch", batch)
    return batch[0], batch[1]


def require_pair(name: str, batch: Batch) -> None:
    """Refuse anything but `(x, target)`."""
    if not isinstance(batch, tuple | list) or len(batch) != 2:
        size = f" of length {len(batch)}" if isinstance(batch, tuple | list) else ""
        raise TypeError(f"{name} is a {type(batch).__name__}{size}, expected the pair (x, target)")


def run_loss(loss: Loss, y: Tree, target: Tree) -> tuple[Array, Any]:
    """`loss.forward`, held to one loss per example."""
    losses, saved = loss.forward(y, target)
    expected = jax.tree.leaves(y)[0].shape[:1]
    if jnp.shape(losses) != expected:
        raise ValueError(
            f"{type(loss).__name__}.forward returned losses of shape {jnp.shape(losses)}, "
            f"expected one per example, {expected}"
        )
    return losses, saved


def run_loss_backward(loss: Loss, y: Tree, saved: Any, dlosses: Array) -> Tree:
    """`loss.backward`, held to the shape and dtype of `y`."""
    dy = loss.backward(saved, dlosses)
    if problem := mismatch("dy", dy, y):
        raise ValueError(f"{type(loss).__name__}.backward returned the wrong gradient: {problem}")
    return cast_like(dy, y)


def _is_weight(leaf: Any) -> bool:
    return is_inexact(leaf) and jnp.ndim(leaf) >= 2
