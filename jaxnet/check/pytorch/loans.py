"""The user's modules, tensors and random state, borrowed for a while and put back as they were."""

from contextlib import ExitStack
from typing import Any, TypeAlias

import torch

Tensor: TypeAlias = Any
Module: TypeAlias = Any

RandomState: TypeAlias = list[tuple[Any, Tensor]]
"""Generators, each with its state."""


class Loan(ExitStack):
    """Whatever happens to the things that are borrowed is undone at the end of the block.

    A weight stays the very object that the user's code knows, and only holds other numbers. So
    code that finds it by any route, and at any time, as a recomputation does, sees those numbers.
    """

    def __init__(self, random: RandomState) -> None:
        super().__init__()
        self.borrowed: dict[int, Any] = {}
        self.callback(set_random_state, random_state())
        self.callback(torch.clear_autocast_cache)  # it holds casts of weights by their identity
        torch.clear_autocast_cache()
        set_random_state(random)

    def attributes(self, owner: Any) -> None:
        """Borrow an object's attributes, and the contents of those that are dicts or lists."""
        self.borrowed[id(owner)] = owner
        own = vars(owner)
        held = [(a, a.copy()) for a in (own, *own.values()) if isinstance(a, dict | list)]
        self.callback(_refill, held)

    def tensor(self, tensor: Tensor, values: Tensor) -> None:
        """Let a leaf hold `values`, and no gradient."""
        self.attributes(tensor)
        self.callback(_put_back, tensor, tensor.data, tensor.grad, tensor.requires_grad)
        tensor.grad, tensor.data = None, values
        own_main_grad(tensor)


def gradient_in(leaf: Tensor) -> Tensor | None:
    """What training would step by: `.grad`, plus the `main_grad` that fused kernels add to."""
    found = [] if getattr(leaf, "grad_added_to_main_grad", False) else [leaf.grad]
    parts = [part for part in (*found, getattr(leaf, "main_grad", None)) if part is not None]
    return sum(part.detach().to_dense() for part in parts) if parts else None  # a sum is a copy


def clear_gradient(leaf: Tensor) -> None:
    leaf.grad = None
    if (main := getattr(leaf, "main_grad", None)) is not None:
        main.zero_()


def own_main_grad(leaf: Tensor) -> None:
    """Give a leaf zeros in place of a `main_grad` that is the user's."""
    if (main := getattr(leaf, "main_grad", None)) is not None:
        leaf.main_grad = torch.zeros_like(main, dtype=torch.promote_types(main.dtype, leaf.dtype))


def random_state() -> RandomState:
    """That of PyTorch's own generators. A GPU has one only once it is in use."""
    generators = torch.default_generator, *torch.cuda.default_generators
    return [(generator, generator.get_state()) for generator in generators]


def set_random_state(state: RandomState) -> None:
    for generator, values in state:
        generator.set_state(values)


def has_drawn(state: RandomState) -> bool:
    """Whether a generator has moved on from this state."""
    return not all(torch.equal(generator.get_state(), values) for generator, values in state)


def _put_back(tensor: Tensor, data: Tensor, grad: Tensor | None, requires_grad: bool) -> None:
    tensor.grad, tensor.data = None, data
    tensor.requires_grad_(requires_grad).grad = grad


def _refill(held: list[tuple[Any, Any]]) -> None:
    for container, contents in held:
        if container or contents:
            container.clear()
            (container.update if isinstance(container, dict) else container.extend)(contents)
