"""JAX's two modes of differentiation, in the one form that the checker takes."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxnet.check.access.compiled import Subject
from jaxnet.check.access.layout import partition
from jaxnet.core.trees import Tree, mismatch, refill, widen

Function: TypeAlias = Callable[[Tree, Tree], Tree]
"""`(floats, fixed) -> output`."""

FORWARD_LIMIT = 20_000
"""The most input entries that forward mode takes, since it runs once for each."""


def reverse_mode(function: Function, reference: Function | None = None) -> Subject:
    """What `jax.vjp` gives."""

    def pullback(floats: Tree, fixed: Tree, cotangents: list[Any]) -> list[Any]:
        _, back = jax.vjp(lambda floats: _float_outputs(function, floats, fixed), floats)
        return jax.tree.leaves(back([jnp.asarray(c) for c in cotangents]))

    def primal(floats: Tree, fixed: Tree) -> Tree:
        return jax.vjp(lambda floats: _float_outputs(function, floats, fixed), floats)[0]

    return Subject(function, pullback, reference, primal)


def forward_mode(function: Function, reference: Function | None = None) -> Subject:
    """The same gradient, put together from one `jax.jvp` for each input entry."""

    def pullback(floats: Tree, fixed: Tree, cotangents: list[Any]) -> list[Any]:
        leaves, rebuild = jax.tree.leaves(floats), partial(refill, floats)
        if (size := sum(leaf.size for leaf in leaves)) > FORWARD_LIMIT:
            raise ValueError(
                f"forward mode got {size:,} input entries, expected at most {FORWARD_LIMIT:,}; "
                "use smaller inputs, or check_vjp"
            )

        def slopes(which: int, unit: complex) -> Array:
            def slope(entry: Array) -> Array:
                # A tangent other than 1 exposes a rule that is not linear in it.
                weight = jnp.where(entry % 2, 0.5, -2).astype(leaves[which].real.dtype)
                tangents = [jnp.zeros_like(leaf) for leaf in leaves]
                tangents[which] = (
                    tangents[which].ravel().at[entry].set(weight * unit).reshape(shape)
                )
                _, changes = jax.jvp(
                    lambda *leaves: _float_outputs(function, rebuild(leaves), fixed),
                    leaves,
                    tangents,
                )
                pairs = zip(cotangents, changes, strict=True)
                return jnp.asarray(sum((c * widen(d)).real.sum() for c, d in pairs) / weight)

            shape = leaves[which].shape
            return jnp.reshape(lax.map(slope, jnp.arange(leaves[which].size)), shape)

        return [
            slopes(i, 1) - 1j * slopes(i, 1j) if jnp.iscomplexobj(leaf) else slopes(i, 1)
            for i, leaf in enumerate(leaves)
        ]

    def primal(floats: Tree, fixed: Tree) -> Tree:
        return jax.jvp(lambda a: _float_outputs(function, a, fixed), [floats], [floats])[0]

    return Subject(function, pullback, reference, primal)


def gradients_for(name: str, gradients: Tree, floats: Tree) -> list[Any]:
    """The gradients of the float leaves, from a tree that may hold anything for the others."""
    given = dict(jax.tree.leaves_with_path(gradients))
    wanted = jax.tree.leaves_with_path(floats)
    if any(path not in given or np.shape(given[path]) != np.shape(a) for path, a in wanted):
        problem = mismatch(name, gradients, floats)
        raise ValueError(f"the gradient is not shaped like the parameters: {problem}")
    return [given[path] for path, _ in wanted]


def _float_outputs(function: Function, floats: Tree, fixed: Tree) -> list[Any]:
    return jax.tree.leaves(partition(function(floats, fixed))[0])
