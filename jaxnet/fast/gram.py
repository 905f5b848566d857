"""Several steps of plain SGD for two passes over the first layer's weights.

Over a block of examples X, the steps add Xᵀ·e to those weights w, where e has a row for each
example: −rate · dy once it has been used, and zeros until then. So at any step

    x·(w + Xᵀ·e) = x·w + (x·Xᵀ)·e,

and the steps can update the small e in place of w, given X·w and the Gram matrix X·Xᵀ. They are
the same steps, one after another, and only the rounding differs.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.tree_util import DictKey

from jaxnet.core import Layer, Mode, Params, is_builtin, snake_name
from jaxnet.network import Chain
from jaxnet.objective import Objective
from jaxnet.trees import Tree, is_array

LARGEST_BATCH = 12
"""Beyond this, a step does enough work for each pass over the weights."""

FEWEST_INPUTS, FEWEST_WEIGHTS = 512, 75_000
"""With fewer, e is not much smaller than w, or a pass over w costs little anyway."""


@dataclass(frozen=True)
class GramBlocks:
    """An objective rewritten to train e, in blocks of `steps` steps.

    Attributes:
        objective: It takes the parameters and batches that `open` gives.
        name: The first layer's.
        steps: How many steps make a block.
    """

    objective: Objective
    name: str
    steps: int

    def open(self, params: Params, x: Array) -> tuple[Params, Tree, Callable[[Params], Params]]:
        """For inputs `(steps, batch, ...)`: the parameters and inputs to use, and the way back."""
        w = params[self.name]["w"]
        rows = x.reshape(-1, len(w))
        inputs = rows @ w, rows @ rows.T, jnp.arange(len(rows))

        def with_w(params: Params, w: Array) -> Params:
            return {**params, self.name: {**params[self.name], "w": w}}

        return (
            with_w(params, jnp.zeros_like(inputs[0])),
            tuple(a.reshape(*x.shape[:2], -1) for a in inputs),
            lambda params: with_w(params, w + rows.T @ params[self.name]["w"]),
        )


def gram_blocks(
    objective: object, optimizer: Any, params: Params, opt_state: Tree, data: Tree, batch_size: int
) -> GramBlocks | None:
    """The rewriting, if it gives the same steps and is likely to be faster."""
    if type(objective) is not Objective or objective.l2 or type(objective.net) is not Chain:
        return None
    x, children = data[0], list(objective.net.children)
    flattens = bool(children) and _is(children[0][1], "flatten")
    if len(children) <= flattens or not _is(children[flattens][1], "dense"):
        return None
    name, steps = children[flattens][0], max(64 // batch_size, 10)
    w = dict(jax.tree.leaves_with_path(params)).get((DictKey(name), DictKey("w")), jnp.zeros(0))
    suits = (
        batch_size <= LARGEST_BATCH
        and is_array(x)
        and (flattens or x.ndim == 2)
        and len(x) >= steps * batch_size
        and w.size >= FEWEST_WEIGHTS
        and len(w) >= FEWEST_INPUTS
        and x.dtype == w.dtype in ("float32", "float64")
        and jax.sharding.get_abstract_mesh().empty
        and _only_scales(optimizer, params, opt_state)
    )
    if not suits:
        return None
    net = objective.net.with_children([(name, _Deferred()), *children[flattens + 1 :]])
    return GramBlocks(replace(objective, net=net), name, steps)


@dataclass(frozen=True)
class _Deferred(Layer):
    """A `Dense` whose "w" is e. Its input is x·w, x·Xᵀ and which rows of X the batch is."""

    def forward(self, params: Params, x: Tree, mode: Mode) -> tuple[Array, Tree]:
        start, gram, _ = x
        return start + gram @ params["w"] + params.get("b", 0), x

    def backward(self, params: Params, saved: Tree, dy: Array) -> tuple[Params, Tree]:
        de = lax.dynamic_update_slice_in_dim(jnp.zeros_like(params["w"]), dy, saved[2][0, 0], 0)
        dparams = {"w": de, "b": dy.sum(0)}
        return {name: dparams[name] for name in params}, saved  # nothing reads a first layer's dx


def _is(layer: Layer, kind: str) -> bool:
    return is_builtin(layer) and snake_name(layer) == kind


@dataclass(frozen=True, eq=False)
class _Symbol:
    """A gradient with no shape and no values, which can only be multiplied by a number."""

    dtype: Any

    __array_ufunc__ = None  # or NumPy would multiply it entry by entry

    def __rmul__(self, factor: Any) -> "_Symbol":
        if not jnp.isscalar(factor):
            raise TypeError("the factor is not one number")
        return self

    __mul__ = __rmul__


def _only_scales(optimizer: Any, params: Params, opt_state: Tree) -> bool:
    """Whether each update is its own gradient times a number that depends on the state alone."""
    grads = jax.tree.map(lambda leaf: _Symbol(leaf.dtype), params)

    def update(opt_state: Tree) -> Tree:
        updates, opt_state = optimizer.update(grads, opt_state, jax.tree.map(_opaque, params))
        if updates != grads:
            raise TypeError("an update is not a multiple of its gradient")
        return opt_state  # which JAX refuses if it holds a symbol

    try:
        return not any(leaf.shape for leaf in jax.tree.leaves(jax.eval_shape(update, opt_state)))
    except Exception:  # it tried something else with a gradient or a parameter
        return False


def _opaque(_: Array) -> object:
    return object()
