import chex
import jax
import numpy as np

import jaxnet as jn

RNG = np.random.default_rng(0)
X, T, W1, W2 = (RNG.normal(size=shape) for shape in [(4, 2), (4, 1), (2, 3), (3, 1)])


def test_shows_backpropagation_in_order_even_under_jit(x64):
    block = jn.chain(jn.Dense(3, bias=False), jn.Tanh())
    net = jn.chain(("z", block), ("head", jn.Dense(1, bias=False)))
    params = {"z": {"dense_0": {"w": W1}}, "head": {"w": W2}}
    steps = jax.jit(jn.Objective(net, jn.MeanSquaredError(), l2=5.0).trace)(params, (X, T))

    z = X @ W1
    a = np.tanh(z)
    dy = 2 * (a @ W2 - T) / 4
    da = dy @ W2.T
    dz = da / np.cosh(z) ** 2
    assert list(steps) == ["z/dense_0", "z/tanh_0", "head"]
    chex.assert_trees_all_close(
        [(s.input, s.output, s.doutput, s.dinput, s.dparams) for s in steps.values()],
        [
            (X, z, dz, dz @ W1.T, {"w": X.T @ dz}),
            (z, a, da, dz, {}),
            (a, a @ W2, dy, da, {"w": a.T @ dy}),
        ],
        rtol=1e-12,
    )


def test_a_lone_layer_goes_by_its_kind():
    steps = jax.eval_shape(jn.Objective(jn.Tanh(), jn.MeanSquaredError()).trace, {}, (X, X))
    assert list(steps) == ["tanh"]


def test_the_mode_reaches_each_layer_as_in_training():
    objective = jn.Objective(
        jn.chain(jn.Dense(3, bias=False), jn.Dropout(0.5)), jn.MeanSquaredError()
    )
    arguments = {"dense_0": {"w": W1}}, (X, X @ W1), jn.Mode(jax.random.key(0), train=True)
    steps, grads = jax.jit(lambda *a: (objective.trace(*a), jax.grad(objective)(*a)))(*arguments)
    assert (np.asarray(steps["dropout_0"].output) == 0).any()
    chex.assert_trees_all_close(steps["dense_0"].dparams, grads["dense_0"], atol=1e-6)
