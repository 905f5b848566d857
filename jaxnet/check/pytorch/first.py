"""The very first call of PyTorch code, which shows what else it reads: modules, weights, graphs."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
import torch
from jax.tree_util import keystr
from torch.nn import Parameter

from jaxnet.check.access.adapters import TORCH, is_tensor
from jaxnet.check.access.tensors import detached, is_module
from jaxnet.check.attempts import Refusal, note, skip, users_code
from jaxnet.check.pytorch import loans
from jaxnet.check.pytorch.calls import Call, Slot, backward
from jaxnet.check.pytorch.loans import Module, Tensor
from jaxnet.check.pytorch.spy import Spy, state_of
from jaxnet.check.reports.row import Row
from jaxnet.check.signatures import (
    closed_over,
    definition_of,
    parameter_names,
    source_of,
    with_inner,
)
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
        source: Where the hand-written rules in its graph are, or else the function itself.
    """

    call: Call
    outputs: dict[str, bool]
    draws: bool
    cotangents: list[Tensor]
    gradients: list[Tensor | None] | None
    unseen: set[int]
    left_out: dict[str, str]
    source: str


def first_call(
    f: Callable[..., Tree],
    args: tuple[Tree, ...],
    seed: int,
    *,
    is_replay: bool = False,
    names: Mapping[int, str] | None = None,
    differentiates: bool = True,
    modules: Sequence[Module] = (),
) -> First:
    """Call `f`, and its backward pass if it `differentiates`.

    `names` says what to call the tensors that it closes over, by their `id`, and `modules` are
    known to be its own. The call `is_replay` if it is cut out of a program. An argument may then be
    known to a closure too, as an ODE's weights are to its right side, and must stay that tensor.
    """
    detached(args)  # refuses what cannot be checked
    labels, slots = parameter_names(f, len(args)), list[Slot]()
    for path, leaf in jax.tree.leaves_with_path(args):
        if is_tensor(leaf):
            is_new = not any(slot.tensor is leaf for slot in slots)
            is_lent = is_new and isinstance(leaf, Parameter)
            slots.append(Slot(labels[path[0].idx] + keystr(path[1:]), leaf, is_lent, True))
    call = Call(f, args, slots, loans.random_state())
    given = (getattr(f, "func", f), getattr(f, "__self__", None), *jax.tree.leaves(args))
    modules = [*filter(is_module, given), *modules]
    known = {id(slot.tensor): slot.name for slot in slots if is_replay}
    watch = partial(_watched, modules, seed, known | dict(names or {}), differentiates)
    try:
        first = watch(call)
    except Refusal as refusal:
        if "leaf Variable" not in str(refusal):
            raise
        first = watch(call := replace(call, in_place=True))
    found = {id(slot.tensor) for slot in first.call.slots if not slot.is_argument}
    if found.isdisjoint(id(slot.tensor) for slot in slots):
        return first
    for i, slot in enumerate(slots):  # it closes over an argument
        slots[i] = slot._replace(is_lent=slot.is_lent or id(slot.tensor) in found)
        found.discard(id(slot.tensor))
    return watch(replace(call, slots=slots))


def cotangents_for(outputs: Sequence[Tensor], seed: int, masked: bool = True) -> list[Tensor]:
    """Random signs and sizes near 1, or +1 for a lone number. Infinite outputs may be `masked`."""
    is_lone, rng = sum(y.numel() for y in outputs) == 1, np.random.default_rng(seed)
    drawn = TORCH.uniform([y.detach().real for y in outputs], rng)
    return [
        torch.empty_like(y).copy_(
            (y.isfinite() | (not masked)) * (1 if is_lone else u + u.sign() / 2)
        )
        for y, u in zip(outputs, drawn, strict=True)
    ]


def say_what_is_left_out(first: First) -> None:
    """Put on the report what a check of this call cannot speak for."""
    if first.draws:
        note("The function draws random numbers, so the random state was held fixed")
    for name, cause in first.left_out.items():
        skip(name, Refusal(cause))


def rows_for_upstream(first: First, name: str) -> list[Row]:
    """A check that follows the gradient cannot pass if it may not follow it to some leaf."""
    slots = [slot for slot in first.call.slots if id(slot.tensor) in first.call.upstream]
    hint = f"{_UPSTREAM}, so its gradient was not followed. Compute that inside the function"
    return [Row("inconclusive", name, leaf=slot.name, hint=hint) for slot in slots[:1]]


def _watched(
    modules: list[Module], seed: int, names: Mapping[int, str], differentiates: bool, call: Call
) -> First:
    at_hand = [a for a in closed_over(call.f).values() if is_module(a) or is_tensor(a)]
    with call.session() as session, users_code():
        spy = Spy(session.loan, [*modules, *at_hand])
        tree, attached = spy.watch(session, modules)
        draws, outputs = loans.has_drawn(call.random), jax.tree.leaves(tree)
        tensors, live = [*session.tensors, *spy.found], [y for y in outputs if y.requires_grad]
        in_graph, upstream = _leaves_behind(live), _leaves_behind(attached)
        rules = [node._forward_cls for node in _nodes(live) if hasattr(node, "_forward_cls")]
        cotangents, gradients = cotangents_for(live, seed), None
        if differentiates:
            with suppress(Refusal), users_code():  # the check runs it again, and says why
                backward(live, [dy.clone() for dy in cotangents], tensors, upstream)
                gradients = [loans.gradient_in(a) if a.requires_grad else None for a in tensors]
        changed = {id(a) for a in spy.found if session.loan.has_changed(a)}
    reached = {id(a) for a, g in zip(tensors, gradients or (), strict=False) if g is not None}
    owned = {
        id(a) for module in [*spy.called, *filter(is_module, at_hand)] for a in state_of(module)
    }
    wanted = owned | in_graph | reached | changed | names.keys()

    # Any other tensor that it closes over is a constant.
    labels = _names(call, spy) | dict(names)
    slots = [*call.slots, *(Slot(labels[id(a)], a, is_lent=True) for a in spy.found)]
    kept = [
        i
        for i, slot in enumerate(slots)
        if slot.is_argument or id(slot.tensor) in wanted or isinstance(slot.tensor, Parameter)
    ]
    has_graph = {f"output{keystr(p)}": y.requires_grad for p, y in jax.tree.leaves_with_path(tree)}
    left_out = {name: _NO_GRAPH for name in has_graph if live and not has_graph[name]}
    left_out |= {slot.name: _UPSTREAM for slot in slots if id(slot.tensor) in upstream}
    constants = (slot for i, slot in enumerate(slots) if i not in kept and differentiates)
    left_out |= {slot.name: _CONSTANT for slot in constants if slot.tensor.requires_grad}
    left_out |= {"a graph from before the check": _EARLIER} if attached else {}
    left_out |= {"some weights": _MADE} if spy.made else {}
    found: dict[str, Any] = {"modules": list(spy.modules.values()), "narrows": spy.narrows}
    return First(
        replace(call, slots=[slots[i] for i in kept], upstream=upstream, **found),
        has_graph,
        draws,
        cotangents,
        gradients and [gradients[i] for i in kept],
        {
            n
            for n, i in enumerate(kept)
            if slots[i].is_lent and id(tensors[i]) in reached - in_graph
        },
        left_out,
        with_inner(source_of(call.f), (definition_of(rule.backward) for rule in rules)),
    )


def _leaves_behind(tensors: Sequence[Tensor]) -> set[int]:
    """The `id` of each leaf in the graph of some tensors."""
    ends = (node.variable for node in _nodes(tensors) if type(node).__name__ == "AccumulateGrad")
    return {id(tensor) for tensor in (*tensors, *ends) if tensor.is_leaf}


def _nodes(tensors: Sequence[Tensor]) -> list[Any]:
    """Those of their graph, each once."""
    waiting, seen = [tensor.grad_fn for tensor in tensors], dict[Any, None]()
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen[node] = None
            waiting += [following for following, _ in node.next_functions]
    return list(seen)


def _names(call: Call, spy: Spy) -> dict[int, str]:
    """As in `named_parameters()`, after the name of the module if there are several."""
    variables = dict(zip(parameter_names(call.f, len(call.args)), call.args, strict=True))
    variables |= closed_over(call.f)
    modules = [(name, value) for name, value in variables.items() if is_module(value)]
    modules += [(type(root).__name__, root) for root in spy.called]
    wanted, homes = {id(tensor) for tensor in spy.found}, dict[int, tuple[str, int, str]]()
    for owner, module in sorted(modules, key=lambda pair: -len(state_of(pair[1]))):
        for name, tensor in (*module.named_parameters(), *module.named_buffers()):
            if id(tensor) in wanted:
                homes.setdefault(id(tensor), (owner, id(module), name))
    are_several = len({home[1] for home in homes.values()}) > 1
    names = {id(value): name for name, value in variables.items() if is_tensor(value)}
    names |= {key: f"{owner}." * are_several + name for key, (owner, _, name) in homes.items()}
    unique: dict[int, str] = {}
    for tensor in spy.found:
        name = names.get(id(tensor), f"tensor{list(tensor.shape)}")
        unique[id(tensor)] = f"{name} #{len(unique)}" if name in unique.values() else name
    return unique


_NO_GRAPH = "it has no graph, so no gradient flows back from it"
_UPSTREAM = "the function reads a tensor that was computed from it before the check"
_EARLIER = "the function reads one of its tensors, which was taken for a constant"
_CONSTANT = "the function closes over it and gives it no gradient, so it was taken for a constant"
_MADE = "the function makes them itself, so call it once first if they are to be checked"
