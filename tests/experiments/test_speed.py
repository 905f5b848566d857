import numpy as np
import pytest

from experiments.speed import sequence_models, with_jax
from experiments.speed.with_sklearn import scikit_learn
from experiments.speed.workloads import MAIN, Workload


@pytest.mark.parametrize(
    "work",
    [
        Workload((7,), (5,), 6, 6),
        pytest.param(
            Workload((9, 7, 2), (5,), 6, 6, ((3, 3, "VALID"), (4, 3, "SAME")), "adam"),
            marks=pytest.mark.slow,
        ),
    ],
    ids=["mlp", "cnn"],
)
def test_the_contenders_do_the_same_work(work):
    def trained(make):
        contender = make(work)
        return [np.array(contender.run()) for _ in range(3)][-1]

    ours = trained(with_jax.jaxnet)
    assert abs(ours).max() > 1e-3
    for make in [with_jax.scan, with_jax.step_loop, *[scikit_learn] * (not work.convs)]:
        np.testing.assert_allclose(trained(make), ours, atol=1e-6)
    pytest.importorskip("torch")
    from experiments.speed.with_torch import pytorch

    np.testing.assert_allclose(trained(pytorch), ours, atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("layers", [0, 1], ids=["lstm", "gpt"])
def test_the_language_models_do_the_same_work(layers):
    pytest.importorskip("torch")
    from experiments.speed.sequences import CONTENDERS

    model = sequence_models.Model(7, length=5, batch=3, width=8, layers=layers, steps=1)

    def trained(make):
        contender = make(model)
        return [np.array(contender.run()) for _ in range(3)][-1]

    ours, *others = map(trained, CONTENDERS.values())
    assert abs(ours - model.weights()["tokens"]["w"]).max() > 1e-3
    np.testing.assert_allclose(others, [ours] * 3, atol=1e-5)


def test_counts_the_textbook_work():
    assert MAIN["MLP, batch 64"].flops() == 2 * (2 * 784 * 128 + 3 * 128 * 10)
    products = 2 * 28**2 * 25 * 6 + 3 * (10**2 * 25 * 6 * 16 + 400 * 120 + 120 * 84 + 84 * 10)
    assert MAIN["LeNet"].flops() == 2 * products
