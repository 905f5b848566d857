from functools import partial

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxnet as jn
from jaxnet.core.trace import learning_obstacle
from tests.layers.helpers import both_ways

NORM = jn.BatchNorm()
PARAMS = {"scale": np.float32([2, 3]), "bias": np.float32([0, 1])}
STATE = {"mean": np.float32([1, -1]), "var": np.float32([4, 9]), "weight": np.float32(640)}


@partial(jax.jit, static_argnums=0)
def state_after(layer, state, x):
    _, saved = layer.forward(PARAMS, x, jn.Mode(state=state, train=True))
    return layer.next_state(state, saved)


@pytest.mark.parametrize(("layer", "axis"), [(jn.LayerNorm(), 1), (NORM, 0)])
def test_a_large_mean_does_not_spoil_the_spread(layer, axis):
    x = np.float32(1e4 + np.random.default_rng(0).standard_normal((50, 50)))
    params = {"scale": np.ones(50, "float32"), "bias": np.zeros(50, "float32")}
    y = np.asarray(jax.jit(layer)(params, x, jn.Mode(train=True)))
    np.testing.assert_allclose(y.mean(axis), 0, atol=0.01)
    np.testing.assert_allclose(y.std(axis), 1, atol=0.01)


@pytest.mark.parametrize("train", [False, True])
def test_evaluation_and_a_lone_example_use_the_running_statistics(train):
    x, mode = np.float32([[3, 5]]), jn.Mode(state=STATE, train=train)
    for y, (_, dx) in both_ways(NORM, PARAMS, x, np.ones_like(x), mode):
        np.testing.assert_allclose([y, dx], [[[2, 7]], [[1, 1]]], rtol=1e-5)


def test_running_statistics_weigh_batches_by_size_and_age():
    layer = jn.BatchNorm(momentum=0.5)
    state = state_after(
        layer, layer.init_state(PARAMS), np.float32([[0, 0], [0, 0], [3, 6], [5, 2]])
    )
    np.testing.assert_allclose([state["mean"], state["var"]], [[2, 2], [6, 8]], rtol=1e-6)
    state = state_after(layer, state, np.float32([[3, 0], [5, 0]]))  # weighs 2 against 4 · 0.5
    np.testing.assert_allclose([state["mean"], state["var"]], [[3, 1], [4, 4]], rtol=1e-6)


def test_one_example_does_not_spoil_the_statistics():
    chex.assert_trees_all_equal(state_after(NORM, STATE, np.float32([[50, 50]])), STATE)
    after_one_image = state_after(NORM, STATE, np.full((1, 4, 4, 2), 5, "float32"))
    for name in "mean", "var":
        np.testing.assert_allclose(after_one_image[name], STATE[name], atol=0.02)


def test_bfloat16_networks_keep_float32_statistics():
    x = jnp.asarray(np.tile([[100, 1], [101, 2]], (500, 1)), jnp.bfloat16)
    state = state_after(NORM, NORM.init_state(NORM.init(jax.random.key(0), x)), x)
    chex.assert_type(jax.tree.leaves(state), jnp.float32)
    np.testing.assert_allclose(state["mean"], [100.5, 1.5], rtol=1e-6)


def test_missing_or_misshapen_state_is_an_error():
    net, params, x = jn.chain(NORM), {"batch_norm_0": PARAMS}, np.ones((4, 2), "float32")
    with pytest.raises(jn.LayerError, match=r"batch_norm_0.*no state"):
        net(params, x)
    with pytest.raises(jn.LayerError, match=r"state\['mean'\] has shape \(1,\), expected \(2,\)"):
        NORM(PARAMS, x, jn.Mode(state=STATE | {"mean": np.zeros(1, "float32")}))


def test_fit_with_a_last_batch_of_one_learns_the_statistics_that_predict_uses():
    x = np.float32([5, -3] + [2, 0.5] * np.random.default_rng(0).standard_normal((129, 2)))
    net = jn.chain(NORM)
    descent = jn.Descent(jn.Objective(net, jn.MeanSquaredError()), optax.sgd(0), batch_size=64)
    run = descent.init(net.init(jax.random.key(0), x), jax.random.key(1))
    run, _ = jn.fit(descent, run, (x, x), epochs=3)
    np.testing.assert_allclose(jn.predict(net, run, x), (x - x.mean(0)) / x.std(0), atol=0.1)


@pytest.mark.parametrize(("shape", "learns"), [((1, 3), False), ((2, 3), True), ((1, 2, 3), True)])
def test_training_can_tell_that_a_single_value_teaches_nothing(shape, learns):
    net, x = jn.chain(jn.Residual(jn.BatchNorm())), np.ones(shape, "float32")
    params = net.init(jax.random.key(0), x)
    obstacle = learning_obstacle(net, params, x, jn.Mode(state=net.init_state(params), train=True))
    assert obstacle is None if learns else "residual_0/batch_norm_0 (BatchNorm)" in obstacle


@pytest.mark.parametrize("lengths", [(4, 2, 0), (1, 0, 0)])
def test_batch_norm_leaves_padding_out(lengths, x64):
    x, mask = np.random.default_rng(0).normal(3, 2, (3, 5, 2)), np.arange(5) < np.c_[list(lengths)]
    layer, real = jn.BatchNorm(), x[mask]
    params = layer.init(jax.random.key(0), x)
    mode = jn.Mode(state=layer.init_state(params), train=True, mask=mask)
    y, saved = layer.forward(params, x, mode)
    mean, var = (real.mean(0), real.var(0)) if len(real) > 1 else (0, 1)
    assert np.asarray(y)[mask] == pytest.approx((real - mean) / np.sqrt(var + 1e-5))
    state = layer.next_state(mode.state, saved)
    expected = (real.mean(0), real.var(0, ddof=1)) if len(real) > 1 else ([0, 0], [1, 1])
    assert np.array([state["mean"], state["var"]]) == pytest.approx(np.array(expected))
    assert jn.check_layer(layer, params, x, mode=mode)
