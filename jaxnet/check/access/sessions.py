"""Forward and backward passes as separate steps, which a use can put in any order."""

from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from enum import Flag, auto
from typing import NamedTuple, Protocol

import numpy as np

from jaxnet.check.access.adapters import Array, Arrays, adapter_of, is_dense, is_float, size_of
from jaxnet.core.trees import Tree


class Habit(Flag):
    """What the user's code is able to do, and so which uses can tell anything about it."""

    STATE = auto()  # it may remember earlier calls
    SAVING = auto()  # its forward pass saves values for a backward pass that comes later
    SUBSETS = auto()  # its rule learns which gradients are wanted, and which outputs are used
    MEMORY = auto()  # its arrays have strides, and can be written to
    TENSORS = auto()  # PyTorch allocates them
    AUTOGRAD = auto()  # and `torch.autograd` runs it
    SEARCHED = auto()  # a search asks, which has time for uses that are rare


class Input(NamedTuple):
    """An array that the function was handed.

    Attributes:
        name: What to call it.
        array: The array itself.
        value: What the forward pass must leave in it, or None if it may change it.
    """

    name: str
    array: Array
    value: Array | None


@dataclass(frozen=True, eq=False)
class Pass:
    """One forward pass.

    Attributes:
        outputs: Its float outputs themselves, not copies.
        own: Copies cotangents into the layout and the complex convention that the rule expects.
        send: Runs the backward pass on those very arrays. With `retain_graph`, it can run again.
        inputs: Its inputs, where they can be written to.
    """

    outputs: Arrays
    own: Callable[[Arrays], Arrays]
    send: Callable[..., None]
    inputs: Sequence[Input] = ()

    def backward(self, cotangents: Arrays, **options: bool) -> None:
        """Add this pass's gradients to its session's."""
        self.send(self.own(cotangents), **options)


class Session(Protocol):
    """Some passes at one point, whose gradients add up. Leaves and outputs go by their numbers.

    One with the habit `SAVING` also has `elsewhere(x)`, for a pass at another point.
    """

    def forward(self, frozen: Collection[int] = (), unused: Collection[int] = ()) -> Pass:
        """A pass that wants no gradient for the `frozen` leaves, nor uses the `unused` outputs."""

    def gradients(self) -> Arrays:
        """What the backward passes have given since the last call."""


class Caller(NamedTuple):
    """How a program calls a function.

    Attributes:
        session: Opens one for `(floats, fixed)`.
        habits: All that the code may be able to do. A trace can rule some out.
        first: The cotangents and the gradients of a first call that was made already.
        unseen: The leaves that get their gradient only by way of another's, and so lose it when
            that one is frozen, as the weights in a reversible network do.
        repeats: How often to repeat the same call. Most other uses would show a race too.
        is_guarded: Whether a program stands before the rule, and may spare it what it refuses.
    """

    session: Callable[[Tree, Tree], AbstractContextManager[Session]]
    habits: Habit
    first: tuple[Arrays, Arrays] | None = None
    unseen: Collection[int] = ()
    repeats: int = 1
    is_guarded: bool = False


def rolled(array: Array) -> Array:
    """Its entries in other places, so that it most likely stays in its function's domain.

    A symmetric matrix stays symmetric, an index within its range, and a sorted vector as it is.
    """
    xp = adapter_of(array).xp
    if not (array.ndim and is_dense(array) and size_of(array)):
        return array
    if array.ndim == 1 and bool(xp.all(array.real[1:] >= array.real[:-1])):
        return array
    axes = tuple(range(array.ndim)) if is_float(array) else (int(np.argmax(array.shape)),)
    return xp.roll(array, (1,) * len(axes), axis=axes)
