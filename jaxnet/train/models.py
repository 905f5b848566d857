"""What training needs of an objective, and how an `Objective` gives it."""

import operator
from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from jaxnet.core.layer import Mode, Params
from jaxnet.core.trace import learning_obstacle
from jaxnet.core.trees import Tree, cast_like
from jaxnet.core.validate import require_rows
from jaxnet.objective import Batch, Objective, require_batch, total_weight
from jaxnet.train.metrics import Metrics, Tally, accuracy, measured


class Outcome(NamedTuple):
    """What a model makes of one batch, apart from the gradient. A plain mean has no `weight`."""

    loss: Array
    state: Tree
    tally: Tally
    weight: Array | None


@dataclass(frozen=True)
class Model:
    """An objective with its metrics. The defaults suit one whose inside is unknown.

    Attributes:
        reads_weights: Whether a batch's Σw is looked for in the program, as stored runs have had it
            since version 3.
    """

    objective: Any
    metrics: Metrics
    reads_weights: bool = True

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

    def weight(self, params: Params, batch: Batch, mode: Mode) -> Array | None:
        """The Σw by which the loss of a batch is divided, if it is a weighted mean."""
        return self.backpropagate(params, batch, mode)[0].weight

    def states_weight(self, params: Params, batch: Batch, mode: Mode) -> bool:
        """Whether the model itself says how much each batch counts in a mean over several."""
        return True

    def rescaled(self, factor: Array, params: Params, loss: Any, grads: Params) -> Any:
        """The loss and the gradient, if the examples counted `factor` times as much."""
        return factor * loss, cast_like(optax.tree.scale(factor, grads), grads)

    def is_weightless(self, data: Batch) -> bool:
        """Whether the weights in `data` can be seen to be all 0."""
        return False

    def obstacle(self, params: Params, batch: Batch, mode: Mode) -> str | None:
        """Why the model cannot learn from a batch of this shape, if it cannot."""
        return None

    def gram_blocks(self, optimizer: Any, params: Params, data: Batch, size: int) -> Any:
        """A model and a plan that take the same SGD steps faster, if there are such."""

    def trace(self, params: Params, batch: Batch, mode: Mode) -> OrderedDict[str, Any]:
        """A `LayerTrace` for each layer that can be seen, by name and in order."""
        return OrderedDict()


@dataclass(frozen=True)
class Network(Model):
    """An `Objective`."""

    objective: Objective

    by_hand, allows_nan = True, False

    def backpropagate(self, params: Params, batch: Batch, mode: Mode) -> tuple[Outcome, Params]:
        measure = [self._measure] if self.metrics else []  # a subclass may take no measure
        (loss, state, *sums), grads = self.objective.backpropagate(params, batch, mode, *measure)
        tally = self._tally(loss, dict(*sums), batch)
        return Outcome(loss, state, tally, self.weight(params, batch, mode)), grads

    def tally(self, params: Params, batch: Batch, mode: Mode) -> Tally:
        loss, sums = self.objective.value(params, batch, mode, self._measure)
        return self._tally(loss, sums, batch)

    def init_state(self, params: Params) -> Tree:
        return self.objective.net.init_state(params)

    def inputs(self, name: str, data: Batch) -> Tree:
        require_batch(name, data)
        return (data[0],)

    def output(self, params: Params, batch: Batch, mode: Mode) -> Tree:
        return require_rows(batch[0], self.objective.net(params, batch[0], mode))

    def check_targets(self, y: Tree, data: Batch, whole: bool) -> None:
        self.objective.check_targets(y, *data[1:], whole=whole)

    def weight(self, params: Params, batch: Batch, mode: Mode) -> Array | None:
        return jnp.asarray(total_weight(batch)) if len(batch) == 3 else None

    def rescaled(self, factor: Array, params: Params, loss: Any, grads: Params) -> Any:
        loss, grads = super().rescaled(factor, params, loss, grads)
        if not self.objective.l2 and type(self.objective) is Objective:
            return loss, grads
        penalty = self.objective.penalty(params), self.objective.penalty_grad(params)
        rest = super().rescaled(1 - factor, params, *penalty)  # the penalty keeps its size
        return loss + rest[0], jax.tree.map(operator.add, grads, rest[1])

    def is_weightless(self, data: Batch) -> bool:
        return len(data) == 3 and not np.any(data[2])

    def obstacle(self, params: Params, batch: Batch, mode: Mode) -> str | None:
        return learning_obstacle(self.objective.net, params, batch[0], mode)

    def gram_blocks(self, optimizer: Any, params: Params, data: Batch, size: int) -> Any:
        found = self.objective.gram_blocks(optimizer, params, data, size)
        return found and (replace(self, objective=found[0]), found[1])

    def trace(self, params: Params, batch: Batch, mode: Mode) -> OrderedDict[str, Any]:
        return self.objective.trace(params, batch, mode)

    def _tally(self, loss: Array, sums: Mapping[str, Array], batch: Batch) -> Tally:
        weight = total_weight(batch)
        return Tally.of(loss, weight, {name: (total, weight) for name, total in sums.items()})

    def _measure(self, y: Tree, target: Tree) -> OrderedDict[str, Array]:
        on_logits = partial(accuracy, threshold=0)
        takes_logits = self.objective.loss.takes == "scores"
        metrics = [(n, on_logits if f is accuracy and takes_logits else f) for n, f in self.metrics]
        return measured(tuple(metrics), y, target)
