"""Activations. None has parameters.

No `forward` here calls a function that carries a custom derivative, as `jax.nn.relu` does, so
autodiff is an independent witness for each backward rule.
"""

import math
from dataclasses import dataclass, field

import jax.numpy as jnp
from jax import Array, lax

from jaxnet.core.layer import FloatLayer, Mode, Output, Params
from jaxnet.core.trees import widen
from jaxnet.core.validate import require_number

# The coefficients of 2u in the approximate GELU.
_LINEAR = 2 * math.sqrt(2 / math.pi)
_CUBIC = 0.044715 * _LINEAR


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

    With `approximate`, as in GPT-2, Φ is (1 + tanh u) / 2 = σ(2u) for u = √(2/π)·(x + 0.044715x³),
    and φ is its derivative 2u′·Φ·(1 − Φ).
    """

    approximate: bool = field(default=False, kw_only=True)

    def forward(self, params: Params, x: Array, mode: Mode) -> tuple[Array, Array]:
        return (x * self.cdf(widen(x))).astype(x.dtype), x

    def backward(self, params: Params, saved: Array, dy: Array) -> tuple[Params, Array]:
        cdf = self.cdf(x := widen(saved))
        if self.approximate:
            density = cdf * (1 - cdf) * (_LINEAR + 3 * _CUBIC * x**2)
        else:
            density = jnp.exp(-(x**2) / 2) / math.sqrt(2 * math.pi)
        return {}, (dy * (cdf + x * density)).astype(saved.dtype)

    def cdf(self, x: Array) -> Array:
        """Φ(x)."""
        if self.approximate:
            return lax.logistic(_LINEAR * x + _CUBIC * x**3)
        return lax.erfc(-x * math.sqrt(0.5)) / 2  # 1 + erf would cancel far below 0


@dataclass(frozen=True)
class Silu(FloatLayer):
    """y = x·σ(x), so dx = dy · σ(x)·(1 + x·σ(−x))."""

    def forward(self, params: Params, x: Array, mode: Mode) -> tuple[Array, Array]:
        return (x * lax.logistic(widen(x))).astype(x.dtype), x

    def backward(self, params: Params, saved: Array, dy: Array) -> tuple[Params, Array]:
        x = widen(saved)
        return {}, (dy * lax.logistic(x) * (1 + x * lax.logistic(-x))).astype(saved.dtype)


@dataclass(frozen=True)
class Sigmoid(FloatLayer):
    """y = 1 / (1 + e⁻ˣ), so dx = dy · y(1 − y)."""

    def mixed_operands(self, params: Params, x: Array, mode: Mode) -> tuple[Params, Array]:
        return params, widen(x)  # in bfloat16, σ(7) is 1, and learns no more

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

    def mixed_operands(self, params: Params, x: Array, mode: Mode) -> tuple[Params, Array]:
        return params, widen(x)  # in bfloat16, tanh(3.5) is 1

    def forward(self, params: Params, x: Array, mode: Mode) -> tuple[Array, Array]:
        y = jnp.tanh(x)
        return y, y

    def backward(self, params: Params, saved: Array, dy: Array) -> tuple[Params, Array]:
        return {}, dy * (1 - saved) * (1 + saved)


@dataclass(frozen=True)
class Softmax(FloatLayer):
    """yᵢ = eˣⁱ / Σⱼ eˣʲ on the last axis, so dx = y ⊙ (dy − Σⱼ dyⱼ·yⱼ)."""

    def mixed_operands(self, params: Params, x: Array, mode: Mode) -> tuple[Params, Array]:
        return params, widen(x)

    def forward(self, params: Params, x: Array, mode: Mode) -> tuple[Array, Array]:
        powers = jnp.exp(x - x.max(-1, keepdims=True))  # any shift gives the same y
        y = powers / powers.sum(-1, keepdims=True)
        return y, y

    def backward(self, params: Params, saved: Array, dy: Array) -> tuple[Params, Array]:
        return {}, saved * (dy - (dy * saved).sum(-1, keepdims=True))

    def gives(self, given: Output) -> Output:
        return "distribution"
