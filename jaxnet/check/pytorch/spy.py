"""Seeing what PyTorch code reads beside its arguments, and what else it does, in its first call."""

import re
from collections.abc import Callable
from typing import Any

import torch

from jaxnet.check.pytorch import settings
from jaxnet.check.pytorch.compiler import is_compiled_call
from jaxnet.check.pytorch.graphs import Tensor, is_unpacked, tensors_in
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
    """It also borrows the weights that `Reach` has not found, and notes what the call does.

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

    def start(self, undo: UndoLog) -> None:
        super().start(undo)
        settings.intercept(undo, torch.nn.Parameter, "__new__", self._new_parameter)

    def call(self, func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        self.narrows |= asks_for_single(func, args, kwargs)
        self.may_draw |= bool(_MAY_DRAW.search(getattr(func, "__name__", "")))
        self.is_compiled = self.is_compiled or any(map(is_compiled_call, calling_frames()))
        result, given = super().call(func, args, kwargs), tensors_in([args, kwargs])
        self.direct |= {id(a): a for a in given if id(a) in self.loan.stand_ins}
        self.paddings += padding_in(func, args, kwargs)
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
            is_weight = tensor.requires_grad and can_borrow(tensor) and not is_unpacked(tensor)
        return self.loan.borrow(tensor) if is_weight else tensor

    def _new_parameter(self, new: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
        self.made.append(parameter := new(*args, **kwargs))
        self.know(parameter)
        return parameter
