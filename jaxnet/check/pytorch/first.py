"""The very first call of PyTorch code, which shows what else it reads: modules, weights, graphs."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import jax
import numpy as np
import torch
from jax.tree_util import keystr

from jaxnet.check.access.adapters import TORCH, is_tensor
from jaxnet.check.access.tensors import copy_like, detached, is_module
from jaxnet.check.attempts import Refusal, users_code
from jaxnet.check.pytorch import loans
from jaxnet.check.pytorch.calls import Call, Session, Slot, backward, uncompiled
from jaxnet.check.pytorch.loans import Loan, Module, Tensor
from jaxnet.check.pytorch.promotion import asks_for_single
from jaxnet.check.signatures import closed_over, parameter_names
from jaxnet.core.trees import Tree


class First(NamedTuple):
    """What the first call showed. Slots go by their numbers.

    Attributes:
        call: The function and all that it reads.
        outputs: The name of each float output, and whether it has a graph.
        draws: Whether it draws from PyTorch's generators.
        cotangents: Those that its backward pass got, for the outputs with a graph.
        gradients: What that gave each slot, or None in all if it did not run.
        unseen: The slots that are no part of the graph, as under a reentrant checkpoint.
    """

    call: Call
    outputs: dict[str, bool]
    draws: bool
    cotangents: list[Tensor]
    gradients: list[Tensor | None] | None
    unseen: set[int]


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
            is_lent = is_new and isinstance(leaf, torch.nn.Parameter)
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


def _watched(
    modules: list[Module], seed: int, names: Mapping[int, str], differentiates: bool, call: Call
) -> First:
    with call.session() as session, users_code():
        spy = _Spy(session.loan, session.tensors)
        for module in modules:
            spy.meet(module)
        tree, attached = spy.watch(session)
        draws, outputs = loans.has_drawn(call.random), jax.tree.leaves(tree)
        tensors, live = [*session.tensors, *spy.found], [y for y in outputs if y.requires_grad]
        in_graph, upstream = _leaves_behind(live), _leaves_behind(attached)
        cotangents, gradients = cotangents_for(live, seed), None
        if differentiates:
            with suppress(Refusal), users_code():  # the check runs it again, and says why
                backward(live, [dy.clone() for dy in cotangents], tensors, upstream)
                gradients = [loans.gradient_in(a) if a.requires_grad else None for a in tensors]
    labels = _names(call, spy) | dict(names)
    slots = [*call.slots, *(Slot(labels[id(a)], a, is_lent=True) for a in spy.found)]
    # A tensor that it only closes over is a constant, unless a gradient reaches it.
    count, owned = len(call.slots), {id(a) for root in spy.roots for a in _state_of(root)}
    owned |= in_graph | names.keys()
    kept = [
        i
        for i, a in enumerate(tensors)
        if i < count or id(a) in owned or (gradients and gradients[i] is not None)
    ]
    modules = list({id(m): m for root in spy.roots for m in root.modules()}.values())
    return First(
        replace(
            call,
            slots=[slots[i] for i in kept],
            modules=modules,
            upstream=upstream,
            narrows=spy.narrows,
        ),
        {f"output{keystr(path)}": y.requires_grad for path, y in jax.tree.leaves_with_path(tree)},
        draws,
        cotangents,
        gradients and [gradients[i] for i in kept],
        {n for n, i in enumerate(kept) if slots[i].is_lent and id(tensors[i]) not in in_graph},
    )


class _Spy(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """Borrows each module and each leaf that a function reaches for, just before it does.

    Attributes:
        roots: The modules, but for those inside another.
        found: Their parameters and buffers, and other leaves that require a gradient.
        narrows: Whether the function has asked for float32.
    """

    def __init__(self, loan: Loan, known: Sequence[Tensor]) -> None:
        super().__init__()
        self.loan, self.roots, self.found = loan, list[Module](), list[Tensor]()
        self._known = WeakValueDictionary({id(tensor): tensor for tensor in known})
        self._strangers: dict[int, Tensor] = {}
        self.narrows = False

    def watch(self, session: Session) -> tuple[Tree, list[Tensor]]:
        """The outputs of a call, and the tensors that it took from a graph made before it."""
        outputs = self._run(session)
        # The result of a `Function` may seem to come from nowhere too, but is new each time.
        before, self._strangers = self._strangers, {}
        if before:
            state = loans.random_state()
            self._run(session)
            loans.set_random_state(state)
        return outputs, [tensor for key, tensor in before.items() if key in self._strangers]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for tensor in tensors_in([args, list((kwargs or {}).values())]):
            if id(tensor) not in self._known and tensor.requires_grad:
                if tensor.is_leaf:
                    self._borrow(tensor)
                else:
                    self._strangers[id(tensor)] = tensor
        self.narrows |= asks_for_single(func, args, kwargs or {})
        result = func(*args, **(kwargs or {}))
        self._know([a for a in tensors_in(result) if id(a) not in self._strangers])
        return result

    def _run(self, session: Session) -> Tree:
        self._know(handed := session.handed(session.tensors))
        hook = torch.nn.modules.module.register_module_forward_pre_hook
        with hook(lambda module, _: self.meet(module)), uncompiled(), self:
            return session.run(handed)

    def meet(self, module: Module) -> None:
        """Borrow a module and all that it holds."""
        if id(module) in self.loan.borrowed:
            return
        tensors = _state_of(module)
        if any(map(torch.nn.parameter.is_lazy, tensors)):
            raise ValueError(f"{type(module).__name__} has no weights yet, so call it once first")
        self.roots.append(module)
        for inner in module.modules():
            if id(inner) not in self.loan.borrowed:
                self.loan.attributes(inner)
        for tensor in tensors:
            self._borrow(tensor)

    def _borrow(self, tensor: Tensor) -> None:
        self._know([tensor])
        if (
            id(tensor) not in self.loan.borrowed
            and tensor.is_leaf
            and tensor.layout == torch.strided
        ):
            self.found.append(tensor)
            self.loan.tensor(tensor, copy_like(tensor.detach(), tensor))

    def _know(self, tensors: Sequence[Tensor]) -> None:
        self._known.update((id(tensor), tensor) for tensor in tensors)


def tensors_in(item: Any) -> Iterator[Tensor]:
    """Those in the arguments or the result of an operator."""
    if is_tensor(item):
        yield item
    elif isinstance(item, tuple | list):
        for part in item:
            yield from tensors_in(part)


def _state_of(module: Module) -> list[Tensor]:
    return [*module.parameters(), *module.buffers()]


def _leaves_behind(tensors: Sequence[Tensor]) -> set[int]:
    """The `id` of each leaf in the graph of some tensors."""
    nodes, seen = [tensor.grad_fn for tensor in tensors], {None}
    leaves = {id(tensor) for tensor in tensors if tensor.is_leaf}
    while nodes:
        if (node := nodes.pop()) not in seen:
            seen.add(node)
            nodes += [following for following, _ in node.next_functions]
            leaves |= {id(node.variable)} if type(node).__name__ == "AccumulateGrad" else set()
    return leaves


def _names(call: Call, spy: _Spy) -> dict[int, str]:
    """As in `named_parameters()`, after the name of the module if there are several."""
    variables = dict(zip(parameter_names(call.f, len(call.args)), call.args, strict=True))
    variables |= closed_over(call.f)
    modules = [(name, value) for name, value in variables.items() if is_module(value)]
    modules += [(type(root).__name__, root) for root in spy.roots]
    wanted, homes = {id(tensor) for tensor in spy.found}, dict[int, tuple[str, int, str]]()
    for owner, module in sorted(modules, key=lambda pair: -len(_state_of(pair[1]))):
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
