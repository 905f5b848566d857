from dataclasses import dataclass

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize
import scipy.special

import jaxnet as jn
from jaxnet.train.lbfgs.minimize import cost_function, minimize
from tests.train.problems import compilations

# Two exam marks from 30 to 100, unscaled: the Hessian's condition number is over a million.
RNG = np.random.default_rng(0)
MARKS = RNG.uniform(30, 100, (100, 2))
PASSED = (RNG.random(100) < scipy.special.expit(0.2 * MARKS.sum(1) - 25)).astype(float)
EXAMS = (MARKS, PASSED)
DESIGN = np.c_[np.ones(100), MARKS]
LOGISTIC = jn.Objective(jn.Dense(1), jn.SigmoidCrossEntropy())


def zeros(dtype=np.float32):
    return {"w": np.zeros((2, 1), dtype), "b": np.zeros(1, dtype)}


def flat(params):
    return np.r_[params["b"], params["w"][:, 0]]


def newton():
    theta = np.zeros(3)
    for _ in range(20):
        h = scipy.special.expit(DESIGN @ theta)
        theta -= np.linalg.solve(DESIGN.T * (h * (1 - h)) @ DESIGN, DESIGN.T @ (h - PASSED))
    return theta


@pytest.mark.parametrize(("dtype", "rtol"), [(np.float32, 1e-3), (np.float64, 1e-8)])
def test_reaches_newtons_optimum_on_unscaled_features(dtype, rtol):
    with jax.enable_x64(dtype == np.float64):
        found = minimize(LOGISTIC, zeros(dtype), EXAMS, max_iter=200)
        again = minimize(LOGISTIC, jax.device_get(found.params), EXAMS, max_iter=200)
    assert (found.reason, again.reason) == ("converged", "converged")
    assert found.converged
    assert again.iterations < found.iterations < found.evaluations < 200
    np.testing.assert_allclose(flat(found.params), newton(), rtol=rtol)
    z = DESIGN @ flat(found.params)
    np.testing.assert_allclose(found.value, np.mean(np.logaddexp(0, z) - PASSED * z), rtol=1e-5)
    chex.assert_trees_all_equal_shapes_and_dtypes(found.params, found.grads, zeros(dtype))


def test_no_early_stop_passes_for_convergence():
    """The value sits on a plateau for several iterations, far from the optimum."""
    reasons = set()
    for max_iter in range(50):
        found = minimize(LOGISTIC, zeros(), EXAMS, max_iter=max_iter)
        reasons.add(found.reason)
        if found.converged:
            np.testing.assert_allclose(flat(found.params), newton(), rtol=2e-3)
        else:
            assert (found.reason, found.iterations) == ("max_iter", max_iter)
    assert reasons == {"max_iter", "converged"}


@jax.value_and_grad
def weighted_logistic(theta, batch):
    x, y, weight = batch
    z = x @ theta
    return jnp.mean(weight * (jnp.logaddexp(0, z) - y * z))


@pytest.mark.ci
def test_the_verdict_holds_at_any_scale_under_jit_and_vmap():
    rng = np.random.default_rng(1)
    units = np.r_[np.ones((20, 3)), 10 ** rng.uniform(-6, 6, (40, 3))]
    weights = 10 ** rng.uniform(-10, 10, (60, 1)) * np.ones(100)
    found = jax.jit(
        jax.vmap(lambda batch: minimize(weighted_logistic, np.zeros(3), batch, max_iter=500))
    )((DESIGN * units[:, None], np.tile(PASSED, (60, 1)), weights))
    error = abs(np.asarray(found.params) * units / newton() - 1).max(1)
    assert found.reason[:20] == ["converged"] * 20
    assert error[np.asarray(found.converged)].max() < 0.01
    assert {found.reason[i] for i in np.flatnonzero(error > 0.01)} == {"stalled"}


TROUBLES = {
    "rosenbrock": (lambda t: 100 * (t[1] - t[0] ** 2) ** 2 + (1 - t[0]) ** 2, 1, "converged"),
    "start at the minimum": (lambda t: (t[0] + 1.25) ** 2 + (t[1] - 2) ** 2, 1, "converged"),
    "NaN beyond a wall": (lambda t: jnp.sum(50 * (t + 2) - jnp.log(t + 2)), 1, "converged"),
    "flipped gradient": (lambda t: t @ t, -1, "stalled"),
    "kink": (lambda t: 10 * abs(t[0] - t[1]) + (t.sum() - 50) ** 2 / 500, 1, "stalled"),
    "no minimum": (lambda t: -t @ t, 1, "non-finite"),
    "NaN at the start": (lambda t: jnp.sqrt(t).sum(), 1, "non-finite"),
}


def troubled(theta, which):
    """All of `TROUBLES` as one objective, to compile once."""
    functions, signs, _ = zip(*TROUBLES.values(), strict=True)
    value, grad = jax.lax.switch(which[0], list(map(jax.value_and_grad, functions)), theta)
    return value, grad * jnp.array(signs)[which[0]]


@pytest.mark.parametrize("name", TROUBLES)
def test_says_why_it_stopped(name):
    (f, _, reason), start = TROUBLES[name], np.float32([-1.25, 2])
    found = minimize(troubled, start, np.array([list(TROUBLES).index(name)]), max_iter=200)
    assert (found.reason, bool(found.converged)) == (reason, reason == "converged")
    assert np.isfinite(found.params).all()
    assert not found.value > f(start)
    if found.converged:
        best = {"rosenbrock": [1, 1], "NaN beyond a wall": [-1.98, -1.98]}.get(name, start)
        np.testing.assert_allclose(found.params, best, atol=1e-3)


@dataclass(frozen=True)
class Opaque(jn.Layer):
    """Adds the state. Autodiff sees a slope of 0, so only the hand rule leads anywhere."""

    def forward(self, params, x, mode):
        return jax.lax.stop_gradient(x) + mode.state, None

    def backward(self, params, saved, dy):
        return {}, dy


def test_uses_the_hand_rules_and_the_mode_and_compiles_once():
    x = np.linspace(-1, 1, 8, dtype=np.float32)[:, None]

    def solve(shift, max_iter):
        objective = jn.Objective(jn.chain(jn.Dense(1), Opaque()), jn.MeanSquaredError())
        params = {"dense_0": {"w": np.float32([[shift]]), "b": np.float32([0])}}
        mode = jn.Mode(state={"opaque_0": np.float32(shift)})
        found = minimize(objective, params, (x, 3 * x + 1), max_iter=max_iter, mode=mode)
        assert found.converged
        np.testing.assert_allclose(flat(found.params["dense_0"]), [1 - shift, 3], atol=1e-5)
        fun, _, _ = cost_function(objective, params, (x, 3 * x + 1), mode=mode)
        assert fun(np.array([2.0 - shift, 3.0]))[0] == pytest.approx(1)

    solve(0.5, 50)
    with compilations() as compiled:
        solve(-2.0, 70)
    assert not compiled


def test_a_stateful_objective_with_mixed_dtypes_no_data_and_a_loose_tol(x64):
    def f(params, batch, mode):
        return sum(jnp.sum((p - mode.state) ** 4) for p in params.values()) + 1, mode.state

    objective = jn.Stateful(jax.value_and_grad(f, has_aux=True))
    params = {"a": np.float32([1, 5]), "b": np.zeros(1, jnp.bfloat16)}
    mode = jn.Mode(state=np.float64(2))
    loose, tight = (
        minimize(objective, params, None, max_iter=99, tol=tol, mode=mode) for tol in (0.1, 1e-3)
    )
    assert (loose.reason, tight.reason) == ("converged", "converged")
    assert loose.iterations < tight.iterations
    chex.assert_trees_all_equal_dtypes(tight.params, params)
    np.testing.assert_allclose(tight.params["a"], 2, atol=(1e-3 / 4) ** (1 / 3))


def test_scipy_finds_newtons_optimum(x64):
    fun, theta, unravel = cost_function(LOGISTIC, zeros(np.float64), EXAMS)
    cost, gradient = fun(theta)
    assert cost == pytest.approx(np.log(2), abs=1e-14)
    np.testing.assert_allclose(gradient, DESIGN.T @ (0.5 - PASSED) / 100, rtol=1e-12)
    result = scipy.optimize.minimize(fun, theta, jac=True)
    np.testing.assert_allclose(flat(unravel(result.x)), newton(), rtol=1e-3)


def test_scipy_gets_float64_and_the_caller_gets_float32_back():
    fun, theta, unravel = cost_function(LOGISTIC, zeros(), EXAMS)
    cost, gradient = fun(theta)
    assert (type(cost), theta.dtype, gradient.dtype) == (float, np.float64, np.float64)
    assert gradient.flags.writeable
    chex.assert_trees_all_equal(unravel(theta), zeros(), strict=True)
    with pytest.raises(ValueError, match=r"shape \(4,\), expected \(3,\)"):
        fun(np.zeros(4))


@pytest.mark.parametrize("call", [cost_function, lambda *args: minimize(*args, max_iter=5)])
@pytest.mark.parametrize(
    ("objective", "params", "batch", "message"),
    [
        (LOGISTIC.net, zeros(), EXAMS, "objective is a Dense"),
        (LOGISTIC, zeros(np.int32), EXAMS, "int32, expected real floats"),
        (LOGISTIC, {}, EXAMS, "no arrays"),
        (LOGISTIC, zeros() | {"b": np.float32([np.nan])}, EXAMS, r"params\['b'\] holds NaN"),
        (LOGISTIC, zeros(), (MARKS, PASSED + 1), "from 0 to 1"),
        (LOGISTIC, zeros(), (MARKS, PASSED[1:]), "same length"),
        (LOGISTIC, zeros(), (np.where(MARKS > 95, np.nan, MARKS), PASSED), r"\[0\] holds NaN"),
    ],
)
def test_bad_arguments_are_named(call, objective, params, batch, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(objective, params, batch)


@pytest.mark.parametrize("options", [{"max_iter": -1}, {"max_iter": 1.5}, {"tol": -1.0}])
def test_bad_options_are_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        minimize(LOGISTIC, zeros(), EXAMS, **{"max_iter": 5} | options)


def test_a_first_step_that_the_value_could_not_show_is_lengthened():
    objective = jn.Objective(jn.Dense(1), jn.MeanSquaredError())
    x, start = np.linspace(-1, 1, 9)[:, None], {"w": jnp.zeros((1, 1)), "b": jnp.zeros(1)}
    found = minimize(objective, start, (x, 1e9 * (1 + x)), max_iter=100)
    np.testing.assert_allclose([found.params["w"][0], found.params["b"]], 1e9, rtol=1e-5)


def test_matmuls_are_exact_unless_the_user_chose_otherwise():
    def coarse_by_default(theta, batch):
        """Least squares as on an accelerator, whose default rounds the operands to bfloat16."""
        x, y = batch
        if jax.config.jax_default_matmul_precision != "highest":
            theta = jax.lax.reduce_precision(theta, 8, 7)
        return jnp.mean((x @ theta - y) ** 2), 2 * (x @ theta - y) @ x / len(x)

    x, best = np.random.default_rng(2).normal(size=(30, 2)), np.array([np.pi, -np.e])
    found = minimize(coarse_by_default, np.zeros(2), (x, x @ best), max_iter=50)
    np.testing.assert_allclose(found.params, best, rtol=1e-5)
    with jax.default_matmul_precision("bfloat16"):
        fun, _, _ = cost_function(coarse_by_default, np.zeros(2), (x, x @ best))
        assert fun(best)[0] > 1e-7
