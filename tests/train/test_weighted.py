"""Steps follow the weighted objective, and evaluation gives it, whatever the batches."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxnet as jn
from jaxnet.train.data import source
from tests.train.problems import KEY, LINE, LINE_PARAMS, X, Y, assert_close, assert_identical

W = np.where(np.arange(len(X)) < 6, 20, 1).astype(np.float32)
W[-3] = 0
ERRORS = (X @ LINE_PARAMS["w"] - Y)[:, 0].astype(float)


def errors(params, batch):
    return (batch[0] @ params["w"] + params["b"] - batch[1])[:, 0] ** 2


def outside(mean):
    return jax.value_and_grad(lambda params, batch: mean(errors(params, batch), batch[2]))


def stating_its_weight(params, batch):
    weights = batch[2]
    loss = (weights * errors(params, batch)).sum() / jnp.linalg.norm(weights**0.5 + 1e-9) ** 2
    return loss, {"weight": weights.sum()}


SUMMED = optax.GradientTransformation(
    optax.tree.zeros_like, lambda g, total, _: (optax.tree.zeros_like(g), optax.tree.add(total, g))
)
"""It stands still, and adds up the gradients in its state."""

MODELS = {
    "network": jn.Objective(LINE.net, LINE.loss, l2=0.5),
    "outside": outside(lambda e, w: (w * e).sum() / jnp.maximum(w.sum(), 1e-6)),
    "autodiff": jax.value_and_grad(LINE),
    "stated": jax.value_and_grad(stating_its_weight, has_aux=True),
}


@pytest.mark.parametrize("kept", ["arrays", "stream", "file"])
@pytest.mark.parametrize("name", MODELS)
def test_the_steps_of_stochastic_descent_average_to_the_weighted_gradient(
    name, kept, tmp_path, monkeypatch
):
    data = X, Y, W
    if kept == "file":
        monkeypatch.setattr(source, "PIECE_BYTES", 64)
        np.save(tmp_path / "x.npy", X)
        data = np.load(tmp_path / "x.npy", mmap_mode="r"), Y, W
    elif kept == "stream":
        data = lambda epoch: zip(X[:, None], Y[:, None], W[:, None], strict=True)  # noqa: E731
    descent = jn.Descent(MODELS[name], SUMMED, batch_size=1)
    run, history = jn.fit(descent, descent.init(LINE_PARAMS, KEY), data, epochs=1)
    l2 = 0.5 * (name == "network")
    expected = 2 * X.T @ (W * ERRORS) / W.sum() + l2 * LINE_PARAMS["w"][:, 0]
    assert run.opt_state["w"][:, 0] / len(X) == pytest.approx(expected, rel=1e-4)
    penalty = l2 / 2 * (LINE_PARAMS["w"] ** 2).sum()
    assert history.loss == pytest.approx([np.average(ERRORS**2, weights=W) + penalty], rel=1e-5)


def test_only_the_ratios_of_weights_matter_and_epochs_add_up():
    def batches(epoch):
        return [(X[i::3], Y[i::3], W[i::3] * 4**epoch) for i in range(3)]

    descent = jn.Descent(LINE, optax.sgd(0.02), batch_size=5)
    train = partial(jn.fit, descent, descent.init(LINE_PARAMS, KEY))
    assert_close(train((X, Y, W), epochs=2), train((X, Y, 1000 * W), epochs=2))
    first, _ = train(batches, epochs=1)
    assert_identical(jn.fit(descent, first, batches, epochs=1)[0], train(batches, epochs=2)[0])


@pytest.mark.parametrize(
    "mean",
    [
        lambda e, w: (w * e).sum() / w.sum(),
        lambda e, w: jnp.average(e, weights=w),
        lambda e, w: e.mean(where=w > 5),
        lambda e, w: e @ (w / w.sum()) + 0.25,
        lambda e, w: (w * e).mean() / (w.mean() + 1e-9),
        lambda e, w: (w * e).sum() * (1 / jnp.where(w.sum() > 0, w.sum(), 1)),
        jax.jit(lambda e, w: 2 * (w * e).sum() / w.sum()),
        lambda e, w: (w * e).sum() / w.sum() + (w * e**2).sum() * jnp.reciprocal(w.sum()),
        lambda e, w: jax.lax.cond(w.sum() > 0, lambda: (w * e).sum() / w.sum(), lambda: 0.0),
        lambda e, w: ((w * e)[:, None].sum(0) / w[:, None].sum(0)).mean(),
        # These are plain means, whatever the third part is.
        lambda e, w: (w * e).mean(),
        lambda e, w: e.mean(),
        lambda e, w: (e / (1 + w[:, None]).sum(1)).mean(),
    ],
)
def test_an_outside_model_is_evaluated_as_on_all_the_data_at_once(mean):
    whole = mean(errors(LINE_PARAMS, (jnp.asarray(X), Y)), jnp.asarray(W))
    for size in (1, 11):
        got = jn.evaluate(outside(mean), LINE_PARAMS, (X, Y, W), batch_size=size)
        assert got == pytest.approx(float(whole), rel=1e-5)


@pytest.mark.parametrize(
    "mean",
    [
        lambda e, m: e.mean() + (m * e).sum() / jnp.maximum(m.sum(), 1),
        lambda e, m: e.mean(where=m > 0) + e.mean(where=m == 0),
        lambda e, m: ((1 - m).sum() / jnp.maximum(m.sum(), 1) * m * e).mean(),
        lambda e, m: jnp.sqrt((m * e).sum()) / m.sum(),
        lambda e, m: e.mean() / (100 - m.sum()),
    ],
)
def test_a_loss_without_one_weight_takes_the_plain_steps(mean):
    batches = [(X[i::2], Y[i::2], np.float32(X[i::2, 0] > 0.3 * i)) for i in range(2)]
    descent = jn.Descent(outside(mean), SUMMED, batch_size=None)
    run, _ = jn.fit(descent, descent.init(LINE_PARAMS, KEY), lambda _: batches, epochs=1)
    grads = [jax.jit(descent.objective)(LINE_PARAMS, batch)[1] for batch in batches]
    assert_close(run.opt_state, optax.tree.add(*grads))


def test_each_of_its_own_metrics_keeps_its_own_weight():
    def loss(params, batch):
        e, w = errors(params, (batch["x"], batch["y"])), batch["mask"]
        return (w * e).sum() / w.sum(), {"plain": e.mean(), "rest": e.mean(where=w == 0)}

    data, model = {"x": X, "y": Y, "mask": W > 5}, jax.value_and_grad(loss, has_aux=True)
    got = jn.evaluate(model, LINE_PARAMS, data, batch_size=4, metrics={})
    squares = ERRORS**2
    expected = {"loss": squares[:6].mean(), "plain": squares.mean(), "rest": squares[6:].mean()}
    assert got == pytest.approx(expected, rel=1e-5)


def test_accuracy_does_not_guess_whether_a_single_output_is_a_logit():
    x, labels = np.float32([[-1], [0.2], [0.4], [2]]), np.float32([0, 1, 1, 1])

    def accuracy(output, metric=jn.accuracy):
        model = jax.value_and_grad(lambda w, batch: (w, output(w * batch[0])[:, 0]), has_aux=True)
        return jn.evaluate(model, 1.0, (x, labels), metrics={"a": metric})["a"]

    with pytest.raises(ValueError, match="threshold=0"):
        accuracy(lambda z: z)
    assert accuracy(lambda z: z, partial(jn.accuracy, threshold=0)) == 1
    assert accuracy(jax.nn.sigmoid) == 1


def test_a_streams_batches_are_weighed_whole_whatever_the_batch_size():
    fixed = outside(lambda e, w: (w * e).reshape(len(X)).sum() / w.sum())
    descent = jn.Descent(fixed, SUMMED, batch_size=5)
    run, _ = jn.fit(descent, descent.init(LINE_PARAMS, KEY), lambda _: [(X, Y, W)], epochs=1)
    assert run.opt_state["w"][:, 0] == pytest.approx(2 * X.T @ (W * ERRORS) / W.sum(), rel=1e-4)
