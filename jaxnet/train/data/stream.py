"""Data from a function `batches(epoch)`, such as one that wraps a loader."""

import hashlib
import itertools
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import jax
import numpy as np

from jaxnet.core.arrays import as_batch
from jaxnet.core.batches import count_rows
from jaxnet.core.columns import Columns, columns_of, require_columns
from jaxnet.core.programs.jitted import specs
from jaxnet.core.trees import refill
from jaxnet.core.validate import count_examples
from jaxnet.objective import Batch
from jaxnet.train.checkpoints.storage import tree_digest
from jaxnet.train.data.source import Piece, Source
from jaxnet.train.devices.mesh import on_host
from jaxnet.train.devices.processes import Processes
from jaxnet.train.run import Run
from jaxnet.train.steps import Plan

READING_SECONDS = 0.05
"""A piece goes to the device once it has taken so long to read, so that a slow loader does not
keep it idle. Where the pieces are cut changes no bit of the result."""

WEIGHED_BYTES, WEIGHED_STEPS = 2**26, 4096
"""An epoch of weighted batches is read ahead this far, to learn its mean weight."""

REPEATING_SECONDS = 1.0
"""For so long a stream is read, and then read again, to see that it could be resumed."""


class Stream(Source):
    """Each batch is one step, whatever its size.

    Attributes:
        digests: If it is a dict, it gains the digest of each epoch that is read to its end.
        shapes: It then gains each shape of batch too, under a name.
    """

    def __init__(
        self,
        name: str,
        batches: Callable[[int], Iterable[Batch]],
        epoch: int,
        check: Callable[..., None],
        columns: Columns,
        processes: Processes,
    ) -> None:
        self.name, self._batches, self._check, self._processes = name, batches, check, processes
        self.columns = columns
        self.digests: dict[int, bytes] | None = None
        self.shapes: dict[str, Batch] = {}
        self._begun: dict[int, Iterator[Batch]] = {}
        first = next(rest := self._open(epoch))  # it is put back, so that no epoch is asked twice
        self._begun[epoch] = itertools.chain([first], rest)
        check(name, first, like=first)
        self.like = specs(first)

    def batch_sizes(self, plan: Plan, run: Run) -> tuple[int, int]:
        plan.require_learning(run, self.like)
        return count_rows(self.like), 0

    def pieces(self, plan: Plan, run: Run) -> Iterator[Piece]:
        self.batch_sizes(plan, run)
        batches, mean_weight = self._read(epoch := int(run.epoch)), None
        if plan.is_weighted(run, self.like):
            batches, mean_weight = self._weighed(batches, partial(plan.weight, run))
        pieces = self._pieces(epoch, batches, partial(plan.obstacle, run))
        return (piece._replace(mean_weight=mean_weight) for piece in pieces)

    def parts(self, size: int, epoch: int) -> Iterator[tuple[Batch, int]]:
        for piece in self._pieces(epoch, self._read(epoch), lambda batch: None):
            for batch in map(piece.batch, range(piece.steps)):
                yield batch, count_rows(batch)

    def reread(self, epoch: int) -> bytes:
        """The digest of an epoch's batches as they are now."""
        for _ in self._read(epoch):
            pass
        return self._processes.pooled_digest(self._sha.digest())

    def repeats(self, epoch: int) -> bool:
        """Whether an epoch is seen to give the same batches when it is asked for again."""
        end, first = time.monotonic() + REPEATING_SECONDS, []
        for batch in self._begun.pop(epoch, None) or self._open(epoch):
            first.append(tree_digest(batch).tobytes())
            if time.monotonic() > end:
                break
        again = itertools.islice(self._open(epoch), len(first))
        return first == [tree_digest(batch).tobytes() for batch in again]

    def _weighed(
        self, batches: Iterator[Batch], weigh: Callable[[Batch], float]
    ) -> tuple[Iterator[Batch], float]:
        """The same batches, and the mean weight of an example among the first, which are held."""
        ahead: deque[Batch] = deque()
        size, weight, count, is_full = 0, 0.0, 0, False
        for batch in batches:
            count += count_examples(self.name, batch)
            ahead.append(batch := jax.tree.map(np.array, batch))  # a loader may reuse its memory
            size += sum(leaf.nbytes for leaf in jax.tree.leaves(batch))
            weight += weigh(batch)
            if is_full := size >= WEIGHED_BYTES or len(ahead) == WEIGHED_STEPS:
                break
        mean_weight = self._processes.ratio(weight, count)
        if not mean_weight and is_full:
            raise ValueError(
                f"{self.name}: the weights are all 0 in an epoch's first {len(ahead)} batches, "
                "expected some above 0 to scale the steps by; shuffle the stream, or drop those"
            )
        held = (ahead.popleft() for _ in range(len(ahead)))
        return itertools.chain(held, batches), mean_weight

    def _pieces(
        self, epoch: int, batches: Iterator[Batch], obstacle: Callable[[Batch], str | None]
    ) -> Iterator[Piece]:
        steps = 0
        for piece in self._stacked(batches, obstacle):
            like = piece.batch(0)
            try:
                self._check(self.name, piece.examples(), like=like)
            except (TypeError, ValueError):  # now find the batch
                for step in range(piece.steps):
                    where = f"batch {steps + step} of {self.name}({epoch})"
                    self._check(where, piece.batch(step), like=like)
                raise
            steps += piece.steps
            if not self._processes.alone:
                piece = piece._replace(batches=self._processes.join(piece.padded(), piece.steps))
            yield piece
        self._processes.join(None, 0)
        if self.digests is not None:
            self.digests[epoch] = self._processes.pooled_digest(self._sha.digest())

    def _stacked(
        self, batches: Iterator[Batch], obstacle: Callable[[Batch], str | None]
    ) -> Iterator[Piece]:
        """Each batch is copied at once, since a loader may use its memory again.

        One that is too short to learn from joins the one before it, but a second does not.
        """
        piece, form, due, may_join = Piece(None, 0), None, 0.0, False
        for batch in batches:
            reason = None
            if (new := _form(batch)) != form:
                count_examples(self.name, batch)
                if reason := obstacle(batch):
                    if not may_join or _form(batch, 1) != _form(piece.batch(0), 1):
                        raise ValueError(reason)
                    before = piece.batch(piece.steps - 1)
                    batch = jax.tree.map(lambda *both: np.concatenate(both), before, batch)
                    piece, new = piece._replace(steps=piece.steps - 1), _form(batch)
            may_join = not reason
            late = self._processes.alone and time.monotonic() > due
            if new != form or late or piece.steps == piece.room:
                if piece.steps:
                    yield piece
                piece, form, due = Piece.empty(batch), new, time.monotonic() + READING_SECONDS
            for room, leaf in zip(*map(jax.tree.leaves, (piece.batches, batch)), strict=True):
                room[piece.steps] = leaf
            piece = piece._replace(steps=piece.steps + 1)
        yield piece

    def _read(self, epoch: int) -> Iterator[Batch]:
        self._sha = hashlib.sha256()
        for batch in self._begun.pop(epoch, None) or self._open(epoch):
            if self.digests is not None:
                self._note(batch)
            yield batch

    def _note(self, batch: Batch) -> None:
        names = []
        for leaf in jax.tree.leaves(batch):
            values = np.ascontiguousarray(leaf, jax.dtypes.canonicalize_dtype(leaf.dtype))
            names.append(f"{values.dtype.name}{values.shape}")
            self._sha.update(names[-1].encode())
            self._sha.update(values.reshape(-1).view(np.uint8).data)
        if (name := " ".join([self.name, *names])) not in self.shapes:
            self.shapes[name] = specs(batch)

    def _open(self, epoch: int) -> Iterator[Batch]:
        """The batches of an epoch in NumPy arrays. There is at least one."""
        called, batch = f"{self.name}({epoch})", None
        batches = self._batches(epoch)
        if not (isinstance(batches, Iterable) or hasattr(batches, "__getitem__")):
            raise TypeError(f"{called} gave a {type(batches).__name__}, expected batches")
        for step, batch in enumerate(batches):
            where = f"batch {step} of {called}"
            self.columns = require_columns(where, columns_of(batch), self.columns)
            batch = as_batch(where, batch)
            leaves = jax.tree.leaves(batch)
            if not all(getattr(leaf, "shape", None) for leaf in leaves) or not leaves:
                count_examples(where, batch)
            yield refill(tuple(batch) if type(batch) is list else batch, map(on_host, leaves))
        if batch is None:
            raise ValueError(
                f"{called} gave no batches, expected some; a generator runs dry after one "
                "epoch, so the function must make a new one on each call"
            )


def _form(batch: Batch, from_axis: int = 0) -> Any:
    leaves, structure = jax.tree.flatten(batch)
    return structure, [(leaf.shape[from_axis:], leaf.dtype) for leaf in leaves]
