"""Starting values for parameters, with the signature of `jax.nn.initializers`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import jax
from jax import Array

from jaxnet.validate import require_number

Initializer: TypeAlias = Callable[[Array, Any, Any], Array]
"""`(key, shape, dtype) -> array`."""

HE_UNIFORM: Initializer = jax.nn.initializers.he_uniform()
"""Variance 2 / fan-in, which carries the signal's size through a stack of ReLU layers."""

ZEROS: Initializer = jax.nn.initializers.zeros


@dataclass(frozen=True)
class _SymmetricUniform:
    """A dataclass and not a closure, so that layers with the same δ are equal."""

    delta: float

    def __call__(self, key: Array, shape: Sequence[int], dtype: Any = float) -> Array:
        return jax.random.uniform(key, shape, dtype, -self.delta, self.delta)


def symmetric_uniform(delta: float) -> Initializer:
    """The initialiser that draws each entry uniformly from [−δ, δ]."""
    require_number("delta", delta, least=0)
    return _SymmetricUniform(float(delta))
