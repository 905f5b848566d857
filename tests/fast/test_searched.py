"""Every twin is searched in float32, at a size that takes it, with the plain rule as reference."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxnet as jn
from jaxnet.core.batches import slice_rows
from jaxnet.fast import attention, chunks, conv, costs, head, twins
from jaxnet.fast.images import with_image_twins
from jaxnet.fast.pixels import BATCH_LAST, CHANNELS_LAST, Use
from jaxnet.fast.tilings import tilings
from jaxnet.layers.attention import Attend
from tests.check.rules import normal
from tests.layers.helpers import training

KEY, LOSS = jax.random.key(0), jn.SoftmaxCrossEntropy()
TOKENS = jnp.arange(10).reshape(2, 5) % 3


def on_sequences(x, *layers):
    net = jn.chain(*layers)
    return net, twins._twinned(net, x.size), x


def on_images(order, shape, *layers):
    net = jn.chain(*layers)
    return net, with_image_twins(net, Use(order, True)), normal(*shape)


TWINS = {
    "causal attention": lambda: on_sequences(
        normal(1, attention.BLOCK + 2, 8), Attend(2, 1, True, 0)
    ),
    "attention": lambda: on_sequences(normal(1, attention.BLOCK + 1, 3), Attend(1, 1, False, 0)),
    "gelu": lambda: on_sequences(normal(2, 3, 4), jn.Gelu()),
    "lstm": lambda: on_sequences(normal(2, 4, 3), jn.Lstm(2)),
    "embedded lstm": lambda: on_sequences(TOKENS, jn.Embedding(3, 2), jn.Lstm(2)),
    "pooled convolution": lambda: on_images(
        BATCH_LAST, (16, 6, 6, 1), jn.Conv(2, 3), jn.Relu(), jn.MaxPool(2)
    ),
    "convolution": lambda: on_images(CHANNELS_LAST, (2, 6, 6, 2), jn.Conv(2, 2, stride=2)),
    "winograd": lambda: on_images(CHANNELS_LAST, (1, 6, 6, 3), jn.Conv(2, 3)),
    "max pool": lambda: on_images(CHANNELS_LAST, (2, 5, 5, 2), jn.MaxPool(3, stride=2)),
    "batch norm": lambda: on_images(BATCH_LAST, (16, 4, 4, 2), jn.MeanPool(2), jn.BatchNorm()),
}


def same_shapes(*args):
    """Other shapes may leave the twin, and have tests of their own."""
    return lambda *new: jax.tree.map(np.shape, new) == jax.tree.map(np.shape, args)


@pytest.mark.ci
@pytest.mark.parametrize("name", TWINS)
def test_a_layers_twin(name, monkeypatch):
    def tiled(layer, shape, order, pooled, trains):
        return costs.Route(list(tilings(layer.slides(shape), order, pooled))[place], 0)

    # Winograd's goes without ReLU and pooling, whose ties its rounding may break either way.
    place = -1 if name == "winograd" else 0
    monkeypatch.setattr(conv, "cheapest", tiled)  # XLA's own route is the plain rule
    net, twin, x = TWINS[name]()
    params = net.init(KEY, x)
    mode = training(net, params)
    assert twin != net
    assert jn.search(
        lambda params, x: jn.custom_vjp(twin)(params, x, mode),
        params,
        x,
        reference=lambda params, x: net(params, x, mode),
        where=same_shapes(params, x),
    )


@pytest.mark.ci
@pytest.mark.parametrize("shortcut", ["head", "chunks"])
def test_an_objectives_shortcut(shortcut, monkeypatch):
    """`search` holds `objective.grad` to the objective, which goes by the plain rules."""
    taken = []
    monkeypatch.setattr(twins, "FEWEST_CLASSES", 5 if shortcut == "head" else 99)
    monkeypatch.setattr(chunks, "CHUNK_BYTES", 2**30 if shortcut == "head" else 1)
    module = head if shortcut == "head" else chunks
    monkeypatch.setattr(module, "slice_rows", lambda *a: taken.append(1) or slice_rows(*a))
    net, x = jn.chain(jn.Dense(5)), normal(head.FEWEST_ROWS + 2, 2)
    args = net.init(KEY, x), (x, jnp.arange(len(x)) % 5)
    assert jn.search(jn.Objective(net, LOSS), *args, where=same_shapes(*args))
    assert taken
