"""Updates to half-precision parameters, which are mostly smaller than the gap between two floats.

Rounded to the nearest float, such an update is lost every time. Rounded up or down at random, with
the chance of each by its nearness, it is kept on average.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxnet.core.trees import Tree, cast_like, float_info, is_inexact, refill

_EXPONENT = 0x7F800000
"""The bits of a float32 that give the power of two below it."""


def has_half(tree: Tree) -> bool:
    """Whether any leaf has fewer bits than float32."""
    return any(map(_is_half, jax.tree.leaves(tree)))


def rounded_like(key: Array, tree: Tree, like: Tree) -> Tree:
    """The inverse of `widen_floats`, without bias. A value that its dtype holds stays as it is."""
    pairs = enumerate(zip(jax.tree.leaves(tree), jax.tree.leaves(like), strict=True))
    leaves = (
        _rounded(jax.random.fold_in(key, place), new, old.dtype)
        if _is_half(old) and not _is_half(new)
        else cast_like(new, old)
        for place, (new, old) in pairs
    )
    return refill(tree, leaves)


def unrounded(widened: Array, stored: Array, original: Array) -> Array:
    """A widened setting with all the digits of the `original`, unless it has been set since.

    bfloat16 holds Adam's b2 = 0.999 as 1, by which the bias correction divides by zero.
    """
    return jnp.where(stored == cast_like(original, stored), original, widened)


def _rounded(key: Array, x: Array, dtype: Any) -> Array:
    info = float_info(dtype)
    power = lax.bitcast_convert_type(lax.bitcast_convert_type(x, jnp.int32) & _EXPONENT, x.dtype)
    gap = jnp.maximum(power, float(info.tiny)) * float(info.eps)
    below = jnp.floor(steps := x / gap)
    is_up = jax.random.uniform(key, x.shape, x.dtype) < steps - below
    return jnp.where(jnp.isfinite(steps), (below + is_up) * gap, x).astype(dtype)


def _is_half(leaf: Any) -> bool:
    return is_inexact(leaf) and jnp.result_type(leaf).itemsize < 4
