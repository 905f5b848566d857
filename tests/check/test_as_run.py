"""The rule as the user runs it: in its own dtype, under the cotangents that programs send."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.experimental import pallas as pl

from tests.check.rules import normal, report, row, with_rule

BF16, F16, F32 = jnp.bfloat16, jnp.float16, jnp.float32


def test_a_fault_on_the_half_precision_path_alone():
    def cube(factor):
        def backward(g, x):
            return (3 * g * x * x * (factor if x.dtype == BF16 else 1),)

        return with_rule(lambda x: (x**3).sum(), backward)

    found = row(cube(1.0625), normal(300, dtype=BF16))
    assert (found.verdict, found.formula, found.as_run) == ("wrong", "ok", "wrong")
    assert found.error == pytest.approx(0.0625, abs=0.01)
    assert report(cube(1), normal(300, dtype=BF16))


def test_a_running_sum_in_a_narrow_dtype_is_named_and_sets_no_tolerance():
    def shift(dtype):
        def backward(g, b):
            add = lambda total, one: (total + one.astype(dtype), None)  # noqa: E731
            return (jax.lax.scan(add, jnp.zeros(2, dtype), g)[0].astype(b.dtype),)

        return with_rule(lambda b: jnp.broadcast_to(b, (700, 2)), backward)

    assert "rounding to float16" in row(shift(F16), normal(2)).hint
    assert report(shift(F32), normal(2))


def test_a_gradient_that_underflows_before_the_loss_scale_is_applied():
    def tiny_mean(scale_first):
        def backward(g, x):
            slope = jnp.cos(x.astype(F32)) / 2**24
            return ((g * slope if scale_first else g * slope.astype(x.dtype)).astype(x.dtype),)

        return with_rule(lambda x: jnp.sin(x.astype(F32)).sum() / 2**24, backward)

    assert "2^16" in row(tiny_mean(False), normal(50, dtype=F16)).cotangent
    assert report(tiny_mean(True), normal(50, dtype=F16))


SPOILERS = {
    "negative": lambda g: jnp.abs(g),
    "tiny": lambda g: g * (jnp.abs(g) > 1e-9),
    "large": lambda g: g.astype(F16).astype(g.dtype) * 0 + g,
    "zero": lambda g: g * g / g,
}


@pytest.mark.parametrize("spoil", SPOILERS.values(), ids=SPOILERS)
def test_a_rule_must_be_linear_in_its_cotangent(spoil):
    f = with_rule(lambda x: jnp.exp(x).sum(), lambda g, x: (spoil(g) * jnp.exp(x),))
    found = row(f, normal(3))
    assert (found.verdict, found.formula) == ("wrong", "ok")
    assert "not linear in dy" in found.hint


def test_the_ninth_output_is_tried_alone():
    def backward(g, x):
        return (sum(g[:8]) * jnp.cos(x),)

    assert not report(with_rule(lambda x: [jnp.sin(x)] * 8 + [1e-9 * x], backward), normal(5))


def test_a_rule_that_raises_on_a_cotangent_gives_a_row():
    def picky(g):
        if (g == 0).any() and g.any():
            raise ValueError("no zeros, please")
        return g

    f = with_rule(lambda x: x + 1, lambda g, x: (jax.pure_callback(picky, g, g),))
    found = row(f, normal(4))
    assert found.verdict == "inconclusive"
    assert "ValueError: no zeros, please" in found.hint


@pytest.mark.parametrize(("factor", "verdict"), [(1, "ok"), (0.98, "wrong")])
def test_a_half_precision_kernel_needs_no_reference(factor, verdict):
    def kernel(body):
        def run(*refs):
            result = body(*(ref[...].astype(F32) for ref in refs[:-1]))
            refs[-1][...] = result.astype(refs[-1].dtype)

        return lambda x, *more: pl.pallas_call(run, x, interpret=True)(x, *more)

    def backward(x, g):
        p = jax.nn.softmax(x)
        return p * (g - factor * (g * p).sum(-1, keepdims=True))

    f = with_rule(kernel(jax.nn.softmax), lambda g, x: (kernel(backward)(x, g),))
    assert report(f, normal(3, 16, dtype=BF16)).verdict == verdict


def test_one_narrow_cast_does_not_loosen_the_other_leaves():
    def f(factor):
        def forward(x, b):
            return x.astype(jnp.float8_e5m2).astype(F32) + b

        return with_rule(forward, lambda g, x, b: (g, factor * g.sum()))

    assert [r.verdict for r in report(f(1.05), normal(6), normal()).rows] == ["ok", "wrong"]


def test_what_the_dtype_cannot_hold_is_not_ok():
    ids = np.zeros(3000, int)  # a sum of ones stops at 256 in bfloat16, for autodiff too
    found = row(lambda table: table[ids], normal(2, dtype=BF16))
    assert (found.verdict, found.formula) == ("inconclusive", "ok")
    assert found.error == pytest.approx(1 - 256 / 3000, abs=0.01)


def test_rtol_is_a_limit_in_both_directions():
    f = with_rule(jnp.sinh, lambda g, x: (1.001 * g * jnp.cosh(x),))
    assert row(f, normal(9), rtol=2e-3).error == pytest.approx(1e-3, rel=0.01)
    assert [row(f, normal(9), rtol=r).verdict for r in (2e-3, 5e-4)] == ["ok", "wrong"]
    assert row(jnp.sinh, normal(9, dtype=BF16), rtol=1e-5).verdict == "wrong"
    with pytest.raises(ValueError, match="rtol"):
        report(f, normal(9), rtol=-1)


@settings(max_examples=8)
@given(
    st.sampled_from([F32, BF16, F16]), st.integers(-30, 0), st.floats(-1, 0.7), st.integers(0, 9)
)
def test_an_ok_row_agrees_with_its_own_numbers_and_with_the_truth(dtype, fault, spread, seed):
    def backward(g, x):
        y = jnp.tanh(x)
        return (g * (1 - y * y) * (1 + 2.0**fault * (x.dtype == dtype)),)

    f, x = with_rule(jnp.tanh, backward), normal(20, dtype=dtype, seed=seed) * 10**spread
    found = row(f, x)
    hand = np.asarray(jax.vjp(f, x)[1](jnp.ones_like(x))[0], float)
    true = np.cosh(np.asarray(x, float)) ** -2
    error = abs(hand - true).max() / true.max()
    if found.verdict == "ok":
        assert max(abs(found.hand - found.numeric), abs(found.hand - found.autodiff)) <= found.bound
        assert error <= 1.01 * found.error <= 1.02 * found.resolution / found.scale < 0.05
    else:
        assert found.error > 4 * jnp.finfo(dtype).eps < 2.0**fault * 2


def test_a_slope_that_float32_cannot_hold_is_no_fault():
    """At 2e19 the slope of 1 / x is −2.5e-39, and the rule's square underflows at any scale."""
    reciprocal = with_rule(lambda x: 1 / x, lambda g, x: (-jnp.square(1 / x) * g,))
    assert report(reciprocal, jnp.float32([2e19])).verdict == "ok"
    clamped = with_rule(lambda x: jnp.exp(-x), lambda g, x: (-jnp.exp(-jnp.minimum(x, 130)) * g,))
    assert report(clamped, jnp.float32([200])).verdict == "inconclusive"
    assert (
        report(with_rule(lambda x: 1 / x, lambda g, x: (0 * g,)), jnp.float32([1e15])).verdict
        == "wrong"
    )
