"""Epochs in compiled stretches, each short enough for Python to get a turn in between."""

import operator
import time
from collections import OrderedDict, deque
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import Mesh

from jaxnet.core.batches import count_rows
from jaxnet.core.programs.jitted import Jitted
from jaxnet.core.trees import Tree
from jaxnet.objective import Batch
from jaxnet.train.batching import Batching, batching_for
from jaxnet.train.data.checks import require_finite_inputs
from jaxnet.train.data.source import Source
from jaxnet.train.devices.mesh import from_mesh, keep_whole, to_mesh, using
from jaxnet.train.evaluate import Evaluation, tally_all
from jaxnet.train.metrics import Tally
from jaxnet.train.optimizers import require_patient_plateau, skips_non_finite
from jaxnet.train.run import History, Progress, Run, in_arrays
from jaxnet.train.steps import Plan, input_fault, is_sound, take_epoch, take_step
from jaxnet.train.stopping import EarlyStopping, Watch

STRETCH_SECONDS = 0.25
"""How long a stretch should take, unless one epoch takes longer."""

STRETCH_EPOCHS = 1024
"""The most epochs in one stretch."""

Rows = dict[str, np.ndarray]


class Trainer:
    """A run and its history, while they advance.

    Attributes:
        finished: How many epochs the history has.
        stretch: How many epochs should make the next stretch.
        diverged: Whether an epoch has ended in numbers that are not finite.
    """

    def __init__(
        self,
        plan: Plan,
        begun: Progress,
        data: Source,
        validation: Source | None,
        mesh: Mesh | None,
        stop: EarlyStopping | None = None,
    ) -> None:
        self._plan, self._data, self._mesh = plan, data, mesh
        self._resident = to_mesh(data.arrays, mesh) if data.fits else None
        if data.fits and not skips_non_finite(begun.run.opt_state):
            with using(mesh):
                inputs = plan.model.inputs(data.name, self._resident)
                require_finite_inputs(data.name, inputs, plan.model.allows_nan)
        self._validation = None
        if validation:
            batching = Batching(size := plan.validation_size)
            if plan.version > 3:
                batching = batching_for(
                    plan.model, begun.run.params, validation, size, begun.run.mode()
                )
            self._plan = plan = replace(plan, validation_size=batching.size)
            self._validation = Evaluation(plan.model, validation, batching, mesh)
            self._validation.settle()
        self._take_stretch = Jitted(take_stretch, plan)
        self._take_piece = Jitted(take_piece, plan)
        run, best = (
            (begun.run, begun.best) if mesh is None else to_mesh((begun.run, begun.best), mesh)
        )
        # One assignment replaces all three, so that a Ctrl-C cannot come between them.
        self._now: tuple[Run, Run | None, list[Rows]] = run, best, [begun.history.columns]
        self._watch = stop and Watch(stop, begun.history.columns.get(stop.monitor, ()))
        self.finished, self.stretch, self.diverged = len(begun.history.loss), 1, False

    @property
    def has_stopped(self) -> bool:
        """Whether it has diverged, or early stopping has run out of patience."""
        return self.diverged or bool(self._watch and self._watch.is_over)

    @property
    def latest(self) -> dict[str, float]:
        """The last row of the history."""
        return {name: column[-1] for name, column in self._now[2][-1].items() if len(column)}

    def advance(self, epochs: int) -> None:
        """Train for one stretch of `epochs` epochs, or until it diverges."""
        began, (before, best, log) = time.perf_counter(), self._now
        run, rows = (
            self._in_one_call(before, epochs) if self._data.fits else self._in_pieces(before)
        )
        done = len(rows["loss"])
        self.diverged = done < epochs
        if done and self._validation:
            rows |= self._validated(self._validation, run, rows, int(before.epoch))
        if done and self._watch and self._watch.improves(rows[self._watch.rule.monitor][0]):
            best = run
        if done:
            self._now = run, best, [*log, rows]
            self.finished += done
        pace = (time.perf_counter() - began) / epochs
        by_epoch = self._watch or not self._data.fits or (self._validation and self._held is None)
        self.stretch = 1 if by_epoch else max(1, int(min(STRETCH_SECONDS / pace, STRETCH_EPOCHS)))

    def progress(self) -> Progress:
        """The run after the last finished epoch, and the history up to there."""
        run, best, log = self._now
        columns = {name: np.concatenate([rows.get(name, ()) for rows in log]) for name in log[-1]}
        self._now = run, best, [columns]
        run, best = (run, best) if self._mesh is None else from_mesh((run, best))
        return Progress(run, History.of(jax.tree.map(np.copy, OrderedDict(columns))), best)

    def show(self, on_epoch: Callable[[Run, History], object]) -> None:
        """Call `on_epoch`, and go on with any rate that it sets in the optimiser's state."""
        now = self.progress()
        run, leaves = jax.tree.map(lambda a: a, now.run), jax.tree.leaves(now.run.opt_state)
        on_epoch(run, now.history)
        if any(map(operator.is_not, leaves, jax.tree.leaves(run.opt_state))):
            opt_state = to_mesh(in_arrays(run.opt_state), self._mesh)
            self._now = replace(self._now[0], opt_state=opt_state), *self._now[1:]

    @property
    def _held(self) -> Batch:
        """The validation data, if it is evaluated inside the compiled loop."""
        return self._validation.resident if self._validation and self._data.fits else None

    def _validated(self, validation: Evaluation, run: Run, rows: Rows, epoch: int) -> Rows:
        """The columns for the validation data, unless the compiled loop has given them.

        Batches that are in doubt are tested after epochs 1, 2, 4 and so on, since an untrained
        model may give all examples the same loss.
        """
        is_due = self.finished.bit_length() < (self.finished + len(rows["loss"])).bit_length()
        tests = is_due and validation.batching.is_tested
        if self._held is None or tests or not np.isfinite(rows["validation_loss"]).all():
            params = _evaluated(self._plan, run)
            means = validation.means(params, run.mode(), epoch, None if tests else ())  # may raise
            if self._held is None:
                return _as_validation({name: np.array([a], float) for name, a in means.items()})
        return {}

    def _in_one_call(self, before: Run, epochs: int) -> tuple[Run, Rows]:
        with using(self._mesh):
            run, *results = self._take_stretch(before, self._resident, self._held, epochs)
        (training, *validation), count = jax.tree.map(np.asarray, results)
        if count < epochs:  # taking the finite epochs again spares a copy of the run in each one
            return self._in_one_call(before, int(count))
        rows = _columns(training, count)
        for tallies in validation:
            rows |= _as_validation(_columns(tallies, count))
        return run, rows

    def _in_pieces(self, before: Run) -> tuple[Run, Rows]:
        """One epoch. The device works on a piece while the host reads the next."""
        run = before
        total: Tally | None = None
        pending: deque[Any] = deque()

        def settled(left: int) -> bool:
            """Wait until only `left` pieces are in flight, and tell if all before were finite."""
            nonlocal total
            while len(pending) > left:
                tallies, sound, steps = jax.device_get(pending.popleft())
                total = jax.tree.map(operator.itemgetter(slice(steps)), tallies).after(total)
                if not sound:
                    return False
            return True

        for piece in self._data.pieces(self._plan, run):
            batches = to_mesh(piece.padded(), self._mesh, split=1)
            with using(self._mesh):
                run, *results = self._take_piece(run, batches, piece.steps, piece.mean_weight)
            pending.append((*results, piece.steps))
            if not settled(left=1):
                return before, {"loss": np.zeros(0)}
        if not settled(left=0):
            return before, {"loss": np.zeros(0)}
        assert total is not None
        if not total.weight and not skips_non_finite(run.opt_state):
            raise ValueError(f"{self._data.name}: the weights are all 0, expected some above 0")
        if self._data.arrays is None and not self.finished:  # only now are a stream's steps known
            steps = int(run.step) - int(before.step) - 1  # the last may be a remainder
            require_patient_plateau(self._plan.optimizer, run.opt_state, run.params, steps)
        with using(self._mesh):
            run = replace(run, epoch=run.epoch + 1)
        return run, {name: np.array([mean]) for name, mean in total.means().items()}


def take_stretch(
    plan: Plan, run: Run, data: Batch, validation: Batch | None, epochs: Array
) -> tuple[Run, list[Tally], Array]:
    """Up to `epochs` epochs: the run after the last, each one's tallies and how many were finite.

    One program serves any number of epochs, so how they are cut into stretches changes no bit.
    """

    @jax.jit  # so that it is traced once, for its shapes and for the loop
    def epoch(run: Run) -> tuple[Run, list[Tally]]:
        run, tally = take_epoch(plan, run, data)
        if validation is None:
            return run, [tally]
        return run, [
            tally,
            tally_all(
                plan.model, plan.validation_size, _evaluated(plan, run), validation, run.mode()
            ),
        ]

    def body(carry: Any) -> Any:
        run, log, finished, _ = carry
        new, tallies = epoch(run)
        sound = is_sound(new, tallies[0])
        return new, _written(log, finished, tallies), finished + sound, sound

    start = run, _blank(epoch.eval_shape(run)[1], STRETCH_EPOCHS), jnp.int32(0), jnp.array(True)
    run, log, finished, _ = lax.while_loop(lambda c: c[3] & (c[2] < epochs), body, start)
    return keep_whole((run, log, finished))  # type: ignore[no-any-return]


def take_piece(
    plan: Plan, run: Run, batches: Batch, steps: Array, mean_weight: Array | None
) -> tuple[Run, Tally, Array]:
    """A step on each of the first `steps` batches: the run, their tallies, and if all is finite."""

    @jax.jit
    def step(run: Run, index: Array) -> tuple[Run, Tally]:
        batch = jax.tree.map(lambda a: a[index], batches)
        run, tally = take_step(plan, run, batch, mean_weight)
        loss = tally.sums["loss"] + input_fault(plan, run, batch)
        return run, tally._replace(sums=tally.sums | {"loss": loss})

    def body(index: Array, carry: Any) -> Any:
        run, tally = step(carry[0], index)
        return run, _written(carry[1], index, tally)

    log = _blank(step.eval_shape(run, steps)[1], count_rows(batches))
    run, log = lax.fori_loop(0, steps, body, (run, log))
    return keep_whole((run, log, is_sound(run, log)))  # type: ignore[no-any-return]


def _blank(like: Tree, rows: int) -> Tree:
    return jax.tree.map(lambda a: jnp.zeros(rows, a.dtype), like)


def _written(log: Tree, row: Array, values: Tree) -> Tree:
    return jax.tree.map(lambda column, value: column.at[row].set(value), log, values)


def _columns(tallies: Tally, count: int) -> Rows:
    return jax.tree.map(lambda a: a[:count].astype(float), tallies).means()  # type: ignore[no-any-return]


def _as_validation(columns: Rows) -> Rows:
    return {f"validation_{name}": column for name, column in columns.items()}


def _evaluated(plan: Plan, run: Run) -> Tree:
    return run.eval_params if plan.version > 1 else run.params
