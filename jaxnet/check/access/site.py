"""The point at which a check happens, in the user's own arrays and on their device."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import jax
import numpy as np

from jaxnet.check.access.adapters import (
    FEW_ENTRIES,
    JAX,
    NUMPY,
    SMALL,
    TORCH,
    Adapter,
    Array,
    Arrays,
    adapter_of,
    size_of,
)
from jaxnet.check.access.compiled import Compiled, Program, Subject, settings
from jaxnet.check.access.layout import SAMPLE, Layout
from jaxnet.check.access.sizes import Size, count_of, count_zeros, size
from jaxnet.check.attempts import optional, users_code
from jaxnet.core.trees import Tree


@dataclass(frozen=True, eq=False)
class Site:
    """A function's float arguments and results, leaf by leaf, at one precision.

    The arrays are real: a complex one has a last axis of two, as in `Layout.reals`.

    Attributes:
        compiled: The programs.
        fixed: The arguments that are not differentiated.
        on: The adapter for these arrays. A small site may be on the host.
        x: The arguments.
        y: The results.
        eps: The precision that the function has here, which may be coarser than its dtypes'.
        runs_rule: Whether the rule can be run at this precision.
        is_whole: Whether the results were seen to be whole numbers wherever x lies.
    """

    compiled: Compiled
    fixed: Tree
    on: Adapter
    x: Arrays
    y: Arrays
    eps: float
    runs_rule: bool = True
    is_whole: bool = False

    @property
    def is_small(self) -> bool:
        return self.compiled.inputs.size + self.compiled.outputs.size <= SMALL

    def value(self, program: Program, x: Arrays | None = None) -> Arrays:
        """What `compiled.function` or `compiled.primal` gives, here or at another point."""
        return self.taken(self.compiled.outputs, program(self.arguments(x), self.fixed))

    def output(self, x: Arrays) -> Arrays:
        """f(x), or NaN where f refuses an `x` outside its domain."""
        with optional("values at some nearby points"):
            return self.value(self.compiled.function, x)
        return [self.on.compute(_unknown, y) for y in self.y]

    def gradient(self, program: Program | None, dy: Arrays, x: Arrays | None = None) -> Arrays:
        """What a rule or autodiff gives. It is NaN if there is none, or if `x` is refused."""

        def at(program: Program) -> Arrays:
            gradients = program(self.arguments(x), self.fixed, self.cotangents(dy))
            return self.taken(self.compiled.inputs, gradients, dual=True)

        if program and x is None:
            return at(program)
        if program:
            with optional("gradients at some nearby points"):
                return at(program)
        return [self.on.compute(_unknown, leaf) for leaf in self.x]

    def arguments(self, x: Arrays | None = None) -> Arrays:
        """A point as the user's code takes it."""
        return self.compiled.inputs.arrays(self.on, self.x if x is None else x)

    def cotangents(self, dy: Arrays) -> Arrays:
        """The same for a cotangent."""
        return self.compiled.outputs.arrays(self.on, dy, dual=True)

    def nudge(self, rng: np.random.Generator) -> Arrays:
        """A random direction that moves each entry by about its own size, up or down."""
        parts = zip(self.x, self.on.uniform(self.x, rng), self.typical, strict=True)
        return [self.on.compute(in_proportion, *part) for part in parts]

    def moved(self, direction: list[Array | None], step: float) -> Arrays:
        """x + step·direction, as nearly as the dtypes allow. None leaves a leaf where it is."""
        pairs = zip(self.x, direction, strict=True)
        return [x if d is None else self.on.compute(_moved, x, d, float(step)) for x, d in pairs]

    @cached_property
    def typical(self) -> list[float]:
        """The size of a usual entry of each leaf, which stands in where an entry is 0."""
        return [self.on.numbers(_typical, x)[0] if size_of(x) else 1.0 for x in self.x]

    @cached_property
    def height(self) -> Size:
        """The size of the results."""
        return size(self.on, self.y)

    @cached_property
    def has_zeros(self) -> bool:
        return any(count_zeros(self.on, x) for x in self.x)

    @cached_property
    def finite_outputs(self) -> int:
        return count_of(self.on, "isfinite", self.y)

    @cached_property
    def is_finite(self) -> bool:
        """Whether no argument and no result is infinite, as a masked logit is."""
        total = self.compiled.inputs.size + self.compiled.outputs.size
        return self.finite_outputs + count_of(self.on, "isfinite", self.x) == total

    def taken(self, layout: Layout, results: Tree, dual: bool = False) -> Arrays:
        """What the user's code gave, as real arrays."""
        with users_code(), settings(self.compiled.wide):  # it may have returned anything
            return layout.reals(self.on, jax.tree.leaves(results), dual=dual)


def site_as_run(subject: Subject, args: Tree, fixed: Tree) -> Site:
    """The site in the user's own dtypes."""
    return site_in(subject.compiled(args, fixed), args, fixed)


def site_in(compiled: Compiled, args: Tree, fixed: Tree, on: Adapter | None = None) -> Site:
    """The site for the given programs."""
    on = on or _adapter_for(compiled)
    with settings(compiled.wide):
        x = compiled.inputs.reals(on, jax.tree.leaves(args))
        x = compiled.inputs.rounded_arrays(on, x)
    site = Site(compiled, fixed, on, x, [], compiled.eps)
    return replace(site, y=site.value(compiled.function))


def in_proportion(on: Adapter, x: Array, uniform: Array, typical: Any) -> Array:
    """A direction that moves each entry by about its own size. An infinite one cannot move."""
    sizes = on.finite(on.working(x))
    return on.xp.where(x == 0, typical, sizes) * away_from_zero(on, uniform)


def away_from_zero(on: Adapter, uniform: Array) -> Array:
    """Numbers from (−1, 1), moved so that their size is at least ½."""
    return on.xp.copysign(on.xp.abs(uniform) / 2 + 0.5, uniform)


def _adapter_for(compiled: Compiled) -> Adapter:
    """The arrays' own, unless working on the host is faster."""
    inputs, outputs = compiled.inputs, compiled.outputs
    kinds = {adapter_of(leaf.like) for leaf in inputs.leaves + outputs.leaves}
    if inputs.size + outputs.size <= SMALL and (
        TORCH not in kinds or inputs.largest <= FEW_ENTRIES
    ):
        return NUMPY
    if compiled.function.jaxpr is not None or kinds == {JAX}:
        return JAX
    return TORCH if kinds == {TORCH} else NUMPY


def _moved(on: Adapter, x: Array, direction: Array, step: Any) -> Array:
    return on.cast(on.working(x) + step * direction, on.dtype(x))


def _unknown(on: Adapter, like: Array) -> Array:
    return on.xp.full_like(on.working(like), math.nan)


def _typical(on: Adapter, x: Array) -> tuple[Array]:
    """The geometric mean of the entries that have a size, or 1."""
    xp = on.xp
    sample = xp.abs(on.working(xp.reshape(x, (-1,))[:: 1 + size_of(x) // SAMPLE]))
    counts = (sample > 0) & (sample < math.inf)
    return (xp.exp(on.finite(xp.sum(on.finite(xp.log(sample))) / xp.count_nonzero(counts))),)
