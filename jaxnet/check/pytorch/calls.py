"""Running PyTorch code as training does, on private copies of all that it can change."""

import sys
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import jax
import torch

from jaxnet.check.access.adapters import is_float, is_tensor
from jaxnet.check.access.sessions import Input, Pass, rolled
from jaxnet.check.access.tensors import ALIGNMENT, copy_like, opened, overlaps, reach_of
from jaxnet.check.pytorch import loans
from jaxnet.check.pytorch.loans import Loan, Module, RandomState, Tensor
from jaxnet.check.pytorch.promotion import Promotion
from jaxnet.core.trees import Tree


class Slot(NamedTuple):
    """A tensor that the function reads.

    Attributes:
        name: What to call it.
        tensor: The user's own.
        is_lent: Whether the function gets that very object, as for a weight, or else a copy.
        is_argument: Whether it is among the arguments, which come first.
    """

    name: str
    tensor: Tensor
    is_lent: bool
    is_argument: bool = False


@dataclass(frozen=True, eq=False)
class Call:
    """A function, and all that it reads.

    Attributes:
        f: The function.
        args: Its arguments.
        slots: The tensors among them, and then its modules' and those that it closes over.
        random: The random state that every call starts from.
        modules: The modules that it calls.
        in_place: Whether it changes arguments in place, which a leaf of the graph forbids.
        narrows: Whether it asks for float32, which it gets as float64 in a widened run.
        upstream: If it reads tensors from a graph that the user made before, the `id` of each leaf
            of that graph. No backward pass may go there.
    """

    f: Callable[..., Tree]
    args: tuple[Tree, ...]
    slots: Sequence[Slot]
    random: RandomState
    modules: Sequence[Module] = ()
    in_place: bool = False
    narrows: bool = False
    upstream: Collection[int] = ()

    @cached_property
    def flat_args(self) -> tuple[list[Any], Any]:
        return jax.tree.flatten(self.args)

    @contextmanager
    def session(
        self, values: Sequence[Tensor] = (), leaves: Sequence[int] = (), kept: Sequence[bool] = ()
    ) -> Iterator["Session"]:
        """With a value for each slot, the slots to differentiate, and which outputs count."""
        values = values or [slot.tensor.detach() for slot in self.slots]
        with Loan(self.random) as loan, torch.inference_mode(False), torch.enable_grad():
            pairs = zip(values, self.slots, strict=True)
            if self.narrows and any(a.dtype == torch.float64 != s.tensor.dtype for a, s in pairs):
                loan.enter_context(uncompiled())
                loan.enter_context(Promotion())
            yield Session(self, loan, list(values), leaves, kept)


class Session:
    """Some passes, whose gradients add up in `.grad`."""

    def __init__(
        self,
        call: Call,
        loan: Loan,
        values: list[Tensor],
        leaves: Sequence[int],
        kept: Sequence[bool],
    ) -> None:
        self.call, self.loan, self.values = call, loan, values
        self.leaves, self.kept = leaves, kept
        for module in call.modules:
            loans.keep_attributes(module, loan)
        self.tensors = list(map(self._private, call.slots, values))

    def forward(self, frozen: Collection[int] = (), unused: Collection[int] = ()) -> Pass:
        for number in frozen:
            self.tensors[self.leaves[number]].requires_grad_(False)
        return self._pass(self.tensors, unused)

    def elsewhere(self, x: Sequence[Tensor]) -> Pass:
        """Every argument changes. Weights stay, as they do from one forward pass to the next."""
        moved = dict(zip(self.leaves, x, strict=True))
        parts = enumerate(zip(self.call.slots, self.tensors, self.values, strict=True))
        return self._pass(
            [
                own
                if slot.is_lent
                else self._private(slot, moved[i] if i in moved else rolled(value))
                for i, (slot, own, value) in parts
            ]
        )

    def twice(self) -> Pass:
        """Two calls on the same tensors as one pass, with the outputs of both."""
        first = self.forward()
        loans.set_random_state(self.call.random)
        return self._pass_to(first.outputs + self.forward().outputs, self.tensors)

    def gradients(self) -> list[Tensor]:
        """In JAX's convention, whose complex gradients are the conjugates of PyTorch's."""
        tensors = [self.tensors[i] for i in self.leaves]
        found = list(map(loans.gradient_in, tensors))
        for tensor in tensors:
            loans.clear_gradient(tensor)
        pairs = zip(found, tensors, strict=True)
        return [torch.zeros_like(x) if g is None else g.conj().resolve_conj() for g, x in pairs]

    def rewind(self, x: Sequence[Tensor] = (), is_marked: bool = False) -> None:
        """Put back the random state and every number, or put `x` in the same tensors.

        An optimiser would also mark a weight as changed. That spoils any graph of the user's which
        holds it, and so is done only on request.
        """
        loans.set_random_state(self.call.random)
        torch.clear_autocast_cache()
        new = dict(zip(self.leaves, x, strict=False))
        with torch.no_grad():
            for i, (slot, tensor) in enumerate(zip(self.call.slots, self.tensors, strict=True)):
                if tensor.layout == torch.strided:
                    target = tensor.data if slot.is_lent and not is_marked else tensor
                    target.copy_(new.get(i, self.values[i]))

    def share_memory(self) -> list[list[int]] | None:
        """Lay the arguments out just as the user's are, unless the usual copies are so already.

        For each leaf, it gives all those that have become the same tensor.
        """
        slots = self.call.slots
        own = [i for i, slot in enumerate(slots) if not slot.is_lent and is_plain(slot.tensor)]
        given = [slots[i].tensor for i in own]
        is_shared = len({a.untyped_storage().data_ptr() for a in given}) < len(given)
        if self.call.in_place or not (is_shared or any(map(overlaps, given))):
            return None
        for i, tensor in zip(own, same_layout(given), strict=True):
            self.tensors[i] = _as_leaf(tensor, slots[i].tensor)
        leaves = [self.tensors[i] for i in self.leaves]
        return [[n for n, other in enumerate(leaves) if other is leaf] for leaf in leaves]

    def handed(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """What the function gets: the leaves themselves, unless it changes them in place."""
        return [
            copy_like(tensor, tensor)
            if slot.is_argument and tensor.requires_grad and self.call.in_place
            else tensor
            for slot, tensor in zip(self.call.slots, tensors, strict=True)
        ]

    def run(self, handed: Sequence[Tensor]) -> Tree:
        """The function's float outputs, with None for all else."""
        (leaves, structure), given = self.call.flat_args, iter(handed)
        outputs = self.call.f(
            *structure.unflatten(next(given) if is_tensor(a) else a for a in leaves)
        )
        kept = iter(self.kept)

        def counted(y: Any) -> Tensor | None:
            return y.to_dense() if is_tensor(y) and is_float(y) and next(kept, True) else None

        return counted(outputs) if is_tensor(outputs) else jax.tree.map(counted, opened(outputs))

    def _pass(self, tensors: Sequence[Tensor], unused: Collection[int] = ()) -> Pass:
        handed = self.handed(tensors)
        histories = [tensor.grad_fn for tensor in handed]
        outputs = jax.tree.leaves(self.run(handed))
        inputs = [
            Input(slot.name, a, value if slot.is_argument and a.grad_fn is history else None)
            for slot, a, value, history in zip(
                self.call.slots, handed, self.values, histories, strict=True
            )
            if slot.is_argument or a.requires_grad
        ]
        return replace(self._pass_to(outputs, tensors, unused), inputs=inputs)

    def _pass_to(
        self, outputs: list[Tensor], tensors: Sequence[Tensor], unused: Collection[int] = ()
    ) -> Pass:
        def own(cotangents: list[Tensor]) -> list[Tensor]:
            pairs = zip(outputs, cotangents, strict=True)
            return [torch.empty_like(y).copy_(dy.conj()) for y, dy in pairs]

        def send(cotangents: list[Tensor], blocked: bool = False, **options: bool) -> None:
            roots = [y.detach() if i in unused else y for i, y in enumerate(outputs)]
            roots = list(map(_Blocked.apply, roots)) if blocked else roots
            backward(roots, cotangents, tensors, self.call.upstream, **options)

        return Pass(outputs, own, send)

    def _private(self, slot: Slot, value: Tensor) -> Tensor:
        copy = copy_like(value, slot.tensor)
        if not slot.is_lent:
            return _as_leaf(copy, slot.tensor)
        self.loan.tensor(slot.tensor, copy)
        return slot.tensor


def backward(
    outputs: list[Tensor],
    cotangents: list[Tensor],
    leaves: Sequence[Tensor],
    upstream: Collection[int],
    **options: bool,
) -> None:
    """`backward()` from those outputs that have a graph.

    It is told where to end only if it must be, since a reentrant checkpoint forbids that.
    """
    ends = [a for a in leaves if a.requires_grad and id(a) not in upstream] if upstream else None
    # Given tensors and not their edges, it would switch off any mode that watches the operators.
    edge = torch.autograd.graph.get_gradient_edge
    pairs = [(edge(y), dy) for y, dy in zip(outputs, cotangents, strict=True) if y.requires_grad]
    if pairs and ends != []:
        torch.autograd.backward(*zip(*pairs, strict=True), inputs=ends, **options)


def uncompiled() -> AbstractContextManager[Any]:
    """Where `torch.compile` does nothing, so that each operation can be seen."""
    is_in_use = "torch._dynamo" in sys.modules  # loading it takes seconds
    return torch.compiler.set_stance("force_eager") if is_in_use else nullcontext()


def is_plain(tensor: Tensor) -> bool:
    """Whether it has entries, which lie in its memory just as they read."""
    is_lazy = tensor.is_conj() or tensor.is_neg()
    return bool(tensor.layout == torch.strided and tensor.numel() and not is_lazy)


def same_layout(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Copies of plain tensors with their strides and offsets, that share what they share."""
    groups: dict[int, list[Tensor]] = {}
    for tensor in tensors:
        groups.setdefault(tensor.untyped_storage().data_ptr(), []).append(tensor)
    copies = {}
    for group in groups.values():
        starts = [a.storage_offset() * a.itemsize for a in group]
        end = max(start + reach_of(a) * a.itemsize for a, start in zip(group, starts, strict=True))
        first = min(starts) // ALIGNMENT * ALIGNMENT
        whole = group[0].new_empty(0, dtype=torch.uint8).set_(group[0].untyped_storage())
        memory = whole[first:end].clone().untyped_storage()
        for a, start in zip(group, starts, strict=True):
            offset = (start - first) // a.itemsize
            copies[id(a)] = a.new_empty(0).set_(memory, offset, a.shape, a.stride())
    return [copies[id(tensor)] for tensor in tensors]


class _Blocked(torch.autograd.Function):  # type: ignore[misc]
    """Passes a value on, and no gradient back."""

    @staticmethod
    def forward(ctx: Any, y: Tensor) -> Tensor:
        return y.view_as(y)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> None:
        return None


def _as_leaf(copy: Tensor, tensor: Tensor) -> Tensor:
    copy.__dict__.update(vars(tensor))
    loans.own_main_grad(copy)
    return copy.requires_grad_(tensor.requires_grad)
