"""Each experiment draws its figure, and prints the conclusion that the docs report.

Tolerances allow for another CPU's rounding, which a long training run magnifies. No time is held.
"""

import importlib
import re

import jax
import numpy as np
import pytest
from PIL import Image
from pytest import approx  # noqa: PT013

import jaxnet as jn
from experiments import style
from experiments.sweep import best_rate, sweep

NUMBER = r"(?<![\w.])-?(?:\d[\d,]*\.?\d*(?:e[-+]\d+)?|nan|inf)"


class Printed(str):
    def rows(self, label):
        """The numbers after `label` on each line that starts with it."""
        lines = re.findall(rf"^ *{re.escape(label)}(?= )(.*)", self, re.MULTILINE)
        return [[float(n.replace(",", "")) for n in re.findall(NUMBER, line)] for line in lines]

    def row(self, label):
        return self.rows(label)[-1]


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    def run(name):
        monkeypatch.setattr(style, "FIGURES", tmp_path)
        monkeypatch.setenv("COLUMNS", "200")
        importlib.import_module(f"experiments.questions.{name}").main()
        with Image.open(tmp_path / f"{name}.png") as picture:
            assert picture.width == 1080
            assert len(picture.getcolors()) > 100
        return Printed(capsys.readouterr().out)

    return run


def test_descent_diverges_just_above_the_limit_of_theory(run):
    printed = run("learning_rate")
    limit, rising = printed.row("Theory's limit")
    assert (limit, rising) == approx((0.3625, 1.01 * 0.3625), abs=1e-4)
    assert printed.row("The fastest rate") == [0.88]
    for name in ("too small", "good", "oscillating", "diverging"):
        *_, measured, theory = printed.row(name)
        assert measured == approx(theory, rel=0.01)


@pytest.mark.slow
def test_the_three_gradients_agree(run):
    printed = run("three_gradients")
    layers = importlib.import_module("experiments.questions.three_gradients").LAYERS
    gaps = np.array([printed.row(type(layer).__name__) for layer in layers])
    assert (gaps.max(0) < [1e-15, 1e-7]).all()
    assert gaps[:, 1].max() > 1e-8


@pytest.mark.slow
def test_errors_fall_with_the_step_until_rounding_takes_over(run):
    printed = run("step_size")
    (double, single), one_sided = printed.rows("two-sided"), printed.rows("one-sided")[0]
    assert (one_sided[0], double[0]) == approx((1, 2), abs=0.03)
    assert np.log10([double[-1], single[-1]]) == approx(np.log10([3e-9, 8e-3]), abs=0.4)
    assert printed.row("jaxnet")[1] < 1e-8
    assert printed.row("jaxnet, held to float32")[1] < single[2] / 2


@pytest.mark.slow
def test_the_checker_catches_five_wrong_rules_and_training_shows_three(run):
    printed = run("wrong_rules")
    assert printed.count("\nwrong: ") >= 5
    for name, right, wrong in [
        ("tanh doubled", 96.2, approx(96.7, abs=1)),
        ("softmax diagonal", 96.2, approx(18, abs=10)),
        ("no (1 − t) term", 95.8, approx(36.2, abs=10)),
        ("sign flipped", 91.1, approx(10, abs=10)),
        ("pool pays all ties", 96.4, approx(96.4, abs=1)),
    ]:
        assert printed.row(name)[1::2] == [approx(right, abs=1), wrong]


@pytest.mark.slow
def test_equal_units_stay_equal(run):
    printed = run("symmetry")
    assert printed.row("zero")[1:] == [approx(39, abs=3), approx(0, abs=1e-4)]
    assert printed.row("constant 0.12")[1:] == [approx(37, abs=3), approx(0, abs=1e-4)]
    assert printed.row("uniform in [−0.12, 0.12]")[1] == approx(96, abs=1)


@pytest.mark.slow
def test_smaller_batches_reach_a_lower_loss_in_as_many_epochs(run):
    printed = run("batch_size")
    losses = [printed.row(name)[2] for name in ("full batch", "batch 64", "batch 10", "stochastic")]
    assert losses == approx([0.35, 0.012, 0.0015, 0.0009], rel=0.25)


@pytest.mark.slow
def test_cross_entropy_learns_faster_than_squared_error(run):
    printed = run("losses")
    names = "cross-entropy, softmax", "squared error, softmax", "squared error, sigmoid"
    _, epochs, errors = np.array([printed.row(name) for name in names]).T
    assert epochs == approx([5, 8, 10], abs=1)
    assert errors[:2] == approx([2.7, 2.7], abs=0.5)
    assert printed.row("squared error, linear")[-1] == approx(7.3, abs=1)


@pytest.mark.slow
def test_the_gradient_vanishes_through_sigmoids(run):
    printed = run("gradient_flow")
    assert printed.row("sigmoid")[0] == approx(3e-6, rel=0.2)
    assert printed.row("tanh") + printed.row("ReLU") == approx([2, 0.43, 1.1, 0.024], rel=0.1)
    assert printed.row("max 2×2") + printed.row("mean 2×2") == [16, 1, 16, 64, 0.25, 16]
    assert printed.row("max 3×3, stride 1")[1] == 9


@pytest.mark.slow
def test_lbfgs_is_far_ahead_of_descent(run):
    printed = run("lbfgs")
    ours, scipys = printed.row("jaxnet's minimize"), printed.row("SciPy's L-BFGS-B")
    _, early, _, last, accuracy = printed.row("descent at its best rate,")
    assert (ours[0], scipys[0], early, last) == approx((0.571, 0.557, 1.648, 0.589), rel=0.03)
    assert (ours[-1], accuracy) == approx((98, 96.7), abs=0.5)


@pytest.mark.slow
def test_two_other_rules_learn_and_the_guided_one_does_not(run):
    printed = run("learning_rules")
    assert printed.row("backpropagation") == [approx(96.9, abs=1), 1]
    assert printed.row("feedback alignment") == approx([96.7, 0.55, 0.7], abs=0.1, rel=0.01)
    assert printed.row("straight-through sign")[0] == approx(96.2, abs=1.5)
    assert printed.row("guided backpropagation")[0] == approx(24.9, abs=15)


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
