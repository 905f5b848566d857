"""Small problems that the tests of training share, so that they also share compiled code."""

import resource
from contextlib import contextmanager
from pathlib import Path

import chex
import jax
import numpy as np
import optax

import jaxnet as jn
from jaxnet.train import trainer

ROOT = Path(__file__).parents[2]

KEY = jax.random.key(0)
SGD = optax.sgd(0.1)
ADAM = optax.adam(0.01)

_random = np.random.RandomState(0)
X = _random.normal(size=(23, 3)).astype(np.float32)
Y = (X @ [[1.0], [-2.0], [0.5]] + 0.3).astype(np.float32)
LABELS = X.argmax(1)
IMAGES = _random.normal(size=(23, 4, 4, 1)).astype(np.float32)

LINE = jn.Objective(jn.Dense(1), jn.MeanSquaredError())
LINE_PARAMS = {"w": np.full((3, 1), 0.25, np.float32), "b": np.zeros(1, np.float32)}
LINE_DESCENT = jn.Descent(LINE, SGD, batch_size=5)


def line_run():
    return LINE_DESCENT.init(LINE_PARAMS, KEY)


def line_step(params, x, y, rate):
    """One step of linear regression in NumPy: the new parameters and the loss before it."""
    error = x.astype(float) @ params["w"] + params["b"] - y
    grads = {"w": 2 * x.T @ error / len(x), "b": 2 * error.mean(0)}
    return {name: params[name] - rate * grads[name] for name in grads}, (error**2).mean()


@jn.Stateful
def spy(params, batch, mode):
    """Linear regression that notes in its state the last step to use each row, and how often."""
    x, y, rows = batch
    loss, grads = jax.value_and_grad(lambda p: ((x @ p["w"] + p["b"] - y) ** 2).mean())(params)
    step, when, uses = mode.state
    return (loss, (step + 1, when.at[rows].set(step), uses.at[rows].add(1))), grads


def random_params(net, x):
    """Parameters from NumPy, which spares compiling each initialiser."""
    random = np.random.RandomState(1)
    like = jax.eval_shape(net.init, KEY, x)
    return jax.tree.map(lambda a: random.uniform(-0.7, 0.7, a.shape).astype(a.dtype), like)


def mlp():
    layers = jn.Dense(6), jn.BatchNorm(), jn.Tanh(), jn.Dropout(0.25), jn.Dense(3)
    return jn.Objective(jn.chain(*layers), jn.SoftmaxCrossEntropy(), l2=1e-3)


def cnn(batch_size=10):
    """A descent with everything in it, and its start. 23 examples make batches of 10, 10 and 3."""
    net = jn.chain(
        *(jn.Conv(2, 3), jn.BatchNorm(), jn.Relu(), jn.MaxPool(2)),
        *(jn.Flatten(), jn.Dropout(0.25), jn.Dense(3)),
    )
    objective = jn.Objective(net, jn.SoftmaxCrossEntropy(), l2=1e-2)
    descent = jn.Descent(objective, _MOMENTUM, batch_size=batch_size)
    return descent, descent.init(random_params(net, IMAGES), KEY)


def whole_batches(epoch):
    """A stream for `cnn`: two batches of 8 and one of 6."""
    order = np.random.RandomState(epoch).permutation(len(IMAGES))[:22]
    return [(IMAGES[rows], LABELS[rows]) for rows in np.split(order, [8, 16])]


_MOMENTUM = optax.sgd(optax.exponential_decay(0.05, 1000, 0.9), momentum=0.9)


def plain(tree):
    """`tree` in NumPy arrays, with keys as their bits and a history as a dict."""

    def convert(leaf):
        if isinstance(leaf, jn.History):
            return leaf.columns
        typed = isinstance(leaf, jax.Array) and jax.dtypes.issubdtype(
            leaf.dtype, jax.dtypes.prng_key
        )
        return np.asarray(jax.random.key_data(leaf) if typed else leaf)

    return jax.tree.map(convert, tree)


def assert_identical(got, expected):
    chex.assert_trees_all_equal(plain(got), plain(expected), strict=True)


def assert_close(got, expected, tolerance=1e-5):
    chex.assert_trees_all_close(plain(got), plain(expected), rtol=tolerance, atol=tolerance)


def before_each_stretch(monkeypatch, hook):
    """Call `hook(finished, epochs)` whenever `fit` is about to train `epochs` more epochs."""
    advance = trainer.Trainer.advance

    def watched(self, epochs):
        hook(self.finished, epochs)
        advance(self, epochs)

    monkeypatch.setattr(trainer.Trainer, "advance", watched)


@contextmanager
def compilations():
    """Yields a list that gains an entry for each program that is compiled."""
    seen = []

    def listen(event, duration, **details):
        if event.endswith("backend_compile_duration"):
            seen.append(details)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield seen
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


@contextmanager
def files_limited_to(size):
    """The kernel cuts each write short at `size` bytes and then fails it, as a full disk does."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
