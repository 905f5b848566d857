import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas as pl
from jax.tree_util import DictKey, SequenceKey

import jaxnet as jn
from tests.check.rules import with_rule

X = np.random.default_rng(0).normal(size=(3, 4)).astype(np.float32)


def sine(factor=1.0):
    return with_rule(jnp.sin, lambda g, x: (factor * g * jnp.cos(x),))


def test_a_wrong_rule_raises_its_report():
    with pytest.raises(AssertionError, match="constant factor") as caught:
        jn.check_vjp(sine(3), X)
    assert isinstance(caught.value, jn.GradientError)
    assert str(caught.value) == str(caught.value.report)
    assert not caught.value.report


def test_a_row_shows_all_three_values_of_a_scalar_function():
    params = {"w": X, "count": 3, "ids": np.arange(2), "key": jax.random.key(0)}
    report = jn.check_grad(
        lambda p: (p["w"] ** p["count"]).sum(),
        lambda p: {"w": 2 * p["w"] ** 2},
        params,
        raises=False,
    )
    (row,) = report.rows
    x = float(X[row.index])
    assert (row.verdict, row.path) == ("wrong", (DictKey("w"),))
    assert [row.hand, row.autodiff, row.numeric] == pytest.approx([2 * x * x, 3 * x * x, 3 * x * x])


def test_ok_says_truly_how_small_a_fault_it_sees():
    (row,) = jn.check_grad(lambda x: jnp.sin(x).sum(), jnp.cos, X).rows
    assert row.resolution < 1e-5
    for index in [(0, 0), (2, 1)]:
        spoilt = lambda x, i=index: jnp.cos(x).at[i].add(2 * row.resolution)  # noqa: E731
        report = jn.check_grad(lambda x: jnp.sin(x).sum(), spoilt, X, raises=False)
        assert (report.verdict, report.rows[0].index) == ("wrong", index)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_half_precision_sees_one_percent(dtype):
    assert jn.check_vjp(sine(), X.astype(dtype))
    assert jn.check_vjp(sine(1.01), X.astype(dtype), raises=False).verdict == "wrong"


def test_a_rule_that_rounds_more_than_its_function_needs_an_rtol():
    def backward(g, a, b):
        g, a16, b16 = (v.astype(jnp.bfloat16) for v in (g, a, b))
        return (g @ b16.T).astype(a.dtype), (a16.T @ g).astype(b.dtype)

    with pytest.raises(jn.GradientError, match="precision is lost"):
        jn.check_vjp(with_rule(jnp.matmul, backward), X, X.T)
    assert jn.check_vjp(with_rule(jnp.matmul, backward), X, X.T, rtol=0.02)


def test_settings_are_unchanged_afterwards():
    before = dict(jax.config.values)
    with jax.debug_nans(True):
        jn.check_vjp(jnp.log, jnp.array([1e-6, 2.0]))
        assert jax.config.jax_debug_nans
    assert dict(jax.config.values) == before


@pytest.mark.parametrize(
    ("f", "args", "reason"),
    [
        (jnp.log, (-jnp.ones(2),), "NaN"),
        (jnp.sin, (jnp.array([1.0, jnp.nan]),), "NaN"),
        (jnp.sqrt, (jnp.array([0.0, 1.0]),), "no finite slope"),
        (lambda x: x * np.random.default_rng().normal(), (X,), "different values on each call"),
        (lambda n: n * 2.0, (jnp.arange(3),), "nothing to check"),
        (jnp.argmax, (X,), "nothing to check"),
        (jnp.sin, (jnp.zeros(0),), "nothing to check"),
    ],
)
def test_what_cannot_be_judged_is_never_ok(f, args, reason):
    with pytest.raises(jn.GradientError, match=reason.replace(" ", r"\s+")) as caught:
        jn.check_vjp(f, *args)
    assert caught.value.report.verdict == "inconclusive"


def test_an_overflow_in_float32_only_is_caught():
    f = with_rule(jax.nn.softplus, lambda g, x: (g * jnp.exp(x) / (1 + jnp.exp(x)),))
    with pytest.raises(jn.GradientError, match="NaN in float32 but not in float64"):
        jn.check_vjp(f, jnp.array([0.5, 100.0]))


def test_a_lost_slope_is_wrong_only_where_the_output_resolves_it():
    x = jnp.linspace(9.0, 10.0, 7)
    clamped = with_rule(jnp.tanh, lambda g, x: (jnp.where(x > 8.5, 0, g / jnp.cosh(x) ** 2),))
    assert jn.check_vjp(clamped, x)
    tail = with_rule(lambda x: 2 / (1 + jnp.exp(2 * x)), lambda g, x: (g * (jnp.tanh(x) ** 2 - 1),))
    with pytest.raises(jn.GradientError, match="right in float64"):
        jn.check_vjp(tail, x)


def test_stop_gradient_has_its_own_hint():
    with pytest.raises(jn.GradientError, match="stop_gradient"):
        jn.check_vjp(lambda x: x * jax.lax.stop_gradient(x), X)
    assert jn.check_vjp(jax.nn.log_softmax, X)  # its stop_gradient cancels


def test_masked_logits():
    assert jn.check_vjp(jax.nn.softmax, jnp.array([0.3, -jnp.inf, 1.0]))
    assert jn.check_vjp(jax.nn.log_softmax, jnp.array([0.3, -jnp.inf, 1.0]))


def test_a_tiny_output_is_not_drowned_by_a_huge_one():
    f = with_rule(lambda x: (1e6 * x, 1e-6 * x * x), lambda g, x: (1e6 * g[0] + 1e-6 * g[1] * x,))
    assert jn.check_vjp(f, X, raises=False).verdict == "wrong"


def test_dropout_whose_mask_changes_in_float64():
    def dropped(x, key):
        return (jnp.tanh(x) * jax.random.bernoulli(key, 0.5, x.shape)).sum()

    assert jn.check_vjp(dropped, X, jax.random.key(0))


def test_a_relu_network_with_dead_units_and_zero_rows():
    def loss(w, b, x):
        return (jnp.maximum(jnp.maximum(x @ w, 0) @ w.T + b, 0) @ jnp.arange(-1.5, 2)).sum()

    def by_hand(w, b, x):
        return (jax.nn.relu(jax.nn.relu(x @ w) @ w.T + b) @ jnp.arange(-1.5, 2)).sum()

    args = (X.T, jnp.zeros(4), X * np.float32([[1], [0], [1]]))
    assert jn.check_grad(lambda a: loss(*a), jax.grad(lambda a: by_hand(*a)), args)


@pytest.mark.parametrize("check", [jn.check_vjp, jn.check_jvp])
def test_complex_numbers(check):
    z = (X[0] + 1j * X[1]).astype(np.complex64)
    assert check(lambda z, r: (z * jnp.conj(z) * r, jnp.abs(z), jnp.exp(z)), z, X[2])


def test_a_conjugated_rule_is_named():
    f = with_rule(lambda z: z * z, lambda g, z: (jnp.conj(2 * g * z),))
    with pytest.raises(jn.GradientError, match="conjugate"):
        jn.check_vjp(f, (X[0] + 1j * X[1]).astype(np.complex64))


def test_forward_mode_takes_a_rule_that_cannot_be_transposed():
    f = jax.custom_jvp(lambda x: jnp.sin(x))
    f.defjvp(lambda xs, ts: (f(*xs), jnp.cos(xs[0]) * jnp.abs(ts[0])))
    assert jn.check_jvp(f, X, raises=False).verdict == "wrong"
    with pytest.raises(ValueError, match="at most 20,000"):
        jn.check_jvp(jnp.sin, jnp.ones(20_001))


def test_second_order_on_request():
    f = with_rule(jnp.sin, lambda g, x: (g * jax.lax.stop_gradient(jnp.cos(x)),))
    assert jn.check_vjp(f, X)
    assert [row.verdict for row in jn.check_vjp(f, X, order=2, raises=False).rows] == [
        "ok",
        "wrong",
        "ok",
    ]
    assert jn.check_vjp(sine(), X, order=2)


def test_numpy_code_keeps_its_float64():
    def f(theta):
        return math.log(theta[0]) + float(np.sum(np.asarray(theta) ** 3))

    def gradient(theta, slip=0.0):
        return 3 * theta**2 + np.array([1 / theta[0], slip])

    theta = np.array([1e-3, 0.7])
    assert jn.check_grad(f, gradient, theta)
    report = jn.check_grad(f, lambda t: gradient(t, 1e-6), theta, raises=False)
    assert (report.verdict, report.rows[0].index) == ("wrong", (1,))


def test_a_pallas_kernel_and_its_reference():
    def kernel(body):
        def run(*refs):
            refs[-1][...] = body(*(ref[...] for ref in refs[:-1]))

        return pl.pallas_call(run, jax.ShapeDtypeStruct(X.shape, jnp.float32), interpret=True)

    def shifted_sine(factor):
        slope = kernel(lambda g, x: factor * g * jnp.cos(x))
        return with_rule(kernel(lambda x: 1e7 + jnp.sin(x)), lambda g, x: (slope(g, x),))

    assert jn.check_vjp(shifted_sine(1), X, raises=False).verdict != "wrong"
    for trusted in (lambda x: 1e7 + jnp.sin(x), lambda x: 1e7 + np.sin(x)):
        assert jn.check_vjp(shifted_sine(1), X, reference=trusted)
        assert (
            jn.check_vjp(shifted_sine(1.5), X, reference=trusted, raises=False).verdict == "wrong"
        )


def test_a_reference_must_give_the_same_values():
    with pytest.raises(jn.GradientError, match="differs from reference"):
        jn.check_vjp(sine(), X, reference=lambda x: jnp.sin(x) + 1)


def test_an_inexact_rule_is_measured_and_passes():
    f = with_rule(jnp.multiply, lambda g, a, b: (-2 * g * b, g * a))
    first, second = jn.check_vjp(f, X, X + 1, inexact=["args[0]"]).rows
    assert (first.verdict, second.verdict, first.path) == ("inexact", "ok", (SequenceKey(0),))
    assert (first.cosine, first.norm_ratio) == pytest.approx((-1, 2))
    with pytest.raises(ValueError, match=r"inexact names \['typo'\]"):
        jn.check_vjp(f, X, X, inexact=["typo"])


def test_a_redefined_rule_is_checked_afresh():
    f = sine()
    assert jn.check_vjp(f, X)
    f.defvjp(lambda x: (jnp.sin(x), x), lambda x, g: (g,))
    assert not jn.check_vjp(f, X, raises=False)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jn.check_grad(jnp.sin, jnp.cos, X), r"float32\[3, 4\], expected a real scalar"),
        (lambda: jn.check_grad(jnp.sum, lambda x: x.T, X), r"shape \(4, 3\), expected \(3, 4\)"),
        (lambda: jn.check_vjp(jnp.sin, X, order=3), "order is 3"),
        (lambda: jax.jit(lambda x: jn.check_vjp(jnp.sin, x))(X), "outside jit"),
    ],
)
def test_misuse_names_its_cause(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def test_a_ripple_finer_than_the_floats_needs_float64():
    x = np.float32([1, 2.0**26])  # the next float is 8 away, more than a whole period
    for factor, verdict in ((1, "ok"), (jnp.array([1, 0.9]), "wrong")):  # float64 resolves it
        f = jax.custom_jvp(lambda x: jnp.sin(x))
        f.defjvps(lambda dx, y, x, factor=factor: dx * factor * jnp.cos(x))
        assert jn.check_vjp(f, x, raises=False).verdict == verdict
    report = jn.check_grad(lambda x: np.sin(np.float32(x)).sum(), np.cos, x, raises=False)
    assert report.verdict == "inconclusive"


def test_a_rule_that_returns_another_value_is_wrong():
    f = jax.custom_jvp(lambda x: jnp.sin(x))
    f.defjvp(lambda x, dx: (jnp.sin(x[0]) + 0.1, dx[0] * jnp.cos(x[0])))
    for check in (jn.check_vjp, jn.check_jvp, jn.audit):
        (row,) = check(f, X, raises=False).rows
        assert (row.verdict, row.leaf) == ("wrong", "output")
        assert "fwd or jvp" in row.hint


def test_a_value_that_is_small_by_cancellation_matches_its_reference():
    def f(x):
        return jax.nn.logsumexp(x) - x[0]

    assert jn.check_vjp(f, jnp.array([12.0, 0, 1]), reference=lambda x: -jax.nn.log_softmax(x)[0])


def test_a_zero_that_nothing_could_refute_is_not_ok():
    def f(x):
        return np.float32(1e8) + np.tanh(np.float32(x)).sum()

    assert jn.check_grad(f, np.zeros_like, X, raises=False).verdict == "inconclusive"


def test_an_infinite_slope_is_not_ok():
    f = with_rule(jnp.sqrt, lambda g, x: (g * jnp.where(x > 0, 0.5 / jnp.sqrt(x), -3),))
    assert "infinite" in jn.check_vjp(f, jnp.arange(3.0), raises=False).rows[0].hint


def test_a_clip_that_small_cotangents_never_reach():
    f = with_rule(jnp.sin, lambda g, x: (g.clip(-5, 5) * jnp.cos(x),))
    assert "clips" in jn.check_vjp(f, X, raises=False).rows[0].hint


def test_numpy_code_keeps_its_float64_even_if_jax_could_trace_it():
    w = np.array([1e-50, 2e-50])
    assert jn.check_grad(lambda w: (w**2).sum(), lambda w: 2 * w, w)
    assert not jn.check_grad(lambda w: (w**2).sum(), lambda w: 3 * w, w, raises=False)


def test_an_innocent_stop_gradient_is_not_blamed():
    def through_bits(x):
        return jax.lax.bitcast_convert_type(jax.lax.bitcast_convert_type(x, "int32"), "float32")

    report = jn.check_vjp(lambda x: jax.nn.softmax(x) + through_bits(x), X, raises=False)
    assert report.verdict == "wrong"
    assert "stop_gradient" not in report.rows[0].hint


@pytest.mark.parametrize("size", [300_000, pytest.param(10_000_000, marks=pytest.mark.slow)])
def test_one_entry_among_very_many_is_named(size):
    def tanh(x):
        return jax.pure_callback(np.tanh, x, x)

    entry, x = size // 7, np.random.default_rng(0).uniform(-1, 1, size).astype(np.float32)
    f = with_rule(tanh, lambda g, x: ((g / jnp.cosh(x) ** 2).at[entry].multiply(2),))
    (row,) = jn.check_vjp(f, x, raises=False).rows
    assert (row.verdict, row.index, row.coverage) == ("wrong", (entry,), "length")


def test_an_infinite_claim_at_zero_is_right_where_the_slope_grows_like_a_logarithm():
    x = jnp.array([0.55, 0.37, 0.4, 0.0, 0.86])
    (found,) = jn.check_vjp(jax.scipy.special.entr, x, raises=False).rows
    assert (found.index, found.verdict) == ((3,), "inconclusive")  # the slope is −ln x − 1
