"""Running PyTorch code as training does, on private copies of all that it can change."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import jax
import torch

from jaxnet.check.access.adapters import is_float, is_tensor
from jaxnet.check.access.sessions import Input, Pass, rolled
from jaxnet.check.access.tensors import ALIGNMENT, copy_like, opened, overlaps, private, reach_of
from jaxnet.check.attempts import Refusal, skip, undoing
from jaxnet.check.pytorch import loans, settings
from jaxnet.check.pytorch.compiler import run_eagerly
from jaxnet.check.pytorch.generators import RandomState, hold_random_state, set_random_state
from jaxnet.check.pytorch.graphs import Module, Tensor, leaves_behind
from jaxnet.check.pytorch.loans import Loan
from jaxnet.check.pytorch.padding import Padding, with_row
from jaxnet.check.pytorch.processes import refuse_collectives, refuse_distributed
from jaxnet.check.pytorch.promotion import Promotion
from jaxnet.check.pytorch.reach import Reach
from jaxnet.check.pytorch.sparse import dense
from jaxnet.check.pytorch.substitution import Substitution
from jaxnet.core.trees import Tree


class Slot(NamedTuple):
    """A tensor that the function reads.

    Attributes:
        name: What to call it.
        tensor: The user's own.
        is_lent: Whether its copy stands in for it by every route, as for a weight, or only as an
            argument.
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
        reach: All that it may read.
        random: The random state that every call starts from.
        modules: The modules that it calls.
        in_place: Whether it changes arguments in place, which a leaf of the graph forbids.
        narrows: Whether it asks for float32, which it gets as float64 in a widened run.
        is_compiled: Whether it runs code under `torch.compile`.
        is_eager: Whether it would, but must do without.
        is_watched: Whether it may come by a tensor of the user's that has not been rebound.
        constants: The `id` of each large tensor that it only reads.
        unread: The names of the weights that it can reach and did not read at first, by `id`.
        upstream: If it reads tensors from a graph that the user made before, the `id` of each leaf
            of that graph. No backward pass may go there.
        paddings: The frozen rows of embeddings, by the `id` of the table.
    """

    f: Callable[..., Tree]
    args: tuple[Tree, ...]
    slots: Sequence[Slot]
    reach: Reach
    random: RandomState = ()
    modules: Sequence[Module] = ()
    in_place: bool = False
    narrows: bool = False
    is_compiled: bool = False
    is_eager: bool = False
    is_watched: bool = False
    constants: Collection[int] = ()
    unread: Mapping[int, str] = field(default_factory=dict)
    upstream: Collection[int] = ()
    paddings: Mapping[int, Padding] = field(default_factory=dict)

    @cached_property
    def flat_args(self) -> tuple[list[Any], Any]:
        return jax.tree.flatten(self.args)

    @contextmanager
    def session(
        self,
        values: Sequence[Tensor] = (),
        leaves: Sequence[int] = (),
        kept: Sequence[bool] = (),
        eager: bool = False,
    ) -> Iterator["Session"]:
        """With a value for each slot, the slots to differentiate, and which outputs count.

        If it is `eager`, nothing is compiled, so that each operation can be seen.
        """
        values = list(map(self._padded, self.slots, values or [None] * len(self.slots)))
        pairs = zip(values, self.slots, strict=True)
        promotes = self.narrows and any(
            a.dtype == torch.float64 != s.tensor.dtype for a, s in pairs
        )
        with undoing() as undo:
            settings.enable_gradients(undo)
            hold_random_state(undo, self.random)
            loan = Loan(undo, self.reach, self.constants)
            session = Session(self, loan, values, leaves, kept)
            if eager or promotes or self.is_eager:
                run_eagerly(undo)
            if eager or not self.is_compiled:
                refuse_collectives(undo)
            if promotes:
                settings.enter_mode(undo, Promotion())
            yield session
        for key in self.unread.keys() & loan.stand_ins.keys():
            skip(self.unread[key], Refusal(_ELSEWHERE))

    def gradient_of(self, slot: int, gradient: Tensor | None, like: Tensor) -> Tensor:
        """What autograd has given a slot, in JAX's convention, which conjugates PyTorch's."""
        if gradient is None:
            return torch.zeros_like(like)
        return self.without_padding(self.slots[slot], gradient.conj().resolve_conj())

    def without_padding(self, slot: Slot, gradient: Tensor) -> Tensor:
        """A slot's gradient, less what other uses than the lookup give to a frozen row."""
        padding = self.paddings.get(id(slot.tensor))
        return with_row(gradient, padding.row, 0) if padding and padding.by_pytorch else gradient

    def _padded(self, slot: Slot, value: Tensor | None) -> Tensor:
        """A slot's value, with any frozen row as the user has it."""
        if value is None:
            return slot.tensor.detach()
        padding = self.paddings.get(id(slot.tensor))
        return with_row(value, padding.row, slot.tensor.detach()[padding.row]) if padding else value


class Session:
    """Some passes, whose gradients add up in `.grad`.

    Attributes:
        tensors: The private copy of each slot.
        watcher: What sees each operator that the user's code calls, if anything must.
    """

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
        self.watcher = Substitution(loan) if call.is_watched else None
        for module in call.modules:
            loan.restore_later(module)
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
        set_random_state(self.call.random)
        return self._pass_to(first.outputs + self.forward().outputs)

    def gradients(self) -> list[Tensor]:
        found = []
        for i, leaf in ((i, self.tensors[i]) for i in self.leaves):
            found.append(self.call.gradient_of(i, loans.gradient_in(leaf), leaf))
        for i in self.leaves:
            loans.clear_gradient(self.tensors[i])
        return found

    def rewind(self, x: Sequence[Tensor] = ()) -> None:
        """Put back the random state and every number, or put `x` in the same tensors."""
        set_random_state(self.call.random)
        torch.clear_autocast_cache()
        new = dict(zip(self.leaves, x, strict=False))
        with torch.no_grad():
            for i, tensor in enumerate(self.tensors):
                if tensor.layout == torch.strided:
                    tensor.copy_(new.get(i, self.values[i]))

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
            self.tensors[i] = self.loan.adopt(tensor, slots[i].tensor)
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
        args = structure.unflatten(next(given) if is_tensor(a) else private(a) for a in leaves)
        with self._watching():
            outputs = self.call.f(*args)
        kept = iter(self.kept)

        def counted(y: Any) -> Tensor | None:
            refuse_distributed(y)
            return dense(y) if is_tensor(y) and is_float(y) and next(kept, True) else None

        return counted(outputs) if is_tensor(outputs) else jax.tree.map(counted, opened(outputs))

    def backward(self, outputs: list[Tensor], cotangents: list[Tensor], **options: bool) -> None:
        """`backward()` from those outputs that have a graph, into no tensor of the user's.

        It is told where to end only if it must be, since a reentrant checkpoint forbids that.
        """
        pairs = [(y, dy) for y, dy in zip(outputs, cotangents, strict=True) if y.requires_grad]
        leaves, own = leaves_behind(y for y, _ in pairs), self.loan.own
        theirs = [key for key, a in leaves.items() if key not in own and self.is_users(a)]
        for key in self.call.unread.keys() & theirs:
            skip(self.call.unread[key], Refusal(_ELSEWHERE))
        # Given tensors and not their edges, it would switch off any mode that sees the operators.
        edge = torch.autograd.graph.get_gradient_edge
        ends = list(map(edge, filter(self._is_followed, own.values()))) if theirs else None
        if pairs and ends != []:
            roots, cotangents = [edge(y) for y, _ in pairs], [dy for _, dy in pairs]
            with self._watching():
                torch.autograd.backward(roots, cotangents, inputs=ends, **options)

    def is_users(self, leaf: Tensor) -> bool:
        """Whether a leaf that the check did not make was there before the call."""
        is_known = id(leaf) in self.call.upstream or id(leaf) in self.loan.reach.tensors
        return is_known or isinstance(leaf, torch.nn.Parameter)

    def _is_followed(self, leaf: Tensor) -> bool:
        return (
            leaf.requires_grad and id(self.loan.originals.get(id(leaf))) not in self.call.upstream
        )

    def _watching(self) -> AbstractContextManager[Any]:
        return self.watcher.in_force() if self.watcher else nullcontext()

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
        return replace(self._pass_to(outputs, unused), inputs=inputs)

    def _pass_to(self, outputs: list[Tensor], unused: Collection[int] = ()) -> Pass:
        def own(cotangents: list[Tensor]) -> list[Tensor]:
            pairs = zip(outputs, cotangents, strict=True)
            return [torch.empty_like(y).copy_(dy.conj()) for y, dy in pairs]

        def send(cotangents: list[Tensor], blocked: bool = False, **options: bool) -> None:
            roots = [y.detach() if i in unused else y for i, y in enumerate(outputs)]
            roots = list(map(_Blocked.apply, roots)) if blocked else roots
            self.backward(roots, cotangents, **options)

        return Pass(outputs, own, send)

    def _private(self, slot: Slot, value: Tensor) -> Tensor:
        return (self.loan.borrow if slot.is_lent else self.loan.leaf_like)(slot.tensor, value)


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


_ELSEWHERE = "the function reads it only at other points, where it was taken for a constant"
