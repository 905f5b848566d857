"""Stand-ins for the user's tensors, which a check never changes, nor gives a gradient.

For one call, the attributes and variables that refer to a tensor refer to its stand-in, as under
`functional_call`. So the stand-in reaches any code, also compiled, scripted or in C++. If only some
of them could, none does, and `substitution` hands the stand-in to each operator.
"""

import sys
import traceback
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch

from jaxnet.check.access.adapters import are_equal, is_dense
from jaxnet.check.access.tensors import copy_like
from jaxnet.check.attempts import scope
from jaxnet.check.objects import Reference, Snapshot, attribute_of, is_torchscript_dict
from jaxnet.check.pytorch.compiler import lift_recompile_limit
from jaxnet.check.pytorch.graphs import Module, Tensor, is_transformed
from jaxnet.check.pytorch.lines import calling_frames
from jaxnet.check.pytorch.processes import refuse_distributed
from jaxnet.check.pytorch.reach import Reach
from jaxnet.check.undo import UndoLog


class Loan:
    """The stand-ins of one call. The rollback of `undo` puts references and modules back.

    Attributes:
        reach: What the function can reach, and what the modules that this call has met can.
        stand_ins: Each, by the `id` of the tensor that it stands for.
        originals: Those tensors, by the `id` of the stand-in.
        own: The leaves that the check has made for this call, by their `id`.
        modules: The modules that it is seen to call, but for those inside another.
        is_open: Whether the call is still going on.
    """

    def __init__(self, undo: UndoLog, reach: Reach, constants: Collection[int] = ()) -> None:
        """The tensors with an `id` among the `constants` are only read, and need no stand-in."""
        self.reach, self._constants, self._scope = reach, constants, scope()
        self.stand_ins, self.originals = dict[int, Tensor](), dict[int, Tensor]()
        self.own, self.modules, self.is_open = dict[int, Tensor](), list[Module](), True
        self._inside, self._rebound = set[int](), list[Reference]()
        self._snapshots, self._earlier_error = dict[Snapshot, None](), sys.exception()
        undo.add(self._give_back)
        lift_recompile_limit()
        self._restore_later(reach.always_restored)
        for tensor in reach.sparse.values():
            self._redirect(reach.references[id(tensor)], tensor, tensor.clone())

    def leaf_like(self, tensor: Tensor, value: Tensor) -> Tensor:
        """A new leaf that holds `value`, with the layout, class and attributes of `tensor`."""
        return self.adopt(copy_like(value, tensor), tensor)

    def adopt(self, copy: Tensor, tensor: Tensor) -> Tensor:
        """The same for a copy that is laid out already."""
        if isinstance(tensor, torch.nn.Parameter) and type(copy) is torch.Tensor:
            copy = torch.Tensor._make_subclass(type(tensor), copy)
        for name, value in vars(tensor).items():
            copy.__dict__[name] = _own_copy(value) if name != "main_grad" else value
        if (main := getattr(tensor, "main_grad", None)) is not None:
            dtype = torch.promote_types(main.dtype, copy.dtype)
            copy.main_grad = torch.zeros_like(main, dtype=dtype)
        self.own[id(copy)] = copy
        copy.requires_grad = tensor.requires_grad  # `torch.func` forbids the method
        return copy

    def borrow(self, tensor: Tensor, value: Tensor | None = None) -> Tensor:
        """Make the stand-in of a leaf, which holds `value` or else the same numbers."""
        refuse_distributed(tensor)
        with torch._C.DisableTorchFunction(), torch._C._DisableFuncTorch():  # in mid-call too
            stand_in = self.leaf_like(tensor, tensor.detach() if value is None else value)
            if tensor._backward_hooks:  # they may change the gradient
                stand_in._backward_hooks = OrderedDict(tensor._backward_hooks)
            if not stand_in.is_inference():  # no cache may take it for an earlier one
                version = _FIRST_VERSION + next(self._scope.serials) % _FIRST_VERSION
                torch._C._autograd._unsafe_set_version_counter((stand_in,), (version,))
        self._restore_later(self.reach.snapshots.get(id(tensor), ()))
        self.rebind(tensor, stand_in)
        return stand_in

    def rebind(self, tensor: Tensor, stand_in: Tensor) -> None:
        """Have all that refers to a tensor, or to its present stand-in, refer to this one."""
        present = self.stand_ins.get(id(tensor), tensor)
        self.stand_ins[id(tensor)], self.originals[id(stand_in)] = stand_in, tensor
        references = self.reach.references.get(id(tensor), [])
        if not self.reach.is_rebindable(tensor):
            # No operator shows what TorchScript reads, or what is done to the tensor's attributes.
            references = [a for a in references if is_torchscript_dict(a.holder)]
            self._rebound.append(attributes := attribute_of(tensor, "__dict__"))
            attributes.set(vars(stand_in))
        self._redirect(references, present, stand_in)

    def stand_in_for(self, tensor: Tensor) -> Tensor:
        """What an operator should get in place of a tensor. It may be borrowed only now."""
        if id(tensor) in self.own:
            return tensor
        original = self.reach.original(tensor)
        if (key := id(original)) in self.stand_ins:
            return self.stand_ins[key]
        is_due = key in self.reach.tensors and key not in self._constants
        return self.borrow(original) if is_due and can_borrow(original) else tensor

    def meet(self, module: Module, is_own: Callable[[Tensor], bool]) -> list[Tensor]:
        """Prepare for a call of a module. It gives the tensors that are then to be borrowed."""
        if id(module) in self._inside:
            return []
        parts = list(module.modules())
        for part in parts:
            refuse_distributed(part)
        if any(map(torch.nn.parameter.is_lazy, tensors := state_of(module))):
            raise ValueError(f"{type(module).__name__} has no weights yet, so call it once first")
        self._inside |= set(map(id, parts))
        self.modules.append(module)
        # Inside `functional_call`, a snapshot would take the given weights for the module's own.
        if id(module) not in self.reach.snapshots and not any(
            frame.f_globals.get("__name__") == "torch.nn.utils.stateless"
            for frame in calling_frames()
        ):
            self._give_references_back()  # or its snapshot might hold a stand-in
            self.reach = self.reach.extended(module, is_own)
            for stand_in in list(self.stand_ins.values()):
                self.rebind(self.originals[id(stand_in)], stand_in)
        self.restore_later(module)
        return tensors

    def restore_later(self, module: Module) -> None:
        """Have the attributes of a module, and of any model around it, put back."""
        self._restore_later(self.reach.snapshots.get(id(module), ()))

    def has_changed(self, tensor: Tensor) -> bool:
        """Whether the call has written to a tensor's stand-in, or put another in its place."""
        stand_in = self.stand_ins[id(tensor)]
        is_replaced = any(a.value is tensor and a.get() is not stand_in for a in self._rebound)
        return is_replaced or not are_equal(stand_in.detach(), tensor.detach())

    def _redirect(self, references: list[Reference], present: Tensor, copy: Tensor) -> None:
        for reference in references:
            if reference.holder is not None:
                held = reference.get()
                if held is reference.value or held is present:
                    self._rebound.append(reference)
                    reference.set(copy)

    def _restore_later(self, snapshots: Collection[Snapshot]) -> None:
        for snapshot in snapshots:
            self._snapshots[snapshot] = None
            if snapshot.has_arrays and snapshot not in self._scope.kept:
                self._scope.undo_at_end.add(snapshot.copy_arrays())
                self._scope.kept.add(snapshot)

    def _give_references_back(self) -> None:
        for reference in reversed(self._rebound):
            reference.set(reference.value)

    def _give_back(self) -> None:
        self.is_open = False
        self._give_references_back()
        if (error := sys.exception()) is not None and error is not self._earlier_error:
            for owner in _stopped_by(error):  # it may not have read any of its tensors yet
                self._snapshots |= dict.fromkeys(self.reach.snapshots.get(id(owner), ()))
        for snapshot in self._snapshots:
            snapshot.restore()
        for cache in self.reach.caches:
            cache.restore()
        torch.clear_autocast_cache()  # it would keep the stand-ins' casts


def _stopped_by(error: BaseException) -> Iterator[Any]:
    """The `self` of each method that an exception, or its cause, has cut short."""
    for raised in error, error.__cause__ or error:
        for frame, _ in traceback.walk_tb(raised.__traceback__):
            yield frame.f_locals.get("self")


def _own_copy(attribute: Any) -> Any:
    """A copy of a weight's attribute, if it is a plain container or a constant tensor."""
    if type(attribute) is torch.Tensor and not attribute.requires_grad:
        return attribute.clone()
    return attribute.copy() if type(attribute) in (dict, list, set) else attribute


def can_borrow(tensor: Any) -> bool:
    """Whether it is a dense leaf. A tensor inside a graph, or a sparse one, is left as it is."""
    with torch._C.DisableTorchFunction():
        return bool(tensor.is_leaf and is_dense(tensor) and not is_transformed(tensor))


def state_of(module: Module) -> list[Tensor]:
    """Its parameters, its buffers, and the tensors that are plain attributes."""
    plain = (a for inner in module.modules() for a in vars(inner).values() if torch.is_tensor(a))
    return [*module.parameters(), *module.buffers(), *plain]


def gradient_in(leaf: Tensor) -> Tensor | None:
    """What training would step by: `.grad`, plus the `main_grad` that fused kernels add to."""
    found = [] if getattr(leaf, "grad_added_to_main_grad", False) else [leaf.grad]
    parts = [part for part in (*found, getattr(leaf, "main_grad", None)) if part is not None]
    return sum(part.detach().to_dense() for part in parts) if parts else None  # a sum is a copy


def clear_gradient(leaf: Tensor) -> None:
    leaf.grad = None
    if (main := getattr(leaf, "main_grad", None)) is not None:
        main.zero_()


_FIRST_VERSION = 2**30
"""The version counters of stand-ins start here, beyond that of any weight."""
