"""When to stop.

optax leaves that to its caller, and its examples stop at a fixed norm of the gradient. By that
rule, a loss multiplied by 1e-10 has converged at once, and one multiplied by 1e10 never does.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxnet.core.trees import all_finite, float_info
from jaxnet.train.lbfgs.search import Cost, Search, sizes, started, stepped

REASONS = ("converged", "max_iter", "stalled", "non-finite")
CONVERGED, MAX_ITER, STALLED, NON_FINITE = range(len(REASONS))

PATIENCE = 20
"""The search ends after this many iterations that lower neither the value nor the gradient."""

ROUNDING_STEPS = 256
"""A gradient is lost in rounding if moving the parameters by so many floats changes it as much.
A line search compares rounded values, so it can end a hundred floats from the minimum."""

PROBES = 4
"""How many nearby points to try when measuring how much the gradient varies."""


class Records(NamedTuple):
    """What the search has seen so far."""

    usual: Array  # the largest `_slopes`, entry by entry
    value: Array  # the value at its latest record
    excess: Array  # the largest `_excess` at the latest record of either
    flat: Array  # how many iterations since the value last fell
    idle: Array  # how many since the value or the gradient did


def lbfgs(cost: Cost, theta: Array, max_iter: Array, tol: Any) -> tuple[Search, Array]:
    """The last state of the search from `theta`, and the index in `REASONS` of why it ended."""
    eps = float_info(theta.dtype).eps
    tol = jnp.asarray(eps**0.5 if tol is None else tol, theta.dtype)
    start, zero = started(cost, theta), jnp.zeros((), jnp.int32)
    # A start near the minimum says nothing of the gradient's usual size, so look around it.
    around = jnp.fmax(abs(start.grad), _variation(cost, start, sizes(theta)))
    seen = Records(
        _slopes(theta, around), start.value, jnp.full_like(start.value, jnp.inf), zero, zero
    )

    def stuck(search: Search, seen: Records) -> Array:
        return (
            (search.failures >= 2)
            | (seen.idle >= PATIENCE)
            | ~all_finite((search.value, search.grad))
        )

    def settled(search: Search, seen: Records) -> Array:
        still = (seen.flat >= 2) | stuck(search, seen) | ~search.grad.any()
        return still & all_finite((search.value, search.grad))

    def going(both: tuple[Search, Records]) -> Array:
        done = settled(*both) & (_excess(*both, tol) <= 1).all()
        return ~done & ~stuck(*both) & (both[0].iterations < max_iter)

    def iterate(both: tuple[Search, Records]) -> tuple[Search, Records]:
        search = stepped(cost, both[0])
        return search, _scored(search, both[1], tol, least_fall=tol**4 * abs(start.value))

    end, seen = lax.while_loop(going, iterate, (start, seen))
    # A gradient also leaps across a kink, but there it is not small beside its usual size.
    noise = _variation(cost, end, ROUNDING_STEPS * eps * abs(end.theta))
    rounding = (abs(end.grad) <= noise) & (_slopes(end.theta, end.grad) <= tol * seen.usual.max())
    converged = settled(end, seen) & ((_excess(end, seen, tol) <= 1) | rounding).all()
    status = jnp.select(
        [converged, ~stuck(end, seen), end.finite], [CONVERGED, MAX_ITER, STALLED], NON_FINITE
    )
    return end._replace(evaluations=end.evaluations + 2 * PROBES), status


def _scored(search: Search, seen: Records, tol: Array, least_fall: Array) -> Records:
    """Note whether the latest step made progress. Near a minimum, the value goes as gradient²."""
    seen = seen._replace(usual=jnp.maximum(seen.usual, _slopes(search.theta, search.grad)))
    fell = seen.value - search.value > tol**2 * abs(seen.value) + least_fall
    shrank = (excess := _excess(search, seen, tol).max()) < 0.9 * seen.excess
    return seen._replace(
        value=jnp.where(fell, search.value, seen.value),
        excess=jnp.where(fell | shrank, excess, seen.excess),
        flat=jnp.where(fell, 0, seen.flat + 1),
        idle=jnp.where(fell | shrank, 0, seen.idle + 1),
    )


def _excess(search: Search, seen: Records, tol: Array) -> Array:
    """Each entry of the gradient, as a multiple of the most that counts as zero."""
    limit = tol * jnp.minimum(1, seen.usual / sizes(search.theta))
    return jnp.where(search.grad == 0, 0, abs(search.grad) / limit)


def _slopes(theta: Array, grad: Array) -> Array:
    """How fast the value changes as each parameter changes by its own size."""
    return abs(grad) * sizes(theta)


def _variation(cost: Cost, search: Search, reach: Array) -> Array:
    """How much each entry of the gradient changes when the parameters move by up to `reach`."""
    theta, grad = search.theta, search.grad

    def widest(found: Array, key: Array) -> tuple[Array, None]:
        move = reach * jax.random.uniform(key, theta.shape, theta.dtype, -1, 1)
        change = abs(cost(theta + move)[1] - grad)
        return jnp.where(jnp.isfinite(change), jnp.maximum(found, change), found), None

    return lax.scan(widest, jnp.zeros_like(grad), jax.random.split(jax.random.key(0), PROBES))[0]
