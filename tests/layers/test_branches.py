import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxnet as jn

X = np.float32([[-1, 2], [3, 4]])


def test_adds_the_input_and_nests():
    assert jn.Residual(jn.Relu())({}, X).tolist() == [[-1, 4], [6, 8]]
    assert jn.Residual(jn.Residual(jn.Relu()))({}, X).tolist() == [[-2, 6], [9, 12]]
    assert jn.Residual(jn.Relu()) != jn.chain(jn.Relu())


def test_replace_and_trace_see_inside():
    net = jn.chain(("block", jn.Residual(jn.chain(jn.Tanh(), jn.Relu()))))
    net = net.replace(**{"block/tanh_0": jn.LeakyRelu(-1)})
    assert net({}, X).tolist() == [[0, 4], [6, 8]]
    trace = jn.Objective(net, jn.MeanSquaredError()).trace({}, (X, X))
    assert list(trace) == ["block/tanh_0", "block/relu_0"]


def test_state_travels_through():
    net = jn.Residual(jn.BatchNorm())
    params = net.init(jax.random.key(0), X)
    mode = jn.Mode(state=net.init_state(params), train=True)
    objective = jn.Objective(net, jn.MeanSquaredError())
    (_, state), _ = jax.jit(objective.backpropagate)(params, (X, X), mode)
    assert state["batch_norm_0"]["mean"].tolist() == [1, 3]


def test_a_branch_that_would_broadcast_is_refused():
    with pytest.raises(
        jn.LayerError, match=r"residual_0 \(Residual\).*\(2, 1\), expected \(2, 2\)"
    ):
        jax.eval_shape(jn.chain(jn.Residual(jn.Dense(1))).init, jax.random.key(0), X)


def test_branches_are_summed_or_joined():
    relu, negated = jn.Relu(), jn.LeakyRelu(-1)
    assert jn.Sum(relu, negated, jn.chain())({}, X).tolist() == [[0, 6], [9, 12]]
    assert jn.Concatenate(relu, negated)({}, X).tolist() == [[0, 2, 1, 2], [3, 4, 3, 4]]
    assert jn.Sum(jn.chain(), relu)({}, X).tolist() == jn.Residual(relu)({}, X).tolist()


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: jn.Sum(), "no branches"),
        (lambda: jn.Sum(jn.Relu), "argument 0 of Sum"),
        (lambda: jn.Sum(jn.Relu(), jn.Dense(1)), r"dense_0 has shape \(2, 2, 1\), expected"),
        (lambda: jn.Concatenate(jn.Relu(), jn.Flatten()), r"flatten_0 gives \(2, 4\)"),
    ],
)
def test_branches_that_do_not_fit_are_named(mistake, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jn.summary(mistake(), np.stack([X, X]))


def test_a_product_has_a_gradient_where_one_branch_is_zero():
    net, x = jn.Product(jn.Sigmoid(), jn.Tanh()), jnp.zeros((1, 1))
    y, saved = net.forward({}, x, jn.Mode())
    assert (y, net.backward({}, saved, jnp.ones((1, 1)))[1]) == (0, 0.5)  # σ(0) · tanh′(0)
