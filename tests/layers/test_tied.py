import chex
import jax
import numpy as np
import pytest

import jaxnet as jn

KEY, RNG = jax.random.key(0), np.random.default_rng(0)
X, W = RNG.normal(size=(5, 3)), RNG.normal(size=(3, 2))
CODER = jn.chain(("encoder", jn.Dense(2, bias=False)), ("decoder", jn.Dense(3, bias=False)))
TIED = jn.tie(CODER, "decoder/w", to="encoder/w", transpose=True)


def test_a_tied_autoencoder_stores_trains_and_decays_one_matrix(x64):
    assert jax.tree.map(np.shape, jax.eval_shape(TIED.init, KEY, X)) == {"encoder": {"w": (3, 2)}}
    objective = jn.Objective(TIED, jn.MeanSquaredError(), l2=0.3)
    value, grads = jax.jit(objective.value_and_grad)({"encoder": {"w": W}}, (X, X))
    error = X @ W @ W.T - X
    dw = 2 / X.size * (X.T @ error + error.T @ X) @ W + 0.3 * W
    expected = np.mean(error**2) + 0.15 * np.sum(W**2), {"encoder": {"w": dw}}
    chex.assert_trees_all_close((value, grads), expected, rtol=1e-12)


def test_whole_layers_and_several_ties(x64):
    net = jn.chain(*[jn.Dense(2, bias=False)] * 3)
    net = jn.tie(jn.tie(net, "dense_2", to="dense_1"), "dense_1", to="dense_0")
    params, w, x = {"dense_0": {"w": W[:2]}}, W[:2], X[:, :2]
    chex.assert_trees_all_equal_shapes(jax.eval_shape(net.init, KEY, x), params)
    np.testing.assert_allclose(net(params, x), x @ w @ w @ w, rtol=1e-12)
    objective = jn.Objective(net, jn.MeanSquaredError())
    both = jax.jit(lambda *a: (objective.grad(*a), jax.grad(objective)(*a)))
    chex.assert_trees_all_close(*both(params, (x, x)), rtol=1e-12)


@pytest.mark.slow
def test_a_fault_is_blamed_on_the_child():
    class Doubled(jn.Dense):
        def backward(self, params, saved, dy):
            dparams, dx = super().backward(params, saved, dy)
            return dparams, 2 * dx

    net = TIED.replace(decoder=Doubled(3, bias=False))
    rows = jn.check_layer(net, {"encoder": {"w": W}}, X, raises=False).rows
    assert [(row.rule, row.leaf) for row in rows if row.verdict != "ok"] == [("decoder", "x")]


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: jn.tie(CODER, "decoder/w", to="encoder/w").init(KEY, X), r"expected \(3, 2\)"),
        (lambda: jn.tie(CODER, "decoder/b", to="encoder/w").init(KEY, X), "no parameter 'deco"),
        (lambda: jn.tie(CODER, "decoder/w", to="decoder"), "two separate parameters"),
        (lambda: jn.tie(CODER, jn.Dense(3), to="encoder"), "expected a path"),
        (lambda: jn.tie(TIED, "other/w", to="decoder/w"), "so name 'encoder/w'"),
        (lambda: TIED({"encoder": {"w": W}, "decoder": {"w": W.T}}, X), "in encoder/w alone"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jax.eval_shape(mistake)
