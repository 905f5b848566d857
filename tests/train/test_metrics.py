"""Metrics, weights, early stopping and `on_epoch`."""

from dataclasses import replace

import jax
import numpy as np
import optax
import pytest
from matplotlib import pyplot

import jaxnet as jn
from jaxnet.train import trainer
from tests.train.problems import (
    KEY,
    LABELS,
    LINE,
    LINE_DESCENT,
    LINE_PARAMS,
    X,
    Y,
    assert_close,
    assert_identical,
    line_run,
    line_step,
)

STILL = optax.sgd(0.0)
CLASSES = jn.Objective(jn.Dense(3), jn.SoftmaxCrossEntropy())
PARAMS = {"w": np.float32([[1, 0, 0], [0, 0, 1], [0, 1, 1]]), "b": np.zeros(3, np.float32)}
LOGITS = X.astype(float) @ PARAMS["w"]
RIGHT = LOGITS.argmax(1) == LABELS
LOSSES = np.log(np.exp(LOGITS).sum(1)) - LOGITS[np.arange(23), LABELS]
ACCURACY = {"accuracy": jn.accuracy}
WEIGHTS = np.float32([0] * 12 + list(range(1, 12)))


def standing_still(objective, data, batch_size=5, state=None, **options):
    descent = jn.Descent(objective, STILL, batch_size=batch_size)
    run = descent.init(PARAMS, KEY, state)
    return jn.fit(descent, run, data, epochs=2, validation=data, **options)[1]


def test_metrics_are_exact_over_uneven_batches():
    history = standing_still(CLASSES, (X, LABELS), metrics=ACCURACY)
    assert list(history.metrics) == ["accuracy", "validation_accuracy"]
    assert np.array(list(history.metrics.values())).tolist() == [[RIGHT.mean()] * 2] * 2
    found = jn.evaluate(CLASSES, PARAMS, (X, LABELS), batch_size=5, metrics=ACCURACY)
    assert_close(found, {"loss": LOSSES.mean(), "accuracy": RIGHT.mean()})


def test_weights_count_in_the_losses_and_the_metrics():
    """With batches of 2, some weigh nothing at all."""
    data = X, np.where(WEIGHTS, LABELS, -100), WEIGHTS
    loss, right = (np.average(a, weights=WEIGHTS) for a in (LOSSES, RIGHT))
    history = standing_still(CLASSES, data, batch_size=2, metrics=ACCURACY)
    assert_close(
        np.array(list(history.columns.values()))[:, 1], np.array([loss, loss, right, right])
    )


def test_weights_may_be_for_each_position():
    x, labels, weights = (a[:20].reshape(5, 4, *a.shape[1:]) for a in (X, LABELS, WEIGHTS))
    data = x, np.where(weights, labels, -100), weights
    found = jn.evaluate(CLASSES, PARAMS, data, batch_size=2, metrics=ACCURACY)
    expected = (np.average(a[:20], weights=WEIGHTS[:20]) for a in (LOSSES, RIGHT))
    assert_close([found["loss"], found["accuracy"]], list(expected))


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize(
    ("weights", "message"), [(-WEIGHTS, "-1"), (WEIGHTS + np.inf, "inf"), (0 * WEIGHTS, "all 0")]
)
def test_bad_weights_are_refused(weights, message, streamed):
    data = (lambda epoch: [(X, Y, weights)]) if streamed else (X, Y, weights)
    with pytest.raises(ValueError, match=f"weights.*{message}"):
        jn.fit(LINE_DESCENT, line_run(), data, epochs=1)


def test_accuracy_takes_each_form_of_target():
    assert jn.accuracy(LOGITS, np.eye(3)[LABELS]).tolist() == RIGHT.tolist()
    assert jn.accuracy(LOGITS, LABELS[:, None]).tolist() == RIGHT.tolist()
    assert jn.accuracy(np.c_[[0.2, 0.7]], np.array([0, 0])).tolist() == [1, 0]
    assert np.isnan(jn.accuracy(LOGITS, np.ones((23, 3)))).all()
    logistic = jn.Objective(jn.Dense(1), jn.SigmoidCrossEntropy())
    found = jn.evaluate(logistic, LINE_PARAMS, (X, X.sum(1) > 0), metrics=ACCURACY)
    assert found["accuracy"] == pytest.approx(1)


def test_a_flat_target_meets_a_single_output_row_by_row():
    metrics = {"error": lambda y, target: abs(y - target)}
    found = jn.evaluate(LINE, LINE_PARAMS, (X, Y[:, 0]), metrics=metrics)
    assert_close(found["error"], abs(X @ LINE_PARAMS["w"] - Y).mean())


@pytest.mark.parametrize("own", [False, True])
def test_an_outside_models_metrics_are_weighted_by_position(own):
    def loss(params, batch):
        y = batch[0] @ params["w"]
        aux = {"accuracy": jn.accuracy(y, batch[1]), "weight": batch[2]} if own else y
        return CLASSES(params, batch), aux

    x, labels, weights = (a[2:22].reshape(5, 4, *a.shape[1:]) for a in (X, LABELS, WEIGHTS))
    data, objective = (
        (x, np.where(weights, labels, -100), weights),
        jax.value_and_grad(loss, has_aux=True),
    )
    found = jn.evaluate(objective, PARAMS, data, batch_size=2, metrics={} if own else ACCURACY)
    expected = (np.average(a[2:22], weights=WEIGHTS[2:22]) for a in (LOSSES, RIGHT))
    assert_close([found["loss"], found["accuracy"]], list(expected))


def outside(report):
    def loss(params, batch):
        y = batch[0] @ params["w"]
        losses = optax.softmax_cross_entropy_with_integer_labels(y, batch[1])
        return report(losses, y, jn.accuracy(y, batch[1]), *batch[2:])

    return jax.value_and_grad(loss, has_aux=True)


@pytest.mark.parametrize(
    ("report", "metrics"),
    [
        (lambda losses, y, right: (losses.mean(), {"accuracy": right.mean()}), {}),
        (lambda losses, y, right: (losses.mean(), {"accuracy": right}), {}),
        (lambda losses, y, right: (losses.mean(), y), ACCURACY),
    ],
)
def test_an_outside_model_reports_through_has_aux(report, metrics):
    found = jn.evaluate(outside(report), PARAMS, (X, LABELS), batch_size=5, metrics=metrics)
    assert_close(found, {"loss": LOSSES.mean(), "accuracy": RIGHT.mean()})


@pytest.mark.slow
def test_a_stateful_model_reports_its_metrics_and_its_weights():
    inner = outside(
        lambda losses, y, right, w: (losses @ w / w.sum(), {"accuracy": right, "weight": w})
    )

    def counting(params, batch, mode):
        (loss, aux), grads = inner(params, batch)
        return (loss, (mode.state + 1, aux)), grads

    stop = jn.EarlyStopping(5, "validation_accuracy")
    data = X, LABELS, WEIGHTS + 1
    history = standing_still(jn.Stateful(counting, has_aux=True), data, state=0, stop=stop)
    loss, right = (np.average(a, weights=WEIGHTS + 1) for a in (LOSSES, RIGHT))
    assert_close(
        np.array(list(history.columns.values()))[:, 1], np.array([loss, loss, right, right])
    )


@pytest.mark.parametrize(
    ("objective", "options", "message"),
    [
        (CLASSES, {"metrics": [jn.accuracy]}, "expected a dict"),
        (CLASSES, {"metrics": {"accuracy": "accuracy"}}, "expected a function"),
        (CLASSES, {"metrics": {"loss": jn.accuracy}}, "named 'loss'"),
        (CLASSES, {"metrics": {"m": lambda y, t: y.mean()}}, r"'m' gave shape \(\)"),
        (jax.value_and_grad(CLASSES), {"metrics": ACCURACY}, "has_aux"),
        (outside(lambda losses, y, _: (losses.mean(), {"mean": y.mean(0)[:2]})), {}, "Stateful"),
        (CLASSES, {"stop": 3}, "expected jaxnet.EarlyStopping"),
        (CLASSES, {"stop": jn.EarlyStopping(3, "accuracy")}, "watches 'accuracy', expected"),
        (CLASSES, {"on_epoch": []}, "on_epoch is"),
    ],
)
def test_misuse_is_named(objective, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        standing_still(objective, (X, LABELS), **options)


FULL = replace(LINE_DESCENT, batch_size=None)
HALFWAY = X, Y / 2
"""Training passes these targets on its way, so their loss falls and then rises."""


def overshoot(epochs=100, stop=jn.EarlyStopping(3), **options):  # noqa: B008
    return jn.fit(FULL, line_run(), (X, Y), epochs=epochs, validation=HALFWAY, stop=stop, **options)


def test_early_stopping_returns_the_best_run_and_the_whole_history(monkeypatch):
    params, losses = [LINE_PARAMS], []
    for _ in range(20):
        params.append(line_step(params[-1], X, Y, 0.1)[0])
        losses.append(line_step(params[-1], *HALFWAY, 0)[1])
    best = int(np.argmin(losses)) + 1
    run, history = overshoot()
    assert run.epoch == best > 1
    assert_close(
        (run.params, history.validation_loss), (params[best], np.array(losses[: best + 3]))
    )
    assert_identical(overshoot(best + 1)[0], run)
    monkeypatch.setattr(trainer, "STRETCH_SECONDS", 1e9)
    assert_identical(overshoot(), (run, history))


def test_early_stopping_resumes_from_any_epoch_with_one_file(tmp_path):
    expected = overshoot()
    for epochs in range(1, len(expected[1].loss)):
        overshoot(epochs, checkpoint=tmp_path)
    assert_identical([overshoot(checkpoint=tmp_path) for _ in range(2)], [expected] * 2)
    (file,) = tmp_path.iterdir()
    assert_identical(jn.load(file, line_run()), expected[0])
    jn.fit(FULL, expected[0], (X, Y), epochs=1, checkpoint=tmp_path)  # a sequel may join


def test_a_named_metric_is_watched_in_its_own_direction():
    metrics = {"score": lambda y, target: -((y - target) ** 2)}
    stop = jn.EarlyStopping(3, "validation_score", mode="max")
    assert overshoot(stop=stop, metrics=metrics)[0].epoch == overshoot()[0].epoch
    assert len(overshoot(stop=jn.EarlyStopping(2, min_delta=99))[1].loss) == 3
    with pytest.raises(ValueError, match="'min' or 'max'"):
        jn.EarlyStopping(3, "validation_score")
    with pytest.raises(ValueError, match="pass validation data"):
        jn.fit(FULL, line_run(), (X, Y), epochs=1, stop=jn.EarlyStopping(3))


@pytest.mark.slow
def test_divergence_keeps_the_best_run_too():
    descent = replace(FULL, optimizer=optax.sgd(lambda step: 0.1 / (step != 9)))
    with pytest.raises(jn.DivergenceError) as caught:
        jn.fit(
            descent,
            descent.init(LINE_PARAMS, KEY),
            (X, Y),
            epochs=99,
            validation=HALFWAY,
            stop=jn.EarlyStopping(50),
        )
    assert (caught.value.run.epoch, caught.value.best.epoch) == (9, overshoot()[0].epoch)


def test_on_epoch_sees_each_epoch_and_changes_nothing():
    seen = []
    result = overshoot(4, None, on_epoch=lambda *both: seen.append(both))
    assert_identical(seen, [overshoot(epochs, None) for epochs in range(1, 5)])
    assert_identical(result, seen[-1])


def test_an_error_in_on_epoch_costs_no_epoch(tmp_path):
    with pytest.raises(ZeroDivisionError):
        overshoot(9, None, checkpoint=tmp_path, on_epoch=lambda run, _: 1 / (3 - int(run.epoch)))
    assert jn.load(tmp_path / "from-epoch-0.safetensors", line_run()).epoch == 3


def test_the_plot_has_a_panel_for_each_quantity():
    history = jn.History(np.array([9, 0.1]), np.array([8, 0.2]), {"$top": np.array([0.5, 0.7])})
    figure = history.plot()
    figure.canvas.draw()
    drawn = [[line.get_xydata().tolist() for line in panel.lines] for panel in figure.axes]
    assert drawn == [[[[1, 9], [2, 0.1]], [[1, 8], [2, 0.2]]], [[[1, 0.5], [2, 0.7]]]]
    assert [(p.get_ylabel(), p.get_yscale()) for p in figure.axes] == [
        ("loss", "log"),
        ("$top", "linear"),
    ]
    pyplot.close(figure)


@pytest.mark.slow
def test_metrics_come_through_the_gram_blocks():
    x = np.random.RandomState(0).normal(size=(83, 600)).astype(np.float32) / 20
    net = jn.chain(jn.Dense(128), jn.Tanh(), jn.Dense(1))
    params = net.init(KEY, x)
    metrics = {"square": lambda y, target: (y - target) ** 2}
    descent = jn.Descent(replace(LINE, net=net), optax.sgd(0.01), batch_size=4)
    data = x, x[:, :1], 1 + x[:, 1] ** 2
    assert descent.objective.gram_blocks(descent.optimizer, params, data, 4)
    run, history = jn.fit(descent, descent.init(params, KEY), data, epochs=2, metrics=metrics)
    plain = replace(descent, objective=jax.value_and_grad(descent.objective))
    assert_close(run.params, jn.fit(plain, plain.init(params, KEY), data, epochs=2)[0].params)
    assert_close(history.metrics["square"], history.loss)
