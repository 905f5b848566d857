import jax
import numpy as np
import pytest

import jaxnet as jn
from tests.layers.helpers import compiled_by_hand


def test_worked_example():
    params = {"w": np.float32([[1], [2]]), "b": np.float32([10])}
    x, dy = np.float32([[1, 2], [3, 4]]), np.float32([[1], [-2]])
    y, (dparams, dx) = compiled_by_hand(jn.Dense(1), params, x, dy)
    assert y.tolist() == [[15], [21]]
    assert (dparams["w"].tolist(), dparams["b"].tolist()) == ([[-5], [-6]], [-1])
    assert dx.tolist() == [[1, 2], [-2, -4]]


def test_parameters_for_another_width_are_refused():
    params = {"w": np.ones((3, 2), "float32"), "b": np.ones(2, "float32")}
    with pytest.raises(jn.LayerError, match=r"Dense: .*\(3, 2\), expected \(4, 2\)"):
        jn.Dense(2)(params, np.ones((5, 4), "float32"))


def test_flatten_keeps_row_major_order():
    x = np.arange(12, dtype="float32").reshape(2, 3, 2)
    assert jax.jit(jn.Flatten())({}, x).tolist() == [[0, 1, 2, 3, 4, 5], [6, 7, 8, 9, 10, 11]]
