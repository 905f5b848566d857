"""Containers as users write them: names, keys, state, `replace`, `trace` and blame."""

from dataclasses import dataclass

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxnet as jn
from tests.layers.helpers import both_ways, random_dy, random_params, training

RNG = np.random.default_rng(0)
X = RNG.normal(size=(4, 3)).astype(np.float32)
BLOCK = jn.chain(jn.Dense(3), jn.Tanh())


@dataclass(frozen=True)
class Repeat(jn.Container):
    body: jn.Layer
    times: int = 5

    def forward(self, params, x, mode):
        def once(x, step):
            return self.forward_child("body", params, x, mode.at(step))

        return lax.scan(once, x, jnp.arange(self.times))

    def backward(self, params, saved, dy):
        def once(dy, saved):
            return self.backward_child("body", params, saved, dy)[::-1]

        dx, dbody = lax.scan(once, dy, saved, reverse=True)
        return {"body": jax.tree.map(lambda steps: steps.sum(0), dbody)}, dx


@dataclass(frozen=True)
class Twice(jn.Container):
    body: jn.Layer

    def forward(self, params, x, mode):
        x, first = self.forward_child("body", params, x, mode.at(0))
        y, second = self.forward_child("body", params, x, mode.at(1))
        return y, (first, second)

    def backward(self, params, saved, dy):
        second, dy = self.backward_child("body", params, saved[1], dy)
        first, dx = self.backward_child("body", params, saved[0], dy)
        return {"body": jax.tree.map(jnp.add, first, second)}, dx


@dataclass(frozen=True)
class EachRow(jn.Container):
    body: jn.Layer

    def forward(self, params, x, mode):
        return jax.vmap(lambda row: self.forward_child("body", params, row, mode))(x)

    def backward(self, params, saved, dy):
        dbody, dx = jax.vmap(lambda *a: self.backward_child("body", params, *a))(saved, dy)
        return {"body": jax.tree.map(lambda rows: rows.sum(0), dbody)}, dx


class ScanningChain(jn.Chain):
    def forward(self, params, x, mode):
        return lax.scan(lambda x, _: jn.Chain.forward(self, params, x, mode), x, length=2)

    def backward(self, params, saved, dy):
        def once(dy, saved):
            return jn.Chain.backward(self, params, saved, dy)[::-1]

        dx, dparams = lax.scan(once, dy, saved, reverse=True)
        return jax.tree.map(lambda steps: steps.sum(0), dparams), dx


class DoubledTanh(jn.Tanh):
    def backward(self, params, saved, dy):
        return super().backward(params, saved, 2 * dy)


class DoubledRelu(jn.Relu):
    def backward(self, params, saved, dy):
        return super().backward(params, saved, 2 * dy)


def blamed(net, x=X, **options):
    report = jn.check_layer(net, random_params(RNG, net, x), x, raises=False, **options)
    return {row.rule for row in report.rows if row.verdict not in ("ok", "inexact")}


@pytest.mark.parametrize(
    ("net", "path"),
    [
        (jn.chain(Repeat(BLOCK)), "repeat_0/body/tanh_0"),
        pytest.param(Twice(BLOCK), "body/tanh_0", marks=pytest.mark.slow),
        pytest.param(EachRow(Repeat(BLOCK, 2)), "body/body/tanh_0", marks=pytest.mark.slow),
        pytest.param(ScanningChain(BLOCK.children), "tanh_0", marks=pytest.mark.slow),
    ],
)
def test_a_fault_is_blamed_on_the_child(net, path):
    assert blamed(net) == set()
    assert blamed(net.replace(**{path: DoubledTanh()})) == {path}


@pytest.mark.ci
def test_a_fault_in_the_wiring_is_blamed_on_the_container_unless_it_is_meant():
    class Averaging(Twice):
        def backward(self, params, saved, dy):
            return super().backward(params, saved, dy / 2)

    net = jn.Residual(Averaging(jn.Tanh()))
    assert blamed(net) == {"averaging_0"}
    assert blamed(net, inexact=["averaging_0"]) == set()


@pytest.mark.ci
def test_a_fault_at_one_step_of_a_loop_is_still_the_childs():
    class Count(jn.Layer):
        def forward(self, params, x, mode):
            return x + 1, x

        def backward(self, params, saved, dy):
            return {}, jnp.where(saved.round() == 1, 0, dy)

    assert blamed(Repeat(Count()), np.zeros_like(X)) == {"body"}
    beside = Repeat(jn.chain(Count(), ("meant", DoubledRelu())))
    assert blamed(beside, np.zeros_like(X), inexact=["body/meant"]) == {"body/count_0"}


def test_each_step_has_its_own_key_and_saved_comes_back_as_it_was(x64):
    class Doubling(jn.Flatten):
        def forward(self, params, x, mode):
            return 2 * x, {"shape": x.shape, "factor": {"z": 2 + 0 * x, 0: x}}

        def backward(self, params, saved, dy):
            shape, (factor, _) = saved["shape"], saved["factor"].values()
            return {}, factor * dy.reshape(shape)

    inner = jn.chain(jn.Dropout(0.5), Repeat(Doubling(), 2))
    net, x = jn.chain(Doubling(), Repeat(inner, 3)), np.ones((100, 40))
    hand, automatic = both_ways(net, {}, x, random_dy(net, {}, x))
    chex.assert_trees_all_close(*map(jax.tree.leaves, (hand, automatic)))
    assert np.mean(hand[0] > 0) == pytest.approx(1 / 8, abs=0.02)


@pytest.mark.parametrize(
    "net", [Twice(jn.BatchNorm(momentum=1)), Repeat(jn.BatchNorm(momentum=1), 2)]
)
def test_state_takes_in_every_call(net):
    params = net.init(jax.random.key(0), X)
    mode = training(net, params)
    state = jax.jit(lambda: net.next_state(mode.state, net.forward(params, X, mode)[1]))()["body"]
    assert state["weight"] == 2 * len(X)
    np.testing.assert_allclose(state["mean"], X.mean(0) / 2, atol=1e-6)  # the second mean is 0


@pytest.mark.parametrize("net", [Twice(jn.Tanh()), Repeat(jn.Tanh(), 2)])
def test_trace_lists_every_call(net):
    steps = jax.jit(jn.Objective(net, jn.MeanSquaredError()).trace)({}, (X, 0 * X))
    assert list(steps) == ["body[0]", "body[1]"]
    middle, y = np.tanh(X), np.tanh(np.tanh(X))
    np.testing.assert_allclose(steps["body[1]"].input, middle, atol=1e-6)
    np.testing.assert_allclose(steps["body[0]"].doutput, 2 * y / X.size * (1 - y**2), atol=1e-6)


def test_trace_numbers_calls_in_the_order_of_the_forward_pass():
    class Siamese(Twice):
        def forward(self, params, x, mode):
            a, b = (self.forward_child("body", params, x + shift, mode) for shift in (0, 1))
            return a[0] + b[0], (a[1], b[1])

        def backward(self, params, saved, dy):
            return {}, sum(self.backward_child("body", params, call, dy)[1] for call in saved)

    steps = jn.Objective(Siamese(jn.Relu()), jn.MeanSquaredError()).trace({}, (0 * X, X))
    assert [step.input[0, 0] for step in steps.values()] == [0, 1]


def test_a_container_sees_the_same_children_under_watch_and_shortcuts():
    @dataclass(frozen=True)
    class Counting(jn.AutodiffLayer, jn.Container):
        body: jn.Layer

        def forward(self, params, x, mode):
            y, _ = self.forward_child("body", params, x, mode)
            return y * len(self.body.named_children()), None

    net, x = Counting(jn.chain(jn.MeanPool(2), jn.Relu())), np.ones((4, 2, 2, 1), "float32")
    objective, batch = jn.Objective(net, jn.MeanSquaredError()), (x, 0 * x[:, :1, :1])
    assert jax.jit(objective.value)({}, batch) == 4
    assert objective.trace({}, batch)["counting"].output.max() == 2


def test_a_lost_or_mistaken_call_is_refused():
    net = Twice(jn.BatchNorm())
    params = net.init(jax.random.key(0), X)
    mode = training(net, params)
    with pytest.raises(jn.LayerError, match="saved holds no call of 'body'"):
        net.next_state(mode.state, None)
    with pytest.raises(jn.LayerError, match=r"no child 'bod', expected one of \['body'\]"):
        net.forward_child("bod", params, X, mode)
    pair = jn.chain(jn.Relu(), jn.Tanh())
    with pytest.raises(jn.LayerError, match="saved is that of 'relu_0'"):
        pair.backward_child("tanh_0", {}, pair.forward_child("relu_0", {}, X, jn.Mode())[1], X)


def test_trace_stops_at_a_container_that_maps():
    objective = jn.Objective(jn.chain(EachRow(jn.Tanh()), jn.Relu()), jn.MeanSquaredError())
    assert list(jax.eval_shape(objective.trace, {}, (X, X))) == ["each_row_0", "relu_0"]


def test_a_tuple_of_layers_gives_numbered_children():
    @dataclass(frozen=True)
    class Pair(Twice):
        more: tuple = ()

    net = Pair(jn.Relu(), (jn.Dense(2), jn.Tanh())).replace(more_1=jn.Dense(1))
    assert net == Pair(jn.Relu(), (jn.Dense(2), jn.Dense(1)))
    assert list(jax.eval_shape(net.init, jax.random.key(0), X)) == ["more_0", "more_1"]


def test_an_error_inside_a_loop_names_the_child():
    with pytest.raises(jn.LayerError, match=r"layer body/dense_0 \(Dense\): got nothing"):
        Repeat(BLOCK)({}, X)
