"""Taking back what a check changes outside itself, wherever an exception or Ctrl-C lands.

A `with` block does not suffice, since Ctrl-C can come halfway through its `__enter__` or
`__exit__`. So the step that takes a change back is logged before the change is made, and is
harmless if it runs twice. What one rollback leaves undone, the rollback around it does.
"""

import contextlib
import traceback
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any


class UndoLog:
    """Steps that put things back, to be taken in reverse order."""

    def __init__(self) -> None:
        self._steps: list[Callable[[], object]] = []

    def __len__(self) -> int:
        return len(self._steps)

    def add(self, step: Callable[..., object], *args: Any) -> None:
        """Log `step(*args)`. It must set a state, so that taking it again changes nothing."""
        self._steps.append(partial(step, *args))

    def set(self, owner: Any, name: str, value: Any) -> None:
        """Set an attribute until the rollback."""
        self.add(setattr, owner, name, getattr(owner, name))
        setattr(owner, name, value)

    def roll_back(self, length: int = 0) -> None:
        """Take every step but the first `length`. One that is cut short gets a second try."""
        try:
            while len(self._steps) > length:
                self._steps[-1]()
                self._steps.pop()
        except BaseException:
            try:
                if len(self._steps) > length:
                    self._steps.pop()()
            finally:
                self.roll_back(length)
            raise


def ignore_warnings(undo: UndoLog, message: str = "") -> None:
    """Ignore the warnings that match a pattern until the rollback."""
    undo.set(warnings, "filters", list(warnings.filters))
    warnings.filterwarnings("ignore", message)


def close_stranded_blocks(error: BaseException) -> None:
    """Finish each `@contextmanager` that an exception hit on the way in or out.

    The traceback keeps its generator alive, which would otherwise restore an outdated state at
    some later time in the user's program.
    """
    for frame, _ in traceback.walk_tb(error.__traceback__):
        if frame.f_code.co_filename == contextlib.contextmanager.__code__.co_filename:
            with contextlib.suppress(RuntimeError):  # the frame is still running
                frame.clear()
