"""Follow each NaN and infinity through PyTorch's operators, entry by entry, from where it is born.

Every entry that is not finite carries the number of its birth, in a shadow of its tensor's memory,
so views and writes in place need no care. Which results a birth spoils is found by running an
operator again with all the other bad entries mended.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import jax
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from jaxnet.check.access.adapters import is_float, is_tensor
from jaxnet.check.attempts import undoing, users_code
from jaxnet.check.pytorch import generators, settings
from jaxnet.check.pytorch.calls import Call
from jaxnet.check.pytorch.first import (
    first_call,
    rows_for_upstream,
    say_what_is_left_out,
)
from jaxnet.check.pytorch.graphs import Tensor, tensors_in
from jaxnet.check.pytorch.lines import current_line
from jaxnet.check.pytorch.observation import cotangents_for
from jaxnet.check.reports.cures import Birthplace, Births, row_for
from jaxnet.check.reports.row import Row
from jaxnet.check.signatures import name_of
from jaxnet.core.programs.names import Frame
from jaxnet.core.trees import Tree

MENDED = 0.5
"""What stands in for a bad entry. Hardly any operator has a pole or an edge there."""

FOLLOWED = 8
"""Of the births that meet in one operator, the earliest so many are told apart."""

_DRAWS = torch.Tag.nondeterministic_seeded
_SELECTIONS = "where", "masked_fill", "index", "masked_select"


def births(f: Callable[..., Tree], args: tuple[Tree, ...], seed: int) -> Births:
    """Where `f(*args)` or its gradient is not finite, and a row for each birthplace of that."""
    first = first_call(f, args, seed, differentiates=False)
    say_what_is_left_out(first)
    call = first.call
    leaves = [i for i, slot in enumerate(call.slots) if slot.tensor.requires_grad]
    with call.session(leaves=leaves) as session, users_code():
        once = session.forward()
        if not (leaves and any(y.requires_grad for y in once.outputs)):
            return "nothing", []
        has_nan = any(y.isnan().any() for y in once.outputs)
        once.send(cotangents_for(once.outputs, seed, masked=False))
        if not all(gradient.isfinite().all() for gradient in session.gradients()):
            where: Any = "gradient"
        else:
            where = "value" if has_nan else "nowhere"
    if where == "nowhere":
        return where, rows_for_upstream(first, name_of(f))
    return where, _rows(call, seed, in_gradient=where == "gradient")


def _rows(call: Call, seed: int, in_gradient: bool) -> list[Row]:
    with call.session(eager=True) as session, users_code(), undoing() as undo:
        names = {_memory(a): s.name for s, a in zip(call.slots, session.tensors, strict=True)}
        tracer = _Tracer(names)
        settings.keep_backward_in_thread(undo)
        once = tracer.follow(session.forward)
        shown = {n for y in once.outputs for n in tracer.numbers(y, ~y.isfinite())}
        blamed = {n for y in once.outputs for n in tracer.numbers(y, y.isnan())}
        if in_gradient:
            tracer.follow(partial(once.send, cotangents_for(once.outputs, seed, masked=False)))
            found = [a.grad.to_dense() for a in session.tensors if a.grad is not None]
            blamed = {n for g in found for n in tracer.numbers(g, ~g.isfinite())}
    rows: dict[str, Row] = {}
    # Entries cannot be followed through a sparse gradient, so then any birth may be to blame.
    for number in sorted(blamed or tracer.births, key=lambda n: (tracer.births[n].step.number, n)):
        birth = tracer.births[number]
        is_dropped = birth.cotangent == 0 if birth.in_slope else number not in shown
        row = row_for(birth.place(is_dropped and birth.step.number < tracer.last_selection))
        rows.setdefault(row.rule, row)
    return list(rows.values())


class _Step(NamedTuple):
    """One operator's call, with its arguments as they were."""

    number: int
    name: str
    line: Frame | None
    operands: Sequence[Any]
    result: Tensor


@dataclass(frozen=True)
class _Birth:
    step: _Step
    index: tuple[int, ...]
    in_slope: bool = False
    cotangent: Any = None
    given: str = ""

    def place(self, is_hidden: bool) -> Birthplace:
        step, index = self.step, self.index
        return Birthplace(
            step.name,
            f"{step.name} at {step.line}" if step.line else step.name,
            step.line.text if step.line else "",
            [_entry(a, step.result, index) for a in step.operands if _is_number(a)],
            index,
            step.result[index].item(),
            self.cotangent,
            torch.finfo(step.result.dtype).max,
            is_hidden,
            self.given,
        )


class _Tracer(TorchDispatchMode):  # type: ignore[misc]
    """Numbers the births from 1. A shadow of 0 marks an infinity that is there on purpose."""

    def __init__(self, names: dict[int, str]) -> None:
        super().__init__()
        self.births: dict[int, _Birth] = {}
        self.last_selection = -1
        self._names, self._steps = names, list[_Step]()
        self._shadows: dict[int, tuple[Tensor, Tensor]] = {}
        self._makers: dict[int, _Step] = {}
        self._unclaimed: list[tuple[_Step, Tensor]] = []
        self._node: tuple[_Step, Tensor | None] | None = None

    def follow(self, run: Callable[[], Any]) -> Any:
        """The result of a pass, whose operators are followed."""
        with undoing() as undo:
            settings.enter_mode(undo, self)
            result = run()
        self._claim_last_node()
        return result

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._claim_last_node()
        kwargs, name = kwargs or {}, func.overloadpacket.__name__.strip("_")
        name = "tensor" if name == "lift_fresh" else name  # one that is made from NumPy or a list
        inputs = list(filter(_is_followed, tensors_in([args, list(kwargs.values())])))
        is_blank = "empty" in name  # what it holds is no operand's doing, and may be filled later
        is_view = _is_view(func) and name != "tensor"
        bad = [] if is_blank or is_view else [a for a in inputs if not a.isfinite().all()]
        # An operator that works in place is shown, and run again, with what it got.
        got = jax.tree.map(_copy, (args, kwargs)) if _writes(func) else (args, kwargs)
        marks = {id(a): self._marks(a) for a in bad}
        random = generators.random_state()
        result = func(*args, **kwargs)
        for y in filter(_is_followed, tensors_in(result)):
            step = _Step(len(self._steps), name, current_line(), got[0], y.detach())
            self._steps.append(step)
            self._unclaimed.append((step, y))
            if name in _SELECTIONS and not self._node:
                self.last_selection = step.number
            if is_view:
                continue
            if is_blank or name == "tensor":
                self._makers[_memory(y)] = step
            elif not y.isfinite().all() or _memory(y) in self._shadows:
                place = [a is y for a in tensors_in(result)].index(True)
                rerun = partial(_rerun, func, (args, kwargs), got, marks, random, place)
                self._follow(step._replace(result=y.detach().clone()), y, rerun, marks, bad)
        return result

    def _claim_last_node(self) -> None:
        """Autograd has now given the last results their nodes, whose work is then theirs."""
        for step, y in self._unclaimed:
            if y.grad_fn is not None:
                y.grad_fn.register_prehook(partial(self._enter_node, step))
        self._unclaimed.clear()

    def numbers(self, tensor: Tensor, entries: Tensor) -> list[int]:
        """The births behind some entries."""
        if not (_is_followed(tensor) and entries.any()):
            return []
        return [n for n in self._marks(tensor.detach())[entries].unique().tolist() if n > 0]

    def _enter_node(self, step: _Step, cotangents: Sequence[Tensor | None]) -> None:
        self._node = step, cotangents[0]

    def _follow(
        self, step: _Step, y: Tensor, rerun: Callable[..., Tensor], marks: Any, bad: list[Tensor]
    ) -> None:
        """Mark each bad entry of a result with the birth that explains it."""
        left, found = ~y.isfinite(), torch.zeros_like(y, dtype=torch.int32)
        if left.any() and bad:
            own = ~rerun(lambda mark: False).isfinite()
            numbers = torch.cat([mark.unique() for mark in marks.values()]).unique().tolist()
            for number in [n for n in numbers if n > 0][:FOLLOWED]:
                spoilt = left & ~own & ~rerun(lambda mark, n=number: mark == n).isfinite()
                found, left = found.masked_fill(spoilt, number), left & ~spoilt
            given = [a for a in bad if (marks[id(a)] < 0).any()]
            if given and (taken := left & y.isnan()).any():
                name = self._names.get(_memory(given[0]), "a constant")
                found, left = found.masked_fill(taken, self._born(step, taken, name)), left & ~taken
            left &= own | y.isnan()  # an infinity that only passes on is still there on purpose
        if any(isinstance(a, float) and abs(a) == torch.inf for a in step.operands):
            left &= y.isnan()
        if left.any():
            found = found.masked_fill(left, self._born(step, left))
        self._shadow(y).copy_(found)

    def _born(self, step: _Step, entries: Tensor, given: str = "") -> int:
        """In PyTorch's own backward pass, the blame falls on the slope of the forward operator."""
        birth = _Birth(step, _first(entries), given=given)
        if self._node and given and not step.line:
            step = step._replace(name=self._node[0].name, line=self._node[0].line)
            birth = replace(birth, step=step)
        elif self._node and not step.line:
            forward, dy = self._node
            fits = forward.result.shape == entries.shape
            index = birth.index if fits else (0,) * forward.result.ndim
            has_entry = dy is not None and dy.shape == forward.result.shape
            cotangent = dy[index].item() if dy is not None and has_entry else torch.nan
            birth = replace(birth, step=forward, index=index, in_slope=True, cotangent=cotangent)
        self.births[number := len(self.births) + 1] = birth
        return number

    def _marks(self, tensor: Tensor) -> Tensor:
        """For each entry its birth, −1 for a NaN that came from outside, and else 0.

        What appears in new memory was written by a kernel, or by nobody.
        """
        marks = self._shadow(tensor) * ~tensor.isfinite()
        if (maker := self._makers.get(_memory(tensor))) and (
            new := (marks == 0) & tensor.isnan()
        ).any():
            number = self._born(maker._replace(operands=(), result=tensor.clone()), new)
            return marks.masked_fill(new, number)
        return marks.masked_fill((marks == 0) & tensor.isnan(), -1)

    def _shadow(self, tensor: Tensor) -> Tensor:
        """Its entries' places in the shadow of its memory, which is kept from being used again."""
        count = tensor.untyped_storage().nbytes() // tensor.itemsize
        if (key := _memory(tensor)) not in self._shadows or len(self._shadows[key][0]) < count:
            self._shadows[key] = tensor.new_zeros(count, dtype=torch.int32), tensor
        return self._shadows[key][0].as_strided(
            tensor.shape, tensor.stride(), tensor.storage_offset()
        )


def _rerun(
    func: Any,
    given: Tree,
    got: Tree,
    marks: Any,
    random: Any,
    place: int,
    keeps: Callable[..., Any],
) -> Tensor:
    """One result of an operator, with every bad entry mended but for those that it `keeps`."""

    def mended(original: Any, value: Any) -> Any:
        if id(original) not in marks:
            return _copy(value)
        return torch.where(value.isfinite() | keeps(marks[id(original)]), value, MENDED)

    args, kwargs = jax.tree.map(mended, given, got)
    with undoing() as undo:
        generators.hold_random_state(undo, random if _DRAWS in func.tags else [])
        return list(tensors_in(func(*args, **kwargs)))[place]


def _entry(operand: Any, result: Tensor, index: tuple[int, ...]) -> Any:
    """An operand's number at an entry of the result, or its type if it has no single one."""
    if not is_tensor(operand):
        return operand
    pairs = zip(operand.shape[::-1], result.shape[::-1], strict=False)
    if operand.ndim <= result.ndim and all(n in (1, m) for n, m in pairs):
        return operand.expand(result.shape)[index].item()
    return f"{str(operand.dtype).removeprefix('torch.')}{list(operand.shape)}"


def _is_number(operand: Any) -> bool:
    return is_tensor(operand) or type(operand) in (int, float)


def _is_followed(tensor: Tensor) -> bool:
    """PyTorch has tensors of zeros with no memory, which some operators cannot read."""
    return bool(is_float(tensor) and tensor.layout == torch.strided and tensor.data_ptr())


def _is_view(func: Any) -> bool:
    return bool(func.is_view or func.overloadpacket.__name__ == "_unsafe_view")


def _writes(func: Any) -> bool:
    return bool(func.overloadpacket.__name__.endswith("_") or "out" in str(func).split(".")[-1])


def _copy(leaf: Any) -> Any:
    return leaf.clone() if is_tensor(leaf) else leaf


def _memory(tensor: Tensor) -> int:
    return int(tensor.untyped_storage().data_ptr()) if tensor.layout == torch.strided else 0


def _first(entries: Tensor) -> tuple[int, ...]:
    return tuple(entries.nonzero()[0].tolist())
