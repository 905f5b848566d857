"""Data in arrays, which are in memory or mapped from files."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from functools import cached_property
from typing import Any

import jax
import numpy as np

from jaxnet.core.columns import Columns
from jaxnet.core.programs.jitted import specs
from jaxnet.core.trees import Tree
from jaxnet.core.validate import count_examples
from jaxnet.objective import Batch
from jaxnet.train.data import source
from jaxnet.train.data.mapped import by_rows, is_mapped, readable, release, row_reader
from jaxnet.train.data.shuffle import epoch_order, striped_order
from jaxnet.train.data.source import Piece, Source, room_for
from jaxnet.train.devices.mesh import from_mesh, gathered
from jaxnet.train.run import Run
from jaxnet.train.steps import Plan


class Arrays(Source):
    """They go to the device whole, unless more than two pieces' worth are in files."""

    def __init__(self, name: str, arrays: Batch, columns: Columns = ()) -> None:
        self.name, self.arrays, self.columns = name, arrays, columns
        on_disk = sum([a.nbytes for a in jax.tree.leaves(arrays) if is_mapped(a)])
        self.count = count_examples(name, jax.tree.map(_stand_in, arrays) if on_disk else arrays)
        self.fits = on_disk <= 2 * source.PIECE_BYTES
        self._weight: float | None = None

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
        left, mean_weight = self.count, self._mean_weight(plan, run, size)
        with ExitStack() as stack:
            readers = [stack.enter_context(row_reader(a)) for a in self._by_rows]
            for rows in groups:
                left -= len(rows)
                whole, rest = np.split(rows, [len(rows) - (0 if left else last)])
                for batches in (whole.reshape(-1, size), rest.reshape(-1, last or 1)):
                    for piece in self._filled(readers, batches):
                        yield piece._replace(mean_weight=mean_weight)

    @cached_property
    def _by_rows(self) -> list[Any]:
        return [by_rows(array) for array in jax.tree.leaves(gathered(self.arrays))]

    def _mean_weight(self, plan: Plan, run: Run, size: int) -> float | None:
        if self.count == size or not plan.is_weighted(run, specs(self.like, size)):
            return None
        if self._weight is None:
            self._weight = sum(plan.weight(run, part, size) for part, _ in self.parts(size, 0))
        return self._weight / self.count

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
            yield jax.tree.map(readable, part), size
            jax.tree.map(release, part)


def _stand_in(leaf: Any) -> Tree:
    """In place of a mapped array, zeros that take no memory. Its values are checked as parts."""
    return np.broadcast_to(np.zeros((), leaf.dtype), leaf.shape) if is_mapped(leaf) else leaf
