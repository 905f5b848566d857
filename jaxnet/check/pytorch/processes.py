"""Refusing a program that spans several processes, of which each rank would see only its part."""

from importlib import import_module
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from jaxnet.check.attempts import Unsupported
from jaxnet.check.pytorch.compiler import run_eagerly
from jaxnet.check.pytorch.settings import enter_mode
from jaxnet.check.undo import UndoLog

_ADVICE = {
    "DTensor": "check it on plain tensors",
    "DistributedDataParallel": "check its .module",
    "FullyShardedDataParallel": "check the model before it is sharded",
    "FSDPModule": "check the model before it is sharded",
}
"""For each class whose gradients span the ranks, what to do instead."""


def refuse_distributed(item: object) -> None:
    """Raise if this tensor or module is spread over the ranks of a process group."""
    for kind in type(item).__mro__:
        if advice := _ADVICE.get(kind.__name__):
            raise _refusal(f"holds a {kind.__name__}", advice)


def refuse_collectives(undo: UndoLog) -> None:
    """Until the rollback, raise in place of any collective, so that no rank waits for another."""
    group = torch.distributed
    if group.is_available() and group.is_initialized() and group.get_world_size() > 1:
        import_module("torch._dynamo")  # it never again compiles what it has met under a mode
        run_eagerly(undo)
        enter_mode(undo, _NoCollectives())


class _NoCollectives(TorchDispatchMode):  # type: ignore[misc]
    supports_higher_order_operators = True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if "c10d" in func.namespace or func.namespace == "symm_mem":
            name = str(func).split(".")[1].strip("_")
            raise _refusal(f"issues the collective {name}", "check it in a single process")
        return func(*args, **(kwargs or {}))


def _refusal(cause: str, advice: str) -> Unsupported:
    return Unsupported(
        f"the function {cause}, and one rank cannot judge a gradient that spans several; {advice}"
    )
