"""A large batch taken a chunk at a time, so that what the layers save stays in the cache."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxnet.core.batches import slice_rows
from jaxnet.core.layer import Layer, Mode, Params, run_forward
from jaxnet.core.trees import Tree, cast_like, widen
from jaxnet.core.validate import count_examples
from jaxnet.core.weights import weights_or_ones

CHUNK_BYTES = 8 * 2**20
"""About how much the forward pass of one chunk should save."""

SHORTEST_CHUNK = 32
"""With fewer examples, the matmuls and the batch-last loops lose speed."""


def count_chunks(net: Layer, params: Params, x: Tree, mode: Mode) -> int:
    """How many chunks to make of `x`. A power of two, which divides the usual batch sizes."""

    def saved(x: Tree) -> list[Array]:
        arrays = jax.tree.leaves(run_forward(net, params, x, mode))
        return list({id(array): array for array in arrays}.values())

    # Every chunk reads all the parameters and adds to all their gradients.
    budget = max(CHUNK_BYTES, 4 * _bytes(params))
    wanted = min(_bytes(jax.eval_shape(saved, x)) / budget, count_examples("x", x) / SHORTEST_CHUNK)
    return 1 << round(math.log2(max(wanted, 1)))


def in_chunks(compute: Callable[..., Tree], batch: Tree, chunks: int) -> Tree:
    """The sum of `compute(x, target, weights)` over equal chunks of `batch`, which is those three.

    The last chunk ends where the batch does, and gives no weight to examples that it has in common
    with the one before.
    """
    count = count_examples("batch", batch)
    size = -(-count // chunks)

    def part(first: Array) -> Tree:
        start = jnp.minimum(first, count - size)
        x, target, weights = slice_rows(batch, start, size)
        weights = weights_or_ones(weights, x)
        is_repeated = start + lax.broadcasted_iota(start.dtype, weights.shape, 0) < first
        return compute(x, target, weights * ~is_repeated)

    def add(total: Tree, first: Array) -> tuple[Tree, None]:
        return jax.tree.map(jnp.add, total, part(first)), None

    firsts = jnp.arange(0, count, size)
    like = jax.eval_shape(part, firsts[0])
    total, _ = lax.scan(add, jax.tree.map(lambda a: widen(jnp.zeros_like(a)), like), firsts)
    return cast_like(total, like)


def _bytes(tree: Any) -> int:
    return sum(math.prod(np.shape(a)) * jnp.result_type(a).itemsize for a in jax.tree.leaves(tree))
