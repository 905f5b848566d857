"""Loops that run until a test is met, as solvers do."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import jaxpr_as_fun

from jaxnet.check.programs.jaxprs import Equation, Jaxpr, equations, programs_in
from jaxnet.core.trees import is_inexact

MOST_ITERATIONS = 20_000
"""After this many, a loop is taken to have met a point at which it never ends."""


def iterates(jaxpr: Jaxpr | None) -> bool:
    """Whether a program has such a loop, at any depth."""
    return jaxpr is not None and any(map(is_open_ended, equations(jaxpr)))


def iterates_on(jaxpr: Jaxpr | None, count: int) -> bool:
    """Whether such a loop depends on the last `count` inputs, as an adjoint solve does."""
    if jaxpr is None:
        return False
    reached = set(map(id, jaxpr.jaxpr.invars[-count:]))
    for equation in jaxpr.eqns:
        if reached.intersection(map(id, equation.invars)):
            if is_open_ended(equation) or any(map(iterates, programs_in(equation))):
                return True
            reached.update(map(id, equation.outvars))
    return False


def is_open_ended(loop: Equation) -> bool:
    """Whether this is a loop whose test depends on floats that it carries, and not on counters."""
    if loop.primitive.name != "while":
        return False
    test, body = loop.params["cond_jaxpr"].jaxpr, loop.params["body_jaxpr"].jaxpr

    def sources(jaxpr: Jaxpr, results: list[Any]) -> set[int]:
        needed = set(map(id, results))
        for equation in reversed(jaxpr.eqns):
            if needed.intersection(map(id, equation.outvars)):
                needed.update(map(id, equation.invars))
        carried = jaxpr.invars[len(jaxpr.invars) - len(body.outvars) :]
        return {place for place, variable in enumerate(carried) if id(variable) in needed}

    places = sources(test, test.outvars)
    while more := sources(body, [body.outvars[place] for place in places]) - places:
        places |= more
    return any(is_inexact(body.outvars[place].aval) for place in places)


def run_bounded(loop: Equation, *operands: Any) -> list[Any]:
    """A loop's results, or NaN if it does not end. A probe may leave where a solver converges."""
    test, body = loop.params["cond_jaxpr"], loop.params["body_jaxpr"]
    start = jnp.zeros(test.out_avals[0].shape, jnp.int32)  # under vmap, one count for each member

    def counted_test(*values: Any) -> Any:
        return jaxpr_as_fun(test)(*values[:-1])[0] & (values[-1] < MOST_ITERATIONS)

    def counted_body(*values: Any) -> list[Any]:
        return [*jaxpr_as_fun(body)(*values[:-1]), values[-1] + 1]

    params = loop.params | {
        "cond_jaxpr": jax.make_jaxpr(counted_test)(*test.in_avals, start),
        "body_jaxpr": jax.make_jaxpr(counted_body)(*body.in_avals, start),
    }
    *results, count = loop.primitive.bind(*operands, start, **params)
    ended = count.max() < MOST_ITERATIONS
    return [
        jnp.where(ended, result, jnp.nan) if is_inexact(result) else result for result in results
    ]
