"""A model from outside jaxnet, of which only the traced program is known."""

from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.tree_util import keystr

from jaxnet.core.layer import Mode, Params
from jaxnet.core.programs.means import Reading, read_means
from jaxnet.core.trees import Tree, is_array, mismatch, refill, widen
from jaxnet.core.validate import count_examples
from jaxnet.core.weights import as_rows, weights_or_ones
from jaxnet.objective import Batch
from jaxnet.train.metrics import Tally, accuracy, measured, require_metric_name
from jaxnet.train.models import Model, Outcome


@dataclass(frozen=True)
class Stateful:
    """An outside model that needs a key or carries state, such as Flax's dropout and batch norm.

    Attributes:
        value_and_grad: `(params, batch, mode) -> ((loss, next_state), grads)`, which is what
            `jax.value_and_grad(f, has_aux=True)` gives. `mode` is a `Mode` with a fresh key, the
            run's state and the `train` flag.
        has_aux: Whether it gives `(next_state, aux)` in place of `next_state`, to report metrics.
    """

    value_and_grad: Callable[[Params, Batch, Mode], tuple[tuple[Array, Tree], Params]]
    _: KW_ONLY
    has_aux: bool = False


@dataclass(frozen=True)
class Outside(Model):
    """A `Stateful`, or a function that gives a loss and its gradient."""

    def backpropagate(self, params: Params, batch: Batch, mode: Mode) -> tuple[Outcome, Params]:
        call = jax.jit(lambda *arguments: self._call(*arguments))  # traced once, to run and to read
        loss, state, aux, grads = call(params, mode, batch)
        jaxpr = call.trace(params, mode, batch).jaxpr
        readings = read_means(jaxpr, jax.tree.leaves(batch))
        of_loss, _, of_aux, _ = refill((loss, state, aux, grads), readings)
        weight, metrics = self._metrics(aux, of_aux, batch)
        weight = self._weight_in(of_loss) if weight is None else weight
        count = 1 if batch is None else count_examples("batch", batch)
        tally = Tally.of(loss, count if weight is None else weight, metrics)
        return Outcome(loss, state, tally, weight), grads

    def states_weight(self, params: Params, batch: Batch, mode: Mode) -> bool:
        return not self.metrics and "weight" in _by_name(self._call(params, mode, batch)[2])

    def _call(self, params: Params, mode: Mode, batch: Batch) -> tuple[Array, Tree, Tree, Params]:
        """The loss, the next state, `aux` and the gradient."""
        if isinstance(self.objective, Stateful):
            aside = "(next_state, aux)" if self.objective.has_aux else "next_state"
            form = f"((loss, {aside}), grads), as jax.value_and_grad(f, has_aux=True) gives"
            aside, grads = _pair(self.objective.value_and_grad(params, batch, mode), form)
            loss, state = _pair(aside, form)
            state, aux = _pair(state, form) if self.objective.has_aux else (state, None)
            if mode.train and (problem := mismatch("state", state, mode.state)):
                raise ValueError(
                    f"the objective changed the form of its state: {problem}; pass the first state "
                    "as descent.init(params, key, state=...), and metrics with has_aux=True"
                )
        else:
            form = "(loss, grads) or ((loss, aux), grads), as jax.value_and_grad(f) gives"
            (loss, grads), state = _pair(self.objective(params, batch), form), mode.state
            loss, aux = _pair(loss, form) if isinstance(loss, tuple | list) else (loss, None)
        if problem := mismatch("loss", loss, 0.0) or mismatch("grads", grads, params):
            raise ValueError(f"the objective must return {form}: {problem}")
        return widen(loss), state, aux, grads

    def _weight_in(self, reading: Reading) -> Array | None:
        found = reading.weight if self.reads_weights else None
        return None if found is None else widen(found)

    def _metrics(self, aux: Tree, readings: Tree, batch: Batch) -> tuple[Array | None, Any]:
        """The loss's weight if `aux` states it, and each metric's sum with its weight.

        `aux` holds the model's own metrics, or else the outputs for those that `fit` got.
        """
        if self.metrics:
            return self._of_outputs(aux, readings, batch)
        count = 1 if batch is None else count_examples("batch", batch)
        values = _by_name(aux)
        own = jax.tree.leaves(readings, is_leaf=lambda node: isinstance(node, Reading))
        for name, value in values.items():
            require_metric_name(name)
            if jnp.ndim(value) and len(value) != count:
                raise ValueError(
                    f"the objective's aux has {name!r} of shape {value.shape}, expected a "
                    f"number or one for each of {count} examples; state needs jaxnet.Stateful"
                )
        stated, metrics = values.get("weight"), {}
        for (name, value), reading in zip(values.items(), own, strict=True):
            weights = self._weight_in(reading) if stated is None and not value.ndim else stated
            weights = widen(jnp.asarray(count) if weights is None else weights)
            metrics[name] = _weighted_sum(widen(value), weights), weights.sum()
        return metrics.pop("weight", (None, None))[1], metrics

    def _of_outputs(self, y: Tree, readings: Tree, batch: Batch) -> tuple[Array | None, Any]:
        if y is None or isinstance(y, Mapping) or not isinstance(batch, tuple | list):
            raise TypeError(
                "metrics need an outside model's outputs: give batches of (x, target), and "
                "return (loss, y) under has_aux=True. Or return (loss, {name: value}) instead."
            )
        weights = widen(weights_or_ones(batch[2] if len(batch) == 3 else None, batch[0]))
        y, target, weights = as_rows(y, batch[1], weights)
        is_single = is_array(y) and (y.ndim == 1 or y.shape[-1] == 1)
        if (
            is_single
            and not readings.is_probability
            and any(f is accuracy for _, f in self.metrics)
        ):
            raise ValueError(
                "accuracy got a single output from an outside model, and cannot tell a logit from "
                "a probability; use partial(jaxnet.accuracy, threshold=0) for a logit, or 0.5"
            )
        values = measured(self.metrics, y, target)
        sums = {name: (_weighted_sum(a, weights), weights.sum()) for name, a in values.items()}
        return None if self.reads_weights else weights.sum(), sums


def _by_name(aux: Tree) -> dict[str, Array]:
    leaves = jax.tree.leaves_with_path(aux)
    return {keystr(path, simple=True, separator="/") or "aux": leaf for path, leaf in leaves}


def _weighted_sum(values: Array, weights: Array) -> Array:
    """Σ w·value. Axes that only the values have are averaged, and only the weights, summed."""
    shared = min(values.ndim, weights.ndim)
    if not shared and values.ndim:  # so that a count of right answers stays a whole number
        return values.sum() * (weights / values.size)
    values, weights = (
        values.mean(tuple(range(shared, values.ndim))),
        weights.sum(tuple(range(shared, weights.ndim))),
    )
    return jnp.where(weights > 0, weights * values, 0).sum()


def _pair(result: Any, form: str) -> tuple[Any, Any]:
    if not isinstance(result, tuple | list) or len(result) != 2:
        raise TypeError(f"the objective returned no pair, expected {form}")
    return result[0], result[1]
