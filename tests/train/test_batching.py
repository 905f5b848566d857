"""An outside model's loss over all the data, where its batches' losses do not simply average."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxnet as jn
from jaxnet.train import batching
from tests.train.problems import KEY

X = np.linspace(1, 2, 600, dtype="float32")
Y = np.float32([9] * 3 + [np.nan] * 297 + [1] * 300)
KNOWN = np.nan_to_num(Y)

LOSSES = {
    "nanmean": (jnp.nanmean, np.nanmean, Y),
    "root": (lambda e: e.mean() ** 0.5, lambda e: e.mean() ** 0.5, KNOWN),
    "sum": (jnp.sum, np.sum, KNOWN),
    "largest": (jnp.max, np.max, KNOWN),
}


def model(reduce, has_aux=False):
    return jax.value_and_grad(lambda w, b: reduce((w * b[0] - b[1]) ** 2), has_aux=has_aux)


def in_hundreds(y):
    return lambda _: zip(np.split(X, 6), np.split(y, 6), strict=True)


@pytest.fixture
def too_large(monkeypatch):
    monkeypatch.setattr(batching, "WHOLE_BYTES", 0)


@pytest.mark.parametrize("name", LOSSES)
def test_data_that_fits_is_evaluated_whole(name):
    reduce, plain, y = LOSSES[name]
    expected = plain((X.astype(float) - y) ** 2)
    assert jn.evaluate(model(reduce), 1.0, (X, y)) == pytest.approx(expected, rel=1e-5)
    descent = jn.Descent(model(reduce), optax.sgd(0), batch_size=None)
    _, history = jn.fit(descent, descent.init(1.0, KEY), (X, KNOWN), epochs=1, validation=(X, y))
    assert history.validation_loss == pytest.approx([expected], rel=1e-5)


@pytest.mark.parametrize("name", LOSSES)
def test_other_data_is_refused(name, too_large):
    reduce, _, y = LOSSES[name]
    for data in (X, y), in_hundreds(y):
        with pytest.raises(ValueError, match='"weight"'):
            jn.evaluate(model(reduce), 1.0, data)


def test_validation_is_tested_on_the_trained_model(too_large):
    """At the start, all examples have the same loss."""
    descent = jn.Descent(model(LOSSES["root"][0]), optax.sgd(0.5), batch_size=None)
    with pytest.raises(ValueError, match="'loss' on validation"):
        jn.fit(descent, descent.init(0.0, KEY), (X, X), epochs=3, validation=(X, 0 * X + 1))


def test_batches_that_do_combine_or_state_their_weight_pass(too_large):
    def stated(errors):
        return jnp.nanmean(errors), {"weight": jnp.isfinite(errors).sum()}

    def masked(w, batch):
        return ((w * batch[0] - batch[1]) ** 2).mean(where=batch[1] == batch[1])

    errors = (X.astype(float) - Y) ** 2
    for f, y, expected in (
        (model(stated, has_aux=True), Y, np.nanmean(errors)),
        (jax.value_and_grad(masked), Y, np.nanmean(errors)),
        (model(lambda e: (e - np.mean(X**2)).mean()), 0 * X, 0),
        (model(lambda e: e.reshape(100).mean()), KNOWN, np.mean((X - KNOWN) ** 2)),
    ):
        for data in (X, y), in_hundreds(y):
            assert jn.evaluate(f, 1.0, data, batch_size=100) == pytest.approx(expected, abs=1e-5)


def test_a_metric_is_tested_only_if_it_is_asked_for(too_large):
    f = model(lambda e: (e.mean(), {"worst": e.max()}), has_aux=True)
    assert jn.evaluate(f, 1.0, (X, 0 * X)) == pytest.approx(np.mean(X**2))
    with pytest.raises(ValueError, match="'worst'"):
        jn.evaluate(f, 1.0, (X, 0 * X), metrics={})


def test_a_loss_that_samples_is_not_refused_for_its_noise(too_large):
    def loss(w, x, mode):
        return (w * jax.random.normal(mode.key, x.shape) ** 2).mean(), None

    f = jn.Stateful(jax.value_and_grad(loss, has_aux=True))
    assert jn.evaluate(f, 1.0, X, mode=jn.Mode(KEY)) == pytest.approx(1, abs=0.2)


def test_under_a_transformation_the_data_is_taken_whole(too_large):
    found = jax.vmap(lambda w: jn.evaluate(model(jnp.nanmean), w, (X, Y)))(jnp.ones(2))
    assert found == pytest.approx([np.nanmean((X - Y) ** 2)] * 2, rel=1e-5)


def test_faint_noise_does_not_excuse_a_large_gap(too_large):
    def loss(w, batch, mode):
        return jnp.nanmean((w * batch[0] - batch[1]) ** 2) + jax.random.normal(mode.key) / 1e3, None

    f, y = jn.Stateful(jax.value_and_grad(loss, has_aux=True)), np.where(X < 1.45, Y, 1)
    y[::50] = 9  # so that no batch is all NaN
    with pytest.raises(ValueError, match="in the usual batches"):
        jn.evaluate(f, 1.0, (X, y), mode=jn.Mode(KEY))


def test_a_loss_may_assert_its_batch_size():
    def mean(errors):
        chex.assert_shape(errors, (100,))
        return errors.mean()

    found = jn.evaluate(model(mean), 1.0, (X, 0 * X), batch_size=100)
    assert found == pytest.approx(np.mean(X**2))
