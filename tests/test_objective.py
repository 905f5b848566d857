from dataclasses import dataclass

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree

import jaxnet as jn

KEY = jax.random.key(0)
NET = jn.chain(jn.Flatten(), jn.Dense(5), jn.Relu(), jn.Dense(3))
OBJECTIVE = jn.Objective(NET, jn.SoftmaxCrossEntropy(), l2=0.1)
X = np.random.default_rng(0).normal(size=(6, 2, 2)).astype(np.float32)
LABELS = np.int32([0, 1, 2, 2, 1, 0])
hand, automatic = jax.jit(OBJECTIVE.value_and_grad), jax.jit(jax.value_and_grad(OBJECTIVE))
ENDINGS = [
    ([], jn.MeanSquaredError()),
    ([], jn.SoftmaxCrossEntropy()),
    ([], jn.SigmoidCrossEntropy()),
    ([jn.Softmax()], jn.CrossEntropy()),
    ([jn.Sigmoid()], jn.BinaryCrossEntropy()),
]


def random_params(net, x, seed=0):
    rng = np.random.default_rng(seed)
    shapes = jax.eval_shape(net.init, KEY, x)
    return jax.tree.map(lambda leaf: rng.normal(size=leaf.shape).astype(leaf.dtype), shapes)


@pytest.fixture
def params():
    return random_params(NET, X)


def random_layers(rng, depth):
    activations = [jn.Relu(), jn.Sigmoid(), jn.Tanh(), jn.Softmax()]
    for _ in range(rng.integers(1, 3)):
        yield jn.Dense(int(rng.integers(2, 6)), bias=bool(rng.integers(2)))
        yield activations[rng.integers(4)]
        if depth and rng.integers(2):
            yield jn.chain(*random_layers(rng, depth - 1))


@pytest.mark.parametrize("seed", range(10))
def test_hand_equals_automatic_for_random_networks(x64, seed):
    rng, (ending, loss) = np.random.default_rng(seed), ENDINGS[seed % 5]
    net = jn.chain(jn.Flatten(), *random_layers(rng, 2), jn.Dense(3), *ending)
    objective = jn.Objective(net, loss, l2=seed % 2 * 0.3)
    batch = X.astype(float), rng.dirichlet(np.ones(3), 6)
    both = jax.jit(lambda *a: (objective.value_and_grad(*a), jax.value_and_grad(objective)(*a)))
    with jax.numpy_rank_promotion("raise"):
        by_hand, by_jax = both(random_params(net, batch[0], seed), batch)
    chex.assert_trees_all_close(by_hand, by_jax, rtol=1e-12, atol=1e-14)


def test_linear_regression_and_a_penalty_that_spares_the_bias(x64):
    x, y, w, b = X[:, 0].astype(float), LABELS * 1.0, np.array([0.5, -2]), 3.0
    objective = jn.Objective(jn.Dense(1), jn.MeanSquaredError(), l2=0.4)
    value, grads = jax.jit(objective.value_and_grad)({"w": w[:, None], "b": np.array([b])}, (x, y))
    error = x @ w + b - y
    np.testing.assert_allclose(value, np.mean(error**2) + 0.2 * w @ w, rtol=1e-12)
    np.testing.assert_allclose(grads["w"][:, 0], 2 / 6 * error @ x + 0.4 * w, rtol=1e-12)
    np.testing.assert_allclose(grads["b"], 2 / 6 * error.sum(), rtol=1e-12)


def test_autodiff_owes_nothing_to_the_hand_rules(params):
    class Doubled(jn.Relu):
        def backward(self, params, saved, dy):
            return {}, 2 * super().backward(params, saved, dy)[1]

    wrong = jn.Objective(NET.replace(relu_0=Doubled()), OBJECTIVE.loss, OBJECTIVE.l2)
    _, right = hand(params, (X, LABELS))
    chex.assert_trees_all_close(jax.jit(jax.grad(wrong))(params, (X, LABELS)), right, atol=1e-6)
    doubled = jax.jit(wrong.grad)(params, (X, LABELS))["dense_0"]["b"]
    np.testing.assert_allclose(doubled, 2 * right["dense_0"]["b"], atol=1e-6)


def test_per_example_gradients_average_to_the_batchs(params):
    each = jax.jit(jax.vmap(OBJECTIVE.grad, (None, 0)))(params, (X[:, None], LABELS[:, None]))
    mean = jax.tree.map(lambda g: np.asarray(g).mean(0), each)
    chex.assert_trees_all_close(mean, automatic(params, (X, LABELS))[1], atol=1e-6)


def test_a_sweep_over_seeds(full_precision):
    def start(key):
        params = NET.init(key, X)
        return params, OBJECTIVE.value_and_grad(params, (X, LABELS))

    swept = jax.device_get(jax.jit(jax.vmap(start))(jax.random.split(KEY, 3)))
    assert len(set(swept[1][0])) == 3
    params, result = jax.tree.map(lambda a: a[2], swept)
    chex.assert_trees_all_close(result, automatic(params, (X, LABELS)), atol=1e-6)


@pytest.mark.parametrize(("ending", "loss"), ENDINGS, ids=lambda part: type(part).__name__)
def test_bfloat16_stays_bfloat16_and_near_float32(ending, loss):
    objective = jn.Objective(jn.chain(jn.Dense(5), jn.Tanh(), jn.Dense(3), *ending), loss, 0.1)
    x, t = X[:, 0].astype(jnp.bfloat16), np.eye(3)[LABELS]
    params = jax.tree.map(lambda a: a.astype(x.dtype), random_params(objective.net, x))
    wide = jax.tree.map(np.float32, (params, (x, t)))
    (value, grads), (exact, exact_grads) = jax.jit(
        lambda *a: (objective.value_and_grad(*a[:2]), jax.value_and_grad(objective)(*a[2:]))
    )(params, (x, t), *wide)
    assert {leaf.dtype for leaf in jax.tree.leaves(grads)} == {np.dtype(jnp.bfloat16)}
    assert value.dtype == np.float32
    np.testing.assert_allclose(value, exact, rtol=0.02)
    chex.assert_trees_all_close(jax.tree.map(np.float32, grads), exact_grads, rtol=0.03, atol=0.03)


def test_parameters_and_gradients_ravel_alike(params):
    theta, unravel = ravel_pytree(params)
    chex.assert_trees_all_equal(unravel(theta), params)
    gradient = jax.jit(jax.grad(lambda theta: OBJECTIVE(unravel(theta), (X, LABELS))))(theta)
    np.testing.assert_allclose(ravel_pytree(hand(params, (X, LABELS))[1])[0], gradient, atol=1e-6)


NAN_X = np.where(X[4, 1, 0] == X, np.nan, X)


@pytest.mark.parametrize("batch", [(X, LABELS + 1), (X, LABELS - 1), (NAN_X, LABELS)])
def test_under_jit_bad_data_makes_loss_and_gradient_nan(params, batch):
    for value, grads in (hand(params, batch), automatic(params, batch)):
        assert np.isnan(value)
        assert all(np.isnan(leaf).any() for leaf in jax.tree.leaves(grads))


@pytest.mark.parametrize("call", [OBJECTIVE, OBJECTIVE.grad, OBJECTIVE.trace])
@pytest.mark.parametrize(
    ("batch", "message"),
    [
        ((X, LABELS + 1), "counted from 0"),
        ((X, LABELS[:1]), r"batch\[0\] has 6, batch\[1\] has 1"),
        ((X[:0], LABELS[:0]), "no examples"),
        ((NAN_X, LABELS), r"batch\[0\] holds NaN at index \(4, 1, 0\)"),
        ((X.astype(np.uint8), LABELS), "dense_0 .*uint8"),
        ((X, list("abcdef")), "holds 'a' at index"),
        ((X[0], LABELS[0]), "is a scalar"),
        (X, r"the pair \(x, target\)"),
    ],
)
def test_a_bad_batch_is_named(params, call, batch, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(params, batch)


@pytest.mark.parametrize("loss", [jn.SoftmaxCrossEntropy(), jn.SigmoidCrossEntropy()])
@pytest.mark.parametrize("last", [jn.Softmax(), jn.Sigmoid(), jn.chain(jn.Sigmoid(), jn.Flatten())])
def test_probabilities_are_not_taken_for_logits(loss, last):
    with pytest.raises(ValueError, match="expects logits"):
        jn.Objective(jn.chain(jn.Dense(3), last), loss)
    jn.Objective(jn.chain(last, jn.Dense(3)), loss)


@pytest.mark.parametrize("last", [jn.Sigmoid(), jn.chain(jn.Sigmoid(), jn.Dropout(0.1))])
def test_sigmoid_is_not_taken_for_a_distribution(last):
    with pytest.raises(ValueError, match="end in Softmax, or use BinaryCrossEntropy"):
        jn.Objective(jn.chain(jn.Dense(3), last), jn.CrossEntropy())
    jn.Objective(jn.chain(last, jn.Softmax()), jn.CrossEntropy())


@pytest.mark.parametrize("sample", [slice(None), slice(1), np.s_[:, None]])
@pytest.mark.parametrize("call", ["__call__", "grad", "value"])
def test_a_flat_x_is_told_to_add_an_axis(sample, call):
    x, net = X[:, 0, 0], jn.chain(jn.Dense(4), jn.Dense(1))
    objective = jn.Objective(net, jn.MeanSquaredError())
    with pytest.raises(ValueError, match=r"add an axis with x\[:, None\]"):
        jax.eval_shape(getattr(objective, call), random_params(net, x[sample]), (x, x))


@dataclass(frozen=True)
class Averaged(jn.MeanSquaredError):
    def forward(self, y, target):
        losses, saved = super().forward(y, target)
        return losses.mean(), saved


@dataclass(frozen=True)
class Transposed(jn.MeanSquaredError):
    def backward(self, saved, dlosses):
        return super().backward(saved, dlosses).T


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((NET, jn.MeanSquaredError), "expected a jaxnet.Loss instance"),
        ((jn.MeanSquaredError(), NET), "net is"),
        ((NET, jn.MeanSquaredError(), -0.1), "l2 is -0.1"),
        ((NET, Averaged()), "Averaged.forward .* one per example"),
        ((NET, Transposed()), r"Transposed.backward .*\(3, 6\), expected \(6, 3\)"),
    ],
)
def test_a_bad_part_is_named(params, arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jax.eval_shape(jn.Objective(*arguments).grad, params, (X, np.eye(3)[LABELS]))
