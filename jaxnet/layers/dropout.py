"""Dropout."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array

from jaxnet.core.layer import FloatLayer, LayerError, Mode, Output, Params
from jaxnet.core.validate import require_number


@dataclass(frozen=True)
class Dropout(FloatLayer):
    """y = x·m / (1 − rate), so dx = dy·m / (1 − rate). In evaluation, y = x.

    Each entry of the mask m is 0 with probability `rate`, and else 1. It comes from `mode.key`.
    """

    rate: float

    def __post_init__(self) -> None:
        require_number("Dropout: rate", self.rate)
        if not 0 <= self.rate < 1:
            raise LayerError(self, f"rate is {self.rate!r}, expected at least 0 and less than 1")

    def forward(self, params: Params, x: Array, mode: Mode) -> tuple[Array, Array | None]:
        if not mode.train or self.rate == 0:
            return x, None
        if mode.key is None:
            raise LayerError(
                self, "the mode has no key, expected Mode(key=..., train=True) to draw a mask"
            )
        # Always float32, so that a key gives one mask whatever the precision.
        mask = jax.random.uniform(mode.key, x.shape, jnp.float32) >= float(self.rate)
        return self._thin(x, mask), mask

    def backward(self, params: Params, saved: Array | None, dy: Array) -> tuple[Params, Array]:
        return {}, dy if saved is None else self._thin(dy, saved)

    def gives(self, given: Output) -> Output:
        return given

    def _thin(self, x: Array, mask: Array) -> Array:
        return x * mask.astype(x.dtype) / (1 - float(self.rate))
