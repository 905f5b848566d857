import chex
import jax
import numpy as np
import optax
import pytest

import jaxnet as jn
from jaxnet.fast import gram

LOSS = jn.SoftmaxCrossEntropy()
MLP = jn.chain(jn.Dense(5), jn.Relu(), jn.Dense(3))


@pytest.fixture(autouse=True)
def at_any_size(monkeypatch):
    monkeypatch.setattr(gram, "FEWEST_INPUTS", 1)
    monkeypatch.setattr(gram, "FEWEST_WEIGHTS", 1)


def problem(net, optimizer, shape, batch_size, l2=0.0):
    rng = np.random.default_rng(0)
    data = rng.integers(-2, 3, shape) / 2, rng.integers(3, size=shape[0])
    data = jax.device_put(data)
    descent = jn.Descent(jn.Objective(net, LOSS, l2), optimizer, batch_size=batch_size)
    return descent, descent.init(net.init(jax.random.key(0), data[0]), jax.random.key(1)), data


def chosen(descent, run, data):
    arguments = descent.optimizer, run.params, data, descent.batch_size
    return descent.objective.gram_blocks(*arguments) is not None


def by_fan_in(updates, params):
    return jax.tree.map(lambda g: g * (1 / g.shape[0]), updates)


def matrices(params):
    return jax.tree.map(lambda leaf: np.ndim(leaf) > 1, params)


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize(
    ("layers", "rate", "shape", "batch_size"),
    [
        (MLP.children, 0.05, (131, 6), 1),
        (
            [jn.Flatten(), jn.Dense(4, bias=False), jn.BatchNorm(), jn.Dropout(0.2), jn.Dense(3)],
            optax.cosine_decay_schedule(0.1, 30),
            (233, 2, 3),
            10,
        ),
    ],
    ids=["stochastic", "schedule-state-and-remainders"],
)
def test_takes_the_same_steps_as_the_plain_loop(layers, rate, shape, batch_size, monkeypatch):
    def epoch(expected):
        optimizer = optax.chain(optax.stateless(by_fan_in), optax.sgd(rate))
        descent, run, data = problem(jn.chain(*layers), optimizer, shape, batch_size)
        assert chosen(descent, run, data) == expected
        run, loss = descent.epoch(run, data)
        return run.params, run.state, run.opt_state, run.step, loss

    in_blocks = epoch(True)
    monkeypatch.setattr(gram, "LARGEST_BATCH", 0)
    chex.assert_trees_all_close(in_blocks, epoch(False), rtol=0, atol=1e-12)


@pytest.mark.parametrize(
    "optimizer",
    [
        optax.sgd(0.1, momentum=0.9),
        optax.adam(0.1),
        optax.sign_sgd(0.1),
        optax.polyak_sgd(),
        optax.chain(optax.clip(1), optax.sgd(0.1)),
        optax.chain(optax.clip_by_global_norm(1), optax.sgd(0.1)),
        optax.chain(optax.add_decayed_weights(0.1), optax.sgd(0.1)),
        optax.chain(optax.add_decayed_weights(0.1, mask=matrices), optax.sgd(0.1)),
        optax.lbfgs(),
        optax.stateless(lambda g, _: jax.tree.map(lambda g: g * np.arange(1.0), g)),
        optax.noisy_sgd(0.1, key=0),
        optax.set_to_zero(),
    ],
)
def test_leaves_other_optimisers_alone(optimizer):
    assert not chosen(*problem(MLP, optimizer, (64, 6), 1))


def test_leaves_penalties_and_other_first_layers_alone():
    class Dense(jn.Dense):
        pass

    assert not chosen(*problem(MLP, optax.sgd(0.1), (64, 6), 1, l2=0.1))
    for net in (MLP.replace(dense_0=Dense(5)), jn.Residual(jn.Dense(3)), jn.Dense(3)):
        assert not chosen(*problem(net, optax.sgd(0.1), (64, 3), 1))


def test_errors_still_name_the_layer():
    descent, run, (x, labels) = problem(MLP, optax.sgd(0.1), (64, 6), 1)
    with pytest.raises(jn.LayerError, match=r"dense_0 \(Dense\).*\(6, 5\), expected \(4, 5\)"):
        jax.jit(descent.epoch)(run, (x[:, :4], labels))
