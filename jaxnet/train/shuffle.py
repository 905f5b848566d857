"""The order of the examples in an epoch."""

import jax
from jax import Array


def shuffled(key: Array, count: int) -> Array:
    """The numbers below `count` in random order."""
    return jax.random.permutation(key, count)
