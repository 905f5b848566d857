import numpy as np
import pytest

from experiments.speed import sequence_models
from experiments.speed.with_jax import Flax, Scan
from experiments.speed.with_jaxnet import Jaxnet
from experiments.speed.with_sklearn import scikit_learn
from experiments.speed.workloads import MAIN, Workload, drawn

CONVS = (3, 3, "VALID"), (4, 3, "SAME")


@pytest.mark.parametrize(
    "work",
    [
        Workload((7,), (5,), 6, 6),
        pytest.param(Workload((9, 7, 2), (5,), 6, 6, CONVS, "adam"), marks=pytest.mark.slow),
        pytest.param(Workload((6, 5, 2), (), 6, 6, stages=(3, 4)), marks=pytest.mark.slow),
    ],
    ids=["mlp", "cnn", "resnet"],
)
def test_the_contenders_do_the_same_work(work, full_precision):
    def results(model):
        before = model.predict(model.data[0]), model.evaluate()
        return *before, [np.array(model.epoch()) for _ in range(3)][-1]

    def assert_agrees(model):
        for theirs, expected in zip(results(model), ours, strict=True):
            np.testing.assert_allclose(theirs, expected, atol=2e-6)

    ours = results(Jaxnet(work))
    assert abs(ours[-1]).max() > 1e-3
    assert_agrees(Flax(work, reach=4))
    assert_agrees(Scan(work))
    if not work.on_images:
        epoch = scikit_learn(work).run
        np.testing.assert_allclose([epoch() for _ in range(3)][-1], ours[-1], atol=1e-6)
    pytest.importorskip("torch")
    from experiments.speed.with_torch import PyTorch

    assert_agrees(PyTorch(work, reach=4))


def test_a_seed_draws_its_own_networks():
    assert drawn(1) == drawn(1) != drawn(2)
    assert [str(work).split()[0] for work in drawn(1)] == ["MLP"] * 2 + ["CNN"] * 2 + ["ResNet"] * 2


@pytest.mark.slow
@pytest.mark.parametrize("layers", [0, 1], ids=["lstm", "gpt"])
def test_the_language_models_do_the_same_work(layers, full_precision):
    pytest.importorskip("torch")
    from experiments.speed.sequences import CONTENDERS

    model = sequence_models.Model(7, length=5, batch=3, width=8, layers=layers, steps=1)

    def trained(make):
        contender = make(model)
        return [np.array(contender.run().tolist()) for _ in range(3)][-1]

    ours, *others = map(trained, CONTENDERS.values())
    assert abs(ours - model.weights()["tokens"]["w"]).max() > 1e-3
    np.testing.assert_allclose(others, [ours] * 3, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    "work",
    [
        Workload((6, 6, 2), (), 4, 4, stages=(4, 8), mixed=True),
        sequence_models.Model(
            7, length=6, batch=3, width=16, layers=1, steps=1, heads=2, mixed=True
        ),
        sequence_models.Model(7, length=6, batch=3, width=16, layers=0, steps=1, mixed=True),
    ],
    ids=["resnet", "gpt", "lstm"],
)
def test_the_gpus_contenders_do_the_same_work_in_mixed_precision(work):
    pytest.importorskip("torch")
    from experiments.speed.on_gpu import contenders

    def moved(make):
        turn = make().run
        first, *_, last = (np.array(turn().tolist()) for _ in range(4))
        return last - first

    ours, *others = (
        moved(make) for name, make in contenders(work).items() if "compile" not in name
    )
    for theirs in others:
        assert np.linalg.norm(theirs - ours) < 0.1 * np.linalg.norm(ours)


def test_counts_the_textbook_work():
    assert MAIN["MLP, batch 64"].flops() == 2 * (2 * 784 * 128 + 3 * 128 * 10)
    products = 2 * 28**2 * 25 * 6 + 3 * (10**2 * 25 * 6 * 16 + 400 * 120 + 120 * 84 + 84 * 10)
    assert MAIN["LeNet"].flops() == 2 * products
