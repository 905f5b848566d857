import math

import jax.numpy as jnp
import numpy as np
import pytest

import jaxnet as jn
from tests.layers.helpers import both_ways


def test_worked_values(x64):
    for _, (_, dx) in both_ways(jn.Tanh(), {}, np.array([0.3]), np.ones(1)):
        np.testing.assert_allclose(dx, 0.91514, atol=5e-6)
    for _, (_, dx) in both_ways(jn.Softmax(), {}, np.array([1, 2, 0.5]), np.array([1.0, 0, 0])):
        np.testing.assert_allclose(dx, [0.17776, -0.14533, -0.03243], atol=5e-6)
    for y, (_, dx) in both_ways(jn.Sigmoid(), {}, np.log([1, 3]), np.ones(2)):
        np.testing.assert_allclose([y, dx], [[1 / 2, 3 / 4], [1 / 4, 3 / 16]])


@pytest.mark.parametrize(("layer", "slope"), [(jn.Relu(), 0), (jn.LeakyRelu(0.25), 0.25)])
def test_the_kink_takes_the_slope_on_its_left(layer, slope):
    for y, (_, dx) in both_ways(layer, {}, np.float32([-2, 0, 2]), np.ones(3, "float32")):
        np.testing.assert_array_equal([y, dx], [[-2 * slope, 0, 2], [slope, slope, 1]])


def test_gelu_is_exact_far_into_the_tail():
    x = np.float32([-9, -5, -1, 0, 0.5, 6])
    expected = [float(v) * math.erfc(-float(v) / math.sqrt(2)) / 2 for v in x]
    np.testing.assert_allclose(jn.Gelu()({}, x), expected, rtol=2e-5)


def test_silu_at_worked_values_and_far_out():
    x = jnp.array([0, np.log(3), -1e30, 1e30])
    y, saved = jn.Silu().forward({}, x, jn.Mode())
    np.testing.assert_allclose(y, [0, 0.75 * np.log(3), 0, 1e30], rtol=1e-6)
    slopes = jn.Silu().backward({}, saved, jnp.ones(4))[1]
    np.testing.assert_allclose(slopes, [0.5, 0.75 + np.log(3) * 3 / 16, 0, 1], rtol=1e-6)
