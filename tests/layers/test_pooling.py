import jax
import numpy as np
import pytest

import jaxnet as jn
from tests.layers.helpers import both_ways


def pooled(layer, image):
    """The output and the gradient of its sum, by hand and by autodiff."""
    x = np.float32(image)[None, :, :, None]
    dy = np.ones(jax.eval_shape(layer, {}, x).shape, "float32")
    return [(y.ravel(), dx[0, :, :, 0]) for y, (_, dx) in both_ways(layer, {}, x, dy)]


ONE_TO_NINE = [[1, 2, 3], [4, 5, 6], [7, 8, 9]]
LOW = -np.inf


@pytest.mark.parametrize(
    ("layer", "image", "output", "gradient"),
    [
        (jn.MaxPool(3), ONE_TO_NINE, [9], [[0, 0, 0], [0, 0, 0], [0, 0, 1]]),
        (jn.MeanPool(3), ONE_TO_NINE, [5], np.full((3, 3), 1 / 9)),
        (jn.MaxPool(2), ONE_TO_NINE, [5], [[0, 0, 0], [0, 1, 0], [0, 0, 0]]),
        (jn.MaxPool(1, stride=2), ONE_TO_NINE, [1, 3, 7, 9], [[1, 0, 1], [0, 0, 0], [1, 0, 1]]),
        (jn.MaxPool(2), [[0, 7], [7, 7]], [7], [[0, 1], [0, 0]]),
        (jn.PyramidPool((1,)), [[0, 7], [7, 7]], [7], [[0, 1], [0, 0]]),
        (jn.MaxPool((1, 2), stride=1), [[1, 5, 2]], [5, 5], [[0, 2, 0]]),
        (jn.MaxPool(2, padding=1), [[-3, LOW]], [-3, LOW], [[1, 1]]),
        (jn.MaxPool(3, padding=1), [[LOW, LOW]], [LOW], [[1, 0]]),
        (jn.MeanPool(2, padding="SAME"), [[2, 4, 8]], [3, 8], [[1 / 2, 1 / 2, 1]]),
        (jn.MeanPool(2, padding="SAME", count_padding=True), [[2, 4, 8]], [1.5, 2], [[1 / 4] * 3]),
        (jn.PyramidPool((1, 2)), ONE_TO_NINE, [9, 5, 6, 8, 9], [[0, 0, 0], [0, 1, 1], [0, 1, 2]]),
        (jn.PyramidPool((1, 2), "mean"), [[2, 4]], [3, 2, 4, 2, 4], [[2.5, 2.5]]),
    ],
)
def test_worked_examples(layer, image, output, gradient):
    for y, dx in pooled(layer, image):
        np.testing.assert_allclose(y, output, rtol=1e-6)
        np.testing.assert_allclose(dx, gradient, rtol=1e-6)


def test_a_nan_reaches_its_own_window_only():
    for y, _ in pooled(jn.MaxPool((1, 2)), [[9, np.nan, 1, 2]]):
        np.testing.assert_array_equal(y, [np.nan, 2])


@pytest.mark.parametrize("kind", ["max", "mean"])
def test_one_set_of_parameters_serves_any_image_size(kind):
    net = jn.chain(jn.Conv(2, 3), jn.PyramidPool(kind=kind), jn.Dense(5))
    params = jax.eval_shape(net.init, jax.random.key(0), np.ones((1, 8, 8, 3), "float32"))
    assert params["dense_0"]["w"].shape == (2 * 21, 5)
    for size in (1, 1), (3, 2), (13, 30):
        assert jax.eval_shape(net, params, np.ones((4, *size, 3), "float32")).shape == (4, 5)
