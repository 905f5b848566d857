"""The uses that apply to JAX and NumPy code."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.custom_derivatives import SymbolicZero

import jaxnet as jn
from tests.check.rules import normal, report


def test_an_unknown_use_is_refused_by_every_check():
    x, layer = normal(2, 2), jn.Tanh()
    objective = jn.Objective(layer, jn.MeanSquaredError())
    calls = [(check, jnp.sin, x) for check in (jn.check_vjp, jn.check_jvp, jn.audit, jn.search)]
    calls += [(jn.check_finite, jnp.sin, x), (jn.check_rule, jnp.sin, jnp.cos, x)]
    calls += [(jn.check_grad, jnp.sum, jnp.ones_like, x), (jn.check_layer, layer, {}, x)]
    for check, *args in [*calls, (jn.check_objective, objective, {}, (x, x))]:
        with pytest.raises(ValueError, match=r"\['races'\], expected some of \['repeats'"):
            check(*args, skip=["races"])


def test_a_numpy_pair_must_leave_dy_alone_but_may_keep_a_cache():
    def masked(dy, x):
        dy[x <= 0] = 0
        return dy

    x, cache = np.float64(normal(3, 4)), {}
    found = jn.check_rule(lambda x: np.maximum(x, 0), masked, x, raises=False)
    assert [row.use for row in found.rows if row.fails] == ["dy_unchanged"]
    assert jn.check_rule(
        lambda x: (cache.update(y=np.exp(x)), np.exp(x))[1], lambda dy, _: dy * cache["y"], x
    )


@pytest.mark.parametrize("bug", [True, False])
def test_jax_with_state_on_the_host(bug):
    host = {}

    def call(function, x, *rest):
        return jax.pure_callback(function, x, x, *rest, vmap_method="sequential")

    f = jax.custom_vjp(lambda x: call(lambda x: (host.update(x=np.array(x)), np.sin(x))[1], x))
    slope = lambda x, y, dy: np.asarray(dy) * np.cos(host["x"] if bug else x)  # noqa: E731
    f.defvjp(lambda x: (y := f(x), (x, y)), lambda saved, dy: (call(slope, *saved, dy),))
    assert report(f, normal(4)).rows[0].use == ("two_forwards" if bug else "")


@pytest.mark.parametrize("fault", ["frozen_inputs", "unused_outputs", ""])
def test_jax_with_symbolic_zeros(fault):
    f = jax.custom_vjp(lambda a, b: (a + b, a - b))

    def forward(a, b):
        return f(a.value, b.value), jnp.float32(a.perturbed or fault != "frozen_inputs")

    def backward(factor, dy):
        if fault == "unused_outputs" and isinstance(dy[0], SymbolicZero):
            return None, None
        u, v = (jnp.zeros(c.shape, c.dtype) if isinstance(c, SymbolicZero) else c for c in dy)
        return u + v, factor * (u - v)

    f.defvjp(forward, backward, symbolic_zeros=True)
    found = report(f, normal(3), normal(3, seed=1))
    assert (bool(found), found.rows[1].use) == (not fault, fault)


@pytest.mark.parametrize("bug", [True, False])
def test_the_second_order_passes_through_the_cotangent(bug):
    f, cut = jax.custom_vjp(jnp.sin), jax.lax.stop_gradient if bug else lambda dy: dy
    f.defvjp(lambda x: (jnp.sin(x), x), lambda x, dy: (cut(dy) * jnp.cos(x),))
    found = report(f, normal(3), order=2)
    assert [row.verdict for row in found.rows] == ["ok", "ok", "wrong" if bug else "ok"]
    assert found.rows[2].leaf == "dy"


def test_each_call_gets_its_own_labels():
    def forward(z, labels):
        kept = labels >= 0
        labels *= kept
        return z[labels] * kept

    def forgetful(dy, z, labels):
        return np.bincount(labels, dy, len(z)), None

    labels = np.array([2, -1])
    assert (
        jn.check_rule(forward, forgetful, np.arange(3.0), labels, raises=False).verdict == "wrong"
    )
    assert labels.tolist() == [2, -1]


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_numpy_code_with_state_never_gets_a_tracer(dtype):
    got = []

    def square(x):
        got.append(type(x))
        return (x * x).sum()

    x = np.arange(3, dtype=dtype)
    assert jn.check_rule(square, lambda dy, x: got.append(type(dy)) or 2 * dy * x, x)
    assert jn.check_grad(lambda x: (x * x).sum(), lambda x: 2 * x, x, reference=square)
    assert jn.numerical_grad(square, x) == pytest.approx(2 * x, abs=1e-4)
    assert not any(issubclass(kind, jax.core.Tracer) for kind in got)


class Centre:
    def __init__(self):
        self.mean, self.calls = np.zeros(2), 0

    def __call__(self, x):
        self.calls += 1
        self.mean += x.mean(0)
        return x - x.mean(0)

    def backward(self, dy):
        return dy - dy.mean(0)


def test_a_layer_is_put_back_however_it_is_reached():
    layers, given = {"body": [Centre()]}, Centre()
    assert jn.check_rule(
        lambda x, last: last(layers["body"][0](x)),
        lambda dy, x, last: (last.backward(dy), None),
        np.arange(6.0).reshape(3, 2),
        given,
    )
    assert [(a.calls, a.mean.tolist()) for a in (given, *layers["body"])] == [(0, [0, 0])] * 2
