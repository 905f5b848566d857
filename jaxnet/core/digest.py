"""A digest of what a traced program computes, constants included.

Each value is known by the operation that made it and the digests of its operands. So the names of
variables and functions, the order of independent lines and work whose result is unused make no
difference, and any other change does. Digests are comparable within one version of JAX.
"""

import dataclasses
import functools
import hashlib
import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

_RULES = {"custom_jvp_call", "custom_vjp_call"}
"""Calls that carry a rule for autodiff. Only their function is run."""

_CALLS = {"jit", "closed_call", "core_call", "remat2"}
_MOVES = {"copy", "device_put", "mesh_cast", "name", "reshard", "sharding_constraint"}
_SYMMETRIC = {"add", "mul", "and", "or", "eq", "ne"}
_PLACEMENT = {"sharding", "out_sharding", "unroll"}
_REMARKS = {"name", "debug_info", "origin", "policy"}

SMALL_CONSTANTS = 2**22
"""Up to so many bytes, JAX arrays are watched too, since one may share a NumPy array's memory."""


class Digest(NamedTuple):
    """A SHA-256, and whether it covers everything. It cannot see into a callback or a library."""

    sha: bytes
    complete: bool = True


def digest(jaxpr: Any, literal: bool = False) -> Digest:
    """The digest of a closed jaxpr. A custom derivative counts only once autodiff has used it.

    Args:
        jaxpr: From `jax.make_jaxpr` or `jax.jit(f).trace`.
        literal: Whether to count what leaves the results alone but not the compiled code:
            printing, placement on devices, and where the calls of `jit` begin and end.
    """
    inputs = _placeholders(jaxpr)
    outputs, effects = _follow(jaxpr, inputs, literal)
    return joined("program", [*inputs, *outputs, effects])


def output_digests(jaxpr: Any) -> list[Digest]:
    """A digest for each output of a closed jaxpr, of all that the output depends on."""
    outputs, effects = _follow(jaxpr, _placeholders(jaxpr), literal=False)
    return [joined("output", [output, effects]) for output in outputs]


class Constants:
    """The arrays that a jaxpr closes over. Code that jax 0.12 compiles reads them where they lie.

    Attributes:
        size: Their bytes.
    """

    def __init__(self, jaxpr: Any) -> None:
        self._arrays = [array for array in _constants(jaxpr) if np.ndim(array)]
        self.size = sum(array.size * array.dtype.itemsize for array in self._arrays)
        self._then = self._digests()

    @property
    def have_changed(self) -> bool:
        """Whether any has since been written to or deleted, which spoils the code for others."""
        deleted = any(isinstance(a, jax.Array) and a.is_deleted() for a in self._arrays)
        return deleted or self._digests() != self._then

    def _digests(self) -> list[Digest]:
        few = self.size <= SMALL_CONSTANTS
        return [_of_array(a) for a in self._arrays if few or not isinstance(a, jax.Array)]


def joined(label: object, parts: Iterable[Digest] = ()) -> Digest:
    """One digest for a label and several digests, in order."""
    sha, complete = hashlib.sha256(f"{label}\0".encode()), True
    for part in parts:
        sha.update(part.sha)
        complete &= part.complete
    return Digest(sha.digest(), complete)


@functools.cache
def is_jaxs(primitive: Any) -> bool:
    """Whether one of JAX's own modules defines this primitive."""
    modules = [module for name, module in list(sys.modules.items()) if name.startswith("jax.")]
    return any(value is primitive for module in modules for value in vars(module).values())


def _constants(closed: Any) -> Iterator[Any]:
    yield from getattr(closed, "consts", ())
    for equation in closed.eqns:
        yield from (atom.val for atom in equation.invars if isinstance(atom, core.Literal))
        for inner in core.jaxprs_in_params(equation.params):
            yield from _constants(inner)


def _placeholders(jaxpr: Any) -> list[Digest]:
    avals = [variable.aval for variable in getattr(jaxpr, "jaxpr", jaxpr).invars]
    return [joined(("input", place, _form(aval))) for place, aval in enumerate(avals)]


def _follow(closed: Any, inputs: list[Digest], literal: bool) -> tuple[list[Digest], Digest]:
    """The digests of the outputs, and one of the effects, whose order matters."""
    jaxpr = getattr(closed, "jaxpr", closed)
    constants = map(_of_array, getattr(closed, "consts", ()))
    known = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *inputs], strict=True))
    effects = none = joined("no effects")

    def read(atom: Any) -> Digest:
        return _of_array(atom.val, atom.aval) if isinstance(atom, core.Literal) else known[atom]

    for equation in jaxpr.eqns:
        name, operands = equation.primitive.name, [read(atom) for atom in equation.invars]
        # A Pallas kernel, for one, does its work by reading and writing references.
        ordered = any(hasattr(atom.aval, "inner_aval") for atom in equation.invars)
        ordered |= literal and bool(equation.effects)
        if not ordered and (name in _RULES or (name in _CALLS and not literal)):
            body = equation.params.get("call_jaxpr", equation.params.get("jaxpr"))
            results, inner = _follow(body, operands, literal)
            effects = effects if inner == none else joined("then", [effects, inner])
        elif name in _MOVES and not literal:
            results = operands
        else:
            ignored = _REMARKS if literal else _REMARKS | _PLACEMENT
            settings = {key: item for key, item in equation.params.items() if key not in ignored}
            settings["context"] = _context(equation.ctx, literal)
            operands = sorted(operands) if name in _SYMMETRIC else operands
            made = joined(name, [_of_setting(settings, literal), *operands])
            if name == "ffi_call" or not is_jaxs(equation.primitive):  # its name is all that shows
                made = made._replace(complete=False)
            if ordered:
                made = effects = joined("then", [effects, made])
            results = [joined((i, _form(v.aval)), [made]) for i, v in enumerate(equation.outvars)]
        known.update(zip(equation.outvars, results, strict=True))
    return [read(atom) for atom in jaxpr.outvars], effects


def _context(context: Any, literal: bool) -> str:
    """The settings that were in force where an equation was traced, and are again as it runs."""
    text = repr(context)  # the names of its attributes differ between versions of JAX
    return text if literal else str("threefry_partitionable=True" in text)


def _of_setting(item: Any, literal: bool) -> Digest:
    """The digest of one of an equation's parameters."""
    if isinstance(item, core.Jaxpr | core.ClosedJaxpr):
        return digest(item, literal)
    if isinstance(item, np.ndarray | jax.Array):
        return _of_array(item)
    if hasattr(item, "random_bits"):  # a generator of random numbers is a tuple of functions
        return joined(item.name)
    if dataclasses.is_dataclass(item) and not callable(item):
        names = [field.name for field in dataclasses.fields(item) if field.name not in _REMARKS]
        item = {"": type(item).__name__} | {name: getattr(item, name) for name in names}
    if isinstance(item, Mapping):
        item = sorted(item.items(), key=lambda pair: str(pair[0]))
    if isinstance(item, set | frozenset):
        return joined("set", sorted(_of_setting(member, literal) for member in item))
    if isinstance(item, tuple | list):
        return joined("sequence", (_of_setting(member, literal) for member in item))
    # Only Python's and JAX's own values are trusted to say all about themselves.
    trusted = type(item).__module__.partition(".")[0] in ("builtins", "jax", "jaxlib", "numpy")
    trusted &= not callable(item) or isinstance(item, jax.sharding.Mesh)  # it is a decorator too
    if trusted and " at 0x" not in (text := repr(item)):
        mesh = getattr(item, "mesh", item)  # the text of a mesh leaves its devices out
        is_placed = literal and isinstance(mesh, jax.sharding.Mesh) and not mesh.empty
        return joined((text, is_placed and mesh.device_ids.tolist()))
    return joined(type(item).__name__)._replace(complete=False)


def _of_array(value: Any, aval: Any = None) -> Digest:
    """The digest of a constant. One that is traced, mutable or on another machine has no value."""
    aval = jax.typeof(value) if aval is None else aval
    hidden = isinstance(value, jax.core.Tracer) or hasattr(aval, "inner_aval")
    if hidden or not getattr(value, "is_fully_addressable", True):
        return joined(_form(aval))._replace(complete=False)
    if jnp.issubdtype(aval.dtype, jax.dtypes.prng_key):
        with jax.ensure_compile_time_eval():
            array = np.asarray(jax.random.key_data(value))
    else:
        array = np.asarray(value, aval.dtype)
    return joined(_form(aval), [Digest(array.tobytes())])


def _form(aval: Any) -> str:
    return f"{getattr(aval, 'dtype', type(aval).__name__)}{getattr(aval, 'shape', '')}"
