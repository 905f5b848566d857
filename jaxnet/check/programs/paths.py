"""A traced function in which any one path can be cut off from the gradient."""

from collections.abc import Callable, Sequence
from itertools import count
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxnet.check.programs.jaxprs import body
from jaxnet.core.programs.parts import apply
from jaxnet.core.programs.primitives import Equation, Jaxpr
from jaxnet.core.programs.walk import interpret
from jaxnet.core.trees import is_inexact


class _Value(NamedTuple):
    array: Any
    maker: Equation | None = None
    is_constant: bool = False


def with_cut(
    jaxpr: Jaxpr, operands: Sequence[Any], cut: Any, note: Callable[[Equation], None]
) -> list[Any]:
    """The results, with no gradient through use number `cut` of a value that has one.

    `note` is told, for each use in turn, the equation that made the value or else that uses it.
    """
    uses = count()

    def used(value: _Value, user: Equation) -> Any:
        if value.is_constant or not is_inexact(value.array):
            return value.array
        note(value.maker or user)
        return jnp.where(cut == next(uses), jax.lax.stop_gradient(value.array), value.array)

    def run(equation: Equation, values: list[_Value]) -> list[_Value]:
        arrays, inner = [used(value, equation) for value in values], body(equation)
        results = call(inner, arrays) if inner else apply(equation, arrays)
        return [_Value(array, equation) for array in results]

    def call(program: Jaxpr, arrays: Sequence[Any]) -> list[Any]:
        values = [_Value(array) for array in arrays]
        results = interpret(program, values, run, lambda array, _: _Value(array, is_constant=True))
        return [value.array for value in results]

    return call(jaxpr, operands)
