"""The same program in float64: every float is widened, and every rounding is left out."""

import copy
import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from jaxnet.check.programs.jaxprs import (
    RAW_BUFFERS,
    Equation,
    Jaxpr,
    body,
    equations,
    is_rule,
    programs_in,
)
from jaxnet.check.programs.loops import is_open_ended, run_bounded
from jaxnet.core.trees import float_info, is_array, is_inexact

_PLAIN_CALLS = ("jit", "remat2", "closed_call")
_SIMPLE = 2**3
"""A constant with no more significant bits than this is taken to be exact."""

_BIT_PATTERNS = ("bitcast_convert_type", "nextafter")


def at_least(dtype: Any, floor: Any) -> Any:
    """A real or complex dtype with no fewer bits than the real dtype `floor`."""
    if np.dtype(dtype).kind == "c":
        return np.promote_types(dtype, floor)
    return max(np.dtype(dtype), np.dtype(floor), key=lambda kind: kind.itemsize)


def is_sampler(equation: Equation) -> bool:
    """Whether a primitive or a loop takes both a key and floats, as rejection sampling does."""
    kinds = [atom.aval for atom in equation.invars if hasattr(atom.aval, "dtype")]
    keyed = any(jnp.issubdtype(kind.dtype, jax.dtypes.prng_key) for kind in kinds)
    rejects = equation.primitive.name == "while" or not programs_in(equation)
    return keyed and rejects and any(map(is_inexact, kinds))


def constants_eps(jaxpr: Jaxpr) -> float:
    """The precision of the coarsest constant that may have been rounded, as 0.1 is and 3 is not."""
    atoms = (atom for equation in equations(jaxpr) for atom in equation.invars)
    floats: list[Any] = [a for a in atoms if isinstance(a, core.Literal) and is_inexact(a.aval)]
    rounded = (
        a for a in floats if np.any(np.frexp(np.abs(np.complex128(a.val)))[0] * _SIMPLE % 1 > 0)
    )
    return max((float(float_info(atom.aval.dtype).eps) for atom in rounded), default=0)


def promote(jaxpr: Jaxpr) -> Jaxpr:
    """A closed jaxpr in float64, Pallas kernels included. Call it where float64 is enabled.

    Constants and random bits stay as they were traced, so it is the same function. A callback
    may read its buffers as one dtype, so it is never called. In a branch, where it is usually
    there to raise an error, it gives NaN. Anywhere else it is a `TypeError`. A loop that never
    ends gives NaN too.
    """
    done: dict[Any, tuple[Any, Any]] = {}  # holds each original, so that its id stays its own

    def promoted(item: Any, optional: bool) -> Any:
        # A variable is the same everywhere, but a program may be called in a branch and outside.
        key = id(item), optional and not isinstance(item, core.Var)
        if key not in done:
            done[key] = item, rebuilt(item, lambda part: promoted(part, optional), optional)
        return done[key][1]

    def rebuilt(item: Any, part: Callable[[Any], Any], optional: bool) -> Any:
        if isinstance(item, core.JaxprEqn):
            optional |= item.primitive.name == "cond"
            return _equation(item, lambda inner: promoted(inner, optional), optional)
        if isinstance(item, core.Jaxpr):
            names = ["constvars", "invars", "outvars", "eqns", "effects", "consts"]
            parts = {name: part(getattr(item, name)) for name in names if hasattr(item, name)}
            return item.replace(**parts, debug_info=item.debug_info)
        if isinstance(item, core.ClosedJaxpr):
            return item.replace(jaxpr=part(item.jaxpr), consts=part(item.consts))
        if isinstance(item, core.Literal):
            inexact = is_inexact(item.aval)
            return core.Literal(part(np.asarray(item.val)), part(item.aval)) if inexact else item
        if isinstance(item, core.Var):
            return _with(item, aval=part(item.aval))
        if isinstance(item, core.Effect):  # a read or a write names its variable
            return _with(item, input=part(item.input)) if hasattr(item, "input") else item
        return _type_or_container(item, part)

    return promoted(jaxpr, optional=False)


def _equation(equation: Equation, part: Callable[[Any], Any], optional: bool) -> Equation:
    name = equation.primitive.name
    operands, results = part(equation.invars), part(equation.outvars)

    def call(function: Callable[..., Any]) -> Equation:
        params = {"call_jaxpr": jax.make_jaxpr(function)(*(atom.aval for atom in operands))}
        return equation.replace(operands, results, core.primitives.closed_call_p, params, set())

    def on_narrow_bits(*arrays: Any) -> list[Any]:
        narrow = (a.astype(b.aval.dtype) for a, b in zip(arrays, equation.invars, strict=True))
        return [equation.primitive.bind(*narrow, **equation.params).astype(results[0].aval.dtype)]

    if (inner := body(equation)) and name not in _PLAIN_CALLS:
        params = {"call_jaxpr": part(inner)}
        effects = part(equation.effects)
        return equation.replace(operands, results, core.primitives.closed_call_p, params, effects)
    if name in RAW_BUFFERS or (
        not programs_in(equation) and (is_rule(equation) or is_sampler(equation))
    ):
        if results and not optional:
            raise TypeError(f"{name} may misread float64, or draw other numbers in it")
        kinds = [(np.nan if is_inexact(v.aval) else 0, v.aval) for v in results]
        return call(lambda *_: [jnp.full(kind.shape, fill, kind.dtype) for fill, kind in kinds])
    if name in _BIT_PATTERNS:
        return call(on_narrow_bits)
    params = {key: part(value) for key, value in equation.params.items()}
    if name == "reduce_precision":
        params |= {"exponent_bits": 11, "mantissa_bits": 52}
    if name == "pallas_call":  # no accelerator's compiler takes float64
        params |= {"interpret": True}
    if "precision" in params:  # it may name an algorithm for one dtype
        params |= {"precision": None}
    wide = equation.replace(operands, results, params=params, effects=part(equation.effects))
    return call(partial(run_bounded, wide)) if is_open_ended(equation) else wide


def _type_or_container(item: Any, part: Callable[[Any], Any]) -> Any:
    if isinstance(item, np.dtype):
        return at_least(item, np.float64) if jnp.issubdtype(item, jnp.inexact) else item
    if is_array(item) or isinstance(item, jax.ShapeDtypeStruct | jax.core.ShapedArray):
        if not is_inexact(item):
            return item
        return (
            item.astype(part(item.dtype)) if is_array(item) else item.update(dtype=part(item.dtype))
        )
    if hasattr(item, "inner_aval"):  # a reference to an array
        return item.update(inner_aval=part(item.inner_aval))
    if isinstance(item, tuple | list | set | frozenset):
        parts = [part(member) for member in item]
        if all(new is old for new, old in zip(parts, item, strict=True)):
            return item
        return item._make(parts) if hasattr(item, "_make") else type(item)(parts)
    if dataclasses.is_dataclass(item) and not isinstance(item, type):
        names = (field.name for field in dataclasses.fields(item))
        return _with(item, **{name: part(getattr(item, name, None)) for name in names})
    return item


def _with(item: Any, **attributes: Any) -> Any:
    """A copy with other attributes, or `item` itself if they are the ones that it has."""
    if all(getattr(item, name, None) is value for name, value in attributes.items()):
        return item
    item = copy.copy(item)
    for name, value in attributes.items():
        object.__setattr__(item, name, value)
    return item
