"""Everything that reads or rewrites a jaxpr. It uses `jax.extend` and nothing private."""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core, source_info_util

from jaxnet.core.trees import is_inexact

Jaxpr: TypeAlias = Any
"""A jaxpr, with or without its constants. JAX 0.10 has a class for each, and 0.12 has one."""

Equation: TypeAlias = Any

_RULES = ("custom_vjp_call", "custom_jvp_call")
_CALLS = ("jit", "closed_call", "core_call", "eval_jaxpr", "remat2", *_RULES)
_DECORATORS = (os.path.join("_src", "custom_derivatives.py"), os.path.join("equinox", "_ad.py"))
_FOREIGN = ("pure_callback", "io_callback", "buffer_callback", "ffi_call", "pallas_call")


def equations(jaxpr: Jaxpr) -> Iterator[Equation]:
    """Every equation, at any depth."""
    for equation in jaxpr.eqns:
        yield equation
        for inner in core.jaxprs_in_params(equation.params):
            yield from equations(inner)


def calls_foreign_code(jaxpr: Jaxpr) -> bool:
    """Whether there is a callback, an FFI call or a kernel, which may accept only one dtype."""
    return any(equation.primitive.name in _FOREIGN for equation in equations(jaxpr))


def differentiates(jaxpr: Jaxpr) -> bool:
    """Whether part of it came from `jax.grad` or the like, which uses custom rules up."""
    return any(
        "jvp(" in str(equation.source_info.name_stack)
        or (
            not is_rule(equation)
            and any(map(differentiates, core.jaxprs_in_params(equation.params)))
        )
        for equation in jaxpr.eqns
    )


def narrowed_dtypes(jaxpr: Jaxpr) -> Iterator[Any]:
    """The dtypes to which floats are rounded on the way."""
    for equation in equations(jaxpr):
        if equation.primitive.name == "convert_element_type":
            before, after = equation.invars[0].aval, equation.outvars[0].aval
            floats = is_inexact(before) and is_inexact(after) and not before.weak_type
            if floats and after.dtype.itemsize < before.dtype.itemsize:
                yield after.dtype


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
        if is_rule(equation):
            params = {"call_jaxpr": stripped(equation.params["call_jaxpr"])}
            return equation.replace(primitive=core.primitives.closed_call_p, params=params)
        if equation.primitive.name == "stop_gradient" and not stops:
            return equation.replace(primitive=core.primitives.copy_p)
        if stops and not rules_in([equation]):
            return equation
        return equation.replace(params={k: stripped(v) for k, v in equation.params.items()})

    function: Callable[..., list[Any]] = core.jaxpr_as_fun(stripped(jaxpr))
    return function


def is_rule(equation: Equation) -> bool:
    """Whether this is a call of a `custom_vjp` or `custom_jvp` function."""
    return equation.primitive.name in _RULES


def rules_in(eqns: Sequence[Equation]) -> list[Equation]:
    """The calls of custom rules among and inside `eqns`."""
    found = []
    for equation in eqns:
        found += [equation] * is_rule(equation)
        for inner in core.jaxprs_in_params(equation.params):
            found += rules_in(inner.eqns)
    return found


def rule_source(equation: Equation) -> str:
    """A rule's function, as `name at file:line`. If a decorator hides it, where it is called."""
    source = str(equation.params["call_jaxpr"].jaxpr.debug_info.func_src_info)
    name, _, place = source.partition(" at ")
    if place.rpartition(":")[0].endswith(_DECORATORS):
        call = re.match(r".*?:[\d:]+", source_info_util.summarize(equation.source_info))
        return f"{name} at {call[0]}" if call else source
    return source


def rule_operands(equation: Equation) -> dict[int, str]:
    """The names of the operands for which a rule gives a gradient, by position."""
    names = equation.params["call_jaxpr"].jaxpr.debug_info.arg_names or ()
    closed_over = equation.params["num_consts"]
    own = range(closed_over, len(equation.invars))
    names = names[len(names) - len(own) :] if len(names) >= len(own) else [""] * len(own)
    return {
        position: name or f"operand {position - closed_over}"
        for position, name in zip(own, names, strict=True)
        if is_inexact(equation.invars[position].aval)
    }


def operand_types(equation: Equation) -> list[Any]:
    """The shape and dtype of each operand."""
    return [atom.aval for atom in equation.invars]


def apply(equation: Equation, operands: Sequence[Any]) -> list[Any]:
    """An equation's results for new operands. A custom rule stays attached."""
    with equation.ctx.manager:
        params = equation.primitive.get_bind_params(equation.params)
        results = equation.primitive.bind(*operands, **params)
    return list(results) if equation.primitive.multiple_results else [results]


class Value(NamedTuple):
    """An array met while running a jaxpr, and whether a gradient could flow back through it."""

    array: Any
    live: bool


Watcher: TypeAlias = Callable[[Equation, list[Value]], None]


def watch(jaxpr: Jaxpr, operands: Sequence[Value], see: Watcher) -> list[Value]:
    """Run a jaxpr step by step, and show `see` the operands of every custom rule it reaches."""
    inner: Jaxpr = getattr(jaxpr, "jaxpr", jaxpr)
    consts = getattr(jaxpr, "consts", None) or ()
    given = [*(Value(const, False) for const in consts), *operands]
    known = dict(zip([*inner.constvars, *inner.invars], given, strict=True))

    def read(atom: Any) -> Value:
        return Value(atom.val, False) if isinstance(atom, core.Literal) else known[atom]

    for equation in inner.eqns:
        results = _watch_equation(equation, [read(atom) for atom in equation.invars], see)
        known.update(zip(equation.outvars, results, strict=True))
    return [read(atom) for atom in inner.outvars]


def _watch_equation(equation: Equation, operands: list[Value], see: Watcher) -> list[Value]:
    name, params = equation.primitive.name, equation.params
    if is_rule(equation):
        see(equation, operands)
    if rules_in([equation]):
        if name in _CALLS:
            return watch(params.get("call_jaxpr") or params["jaxpr"], operands, see)
        if name == "cond" and params.get("branches_platforms") is None:
            return watch(params["branches"][int(operands[0].array)], operands[1:], see)
        if name == "while":
            return _watch_while(params, operands, see)
        if name == "scan" and params["length"]:
            return _watch_scan(equation, operands, see)
    live = name != "stop_gradient" and any(value.live for value in operands)
    results = apply(equation, [value.array for value in operands])
    return [Value(result, live and is_inexact(result)) for result in results]


def _watch_while(params: dict[str, Any], operands: list[Value], see: Watcher) -> list[Value]:
    middle, end = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
    carry = operands[end:]
    while np.any(going := watch(params["cond_jaxpr"], operands[:middle] + carry, see)[0].array):
        new = watch(params["body_jaxpr"], operands[middle:end] + carry, see)
        if np.ndim(going):  # under vmap, each member of the batch stops in its own time
            for i, (value, old) in enumerate(zip(new, carry, strict=True)):
                mask = jnp.expand_dims(going, range(going.ndim, value.array.ndim))
                new[i] = Value(jnp.where(mask, value.array, old.array), value.live)
        carry = new
    return carry


def _watch_scan(equation: Equation, operands: list[Value], see: Watcher) -> list[Value]:
    body = equation.params["jaxpr"]

    def unstacked(outer: Sequence[Any], inner: Sequence[Any]) -> int:
        return sum(a.aval.ndim == b.ndim for a, b in zip(outer, inner, strict=True))

    carried = unstacked(equation.outvars, body.out_avals)
    fixed = unstacked(equation.invars, body.in_avals) - carried
    carry, scanned = operands[fixed : fixed + carried], operands[fixed + carried :]
    order = slice(None, None, -1 if equation.params["reverse"] else 1)
    rows = []
    for i in range(equation.params["length"])[order]:
        row = [Value(jnp.asarray(value.array)[i], value.live) for value in scanned]
        results = watch(body, operands[:fixed] + carry + row, see)
        carry = results[:carried]
        rows.append(results[carried:])
    return carry + [
        Value(jnp.array([value.array for value in column]), any(value.live for value in column))
        for column in zip(*rows[order], strict=True)
    ]


def _is_key(value: Any) -> bool:
    return hasattr(value, "dtype") and bool(jnp.issubdtype(value.dtype, jax.dtypes.prng_key))
