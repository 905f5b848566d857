"""Keeping XLA from fusing what is faster apart."""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

T = TypeVar("T")


def apart(f: Callable[..., T], *arrays: Array, after: Array | None = None) -> T:
    """`f(*arrays)`, compiled apart from the code around it, and not run before `after` is ready.

    XLA would fuse `f` with the reshape that leads into a matmul, and the loop would then run ten
    times slower. jax 0.10 fuses across an `optimization_barrier`, but never into a branch.
    """
    compiled = jax.jit(f)  # traced once for both branches

    def never(*arrays: Array) -> T:
        return jax.tree.map(jnp.zeros_like, compiled.eval_shape(*arrays))  # type: ignore[no-any-return]

    always = lax.optimization_barrier(True)
    if after is not None:
        always |= after[(0,) * after.ndim] > 0
    return lax.cond(always, compiled, never, *arrays)  # type: ignore[no-any-return]


def transposed(matrix: Array) -> Array:
    """A transposed copy. Fused into the copying, whatever made `matrix` would not vectorise."""
    return apart(jnp.matrix_transpose, matrix)
