import chex
import jax
import numpy as np
import pytest
import scipy.io
import scipy.special

import jaxnet as jn
from jaxnet import octave

SHAPES = [(10, 11), (10, 11), (1, 11)]


def random_thetas(shapes):
    rng = np.random.default_rng(0)
    return [rng.normal(size=shape) for shape in shapes]


def test_the_231_entries_go_column_by_column():
    thetas = octave.roll(np.arange(1, 232), SHAPES)
    assert [(theta[0, 0], theta[-1, -1]) for theta in thetas] == [(1, 110), (111, 220), (221, 231)]
    assert (thetas[0][1, 0], thetas[0][0, 1]) == (2, 11)
    np.testing.assert_array_equal(octave.unroll(thetas), np.arange(1, 232))
    np.testing.assert_array_equal(octave.from_thetas(thetas)["dense_1"]["b"], np.arange(111, 121))


@pytest.mark.parametrize(
    ("weight", "cost", "gradient"),
    [
        (
            0,
            7.4070,
            "0.766138 0.979897 -0.027540 -0.035844 -0.024929 -0.053862 0.883417 0.568762 0.584668 "
            "0.598139 0.459314 0.344618 0.256313 0.311885 0.478337 0.368920 0.259771 0.322331",
        ),
        (
            4,
            19.474,
            "0.76614 0.97990 0.37246 0.49749 0.64174 0.74614 0.88342 0.56876 0.58467 "
            "0.59814 1.92598 1.94462 1.98965 2.17855 2.47834 2.50225 2.52644 2.72233",
        ),
    ],
    ids=["lambda 0", "lambda 4"],
)
def test_the_courses_2_2_4_network(x64, weight, cost, gradient):
    """The figures that Andrew Ng's course publishes for testing exercise 4."""
    net = jn.chain(jn.Dense(2), jn.Sigmoid(), jn.Dense(4), jn.Sigmoid())
    objective = jn.Objective(net, jn.BinaryCrossEntropy(), l2=weight / 3)
    batch = np.cos([[1, 2], [3, 4], [5, 6]]), np.eye(4)[[3, 1, 2]]

    @jax.jit
    def cost_and_gradient(vector):
        params = octave.from_thetas(octave.roll(vector, [(2, 3), (4, 3)]))
        value, grads = objective.value_and_grad(params, batch)
        return value, octave.unroll(octave.to_thetas(grads))

    value, unrolled = cost_and_gradient(np.arange(1, 19) / 10)
    assert float(f"{value:.5g}") == cost
    np.testing.assert_allclose(unrolled, np.array(gradient.split(), float), atol=5e-6, rtol=0)


def test_twelve_layers_keep_their_order_when_jax_sorts_the_names():
    thetas, x = random_thetas([(3, 4)] * 12), np.float32([[0.1, -0.4, 0.8]])
    params = jax.tree.map(lambda a: a, octave.from_thetas(thetas))
    assert list(params)[2] == "dense_10"
    chex.assert_trees_all_equal(octave.to_thetas(params), thetas, strict=True)
    expected = x[0]
    for theta in thetas:
        expected = scipy.special.expit(theta @ np.r_[1, expected])
    net = jn.chain(*[jn.Dense(3), jn.Sigmoid()] * 12)
    np.testing.assert_allclose(jax.jit(net)(params, x)[0], expected, rtol=1e-5)


def test_other_names_take_their_order_from_the_network():
    net = jn.chain(("z", jn.chain(jn.Dense(3), jn.Tanh(), jn.Dense(3))), ("head", jn.Dense(3)))
    thetas = random_thetas([(3, 4)] * 3)
    params = jax.tree.map(lambda a: a, octave.from_thetas(thetas, net))
    np.testing.assert_array_equal(params["head"]["b"], thetas[2][:, 0])
    chex.assert_trees_all_equal(octave.to_thetas(params, net), thetas)
    with pytest.raises(ValueError, match=r"order: call to_thetas\(params, net\)"):
        octave.to_thetas(params)
    lone = octave.from_thetas(thetas[:1], jn.Dense(3))
    assert set(lone) == {"w", "b"}
    chex.assert_trees_all_equal(octave.to_thetas(lone), thetas[:1])


@pytest.mark.parametrize("squeeze_me", [False, True])
def test_takes_what_loadmat_returns_without_losing_a_digit(tmp_path, squeeze_me):
    shapes = [(2, 3)] * 10 + [(1, 3)]
    thetas, cell = random_thetas(shapes), np.empty((1, 11), object)
    for i, theta in enumerate(thetas):
        cell[0, i] = theta
    vector = np.concatenate([theta.ravel("F") for theta in thetas])
    contents = {"vector": vector[:, None], "cell": cell, "sizes": np.array(shapes, float)}
    scipy.io.savemat(tmp_path / "a.mat", contents | {f"Theta{i + 1}": thetas[i] for i in range(11)})
    mat = scipy.io.loadmat(tmp_path / "a.mat", squeeze_me=squeeze_me)
    for given in (mat, mat["cell"], octave.roll(mat["vector"], mat["sizes"])):
        np.testing.assert_array_equal(octave.unroll(given), vector, strict=True)
        chex.assert_trees_all_equal(octave.to_thetas(octave.from_thetas(given)), thetas)


def test_whole_numbers_become_floats():
    assert octave.from_thetas([np.uint8([[1, 2]])])["dense_0"]["w"].dtype == np.float64


W, B = np.ones((2, 3)), np.ones(3)


@pytest.mark.parametrize(
    ("function", "arguments", "message"),
    [
        (octave.roll, (np.ones((230, 1)), SHAPES), "230 entries, expected 231"),
        (octave.roll, (np.ones(232), SHAPES), "232 entries, expected 231"),
        (octave.roll, (np.ones((21, 11)), SHAPES), "one row or one column"),
        (octave.roll, (np.ones(110), (10, 11)), "shapes holds 10, expected pairs"),
        (octave.unroll, (W,), "expected a list of matrices"),
        (octave.unroll, ([],), "empty"),
        (octave.unroll, ({"Theta1": W, "Theta3": W},), "expected Theta2"),
        (octave.from_thetas, ([W, W.T],), r"Theta2 has shape \(3, 2\), expected 3 columns"),
        (octave.from_thetas, ([B[:, None]],), r"expected \(out, in \+ 1\)"),
        (octave.from_thetas, ([W, W], jn.Dense(2)), "2 matrices, expected 1"),
        (octave.to_thetas, ({"dense_0": {"w": W}},), "dense_0 holds .* bias b"),
        (octave.to_thetas, ({"conv_0": {"w": W[None, None], "b": B}},), "conv_0 holds"),
        (octave.to_thetas, ({"a": {"w": W, "b": B}}, jn.chain(jn.Dense(3))), r"\['a'\], but"),
    ],
)
def test_bad_input_is_named(function, arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        function(*arguments)
