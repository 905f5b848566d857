"""The present values of all that tracing a Python object could read.

Tracing is the only way to learn what a function computes, but it can take longer than an epoch.
While a snapshot stays the same, so would the trace. When in doubt there is no snapshot, and the
caller traces again.
"""

import dis
import enum
import functools
import hashlib
import sys
import types
from collections import OrderedDict, namedtuple
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

LIBRARIES = frozenset(
    {"chex", "equinox", "flax", "jax", "jaxlib", "jaxnet", "ml_dtypes", "numpy", "optax", "scipy"}
    | {"_operator", "abc", "builtins", "collections", "dataclasses", "functools", "itertools"}
    | {"math", "operator", "reprlib", "typing"}
)
"""Packages whose modules and classes are taken to stay as they are."""

MOST_OBJECTS = 20_000
"""Visiting more would take about as long as tracing."""

_ATOMS = (type(None), bool, int, float, complex, str, bytes, range, slice, type(...))
_FIXED = (enum.Enum, np.dtype, np.ufunc, types.CodeType, jax.sharding.Mesh)
_ACCESSORS = (types.GetSetDescriptorType, type(vars(namedtuple("Pair", "a b"))["a"]))
_REACH_OUTSIDE = {"__import__", "eval", "exec", "globals", "input", "open"}
_REACH_OUTSIDE |= {"fromfile", "genfromtxt", "load", "loadmat", "loadtxt", "memmap", "open_memmap"}
_BOOKKEEPING = {"_abc_impl", "__annotations__", "__dataclass_fields__", "__dataclass_params__"}
_C_TYPE = 1 << 8  # Py_TPFLAGS_IMMUTABLETYPE: such an object may hold more than its attributes


@dataclass(frozen=True)
class Snapshot:
    """Equal snapshots mean equal traces.

    Attributes:
        values: What was found, in the order of the search.
        mutable: The identities of the objects that a callback could change.
        objects: All that was visited, kept alive so that no identity is used again.
    """

    values: list[Any]
    mutable: list[int] = field(compare=False)
    objects: list[Any] = field(compare=False)


def snapshot(root: object, fixed: bool = False) -> Snapshot | None:
    """Follow closures, globals, attributes and items from `root`.

    It is None if any of them is unreadable or, where they must be `fixed`, could ever change.
    """
    found, places, waiting = Snapshot([], [], []), dict[int, int](), [root]
    while waiting:
        item = waiting.pop()
        if type(item) in _ATOMS:
            found.values.append(repr(item))
        elif id(item) in places:
            found.values.append(places[id(item)])
        elif (
            len(found.values) > MOST_OBJECTS
            or (fixed and _can_change(item))
            or (opened := _opened(item)) is None
        ):
            return None
        else:
            places[id(item)], parts = len(places), list(opened[1])
            found.values.append((opened[0], len(parts)))
            found.objects.append(item)
            if _is_mutable(item):
                found.mutable.append(id(item))
            waiting += parts
    return found


def _opened(item: Any) -> tuple[Any, Iterable[Any]] | None:
    """What `item` is in itself, and the objects that it leads to."""
    kind = type(item)
    if isinstance(item, jax.Array):
        return None if isinstance(item, jax.core.Tracer) else (id(item), ())
    if isinstance(item, np.ndarray | np.generic) and not item.dtype.hasobject:
        return (item.dtype, item.shape, hashlib.sha256(item.tobytes()).digest()), ()
    if isinstance(item, types.FunctionType):
        return _opened_function(item)
    if isinstance(item, type) and not _in_library(item.__module__):
        members = {name: a for name, a in vars(item).items() if name not in _BOOKKEEPING}
        return id(item), (*item.__bases__, *members, *members.values())
    if isinstance(item, types.ModuleType):
        return (id(item), ()) if _in_library(item.__name__) else None
    if isinstance(item, (type, *_FIXED, *_ACCESSORS)) or kind is object:
        return id(item), ()
    if _is_jitted(item):  # JAX itself traces it once, whatever changes later
        return id(item), ()
    if isinstance(item, types.MethodType | types.BuiltinFunctionType):
        return item.__name__, (item.__self__, getattr(item, "__func__", None))
    if isinstance(item, functools.partial):
        return "partial", (item.func, item.args, *item.keywords, *item.keywords.values())
    if isinstance(item, staticmethod | classmethod | property):
        return kind, (item.fget if isinstance(item, property) else item.__func__,)
    if isinstance(item, types.CellType):
        return "cell", () if item == types.CellType() else (item.cell_contents,)
    attributes = getattr(item, "__dict__", {})
    parts = kind, *attributes, *attributes.values()
    if isinstance(item, tuple) or kind in (list, set, frozenset):
        return "items", (*parts, *item)
    if kind in (dict, OrderedDict):
        return kind, (*item, *item.values())
    plain = all(not (c.__flags__ & _C_TYPE or vars(c).get("__slots__")) for c in kind.__mro__[:-1])
    return ("object", parts) if plain and hasattr(item, "__dict__") else None


def _opened_function(function: types.FunctionType) -> tuple[Any, Iterable[Any]] | None:
    code, scope = function.__code__, function.__globals__
    defaults = (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values())
    parts = [code, *(function.__closure__ or ()), *defaults, *vars(function).values()]
    module = scope.get("__name__", "")
    if _in_library(module):
        is_top_level = getattr(sys.modules.get(module), code.co_name, None) is function
        return (id(function), ()) if is_top_level else ("function", parts)
    names = _global_names(code)
    if _REACH_OUTSIDE.intersection(names):
        return None
    return "function", [*parts, *(scope.get(name) for name in names)]


@functools.lru_cache(maxsize=1024)
def _global_names(code: types.CodeType) -> tuple[str, ...]:
    """The globals that `code` and the functions inside it read, and their ways to reach outside."""
    names = [
        "__import__" if step.opname == "IMPORT_NAME" else step.argval
        for step in dis.get_instructions(code)
        if step.opname in ("LOAD_GLOBAL", "LOAD_NAME", "IMPORT_NAME")
        or (step.opname in ("LOAD_ATTR", "LOAD_METHOD") and step.argval in _REACH_OUTSIDE)
    ]
    inner = [item for item in code.co_consts if isinstance(item, types.CodeType)]
    return tuple(dict.fromkeys([*names, *(name for c in inner for name in _global_names(c))]))


def _in_library(module: str) -> bool:
    return module.partition(".")[0] in LIBRARIES


def _can_change(item: Any) -> bool:
    """A library's functions keep what they close over, and its classes their methods."""
    if isinstance(item, type | types.FunctionType):
        home = item.__module__ if isinstance(item, type) else item.__globals__.get("__name__", "")
        return not _in_library(home)
    fixed = jax.Array, np.generic, types.CellType, types.ModuleType, frozenset, *_FIXED
    return _is_mutable(item) and not (isinstance(item, fixed) or _is_jitted(item))


def _is_jitted(item: Any) -> bool:
    return type(item).__name__ == "PjitFunction"


def _is_mutable(item: Any) -> bool:
    frozen = getattr(getattr(item, "__dataclass_params__", None), "frozen", False)
    code = tuple, functools.partial, types.FunctionType, types.MethodType
    return not (frozen or isinstance(item, code))
