"""A bare `forward` and `backward(dy, *args)`, on arrays or on tensors."""

from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import cached_property
from itertools import zip_longest
from typing import Any

import jax
import numpy as np

from jaxnet.check.access import tensors
from jaxnet.check.access.adapters import Arrays, is_float, is_tensor
from jaxnet.check.access.compiled import Function, Subject, Task
from jaxnet.check.access.pullbacks import as_called, as_reference
from jaxnet.check.access.sessions import Caller, Habit, Input, Pass
from jaxnet.check.signatures import label_of, parameter_names, source_of
from jaxnet.core.trees import Tree, combine, gradients_for, partition, refill

HABITS = Habit.STATE | Habit.MEMORY | Habit.TENSORS
"""A pair has nowhere to save values but in state that all calls share, so it is not held to more
than one backward pass straight after its forward pass."""


def of_pair(
    forward: Callable[..., Tree],
    backward: Callable[..., Tree],
    args: tuple[Tree, ...],
    reference: Callable[..., Tree] | None,
) -> Task:
    """What there is to check of a pair."""
    guard: Callable[[], AbstractContextManager[Any]] = nullcontext
    if tensors.has_tensors(args):
        from jaxnet.check.pytorch.pairs import guard_for

        guard = guard_for([forward, backward, reference], args)
    floats, others = partition(tensors.detached(args), is_float)
    pair = _Pair(forward, backward, floats, others, parameter_names(forward, len(args)))

    def on_floats(f: Callable[..., Tree]) -> Function:
        def function(floats: Tree, _: Tree) -> Tree:
            args = combine(pair.private(floats), tensors.private(others))
            with guard():
                return pair.copied(f(*args))

        return function

    @contextmanager
    def session(floats: Tree, _: Tree) -> Iterator[_Session]:
        with guard():
            yield _Session(pair, floats)

    def pullback(floats: Tree, _: Tree, cotangents: Arrays) -> Arrays:
        with session(floats, None) as opened:
            opened.forward().backward(cotangents)
            return opened.gradients()

    called = as_called(forward, on_floats(forward), floats)
    trusted = reference and as_reference(reference, on_floats(reference), called)
    task = Task(Subject(called.function, called.rule(pullback), trusted), called.floats, None)
    return task.but(names=pair.names, caller=Caller(session, HABITS), source=source_of(backward))


@dataclass(frozen=True, eq=False)
class _Pair:
    forward: Callable[..., Tree]
    backward: Callable[..., Tree]
    like: Tree
    others: Tree
    names: list[str]

    def copied(self, tree: Tree, like: Tree = None) -> Tree:
        return tensors.copied(tree, like) if self._has_tensors else tree

    @cached_property
    def _has_tensors(self) -> bool:
        return tensors.has_tensors(self.like)

    def private(self, floats: Tree) -> Tree:
        """Arguments that are laid out like the user's, and may be changed in place."""
        return self.copied(jax.tree.map(_in_order_of, floats, self.like), self.like)

    def gradients(self, dy: Tree, floats: Tree, others: Tree) -> Arrays:
        args = combine(floats, others)
        given = self.copied(self.backward(dy, *args))
        is_bare = not isinstance(given, tuple | list) or (len(args) == 1 and len(given) != 1)
        given = (given,) if is_bare else tuple(given)
        for i, (part, gradient) in enumerate(zip_longest(floats, given[: len(args)])):
            if gradient is None and jax.tree.leaves(part):
                raise ValueError(
                    f"backward gave no gradient for argument {i}, which holds floats, expected "
                    "one; close over a setting that has none"
                )
        given += (None,) * (len(args) - len(given))
        return list(map(_turned, gradients_for("backward", given, args, is_float)))


@dataclass(frozen=True, eq=False)
class _Session:
    """One forward pass and one backward pass."""

    pair: _Pair
    floats: Tree
    _found: Arrays = field(default_factory=list)

    def forward(self, frozen: Collection[int] = (), unused: Collection[int] = ()) -> Pass:
        pair, floats = self.pair, self.pair.private(self.floats)
        others = tensors.private(pair.others)  # both passes get the same, as in a program
        args = combine(pair.private(self.floats), others)
        y = partition(tensors.with_tuples(pair.forward(*args)), is_float)[0]

        def own(cotangents: Arrays) -> Arrays:
            return jax.tree.leaves(pair.copied(refill(y, map(_turned, cotangents)), y))

        def send(cotangents: Arrays) -> None:
            self._found.extend(pair.gradients(refill(y, cotangents), floats, others))

        paths = jax.tree.leaves_with_path(floats)
        inputs = [Input(label_of(pair.names, path), array, None) for path, array in paths]
        return Pass(jax.tree.leaves(y), own, send, inputs)

    def gradients(self) -> Arrays:
        return self._found


def _in_order_of(array: Any, like: Any) -> Any:
    if not (isinstance(array, np.ndarray) and isinstance(like, np.ndarray)):
        return array
    copy = np.empty_like(like, array.dtype)
    copy[...] = array
    return copy


def _turned(array: Any) -> Any:
    """A private copy, with complex numbers in the convention of the code that gets it."""
    return array.conj().clone() if is_tensor(array) else array + 0
