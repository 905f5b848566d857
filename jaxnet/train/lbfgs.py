"""optax's L-BFGS and line search as one loop over a vector, and the rules for when it stops."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from jaxnet.core.autodiff import value_function
from jaxnet.core.trees import all_finite, cast_like, float_info

Cost: TypeAlias = Callable[[Array], tuple[Array, Array]]
"""A vector of parameters to the objective's value and gradient."""

REASONS = ("converged", "max_iter", "stalled", "non-finite")
CONVERGED, MAX_ITER, STALLED, NON_FINITE = range(len(REASONS))

PATIENCE = 20
"""The search ends after this many iterations that lower neither the value nor the gradient."""

ROUNDING_STEPS = 256
"""A gradient is lost in rounding if moving the parameters by so many floats changes it as much.
A line search compares rounded values, so it can end a hundred floats from the minimum."""

DIRECTIONS = optax.scale_by_lbfgs()

LINE_SEARCH = optax.scale_by_zoom_linesearch(
    max_linesearch_steps=50,  # it doubles or halves, so this spans scales from 1e-15 to 1e15
    initial_guess_strategy="one",
    stepsize_precision=0.0,
)


PROBES = 4
"""How many nearby points to try when measuring how much the gradient varies."""


class Search(NamedTuple):
    """The loop's state."""

    theta: Array
    value: Array
    grad: Array
    memory: Any  # L-BFGS's recent steps
    usual: Array  # the largest `_slopes` seen, entry by entry
    lowest: tuple[Array, Array]  # the value and the `_excess` at their latest records
    flat: Array  # how many iterations since the value last fell
    idle: Array  # how many since the value or the gradient did
    failures: Array  # how many line searches in a row found no step
    finite: Array  # whether the last line search ended on finite numbers
    iterations: Array
    evaluations: Array


def lbfgs(cost: Cost, theta: Array, max_iter: Array, tol: Any) -> tuple[Search, Array]:
    """The last state of the search from `theta`, and the index in `REASONS` of why it ended."""
    eps = float_info(theta.dtype).eps
    tol = jnp.asarray(eps**0.5 if tol is None else tol, theta.dtype)
    value, grad = cost(theta)
    # A start near the minimum says nothing of the gradient's usual size, so look around it.
    usual = _slopes(theta, jnp.fmax(abs(grad), _variation(cost, theta, grad, _sizes(theta))))
    finite, zero = all_finite((value, grad)), jnp.zeros((), jnp.int32)
    start = Search(
        theta=theta,
        value=value,
        grad=grad,
        memory=DIRECTIONS.init(theta),
        usual=usual,
        lowest=(value, jnp.full_like(value, jnp.inf)),
        flat=zero,
        idle=zero,
        failures=jnp.where(finite, zero, 2),
        finite=finite,
        iterations=zero,
        evaluations=zero + 1 + 2 * PROBES,
    )

    def stuck(search: Search) -> Array:
        return (search.failures >= 2) | (search.idle >= PATIENCE)

    def settled(search: Search) -> Array:
        still = (search.flat >= 2) | stuck(search) | ~search.grad.any()
        return still & all_finite((search.value, search.grad))

    def going(search: Search) -> Array:
        done = settled(search) & (_excess(search, tol) <= 1).all()
        return ~done & ~stuck(search) & (search.iterations < max_iter)

    def iterate(search: Search) -> Search:
        return _scored(_stepped(cost, search), tol, least_fall=tol**4 * abs(value))

    end = lax.while_loop(going, iterate, start)
    # A gradient also leaps across a kink, but there it is not small beside its usual size.
    noise = _variation(cost, end.theta, end.grad, ROUNDING_STEPS * eps * abs(end.theta))
    rounding = (abs(end.grad) <= noise) & (_slopes(end.theta, end.grad) <= tol * end.usual.max())
    converged = settled(end) & ((_excess(end, tol) <= 1) | rounding).all()
    status = jnp.select(
        [converged, ~stuck(end), end.finite], [CONVERGED, MAX_ITER, STALLED], NON_FINITE
    )
    return end, status


def _stepped(cost: Cost, search: Search) -> Search:
    """One line search. If it fails, stay put and forget the memory, which may be what misled it."""
    theta, value, grad = search.theta, search.value, search.grad
    direction, memory = DIRECTIONS.update(grad, search.memory, theta)
    # optax's first step is as short as the gradient, which a small objective makes too short.
    steepest = grad / abs(grad).max()  # its squares cannot overflow or vanish
    steepest /= jnp.linalg.norm(steepest)
    visible = 16 * float_info(value.dtype).eps * abs(value) / (grad @ steepest)  # in the value
    steepest *= jnp.maximum(_sizes(theta).max(), visible)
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


def _scored(search: Search, tol: Array, least_fall: Array) -> Search:
    """Note whether the latest step made progress. Near a minimum, the value goes as gradient²."""
    search = search._replace(usual=jnp.maximum(search.usual, _slopes(search.theta, search.grad)))
    value, excess = search.lowest
    fell = value - search.value > tol**2 * abs(value) + least_fall
    shrank = (now := _excess(search, tol).max()) < 0.9 * excess
    return search._replace(
        lowest=(jnp.where(fell, search.value, value), jnp.where(fell | shrank, now, excess)),
        flat=jnp.where(fell, 0, search.flat + 1),
        idle=jnp.where(fell | shrank, 0, search.idle + 1),
    )


def _excess(search: Search, tol: Array) -> Array:
    """Each entry of the gradient, as a multiple of the most that counts as zero."""
    limit = tol * jnp.minimum(1, search.usual / _sizes(search.theta))
    return jnp.where(search.grad == 0, 0, abs(search.grad) / limit)


def _sizes(theta: Array) -> Array:
    return jnp.maximum(abs(theta), 1)


def _slopes(theta: Array, grad: Array) -> Array:
    """How fast the value changes as each parameter changes by its own size."""
    return abs(grad) * _sizes(theta)


def _variation(cost: Cost, theta: Array, grad: Array, reach: Array) -> Array:
    """How much each entry of the gradient changes when the parameters move by up to `reach`."""

    def widest(found: Array, key: Array) -> tuple[Array, None]:
        move = reach * jax.random.uniform(key, theta.shape, theta.dtype, -1, 1)
        change = abs(cost(theta + move)[1] - grad)
        return jnp.where(jnp.isfinite(change), jnp.maximum(found, change), found), None

    return lax.scan(widest, jnp.zeros_like(grad), jax.random.split(jax.random.key(0), PROBES))[0]
