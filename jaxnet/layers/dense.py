"""The fully connected layer, and the reshaping that leads into it."""

import math
from dataclasses import KW_ONLY, dataclass

import jax.numpy as jnp
from jax import Array

from jaxnet.core.layer import (
    FloatLayer,
    Layer,
    LayerError,
    Mode,
    Output,
    Params,
    checked,
    parameter_dtype,
)
from jaxnet.core.trees import widen
from jaxnet.core.validate import require_count
from jaxnet.layers.initializers import HE_UNIFORM, Initializer, two_keys, zeros


@dataclass(frozen=True)
class Dense(FloatLayer):
    """y = x·w + b on the last axis, so dw = xᵀ·dy, db = Σ dy and dx = dy·wᵀ.

    `w` has shape `(in, features)`. Initialisers take `(key, shape, dtype)`.
    """

    features: int
    _: KW_ONLY
    bias: bool = True
    w_init: Initializer = HE_UNIFORM
    b_init: Initializer = zeros

    def __post_init__(self) -> None:
        require_count("Dense: features", self.features)

    def check_input(self, x: Array) -> None:
        super().check_input(x)
        if x.ndim == 0 or x.shape[-1] == 0:
            raise LayerError(self, f"the input has shape {x.shape}, expected (batch, features)")

    def width(self, x: Array) -> int:
        """How many features the output has."""
        return self.features

    def init(self, key: Array, x: Array) -> Params:
        x = checked(self, x)
        w_key, b_key = two_keys(key)
        dtype = parameter_dtype(x)
        params = {"w": self.w_init(w_key, (x.shape[-1], self.width(x)), dtype)}
        if self.bias:
            params["b"] = self.b_init(b_key, (self.width(x),), dtype)
        return params

    def forward(self, params: Params, x: Array, mode: Mode) -> tuple[Array, Array]:
        y = rows(x) @ params["w"]
        y = y + params["b"][None] if self.bias else y
        return y.reshape(*x.shape[:-1], y.shape[1]), x

    def backward(self, params: Params, saved: Array, dy: Array) -> tuple[Params, Array]:
        x, dy = rows(saved), rows(dy)
        dparams = {"w": jnp.tensordot(x, dy, (0, 0))}
        if self.bias:
            dparams["b"] = widen(dy).sum(0)
        return dparams, jnp.inner(dy, params["w"]).reshape(saved.shape)


def rows(x: Array) -> Array:
    """`x` as a matrix, with a row for each example, or for each place in each example."""
    return x.reshape(-1, x.shape[-1])


@dataclass(frozen=True)
class Flatten(Layer):
    """Each example becomes one row, so dx is dy in the shape of x."""

    def check_input(self, x: Array) -> None:
        if x.ndim == 0:
            raise LayerError(self, "the input is a scalar, expected (batch, ...)")

    def forward(self, params: Params, x: Array, mode: Mode) -> tuple[Array, Array]:
        return x.reshape(len(x), math.prod(x.shape[1:])), x

    def backward(self, params: Params, saved: Array, dy: Array) -> tuple[Params, Array]:
        return {}, dy.reshape(saved.shape)

    def gives(self, given: Output) -> Output:
        return given
