"""Knowing a built-in network, loss or optimiser without tracing it."""

import dataclasses
import enum
import functools
import types
from collections.abc import Hashable, Iterable
from typing import Any

import numpy as np

LIBRARIES = ("jaxnet", "optax", "jax", "numpy")
"""Their functions and classes are taken to compute the same for the same arguments."""

DEEPEST = 64
"""A description that is nested more deeply is taken to hold itself."""

_ATOMS = {type(None), bool, int, float, complex, str}
_PYTHONS = {tuple, list, dict, types.CellType, functools.partial}


def key_of(item: Any, depth: int = 0) -> Hashable | None:
    """What is equal only for things that compute the same, or None if any part is the user's.

    optax's optimisers are closures, so they are known by their code and their settings.
    """
    kind = type(item)
    if kind in _ATOMS or isinstance(item, np.number | np.dtype):
        return repr(item)  # == would confuse 1 with 1.0, and 0.0 with −0.0
    if isinstance(item, type):
        return item if item in _ATOMS or _in_library(item.__module__) else None
    is_known = kind in _PYTHONS or _in_library(_home(item))
    if depth > DEEPEST or not is_known or (parts := _parts(item)) is None:
        return None
    keys: list[Any] = [(_home(item), item.__code__) if kind is types.FunctionType else kind]
    for part in parts:
        if (key := key_of(part, depth + 1)) is None:
            return None
        keys.append(key)
    return tuple(keys)


def _parts(item: Any) -> Iterable[Any] | None:
    """All that sets `item` apart from others of its class, or of its code."""
    if isinstance(item, tuple | list):
        return item
    if isinstance(item, dict):
        return item.items()
    if isinstance(item, types.FunctionType):
        return item.__closure__, item.__defaults__, item.__kwdefaults__
    if isinstance(item, types.CellType):
        return () if item == types.CellType() else (item.cell_contents,)
    if isinstance(item, functools.partial):
        return item.func, item.args, item.keywords
    if isinstance(item, enum.Enum):
        return (item.name,)
    if dataclasses.is_dataclass(item):
        rules = (getattr(type(item), name, None) for name in ("forward", "backward", "next_state"))
        patched = [rule for rule in rules if rule and not _in_library(_home(rule))]
        return [*patched, *(getattr(item, field.name) for field in dataclasses.fields(item))]
    return None


def _home(item: Any) -> str:
    """The module in which its behaviour is written."""
    if isinstance(item, types.FunctionType):  # `functools.wraps` changes its `__module__`
        return str(item.__globals__.get("__name__"))
    return type(item).__module__


def _in_library(module: str) -> bool:
    return module.partition(".")[0] in LIBRARIES
