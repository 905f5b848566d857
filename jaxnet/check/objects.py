"""What the user's Python objects refer to, and how to put their contents back."""

import functools
import operator
import os
import random
import sys
import zlib
from collections import OrderedDict, UserDict, UserList, deque
from collections.abc import Callable, Iterable, Iterator
from types import CellType, CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from jaxnet.core.programs.names import LIBRARIES

DEEPEST_STATE = 12
"""An object's state is followed through this many references. An attribute counts as two."""

MOST_OBJECTS = 20_000
"""Of all that a function can reach, only so many objects are looked into, the nearest first."""

LONGEST_CONTAINER = 10_000
"""What a longer container holds is taken for data, and is not looked into."""

_SYNCHRONISED = {"_thread", "threading", "queue", "multiprocessing", "_io", "socket"}
"""An object that holds one of these modules' objects is shared on purpose, as a logger is."""


class Reference(NamedTuple):
    """`value`, and the container or the cell that holds it under `key`, if that can be changed."""

    value: Any
    holder: Any = None
    key: Any = None

    def get(self) -> Any:
        """What is there now, or None."""
        if type(self.key) is _Attribute:
            return getattr(self.holder, self.key, None)
        is_there = (
            self.key < len(self.holder)
            if isinstance(self.holder, list | deque)
            else self.key in self.holder
        )
        return self.holder[self.key] if is_there else None

    def set(self, value: Any) -> None:
        if type(self.key) is _Attribute:
            setattr(self.holder, self.key, value)
        elif not isinstance(self.holder, list | deque) or self.key < len(self.holder):
            self.holder[self.key] = value

    def added(self) -> list[Any]:
        """What is there now, if that is no longer `value`."""
        return [] if (held := self.get()) is self.value else [held]

    def restore(self) -> None:
        if self.get() is not self.value:
            self.set(self.value)


class _Attribute(str):
    """The key of what is set by `setattr`."""


def attribute_of(item: Any, name: str) -> Reference:
    return Reference(getattr(item, name, None), item, _Attribute(name))


class Members(NamedTuple):
    """A dict, list, set or deque, and what it held at one time."""

    container: Any
    listed: list[Any]

    def added(self) -> list[Any]:
        """What it holds now, and did not then."""
        then = set(map(id, self.listed))
        return [member for member in _listed(self.container) if id(member) not in then]

    def restore(self) -> None:
        container, then = self
        if (container or then) and not _are_same(_listed(container), then):
            _refill(container, then)


def members_of(items: Iterable[Any]) -> list[Members]:
    """What each of the containers among these holds now."""
    return [Members(item, _listed(item)) for item in items if issubclass(type(item), _CONTAINERS)]


def references_from(
    roots: Iterable[Any],
    is_apart: Callable[[Any], bool] = lambda item: False,
    seen: dict[int, Any] | None = None,
) -> Iterator[Reference]:
    """All that lead on from some objects, through data and code, short of what `is_apart`.

    `seen` has the objects that were looked into before, by their `id`, and gets the new ones.
    """
    waiting, seen = deque(roots), {} if seen is None else seen
    limit = len(seen) + MOST_OBJECTS
    while waiting and len(seen) < limit:
        if id(item := waiting.popleft()) not in seen and not is_apart(item):
            seen[id(item)] = item
            references = _contents(item) + _named_by_code(item)
            waiting += (reference.value for reference in references)
            yield from references


def watch_for_changes(root: Any) -> Callable[[], bool]:
    """A function that tells whether anything which `root` reaches has changed since now."""

    def state() -> tuple[list[Any], list[int]]:
        values = [reference.value for reference in references_from([root])]
        arrays = (a for a in values if type(a) is np.ndarray and not a.dtype.hasobject)
        return values, [zlib.crc32(a.ravel("K").view(np.uint8).data) for a in arrays]

    def has_changed() -> bool:
        values, checksums = state()
        return not _are_same(values, before[0]) or checksums != before[1]

    before = state()
    return has_changed


class Snapshot:
    """The state of some objects: their attributes, and all that those hold.

    Attributes:
        references: Every reference that was followed.
        members: What the containers among all that hold.
    """

    def __init__(self, roots: Iterable[Any], is_apart: Callable[[Any], bool]) -> None:
        """What `is_apart` is not looked into, unless it is among the `roots`."""
        level = list(roots)
        found, seen = {id(root): root for root in level}, set(map(id, level))
        self.references: list[Reference] = []
        for _ in range(DEEPEST_STATE):
            references = [reference for item in level for reference in _contents(item)]
            new = {id(a.value): a.value for a in references if id(a.value) not in seen}
            level = [a for a in new.values() if not (is_apart(a) or _is_synchronised(a))]
            found |= {id(item): item for item in level}
            seen |= new.keys()
            self.references += references
        self._arrays = [a for a in found.values() if type(a) is np.ndarray and a.flags.writeable]
        self.members = members_of(found.values())
        self._slots = [a for a in self.references if type(a.key) is _Attribute]
        self._generators = [step for a in found.values() for step in _rewinding(a)]

    @property
    def has_arrays(self) -> bool:
        return bool(self._arrays)

    def restore(self) -> None:
        """Put back what has been rebound, added or removed, and the state of any generator."""
        for members in self.members:
            members.restore()
        for slot in self._slots:
            slot.restore()
        for rewind in self._generators:
            rewind()

    def copy_arrays(self) -> Callable[[], None]:
        """A function that puts back the numbers which the NumPy arrays hold now."""
        pairs = [(array, array.copy()) for array in self._arrays]

        def restore() -> None:
            for array, then in pairs:
                if array.shape == then.shape and array.tobytes() != then.tobytes():
                    array[...] = then

        return restore


def is_torchscript_dict(item: Any) -> bool:
    """Whether it is where a scripted module keeps its weights, in C++."""
    return type(item).__name__ == "OrderedDictWrapper"


def _contents(item: Any) -> list[Reference]:
    """What a container holds, or an object in its attributes. Code and classes hold nothing."""
    kind = type(item)
    if kind in _ATOMS or (kind in _COLLECTIONS and not 0 < len(item) <= LONGEST_CONTAINER):
        return []
    found = []
    if issubclass(kind, dict) or is_torchscript_dict(item):
        found = [Reference(value, item, key) for key, value in list(item.items())]
        found += [Reference(entry.key) for entry in found if type(entry.key) is not str]
    elif issubclass(kind, list | deque):
        found = [Reference(value, item, i) for i, value in enumerate(list(item))]
    elif issubclass(kind, tuple | set | frozenset):
        found = list(map(Reference, list(item)))
    if _package(kind) in sys.stdlib_module_names and kind not in _PLAIN:
        return found
    if issubclass(kind, type | ModuleType):
        return found
    found += [attribute_of(item, name) for name in _slots(kind)]
    return [*found, Reference(vars(item))] if kind.__dictoffset__ else found


def _named_by_code(item: Any) -> list[Reference]:
    """What a function or a class can reach. A library's globals and classes are not followed."""
    kind = type(item)
    if kind is FunctionType:
        found = [Reference(part) for part in (item.__defaults__, item.__kwdefaults__, vars(item))]
        found += map(Reference, item.__closure__ or ())
        return found if _is_library(item.__code__.co_filename) else found + _globals_of(item)
    if kind is CellType:
        is_empty = item == CellType()
        return [] if is_empty else [Reference(item.cell_contents, item, _CELL)]
    if kind is MethodType:
        return [Reference(item.__self__), Reference(item.__func__)]
    if kind in (staticmethod, classmethod):
        return [Reference(item.__func__)]
    if issubclass(kind, functools.partial):
        return [Reference(part) for part in (item.func, item.args, item.keywords)]
    if not issubclass(kind, type):
        return [] if _is_library_class(kind) else [Reference(kind)]
    if _is_library_class(item):
        return []
    own = [Reference(value, item, _Attribute(name)) for name, value in list(vars(item).items())]
    return own + list(map(Reference, item.__bases__))


def _globals_of(function: FunctionType) -> list[Reference]:
    """The globals that its code names, and what it names of the user's Python modules."""

    def names_in(code: CodeType) -> Iterator[str]:
        yield from code.co_names
        for inner in code.co_consts:
            yield from names_in(inner) if type(inner) is CodeType else ()

    def among(space: dict[str, Any]) -> list[Reference]:
        return [Reference(space[name], space, name) for name in names if name in space]

    names = dict.fromkeys(names_in(function.__code__))
    found = among(function.__globals__)
    spaces = [vars(a.value) for a in found if type(a.value) is ModuleType]
    return found + [a for s in spaces if not _is_library(s.get("__file__")) for a in among(s)]


def _is_library(file: str | None) -> bool:
    return not file or file.startswith((*LIBRARIES, _JAXNET, "<frozen"))


def _is_library_class(kind: type) -> bool:
    if kind.__module__ == "__main__":  # a notebook has no file
        return False
    return _is_library(getattr(sys.modules.get(kind.__module__), "__file__", None)) and (
        kind.__module__ in sys.modules
    )


def _is_synchronised(item: Any) -> bool:
    if _package(type(item)) in sys.stdlib_module_names or not type(item).__dictoffset__:
        return False
    return any(_package(type(value)) in _SYNCHRONISED for value in list(vars(item).values()))


def _package(kind: type) -> str:
    return str(kind.__module__).partition(".")[0]


def _slots(kind: type) -> list[str]:
    declared = (vars(base).get("__slots__", ()) for base in kind.__mro__)
    names = (name for slots in declared for name in ([slots] if isinstance(slots, str) else slots))
    return [name for name in names if not name.startswith("__")]


def _listed(container: Any) -> list[Any]:
    """A dict's keys and then its values, or any other's members."""
    return [*container, *container.values()] if isinstance(container, dict) else list(container)


def _are_same(first: list[Any], second: list[Any]) -> bool:
    return len(first) == len(second) and all(map(operator.is_, first, second))


def _refill(container: Any, listed: list[Any]) -> None:
    if not isinstance(container, dict):
        container.clear()
        (container.update if isinstance(container, set) else container.extend)(listed)
        return
    then = dict(zip(listed[: len(listed) // 2], listed[len(listed) // 2 :], strict=True))
    if [key for key in container if key in then] != list(then):  # one was removed, or has moved
        container.clear()
    for key in container.keys() - then.keys():
        del container[key]
    for key, value in then.items():
        container[key] = value


def _rewinding(item: Any) -> list[Callable[[], object]]:
    """For a generator of random numbers, the step that puts its present state back."""
    kind = type(item)
    if issubclass(kind, np.random.Generator):
        return [functools.partial(setattr, item.bit_generator, "state", item.bit_generator.state)]
    if kind is np.random.RandomState or (kind.__name__, _package(kind)) == ("Generator", "torch"):
        return [functools.partial(item.set_state, item.get_state())]
    return [functools.partial(item.setstate, item.getstate())] if kind is random.Random else []


_CELL = _Attribute("cell_contents")
_CONTAINERS = dict, list, set, deque
_COLLECTIONS = {*_CONTAINERS, tuple, OrderedDict}
_ATOMS = {type(None), bool, int, float, str, np.ndarray}
_PLAIN = SimpleNamespace, UserDict, UserList
_JAXNET = os.path.dirname(os.path.dirname(__file__)) + os.sep
