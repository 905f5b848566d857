"""Where and why training stopped being finite. None of this runs until it has."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxnet.check.finite import births_in_gradient, births_in_results
from jaxnet.core.batches import count_rows
from jaxnet.core.layer import Mode, Params
from jaxnet.core.programs.jitted import Jitted
from jaxnet.core.trees import Tree, all_finite
from jaxnet.objective import Batch
from jaxnet.train.data.checks import explain_non_finite, may_be_non_finite, require_finite_inputs
from jaxnet.train.data.source import Source
from jaxnet.train.errors import Diagnosis
from jaxnet.train.models import Model
from jaxnet.train.run import Progress, Run
from jaxnet.train.sizes import EVALUATED_TOGETHER
from jaxnet.train.steps import Plan, input_fault, is_sound, step_mode, update

BLOW_UP = 100
"""A loss, or else the largest parameter, that has grown so many times over has blown up."""

FOLLOWED_EXAMPLES = 8
"""A NaN is followed one operation at a time, on so many of the examples that give one alone."""


class _Failure(NamedTuple):
    """The first step that was not finite."""

    before: Run
    after: Run
    batch: Batch
    rows: np.ndarray
    last_loss: float  # the latest that was finite


def diagnose(
    plan: Plan, start: Run, last: Progress, source: Source, skips: bool = True
) -> Diagnosis | None:
    """Take the epoch after `last` again, step by step. Data that is to blame raises an error.

    There is no diagnosis if it stays finite this time, as other rounding or a random stream may.
    Unless `skips`, a batch that the optimiser skips is a failure too.
    """
    if (failure := _first_failure(plan, last, source, skips)) is None:
        return None
    model, run, batch, mode = plan.model, failure.before, failure.batch, step_mode(failure.before)
    _blame_data(model, run, batch, source)
    outcome = Jitted(_loss_and_gradient, model)
    loss, grads = outcome(run.params, batch, mode)
    at_start = outcome(start.params, batch, mode)
    step = int(run.step) + 1

    if not all_finite(loss):
        cause = "loss"
    elif not all_finite(grads):
        cause = "gradient"
    else:
        cause = "state" if all_finite(failure.after.params) else "update"
    loss_grew = failure.last_loss > BLOW_UP * abs(at_start[0])
    params_grew = _largest(run.params) > BLOW_UP * max(_largest(start.params), 1)
    if all_finite(at_start) and (loss_grew or (params_grew and cause == "loss")):
        account = f"from {at_start[0]:.3g} on this batch at the start to {failure.last_loss:.3g}"
        account = f"It went {account}" if loss_grew else "The parameters have grown with it"
        return Diagnosis("blow-up", step, failure.rows, account=account)
    if cause in ("state", "update"):
        part = failure.after.state if cause == "state" else failure.after.params
        return Diagnosis(cause, step, failure.rows, place=_first_non_finite(part))

    culprits = _culprits(model, run.params, batch, mode)
    few = jax.tree.map(lambda a: a[culprits[:FOLLOWED_EXAMPLES]], batch)
    few = batch if not len(culprits) or all_finite(outcome(run.params, few, mode)) else few
    layer = _layer(model, run.params, batch, mode, cause)
    try:
        line, account = _line(model, run.params, few, mode, cause)
    except Exception as error:  # it must not take the place of the error that holds the run
        line, account = "", f"Looking for the line failed with {error!r}"
    place = ", ".join(filter(None, [layer and f"layer {layer}", line]))
    rows = failure.rows[culprits] if len(culprits) else failure.rows
    return Diagnosis(cause, step, rows, place, account)


def _first_failure(plan: Plan, last: Progress, source: Source, skips: bool) -> _Failure | None:
    step, run = Jitted(_step, plan), last.run
    last_loss = float(last.history.loss[-1]) if len(last.history.loss) else 0.0
    for batch, rows, mean_weight in _batches(plan, run, source):
        after, loss, sound = step(run, batch, mean_weight)
        last_loss = float(loss) if np.isfinite(loss) else last_loss
        if not (sound and (skips or np.isfinite(loss))):
            return _Failure(run, after, batch, rows, abs(last_loss))
        run = after
    return None


def _batches(plan: Plan, run: Run, source: Source) -> Iterator[tuple[Batch, np.ndarray, Any]]:
    """Each batch of an epoch, its examples' places in the data or stream, and the mean weight."""
    first = 0
    for piece in source.pieces(plan, run):
        for step in range(piece.steps):
            count = count_rows(batch := piece.batch(step))
            rows = first + np.arange(count) if piece.rows is None else piece.rows[step]
            yield batch, rows, piece.mean_weight
            first += count


def _blame_data(model: Model, run: Run, batch: Batch, source: Source) -> None:
    name, first = source.name, 0
    if may_be_non_finite(model.inputs(name, batch)):
        for part, _ in source.parts(EVALUATED_TOGETHER, int(run.epoch)):
            require_finite_inputs(name, jax.device_put(model.inputs(name, part)), False, first)
            first += count_rows(part)
    explain_non_finite(name, model, run.params, batch, step_mode(run))


def _culprits(model: Model, params: Params, batch: Batch, mode: Mode) -> np.ndarray:
    """The places in the batch of the examples that are not finite on their own."""
    try:
        return np.flatnonzero(~np.asarray(Jitted(_finite_alone, model)(params, batch, mode)))
    except (TypeError, ValueError):  # the model is written for batches of one size
        return np.zeros(0, int)


def _layer(model: Model, params: Params, batch: Batch, mode: Mode, cause: str) -> str | None:
    """The first layer whose output is not finite, or else the last whose gradients are not."""
    layers = Jitted(_finite_by_layer, model)(params, batch, mode)
    if cause == "loss":
        return next((name for name, (forward, _, _) in layers.items() if not forward), None)
    born = (name for name, (_, came, went) in reversed(layers.items()) if came and not went)
    return next(born, None)


def _line(model: Model, params: Params, batch: Batch, mode: Mode, cause: str) -> tuple[str, str]:
    """The operation and line at which the NaN is born, and what happened there."""

    def loss(params: Params) -> Array:
        return model.tally(params, batch, mode).sums["loss"]  # type: ignore[no-any-return]

    def gradient(params: Params) -> Params:
        return model.backpropagate(params, batch, mode)[1]

    # Where the gradient is autodiff's, the forward pass has the line that people wrote.
    rows = births_in_gradient(loss, params) if cause == "gradient" and not model.by_hand else []
    rows = rows or births_in_results(loss if cause == "loss" else gradient, params)
    return (rows[0].rule, rows[0].hint) if rows else ("", "")


def _step(plan: Plan, run: Run, batch: Batch, mean_weight: Any) -> tuple[Run, Array, Array]:
    run, loss, tally = update(plan, run, batch, mean_weight)
    return run, loss, is_sound(run, tally) & (input_fault(plan, run, batch) == 0)


def _loss_and_gradient(model: Model, params: Params, batch: Batch, mode: Mode) -> Tree:
    outcome, grads = model.backpropagate(params, batch, mode)
    counted = all_finite(outcome.tally.sums["loss"])  # the sum may overflow where the mean does not
    return jnp.where(counted, outcome.loss, outcome.tally.sums["loss"]), grads


def _finite_alone(model: Model, params: Params, batch: Batch, mode: Mode) -> Array:
    def alone(example: Batch) -> Array:
        one = jax.tree.map(lambda a: a[None], example)
        outcome, grads = replace(model, metrics=()).backpropagate(params, one, mode)
        return all_finite((outcome.loss, grads))

    return lax.map(alone, batch)  # type: ignore[no-any-return]


def _finite_by_layer(model: Model, params: Params, batch: Batch, mode: Mode) -> Tree:
    """For each layer, whether its output, the gradient that came and those that went are finite."""
    layers = model.trace(params, batch, mode)
    for name, seen in layers.items():
        layers[name] = tuple(
            map(all_finite, (seen.output, seen.doutput, (seen.dparams, seen.dinput)))
        )
    return layers


def _largest(params: Params) -> float:
    return max(
        (float(np.max(abs(np.asarray(a)), initial=0)) for a in jax.tree.leaves(params)), default=0
    )


def _first_non_finite(tree: Tree) -> str:
    leaves = jax.tree.leaves_with_path(tree)
    paths = (
        jax.tree_util.keystr(p, simple=True, separator="/") for p, a in leaves if not all_finite(a)
    )
    return next(paths, "")
