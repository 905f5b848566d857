"""Arrays that are sharded over explicit mesh axes, as `jax.make_mesh` makes them by default."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
from jax.sharding import PartitionSpec, auto_axes, get_abstract_mesh, use_abstract_mesh

from jaxnet.core.trees import Tree, is_traced

T = TypeVar("T")


def with_automatic_axes(function: Callable[..., T], *args: Tree) -> T:
    """`function(*args)`, with the compiler left to place whatever is explicitly sharded.

    Under explicit axes, each sum over a sharded batch would have to say where its result goes.
    Here every device gets all of the results.
    """
    sharded = explicitly_sharded(args)
    if not sharded:
        return function(*args)
    automatic: Callable[..., T] = auto_axes(function, out_sharding=PartitionSpec())
    if not get_abstract_mesh().empty:
        return automatic(*args)
    if is_traced(args):
        with use_abstract_mesh(jax.typeof(sharded[0]).sharding.mesh):
            return automatic(*args)
    with jax.set_mesh(sharded[0].sharding.mesh):
        return automatic(*args)


def explicitly_sharded(tree: Tree) -> list[Any]:
    """The leaves that lie on a mesh with an explicit axis."""
    arrays = [leaf for leaf in jax.tree.leaves(tree) if isinstance(leaf, jax.Array)]
    return [array for array in arrays if jax.typeof(array).sharding.mesh.explicit_axes]
