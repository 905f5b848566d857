"""A checkpoint is resumed by the computation that wrote it, and by no other."""

import shutil
from dataclasses import dataclass, replace
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxnet as jn
from jaxnet.train import trainer
from jaxnet.train.checkpoints import identity, replay
from tests.train.problems import (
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
    line_run,
    mlp,
    random_params,
)

FIRST = "from-epoch-0.safetensors"
SAME = {"metrics": {"accuracy": jn.accuracy}, "stop": jn.EarlyStopping(3), "validation": (X, Y)}


@pytest.fixture
def trained(monkeypatch):
    calls = []
    before_each_stretch(monkeypatch, lambda finished, epochs: calls.append(epochs))
    return calls


def train(folder, epochs, objective=LINE, optimizer=SGD, params=LINE_PARAMS, **options):
    descent = jn.Descent(objective, optimizer, batch_size=5)
    run = descent.init(params, KEY)
    return jn.fit(descent, run, (X, Y), epochs=epochs, checkpoint=folder, **options)


def of_errors(loss):
    return jax.value_and_grad(lambda p, b: loss(b[0] @ p["w"] + p["b"] - b[1]).mean())


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    train(folder, 3, of_errors(lambda e: optax.huber_loss(e, delta=100.0)), rate_until(10**6))
    return folder


def rate_until(step, decay=0.0):
    rate = optax.piecewise_constant_schedule(0.1, {step: 0.5})
    large = optax.add_decayed_weights(decay, lambda p: jax.tree.map(lambda a: a.size > 2, p))
    return optax.chain(large, optax.sgd(rate))


def huber(e):
    return optax.huber_loss(e, delta=100.0)


@pytest.mark.parametrize(
    ("loss", "optimizer", "message"),
    [
        (lambda e: optax.huber_loss(e, delta=101.0), rate_until(10**6), "network or loss"),
        (lambda e: huber(jnp.clip(e, -1e6, 1e6)), rate_until(10**6), "network or loss"),
        (lambda e: huber(e) * (1 + (len(e) == 3)), rate_until(10**6), "network or loss"),
        (huber, rate_until(10**6 + 1), "optimiser or schedule"),
        (huber, rate_until(10**6, decay=1e-12), "optimiser or schedule"),
    ],
)
def test_a_change_is_refused_even_if_training_has_not_met_it(loss, optimizer, message, saved):
    with pytest.raises(jn.CheckpointError, match=f"another {message}"):
        train(saved, 3, of_errors(loss), optimizer)


def test_the_same_computation_in_other_words_trains_nothing(saved, trained):
    def reworded(errors):
        jax.debug.print("{}", errors.max())
        return jax.jit(huber)(errors)

    assert train(saved, 3, of_errors(reworded), rate_until(10**6))[0].epoch == 3
    assert not trained


@dataclass(frozen=True)
class StraightThrough(jn.Tanh):
    def backward(self, params, saved, dy):
        return {}, dy


@pytest.mark.slow
def test_a_changed_layer_is_refused_on_half_precision_data(tmp_path):
    data = X.astype(jnp.bfloat16), LABELS

    def train(**swaps):
        descent = jn.Descent(replace(mlp(), net=mlp().net.replace(**swaps)), SGD, batch_size=None)
        run = descent.init(random_params(mlp().net, X), KEY)
        jn.fit(descent, run, data, epochs=1, checkpoint=tmp_path)

    train()
    for swap in ({"tanh_0": StraightThrough()}, {"batch_norm_0": jn.BatchNorm(eps=2e-5)}):
        with pytest.raises(jn.CheckpointError, match="another network"):
            train(**swap)


def test_the_start_may_differ_in_its_last_bits_and_no_more(tmp_path):
    w = X[:3, :1]
    train(tmp_path, 1, params=LINE_PARAMS | {"w": w})
    assert train(tmp_path, 2, params=LINE_PARAMS | {"w": np.nextafter(w, 9)})[0].epoch == 2
    for other in (w + np.c_[[0, 1e-4, 0]], w[::-1]):
        with pytest.raises(jn.CheckpointError, match="another start"):
            train(tmp_path, 2, params=LINE_PARAMS | {"w": other})


@pytest.mark.ci
def test_other_metrics_or_another_stop_are_refused(tmp_path):
    two = {"square": lambda y, t: y * y} | SAME["metrics"]
    train(tmp_path / "two", 1, metrics=two)
    train(tmp_path / "two", 1, metrics=dict(reversed(two.items())))
    train(tmp_path, 1, **SAME)
    for change, message in [
        ({"metrics": None}, "another set of metrics"),
        ({"metrics": {"accuracy": lambda y, t: y > t}}, "another metric"),
        ({"stop": jn.EarlyStopping(4)}, "another rule for early stopping"),
    ]:
        with pytest.raises(jn.CheckpointError, match=message):
            train(tmp_path, 2, **SAME | change)


@pytest.mark.ci
def test_a_callback_fires_for_real_steps_alone(tmp_path):
    calls = []

    def update(grads, params):
        jax.debug.callback(lambda: calls.append(1))
        return jax.tree.map(lambda g: -0.1 * g, grads)

    for epochs in (1, 2):
        train(tmp_path, epochs, optimizer=optax.stateless(update))
    jax.effects_barrier()
    assert len(calls) == 10


@pytest.mark.slow
def test_what_a_callback_computes_is_known_by_training_again(tmp_path):
    def on_the_host(rate):
        def scaled(g):
            return jax.pure_callback(lambda g: np.float32(-rate) * np.asarray(g), g, g)

        return optax.stateless(lambda grads, _: jax.tree.map(scaled, grads))

    train(tmp_path, 2, optimizer=on_the_host(0.1))
    with pytest.raises(jn.CheckpointError, match="trained again"):
        train(tmp_path, 3, optimizer=on_the_host(0.2))
    assert_close(train(tmp_path, 3, optimizer=on_the_host(0.1))[1], train(None, 3)[1])


@pytest.mark.ci
def test_after_an_upgrade_the_first_epochs_decide(tmp_path, monkeypatch, trained):
    train(tmp_path, 60)
    monkeypatch.setattr(jax, "__version__", "99")
    with pytest.raises(jn.CheckpointError, match="trained again"):
        train(tmp_path, 61, optimizer=optax.sgd(0.101))
    trained.clear()
    monkeypatch.setattr(replay, "RETRAINING_SECONDS", 0)
    monkeypatch.setattr(trainer, "STRETCH_SECONDS", 0)
    resumed = train(tmp_path, 61, jax.value_and_grad(LINE))  # traced and rounded otherwise
    assert sum(trained) <= 3 * 52 + 1  # 256 steps again, and perhaps from each nudge
    assert_close(resumed[1], train(None, 61)[1])


@pytest.mark.slow
def test_a_run_that_amplifies_rounding_is_not_refused_for_it(tmp_path, monkeypatch):
    """As on a GPU, whose sums come in another order each time."""

    def chaotic(noise):
        def objective(theta, batch):
            return theta[0], theta - 3.9 * theta * (1 - theta) * (1 + noise)

        return jn.Descent(objective, optax.sgd(1.0), batch_size=1)

    run = chaotic(0).init(np.float32([0.3]), KEY)
    _, history = jn.fit(chaotic(0), run, X, epochs=4, checkpoint=tmp_path)
    assert abs(jn.fit(chaotic(2e-7), run, X, epochs=4)[1].loss - history.loss).max() > 1e-3
    monkeypatch.setattr(identity, "_source_digest", lambda: "another")
    assert jn.fit(chaotic(2e-7), run, X, epochs=5, checkpoint=tmp_path)[0].epoch == 5


@pytest.mark.slow
def test_a_short_run_is_trained_again_to_its_end(tmp_path, monkeypatch):
    def late_drop(factor):
        return optax.sgd(optax.piecewise_constant_schedule(0.001, {300: factor}))

    train(tmp_path, 70, optimizer=late_drop(0.1))
    monkeypatch.setattr(jax, "__version__", "99")
    with pytest.raises(jn.CheckpointError, match="trained again"):
        train(tmp_path, 70, optimizer=late_drop(1.0))


@pytest.mark.slow
def test_each_shape_in_a_stream_counts(tmp_path):
    def train(cut):
        descent = jn.Descent(of_errors(lambda e: e[:cut] ** 2), SGD, batch_size=None)
        run, batches = descent.init(LINE_PARAMS, KEY), [(X[:4], Y[:4]), (X, Y)]
        return jn.fit(descent, run, lambda epoch: batches, epochs=1, checkpoint=tmp_path)

    assert_identical(train(23), train(99))
    with pytest.raises(jn.CheckpointError, match=r"batches of data float32\(23, 3\)"):
        train(8)


def stored_call(folder, epochs, activation=jn.Tanh(), rate=0.01, **options):  # noqa: B008
    """The call that wrote version_1/from-epoch-0.safetensors, with 2 epochs on jax 0.10."""
    net = jn.chain(jn.Dense(2), jn.Tanh(), jn.Dense(1)).replace(tanh_0=activation)
    params = {
        "dense_0": {"w": X[:2].T / 2, "b": np.zeros(2, np.float32)},
        "dense_1": {"w": X[2:4, :1], "b": np.zeros(1, np.float32)},
    }
    optimizer = optax.chain(
        optax.clip_by_global_norm(1), optax.adamw(optax.cosine_decay_schedule(rate, 5000))
    )
    descent = jn.Descent(jn.Objective(net, LINE.loss, l2=0.01), optimizer, batch_size=None)
    data = X, X[:, :1]
    run = descent.init(params, KEY)
    return jn.fit(descent, run, data, epochs=epochs, validation=data, checkpoint=folder, **options)


def test_a_version_1_checkpoint_still_resumes(tmp_path, trained):
    shutil.copy(Path(__file__).parent / "version_1" / FIRST, tmp_path)
    resumed = stored_call(tmp_path, 5)
    assert sum(trained) == 2 + 3
    assert_close(resumed, stored_call(None, 5))
    assert_identical(stored_call(tmp_path, 5), resumed)


@pytest.mark.slow
@pytest.mark.parametrize("change", [{"activation": jn.Sigmoid()}, {"rate": 0.0101}])
def test_a_version_1_checkpoint_refuses_another_run(change, tmp_path):
    shutil.copy(Path(__file__).parent / "version_1" / FIRST, tmp_path)
    with pytest.raises(jn.CheckpointError, match="trained again"):
        stored_call(tmp_path, 5, **change)


def version_2_call(folder, epochs):
    """The call that wrote version_2/from-epoch-0.safetensors, with 4 epochs on jax 0.10.

    Its validation loss is least after the first epoch, so the file holds two runs.
    """

    def batches(epoch):
        return [
            (x, y)
            for x, y in zip(*(np.split(a[epoch:][:12], 3) for a in (X, X[:, :1])), strict=True)
        ]

    return jn.fit(
        *(LINE_DESCENT, line_run(), batches),
        epochs=epochs,
        validation=(X, -X[:, :1]),
        metrics={"error": lambda y, target: abs(y - target)},
        stop=jn.EarlyStopping(5),
        checkpoint=folder,
    )


def test_a_version_2_checkpoint_still_resumes(tmp_path):
    shutil.copy(Path(__file__).parent / "version_2" / FIRST, tmp_path)
    assert jn.load(tmp_path / FIRST, line_run()).epoch == 1
    run, history = version_2_call(tmp_path, 9)
    assert (run.epoch, len(history.metrics["validation_error"])) == (1, 6)
    assert_close((run, history), version_2_call(None, 9))
