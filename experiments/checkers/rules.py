"""Backward rules in pairs: the right one, and the same with one mistake.

Most points are ones where finite differences are hard to get right, so that a checker earns
nothing by rejecting everything.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

Rng = np.random.Generator
Parts = tuple[Callable[..., Any], Callable[..., tuple[Any, ...]], tuple[Any, ...]]


@dataclass(frozen=True)
class Pair:
    """`parts(rng, bug)` gives the function, its backward rule and the point."""

    parts: Callable[[Rng, bool], Parts]
    faulty: tuple[int, ...]  # the arguments whose gradient the mistake spoils

    @property
    def name(self) -> str:
        return self.parts.__name__

    def build(self, bug: bool, dtype: Any, seed: int = 0) -> tuple[Any, tuple[Array, ...]]:
        """A `custom_vjp` function and its arguments."""
        forward, backward, point = self.parts(np.random.default_rng(seed), bug)
        f = jax.custom_vjp(lambda *args: forward(*args))
        f.defvjp(lambda *args: (forward(*args), args), lambda args, g: backward(g, *args))
        return f, tuple(jnp.asarray(np.float32(a), dtype) for a in point)


def opaque(f: Any, args: tuple[Array, ...]) -> Any:
    """`f` and its rule behind callbacks, which allow no autodiff, no `vmap` and one dtype.

    A callback may run in another thread, so float64 must be on for the whole process.
    """

    def hidden(function: Callable[..., Any], *example: Any) -> Callable[..., Any]:
        result = jax.eval_shape(function, *example)
        return partial(jax.pure_callback, jax.jit(function), result)

    forward = hidden(f, *args)
    backward = hidden(lambda args, g: jax.vjp(f, *args)[1](g), args, jax.eval_shape(f, *args))
    wrapped = jax.custom_vjp(lambda *args: forward(*args))
    wrapped.defvjp(lambda *args: (forward(*args), args), backward)
    return wrapped


PAIRS: list[Pair] = []


def pair(*faulty: int) -> Callable[[Callable[[Rng, bool], Parts]], None]:
    return lambda parts: PAIRS.append(Pair(parts, faulty))


def elementwise(value: Callable[[Array], Array], slope: Callable[[Array], Any], x: Any) -> Parts:
    return value, lambda g, x: (g * slope(x),), (x,)


@pair(1)
def gate_forgets_product(r: Rng, bug: bool) -> Parts:
    def backward(g: Array, a: Array, b: Array) -> tuple[Array, Array]:
        s = jax.nn.sigmoid(b)
        return g * s, g * s * (1 - s) * (1 if bug else a)

    return lambda a, b: a * jax.nn.sigmoid(b), backward, tuple(r.normal(size=(2, 5, 7)))


@pair(0)
def batch_norm_forgets_variance_path(r: Rng, bug: bool) -> Parts:
    def backward(g: Array, x: Array) -> tuple[Array]:
        y = (x - x.mean(0)) / x.std(0)
        return ((g - g.mean(0) - (not bug) * y * (g * y).mean(0)) / x.std(0),)

    return lambda x: (x - x.mean(0)) / x.std(0), backward, (300 + r.normal(size=(64, 3)),)


@pair(0)
def cosine_eps_only_in_forward(r: Rng, bug: bool) -> Parts:
    def backward(g: Array, x: Array) -> tuple[Array]:
        square = (x * x).sum(-1, keepdims=True) + (0 if bug else 1e-6)
        return ((g - x * (g * x).sum(-1, keepdims=True) / square) / jnp.sqrt(square),)

    def forward(x: Array) -> Array:
        return x / jnp.sqrt((x * x).sum(-1, keepdims=True) + 1e-6)

    return forward, backward, (0.003 * r.normal(size=(3, 8)),)


@pair(1)
def rotation_sign(r: Rng, bug: bool) -> Parts:
    def turn(x: Array, angle: Array) -> Array:
        c, s = jnp.cos(angle), jnp.sin(angle)
        return jnp.stack([c * x[0] - s * x[1], s * x[0] + c * x[1]])

    def backward(g: Array, x: Array, angle: Array) -> tuple[Array, Array]:
        y = turn(x, angle)
        return turn(g, -angle), (g[1] * y[0] - g[0] * y[1]) * (-1 if bug else 1)

    return turn, backward, (r.normal(size=(2, 9)), r.uniform(1e3, 2e3, 9))


@pair(0)
def inverse_not_transposed(r: Rng, bug: bool) -> Parts:
    def inverse(a: Array) -> Array:
        return jnp.array([[a[1, 1], -a[0, 1]], [-a[1, 0], a[0, 0]]]) / (
            a[0, 0] * a[1, 1] - a[0, 1] * a[1, 0]
        )

    def backward(g: Array, a: Array) -> tuple[Array]:
        b = inverse(a) if bug else inverse(a).T
        return (-b @ g @ b,)

    return inverse, backward, (1e-4 * (r.normal(size=(2, 2)) + 3 * np.eye(2)),)


@pair(1)
def scale_averaged_over_batch(r: Rng, bug: bool) -> Parts:
    def backward(g: Array, x: Array, gain: Array) -> tuple[Array, Array]:
        return g * gain, (g * x).sum(0) / (len(x) if bug else 1)

    return jnp.multiply, backward, (r.normal(size=(12, 5)), r.normal(size=5))


@pair(0)
def tiles_skip_last_columns(r: Rng, bug: bool) -> Parts:
    covered = np.arange(70) < (64 if bug else 70)
    return elementwise(jnp.arctan, lambda x: covered / (1 + x * x), r.normal(size=(40, 70)))


@pair(0)
def one_entry_in_fifty_thousand(r: Rng, bug: bool) -> Parts:
    return elementwise(
        jnp.sinh, lambda x: jnp.cosh(x).at[31_415].multiply(1 + bug), r.uniform(-1, 1, 50_000)
    )


@pair(0)
def gather_overwrites(r: Rng, bug: bool) -> Parts:
    rows = np.array([4, 0, 4, 9, 2, 4])

    def backward(g: Array, x: Array) -> tuple[Array]:
        slot = jnp.zeros_like(x).at[rows]
        return (slot.set(g) if bug else slot.add(g),)

    return lambda x: x[rows], backward, (r.normal(size=(10, 3)),)


@pair(0, 1)
def maximum_pays_both(r: Rng, bug: bool) -> Parts:
    def backward(g: Array, a: Array, b: Array) -> tuple[Array, Array]:
        return g * (a >= b), g * (b >= a if bug else b > a)

    a, b = r.normal(size=(2, 10))
    b[::3] = a[::3]
    return jnp.maximum, backward, (a, b)


@pair(0)
def pool_of_zeros_pays_all(r: Rng, bug: bool) -> Parts:
    weights = np.array([1, -2, 0.5, -1, 3, 1], np.float32)

    def backward(g: Array, x: Array) -> tuple[Array]:
        paid = x == x.max(1, keepdims=True) if bug else jnp.arange(9) == x.argmax(1)[:, None]
        return ((g * weights[:, None] * paid).astype(x.dtype),)

    x = np.maximum(r.normal(size=(6, 9)), 0)
    x[1::2] = 0
    return lambda x: (x.max(1) * weights).sum(), backward, (x,)


@pair(0)
def min_pays_no_tie(r: Rng, bug: bool) -> Parts:
    def backward(g: Array, x: Array) -> tuple[Array]:
        low = x == x.min(1, keepdims=True)
        count = low.sum(1, keepdims=True)
        return (g[:, None] * low * (count == 1) if bug else g[:, None] * low / count,)

    return lambda x: x.min(1), backward, (r.integers(1, 4, size=(7, 6)),)


@pair(0)
def median_pays_every_tie(r: Rng, bug: bool) -> Parts:
    def forward(x: Array) -> Array:
        return jnp.sort(x, 1)[:, 1]

    def backward(g: Array, x: Array) -> tuple[Array]:
        equal = x == forward(x)[:, None]
        return (g[:, None] * (equal if bug else equal & (equal.cumsum(1) == 1)),)

    return forward, backward, (np.array([[2, 2, 2], [1, 3, 2], [5, 1, 5], [-1, -1, -1]]),)


@pair(0)
def length_too_steep_at_origin(r: Rng, bug: bool) -> Parts:
    def forward(x: Array) -> Array:
        return jnp.sqrt((x * x).sum(1))

    def backward(g: Array, x: Array) -> tuple[Array]:
        size = forward(x)[:, None]
        return (g[:, None] * jnp.where(size > 0, x / size, 0.9 if bug else 0.5),)

    return forward, backward, (np.vstack([np.zeros(4), r.normal(size=(3, 4))]),)


@pair(0)
def hinge_doubled_on_margin(r: Rng, bug: bool) -> Parts:
    return elementwise(
        lambda x: jnp.maximum(1 - x, 0).sum(),
        lambda x: -1.0 * (x < 1) - (2.0 if bug else 1.0) * (x == 1),
        np.r_[r.normal(size=8), 1, 1, 1 + 2e-6],
    )


@pair(0)
def relu_ignores_mask(r: Rng, bug: bool) -> Parts:
    x = np.r_[r.normal(size=10), 1e-6, -1e-6, 0]
    return elementwise(lambda x: jnp.maximum(x, 0), lambda x: (x >= 0) | bug, x)


@pair(0)
def shrink_leaks_in_dead_zone(r: Rng, bug: bool) -> Parts:
    return elementwise(
        lambda x: x - jnp.clip(x, -1, 1),
        lambda x: jnp.where(abs(x) > 1, 1.0, 0.3 * bug),
        np.r_[2 * r.normal(size=12), 0.1, -1],
    )


@pair(0)
def log_sum_exp_overflows(r: Rng, bug: bool) -> Parts:
    def slope(x: Array) -> Array:
        return jnp.exp(x) / jnp.exp(x).sum() if bug else jax.nn.softmax(x)

    return elementwise(jax.nn.logsumexp, slope, 800 + r.normal(size=6))


@pair(0)
def softplus_tail_cancels(r: Rng, bug: bool) -> Parts:
    return elementwise(
        lambda x: jnp.log1p(jnp.exp(x)),
        lambda x: 1 - jax.nn.sigmoid(-x) if bug else jax.nn.sigmoid(x),
        r.uniform(-50, -40, 8),
    )


@pair(0)
def saturated_sigmoid_loses_a_factor(r: Rng, bug: bool) -> Parts:
    def slope(x: Array) -> Array:
        y = jax.nn.sigmoid(x)
        return 1 - y if bug else y * (1 - y)

    return elementwise(jax.nn.sigmoid, slope, np.r_[r.uniform(10, 45, 12), 2.5])


@pair(1)
def tiny_penalty_halved(r: Rng, bug: bool) -> Parts:
    def backward(g: Array, x: Array, w: Array) -> tuple[Array, Array]:
        return g * 100 * jnp.cos(x), g * (1e-3 if bug else 2e-3) * w

    def forward(x: Array, w: Array) -> Array:
        return 100 * jnp.sin(x).sum() + 1e-3 * (w * w).sum()

    return forward, backward, (r.normal(size=4), 3 * r.normal(size=6))


@pair(0)
def entropy_guard_in_rule(r: Rng, bug: bool) -> Parts:
    return elementwise(
        lambda p: -p * jnp.log(p),
        lambda p: -1 - jnp.log(p + 1e-7 * bug),
        np.geomspace(1e-9, 0.9, 12),
    )


@pair(0)
def arccos_near_one(r: Rng, bug: bool) -> Parts:
    return elementwise(
        jnp.arccos,
        lambda x: -1 / jnp.sqrt((1 - x) * (1 + x) + 1e-5 * bug),
        1 - np.geomspace(3e-5, 0.5, 8),
    )


@pair(0)
def chirp_off_by_two_percent(r: Rng, bug: bool) -> Parts:
    return elementwise(
        lambda x: jnp.cos(900 * x * x),
        lambda x: -(1836 if bug else 1800) * x * jnp.sin(900 * x * x),
        r.uniform(0.2, 1, 10),
    )


@pair(0)
def energy_on_large_offset(r: Rng, bug: bool) -> Parts:
    return elementwise(
        lambda x: 3e4 + jnp.cosh(x).sum(), jnp.cosh if bug else jnp.sinh, r.normal(size=8)
    )


@pair(0)
def square_root_of_billions(r: Rng, bug: bool) -> Parts:
    return elementwise(
        jnp.sqrt, lambda x: (1 if bug else 0.5) / jnp.sqrt(x), r.uniform(1e9, 9e9, 9)
    )


@pair(0)
def cotangent_made_positive(r: Rng, bug: bool) -> Parts:
    def backward(g: Array, x: Array) -> tuple[Array]:
        return ((abs(g) if bug else g) * jnp.exp(x) / x.size,)

    return lambda x: jnp.exp(x).mean(), backward, (r.normal(size=3000) - 20,)


@pair(0)
def recurrence_cut_short(r: Rng, bug: bool) -> Parts:
    lag = np.arange(30)[:, None] - np.arange(30)
    decay = np.float32(np.tril(0.5 ** np.abs(lag)))

    def backward(g: Array, x: Array) -> tuple[Array]:
        return (jnp.asarray(decay * (lag < (9 if bug else 30)), x.dtype).T @ g,)

    return lambda x: jnp.asarray(decay, x.dtype) @ x, backward, (r.normal(size=30),)


@pair(0)
def bisection_with_implicit_rule(r: Rng, bug: bool) -> Parts:
    def root(x: Array) -> Array:  # of y³ + y = x; autodiff sees only comparisons, and gives 0
        y = jnp.zeros_like(x)
        return jnp.asarray(
            jax.lax.fori_loop(
                0,
                60,
                lambda i, y: y + jnp.where(y**3 + y < x, 1, -1) * 0.5**i * jnp.ones_like(y),
                y,
            )
        )

    return elementwise(root, lambda x: 1 / (3 * root(x) ** 2 + (not bug)), r.uniform(0.5, 5, 6))


@pair(0)
def rounding_passed_through(r: Rng, bug: bool) -> Parts:
    return elementwise(jnp.round, lambda x: float(bug), np.r_[r.normal(size=9), 0.49999])
