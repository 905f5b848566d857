from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.tree_util import DictKey

import jaxnet as jn

RNG = np.random.default_rng(0)
X = RNG.normal(size=(6, 4)).astype(np.float32)
ONE_HOT = np.eye(3, dtype=np.float32)[[0, 2, 1, 1, 0, 2]]


class DoubledTanh(jn.Tanh):
    def backward(self, params, saved, dy):
        return {}, dy * 2 * (1 - saved) * (1 + saved)


class DiagonalSoftmax(jn.Softmax):
    def backward(self, params, saved, dy):
        return {}, dy * saved * (1 - saved)


class OneTermBinary(jn.BinaryCrossEntropy):
    def backward(self, saved, dlosses):
        _, z, t = saved
        return dlosses[:, None] * -t / z


class ClimbingError(jn.MeanSquaredError):
    def backward(self, saved, dlosses):
        return -super().backward(saved, dlosses)


@dataclass(frozen=True)
class GenerousPool(jn.Layer):
    def forward(self, params, x, mode):
        return x.max(-1), x

    def backward(self, params, saved, dy):
        return {}, dy[:, None] * (saved == saved.max(-1, keepdims=True))


class AveragingDense(jn.Dense):
    def backward(self, params, saved, dy):
        dparams, dx = super().backward(params, saved, dy)
        return {**dparams, "w": dparams["w"] / len(dy)}, dx


def faults(report):
    return [(row.rule, row.leaf, row.hint) for row in report.rows if row.verdict != "ok"]


def initialised(net, x=X):
    return net.init(jax.random.key(0), x)


NET = jn.chain(jn.Dense(5), ("block", jn.chain(jn.Tanh(), jn.Dense(3))), jn.Softmax())


def test_a_right_objective_passes_part_by_part_and_whole():
    report = jn.check_objective(
        jn.Objective(NET, jn.CrossEntropy(), 0.1), initialised(NET), (X, ONE_HOT)
    )
    assert list(dict.fromkeys(row.rule for row in report.rows)) == [
        *("dense_0", "block/tanh_0", "block/dense_0", "softmax_0"),
        *("cross_entropy", "penalty", "objective"),
    ]
    assert all(row.resolution <= 1e-5 * row.scale or row.scale == 0 for row in report.rows)


@pytest.mark.parametrize(
    ("name", "layer", "leaf", "hint"),
    [
        ("block/tanh_0", DoubledTanh(), "x", "gives 2 times the true gradient"),
        ("softmax_0", DiagonalSoftmax(), "x", "only the diagonal"),
        ("block/dense_0", AveragingDense(3), "w", "factor of 6, which is the batch size"),
    ],
)
def test_blame_falls_on_the_faulty_layer_alone(name, layer, leaf, hint):
    objective = jn.Objective(NET.replace(**{name: layer}), jn.CrossEntropy())
    report = jn.check_objective(objective, initialised(NET), (X, ONE_HOT), raises=False)
    ((rule, where, words),) = faults(report)
    assert (rule, where) == (name, leaf)
    assert hint in words


def test_a_path_leads_into_the_parameters():
    net = NET.replace(**{"block/dense_0": AveragingDense(3)})
    rows = jn.check_layer(net, initialised(net), X, raises=False).rows
    paths = [row.path for row in rows if row.verdict == "wrong"]
    assert paths == [(DictKey("block"), DictKey("dense_0"), DictKey("w"))]


@pytest.mark.parametrize(
    ("loss", "name", "hint"),
    [
        (OneTermBinary(), "one_term_binary", "a term or a case is missing"),
        (ClimbingError(), "climbing_error", "the sign is flipped"),
    ],
)
def test_blame_falls_on_the_faulty_loss(loss, name, hint):
    report = jn.check_objective(
        jn.Objective(NET, loss), initialised(NET), (X, ONE_HOT), raises=False
    )
    ((rule, _, words),) = faults(report)
    assert rule == name
    assert hint in words


def test_ties_paid_twice():
    assert jn.check_layer(GenerousPool(), {}, X)
    with pytest.raises(jn.GradientError, match="ties are paid more than once"):
        jn.check_layer(GenerousPool(), {}, np.round(X / 2))


def test_the_code_that_trains_is_checked_too():
    class Shortcut(jn.Objective):
        def backpropagate(self, params, batch, mode=jn.Mode()):  # noqa: B008
            return super().backpropagate(params, jax.tree.map(lambda a: a[:-1], batch), mode)

    report = jn.check_objective(
        Shortcut(NET, jn.CrossEntropy()), initialised(NET), (X, ONE_HOT), raises=False
    )
    assert {rule for rule, _, _ in faults(report)} == {"objective"}


def test_a_container_is_checked_as_well_as_its_children():
    class NoSkip(jn.Residual):
        def backward(self, params, saved, dy):
            dparams, dx = super().backward(params, saved, dy)
            return dparams, dx - dy

    net = NoSkip(jn.Tanh())
    assert [rule for rule, _, _ in faults(jn.check_layer(net, {}, X, raises=False))] == ["network"]


def test_training_mode_is_the_default():
    class Unmasked(jn.Dropout):
        def backward(self, params, saved, dy):
            return {}, dy

    assert not jn.check_layer(Unmasked(0.5), {}, X, raises=False)
    assert jn.check_layer(Unmasked(0.5), {}, X, mode=jn.Mode())


def test_a_custom_vjp_inside_forward_cannot_vouch_for_the_rule():
    wrong = jn.custom_vjp(DoubledTanh())

    class Hidden(DoubledTanh):
        def forward(self, params, x, mode):
            return (wrong({}, x),) * 2

    (row,) = jn.check_layer(Hidden(), {}, X, raises=False).rows
    assert row.hand == pytest.approx(2 * row.autodiff)


def test_an_edited_class_is_checked_afresh(monkeypatch):
    assert jn.check_layer(jn.Tanh(), {}, X)
    monkeypatch.setattr(jn.Tanh, "backward", DoubledTanh.backward)
    assert not jn.check_layer(jn.Tanh(), {}, X, raises=False)


def test_inexact_layers_and_blocks():
    objective = jn.Objective(NET.replace(**{"block/tanh_0": DoubledTanh()}), jn.CrossEntropy())
    report = jn.check_objective(objective, initialised(NET), (X, ONE_HOT), inexact=["block"])
    inexact = {
        (row.rule, row.leaf): row.norm_ratio for row in report.rows if row.verdict == "inexact"
    }
    expected = [("block/tanh_0", "x"), ("objective", "dense_0/b"), ("objective", "dense_0/w")]
    assert inexact == pytest.approx(dict.fromkeys(expected, 2))


def test_integer_inputs_are_left_alone():
    @dataclass(frozen=True)
    class Embedding(jn.Layer):
        def init(self, key, x):
            return {"table": jax.random.normal(key, (5, 2))}

        def forward(self, params, x, mode):
            return params["table"][x], x

        def backward(self, params, saved, dy):
            return {"table": jnp.zeros_like(params["table"]).at[saved].add(dy)}, None

    net, ids = jn.chain(jn.Flatten(), Embedding()), np.array([[0, 3], [3, 3]])
    assert [row.leaf for row in jn.check_layer(net, initialised(net, ids), ids).rows] == ["table"]


@pytest.mark.ci
def test_extreme_inputs():
    logits = jnp.array([[1e4, -1e4, 0.0], [30.0, -30.0, 12.0]])
    for layer in (jn.Sigmoid(), jn.Tanh(), jn.Softmax()):
        assert jn.check_layer(layer, {}, logits)
    for loss in (jn.SoftmaxCrossEntropy(), jn.SigmoidCrossEntropy()):
        assert jn.check_objective(jn.Objective(jn.Flatten(), loss), {}, (logits, ONE_HOT[:2]))
    sure = jnp.array([[0.0, 1.0, 0.0], [0.0, 0.0, 1.0]])
    for loss in (jn.CrossEntropy(), jn.BinaryCrossEntropy()):
        assert jn.check_objective(jn.Objective(jn.Flatten(), loss), {}, (sure, ONE_HOT[:2]))


def test_bad_labels_and_empty_networks():
    with pytest.raises(ValueError, match="counted from 0"):
        jn.check_objective(
            jn.Objective(NET, jn.CrossEntropy()), initialised(NET), (X, np.arange(6))
        )
    assert jn.check_layer(jn.chain(), {}, X, raises=False).verdict == "inconclusive"


def test_a_check_sees_a_helper_that_has_changed_since_the_last_one():
    factor = {"now": 2}

    class Scaled(jn.Tanh):
        def backward(self, params, saved, dy):
            return super().backward(params, saved, factor["now"] * dy)

    assert jn.check_layer(Scaled(), {}, X, raises=False).verdict == "wrong"
    factor["now"] = 1
    assert jn.check_layer(Scaled(), {}, X)


def test_rtol_is_the_error_that_a_user_accepts():
    class Rough(jn.Tanh):
        def backward(self, params, saved, dy):
            return super().backward(params, saved, 1.001 * dy)

    objective = jn.Objective(Rough(), jn.MeanSquaredError())
    assert jn.check_layer(Rough(), {}, X, raises=False).verdict == "wrong"
    assert jn.check_layer(Rough(), {}, X, rtol=0.01)
    assert jn.check_objective(objective, {}, (X, X), rtol=0.01)
