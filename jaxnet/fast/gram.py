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
import optax
from jax import Array, lax
from jax.tree_util import DictKey

from jaxnet.core.chain import Chain
from jaxnet.core.layer import Layer, Mode, Params, is_builtin, snake_name
from jaxnet.core.trees import Tree, is_array
from jaxnet.objective import Objective

LARGEST_BATCH = 12
"""Beyond this, a step does enough work for each pass over the weights."""

FEWEST_INPUTS, FEWEST_WEIGHTS = 512, 75_000
"""With fewer, e is not much smaller than w, or a pass over w costs little anyway."""


@dataclass(frozen=True)
class GramBlocks:
    """An objective and an optimiser, rewritten to train e in blocks of `steps` steps."""

    objective: Objective
    optimizer: Any
    name: str
    steps: int

    def take(self, step: Callable[..., Any], run: Any, block: tuple[Array, Tree]) -> Any:
        """Scan `step(run, batch)` over a block with the axes `(steps, batch, ...)`."""
        (x, target), w = block, run.params[self.name]["w"]
        rows = x.reshape(-1, len(w))
        start = rows @ w
        inputs = [
            a.reshape(*x.shape[:2], -1) for a in (start, rows @ rows.T, jnp.arange(len(rows)))
        ]
        run = replace(run, params=_with_w(run.params, self.name, jnp.zeros_like(start)))
        run, losses = lax.scan(step, run, (inputs, target))
        w += rows.T @ run.params[self.name]["w"]
        return replace(run, params=_with_w(run.params, self.name, w)), losses


def gram_blocks(
    objective: object, optimizer: Any, params: Params, data: Tree, batch_size: int
) -> GramBlocks | None:
    """The rewriting, if it gives the same steps and is likely to be faster."""
    if type(objective) is not Objective or objective.l2 or type(objective.net) is not Chain:
        return None
    x, children = data[0], objective.net.children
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
        and _is_plain_sgd(optimizer, params)
    )
    if not suits:
        return None
    net = objective.net.with_children([(name, _Deferred()), *children[flattens + 1 :]])
    return GramBlocks(replace(objective, net=net), _for_e(optimizer, name, w), name, steps)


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


def _for_e(optimizer: Any, name: str, w: Array) -> Any:
    """Plain SGD that moves e at w's rate. It still sees w's shape, on which that may depend."""

    def like_w(tree: Params) -> Params:
        return _with_w(tree, name, jnp.ones_like(w))

    def update(grads: Params, state: Tree, params: Params, value: Array, **_: Any) -> Any:
        updates, state = _update(optimizer, like_w(grads), like_w(params), value, state)
        return _with_w(updates, name, updates[name]["w"][0, 0] * grads[name]["w"]), state

    return optax.GradientTransformationExtraArgs(lambda p: optimizer.init(like_w(p)), update)


def _is_plain_sgd(optimizer: Any, params: Params) -> bool:
    """Whether each update is its own gradient times a number that depends on the state alone."""
    state, count = jax.eval_shape(optimizer.init, params), len(jax.tree.leaves(params))
    jaxpr = jax.make_jaxpr(_update, static_argnums=0)(optimizer, params, params, 0.0, state)
    return _only_scales(jaxpr, count, ignored=count + 1)


def _update(optimizer: Any, grads: Params, params: Params, value: Array, state: Tree) -> Any:
    return optax.with_extra_args_support(optimizer).update(
        grads, state, params, value=value, grad=grads, value_fn=lambda params: value
    )


def _with_w(params: Params, name: str, w: Array) -> Params:
    return jax.tree.map_with_path(
        lambda path, leaf: w if path == (DictKey(name), DictKey("w")) else leaf, params
    )


def _is(layer: Layer, kind: str) -> bool:
    """Whether `layer` is the built-in one of that name. Training does not import the layers."""
    return is_builtin(layer) and snake_name(layer) == kind


def _only_scales(jaxpr: Any, count: int, ignored: int) -> bool:
    """Whether the first `count` results are the first `count` inputs, each times one number.

    Nothing else may depend on those inputs, nor on the `ignored` ones that follow them.
    """
    inputs = jaxpr.jaxpr.invars[: count + ignored]
    origins = {id(variable): position for position, variable in enumerate(inputs)}
    for equation in jaxpr.eqns:
        if used := [origins[id(atom)] for atom in equation.invars if id(atom) in origins]:
            factors = [atom.aval.shape for atom in equation.invars if id(atom) not in origins]
            if equation.primitive.name != "mul" or factors != [()]:
                return False
            origins[id(equation.outvars[0])] = used[0]
    results = [origins.get(id(atom)) for atom in jaxpr.jaxpr.outvars]
    return results == [*range(count), *[None] * (len(results) - count)]
