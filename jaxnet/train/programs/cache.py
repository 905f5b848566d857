"""`jax.jit` for functions of the user's networks, losses and optimisers.

`jit` knows a static argument by its identity. So it compiles again for an equal optimiser, runs
old code for a loss whose closed-over value has changed, and keeps every program for good. Here a
program is known by the digest of its trace, and only the latest few are kept.
"""

import itertools
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any, TypeVar, cast

import jax

from jaxnet.core.digest import Constants, digest
from jaxnet.core.sharding import with_automatic_axes
from jaxnet.core.trees import Tree, is_traced
from jaxnet.train.programs.snapshot import Snapshot, snapshot

T = TypeVar("T")

KEPT_PROGRAMS = 8
"""How many programs of each function outlive their callers. One holds some 20 MB and several
hundred memory maps, of which Linux allows a process 65,530."""

KEPT_OBJECTS = 64
"""How many results `kept` holds. None of them holds compiled code."""

KEPT_SHAPES = 48
"""How many programs one caller holds, for arguments of different shapes."""


class Compiled:
    """`function(*settings, *arrays)` as a compiled function of the arrays.

    The settings are read when arrays of a new shape come, and not again. So make a new `Compiled`
    wherever they may have changed, which costs a snapshot if they have not.
    """

    def __init__(self, function: Callable[..., Any], *settings: object) -> None:
        self._function, self._settings = function, settings
        self._programs: dict[Any, _Program] = {}
        self._habit = kept(_Habit, function, *settings)

    def __call__(self, *arrays: Tree) -> Any:
        if jax.config.jax_disable_jit:  # type: ignore[attr-defined, unused-ignore]
            return self._function(*self._settings, *arrays)
        habit = self._habit
        if habit.is_settled and (usual := habit.latest()) and usual.is_sealed:
            try:
                return usual.jitted(*arrays)  # `jit` compares the arguments far faster than we can
            except _OtherArgumentsError:
                pass
        program = self._program(arrays)
        habit.is_settled = program is habit.latest()
        habit.latest = weakref.ref(program)
        return program.run(*arrays)

    def shapes(self, *arrays: Tree) -> Any:
        """What `jax.eval_shape` would give."""
        with jax.disable_jit(False):
            return self._program(specs(arrays)).traced.out_info

    def __reduce__(self) -> Any:
        return Compiled, (self._function, *self._settings)

    def _program(self, arrays: Tree) -> "_Program":
        signature = _signature(arrays)
        program = self._programs.pop(signature, None) or self._find(arrays, signature)
        self._programs[signature] = program
        for stale in list(self._programs)[:-KEPT_SHAPES]:
            self._programs.pop(stale, None)
        return program

    def _find(self, arrays: Tree, signature: Any) -> "_Program":
        source = self._habit.source or snapshot(self._settings)
        with _lock:
            candidates = [p for p in _recent[self._function] if p.signature == signature]
        candidates = [p for p in candidates if not (p.constants and p.constants.have_changed)]
        program = next((p for p in candidates if p.was_traced_from(source)), None)
        if program is None:
            new = _Program(signature, self._function, self._settings, arrays)
            program = next((p for p in candidates if p.is_twin(new)), new)
            program.is_sealed &= program is new
        program.source = source
        if program.digest or source:
            with _lock:
                others = [p for p in _recent[self._function] if p is not program]
                _recent[self._function] = [*others, program][-KEPT_PROGRAMS:]
        return program


def kept(make: Callable[..., T], *parts: object) -> T:
    """`make(*parts)`, or the very one made before, if nothing within these objects can change."""
    key = make, *map(id, parts)
    if found := _made.get(key):
        return found[0]  # type: ignore[no-any-return]
    made = make(*parts)
    if snapshot(parts, fixed=True):
        _made[key] = made, parts  # the parts stay alive, so that their identities stay their own
        for stale in list(_made)[:-KEPT_OBJECTS]:
            _made.pop(stale, None)
    return made


def distrust_snapshots() -> None:
    """Have every function traced afresh at its next use. Equal traces still share their code."""
    _made.clear()
    with _lock:
        for program in itertools.chain(*_recent.values()):
            program.source = None


def specs(tree: Tree, length: int | None = None) -> Tree:
    """The shapes and dtypes that JAX sees in `tree`, optionally for another number of examples."""

    def spec(leaf: Any) -> jax.ShapeDtypeStruct:
        aval = jax.typeof(leaf)
        shape = aval.shape if length is None else (length, *aval.shape[1:])
        return jax.ShapeDtypeStruct(shape, aval.dtype, weak_type=aval.weak_type)

    return jax.tree.map(spec, tree)


class _Habit:
    """The program that a function last ran, which is `settled` on once it has run twice in a row.

    Settings that cannot change share one between all their `Compiled`s, and need one snapshot.
    """

    def __init__(self, function: Callable[..., Any], *settings: object) -> None:
        self.source, self.is_settled = snapshot(settings, fixed=True), False
        self.latest: Callable[[], _Program | None] = lambda: None


class _OtherArgumentsError(Exception):
    """A sealed program was called with arguments, or under settings, that are not its own."""


class _Program:
    """A trace and its code. Without a digest, it serves only the objects that it came from.

    Attributes:
        is_sealed: Whether `jitted` may be called with anything, since it runs this trace or raises.
            Once it serves a twin, that ends: the twin's custom derivatives may be others.
    """

    def __init__(
        self, signature: Any, function: Callable[..., Any], settings: Any, arrays: Tree
    ) -> None:
        sealed = threading.Event()

        def once(*arrays: Tree) -> Any:
            if sealed.is_set() and is_traced(arrays):
                raise _OtherArgumentsError
            return with_automatic_axes(partial(function, *settings), *arrays)

        once.__name__ = once.__qualname__ = function.__name__
        self.signature, self.jitted = signature, jax.jit(once)
        self.traced, self.source = self.jitted.trace(*arrays), cast(Snapshot | None, None)
        # A caller that differentiates needs the custom rules too, which no digest covers.
        # A tracer in the settings shows as one more argument.
        inside = is_traced(arrays) or len(self.traced.jaxpr.in_avals) > len(jax.tree.leaves(arrays))
        known = None if inside else digest(self.traced.jaxpr, literal=True)
        self.digest = known if known and known.complete else None
        self.constants = self.digest and Constants(self.traced.jaxpr)
        self.is_sealed = self.digest is not None
        if self.is_sealed:
            sealed.set()

    @cached_property
    def run(self) -> Callable[..., Any]:
        return self.traced.lower().compile() if self.digest else self.jitted

    def was_traced_from(self, source: Snapshot | None) -> bool:
        if source is None or self.source is None or source != self.source:
            return False
        return self.digest is not None or source.mutable == self.source.mutable

    def is_twin(self, other: "_Program") -> bool:
        same = self.digest is not None and self.digest == other.digest
        return same and self.traced.out_tree == other.traced.out_tree


_recent: dict[Callable[..., Any], list[_Program]] = defaultdict(list)
_made: dict[Any, tuple[Any, Any]] = {}
_lock = threading.Lock()


def _signature(arrays: Tree) -> Any:
    """All about the arguments and JAX's settings on which a program depends."""
    leaves, structure = jax.tree.flatten(arrays)
    kinds = tuple((jax.typeof(leaf), _place(leaf)) for leaf in leaves)
    return structure, kinds, jax.sharding.get_abstract_mesh(), tuple(jax.config.values.values())


def _place(leaf: Any) -> Any:
    if isinstance(leaf, jax.core.Tracer):
        return "traced"
    return leaf.sharding if isinstance(leaf, jax.Array) and leaf.committed else None
