"""The order of the examples in an epoch."""

from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxnet.core.layer import child_key
from jaxnet.core.programs.jitted import Jitted
from jaxnet.train.run import Run

ROUNDS = 32
"""Two examples keep their distance through all of these with a chance of 2⁻³²."""

STRIPES = 256
"""The fewest stripes of a file that are mixed together. With a piece of 16 MB between them, each
has 64 kB, which a disk reads nearly as fast as one row."""

PLACES_AT_ONCE = 2**16
"""How many stripes are placed in one call of compiled code, which has to wait for training."""


def epoch_order(run: Run, count: int) -> Array:
    """The examples in the order of the run's next epoch."""
    return shuffled(_epoch_key(run), count)


def striped_order(run: Run, count: int, size: int, group: int) -> Iterator[np.ndarray]:
    """An order that suits a file, in groups of `group` examples. The last has the rest too.

    A group is made of stripes of neighbours from all over the file, and is shuffled within. There
    are at least twice as many stripes as a batch of `size` has examples, so even sorted data gives
    mixed batches. Single rows would take several times as long to read.
    """
    length = max(1, group // max(STRIPES, 2 * size))
    stripes, key = count // length, _epoch_key(run)
    random = np.random.RandomState(np.asarray(jax.random.key_data(key)))  # a frozen stream
    shift = random.randint(count)  # so that the stripes part at other rows in each epoch
    first, places = 0, np.zeros(0, np.int64)
    starts = range(0, max(count - group, 0) + 1, group)
    for start in starts:
        which, within = np.divmod(
            np.arange(start, count if start == starts[-1] else start + group), length
        )
        if which[-1] >= first + len(places):
            first, wanted = which[0], max(min(PLACES_AT_ONCE, stripes + 1), len(which))
            places = np.asarray(Jitted(_placed, stripes, wanted)(key, first), np.int64)
        yield random.permutation((places[which - first] * length + within + shift) % count)


def _placed(stripes: int, count: int, key: Array, first: int) -> Array:
    """Where `count` stripes come from. A short one after the whole `stripes` stays in its place."""
    places = first + jnp.arange(count, dtype=jnp.int32)
    return jnp.where(places < stripes, shuffled(key, stripes, places), places)


def _epoch_key(run: Run) -> Array:
    return jax.random.fold_in(child_key(run.key, "shuffle"), run.epoch)


def shuffled(key: Array, count: int, places: Array | None = None) -> Array:
    """The numbers below `count` in random order, or those at some `places` in it.

    It is the swap-or-not shuffle: each round pairs every place i with pivot − i, and a coin for
    each pair says whether the two swap. `jax.random.permutation` sorts, which on a CPU adds a sixth
    to a small network's epoch, and cannot give a part of the order without the whole. A stored run
    resumes on this very order.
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
