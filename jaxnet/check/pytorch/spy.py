"""Seeing what PyTorch code reads beside its arguments, and what else it does, in its first call."""

import re
from collections.abc import Callable, Iterable
from typing import Any
from weakref import WeakValueDictionary

import torch

from jaxnet.check.pytorch import settings
from jaxnet.check.pytorch.compiler import is_compiled_call
from jaxnet.check.pytorch.graphs import Module, Tensor, tensors_in
from jaxnet.check.pytorch.lines import calling_frames
from jaxnet.check.pytorch.loans import Loan, can_borrow
from jaxnet.check.pytorch.padding import Padding, padding_in
from jaxnet.check.pytorch.processes import refuse_distributed
from jaxnet.check.pytorch.promotion import asks_for_single
from jaxnet.check.pytorch.substitution import Substitution
from jaxnet.check.undo import UndoLog

_MAY_DRAW = re.compile(
    "rand|dropout|bernoulli|nomial|normal_?$|uniform|poisson|exponential|gumbel|cauchy|geometric"
    "|gamma$|dirichlet|rrelu|fractional|attention|lstm|gru|rnn"
)
"""What is in the name of each operator that may draw random numbers."""


class Spy(Substitution):
    """It also borrows the weights that `Reach` has not found, and knows what the call has made.

    Attributes:
        direct: The tensors that came to an operator by another route than a module's, by `id`.
        strangers: The tensors inside a graph that seemed to come from nowhere, by `id`.
        made: The parameters that the function makes itself.
        paddings: The padding rows that it looks up.
        narrows: Whether it has asked for float32.
        may_draw: Whether it has called an operator that may draw random numbers.
        is_compiled: Whether it has called anything under `torch.compile`.
        is_in_forward: Whether the forward pass is still going on.
    """

    def __init__(self, loan: Loan) -> None:
        super().__init__(loan)
        self.direct, self.strangers = dict[int, Tensor](), dict[int, Tensor]()
        self.made, self.paddings = list[Tensor](), list[Padding]()
        self.narrows = self.may_draw = self.is_compiled = False
        self.is_in_forward = True
        self._known = WeakValueDictionary[int, Tensor]()

    def start(self, undo: UndoLog) -> None:
        super().start(undo)
        settings.intercept(undo, torch.nn.Parameter, "__new__", self._new_parameter)

    def know(self, tensors: Iterable[Tensor]) -> None:
        """Take these for the call's own."""
        self._known.update((id(tensor), tensor) for tensor in tensors)

    def is_known(self, tensor: Tensor) -> bool:
        return id(tensor) in self._known or id(tensor) in self.loan.own

    def call(self, func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        self.narrows |= asks_for_single(func, args, kwargs)
        self.may_draw |= bool(_MAY_DRAW.search(getattr(func, "__name__", "")))
        self.is_compiled = self.is_compiled or any(map(is_compiled_call, calling_frames()))
        given = list(tensors_in([args, kwargs]))
        result = super().call(func, args, kwargs)
        self.direct |= {id(a): a for a in given if id(a) in self.loan.stand_ins}
        self.paddings += padding_in(func, args, kwargs)
        foreign = {id(a) for a in given if not self.is_known(a)}
        self.know(a for a in tensors_in(result) if id(a) not in foreign)
        return result

    def stand_in_for(self, tensor: Tensor) -> Tensor:
        if self.is_known(tensor):
            return tensor
        refuse_distributed(tensor)
        if (stand_in := super().stand_in_for(tensor)) is not tensor or not self.is_in_forward:
            return stand_in
        with torch._C.DisableTorchFunction():
            if not tensor.is_leaf:
                self.strangers[id(tensor)] = tensor
            is_weight = tensor.requires_grad and can_borrow(tensor)
        return self.loan.borrow(tensor) if is_weight else tensor

    def meet(self, module: Module) -> None:
        for tensor in self.loan.meet(module):
            if not self.is_known(tensor):
                super().stand_in_for(tensor)

    def is_own(self, tensor: Tensor) -> bool:
        return self.is_known(tensor) or super().is_own(tensor)

    def _new_parameter(self, new: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
        self.made.append(parameter := new(*args, **kwargs))
        self.know([parameter])
        return parameter
