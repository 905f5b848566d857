from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import special

import jaxnet as jn

MSE, SOFTMAX, SIGMOID = jn.MeanSquaredError(), jn.SoftmaxCrossEntropy(), jn.SigmoidCrossEntropy()
CATEGORICAL, BINARY = jn.CrossEntropy(), jn.BinaryCrossEntropy()
FORMULAS = {
    MSE: lambda y, t: (y - t) ** 2 / y[0].size,
    SOFTMAX: lambda y, t: -t * special.log_softmax(y, -1),
    SIGMOID: lambda y, t: -t * special.log_expit(y) - (1 - t) * special.log_expit(-y),
    CATEGORICAL: lambda y, t: -special.xlogy(t, y),
    BINARY: lambda y, t: -special.xlogy(t, y) - special.xlog1py(1 - t, -y),
}
every_loss = pytest.mark.parametrize("loss", FORMULAS, ids=repr)
class_losses = pytest.mark.parametrize("loss", [SOFTMAX, CATEGORICAL], ids=repr)
THIRDS = np.full((3, 3), 1 / 3, np.float32)


@partial(jax.jit, static_argnums=0)
def run(loss, y, target, dlosses=1.0):
    """The losses, the gradient by hand and the gradient by autodiff."""
    losses, saved = loss.forward(y, target)
    dlosses = dlosses * jnp.ones_like(losses)
    automatic = jax.grad(lambda y: loss.forward(y, target)[0] @ dlosses)(y)
    return losses, loss.backward(saved, dlosses), automatic


@every_loss
@given(seed=st.integers(0, 2**32), shape=st.sampled_from([(5, 4), (3, 2, 4)]), hard=st.booleans())
def test_matches_its_formula_and_autodiff(loss, seed, shape, hard):
    rng = np.random.default_rng(seed)
    y, t = 2 * rng.normal(size=shape), rng.dirichlet(np.ones(4), shape[:-1])
    y = special.softmax(y, -1) if loss in (CATEGORICAL, BINARY) else y
    t = np.eye(4)[t.argmax(-1)] if hard else t
    with jax.enable_x64(True):
        losses, hand, automatic = run(loss, y, t, rng.normal(size=len(y)))
    np.testing.assert_allclose(losses, FORMULAS[loss](y, t).reshape(len(y), -1).sum(1), rtol=1e-12)
    np.testing.assert_allclose(hand, automatic, rtol=1e-12, atol=1e-14)


@pytest.mark.parametrize(
    ("loss", "value", "gradient"),
    [(CATEGORICAL, 0.03512, [-0.12346, 0, 0]), (BINARY, 0.10536, [-0.12346, 0.12346, 0.12346])],
)
def test_the_worked_example(loss, value, gradient):
    """It is averaged over three examples and also divided by three classes."""
    losses, hand, _ = run(loss, 0.1 + 0.8 * np.eye(3), np.eye(3), 1 / 9)
    assert np.sum(losses) / 9 == pytest.approx(value, abs=5e-6)
    np.testing.assert_allclose(hand[0], gradient, atol=5e-6)


@pytest.mark.parametrize("loss", [MSE, SOFTMAX, SIGMOID], ids=repr)
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_huge_logits_and_logits_of_zero(loss, dtype):
    y, t = np.array([[1e4, -1e4, 0], [1e4, -1e4, 1e4], [0, 0, 0]], dtype), np.eye(3)
    losses, hand, automatic = run(loss, y, t)
    assert (losses.dtype, hand.dtype) == (jnp.float32, dtype)
    np.testing.assert_allclose(losses, FORMULAS[loss](y.astype(float), t).sum(1), rtol=1e-6)
    np.testing.assert_allclose(np.float32(hand), np.float32(automatic), 1e-6, equal_nan=False)


@pytest.mark.parametrize("loss", [SOFTMAX, SIGMOID], ids=repr)
def test_a_logit_of_minus_infinity_rules_a_class_out(loss):
    y = np.where(np.eye(3), 0, -np.inf)
    losses, hand, automatic = run(loss, y, np.eye(3))
    np.testing.assert_allclose(losses, np.log(2) * (loss == SIGMOID), rtol=1e-6)
    np.testing.assert_allclose([hand, automatic], [-np.eye(3) / 2 * (loss == SIGMOID)] * 2)


def test_a_target_of_zero_still_has_a_gradient():
    """Distillation differentiates the targets."""
    gradient = jax.jit(jax.grad(lambda t: SOFTMAX.forward(THIRDS, t)[0].sum()))(np.eye(3))
    np.testing.assert_allclose(gradient, np.log(3), rtol=1e-6)


@pytest.mark.parametrize("loss", [CATEGORICAL, BINARY], ids=repr)
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16, jnp.float16])
def test_probabilities_of_exactly_0_and_1(loss, dtype):
    y = np.array([[1, 0, 0], [1, 0, 0], [1 + jnp.finfo(dtype).eps, 0, 0]], dtype)
    losses, hand, automatic = map(np.float32, run(loss, y, np.eye(3)))
    floor = 2.0**-14 if dtype == jnp.float16 else 1e-30
    worst = (1 - np.log(floor)) * (2 if loss == BINARY else 1)
    np.testing.assert_allclose(losses, [0, worst, worst], rtol=1e-6)
    assert hand[1, 1] == pytest.approx(-1 / floor, rel=0.01)
    np.testing.assert_allclose(hand, automatic, rtol=0.01, equal_nan=False)


@class_losses
@pytest.mark.parametrize(
    "labels",
    [np.int32([2, 0, 1]), np.uint8([2, 0, 1]), np.float32([2, 0, 1]), np.int32([[2], [0], [1]])],
)
def test_labels_in_any_form_equal_one_hot_rows(loss, labels):
    y = np.float32([[0.2, 0.3, 0.5], [0.6, 0.1, 0.3], [0.1, 0.8, 0.1]])
    expected = FORMULAS[loss](y, np.eye(3)[[2, 0, 1]]).sum(1)
    np.testing.assert_allclose(loss.forward(y, labels)[0], expected, rtol=1e-6)
    np.testing.assert_allclose(run(loss, y, labels)[0], expected, rtol=1e-6)


def test_more_classes_than_the_labels_dtype_can_count():
    losses, _, _ = run(SOFTMAX, np.zeros((2, 300), jnp.bfloat16), np.uint8([255, 44]))
    np.testing.assert_allclose(losses, np.log(300), rtol=1e-6)


@pytest.mark.parametrize("loss", [MSE, SIGMOID, BINARY], ids=repr)
@pytest.mark.parametrize("shapes", [((3, 1), (3,)), ((3,), (3, 1))])
def test_a_column_meets_a_flat_array_without_broadcasting(loss, shapes):
    y, t = np.float32([0.2, 0.5, 0.9]), np.array([True, False, True])
    losses, hand, _ = run(loss, y.reshape(shapes[0]), t.reshape(shapes[1]))
    np.testing.assert_allclose(losses, FORMULAS[loss](y, t * 1.0), rtol=1e-6)
    assert hand.shape == shapes[0]


BAD_CLASSES = [
    (np.int32([1, 2, 3]), r"3 at index \(2,\), expected whole labels from 0 to 2"),
    (np.int32([0, 1, -1]), "-1 at index"),
    (np.float32([0, 1, 1.5]), "1.5 at index"),
    (np.float32([0, 1, np.nan]), "NaN at index"),
    (np.diag([1.0, 1, 0]), "sum to 1"),
    (np.diag([1.0, 1, 2]), "from 0 to 1"),
]


@pytest.mark.parametrize(
    ("loss", "target", "message"),
    [
        *((loss, *bad) for loss in (SOFTMAX, CATEGORICAL) for bad in BAD_CLASSES),
        *((loss, np.diag([1.0, 1, -1]), "from 0 to 1") for loss in (SIGMOID, BINARY)),
        (MSE, np.diag([1, 1, np.inf]), "inf at index"),
    ],
)
def test_a_bad_target_raises_or_under_jit_spoils_its_example(loss, target, message):
    for call in (loss.forward, loss.check_target):
        with pytest.raises(ValueError, match=message):
            call(THIRDS, target)
    for result in run(loss, THIRDS, target):
        assert np.isnan(result).reshape(3, -1).any(1).tolist() == [False, False, True]


@every_loss
@pytest.mark.parametrize(
    ("target", "message"),
    [
        (np.zeros((3, 2)), r"shape \(3, 2\), expected"),
        (np.zeros((1, 3)), r"shape \(1, 3\), expected"),
        (np.array(["cat", "dog", "cat"]), "dtype <U3, expected real numbers"),
        (np.eye(3) * 1j, "dtype complex128"),
        ([0, 1, 2], "of type list"),
        (None, "of type NoneType"),
    ],
)
def test_targets_of_the_wrong_form(loss, target, message):
    with pytest.raises((TypeError, ValueError), match=message):
        loss.forward(THIRDS, target)


@class_losses
def test_one_class_is_refused(loss):
    with pytest.raises(ValueError, match="for a single output use"):
        loss.forward(THIRDS[:, :1], np.zeros(3))


@pytest.mark.parametrize("loss", [CATEGORICAL, BINARY], ids=repr)
def test_logits_are_not_taken_for_probabilities(loss):
    y, t = np.diag(np.float32([1, 1, 2.5])), np.eye(3)
    for call in (lambda y: loss.forward(y, t), jax.grad(lambda y: loss.forward(y, t)[0].sum())):
        with pytest.raises(ValueError, match=r"output 2\.5, expected probabilities"):
            call(y)
    assert all(np.isnan(result[2]).any() for result in run(loss, y, t))
