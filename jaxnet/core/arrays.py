"""Data as people hold it, turned into arrays through the array protocol."""

from numbers import Number
from typing import Any

import jax
import numpy as np
from jax.tree_util import keystr

from jaxnet.core.trees import Tree, is_array

_PARTS = np.ndarray, jax.Array


def as_arrays(name: str, tree: Tree) -> Tree:
    """`tree` with each data frame, series, tensor and nested list of numbers as a NumPy array."""
    if is_plain(tree):
        return tree

    def convert(path: Any, leaf: Any) -> Any:
        if is_array(leaf) or not (hasattr(leaf, "__array__") or is_nested_list(leaf)):
            return leaf
        return _numbers(name + keystr(path), leaf)

    return jax.tree.map_with_path(convert, tree, is_leaf=is_nested_list)


def is_plain(tree: Tree) -> bool:
    """Whether it is an array or a tuple of them, as most data is."""
    return is_array(tree) or (type(tree) is tuple and all(isinstance(a, _PARTS) for a in tree))


def as_batch(name: str, batch: Tree) -> Tree:
    """`as_arrays`, but a list such as `[x, target]` holds the parts of a batch, and no rows."""
    if type(batch) is list and len(batch) <= 3:
        return [as_arrays(f"{name}[{index}]", part) for index, part in enumerate(batch)]
    return as_arrays(name, batch)


def is_nested_list(node: Any) -> bool:
    """Whether `node` spells out an array. A tuple does so only if it is flat."""
    if type(node) not in (list, tuple) or not node:
        return False
    first = node[0]
    while type(node) is list and type(first) in (list, tuple) and first:
        first = first[0]
    return isinstance(first, Number | np.generic | str)


def _numbers(name: str, values: Any) -> np.ndarray:
    try:
        array = np.asarray(values)
    except (RuntimeError, TypeError, ValueError) as error:  # PyTorch raises the first two
        raise TypeError(f"{name} cannot be read as one array: {error}") from error
    if array.dtype.kind not in "OSUTMm":
        return array
    if hasattr(values, "columns"):  # a frame whose columns have no dtype in common
        pairs = (
            values.items()
            if hasattr(values, "items")
            else zip(values.columns, array.T, strict=True)
        )
        return np.column_stack([_numbers(f"column {c!r} of {name}", part) for c, part in pairs])
    if label := getattr(values, "name", None):
        name = name if repr(label) in name else f"column {label!r} of {name}"
    for index, entry in np.ndenumerate(np.asarray(values, object)):
        if not isinstance(entry, Number | np.bool_):
            raise TypeError(
                f"{name} holds {entry!r} at index {index}, expected numbers; fill or drop missing "
                "values, and encode text, as np.unique(names, return_inverse=True) does"
            )
    return np.array(array.tolist())
