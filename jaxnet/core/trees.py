"""Small helpers for pytrees of arrays."""

from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import keystr

Tree: TypeAlias = Any
"""An array, or any nesting of dicts, lists, tuples and registered classes that holds arrays."""

_ARRAYS = np.ndarray, jax.Array, np.generic


def is_array(leaf: object) -> bool:
    """Whether `leaf` is a JAX or NumPy array."""
    return isinstance(leaf, _ARRAYS)


def is_inexact(leaf: Any) -> bool:
    """Whether `leaf` holds real or complex floats, and so can have a gradient."""
    if hasattr(leaf, "dtype"):
        return bool(jnp.issubdtype(leaf.dtype, jnp.inexact))
    return isinstance(leaf, float | complex)


def is_real(leaf: Any) -> bool:
    """Whether `leaf` holds real floats."""
    return is_inexact(leaf) and not jnp.iscomplexobj(leaf)


def is_traced(tree: Tree) -> bool:
    """Whether `jit`, `vmap` or `grad` hides the value of any leaf."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def on_device(tree: Tree) -> Tree:
    """`tree` in JAX arrays. For a NumPy array, `jnp.asarray` keeps a program for each shape."""
    return jax.tree.map(
        lambda a: (jax.device_put if type(a) is np.ndarray else jnp.asarray)(a), tree
    )


def widen(x: Array) -> Array:
    """`x` in at least float32, for sums that half precision would spoil."""
    x = jnp.asarray(x)
    return x.astype(jnp.promote_types(x.dtype, jnp.float32))


def widen_floats(tree: Tree) -> Tree:
    """`tree` with each float leaf in at least float32."""
    return jax.tree.map(lambda leaf: widen(leaf) if is_inexact(leaf) else jnp.asarray(leaf), tree)


def times(a: Array, b: Array, subscripts: str = "ij,jk->ik") -> Array:
    """A product in at least float32. If either is in bfloat16, the other is rounded to it first."""
    if jnp.bfloat16 not in (a.dtype, b.dtype):
        return jnp.einsum(subscripts, a, b)
    factors = a.astype(jnp.bfloat16), b.astype(jnp.bfloat16)
    return jnp.einsum(subscripts, *factors, preferred_element_type=jnp.float32)


def float_info(dtype: Any) -> Any:
    """`finfo` for any of JAX's float dtypes, bfloat16 included."""
    return jnp.finfo(dtype)  # type: ignore[no-untyped-call]


def cast_like(tree: Tree, like: Tree) -> Tree:
    """`tree` with each leaf in the dtype of its twin in `like`."""
    return jax.tree.map(lambda a, b: jnp.asarray(a, jnp.result_type(b)), tree, like)


def refill(tree: Tree, leaves: Iterable[Any]) -> Tree:
    """`tree` with other leaves, in the order of `jax.tree.leaves`."""
    return jax.tree.unflatten(jax.tree.structure(tree), leaves)


def all_finite(tree: Tree) -> Array:
    """Whether no leaf holds a NaN or an infinity."""
    floats = filter(is_inexact, jax.tree.leaves(tree))
    return jnp.array([jnp.isfinite(leaf).all() for leaf in floats], bool).all()


def shapes(tree: Tree) -> dict[str, tuple[int, ...]]:
    """The shape of each leaf, by its path."""
    return {keystr(path): np.shape(leaf) for path, leaf in jax.tree.leaves_with_path(tree)}


def mismatch(name: str, got: Tree, expected: Tree) -> str | None:
    """The first difference in structure or shape between two trees, in words."""
    have, want = shapes(got), shapes(expected)
    if have.keys() != want.keys():
        came, due = (
            ", ".join(name + path for path in paths) or "nothing" for paths in (have, want)
        )
        return f"got {came}, expected {due}"
    for path, shape in want.items():
        if have[path] != shape:
            return f"{name}{path} has shape {have[path]}, expected {shape}"
    forms: list[Any] = [jax.tree.structure(got), jax.tree.structure(expected)]
    if want and forms[0] != forms[1]:
        return f"{name} is {forms[0]}, expected {forms[1]}"
    return None


def partition(tree: Tree, take: Callable[[Any], bool] = is_inexact) -> tuple[Tree, Tree]:
    """The tree with only the leaves that `take` accepts, and the tree with only the others."""
    return (
        jax.tree.map(lambda leaf: leaf if take(leaf) else None, tree),
        jax.tree.map(lambda leaf: None if take(leaf) else leaf, tree),
    )


def combine(taken: Tree, others: Tree) -> Tree:
    """The inverse of `partition`."""
    return jax.tree.map(lambda a, b: b if a is None else a, taken, others, is_leaf=_is_none)


def gradients_for(
    name: str, gradients: Tree, tree: Tree, is_float: Callable[[Any], bool] = is_inexact
) -> list[Any]:
    """The gradient of each float leaf of `tree`. `gradients` may hold anything for the others."""
    given = dict(jax.tree.leaves_with_path(gradients))
    places = dict(jax.tree.leaves_with_path(tree, is_leaf=_is_none))
    floats = {path: leaf for path, leaf in places.items() if is_float(leaf)}
    if given.keys() - places.keys() or any(
        path not in given or np.shape(given[path]) != np.shape(leaf)
        for path, leaf in floats.items()
    ):
        problem = mismatch(name, gradients, tree)
        raise ValueError(f"the gradient is not shaped like the parameters: {problem}")
    return [given[path] for path in floats]


def find(tree: Tree, *kinds: type) -> list[Any]:
    """The outermost nodes of these classes in `tree`."""
    nodes = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, kinds))
    return [node for node in nodes if isinstance(node, kinds)]


def _is_none(leaf: object) -> bool:
    return leaf is None
