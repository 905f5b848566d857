"""The exact GELU by `erf`, which on a CPU costs a fraction of `erfc`."""

import math
from dataclasses import dataclass

from jax import Array, lax

from jaxnet.layers.activations import Gelu


@dataclass(frozen=True)
class ErfGelu(Gelu):
    """The twin of a `Gelu`. Far below 0, Φ is right to the rounding of 1 and not to its own."""

    def cdf(self, x: Array) -> Array:
        return super().cdf(x) if self.approximate else (1 + lax.erf(x * math.sqrt(0.5))) / 2
