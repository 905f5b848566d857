"""The batch-last twins against autodiff of the plain rules."""

from dataclasses import dataclass
from functools import partial

import chex
import jax
import numpy as np
import pytest

import jaxnet as jn
from jaxnet.fast.batch_last import with_batch_last
from jaxnet.fast.conv import WINOGRAD_CHANNELS
from tests.layers.helpers import (
    DRAW,
    by_autodiff,
    by_hand,
    random_dy,
    random_params,
    training,
)

pytestmark = pytest.mark.usefixtures("x64")

RELU, HALVE, WIDE = jn.Relu(), jn.MaxPool(2), WINOGRAD_CHANNELS


def assert_twin_agrees(net, x, params, mode=None):
    twin = with_batch_last(net)
    assert twin != net

    def results(layer, differentiate, params, x, dy):
        used = mode or training(net, params)
        state = layer.next_state(used.state, layer.forward(params, x, used)[1])
        return differentiate(layer, params, x, dy, used), state

    both = jax.jit(lambda *a: (results(twin, by_hand, *a), results(net, by_autodiff, *a)))
    with jax.numpy_rank_promotion("raise"):
        got, expected = both(params, x, random_dy(net, params, x))
    chex.assert_trees_all_equal_shapes_and_dtypes(got, expected)
    scale = max(np.abs(leaf).max() for leaf in jax.tree.leaves(expected[0][1]))
    chex.assert_trees_all_close(got, expected, rtol=1e-12, atol=1e-12 * scale)


def assert_agrees_on_whole_numbers(rng, net, shape):
    """Whole numbers make exact ties and exact zeros common."""
    x = rng.standard_normal(shape).round()
    assert_twin_agrees(net, x, jax.tree.map(np.round, random_params(rng, net, x)))


def seeds(quick):
    return [*range(quick), *(pytest.param(n, marks=pytest.mark.slow) for n in range(quick, 30))]


@pytest.mark.parametrize("seed", seeds(3))
@pytest.mark.parametrize("kind", ["conv", "max_pool", "mean_pool"])
def test_one_random_layer(kind, seed):
    rng = np.random.default_rng(seed)
    layer, shape = DRAW[kind](rng)
    assert_agrees_on_whole_numbers(rng, jn.chain(layer), shape)


@pytest.mark.parametrize("seed", seeds(4))
@pytest.mark.ci
def test_a_random_block(seed):
    rng = np.random.default_rng(seed)
    winograd, pooled = divmod(seed % 4, 2)
    kernel = 3 if winograd else tuple(rng.integers(2, 6, 2))
    channels, features = rng.integers(1, 4, 2) + WIDE * winograd
    padding = ["SAME", "VALID", rng.integers(4, size=(2, 2)).tolist()][rng.integers(3)]
    pool = HALVE if pooled else jn.MaxPool(3, stride=2, padding=1)
    net = jn.chain(jn.Conv(int(features), kernel, padding=padding), RELU, pool)
    assert_agrees_on_whole_numbers(rng, net, (3, *rng.integers(6, 11, 2), channels))


@pytest.mark.parametrize("channels", [2, WIDE])
def test_flat_and_striped_regions_tie_exactly_whatever_the_weights(channels):
    rng = np.random.default_rng(0)
    x = np.zeros((4, 8, 8, channels))  # the last image stays black
    for image, shape in zip(x, [(1, 1), (8, 1), (1, 8)], strict=False):
        image[:] = rng.standard_normal((*shape, channels))
    net = jn.chain(jn.Conv(channels, 3, bias=False), RELU, HALVE)
    assert_twin_agrees(net, x, random_params(rng, net, x))


def test_padding_never_wins():
    x = np.full((2, 3, 3, 1), -np.inf)
    assert_twin_agrees(jn.chain(jn.MaxPool(3, stride=2, padding=1)), x, {})


@pytest.mark.parametrize("train", [False, True])
def test_a_network_with_state_keys_and_nesting(train):
    net = jn.chain(
        jn.Conv(2, 2),
        jn.BatchNorm(),
        RELU,
        HALVE,
        jn.Residual(jn.chain(jn.Conv(2, 1), jn.Gelu())),
        jn.Dropout(0.3),
        jn.chain(jn.Tanh(), jn.MeanPool(2), jn.Softmax()),
    )
    rng = np.random.default_rng(0)
    x = rng.standard_normal((3, 5, 4, 1))
    params = random_params(rng, net, x)
    state = jax.tree.map(lambda a: 1 + rng.random(a.shape), jax.eval_shape(net.init_state, params))
    assert_twin_agrees(net, x, params, jn.Mode(jax.random.key(0), state, train))


@pytest.mark.slow
def test_branches_ties_and_a_users_container():
    @dataclass(frozen=True)
    class Halved(jn.Container):
        body: jn.Layer

        def forward(self, params, x, mode):
            y, saved = self.forward_child("body", params, x, mode)
            return y / 2, saved

        def backward(self, params, saved, dy):
            dbody, dx = self.backward_child("body", params, saved, dy / 2)
            return {"body": dbody}, dx

    body = jn.tie(jn.chain(jn.Sum(jn.Conv(2, 2), RELU), jn.Conv(2, 2)), "conv_0", to="sum_0/conv_0")
    assert_agrees_on_whole_numbers(np.random.default_rng(0), Halved(body), (2, 3, 3, 2))


def test_a_second_pooling_is_not_lost():
    net = jn.chain(jn.Conv(2, 2), HALVE, RELU, HALVE)
    assert_agrees_on_whole_numbers(np.random.default_rng(0), net, (2, 9, 8, 1))


def test_nan_comes_through():
    net, x = jn.chain(jn.Conv(2, 2), RELU, HALVE, jn.MaxPool(2, stride=1)), np.ones((2, 4, 4, 1))
    params = random_params(np.random.default_rng(0), net, x)
    x[1, 3, 3] = np.nan
    y = jax.jit(partial(with_batch_last(net), params))(x)
    assert np.isnan(y).all((1, 2, 3)).tolist() == [False, True]


@pytest.mark.parametrize("layer", [jn.Conv(2, 3), RELU, HALVE, jn.BatchNorm(), jn.chain(HALVE)])
def test_a_subclass_is_never_replaced_or_moved(layer):
    subclass = dataclass(frozen=True)(type("Mine", (type(layer),), {"__module__": __name__}))
    mine = subclass(**vars(layer))
    children = list(dict(with_batch_last(jn.chain(jn.Conv(2, 3), mine, HALVE)).children).items())
    assert children[3][1] == mine
    assert [children[2][0], children[4][0]] == ["conv_0/out", "max_pool_0/in"]
