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
from jax.extend.core.primitives import mul_p
from jax.tree_util import DictKey

from jaxnet.core.chain import Chain
from jaxnet.core.layer import Layer, Mode, Params
from jaxnet.core.programs.walk import dependence
from jaxnet.core.trees import Tree, is_array
from jaxnet.layers.dense import Dense, Flatten

LARGEST_BATCH = 12
"""Beyond this, a step does enough work for each pass over the weights."""

FEWEST_INPUTS, FEWEST_WEIGHTS = 512, 75_000
"""With fewer, e is not much smaller than w, or a pass over w costs little anyway."""


@dataclass(frozen=True)
class GramBlocks:
    """A network and an optimiser, rewritten to train e in blocks of `steps` steps."""

    net: Layer
    optimizer: Any
    name: str
    steps: int

    def take(self, step: Callable[..., Any], run: Any, block: Tree) -> Any:
        """Scan `step(run, batch)` over a block with the axes `(steps, batch, ...)`."""
        (x, *rest), w = block, run.params[self.name]["w"]
        rows = x.reshape(-1, len(w))
        start = rows @ w
        inputs = [
            a.reshape(*x.shape[:2], -1) for a in (start, rows @ rows.T, jnp.arange(len(rows)))
        ]
        run = replace(run, params=_with_w(run.params, self.name, jnp.zeros_like(start)))
        run, losses = lax.scan(step, run, (inputs, *rest))
        w += rows.T @ run.params[self.name]["w"]
        return replace(run, params=_with_w(run.params, self.name, w)), losses


def plan_blocks(
    net: Layer, optimizer: Any, params: Params, x: Tree, batch_size: int
) -> GramBlocks | None:
    """The rewriting, if it gives the same steps and is likely to be faster."""
    children = net.children if type(net) is Chain else ()
    kinds = [type(layer) for _, layer in children]
    flattens = kinds[:1] == [Flatten]
    if kinds[flattens : flattens + 1] != [Dense]:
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
    net = Chain(((name, _Deferred()), *children[flattens + 1 :]))
    return GramBlocks(net, _for_e(optimizer, name, w), name, steps)


@dataclass(frozen=True)
class _Deferred(Layer):
    """A `Dense` whose "w" is e. Its input is x·w, x·Xᵀ and which rows of X the batch is."""

    def forward(self, params: Params, x: Tree, mode: Mode) -> tuple[Array, Tree]:
        start, gram, _ = x
        return start + gram @ params["w"] + jnp.broadcast_to(params.get("b", 0), start.shape), x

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
    # The functions are made afresh, or JAX's caches would keep the optimiser alive.
    state = jax.eval_shape(lambda params: optimizer.init(params), params)
    jaxpr = jax.make_jaxpr(lambda *args: _update(optimizer, *args))(params, params, 0.0, state)
    count = len(jax.tree.leaves(params))
    return _only_scales(jaxpr, count, ignored=count + 1)


def _update(optimizer: Any, grads: Params, params: Params, value: Array, state: Tree) -> Any:
    return optax.with_extra_args_support(optimizer).update(
        grads, state, params, value=value, grad=grads, value_fn=lambda params: value
    )


def _with_w(params: Params, name: str, w: Array) -> Params:
    return jax.tree.map_with_path(
        lambda path, leaf: w if path == (DictKey(name), DictKey("w")) else leaf, params
    )


def _only_scales(jaxpr: Any, count: int, ignored: int) -> bool:
    """Whether the first `count` results are the first `count` inputs, each times one number.

    Nothing else may depend on those inputs, nor on the `ignored` ones that follow them.
    """
    found, watched = dependence(jaxpr), frozenset(range(count + ignored))
    for equation, sources in found.operands.items():
        factors = [
            a.aval.shape for a, s in zip(equation.invars, sources, strict=True) if not s & watched
        ]
        if len(factors) < len(sources) and not (equation.primitive is mul_p and factors == [()]):
            return False
    origins = [set(sources & watched) for sources in found.results]
    return origins == [{i} if i < count else set() for i in range(len(origins))]
