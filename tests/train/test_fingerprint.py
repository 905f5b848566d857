from dataclasses import dataclass, replace
from functools import cache

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxnet as jn
from jaxnet.train.fingerprint import differences, fingerprint
from tests.train.problems import (
    KEY,
    LABELS,
    LINE,
    LINE_DESCENT,
    LINE_PARAMS,
    SGD,
    X,
    Y,
    mlp,
    random_params,
)


@dataclass(frozen=True)
class StraightThrough(jn.Tanh):
    def backward(self, params, saved, dy):
        return {}, dy


@dataclass(frozen=True)
class Smoothed(jn.SoftmaxCrossEntropy):
    def forward(self, y, target):
        return super().forward(y, 0.99 * jax.nn.one_hot(target, 3) + 0.01 / 3)


@cache
def of_objective(objective, dtype="float32"):
    x = X.astype(jnp.dtype(dtype))
    params = random_params(mlp().net, x)
    params["dense_1"]["w"] *= 0  # at the start itself, nothing before this layer would show
    descent = jn.Descent(objective, SGD, batch_size=5)
    run = descent.init(params, KEY, mlp().net.init_state(params))
    return fingerprint(descent, run, (x, LABELS), None)


def swapped(**layers):
    return replace(mlp(), net=mlp().net.replace(**layers))


@pytest.mark.parametrize(
    "other",
    [
        swapped(tanh_0=jn.Sigmoid()),
        swapped(tanh_0=StraightThrough()),
        swapped(dropout_0=jn.Dropout(0.26)),
        swapped(batch_norm_0=jn.BatchNorm(eps=1e-2)),
        swapped(batch_norm_0=jn.BatchNorm(momentum=0.99)),
        replace(mlp(), loss=Smoothed()),
    ],
)
@pytest.mark.ci
def test_a_changed_network_or_loss_shows(other):
    assert differences(of_objective(mlp()), of_objective(other), X) == ["objective"]


def test_an_objective_may_need_its_own_batch_size():
    def of_weights(weights):
        objective = jax.value_and_grad(lambda p, x: (weights * (x @ p["w"]) ** 2).sum())
        descent = jn.Descent(objective, SGD, batch_size=None)
        return fingerprint(descent, descent.init(LINE_PARAMS, KEY), X, None)

    assert differences(of_weights(Y), of_weights(Y[::-1]), X) == ["objective"]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.ci
def test_other_rounding_does_not_show(dtype):
    @jn.Stateful
    def automatic(params, batch, mode):
        (_, state), _ = mlp().backpropagate(params, batch, mode)
        loss, grads = jax.value_and_grad(mlp())(params, batch, mode)
        return (loss, state), grads

    by_hand, other = of_objective(mlp(), dtype), of_objective(automatic, dtype)
    assert not np.array_equal(by_hand["objective"], other["objective"])
    assert differences(by_hand, other | {"l2": by_hand["l2"]}, jnp.zeros(1, dtype)) == []


def test_the_start_may_differ_in_its_last_bits_and_no_more():
    def of_start(w):
        return fingerprint(
            LINE_DESCENT, LINE_DESCENT.init(LINE_PARAMS | {"w": w}, KEY), (X, Y), None
        )

    w = X[:3, :1]
    assert differences(of_start(w), of_start(np.nextafter(w, 9)), X) == []
    assert differences(of_start(w), of_start(w + np.c_[[0, 1e-4, 0]]), X) == ["start"]
    assert differences(of_start(w), of_start(w[::-1]), X) == ["start"]


def of_optimizer(optimizer):
    descent = jn.Descent(LINE, optimizer, batch_size=1)
    return fingerprint(descent, descent.init(LINE_PARAMS, KEY), (X, Y), None)


def drop_at(step):
    return optax.piecewise_constant_schedule(0.1, {step: 0.5})


def own_counter(last):
    def update(grads, t, params):
        return jax.tree.map(lambda g: -g * (t < last), grads), t + 1

    return optax.GradientTransformation(lambda params: 0, update)


@pytest.mark.parametrize(
    ("make", "one", "other"),
    [
        (optax.sgd, 0.1, 0.1001),
        (lambda m: optax.sgd(0.1, momentum=m), 0.9, 0.901),
        (lambda b2: optax.adam(1e-3, b2=b2), 0.999, 0.9999),
        (lambda eps: optax.adam(1e-3, eps=eps), 1e-8, 1e-7),
        (lambda decay: optax.adamw(1e-3, weight_decay=decay), 1e-6, 2e-6),
        (lambda norm: optax.chain(optax.clip_by_global_norm(norm), optax.adam(1e-3)), 100, 200),
        (lambda step: optax.adam(drop_at(step)), 23 * 900, 23 * 901),
        (lambda step: optax.MultiSteps(optax.sgd(drop_at(step)), 4), 10**7, 2 * 10**7),
        (own_counter, 10**6, 11 * 10**5),
        (optax.scale, 1.0, -1.0),
    ],
)
def test_a_changed_optimiser_setting_shows(make, one, other):
    assert differences(of_optimizer(make(one)), of_optimizer(make(other)), X) == ["optimizer"]


def test_an_optimiser_may_hold_arrays_shaped_like_the_parameters():
    def pruned(mask):
        return of_optimizer(optax.stateless(lambda g, _: g | {"w": g["w"] * np.c_[mask]}))

    assert differences(pruned([1, 1, 0]), pruned([1, 1, 1]), X) == ["optimizer"]


def test_a_line_search_can_be_probed():
    probe = of_optimizer(optax.lbfgs())["optimizer"]
    assert np.isfinite(probe).all()
    assert probe.any()


def test_a_schedule_that_rounds_otherwise_does_not_show():
    def cosine(step):
        return 0.1 * jnp.cos(jnp.pi / 2 * jnp.minimum(step, 900) / 900) ** 2

    one, other = (
        of_optimizer(optax.adam(s)) for s in (optax.cosine_decay_schedule(0.1, 900), cosine)
    )
    assert not np.array_equal(one["optimizer"], other["optimizer"])
    assert differences(one, other, X) == []
