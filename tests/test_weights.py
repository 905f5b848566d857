"""Batches `(x, target, weights)`."""

import chex
import jax
import numpy as np
import pytest

import jaxnet as jn
from tests.layers.helpers import random_params

RNG = np.random.default_rng(0)
X, LABELS = RNG.normal(size=(3, 2, 4)), RNG.integers(3, size=(3, 2))
COUNTS = np.array([[2, 0], [1, 3], [0, 1]])
OBJECTIVE = jn.Objective(jn.Dense(3), jn.SoftmaxCrossEntropy())
PARAMS = {"w": RNG.normal(size=(4, 3)), "b": RNG.normal(size=3)}
ROWS = np.eye(3)[LABELS]


def both_ways(objective, params, batch):
    def both(*args):
        return objective.value_and_grad(*args), jax.value_and_grad(objective)(*args)

    return jax.jit(both)(params, batch)


@pytest.mark.parametrize(
    "counts",
    [COUNTS, pytest.param(COUNTS[:, 0], marks=pytest.mark.slow)],
    ids=["positions", "examples"],
)
@pytest.mark.parametrize(
    ("ending", "loss", "target", "junk"),
    [
        ([], jn.SoftmaxCrossEntropy(), LABELS, -100),
        ([], jn.MeanSquaredError(), ROWS, np.nan),
        ([], jn.SigmoidCrossEntropy(), ROWS, 7),
        ([jn.Softmax()], jn.CrossEntropy(), ROWS, 0),
        ([jn.Sigmoid()], jn.BinaryCrossEntropy(), ROWS, np.inf),
    ],
)
def test_a_whole_weight_is_that_many_copies(x64, ending, loss, target, junk, counts):
    objective = jn.Objective(jn.chain(jn.Dense(3), *ending), loss, l2=0.1)
    params = random_params(RNG, objective.net, X)
    copies = [a.reshape(-1, *a.shape[counts.ndim :]).repeat(counts.ravel(), 0) for a in (X, target)]
    expected = jax.jit(jax.value_and_grad(objective))(params, copies)
    target = target.copy()
    target[counts == 0] = junk
    objective.check_targets(jax.ShapeDtypeStruct((3, 2, 3), float), target, counts)
    with jax.numpy_rank_promotion("raise"):
        results = both_ways(objective, params, (X, target, counts / 4))
    chex.assert_trees_all_close(*results, expected, rtol=1e-12)


@pytest.mark.ci
def test_weights_pass_the_checks():
    assert jn.check_objective(OBJECTIVE, PARAMS, (X, np.where(COUNTS, LABELS, -100), COUNTS))


def test_a_mask_or_a_column_will_do():
    kept = np.array([True, False, True])
    expected = OBJECTIVE(PARAMS, (X[kept], LABELS[kept]))
    assert OBJECTIVE(PARAMS, (X, LABELS, kept[:, None])) == pytest.approx(expected)


def test_under_jit_no_weight_gives_zeros_and_a_negative_one_nan():
    for result in both_ways(OBJECTIVE, PARAMS, (X, LABELS - 100, 0 * COUNTS)):
        assert not any(leaf.any() for leaf in jax.tree.leaves(result))
    for result in both_ways(OBJECTIVE, PARAMS, (X, LABELS, COUNTS - 1)):
        assert all(np.isnan(leaf).all() for leaf in jax.tree.leaves(result))


@pytest.mark.parametrize(
    ("labels", "weights", "message"),
    [
        (LABELS, COUNTS - 1, r"weights hold -1 at index \(0, 1\)"),
        (LABELS, np.array([1, np.inf, 1]), "weights hold inf"),
        (LABELS, np.zeros(3), "all 0"),
        (LABELS, np.full(3, 1e-50), "largest weight is 1e-50"),
        (LABELS, np.full(3, 1e38), r"largest weight is 1e\+38"),
        (LABELS, np.ones((3, 5)), r"weights have shape \(3, 5\)"),
        (LABELS, np.ones(3, complex), "expected one array of real numbers"),
        (LABELS - 100 * (COUNTS == 3), COUNTS, "counted from 0"),
    ],
)
def test_bad_weights_and_counted_labels_are_refused(labels, weights, message):
    with pytest.raises((TypeError, ValueError), match=message):
        OBJECTIVE(PARAMS, (X, labels, weights))
    with pytest.raises((TypeError, ValueError), match=message):
        OBJECTIVE.check_targets(jax.ShapeDtypeStruct((3, 2, 3), float), labels, weights)
