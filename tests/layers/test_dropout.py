import jax
import numpy as np
import optax
import pytest

import jaxnet as jn

X = np.ones((100, 100), "float32")
TRAIN = jn.Mode(jax.random.key(0), train=True)


def test_drops_at_the_rate_and_keeps_the_mean():
    y = np.asarray(jax.jit(jn.Dropout(0.2))({}, X, TRAIN))
    assert set(y.ravel()) == {0, 1.25}
    assert (y == 0).mean() == pytest.approx(0.2, abs=0.02)


def test_evaluation_is_the_identity_and_needs_no_key():
    np.testing.assert_array_equal(jn.Dropout(0.5)({}, X), X)


def test_training_without_a_key_is_an_error():
    with pytest.raises(jn.LayerError, match=r"dropout_0.*no key"):
        jn.chain(jn.Dropout(0.5))({}, X, jn.Mode(train=True))


def test_the_mask_does_not_depend_on_precision():
    narrow = np.asarray(jax.jit(jn.Dropout(0.5))({}, X, TRAIN))
    with jax.enable_x64(True):
        np.testing.assert_array_equal(jax.jit(jn.Dropout(0.5))({}, np.float64(X), TRAIN), narrow)


def test_each_layer_draws_its_own_mask():
    y = np.asarray(jax.jit(jn.chain(jn.Dropout(0.5), jn.Dropout(0.5)))({}, X, TRAIN))
    assert (y != 0).mean() == pytest.approx(0.25, abs=0.02)


def test_each_step_draws_its_own_mask():
    objective = jn.Objective(jn.chain(jn.Dropout(0.5)), jn.MeanSquaredError())
    descent = jn.Descent(objective, optax.sgd(0), batch_size=None)
    run, losses = descent.init({}, jax.random.key(0)), set()
    for _ in range(3):
        run, loss = descent.step(run, (X.cumsum(1), 0 * X))
        losses.add(float(loss))
    assert len(losses) == 3


def test_a_softmax_before_it_is_still_seen():
    with pytest.raises(ValueError, match="expects logits"):
        jn.Objective(jn.chain(jn.Softmax(), jn.Dropout(0.1)), jn.SoftmaxCrossEntropy())
