"""The tensors and modules that a function can reach, found without running it."""

from collections.abc import Callable, Iterable, Mapping
from copy import copy
from typing import Any

import jax

from jaxnet.check.access.adapters import is_dense, is_tensor
from jaxnet.check.objects import (
    LONGEST_CONTAINER,
    Members,
    Reference,
    Snapshot,
    members_of,
    references_from,
)
from jaxnet.check.pytorch.graphs import Module, Tensor, leaves_behind
from jaxnet.check.signatures import is_module


class Reach:
    """All that is found through closures, globals, attributes and containers.

    Attributes:
        tensors: Each tensor, by its `id`.
        references: For each of those, where it is referred to.
        snapshots: For each module and for all that it holds, the state of the models that it is in.
        always_restored: The state of the objects among the arguments, and of the models without
            tensors. Nothing shows whether a call uses those.
        caches: The variables and containers in which a call leaves what it computes from a weight.
        sparse: The sparse and jagged tensors that take no gradient.
    """

    def __init__(
        self, functions: Iterable[Any], args: Any, originals: Mapping[int, Tensor] | None = None
    ) -> None:
        """`originals` has, by the `id` of an earlier call's stand-in, the tensor it stood for."""
        self.tensors: dict[int, Tensor] = {}
        self.references: dict[int, list[Reference]] = {}
        self.snapshots: dict[int, list[Snapshot]] = {}
        self.always_restored: list[Snapshot] = []
        self.caches, self.sparse = list[Reference | Members](), dict[int, Tensor]()
        self._originals, self._roots = originals or {}, list[Any]()
        self._places, self._integers = list[Reference | Members](), set[int]()
        self._seen = dict[int, Any]()
        roots = [*functions, *filter(callable, leaves := jax.tree.leaves(args))]
        for leaf in leaves:
            if not (is_tensor(leaf) or callable(leaf)):
                self.always_restored += self._take_snapshot([leaf], roots)
        self._add(roots)

    def extended(self, module: Module, is_own: Callable[[Tensor], bool]) -> "Reach":
        """A copy that also has what a module reaches, but for a call's own tensors.

        The call may have made the module too, as `layers[:2]` does, so no later one is to keep it.
        """
        wider = copy(self)
        vars(wider).update({name: copy(part) for name, part in vars(self).items()})
        wider._add([module])
        for key in wider.tensors.keys() - self.tensors.keys():
            if is_own(wider.tensors[key]):
                del wider.tensors[key], wider.references[key]
                wider.sparse.pop(key, None)
        return wider

    def _add(self, waiting: list[Any]) -> None:
        while waiting:
            self._roots += waiting
            references = list(references_from(waiting, self._is_apart, self._seen))
            modules = list(filter(is_module, [*waiting, *(a.value for a in references)]))
            self._note(references)
            self._places += [a for a in references if a.holder is not None]
            sized = (a.value for a in references if type(a.value) in (dict, list))
            self._places += members_of(a for a in sized if len(a) <= LONGEST_CONTAINER)
            waiting = []
            for model in (module for module in modules if id(module) not in self.snapshots):
                snapshots = self._take_snapshot(list(model.modules()), waiting)
                if not any(is_tensor(a.value) for part in snapshots for a in part.references):
                    self.always_restored += snapshots

    def original(self, tensor: Tensor) -> Tensor:
        """The tensor itself, unless it is an earlier call's stand-in."""
        return self._originals.get(id(tensor), tensor)

    def is_rebindable(self, tensor: Tensor) -> bool:
        """Whether it was found, and a stand-in can take its place everywhere.

        That cannot be done in a tuple, a set or a dict's keys, nor where its `id` is stored. Code
        that compares identities would then tell the stand-in from the tensor, and go another way.
        """
        references = self.references.get(id(tensor), ())
        is_settable = bool(references) and all(a.holder is not None for a in references)
        return is_settable and id(tensor) not in self._integers

    def replace_leaked(self, originals: Mapping[int, Tensor]) -> None:
        """Where the function has cached a stand-in, put the tensor that it stood for.

        What it has computed from one would cut the weight off from its gradient for good, so that
        is taken out again, now and after each later call.
        """
        for reference in list(references_from(self._roots, self._is_apart)):
            if id(reference.value) in originals and reference.holder is not None:
                reference.set(original := originals[id(reference.value)])
                self._note([reference._replace(value=original)])
        for place in self._places:
            if added := place.added():
                held = added + [a.value for a in references_from(added, self._is_apart)]
                if not originals.keys().isdisjoint(leaves_behind(filter(is_tensor, held))):
                    self.caches.append(place)
                    place.restore()

    def _note(self, references: list[Reference]) -> None:
        for reference in references:
            if is_tensor(reference.value):
                tensor = self.original(reference.value)
                self.tensors[id(tensor)] = tensor
                self.references[id(tensor)] = [*self.references.get(id(tensor), ()), reference]
                if not (is_dense(tensor) or tensor.requires_grad):
                    self.sparse[id(tensor)] = tensor
            elif type(reference.value) is int:
                self._integers.add(reference.value)

    def _is_apart(self, item: Any) -> bool:
        """Whether it is, or will be, in a snapshot."""
        return id(item) in self.snapshots or is_module(item)

    def _take_snapshot(self, parts: list[Any], onward: list[Any]) -> list[Snapshot]:
        """The snapshots for the parts of one model, whose other references join `onward`.

        No container is in two snapshots, so that none can undo what another restores.
        """
        new = [part for part in parts if id(part) not in self.snapshots]
        snapshot = Snapshot(new, lambda item: is_tensor(item) or self._is_apart(item))
        earlier = (a for part in parts for a in self.snapshots.get(id(part), ()))
        together = list(dict.fromkeys([snapshot, *earlier]))
        values = [reference.value for reference in snapshot.references]
        self._note(snapshot.references)
        containers = (members.container for members in snapshot.members)
        for item in *parts, *containers, *filter(is_tensor, values):
            own = self.snapshots.get(id(item), ())
            self.snapshots[id(item)] = list(dict.fromkeys([*own, *together]))
        onward += [*dict.fromkeys(map(type, new)), *filter(callable, values)]
        onward += filter(None, map(vars, filter(is_tensor, values)))  # a weight's own attributes
        return together
