from dataclasses import dataclass

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxnet as jn
from jaxnet.core.autodiff import value_function

X = np.random.default_rng(0).normal(size=(4, 3)).astype(np.float32)


@dataclass(frozen=True)
class Round(jn.Layer):
    """The straight-through estimator: autodiff sees a slope of 0, the hand rule says 1."""

    def forward(self, params, x, mode):
        return jnp.round(x).ravel(), {"shape": x.shape, "note": "not an array"}

    def backward(self, params, saved, dy):
        return {}, dy.reshape(saved["shape"])


@dataclass(frozen=True)
class Lookup(jn.Layer):
    def forward(self, params, x, mode):
        return params["table"][x], x

    def backward(self, params, saved, dy):
        return {"table": jnp.zeros_like(params["table"]).at[saved].add(dy)}, None


def test_grad_uses_the_hand_rule_and_saved_settings_stay_static():
    apply = jax.jit(jn.custom_vjp(Round()))
    gradient = jax.jit(jax.vmap(jax.grad(lambda x: jnp.sum(apply({}, x) ** 2))))(X[:, None])
    np.testing.assert_array_equal(gradient[:, 0], 2 * X.round())


def test_a_network_with_a_key_matches_autodiff():
    net = jn.chain(jn.Dense(3, bias=False), jn.Dropout(0.5), jn.Tanh())
    params, mode = {"dense_0": {"w": X[:3]}}, jn.Mode(jax.random.key(1), train=True)

    def gradients(apply):
        total = jax.value_and_grad(lambda *arguments: jnp.sin(apply(*arguments)).sum(), (0, 1))
        return jax.jit(total)(params, X, mode)

    chex.assert_trees_all_close(gradients(jn.custom_vjp(net)), gradients(net), atol=1e-6)


def test_integer_inputs_need_no_gradient():
    apply = jn.custom_vjp(Lookup())
    grads = jax.jit(jax.grad(lambda p, x: apply(p, x).sum()))({"table": X}, np.int32([3, 0, 3]))
    np.testing.assert_array_equal(grads["table"][:, 0], [1, 0, 0, 2])


def test_a_value_function_has_the_gradient_that_it_was_given():
    value = value_function(lambda x: (x.sum(), 7 * x))
    np.testing.assert_allclose(jax.jit(jax.grad(lambda x: 2 * value(x)))(X), 14 * X, rtol=1e-6)
    np.testing.assert_allclose(value(X), X.sum(), rtol=1e-6)


class Noisy(jn.AutodiffLayer):
    """Integers in, randomness, state, and a pair out."""

    def init(self, key, x):
        return {"w": jnp.arange(3.0)}

    def forward(self, params, x, mode):
        noise = jax.random.uniform(mode.key, dtype=jnp.float32)
        return (noise * params["w"][x] ** 2, x), noise

    def next_state(self, state, saved):
        return saved


def test_an_autodiff_layer_has_the_true_gradient_and_says_so():
    layer, ids, mode = Noisy(), np.array([2, 2, 1]), jn.Mode(jax.random.key(0))
    params = layer.init(mode.key, ids)
    _, saved = layer.forward(params, ids, mode)
    dparams, _ = layer.backward(params, saved, (np.ones(3, "float32"), np.zeros(3)))
    np.testing.assert_allclose(dparams["w"], layer.next_state({}, saved) * np.array([0, 2, 8]))
    assert "its backward rule is autodiff" in str(jn.check_layer(layer, params, ids))
    assert "Noisy (autodiff)" in str(jn.summary(layer, ids))


def test_a_prototype_that_gains_a_rule_is_checked_as_any_other():
    class Square(jn.AutodiffLayer):
        def forward(self, params, x, mode):
            return x**2, x

    class ByHand(Square):
        def backward(self, params, saved, dy):
            return {}, dy * saved

    (row,) = jn.check_layer(ByHand(), {}, np.float32([[1, 2]]), raises=False).rows
    assert (row.verdict, row.norm_ratio) == ("wrong", pytest.approx(0.5))


def test_autodiff_can_replace_a_layers_rule():
    class Automatic(jn.AutodiffLayer, jn.Tanh):
        pass

    _, saved = Automatic().forward({}, jnp.asarray(X), jn.Mode())
    np.testing.assert_allclose(
        Automatic().backward({}, saved, X)[1], X / np.cosh(X) ** 2, atol=1e-6
    )
