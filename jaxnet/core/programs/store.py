"""The one store of compiled code, for training and checking alike. It can only ever cost time."""

import functools
import threading
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, TypeAlias

import jax
import numpy as np
from jax.extend.backend import register_backend_cache
from jax.extend.core import get_opaque_trace_state, jaxpr_as_fun

from jaxnet.core.programs.digest import digest
from jaxnet.core.programs.primitives import Jaxpr
from jaxnet.core.programs.walk import constants, equations, rewrite

Options: TypeAlias = dict[str, Any]
"""XLA's options for one compilation."""

ROOM = 96
"""How many small programs the store holds, at about a megabyte and four memory maps each. Linux
allows a process 65,530 maps."""

EQUATIONS_EACH, MOST_FOR_CODE = 100, 8
"""A program takes the room of one more for each so many equations, but a dozen of any size fit."""

BYTES_EACH = 2**22
"""And it takes the room of one more for each so many bytes of constants."""

QUICK = {
    "xla_backend_optimization_level": 0,
    "xla_cpu_parallel_codegen_split_count": 1,
    "xla_cpu_use_fusion_emitters": False,  # the older code generator takes a third of the time
}
"""For programs whose compilation on a CPU would take longer than all their runs. The code runs
about half as fast, and floats may round otherwise."""

with jax.core.eval_context():
    _UNTRANSFORMED = get_opaque_trace_state()


class Entry(NamedTuple):
    """Something that is kept, and the room that it takes."""

    value: Any
    room: float


class Store:
    """The entries that were last used. `jax.clear_caches()` empties it.

    Attributes:
        clearings: How often that has happened, for those who hold entries of their own.
    """

    def __init__(self) -> None:
        self._entries: dict[Hashable, Entry] = {}
        self._lock, self.clearings = threading.Lock(), 0

    def get(self, key: Hashable, make: Callable[[], Entry]) -> Entry:
        """The entry for `key`, which is made if there is none."""
        with self._lock:
            if entry := self._entries.pop(key, None):
                self._entries[key] = entry
                return entry
        entry = make()
        with self._lock:
            while self._entries and sum(e.room for e in self._entries.values()) + entry.room > ROOM:
                del self._entries[next(iter(self._entries))]
            self._entries[key] = entry
        return entry

    def cache_clear(self) -> None:
        """What `jax.clear_caches()` calls."""
        with self._lock:
            self._entries, self.clearings = {}, self.clearings + 1


STORE = Store()
register_backend_cache(STORE, "jaxnet's compiled code")


def own_code(jaxpr: Jaxpr, options: Options | None = None) -> Entry:
    """A closed jaxpr as a compiled function of its inputs."""
    function = jax.jit(jaxpr_as_fun(jaxpr), compiler_options=options)
    for_code = min(1 + sum(1 for _ in equations(jaxpr)) / EQUATIONS_EACH, MOST_FOR_CODE)
    return Entry(function, for_code + _constant_bytes(jaxpr) / BYTES_EACH)


def shared_code(jaxpr: Jaxpr, options: Options | None = None) -> Entry:
    """The same, from the store if a trace that computes the very same has been compiled.

    A digest leaves out custom derivatives, so the code may be run, but not transformed.
    """
    if not (known := digest(jaxpr, literal=True)).complete:
        return own_code(jaxpr, options)
    key = known.sha, *(options or {}).items()
    return STORE.get(key, lambda: own_code(_with_own_constants(jaxpr), options))


def is_transformed() -> bool:
    """Whether this code is running under `jit`, `vmap`, `grad` or the like."""
    return bool(get_opaque_trace_state() != _UNTRANSFORMED)


def quick_options() -> Options:
    """Those of `QUICK` that apply here."""
    is_cpu = jax.default_backend() == "cpu"
    return {name: value for name, value in QUICK.items() if is_cpu and _xla_takes(name, value)}


@functools.cache
def _xla_takes(name: str, value: Any) -> bool:
    try:
        jax.jit(lambda: None, compiler_options={name: value}).lower().compile()
    except jax.errors.JaxRuntimeError:  # this release has dropped it
        return False
    return True


def _constant_bytes(jaxpr: Jaxpr) -> int:
    return sum(a.size * a.dtype.itemsize for a in constants(jaxpr) if getattr(a, "ndim", 0))


def _with_own_constants(jaxpr: Jaxpr) -> Jaxpr:
    """Compiled code may read an array where it lies, and its owner may write to it or delete it."""

    def copied(item: Any) -> Any:
        if isinstance(item, jax.Array):
            return jax.device_put(item, may_alias=False)
        return item.copy() if isinstance(item, np.ndarray) else item

    return rewrite(jaxpr, leaf=copied)
