"""Examples taken a batch at a time, in compiled code."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxnet.core.trees import Tree

Carry = TypeVar("Carry")


def scan_batches(
    f: Callable[[Carry, Array | int, int], tuple[Carry, Tree]],
    carry: Carry,
    count: int,
    size: int,
    last: int | None = None,
    scan: Callable[..., Any] = lax.scan,
) -> tuple[Carry, Tree]:
    """Scan `f(carry, start, length)` over consecutive batches of `count` examples.

    All but the last have `size` examples. The last has `last`, which by default is what remains.
    Each leaf that `f` gives has a leading axis, along which the batches' results are joined.
    """
    last = count % size if last is None else last
    starts, parts = jnp.arange(0, count - last, size), []
    if len(starts) == 1:
        carry, part = f(carry, 0, size)
        parts.append(part)
    elif len(starts):
        carry, stacked = scan(lambda carry, start: f(carry, start, size), carry, starts)
        parts.append(jax.tree.map(lambda a: lax.collapse(a, 0, 2), stacked))
    if last:
        carry, part = f(carry, count - last, last)
        parts.append(part)
    return carry, jax.tree.map(lambda *rows: jnp.concatenate(rows), *parts)


def slice_rows(data: Tree, start: Array | int, count: int) -> Tree:
    """`count` consecutive examples."""
    return jax.tree.map(lambda a: lax.dynamic_slice_in_dim(a, start, count), data)


def count_rows(data: Tree) -> int:
    """The length of the leading axis, in arrays or shapes that are known to share it."""
    return int(jax.tree.leaves(data)[0].shape[0])
