"""The GPU's twins, on any device: XLA's attention stands in for cuDNN's."""

import re
from functools import partial
from types import SimpleNamespace

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxnet as jn
from jaxnet.fast import attention, cudnn, recurrent, twins
from jaxnet.fast.softmax import LeanSoftmaxCrossEntropy
from jaxnet.layers.attention import Attend
from tests.layers.helpers import by_autodiff, by_hand, random_params, training

RNG, KEY, LOSS = np.random.default_rng(0), jax.random.key(0), jn.SoftmaxCrossEntropy()
TOKENS, LABELS = RNG.integers(7, size=(2, 3, 10))
MASK = (RNG.random((3, 10)) < 0.7) & [[True], [False], [True]]


@pytest.fixture
def stand_in(monkeypatch):
    """Lists the calls that cuDNN would have got. It leaves NaN at padding, as cuDNN may."""
    calls, by_xla = [], jax.nn.dot_product_attention

    def attend(q, k, v, *, implementation, query_seq_lengths, **options):
        calls.append(implementation)
        y = by_xla(q, k, v, query_seq_lengths=query_seq_lengths, **options)
        if query_seq_lengths is None:
            return y
        is_real = jnp.arange(q.shape[1]) < query_seq_lengths[:, None]
        return y + jnp.where(is_real[..., None, None], 0, jnp.nan).astype(y.dtype)

    monkeypatch.setattr(cudnn, "widest_head", lambda: 128)
    monkeypatch.setattr(jax.nn, "dot_product_attention", attend)
    return calls


@pytest.mark.parametrize(
    "layers",
    [[jn.Attention(4, causal=True, kv_heads=2, dropout=0.3)], [jn.Lstm(3, reverse=True)]],
    ids=["blocks", "lstm"],
)
def test_the_twins_give_the_plain_gradient(layers, x64, monkeypatch):
    monkeypatch.setattr(attention, "GPU_BLOCK", 4)
    monkeypatch.setattr(attention, "STRETCHES", 1)
    monkeypatch.setattr(recurrent, "UNROLLED", 3)
    net = jn.Padded(jn.chain(jn.Embedding(7, 8), *layers, jn.Dense(7)))
    batch = (TOKENS, MASK), np.where(MASK, LABELS, -100), MASK
    params = random_params(RNG, net, batch[0])
    twin, loss = twins.for_gpu(net, LOSS, LABELS)
    assert twin != net
    assert loss != LOSS

    def both(*args):
        fast = twin.forward(params, batch[0], args[-1])
        value, dy = loss.batch_value_and_grad(fast[0], batch[1], MASK / MASK.sum())
        plain = jax.value_and_grad(jn.Objective(net, LOSS))(*args)
        return (value, twin.backward(params, fast[1], dy)[0]), plain

    found = jax.jit(both)(params, batch, training(net, params))
    chex.assert_trees_all_close(*found, rtol=1e-10, atol=1e-11)


@pytest.mark.parametrize("mask", [None, MASK], ids=["whole", "padded"])
def test_fused_attention_is_the_plain_rule(stand_in, mask):
    layer, mode = Attend(4, 2, True, 0), jn.Mode(train=True, mask=mask)
    twin = twins._twinned(layer, 0, on_gpu=True)
    x, dy = (jnp.asarray(RNG.normal(size=(3, 10, n)), jnp.bfloat16) for n in (64, 32))
    got = jax.jit(partial(by_hand, twin, {}))(x, dy, mode)
    expected = jax.jit(partial(by_autodiff, layer, {}))(np.float32(x), np.float32(dy), mode)
    assert stand_in == ["cudnn"]
    chex.assert_trees_all_close(jax.tree.map(np.float32, got), expected, atol=0.04)


def test_outside_training_the_kernel_runs_once_and_its_rule_only_if_asked(stand_in):
    layer = Attend(1, 1, False, 0)
    twin, x = (
        twins._twinned(layer, 0, on_gpu=True),
        jnp.asarray(RNG.normal(size=(1, 4, 24)), "bfloat16"),
    )
    twin({}, x)
    assert stand_in == ["cudnn"]
    got, expected = (
        by_hand(twin, {}, x, x[..., :8], jn.Mode()),
        by_autodiff(layer, {}, x, x[..., :8], jn.Mode()),
    )
    chex.assert_trees_all_close(*jax.tree.map(np.float32, (got, expected)), atol=0.06)


def transformed(layer, how):
    """The layer's own rule under a transformation, as a function of x and dy."""

    def rule(x, dy, mask=MASK):
        return by_hand(layer, {}, x, dy, jn.Mode(train=True, mask=mask))

    def value(x, dy):
        return (layer({}, x, jn.Mode(train=True, mask=MASK)) * dy).sum().astype("float32")

    return {
        "vmap of x": lambda x, dy: jax.vmap(rule, (0, None))(jnp.stack([x, -x]), dy),
        "vmap of dy": lambda x, dy: jax.vmap(rule, (None, 0))(x, jnp.stack([dy, -dy])),
        "vmap of the mask": lambda *a: jax.vmap(partial(rule, *a))(np.stack([MASK, ~MASK])),
        "jvp": lambda x, dy: jax.jvp(rule, (x, dy), (x[::-1] / 2, dy[::-1]))[1],
        "grad": jax.grad(value),
    }[how]


@pytest.mark.parametrize("how", ["vmap of x", "vmap of dy", "vmap of the mask", "jvp", "grad"])
def test_fused_attention_works_under_what_the_plain_rule_works_under(how, monkeypatch, request):
    from jax._src.cudnn import fused_attention_stablehlo as real

    layer = Attend(1, 1, True, 0)
    twin = twins._twinned(layer, 0, on_gpu=True)
    x, dy = (jnp.asarray(RNG.normal(size=(3, 10, n)) / 2, jnp.bfloat16) for n in (24, 8))
    monkeypatch.setattr(cudnn, "widest_head", lambda: 128)
    monkeypatch.setattr(real, "check_cudnn_version", lambda: 91200)
    assert "dot_product_attention" in str(jax.make_jaxpr(transformed(twin, how))(x, dy))
    request.getfixturevalue("stand_in")
    got, expected = (jax.jit(transformed(a, how))(x, dy) for a in (twin, layer))
    chex.assert_trees_all_close(*jax.tree.map(np.float32, (got, expected)), atol=0.03)


@pytest.mark.parametrize(
    ("cards", "widest"),
    [(["7.5"], 0), (["8.9"], 128), (["9.0"], 256), (["10.0"], 128), (["9.0", "12.0"], 128)],
)
def test_the_widest_head_is_the_one_that_every_card_takes(cards, widest, monkeypatch):
    client = SimpleNamespace(platform_version="cuda 13000")
    devices = [SimpleNamespace(client=client, compute_capability=card) for card in cards]
    monkeypatch.setattr(cudnn, "jax", SimpleNamespace(local_devices=lambda: devices))
    assert cudnn.widest_head() == widest


@pytest.mark.ci
def test_a_checkpoint_resumes_on_a_card_without_fused_attention(stand_in, tmp_path, monkeypatch):
    net = jn.mixed(jn.chain(jn.Embedding(7, 8), jn.Attention(1), jn.Dense(7)))
    descent = jn.Descent(jn.Objective(net, LOSS), optax.sgd(0.1), batch_size=None)
    run = descent.init(net.init(KEY, TOKENS), KEY)
    for epochs, widest in (1, 128), (2, 0):
        monkeypatch.setattr(cudnn, "widest_head", lambda widest=widest: widest)
        jax.clear_caches()
        _, history = jn.fit(descent, run, (TOKENS, LABELS), epochs=epochs, checkpoint=tmp_path)
    assert stand_in
    assert len(history.loss) == 2


@pytest.mark.parametrize(
    ("dtype", "length", "size", "dropout", "takes"),
    [
        ("bfloat16", 2, 8, 0, True),
        ("float16", 100, 128, 0, True),
        ("float32", 64, 64, 0, False),
        ("bfloat16", 63, 64, 0, False),
        ("bfloat16", 64, 12, 0, False),
        ("bfloat16", 64, 136, 0, False),
        ("bfloat16", 64, 64, 0.1, False),
    ],
)
def test_cudnn_gets_only_what_it_takes(stand_in, dtype, length, size, dropout, takes):
    twin = twins._twinned(Attend(1, 1, False, dropout), 0, on_gpu=True)
    x = jax.ShapeDtypeStruct((1, length, 3 * size), dtype)
    jax.eval_shape(lambda x: twin({}, x, jn.Mode(KEY, train=True)), x)
    assert bool(stand_in) == takes


@pytest.mark.parametrize("targets", [np.array([0, 2]), np.float32([[0.5, 0.5, 0], [0, 0, 1]])])
def test_the_lean_loss_shares_out_large_logits_that_tie(targets):
    y = np.float32([[1e9, 1e9, -np.inf], [0, 0, np.log(2)]])
    loss = LeanSoftmaxCrossEntropy()
    value, dy = loss.batch_value_and_grad(y, targets, None)
    wanted = targets if targets.ndim == 2 else np.eye(3)[targets]
    assert value == pytest.approx(np.log(2))
    chex.assert_trees_all_close(2 * dy, [[0.5, 0.5, 0], [0.25, 0.25, 0.5]] - wanted, atol=1e-6)


def lowered(f, *args, platform):
    return jax.jit(f).trace(*args).lower(lowering_platforms=(platform,)).as_text()


def test_a_gpu_gets_no_square_of_the_length_and_no_scatter_into_the_logits():
    net = jn.mixed(jn.chain(jn.Embedding(7, 8), jn.Attention(1), jn.Dense(11)))
    tokens = np.zeros((1, 600), "int32")
    arguments = jax.eval_shape(net.init, KEY, tokens), (tokens, tokens)
    for platform, is_plain in ("cuda", False), ("tpu", True):
        text = lowered(jn.Objective(net, LOSS).grad, *arguments, platform=platform)
        assert ("600x600" in text) == is_plain
        assert text.count('"stablehlo.scatter"') == 1 + is_plain  # one is the embedding's


@pytest.mark.parametrize(("width", "times"), [(4, 4), (2**20, 1)])
def test_a_gpu_unrolls_the_loop_over_small_steps(width, times):
    net, x = jn.chain(jn.Dense(width), jn.Tanh(), jn.Dense(2)), np.zeros((64, 3), "float32")
    descent = jn.Descent(jn.Objective(net, LOSS), optax.adam(0.1), batch_size=1)
    run = jax.eval_shape(lambda: descent.init(net.init(KEY, x), KEY))

    def most_calls(platform):
        text = lowered(descent.epoch, run, (x, np.zeros(64, int)), platform=platform)
        steps = re.findall(r"call @(closed_call\w*)\(", text)
        return max([text.count("stablehlo.tanh"), *map(steps.count, steps)])  # inlined or called

    assert (most_calls("cuda"), most_calls("cpu")) == (times, 1)
