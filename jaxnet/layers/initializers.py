"""Starting values for parameters, with the signature of `jax.nn.initializers`."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array

from jaxnet.core.programs.jitted import Jitted
from jaxnet.core.trees import is_array
from jaxnet.core.validate import require_number

Initializer: TypeAlias = Callable[[Array, Any, Any], Array]
"""`(key, shape, dtype) -> array`."""


# These are dataclasses and not closures, so that layers compare, print and pickle by value.
@dataclass(frozen=True)
class _FanInUniform:
    gain: int

    def __call__(self, key: Array, shape: Sequence[int], dtype: Any = float) -> Array:
        return _uniform(math.sqrt(3 * self.gain / math.prod(shape[:-1])), key, shape, dtype)


@dataclass(frozen=True)
class _SymmetricUniform:
    delta: float

    def __call__(self, key: Array, shape: Sequence[int], dtype: Any = float) -> Array:
        return _uniform(self.delta, key, shape, dtype)


HE_UNIFORM: Initializer = _FanInUniform(2)
"""Variance 2 / fan-in, which carries the signal's size through a stack of ReLU layers."""

LECUN_UNIFORM: Initializer = _FanInUniform(1)
"""Variance 1 / fan-in, which does the same for linear maps."""

SMALL_UNIFORM: Initializer = _SymmetricUniform(0.02 * math.sqrt(3))
"""GPT's standard deviation of 0.02, with which a tied head starts near equal probabilities."""

LARGEST_QUICK_DRAW = 2**20
"""Up to so many numbers, optimising the code that draws them takes longer than it saves."""


def zeros(key: Array, shape: Sequence[int], dtype: Any = float) -> Array:
    """The initialiser of biases."""
    return filled(0, shape, dtype)


def filled(value: int, shape: Sequence[int], dtype: Any) -> Array:
    """`jnp.full`, for which JAX itself would keep a compiled program for each shape."""
    return Jitted(jnp.full, tuple(shape), value, jax.dtypes.canonicalize_dtype(dtype), quick=True)()  # type: ignore[no-any-return]


def two_keys(key: Array) -> tuple[Array, Array]:
    """One key for the weights and one for the bias."""
    return Jitted(lambda key: tuple(jax.random.split(key)), quick=True)(key)  # type: ignore[no-any-return]


def symmetric_uniform(delta: float | Array) -> Initializer:
    """The initialiser that draws each entry uniformly from [−δ, δ]."""
    if is_array(delta) and jnp.ndim(delta) == 0:  # such as jnp.sqrt(6 / (fan_in + fan_out))
        delta = float(delta)
    require_number("delta", delta, least=0)
    return _SymmetricUniform(float(delta))


def _uniform(delta: float, key: Array, shape: Sequence[int], dtype: Any) -> Array:
    """Draw in at least float32: bfloat16 draws take only 128 values, whose mean is below 0."""
    dtype = jax.dtypes.canonicalize_dtype(dtype)
    wide = jnp.promote_types(dtype, jnp.float32)
    # A draw with four axes takes seconds to compile, and gives the same numbers as a flat one.
    size = math.prod(shape)
    unit = Jitted(_draw, size, wide, quick=size <= LARGEST_QUICK_DRAW)(key)
    return Jitted(_stretched, tuple(shape), dtype)(unit, -delta, delta)  # type: ignore[no-any-return]


def _draw(size: int, dtype: Any, key: Array) -> Array:
    return jax.random.uniform(key, (size,), dtype)


def _stretched(shape: tuple[int, ...], dtype: Any, unit: Array, low: Any, high: Any) -> Array:
    """The last step of `jax.random.uniform`, which is the only one that rounds."""
    low, high = jnp.asarray(low, unit.dtype), jnp.asarray(high, unit.dtype)
    return jnp.maximum(low, unit * (high - low) + low).reshape(shape).astype(dtype)
