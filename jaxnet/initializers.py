"""Starting values for parameters, with the signature of `jax.nn.initializers`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array

from jaxnet.trees import is_array
from jaxnet.validate import require_number

Initializer: TypeAlias = Callable[[Array, Any, Any], Array]
"""`(key, shape, dtype) -> array`."""


# These are dataclasses and not closures, so that layers compare, print and pickle by value.
@dataclass(frozen=True)
class _HeUniform:
    def __call__(self, key: Array, shape: Sequence[int], dtype: Any = float) -> Array:
        return _draw(jax.nn.initializers.he_uniform(), key, shape, dtype)


@dataclass(frozen=True)
class _SymmetricUniform:
    delta: float

    def __call__(self, key: Array, shape: Sequence[int], dtype: Any = float) -> Array:
        uniform = partial(jax.random.uniform, minval=-self.delta, maxval=self.delta)
        return _draw(uniform, key, shape, dtype)


HE_UNIFORM: Initializer = _HeUniform()
"""Variance 2 / fan-in, which carries the signal's size through a stack of ReLU layers."""

ZEROS: Initializer = jax.nn.initializers.zeros


def symmetric_uniform(delta: float | Array) -> Initializer:
    """The initialiser that draws each entry uniformly from [−δ, δ]."""
    if is_array(delta) and jnp.ndim(delta) == 0:  # such as jnp.sqrt(6 / (fan_in + fan_out))
        delta = float(delta)
    require_number("delta", delta, least=0)
    return _SymmetricUniform(float(delta))


def _draw(initializer: Initializer, key: Array, shape: Sequence[int], dtype: Any) -> Array:
    """Draw in at least float32: bfloat16 draws take only 128 values, whose mean is below 0."""
    dtype = jax.dtypes.canonicalize_dtype(dtype)
    return initializer(key, shape, jnp.promote_types(dtype, jnp.float32)).astype(dtype)
