"""PyTorch code in float64 throughout, though it asks for float32 on the way, as most norms do."""

from typing import Any

import torch

_AS_THEY_ARE = "view", "rand", "normal", "bernoulli"
"""How the names start of what reads bits, or would draw other numbers in another dtype."""


class Promotion(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """Gives float64 wherever float32 is asked for by name."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not asks_for_single(func, args, kwargs):
            return func(*args, **kwargs)
        func = torch.Tensor.double if func is torch.Tensor.float else func
        return func(*map(_wider, args), **{name: _wider(a) for name, a in kwargs.items()})


def asks_for_single(func: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    """Whether a call names float32, and would be the same function in float64."""
    is_named = any(a is torch.float32 for a in (*args, *kwargs.values()))
    return func is torch.Tensor.float or (is_named and not _is_kept(func))


def _is_kept(func: Any) -> bool:
    return str(getattr(func, "__name__", "")).startswith(_AS_THEY_ARE)


def _wider(argument: Any) -> Any:
    return torch.float64 if argument is torch.float32 else argument
