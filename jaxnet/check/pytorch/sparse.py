"""Sparse arguments, as functions of the values that they store."""

from collections.abc import Callable
from typing import Any

import jax
import torch

from jaxnet.check.access.adapters import is_float, is_tensor
from jaxnet.check.pytorch.loans import Tensor
from jaxnet.core.trees import Tree


def is_sparse(leaf: Any) -> bool:
    return is_tensor(leaf) and is_float(leaf) and leaf.layout != torch.strided


def values_of(args: tuple[Tree, ...]) -> tuple[Tree, ...]:
    """The arguments with each sparse tensor's values in its place."""

    def values(x: Tensor) -> Tensor:
        stored = x.detach().coalesce() if x.is_sparse else x.detach()
        return stored.values().clone().requires_grad_(x.requires_grad)

    return tuple(jax.tree.map(lambda leaf: values(leaf) if is_sparse(leaf) else leaf, args))


def on_values(f: Callable[..., Tree], like: tuple[Tree, ...]) -> Callable[..., Tree]:
    """`f` as a function of `values_of(like)`."""

    def again(*args: Tree) -> Tree:
        return f(*jax.tree.map(lambda a, x: _like(a, x) if is_sparse(x) else a, args, like))

    return again


def _like(values: Tensor, x: Tensor) -> Tensor:
    if x.is_sparse:
        return torch.sparse_coo_tensor(x.detach().coalesce().indices(), values, x.shape).coalesce()
    is_by_rows = x.layout in (torch.sparse_csr, torch.sparse_bsr)
    indices = (
        (x.crow_indices(), x.col_indices()) if is_by_rows else (x.ccol_indices(), x.row_indices())
    )
    return torch.sparse_compressed_tensor(*indices, values, x.shape, layout=x.layout)
