"""What training needs of an objective, whether it is jaxnet's own or comes from outside."""

from collections import OrderedDict
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, replace
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array
from jax.tree_util import keystr

from jaxnet.core.batches import count_rows
from jaxnet.core.layer import Layer, Mode, Params
from jaxnet.core.trace import learning_obstacle
from jaxnet.core.trees import Tree, is_array, mismatch, widen
from jaxnet.core.validate import count_examples, require_rows
from jaxnet.core.weights import as_rows, weights_or_ones
from jaxnet.objective import Batch, Objective, require_batch, total_weight
from jaxnet.train.metrics import (
    Metric,
    Metrics,
    Tally,
    accuracy,
    as_metrics,
    for_each_example,
    require_metric_name,
)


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


AnyObjective: TypeAlias = Objective | Stateful | Callable[[Params, Batch], Any]
"""An `Objective`, a `Stateful`, or any function `(params, batch) -> (loss, grads)`."""


class Outcome(NamedTuple):
    """What a model makes of one batch, apart from the gradient."""

    loss: Array
    state: Tree
    tally: Tally


@dataclass(frozen=True)
class Model:
    """An objective with its metrics. The defaults suit one whose inside is unknown."""

    objective: Any
    metrics: Metrics

    by_hand = False
    """Whether the gradient is known to come from the hand rules of jaxnet's layers."""

    allows_nan = True
    """Whether a NaN among the inputs may stand for a missing value."""

    def backpropagate(self, params: Params, batch: Batch, mode: Mode) -> tuple[Outcome, Params]:
        """The outcome and the gradient."""
        raise NotImplementedError

    def tally(self, params: Params, batch: Batch, mode: Mode) -> Tally:
        """The loss and the metrics. In compiled code, an unused gradient costs nothing."""
        return self.backpropagate(params, batch, mode)[0].tally

    def init_state(self, params: Params) -> Tree:
        """The state before any training."""

    def inputs(self, name: str, data: Batch) -> Tree:
        """The part of `data` that `check_targets` leaves out. It refuses data of another form."""
        return data

    def output(self, params: Params, batch: Batch, mode: Mode) -> Tree:
        """What `check_targets` needs the shape of."""

    def check_targets(self, y: Tree, data: Batch, whole: bool) -> None:
        """Raise a `ValueError` unless the targets and weights in `data` suit outputs like `y`."""

    def weight(self, data: Batch) -> Any:
        """How much `data` counts in a mean."""
        return count_examples("data", data)

    def obstacle(self, params: Params, batch: Batch, mode: Mode) -> str | None:
        """Why the model cannot learn from a batch of this shape, if it cannot."""
        return None

    def gram_blocks(self, optimizer: Any, params: Params, data: Batch, size: int) -> Any:
        """A model and a plan that take the same SGD steps faster, if there are such."""

    def trace(self, params: Params, batch: Batch, mode: Mode) -> OrderedDict[str, Any]:
        """A `LayerTrace` for each layer that can be seen, by name and in order."""
        return OrderedDict()


def as_model(objective: AnyObjective, metrics: Mapping[str, Metric] | None = None) -> Model:
    """`objective` as a `Model`. What cannot be one, such as a bare network, is refused."""
    if isinstance(objective, Objective):
        return Network(objective, as_metrics(metrics))
    if isinstance(objective, Layer) or not (callable(objective) or isinstance(objective, Stateful)):
        raise TypeError(
            f"objective is a {type(objective).__name__}, expected Objective(net, loss), a Stateful "
            "or a function (params, batch) -> (loss, grads)"
        )
    return Outside(objective, as_metrics(metrics))


@dataclass(frozen=True)
class Network(Model):
    """An `Objective`."""

    objective: Objective

    by_hand, allows_nan = True, False

    def backpropagate(self, params: Params, batch: Batch, mode: Mode) -> tuple[Outcome, Params]:
        measure = [self._measure] if self.metrics else []  # a subclass may take no measure
        (loss, state, *sums), grads = self.objective.backpropagate(params, batch, mode, *measure)
        return Outcome(loss, state, Tally.of(loss, dict(*sums), self.weight(batch))), grads

    def tally(self, params: Params, batch: Batch, mode: Mode) -> Tally:
        loss, sums = self.objective.value(params, batch, mode, self._measure)
        return Tally.of(loss, sums, self.weight(batch))

    def init_state(self, params: Params) -> Tree:
        return self.objective.net.init_state(params)

    def inputs(self, name: str, data: Batch) -> Tree:
        require_batch(name, data)
        return (data[0],)

    def output(self, params: Params, batch: Batch, mode: Mode) -> Tree:
        return require_rows(batch[0], self.objective.net(params, batch[0], mode))

    def check_targets(self, y: Tree, data: Batch, whole: bool) -> None:
        self.objective.check_targets(y, *data[1:], whole=whole)

    def weight(self, data: Batch) -> Any:
        return total_weight(data)

    def obstacle(self, params: Params, batch: Batch, mode: Mode) -> str | None:
        return learning_obstacle(self.objective.net, params, batch[0], mode)

    def gram_blocks(self, optimizer: Any, params: Params, data: Batch, size: int) -> Any:
        found = self.objective.gram_blocks(optimizer, params, data, size)
        return found and (replace(self, objective=found[0]), found[1])

    def trace(self, params: Params, batch: Batch, mode: Mode) -> OrderedDict[str, Any]:
        return self.objective.trace(params, batch, mode)

    def _measure(self, y: Tree, target: Tree) -> OrderedDict[str, Array]:
        on_logits = partial(accuracy, threshold=0)
        takes_logits = self.objective.loss.takes == "scores"
        metrics = [(n, on_logits if f is accuracy and takes_logits else f) for n, f in self.metrics]
        return _measured(tuple(metrics), y, target)


@dataclass(frozen=True)
class Outside(Model):
    """A `Stateful`, or a function that gives a loss and its gradient."""

    def backpropagate(self, params: Params, batch: Batch, mode: Mode) -> tuple[Outcome, Params]:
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
        loss = widen(loss)
        return Outcome(loss, state, self._tally(loss, aux, batch)), grads

    def _tally(self, loss: Array, aux: Tree, batch: Batch) -> Tally:
        """`aux` holds the model's own metrics, or else the outputs for those that `fit` got."""
        weights: Any = 1 if batch is None else count_examples("batch", batch)
        if self.metrics:
            if aux is None or isinstance(aux, Mapping) or not isinstance(batch, tuple | list):
                raise TypeError(
                    "metrics need an outside model's outputs: give batches of (x, target), and "
                    "return (loss, y) under has_aux=True. Or return (loss, {name: value}) instead."
                )
            weights = weights_or_ones(batch[2] if len(batch) == 3 else None, batch[0])
            y, target, weights = as_rows(aux, batch[1], weights)
            values = _measured(self.metrics, y, target)
        else:
            leaves = jax.tree.leaves_with_path(aux)
            values = OrderedDict(
                (keystr(p, simple=True, separator="/") or "aux", a) for p, a in leaves
            )
            for name, value in values.items():
                require_metric_name(name)
                if jnp.ndim(value) and len(value) != weights:
                    raise ValueError(
                        f"the objective's aux has {name!r} of shape {value.shape}, expected a "
                        f"number or one for each of {weights} examples; state needs jaxnet.Stateful"
                    )
            weights = values.pop("weight", weights)
        sums = {name: _weighted_sum(widen(a), widen(weights)) for name, a in values.items()}
        return Tally.of(loss, sums, widen(weights).sum())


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


def _measured(metrics: Metrics, y: Tree, target: Tree) -> OrderedDict[str, Array]:
    if (
        is_array(y)
        and is_array(target)
        and y.shape in ((*target.shape, 1), target.shape[:-1])
        and y.size == target.size
    ):
        target = target.reshape(y.shape)  # or y − target would broadcast to a square
    count = count_rows(y)
    return OrderedDict((name, for_each_example(name, f(y, target), count)) for name, f in metrics)


def _pair(result: Any, form: str) -> tuple[Any, Any]:
    if not isinstance(result, tuple | list) or len(result) != 2:
        raise TypeError(f"the objective returned no pair, expected {form}")
    return result[0], result[1]
