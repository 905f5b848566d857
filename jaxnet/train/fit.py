"""Many epochs of descent, with progress, checkpoints and a clean stop."""

from contextlib import ExitStack
from os import PathLike
from pathlib import Path

import numpy as np
from jax.sharding import Mesh

from jaxnet.core.trees import is_traced
from jaxnet.core.validate import require_count
from jaxnet.objective import Batch
from jaxnet.train.checkpoint import Checkpoint
from jaxnet.train.descent import Descent
from jaxnet.train.devices import in_a_row
from jaxnet.train.evaluate import evaluation_mode
from jaxnet.train.interrupt import deferred_interrupt
from jaxnet.train.objectives import check_data, explain_non_finite
from jaxnet.train.progress import progress_bar
from jaxnet.train.run import DivergenceError, History, Interrupted, Run
from jaxnet.train.stretches import Training
from jaxnet.train.team import Team


def fit(
    descent: Descent,
    run: Run,
    data: Batch,
    *,
    epochs: int,
    validation: Batch | None = None,
    checkpoint: str | PathLike[str] | None = None,
    mesh: Mesh | None = None,
    progress: bool = True,
) -> tuple[Run, History]:
    """Train until epoch `run.epoch + epochs`.

    Args:
        descent: The objective, the optimiser and the batch size.
        run: Where to start, from `descent.init` or an earlier `fit`. It stays usable.
        data: A pytree of NumPy or JAX arrays with one row per example, usually `(x, target)`.
        epochs: How many passes to make over `data`.
        validation: More data, evaluated after each epoch.
        checkpoint: A folder to save in. The same call, made again, carries on from there.
        mesh: Devices to split each batch over. Every process passes the same arguments.
        progress: Whether to show a bar on a terminal or in a notebook.

    Returns:
        The trained run and the history of these epochs.

    Raises:
        DivergenceError: The loss or the parameters stopped being finite.
        Interrupted: Ctrl-C was pressed.
        CheckpointError: The folder is in use, damaged, further on, or of a different run.
        SaveError: The checkpoint could not be written.
    """
    _check_arguments(descent, run, data, epochs, validation)
    mesh = None if mesh is None else in_a_row(mesh)
    team = Team(mesh)
    team.require_same(run=run, data=data, validation=validation, epochs=epochs)

    def explain(name: str, examples: Batch) -> None:
        explain_non_finite(name, descent.objective, run.params, examples, evaluation_mode(run))

    def save(always: bool) -> None:
        if file and (always or file.is_due()):
            file.save(*training.result())

    def interrupted() -> Interrupted:
        error = Interrupted(*training.result())
        if file:
            error.add_note(f"It is saved in {checkpoint}: make the same call again to carry on.")
        return error

    with ExitStack() as stack:
        file, begun = None, (run, History(np.zeros(0), None if validation is None else np.zeros(0)))
        if checkpoint is not None:
            file = Checkpoint(Path(checkpoint).expanduser(), team, descent, run, data, validation)
            begun = file.resume(epochs, stack) or begun
        training = Training(descent, *begun, (data, validation), mesh)
        report = stack.enter_context(progress_bar(epochs, progress and team.leads))
        pressed = stack.enter_context(deferred_interrupt())
        try:
            while True:
                report(training.finished, training.latest)
                stretch = team.least(0 if pressed.is_set() else training.stretch)
                if not stretch or training.finished == epochs or training.diverged:
                    break
                team.by_leader(lambda: save(always=False))
                training.advance(min(stretch, epochs - training.finished))
                if training.diverged:
                    explain("data", data)
                if not np.isfinite(training.latest).all():
                    explain("validation", validation)
            team.by_leader(lambda: save(always=True))
        except KeyboardInterrupt:  # a second Ctrl-C, which waits for no other process
            save(always=True)
            raise interrupted() from None
        if not stretch or pressed.is_set():
            raise interrupted()
    if training.diverged:
        raise DivergenceError(*training.result())
    return training.result()


def _check_arguments(
    descent: Descent, run: Run, data: Batch, epochs: int, validation: Batch | None
) -> None:
    if not isinstance(descent, Descent):
        raise TypeError(f"descent is of type {type(descent).__name__}, expected a Descent")
    if is_traced((run, data, validation)):
        raise TypeError("fit cannot run under jit or vmap; scan over descent.epoch there")
    require_count("epochs", epochs, least=0)
    descent.check("data", run, data)
    if validation is not None:
        check_data("validation", descent.objective, run.params, validation, evaluation_mode(run))
