"""The point at which a check happens, as the user runs it and in the widest dtype to be had."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import jax
import numpy as np

from jaxnet.check.access.compiled import (
    DOUBLE,
    SINGLE,
    Compiled,
    Program,
    Subject,
    settings,
    widened,
)
from jaxnet.check.access.layout import Leaf, Vector, largest_finite
from jaxnet.check.attempts import Refusal, optional, skip, users_code
from jaxnet.check.programs import jaxprs, loops
from jaxnet.core.programs.primitives import Trait
from jaxnet.core.trees import Tree

SAMPLE = 4096
"""A median is taken over about this many entries."""

PROBE_STEP = 3e-7
"""A few roundings of float32, over which anything smooth is a straight line in float64."""


@dataclass(frozen=True, eq=False)
class Point:
    """The scalar Φ(x) = cotangent · f(x) near one point, at one precision."""

    compiled: Compiled
    fixed: Tree
    x: Vector
    y: Vector
    cotangent: Vector

    def output(self, x: Vector) -> Vector:
        """f(x), or NaN where f refuses an `x` outside its domain."""
        with optional("values at some nearby points"):
            return self.value(self.compiled.function, x)
        return np.full_like(self.y, np.nan)

    def value(self, program: Program, x: Vector) -> Vector:
        """What `compiled.function` or `compiled.primal` gives."""
        with settings(self.compiled.wide):
            result = program(self.compiled.inputs.unpack(x), self.fixed)
        with users_code():  # it may have returned anything
            return self.compiled.outputs.pack(jax.tree.leaves(result))

    def gradient(
        self, program: Program | None, x: Vector | None = None, cotangent: Vector | None = None
    ) -> Vector:
        """What a rule or autodiff gives. It is NaN if there is none, or if `x` is refused."""
        inputs, outputs = self.compiled.inputs, self.compiled.outputs

        def at(program: Program, x: Vector) -> Vector:
            with settings(self.compiled.wide):
                dy = outputs.unpack(self.cotangent if cotangent is None else cotangent, dual=True)
                gradients = program(inputs.unpack(x), self.fixed, dy)
            with users_code():  # it may have returned anything
                return inputs.pack(gradients, dual=True)

        if program and x is None:
            return at(program, self.x)
        if program and x is not None:
            with optional("gradients at some nearby points"):
                return at(program, x)
        return np.full(len(self.x), np.nan)

    def weighted(self, cotangent: Vector) -> "Point":
        """The same point under another cotangent."""
        return replace(self, cotangent=cotangent)

    def typical(self, leaf: Leaf) -> float:
        """The size of a usual entry of a leaf, which stands in where an entry is 0."""
        return self._typical[leaf.span.start]

    def nudge(self, rng: np.random.Generator) -> Vector:
        """A random direction that moves each entry by about its own size, up or down."""
        return np.asarray(away_from_zero(rng.uniform(-1, 1, len(self.x))) * self.sizes)

    @cached_property
    def sizes(self) -> Vector:
        """The scale on which each entry varies. An infinite entry cannot move, and gets 0."""
        sizes = np.where(np.isfinite(self.x), np.abs(self.x), 0)
        for leaf in self.compiled.inputs.leaves:
            sizes[leaf.span][self.x[leaf.span] == 0] = self.typical(leaf)
        return sizes

    @cached_property
    def unweighted(self) -> Vector:
        """Which outputs Φ ignores."""
        return np.asarray(self.cotangent == 0)

    @cached_property
    def rounding(self) -> Vector:
        """How far rounding each output once can move Φ."""
        gaps = self.compiled.outputs.spacing(np.nan_to_num(self.y, posinf=0, neginf=0))
        return gaps * np.abs(self.cotangent)

    @cached_property
    def _typical(self) -> dict[int, float]:
        typical = {}
        for leaf in self.compiled.inputs.leaves:
            sample = np.abs(self.x[leaf.span][:: 1 + len(self.x[leaf.span]) // SAMPLE])
            sample = sample[(sample > 0) & (sample < np.inf)]
            typical[leaf.span.start] = float(np.median(sample)) if len(sample) else 1.0
        return typical


def point_as_run(subject: Subject, args: Tree, fixed: Tree) -> Point:
    """The point in the user's own dtypes, with a cotangent of ones."""
    return point_in(subject.compiled(args, fixed), args, fixed)


def point_in(compiled: Compiled, args: Tree, fixed: Tree) -> Point:
    """The point for the given programs."""
    x = compiled.inputs.pack(jax.tree.leaves(args))
    point = Point(compiled, fixed, x, np.zeros(0), np.ones(compiled.outputs.size))
    return replace(point, y=point.value(compiled.function, x))


def widest_point(as_run: Point, args: Tree, with_rule: bool = True) -> Point:
    """The same point at the best precision at which it is still the same function.

    A way that also runs the rule is preferred. If there is no way, this is `as_run` itself.
    """
    found, refusals = [], []
    for traced_in, runs_in in _widenings(as_run.compiled):
        try:
            compiled = as_run.compiled.widened(traced_in, runs_in)
            traced = compiled.source.function.jaxpr is not None
            if runs_in == np.float64 if traced else traced_in == runs_in:
                wide = point_in(compiled, args, widened(as_run.fixed, runs_in))
                if _is_same_function(as_run, wide, retraced=traced_in is not None):
                    found.append(wide)
                    if not with_rule or compiled.rule:
                        return wide
        except Refusal as refusal:
            refusals.append(refusal)
    if refusals and not found:
        skip("a run in a wider dtype", refusals[0])
    return found[0] if found else as_run


def away_from_zero(uniform: Vector) -> Vector:
    """Numbers from (−1, 1), moved so that their size is at least ½."""
    return np.asarray((uniform + np.where(uniform < 0, -1, 1)) / 2)


def _widenings(compiled: Compiled) -> Iterator[tuple[Any, Any]]:
    """The dtypes to trace in and to run in, the best first. None keeps the user's own trace."""
    half, jaxpr = compiled.eps > SINGLE, compiled.function.jaxpr
    if compiled.eps == DOUBLE and not (compiled.subject.reference or loops.iterates(jaxpr)):
        return  # there is no precision to gain, and no loop to bound
    # A trace in half precision has rounded its constants, but another would draw other numbers.
    if half and not (jaxpr and jaxprs.holds(jaxpr, Trait.RANDOM)):
        yield np.float32, np.float64
    yield None, np.float64
    yield np.float64, np.float64
    if half:
        yield np.float32, np.float32


def _is_same_function(as_run: Point, wide: Point, retraced: bool) -> bool:
    """Code that ran anew must gain precision, and share half the digits of the user's output."""
    if as_run.compiled.subject.reference:  # its values are compared later, for a row of their own
        return True
    ours, theirs = as_run.compiled.outputs.leaves, wide.compiled.outputs.leaves
    if [(a.shape, a.span) for a in ours] != [(a.shape, a.span) for a in theirs]:
        return False
    if not retraced:
        return bool(np.isfinite(wide.y[np.isfinite(as_run.y)]).all())
    untouched = wide.compiled.function.jaxpr is None and wide.compiled.eps >= as_run.compiled.eps
    share = as_run.compiled.eps**0.5
    return not (untouched or rounds_inside(as_run, wide)) and all(
        np.allclose(as_run.y[a.span], wide.y[a.span], 0, share * largest_finite(wide.y[a.span]))
        for a in ours
    )


def rounds_inside(as_run: Point, wide: Point) -> bool:
    """Whether untraced code returns wide numbers that it has computed in a narrower dtype.

    Its output then stands still over a very small step, or else moves by fits and starts.
    """
    compiled, rng = wide.compiled, np.random.default_rng(0)
    if compiled.function.jaxpr is not None:
        return False

    def is_rough() -> bool:
        offset = max(PROBE_STEP, compiled.eps**0.6) * wide.nudge(rng)
        values = np.array(
            [wide.output(compiled.inputs.rounded(wide.x + k * offset)) for k in range(1, 5)], float
        )
        noise = np.divide(largest_finite(np.diff(values, 3, axis=0)[0]), largest_finite(wide.y))
        is_still = (values == values[0]).all() and np.array_equal(wide.y, as_run.y)
        return bool(is_still or noise > max(compiled.eps**0.55, SINGLE / 100))

    return is_rough() and is_rough()  # one step alone may cross a kink
