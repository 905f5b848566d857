import pickle

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen

import jaxnet as jn
from jaxnet.train import trainer
from tests.train.problems import (
    ADAM,
    KEY,
    LABELS,
    LINE,
    LINE_DESCENT,
    LINE_PARAMS,
    SGD,
    X,
    Y,
    assert_close,
    assert_identical,
    before_each_stretch,
    compilations,
    line_run,
    line_step,
    mlp,
    random_params,
)

DESCENT = jn.Descent(mlp(), ADAM, batch_size=5)
PARAMS = random_params(mlp().net, X)
DATA = X, LABELS


def start(seed=0):
    return DESCENT.init(PARAMS, jax.random.key(seed))


def test_the_key_decides_the_run():
    first, again, other = (jn.fit(DESCENT, start(seed), DATA, epochs=3) for seed in (0, 0, 1))
    assert_identical(first, again)
    assert (first[1].loss != other[1].loss).all()


def test_five_epochs_and_five_more_are_ten():
    half, early = jn.fit(DESCENT, start(), DATA, epochs=5)
    run, late = jn.fit(DESCENT, half, DATA, epochs=5)
    history = jn.History(np.concatenate([early.loss, late.loss]))
    assert_identical((run, history), jn.fit(DESCENT, start(), DATA, epochs=10))
    assert (run.epoch, run.step) == (10, 50)


def test_no_epochs_change_nothing():
    assert_identical(jn.fit(DESCENT, start(), DATA, epochs=0), (start(), jn.History(np.zeros(0))))


def test_a_second_call_or_an_equal_network_and_optimiser_compiles_nothing():
    run, _ = jn.fit(DESCENT, start(), DATA, epochs=1)
    twin = jn.Descent(mlp(), optax.adam(0.01), batch_size=5)
    on_device = jax.device_put(DATA)
    with compilations() as compiled:
        jn.fit(DESCENT, run, DATA, epochs=7)
        jn.fit(twin, twin.init(PARAMS, KEY), on_device, epochs=30)
        assert not compiled
        jax.jit(lambda x: x + 1)(X)
        assert len(compiled) == 1


def test_python_runs_neither_per_step_nor_per_epoch(monkeypatch):
    calls = []
    before_each_stretch(monkeypatch, lambda *stretch: calls.append(stretch))
    monkeypatch.setattr(trainer, "STRETCH_SECONDS", 1e9)
    _, history = jn.fit(LINE_DESCENT, line_run(), (X, Y), epochs=2000)
    assert (len(calls), len(history.loss)) == (3, 2000)


def test_the_callers_arrays_stay_usable():
    run, data = start(), jax.device_put(DATA)
    trained = jn.fit(DESCENT, run, data, epochs=2)
    assert_identical((run, data[0]), (start(), X))
    assert_identical(trained, jn.fit(DESCENT, run, DATA, epochs=2))


@pytest.mark.parametrize(
    ("dtype", "tolerance"), [("float32", 1e-5), ("float64", 1e-12), ("bfloat16", 3e-2)]
)
def test_training_and_validation_follow_numpy_in_each_dtype(dtype, tolerance):
    x, y, params = jax.tree.map(lambda a: a.astype(jnp.dtype(dtype)), (X, Y, LINE_PARAMS))
    descent = jn.Descent(LINE, SGD, batch_size=None)
    with jax.enable_x64(dtype == "float64"):
        run = descent.init(params, KEY)
        run, history = jn.fit(descent, run, (x, y), epochs=5, validation=(x[:7], y[:7]))
    assert {leaf.dtype.name for leaf in run.params.values()} == {dtype}
    x, y, params = jax.tree.map(lambda a: a.astype(float), (x, y, params))
    for epoch in range(5):
        params, loss = line_step(params, x, y, 0.1)
        expected = loss, line_step(params, x[:7], y[:7], 0)[1]
        assert_close((history.loss[epoch], history.validation_loss[epoch]), expected, tolerance)
    assert_close(jax.tree.map(lambda a: np.asarray(a, float), run.params), params, tolerance)


def test_validation_is_in_evaluation_mode():
    run, history = jn.fit(DESCENT, start(), DATA, epochs=2, validation=DATA)
    expected = jax.jit(mlp())(run.params, DATA, jn.Mode(state=run.state))
    assert_close(history.validation_loss[-1], expected)


def test_data_may_be_any_pytree():
    def loss(params, batch):
        x = jnp.concatenate([batch["x"][0], batch["x"][1]], axis=1)
        return ((x @ params["w"] + params["b"] - batch["y"]) ** 2).mean()

    descent = jn.Descent(jax.value_and_grad(loss), SGD, batch_size=5)
    data = {"x": [X[:, :1], jnp.asarray(X[:, 1:])], "y": Y.astype(float), "none": None}
    expected = jn.fit(LINE_DESCENT, line_run(), (X, Y), epochs=2)
    run, history = jn.fit(descent, descent.init(LINE_PARAMS, KEY), data, epochs=2)
    assert_close((run.params, history), (expected[0].params, expected[1]))


def test_an_equinox_model_trains():
    params, static = eqx.partition(eqx.nn.Linear(3, 1, key=KEY), eqx.is_inexact_array)

    def output(params, x):
        return jax.vmap(eqx.combine(params, static))(x)

    objective = jax.value_and_grad(lambda p, batch: ((output(p, batch[0]) - batch[1]) ** 2).mean())
    descent = jn.Descent(objective, SGD, batch_size=5)
    run, _ = jn.fit(descent, descent.init(params, KEY), (X, Y), epochs=40)
    assert_close(jn.predict(output, run, X), Y)


def test_a_flax_model_trains_with_dropout_and_batch_norm():
    class Model(linen.Module):
        @linen.compact
        def __call__(self, x, train):
            x = linen.BatchNorm(not train, momentum=0.5)(x)
            return linen.Dense(1)(linen.Dropout(0.1)(x, not train))

    def loss(params, batch, mode):
        y, state = Model().apply(
            {"params": params, **mode.state},
            batch[0],
            mode.train,
            rngs={"dropout": mode.key},
            mutable=["batch_stats"],
        )
        return ((y - batch[1]) ** 2).mean(), state

    variables = jax.jit(Model().init, static_argnums=2)(KEY, X, False)
    descent = jn.Descent(jn.Stateful(jax.value_and_grad(loss, has_aux=True)), SGD, batch_size=None)
    run = descent.init(variables.pop("params"), KEY, state=variables)
    run, history = jn.fit(descent, run, (X, Y), epochs=60, validation=(X, Y))
    assert_close(run.state["batch_stats"]["BatchNorm_0"], {"mean": X.mean(0), "var": X.var(0)})
    assert history.validation_loss[-1] < 0.05 * Y.var()
    assert history.loss[-20:].mean() > 2 * history.validation_loss[-20:].mean()  # dropout's noise


def test_divergence_names_the_epoch_and_keeps_the_last_finite_run():
    descent = jn.Descent(LINE, optax.sgd(100.0), batch_size=None)
    with pytest.raises(jn.DivergenceError) as caught:
        jn.fit(descent, line_run(), (X, Y), epochs=100)
    params, losses = LINE_PARAMS, []
    while (step := line_step(params, X, Y, 100))[1] * len(X) < np.finfo(np.float32).max:
        params = step[0]
        losses.append(step[1])
    error = pickle.loads(pickle.dumps(caught.value))
    assert error.epoch == len(losses) + 1
    assert f"epoch {len(losses) + 1}:" in str(error)
    assert_close((error.run.params, error.history.loss), (params, np.array(losses)), 1e-4)


def spoilt(array, value):
    array = array.astype(np.float32)
    array[17] = value
    return array


BAD_DATA = [
    ((X, LABELS + 1), "counted from 0"),
    ((X, LABELS - 1), "hold -1"),
    ((X, spoilt(LABELS, 0.5)), "hold 0.5"),
    ((X, spoilt(LABELS, np.nan)), "NaN"),
    ((X, LABELS[:-1]), "same length"),
    ((X[:0], LABELS[:0]), "no examples"),
    ((spoilt(X, np.nan), LABELS), r"\[0\] holds NaN at index \(17, 0\)"),
    ((spoilt(X, np.inf), LABELS), r"\[0\] holds inf at index \(17, 0\)"),
    ((X.astype(np.uint8), LABELS), "dense_0.*uint8"),
    ((X[:, :2], LABELS), "dense_0.*shape"),
    (([[1.0], [2.0, 3.0]], LABELS), "cannot be read as one array"),
    (X, "pair"),
]


@pytest.mark.parametrize(("data", "message"), BAD_DATA)
def test_bad_data_is_named(data, message):
    with pytest.raises((ValueError, TypeError), match=message):
        jn.fit(DESCENT, start(), data, epochs=2)
    with pytest.raises((ValueError, TypeError), match=message):
        jn.fit(DESCENT, start(), DATA, epochs=2, validation=data)
    with pytest.raises((ValueError, TypeError), match=message):
        jn.evaluate(DESCENT.objective, start(), data)


@pytest.mark.ci
def test_other_forms_of_the_same_targets_give_the_same_run():
    run, history = jn.fit(DESCENT, start(), (X, LABELS[:, None].astype(float)), epochs=1)
    assert_close(history, jn.fit(DESCENT, start(), DATA, epochs=1)[1])
    run, _ = jn.fit(LINE_DESCENT, line_run(), (X, Y[:, 0]), epochs=1)
    assert_close(run, jn.fit(LINE_DESCENT, line_run(), (X, Y), epochs=1)[0])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jn.fit(DESCENT, start(), DATA, epochs=-1), "epochs is -1"),
        (lambda: jn.fit(DESCENT, start(), DATA, epochs=1e3), "epochs is 1000.0"),
        (lambda: jn.fit(DESCENT, PARAMS, DATA, epochs=1), "expected a Run"),
        (lambda: jn.fit(LINE, start(), DATA, epochs=1), "expected a Descent"),
        (lambda: jn.fit(DESCENT, start(), DATA, epochs=1, mesh=jax.devices()), "expected a jax"),
        (lambda: jax.jit(lambda r: jn.fit(DESCENT, r, DATA, epochs=1))(start()), "descent.epoch"),
    ],
)
def test_misuse_is_named(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


def test_an_objective_without_a_hash_trains():
    objective = eqx.filter_value_and_grad(lambda params, batch: LINE(params, batch))
    descent = jn.Descent(objective, SGD, batch_size=5)
    run, _ = jn.fit(descent, line_run(), (X, Y), epochs=1)
    assert_close(run, jn.fit(LINE_DESCENT, line_run(), (X, Y), epochs=1)[0])
    assert jn.evaluate(objective, run, (X, Y)) == pytest.approx(LINE(run.params, (X, Y)))


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ((X, np.full(len(X), 3_000_000_000)), r"data\[1\] holds 3000000000, .* int32"),
        ((X.astype(object), Y), r"data\[0\] has dtype object"),
        ((X.astype(">f4"), Y), "native byte order"),
    ],
)
def test_data_that_jax_would_mangle_is_refused(data, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jn.fit(LINE_DESCENT, line_run(), data, epochs=1)


def test_a_softmax_of_one_output_is_refused():
    objective = jn.Objective(jn.chain(jn.Dense(1), jn.Softmax()), jn.BinaryCrossEntropy())
    with pytest.raises(ValueError, match="always 1"):
        jn.evaluate(objective, {"dense_0": LINE_PARAMS}, (X, Y > 0))


def test_parameters_left_over_from_a_swap_are_refused():
    with pytest.raises(jn.LayerError, match=r"dense_0 \(Tanh\).*no parameters"):
        jn.predict(jn.chain(jn.Dense(1)).replace(dense_0=jn.Tanh()), {"dense_0": LINE_PARAMS}, X)


def test_half_precision_data_learns_as_float32_does():
    def final_loss(x):
        descent = jn.Descent(LINE, optax.adam(1e-4), batch_size=None)
        run = descent.init(LINE.net.init(KEY, x), KEY)
        return jn.fit(descent, run, (x, Y), epochs=5000)[1].loss[[0, -1]]

    full, half = final_loss(X), final_loss(X.astype(jnp.bfloat16))
    assert full[1] < 0.7 * full[0]
    np.testing.assert_allclose(half, full, rtol=0.02)


@pytest.mark.ci
def test_nothing_relies_on_rank_promotion(tmp_path):
    data, options = (X, LABELS, Y[:, 0] ** 2), {"metrics": {"accuracy": jn.accuracy}, "epochs": 2}
    expected = jn.fit(DESCENT, start(), data, validation=data, **options)
    with jax.numpy_rank_promotion("raise"):
        got = jn.fit(DESCENT, start(), data, validation=data, checkpoint=tmp_path, **options)
        assert jn.minimize(LINE, LINE_PARAMS, (X, Y), max_iter=50).converged
    assert_close(got, expected)


def test_an_input_without_a_feature_axis_is_told_to_add_one():
    with pytest.raises(ValueError, match="axis"):
        jn.fit(LINE_DESCENT, line_run(), (X[:, 0], Y), epochs=1)
