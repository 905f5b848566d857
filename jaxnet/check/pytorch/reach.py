"""The tensors and modules that a function can reach, found without running it."""

from collections.abc import Iterable, Mapping
from typing import Any

import jax

from jaxnet.check.access.adapters import is_tensor
from jaxnet.check.objects import Reference, Snapshot, references_from
from jaxnet.check.pytorch.graphs import Tensor
from jaxnet.check.signatures import is_module


class Reach:
    """All that is found through closures, globals, attributes and containers.

    Attributes:
        tensors: Each tensor, by its `id`.
        references: For each of those, where it is referred to.
        snapshots: For each module and for all that it holds, the state of the models that it is in.
        always_restored: The state of the objects among the arguments, and of the models without
            tensors. Nothing shows whether a call uses those.
    """

    def __init__(
        self, functions: Iterable[Any], args: Any, originals: Mapping[int, Tensor] | None = None
    ) -> None:
        """`originals` has, by the `id` of an earlier call's stand-in, the tensor it stood for."""
        self.tensors: dict[int, Tensor] = {}
        self.references: dict[int, list[Reference]] = {}
        self.snapshots: dict[int, list[Snapshot]] = {}
        self.always_restored: list[Snapshot] = []
        self._originals, self._roots = originals or {}, list[Any]()
        roots = [*functions, *filter(callable, leaves := jax.tree.leaves(args))]
        for leaf in leaves:
            if not (is_tensor(leaf) or callable(leaf)):
                self.always_restored += self._take_snapshot([leaf], roots)
        self.add(*roots)

    def add(self, *roots: Any) -> None:
        """Also find what these objects can reach."""
        waiting = list(roots)
        while waiting:
            self._roots += waiting
            references = list(references_from(waiting, self._is_apart))
            modules = list(filter(is_module, [*waiting, *(a.value for a in references)]))
            self._note(references)
            waiting = []
            for model in (module for module in modules if id(module) not in self.snapshots):
                snapshots = self._take_snapshot(list(model.modules()), waiting)
                if not any(is_tensor(a.value) for part in snapshots for a in part.references):
                    self.always_restored += snapshots

    def original(self, tensor: Tensor) -> Tensor:
        """The tensor itself, unless it is an earlier call's stand-in."""
        return self._originals.get(id(tensor), tensor)

    def is_rebindable(self, tensor: Tensor) -> bool:
        """Whether it was found, and only in places that can be set, as a tuple's cannot."""
        references = self.references.get(id(tensor), ())
        return bool(references) and all(a.holder is not None for a in references)

    def replace_leaked(self, originals: Mapping[int, Tensor]) -> None:
        """Where the function has cached a stand-in, put the tensor that it stood for."""
        for reference in list(references_from(self._roots, self._is_apart)):
            if id(reference.value) in originals and reference.holder is not None:
                reference.set(original := originals[id(reference.value)])
                self._note([reference._replace(value=original)])

    def _note(self, references: list[Reference]) -> None:
        for reference in references:
            if is_tensor(reference.value):
                tensor = self.original(reference.value)
                self.tensors[id(tensor)] = tensor
                self.references.setdefault(id(tensor), []).append(reference)

    def _is_apart(self, item: Any) -> bool:
        """Whether it is, or will be, in a snapshot."""
        return id(item) in self.snapshots or is_module(item)

    def _take_snapshot(self, parts: list[Any], code: list[Any]) -> list[Snapshot]:
        """The snapshots for the parts of one model, whose classes and functions join `code`.

        No container is in two snapshots, so that none can undo what another restores.
        """
        new = [part for part in parts if id(part) not in self.snapshots]
        snapshot = Snapshot(new, lambda item: is_tensor(item) or self._is_apart(item))
        earlier = (a for part in parts for a in self.snapshots.get(id(part), ()))
        together = list(dict.fromkeys([snapshot, *earlier]))
        values = [reference.value for reference in snapshot.references]
        self._note(snapshot.references)
        for item in *parts, *snapshot.containers, *filter(is_tensor, values):
            self.snapshots[id(item)] = [*self.snapshots.get(id(item), ()), *together]
        code += [*dict.fromkeys(map(type, new)), *filter(callable, values)]
        return together
