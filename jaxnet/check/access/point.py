"""The point at which a check happens."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxnet.check.access.compiled import Machine, Program, Subject, settings
from jaxnet.check.access.layout import Leaf, Vector
from jaxnet.core.trees import Tree, is_inexact


@dataclass(frozen=True, eq=False)
class Site:
    """The scalar Φ(x) = cotangent · f(x) near one point, at one precision."""

    machine: Machine
    fixed: Tree
    x: Vector
    y: Vector
    cotangent: Vector

    def output(self, x: Vector) -> Vector:
        """f(x), or NaN where f refuses an `x` outside its domain."""
        try:
            return self.machine.output(x, self.fixed)
        except Exception:
            return np.full_like(self.y, np.nan)

    def gradient(
        self, program: Program, x: Vector | None = None, cotangent: Vector | None = None
    ) -> Vector:
        """What the machine's `rule` or `autodiff` gives here, or at a point nearby."""
        cotangent = self.cotangent if cotangent is None else cotangent
        if x is None:
            return self.machine.gradient(program, self.x, self.fixed, cotangent)
        try:
            return self.machine.gradient(program, x, self.fixed, cotangent)
        except Exception:  # outside the domain
            return np.full(len(x), np.nan)

    def weighted(self, cotangent: Vector) -> "Site":
        """The same point under another cotangent."""
        return replace(self, cotangent=cotangent)

    def typical(self, leaf: Leaf) -> float:
        """The size of a usual entry of a leaf, which stands in where an entry is 0."""
        return self._typical[leaf.span.start]

    @cached_property
    def sizes(self) -> Vector:
        """The scale on which each entry varies. An infinite entry cannot move, and gets 0."""
        sizes = np.where(np.isfinite(self.x), np.abs(self.x), 0)
        for leaf in self.machine.inputs.leaves:
            sizes[leaf.span][self.x[leaf.span] == 0] = self.typical(leaf)
        return sizes

    @cached_property
    def unweighted(self) -> Vector:
        """Which outputs Φ ignores."""
        return np.asarray(self.cotangent == 0)

    @cached_property
    def rounding(self) -> Vector:
        """How far rounding each output once can move Φ."""
        gaps = self.machine.outputs.spacing(np.nan_to_num(self.y, posinf=0, neginf=0))
        return gaps * np.abs(self.cotangent)

    @cached_property
    def _typical(self) -> dict[int, float]:
        typical = {}
        for leaf in self.machine.inputs.leaves:
            sample = np.abs(self.x[leaf.span][:: 1 + len(self.x[leaf.span]) // 4096])
            sample = sample[(sample > 0) & (sample < np.inf)]
            typical[leaf.span.start] = float(np.median(sample)) if len(sample) else 1.0
        return typical


def own_site(subject: Subject, args: Tree, fixed: Tree) -> Site:
    """The point in the user's own precision, with a cotangent of ones."""
    return _site(subject.machine(args, fixed), args, fixed)


def wide_site(own: Site, args: Tree) -> Site | None:
    """The same point in float64, if that gains precision and is still the same function."""
    subject = own.machine.subject
    narrow = any(_wider(leaf.dtype) != leaf.dtype for leaf in own.machine.inputs.leaves)
    if not (narrow or subject.reference):
        return None
    try:
        with settings(wide=True):
            args, fixed = jax.tree.map(widened, (args, own.fixed))
        wide = _site(subject.machine(args, fixed, wide=True), args, fixed)
    except Exception:  # it allows only its own dtype
        return None
    if subject.reference:
        return wide
    untouched = wide.machine.value.jaxpr is None and np.array_equal(wide.y, own.y)
    return wide if same_output(own, wide) and not untouched else None


def same_output(own: Site, other: Site) -> bool:
    """Whether two sites' outputs share at least half the digits of the user's precision."""
    ours, theirs = own.machine.outputs.leaves, other.machine.outputs.leaves
    if [(a.shape, a.span) for a in ours] != [(a.shape, a.span) for a in theirs]:
        return False
    for leaf in ours:
        a, b = own.y[leaf.span], other.y[leaf.span]
        if not np.allclose(a, b, rtol=0, atol=own.machine.eps**0.5 * largest_finite(b)):
            return False
    return True


def largest_finite(values: Vector) -> float:
    """The size of the largest finite entry, or 0 if there is none."""
    return float(np.abs(values[np.isfinite(values)]).max(initial=0))


def _site(machine: Machine, args: Tree, fixed: Tree) -> Site:
    x = machine.inputs.pack(jax.tree.leaves(args))
    y = machine.output(x, fixed)
    return Site(machine, fixed, x, y, np.ones(len(y)))


def _wider(dtype: Any) -> Any:
    return np.dtype(np.complex128 if np.dtype(dtype).kind == "c" else np.float64)


def widened(leaf: Any) -> Any:
    """A float leaf in double precision. Call it where float64 is enabled."""
    if not is_inexact(leaf):
        return leaf
    array = np.asarray(leaf).astype(_wider(np.asarray(leaf).dtype))
    return jnp.asarray(array) if isinstance(leaf, jax.Array) else array
