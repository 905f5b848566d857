"""What must hold for each kind of layer."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxnet as jn
from tests.layers.helpers import (
    DRAW,
    both_ways,
    by_hand,
    compiled_by_hand,
    random_case,
    random_dy,
    training,
)

WINDOWED = ["conv", "max_pool", "mean_pool"]
SEEDED = [(kind, seed) for kind in DRAW for seed in range(4 if kind in WINDOWED else 1)]
COSTLY = {"attention_options", "lstm", "gru", "recurrent", "sum", "concatenate", "tied"}
KINDS = [pytest.param(k, marks=pytest.mark.slow if k in COSTLY else ()) for k in DRAW]
SWEEP = [pytest.param(k, seed, marks=pytest.mark.slow) for k in DRAW for seed in range(4, 16)]


def test_every_exported_layer_is_drawn():
    drawn = {type(draw(np.random.default_rng(0))[0]).__name__ for draw in DRAW.values()}
    homes = {name: getattr(getattr(jn, name), "__module__", "") for name in dir(jn)}
    kinds = {name for name, home in homes.items() if home.startswith("jaxnet.layers.")}
    others = {"Embedding", "Padded"}  # they take integers, and test_sequences.py has them
    assert drawn | others == {name for name in kinds if hasattr(getattr(jn, name), "init")}


@pytest.mark.parametrize(("kind", "seed"), SEEDED + SWEEP)
def test_hand_rule_equals_autodiff(x64, kind, seed):
    layer, params, x = random_case(kind, seed)
    with jax.numpy_rank_promotion("raise"):
        hand, auto = both_ways(layer, params, x, random_dy(layer, params, x))
    chex.assert_trees_all_equal_shapes_and_dtypes(hand, auto)
    chex.assert_trees_all_close(hand, auto, rtol=0, atol=1e-12)


@pytest.mark.parametrize("kind", KINDS)
def test_extreme_and_missing_values(kind):
    layer, params, x = random_case(kind, 0, "float32")
    dy = random_dy(layer, params, x)
    chex.assert_tree_all_finite(compiled_by_hand(layer, params, 1e4 * np.sign(x), dy))
    y, _ = compiled_by_hand(layer, params, np.full_like(x, np.nan), dy)
    assert np.isnan(y).any()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.ci
def test_bfloat16_follows_float32(kind):
    layer, params, x = random_case(kind, 0, jnp.bfloat16)
    half = params, x, random_dy(layer, params, x)
    got = compiled_by_hand(layer, *half)
    assert got[0].dtype == jnp.bfloat16
    expected = compiled_by_hand(layer, *jax.tree.map(np.float32, half))
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(np.float32(a), b, atol=0.03 * np.abs(b).max())


@pytest.mark.parametrize("kind", DRAW)
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_half_precision_data_gets_float32_parameters(kind, dtype):
    layer, shape = DRAW[kind](np.random.default_rng(0))
    params = jax.eval_shape(layer.init, jax.random.key(0), np.zeros(shape, dtype))
    assert all(leaf.dtype == np.float32 for leaf in jax.tree.leaves(params))


@pytest.mark.parametrize("kind", ["dense", "conv", "layer_norm", "batch_norm", "residual"])
@pytest.mark.parametrize("dtypes", [(jnp.bfloat16, "float32"), ("float32", jnp.bfloat16)])
def test_mixed_dtypes_promote(kind, dtypes):
    layer, params, _ = random_case(kind, 0, dtypes[0])
    _, _, x = random_case(kind, 0, dtypes[1])

    def pull_back(params, x):
        y, pull = jax.vjp(lambda *a: jn.custom_vjp(layer)(*a, training(layer, params)), params, x)
        return y, pull(y)

    y, gradients = jax.eval_shape(pull_back, params, x)
    assert y.dtype == jnp.float32
    chex.assert_trees_all_equal_shapes_and_dtypes(gradients, (params, x))


@pytest.mark.parametrize("kind", DRAW)
def test_no_rule_leans_on_a_custom_derivative(kind):
    layer, params, x = random_case(kind, 0, "float32")
    dy = random_dy(layer, params, x)
    program = str(jax.make_jaxpr(by_hand, static_argnums=0)(layer, params, x, dy))
    for word in ("custom_jvp", "custom_vjp", "stop_gradient"):
        assert word not in program


@pytest.mark.parametrize("kind", [kind for kind in DRAW if kind != "flatten"])
def test_integer_input_is_refused(kind):
    layer, params, x = random_case(kind, 0, "float32")
    with pytest.raises(jn.LayerError, match="uint8"):
        layer(params, np.zeros(x.shape, "uint8"))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: jn.Dense(0), "Dense: features is 0"),
        (lambda: jn.Conv(0, 3), "Conv: features is 0"),
        (lambda: jn.Conv(1, (3, 3, 3)), "Conv: kernel is"),
        (lambda: jn.Conv(1, 3, stride=0), "Conv: stride is 0"),
        (lambda: jn.Conv(1, 3, dilation=1.5), "Conv: dilation is 1.5"),
        (lambda: jn.Conv(1, 3, padding="same"), "Conv: padding is 'same'"),
        (lambda: jn.Conv(1, 3, padding=((1, 1), (0, -1))), "Conv: padding is"),
        (lambda: jn.MaxPool(True), "MaxPool: window is True"),
        (lambda: jn.MaxPool(2, stride=0), "MaxPool: stride is 0"),
        (lambda: jn.MeanPool((3, 2), padding=2), "MeanPool: padding .* less than the window"),
        (lambda: jn.PyramidPool(()), "PyramidPool: levels is"),
        (lambda: jn.PyramidPool((1, 0)), "PyramidPool: a level is 0"),
        (lambda: jn.PyramidPool(kind="min"), "PyramidPool: kind is 'min'"),
        (lambda: jn.Dropout(1), "Dropout: rate is 1"),
        (lambda: jn.Dropout(-0.1), "Dropout: rate is -0.1"),
        (lambda: jn.LeakyRelu(np.nan), "LeakyRelu: slope is nan"),
        (lambda: jn.LayerNorm(eps=0), "LayerNorm: eps is 0"),
        (lambda: jn.BatchNorm(momentum=2), "BatchNorm: momentum is 2"),
    ],
)
def test_a_bad_setting_names_the_layer(make, message):
    with pytest.raises(ValueError, match=message):
        make()


@pytest.mark.parametrize("layer", [jn.Conv(2, 3), jn.MaxPool(2), jn.MeanPool(2), jn.PyramidPool()])
def test_a_missing_channel_axis_names_the_layer(layer):
    with pytest.raises(jn.LayerError, match=r"layer eye \(.*\(2, 8, 8\).*channel axis"):
        jn.chain(("eye", layer)).init(jax.random.key(0), np.zeros((2, 8, 8), "float32"))


@pytest.mark.parametrize(
    "layer", [jn.Conv(2, 3, dilation=2, padding="VALID"), jn.MaxPool(5), jn.MeanPool(5)]
)
def test_a_window_larger_than_the_image_names_the_layer(layer):
    with pytest.raises(jn.LayerError, match=r"layer eye \(.*spans 5×5 .* 8×4 image"):
        jn.chain(("eye", layer)).init(jax.random.key(0), np.zeros((2, 8, 4, 1), "float32"))


def test_spellings_of_one_layer_are_equal():
    assert jn.Conv(4, 3, padding=1) == jn.Conv(4, [3, 3], padding=[[1, 1], [1, 1]], stride=(1, 1))
    assert hash(jn.MaxPool(2)) == hash(jn.MaxPool((2, 2), stride=2))
    assert jn.MaxPool(2) != jn.MeanPool(2)
