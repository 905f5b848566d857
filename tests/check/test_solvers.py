"""Rules of functions that iterate until a test is met, and of samplers."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.ode import odeint

import jaxnet as jn
from tests.check.rules import report, row, with_rule

A = jnp.array([0.7, 0.9])


def equilibrium(tolerance, factor=1, adjoint=True, spoil=lambda g: g):
    """z = cos(a z), by a loop that never ends once a is past 1.4 or so."""

    def solve(a):
        unmet = lambda z: jnp.abs(z - jnp.cos(a * z)).max() > tolerance  # noqa: E731
        return jax.lax.while_loop(unmet, lambda z: jnp.cos(a * z), 0 * a)

    def backward(g, a):
        z = solve(a)
        return (-factor * spoil(g) * z * jnp.sin(a * z) / (1 + adjoint * a * jnp.sin(a * z)),)

    return with_rule(solve, backward)


def test_a_tight_solver_is_ok_to_its_own_tolerance():
    found = row(equilibrium(1e-5), A)
    assert (found.verdict, found.excuses) == ("ok", ("solver's tolerance",))
    assert 1e-5 < found.error < 1e-3


def test_a_loose_one_says_which_rtol_would_accept_it():
    found = row(equilibrium(1e-2), A)
    assert found.verdict == "inconclusive"
    assert report(equilibrium(1e-2), A, rtol=float(re.search(r"rtol=(.*)", found.hint)[1]))


@pytest.mark.parametrize(
    "fault",
    [
        {"tolerance": 1e-2, "factor": -1},
        {"tolerance": 1e-3, "adjoint": False},
        {"tolerance": 1e-6, "factor": 1.02},
        {"tolerance": 1e-5, "spoil": lambda g: g.clip(-9, 9)},
    ],
    ids=["sign", "no adjoint", "two percent", "clip"],
)
def test_a_tolerance_hides_no_fault(fault):
    assert report(equilibrium(**fault), A).verdict == "wrong"


def test_a_loop_in_python_is_not_led_astray():
    def solve(a):
        z = 0.0
        for _ in range(10_000):
            if abs(z - (z := np.cos(a * z))) < 1e-11:
                return z
        pytest.exit("the loop would never have ended")

    def slope(a):
        return -(z := solve(a)) * np.sin(a * z) / (1 + a * np.sin(a * z))

    assert jn.check_grad(solve, slope, np.float64(0.9))


@pytest.mark.ci
def test_an_ode_solver_at_its_defaults():
    def decayed(rate):
        return odeint(lambda y, t, k: -k * y * y, jnp.ones(()), jnp.arange(2.0), rate)[1]

    assert row(decayed, jnp.float32(2)).verdict == "ok"
    assert row(decayed, jnp.float32(2)).hand == pytest.approx(-1 / 9, rel=1e-4)


@pytest.mark.ci
def test_a_sampler_says_why_it_cannot_be_judged():
    found = row(lambda a: jax.random.gamma(jax.random.key(0), a), A + 1)
    assert found.verdict == "inconclusive"
    assert "not the slope at a fixed key" in found.hint
