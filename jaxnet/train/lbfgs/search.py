"""How to step: optax's L-BFGS direction and line search, on one vector."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import jax.numpy as jnp
import optax
from jax import Array

from jaxnet.core.autodiff import value_function
from jaxnet.core.trees import all_finite, cast_like, float_info

Cost: TypeAlias = Callable[[Array], tuple[Array, Array]]
"""A vector of parameters to the objective's value and gradient."""

DIRECTIONS = optax.scale_by_lbfgs()

LINE_SEARCH = optax.scale_by_zoom_linesearch(
    max_linesearch_steps=50,  # it doubles or halves, so this spans scales from 1e-15 to 1e15
    initial_guess_strategy="one",
    stepsize_precision=0.0,
)


VISIBLE_FLOATS = 16
"""A first step must change the value by so many floats, or the line search could not see it."""


class Search(NamedTuple):
    """Where the search stands."""

    theta: Array
    value: Array
    grad: Array
    memory: Any  # L-BFGS's recent steps
    failures: Array  # how many line searches in a row found no step
    finite: Array  # whether the last line search ended on finite numbers
    iterations: Array
    evaluations: Array


def started(cost: Cost, theta: Array) -> Search:
    """The search before any step."""
    value, grad = cost(theta)
    zero = jnp.zeros((), jnp.int32)
    finite = all_finite((value, grad))
    return Search(theta, value, grad, DIRECTIONS.init(theta), zero, finite, zero, zero + 1)


def stepped(cost: Cost, search: Search) -> Search:
    """One line search. If it fails, stay put and forget the memory, which may be what misled it."""
    theta, value, grad = search.theta, search.value, search.grad
    direction, memory = DIRECTIONS.update(grad, search.memory, theta)
    # optax's first step is as short as the gradient, which a small objective makes too short.
    steepest = grad / abs(grad).max()  # its squares cannot overflow or vanish
    steepest /= jnp.linalg.norm(steepest)
    visible = VISIBLE_FLOATS * float_info(value.dtype).eps * abs(value) / (grad @ steepest)
    steepest *= jnp.maximum(sizes(theta).max(), visible)
    direction = jnp.where(search.memory.count == 0, steepest, direction)
    step, line = LINE_SEARCH.update(
        -direction,
        LINE_SEARCH.init(theta),
        theta,
        value=value,
        grad=grad,
        value_fn=value_function(cost),
    )
    finite = all_finite((theta + step, line.value, line.grad))
    # Near a minimum the values tie in rounding, and the line search goes by the slope instead.
    accepted = (line.info.decrease_error <= 0) & (line.info.curvature_error <= 0)
    good = finite & (accepted | (line.value < value))
    theta, value, grad, memory = optax.tree.where(
        good,
        (theta + step, line.value, line.grad, cast_like(memory, search.memory)),
        (theta, value, grad, DIRECTIONS.init(theta)),
    )
    return search._replace(
        theta=theta,
        value=value,
        grad=grad,
        memory=memory,
        failures=jnp.where(good, 0, search.failures + 1),
        finite=finite & jnp.isfinite(line.info.decrease_error),
        iterations=search.iterations + 1,
        evaluations=search.evaluations + line.info.num_linesearch_steps.astype(jnp.int32),
    )


def sizes(theta: Array) -> Array:
    """The scale on which each parameter moves."""
    return jnp.maximum(abs(theta), 1)
