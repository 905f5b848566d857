"""The very first call of PyTorch code, which shows what else it reads: modules, weights, graphs."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import jax
from jax.tree_util import keystr
from torch.nn import Parameter

from jaxnet.check.access.adapters import SMALL, is_tensor
from jaxnet.check.access.tensors import detached
from jaxnet.check.attempts import Refusal, note, skip
from jaxnet.check.pytorch.calls import Call, Slot
from jaxnet.check.pytorch.graphs import Module, Tensor, leaves_behind
from jaxnet.check.pytorch.loans import can_borrow, state_of
from jaxnet.check.pytorch.names import names_for
from jaxnet.check.pytorch.observation import Observation, observe
from jaxnet.check.pytorch.padding import Padding
from jaxnet.check.pytorch.processes import refuse_distributed
from jaxnet.check.pytorch.reach import Reach
from jaxnet.check.reports.row import Row
from jaxnet.check.signatures import definition_of, is_module, parameter_names, source_of, with_inner
from jaxnet.core.trees import Tree


class First(NamedTuple):
    """What the first call showed. Slots go by their numbers.

    Attributes:
        call: The function and all that it reads.
        outputs: The name of each float output, and whether it has a graph.
        draws: Whether it draws from PyTorch's generators.
        cotangents: Those that its backward pass got, for the outputs with a graph.
        gradients: What that gave each slot, or None in all if it did not run.
        unseen: The slots that get a gradient though they are no part of the graph, as under a
            reentrant checkpoint.
        left_out: What no check of it speaks for, and why.
        notes: What else a report should say of it.
        source: Where the hand-written rules in its graph are, or else the function itself.
    """

    call: Call
    outputs: dict[str, bool]
    draws: bool
    cotangents: list[Tensor]
    gradients: list[Tensor | None] | None
    unseen: set[int]
    left_out: dict[str, str]
    notes: list[str]
    source: str


def first_call(
    f: Callable[..., Tree],
    args: tuple[Tree, ...],
    seed: int,
    *,
    originals: Mapping[int, Tensor] | None = None,
    names: Mapping[int, str] | None = None,
    differentiates: bool = True,
    modules: Sequence[Module] = (),
) -> First:
    """Call `f`, and its backward pass if it `differentiates`.

    `names` says what to call the tensors that it closes over, by their `id`, and `modules` are
    known to be its own. A call that is cut out of a program comes with the `originals` of that
    program's stand-ins, by their `id`. An argument may then be known to a closure too, as an ODE's
    weights are to its right side.
    """
    labels, slots = parameter_names(f, len(args)), list[Slot]()
    for path, leaf in jax.tree.leaves_with_path(args):
        if is_tensor(leaf):
            refuse_distributed(leaf)
            is_new = not any(slot.tensor is leaf for slot in slots)
            is_lent = is_new and isinstance(leaf, Parameter)
            slots.append(Slot(labels[path[0].idx] + keystr(path[1:]), leaf, is_lent, True))
    detached(args)  # refuses what cannot be checked
    given = (getattr(f, "func", f), getattr(f, "__self__", None), *jax.tree.leaves(args))
    modules = [*filter(is_module, given), *modules]
    call = Call(f, args, slots, Reach([f, *modules], args, originals), modules=modules)
    known = {id(slot.tensor): slot.name for slot in slots if originals is not None}
    try:
        seen = observe(call, seed, differentiates)
    except Refusal as refusal:
        if "leaf Variable" not in str(refusal):
            raise
        seen = observe(call := replace(call, in_place=True), seed, differentiates)
    call = replace(call, reach=seen.session.loan.reach)

    # The call is made again if it read a weight out of sight, or closes over an argument.
    missed = {k: a for k, a in seen.missed.items() if can_borrow(a) and call.reach.is_rebindable(a)}
    findings = _Findings(call, seen, known | dict(names or {}), differentiates)
    found = missed.keys() | {id(slot.tensor) for slot in findings.slots[len(slots) :]}
    if missed or not found.isdisjoint(id(slot.tensor) for slot in slots):
        for i, slot in enumerate(slots):
            slots[i] = slot._replace(is_lent=slot.is_lent or id(slot.tensor) in found)
            found.discard(id(slot.tensor))
        seen = observe(call, seed, differentiates, list(missed.values()))
        findings = replace(findings, given=replace(call, reach=seen.session.loan.reach), seen=seen)
    return findings.first()


def say_what_is_left_out(first: First) -> None:
    """Put on the report what a check of this call cannot speak for."""
    for text in first.notes:
        note(text)
    for name, cause in first.left_out.items():
        skip(name, Refusal(cause))


def rows_for_upstream(first: First, name: str) -> list[Row]:
    """A check that follows the gradient cannot pass if it may not follow it to some leaf."""
    slots = [slot for slot in first.call.slots if id(slot.tensor) in first.call.upstream]
    hint = f"{_UPSTREAM}, so its gradient was not followed. Compute that inside the function"
    return [Row("inconclusive", name, leaf=slot.name, hint=hint) for slot in slots[:1]]


@dataclass(frozen=True, eq=False)
class _Findings:
    """Sorts the tensors that an observed call has read into slots and constants.

    Attributes:
        given: The call, with a slot for each argument only.
        seen: What it showed.
        names: Those of the tensors that must be slots, by their `id`.
        differentiates: Whether its backward pass was wanted.
    """

    given: Call
    seen: Observation
    names: Mapping[int, str]
    differentiates: bool

    def first(self) -> First:
        seen, gradients = self.seen, self.seen.gradients
        hidden = self._reached - seen.in_graph
        rules = (definition_of(rule.backward) for rule in seen.rules)  # type: ignore[attr-defined]
        return First(
            self._call(),
            self._has_graph,
            seen.draws,
            seen.cotangents,
            [gradients[id(copy)] for copy in self._copies] if gradients else None,
            {i for i, slot in enumerate(self.slots) if slot.is_lent and id(slot.tensor) in hidden},
            self._left_out(),
            self._notes(),
            with_inner(source_of(self.given.f), rules),
        )

    @cached_property
    def slots(self) -> list[Slot]:
        """The arguments, the weights, all that a module holds, and whatever the call changes."""
        seen, held = self.seen, self.given.reach.snapshots.keys()
        wanted = {id(a) for module in seen.session.loan.modules for a in state_of(module)}
        wanted |= held | seen.in_graph | seen.changed | self._reached | self.names.keys()
        unseen = seen.missed.keys() - seen.in_graph  # their copies would seem to have no effect
        weights = [
            Slot(self._labels[key], tensor, is_lent=True)
            for key, tensor in self._read.items()
            if key not in unseen and (key in wanted or isinstance(tensor, Parameter))
        ]
        return [*self.given.slots, *weights]

    def _call(self) -> Call:
        spy, unread = self.seen.spy, self._unread
        return replace(
            self.given,
            slots=self.slots,
            random=self.seen.random,
            modules=self.seen.session.loan.modules,
            narrows=spy.narrows,
            is_compiled=spy.is_compiled and self._can_compile,
            is_eager=spy.is_compiled and not self._can_compile,
            is_watched=bool(spy.direct or unread),
            constants={key for key, tensor in self._constants.items() if tensor.numel() > SMALL},
            unread={key: self._labels[key] for key, a in unread.items() if a.requires_grad},
            upstream=self._upstream,
            paddings={id(slot.tensor): padding for slot, padding in self._paddings if slot},
        )

    def _left_out(self) -> dict[str, str]:
        seen, labels = self.seen, self._labels
        found = {name: _NO_GRAPH for name, has in self._has_graph.items() if not has}
        found = found if seen.cotangents else {}  # if none has a graph, they are all checked
        found |= {slot.name: _UPSTREAM for slot in self.slots if id(slot.tensor) in self._upstream}
        if self.differentiates:
            found |= {labels[k]: _CONSTANT for k, a in self._constants.items() if a.requires_grad}
        found |= {labels[key]: _UNSEEN for key in seen.missed}
        found |= {"a graph from before the check": _EARLIER} if seen.attached else {}
        return found | ({"some weights": _MADE} if seen.spy.made else {})

    def _notes(self) -> list[str]:
        notes = [_DRAWS] * self.seen.draws
        notes += [_COMPILED if self._can_compile else _EAGER] * self.seen.spy.is_compiled
        notes += [_HOOKS] * any(slot.tensor._post_accumulate_grad_hooks for slot in self.slots)
        return notes + [
            _PADDING.format(padding.row, slot.name) if slot else _COMPUTED_TABLE
            for slot, padding in self._paddings
            if padding.weight.requires_grad
        ]

    @cached_property
    def _read(self) -> dict[int, Tensor]:
        """The tensors that were borrowed, apart from the arguments that were so from the start."""
        lent = {id(slot.tensor) for slot in self.given.slots if slot.is_lent}
        return {id(a): a for a in self.seen.session.loan.originals.values() if id(a) not in lent}

    @cached_property
    def _unread(self) -> dict[int, Tensor]:
        """Those that the function can reach, and may read at another point."""
        used = (
            self._read.keys() | self.seen.missed.keys() | {id(a.tensor) for a in self.given.slots}
        )
        return {
            key: tensor
            for key, tensor in self.given.reach.tensors.items()
            if key not in used and can_borrow(tensor) and not self.seen.spy.is_known(tensor)
        }

    @cached_property
    def _constants(self) -> dict[int, Tensor]:
        slots = {id(slot.tensor) for slot in self.slots}
        return {key: tensor for key, tensor in self._read.items() if key not in slots}

    @cached_property
    def _labels(self) -> dict[int, str]:
        others = [*self.seen.missed.values(), *self._unread.values()]
        modules = self.seen.session.loan.modules
        return names_for(self.given, modules, [*self._read.values()], others) | dict(self.names)

    @cached_property
    def _copies(self) -> list[Tensor]:
        """What stood for each slot in the call."""
        session, weights = self.seen.session, self.slots[len(self.given.slots) :]
        return [*session.tensors, *(session.loan.stand_ins[id(a.tensor)] for a in weights)]

    @cached_property
    def _reached(self) -> set[int]:
        """The borrowed tensors that got a gradient."""
        stand_ins = self.seen.session.loan.stand_ins.items()
        return {key for key, a in stand_ins if self.seen.gradients.get(id(a)) is not None}

    @cached_property
    def _has_graph(self) -> dict[str, bool]:
        outputs = jax.tree.leaves_with_path(self.seen.outputs)
        return {f"output{keystr(path)}": y.requires_grad for path, y in outputs}

    @cached_property
    def _upstream(self) -> set[int]:
        return set(leaves_behind(self.seen.attached))

    @cached_property
    def _can_compile(self) -> bool:
        """Whether all weights can be rebound, which is how compiled code gets their stand-ins."""
        direct = (slot.tensor for slot in self.slots if id(slot.tensor) in self.seen.spy.direct)
        return all(map(self.given.reach.is_rebindable, direct))

    @cached_property
    def _paddings(self) -> list[tuple[Slot | None, Padding]]:
        """Each padding row, after the slot that is its table, if any is."""
        pairs = zip(self.slots, self._copies, strict=True)
        slots = {id(a): slot for slot, copy in pairs for a in (slot.tensor, copy)}
        return [(slots.get(id(padding.weight)), padding) for padding in self.seen.spy.paddings]


_NO_GRAPH = "it has no graph, so no gradient flows back from it"
_UPSTREAM = "the function reads a tensor that was computed from it before the check"
_EARLIER = "the function reads one of its tensors, which was taken for a constant"
_CONSTANT = "the function closes over it and gives it no gradient, so it was taken for a constant"
_MADE = "the function makes them itself, so call it once first if they are to be checked"
_UNSEEN = "the function reads it where no copy could take its place, so that use counts as constant"

_DRAWS = "The function draws random numbers, so the random state was held fixed"
_COMPILED = "Compiled code ran compiled, apart from the few calls in which each operator is watched"
_EAGER = (
    "The check ran without torch.compile, since the function holds a weight where no copy can take "
    "its place, as in a tuple or a dict's keys"
)
_HOOKS = "The hooks that run once a gradient is accumulated were left out, since they may step"
_PADDING = "Row {} of {} is a padding_idx, which PyTorch keeps frozen, so it was held fixed"
_COMPUTED_TABLE = (
    "The function looks up the padding_idx of a table that it computes. PyTorch gives that row no "
    "gradient on purpose, which counts as a fault here"
)
