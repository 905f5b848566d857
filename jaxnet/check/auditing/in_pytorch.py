"""The rules of a PyTorch program, each as a call that can be made again alone."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import numpy as np
import torch

from jaxnet.check.access.adapters import TORCH, is_float, is_tensor
from jaxnet.check.access.tensors import copy_like, detached
from jaxnet.check.attempts import Refusal, undoing, users_code
from jaxnet.check.auditing.rules import Check, Found, Rule
from jaxnet.check.pytorch.calls import Call
from jaxnet.check.pytorch.first import (
    first_call,
    rows_for_upstream,
    say_what_is_left_out,
)
from jaxnet.check.pytorch.graphs import Tensor
from jaxnet.check.pytorch.loans import Loan
from jaxnet.check.pytorch.observation import cotangents_for
from jaxnet.check.pytorch.recording import Recorder, Seen
from jaxnet.check.pytorch.subjects import tasks_for
from jaxnet.check.reports.row import Row
from jaxnet.check.signatures import label_of
from jaxnet.core.trees import Tree, refill

NEIGHBOURS = 4
"""From so many other points, a program shows how it can change a rule's operands."""

SHARP = 1e-4
"""A pass along those few directions overrules a fault only if it is at least this fine."""

CLEAR = 100
"""And only if that fault alone would have been this many times as large as what it resolves."""

WHOLE = 2**15
"""A program with up to so many entries to differentiate is checked whole, if a rule fails alone."""

_TRANSFORMED = (
    "the rule was not checked, since it is called under a transformation of torch.func. Call "
    "check_vjp on it"
)
_UNRECORDED = (
    "the rule is in the graph, but its call could not be recorded, as happens in another thread or "
    "in C++. Call check_vjp on it, or on the whole function"
)
_ONLY_TOGETHER = (
    "it fails alone, yet the program's gradient is right as a whole. Its calls may work only "
    "together, as those of a reversible network do, or its share may be too small to show"
)


def find(f: Callable[..., Tree], args: tuple[Tree, ...], seed: int) -> Found:
    """The rules between `f(*args)` and every argument and weight that requires a gradient."""
    first = first_call(f, args, seed, differentiates=False)
    say_what_is_left_out(first)
    seen, unrecorded = _record(first.call, seed)
    program = _Program(first.call, seed, seen.loan)
    rows = [Row("inconclusive", name, hint=_TRANSFORMED) for name in seen.transformed]
    rows += [Row("inconclusive", name, hint=_UNRECORDED) for name in unrecorded]
    names = [call.name for call in seen.calls] + seen.transformed + unrecorded
    return Found(_rules(seen.calls, program), names, rows + rows_for_upstream(first, "audit"))


def _record(call: Call, seed: int, values: Sequence[Tensor] = ()) -> tuple[Recorder, list[str]]:
    """Every call of a rule in a forward and a backward pass, and the rules that it missed."""
    names = {id(slot.tensor): slot.name for slot in call.slots if slot.is_lent}
    with call.session(values, eager=True) as session, users_code():
        with undoing() as undo:
            (recorder := Recorder(session.loan, names)).start(undo)
            once = session.forward()
            unrecorded = recorder.unrecorded(once.outputs, call.upstream)
            once.send(cotangents_for(once.outputs, seed))
        session.rewind()  # a kernel may have written over the leaves that the calls keep
    return recorder, unrecorded


@dataclass(frozen=True, eq=False)
class _Program:
    call: Call
    seed: int
    loan: Loan
    _whole: list[Row] = field(default_factory=list)
    _neighbours: list[list[Seen]] = field(default_factory=list)

    def is_right(self, check: Check) -> bool:
        """Whether its gradient is sharply right as a whole, if it is small enough to ask."""
        live = [slot.tensor for slot in self.call.slots if slot.tensor.requires_grad]
        if not self._whole and sum(a.numel() for a in live) <= WHOLE:
            tasks = tasks_for(self.call.f, self.call.args, None, self.seed)
            self._whole.extend(row for task in tasks for row in check(task.but(caller=None), None))
        return bool(self._whole) and all(map(_is_sharp, self._whole))

    def neighbours(self) -> list[list[Seen]]:
        """The same at a few other points, where whatever has a gradient moves by about a tenth."""
        rng = np.random.default_rng(self.seed)

        def moved(tensor: Tensor) -> Tensor:
            if not tensor.requires_grad:
                return tensor
            x, (drawn,) = tensor.detach(), TORCH.uniform([tensor.detach().real], rng)
            return torch.where(x == 0, drawn / 10, x * (0.9 + drawn / 10)).to(x.dtype)

        while len(self._neighbours) < NEIGHBOURS:
            seen, _ = _record(
                self.call, self.seed, [moved(slot.tensor) for slot in self.call.slots]
            )
            self._neighbours.append(seen.calls)
        return self._neighbours


@dataclass(frozen=True, eq=False)
class _Rule:
    calls: list[Seen]
    program: _Program
    everything: list[Seen]
    caveat: str = ""

    @property
    def name(self) -> str:
        return self.calls[0].name

    def operands(self, call: Seen) -> list[Any]:
        return [a.detach() for a in call.live] or [np.zeros(1)]

    def alone(self, call: Seen, check: Check) -> list[Row]:
        seed, originals = self.program.seed, self.program.loan.originals
        tasks = tasks_for(
            call.function, call.args, None, seed, order=call.order, originals=originals
        )
        named = [
            task.but(names=call.labels, caller=caller and caller._replace(is_guarded=True))
            for task in tasks
            for caller in [task.subject.caller]
        ]
        return [
            replace(row, leaf=label_of(call.labels, row.path)) if row.path else row
            for task in named
            for row in check(task, call.received(task))
        ]

    def in_context(self, call: Seen, check: Check, rows: list[Row]) -> list[Row] | None:
        if (found := self._on_its_plane(call, check, rows)) is not None:
            return found
        # The blocks of a reversible network hand each other values in place of gradients.
        is_passing_on = any(a is not call and a.is_reached for a in self.everything)
        if is_passing_on and not any(row.use for row in rows) and self.program.is_right(check):
            return [Row("inconclusive", self.name, hint=_ONLY_TOGETHER)]
        return None

    def _on_its_plane(self, call: Seen, check: Check, rows: list[Row]) -> list[Row] | None:
        """On the plane through the operands that it gets at other points.

        All there are symmetric, triangular or normalised if the program keeps them so. It sets no
        limits to its own arguments and weights.
        """
        failed = [row for row in rows if row.fails]
        leaves = jax.tree.leaves_with_path(call.args)
        computed = [path for path, a in leaves if is_tensor(a) and id(a) not in call.leaves]
        if call.order == 2 or any(
            row.use or row.path not in computed or not np.isfinite(row.hand) for row in failed
        ):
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
        if not (_is_sharp(found) and all(_would_show(r, call, others, found) for r in failed)):
            return None
        return [replace(found, path=r.path, leaf=r.leaf) if r.fails else r for r in rows]

    def inside(self, call: Seen) -> list[Rule]:
        return _rules(
            [a for a in self.everything if a.outer is call], self.program, self.everything
        )


def _rules(calls: list[Seen], program: _Program, everything: Sequence[Seen] = ()) -> list[Rule]:
    groups: dict[Any, list[Seen]] = {}
    for call in calls:
        if call.is_reached:
            groups.setdefault(call.wiring, []).append(call)
    return [_Rule(group, program, list(everything or calls)) for group in groups.values()]


def _is_sharp(row: Row) -> bool:
    return not row.fails and row.resolution < SHARP * row.scale


def _would_show(row: Row, call: Seen, others: list[Seen], found: Row) -> bool:
    """Whether a wrong entry moves so far on the plane that its miss must have been cancelled."""
    here, *there = (dict(jax.tree.leaves_with_path(a.args))[row.path] for a in (call, *others))
    reach = max(abs((a[row.index] - here[row.index]).item()) for a in there)
    is_received = row.cotangent != found.cotangent
    weight = (
        max(float(dy.abs().max()) for dy in call.cotangents if dy.numel()) if is_received else 1
    )
    return bool(abs(row.hand - row.numeric) * reach > CLEAR * found.resolution * (weight or 1))


def _on_plane(call: Seen, others: list[Seen]) -> Callable[[Tensor], Tree]:
    columns = zip(call.live, *(other.live for other in others), strict=True)
    points = [torch.stack([a.detach() for a in column], -1) for column in columns]
    are_live = [is_tensor(a) and a.requires_grad for a in jax.tree.leaves(call.args)]
    leaves = jax.tree.leaves(detached(call.args))

    def function(place: Tensor) -> Tree:
        def wide(tensor: Tensor) -> Tensor:
            return tensor.to(torch.promote_types(tensor.dtype, place.dtype), copy=True)

        moved = (a[..., 0] + ((a[..., 1:] - a[..., :1]) * place).sum(-1) for a in map(wide, points))
        operands = (
            copy_like(next(moved), a) if is_live else wide(a) if is_tensor(a) and is_float(a) else a
            for a, is_live in zip(leaves, are_live, strict=True)
        )
        return call.function(*refill(call.args, operands))

    return function
