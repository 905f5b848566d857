"""Seeing what PyTorch code reads beside its arguments: modules, weights and earlier graphs."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch.nn.modules import module as hooks

from jaxnet.check.access.adapters import is_tensor
from jaxnet.check.pytorch import loans
from jaxnet.check.pytorch.calls import Session, uncompiled
from jaxnet.check.pytorch.loans import Loan, Module, Tensor
from jaxnet.check.pytorch.promotion import asks_for_single
from jaxnet.core.trees import Tree


class Spy(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """Borrows each module and each tensor that a function reaches for, just before it does.

    Attributes:
        called: The modules that it calls, but for those inside another.
        modules: Every module whose attributes it may change.
        found: The state of the called modules, and the other tensors of the user's that it uses.
        made: The parameters that it makes itself.
        narrows: Whether it has asked for float32.
    """

    def __init__(self, loan: Loan, nearby: Sequence[Any]) -> None:
        """`nearby` holds the modules and the tensors that the function is known to have at hand."""
        super().__init__()
        self.called, self.found, self.made = list[Module](), list[Tensor](), list[Tensor]()
        self.modules: dict[int, Module] = {}
        self.narrows = False
        self._loan, self._known = loan, WeakValueDictionary[int, Tensor]()
        self._strangers: dict[int, Tensor] = {}
        self._inside: set[int] = set()
        self._late: list[tuple[Module, list[Tensor], ExitStack]] = []
        self._nearby = {id(a) for a in nearby if is_tensor(a)}
        for module in (a for a in nearby if not is_tensor(a)):
            self._nearby |= set(map(id, state_of(module)))
            self._keep_attributes(module, loan)

    def watch(self, session: Session, own: Sequence[Module]) -> tuple[Tree, list[Tensor]]:
        """The outputs of a call, and the tensors that it took from a graph made before it.

        The modules that are its `own` count as called.
        """
        self._know(session.tensors)
        for module in own:
            self._meet(module)
        outputs = self._run(session)
        # The result of a `Function` may seem to come from nowhere too, but is new each time.
        before, self._strangers = self._strangers, {}
        if before:
            state = loans.random_state()
            self._run(session)
            loans.set_random_state(state)
        return outputs, [tensor for key, tensor in before.items() if key in self._strangers]

    def _meet(self, module: Module) -> None:
        """Borrow a module and all that it holds."""
        if id(module) in self._inside:
            return
        tensors = state_of(module)
        if any(map(torch.nn.parameter.is_lazy, tensors)):
            raise ValueError(f"{type(module).__name__} has no weights yet, so call it once first")
        self.called.append(module)
        self._inside |= set(map(id, module.modules()))
        self._late.append((module, list(module.parameters()), undo := ExitStack()))
        self._keep_attributes(module, self._loan.enter_context(undo))
        for tensor in tensors:
            self._borrow(tensor)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for tensor in tensors_in([args, list((kwargs or {}).values())]):
            if id(tensor) not in self._known and not tensor.is_leaf:
                self._strangers[id(tensor)] = tensor
            elif tensor.requires_grad or id(tensor) in self._nearby:
                self._borrow(tensor)
        self.narrows |= asks_for_single(func, args, kwargs or {})
        result = func(*args, **(kwargs or {}))
        self._know([a for a in tensors_in(result) if id(a) not in self._strangers])
        return result

    def _run(self, session: Session) -> Tree:
        self._know(handed := session.handed(session.tensors))
        with ExitStack() as stack:
            stack.callback(self._forget_stand_ins)
            stack.enter_context(hooks.register_module_forward_pre_hook(lambda m, _: self._meet(m)))
            stack.enter_context(hooks.register_module_parameter_registration_hook(self._note_new))
            with uncompiled(), self:
                return session.run(handed)

    def _note_new(self, module: Module, name: str, parameter: Tensor) -> None:
        """Registering it has just looked at it, and so made it seem to be the user's."""
        if self.found and self.found[-1] is parameter and id(parameter) not in self._nearby:
            self.made.append(self.found.pop())
            self._loan.forget_values(parameter)

    def _forget_stand_ins(self) -> None:
        """A module that was met inside `functional_call` must not be put back as it was then."""
        for module, weights, undo in self._late:
            if not set(map(id, weights)) <= set(map(id, module.parameters())):
                undo.pop_all()

    def _keep_attributes(self, module: Module, undo: ExitStack) -> None:
        for inner in module.modules():
            if id(inner) not in self.modules:
                self.modules[id(inner)] = inner
                loans.keep_attributes(inner, undo)

    def _borrow(self, tensor: Tensor) -> None:
        if id(tensor) not in self._known:
            self._know([tensor])
            if tensor.is_leaf and tensor.layout == torch.strided and not is_transformed(tensor):
                self.found.append(tensor)
                self._loan.tensor_as_it_is(tensor)

    def _know(self, tensors: Sequence[Tensor]) -> None:
        self._known.update((id(tensor), tensor) for tensor in tensors)


def tensors_in(item: Any) -> Iterator[Tensor]:
    """Those in the arguments or the result of an operator."""
    if is_tensor(item):
        yield item
    elif isinstance(item, tuple | list):
        for part in item:
            yield from tensors_in(part)


def state_of(module: Module) -> list[Tensor]:
    """Its parameters, its buffers, and the tensors that are plain attributes."""
    plain = (a for inner in module.modules() for a in vars(inner).values() if is_tensor(a))
    return [*module.parameters(), *module.buffers(), *plain]


def is_transformed(tensor: Tensor) -> bool:
    """Whether it stands for another inside `vmap`, `grad` or the like of `torch.func`."""
    return torch.func.debug_unwrap(tensor) is not tensor
