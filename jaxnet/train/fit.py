"""Many epochs of descent, with progress, checkpoints and a clean stop."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from os import PathLike

import numpy as np
from jax.sharding import Mesh

from jaxnet.core.batches import count_rows
from jaxnet.core.programs.jitted import Jitted, specs
from jaxnet.core.progress import progress_bar
from jaxnet.core.sharding import explicitly_sharded
from jaxnet.core.trees import is_traced
from jaxnet.core.validate import require_count
from jaxnet.objective import Batch
from jaxnet.train.checkpoints.disk import local_path
from jaxnet.train.checkpoints.earlier import as_in_version
from jaxnet.train.checkpoints.folder import Checkpoint
from jaxnet.train.checkpoints.identity import Identity
from jaxnet.train.data.arrays import Arrays
from jaxnet.train.data.opening import open_data, require_rereadable
from jaxnet.train.data.source import Source
from jaxnet.train.data.stream import Stream
from jaxnet.train.descent import Descent, require_run
from jaxnet.train.devices.mesh import in_a_row
from jaxnet.train.devices.processes import Processes
from jaxnet.train.divergence import diagnose
from jaxnet.train.errors import DivergenceError, Interrupted
from jaxnet.train.interrupt import deferred_interrupt
from jaxnet.train.metrics import Metric
from jaxnet.train.objectives import as_model
from jaxnet.train.optimizers import has_settable_rates, require_patient_plateau
from jaxnet.train.run import History, Progress, Run, in_arrays
from jaxnet.train.sizes import validation_size
from jaxnet.train.steps import Plan, take_step
from jaxnet.train.stopping import EarlyStopping
from jaxnet.train.trainer import Trainer

Data = Batch | Callable[[int], Iterable[Batch]]


def fit(
    descent: Descent,
    run: Run,
    data: Data,
    *,
    epochs: int,
    validation: Data | None = None,
    metrics: Mapping[str, Metric] | None = None,
    stop: EarlyStopping | None = None,
    on_epoch: Callable[[Run, History], object] | None = None,
    checkpoint: str | PathLike[str] | None = None,
    mesh: Mesh | None = None,
    progress: bool = True,
) -> tuple[Run, History]:
    """Train until epoch `run.epoch + epochs`.

    Args:
        descent: The objective, the optimiser and the batch size.
        run: Where to start, from `descent.init` or an earlier `fit`. It stays usable.
        data: Arrays with one row per example, usually `(x, target)` or `(x, target, weights)`.
            They may be data frames, tensors, lists or memory-mapped. Or a function
            `batches(epoch)` that gives an iterable of such batches, each of which is one step.
        epochs: How many passes to make over `data`.
        validation: More data, evaluated after each epoch.
        metrics: Functions `(y, target) -> one value for each example`, by name, for the history.
        stop: When to stop early. The run that is returned is then the best epoch's.
        on_epoch: Called with the run and the history after each epoch.
        checkpoint: A folder to save in. The same call, made again, carries on from there.
        mesh: Devices to split each batch over. Every process passes the same arguments.
        progress: Whether to show a bar on a terminal or in a notebook.

    Returns:
        The trained run and the history of these epochs. Any error that comes after the first epoch
        carries those that are finished, as `.run` and `.history`.

    Raises:
        DivergenceError: The loss or the parameters stopped being finite.
        Interrupted: Ctrl-C was pressed.
        CheckpointError: The folder is in use, damaged, further on, or of a different run.
        SaveError: The checkpoint could not be written.
    """
    _check_arguments(descent, run, data, validation, epochs, stop, on_epoch)
    folder = None if checkpoint is None else local_path("checkpoint", checkpoint)
    if mesh is None and (sharded := explicitly_sharded((data, validation))):
        mesh = sharded[0].sharding.mesh
    mesh = None if mesh is None else in_a_row(mesh)
    processes = Processes(mesh)
    plan = Plan(as_model(descent.objective, metrics), descent.optimizer, descent.batch_size)

    run = in_arrays(run)

    def opened(name: str, data: Data, train: bool) -> Source:
        mode, epoch = run.mode(train), int(run.epoch)
        return open_data(name, data, plan.model, run.params, mode, run.columns, epoch, processes)

    source = opened("data", data, train=True)
    run = replace(run, columns=source.columns)
    held = None if validation is None else opened("validation", validation, train=False)
    processes.require_same(
        run=run, data=source.arrays, validation=held and held.arrays, epochs=epochs
    )
    count, is_stream = count_rows(source.like), isinstance(source, Stream)
    size = count if is_stream else min(plan.batch_size or count, count)
    steps = 2 if is_stream else count // size
    require_patient_plateau(plan.optimizer, run.opt_state, run.params, steps)
    if isinstance(held, Arrays):
        plan = replace(plan, validation_size=validation_size(plan.model, run, held.like, size))
    blank = _blank_history(plan, run, source, held, traced=stop is not None)
    if stop:
        stop.require_column(blank.columns)

    def train_again(version: int, run: Run) -> Trainer:
        then, examples = as_in_version(version, plan, source)
        return Trainer(then, Progress(run, blank), examples, held, mesh)

    with ExitStack() as stack:
        file, begun = None, Progress(run, blank)
        if folder:
            streams = [s for s in (source, held) if isinstance(s, Stream)]
            is_steered = bool(on_epoch) and has_settable_rates(run.opt_state)
            identity = Identity(plan, run, source, held, stop)
            file = Checkpoint(folder, processes, run, identity, streams)
            begun = file.resume(epochs, stack, train_again, is_steered) or begun
        trainer = Trainer(plan, begun, source, held, mesh, stop)
        report = stack.enter_context(progress_bar("epoch", epochs, progress and processes.leads))
        stack.enter_context(_keeping_finished_epochs(trainer))
        if not _drive(trainer, epochs, on_epoch, report, file, processes):
            now = trainer.progress()
            error = Interrupted(now.run, now.history, now.best)
            if file:
                error.add_note(
                    f"It is saved in {checkpoint}: make the same call again to carry on."
                )
            raise error
        now = trainer.progress()
        if trainer.diverged:
            raise DivergenceError(now.run, now.history, diagnose(plan, run, now, source), now.best)
    if np.isnan(now.history.loss).all() and int(now.run.step) > int(run.step) + 1:
        # An optimiser that skips what is not finite has skipped every batch.
        raise DivergenceError(
            run, blank, diagnose(plan, run, Progress(run, blank), source, skips=False)
        )
    return now.result, now.history


@contextmanager
def _keeping_finished_epochs(trainer: Trainer) -> Iterator[None]:
    """Put the run on any error, such as bad data's, a loader's or a logger's."""
    try:
        yield
    except Exception as error:
        if trainer.finished and not hasattr(error, "run"):
            now = trainer.progress()
            vars(error).update(run=now.run, history=now.history, best=now.best)
            error.add_note(f"This error's .run and .history hold epoch {int(now.run.epoch)}.")
        raise


def _drive(
    trainer: Trainer,
    epochs: int,
    on_epoch: Callable[[Run, History], object] | None,
    report: Callable[[int, str], None],
    file: Checkpoint | None,
    processes: Processes,
) -> bool:
    """Advance stretch by stretch, and save. Returns False if Ctrl-C was pressed."""

    def save(always: bool) -> None:
        if file and (always or file.is_due()):
            file.save(trainer.progress())

    with deferred_interrupt() as pressed:
        try:
            while True:
                remarks = (f"{name} {value:.4g}" for name, value in trainer.latest.items())
                report(trainer.finished, ", ".join(remarks).replace("validation_", "validation "))
                stretch = processes.least(0 if pressed.is_set() else trainer.stretch)
                if not stretch or trainer.finished == epochs or trainer.has_stopped:
                    break
                processes.by_leader(lambda: save(always=False))
                trainer.advance(1 if on_epoch else min(stretch, epochs - trainer.finished))
                if on_epoch and not trainer.diverged:
                    trainer.show(on_epoch)
        except KeyboardInterrupt:  # a second Ctrl-C, which waits for no other process
            save(always=True)
            return False
        except Exception:  # such as a loader's or a logger's, which should cost no finished epoch
            save(always=True)
            raise
        processes.by_leader(lambda: save(always=True))
        return bool(stretch) and not pressed.is_set()


def _blank_history(
    plan: Plan, run: Run, data: Source, held: Source | None, traced: bool
) -> History:
    """A history of no epochs. An outside model's own metrics are in it only if it is `traced`."""
    names = ["loss", *(name for name, _ in plan.model.metrics)]
    if traced:
        batch = specs(data.like, data.batch_sizes(plan, run)[0])
        names = list(Jitted(take_step, plan).shapes(run, batch)[1].sums)
    names += [f"validation_{name}" for name in names if held]
    return History.of({name: np.zeros(0) for name in names})


def _check_arguments(
    descent: Descent,
    run: Run,
    data: Data,
    validation: Data,
    epochs: int,
    stop: object,
    on_epoch: object,
) -> None:
    if not isinstance(descent, Descent):
        raise TypeError(f"descent is of type {type(descent).__name__}, expected a Descent")
    require_rereadable("data", data)
    require_rereadable("validation", validation)
    if is_traced((run, data, validation)):
        raise TypeError("fit cannot run under jit or vmap; scan over descent.epoch there")
    require_run(run)
    require_count("epochs", epochs, least=0)
    if not isinstance(stop, EarlyStopping | None):
        raise TypeError(f"stop is {stop!r}, expected jaxnet.EarlyStopping(patience)")
    if on_epoch is not None and not callable(on_epoch):
        raise TypeError(f"on_epoch is {on_epoch!r}, expected a function of (run, history)")
