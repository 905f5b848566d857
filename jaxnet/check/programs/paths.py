"""A traced function in which any one path can be cut off from the gradient."""

from collections.abc import Callable, Iterator, Sequence
from itertools import count
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core

from jaxnet.check.programs.jaxprs import Equation, Jaxpr, apply, body
from jaxnet.core.trees import is_inexact


def with_cut(jaxpr: Jaxpr, cut: Any, note: Callable[[Equation], None]) -> Callable[..., list[Any]]:
    """The function, with no gradient through use number `cut` of a value that has one.

    `note` is told, for each use in turn, the equation that made the value or else that uses it.
    """

    def run(closed: Jaxpr, operands: Sequence[Any], places: Iterator[int]) -> list[Any]:
        inner: Jaxpr = getattr(closed, "jaxpr", closed)
        consts = getattr(closed, "consts", ())
        known = dict(zip([*inner.constvars, *inner.invars], [*consts, *operands], strict=True))
        makers: dict[Any, Equation] = {}

        def read(atom: Any, user: Equation | None = None) -> Any:
            if isinstance(atom, core.Literal):
                return atom.val
            if not (user and is_inexact(atom.aval)):
                return known[atom]
            note(makers.get(atom, user))
            return jnp.where(cut == next(places), jax.lax.stop_gradient(known[atom]), known[atom])

        for equation in closed.eqns:
            given = [read(atom, equation) for atom in equation.invars]
            called = body(equation)
            results = run(called, given, places) if called else apply(equation, given)
            known.update(zip(equation.outvars, results, strict=True))
            makers.update(dict.fromkeys(equation.outvars, equation))
        return [read(atom) for atom in inner.outvars]

    return lambda *operands: run(jaxpr, operands, count())
