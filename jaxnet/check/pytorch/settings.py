"""Changing PyTorch's settings, modes and methods until an undo log is rolled back."""

import threading
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.overrides import _get_current_function_mode_stack
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode_stack

from jaxnet.check.undo import UndoLog

FUNCTIONS = torch.autograd.function._SingleLevelFunction
"""The class whose `apply` every `Function.apply` calls, even one that was bound earlier."""


def enable_gradients(undo: UndoLog) -> None:
    """Leave any `no_grad` or `inference_mode` that is in force."""
    undo.add(torch.set_grad_enabled, torch.is_grad_enabled())
    if torch.is_inference_mode_enabled():
        (guard := torch.inference_mode(False)).__enter__()
        undo.add(guard.__exit__, None, None, None)
    torch.set_grad_enabled(True)


def set_autocast(undo: UndoLog, device: str, dtype: Any) -> None:
    """Turn `autocast` on for one type of device."""
    undo.add(torch.set_autocast_enabled, device, torch.is_autocast_enabled(device))
    undo.add(torch.set_autocast_dtype, device, torch.get_autocast_dtype(device))
    torch.set_autocast_enabled(device, True)
    torch.set_autocast_dtype(device, dtype)


def keep_backward_in_thread(undo: UndoLog) -> None:
    """Have this thread run its backward passes itself, which on an accelerator it would not."""
    undo.add(torch.autograd.set_multithreading_enabled, torch._C._is_multithreading_enabled())
    torch.autograd.set_multithreading_enabled(False)


def enter_dual_level(undo: UndoLog) -> None:
    """Start forward mode."""
    forward_ad, outer = torch.autograd.forward_ad, torch.autograd.forward_ad._current_level
    undo.add(lambda: forward_ad._current_level > outer and forward_ad.exit_dual_level())
    forward_ad.enter_dual_level()


def enter_mode(undo: UndoLog, mode: Any) -> None:
    """Put a `TorchFunctionMode` or a `TorchDispatchMode` on this thread's stack."""
    if isinstance(mode, TorchDispatchMode):
        undo.add(_leave_dispatch_mode, mode)
    else:
        undo.add(_set_function_modes, _get_current_function_mode_stack())
    mode.__enter__()


def intercept(undo: UndoLog, owner: type, name: str, handler: Callable[..., Any]) -> None:
    """Send this thread's calls of a method, which no mode sees, to `handler(method, *args)`.

    The first of `args` is the object or, for `apply` and `__new__`, the class.
    """
    thread, own = threading.get_ident(), vars(owner).get(name)

    def method(first: Any, *args: Any, **kwargs: Any) -> Any:
        if name == "apply":
            return (own.__get__(None, first) if own else super(owner, first).apply)(*args, **kwargs)  # type: ignore[arg-type]
        return original(first, *args, **kwargs)

    def intercepted(*args: Any, **kwargs: Any) -> Any:
        is_ours = not torch.compiler.is_dynamo_compiling() and threading.get_ident() == thread
        return (partial(handler, method) if is_ours else method)(*args, **kwargs)

    original = getattr(owner, name)
    undo.add(_set_method, owner, name, own)
    setattr(owner, name, classmethod(intercepted) if name == "apply" else intercepted)


def _set_method(owner: type, name: str, method: Any) -> None:
    if method is not None:
        setattr(owner, name, method)
    elif name in vars(owner):
        delattr(owner, name)


def _leave_dispatch_mode(mode: Any) -> None:
    if mode in _get_current_dispatch_mode_stack():
        mode.__exit__(None, None, None)


def _set_function_modes(modes: list[Any]) -> None:
    while torch._C._len_torch_function_stack():
        torch._C._pop_torch_function_stack()
    for mode in modes:
        torch._C._push_on_torch_function_stack(mode)
