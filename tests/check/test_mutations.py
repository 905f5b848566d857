"""Faults planted in every layer are caught and blamed, and right layers raise no alarm."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxnet as jn
from tests.layers.helpers import DRAW, random_case, random_like

FAULTS = {
    "one percent": lambda g: 1.01 * g,
    "sign": lambda g: -g,
    "shifted": lambda g: jnp.roll(g, 1) + (g.size == 1),
    "largest dropped": lambda g: jnp.where(abs(g) == abs(g).max(), 0, g),
    "one entry": lambda g: g.ravel().at[g.size // 2].add(abs(g).max() / 100).reshape(g.shape),
}


@dataclass(frozen=True)
class Mutant(jn.Layer):
    layer: jn.Layer
    fault: str
    leaf: int

    def init_state(self, params):
        return self.layer.init_state(params)

    def forward(self, params, x, mode):
        return self.layer.forward(params, x, mode)

    def backward(self, params, saved, dy):
        leaves, structure = jax.tree.flatten(self.layer.backward(params, saved, dy))
        leaves[self.leaf] = FAULTS[self.fault](leaves[self.leaf])
        return structure.unflatten(leaves)


def cases(mark, quick, *axes):
    every = [[]]
    for axis in axes:
        every = [[*case, value] for case in every for value in axis]
    return [pytest.param(*c, marks=() if tuple(c) in quick else mark) for c in every]


@pytest.mark.parametrize(
    ("kind", "fault"),
    cases(pytest.mark.ci, {("layer_norm", "one entry"), ("max_pool", "shifted")}, DRAW, FAULTS),
)
def test_a_planted_fault_is_blamed_on_its_leaf(kind, fault):
    seed = list(FAULTS).index(fault) + len(kind)
    dtype = ("float32", "float64")[seed % 2]
    with jax.enable_x64(dtype == "float64"):
        layer, params, x = random_case(kind, seed, dtype)
        leaf = seed % (len(jax.tree.leaves(params)) + 1)
        report = jn.check_layer(Mutant(layer, fault, leaf), params, x, raises=False)
    verdicts = [row.verdict for row in report.rows]
    assert verdicts == ["wrong" if i == leaf else "ok" for i in range(len(verdicts))], report


INPUTS = [
    lambda x: x,
    lambda x: x / 1000,
    lambda x: 10 * x,
    lambda x: np.maximum(x, 0),  # zeros, as after a ReLU
    lambda x: np.round(2 * x) / 2,  # ties
]


@pytest.mark.parametrize(
    ("kind", "dtype", "seed"),
    cases(
        pytest.mark.slow, {("max_pool", "float32", 10)}, DRAW, ("float32", "float64"), range(10, 16)
    ),
)
def test_right_layers_pass_at_many_points(kind, dtype, seed):
    """17 kinds, 2 dtypes, 6 shapes and settings, and 5 inputs make 1,020 cases."""
    rng = np.random.default_rng(seed)
    with jax.enable_x64(dtype == "float64"):
        layer, *like = random_case(kind, seed, dtype)
        for check_seed, spoil in enumerate(INPUTS):
            params, x = random_like(rng, like)
            assert jn.check_layer(layer, params, spoil(x), seed=check_seed)
