"""The twins of image layers against autodiff of the plain rules."""

from dataclasses import dataclass
from itertools import product

import chex
import jax
import numpy as np
import pytest

import jaxnet as jn
from jaxnet.fast import conv, costs
from jaxnet.fast.images import with_image_twins
from jaxnet.fast.pixels import BATCH_LAST, CHANNELS_LAST, Use
from jaxnet.fast.tilings import tilings
from tests.layers.helpers import (
    DRAW,
    by_autodiff,
    by_hand,
    random_dy,
    random_params,
    training,
)

pytestmark = pytest.mark.usefixtures("x64")

RELU, HALVE, ORDERS = jn.Relu(), jn.MaxPool(2), (BATCH_LAST, CHANNELS_LAST)


@pytest.fixture
def take_route(monkeypatch):
    """Has every convolution take the route of this number, round and round. 0 is XLA's."""

    def take(number):
        def chosen(layer, shape, order, pooled, trains):
            found = [None, *tilings(layer.slides(shape), order, pooled)]
            return costs.Route(found[number % len(found)], 0)

        monkeypatch.setattr(conv, "cheapest", chosen)

    return take


def assert_twin_agrees(net, x, params, order, mode=None):
    twin = with_image_twins(net, Use(order, True))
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


def assert_agrees_on_whole_numbers(rng, net, shape, order):
    """Whole numbers make exact ties and exact zeros common."""
    x = rng.standard_normal(shape).round()
    assert_twin_agrees(net, x, jax.tree.map(np.round, random_params(rng, net, x)), order)


def seeds(quick):
    return [*range(quick), *(pytest.param(n, marks=pytest.mark.slow) for n in range(quick, 30))]


@pytest.mark.parametrize("seed", seeds(2))
@pytest.mark.parametrize("kind", ["conv", "max_pool", "mean_pool"])
def test_one_random_layer(kind, seed, take_route):
    take_route(1 + seed // 2)
    rng = np.random.default_rng(seed)
    layer, shape = DRAW[kind](rng)
    assert_agrees_on_whole_numbers(rng, jn.chain(layer), shape, ORDERS[seed % 2])


def blocks():
    """Every route of a 3×3 kernel, pooled or not, in both orders. CI takes a third of them."""
    routes = [*((n, True) for n in range(4)), *((n, False) for n in range(8))]
    for place, (order, (number, pooled)) in enumerate(product(ORDERS, routes)):
        yield pytest.param(order, number, pooled, marks=pytest.mark.slow if place % 5 else ())


@pytest.mark.parametrize(("order", "number", "pooled"), list(blocks()))
@pytest.mark.ci
def test_a_random_block(order, number, pooled, take_route):
    take_route(number)
    rng = np.random.default_rng([number, pooled])
    channels, features = rng.integers(1, 4, 2)
    padding = ["SAME", "VALID", rng.integers(4, size=(2, 2)).tolist()][rng.integers(3)]
    pool = HALVE if pooled else jn.MaxPool(3, stride=2, padding=1)
    net = jn.chain(jn.Conv(int(features), 3, padding=padding), RELU, pool)
    assert_agrees_on_whole_numbers(rng, net, (3, *rng.integers(6, 11, 2), channels), order)


@pytest.mark.parametrize(("order", "number"), [(BATCH_LAST, 1), (CHANNELS_LAST, 3)])
def test_flat_and_striped_regions_tie_exactly_whatever_the_weights(order, number, take_route):
    take_route(number)
    rng = np.random.default_rng(0)
    x = np.zeros((4, 8, 8, 3))  # the last image stays black
    for image, shape in zip(x, [(1, 1), (8, 1), (1, 8)], strict=False):
        image[:] = rng.standard_normal((*shape, 3))
    net = jn.chain(jn.Conv(3, 3, bias=False), RELU, HALVE)
    assert_twin_agrees(net, x, random_params(rng, net, x), order)


@pytest.mark.parametrize("pool", [jn.MeanPool((8, 9)), jn.MeanPool(8, stride=1, padding=4)])
def test_a_mean_over_many_entries(pool):
    assert_agrees_on_whole_numbers(
        np.random.default_rng(0), jn.chain(pool), (2, 8, 9, 3), BATCH_LAST
    )


def test_padding_never_wins():
    x = np.full((2, 3, 3, 1), -np.inf)
    assert_twin_agrees(jn.chain(jn.MaxPool(3, stride=2, padding=1)), x, {}, CHANNELS_LAST)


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
    assert_twin_agrees(net, x, params, BATCH_LAST, jn.Mode(jax.random.key(0), state, train))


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
    assert_agrees_on_whole_numbers(np.random.default_rng(0), Halved(body), (2, 3, 3, 2), BATCH_LAST)


def test_a_second_pooling_is_not_lost():
    net = jn.chain(jn.Conv(2, 2), HALVE, RELU, HALVE)
    assert_agrees_on_whole_numbers(np.random.default_rng(0), net, (2, 9, 8, 1), CHANNELS_LAST)


@pytest.mark.parametrize("number", [0, 1])
def test_nan_comes_through(number, take_route):
    take_route(number)
    net = jn.chain(jn.Conv(32, 2), RELU, HALVE, jn.MaxPool(2, stride=1))
    x = np.ones((2, 40, 40, 16), np.float32)  # large enough for XLA to fuse the pooling
    params = random_params(np.random.default_rng(0), net, x)
    twin = jax.jit(with_image_twins(net, Use(CHANNELS_LAST, False)))
    np.testing.assert_allclose(twin(params, x), jax.jit(net)(params, x), atol=1e-4)
    x[1, 3, 3] = np.nan
    assert np.isnan(twin(params, x)).any((1, 2, 3)).tolist() == [False, True]
    params["conv_0"]["w"] = np.full_like(params["conv_0"]["w"], np.nan)
    assert np.isnan(twin(params, x)).all()


def test_the_cost_model_knows_the_clear_cases():
    def products(layer, shape):
        tiling = costs.cheapest(layer, shape, CHANNELS_LAST, False, True).tiling
        return tiling and len(tiling.mix)

    assert products(jn.Conv(32, 3), (32, 32, 32, 3)) == 1  # XLA is slow on few channels
    assert products(jn.Conv(256, 3), (32, 16, 16, 256)) == 16  # Winograd's
    assert products(jn.Conv(64, 3), (64, 400, 400, 64)) is None  # the tiles would take 10 GB


@pytest.mark.parametrize("layer", [jn.Conv(2, 3), RELU, HALVE, jn.BatchNorm(), jn.chain(HALVE)])
def test_a_subclass_is_never_replaced_or_moved(layer):
    subclass = dataclass(frozen=True)(type("Mine", (type(layer),), {"__module__": __name__}))
    mine = subclass(**vars(layer))
    twin = with_image_twins(jn.chain(jn.Conv(2, 3), mine, HALVE), Use(BATCH_LAST, True))
    children = twin.children
    assert children[3][1] == mine
    assert [children[2][0], children[4][0]] == ["conv_0/out", "max_pool_0/in"]
