"""Tokens, padding, attention and recurrence. PyTorch's values are in test_against_pytorch.py."""

from dataclasses import dataclass

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxnet as jn
from jaxnet.layers.attention import Attend
from tests.layers.helpers import both_ways, compiled_by_hand, random_dy, random_params

RNG = np.random.default_rng(0)
X = RNG.normal(size=(3, 5, 4))
TOKENS, LABELS = RNG.integers(7, size=(2, 3, 5))
MASK = np.array([[1, 1, 1, 0, 0], [0, 0, 1, 1, 1], [1, 0, 1, 0, 1]], bool)
LOSS = jn.SoftmaxCrossEntropy()


@pytest.mark.parametrize(
    "mixer",
    [
        jn.Attention(2, rotary=True, kv_heads=1),
        pytest.param(jn.Lstm(4), marks=pytest.mark.ci),
        pytest.param(jn.Attention(2, causal=True), marks=pytest.mark.slow),
        pytest.param(jn.Gru(4, reverse=True), marks=pytest.mark.slow),
    ],
    ids=["attention", "lstm", "causal", "gru"],
)
def test_a_padded_batch_is_its_sequences_one_at_a_time(x64, mixer):
    net = jn.chain(jn.Embedding(7, 4), jn.Positions(5), jn.Residual(mixer), jn.Dense(7))
    params = random_params(RNG, net, TOKENS)
    alone = jax.jit(jax.value_and_grad(jn.Objective(net, LOSS)))
    each = [
        alone(params, (x[None, m], t[None, m]))
        for x, t, m in zip(TOKENS, LABELS, MASK, strict=True)
    ]
    expected = jax.tree.map(lambda *terms: sum(terms) / MASK.sum(), *each)
    batch = np.where(MASK, TOKENS, -1), np.where(MASK, LABELS, -100), MASK
    objective = jn.Objective(jn.Padded(net, token=-1), LOSS)
    got = jax.jit(objective.value_and_grad)(params, batch)
    chex.assert_trees_all_close(got, expected, rtol=0, atol=1e-11)


@pytest.mark.parametrize("layer", [jn.Attention(2), jn.Lstm(2)], ids=["attention", "lstm"])
@pytest.mark.ci
def test_a_sequence_of_padding_alone_gives_zeros_and_finite_gradients(x64, layer):
    net, mask = jn.Padded(layer), MASK & [[True], [False], [True]]
    x = np.where(mask[..., None], X, np.nan), mask
    params = random_params(RNG, net, x)
    (y, (dparams, (dx, _))), (_, (true_dparams, (true_dx, _))) = both_ways(
        net, params, x, random_dy(net, params, x)
    )
    assert not y[~mask].any()
    chex.assert_tree_all_finite((dparams, dx))
    chex.assert_trees_all_close((dparams, dx), (true_dparams, true_dx), rtol=0, atol=1e-12)


def test_the_last_position_skips_padding(x64):
    y = jn.Padded(jn.LastPosition())({}, (X, MASK))
    np.testing.assert_array_equal(y, X[[0, 1, 2], [2, 4, 4]])


@pytest.mark.parametrize("make_key", [jax.random.key, jax.random.PRNGKey])
def test_attention_drops_weights_at_its_rate_and_only_in_training(make_key):
    """With zero scores and one-hot values, the output is the attention weights."""
    layer, x = jn.Attention(1, bias=False, dropout=0.25), np.eye(64, dtype="float32")[None]
    params = {"qkv": {"w": np.c_[0 * x[0], 0 * x[0], x[0]]}, "out": {"w": x[0]}}
    weights = 64 * np.asarray(jax.jit(layer)(params, x, jn.Mode(make_key(0), train=True)))
    assert np.unique(weights.round(4)) == pytest.approx([0, 4 / 3], abs=1e-3)
    assert np.mean(weights == 0) == pytest.approx(0.25, abs=0.03)
    assert len(np.unique(weights[0], axis=0)) == 64
    np.testing.assert_allclose(jax.jit(layer)(params, x), 1 / 64)


def test_large_offsets_in_keys_and_values_do_not_reach_the_queries_gradient():
    """With equal keys, the weights do not depend on the query."""
    x = RNG.normal(size=(4, 5, 3)).astype("float32") * np.float32([1, 0, 1]) + np.float32(
        [0, 30, 1e3]
    )
    _, (_, dx) = compiled_by_hand(Attend(1, 1, False, 0), {}, x, np.ones((4, 5, 1), "float32"))
    assert abs(dx[..., 0]).max() < 2e-5


@dataclass(frozen=True)
class Leaky(jn.Layer):
    """h′ = a·h + x. With `forgets`, the rule does not pass dh back."""

    forgets: bool = False

    def init(self, key, x):
        return {"a": jnp.full((), 0.5)}

    def forward(self, params, x, mode):
        h = params["a"] * x[0] + x[1]
        return (h, h), x[0]

    def backward(self, params, saved, dy):
        dh = dy[0] + dy[1]
        return {"a": (dh * saved).sum()}, (params["a"] * dh * (not self.forgets), dh)


@pytest.mark.ci
def test_a_users_cell_runs_through_time_and_is_blamed_for_its_fault():
    net, x = jn.chain(jn.Recurrent(Leaky())), np.ones((1, 4, 1), "float32")
    params = net.init(jax.random.key(0), x)
    assert net(params, x).ravel().tolist() == [1, 1.5, 1.75, 1.875]
    rows = jn.check_layer(net, params, x).rows
    assert jax.tree_util.keystr(rows[0].path) == "['recurrent_0']['a']"
    faulty = net.replace(**{"recurrent_0/cell": Leaky(forgets=True)})
    rows = jn.check_layer(faulty, params, x, raises=False).rows
    assert [(r.rule, r.leaf) for r in rows if r.verdict != "ok"] == [("recurrent_0/cell", "x[0]")]


@pytest.mark.parametrize("token", [-1, 7])
def test_a_token_outside_the_vocabulary_is_an_error(token):
    net, tokens = jn.chain(jn.Embedding(7, 2)), np.array([[0, token]])
    params = random_params(RNG, net, TOKENS)
    with pytest.raises(jn.LayerError, match=rf"embedding_0 .*holds {token} at index \(0, 1\)"):
        net(params, tokens)
    assert np.isnan(jax.jit(net)(params, tokens)).all(-1).tolist() == [[False, True]]


def test_labels_are_never_spelt_out_as_rows():
    def both(y, labels):
        return LOSS.batch_value_and_grad(y, labels, None)

    program = str(jax.make_jaxpr(both)(np.zeros((3, 5, 7), "float32"), LABELS))
    assert "f32[3,5,7]" in program
    assert "bool[3,5,7] = eq" not in program


@pytest.mark.parametrize(
    ("make", "x", "message"),
    [
        (lambda: jn.Embedding(7, 2), X, "dtype float32, expected an array of integer tokens"),
        (lambda: jn.Positions(4), X, "length is 5, expected at most 4"),
        (lambda: jn.Attention(3), X, "4 features, expected a multiple of 3"),
        (lambda: jn.Attention(4, rotary=True), X, "of an even size"),
        (lambda: jn.Attention(4, kv_heads=3), X, "a divisor of 4"),
        (lambda: jn.Attention(2, dropout=1), X, "dropout is 1"),
        (lambda: jn.Attention(2), X[0], r"expected \(batch, length, features\)"),
        (lambda: jn.Lstm(0), X, "Lstm: features is 0"),
        (lambda: jn.Recurrent(jn.Relu), X, "Recurrent: cell is"),
        (lambda: jn.Recurrent(jn.chain(), hidden=0), X, "hidden is 0"),
        (lambda: jn.Recurrent(Leaky(), hidden=1), X, r"h has shape \(3, 4\).*set hidden="),
        (lambda: jn.Padded(jn.Lstm(2)), X, r"expected \(x, mask\)"),
        (lambda: jn.Padded(jn.Lstm(2)), (X, MASK.T), r"bool\[5, 3\]"),
        (lambda: jn.Padded(jn.Lstm(2), token=0), X, "integer tokens"),
    ],
)
def test_mistakes_are_named(make, x, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jn.summary(make(), x)
