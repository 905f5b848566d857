"""Autograd's graph, and the tensors that an operator takes and gives."""

from collections.abc import Iterable, Iterator
from typing import Any, TypeAlias

import torch

Tensor: TypeAlias = Any
Module: TypeAlias = Any
Node: TypeAlias = Any


def nodes_behind(tensors: Iterable[Tensor], ends: Iterable[Node] = ()) -> list[Node]:
    """The nodes of their graph, each once, short of the `ends`."""
    return nodes_from((tensor.grad_fn for tensor in tensors), ends)


def nodes_from(nodes: Iterable[Node], ends: Iterable[Node] = ()) -> list[Node]:
    """These nodes and all that they send a gradient to, each once, short of the `ends`."""
    waiting, seen, found = list(nodes), {None, *ends}, []
    while waiting:
        if (node := waiting.pop()) not in seen:
            seen.add(node)
            found.append(node)
            waiting += [following for following, _ in node.next_functions]
    return found


def leaves_among(nodes: Iterable[Node]) -> dict[int, Tensor]:
    """The leaves whose `.grad` these nodes add to, by their `id`."""
    return {id(a.variable): a.variable for a in nodes if type(a).__name__ == "AccumulateGrad"}


def leaves_behind(tensors: Iterable[Tensor]) -> dict[int, Tensor]:
    """The leaves of their graph, and those of them that are leaves themselves, by their `id`."""
    tensors = list(tensors)
    return {id(a): a for a in tensors if a.is_leaf} | leaves_among(nodes_behind(tensors))


def tensors_in(item: Any) -> Iterator[Tensor]:
    """Those in the arguments or the result of an operator."""
    if isinstance(item, torch.Tensor):
        yield item
    elif isinstance(item, tuple | list | dict):
        for part in item.values() if isinstance(item, dict) else item:
            yield from tensors_in(part)


def is_unpacked(tensor: Tensor) -> bool:
    """Whether it is a saved leaf's copy, as from offloading, whose gradient goes to that leaf."""
    is_plain = type(tensor) is torch.Tensor and tensor.layout == torch.strided
    has_graph = not (tensor.is_inference() or torch.is_inference_mode_enabled())
    if not (is_plain and has_graph and tensor.is_leaf and tensor.requires_grad):
        return False
    return torch.autograd.graph.get_gradient_edge(tensor).node.variable is not tensor


def is_transformed(tensor: Tensor) -> bool:
    """Whether it stands for another inside `vmap`, `grad` or the like of `torch.func`."""
    return torch.func.debug_unwrap(tensor) is not tensor
