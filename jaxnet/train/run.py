"""Where training stands, and how it got there."""

from dataclasses import dataclass

import jax
import numpy as np
from jax import Array

from jaxnet.core.layer import Params
from jaxnet.core.trees import Tree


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
    """

    params: Params
    opt_state: Tree
    state: Tree
    key: Array
    epoch: Array
    step: Array


@dataclass(frozen=True)
class History:
    """One entry for each epoch of a `fit`.

    Attributes:
        loss: The mean over the examples of the objective at the step that used them.
        validation_loss: The objective on the validation data after the epoch, or None.
    """

    loss: np.ndarray
    validation_loss: np.ndarray | None = None


class DivergenceError(FloatingPointError):
    """The loss or the parameters stopped being finite.

    Attributes:
        epoch: The epoch in which it happened, counted from 1.
        run: The run after the last finite epoch.
        history: The history up to there.
    """

    def __init__(self, run: Run, history: History) -> None:
        super().__init__(run, history)
        self.run, self.history, self.epoch = run, history, int(run.epoch) + 1

    def __str__(self) -> str:
        return (
            f"training diverged in epoch {self.epoch}: the loss or the parameters are no longer "
            "finite. Lower the learning rate or scale the inputs. This error's .run and .history "
            "hold the last finite epoch."
        )


class Interrupted(KeyboardInterrupt):
    """Ctrl-C stopped `fit`.

    Attributes:
        run: The run after the last finished epoch.
        history: The history up to there.
    """

    def __init__(self, run: Run, history: History) -> None:
        super().__init__(run, history)
        self.run, self.history = run, history

    def __str__(self) -> str:
        return (
            f"training stopped after epoch {int(self.run.epoch)}, which this exception's .run and "
            ".history hold. At a prompt or in a notebook, that is sys.last_value.run."
        )


class SaveError(OSError):
    """`fit` could not write its checkpoint. The previous one is whole.

    Attributes:
        run: The run that could not be saved.
        history: The history up to there.
    """

    run: Run
    history: History


class CheckpointError(ValueError):
    """A file is damaged, foreign or too new, or does not belong to this tree or run."""
