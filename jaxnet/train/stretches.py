"""Epochs in compiled stretches, each short enough for Python to get a turn in between."""

import time
from contextlib import nullcontext
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import Mesh

from jaxnet.core.trees import all_finite
from jaxnet.objective import Batch
from jaxnet.train.descent import Descent, take_epoch
from jaxnet.train.devices import from_mesh, keep_whole, to_mesh
from jaxnet.train.evaluate import BATCH_SIZE, evaluation_mode, mean_loss
from jaxnet.train.run import History, Run

STRETCH_SECONDS = 0.25
"""How long a stretch should take, unless one epoch takes longer."""

STRETCH_EPOCHS = 1024
"""The most epochs in one stretch."""


class Training:
    """A run and its history, while they advance.

    Attributes:
        finished: How many epochs the history has.
        latest: The last epoch's loss, and its validation loss if there is one.
        stretch: How many epochs should make a stretch, at the pace so far.
        diverged: Whether an epoch has ended in numbers that are not finite.
    """

    def __init__(
        self,
        descent: Descent,
        run: Run,
        history: History,
        data: tuple[Batch, Batch | None],
        mesh: Mesh | None,
    ) -> None:
        self._descent, self._mesh = descent, mesh
        self._data = jax.device_put(data) if mesh is None else to_mesh(data, mesh)
        self._run = run if mesh is None else to_mesh(run, mesh)
        self._losses = [np.stack([a for a in vars(history).values() if a is not None], axis=1)]
        self.finished, self.stretch, self.diverged = len(history.loss), 1, False
        self.latest = self._losses[0][-1:].ravel()

    def advance(self, epochs: int) -> None:
        """Train for one stretch of `epochs` epochs, or until it diverges."""
        began = time.perf_counter()
        with nullcontext() if self._mesh is None else jax.set_mesh(self._mesh):
            run, losses, count = take_stretch(self._descent, self._run, *self._data, epochs)
        losses = np.asarray(losses)[: int(count)]
        self._losses.append(losses)
        self._run, self.finished = run, self.finished + len(losses)
        self.diverged = len(losses) < epochs
        self.latest = losses[-1] if len(losses) else self.latest
        pace = (time.perf_counter() - began) / epochs
        self.stretch = max(1, int(min(STRETCH_SECONDS / pace, STRETCH_EPOCHS)))

    def result(self) -> tuple[Run, History]:
        """The run after the last finished epoch, and the history up to there."""
        run = self._run if self._mesh is None else from_mesh(self._run)
        losses = np.concatenate(self._losses)[: self.finished]  # Ctrl-C may cut `advance` short
        return run, History(*losses.T.copy())


@partial(jax.jit, static_argnums=0)
def take_stretch(
    descent: Descent, run: Run, data: Batch, validation: Batch | None, epochs: Array
) -> tuple[Run, Array, Array]:
    """Up to `epochs` epochs: the last finite run, each epoch's losses and how many finished.

    One program serves any number of epochs, so how they are cut into stretches changes no bit.
    """

    def epoch(carry: Any) -> Any:
        run, losses, finished, _ = carry
        new, loss = take_epoch(descent, run, data)
        row = [loss]
        if validation is not None:
            mode = evaluation_mode(new)
            row.append(mean_loss(descent.objective, BATCH_SIZE, new.params, validation, mode))
        finite = all_finite((loss, new.params, new.state))
        run = jax.tree.map(partial(lax.select, finite), new, run)
        return run, losses.at[finished].set(jnp.array(row, float)), finished + finite, finite

    losses = jnp.zeros((STRETCH_EPOCHS, 1 if validation is None else 2))
    run, losses, finished, _ = lax.while_loop(
        lambda carry: carry[3] & (carry[2] < epochs), epoch, (run, losses, 0, True)
    )
    return keep_whole((run, losses, jnp.asarray(finished)))  # type: ignore[no-any-return]
