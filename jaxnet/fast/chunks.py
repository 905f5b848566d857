"""A large batch taken a chunk at a time, so that what the layers save stays in the cache."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxnet.core.batches import count_rows, slice_rows
from jaxnet.core.chain import Chain
from jaxnet.core.layer import Layer, Mode, Params, walk
from jaxnet.core.trace import Visit
from jaxnet.core.trees import Tree, cast_like, widen
from jaxnet.core.weights import weights_or_ones
from jaxnet.fast.images import needs_images
from jaxnet.fast.table import facts

CHUNK_BYTES = 8 * 2**20
"""About how much the input and the layers' outputs for one chunk should come to."""

IMAGE_ALLOWANCE = 1.5
"""An image network may have so many times more, since its twins never store some outputs."""

FEWEST_ROWS = 32
"""With fewer, the matmuls lose speed. One image has enough in its pixels."""


def chunk_size(net: Layer, seen: dict[str, list[Visit]], params: Params, count: int) -> int:
    """How many of `count` examples to take at a time, given what the layers were `seen` to get.

    The number of chunks is a power of two, which divides the usual batch sizes.
    """
    leaves = (path for path, layer in walk(net).items() if not layer.named_children())
    held = _bytes([seen[""][0].input, *(visit.output for path in leaves for visit in seen[path])])
    allowance, shortest = (IMAGE_ALLOWANCE, 1) if needs_images(net) else (1, FEWEST_ROWS)
    # Every chunk reads all the parameters and, in training, adds to all their gradients.
    budget = max(allowance * CHUNK_BYTES, 4 * _bytes(params))
    chunks = 1 << round(math.log2(max(min(held / budget, count / shortest), 1)))
    return -(-count // chunks)


def treats_alone(net: Layer, mode: Mode) -> bool:
    """Whether each example is known to get the same output in any batch."""
    known = map(facts, walk(net).values())
    alone = (f.per_example or (f.per_example_in_evaluation and not mode.train) for f in known)
    return mode.mask is None and all(alone)


def image_part(net: Layer) -> Chain | None:
    """The start of a plain chain, up to its last layer on images."""
    children = net.children if type(net) is Chain else ()
    ends = [place + 1 for place, (_, child) in enumerate(children) if needs_images(child)]
    return Chain(children[: ends[-1]]) if ends else None


def with_front_in_chunks(net: Any, front: Chain, twin: Any, size: int) -> Layer:
    """A chain that runs forward only, with `twin` in place of its `front`, a chunk at a time.

    The dense layers after it get the whole batch, and so read their weights once.
    """
    return _FrontInChunks(net.children[len(front.children) :], twin, size)


@dataclass(frozen=True)
class _FrontInChunks(Chain):
    front: Chain
    size: int

    def check_params(self, params: Params, x: Tree) -> None:
        """That is left to the plain network."""

    def forward(self, params: Params, x: Tree, mode: Mode) -> tuple[Tree, Any]:
        count = count_rows(x)

        @jax.jit  # so that it is traced once, for its shapes and for the loop
        def part(start: Array | int) -> Tree:
            return self.front.forward(params, slice_rows(x, start, self.size), mode)[0]

        def fill(rows: Tree, start: Array) -> tuple[Tree, None]:
            put = partial(lax.dynamic_update_slice_in_dim, start_index=start, axis=0)
            return jax.tree.map(put, rows, part(start)), None

        if self.size == count:
            return super().forward(params, part(0), mode)
        starts = jnp.minimum(jnp.arange(0, count, self.size), count - self.size)
        like = part.eval_shape(starts[0])
        blank = jax.tree.map(lambda a: jnp.zeros((count, *a.shape[1:]), a.dtype), like)
        return super().forward(params, lax.scan(fill, blank, starts)[0], mode)


def in_chunks(compute: Callable[..., Tree], batch: Tree, size: int) -> Tree:
    """The sum of `compute(x, target, weights)` over chunks of `batch`, which is those three.

    The last chunk ends where the batch does, and gives no weight to examples that it has in common
    with the one before.
    """
    count = count_rows(batch)

    @jax.jit
    def part(first: Array) -> Tree:
        start = jnp.minimum(first, count - size)
        x, target, weights = slice_rows(batch, start, size)
        weights = weights_or_ones(weights, x)
        is_repeated = start + lax.broadcasted_iota(start.dtype, weights.shape, 0) < first
        return compute(x, target, weights * ~is_repeated)

    def add(total: Tree, first: Array) -> tuple[Tree, None]:
        return jax.tree.map(jnp.add, total, part(first)), None

    firsts = jnp.arange(0, count, size)
    like = part.eval_shape(firsts[0])
    total, _ = lax.scan(add, jax.tree.map(lambda a: widen(jnp.zeros_like(a)), like), firsts)
    return cast_like(total, like)


def _bytes(tree: Any) -> int:
    return sum(math.prod(np.shape(a)) * jnp.result_type(a).itemsize for a in jax.tree.leaves(tree))
