import inspect
from functools import partial

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import jaxnet as jn

X = np.random.default_rng(0).normal(size=(3, 4)).astype(np.float32)


@jax.custom_vjp
def good(x):
    return jnp.sin(x)


good.defvjp(lambda x: (good(x), x), lambda x, g: (g * jnp.cos(x),))


@jax.custom_vjp
def bad_above_ten(x):
    return x * x / 2


bad_above_ten.defvjp(lambda x: (x * x / 2, x), lambda x, g: (g * jnp.minimum(x, 10),))


def verdicts(report):
    return {row.rule.split()[0]: row.verdict for row in report.rows}


def scanned(f, x):
    return lax.scan(lambda c, row: (c + x[0] * 0, f(row) + c), x[0] * 0, x, reverse=True)[1]


def looped(f, x):
    return lax.while_loop(lambda c: c[0] < 2, lambda c: (c[0] + 1, f(x) + c[1]), (0, x * 0))[1]


WRAPPERS = {
    "jit": lambda f, x: jax.jit(f)(x),
    "vmap": lambda f, x: jax.vmap(f)(x),
    "checkpoint": lambda f, x: jax.checkpoint(f)(x),
    "cond": lambda f, x: lax.cond(x.sum() < 1e9, f, jnp.negative, x),
    "scan": scanned,
    "while": looped,
    "nested": lambda f, x: jax.jit(partial(scanned, jax.checkpoint(jax.vmap(f))))(x),
}


@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
def test_rules_are_found_inside_each_transformation(wrap):
    def loss(x):
        return wrap(bad_above_ten, 20 * wrap(good, x)).sum()

    assert verdicts(jn.audit(loss, X, raises=False)) == {"good": "ok", "bad_above_ten": "wrong"}


def test_a_rule_is_named_by_file_and_line_and_judged_at_its_real_values():
    (row,) = jn.audit(lambda x: bad_above_ten(jnp.tanh(x)), 100 * X).rows
    line = inspect.getsourcelines(bad_above_ten.fun)[1]
    assert row.rule.startswith("bad_above_ten at ")
    assert row.rule.endswith(f"test_audit.py:{line}")


def test_one_extreme_step_of_a_long_loop_is_checked():
    steps = jnp.ones(100).at[37].set(11)
    assert not jn.audit(lambda x: lax.map(bad_above_ten, x), steps, raises=False)
    (row,) = jn.audit(lambda x: lax.map(good, x), steps).rows
    assert "of 100 calls" in row.hint


def test_members_of_a_vmapped_loop_stop_in_their_own_time():
    def count_up(x):
        return lax.while_loop(lambda x: x < 8, lambda x: x + 1 + 0 * good(x), x)

    assert jn.audit(lambda x: bad_above_ten(jax.vmap(count_up)(x)), jnp.array([0.0, 7.0]))


def test_what_was_not_checked_is_listed():
    @jax.custom_vjp
    def broken(x):
        return x

    broken.defvjp(lambda x: (x, None), lambda _, g: 1 / 0)
    report = jn.audit(lambda x: lax.cond(x[0, 0] > 99, good, broken, x), X, raises=False)
    assert verdicts(report) == {"good": "inconclusive", "broken": "inconclusive"}
    assert "ZeroDivisionError" in str(report)
    assert jn.audit(jnp.sin, X, raises=False).verdict == "inconclusive"


def test_a_constant_may_go_without_a_gradient_but_an_input_may_not():
    @jax.custom_vjp
    def masked(x, mask):
        return x * mask

    masked.defvjp(lambda x, mask: (x * mask, mask), lambda mask, g: (g * mask, None))
    assert jn.audit(lambda x: masked(x, (x > 0) * 1.0), X)
    rows = jn.audit(lambda x: masked(x, 2 * x), X, raises=False).rows
    assert [(row.path[0].idx, row.verdict) for row in rows] == [(0, "ok"), (1, "wrong")]


def test_a_forward_rule_that_cannot_be_transposed():
    @jax.custom_jvp
    def square(x):
        return x * x

    @square.defjvp
    def _(xs, ts):
        return square(*xs), jax.pure_callback(np.multiply, xs[0], xs[0], ts[0])

    assert jn.audit(square, X, raises=False).verdict == "wrong"


def test_a_small_fault_shows_in_the_float64_twin():
    @jax.custom_vjp
    def exp(x):
        return jnp.exp(x)

    exp.defvjp(lambda x: (exp(x), x), lambda x, g: (g * jnp.exp(x) * (1 + 5e-6),))
    assert jn.audit(jax.jit(exp), X, raises=False).verdict == "wrong"


def test_inexact_rules():
    f = lambda x: optax.scale_gradient(x, 0.25)  # noqa: E731
    assert not jn.audit(f, X, raises=False)
    row, _ = jn.audit(f, X, inexact=["_scale_gradient"]).rows
    assert row.norm_ratio == pytest.approx(0.25)


@pytest.mark.ci
def test_flax_and_equinox_models():
    model = nn.Sequential([nn.Dense(5), nn.relu, nn.Dense(2), good])
    params = model.init(jax.random.key(0), X)
    assert verdicts(jn.audit(model.apply, params, X)) == {"relu": "ok", "good": "ok"}
    mlp = eqx.nn.MLP(4, 2, 5, 1, activation=bad_above_ten, key=jax.random.key(0))
    report = jn.audit(lambda mlp, x: jax.vmap(mlp)(x).sum(), mlp, 100 * X, raises=False)
    assert verdicts(report) == {"bad_above_ten": "wrong"}


def test_a_derivative_inside_the_function_is_not_passed_over():
    def penalised(x):
        return good(x).sum() + jax.grad(lambda x: bad_above_ten(x).sum())(x).sum()

    assert verdicts(jn.audit(penalised, X, raises=False)) == {"good": "ok", "audit": "inconclusive"}


def test_equinoxs_own_helpers_do_not_fail_a_right_rule():
    f = eqx.filter_custom_vjp(lambda x, power: x**power)
    f.def_fwd(lambda perturbed, x, power: (x**power, None))
    f.def_bwd(lambda _, g, perturbed, x, power: g * power * x ** (power - 1))
    assert jn.audit(lambda x: f(x, 3), X)


def test_rules_that_a_decorator_names_alike_stay_apart():
    right = jax.custom_gradient(lambda x: (2 * x, lambda g: 2 * g))
    wrong = jax.custom_gradient(lambda x: (2 * x, lambda g: g))
    rows = jn.audit(lambda x: right(x) + wrong(x), X, raises=False).rows
    assert [row.verdict for row in rows] == ["ok", "wrong"]
    assert all("test_audit.py" in row.rule for row in rows)


def test_a_python_float_beside_arrays_is_a_setting():
    assert jn.audit(lambda x, rate: good(x) if rate > 0 else x, X, 0.5)


def test_a_rule_that_refuses_one_gradient_is_checked_for_the_others():
    power = jax.custom_jvp(lambda x, p: x**p)

    def jvp(primals, tangents):
        if not isinstance(tangents[1], jax.custom_derivatives.SymbolicZero):
            raise NotImplementedError("no gradient for the exponent")
        x, p = primals
        return x**p, tangents[0] * p * x ** (p - 1)

    power.defjvp(jvp, symbolic_zeros=True)
    (row,) = jn.audit(lambda x: power(x, jnp.float32(1.5)), abs(X)).rows
    assert (row.leaf, row.verdict) == ("x", "ok")
