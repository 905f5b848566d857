"""Data parallelism: every device holds the run, and works on part of each batch.

The program is the one for a single device. The compiler splits it and adds the sums across
devices, which is why batch norm and dropout need no code of their own here.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import multihost_utils
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from jaxnet.core.trees import Tree

AXIS = "jaxnet_examples"


def in_a_row(mesh: Mesh) -> Mesh:
    """The devices of `mesh` along one automatic axis, whatever axes it came with."""
    if not isinstance(mesh, Mesh):
        raise TypeError(
            f"mesh is of type {type(mesh).__name__}, expected a jax.sharding.Mesh such as "
            "jax.make_mesh((jax.device_count(),), ('data',))"
        )
    return Mesh(mesh.devices.reshape(-1), (AXIS,), axis_types=(AxisType.Auto,))


def split_rows(batch: Tree) -> Tree:
    """Under a mesh from `in_a_row`, give each device its share of the examples."""
    return _constrained(batch, PartitionSpec(AXIS))


def keep_whole(tree: Tree) -> Tree:
    """Under a mesh from `in_a_row`, give each device all of `tree`."""
    return _constrained(tree, PartitionSpec())


def to_mesh(tree: Tree, mesh: Mesh | None, split: int | None = None) -> Tree:
    """`tree` on the devices. Each gets a copy, or its share of the axis `split` if that is even.

    Every process has the whole tree, and supplies its own devices. An array that is already
    divided among the devices of one process stays divided.
    """
    if mesh is None:
        return jax.tree.map(lambda a: a if isinstance(a, jax.Array) else jax.device_put(a), tree)

    def place(leaf: Any) -> Any:
        divided = isinstance(leaf, jax.Array) and not leaf.is_fully_replicated
        axis = 0 if divided and split is None and not mesh.is_multi_process else split
        even = axis is not None and leaf.shape[axis] % mesh.size == 0
        sharding = NamedSharding(
            mesh, PartitionSpec(*[None] * (axis or 0), AXIS) if even else PartitionSpec()
        )
        if sharding.is_fully_addressable:
            return jax.device_put(leaf, sharding)
        return _through_host(
            leaf, lambda a: jax.make_array_from_process_local_data(sharding, a, a.shape)
        )

    return jax.tree.map(place, tree)


def using(mesh: Mesh | None) -> AbstractContextManager[Any]:
    """The context in which compiled code splits its batches over `mesh`."""
    return nullcontext() if mesh is None else jax.set_mesh(mesh)


def from_mesh(tree: Tree) -> Tree:
    """`tree` in ordinary arrays, which belong to this process and are tied to no device."""
    return _through_host(tree, jnp.asarray)


def on_host(leaf: Any) -> np.ndarray:
    """The values of `leaf`, or the bits of a key."""
    return np.asarray(gathered(jax.random.key_data(leaf) if is_key(leaf) else leaf))


def gathered(tree: Tree) -> Tree:
    """`tree` with the parts that other processes hold. If there are any, they must all ask."""

    def gather(leaf: Any) -> Any:
        if not isinstance(leaf, jax.Array) or leaf.is_fully_addressable or leaf.is_fully_replicated:
            return leaf
        return multihost_utils.process_allgather(leaf, tiled=True)

    return tree if jax.process_count() == 1 else jax.tree.map(gather, tree)


def is_key(leaf: Any) -> bool:
    """Whether `leaf` is a typed random key, or an array of them."""
    return isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _constrained(tree: Tree, spec: PartitionSpec) -> Tree:
    if AXIS not in jax.sharding.get_abstract_mesh().axis_names:
        return tree
    return lax.with_sharding_constraint(tree, spec)


def _through_host(tree: Tree, place: Callable[[np.ndarray], jax.Array]) -> Tree:
    def move(leaf: Any) -> jax.Array:
        array = place(on_host(leaf))
        if is_key(leaf):
            array = jax.random.wrap_key_data(array, impl=jax.random.key_impl(leaf))
        return array

    return jax.tree.map(move, tree)
