"""An embedding's `padding_idx`, whose row PyTorch keeps frozen though the output depends on it."""

import inspect
from typing import Any, NamedTuple

import torch

from jaxnet.check.pytorch.graphs import Tensor

_LOOKUPS = torch.nn.functional.embedding, torch.nn.functional.embedding_bag


class Padding(NamedTuple):
    """A padding row that is looked up.

    Attributes:
        weight: The table.
        row: The number of the row.
        by_pytorch: Whether PyTorch's own rule differentiates the lookup, and so gives the row
            nothing. Whatever gradient it then gets comes from other uses, such as a tied head.
    """

    weight: Tensor
    row: int
    by_pytorch: bool


def padding_in(func: Any, args: Any, kwargs: dict[str, Any]) -> list[Padding]:
    """The padding row that a call of an operator looks up, if it does."""
    if func is torch.embedding or func is torch.ops.aten.embedding.default:  # as exported code does
        given = dict(zip(("weight", "input", "padding_idx"), args, strict=False)) | kwargs
        given = given if given.get("padding_idx") != -1 and "input" in given else {}
    elif any(func is lookup for lookup in _LOOKUPS):
        given = inspect.signature(func).bind(*args, **kwargs).arguments
    else:
        return []
    if given.get("padding_idx") is None:
        return []
    row = given["padding_idx"] % len(given["weight"])
    is_used = (torch.func.debug_unwrap(given["input"]) == row).any()
    return [Padding(given["weight"], row, torch.is_grad_enabled())] if is_used else []


def with_row(tensor: Tensor, row: int, values: Any) -> Tensor:
    """A copy with other values in one row."""
    tensor = tensor.clone()
    tensor[row] = values
    return tensor
