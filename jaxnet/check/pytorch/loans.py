"""The user's modules, tensors and random state, borrowed for a while and put back as they were."""

from contextlib import ExitStack
from typing import Any, TypeAlias

import torch

from jaxnet.check.access.adapters import are_equal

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
        self._values: dict[int, Tensor] = {}
        self.callback(set_random_state, random_state())
        self.callback(torch.clear_autocast_cache)  # it holds casts of weights by their identity
        torch.clear_autocast_cache()
        set_random_state(random)

    def tensor(self, tensor: Tensor, values: Tensor) -> None:
        """Let a leaf hold `values`, and no gradient."""
        keep_attributes(tensor, self)
        self.callback(_put_back, tensor, tensor.data, tensor.grad, tensor.requires_grad)
        tensor.grad, tensor.data = None, values
        own_main_grad(tensor)

    def tensor_as_it_is(self, tensor: Tensor) -> None:
        """The same in the middle of a call, where a leaf cannot be given other memory."""
        keep_attributes(tensor, self)
        self._values[id(tensor)] = torch.func.debug_unwrap(tensor.detach().clone())
        self.callback(self._write_back, tensor, tensor.grad)
        tensor.grad = None
        own_main_grad(tensor)

    def has_changed(self, tensor: Tensor) -> bool:
        """Whether a leaf that was borrowed as it is holds other numbers now."""
        return not are_equal(tensor.detach(), self._values[id(tensor)])

    def forget_values(self, tensor: Tensor) -> None:
        """Let a leaf that was borrowed as it is keep whatever it is given."""
        del self._values[id(tensor)]

    def _write_back(self, tensor: Tensor, grad: Tensor | None) -> None:
        if id(tensor) in self._values and self.has_changed(tensor):
            values = self._values[id(tensor)]
            tensor.data = tensor.data.copy_(values) if values.shape == tensor.shape else values
        tensor.grad = grad


def keep_attributes(owner: Any, undo: ExitStack) -> None:
    """Have an object's attributes put back, and the contents of those that are dicts or lists."""
    own = vars(owner)
    undo.callback(
        _refill, [(a, a.copy()) for a in (own, *own.values()) if isinstance(a, dict | list)]
    )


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
