"""The float leaves of a pytree as real arrays, and those of a small one as one vector."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import Any, TypeAlias

import jax
import numpy as np
from numpy.typing import NDArray

from jaxnet.check.access.adapters import NUMPY, Adapter, Array, Arrays, adapter_of
from jaxnet.core.trees import Tree, float_info

Vector: TypeAlias = NDArray[Any]
Path: TypeAlias = tuple[Any, ...]

SAMPLE = 4096
"""The size of a usual entry is taken from about this many."""


@dataclass(frozen=True, eq=False)
class Leaf:
    """One array among the others, whose entries are numbered in turn. A complex one takes two.

    Attributes:
        number: Its place among the leaves.
        path: Its path in the tree.
        shape: Its shape.
        dtype: Its dtype.
        span: The numbers of its entries.
        like: An example of it, which says what kind of array it is, and where it lies.
    """

    number: int
    path: Path
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    span: slice
    like: Any

    @cached_property
    def is_complex(self) -> bool:
        return self.dtype.kind == "c"

    @cached_property
    def real_dtype(self) -> np.dtype[Any]:
        return np.finfo(self.dtype).dtype if self.is_complex else self.dtype

    @property
    def size(self) -> int:
        return int(self.span.stop - self.span.start)

    @property
    def entries(self) -> Vector:
        """Its positions in the vector."""
        return np.arange(self.span.start, self.span.stop)

    def real(self, on: Adapter, array: Array, *, dual: bool = False) -> Array:
        """An array shaped like it as a real one. A complex leaf gets a last axis of two."""
        if tuple((array := on.take(array)).shape) != self.shape:
            raise ValueError(f"an array has shape {tuple(array.shape)}, expected {self.shape}")
        if self.is_complex or on.dtype(array).kind == "c":
            return on.compute(_parts, array, both=self.is_complex, dual=dual)
        return array

    def part(self, vector: Vector) -> Vector:
        """Its entries of the vector, as a real array."""
        return vector[self.span].reshape(self.shape + (2,) * self.is_complex)

    def index(self, entry: int) -> tuple[int, ...]:
        """The index into the array for a position in the vector."""
        flat = (entry - self.span.start) // (1 + self.is_complex)
        return tuple(int(i) for i in np.unravel_index(flat, self.shape))


class Layout:
    """Converts between the user's arrays, real ones, and a vector that holds them all exactly.

    JAX pairs a complex gradient with a change as Re(g·dx), so gradients and cotangents are
    `dual`: they are conjugated on the way, and the pairing becomes a plain dot product.
    """

    def __init__(self, tree: Tree) -> None:
        paths, likes = [path for path, _ in jax.tree.leaves_with_path(tree)], jax.tree.leaves(tree)
        self.structure: Any = jax.tree.structure(tree)
        dtypes = [adapter_of(like).dtype(like) for like in likes]
        shapes = [tuple(np.shape(like)) for like in likes]
        sizes = [math.prod(s) * (1 + (d.kind == "c")) for s, d in zip(shapes, dtypes, strict=True)]
        spans = [slice(end - n, end) for n, end in zip(sizes, accumulate(sizes), strict=True)]
        self.leaves = list(map(Leaf, range(len(likes)), paths, shapes, dtypes, spans, likes))
        self.size, self.largest = sum(sizes), max(sizes, default=0)
        double = any(float_info(dtype).bits == 64 for dtype in dtypes)
        self.dtype = np.dtype(np.float64 if double else np.float32)

    def reals(self, on: Adapter, arrays: Sequence[Array], *, dual: bool = False) -> Arrays:
        """Arrays shaped like the leaves as real ones."""
        return [leaf.real(on, a, dual=dual) for leaf, a in zip(self.leaves, arrays, strict=True)]

    def arrays(self, on: Adapter, reals: Sequence[Array], *, dual: bool = False) -> Arrays:
        """The inverse, with each array rounded to its leaf's dtype and placed like it."""
        arrays = []
        for leaf, array in zip(self.leaves, self.rounded_arrays(on, reals), strict=True):
            array = on.compute(_complex, array, dual=dual) if leaf.is_complex else array
            arrays.append(adapter_of(leaf.like).placed(array, leaf.like))
        return arrays

    def rounded_arrays(self, on: Adapter, reals: Sequence[Array]) -> Arrays:
        """Real arrays, each in its leaf's precision."""
        return [
            a if on.dtype(a) == leaf.real_dtype else on.compute(_cast, a, dtype=leaf.real_dtype)
            for leaf, a in zip(self.leaves, reals, strict=True)
        ]

    def vector(self, reals: Sequence[Array], *, dual: bool = False) -> Vector:
        """Real arrays as one vector on the host. Dual vectors are float64."""
        dtype = np.dtype(np.float64) if dual else self.dtype
        parts = [adapter_of(a).to_host(a).astype(dtype, copy=False).ravel() for a in reals]
        return parts[0] if len(parts) == 1 else np.concatenate([np.zeros(0, dtype), *parts])

    def pack(self, arrays: Sequence[Array], *, dual: bool = False) -> Vector:
        """The vector of some arrays shaped like the leaves."""
        return self.vector(self.reals(NUMPY, arrays, dual=dual), dual=dual)

    def unpack(self, vector: Vector, *, dual: bool = False) -> Arrays:
        """The inverse."""
        return self.arrays(NUMPY, [leaf.part(vector) for leaf in self.leaves], dual=dual)

    def rounded(self, vector: Vector) -> Vector:
        """The nearest vector that the leaves' dtypes can hold."""
        if all(leaf.dtype == self.dtype for leaf in self.leaves):
            return vector.astype(self.dtype, copy=False)
        return self.vector(self.rounded_arrays(NUMPY, [vector[a.span] for a in self.leaves]))

    def leaf_at(self, entry: int) -> Leaf:
        """The leaf that holds a position."""
        return next(leaf for leaf in self.leaves if entry < leaf.span.stop)

    def spacing(self, vector: Vector) -> Vector:
        """About the gap between each entry and the next number of its dtype."""
        gaps = np.abs(vector).astype(np.float64)
        for leaf in self.leaves:
            info = float_info(leaf.dtype)
            gaps[leaf.span] = gaps[leaf.span] * float(info.eps) + float(info.tiny)
        return gaps


def largest_finite(values: Vector) -> float:
    """The size of the largest finite entry, or 0 if there is none."""
    return float(np.abs(values[np.isfinite(values)]).max(initial=0))


def length(vector: Vector) -> float:
    """The Euclidean length, without overflow or underflow."""
    peak = float(np.abs(vector).max(initial=0))
    return peak * float(np.sqrt(((vector / peak) ** 2).sum())) if 0 < peak < np.inf else peak


def relative_error(gaps: Vector, sizes: Vector) -> float:
    """Some errors beside some sizes: by the largest of each or by length, whichever is worse."""
    return float(
        np.fmax(np.divide(gaps.max(), sizes.max()), np.divide(length(gaps), length(sizes)))
    )


def rms(vector: Vector) -> float:
    """The root of the mean square."""
    return length(vector) / math.sqrt(max(len(vector), 1))


def _cast(on: Adapter, array: Array, dtype: Any) -> Array:
    return on.cast(array, dtype)


def _parts(on: Adapter, array: Array, both: bool, dual: bool) -> Array:
    if not both:
        return on.xp.real(array)
    array = array + 0j
    return on.xp.stack([array.real, -array.imag if dual else array.imag], axis=-1)


def _complex(on: Adapter, parts: Array, dual: bool) -> Array:
    return on.xp.asarray(parts[..., 0] + (-1j if dual else 1j) * parts[..., 1])
