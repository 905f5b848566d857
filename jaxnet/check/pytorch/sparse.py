"""Sparse and jagged arguments, as functions of the values that they store."""

from collections.abc import Callable
from operator import attrgetter
from typing import Any

import jax
import torch

from jaxnet.check.access.adapters import is_float, is_tensor
from jaxnet.check.pytorch.graphs import Tensor
from jaxnet.core.trees import Tree, refill


def is_sparse(leaf: Any) -> bool:
    return is_tensor(leaf) and is_float(leaf) and leaf.layout != torch.strided


def values_of(args: tuple[Tree, ...]) -> tuple[Tree, ...]:
    """The arguments with each sparse tensor's values in its place."""

    def values(x: Tensor) -> Tensor:
        stored = x.detach().coalesce() if x.is_sparse else x.detach()
        return stored.values().detach().clone().requires_grad_(x.requires_grad)

    return tuple(jax.tree.map(lambda leaf: values(leaf) if is_sparse(leaf) else leaf, args))


def on_values(f: Callable[..., Tree], args: tuple[Tree, ...]) -> Callable[..., Tree]:
    """`f` as a function of `values_of(args)`."""
    likes = [leaf.detach() if is_sparse(leaf) else None for leaf in jax.tree.leaves(args)]

    def again(*args: Tree) -> Tree:
        pairs = zip(jax.tree.leaves(args), likes, strict=True)
        return f(*refill(args, (a if x is None else _like(a, x) for a, x in pairs)))

    return again


def dense(y: Tensor) -> Tensor:
    """An output as an ordinary tensor. A nested one's parts are joined."""
    return torch.cat([part.flatten() for part in y.unbind()]) if y.is_nested else y.to_dense()


def constructor_of(x: Tensor) -> tuple[str, dict[str, Any]]:
    """The function of `torch` that makes such a tensor, and all its keywords but `values`."""
    if x.layout == torch.jagged:
        axis = next(i for i, size in enumerate(x.shape) if not isinstance(size, int))
        keywords = {"offsets": x.offsets(), "lengths": x.lengths(), "jagged_dim": axis}
        return "nested.nested_tensor_from_jagged", keywords
    keywords = {"size": tuple(x.shape), "check_invariants": False}
    if x.is_sparse:
        indices = x.coalesce().indices()
        return "sparse_coo_tensor", keywords | {"indices": indices, "is_coalesced": True}
    is_by_rows = x.layout in (torch.sparse_csr, torch.sparse_bsr)
    return "sparse_compressed_tensor", keywords | {
        "compressed_indices": x.crow_indices() if is_by_rows else x.ccol_indices(),
        "plain_indices": x.col_indices() if is_by_rows else x.row_indices(),
        "layout": x.layout,
    }


def _like(values: Tensor, x: Tensor) -> Tensor:
    name, keywords = constructor_of(x)
    return attrgetter(name)(torch)(values=values, **keywords)
