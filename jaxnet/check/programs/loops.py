"""Loops that run until a test is met, as solvers do."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import jaxpr_as_fun
from jax.extend.core import primitives as p

from jaxnet.check.programs.jaxprs import equations, programs_in
from jaxnet.core.programs.parts import bind_while, while_of
from jaxnet.core.programs.primitives import Equation, Jaxpr
from jaxnet.core.programs.walk import dependence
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
    last = range(len(jaxpr.in_avals))[-count:]
    return any(
        is_open_ended(equation) or any(map(iterates, programs_in(equation)))
        for equation, sources in dependence(jaxpr).operands.items()
        if not all(places.isdisjoint(last) for places in sources)
    )


def is_open_ended(loop: Equation) -> bool:
    """Whether this is a loop whose test depends on floats that it carries, and not on counters."""
    if loop.primitive is not p.while_p:
        return False
    test, body = while_of(loop)[:2]

    def carried_sources(jaxpr: Jaxpr) -> list[set[int]]:
        first = len(jaxpr.in_avals) - len(body.out_avals)
        return [{i - first for i in places if i >= first} for places in dependence(jaxpr).results]

    (places,), feeding = carried_sources(test), carried_sources(body)
    while more := set().union(*(feeding[place] for place in places)) - places:
        places |= more
    return any(is_inexact(body.out_avals[place]) for place in places)


def run_bounded(loop: Equation, *operands: Any) -> list[Any]:
    """A loop's results, or NaN if it does not end. A probe may leave where a solver converges."""
    test, body = while_of(loop)[:2]
    start = jnp.zeros(test.out_avals[0].shape, jnp.int32)  # under vmap, one count for each member

    def counted_test(*values: Any) -> Any:
        return jaxpr_as_fun(test)(*values[:-1])[0] & (values[-1] < MOST_ITERATIONS)

    def counted_body(*values: Any) -> list[Any]:
        return [*jaxpr_as_fun(body)(*values[:-1]), values[-1] + 1]

    counted = (
        jax.make_jaxpr(counted_test)(*test.in_avals, start),
        jax.make_jaxpr(counted_body)(*body.in_avals, start),
    )
    *results, count = bind_while(loop, *counted, [*operands, start])
    ended = count.max() < MOST_ITERATIONS
    return [
        jnp.where(ended, result, jnp.nan) if is_inexact(result) else result for result in results
    ]
