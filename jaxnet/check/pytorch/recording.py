"""The calls of rules in a PyTorch program, as they are seen while it runs forward and back."""

import inspect
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import jax
import torch
from torch._functorch.autograd_function import custom_function_call

from jaxnet.check.access.adapters import is_tensor
from jaxnet.check.access.compiled import Task
from jaxnet.check.attempts import undoing
from jaxnet.check.pytorch import settings
from jaxnet.check.pytorch.calls import is_plain, same_layout
from jaxnet.check.pytorch.graphs import (
    Node,
    Tensor,
    is_transformed,
    leaves_among,
    nodes_behind,
    nodes_from,
    tensors_in,
)
from jaxnet.check.pytorch.lines import current_line
from jaxnet.check.pytorch.loans import Loan
from jaxnet.check.signatures import parameter_names
from jaxnet.check.undo import UndoLog
from jaxnet.core.programs.names import named_at
from jaxnet.core.trees import Tree, refill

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
    """Sees this thread's calls of registered operators, and of `Function.apply`.

    Attributes:
        calls: The calls, in order.
        transformed: The names of rules that were called inside `torch.func`, and cannot be kept.
        loan: The stand-ins that the program ran on.
    """

    def __init__(self, loan: Loan, weights: dict[int, str]) -> None:
        """`weights` has the names of the user's tensors, by their `id`."""
        super().__init__()
        self.loan, self._weights = loan, weights
        self.calls: list[Seen] = []
        self.transformed: list[str] = []
        self._open: list[Seen | None] = []
        self._in_backward: list[Seen] = []
        self._inputs: list[Tensor] = []
        self._nodes: set[Node] = set()

    def start(self, undo: UndoLog) -> None:
        """Record until the rollback, in the backward pass too, since that may call rules."""
        settings.keep_backward_in_thread(undo)
        settings.intercept(undo, settings.FUNCTIONS, "apply", self._apply)
        settings.enter_mode(undo, self)

    def unrecorded(self, outputs: Sequence[Tensor], upstream: Collection[int]) -> list[str]:
        """The rules in the graph of some outputs whose calls were not seen, by name.

        Those that lead only to leaves with an `id` in `upstream` are no part of the program.
        """
        names = (
            name
            for node in nodes_behind(outputs)
            if node not in self._nodes and (name := _name_of_node(node))
            if leaves_among(nodes_from([node])).keys() - upstream
        )
        return [name for name in dict.fromkeys(names) if name not in self.transformed]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        run = partial(func, *args, **(kwargs or {}))
        if func is custom_function_call:  # what `Function.apply` becomes inside `torch.func`
            return self._record(_name_of(args[0]), args[0].apply, args[1:], kwargs or {}, run)
        space, _, operator = str(func).partition(".")
        is_operator = type(func).__module__ == type(torch.ops.aten.add).__module__
        if not is_operator or space in ("aten", "prims", "profiler"):
            return run()
        line, name = current_line(), f"{space}::{operator.removesuffix('.default')}"
        name = named_at(name, line.code.co_filename, line.line) if line else name
        return self._record(name, func, args, kwargs or {}, run)

    def _apply(self, apply: Callable[..., Any], owner: Any, *args: Any, **kwargs: Any) -> Any:
        run = partial(apply, owner, *args, **kwargs)
        return self._record(_name_of(owner), owner.apply, args, kwargs, run)

    def _record(
        self,
        name: str,
        function: Any,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        run: Callable[[], Any],
    ) -> Any:
        before = [tensor.grad_fn for tensor in tensors_in([args, kwargs])]
        self._enter(name, function, args, kwargs)
        result = None
        try:
            result = run()
            self._nodes.update(nodes_behind(tensors_in(result), ends=before))
            return result
        finally:
            self._leave(result)

    def _enter(self, name: str, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        """What a rule calls in its own forward pass is its own affair."""
        if not name or any(self._open) or not torch.is_grad_enabled():
            self._open.append(None)
            return
        if any(map(is_transformed, tensors_in([args, kwargs]))):
            self.transformed.append(name)
            self._open.append(None)
            return
        originals = self.loan.originals  # the call is made again on new stand-ins for its weights
        given = jax.tree.map(
            lambda a: originals.get(id(a), a) if is_tensor(a) and _is_known(a) else a,
            (*args, *kwargs.values()),
        )
        pairs = zip(parameter_names(function, len(args)), given, strict=False)
        labels = [self._weights.get(id(a), n) if n.startswith("args[") else n for n, a in pairs]
        labels += kwargs
        again = _replay(function, list(kwargs), [*args, *kwargs.values()])
        outer = self._in_backward[-1] if self._in_backward else None
        leaves = {id(a) for a in jax.tree.leaves(given) if is_tensor(a) and _is_known(a)}
        self.calls.append(
            call := Seen(name, again, _kept(given), leaves, labels, len(self.calls), outer)
        )
        self._open.append(call)
        self._inputs = list(tensors_in([args, kwargs]))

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


def _name_of_node(node: Node) -> str:
    """That of the hand-written rule which a node of the graph runs, if it runs one."""
    if (operator := node.name().removeprefix("GeneratedBackwardFor_")) != node.name():
        return str(operator.removesuffix("Backward").removesuffix("_default"))
    if hasattr(node, "_forward_cls"):
        return _name_of(node._forward_cls)
    return str(node.name().partition("CppNode<")[2].removesuffix(">"))


def _replay(function: Any, keywords: list[str], args: Sequence[Any]) -> Callable[..., Tree]:
    """The function with its keywords last, under `autocast` if it is now."""
    devices = {a.device.type for a in tensors_in(args)}
    casts = [(a, torch.get_autocast_dtype(a)) for a in devices if torch.is_autocast_enabled(a)]

    def again(*args: Tree) -> Tree:
        count = len(args) - len(keywords)
        with undoing() as undo:
            for device, dtype in casts:
                settings.set_autocast(undo, device, dtype)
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
