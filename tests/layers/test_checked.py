"""Every layer passes the library's own check, in training mode."""

import jax
import numpy as np
import pytest

import jaxnet as jn
from tests.layers.helpers import DRAW, random_case

QUICK = {
    ("conv", "float32"),
    ("max_pool", "float64"),
    ("batch_norm", "float32"),
    ("dropout", "float32"),
}
CASES = [
    pytest.param(
        kind, dtype, seed, marks=() if (kind, dtype) in QUICK and not seed else pytest.mark.slow
    )
    for kind in DRAW
    for dtype, seeds in [("float32", 4), ("float64", 4), ("bfloat16", 1), ("float16", 1)]
    for seed in range(seeds)
]


@pytest.mark.parametrize(("kind", "dtype", "seed"), CASES)
def test_passes_check_layer(kind, dtype, seed):
    with jax.enable_x64(dtype == "float64"):
        assert jn.check_layer(*random_case(kind, seed, dtype))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_convolutional_network_passes_end_to_end(dtype):
    net = jn.chain(
        *(jn.Conv(12, 3), jn.BatchNorm(), jn.Relu(), jn.MaxPool(2)),
        *(jn.Conv(12, 3), jn.Relu(), jn.MaxPool(2)),
        *(jn.Flatten(), jn.Dropout(0.2), jn.Dense(3)),
    )
    with jax.enable_x64(dtype == "float64"):
        x = np.random.default_rng(0).standard_normal((4, 6, 5, 1)).astype(dtype)
        objective = jn.Objective(net, jn.SoftmaxCrossEntropy())
        assert jn.check_objective(objective, net.init(jax.random.key(0), x), (x, np.arange(4) % 3))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("kind", ["attention", "lstm", "gru", "positions", "rms_norm"])
def test_a_search_finds_no_fault_in_a_sequence_layer(kind, dtype):
    assert jn.search(*random_case(kind, 0, dtype))
