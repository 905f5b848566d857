import jax
import jax.numpy as jnp
import optax
import pytest

import jaxnet as jn
from experiments.checkers.programs import CULPRIT, PROGRAMS, blamed

SLOW = ("diffrax", "jax.experimental.ode", "ott")


def built(program, faulty):
    pytest.importorskip(program.library.partition(".")[0], reason="it needs the libraries extra")
    f, args = program.build(faulty)
    return f, *args


@pytest.mark.ci
@pytest.mark.parametrize("program", PROGRAMS, ids=lambda program: program.name)
def test_both_checks_pass_the_sound_form(program):
    assert jn.audit(*built(program, faulty=False))
    assert jn.check_vjp(*built(program, faulty=False))


@pytest.mark.parametrize(
    "program",
    [
        pytest.param(p, id=p.name, marks=pytest.mark.slow if p.library in SLOW else pytest.mark.ci)
        for p in PROGRAMS
    ],
)
def test_both_find_the_fault_and_audit_blames_its_own_rule(program):
    faulty = built(program, faulty=True)
    assert blamed(jn.audit(*faulty, raises=False)) == {CULPRIT}
    assert jn.check_vjp(*faulty, raises=False).verdict == "wrong"


@pytest.mark.ci
def test_fit_takes_a_loss_that_holds_a_solver():
    optimistix = pytest.importorskip("optimistix")

    def loss(a, batch):
        solver = optimistix.Newton(rtol=1e-6, atol=1e-6)
        return optimistix.root_find(lambda y, a: y**3 - a, solver, jnp.ones(()), a).value

    descent = jn.Descent(jax.value_and_grad(loss), optax.sgd(1.0), batch_size=None)
    run = descent.init(jnp.float32(8), jax.random.key(0))
    run, history = jn.fit(descent, run, jnp.ones(1), epochs=1)
    assert (history.loss[0], run.params) == pytest.approx((2, 8 - 1 / 12))
