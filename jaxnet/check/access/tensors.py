"""Finding and copying PyTorch's tensors, without importing PyTorch."""

import sys
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any

import jax
import numpy as np

from jaxnet.check.access.adapters import is_float, is_tensor
from jaxnet.check.signatures import closed_over, is_module
from jaxnet.core.trees import Tree, is_array, is_inexact, partition

ALIGNMENT = 64
"""A copy of a view starts as far past a multiple of this as the view does."""

DEEPEST = 4
"""Results are looked for through this many objects that JAX does not know, one inside another."""


def has_tensors(tree: Tree) -> bool:
    """Whether any leaf is a tensor."""
    return any(map(is_tensor, jax.tree.leaves(tree)))


def is_pytorch(f: Callable[..., Any], args: tuple[Tree, ...]) -> bool:
    """Whether `f(*args)` is PyTorch's to differentiate."""
    if "torch" not in sys.modules:
        return False
    leaves = jax.tree.leaves(args)
    if not any(
        is_array(a) or is_inexact(a) for a in leaves if not is_tensor(a)
    ):  # all that it differentiates may be inside objects
        leaves += [*jax.tree.leaves(opened(args)), *closed_over(f).values()]
    return any(is_tensor(a) or is_module(a) for a in (f, getattr(f, "__self__", None), *leaves))


def opened(tree: Tree, depth: int = DEEPEST) -> Tree:
    """The tree with a dict or a tuple for each other object that holds floats, as a dataclass."""

    def inside(leaf: Any) -> Tree:
        if is_tensor(leaf) or hasattr(leaf, "dtype") or isinstance(leaf, ModuleType) or not depth:
            return leaf
        parts: Tree = None
        if isinstance(leaf, Mapping):
            parts = {str(key): value for key, value in leaf.items()}
        elif isinstance(leaf, tuple | list):
            parts = tuple(leaf)
        elif not callable(leaf):
            names = getattr(leaf, "__dataclass_fields__", None) or getattr(leaf, "__dict__", ())
            parts = {name: getattr(leaf, name, None) for name in names}
        arrays = partition(opened(parts, depth - 1), _is_array)[0]
        return arrays if jax.tree.leaves(arrays) else leaf

    return jax.tree.map(inside, with_tuples(tree))


def copied(tree: Tree, like: Tree = None) -> Tree:
    """The tree with a copy of each float tensor, outside any graph, that nobody else will change.

    A copy has the strides of its twin in `like`, if that is given.
    """

    def copy(leaf: Any, twin: Any) -> Any:
        if not (is_tensor(leaf) and is_float(leaf)):
            return leaf
        leaf = leaf.detach().to_dense()
        return leaf.clone() if like is None else copy_like(leaf, twin)

    tree = with_tuples(tree)
    return jax.tree.map(copy, tree, tree if like is None else like)


def private(tree: Tree) -> Tree:
    """The tree with a copy of each NumPy array and tensor, for code that may write to them."""

    def copy(leaf: Any) -> Any:
        if is_tensor(leaf):
            return copy_like(leaf, leaf)
        return leaf.copy("K") if isinstance(leaf, np.ndarray) else leaf

    return jax.tree.map(copy, tree)


def with_tuples(tree: Tree, kind: type = tuple) -> Tree:
    """The tree with plain tuples for PyTorch's own, which JAX does not open or cannot refill."""

    def is_its_own(node: Any) -> bool:
        return isinstance(node, kind) and type(node).__module__.startswith("torch")

    return jax.tree.map(lambda a: tuple(a) if is_its_own(a) else a, tree, is_leaf=is_its_own)


def detached(tree: Tree) -> Tree:
    """The tree with its tensors outside the graph. They share their memory with the user's."""

    def detach(tensor: Any) -> Any:
        is_sparse = is_float(tensor) and tensor.layout != sys.modules["torch"].strided
        if is_sparse or tensor.is_nested:
            came = "is nested" if tensor.is_nested else f"has the layout {tensor.layout}"
            raise TypeError(
                f"a tensor {came}, expected a dense one; check_vjp and search also take sparse "
                "floats, and nested ones with the layout torch.jagged"
            )
        return tensor.detach()

    return jax.tree.map(lambda leaf: detach(leaf) if is_tensor(leaf) else leaf, tree)


def copy_like(tensor: Any, like: Any) -> Any:
    """A copy with the strides and the alignment of `like`, unless its entries share memory."""
    torch = sys.modules["torch"]
    if like.layout != torch.strided or _is_usual(like) & _is_usual(tensor):
        return tensor.clone()
    if overlaps(like) or not like.numel():
        return torch.empty_like(like, dtype=tensor.dtype).copy_(tensor)
    offset = like.storage_offset() and (like.storage_offset() % ALIGNMENT or ALIGNMENT)
    length = offset + reach_of(like)
    memory = (tensor.new_zeros if length > like.numel() else tensor.new_empty)(length)
    return memory.as_strided(like.shape, like.stride(), offset).detach().copy_(tensor)


def reach_of(tensor: Any) -> int:
    """How many places in memory lie from a tensor's first entry to its last."""
    pairs = zip(tensor.stride(), tensor.shape, strict=True)
    return int(1 + sum(stride * (length - 1) for stride, length in pairs)) if tensor.numel() else 0


def overlaps(tensor: Any) -> bool:
    """Whether entries may share their place in memory, as those of an expanded tensor do."""
    reach = 1
    for stride, length in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if length > 1 and stride < reach:
            return True
        reach += stride * max(length - 1, 0)
    return False


def _is_usual(tensor: Any) -> bool:
    return bool(tensor.is_contiguous() and not tensor.storage_offset())


def _is_array(leaf: Any) -> bool:
    return is_tensor(leaf) or (isinstance(leaf, jax.Array) and is_inexact(leaf))
