"""Many epochs of descent, in compiled stretches with progress between them."""

import time
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxnet.objective import Batch
from jaxnet.train.descent import Descent, take_epoch
from jaxnet.train.evaluate import BATCH_SIZE, evaluation_mode, mean_loss
from jaxnet.train.objectives import check_data, explain_non_finite
from jaxnet.train.progress import progress_bar
from jaxnet.train.run import DivergenceError, History, Run
from jaxnet.trees import all_finite
from jaxnet.validate import require_count

STRETCH_SECONDS = 0.25
"""How long compiled code should run before Python gets a turn."""

STRETCH_EPOCHS = 1024
"""The most epochs in one stretch."""


def fit(
    descent: Descent,
    run: Run,
    data: Batch,
    *,
    epochs: int,
    validation: Batch | None = None,
    progress: bool = True,
) -> tuple[Run, History]:
    """Train until epoch `run.epoch + epochs`.

    Args:
        descent: The objective, the optimiser and the batch size.
        run: Where to start, from `descent.init` or an earlier `fit`. It stays usable.
        data: A pytree of NumPy or JAX arrays with one row per example, usually `(x, target)`.
        epochs: How many passes to make over `data`.
        validation: More data, evaluated after each epoch.
        progress: Whether to show a bar on a terminal or in a notebook.

    Returns:
        The trained run and the history of these epochs.

    Raises:
        DivergenceError: The loss or the parameters stopped being finite.
    """
    require_count("epochs", epochs, least=0)
    descent.check("data", run, data)
    if validation is not None:
        check_data("validation", descent.objective, run.params, validation, evaluation_mode(run))
    data, validation = jax.device_put((data, validation))

    start, losses, stretch = run, np.zeros((0, 1 if validation is None else 2)), 1
    with progress_bar(epochs, progress) as report:
        while len(losses) < epochs:
            asked, began = min(stretch, epochs - len(losses)), time.perf_counter()
            run, new, finished = _stretch(descent, run, data, validation, asked)
            losses = np.concatenate([losses, np.asarray(new)[: int(finished)]])
            if int(finished) < asked:
                mode = evaluation_mode(start)
                explain_non_finite("data", descent.objective, start.params, data, mode)
                raise DivergenceError(run, History(*losses.T))
            if validation is not None and not np.isfinite(losses[-1, 1]):
                mode = evaluation_mode(start)
                explain_non_finite("validation", descent.objective, start.params, validation, mode)
            report(len(losses), ", validation ".join(f"loss {loss:.4g}" for loss in losses[-1]))
            pace = (time.perf_counter() - began) / asked
            stretch = int(np.clip(STRETCH_SECONDS / pace, 1, STRETCH_EPOCHS))
    return run, History(*losses.T)


@partial(jax.jit, static_argnums=0)
def _stretch(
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
    return run, losses, jnp.asarray(finished)
