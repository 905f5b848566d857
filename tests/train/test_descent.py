from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxnet as jn
from tests.train.problems import (
    ADAM,
    IMAGES,
    KEY,
    LABELS,
    LINE,
    LINE_DESCENT,
    LINE_PARAMS,
    SGD,
    X,
    Y,
    assert_close,
    cnn,
    line_run,
    line_step,
    spy,
)


@pytest.mark.parametrize(
    ("batch_size", "sizes"), [(1, [1] * 23), (5, [5, 5, 5, 5, 3]), (None, [23]), (99, [23])]
)
def test_an_epoch_uses_each_example_once_and_equals_a_numpy_loop(batch_size, sizes):
    descent = jn.Descent(spy, SGD, batch_size=batch_size)
    run = descent.init(LINE_PARAMS, KEY, state=(0, np.zeros(23, int), np.zeros(23, int)))
    params, orders = LINE_PARAMS, set()
    for epoch in (1, 2, 3):
        run, loss = descent.epoch(run, (X, Y, np.arange(23)))
        _, when, uses = map(np.asarray, run.state)
        batches = [np.flatnonzero(when == step) for step in np.unique(when)]
        assert (uses == epoch).all()
        assert [len(rows) for rows in batches] == sizes
        assert (run.epoch, run.step) == (epoch, epoch * len(sizes))
        total = 0
        for rows in batches:
            params, batch_loss = line_step(params, X[rows], Y[rows], 0.1)
            total += batch_loss * len(rows)
        assert_close((run.params, loss), (params, total / 23))
        orders.add(tuple(when - when.min()))
    assert len(orders) == (3 if len(sizes) > 1 else 1)


def test_a_step_is_one_update_and_no_epoch():
    run, loss = LINE_DESCENT.step(line_run(), (X, Y))
    assert_close((run.params, loss), line_step(LINE_PARAMS, X, Y, 0.1))
    assert (run.epoch, run.step) == (0, 1)


def test_each_step_gets_a_new_key():
    def note_key(params, batch, mode):
        return (0.0, jax.random.key_data(mode.key)), params

    descent = jn.Descent(jn.Stateful(note_key), SGD, batch_size=None)
    run, seen = descent.init(0.0, KEY, np.zeros(2, np.uint32)), set()
    for _ in range(4):
        run, _ = descent.step(run, X)
        seen.add(tuple(run.state.tolist()))
    assert len(seen) == 4


def test_a_schedule_and_momentum_follow_the_textbook():
    optimizer = optax.sgd(optax.exponential_decay(0.1, 1, 0.5), momentum=0.9)
    descent = jn.Descent(LINE, optimizer, batch_size=None)
    run, _ = jn.fit(descent, descent.init(LINE_PARAMS, KEY), (X, Y), epochs=4)
    params, velocity = LINE_PARAMS, {"w": 0, "b": 0}
    for step in range(4):
        moved, _ = line_step(params, X, Y, 1)
        velocity = {n: 0.9 * velocity[n] + params[n] - moved[n] for n in params}
        params = {n: params[n] - 0.1 * 0.5**step * velocity[n] for n in params}
    assert_close(run.params, params)


def test_an_optimiser_that_asks_for_the_value_gets_it():
    descent = jn.Descent(LINE, optax.polyak_sgd(), batch_size=None)
    run, _ = descent.step(descent.init(LINE_PARAMS, KEY), (X, Y))
    moved, loss = line_step(LINE_PARAMS, X, Y, 1)
    rate = loss / sum(((moved[n] - LINE_PARAMS[n]) ** 2).sum() for n in moved)
    assert_close(run.params, line_step(LINE_PARAMS, X, Y, rate)[0])


def test_a_line_search_runs_on_the_hand_rules_alone():
    @dataclass(frozen=True)
    class Opaque(jn.Dense):
        def forward(self, params, x, mode):
            return super().forward(jax.lax.stop_gradient(params), x, mode)

    descent = jn.Descent(jn.Objective(Opaque(1), LINE.loss), optax.lbfgs(), batch_size=None)
    run, _ = jn.fit(descent, descent.init(LINE_PARAMS, KEY), (X, Y), epochs=12)
    assert_close(run.params, {"w": np.array([[1], [-2], [0.5]]), "b": np.array([0.3])}, 1e-4)


def test_an_optimiser_may_keep_a_key_or_be_a_plain_object():
    optimizer = optax.MultiSteps(optax.chain(optax.add_noise(0.0, 0.5, KEY), SGD), 2)
    descent = jn.Descent(LINE, optimizer, batch_size=None)
    run, _ = jn.fit(descent, descent.init(LINE_PARAMS, KEY), (X, Y), epochs=2)
    assert_close(run.params, line_step(LINE_PARAMS, X, Y, 0.1)[0])


def test_a_sweep_over_seeds_equals_the_runs_one_by_one():
    def train(key):
        run = LINE_DESCENT.init(LINE_PARAMS, key)
        return jax.lax.scan(lambda run, _: LINE_DESCENT.epoch(run, (X, Y)), run, length=2)

    keys = jax.random.split(KEY, 2)
    runs, losses = jax.jit(jax.vmap(train))(keys)
    for i in range(2):
        run, history = jn.fit(
            LINE_DESCENT, LINE_DESCENT.init(LINE_PARAMS, keys[i]), (X, Y), epochs=2
        )
        assert_close((runs.params["w"][i], losses[i]), (run.params["w"], history.loss))
    assert losses[0, 0] != losses[1, 0]
    with pytest.raises(ValueError, match="stack of runs"):
        jn.fit(LINE_DESCENT, runs, (X, Y), epochs=1)


def test_an_old_style_key_is_the_same_key():
    assert LINE_DESCENT.init(LINE_PARAMS, jax.random.PRNGKey(0)).key == KEY


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_the_training_step_lowers_for_accelerators(platform):
    descent, run = cnn()

    def train(params, key, data):
        run, _ = descent.step(descent.init(params, key), data)
        return descent.epoch(run, data)[0].params

    lower = jax.export.export(jax.jit(train), platforms=[platform])
    exported = lower(run.params, KEY, (IMAGES, LABELS))
    assert exported.platforms == (platform,)
    assert "stablehlo.convolution" in exported.mlir_module()
    assert "callback" not in exported.mlir_module()


def step_with(objective, state=None):
    descent = jn.Descent(objective, SGD, batch_size=None)
    return descent.step(descent.init(LINE_PARAMS, KEY, state), (X, Y))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: jn.Descent(LINE, SGD, batch_size=0), ValueError, "batch_size is 0"),
        (lambda: jn.Descent(LINE, SGD, batch_size=-1), ValueError, "batch_size is -1"),
        (lambda: jn.Descent(LINE, SGD, batch_size=2.5), ValueError, "batch_size is 2.5"),
        (lambda: jn.Descent(LINE, 0.1, batch_size=1), TypeError, "expected an optax optimiser"),
        (lambda: jn.Descent(LINE.net, SGD, batch_size=1), TypeError, "objective is a Dense"),
        (lambda: LINE_DESCENT.init(LINE_PARAMS, 0), TypeError, "key is 0"),
        (lambda: LINE_DESCENT.init({"w": np.ones(2, int)}, KEY), TypeError, r"\['w'\] is int"),
        (lambda: LINE_DESCENT.init({"w": np.nan}, KEY), ValueError, r"\['w'\] holds NaN"),
        (lambda: LINE_DESCENT.step(LINE_PARAMS, (X, Y)), TypeError, "expected a Run"),
        (
            lambda: jn.Descent(LINE, ADAM, batch_size=1).step(line_run(), (X, Y)),
            ValueError,
            "another optimiser",
        ),
        (lambda: step_with(lambda p, b: jnp.zeros(())), TypeError, "jax.value_and_grad"),
        (lambda: step_with(jax.grad(LINE)), TypeError, "jax.value_and_grad"),
        (lambda: step_with(lambda p, b: (b[1], p)), ValueError, r"loss has shape \(23, 1\)"),
        (lambda: step_with(lambda p, b: (0.0, p | {"w": p["b"]})), ValueError, r"grads\['w'\]"),
        (lambda: step_with(jn.Stateful(lambda p, b, m: (0.0, p))), TypeError, "has_aux"),
        (lambda: step_with(jn.Stateful(lambda p, b, m: ((0.0, p), p))), ValueError, "state="),
    ],
)
def test_misuse_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call()
