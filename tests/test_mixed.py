"""`mixed` against the same network in float32."""

import copy
import pickle
from dataclasses import dataclass

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.flatten_util import ravel_pytree

import jaxnet as jn
from jaxnet.core.programs.walk import equations
from tests.layers.helpers import training

KEY, RNG, LOSS = jax.random.key(0), np.random.default_rng(0), jn.SoftmaxCrossEntropy()
TOKENS, NEXT = RNG.integers(7, size=(2, 4, 6))
IMAGES, LABELS = RNG.normal(size=(16, 6, 6, 2)).astype("float32"), RNG.integers(3, size=16)
ci = pytest.mark.ci

SWIGLU = jn.Product(jn.chain(jn.Dense(16), jn.Silu()), jn.Dense(16))
LLAMA = jn.chain(
    ("tokens", jn.Embedding(7, 8, w_init=jax.nn.initializers.normal(1))),
    jn.Residual(jn.chain(jn.RmsNorm(), jn.Attention(2, causal=True, rotary=True, kv_heads=1))),
    jn.Residual(jn.chain(jn.RmsNorm(), SWIGLU, jn.Dense(8))),
    ("head", jn.Dense(7, bias=False)),
)
BLOCK = jn.Residual(jn.chain(jn.Conv(4, 3), jn.BatchNorm(), jn.Gelu()))
NETS = {
    "llama": (jn.tie(LLAMA, "head/w", to="tokens/w", transpose=True), (TOKENS, NEXT)),
    "lstm": (jn.chain(jn.Embedding(7, 8), jn.Lstm(8), jn.Dense(7)), (TOKENS, NEXT)),
    "gru": (jn.chain(jn.Embedding(7, 8), jn.Gru(8), jn.Dropout(0.2), jn.Dense(7)), (TOKENS, NEXT)),
    "resnet": (jn.chain(jn.Conv(4, 3), BLOCK, jn.Flatten(), jn.Dense(3)), (IMAGES, LABELS)),
    "dense": (jn.Dense(3), (IMAGES[:, 0, 0], LABELS)),
}


def distance(got, expected):
    got, expected = (ravel_pytree(tree)[0] for tree in (got, expected))
    return float(jnp.linalg.norm(got - expected) / jnp.linalg.norm(expected))


@pytest.mark.parametrize("name", NETS)
def test_it_is_the_same_network_with_every_product_in_bfloat16(name):
    net, batch = NETS[name]
    params = net.init(KEY, batch[0])
    chex.assert_trees_all_equal(jn.mixed(net).init(KEY, batch[0]), params)
    arguments = params, batch, training(net, params)
    (value, state), grads = jax.jit(jn.Objective(net, LOSS).backpropagate)(*arguments)

    traced = jax.jit(jn.Objective(jn.mixed(net), LOSS).backpropagate).trace(*arguments)
    got = traced.lower().compile()(*arguments)
    chex.assert_trees_all_equal_shapes_and_dtypes(got, ((value, state), grads))
    chex.assert_trees_all_close(got[0], (value, state), rtol=0.01, atol=0.01)
    assert 1e-4 < distance(got[1], grads) < 0.03

    # The routes of a CPU, a GPU and any other device are all in the trace.
    found = list(equations(traced.jaxpr))
    products = [e for e in found if e.primitive.name in ("dot_general", "conv_general_dilated")]
    assert {str(v.aval.dtype) for e in products for v in e.invars} == {"bfloat16"}
    sums = [e for e in found if e.primitive.name == "reduce_sum"]
    assert "bfloat16" not in {str(e.outvars[0].aval.dtype) for e in sums}


def test_small_terms_of_a_sum_are_not_lost():
    """In bfloat16, 1 + 2⁻¹⁰ is 1, and 4,097 ones add up to 4,096."""
    net = jn.mixed(jn.chain(jn.Dense(1), *[jn.Residual(jn.Dense(1))] * 8))
    small = {"dense_0": {"w": np.zeros((1, 1), "f"), "b": np.full(1, 2**-10, "f")}}
    first = {"w": np.ones((1, 1), "f"), "b": np.zeros(1, "f")}
    params = {"dense_0": first} | {f"residual_{i}": small for i in range(8)}
    y, saved = net.forward(params, jnp.ones((4097, 1)), jn.Mode())
    assert y[0, 0] == 1 + 8 * 2**-10
    assert net.backward(params, saved, jnp.ones_like(y))[0]["residual_7"]["dense_0"]["b"] == 4097


def test_an_lstm_counts_past_what_bfloat16_can_add_to():
    """With open gates c gains g = 2⁻¹¹ at each step, which bfloat16 drops from c = 2⁻³ on."""
    b = np.float32([30, 30, 2**-11, 30])
    params = {"w": np.zeros((1, 4), "f"), "u": np.zeros((1, 4), "f"), "b": b}
    net, x = jn.mixed(jn.Lstm(1)), np.zeros((1, 1024, 1), "f")
    for y in net(params, x), jn.predict(net, params, x):
        assert y[0, -1, 0] == pytest.approx(np.tanh(0.5), rel=1e-4)


def test_a_confident_mistake_still_has_a_gradient():
    objective = jn.Objective(jn.mixed(jn.chain(jn.Dense(1), jn.Sigmoid())), jn.BinaryCrossEntropy())
    params = {"dense_0": {"w": np.full((1, 1), 8, "f"), "b": np.zeros(1, "f")}}
    grads = objective.grad(params, (np.ones((1, 1), "f"), np.zeros(1, "f")))
    assert grads["dense_0"]["b"][0] == pytest.approx(1 / (1 + np.exp(-8)), rel=0.01)


@dataclass(frozen=True)
class Scale(jn.Layer):
    factor: float = 1

    def init(self, key, x):
        return {"s": jnp.ones(x.shape[-1])}

    def forward(self, params, x, mode):
        return x * params["s"][None], x

    def backward(self, params, saved, dy):
        return {"s": (saved * dy).sum(0)}, self.factor * dy * params["s"][None]


def test_a_users_layer_is_mixed_too_unless_it_is_kept_in_float32():
    x = np.float32([[1 + 2**-10]])
    net = jn.chain(Scale())
    params = net.init(KEY, x)
    assert jn.mixed(net)(params, x) == 1
    assert jn.mixed(net).replace(scale_0=jn.mixed(Scale(), "float32"))(params, x) == x


@pytest.mark.parametrize("factor", [1, 1.1])
def test_the_checks_blame_the_layer_at_fault(factor):
    net, x = jn.mixed(jn.chain(jn.Dense(3), Scale(factor))), IMAGES[:, 0, 0]
    report = jn.check_objective(
        jn.Objective(net, LOSS), net.init(KEY, x), (x, LABELS), raises=False
    )
    failed = {(row.rule, row.leaf) for row in report.rows if row.verdict != "ok"}
    assert failed == (set() if factor == 1 else {("scale_0", "x")})


def test_a_slight_fault_in_a_layer_that_is_mixed_by_itself():
    net, x = jn.mixed(Scale(1.01)), IMAGES[:, 0, 0]
    report = jn.check_layer(net, net.init(KEY, x), x, raises=False)
    assert [(row.rule, row.leaf) for row in report.rows if row.fails] == [("scale", "x")]


class Lookup(jn.AutodiffLayer):
    def init(self, key, x):
        return {"w": jnp.zeros((1, 1))}

    def forward(self, params, x, mode):
        return params["w"][x], None


def test_a_users_lookup_sums_in_float32():
    net, tokens = jn.mixed(Lookup()), jnp.zeros(1000, int)
    params = net.init(KEY, tokens)
    y, saved = net.forward(params, tokens, jn.Mode())
    assert net.backward(params, saved, jnp.ones_like(y))[0]["w"] == 1000


@dataclass(frozen=True)
class Thrice(jn.Container, jn.AutodiffLayer):
    body: jn.Layer

    def forward(self, params, x, mode):
        return jax.lax.scan(lambda x, _: self.forward_child("body", params, x, mode), x, length=3)


@pytest.mark.parametrize("body", [jn.Dense(2), jn.Residual(jn.Dense(2))], ids=["dense", "residual"])
def test_a_users_container_can_scan_any_child(body):
    net, batch = jn.chain(jn.Dense(2), Thrice(body)), (IMAGES[:, 0, 0], LABELS % 2)
    params = net.init(KEY, batch[0])
    grads = (jax.jit(jn.Objective(a, LOSS).grad)(params, batch) for a in (jn.mixed(net), net))
    assert distance(*grads) < 0.03


def test_a_saturated_tanh_still_has_a_gradient():
    net, params = (
        jn.mixed(jn.chain(jn.Dense(1), jn.Tanh())),
        {"w": jnp.ones((1, 1)), "b": jnp.ones(1)},
    )
    dx = jax.grad(lambda x: jn.custom_vjp(net)({"dense_0": params}, x).sum())(jnp.full((1, 1), 3.0))
    assert dx[0, 0] == pytest.approx(1 / np.cosh(4) ** 2, rel=0.01)


def test_an_lstm_with_float64_parameters(x64):
    net, batch = NETS["lstm"]
    params = net.init(KEY, batch[0])
    grads = (jax.jit(jn.Objective(a, LOSS).grad)(params, batch) for a in (jn.mixed(net), net))
    assert distance(*grads) < 0.03


def test_a_mixed_part_keeps_the_names_of_its_parameters():
    body, x = jn.chain(jn.Dense(2), jn.Dense(2)), IMAGES[:, 0, 0]
    for plain, mixed in [
        (body, jn.chain(jn.mixed(jn.Dense(2), "float32"), jn.Dense(2))),
        (jn.Residual(body), jn.Residual(jn.mixed(body))),
    ]:
        chex.assert_trees_all_equal(mixed.init(KEY, x), plain.init(KEY, x))


@ci
@pytest.mark.parametrize("name", ["lstm", "resnet"])
def test_the_checks_pass_a_mixed_network(name):
    net, batch = NETS[name]
    assert jn.check_objective(jn.Objective(jn.mixed(net), LOSS), net.init(KEY, batch[0]), batch)


def test_it_learns_as_float32_does_and_a_stored_run_serves_both(tmp_path):
    x = RNG.normal(size=(256, 8)).astype("float32")
    data = x, (x[:, 0] * x[:, 1] > 0).astype(int)
    net = jn.chain(jn.Dense(32), jn.BatchNorm(), jn.Relu(), jn.Dense(2))

    def trained(net):
        descent = jn.Descent(jn.Objective(net, LOSS), optax.adam(3e-3), batch_size=32)
        return jn.fit(descent, descent.init(net.init(KEY, x), KEY), data, epochs=40)

    (like, expected), (run, history) = trained(net), trained(jn.mixed(net))
    assert history.loss[-1] == pytest.approx(expected.loss[-1], rel=0.05)
    assert history.loss[-1] < history.loss[0] / 3
    jn.save(tmp_path / "run.safetensors", run)
    loaded = jn.load(tmp_path / "run.safetensors", like)
    y = jn.predict(jn.mixed(net), loaded, x)
    assert y.dtype == np.float32
    assert distance(y, jn.predict(net, loaded, x)) < 0.02


def test_it_looks_like_the_network_inside():
    net, (x, _) = NETS["resnet"]
    assert jn.summary(jn.mixed(net), x) == jn.summary(net, x)
    assert pickle.loads(pickle.dumps(jn.mixed(net))) == copy.deepcopy(jn.mixed(jn.mixed(net)))
    with pytest.raises(jn.LayerError, match=r"layer conv_0 \(Conv\)"):
        jn.mixed(net)(net.init(KEY, x), x[..., :1])


@pytest.mark.parametrize(
    ("dtype", "why"), [(jnp.float16, "loss scaling"), ("int8", "is int8"), ("bf16", "is 'bf16'")]
)
def test_other_dtypes_are_refused(dtype, why):
    with pytest.raises(ValueError, match=why):
        jn.mixed(jn.Dense(2), dtype)
