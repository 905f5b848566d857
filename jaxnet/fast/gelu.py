"""The exact GELU by `erf`, which costs a fraction of `erfc`."""

import math
from dataclasses import dataclass
from typing import Any

from jax import Array, lax

from jaxnet.core.container import StandIn
from jaxnet.core.layer import Mode, Params
from jaxnet.core.trees import widen


@dataclass(frozen=True)
class ErfGelu(StandIn):
    """The twin of a `Gelu`. Far below 0, Φ is right to the rounding of 1 and not to its own."""

    def forward(self, params: Params, x: Array, mode: Mode) -> Any:
        if self.plain.approximate:
            return self.plain.forward(params, x, mode)
        cdf = (1 + lax.erf(widen(x) * math.sqrt(0.5))) / 2
        return (x * cdf).astype(x.dtype), (x, cdf)

    def backward(self, params: Params, saved: Any, dy: Array) -> Any:
        return self.plain.backward(params, saved, dy)
