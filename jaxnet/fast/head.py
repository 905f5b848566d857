"""A wide dense layer and its softmax cross-entropy together, a few rows of logits at a time.

A row's share of the mean is known beforehand, so one sweep gives the loss and both gradients.
The division by Σe^z is moved from the wide side of each product to the narrow one.
"""

from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxnet.core.batches import scan_batches, slice_rows
from jaxnet.core.trees import Tree, cast_like, widen_floats
from jaxnet.core.weights import as_rows, weighted_sum
from jaxnet.fast.apart import transposed
from jaxnet.layers.dense import rows
from jaxnet.layers.losses import SoftmaxCrossEntropy
from jaxnet.layers.targets import as_labels, class_targets

FEWEST_CLASSES = 2048
"""With fewer, the logits are no larger than a transformer's other activations."""

FEWEST_ROWS, MOST_ROWS = 128, 512
"""The limits of a piece. Each piece adds to the whole of dw, so a wider layer takes more rows."""


@dataclass(frozen=True)
class FusedHead(SoftmaxCrossEntropy):
    """The loss of x·w + b for labels. The network's output is the pair `(params, x)`."""

    def batch_value(self, y: Tree, target: Array, shares: Array | None) -> Array:
        return self.batch_value_and_grad(y, target, shares)[0]  # `jit` drops what is not used

    def batch_value_and_grad(
        self, y: Tree, target: Array, shares: Array | None
    ) -> tuple[Array, Tree]:
        params, x = widen_floats(y)
        shares = jnp.full(len(x), 1 / len(x)) if shares is None else shares
        _, labels, shares = as_rows(None, target, shares)
        x, table = rows(x).astype(jnp.result_type(x, params["w"])), params["w"].T
        bias = params.get("b", jnp.zeros(len(table), x.dtype))
        wanted = as_labels(
            jnp.asarray(class_targets(labels.ravel(), (len(x), len(table))), x.dtype)
        )
        shares = shares.astype(x.dtype).repeat(len(x) // len(shares))[:, None]
        labels, shares = wanted.labels[:, 0], jnp.where(shares == 0, 0, shares * wanted.t)

        def piece(sums: Any, start: Array | int, length: int) -> tuple[Any, Any]:
            """The terms of ln Σe^z, whose gradient for z is the softmax."""
            some, share = slice_rows((x, shares), start, length)
            z = jnp.inner(some, table) + bias[None]
            top = z.max(1, keepdims=True)
            powers = jnp.exp(z - top)
            total = powers.sum(1, keepdims=True)
            scale = share / total
            sums = sums[0] + transposed(some * scale) @ powers, sums[1] + scale[:, 0] @ powers
            return sums, (top + jnp.log(total), powers @ table * scale)

        most = min(max(3 * x.shape[1] // 2, FEWEST_ROWS), MOST_ROWS)
        zeros = jnp.zeros(params["w"].shape, x.dtype), jnp.zeros(len(table), x.dtype)
        (dw, db), (logs, dx) = scan_batches(piece, zeros, len(x), _even_size(len(x), most))

        # The terms of −z at the label touch one row of the table each.
        losses = logs[:, 0] - (x * table[labels]).sum(1) - bias[labels]
        dparams = {
            "w": transposed(dw).at[labels].add(-shares * x).T,
            "b": db.at[labels].add(-shares[:, 0]),
        }
        dy = (
            {name: dparams[name] for name in params},
            (dx - shares * table[labels]).reshape(y[1].shape),
        )
        return weighted_sum(losses, shares[:, 0]), cast_like(dy, y)


def _even_size(count: int, most: int) -> int:
    """A size that divides `count`, if one is near `most`. A remainder needs code and memory too."""
    return next(
        (size for size in range(most, most // 2, -1) if count % size == 0), min(most, count)
    )
