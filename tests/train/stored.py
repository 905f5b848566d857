"""Calls whose checkpoints are stored, and which later versions compute otherwise."""

import jax
import numpy as np
import optax

import jaxnet as jn
from tests.train.problems import KEY, LINE, LINE_PARAMS, SGD, X, Y

WEIGHTS = np.where(X[:, 0] > 0.5, 9, 1).astype(np.float32)


def call(objective, optimizer, params, data, folder, epochs):
    descent = jn.Descent(objective, optimizer, batch_size=4)
    run = descent.init(params, KEY)
    return jn.fit(descent, run, data, epochs=epochs, validation=data, checkpoint=folder)


def weighted(folder, epochs, x=X):
    return call(LINE, SGD, LINE_PARAMS, (x, Y, WEIGHTS), folder, epochs)


def outside(folder, epochs):
    def loss(params, batch):
        x, y, weights = batch
        return (weights * (x @ params["w"] - y)[:, 0] ** 2).sum() / weights.sum()

    return call(jax.value_and_grad(loss), SGD, LINE_PARAMS, (X, Y, WEIGHTS), folder, epochs)


def half(folder, epochs):
    params = jax.tree.map(lambda a: jax.numpy.asarray(a, "bfloat16"), LINE_PARAMS)
    return call(LINE, optax.adam(5e-4), params, (X, Y), folder, epochs)


def padded(folder, epochs):
    net = jn.Padded(jn.chain(jn.BatchNorm(), jn.LastPosition()))
    x = X[..., None] + 2, np.arange(3) <= np.arange(len(X))[:, None] % 3
    return call(jn.Objective(net, LINE.loss), SGD, net.init(KEY, x), (x, Y), folder, epochs)


def with_frames(folder, epochs):
    import pandas

    return weighted(folder, epochs, pandas.DataFrame(X, columns=["age", "height", "größe"]))


def injected(folder, epochs):
    params = jax.tree.map(lambda a: jax.numpy.asarray(a, "bfloat16"), LINE_PARAMS)
    optimizer = optax.inject_hyperparams(optax.sgd)(1e-3, momentum=0.998)
    return call(LINE, optimizer, params, (X, Y), folder, epochs)


def root_mean(folder, epochs):
    def loss(params, batch):
        return ((batch[0] @ params["w"] - batch[1]) ** 2).mean() ** 0.5

    descent = jn.Descent(jax.value_and_grad(loss), SGD, batch_size=4)
    held = np.tile(X, (20, 1)), np.concatenate([np.tile(Y, (12, 1)), np.tile(9 * Y, (8, 1))])
    run = descent.init(LINE_PARAMS, KEY)
    return jn.fit(descent, run, (X, Y), epochs=epochs, validation=held, checkpoint=folder)
