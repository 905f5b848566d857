"""What differs between NumPy, JAX and PyTorch arrays. All else goes through the array API.

A computation is a function `(on, *arrays)`, where `on` is the adapter and `on.xp` the namespace.
JAX compiles it, so it may not look at values.
"""

import math
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from itertools import accumulate
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding

from jaxnet.check.programs.promotion import at_least
from jaxnet.core.programs.jitted import Jitted
from jaxnet.core.sharding import explicitly_sharded
from jaxnet.core.trees import float_info, is_inexact

Array: TypeAlias = Any
"""Of any of the three."""

Arrays: TypeAlias = list[Array]

SMALL = 2**17
"""Up to this many numbers cost less to copy to the host than to compile programs for."""

FEW_ENTRIES = 256
"""A leaf of up to so many entries can be measured one entry at a time."""


@dataclass(frozen=True)
class Adapter:
    """NumPy's arrays, and what the others share with them."""

    @property
    def xp(self) -> Any:
        return np

    def dtype(self, array: Array) -> np.dtype[Any]:
        """Its dtype, as NumPy and JAX spell it."""
        return np.dtype(getattr(array, "dtype", type(array)))

    def take(self, array: Array) -> Array:
        """Any array as one of this kind, which no later call of the user's code will change."""
        return np.array(adapter_of(array).to_host(array))

    def to_host(self, array: Array) -> Any:
        """Its values in NumPy."""
        return np.asarray(array)

    def placed(self, array: Array, like: Array) -> Array:
        """An array of any kind, on the devices of `like` and as code that takes `like` wants it."""
        return array

    def cast(self, array: Array, dtype: Any) -> Array:
        """The array in a NumPy dtype."""
        return np.asarray(array).astype(dtype, copy=False)

    def working(self, array: Array) -> Array:
        """A real array in the dtype in which a check does its own arithmetic."""
        return self.cast(array, np.float64)

    def rounded(self, array: Array, dtype: Any) -> Array:
        """The nearest numbers that a dtype holds, in the working dtype."""
        return self.working(self.cast(array, dtype))

    def places(self, like: Array) -> Array:
        """For each entry, its number in row-major order."""
        return self.xp.arange(size_of(like)).reshape(like.shape)

    def uniform(self, likes: Sequence[Array], rng: np.random.Generator) -> Arrays:
        """Numbers from (−1, 1), shaped and placed like each array, in the working dtype."""
        return _split(rng.uniform(-1, 1, _count(likes)), likes)

    def signs(self, likes: Sequence[Array], rng: np.random.Generator) -> Arrays:
        """The same for ±1, about half of each."""
        return _split(rng.permuted(np.resize([-1.0, 1.0], _count(likes))), likes)

    def dot(self, first: Array, second: Array) -> Array:
        """The sum of the products of two arrays of one shape and dtype."""
        return np.einsum("i,i", first.ravel(), second.ravel())

    def finite(self, array: Array) -> Array:
        """The array with 0 for each NaN and infinity."""
        return self.xp.nan_to_num(array, nan=0.0, posinf=0.0, neginf=0.0)

    def compute(self, computation: Callable[..., Any], *arrays: Any, **settings: Any) -> Any:
        """`computation(self, *arrays, **settings)`."""
        return computation(self, *arrays, **settings)

    def numbers(self, computation: Callable[..., Any], *arrays: Any, **settings: Any) -> list[Any]:
        """The same for one that gives a few scalars, which come to the host."""
        scalars = self.compute(computation, *arrays, **settings)
        return [a if isinstance(a, int) else a.item() for a in scalars]  # NumPy 2.0 counts in ints


class _Device(Adapter):
    """An accelerator works in float32, and is too large to shuffle for its signs."""

    def working(self, array: Array) -> Array:
        return self.cast(array, at_least(self.dtype(array), np.float32))

    def signs(self, likes: Sequence[Array], rng: np.random.Generator) -> Arrays:
        return [self.compute(_sign, drawn) for drawn in self.uniform(likes, rng)]


class _Jax(_Device):
    @property
    def xp(self) -> Any:
        return jnp

    def take(self, array: Array) -> Array:
        """Its shards stay where they are, on axes that the compiler manages for any reshape."""
        array = array if isinstance(array, jax.Array) else jax.device_put(array)
        if not explicitly_sharded(array):
            return array
        mesh = Mesh(array.sharding.mesh.devices, array.sharding.mesh.axis_names)
        return jax.device_put(array, NamedSharding(mesh, array.sharding.spec))

    def placed(self, array: Array, like: Array) -> Array:
        if not isinstance(getattr(like.sharding, "mesh", None), Mesh):
            return array
        with jax.enable_x64(array.dtype in _DOUBLES):
            return jax.device_put(array, like.sharding)

    def cast(self, array: Array, dtype: Any) -> Array:
        return array.astype(dtype)

    def rounded(self, array: Array, dtype: Any) -> Array:
        info = float_info(dtype)  # XLA may drop a pair of casts
        return jax.lax.reduce_precision(self.working(array), info.nexp, info.nmant)

    def uniform(self, likes: Sequence[Array], rng: np.random.Generator) -> Arrays:
        return [self.compute(_jax_uniform, like, np.int32(rng.integers(2**31))) for like in likes]

    def dot(self, first: Array, second: Array) -> Array:
        return jnp.sum(first * second)  # a matmul's precision is the user's to set

    def compute(self, computation: Callable[..., Any], *arrays: Any, **settings: Any) -> Any:
        leaves = jax.tree.leaves(arrays)
        dtypes, quick = [getattr(a, "dtype", None) for a in leaves], size_of(leaves[0]) <= SMALL
        has_doubles = not _DOUBLES.isdisjoint([*dtypes, settings.get("dtype")])
        with (
            jax.enable_x64(has_doubles),
            jax.debug_nans(False),
            jax.debug_infs(False),
            jax.numpy_dtype_promotion("standard"),
            jax.set_mesh(None),
        ):
            return Jitted(partial(computation, self, **settings), quick=quick)(*arrays)


class _Torch(_Device):
    @property
    def xp(self) -> Any:
        return import_module("array_api_compat.torch")

    def dtype(self, array: Array) -> np.dtype[Any]:
        if array.is_complex() and array.element_size() < 8:
            raise TypeError(f"a tensor has dtype {array.dtype}, expected one that NumPy can hold")
        return np.dtype(jnp.dtype(str(array.dtype).removeprefix("torch.")))

    def take(self, array: Array) -> Array:
        return array  # what calls PyTorch code hands out copies

    def to_host(self, array: Array) -> Any:
        if array.is_floating_point() and array.element_size() < 4:  # NumPy cannot read bfloat16
            return array.float().numpy(force=True).astype(self.dtype(array))
        return array.numpy(force=True)

    def placed(self, array: Array, like: Array) -> Array:
        if is_tensor(array):
            return array
        if array.itemsize >= 4 or not is_inexact(array):
            return _torch().from_numpy(np.array(array)).to(like.device)
        values = _torch().from_numpy(np.array(array, np.float32))  # PyTorch cannot read bfloat16
        return values.to(like.device, getattr(_torch(), array.dtype.name))

    def cast(self, array: Array, dtype: Any) -> Array:
        return array.to(getattr(_torch(), np.dtype(dtype).name))

    def places(self, like: Array) -> Array:
        return _torch().arange(like.numel(), device=like.device).reshape(like.shape)

    def uniform(self, likes: Sequence[Array], rng: np.random.Generator) -> Arrays:
        def draw(like: Array) -> Array:
            generator = _torch().Generator(like.device).manual_seed(int(rng.integers(2**31)))
            dtype = _torch().promote_types(like.dtype, _torch().float32)
            return like.new_empty(like.shape, dtype=dtype).uniform_(-1, 1, generator=generator)

        return list(map(draw, likes))

    def dot(self, first: Array, second: Array) -> Array:
        return first.reshape(-1).dot(second.reshape(-1))


NUMPY, JAX, TORCH = Adapter(), _Jax(), _Torch()


def adapter_of(array: Array) -> Adapter:
    """The adapter for an array's own kind."""
    return TORCH if is_tensor(array) else JAX if isinstance(array, jax.Array) else NUMPY


def is_tensor(leaf: object) -> bool:
    """Whether `leaf` is a PyTorch tensor. PyTorch is never imported here."""
    return "torch" in sys.modules and isinstance(leaf, _torch().Tensor)


def is_dense(array: Array) -> bool:
    """Whether it is neither a sparse nor a nested tensor."""
    return not is_tensor(array) or (array.layout == _torch().strided and not array.is_nested)


def is_float(leaf: Any) -> bool:
    """Whether a leaf of any kind holds real or complex floats."""
    return leaf.is_floating_point() or leaf.is_complex() if is_tensor(leaf) else is_inexact(leaf)


def is_slight(array: Array) -> bool:
    """Whether to work on it on the host: JAX would compile a program for each new shape."""
    return not is_tensor(array) and (adapter_of(array) is NUMPY or size_of(array) <= SMALL // 16)


def are_equal(first: Array, second: Array) -> bool:
    """Whether two arrays hold the same numbers, and NaN in the same places."""
    if is_tensor(first) and first.dtype == second.dtype and first.equal(second):
        return True
    if first.shape != second.shape:
        return False
    return bool(((first == second) | ((first != first) & (second != second))).all())


def size_of(array: Array) -> int:
    """How many entries it has."""
    return math.prod(np.shape(array))


def _count(likes: Sequence[Array]) -> int:
    return sum(map(size_of, likes))


def _split(vector: Any, likes: Sequence[Array]) -> Arrays:
    ends = accumulate(map(size_of, likes))
    return [
        vector[end - size_of(like) : end].reshape(like.shape)
        for end, like in zip(ends, likes, strict=True)
    ]


def _sign(on: Adapter, drawn: Array) -> Array:
    return on.xp.copysign(on.xp.ones_like(drawn), drawn)


def _jax_uniform(on: Adapter, like: Array, seed: Array) -> Array:
    zeros = 0 * on.finite(on.working(like))  # they give the result its devices and its sharding
    return zeros + jax.random.uniform(jax.random.key(seed), like.shape, zeros.dtype, -1, 1)


def _torch() -> Any:
    return sys.modules["torch"]


_DOUBLES = {np.dtype(np.float64), np.dtype(np.complex128)}
