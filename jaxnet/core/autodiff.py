"""Hand rules offered to JAX's autodiff, and autodiff in place of a hand rule."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax

from jaxnet.core.frozen import freeze, thaw
from jaxnet.core.layer import (
    Layer,
    LayerError,
    Mode,
    Params,
    require_layer,
    require_pair,
    run_backward,
    run_forward,
)
from jaxnet.core.trees import (
    Tree,
    cast_like,
    combine,
    gradients_for,
    is_inexact,
    partition,
    refill,
)


@dataclass(frozen=True)
class AutodiffLayer(Layer):
    """A layer whose backward rule is autodiff, to get a model running before it has a rule.

    Write `forward` as for any layer. Only `next_state` reads its `saved`, so without state that
    may be None. A subclass that adds `backward` is an ordinary layer.
    """

    def __init_subclass__(cls, **kwargs: Any) -> None:
        """Make `forward` save its own arguments too, at which `backward` differentiates it."""
        super().__init_subclass__(**kwargs)
        if not getattr(cls.forward, "__isabstractmethod__", False):
            cls.forward = _saving_arguments(cls.forward)  # type: ignore[method-assign]
        cls.next_state = _without_arguments(cls.next_state)  # type: ignore[method-assign]

    def backward(self, params: Params, saved: Any, dy: Tree) -> tuple[Params, Tree]:
        if not isinstance(saved, _Arguments):
            raise LayerError(self, "a subclass with a backward rule cannot call autodiff's as well")
        floats, others = partition((params, saved.x))

        def output(floats: Tree) -> Tree:
            params, x = combine(floats, others)
            return partition(self.forward(params, x, saved.mode)[0])[0]

        y, pull = jax.vjp(output, floats)
        dparams, dx = pull(cast_like(refill(y, gradients_for("dy", dy, y)), y))[0]
        return dparams, dx


def uses_autodiff(layer: Layer) -> bool:
    """Whether the backward rule of `layer` is autodiff, and so has yet to be written."""
    return type(layer).backward is AutodiffLayer.backward


class _Arguments(NamedTuple):
    x: Tree
    mode: Mode
    saved: Any


def _saving_arguments(forward: Callable[..., Any]) -> Any:
    @functools.wraps(forward)
    def saving(self: Layer, params: Params, x: Tree, mode: Mode) -> Any:
        y, saved = require_pair(self, "forward", "(y, saved)", forward(self, params, x, mode))
        return y, _Arguments(x, mode, saved) if uses_autodiff(self) else saved

    return saving


def _without_arguments(next_state: Callable[..., Any]) -> Any:
    @functools.wraps(next_state)
    def plain(self: Layer, state: Tree, saved: Any) -> Tree:
        while isinstance(saved, _Arguments):
            saved = saved.saved
        return next_state(self, state, saved)

    return plain


def custom_vjp(layer: Layer) -> Callable[..., Tree]:
    """`layer` as a function `(params, x, mode=Mode()) -> y` whose `jax.grad` uses the hand rules.

    Use it to put a jaxnet layer inside Flax, Equinox or plain JAX code.
    """
    require_layer("layer", layer)

    def output(params: Params, x: Tree, mode: Mode) -> Tree:
        return layer(params, x, mode)

    def forward(params: Params, x: Tree, mode: Mode) -> tuple[Tree, Any]:
        y, saved = run_forward(layer, params, x, mode)
        return y, (params, x, freeze(saved))

    def backward(residuals: Any, dy: Tree) -> tuple[Params, Tree, None]:
        params, x, saved = residuals
        gradients = run_backward(layer, params, x, thaw(saved), dy)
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
