"""Only what the user's code raises is caught, and what that cost is on the report."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.custom_derivatives import SymbolicZero

import jaxnet as jn
from jaxnet.check import numerical
from jaxnet.check.hunting import target
from tests.check.rules import normal, report, with_rule


def broken(*args, **options):
    raise KeyError("a fault of the checker's own")


@pytest.mark.parametrize("check", [jn.check_vjp, jn.audit, jn.search])
@pytest.mark.parametrize(
    "part",
    ["access.compiled.promote", "programs.running.shared_code", "programs.jaxprs.without_rules"],
)
def test_a_fault_in_the_checker_comes_out(check, part, monkeypatch):
    monkeypatch.setattr(f"jaxnet.check.{part}", broken)
    with pytest.raises(KeyError, match="checker's own"):
        check(jax.nn.softplus, normal(3))


def test_nor_is_one_hidden_at_the_points_of_a_search(monkeypatch):
    monkeypatch.setattr(target, "check", broken)
    with pytest.raises(KeyError, match="checker's own"):
        jn.search(with_rule(jnp.abs, lambda g, x: (g * x / abs(x),)), normal(3))


@pytest.mark.parametrize("error", [MemoryError(), RuntimeError("RESOURCE_EXHAUSTED: 8 GiB")])
def test_running_out_of_memory_is_not_taken_for_the_edge_of_the_domain(error):
    def only_here(x):
        if not np.array_equal(np.asarray(x), [1, 2]):
            raise error
        return 2 * x

    with pytest.raises(type(error)):
        jn.check_rule(only_here, lambda dy, x: 2 * dy, np.array([1.0, 2]))


def test_the_users_own_exception_comes_out_as_it_is():
    error = ZeroDivisionError("theirs")

    def f(x):
        raise error

    for check in (jn.check_vjp, jn.audit, jn.search, jn.check_finite, jn.numerical_grad):
        with pytest.raises(ZeroDivisionError) as caught:
            check(f, normal(2))
        assert caught.value is error


def test_the_report_says_what_it_did_without():
    def opaque(x):
        return jax.pure_callback(np.sin, jax.ShapeDtypeStruct(x.shape, x.dtype), x)

    found = report(with_rule(opaque, lambda g, x: (g * jnp.cos(x),)), normal(3))
    assert found
    assert [cause for cause in found.skipped if cause.startswith("autodiff: ValueError: Pure call")]
    assert "Done without autodiff" in found.table()
    assert not report(jnp.sin, normal(3)).skipped
    assert not jn.check_rule(np.sin, lambda dy, x: dy * np.cos(x), np.ones(2)).skipped


def test_a_search_does_not_pass_a_rule_that_raises_at_some_of_its_points():
    def backward(dy, x):
        if not x.all():
            raise ArithmeticError("no zeros, please")
        return dy * np.cos(x)

    options = {"backward": backward, "budget": 15, "raises": False}
    found = jn.search(np.sin, np.array([1.0, 2, 3]), **options)
    assert found.verdict == "inconclusive"
    assert "a verdict at some points: ArithmeticError: no zeros, please" in found.skipped
    assert jn.search(np.sin, np.array([1.0, 2, 3]), where=np.all, **options)


def test_nor_one_that_raises_in_compiled_code():
    def slope(x):
        assert (x >= 0).all()
        return np.cos(x)

    f = with_rule(
        jnp.sin, lambda g, x: (g * jax.pure_callback(slope, x, x, vmap_method="expand_dims"),)
    )
    assert jn.search(f, jnp.array([0.5, 1]), budget=15, raises=False).verdict == "inconclusive"


def test_a_series_is_taken_for_an_array():
    series = pytest.importorskip("pandas").Series([1.0, 2])
    assert jn.check_grad(lambda w: (w**2).sum(), lambda w: 2 * w, series)


def test_numerical_grad_in_float32_is_compiled(monkeypatch):
    calls, first = [], numerical._first_result
    monkeypatch.setattr(numerical, "_first_result", lambda *a: calls.append(1) or first(*a))
    x = normal(200)
    assert jn.numerical_grad(lambda x: jnp.sin(x).sum(), x) == pytest.approx(np.cos(x), abs=1e-6)
    assert 0 < len(calls) < 10  # its traces, where a loop in Python would make thousands


@pytest.mark.parametrize(
    ("second", "verdict"), [(jnp.square, "wrong"), (jax.lax.stop_gradient, "ok"), (jnp.floor, "ok")]
)
def test_audit_checks_a_symbolic_zero_for_one_of_two_results(second, verdict):
    pair = jax.custom_jvp(lambda x: (jnp.exp(x), second(x)))

    def rule(primals, tangents):
        (x,), (dx,) = primals, tangents
        return pair(x), (jnp.exp(x) * dx, SymbolicZero(jax.typeof(dx)))

    pair.defjvp(rule, symbolic_zeros=True)
    found = jn.audit(lambda x: jnp.multiply(*pair(x)).sum(), normal(3), raises=False)
    assert found.verdict == verdict
