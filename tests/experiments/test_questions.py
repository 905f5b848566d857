import importlib

import jax
import numpy as np
import pytest
from PIL import Image

import jaxnet as jn
from experiments import style
from experiments.sweep import best_rate, sweep

QUESTIONS = [
    "three_gradients",
    "step_size",
    "wrong_rules",
    "symmetry",
    "batch_size",
    "losses",
    "gradient_flow",
    "lbfgs",
]


@pytest.mark.parametrize(
    "name", ["learning_rate", *(pytest.param(name, marks=pytest.mark.slow) for name in QUESTIONS)]
)
def test_draws_its_figure(name, tmp_path, monkeypatch):
    monkeypatch.setattr(style, "FIGURES", tmp_path)
    importlib.import_module(f"experiments.questions.{name}").main()
    with Image.open(tmp_path / f"{name}.png") as picture:
        assert picture.width == 1080
        assert len(picture.getcolors()) > 100


def test_a_sweep_gives_each_rate_its_own_descent():
    """For J = (w − 1)², each step multiplies w − 1 by 1 − 2η."""
    net = jn.Dense(1, bias=False, w_init=jax.nn.initializers.zeros)
    rates, data = np.array([0.1, 0.25, 1.5]), (np.ones((2, 1)), np.ones(2))
    objective = jn.Objective(net, jn.MeanSquaredError())
    w = sweep(
        objective, data, lambda p: p["w"][0, 0], rates=rates, seeds=2, epochs=3, batch_size=None
    )
    assert w.shape == (3, 2, 4)
    np.testing.assert_allclose(w[:, 1], 1 - (1 - 2 * rates[:, None]) ** np.arange(4), rtol=1e-6)


def test_the_best_rate_is_safe_for_every_seed_and_inside_the_grid():
    assert best_rate(np.array([[3, 3], [2, 2], [1, np.nan]])) == 1
    with pytest.raises(ValueError, match="end of the grid"):
        best_rate(np.array([[3.0], [2], [1]]))
