"""A small site as vectors on the host, where ladders can afford to measure single entries."""

from dataclasses import dataclass, replace
from functools import cached_property

import jax
import numpy as np

from jaxnet.check.access.adapters import NUMPY
from jaxnet.check.access.compiled import Compiled, Program
from jaxnet.check.access.layout import SAMPLE, Leaf, Vector
from jaxnet.check.access.site import Site, away_from_zero
from jaxnet.check.attempts import optional, users_code
from jaxnet.core.trees import Tree


@dataclass(frozen=True, eq=False)
class Point:
    """The scalar Φ(x) = cotangent · f(x) near one point, at one precision."""

    compiled: Compiled
    fixed: Tree
    x: Vector
    y: Vector
    cotangent: Vector
    eps: float
    runs_rule: bool = True

    def output(self, x: Vector) -> Vector:
        """f(x), or NaN where f refuses an `x` outside its domain."""
        with optional("values at some nearby points"):
            return self.value(self.compiled.function, x)
        return np.full_like(self.y, np.nan)

    def value(self, program: Program, x: Vector) -> Vector:
        """What `compiled.function` or `compiled.primal` gives."""
        result = program(self.compiled.inputs.unpack(x), self.fixed)
        with users_code():  # it may have returned anything
            return self.compiled.outputs.pack(jax.tree.leaves(result))

    def gradient(
        self, program: Program | None, x: Vector | None = None, cotangent: Vector | None = None
    ) -> Vector:
        """What a rule or autodiff gives. It is NaN if there is none, or if `x` is refused."""
        inputs, outputs = self.compiled.inputs, self.compiled.outputs

        def at(program: Program, x: Vector) -> Vector:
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
        return np.asarray(away_from_zero(NUMPY, rng.uniform(-1, 1, len(self.x))) * self.sizes)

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


def point_of(site: Site) -> Point:
    """A site on the host, with a cotangent of ones."""
    compiled = site.compiled
    x, y = compiled.inputs.vector(site.x), compiled.outputs.vector(site.y)
    return Point(compiled, site.fixed, x, y, np.ones(len(y)), site.eps, site.runs_rule)
