"""What `torch.autograd` does for a function or a module, in the form that the checker takes."""

from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import jax
import numpy as np
import torch
from torch.autograd import forward_ad
from torch.nn.utils.rnn import PackedSequence

from jaxnet.check.access.adapters import is_float, is_tensor
from jaxnet.check.access.compiled import Subject, Task, plain_cotangent, require_few_entries
from jaxnet.check.access.sessions import Caller, Habit
from jaxnet.check.access.tensors import copied, opened, with_tuples
from jaxnet.check.attempts import Refusal, skip, undoing
from jaxnet.check.pytorch import settings, sparse
from jaxnet.check.pytorch.calls import Call, Session
from jaxnet.check.pytorch.first import First, first_call, say_what_is_left_out
from jaxnet.check.pytorch.graphs import Tensor
from jaxnet.check.signatures import parameter_names
from jaxnet.core.trees import Tree, refill


def tasks_for(
    f: Callable[..., Tree],
    args: tuple[Tree, ...],
    reference: Callable[..., Tree] | None,
    seed: int,
    *,
    forward: bool = False,
    order: int = 1,
    originals: Mapping[int, Tensor] | None = None,
) -> list[Task]:
    """The tasks of a check in reverse or `forward` mode, for each order.

    `originals` are those of `first_call`.
    """
    names = parameter_names(f, len(args))
    if any(map(sparse.is_sparse, jax.tree.leaves(args))):
        f, reference = sparse.on_values(f, args), reference and sparse.on_values(reference, args)
        args = sparse.values_of(args)
    if forward and not any(is_tensor(a) and a.requires_grad for a in jax.tree.leaves(args)):
        args = jax.tree.map(_wanting_gradient, args)
    first = first_call(f, args, seed, originals=originals, differentiates=not forward)
    twin = reference and first_call(reference, args, seed, differentiates=False)
    say_what_is_left_out(first)
    tasks = list(_tasks(first, twin, forward))
    if order == 2 and any(first.outputs.values()):
        tasks += _of_second_order(first, twin, seed, forward)
    return [task.but(names=names, source=first.source) for task in tasks]


def _tasks(
    first: First, twin: First | None, forward: bool, only: Sequence[int] = ()
) -> Iterator[Task]:
    """One for most functions. Leaves that must be judged in another way get their own."""
    slots, has_graph = first.call.slots, list(first.outputs.values())
    live = [i for i, slot in enumerate(slots) if slot.tensor.requires_grad]
    live = [i for i in only or live if id(slots[i].tensor) not in first.call.upstream]
    # If no graph reaches a leaf, an output without one claims not to depend on it.
    idle = [i for i in live if first.gradients and first.gradients[i] is None]
    orphans = live if not any(has_graph) else [] if all(has_graph) else idle
    pairs = _pairs(first.call, twin.call) if twin else {}
    unpaired = [i for i in live if twin and i not in pairs.values() and i not in orphans]
    if rest := [i for i in live if i not in orphans + unpaired]:
        yield _Point(first, rest, has_graph, twin, pairs).task(forward)
    if unpaired:
        names = ", ".join(slots[i].name for i in unpaired)
        skip(f"the reference for {names}", Refusal("it has no such weights"))
        yield _Point(first, unpaired, has_graph).task(forward)
    if orphans or not live:
        yield _Point(first, orphans, [True] * len(has_graph)).task(forward).but(caller=None)


@dataclass(frozen=True, eq=False)
class _Point:
    """The slots of a function and of its reference, as the floats to check and the fixed ones.

    Attributes:
        first: The function's first call.
        leaves: The slots to check.
        kept: For each float output, whether it counts.
        twin: The reference's first call.
        pairs: For each of the reference's slots that stands for one of the function's, which.
    """

    first: First
    leaves: list[int]
    kept: list[bool]
    twin: First | None = None
    pairs: Mapping[int, int] | None = None

    def task(self, forward: bool) -> Task:
        first, leaves = self.first, self.leaves
        subject = Subject(
            lambda *point: _value(self._session(*point)),
            (self._by_tangents if forward else self._pullback),
            self.twin and (lambda *point: _value(self._twins_session(*point))),
            reference_pullback=self._twins_pullback if self.twin else None,
            declared_eps=self._graph_eps,
            draws=first.draws,
        )
        if not forward:
            found = first.gradients and [self._first_gradient(i) for i in leaves]
            unseen = [n for n, i in enumerate(leaves) if i in first.unseen]
            seen = (first.cotangents, found) if found and not first.call.is_compiled else None
            subject = replace(subject, caller=Caller(self._session, ~Habit.SEARCHED, seen, unseen))
        return Task(subject, self._floats(), [self._values[i] for i in self._fixed])

    @cached_property
    def _values(self) -> list[Tensor]:
        """Of the function's slots, and then of those that only the reference has."""
        theirs = enumerate(self.twin.call.slots if self.twin else ())
        slots = [*self.first.call.slots, *(s for i, s in theirs if i not in (self.pairs or ()))]
        return [slot.tensor.detach() for slot in slots]

    @cached_property
    def _fixed(self) -> list[int]:
        return [i for i, a in enumerate(self._values) if i not in self.leaves and is_float(a)]

    def _floats(self) -> Tree:
        """The arguments, and after them the other leaves by name."""
        call, values = self.first.call, {i: self._values[i] for i in self.leaves}
        numbers = iter(range(len(call.slots)))
        given = (values.get(next(numbers)) if is_tensor(a) else None for a in call.flat_args[0])
        args = refill(with_tuples(call.args, PackedSequence), given)
        return *args, OrderedDict((call.slots[i].name, values[i]) for i in numbers if i in values)

    def _at(self, floats: Tree, fixed: Tree) -> list[Tensor]:
        new = dict(zip(self.leaves + self._fixed, jax.tree.leaves(floats) + fixed, strict=True))
        return [new.get(i, value) for i, value in enumerate(self._values)]

    def _session(self, floats: Tree, fixed: Tree) -> AbstractContextManager[Session]:
        call = self.first.call
        return call.session(self._at(floats, fixed)[: len(call.slots)], self.leaves, self.kept)

    def _twins_session(self, floats: Tree, fixed: Tree) -> AbstractContextManager[Session]:
        assert self.twin
        assert self.pairs is not None
        values, pairs, call = self._at(floats, fixed), self.pairs, self.twin.call
        own = iter(values[len(self.first.call.slots) :])
        theirs = [values[pairs[i]] if i in pairs else next(own) for i in range(len(call.slots))]
        has_graph, places = list(self.twin.outputs.values()), {b: a for a, b in pairs.items()}
        kept = self.kept if len(has_graph) == len(self.kept) else has_graph
        return call.session(theirs, [places[i] for i in self.leaves], kept)

    def _pullback(self, floats: Tree, fixed: Tree, cotangents: list[Tensor]) -> list[Tensor]:
        return _gradients(self._session(floats, fixed), cotangents)

    def _twins_pullback(self, floats: Tree, fixed: Tree, cotangents: list[Tensor]) -> list[Tensor]:
        return _gradients(self._twins_session(floats, fixed), cotangents)

    def _first_gradient(self, slot: int) -> Tensor:
        assert self.first.gradients
        found = self.first.gradients[slot]
        return self.first.call.gradient_of(slot, found, self._values[slot])

    def _by_tangents(self, floats: Tree, fixed: Tree, cotangents: list[Tensor]) -> list[Tensor]:
        """The same gradient, put together from one forward-mode pass for each entry."""
        leaves = jax.tree.leaves(floats)
        require_few_entries(sum(leaf.numel() for leaf in leaves))

        def slopes(number: int, unit: complex) -> Tensor:
            leaf, found = leaves[number], []
            for entry in range(leaf.numel()):
                weight = 0.5 if entry % 2 else -2  # exposes a rule that is not linear in it
                tangent = leaf.new_zeros(leaf.numel())
                tangent[entry] = weight * unit
                with self._session(floats, fixed) as session:
                    changes = _tangents(session, self.leaves[number], tangent.view(leaf.shape))
                pairs = zip(cotangents, changes, strict=True)
                terms = ((c * d.to(_wide(d))).real.sum() for c, d in pairs if d is not None)
                found.append(float(sum(terms)) / weight)
            return leaf.new_tensor(np.reshape(found, leaf.shape))

        return [
            slopes(n, 1) - 1j * slopes(n, 1j) if leaf.is_complex() else slopes(n, 1)
            for n, leaf in enumerate(leaves)
        ]

    def _graph_eps(self, floats: Tree, fixed: Tree) -> float:
        """The precision of the coarsest value in the graph that is saved, as under `autocast`.

        What a rule makes for its own use is outside the graph, and so sets no tolerance.
        """
        found = [0.0]

        def look(saved: Tensor) -> Tensor:
            if saved.grad_fn is not None and is_float(saved):
                found.append(torch.finfo(saved.dtype).eps)
            return saved.detach()

        with torch.autograd.graph.saved_tensors_hooks(look, lambda saved: saved):
            _value(self._session(floats, fixed))
        return max(found)


def _value(opening: AbstractContextManager[Session]) -> Tree:
    with opening as session:
        outputs = session.run(session.handed(session.tensors))
        return jax.tree.map(lambda y: y.detach().clone(), outputs)


def _gradients(opening: AbstractContextManager[Session], cotangents: list[Tensor]) -> list[Tensor]:
    with opening as session:
        session.forward().backward(cotangents)
        return session.gradients()


def _tangents(session: Session, slot: int, tangent: Tensor) -> list[Tensor | None]:
    with undoing() as undo:
        settings.enter_dual_level(undo)
        handed, given = session.handed(session.tensors), session.call.slots[slot]
        tangent = session.call.without_padding(given, tangent)
        handed[slot] = forward_ad.make_dual(handed[slot], tangent)
        if given.is_lent:
            session.loan.rebind(given.tensor, handed[slot])
        outputs = jax.tree.leaves(session.run(handed))
        return [copied(forward_ad.unpack_dual(y).tangent) for y in outputs]


def _of_second_order(first: First, twin: First | None, seed: int, forward: bool) -> Iterator[Task]:
    """The gradient as a function: of the leaves, and then of the cotangent."""
    call, kept = first.call, list(first.outputs.values())
    dy = [
        y.new_tensor(plain_cotangent(seed, i, tuple(y.shape)))
        for i, y in enumerate(first.cotangents)
    ]
    names = {id(slot.tensor): slot.name for slot in call.slots}
    live = [i for i, slot in enumerate(call.slots) if slot.tensor.requires_grad]
    pairs = {b: a for a, b in _pairs(call, twin.call).items()} if twin else {}
    if twin and not (set(live) <= pairs.keys() and len(twin.outputs) == len(kept)):
        skip("the reference at the second order", Refusal("it has other weights or outputs"))
        twin = None

    def of_gradient(call: Call, places: list[int], dy: list[Tensor]) -> First:
        f, weights = call.f, [slot.tensor for slot in call.slots if not slot.is_argument]

        def gradient(*args: Tree) -> list[Tensor]:
            outputs = jax.tree.leaves(opened(f(*args)))
            tensors = [*filter(is_tensor, jax.tree.leaves(args)), *weights]
            inputs = [tensors[i] for i in places]
            floats = zip((y for y in outputs if is_tensor(y) and is_float(y)), kept, strict=True)
            ys = [y for y, counts in floats if counts]
            own = [c.to(y.dtype, copy=True) for c, y in zip(dy, ys, strict=True)]
            found = torch.autograd.grad(ys, inputs, own, create_graph=True, materialize_grads=True)
            # A gradient that was computed outside the graph claims to have no slope.
            pairs = zip(found, inputs, strict=True)
            return [dx if dx.requires_grad else dx + 0 * x for dx, x in pairs]

        return first_call(
            gradient, call.args, seed, names=names, differentiates=False, modules=call.modules
        )

    for of_cotangent in (False, True)[: 2 - forward]:  # forward mode has no cotangent
        dy = [c.clone().requires_grad_(of_cotangent) for c in dy]
        if of_cotangent:
            names |= {id(c): "dy" if len(dy) == 1 else f"dy[{i}]" for i, c in enumerate(dy)}
        own = of_gradient(call, live, dy)
        theirs = twin and of_gradient(twin.call, [pairs[i] for i in live], dy)
        slots = enumerate(own.call.slots)
        only = [i for i, slot in slots if any(slot.tensor is c for c in dy)]
        yield from (task.but(caller=None, order=2) for task in _tasks(own, theirs, forward, only))


def _pairs(ours: Call, theirs: Call) -> dict[int, int]:
    """Which of a reference's slots stand for which of the function's.

    A weight is the very same tensor, or else holds the same numbers: under the same name, or as
    the only one that does.
    """
    pairs = {i: i for i, slot in enumerate(theirs.slots) if slot.is_argument}

    def is_equal(a: Any, b: Any) -> bool:
        x, y = a.tensor, b.tensor
        return bool(x.shape == y.shape and x.device == y.device and (x == y).all())

    tests: tuple[Callable[[Any, Any], bool], ...] = (
        lambda a, b: a.tensor is b.tensor,
        lambda a, b: a.name == b.name and is_equal(a, b),
        is_equal,
    )
    for test in tests:
        found = [
            (i, j)
            for i, a in enumerate(theirs.slots)
            for j, b in enumerate(ours.slots)
            if i not in pairs and j not in pairs.values()
            if a.tensor.requires_grad == b.tensor.requires_grad and test(a, b)
        ]
        pairs |= {i: j for i, j in found if sum(i == a or j == b for a, b in found) == 1}
    return pairs


def _wanting_gradient(leaf: Any) -> Any:
    return leaf.detach().requires_grad_() if is_tensor(leaf) and is_float(leaf) else leaf


def _wide(tensor: Tensor) -> Any:
    return torch.promote_types(tensor.dtype, torch.float32)
