"""The order of the examples in an epoch."""

import jax
import jax.numpy as jnp
from jax import Array, lax

ROUNDS = 32
"""Two examples keep their distance through all of these with a chance of 2⁻³²."""


def shuffled(key: Array, count: int) -> Array:
    """The numbers below `count` in random order, by the swap-or-not shuffle.

    Each round pairs every place i with pivot − i, and a coin for each pair says whether the two
    swap. `jax.random.permutation` sorts, which on a CPU adds a sixth to a small network's epoch.
    """
    pivot_key, salt_key = jax.random.split(key)
    pivots = jax.random.randint(pivot_key, (ROUNDS,), 0, count, jnp.int32)
    salts = jax.random.bits(salt_key, (ROUNDS,), jnp.uint32)

    def swap_or_not(turn: Array, places: Array) -> Array:
        partners = pivots[turn] - places
        partners = jnp.where(partners < 0, partners + count, partners)
        return jnp.where(_coin(jnp.maximum(places, partners), salts[turn]), partners, places)

    return jnp.asarray(lax.fori_loop(0, ROUNDS, swap_or_not, jnp.arange(count, dtype=jnp.int32)))


def _coin(numbers: Array, salt: Array) -> Array:
    """The top bit of a hash, with MurmurHash3's multipliers."""
    bits = numbers.astype(jnp.uint32) ^ salt
    for shift, multiplier in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
        bits = (bits ^ bits >> shift) * jnp.uint32(multiplier)
    return bits >> 31 == 1
