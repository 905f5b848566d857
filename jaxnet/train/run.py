"""Where training stands, and how it got there."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxnet.core.columns import Columns
from jaxnet.core.layer import Mode, Params
from jaxnet.core.trees import Tree
from jaxnet.train.optimizers import evaluation_params
from jaxnet.train.plot import plot_curves


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Run:
    """Everything needed to carry on training, as one pytree.

    Attributes:
        params: The parameters.
        opt_state: The optimiser's state.
        state: The network's state, such as batch norm's running statistics.
        key: The run's seed. Shuffles and dropout masks derive from it and the two counters.
        epoch: How many epochs are finished.
        step: How many updates are made.
        columns: The names in the data frames that it was trained on, which later ones must have.
    """

    params: Params
    opt_state: Tree
    state: Tree
    key: Array
    epoch: Array
    step: Array
    columns: Columns = field(default=(), metadata={"static": True})

    @property
    def eval_params(self) -> Params:
        """The parameters that `predict`, `evaluate` and validation use.

        They are `params`, unless the optimiser trains at one point and means another to be used,
        as schedule-free optimisers, `lookahead` and `sam` do.
        """
        return evaluation_params(self.opt_state, self.params)

    def mode(self, train: bool = False) -> Mode:
        """The `Mode` with this run's key and state."""
        return Mode(self.key, self.state, train)


def in_arrays(tree: Tree) -> Tree:
    """`tree` with a JAX array for each number that was set by hand, as a learning rate may be."""

    def array(leaf: Any) -> Any:
        is_ready = isinstance(leaf, jax.Array) and not getattr(leaf, "weak_type", False)
        return leaf if is_ready else jax.numpy.asarray(leaf, jax.numpy.result_type(leaf))

    return jax.tree.map(array, tree)


@dataclass(frozen=True)
class History:
    """One entry for each epoch of a `fit`.

    Attributes:
        loss: The mean over the examples of the objective at the step that used them.
        validation_loss: The objective on the validation data after the epoch, or None.
        metrics: The same for each metric, under names like `accuracy` and `validation_accuracy`.
    """

    loss: np.ndarray
    validation_loss: np.ndarray | None = None
    metrics: dict[str, np.ndarray] = field(default_factory=dict)

    @staticmethod
    def of(columns: Mapping[str, np.ndarray]) -> "History":
        """The history that has these `columns`."""
        metrics = dict(columns)
        return History(metrics.pop("loss"), metrics.pop("validation_loss", None), metrics)

    @property
    def columns(self) -> dict[str, np.ndarray]:
        """The losses and the metrics by name, ready for `pandas.DataFrame`."""
        losses = {"loss": self.loss, "validation_loss": self.validation_loss}
        return {name: a for name, a in losses.items() if a is not None} | self.metrics

    def plot(self) -> Any:
        """A matplotlib figure, with a panel for the loss and one for each metric."""
        return plot_curves(self.columns)


@dataclass(frozen=True)
class Progress:
    """How far a call of `fit` has come.

    Attributes:
        run: The run after the latest epoch.
        history: The history up to there.
        best: Under early stopping, the run after the best epoch.
    """

    run: Run
    history: History
    best: Run | None = None

    @property
    def result(self) -> Run:
        """The run that `fit` would return now."""
        return self.best or self.run
