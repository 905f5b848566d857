"""The decision table, and each excuse: where it applies, and a fault that it must not hide."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxnet as jn
from jaxnet.check.verdicts import excuses
from jaxnet.check.verdicts.table import Interval, Witnesses, decide
from tests.check.rules import normal, report, row, with_rule

NEAR, FAR, WIDE = Interval(1, 0.1), Interval(2, 0.1), Interval(1.5, 1)


@pytest.mark.parametrize(
    ("autodiff", "differences", "verdict"),
    [
        (NEAR, NEAR, "ok"),
        (None, NEAR, "ok"),
        (FAR, NEAR, "ok"),
        (FAR, WIDE, "wrong"),
        (NEAR, FAR, "wrong"),
        (None, FAR, "wrong"),
        (NEAR, None, "ok"),
        (FAR, None, "inconclusive"),
        (None, None, "inconclusive"),
    ],
)
def test_the_table(autodiff, differences, verdict):
    assert decide(Witnesses(NEAR, autodiff, differences)) == verdict


def pointwise(value, slope):
    return with_rule(value, lambda g, x: (g * slope(x),))


def bisected(a, steps):
    def halve(i, y):
        return y + jnp.where(jnp.exp(y) < a, 1, -1) * jnp.asarray(0.5, a.dtype) ** i

    return jax.lax.fori_loop(0, steps, halve, 0 * a)


def median(paid):
    return with_rule(lambda x: jnp.sort(x)[1], lambda g, x: (g * jnp.array(paid),))


def lookup(factor):
    ids = np.zeros(300, int)  # a sum of ones stops at 256 in bfloat16

    def backward(g, table):
        return (factor * jnp.zeros_like(table).at[ids].add(g),)

    return with_rule(lambda table: table[ids], backward)


def rectified(slopes):
    forward = lambda x: jnp.maximum(x, 0) * jnp.ones(2)  # noqa: E731
    return with_rule(forward, lambda g, x: (g @ jnp.float32(slopes),))


def logistic(x):
    return 1 / (1 + jnp.exp(-x))


# excuse: (the right rule, the wrong one, the point)
CASES = {
    "kink": (rectified([0, 1]), rectified([0, 3]), jnp.zeros(())),
    "kinks that meet": (median([0.0, 1, 0]), median([0.0, 2, -1]), jnp.ones(3)),
    "ripple": (
        pointwise(jnp.sin, jnp.cos),
        pointwise(jnp.sin, lambda x: jnp.cos(x) * jnp.array([1, 0.9])),
        jnp.array([1e20, 0.5]),
    ),
    "stairs": (
        pointwise(lambda x: jnp.round(x, 3), lambda x: 0),
        pointwise(lambda x: jnp.round(x, 3), lambda x: 3),
        normal(3),
    ),
    "autodiff refuted": (
        pointwise(lambda a: bisected(a, 40), lambda a: 1 / a),
        pointwise(lambda a: bisected(a, 40), lambda a: 0),
        jnp.array([1.7, 0.6]),
    ),
    "saturation": (
        pointwise(logistic, lambda x: logistic(x) * (1 - logistic(x))),
        pointwise(logistic, lambda x: -logistic(x) * (1 - logistic(x))),
        jnp.linspace(6, 9, 5, dtype=jnp.bfloat16),
    ),
    "zero gradient": (
        with_rule(lambda x: jnp.cos(x) ** 2 + jnp.sin(x) ** 2, lambda g, x: (0 * g,)),
        with_rule(lambda x: jnp.cos(x) ** 2 + jnp.sin(x) ** 2, lambda g, x: (1e-4 * g,)),
        normal(30),
    ),
    "autodiff loses as much": (lookup(1), lookup(0.9), jnp.ones(2, jnp.bfloat16)),
    "conditioning": (
        pointwise(jax.nn.logsumexp, lambda x: jnp.exp(x - jax.nn.logsumexp(x))),
        pointwise(jax.nn.logsumexp, lambda x: jnp.exp(x - jax.nn.logsumexp(x) + 0.1)),
        30_000 + normal(5),
    ),
}


@pytest.mark.parametrize("excuse", CASES)
def test_an_excuse_is_named_and_hides_no_fault(excuse):
    right, wrong, x = CASES[excuse]
    found = row(right, x)
    assert found.verdict == "ok"
    assert excuse in found.excuses
    assert excuse in jn.Report((found,)).table()
    assert row(wrong, x).verdict == "wrong"


@pytest.mark.parametrize(
    ("function", "inside", "outside", "shape"),
    [
        (jnp.abs, -0.3, -1.3, ()),
        (lambda x: jnp.maximum(x, 0), np.arange(8) % 2, np.arange(8) % 3, (8,)),
    ],
)
def test_a_kink_allows_each_slope_between_its_sides_and_no_other(function, inside, outside, shape):
    x = jnp.zeros(shape)
    found = row(pointwise(function, lambda x: inside), x)
    assert found.verdict == "ok"
    assert "kink" in found.excuses
    assert "kink" in jn.Report((found,)).table()
    assert row(pointwise(function, lambda x: outside), x).verdict == "wrong"


def softmax(x):
    weights = jnp.exp(x - jax.lax.stop_gradient(x.max()))
    return weights / weights.sum()


def cancelled(x):
    return x[0] + jnp.sin((x[0] + x[1]) - x[1])


NEEDS = {name: (right, x) for name, (right, _, x) in CASES.items()} | {
    "still outputs": (softmax, jnp.array([50.0, -2, -1])),
    "faint slope": (pointwise(lambda x: 1 + 1e-13 * x, lambda x: 0), jnp.array([0.7])),
    "rounding inside": (cancelled, jnp.array([0.3, 1e8])),
}


@pytest.mark.parametrize("excuse", excuses.EXCUSES, ids=excuses.name_of)
def test_a_right_rule_fails_without_its_excuse(excuse, monkeypatch):
    right, x = NEEDS[excuses.name_of(excuse)]
    assert report(right, x)
    monkeypatch.setattr(excuses, "EXCUSES", [e for e in excuses.EXCUSES if e is not excuse])
    assert not report(right, x)


def test_an_infinite_slope_has_no_right_rule():
    found = row(pointwise(jnp.cbrt, lambda x: 0 * x + 1), jnp.zeros(()))
    assert found.verdict == "inconclusive"
    assert "infinite" in found.hint


@pytest.mark.parametrize(("slope", "verdict"), [(-0.3, "ok"), (-1.3, "wrong")])
def test_any_slope_between_the_two_sides(slope, verdict):
    assert row(pointwise(jnp.abs, lambda x: slope), jnp.zeros(8)).verdict == verdict


def test_a_plain_rule_needs_no_excuse():
    assert row(pointwise(jnp.sin, jnp.cos), normal(7)).excuses == ()


def in_numpy(f, slope, x):
    return jn.check_rule(f, lambda dy, x: slope(dy, np.asarray(x)), x, raises=False).rows[0]


def test_a_kink_too_near_to_resolve():
    def hinge(x):
        return np.float32(np.maximum(x - 1, 0)).sum() + np.float32(1)

    x = np.float32([1 + 2e-5, 3])
    assert in_numpy(hinge, lambda dy, x: dy * (x > 1), x).verdict == "ok"
    assert in_numpy(hinge, lambda dy, x: dy * (x > 1) * np.float32([3, 1]), x).verdict == "wrong"


@pytest.mark.parametrize(("steps", "verdict"), [(9, "inconclusive"), (30, "wrong")])
def test_zeros_through_a_search_are_no_evidence(steps, verdict):
    assert report(lambda a: bisected(a, steps), jnp.array([1.3, 2.9])).verdict == verdict


def test_nor_is_a_slope_that_leaves_a_search_out():
    assert report(lambda a: a + bisected(a, 30), jnp.array([1.3, 2.9])).verdict == "wrong"


def test_a_step_function_in_numpy_has_no_slope():
    x = np.linspace(-4.1, 4.3, 200)
    assert in_numpy(np.floor, lambda dy, x: 0 * dy, x).excuses == ("stairs",)


def test_ties_that_only_rounding_makes():
    x = jnp.array([[0.5, 0.53125, -3], [1, 0, -1]], jnp.bfloat16)  # 64.5 and 64.53 round alike
    assert "kink nearby" in row(lambda x: (x + 64).max(1), x).excuses


def test_a_small_entry_may_lose_the_rounding_of_terms_that_cancel():
    def backward(g, x):
        p = jax.nn.softmax(x)
        return (p * (g - (p * g).sum(1, keepdims=True)) * 1e-3,)

    x = jnp.array([[0.0, 0.5, 1], [14_000, 0, 500]])
    assert report(
        with_rule(lambda x: jax.nn.softmax(x * 1e-3), lambda g, x: backward(g, x * 1e-3)), x
    )


def test_a_nan_that_an_infinite_input_forces_on_any_rule_is_no_fault():
    found = report(lambda x, w: jnp.tanh(x * w), jnp.ones(2), jnp.array([1, -jnp.inf]))
    assert found.verdict == "inconclusive"


@pytest.mark.parametrize("factor", [0, -1, 1.01])
def test_an_entry_that_one_output_resolves_is_judged_on_its_own_scale(factor):
    f = pointwise(jnp.exp, lambda x: jnp.exp(x) * jnp.where(x < -20, factor, 1))
    assert row(f, jnp.array([30.0, -30, 0])).index == (1,)
    assert not report(f, jnp.array([30.0, -30, 0]))
