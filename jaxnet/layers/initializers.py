"""Starting values for parameters, with the signature of `jax.nn.initializers`."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array

from jaxnet.core.quick import quick_jit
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

ZEROS: Initializer = jax.nn.initializers.zeros

LARGEST_QUICK_DRAW = 2**20
"""Up to so many numbers, optimising the code that draws them takes longer than it saves."""

two_keys = quick_jit(lambda key: tuple(jax.random.split(key)))
"""One key for the weights and one for the bias."""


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
    unit = (_quick_draw if size <= LARGEST_QUICK_DRAW else jax.random.uniform)(key, (size,), wide)
    return _stretched(unit, -delta, delta, tuple(shape), dtype)  # type: ignore[no-any-return]


@partial(jax.jit, static_argnums=(3, 4))
def _stretched(unit: Array, low: Any, high: Any, shape: tuple[int, ...], dtype: Any) -> Array:
    """The last step of `jax.random.uniform`, which is the only one that rounds."""
    low, high = jnp.asarray(low, unit.dtype), jnp.asarray(high, unit.dtype)
    return jnp.maximum(low, unit * (high - low) + low).reshape(shape).astype(dtype)


_quick_draw = quick_jit(jax.random.uniform, 1, 2)
