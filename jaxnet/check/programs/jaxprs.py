"""What a check asks of a program: where its rules are, where it rounds, and what it draws."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jax.extend.core import primitives as p

from jaxnet.check.attempts import Refusal, scope
from jaxnet.check.programs.running import fresh_jaxpr
from jaxnet.core.programs import parts, walk
from jaxnet.core.programs.digest import array_digest
from jaxnet.core.programs.primitives import Equation, Jaxpr, Trait, has, hijax_of, programs_of
from jaxnet.core.trees import float_info, is_inexact

_SIMPLE = 2**3
"""A constant with no more significant bits than this is taken to be exact."""


def body(equation: Equation) -> Jaxpr | None:
    """The program that a call or a rule runs on all its operands, if it is one and has one."""
    if not has(equation, Trait.PYTHON):
        return parts.called(equation)
    if equation not in (traces := scope().programs):
        traces[equation] = _traced_python(equation)
    return traces[equation]


def programs_in(equation: Equation) -> list[Jaxpr]:
    """Every program that an equation holds."""
    return [inner] if (inner := body(equation)) else programs_of(equation)


def equations(jaxpr: Jaxpr) -> Iterator[Equation]:
    """Every equation at any depth, also in the Python code of a primitive from outside JAX."""
    return walk.equations(jaxpr, programs_in)


def holds(jaxpr: Jaxpr, traits: Trait) -> bool:
    """Whether any equation has any of these traits."""
    return any(has(equation, traits) for equation in equations(jaxpr))


def is_rule(equation: Equation) -> bool:
    """Whether its derivative is one that somebody supplied, and not one of JAX's primitives'."""
    return has(equation, Trait.RULE)


def rules_in(eqns: Sequence[Equation], nested: bool = True) -> list[Equation]:
    """The calls of rules among and inside `eqns`. Unless `nested`, not those inside other rules."""
    found = []
    for equation in eqns:
        found += [equation] * is_rule(equation)
        for inner in programs_in(equation) if nested or not is_rule(equation) else ():
            found += rules_in(inner.eqns, nested)
    return found


def has_state(jaxpr: Jaxpr) -> bool:
    """Whether it calls foreign code, which may remember earlier calls."""
    return holds(jaxpr, Trait.RAW_BUFFERS)


def sees_zeros(jaxpr: Jaxpr) -> bool:
    """Whether a rule in it may be told that a tangent or a cotangent is zero, in place of one."""
    rules = rules_in(jaxpr.eqns)
    return any(parts.takes_symbolic_zeros(rule) or has(rule, Trait.PYTHON) for rule in rules)


def differentiates(jaxpr: Jaxpr) -> bool:
    """Whether part of it came from `jax.grad` or the like, which uses custom rules up."""
    outside_rules = walk.equations(jaxpr, lambda e: [] if is_rule(e) else programs_in(e))
    return any(map(parts.is_derivative, outside_rules))


def same_constants(first: Jaxpr, second: Jaxpr) -> bool:
    """Whether two traces of one function froze the same numbers, as a pure function does."""
    ours, theirs = (list(walk.constants(jaxpr, programs_in)) for jaxpr in (first, second))
    return len(ours) == len(theirs) and all(
        a is b or array_digest(a) == array_digest(b) for a, b in zip(ours, theirs, strict=True)
    )


def without_rules(jaxpr: Jaxpr, stops: bool = True) -> Jaxpr:
    """A jaxpr with each custom rule replaced by its plain function.

    Unless `stops`, every `stop_gradient` goes too.
    """

    def stripped(equation: Equation, descend: Any) -> Equation:
        holds_rule = rules_in([equation])
        if holds_rule and has(equation, Trait.RULE | Trait.PYTHON) and (inner := body(equation)):
            return descend(parts.as_call(equation, inner))
        if equation.primitive is p.stop_gradient_p and not stops:
            return equation.replace(primitive=p.copy_p)
        is_kept = equation.primitive is p.linear_solve_p or (stops and not holds_rule)
        return equation if is_kept else descend(equation)

    return walk.rewrite(jaxpr, stripped)


def rounded_to(jaxpr: Jaxpr) -> Iterator[Any]:
    """The dtypes to which floats are rounded on the way."""
    for equation in equations(jaxpr):
        if equation.primitive is p.convert_element_type_p:
            before, after = equation.invars[0].aval, equation.outvars[0].aval
            floats = is_inexact(before) and is_inexact(after) and not before.weak_type
            if floats and after.dtype.itemsize < before.dtype.itemsize:
                yield after.dtype
        elif (bits := parts.mantissa_bits(equation)) is not None:
            dtypes = map(np.dtype, (np.float64, np.float32, np.float16, jnp.bfloat16))
            yield min(dtypes, key=lambda dtype: abs(float_info(dtype).nmant - bits))


def rounds_to_integers(jaxpr: Jaxpr) -> bool:
    """Whether it takes a floor, a remainder or the like, or casts floats to integers."""
    casts = (e for e in equations(jaxpr) if e.primitive is p.convert_element_type_p)
    kinds = (e.invars[0].aval.dtype.kind + e.outvars[0].aval.dtype.kind for e in casts)
    return holds(jaxpr, Trait.ROUNDS) or any(kind in ("fi", "fu") for kind in kinds)


def constants_eps(jaxpr: Jaxpr) -> float:
    """The precision of the coarsest constant that may have been rounded, as 0.1 is and 3 is not."""
    atoms = (atom for equation in equations(jaxpr) for atom in equation.invars)
    floats: list[Any] = [a for a in atoms if isinstance(a, core.Literal) and is_inexact(a.aval)]
    rounded = (
        a for a in floats if np.any(np.frexp(np.abs(np.complex128(a.val)))[0] * _SIMPLE % 1 > 0)
    )
    return max((float(float_info(atom.aval.dtype).eps) for atom in rounded), default=0)


def is_sampler(equation: Equation) -> bool:
    """Whether a primitive or a loop takes both a key and floats, as rejection sampling does."""
    kinds = [atom.aval for atom in equation.invars if hasattr(atom.aval, "dtype")]
    keyed = any(jnp.issubdtype(kind.dtype, jax.dtypes.prng_key) for kind in kinds)
    rejects = equation.primitive is p.while_p or not programs_in(equation)
    return keyed and rejects and any(map(is_inexact, kinds))


def _traced_python(equation: Equation) -> Jaxpr | None:
    """None for NumPy code or compiled code, and for code that only binds its primitive again."""
    compute = parts.python_of(equation)
    types = [atom.aval for atom in (*equation.invars, *equation.outvars)]
    x64 = any(str(getattr(kind, "dtype", "")).endswith(("t64", "128")) for kind in types)
    with suppress(Refusal), equation.ctx.manager, jax.enable_x64(x64):
        operands = types[: len(equation.invars)]
        jaxpr, _ = fresh_jaxpr(lambda *leaves: jax.tree.leaves(compute(*leaves)), *operands)
        binds_again = any(e.primitive is equation.primitive for e in walk.equations(jaxpr))
        return None if binds_again and not hijax_of(equation) else jaxpr
    return None
