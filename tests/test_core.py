import inspect
import pickle
from collections.abc import Callable
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxnet as jn

X = np.ones((2, 3), np.float32)
PARAMS = {"w": np.ones((3, 4), np.float32), "b": np.ones(4, np.float32)}


@dataclass(frozen=True)
class Scale(jn.Layer):
    factor: float = 2.0

    def forward(self, params, x, mode):
        return self.factor * x, None

    def backward(self, params, saved, dy):
        return {}, self.factor * dy


def test_only_equal_layers_share_compiled_code():
    traced = []

    def apply(layer, x):
        traced.append(layer)
        return layer({}, x)

    compiled = jax.jit(apply, static_argnums=0)
    layers = [jn.Relu(), jn.Tanh(), Scale(2.0), Scale(3.0), jn.Relu(), Scale(3.0)]
    outputs = [compiled(layer, np.float32([-1]))[0] for layer in layers]
    np.testing.assert_allclose(outputs, [0, np.tanh(-1), -2, -3, 0, -3], rtol=1e-6)
    assert traced == layers[:4]


def test_layers_pickle_and_show_their_arguments():
    net = jn.chain(jn.Dense(3), jn.Dense(3, w_init=jn.symmetric_uniform(0.1)))
    assert pickle.loads(pickle.dumps(net)) == net
    assert list(inspect.signature(Scale).parameters) == ["factor"]


class Undeclared(Scale):
    def __init__(self, size):
        self.size = size


@dataclass(frozen=True, eq=False)
class Uncompared(Scale):
    size: int = 1


@dataclass(frozen=True)
class Ignored(Scale):
    size: int = field(default=1, compare=False)


@pytest.mark.parametrize(
    ("kind", "setting", "message"),
    [
        (Scale, np.ones(2), "Scale.factor got ndarray, expected a hashable"),
        (Scale, [1, 2], "got list"),
        (Undeclared, 1, "Undeclared.size is not a dataclass field"),
        (Uncompared, 1, "left out of =="),
        (Ignored, 1, "Ignored.size is left out of =="),
    ],
)
def test_a_setting_that_jit_could_not_tell_apart_is_refused(kind, setting, message):
    with pytest.raises(TypeError, match=message):
        kind(setting)


def test_a_layer_needs_both_rules():
    class Half(jn.Layer):
        def forward(self, params, x, mode):
            return x, None

    with pytest.raises(TypeError, match="backward"):
        Half()


def test_each_child_gets_its_own_key_and_state():
    mode = jn.Mode(jax.random.key(0), {"a": 1.0}, train=True)
    a, b = mode.child("a"), mode.child("b")
    assert (a.state, b.state, a.train) == (1.0, None, True)
    assert mode.child("a").key == a.key != b.key
    assert jax.eval_shape(lambda mode: mode, mode).train is True


@pytest.mark.parametrize(
    ("params", "x", "message"),
    [
        (PARAMS, X[:, :2], r"params\['w'\] has shape \(3, 4\), expected \(2, 4\)"),
        (PARAMS | {"b": np.ones(1)}, X, r"params\['b'\] has shape \(1,\), expected \(4,\)"),
        ({"w": PARAMS["w"]}, X, r"got params\['w'\], expected params\['b'\], params\['w'\]"),
        (PARAMS, X.astype(np.uint8), "dtype uint8"),
        (PARAMS, [X, X], "is a list"),
    ],
)
def test_a_misfit_names_its_layer(params, x, message):
    net = jn.chain(("block", jn.chain(jn.Dense(4))))
    with pytest.raises(jn.LayerError, match=rf"layer block/dense_0 \(Dense\): .*{message}"):
        net({"block": {"dense_0": params}}, x)


def test_a_key_in_place_of_the_mode():
    with pytest.raises(TypeError, match=r"expected a jaxnet\.Mode"):
        Scale()({}, X, jax.random.key(0))


@dataclass(frozen=True)
class Spoiled(jn.Dense):
    spoil: Callable = None

    def backward(self, params, saved, dy):
        return self.spoil(*super().backward(params, saved, dy))


def gradient_with(spoil):
    objective = jn.Objective(jn.chain(Spoiled(4, spoil)), jn.MeanSquaredError())
    return jax.eval_shape(objective.grad, {"spoiled_0": PARAMS}, (X, np.ones((2, 4))))


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda dp, dx: dx, r"a single value, expected the pair \(dparams, dx\)"),
        (lambda dp, dx: (dx, dp), "got dparams, expected"),
        (lambda dp, dx: ({}, dx), "got nothing"),
        (lambda dp, dx: (dp, None), "got nothing, expected dx"),
        (lambda dp, dx: (dp, dx[0]), r"dx has shape \(3,\), expected \(2, 3\)"),
        (lambda dp, dx: (dp | {"w": dp["w"].T}, dx), r"dparams\['w'\] has shape \(4, 3\)"),
        (lambda dp, dx: (dp | {"c": dx}, dx), r"dparams\['c'\]"),
    ],
)
def test_a_backward_rule_of_the_wrong_form_is_named(spoil, message):
    with pytest.raises(jn.LayerError, match=f"layer spoiled_0 .*backward returned .*{message}"):
        gradient_with(spoil)


def test_gradients_take_the_parameters_dtype():
    grads = gradient_with(lambda dp, dx: (jax.tree.map(jnp.bfloat16, dp), dx))
    assert grads["spoiled_0"]["w"].dtype == np.float32


def test_escape_codes_in_a_name_stay_text():
    net = jn.chain(("\x1b[2Jname", jn.Dense(4)))
    with pytest.raises(jn.LayerError) as caught:
        net({}, X)
    for text in (caught.value, net, jn.summary(net, X)):
        assert r"\x1b[2Jname" in str(text)
        assert "\x1b" not in str(text)


def test_a_users_layer_gets_float32_parameters_from_half_precision_data():
    class Gain(Scale):
        def init(self, key, x):
            return {"gain": jnp.ones(1, x.dtype)}

    params = jn.chain(Gain()).init(jax.random.key(0), X.astype(jnp.bfloat16))
    assert params["gain_0"]["gain"].dtype == np.float32


@pytest.mark.parametrize("net", [jn.Dense(2), jn.chain(jn.Dense(2))])
def test_nested_lists_stand_for_arrays(net):
    params = net.init(jax.random.key(0), X.tolist())
    np.testing.assert_array_equal(net(params, X.tolist()), net(params, X))
