"""Softmax cross-entropy that saves no probabilities, and scatters nothing."""

from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxnet.core.trees import widen
from jaxnet.layers.losses import SoftmaxCrossEntropy, scaled
from jaxnet.layers.targets import Classes


@dataclass(frozen=True)
class LeanSoftmaxCrossEntropy(SoftmaxCrossEntropy):
    """Saves the logits as they came, with each row's largest and its Σe^(z − largest).

    Its rule is then one pass over the logits. From their ln Σe^z alone, large ones would give
    probabilities that do not sum to 1.
    """

    def forward(self, y: Array, target: Array) -> tuple[Array, Any]:
        losses, (wanted, top, total) = self.losses(y, target)
        return losses, (y, wanted, top, total)

    def backward(self, saved: Any, dlosses: Array) -> Array:
        y, wanted, top, total = saved
        t = wanted.t
        if isinstance(wanted, Classes):
            t = jnp.where(
                lax.broadcasted_iota(jnp.int32, y.shape, y.ndim - 1) == wanted.labels, t, 0
            )
        p = jnp.exp(widen(y) - top) / total
        return scaled(dlosses, p * wanted.t.sum(-1, keepdims=True) - t, y)
