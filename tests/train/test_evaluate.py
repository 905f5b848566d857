import jax
import numpy as np
import pytest

import jaxnet as jn
from tests.train.problems import KEY, LINE, LINE_PARAMS, SGD, X, Y, assert_close, line_run

EXPECTED = X @ LINE_PARAMS["w"] + LINE_PARAMS["b"]


@pytest.mark.parametrize("batch_size", [1, 5, 23, 256])
def test_no_example_is_dropped_or_overweighted(batch_size):
    assert_close(jn.predict(LINE.net, line_run(), X, batch_size=batch_size), EXPECTED)
    objective = jn.Objective(LINE.net, LINE.loss, l2=0.5)
    expected = ((EXPECTED - Y) ** 2).mean() + 0.25 * (LINE_PARAMS["w"] ** 2).sum()
    assert_close(jn.evaluate(objective, LINE_PARAMS, (X, Y), batch_size=batch_size), expected)


def test_any_function_of_pytrees_will_do():
    got = jn.predict(lambda p, x: {"sum": p + x[0] + x[1]}, 1.0, (X, Y), batch_size=5)
    assert_close(got, {"sum": 1 + X + Y})
    loss = jn.evaluate(jax.value_and_grad(lambda p, x: (p * x).mean()), 2.0, X, batch_size=5)
    assert_close(loss, 2 * X.mean())


def test_the_default_is_evaluation_mode_and_another_gets_a_key_for_each_batch():
    net, ones = jn.Dropout(0.5), np.ones((4, 64), np.float32)
    run = jn.Descent(jn.Objective(net, LINE.loss), SGD, batch_size=1).init({}, KEY)
    assert_close(jn.predict(net, run, ones), ones)
    dropped = jn.predict(net, run, ones, batch_size=1, mode=jn.Mode(KEY, train=True))
    assert len(np.unique(dropped, axis=0)) == 4


@pytest.mark.parametrize(
    ("x", "options", "message"),
    [
        (np.where(X > 2, np.nan, X), {}, "x holds NaN"),
        (X[:0], {}, "no examples"),
        (X.astype(np.uint8), {}, "uint8"),
        (X, {"batch_size": 0}, "batch_size is 0"),
    ],
)
def test_bad_input_is_named(x, options, message):
    with pytest.raises(ValueError, match=message):
        jn.predict(LINE.net, LINE_PARAMS, x, **options)


def test_known_inputs_are_checked_while_the_parameters_are_traced():
    x = np.where(X > 2, np.inf, X)
    with pytest.raises(ValueError, match="holds inf"):
        jax.grad(lambda params: jn.predict(LINE.net, params, x).sum())(LINE_PARAMS)
    with pytest.raises(ValueError, match="holds inf"):
        jax.grad(lambda params: jn.evaluate(LINE, params, (x, Y)))(LINE_PARAMS)


def test_a_call_that_has_become_usual_is_checked_like_the_first():
    run = line_run()
    with jax.transfer_guard("disallow"):
        for _ in range(3):
            got = jn.predict(LINE.net, run, X)
    assert_close(got, EXPECTED)
    with pytest.raises(ValueError, match="masked array"):
        jn.predict(LINE.net, run, np.ma.masked_array(X, X > 0))
    with pytest.raises(ValueError, match="holds NaN"):
        jn.predict(LINE.net, run, np.where(X > 2, np.nan, X))
