"""Data in arrays, which are in memory or mapped from files."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxnet.core.trees import Tree
from jaxnet.core.validate import count_examples
from jaxnet.objective import Batch
from jaxnet.train.data import source
from jaxnet.train.data.mapped import is_mapped, release, take_rows
from jaxnet.train.data.shuffle import epoch_order
from jaxnet.train.data.source import Piece, Source
from jaxnet.train.devices.mesh import from_mesh, gathered
from jaxnet.train.programs.cache import specs
from jaxnet.train.run import Run
from jaxnet.train.steps import Plan

ORDER_PLACES = 2**20
"""About how much of an epoch's order is worked out at a time."""


class Arrays(Source):
    """They go to the device whole, unless more than a few pieces' worth are in files."""

    def __init__(self, name: str, arrays: Batch) -> None:
        self.name, self.arrays = name, arrays
        self.count = count_examples(name, jax.tree.map(_stand_in, arrays))
        self.like = specs(arrays)
        on_disk = sum(a.nbytes for a in jax.tree.leaves(arrays) if is_mapped(a))
        self.fits = on_disk <= 4 * source.PIECE_BYTES

    def batch_sizes(self, plan: Plan, run: Run) -> tuple[int, int]:
        return plan.batch_sizes(run, self.like)

    def pieces(self, plan: Plan, run: Run) -> Iterator[Piece]:
        """The batches that `take_epoch` makes, in the same order."""
        size, last = self.batch_sizes(plan, run)
        arrays = gathered(self.arrays)
        reach = size * max(1, ORDER_PLACES // size)
        spans = [
            (n, min(reach, self.count - last - n), size) for n in range(0, self.count - last, reach)
        ]
        for first, length, examples in spans + [(self.count - last, last, last)] * bool(last):
            order = self._order(run, first, length, shuffle=examples < self.count)
            waiting = order.reshape(-1, examples)
            while len(waiting):
                piece = Piece.empty(specs(self.like, examples))
                rows, waiting = waiting[: piece.room], waiting[piece.room :]
                piece = piece._replace(steps=len(rows), rows=rows)
                jax.tree.map(
                    lambda a, out, r=rows: take_rows(a, r.ravel(), out), arrays, piece.examples()
                )
                yield piece

    def parts(self, size: int, epoch: int) -> Iterator[tuple[Batch, int]]:
        if self.fits:
            yield self.arrays, size
            return
        reach = size * Piece.empty(specs(self.like, size)).room
        for first in range(0, self.count, reach):
            part = jax.tree.map(lambda a, n=first: a[n : n + reach], self.arrays)
            yield part, size
            jax.tree.map(release, part)

    def _order(self, run: Run, first: int, length: int, shuffle: bool) -> np.ndarray:
        if not shuffle:
            return np.arange(first, first + length)
        seed = from_mesh(Run(None, None, None, run.key, run.epoch, run.step))
        return np.asarray(_part_of_order(seed, self.count, first, length))


@partial(jax.jit, static_argnums=(1, 3))
def _part_of_order(run: Run, count: int, first: int, length: int) -> jax.Array:
    return epoch_order(run, count, first + jnp.arange(length, dtype=jnp.int32))


def _stand_in(leaf: Any) -> Tree:
    """In place of a mapped array, zeros that take no memory. Its values are checked as parts."""
    return np.broadcast_to(np.zeros((), leaf.dtype), leaf.shape) if is_mapped(leaf) else leaf
