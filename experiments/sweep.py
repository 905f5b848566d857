"""Plain descent at many learning rates and seeds, as one compiled program."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import numpy as np
import optax
from jax import Array, lax

import jaxnet as jn
from experiments.data import Splits, digits

SGD = optax.inject_hyperparams(optax.sgd)(learning_rate=0.0)
"""Its rate lives in its state, where `vmap` can vary it."""


def even_digits() -> Splits:
    """The digits, with 1,280 to train, so that batches of 10 and 64 come out even.

    Otherwise each epoch ends with a noisy step on three examples, just before it is measured.
    """
    (x, y), test = digits()
    return (x[:1280], y[:1280]), test


def sweep(
    objective: jn.Objective,
    data: Any,
    measure: Callable[[Any], Any],
    *,
    rates: np.ndarray,
    seeds: int,
    epochs: int,
    batch_size: int | None,
) -> Any:
    """`measure(params)` before training and after each epoch, with axes (rate, seed, epoch)."""
    descent = jn.Descent(objective, SGD, batch_size=batch_size)

    def train(rate: Array, key: Array, data: Any) -> Any:
        run = descent.init(objective.net.init(key, data[0][:1]), key)
        run = replace(run, opt_state=optax.tree.set(run.opt_state, learning_rate=rate))

        def epoch(run: jn.Run, _: None) -> tuple[jn.Run, Any]:
            return descent.epoch(run, data)[0], measure(run.params)

        return lax.scan(epoch, run, length=epochs + 1)[1]

    grid = jax.vmap(jax.vmap(train, (None, 0, None)), (0, None, None))
    return jax.device_get(jax.jit(grid)(rates, seed_keys(seeds), data))


def seed_keys(seeds: int) -> Array:
    """The keys that `sweep` starts from."""
    return jax.random.split(jax.random.key(0), seeds)


def best_rate(costs: np.ndarray) -> int:
    """The rate whose worst seed costs least, from axes (rate, seed). Diverged runs lose."""
    best = int(np.nan_to_num(costs, nan=np.inf).max(1).argmin())
    if best in (0, len(costs) - 1):
        raise ValueError("the best rate is at an end of the grid, so it is not tuned: widen it")
    return best


def accuracy(net: jn.Layer, params: Any, data: Any) -> Array:
    """The share of examples whose largest output is at their label."""
    x, labels = data
    right: Array = net(params, x).argmax(-1) == labels
    return right.mean()
