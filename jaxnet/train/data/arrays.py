"""Data in arrays, which are in memory or mapped from files."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from functools import cached_property
from typing import Any

import jax
import numpy as np

from jaxnet.core.programs.jitted import specs
from jaxnet.core.trees import Tree
from jaxnet.core.validate import count_examples
from jaxnet.objective import Batch
from jaxnet.train.data import source
from jaxnet.train.data.mapped import is_mapped, release, row_reader
from jaxnet.train.data.shuffle import epoch_order, striped_order
from jaxnet.train.data.source import Piece, Source, room_for
from jaxnet.train.devices.mesh import from_mesh, gathered
from jaxnet.train.run import Run
from jaxnet.train.steps import Plan


class Arrays(Source):
    """They go to the device whole, unless more than two pieces' worth are in files."""

    def __init__(self, name: str, arrays: Batch) -> None:
        self.name, self.arrays = name, arrays
        on_disk = sum([a.nbytes for a in jax.tree.leaves(arrays) if is_mapped(a)])
        self.count = count_examples(name, jax.tree.map(_stand_in, arrays) if on_disk else arrays)
        self.fits = on_disk <= 2 * source.PIECE_BYTES

    @cached_property
    def like(self) -> Batch:
        return specs(self.arrays)

    def batch_sizes(self, plan: Plan, run: Run) -> tuple[int, int]:
        return plan.batch_sizes(run, self.like)

    def pieces(self, plan: Plan, run: Run) -> Iterator[Piece]:
        """Data that fits comes in the very batches of `take_epoch`, and a file in stripes."""
        size, last = self.batch_sizes(plan, run)
        seed = from_mesh(Run(None, None, None, run.key, run.epoch, run.step))
        if self.count in (size, last):
            groups: Iterable[np.ndarray] = [np.arange(self.count)]
        elif self.fits:
            groups = [np.asarray(epoch_order(seed, self.count))]
        else:
            groups = striped_order(seed, self.count, size, size * room_for(self._batch_like(size)))
        left = self.count
        with ExitStack() as stack:
            readers = [
                stack.enter_context(row_reader(a)) for a in jax.tree.leaves(gathered(self.arrays))
            ]
            for rows in groups:
                left -= len(rows)
                whole, rest = np.split(rows, [len(rows) - (0 if left else last)])
                yield from self._filled(readers, whole.reshape(-1, size))
                yield from self._filled(readers, rest.reshape(-1, last or 1))

    def _batch_like(self, size: int) -> Batch:
        """A batch in the arrays' own dtypes, which JAX may yet narrow."""
        return jax.tree.map(
            lambda a: jax.ShapeDtypeStruct((size, *a.shape[1:]), a.dtype), self.arrays
        )

    def _filled(self, readers: list[Any], batches: np.ndarray) -> Iterator[Piece]:
        """Pieces for `batches`, which has a row of places in the data for each."""
        while len(batches):
            piece = Piece.empty(self._batch_like(batches.shape[1]))
            rows, batches = batches[: piece.room], batches[piece.room :]
            piece = piece._replace(steps=len(rows), rows=rows)
            for read, out in zip(readers, jax.tree.leaves(piece.examples()), strict=True):
                read(rows.ravel(), out)
            yield piece

    def parts(self, size: int, epoch: int) -> Iterator[tuple[Batch, int]]:
        if self.fits:
            yield self.arrays, size
            return
        reach = size * room_for(self._batch_like(size))
        for first in range(0, self.count, reach):
            part = jax.tree.map(lambda a, n=first: a[n : n + reach], self.arrays)
            yield part, size
            jax.tree.map(release, part)


def _stand_in(leaf: Any) -> Tree:
    """In place of a mapped array, zeros that take no memory. Its values are checked as parts."""
    return np.broadcast_to(np.zeros((), leaf.dtype), leaf.shape) if is_mapped(leaf) else leaf
