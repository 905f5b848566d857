"""Reading and rewriting a jaxpr, through `jax.extend` alone."""

import logging
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from jaxnet.core.digest import is_jaxs

Jaxpr: TypeAlias = Any
"""A jaxpr, with or without its constants. JAX 0.10 has a class for each, and 0.12 has one."""

Equation: TypeAlias = Any

_RULES = {"custom_vjp_call": "call_jaxpr", "custom_jvp_call": "call_jaxpr", "linear_call": "callee"}
_CALLS = {
    **dict.fromkeys(("jit", "remat2", "eval_jaxpr"), "jaxpr"),
    **dict.fromkeys(("closed_call", "core_call"), "call_jaxpr"),
    **dict.fromkeys(("custom_vmap_call", "custom_partitioning"), "call"),
}
"""Primitives that merely run a program on their operands, with the parameter that holds it."""

_HIJAX_CALLS = ("RematTraced", "Scan3")
"""The same under `jax_remat3` and `jax_scan3`. Any other hijax object brings rules of its own."""

RAW_BUFFERS = ("pure_callback", "io_callback", "buffer_callback", "ffi_call")
"""Primitives that hand their operands to code which may read them as one dtype only."""


def log_cause(what: str) -> None:
    """Record the exception in hand as the reason for which a check goes on without something."""
    logging.getLogger("jaxnet").debug("the check does without %s", what, exc_info=True)


def body(equation: Equation) -> Jaxpr | None:
    """The program that a call or a rule runs on all its operands, if it is one and has one."""
    if equation.primitive.name == "call_hi_primitive" or not is_jaxs(equation.primitive):
        return _traced(equation)
    key = (_RULES | _CALLS).get(equation.primitive.name)
    return key and equation.params.get(key, equation.params.get("call_jaxpr"))


def programs_in(equation: Equation) -> list[Jaxpr]:
    """Every program that an equation holds."""
    inner = body(equation)
    return [inner] if inner else list(core.jaxprs_in_params(equation.params))


def equations(jaxpr: Jaxpr) -> Iterator[Equation]:
    """Every equation, at any depth."""
    for equation in jaxpr.eqns:
        yield equation
        for inner in programs_in(equation):
            yield from equations(inner)


def is_rule(equation: Equation) -> bool:
    """Whether its derivative is one that somebody supplied, and not one of JAX's primitives'."""
    name = equation.primitive.name
    if name == "call_hi_primitive":
        return type(equation.params["_prim"]).__name__ not in _HIJAX_CALLS
    return name in _RULES or name == "custom_linear_solve" or not is_jaxs(equation.primitive)


def rules_in(eqns: Sequence[Equation], nested: bool = True) -> list[Equation]:
    """The calls of rules among and inside `eqns`. Unless `nested`, not those inside other rules."""
    found = []
    for equation in eqns:
        found += [equation] * is_rule(equation)
        for inner in programs_in(equation) if nested or not is_rule(equation) else ():
            found += rules_in(inner.eqns, nested)
    return found


def calls_foreign_code(jaxpr: Jaxpr) -> bool:
    """Whether there is a callback, an FFI call or a kernel, which may accept only one dtype."""
    return any(e.primitive.name in (*RAW_BUFFERS, "pallas_call") for e in equations(jaxpr))


def differentiates(jaxpr: Jaxpr) -> bool:
    """Whether part of it came from `jax.grad` or the like, which uses custom rules up."""
    return any(
        "jvp(" in str(equation.source_info.name_stack)
        or (not is_rule(equation) and any(map(differentiates, programs_in(equation))))
        for equation in jaxpr.eqns
    )


def same_constants(first: Jaxpr, second: Jaxpr) -> bool:
    """Whether two traces of one function froze the same numbers, as a pure function does."""

    def constants(jaxpr: Jaxpr) -> list[Any]:
        atoms = [*jaxpr.jaxpr.outvars, *(v for e in equations(jaxpr) for v in e.invars)]
        found = [*jaxpr.consts, *(atom.val for atom in atoms if isinstance(atom, core.Literal))]
        return [jax.random.key_data(c) if _is_key(c) else c for c in found]

    ours, theirs = constants(first), constants(second)
    return len(ours) == len(theirs) and all(
        a is b or np.asarray(a).tobytes() == np.asarray(b).tobytes()
        for a, b in zip(ours, theirs, strict=True)
    )


def without_rules(jaxpr: Jaxpr, stops: bool = True) -> Callable[..., list[Any]]:
    """The function of a closed jaxpr, with each custom rule replaced by its plain function.

    Unless `stops`, every `stop_gradient` goes too.
    """

    def stripped(item: Any) -> Any:
        if type(item) is tuple:
            return tuple(map(stripped, item))
        if isinstance(item, core.Jaxpr):
            return item.replace(eqns=[stripped_equation(equation) for equation in item.eqns])
        if isinstance(item, core.ClosedJaxpr):
            return item.replace(jaxpr=stripped(item.jaxpr))
        return item

    def stripped_equation(equation: Equation) -> Equation:
        holds_rule = rules_in([equation])
        if holds_rule and (is_rule(equation) or "_prim" in equation.params) and body(equation):
            params = {"call_jaxpr": stripped(body(equation))}
            return equation.replace(primitive=core.primitives.closed_call_p, params=params)
        if equation.primitive.name == "stop_gradient" and not stops:
            return equation.replace(primitive=core.primitives.copy_p)
        if equation.primitive.name == "custom_linear_solve" or (stops and not holds_rule):
            return equation
        return equation.replace(params={k: stripped(v) for k, v in equation.params.items()})

    function: Callable[..., list[Any]] = core.jaxpr_as_fun(stripped(jaxpr))
    return function


def apply(equation: Equation, operands: Sequence[Any]) -> list[Any]:
    """An equation's results for new operands. A custom rule stays attached."""
    with equation.ctx.manager:
        params = equation.primitive.get_bind_params(equation.params)
        results = equation.primitive.bind(*operands, **params)
    return list(results) if equation.primitive.multiple_results else [results]


@lru_cache(maxsize=4096)
def _traced(equation: Equation) -> Jaxpr | None:
    """A trace of the Python code that computes a hijax object, or a primitive from outside JAX."""
    primitive, hijax = equation.primitive, equation.params.get("_prim")

    def compute(*leaves: Any) -> list[Any]:
        if hijax is None:
            return jax.tree.leaves(primitive.impl(*leaves, **equation.params))
        return jax.tree.leaves(hijax.expand(*hijax.in_tree.unflatten(leaves)))

    def binds_again(jaxpr: Jaxpr) -> bool:
        inner = (j for e in jaxpr.eqns for j in core.jaxprs_in_params(e.params))
        return any(e.primitive is primitive for e in jaxpr.eqns) or any(map(binds_again, inner))

    types = [atom.aval for atom in (*equation.invars, *equation.outvars)]
    x64 = any(str(getattr(kind, "dtype", "")).endswith(("t64", "128")) for kind in types)
    try:
        with equation.ctx.manager, jax.enable_x64(x64):
            jaxpr = jax.make_jaxpr(compute)(*types[: len(equation.invars)])
    except Exception:  # It is NumPy code, or compiled code, and its callers treat it as opaque.
        log_cause("a trace of a primitive")
        return None
    return None if hijax is None and binds_again(jaxpr) else jaxpr


def _is_key(value: Any) -> bool:
    return hasattr(value, "dtype") and bool(jnp.issubdtype(value.dtype, jax.dtypes.prng_key))
