"""Handing operators a stand-in for a tensor that came by a route on which it was not rebound."""

import operator
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.nn.modules.module import _global_forward_pre_hooks

from jaxnet.check.attempts import undoing
from jaxnet.check.pytorch import settings
from jaxnet.check.pytorch.graphs import Module, Tensor, is_unpacked, leaves_behind, tensors_in
from jaxnet.check.pytorch.loans import Loan
from jaxnet.check.undo import UndoLog


class Substitution(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """Borrows each module and tensor of the user's just before the function uses it.

    What another thread does is left alone, unless it calls a module on this call's tensors.
    """

    def __init__(self, loan: Loan) -> None:
        super().__init__()
        self.loan, self._thread = loan, threading.get_ident()
        self._known = dict[int, weakref.ref[Tensor]]()

    @contextmanager
    def in_force(self) -> Iterator[None]:
        with undoing() as undo:
            self.start(undo)
            yield

    def start(self, undo: UndoLog) -> None:
        """Be in force until the rollback."""
        undo.add(_global_forward_pre_hooks.pop, self, None)
        _global_forward_pre_hooks[self] = self._before_module
        settings.keep_backward_in_thread(undo)
        settings.intercept(undo, settings.FUNCTIONS, "apply", self._intercepted)
        settings.intercept(undo, torch.jit.ScriptFunction, "__call__", self._intercepted)
        settings.enter_mode(undo, self)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_dynamo_compiling():  # compiled code gets only what was rebound
            return func(*args, **(kwargs or {}))
        return self.call(func, args, kwargs or {})

    def call(self, func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        """One call of an operator, a `Function` or a scripted function."""
        given = set[int]()
        result = func(*self._swapped(args, given), **(kwargs and self._swapped(kwargs, given)))
        for tensor in tensors_in(result):
            if id(tensor) not in given:
                self.know(tensor)
        return result

    def know(self, tensor: Tensor) -> None:
        """Take it for the call's own."""
        self._known[id(tensor)] = weakref.ref(tensor)

    def is_known(self, tensor: Tensor) -> bool:
        """Whether the check has made a tensor for this call, or has seen an operator make it."""
        known = self._known.get(id(tensor))
        return (known is not None and known() is tensor) or id(tensor) in self.loan.own

    def stand_in_for(self, tensor: Tensor) -> Tensor:
        return self.loan.stand_in_for(tensor)

    def meet(self, module: Module) -> None:
        """Borrow all that a module holds."""
        for tensor in self.loan.meet(module, self.is_own):
            self.loan.stand_in_for(tensor)

    def is_own(self, tensor: Tensor) -> bool:
        """Whether a tensor belongs to this call."""
        if self.is_known(tensor) or is_unpacked(tensor):
            return True
        return not self.loan.own.keys().isdisjoint(leaves_behind([tensor]))

    def _intercepted(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return self.call(method, args, kwargs)

    def _before_module(self, module: Module, args: tuple[Any, ...]) -> None:
        if torch.compiler.is_dynamo_compiling() or not self.loan.is_open:
            return
        if threading.get_ident() == self._thread or any(map(self.is_own, tensors_in(args))):
            with torch._C.DisableTorchFunction():
                self.meet(module)

    def _swapped(self, item: Any, given: set[int]) -> Any:
        """The item itself, unless a tensor in it has a stand-in. Each `id` joins `given`."""
        if isinstance(item, torch.Tensor):
            given.add(id(item))
            return self.stand_in_for(item)
        if (kind := type(item)) not in (tuple, list, dict):
            return item
        old = list(item.values()) if kind is dict else item
        new = [self._swapped(part, given) for part in old]
        if all(map(operator.is_, old, new)):
            return item
        return dict(zip(item, new, strict=True)) if kind is dict else kind(new)
