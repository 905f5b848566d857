"""A check reuses compiled code only for a trace that computes the very same."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.core import Primitive
from jax.interpreters import mlir

import jaxnet as jn
from tests.check.rules import aligned_twos, normal, report, with_rule
from tests.train.problems import compilations


def verdict(backward, size=3):
    return report(with_rule(lambda x: 2 * x, lambda g, x: (backward(g),)), normal(size)).verdict


def test_a_repeat_compiles_nothing_and_a_changed_rule_is_seen():
    assert verdict(lambda g: 2 * g) == "ok"
    with compilations() as compiled:
        assert verdict(lambda g: 2 * g) == "ok"
    assert not compiled
    assert verdict(lambda g: 2.001 * g) == verdict(lambda g: 2 + g) == "wrong"


def test_an_array_that_is_written_to_does_not_spoil_the_program_of_its_equal():
    first, second = aligned_twos(2)
    assert verdict(lambda g: first * g, len(first)) == "ok"
    first[:] = 3
    assert verdict(lambda g: second * g, len(first)) == "ok"
    assert verdict(lambda g: first * g, len(first)) == "wrong"


def test_nor_does_one_that_is_deleted_or_shares_its_memory():
    (shared,) = aligned_twos(1)
    shared[:] = 3
    first, second, third = jax.device_put(shared), jnp.full(5000, 3.0), jnp.full(5000, 3.0)
    assert verdict(lambda g: first * g, 5000) == "wrong"
    shared[:] = 2
    assert verdict(lambda g: second * g, 5000) == "wrong"
    second.delete()
    assert verdict(lambda g: third * g, 5000) == "wrong"


def test_a_setting_that_changes_the_random_bits_is_seen():
    def mask(partitionable):
        with jax.threefry_partitionable(partitionable):
            return jax.random.bernoulli(jax.random.key(0), 0.5, (16,))

    def thinned(setting):
        return with_rule(lambda x: x * mask(True), lambda g, x: (g * mask(setting),))

    assert [report(thinned(on), normal(16)).verdict for on in (True, False)] == ["ok", "wrong"]


def test_a_primitive_that_is_defined_again_is_compiled_again():
    def scaling(factor):
        primitive = Primitive("scale")
        primitive.def_abstract_eval(lambda x: x)
        mlir.register_lowering(primitive, mlir.lower_fun(lambda x: factor * x, False))
        return primitive.bind

    assert [verdict(scaling(factor)) for factor in (2, 3)] == ["ok", "wrong"]


def test_a_callback_is_never_taken_for_another():
    def scaling(factor):
        return lambda g: jax.pure_callback(lambda g: factor * np.asarray(g), jnp.zeros(3), g)

    assert [verdict(scaling(factor)) for factor in (2, 3)] == ["ok", "wrong"]


def square(slope):
    return with_rule(lambda x: x * x, lambda g, x: (slope(x) * g,))


def cell(h, x):
    return h + RULE(x), None


def turn(x):
    return RULE(x)


RULE, JITTED = None, jax.jit(turn)


@pytest.mark.parametrize("check", [jn.check_vjp, jn.audit, jn.check_finite])
@pytest.mark.parametrize(
    "f",
    [
        lambda x: jax.lax.scan(cell, 0.0, x)[0],
        lambda x: JITTED(x).sum(),
        lambda x: jax.checkpoint(turn)(x).sum(),
    ],
    ids=["scan", "jit", "checkpoint"],
)
def test_a_rule_that_is_redefined_under_a_trace_that_jax_keeps(check, f, monkeypatch):
    x = normal(3)
    monkeypatch.setitem(globals(), "RULE", square(lambda x: 2 * x))
    jax.make_jaxpr(jax.grad(f))(x)
    assert check(f, x)
    monkeypatch.setitem(globals(), "RULE", square(lambda x: x * jnp.inf))
    assert check(f, x, raises=False).verdict == "wrong"


def test_also_in_a_function_that_cannot_be_traced(monkeypatch):
    def f(x):
        return JITTED(x if x[0] > -99 else -x)

    for factor, expected in ((2, "ok"), (3, "wrong")):
        monkeypatch.setitem(globals(), "RULE", square(lambda x, factor=factor: factor * x))
        assert report(f, normal(2)).verdict == expected
