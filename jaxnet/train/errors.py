"""The ways in which `fit` ends before its time."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxnet.core.validate import printable
from jaxnet.train.run import History, Run

CAUSES = {
    "blow-up": "the loss blew up",
    "loss": "the loss is not finite",
    "gradient": "the loss is finite, but its gradient is not",
    "update": "the loss and its gradient are finite, but the optimiser's update is not",
    "state": "the loss and the parameters are finite, but the model's state is not",
}

ADVICE = {
    "blow-up": "Lower the learning rate, clip the gradient or scale the inputs",
    "update": "Look at the optimiser's rate, schedule and eps",
}

LISTED_EXAMPLES = 8
"""A message names at most so many."""


class Diagnosis(NamedTuple):
    """What `DivergenceError` knows of the step that failed, and an `account` of it in words."""

    cause: str
    step: int
    examples: np.ndarray
    place: str = ""
    account: str = ""


class DivergenceError(FloatingPointError):
    """The loss, the parameters or the state stopped being finite.

    Attributes:
        epoch: The epoch in which it happened, counted from 1.
        run: The run after the last finite epoch.
        history: The history up to there.
        best: Under early stopping, the best run so far.
        step: The update that failed, counted from 1 over the whole run. It and the rest are None
            if the epoch stayed finite when it was taken again.
        cause: `"blow-up"` for a loss that grew until it overflowed, or else what was first not
            finite: `"loss"`, `"gradient"`, `"update"` or `"state"`.
        examples: The rows of the examples that fail on their own, or else of the whole batch. In
            a stream they are counted from the start of the epoch.
        place: The layer and the line at which the NaN was born, or the leaf that it is in.
    """

    def __init__(
        self,
        run: Run,
        history: History,
        diagnosis: Diagnosis | None = None,
        best: Run | None = None,
    ) -> None:
        super().__init__(run, history, diagnosis, best)
        self.best = best
        self.run, self.history, self.epoch = run, history, int(run.epoch) + 1
        found: Sequence[Any] = diagnosis or [None] * len(Diagnosis._fields)
        self.cause, self.step, self.examples, self.place, self._account = found

    def __str__(self) -> str:
        kept = "This error's .run and .history hold the last finite epoch."
        if self.cause is None or self.examples is None:
            return (
                f"training diverged in epoch {self.epoch}: the loss or the parameters stopped "
                f"being finite, but not when the epoch was taken again step by step. {kept}"
            )
        rows = ", ".join(map(str, np.sort(self.examples)[:LISTED_EXAMPLES]))
        more = len(self.examples) - LISTED_EXAMPLES
        rows += f" and {more} more" if more > 0 else ""
        where = f"on example{'s' * (len(self.examples) > 1)} {rows}"
        born = "It is in" if self.cause in ("update", "state") else "It is born in"
        sentences = [
            f"training diverged in epoch {self.epoch}: at step {self.step}, {where}, "
            f"{CAUSES[self.cause]}",
            ": ".join(filter(None, [self.place and f"{born} {self.place}", self._account])),
            ADVICE.get(self.cause),
            kept,
        ]
        return printable(". ".join(filter(None, sentences)))


class Interrupted(KeyboardInterrupt):
    """Ctrl-C stopped `fit`.

    Attributes:
        run: The run after the last finished epoch.
        history: The history up to there.
        best: Under early stopping, the best run so far.
    """

    def __init__(self, run: Run, history: History, best: Run | None = None) -> None:
        super().__init__(run, history, best)
        self.run, self.history, self.best = run, history, best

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
        best: Under early stopping, the best run so far.
    """

    run: Run
    history: History
    best: Run | None


class CheckpointError(ValueError):
    """A file is damaged, foreign or too new, or does not belong to this tree or run."""

    def __str__(self) -> str:
        return printable(super().__str__())  # it may quote names from a stranger's file
