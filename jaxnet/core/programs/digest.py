"""A digest of what a traced program computes, constants included.

Each value is known by the operation that made it and the digests of its operands. So the names of
variables and functions, the order of independent lines and work whose result is unused make no
difference, and any other change does. Digests are comparable within one version of JAX.
"""

import dataclasses
import hashlib
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxnet.core.programs.parts import called
from jaxnet.core.programs.primitives import Equation, Jaxpr, Trait, has, is_jaxpr, is_ref
from jaxnet.core.programs.walk import inputs_of, interpret

_PLACEMENT = {"sharding", "out_sharding", "unroll"}
_REMARKS = {"name", "debug_info", "origin", "policy"}


class Digest(NamedTuple):
    """A SHA-256, and whether it covers everything. It cannot see into a callback or a library."""

    sha: bytes
    complete: bool = True


def digest(jaxpr: Jaxpr, literal: bool = False) -> Digest:
    """The digest of a jaxpr. A custom derivative counts only once autodiff has used it.

    Args:
        jaxpr: From `jax.make_jaxpr` or `jax.jit(f).trace`.
        literal: Whether to count what leaves the results alone but not the compiled code:
            printing, placement on devices, weak types, and where the calls of `jit` begin and end.
    """
    inputs = _placeholders(jaxpr, literal)
    outputs, effects = _follow(jaxpr, inputs, literal)
    return joined("program", [*inputs, *outputs, *effects])


def output_digests(jaxpr: Jaxpr) -> list[Digest]:
    """A digest for each output of a jaxpr, of all that the output depends on."""
    outputs, effects = _follow(jaxpr, _placeholders(jaxpr, False), literal=False)
    return [joined("output", [output, *effects]) for output in outputs]


def array_digest(value: Any, aval: Any = None, literal: bool = False) -> Digest:
    """The digest of a constant. One that is traced, mutable or on another machine has no value."""
    aval = jax.typeof(value) if aval is None else aval
    hidden = isinstance(value, jax.core.Tracer) or not isinstance(aval, jax.core.ShapedArray)
    if hidden or not getattr(value, "is_fully_addressable", True):
        return joined(_form(aval, literal))._replace(complete=False)
    if jnp.issubdtype(aval.dtype, jax.dtypes.prng_key):
        with jax.ensure_compile_time_eval():
            array = np.asarray(jax.random.key_data(value))
    else:
        array = np.asarray(value, aval.dtype)
    place = value.sharding if literal and getattr(value, "committed", False) else None
    return joined(_form(aval, literal), [Digest(array.tobytes()), _of_setting(place, literal)])


def joined(label: object, parts: Iterable[Digest] = ()) -> Digest:
    """One digest for a label and several digests, in order."""
    sha, complete = hashlib.sha256(f"{label}\0".encode()), True
    for part in parts:
        sha.update(part.sha)
        complete &= part.complete
    return Digest(sha.digest(), complete)


def _placeholders(jaxpr: Jaxpr, literal: bool) -> list[Digest]:
    return [joined(("input", i, _form(v.aval, literal))) for i, v in enumerate(inputs_of(jaxpr))]


def _follow(jaxpr: Jaxpr, inputs: list[Digest], literal: bool) -> tuple[list[Digest], list[Digest]]:
    """The digests of the outputs, and those of the effects, whose order matters."""
    effects: list[Digest] = []

    def constant(value: Any, aval: Any) -> Digest:
        return array_digest(value, aval, literal)

    def run(equation: Equation, operands: list[Digest]) -> list[Digest]:
        is_unseen = has(equation, Trait.RULE) or (not literal and has(equation, Trait.PLAIN_CALL))
        if is_unseen and (body := called(equation)):
            return interpret(body, operands, run, constant)
        if has(equation, Trait.MOVES) and not literal:
            return operands
        made = operation_digest(equation, operands, literal)
        # A Pallas kernel, for one, does its work by reading and writing references.
        if any(is_ref(atom.aval) for atom in equation.invars) or (literal and equation.effects):
            effects.append(made := joined("then", [*effects[-1:], made]))
        return [joined((i, _form(v.aval, literal)), [made]) for i, v in enumerate(equation.outvars)]

    return interpret(jaxpr, inputs, run, constant), effects[-1:]


def operation_digest(equation: Equation, operands: list[Digest], literal: bool = False) -> Digest:
    """The digest of what one equation makes of its operands."""
    ignored = _REMARKS if literal else _REMARKS | _PLACEMENT
    is_opaque = has(equation, Trait.RAW_BUFFERS | Trait.PYTHON)  # its name is all that shows
    settings = {key: item for key, item in equation.params.items() if key not in ignored}
    # These are JAX's options where it was traced. Their names differ between versions.
    context = repr(equation.ctx)
    settings["context"] = context if literal else "threefry_partitionable=True" in context
    operands = sorted(operands) if has(equation, Trait.COMMUTES) else operands
    made = joined(equation.primitive.name, [_of_setting(settings, literal), *operands])
    return made._replace(complete=False) if is_opaque else made


def _of_setting(item: Any, literal: bool) -> Digest:
    """The digest of one of an equation's parameters."""
    if is_jaxpr(item):
        return digest(item, literal)
    if isinstance(item, np.ndarray | jax.Array):
        return array_digest(item)
    if isinstance(item, np.dtype):  # bfloat16 and the like come from a package of their own
        return joined(repr(item))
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


def _form(aval: Any, literal: bool) -> str:
    """A type as text."""
    form = f"{getattr(aval, 'dtype', type(aval).__name__)}{getattr(aval, 'shape', '')}"
    return f"{form} {aval!r}" if literal else form
