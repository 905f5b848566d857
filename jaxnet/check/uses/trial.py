"""What a use has to work with, and what it reports."""

import warnings
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from jaxnet.check.access.adapters import Array, Arrays, adapter_of, is_tensor
from jaxnet.check.access.compiled import settings
from jaxnet.check.access.sessions import Caller, Habit
from jaxnet.check.access.site import Site
from jaxnet.check.access.sizes import count_of, distance
from jaxnet.check.programs.running import afresh
from jaxnet.check.signatures import label_of

NAMED = 3
"""A hint names this many leaves, and counts the rest."""


class Seen(NamedTuple):
    """The gradients that a use got.

    Attributes:
        how: The use, in words that follow “it is right, but not”.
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
    """What one plain call wrote over. An input comes with the pass that did it."""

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
        quiet = warnings.catch_warnings(action="ignore")  # the user did not ask for these calls
        with (
            quiet,
            settings(wide=False),
            afresh(),
            self.caller.session(floats, self.site.fixed) as opened,
        ):
            yield opened

    def gradient(self, dy: Arrays) -> Arrays:
        """What one fresh forward pass and its backward pass give."""
        rule = self.site.compiled.rule
        assert rule
        return list(rule(self.site.arguments(), self.site.fixed, dy))

    @cached_property
    def plain(self) -> Arrays:
        """The gradient that every use must give."""
        return self.gradient(self.dy)

    @cached_property
    def other_point(self) -> Arrays:
        """One at which each entry lies nearer to 0, which most domains allow."""
        site, on = self.site, self.site.on
        parts = zip(site.x, on.uniform(site.x, np.random.default_rng(0)), strict=True)
        return site.arguments([on.working(x) * (0.75 + u / 5) for x, u in parts])

    @cached_property
    def writes(self) -> Writes:
        with self.session() as session:
            once = session.forward()
            inputs = [given.array for given in once.inputs]
            early = [not (a.value is None or are_equal(a.array, a.value)) for a in once.inputs]
            watched = inputs, once.outputs, (dy := once.own(self.dy))
            before = list(map(copies, watched))
            once.send(dy)
            late, outputs, cotangents = (
                [not are_equal(*pair) for pair in zip(now, then, strict=True)]
                for now, then in zip(watched, before, strict=True)
            )
        found = zip(once.inputs, early, late, strict=True)
        names = [(a.name, "forward" if e else "backward") for a, e, b in found if e or b]
        return Writes(names, any(outputs), any(cotangents))

    @property
    def unseen(self) -> set[int]:
        return set(self.caller.unseen)

    def has_values(self, outputs: Arrays) -> bool:
        """Whether outputs share half their digits with the function's values at the point."""
        site, layout = self.site, self.site.compiled.outputs
        if [tuple(y.shape) for y in outputs] != [leaf.shape for leaf in layout.leaves]:
            return False
        y = layout.reals(site.on, [y.detach() if is_tensor(y) else y for y in outputs])
        is_finite = count_of(site.on, "isfinite", y) == site.finite_outputs
        return is_finite and distance(site.on, y, site.y).peak <= site.eps**0.5 * site.height.peak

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


def are_equal(first: Array, second: Array) -> bool:
    """Whether two arrays of one shape hold the same numbers, and NaN in the same places."""
    if is_tensor(first) and first.dtype == second.dtype and first.equal(second):
        return True
    xp = adapter_of(first).xp
    return bool(xp.all((first == second) | ((first != first) & (second != second))))
