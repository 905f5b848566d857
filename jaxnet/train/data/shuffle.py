"""The order of the examples in an epoch."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxnet.core.layer import child_key
from jaxnet.train.run import Run

ROUNDS = 32
"""Two examples keep their distance through all of these with a chance of 2⁻³²."""


def epoch_order(run: Run, count: int, places: Array | None = None) -> Array:
    """The examples in the order of the run's next epoch, or those at some `places` in it."""
    return shuffled(jax.random.fold_in(child_key(run.key, "shuffle"), run.epoch), count, places)


def shuffled(key: Array, count: int, places: Array | None = None) -> Array:
    """The numbers below `count` in random order, by the swap-or-not shuffle.

    Each round pairs every place i with pivot − i, and a coin for each pair says whether the two
    swap. `jax.random.permutation` sorts, which on a CPU adds a sixth to a small network's epoch,
    and cannot give a part of the order without the whole. A stored run resumes on this very order.
    """
    pivot_key, salt_key = jax.random.split(key)
    pivots = jax.random.randint(pivot_key, (ROUNDS,), 0, count, jnp.int32)
    salts = jax.random.bits(salt_key, (ROUNDS,), jnp.uint32)

    def swap_or_not(turn: Array, places: Array) -> Array:
        partners = pivots[turn] - places
        partners = jnp.where(partners < 0, partners + count, partners)
        return jnp.where(_coin(jnp.maximum(places, partners), salts[turn]), partners, places)

    places = jnp.arange(count, dtype=jnp.int32) if places is None else places
    return jnp.asarray(lax.fori_loop(0, ROUNDS, swap_or_not, places))


def _coin(numbers: Array, salt: Array) -> Array:
    """The top bit of a hash, with MurmurHash3's multipliers."""
    bits = numbers.astype(jnp.uint32) ^ salt
    for shift, multiplier in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
        bits = (bits ^ bits >> shift) * jnp.uint32(multiplier)
    return bits >> 31 == 1
