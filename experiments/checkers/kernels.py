"""Pairs of rules as kernel authors write them: half precision outside, float32 inside.

Most of the mistakes leave the formula right, and show only as the rule is run.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from experiments.checkers.rules import Pair, Parts, Rng

KERNELS: list[Pair] = []


def kernel(*faulty: int) -> Callable[[Callable[[Rng, bool], Parts]], None]:
    return lambda parts: KERNELS.append(Pair(parts, faulty))


def up(x: Array) -> Array:
    return x.astype(jnp.promote_types(x.dtype, jnp.float32))


def is_half(x: Array) -> bool:
    return x.dtype.itemsize == 2


@kernel(1)
def gain_summed_row_by_row(r: Rng, bug: bool) -> Parts:
    def backward(g: Array, x: Array, gain: Array) -> tuple[Array, Array]:
        terms = g * x if bug else up(g) * up(x)
        total, _ = jax.lax.scan(lambda total, row: (total + row, None), 0 * terms[0], terms)
        return g * gain, total.astype(gain.dtype)

    return (
        lambda x, gain: (up(x) * up(gain)).astype(x.dtype),
        backward,
        (r.uniform(0.5, 1.5, (3000, 3)), r.normal(size=3)),
    )


@kernel(0)
def log_sum_saved_in_half(r: Rng, bug: bool) -> Parts:
    def backward(g: Array, x: Array) -> tuple[Array]:
        total = jax.nn.logsumexp(up(x), 1, keepdims=True)
        saved = total.astype(x.dtype) if bug else total
        return ((up(g)[:, None] * jnp.exp(up(x) - saved)).astype(x.dtype),)

    return lambda x: jax.nn.logsumexp(up(x), 1), backward, (60 + 2 * r.normal(size=(8, 32)),)


@kernel(0)
def mean_saved_in_half(r: Rng, bug: bool) -> Parts:
    def backward(g: Array, x: Array) -> tuple[Array]:
        mean = up(x).mean(1, keepdims=True)
        centred = up(x) - (mean.astype(x.dtype) if bug else mean)
        return ((2 * up(g)[:, None] * centred / x.shape[1]).astype(x.dtype),)

    return lambda x: up(x).var(1).astype(x.dtype), backward, (100 + r.normal(size=(6, 40)),)


@kernel(0)
def fast_path_forgets_a_factor(r: Rng, bug: bool) -> Parts:
    def backward(g: Array, x: Array) -> tuple[Array]:
        s = jax.nn.sigmoid(1.702 * up(x))
        steepness = 1 if bug and is_half(x) else 1.702
        return ((g * s * (1 + steepness * up(x) * (1 - s))).astype(x.dtype),)

    return lambda x: x * jax.nn.sigmoid(1.702 * x), backward, (r.normal(size=500),)


@kernel(0)
def wide_norm_drops_its_projection(r: Rng, bug: bool) -> Parts:
    def unit(x: Array) -> Array:
        return jnp.divide(up(x), jnp.linalg.norm(up(x), axis=1, keepdims=True))

    def backward(g: Array, x: Array) -> tuple[Array]:
        along = (not bug) * unit(x) * (g * unit(x)).sum(1, keepdims=True)
        return (((g - along) / jnp.linalg.norm(up(x), axis=1, keepdims=True)).astype(x.dtype),)

    return lambda x: unit(x).astype(x.dtype), backward, (r.normal(size=(2, 4096)),)


@kernel(0)
def small_probabilities_filtered(r: Rng, bug: bool) -> Parts:
    def backward(g: Array, x: Array) -> tuple[Array]:
        p = jax.nn.softmax(up(x))
        p = jnp.where(bug & (p < 2**-9), 0, p)
        return ((g[:, None] * p.at[:, 0].add(-1)).astype(x.dtype),)

    return lambda x: -jax.nn.log_softmax(up(x))[:, 0], backward, (2 * r.normal(size=(4, 64)),)


@kernel(0)
def loss_scale_clipped(r: Rng, bug: bool) -> Parts:
    def backward(g: Array, x: Array) -> tuple[Array]:
        return (((jnp.clip(g, -100, 100) if bug else g) * up(x) / x.size).astype(x.dtype),)

    return lambda x: (up(x) ** 2).mean() / 2, backward, (r.normal(size=200),)


@kernel(0)
def cotangent_divided_out(r: Rng, bug: bool) -> Parts:
    def backward(g: Array, x: Array) -> tuple[Array]:
        scale = jnp.abs(up(g)).max(1, keepdims=True)  # as if to quantise each row
        scale = scale if bug else jnp.where(scale > 0, scale, 1)
        return ((up(g) / scale * jnp.cos(up(x)) * scale).astype(x.dtype),)

    return jnp.sin, backward, (r.normal(size=(16, 2)),)


@kernel(1)
def shared_key_gets_one_head(r: Rng, bug: bool) -> Parts:
    def backward(g: Array, q: Array, k: Array) -> tuple[Array, Array]:
        each = up(g).mT @ up(q)
        return (up(g) @ up(k)).astype(q.dtype), (each[0] if bug else each.sum(0)).astype(k.dtype)

    def forward(q: Array, k: Array) -> Array:
        return (up(q) @ up(k).T).astype(q.dtype)

    return forward, backward, (r.normal(size=(4, 6, 8)), r.normal(size=(5, 8)))


@kernel(0)
def state_decays_in_half(r: Rng, bug: bool) -> Parts:
    def smoothed(x: Array, dtype: Any, reverse: bool) -> Array:
        def step(h: Array, row: Array) -> tuple[Array, Array]:
            h = (0.9995 * up(h) + row).astype(dtype)
            return h, h

        return jax.lax.scan(step, jnp.zeros(2, dtype), up(x), reverse=reverse)[1].astype(x.dtype)

    def backward(g: Array, x: Array) -> tuple[Array]:
        return (smoothed(g, x.dtype if bug else up(x).dtype, True),)

    return lambda x: smoothed(x, up(x).dtype, False), backward, (np.abs(r.normal(size=(1500, 2))),)
