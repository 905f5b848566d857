"""The float leaves of a pytree as one real vector, which is how the checker sees everything."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, TypeAlias

import jax
import numpy as np
from numpy.typing import NDArray

from jaxnet.core.trees import Tree, float_info

Vector: TypeAlias = NDArray[Any]
Path: TypeAlias = tuple[Any, ...]


@dataclass(frozen=True, eq=False)
class Leaf:
    """Where one array lies in the vector. A complex number takes two places."""

    path: Path
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    span: slice
    sharding: Any  # how it is spread over a mesh, or None

    @property
    def is_complex(self) -> bool:
        return self.dtype.kind == "c"

    @property
    def entries(self) -> Vector:
        """Its positions in the vector."""
        return np.arange(self.span.start, self.span.stop)

    def index(self, entry: int) -> tuple[int, ...]:
        """The index into the array for a position in the vector."""
        flat = (entry - self.span.start) // (1 + self.is_complex)
        return tuple(int(i) for i in np.unravel_index(flat, self.shape))


class Layout:
    """Converts between arrays and their vector, whose dtype holds every one of them exactly.

    JAX pairs a complex gradient with a change as Re(g·dx), so gradients and cotangents are
    `dual`: they are conjugated on the way, and the pairing becomes a plain dot product.
    """

    def __init__(self, tree: Tree) -> None:
        found = jax.tree.leaves_with_path(tree)
        self.structure: Any = jax.tree.structure(tree)
        dtypes = [np.dtype(getattr(leaf, "dtype", type(leaf))) for _, leaf in found]
        shapes = [np.shape(leaf) for _, leaf in found]
        sizes = [math.prod(s) * (1 + (d.kind == "c")) for s, d in zip(shapes, dtypes, strict=True)]
        self.leaves = [
            Leaf(path, shape, dtype, slice(end - size, end), _sharding(leaf))
            for (path, leaf), shape, dtype, size, end in zip(
                found, shapes, dtypes, sizes, accumulate(sizes), strict=True
            )
        ]
        self.size = sum(sizes)
        double = any(float_info(dtype).bits == 64 for dtype in dtypes)
        self.dtype = np.dtype(np.float64 if double else np.float32)

    def pack(self, arrays: Sequence[Any], *, dual: bool = False) -> Vector:
        """The vector of some arrays shaped like the leaves. Dual vectors are float64."""
        dtype = np.dtype(np.float64) if dual else self.dtype
        parts = []
        for leaf, array in zip(self.leaves, arrays, strict=True):
            if leaf.is_complex:
                part = np.asarray(array, np.result_type(dtype, np.complex64)).ravel()
                parts.append((part.conj() if dual else part).view(dtype))
            else:
                parts.append(np.asarray(array).real.astype(dtype, copy=False).ravel())
        return parts[0] if len(parts) == 1 else np.concatenate([np.zeros(0, dtype), *parts])

    def unpack(self, vector: Vector, *, dual: bool = False) -> list[Any]:
        """The arrays of a vector, each rounded to its own dtype."""
        arrays = []
        for leaf in self.leaves:
            part = vector[leaf.span]
            if leaf.is_complex:
                part = part[::2] + (-1j if dual else 1j) * part[1::2]
            array = part.astype(leaf.dtype, copy=False).reshape(leaf.shape)
            arrays.append(jax.device_put(array, leaf.sharding) if leaf.sharding else array)
        return arrays

    def rounded(self, vector: Vector) -> Vector:
        """The nearest vector that the leaves' dtypes can hold."""
        if all(leaf.dtype == self.dtype for leaf in self.leaves):
            return vector.astype(self.dtype, copy=False)
        return self.pack(self.unpack(vector))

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


def _sharding(leaf: Any) -> Any:
    sharding = getattr(leaf, "sharding", None)
    return sharding if isinstance(getattr(sharding, "mesh", None), jax.sharding.Mesh) else None
