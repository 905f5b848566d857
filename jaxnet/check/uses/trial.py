"""What a use has to work with, and what it reports."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from jaxnet.check.access.adapters import Arrays, are_equal, is_tensor
from jaxnet.check.access.compiled import settings
from jaxnet.check.access.sessions import Caller, Habit, rolled
from jaxnet.check.access.site import Site
from jaxnet.check.access.sizes import times
from jaxnet.check.attempts import note, undoing
from jaxnet.check.programs.running import afresh
from jaxnet.check.signatures import label_of
from jaxnet.check.undo import ignore_warnings
from jaxnet.check.verdicts import values

NAMED = 3
"""A hint names this many leaves, and counts the rest."""


class Seen(NamedTuple):
    """The gradients that a use got.

    Attributes:
        how: The use, in words that follow “it gives another gradient”.
        gradients: What it got.
        expected: What it should have got, unless that is the plain gradient.
        ignored: The leaves that it says nothing about.
    """

    how: str
    gradients: Arrays
    expected: Arrays | None = None
    ignored: Collection[int] = ()


class Changed(NamedTuple):
    """An array that is not what it should be, and a sentence about it."""

    name: str
    words: str


class Writes(NamedTuple):
    """What one plain call gave, and wrote over. An input comes with the pass that did it."""

    gradients: Arrays
    inputs: list[tuple[str, str]]
    outputs: bool
    cotangents: bool


@dataclass(frozen=True, eq=False)
class Trial:
    """A rule at one point and under one cotangent. Arrays are as the user's code takes them.

    Attributes:
        site: The point, as the user runs it.
        caller: How a program calls the function.
        habits: What its code is able to do.
        dy: The cotangent.
        first: What the very first call gave for it.
    """

    site: Site
    caller: Caller
    habits: Habit
    dy: Arrays
    first: Arrays

    @contextmanager
    def session(self) -> Iterator[Any]:
        """A `Session` at the point. Uses that need autograd call more methods of PyTorch's."""
        floats = self.site.compiled.tree(self.site.arguments())
        with undoing() as undo, settings(wide=False), afresh():
            ignore_warnings(undo)  # the user did not ask for these calls
            with self.caller.session(floats, self.site.fixed) as opened:
                yield opened

    def gradient(self, dy: Arrays) -> Arrays:
        """What one fresh forward pass and its backward pass give."""
        rule = self.site.compiled.rule
        assert rule
        return list(rule(self.site.arguments(), self.site.fixed, dy))

    @property
    def plain(self) -> Arrays:
        """The gradient that every use must give."""
        return self.writes.gradients if Habit.MEMORY in self.habits else self._unwatched

    @cached_property
    def _unwatched(self) -> Arrays:
        return self.gradient(self.dy)

    @cached_property
    def other_point(self) -> Arrays:
        """One with each entry in another place and nearer to 0, which most domains allow."""
        site, on = self.site, self.site.on
        return [rolled(x) for x in site.arguments(times(on, site.x, 0.75))]

    @cached_property
    def writes(self) -> Writes:
        with self.session() as session:
            once = session.forward()
            inputs = [given.array for given in once.inputs]
            early = [not (a.value is None or are_equal(a.array, a.value)) for a in once.inputs]
            watched = inputs, once.outputs, (dy := once.own(self.dy))
            before = list(map(copies, watched))
            once.send(dy)
            gradients = session.gradients()
            late, outputs, cotangents = (
                [not are_equal(*pair) for pair in zip(now, then, strict=True)]
                for now, then in zip(watched, before, strict=True)
            )
        names = []
        for given, by_forward, by_backward in zip(once.inputs, early, late, strict=True):
            if by_forward and not given.array.requires_grad:  # as running statistics are
                note(f"The forward pass changes {given.name}, which was taken for its state")
            elif by_forward or by_backward:
                names.append((given.name, "forward" if by_forward else "backward"))
        return Writes(gradients, names, any(outputs), any(cotangents))

    @property
    def unseen(self) -> set[int]:
        return set(self.caller.unseen)

    def has_values(self, outputs: Arrays) -> bool:
        """Whether outputs are the function's values at the point, but for rounding.

        It may call the function, and so must not be asked inside a session.
        """
        site, layout = self.site, self.site.compiled.outputs
        if [tuple(y.shape) for y in outputs] != [leaf.shape for leaf in layout.leaves]:
            return False
        y = layout.reals(site.on, [y.detach() if is_tensor(y) else y for y in outputs])
        return not values.difference(site, y, "differs")

    def names(self, leaves: Collection[int]) -> str:
        """Some leaves, in words."""
        compiled = self.site.compiled
        paths = [compiled.inputs.leaves[number].path for number in sorted(leaves)]
        names = [label_of(compiled.subject.names, path) for path in paths]
        return ", ".join(names[:NAMED]) + f" and {len(names) - NAMED} more" * (len(names) > NAMED)


def copies(arrays: Arrays) -> Arrays:
    """Copies that are outside any graph."""
    return [a.detach().clone() if is_tensor(a) else np.array(a) for a in arrays]


def scaled(arrays: Arrays, factor: float) -> Arrays:
    return [array * factor for array in arrays]
