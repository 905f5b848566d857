from dataclasses import dataclass
from functools import partial

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxnet as jn
from jaxnet.fast import chunks
from jaxnet.fast.choose import fastest_output
from tests.layers.helpers import random_params, training

MLP = jn.chain(jn.Dense(4), jn.Residual(jn.chain(jn.LayerNorm(), jn.Tanh())), jn.Dense(3))
CNN = jn.chain(jn.Conv(2, 2), jn.Relu(), jn.MaxPool(2), jn.Flatten(), jn.Dense(3))


@pytest.fixture(autouse=True)
def small_cache(monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK_BYTES", 1000)


def problem(net, shape, dtype="float32", loss=None):
    rng = np.random.default_rng(0)
    x = rng.standard_normal(shape).astype(dtype)
    objective = jn.Objective(net, loss or jn.SoftmaxCrossEntropy(), l2=0.01)
    return objective, random_params(rng, net, x), (x, rng.integers(3, size=len(x)))


def is_chunked(objective, params, batch):
    def step(params, batch):
        return objective.backpropagate(params, batch, training(objective.net, params))

    return "scan[" in str(jax.make_jaxpr(step)(params, batch))


@pytest.mark.parametrize(
    ("net", "shape"), [(MLP, (128, 5)), (MLP, (1001, 5)), (CNN, (67, 5, 4, 1))]
)
def test_chunks_add_up_to_the_whole(x64, net, shape):
    objective, params, batch = problem(net, shape, "float64")
    assert is_chunked(objective, params, batch)
    got = jax.jit(objective.value_and_grad)(params, batch)
    expected = jax.jit(jax.value_and_grad(objective))(params, batch)
    chex.assert_trees_all_close(got, expected, rtol=0, atol=1e-12)


@pytest.mark.ci
def test_weights_and_measures_add_up_over_chunks(x64):
    objective, params, (x, _) = problem(MLP, (131, 2, 5), "float64")
    rng = np.random.default_rng(0)
    weights = rng.integers(3, size=(131, 2))
    batch = x, np.where(weights, rng.integers(3, size=(131, 2)), -100), weights
    assert is_chunked(objective, params, batch)
    step = jax.jit(partial(objective.backpropagate, measure=lambda y, labels: labels == 1))
    (value, _, ones), grads = step(params, batch)
    expected = jax.jit(jax.value_and_grad(objective))(params, batch)
    chex.assert_trees_all_close((value, grads), expected, rtol=0, atol=1e-12)
    assert ones == weights[batch[1] == 1].sum()


def test_bfloat16_gradients_add_up_in_float32():
    net = jn.chain(jn.Dense(3))
    objective, params, (x, _) = problem(net, (2**15, 1), jnp.bfloat16)
    batch = np.ones_like(x), np.zeros(len(x), int)  # 1,024 equal chunks would stall a bfloat16 sum
    got = jax.jit(objective.grad)(params, batch)
    chex.assert_trees_all_equal_dtypes(got, params)
    expected = jax.jit(jax.grad(objective))(params, (batch[0][:1], batch[1][:1]))
    chex.assert_trees_all_close(*jax.tree.map(np.float32, (got, expected)), rtol=0.03)


@dataclass(frozen=True)
class MyTanh(jn.Tanh):
    pass


@dataclass(frozen=True)
class MyLoss(jn.SoftmaxCrossEntropy):
    pass


@pytest.mark.parametrize("layer", [jn.BatchNorm(), jn.Dropout(0.5), MyTanh()])
def test_a_layer_that_may_look_across_examples_sees_the_whole_batch(layer):
    net = MLP.replace(**{"residual_0/tanh_0": layer})
    assert not is_chunked(*problem(net, (1000, 5)))


def test_prediction_takes_the_image_layers_in_chunks_with_the_running_statistics(x64):
    net = CNN.replace(relu_0=jn.chain(jn.BatchNorm(), jn.Dropout(0.5)))
    _, params, (x, _) = problem(net, (11, 5, 4, 1), "float64")
    mode = jn.Mode(state=jax.tree.map(lambda a: a + 0.5, net.init_state(params)))
    predict = partial(fastest_output, net)
    assert "scan[" in str(jax.make_jaxpr(predict)(params, x, mode))
    assert "scan[" not in str(jax.make_jaxpr(predict)(params, x, training(net, params)))
    chex.assert_trees_all_close(jax.jit(predict)(params, x, mode), jax.jit(net)(params, x, mode))


def test_so_does_an_unknown_loss():
    assert not is_chunked(*problem(MLP, (1000, 5), loss=MyLoss()))


def test_a_small_batch_stays_whole():
    assert not is_chunked(*problem(MLP, (40, 5)))


def test_a_bad_label_in_the_last_chunk_still_shows():
    objective, params, (x, labels) = problem(MLP, (1001, 5))
    labels[-1] = 3
    assert np.isnan(jax.jit(objective.value_and_grad)(params, (x, labels))[0])
    with pytest.raises(ValueError, match=r"hold 3 at index \(1000,\)"):
        jax.jit(lambda params: objective.grad(params, (x, labels)))(params)
