"""The contenders in JAX: jaxnet, and `jax.grad` with optax in a Python loop and in a `scan`.

Every contender trains for an epoch from data that is already in its own arrays, and returns its
first layer's bias, by which a test sees that all do the same work.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax

import jaxnet as jn
from experiments.speed.race import Contender
from experiments.speed.workloads import CLASSES, Workload


def set_up(work: Workload) -> tuple[jn.Descent, jn.Run]:
    """The workload in jaxnet's terms."""
    layers: list[jn.Layer] = []
    for features, kernel, padding in work.convs:
        layers += [jn.Conv(features, kernel, padding=padding), jn.Relu(), jn.MaxPool(2)]
    layers += [jn.Flatten()] if work.convs else []
    for width in work.hidden:
        layers += [jn.Dense(width), jn.Relu()]
    net = jn.chain(*layers, jn.Dense(CLASSES))
    names = [name for name, layer in net.children if isinstance(layer, jn.Conv | jn.Dense)]
    params = {name: {"w": w, "b": b} for name, (w, b) in zip(names, work.weights(), strict=True)}
    objective = jn.Objective(net, jn.SoftmaxCrossEntropy())
    descent = jn.Descent(objective, _optimizer(work), batch_size=work.batch)
    return descent, descent.init(params, jax.random.key(0))


def jaxnet(work: Workload) -> Contender:
    """`fit` with its default settings, but for the progress bar."""
    (descent, run), data = set_up(work), jax.device_put(work.data())

    def epoch() -> Any:
        nonlocal run
        run, _ = jn.fit(descent, run, data, epochs=1, progress=False)
        return jax.block_until_ready(run.params)["conv_0" if work.convs else "dense_0"]["b"]

    return Contender(epoch, work.examples)


def step_loop(work: Workload) -> Contender:
    """A jitted step, called from Python on batches that NumPy gathers."""
    state, step = _start(work), jax.jit(partial(_step, work), donate_argnums=0)
    x, labels = jax.device_put(work.data()) if work.batch == work.examples else work.data()
    shuffled = _shuffler(work)

    def epoch() -> Any:
        nonlocal state
        for rows in shuffled():
            state = step(state, *_batch(work, x, labels, rows))
        return jax.block_until_ready(state)[0][0][1]

    return Contender(epoch, work.examples)


def scan(work: Workload) -> Contender:
    """The same step in one jitted `scan`, which gathers each batch by an order from NumPy."""
    state, data, shuffled = _start(work), jax.device_put(work.data()), _shuffler(work)

    @jax.jit
    def steps(state: Any, x: Array, labels: Array, order: Array) -> Any:
        def step(state: Any, rows: Array) -> tuple[Any, None]:
            return _step(work, state, *_batch(work, x, labels, rows)), None

        return lax.scan(step, state, order)[0]

    def epoch() -> Any:
        nonlocal state
        state = steps(state, *data, shuffled())
        return jax.block_until_ready(state)[0][0][1]

    return Contender(epoch, work.examples)


def plain_loss(work: Workload, weights: Any, x: Array, labels: Array) -> Any:
    """The workload as it is usually written in JAX."""
    window = 1, 2, 2, 1
    for (w, b), (_, _, padding) in zip(weights, work.convs, strict=False):
        x = lax.conv_general_dilated(x, w, (1, 1), padding, None, None, ("NHWC", "HWIO", "NHWC"))
        x = lax.reduce_window(jax.nn.relu(x + b), -np.inf, lax.max, window, window, "VALID")
    x = x.reshape(len(x), -1)
    *hidden, (last_w, last_b) = weights[len(work.convs) :]
    for w, b in hidden:
        x = jax.nn.relu(x @ w + b)
    return optax.softmax_cross_entropy_with_integer_labels(x @ last_w + last_b, labels).mean()


def _optimizer(work: Workload) -> Any:
    return getattr(optax, work.optimizer)(work.rate)


def _start(work: Workload) -> Any:
    weights = jax.tree.map(jnp.array, work.weights())
    return weights, _optimizer(work).init(weights)


def _step(work: Workload, state: Any, x: Array, labels: Array) -> Any:
    weights, moments = state
    grads = jax.grad(partial(plain_loss, work))(weights, x, labels)
    updates, moments = _optimizer(work).update(grads, moments)
    return optax.apply_updates(weights, updates), moments


def _shuffler(work: Workload) -> Callable[[], np.ndarray]:
    rng = np.random.default_rng(2)
    return lambda: rng.permutation(np.arange(work.examples, dtype=np.int32)).reshape(-1, work.batch)


def _batch(work: Workload, x: Any, labels: Any, rows: Any) -> tuple[Any, Any]:
    return (x, labels) if work.batch == work.examples else (x[rows], labels[rows])
