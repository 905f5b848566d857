"""Hand rules offered to JAX's autodiff."""

from collections.abc import Callable
from typing import Any

import jax

from jaxnet.core.chain import require_layer
from jaxnet.core.layer import Layer, Mode, Params, run_backward, run_forward
from jaxnet.core.trees import Tree, cast_like, is_array, is_inexact, split


def custom_vjp(layer: Layer) -> Callable[..., Tree]:
    """`layer` as a function `(params, x, mode=Mode()) -> y` whose `jax.grad` uses the hand rules.

    Use it to put a jaxnet layer inside Flax, Equinox or plain JAX code.
    """
    require_layer("layer", layer)

    def output(params: Params, x: Tree, mode: Mode) -> Tree:
        return layer(params, x, mode)

    def forward(params: Params, x: Tree, mode: Mode) -> tuple[Tree, Any]:
        y, saved = run_forward(layer, params, x, mode)
        return y, (params, x, split(saved, is_array))  # saved shapes and flags stay static

    def backward(residuals: Any, dy: Tree) -> tuple[Params, Tree, None]:
        params, x, (arrays, frame) = residuals
        gradients = run_backward(layer, params, x, frame.fill(arrays), dy)
        dparams, dx = jax.tree.map(
            lambda leaf, gradient: gradient if is_inexact(leaf) else None, (params, x), gradients
        )
        return dparams, dx, None

    output.__name__ = output.__qualname__ = type(layer).__name__  # what `audit` calls it
    rule = jax.custom_vjp(output)
    rule.defvjp(forward, backward)

    def apply(params: Params, x: Tree, mode: Mode = Mode()) -> Tree:
        return rule(params, x, mode)

    return apply


def value_function(
    value_and_grad: Callable[[Params], tuple[jax.Array, Params]],
) -> Callable[[Params], jax.Array]:
    """The value alone, as a function whose `jax.grad` is the given gradient.

    optax's line searches differentiate their `value_fn`; this keeps them on the hand rules.
    """

    @jax.custom_vjp
    def value(params: Params) -> jax.Array:
        return value_and_grad(params)[0]

    def backward(grads: Params, scale: jax.Array) -> tuple[Params]:
        return (cast_like(jax.tree.map(lambda g: scale * g, grads), grads),)

    value.defvjp(value_and_grad, backward)
    return lambda params: value(params)  # optax reads the signature
