"""The skip connection."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from jaxnet.core.chain import Chain, chain, require_layer
from jaxnet.core.layer import Layer, LayerError, Mode, Params
from jaxnet.core.trees import Tree, mismatch


@dataclass(frozen=True, init=False)
class Residual(Chain):
    """y = x + f(x), so dx = dy + f's own dx.

    It is a chain of the layers in f: `Residual(Dense(8))` has the child `dense_0`.
    """

    def __init__(self, layer: Layer) -> None:
        require_layer("Residual: layer", layer)
        branch = layer if type(layer) is Chain else chain(layer)
        super().__init__(branch.children)

    def forward(self, params: Params, x: Tree, mode: Mode) -> tuple[Tree, Any]:
        y, saved = super().forward(params, x, mode)
        if problem := mismatch("f(x)", y, x):
            raise LayerError(self, f"{problem} like the x that it is added to")
        return jax.tree.map(jnp.add, x, y), saved

    def backward(self, params: Params, saved: Any, dy: Tree) -> tuple[Params, Tree]:
        dparams, dx = super().backward(params, saved, dy)
        return dparams, jax.tree.map(jnp.add, dy, dx)

    def gives_probabilities(self, given: bool) -> bool:
        return False
