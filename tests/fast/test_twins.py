"""The twins for sequence models against autodiff of the plain rules."""

from dataclasses import dataclass

import chex
import jax
import numpy as np
import pytest

import jaxnet as jn
from jaxnet.fast import attention, head, recurrent, twins
from jaxnet.layers.attention import Attend
from jaxnet.layers.recurrent import LstmCell
from tests.layers.helpers import random_params, training

RNG = np.random.default_rng(0)
TOKENS, LABELS = RNG.integers(7, size=(2, 3, 11))
MASK = (RNG.random((3, 11)) < 0.7) & [[True], [False], [True]]
LOSS, ci = jn.SoftmaxCrossEntropy(), pytest.mark.ci


@pytest.fixture
def small(monkeypatch, x64):
    """Eleven places make a stretch of three blocks, and one of two and a remainder."""
    monkeypatch.setattr(attention, "BLOCK", 2)
    monkeypatch.setattr(attention, "STRETCHES", 2)
    monkeypatch.setattr(twins, "FEWEST_CLASSES", 2)
    monkeypatch.setattr(twins, "FEWEST_ROWS", 2)
    monkeypatch.setattr(head, "MOST_ROWS", 6)


def assert_agrees(net, batch):
    objective, params = jn.Objective(net, LOSS), random_params(RNG, net, batch[0])

    def three_ways(params, batch):
        arguments = params, batch, training(net, params)
        fast = objective.value_and_grad(*arguments)
        return (
            (objective.value(*arguments), fast[1]),
            fast,
            jax.value_and_grad(objective)(*arguments),
        )

    with jax.numpy_rank_promotion("raise"):
        chex.assert_trees_all_close(*jax.jit(three_ways)(params, batch), rtol=1e-10, atol=1e-11)


@pytest.mark.parametrize("padded", [pytest.param(False, marks=pytest.mark.slow), True])
@pytest.mark.parametrize(
    "layers",
    [
        [jn.Attention(4, causal=True, kv_heads=2), jn.Gelu()],
        [jn.Lstm(3, reverse=True)],
        pytest.param([jn.Attention(2, rotary=True, dropout=0.3)], marks=pytest.mark.slow),
        pytest.param([jn.Tanh(), jn.Lstm(3)], marks=pytest.mark.slow),
        pytest.param(
            [jn.Attention(4, causal=True, kv_heads=1, dropout=0.3)], marks=pytest.mark.slow
        ),
    ],
    ids=["causal", "embedded-lstm", "full", "lstm", "causal-dropout"],
)
def test_twins_give_the_plain_gradient(small, layers, padded):
    net = jn.chain(jn.Embedding(7, 8), *layers, jn.Dense(7))
    assert twins.with_twins(net, TOKENS) != net
    if padded:
        assert_agrees(jn.Padded(net), ((TOKENS, MASK), np.where(MASK, LABELS, -100), MASK))
    else:
        assert_agrees(net, (TOKENS, LABELS))


TIED = jn.tie(
    jn.chain(jn.Embedding(7, 4), jn.Dense(7, bias=False)),
    "dense_0/w",
    to="embedding_0/w",
    transpose=True,
)


def test_a_tied_head_with_weights_for_examples(small):
    assert twins.with_fused_head(TIED, LOSS, LABELS)[1] != LOSS
    assert_agrees(TIED, (TOKENS, LABELS, np.array([2, 0, 0.5])))


@ci
def test_a_bad_label_or_token_still_shows(small):
    net = jn.chain(jn.Embedding(7, 2), jn.Lstm(2), jn.Dense(7))
    params, step = random_params(RNG, net, TOKENS), jax.jit(jn.Objective(net, LOSS).value_and_grad)
    for batch in [(TOKENS + 1, LABELS), (TOKENS, LABELS + 1)]:
        value, grads = step(params, batch)
        assert np.isnan(value)
        assert np.isnan(grads["dense_0"]["w"]).any()


def test_a_measure_still_gets_the_logits(small):
    objective, params = jn.Objective(TIED, LOSS), random_params(RNG, TIED, TOKENS)
    _, total = jax.jit(lambda p: objective.value(p, (TOKENS, LABELS), measure=lambda y, _: y))(
        params
    )
    table = params["embedding_0"]["w"]
    np.testing.assert_allclose(total, (table[TOKENS] @ table.T).sum(0), rtol=1e-10)


def test_what_a_user_wrote_is_never_replaced(small):
    @dataclass(frozen=True)
    class Cell(LstmCell):
        pass

    class Head(jn.Dense):
        pass

    swapped = jn.Lstm(3).replace(cell=Cell(3))
    assert twins.with_twins(swapped, TOKENS) == swapped
    for net in (Head(7), jn.Residual(jn.Dense(7))):
        assert twins.with_fused_head(net, LOSS, LABELS) == (net, LOSS)


@ci
@pytest.mark.parametrize(
    ("layers", "vocabulary", "length"),
    [([jn.Attention(1, causal=True)], 7, 4096), ([], 8192, 2048)],
    ids=["scores", "logits"],
)
def test_the_square_is_never_whole(layers, vocabulary, length):
    net = jn.chain(jn.Embedding(vocabulary, 8), *layers, jn.Dense(vocabulary))
    tokens = np.zeros((1, length), "int32")
    params = jax.eval_shape(net.init, jax.random.key(0), tokens)
    compiled = jax.jit(jn.Objective(net, LOSS).grad).lower(params, (tokens, tokens)).compile()
    whole = 4 * length * max(length, vocabulary)
    assert compiled.memory_analysis().temp_size_in_bytes < whole / 2


def test_attention_by_blocks_shares_out_large_scores_that_tie():
    """With equal keys, each place gets the mean of the values, so dv is the mean of dy."""
    length = attention.BLOCK + 3
    v, dy = RNG.normal(size=(2, 1, length, 1)).astype(np.float32)
    x = np.concatenate([np.full((1, length, 2), 1e4, np.float32), v], -1)
    twin = attention.BlockedAttend(Attend(1, 1, False, 0))
    dx = jax.jit(lambda x: twin.backward({}, twin.forward({}, x, jn.Mode())[1], dy)[1])(x)
    assert dx[0, :, 2] == pytest.approx(np.full(length, dy.mean()), rel=1e-4)


def test_a_gate_of_the_hoisted_lstm_that_is_nearly_shut_keeps_its_digits():
    gates = recurrent._activated(np.float32([[-20, -20, -20, -20]]))
    assert gates[0] == pytest.approx([np.exp(-20), np.exp(-20), -1, np.exp(-20)], rel=1e-5, abs=0)
