"""The same program in float64: every float is widened, and every rounding is left out."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import primitives as p

from jaxnet.check.attempts import Refusal
from jaxnet.check.programs.jaxprs import body, is_rule, is_sampler, programs_in
from jaxnet.check.programs.loops import is_open_ended, run_bounded
from jaxnet.check.programs.running import fresh_jaxpr
from jaxnet.core.programs import parts
from jaxnet.core.programs.primitives import Equation, Jaxpr, Trait, has, is_ref
from jaxnet.core.programs.walk import rewrite
from jaxnet.core.trees import is_array, is_inexact


def at_least(dtype: Any, floor: Any) -> Any:
    """A real or complex dtype with no fewer bits than the real dtype `floor`."""
    if np.dtype(dtype).kind == "c":
        return np.promote_types(dtype, floor)
    return max(np.dtype(dtype), np.dtype(floor), key=lambda kind: kind.itemsize)


def promote(jaxpr: Jaxpr) -> Jaxpr:
    """A closed jaxpr in float64, Pallas kernels included. Call it where float64 is enabled.

    Constants and random bits stay as they were traced, so it is the same function. A callback
    may read its buffers as one dtype, so it is never called. In a branch, where it is usually
    there to raise an error, it gives NaN. Anywhere else it is a `Refusal`. A loop that never
    ends gives NaN too.
    """
    return rewrite(rewrite(jaxpr, partial(_opened, False)), _widened, _wide_type)


def _opened(in_branch: bool, equation: Equation, descend: Any) -> Equation:
    """An equation without the rules and the foreign code that are tied to its dtypes."""
    if equation.primitive is p.cond_p and not in_branch:
        return rewrite(equation, partial(_opened, True))
    if (inner := body(equation)) and not has(equation, Trait.PLAIN_CALL):
        return descend(parts.as_call(equation, inner))
    is_opaque = not programs_in(equation) and (is_rule(equation) or is_sampler(equation))
    if not (is_opaque or has(equation, Trait.RAW_BUFFERS)):
        return descend(equation)
    if equation.outvars and not in_branch:
        raise Refusal(f"{equation.primitive} may misread float64, or draw other numbers in it")
    kinds = [(np.nan if is_inexact(v.aval) else 0, v.aval) for v in equation.outvars]
    return _calling(equation, lambda *_: [jnp.full(a.shape, fill, a.dtype) for fill, a in kinds])


def _widened(equation: Equation, descend: Any) -> Equation:
    wide = parts.for_float64(descend(equation))

    def on_narrow_bits(*arrays: Any) -> list[Any]:
        narrow = [a.astype(b.aval.dtype) for a, b in zip(arrays, equation.invars, strict=True)]
        return [parts.apply(equation, narrow)[0].astype(wide.outvars[0].aval.dtype)]

    if has(equation, Trait.READS_BITS):
        return _calling(wide, on_narrow_bits)
    return _calling(wide, partial(run_bounded, wide)) if is_open_ended(equation) else wide


def _calling(equation: Equation, function: Callable[..., Any]) -> Equation:
    """A call of `function` in place of an equation."""
    program, _ = fresh_jaxpr(function, *(atom.aval for atom in equation.invars))
    return parts.as_call(equation, program).replace(effects=set())


def _wide_type(item: Any) -> Any:
    if isinstance(item, np.dtype):
        return at_least(item, np.float64) if jnp.issubdtype(item, jnp.inexact) else item
    if is_ref(item):
        return item.update(inner_aval=_wide_type(item.inner_aval))
    is_type = isinstance(item, jax.ShapeDtypeStruct | jax.core.ShapedArray)
    if not ((is_type or is_array(item)) and is_inexact(item)):
        return item
    dtype = at_least(item.dtype, np.float64)
    return item.update(dtype=dtype) if is_type else item.astype(dtype)
