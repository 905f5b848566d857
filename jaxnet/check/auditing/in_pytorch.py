"""The calls of rules in a PyTorch program, as they are seen while it runs forward and back."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from types import FrameType
from typing import Any

import jax
import numpy as np
import torch

from jaxnet.check.access.adapters import TORCH, is_float, is_tensor
from jaxnet.check.access.compiled import Task
from jaxnet.check.access.tensors import copy_like
from jaxnet.check.attempts import Refusal, profiled, users_code
from jaxnet.check.auditing.rules import Check, Found, Rule
from jaxnet.check.pytorch.calls import Call, is_plain, same_layout, uncompiled
from jaxnet.check.pytorch.first import cotangents_for, first_call, tensors_in
from jaxnet.check.pytorch.lines import current_line
from jaxnet.check.pytorch.loans import Tensor
from jaxnet.check.pytorch.subjects import tasks_for
from jaxnet.check.reports.report import Row
from jaxnet.check.signatures import label_of, parameter_names
from jaxnet.core.programs.names import named_at
from jaxnet.core.trees import Tree, refill

NEIGHBOURS = 4
"""From so many other points, a program shows how it can change a rule's operands."""

SHARP = 1e-4
"""A pass along those few directions overrules a fault only if it is at least this fine."""

WHOLE = 2**15
"""A program with up to so many entries to differentiate is checked whole, if a rule fails alone."""

_ONLY_TOGETHER = (
    "it fails alone, yet the program's gradient is right as a whole. Its calls may work only "
    "together, as those of a reversible network do, or its share may be too small to show"
)
_APPLY = inspect.unwrap(torch.autograd.Function.apply.__func__).__code__
_NUMBERS = bool, int, str, type(None)


def find(f: Callable[..., Tree], args: tuple[Tree, ...], seed: int) -> Found:
    """The rules between `f(*args)` and every argument and weight that requires a gradient."""
    program = _Program(first_call(f, args, seed, differentiates=False).call, seed)
    calls = program.record()
    return Found(_rules(calls, program), [call.name for call in calls], [])


@dataclass(eq=False)
class _Seen:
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
    """

    name: str
    function: Callable[..., Tree]
    args: tuple[Tree, ...]
    leaves: set[int]
    labels: list[str]
    number: int
    outer: "_Seen | None"
    cotangents: list[Tensor] = field(default_factory=list)
    is_reached: bool = False

    @property
    def live(self) -> list[Tensor]:
        return [a for a in jax.tree.leaves(self.args) if is_tensor(a) and a.requires_grad]

    def received(self, task: Task) -> list[Tensor] | None:
        """The cotangent that it really got, if that is finite and suits a task's outputs."""
        shapes = [y.shape for y in task.subject.compiled(task.floats, task.fixed).outputs.leaves]
        suits = shapes == [dy.shape for dy in self.cotangents]
        return (
            self.cotangents if suits and all(c.isfinite().all() for c in self.cotangents) else None
        )

    @property
    def wiring(self) -> tuple[Any, ...]:
        """What calls have in common if a sample of them may speak for all."""
        leaves = jax.tree.leaves(self.args)
        kinds = [(a.shape, a.stride(), a.dtype, a.requires_grad) for a in leaves if is_tensor(a)]
        return self.name, *kinds, *(a for a in leaves if isinstance(a, _NUMBERS))


@dataclass(frozen=True, eq=False)
class _Program:
    call: Call
    seed: int
    _whole: list[Row] = field(default_factory=list)
    _neighbours: list[list[_Seen]] = field(default_factory=list)

    def record(self, values: Sequence[Tensor] = ()) -> list[_Seen]:
        """Every call of a rule, in one forward and one backward pass."""
        with self.call.session(values) as session, users_code(), uncompiled():
            recorder = _Recorder({id(s.tensor): s.name for s in self.call.slots if s.is_lent})
            with recorder.watching():
                once = session.forward()
                once.send(cotangents_for(once.outputs, self.seed))
            session.rewind()  # a kernel may have written over the leaves that the calls keep
        return recorder.calls

    def is_right(self, check: Check) -> bool:
        """Whether its gradient is sharply right as a whole, if it is small enough to ask."""
        live = [slot.tensor for slot in self.call.slots if slot.tensor.requires_grad]
        if not self._whole and sum(a.numel() for a in live) <= WHOLE:
            tasks = tasks_for(self.call.f, self.call.args, None, self.seed)
            self._whole.extend(row for task in tasks for row in check(task.but(caller=None), None))
        return bool(self._whole) and all(map(_is_sharp, self._whole))

    def neighbours(self) -> list[list[_Seen]]:
        """The same at a few other points, where whatever has a gradient moves by about a tenth."""
        rng = np.random.default_rng(self.seed)

        def moved(tensor: Tensor) -> Tensor:
            if not tensor.requires_grad:
                return tensor
            x, (drawn,) = tensor.detach(), TORCH.uniform([tensor.detach().real], rng)
            return torch.where(x == 0, drawn / 10, x * (0.9 + drawn / 10)).to(x.dtype)

        while len(self._neighbours) < NEIGHBOURS:
            self._neighbours.append(self.record([moved(slot.tensor) for slot in self.call.slots]))
        return self._neighbours


@dataclass(frozen=True, eq=False)
class _Rule:
    calls: list[_Seen]
    program: _Program
    everything: list[_Seen]
    caveat: str = ""

    @property
    def name(self) -> str:
        return self.calls[0].name

    def operands(self, call: _Seen) -> list[Any]:
        return [a.detach() for a in call.live] or [np.zeros(1)]

    def alone(self, call: _Seen, check: Check) -> list[Row]:
        tasks = tasks_for(call.function, call.args, None, self.program.seed, is_replay=True)
        named = [
            task.but(names=call.labels, caller=caller and caller._replace(is_guarded=True))
            for task in tasks
            for caller in [task.subject.caller]
        ]
        rows = [row for task in named for row in check(task, call.received(task))]
        return [replace(r, leaf=label_of(call.labels, r.path)) if r.path else r for r in rows]

    def in_context(self, call: _Seen, check: Check, rows: list[Row]) -> list[Row] | None:
        if (found := self._on_its_plane(call, check, rows)) is not None:
            return found
        # The blocks of a reversible network hand each other values in place of gradients.
        is_passing_on = any(a is not call and a.name == call.name for a in self.everything)
        if is_passing_on and not any(row.use for row in rows) and self.program.is_right(check):
            return [Row("inconclusive", self.name, hint=_ONLY_TOGETHER)]
        return None

    def _on_its_plane(self, call: _Seen, check: Check, rows: list[Row]) -> list[Row] | None:
        """On the plane through the operands that it gets at other points.

        All there are symmetric, triangular or normalised if the program keeps them so. It sets no
        limits to its own arguments and weights.
        """
        failed = [row for row in rows if row.fails]
        leaves = jax.tree.leaves_with_path(call.args)
        computed = [path for path, a in leaves if is_tensor(a) and id(a) not in call.leaves]
        if any(row.use or row.path not in computed or not np.isfinite(row.hand) for row in failed):
            return None
        try:
            others = [a[call.number] for a in self.program.neighbours() if call.number < len(a)]
            if len(others) < NEIGHBOURS or any(a.wiring != call.wiring for a in others):
                return None
            origin = call.live[0].real.new_zeros(NEIGHBOURS).requires_grad_()
            task = tasks_for(_on_plane(call, others), (origin,), None, self.program.seed)[0]
            (found,) = check(task.but(caller=None), call.received(task))
        except Refusal:  # what it failed alone stands
            return None
        passed = [replace(found, path=row.path, leaf=row.leaf) for row in failed]
        return [row for row in rows if not row.fails] + passed if _is_sharp(found) else None

    def inside(self, call: _Seen) -> list[Rule]:
        return _rules(
            [a for a in self.everything if a.outer is call], self.program, self.everything
        )


def _rules(calls: list[_Seen], program: _Program, everything: Sequence[_Seen] = ()) -> list[Rule]:
    groups: dict[Any, list[_Seen]] = {}
    for call in calls:
        if call.is_reached:
            groups.setdefault(call.wiring, []).append(call)
    return [_Rule(group, program, list(everything or calls)) for group in groups.values()]


def _is_sharp(row: Row) -> bool:
    return not row.fails and row.resolution < SHARP * row.scale


def _on_plane(call: _Seen, others: list[_Seen]) -> Callable[[Tensor], Tree]:
    columns = zip(call.live, *(other.live for other in others), strict=True)
    points = [torch.stack([a.detach() for a in column], -1) for column in columns]

    def function(place: Tensor) -> Tree:
        wide = (a.to(torch.promote_types(a.dtype, place.dtype)) for a in points)
        moved = (a[..., 0] + ((a[..., 1:] - a[..., :1]) * place).sum(-1) for a in wide)

        def operand(leaf: Any) -> Any:
            if not (is_tensor(leaf) and is_float(leaf)):
                return leaf
            return (
                copy_like(next(moved), leaf)
                if leaf.requires_grad
                else leaf.to(torch.promote_types(leaf.dtype, place.dtype), copy=True)
            )

        return call.function(*refill(call.args, map(operand, jax.tree.leaves(call.args))))

    return function


class _Recorder(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """Sees operators as a mode does. No hook shows a `Function`, so Python's profiler is asked."""

    def __init__(self, weights: dict[int, str]) -> None:
        super().__init__()
        self._weights = weights
        self.calls: list[_Seen] = []
        self._open: list[_Seen | None] = []
        self._in_backward: list[_Seen] = []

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
        pairs = zip(parameter_names(function, len(args)), args, strict=True)
        labels = [self._weights.get(id(a), n) if n.startswith("args[") else n for n, a in pairs]
        labels += kwargs
        again = _replay(function, list(kwargs), [*args, *kwargs.values()])
        outer = self._in_backward[-1] if self._in_backward else None
        given = *args, *kwargs.values()
        leaves = {id(a) for a in jax.tree.leaves(given) if is_tensor(a) and _is_known(a)}
        self.calls.append(
            call := _Seen(name, again, _kept(given), leaves, labels, len(self.calls), outer)
        )
        self._open.append(call)

    def _leave(self, result: Any) -> None:
        if not (call := self._open.pop()):
            return
        outputs = [y for y in tensors_in(result) if y.grad_fn]
        call.cotangents = [y.new_zeros(()).expand(y.shape) for y in outputs]

        def receive(i: int, dy: Tensor | None) -> None:
            if dy is not None:
                call.is_reached, call.cotangents[i] = (
                    True,
                    dy.detach().conj().resolve_conj().clone(),
                )

        for i, y in enumerate(outputs):
            y.register_hook(partial(receive, i))
        for node in {y.grad_fn for y in outputs}:
            node.register_prehook(lambda *_: self._in_backward.append(call))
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
