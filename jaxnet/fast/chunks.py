"""A large batch taken a chunk at a time, so that what the layers save stays in the cache."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxnet.core.chain import Chain
from jaxnet.core.layer import Layer, Mode, Params, is_builtin, run_forward
from jaxnet.core.trees import Tree, cast_like, widen
from jaxnet.core.validate import count_examples

CHUNK_BYTES = 8 * 2**20
"""About how much the forward pass of one chunk should save."""

SHORTEST_CHUNK = 32
"""With fewer examples, the matmuls and the batch-last loops lose speed."""


def is_per_example(layer: Layer) -> bool:
    """Whether `layer` is known to give an example the same output in any batch."""
    children = layer.children if isinstance(layer, Chain) else ()
    known = is_builtin(layer) and layer.reach != "batch"
    return known and all(is_per_example(child) for _, child in children)


def count_chunks(net: Layer, params: Params, x: Tree, mode: Mode) -> int:
    """How many chunks to make of `x`. A power of two, which divides the usual batch sizes."""

    def saved(x: Tree) -> list[Array]:
        arrays = jax.tree.leaves(run_forward(net, params, x, mode))
        return list({id(array): array for array in arrays}.values())

    # Every chunk reads all the parameters and adds to all their gradients.
    budget = max(CHUNK_BYTES, 4 * _bytes(params))
    wanted = min(_bytes(jax.eval_shape(saved, x)) / budget, count_examples("x", x) / SHORTEST_CHUNK)
    return 1 << round(math.log2(max(wanted, 1)))


def in_chunks(both_ways: Callable[[Tree, Array], Tree], batch: Tree, chunks: int) -> Tree:
    """The sum of `both_ways(chunk, shares)` over equal chunks of `batch`.

    `shares` is each example's weight in the mean. The last chunk ends where the batch does, and
    gives no weight to examples that it has in common with the one before.
    """
    count = count_examples("batch", batch)
    size = -(-count // chunks)

    def part(first: Array) -> Tree:
        start = jnp.minimum(first, count - size)
        chunk = jax.tree.map(lambda a: lax.dynamic_slice_in_dim(a, start, size), batch)
        return both_ways(chunk, jnp.where(start + jnp.arange(size) < first, 0, 1 / count))

    def add(total: Tree, first: Array) -> tuple[Tree, None]:
        return jax.tree.map(jnp.add, total, part(first)), None

    firsts = jnp.arange(0, count, size)
    like = jax.eval_shape(part, firsts[0])
    total, _ = lax.scan(add, jax.tree.map(lambda a: widen(jnp.zeros_like(a)), like), firsts)
    return cast_like(total, like)


def _bytes(tree: Any) -> int:
    return sum(math.prod(np.shape(a)) * jnp.result_type(a).itemsize for a in jax.tree.leaves(tree))
