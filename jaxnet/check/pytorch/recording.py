"""The calls of rules in a PyTorch program, as they are seen while it runs forward and back."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from types import FrameType
from typing import Any

import jax
import torch

from jaxnet.check.access.adapters import is_tensor
from jaxnet.check.access.compiled import Task
from jaxnet.check.attempts import profiled
from jaxnet.check.pytorch.calls import is_plain, same_layout
from jaxnet.check.pytorch.lines import current_line
from jaxnet.check.pytorch.loans import Tensor
from jaxnet.check.pytorch.spy import is_transformed, tensors_in
from jaxnet.check.signatures import parameter_names
from jaxnet.core.programs.names import named_at
from jaxnet.core.trees import Tree, refill

_APPLY = inspect.unwrap(torch.autograd.Function.apply.__func__).__code__
_OPTIONS = bool, int, float, str, type(None)


@dataclass(eq=False)
class Seen:
    """One call of a rule.

    Attributes:
        name: The rule's.
        function: It makes the call again, from `args`.
        args: Copies of its arguments, but for leaves, which a closure may know by their identity.
        leaves: The `id` of each of those leaves.
        labels: A name for each argument.
        number: How many calls came before it.
        outer: The call whose backward pass made this one.
        cotangents: For each output with a graph, what arrived there, if anything.
        is_reached: Whether anything did.
        order: 2 if the program goes on to differentiate its backward pass.
    """

    name: str
    function: Callable[..., Tree]
    args: tuple[Tree, ...]
    leaves: set[int]
    labels: list[str]
    number: int
    outer: "Seen | None"
    cotangents: list[Tensor] = field(default_factory=list)
    is_reached: bool = False
    order: int = 1

    @property
    def live(self) -> list[Tensor]:
        return [a for a in jax.tree.leaves(self.args) if is_tensor(a) and a.requires_grad]

    def received(self, task: Task) -> list[Tensor] | None:
        """The cotangent that it really got, if that is finite and suits a task's outputs."""
        shapes = [y.shape for y in task.subject.compiled(task.floats, task.fixed).outputs.leaves]
        suits = task.subject.order == 1 and shapes == [dy.shape for dy in self.cotangents]
        return (
            self.cotangents if suits and all(c.isfinite().all() for c in self.cotangents) else None
        )

    @property
    def wiring(self) -> tuple[Any, ...]:
        """What calls have in common if a sample of them may speak for all."""
        leaves = jax.tree.leaves(self.args)
        kinds = [(a.shape, a.stride(), a.dtype, a.requires_grad) for a in leaves if is_tensor(a)]
        return self.name, self.order, *kinds, *(a for a in leaves if isinstance(a, _OPTIONS))


class Recorder(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """Sees operators as a mode does. No hook shows a `Function`, so Python's profiler is asked.

    Attributes:
        calls: The calls, in order.
        transformed: The names of rules that were called inside `torch.func`, and cannot be kept.
    """

    def __init__(self, weights: dict[int, str]) -> None:
        super().__init__()
        self._weights = weights
        self.calls: list[Seen] = []
        self.transformed: list[str] = []
        self._open: list[Seen | None] = []
        self._in_backward: list[Seen] = []
        self._inputs: list[Tensor] = []

    @contextmanager
    def watching(self) -> Iterator[None]:
        """The backward pass stays in this thread, since it may call rules too."""
        with torch.autograd.set_multithreading_enabled(False), profiled(self._profile), self:
            yield

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        space, _, operator = str(func).partition(".")
        is_operator = type(func).__module__ == type(torch.ops.aten.add).__module__
        if not is_operator or space in ("aten", "prims", "profiler"):
            return func(*args, **(kwargs or {}))
        line, name = current_line(), f"{space}::{operator.removesuffix('.default')}"
        self._enter(
            named_at(name, line.code.co_filename, line.line) if line else name,
            func,
            args,
            kwargs or {},
        )
        result = None
        try:
            return (result := func(*args, **(kwargs or {})))
        finally:
            self._leave(result)

    def _profile(self, frame: FrameType, event: str, result: Any) -> None:
        if frame.f_code is _APPLY and event == "return":
            self._leave(result)
        elif frame.f_code is _APPLY and event == "call":
            given = inspect.getargvalues(frame)
            owner, args, kwargs = (
                given.locals[str(a)] for a in (*given.args, given.varargs, given.keywords)
            )
            self._enter(_name_of(owner), owner.apply, args, kwargs)

    def _enter(self, name: str, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        """What a rule calls in its own forward pass is its own affair."""
        if not name or any(self._open) or not torch.is_grad_enabled():
            self._open.append(None)
            return
        if any(map(is_transformed, tensors_in([args, list(kwargs.values())]))):
            self.transformed.append(name)
            self._open.append(None)
            return
        pairs = zip(parameter_names(function, len(args)), args, strict=True)
        labels = [self._weights.get(id(a), n) if n.startswith("args[") else n for n, a in pairs]
        labels += kwargs
        again = _replay(function, list(kwargs), [*args, *kwargs.values()])
        outer = self._in_backward[-1] if self._in_backward else None
        given = *args, *kwargs.values()
        leaves = {id(a) for a in jax.tree.leaves(given) if is_tensor(a) and _is_known(a)}
        self.calls.append(
            call := Seen(name, again, _kept(given), leaves, labels, len(self.calls), outer)
        )
        self._open.append(call)
        self._inputs = list(tensors_in(given))

    def _leave(self, result: Any) -> None:
        if not (call := self._open.pop()):
            return
        outputs = [y for y in tensors_in(result) if y.grad_fn]
        call.cotangents = [y.new_zeros(()).expand(y.shape) for y in outputs]

        # If it wrote to a view, its gradient goes by way of the base, past any hook.
        call.is_reached = any(y is a for y in outputs for a in self._inputs)

        def enter_node(*_: Any) -> None:
            self._in_backward.append(call)
            call.order = max(call.order, 1 + torch.is_grad_enabled())

        def receive(i: int, dy: Tensor | None) -> None:
            if dy is not None:
                call.cotangents[i] = dy.detach().conj().resolve_conj().clone()
                call.is_reached = True

        for i, y in enumerate(outputs):
            y.register_hook(partial(receive, i))
        for node in {y.grad_fn for y in outputs}:
            node.register_prehook(enter_node)
            node.register_hook(lambda *_: self._in_backward.pop() and None)


def _name_of(function: type) -> str:
    """That of a `Function`, with the place of its backward pass. PyTorch's own have none."""
    code = inspect.unwrap(function.backward).__code__  # type: ignore[attr-defined]
    if function.__module__.startswith(("torch.", "jaxnet.")):
        return ""
    return named_at(function.__name__, code.co_filename, code.co_firstlineno)


def _replay(function: Any, keywords: list[str], args: Sequence[Any]) -> Callable[..., Tree]:
    """The function with its keywords last, under `autocast` if it is now."""
    devices = {a.device.type for a in tensors_in(args)}
    casts = [(a, torch.get_autocast_dtype(a)) for a in devices if torch.is_autocast_enabled(a)]

    def again(*args: Tree) -> Tree:
        count = len(args) - len(keywords)
        with ExitStack() as stack:
            for device, dtype in casts:
                stack.enter_context(torch.autocast(device, dtype))
            return function(*args[:count], **dict(zip(keywords, args[count:], strict=True)))

    return again


def _kept(args: tuple[Tree, ...]) -> tuple[Tree, ...]:
    """The arguments as they are now."""
    leaves = jax.tree.leaves(args)
    tensors = {id(a): a for a in leaves if is_tensor(a) and not _is_known(a)}
    plain = {key: a for key, a in tensors.items() if is_plain(a)}
    copies = {key: a.detach().clone() for key, a in tensors.items() if key not in plain}
    copies |= dict(zip(plain, same_layout(list(plain.values())), strict=True))
    for key, copy in copies.items():
        copy.requires_grad_(tensors[key].requires_grad)
    return tuple(refill(args, (copies.get(id(a), a) for a in leaves)))


def _is_known(tensor: Tensor) -> bool:
    """Whether other code may know this very tensor, as an ODE's right side knows its weights."""
    return bool(tensor.is_leaf and tensor.requires_grad)
