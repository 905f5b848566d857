"""Activations. None has parameters.

No `forward` here calls a function that carries a custom derivative, as `jax.nn.relu` does, so
autodiff is an independent witness for each backward rule.
"""

import math
from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array, lax

from jaxnet.core.layer import FloatLayer, Mode, Output, Params
from jaxnet.core.trees import widen
from jaxnet.core.validate import require_number


@dataclass(frozen=True)
class Relu(FloatLayer):
    """y = max(x, 0), so dx = dy where x > 0, and 0 elsewhere (also at x = 0)."""

    def forward(self, params: Params, x: Array, mode: Mode) -> tuple[Array, Array]:
        y = jnp.where(x <= 0, 0, x)  # `maximum` has slope ½ at 0, and `x > 0` would hide a NaN
        return y, y

    def backward(self, params: Params, saved: Array, dy: Array) -> tuple[Params, Array]:
        return {}, jnp.where(saved <= 0, 0, dy)


@dataclass(frozen=True)
class LeakyRelu(FloatLayer):
    """y = x where x > 0 and slope·x elsewhere, so dx = dy or slope·dy (the latter at x = 0)."""

    slope: float = 0.01

    def __post_init__(self) -> None:
        require_number("LeakyRelu: slope", self.slope)

    def forward(self, params: Params, x: Array, mode: Mode) -> tuple[Array, Array]:
        return jnp.where(x > 0, x, float(self.slope) * x), x

    def backward(self, params: Params, saved: Array, dy: Array) -> tuple[Params, Array]:
        return {}, jnp.where(saved > 0, dy, float(self.slope) * dy)


@dataclass(frozen=True)
class Gelu(FloatLayer):
    """y = x·Φ(x), so dx = dy · (Φ(x) + x·φ(x)), for the normal distribution Φ and its density φ.

    This is the exact form, and not the approximation by tanh.
    """

    def forward(self, params: Params, x: Array, mode: Mode) -> tuple[Array, tuple[Array, Array]]:
        cdf = lax.erfc(-widen(x) * math.sqrt(0.5)) / 2  # 1 + erf would cancel far below 0
        return (x * cdf).astype(x.dtype), (x, cdf)

    def backward(
        self, params: Params, saved: tuple[Array, Array], dy: Array
    ) -> tuple[Params, Array]:
        x, cdf = saved
        density = jnp.exp(-(widen(x) ** 2) / 2) / math.sqrt(2 * math.pi)
        return {}, (dy * (cdf + x * density)).astype(x.dtype)


@dataclass(frozen=True)
class Sigmoid(FloatLayer):
    """y = 1 / (1 + e⁻ˣ), so dx = dy · y(1 − y)."""

    def forward(self, params: Params, x: Array, mode: Mode) -> tuple[Array, Array]:
        y = lax.logistic(x)
        return y, y

    def backward(self, params: Params, saved: Array, dy: Array) -> tuple[Params, Array]:
        return {}, dy * saved * (1 - saved)

    def gives(self, given: Output) -> Output:
        return "probabilities"


@dataclass(frozen=True)
class Tanh(FloatLayer):
    """y = tanh x, so dx = dy · (1 − y)(1 + y)."""

    def forward(self, params: Params, x: Array, mode: Mode) -> tuple[Array, Array]:
        y = jnp.tanh(x)
        return y, y

    def backward(self, params: Params, saved: Array, dy: Array) -> tuple[Params, Array]:
        return {}, dy * (1 - saved) * (1 + saved)


@dataclass(frozen=True)
class Softmax(FloatLayer):
    """yᵢ = eˣⁱ / Σⱼ eˣʲ on the last axis, so dx = y ⊙ (dy − Σⱼ dyⱼ·yⱼ)."""

    def forward(self, params: Params, x: Array, mode: Mode) -> tuple[Array, Array]:
        powers = jnp.exp(x - x.max(-1, keepdims=True))  # any shift gives the same y
        y = powers / powers.sum(-1, keepdims=True)
        return y, y

    def backward(self, params: Params, saved: Array, dy: Array) -> tuple[Params, Array]:
        return {}, saved * (dy - (dy * saved).sum(-1, keepdims=True))

    def gives(self, given: Output) -> Output:
        return "distribution"
