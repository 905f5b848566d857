"""Training neither stands still in silence nor loses what it has done."""

import fcntl
import multiprocessing
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from optax import contrib

import jaxnet as jn
from jaxnet.train.checkpoints import identity
from jaxnet.train.checkpoints.disk import locked
from jaxnet.train.rounding import rounded_like
from tests.train.problems import (
    KEY,
    LINE,
    LINE_PARAMS,
    SGD,
    X,
    Y,
    assert_close,
    assert_identical,
    random_params,
)

FIRST = "from-epoch-0.safetensors"


def started(optimizer=SGD, params=LINE_PARAMS, objective=LINE, batch_size=5):
    descent = jn.Descent(objective, optimizer, batch_size=batch_size)
    return descent, descent.init(params, KEY)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_half_precision_parameters_take_steps_smaller_than_their_spacing(dtype):
    """Under a constant gradient, Adam moves each entry by its rate at every step."""
    slope = jax.value_and_grad(lambda w, batch: w.astype("float32").sum())
    descent, run = started(optax.adam(1e-4, eps=1e-4), jnp.full(500, 1.5, dtype), slope, None)
    run, _ = jn.fit(descent, run, X, epochs=2000)
    assert run.params.dtype == dtype
    assert np.asarray(run.params, float).mean() == pytest.approx(1.3, abs=0.01)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_rounding_at_random_leaves_alone_what_the_dtype_holds(dtype):
    held = jnp.array([0, 1, -1, 2, 0.3, -1e-3, 1e-6, 6e4, np.inf, -np.inf] * 50, dtype)
    assert_identical(rounded_like(KEY, held.astype("float32"), held), held)


@pytest.mark.parametrize("as_stream", [False, True])
def test_a_plateau_of_less_than_an_epoch_is_refused(as_stream):
    def train(size):
        plateau = contrib.reduce_on_plateau(accumulation_size=size)
        batches = [(X[i::8], Y[i::8]) for i in range(8)]
        data = (lambda epoch: batches) if as_stream else (X, Y)
        return jn.fit(*started(optax.chain(SGD, plateau), batch_size=3), data, epochs=1)

    with pytest.raises(ValueError, match="accumulation_size"):
        train(3)
    assert optax.tree.get(train(8)[0].opt_state, "scale") == 1


def test_an_infinity_that_a_frozen_layer_would_hide_is_refused():
    net, x = jn.chain(jn.Dense(2), jn.Tanh(), jn.Dense(1)), X.copy()
    x[7, 1] = np.inf
    frozen = optax.partition({0: optax.set_to_zero(), 1: SGD}, {"dense_0": 0, "dense_1": 1})
    objective = jn.Objective(net, LINE.loss)
    for model in (objective, jax.value_and_grad(objective)):
        descent, run = started(frozen, random_params(net, X), model)
        for data in ((x, Y), lambda epoch: [(x, Y)]):
            with pytest.raises(ValueError, match=r"holds inf at index \(7, 1\)"):
                jn.fit(descent, run, data, epochs=1)
        assert np.isnan(descent.step(run, (x, Y))[1])


def test_inputs_that_are_only_huge_pass():
    descent, run = started(objective=lambda params, batch: LINE.value_and_grad(params, batch[:2]))
    batch = X, Y, np.full((len(X), 4), np.finfo(np.float32).min)
    assert_close(
        jn.fit(descent, run, lambda epoch: [batch], epochs=1)[1].loss[0], LINE(LINE_PARAMS, (X, Y))
    )


@pytest.mark.parametrize(
    "optimizer",
    [
        optax.chain(SGD, contrib.reduce_on_plateau(accumulation_size=5)),
        optax.apply_if_finite(optax.sgd(0.05, 0.5, accumulator_dtype="bfloat16"), 2),
    ],
    ids=["plateau", "a narrow state"],
)
def test_special_optimisers_take_half_precision(optimizer):
    half = jax.tree.map(lambda a: jnp.asarray(a, "bfloat16"), LINE_PARAMS)
    losses = [jn.fit(*started(optimizer, p), (X, Y), epochs=2)[1].loss for p in (half, LINE_PARAMS)]
    assert losses[0] == pytest.approx(losses[1], rel=0.05)


@pytest.mark.parametrize("mesh", [None, jax.sharding.Mesh(jax.devices()[:1], "i")])
def test_a_rate_that_on_epoch_sets_counts_and_survives_an_upgrade(mesh, tmp_path, monkeypatch):
    def halt(run, history):
        run.opt_state.hyperparams["learning_rate"] = 0.0

    def train(epochs):
        descent, run = started(optax.inject_hyperparams(optax.sgd)(0.1))
        return jn.fit(
            descent, run, (X, Y), epochs=epochs, on_epoch=halt, mesh=mesh, checkpoint=tmp_path
        )[0]

    train(2)
    monkeypatch.setattr(identity, "_source_digest", lambda: "a later release")
    monkeypatch.setattr(identity.Identity, "other_program", lambda *_: "network")
    assert_close(train(3).params, jn.fit(*started(), (X, Y), epochs=1)[0].params)


def test_parameters_that_are_one_array_load_from_a_run(tmp_path):
    slope = jax.value_and_grad(lambda w, batch: w.sum())
    run, _ = jn.fit(*started(optax.lookahead(SGD, 3, 0.5), X[0], slope), X, epochs=1)
    jn.save(tmp_path / "run", run)
    assert_close(jn.load(tmp_path / "run", X[0]), X[0] - 0.15)


def test_patience_starts_at_the_first_value_that_is_a_number():
    def train(metric):
        options = {"metrics": {"error": metric}, "stop": jn.EarlyStopping(2, "error")}
        return jn.fit(*started(), (X, Y), epochs=6, **options)

    run, history = train(lambda y, target: y * np.nan)
    assert run.epoch == len(history.loss) == 6


@pytest.mark.parametrize(
    "optimizer",
    [
        optax.lookahead(SGD, 7, 0.5),
        optax.chain(optax.clip(9), contrib.schedule_free_sgd(0.1)),
        optax.partition({0: contrib.schedule_free_sgd(0.1), 1: SGD}, {"w": 0, "b": 1}),
        contrib.sam(SGD, optax.chain(contrib.normalize(), optax.sgd(0.2))),
    ],
    ids=["lookahead", "schedule-free", "partly so", "sam"],
)
def test_the_parameters_of_a_stored_run_are_those_that_predict_used(optimizer, tmp_path):
    run, _ = jn.fit(*started(optimizer), (X, Y), epochs=1)
    jn.save(tmp_path / "run", run)
    assert not np.allclose(run.eval_params["w"], run.params["w"])
    assert_close(jn.load(tmp_path / "run", LINE_PARAMS), run.eval_params)


@pytest.mark.parametrize("which", ["data", "validation"])
def test_a_stream_that_could_never_resume_is_refused_by_the_first_call(which, tmp_path):
    rng = np.random.default_rng(0)

    def shuffling(epoch):
        rows = rng.permutation(len(X))
        return [(X[:5], Y[:5]), (X[rows], Y[rows])]

    options = {"data": (X, Y), which: shuffling}
    with pytest.raises(jn.CheckpointError, match=rf"{which}\(0\) gives other batches each time"):
        jn.fit(*started(), epochs=1, checkpoint=tmp_path, **options)
    assert not list(tmp_path.iterdir())


def test_a_forked_worker_does_not_keep_the_lock(tmp_path, monkeypatch):
    context = multiprocessing.get_context("fork")
    running, over = context.Event(), context.Event()
    worker = context.Process(target=lambda: (running.set(), over.wait(60)))
    monkeypatch.setattr(
        "fcntl.LOCK_UN", fcntl.LOCK_EX | fcntl.LOCK_NB
    )  # as if the parent was killed
    with warnings.catch_warnings(action="ignore"), locked(tmp_path):  # JAX warns of any fork
        worker.start()
        assert running.wait(60)
        with pytest.raises(BlockingIOError), locked(tmp_path):
            pass
    try:
        with locked(tmp_path):
            assert worker.is_alive()
    finally:
        over.set()
        worker.join()


def crash(epoch):
    raise KeyError(epoch)


@pytest.mark.parametrize(
    "bad", [lambda _: [(X * np.nan, Y)], lambda _: [(X, Y * np.nan)], lambda _: [], crash]
)
def test_an_error_in_a_late_epoch_carries_the_finished_ones(bad):
    def batches(epoch):
        return bad(epoch) if epoch == 3 else [(X, Y)]

    with pytest.raises((ValueError, KeyError)) as caught:
        jn.fit(*started(), batches, epochs=5)
    expected = jn.fit(*started(), batches, epochs=3)
    assert_identical((caught.value.run, caught.value.history), expected)


@pytest.mark.parametrize("rate", [0.05, np.float64(0.05)])
def test_a_rate_that_is_set_by_hand_resumes(rate, tmp_path):
    def script(folder, epochs):
        descent, run = started(optax.inject_hyperparams(optax.sgd)(0.1))
        run, _ = jn.fit(descent, run, (X, Y), epochs=1, checkpoint=folder)
        run.opt_state.hyperparams["learning_rate"] = rate
        jn.save(tmp_path / "saved", run)
        return jn.fit(descent, run, (X, Y), epochs=epochs, checkpoint=folder)[0]

    script(tmp_path / "run", 1)
    first = jn.fit(*started(), (X, Y), epochs=1)[0]
    slower = jn.Descent(LINE, optax.sgd(0.05), batch_size=5)
    assert_close(
        script(tmp_path / "run", 2).params, jn.fit(slower, first, (X, Y), epochs=2)[0].params
    )
    like = started(optax.inject_hyperparams(optax.sgd)(0.1))[1]
    assert jn.load(tmp_path / "saved", like).opt_state.hyperparams["learning_rate"] == np.float32(
        rate
    )
