"""What a loss is, and how its two rules are called."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxnet.core.layer import Output
from jaxnet.core.trees import Tree, cast_like, mismatch, widen
from jaxnet.core.validate import Description
from jaxnet.core.weights import as_rows, counted, weighted_sum


@dataclass(frozen=True)
class Loss(metaclass=Description):
    """A frozen description of a per-example loss and its backward rule."""

    takes: ClassVar[Output | None] = None
    """What the network must give, if the loss minds."""

    @abstractmethod
    def forward(self, y: Tree, target: Tree) -> tuple[Array, Any]:
        """One loss per example, and whatever `backward` needs."""

    @abstractmethod
    def backward(self, saved: Any, dlosses: Array) -> Tree:
        """The gradient for `y`, given one for each example's loss."""

    def check_target(self, y: Tree, target: Tree) -> None:
        """Raise a `ValueError` if `target` does not suit an output of the shape of `y`."""

    def batch_value(self, y: Tree, target: Tree, shares: Array | None) -> Array:
        """The mean loss, or the sum in which each example or position has its share."""
        if shares is None:
            return widen(run_loss(self, y, target)[0]).mean()
        y, target, shares = as_rows(y, target, shares)
        # The loss of a row without a share may be NaN, which autodiff must not pass back.
        y = jax.tree.map(lambda a: jnp.where(counted(shares, a), a, lax.stop_gradient(a)), y)
        return weighted_sum(run_loss(self, y, target)[0], shares)

    def batch_value_and_grad(
        self, y: Tree, target: Tree, shares: Array | None
    ) -> tuple[Array, Tree]:
        """`batch_value` and its gradient for `y`, by hand."""
        if shares is None:
            losses, saved = run_loss(self, y, target)
            dy = run_loss_backward(self, y, saved, jnp.full_like(losses, 1 / len(losses)))
            return widen(losses).mean(), dy
        rows, target, shares = as_rows(y, target, shares)
        losses, saved = run_loss(self, rows, target)
        drows = run_loss_backward(self, rows, saved, shares.astype(losses.dtype))
        dy = jax.tree.map(
            lambda d, a: jnp.where(counted(shares, d), d, 0).reshape(a.shape), drows, y
        )
        return weighted_sum(losses, shares), dy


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
