"""Any value as a pytree of its arrays, so that it comes out of a `scan` as it went in."""

from dataclasses import dataclass
from typing import Any

import jax

from jaxnet.core.trees import Tree, is_array


@jax.tree_util.register_pytree_node_class
@dataclass(frozen=True, eq=False)
class Frozen:
    """Holds a value untouched, until JAX takes it apart.

    From then on `content` is a list of its arrays, and `frame` is all the rest, which JAX leaves
    static: shapes, flags, and the order of each dict.
    """

    content: Any
    frame: Any = None

    def tree_flatten(self) -> tuple[list[Any], Any]:
        if self.frame is not None:
            return self.content, self.frame
        leaves, structure = jax.tree.flatten(_in_order(self.content))
        others = tuple(None if is_array(leaf) else leaf for leaf in leaves)
        return list(filter(is_array, leaves)), (structure, others)

    @classmethod
    def tree_unflatten(cls, frame: Any, arrays: Any) -> "Frozen":
        return cls(list(arrays), frame)


def freeze(value: Any) -> Frozen:
    """`value` in a form that `jit`, `scan` and `vmap` can give back."""
    return Frozen(value)


def thaw(frozen: Frozen) -> Any:
    """The value that was frozen, with whatever arrays JAX has put in it since."""
    if frozen.frame is None:
        return frozen.content
    (structure, others), arrays = frozen.frame, iter(frozen.content)
    return structure.unflatten(next(arrays) if other is None else other for other in others)


@jax.tree_util.register_pytree_node_class
@dataclass(frozen=True)
class _Unsorted:
    """A dict whose keys JAX does not sort. It comes back as the plain dict."""

    entries: dict[Any, Any]

    def tree_flatten(self) -> tuple[list[Any], Any]:
        return _in_order(list(self.entries.values())), tuple(self.entries)

    @classmethod
    def tree_unflatten(cls, keys: Any, values: Any) -> dict[Any, Any]:
        return dict(zip(keys, values, strict=True))


def _in_order(tree: Tree) -> Tree:
    def is_dict(node: object) -> bool:
        return type(node) is dict

    return jax.tree.map(lambda a: _Unsorted(a) if is_dict(a) else a, tree, is_leaf=is_dict)
