"""PyTorch's default generators of random numbers, on the CPU and on any accelerator."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple, TypeAlias

import torch

from jaxnet.check.pytorch.graphs import Tensor
from jaxnet.check.undo import UndoLog


class Generator(NamedTuple):
    """How to read and set a generator's state, and a state that it had."""

    get: Callable[[], Tensor]
    set: Callable[[Tensor], None]
    state: Tensor


RandomState: TypeAlias = Sequence[Generator]


def random_state() -> RandomState:
    """That of the CPU, and then of each device of an accelerator that is in use."""
    pairs = [(torch.get_rng_state, torch.set_rng_state)]
    if (accelerator := torch.accelerator.current_accelerator()) is not None:
        backend = torch.get_device_module(accelerator)
        is_in_use = getattr(backend, "is_initialized", backend.is_available)()
        for device in range(backend.device_count() if is_in_use else 0):
            get, put = backend.get_rng_state, backend.set_rng_state
            pairs.append((partial(get, device=device), partial(put, device=device)))
    return [Generator(get, put, get()) for get, put in pairs]


def set_random_state(random: RandomState) -> None:
    for generator in random:
        generator.set(generator.state)


def hold_random_state(undo: UndoLog, random: RandomState) -> None:
    """Set these generators, and put their present state back at the rollback."""
    undo.add(set_random_state, [a._replace(state=a.get()) for a in random])
    set_random_state(random)


def has_advanced(random: RandomState) -> bool:
    """Whether any of these generators has left that state."""
    return not all(torch.equal(generator.get(), generator.state) for generator in random)
