"""`DivergenceError` says at which step, on which examples, why and where."""

import inspect
import pickle
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxnet as jn
from tests.train.problems import KEY, LINE, LINE_PARAMS, SGD, X, Y

STILL = optax.sgd(0.0)
WITH_A_ZERO = np.where(np.arange(23)[:, None] == 17, 0, X)


def failure(objective, optimizer=STILL, data=(WITH_A_ZERO, Y), params=LINE_PARAMS, state=None):
    descent = jn.Descent(objective, optimizer, batch_size=5)
    with pytest.raises(jn.DivergenceError) as caught:
        jn.fit(descent, descent.init(params, KEY, state), data, epochs=100)
    print(caught.value)
    return pickle.loads(pickle.dumps(caught.value))


def marked_line(thing):
    lines, first = inspect.getsourcelines(thing)
    return f"test_divergence.py:{first + next(i for i, s in enumerate(lines) if '# born' in s)}"


def step_with_example(row):
    """The step of the first epoch that uses `row`, by a model that notes it."""

    @jn.Stateful
    def spy(params, rows, mode):
        steps, found = mode.state
        return (0.0, (steps + 1, jnp.where((rows == row).any(), steps + 1, found))), params

    descent = jn.Descent(spy, STILL, batch_size=5)
    return descent.epoch(descent.init(0.0, KEY, (0, 0)), np.arange(23))[0].state[1]


def distance(params, batch):
    squares = ((batch[0] @ params["w"]) ** 2).sum(1)
    return jnp.sqrt(squares).mean()  # born here


def test_a_gradient_born_nan_is_not_blamed_on_the_rate():
    error = failure(jax.value_and_grad(distance))
    assert (error.cause, error.epoch, error.step) == ("gradient", 1, step_with_example(17))
    assert error.examples.tolist() == [17]
    assert error.place == f"sqrt at {marked_line(distance)}"
    assert f"at step {error.step}, on example 17," in str(error)
    assert "jnp.sqrt(squares)" in str(error)
    assert "learning rate" not in str(error)


@dataclass(frozen=True)
class Magnitude(jn.Layer):
    def forward(self, params, x, mode):
        return abs(x), x

    def backward(self, params, saved, dy):
        return {}, dy * saved / abs(saved)  # born here


@dataclass(frozen=True)
class Logarithm(jn.Layer):
    def forward(self, params, x, mode):
        return jnp.log(abs(x)), x  # born here

    def backward(self, params, saved, dy):
        return {}, dy / saved


@pytest.mark.parametrize(
    ("layer", "cause", "operation"),
    [
        pytest.param(Magnitude, "gradient", "div", marks=pytest.mark.ci),
        pytest.param(Logarithm, "loss", "log", marks=pytest.mark.slow),
    ],
)
def test_a_layer_is_named_with_its_line(layer, cause, operation):
    net = jn.chain(jn.Dense(1), ("mine", layer()), jn.LeakyRelu())
    error = failure(jn.Objective(net, LINE.loss), params={"dense_0": LINE_PARAMS})
    assert (error.cause, error.examples.tolist()) == (cause, [17])
    assert error.place == f"layer mine, {operation} at {marked_line(layer)}"


@pytest.mark.ci
def test_a_loss_that_blew_up_is_blamed_on_the_rate():
    error = failure(LINE, optax.sgd(100.0), (X, Y))
    run, steps = error.run, int(error.run.step)
    assert (error.cause, len(error.examples) in (3, 5)) == ("blow-up", True)
    assert steps < error.step <= steps + 5 == 5 * int(run.epoch) + 5
    assert "Lower the learning rate" in str(error)


@pytest.mark.slow
def test_in_a_stream_the_examples_are_counted_from_the_epochs_start():
    def batches(epoch):
        x = WITH_A_ZERO if epoch == 2 else X
        return [(x[:10], Y[:10]), (x[10:20], Y[10:20])]

    error = failure(jax.value_and_grad(distance), data=batches)
    assert (error.epoch, error.step, error.examples.tolist()) == (3, 6, [17])


@pytest.mark.slow
def test_an_optimiser_or_a_state_may_be_to_blame():
    error = failure(LINE, optax.sgd(lambda step: 0.1 / (step != 6)))
    assert (error.cause, error.step, error.place) == ("update", 7, "b")

    def growing(params, batch, mode):
        loss, grads = jax.value_and_grad(LINE)(params, batch)
        return (loss, {"scale": mode.state["scale"] * 1e10}), grads

    error = failure(jn.Stateful(growing), SGD, state={"scale": 1.0})
    assert (error.cause, error.step, error.place) == ("state", 4, "scale")


@pytest.mark.ci
def test_a_failure_that_does_not_come_again_is_called_so():
    readings = iter([WITH_A_ZERO, X])
    error = failure(jax.value_and_grad(distance), data=lambda epoch: [(next(readings), Y)])
    assert (error.cause, error.step) == (None, None)
    assert "not when the epoch was taken again" in str(error)
