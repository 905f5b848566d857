"""What `fit` and `evaluate` need of data, wherever it lies."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import NamedTuple

import jax
import numpy as np

from jaxnet.core.batches import count_rows
from jaxnet.core.columns import Columns
from jaxnet.objective import Batch
from jaxnet.train.run import Run
from jaxnet.train.steps import Plan

PIECE_BYTES = 16 * 2**20
"""About how much data goes to the device at a time, when not all of it does."""

PIECE_STEPS = 1024
"""The most batches in a piece. By then, the cost of calling compiled code is long since spread."""

ALIGNMENT = 64
"""A CPU computes on a NumPy array in place only if it starts at a multiple of so many bytes."""


class Piece(NamedTuple):
    """Consecutive batches of one shape, for one call of compiled code.

    Attributes:
        batches: Arrays with the axes `(room, examples, ...)`. The room depends on the shape of a
            batch alone, so one program serves however many there are.
        steps: How many batches are filled in.
        rows: For each batch, where its examples are in the data. A stream has no such places.
        mean_weight: That of an example in the epoch, if the steps need it.
    """

    batches: Batch
    steps: int
    rows: np.ndarray | None = None
    mean_weight: float | None = None

    @staticmethod
    def empty(like: Batch) -> "Piece":
        """Room for batches shaped `like` this one."""
        room = room_for(like)
        return Piece(jax.tree.map(lambda a: _aligned((room, *a.shape), a.dtype), like), 0)

    @property
    def room(self) -> int:
        """How many batches fit."""
        return count_rows(self.batches)

    def batch(self, step: int) -> Batch:
        """One of the batches."""
        return jax.tree.map(lambda a: a[step], self.batches)

    def padded(self) -> Batch:
        """The batches, with nothing in the spare room that would overflow as JAX narrows it."""
        for array in jax.tree.leaves(self.batches):
            if array.dtype != jax.dtypes.canonicalize_dtype(array.dtype):
                array[self.steps :] = 0
        return self.batches

    def examples(self) -> Batch:
        """A view of the batches that are filled in, one after another."""
        return jax.tree.map(
            lambda a: a[: self.steps].reshape(self.steps * a.shape[1], *a.shape[2:]), self.batches
        )


class Source(ABC):
    """Data that has been checked, or is checked as it is read.

    Attributes:
        name: What messages call it.
        like: The shapes and dtypes of all the data, or of a stream's first batch.
        arrays: All the data, or None for a stream.
        fits: Whether it goes to the device whole.
        columns: Those of its frames, or of the run's.
    """

    name: str
    like: Batch
    arrays: Batch = None
    fits: bool = False
    columns: Columns = ()

    @abstractmethod
    def batch_sizes(self, plan: Plan, run: Run) -> tuple[int, int]:
        """As `Plan.batch_sizes`. For a stream, the examples in its first batch and 0."""

    @abstractmethod
    def pieces(self, plan: Plan, run: Run) -> Iterator[Piece]:
        """The batches of the run's next epoch of training."""

    @abstractmethod
    def parts(self, size: int, epoch: int) -> Iterator[tuple[Batch, int]]:
        """The data in order, for evaluation: a part at a time, with the size of its batches."""


def room_for(batch: Batch) -> int:
    """How many such batches make a piece."""
    size: int = sum(a.size * a.dtype.itemsize for a in jax.tree.leaves(batch))
    return min(max(PIECE_BYTES // max(size, 1), 1), PIECE_STEPS)


def _aligned(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    size = int(np.prod(shape)) * dtype.itemsize
    memory = np.empty(size + ALIGNMENT, np.uint8)
    return memory[-memory.ctypes.data % ALIGNMENT :][:size].view(dtype).reshape(shape)
