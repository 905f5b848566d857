"""The ways in which `fit` ends before its time."""

from jaxnet.core.validate import printable
from jaxnet.train.run import History, Run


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

    def __str__(self) -> str:
        return printable(super().__str__())  # it may quote names from a stranger's file
