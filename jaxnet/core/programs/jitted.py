"""`jax.jit` for functions of networks, losses and optimisers.

`jit` knows a static argument by its identity. So it compiles again for an equal optimiser, runs
old code for a loss whose closed-over value has changed, and keeps every program for good. Here
what is built in is known by equality, and anything else by the digest of a new trace.
"""

from collections.abc import Callable, Hashable
from functools import cached_property, partial
from typing import Any

import jax
import numpy as np

from jaxnet.core.programs.equality import key_of
from jaxnet.core.programs.store import (
    ROOM,
    STORE,
    Entry,
    is_transformed,
    own_code,
    quick_options,
    shared_code,
)
from jaxnet.core.sharding import with_automatic_axes
from jaxnet.core.trees import Tree

OWN_ROOM = 5 * ROOM
"""How much one `Jitted` holds while it lives. It keeps the first shapes that it meets, since a
stream comes round to each again just after a store of the latest would have dropped it."""

ROOM_FOR_SHAPES = 1 / 16
"""The shapes of a result hold no code."""


def signature(leaves: list[Any], structure: Any) -> Hashable:
    """All about a call's flattened arguments, and JAX's settings now, on which a trace depends."""
    context = jax.sharding.get_abstract_mesh(), STORE.clearings
    return structure, tuple(map(_type_of, leaves)), context, _Options(jax.config.values.values())


class _Options(tuple[Any, ...]):
    """The values of JAX's options. They are only compared, since one may be a dict."""

    def __hash__(self) -> int:
        return 0


def _type_of(leaf: Any) -> Hashable:
    """As good as `jax.typeof`, which on every leaf would take longer than a small step."""
    if isinstance(leaf, jax.core.Tracer) or not isinstance(leaf, jax.Array):
        return jax.typeof(leaf)  # type: ignore[no-any-return]
    if not isinstance(leaf.dtype, np.dtype):  # a key, whose type is slow to make
        return leaf.dtype, leaf.shape
    return leaf.aval, leaf.committed and leaf.sharding


class Jitted:
    """`function(*settings, *arrays)` as a compiled function of the arrays.

    The settings are read when arrays of a new shape come, and not again, so make a new `Jitted`
    wherever they may have changed. If it is `quick`, the code is compiled with little optimisation.
    """

    def __init__(
        self, function: Callable[..., Any], *settings: object, quick: bool = False
    ) -> None:
        self._function, self._settings, self._quick = function, settings, quick
        self._own: dict[Hashable, Any] = {}
        self._room = 0.0

    def __call__(self, *arrays: Tree) -> Any:
        if jax.config.jax_disable_jit or (self._quick and is_transformed()):  # type: ignore[attr-defined, unused-ignore]
            return self._function(*self._settings, *arrays)
        if self._key is None and is_transformed():  # a digest knows no custom rule or named axis
            return self._plainly(*arrays)
        leaves, structure = jax.tree.flatten(arrays)
        code, results = self._find(Jitted._compiled, signature(leaves, structure), arrays)
        return results.unflatten(code(*leaves))

    def shapes(self, *arrays: Tree) -> Any:
        """What `jax.eval_shape` would give."""
        return self._find(Jitted._shapes, signature(*jax.tree.flatten(arrays)), arrays)

    def __reduce__(self) -> Any:
        return partial(Jitted, quick=self._quick), (self._function, *self._settings)

    def _find(self, make: Callable[..., Entry], call: Hashable, arrays: Tree) -> Any:
        if found := self._own.get(key := (make, call)):
            return found.value
        made = partial(make, self, arrays)
        found = made() if self._key is None else STORE.get((self._key, key), made)
        if self._room < OWN_ROOM:
            self._own[key], self._room = found, self._room + found.room
        return found.value

    def _compiled(self, arrays: Tree) -> Entry:
        jaxpr, shapes = self._traced(arrays)
        options = quick_options() if self._quick else None
        code, room = (shared_code if self._key is None else own_code)(jaxpr, options)
        return Entry((code, jax.tree.structure(shapes)), room)

    def _shapes(self, arrays: Tree) -> Entry:
        with jax.disable_jit(False):
            return Entry(self._traced(specs(arrays))[1], ROOM_FOR_SHAPES)

    @cached_property
    def _key(self) -> Hashable | None:
        return key_of((self._function, self._settings, self._quick))

    @cached_property
    def _plainly(self) -> Any:
        return jax.jit(self._anew())

    def _traced(self, arrays: Tree) -> Any:
        return jax.make_jaxpr(self._anew(), return_shape=True)(*arrays)

    def _anew(self) -> Callable[..., Any]:
        """The function of the arrays, as a new object of which JAX has no old trace."""
        function = partial(self._function, *self._settings)
        return lambda *arrays: with_automatic_axes(function, *arrays)


def specs(tree: Tree, length: int | None = None) -> Tree:
    """The shapes and dtypes that JAX sees in `tree`, optionally for another number of examples."""

    def spec(leaf: Any) -> jax.ShapeDtypeStruct:
        aval = jax.typeof(leaf)
        shape = aval.shape if length is None else (length, *aval.shape[1:])
        return jax.ShapeDtypeStruct(shape, aval.dtype, weak_type=aval.weak_type)

    return jax.tree.map(spec, tree)
