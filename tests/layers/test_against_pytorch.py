"""Values and gradients beside PyTorch's, in float64. They need the `bench` extra."""

import chex
import jax
import numpy as np
import pytest
from jax import lax

import jaxnet as jn
from tests.layers.helpers import compiled_by_hand, random_case, random_dy, random_params

torch = pytest.importorskip("torch")
F = torch.nn.functional

pytestmark = pytest.mark.usefixtures("x64")


def assert_agrees(layer, params, x, reference, mode=None):
    dy = random_dy(layer, params, x)
    inputs = jax.tree.map(lambda a: torch.tensor(a, requires_grad=True), (params, x))
    y = reference(*inputs)
    y.backward(torch.tensor(dy))
    expected = y.detach().numpy(), jax.tree.map(lambda a: a.grad.numpy(), inputs)
    got = compiled_by_hand(layer, params, x, dy, mode)
    chex.assert_trees_all_equal_shapes(got, expected)
    chex.assert_trees_all_close(got, expected, rtol=0, atol=1e-12)


def on_images(f):
    return lambda params, x: f(params, x.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)


def padded(x, layer, span, value=0.0):
    sides = layer.padding
    if isinstance(sides, str):
        sides = lax.padtype_to_pads(x.shape[2:], span, layer.stride, sides)
    return F.pad(x, (*sides[1], *sides[0]), value=value)


@pytest.mark.parametrize("seed", range(6))
def test_conv(seed):
    layer, params, x = random_case("conv", seed)

    def reference(params, x):
        x = padded(x, layer, (np.array(layer.kernel) - 1) * layer.dilation + 1)
        w = params["w"].permute(3, 2, 0, 1).contiguous()
        return F.conv2d(x, w, params.get("b"), layer.stride, 0, layer.dilation)

    assert_agrees(layer, params, x, on_images(reference))


@pytest.mark.parametrize("seed", range(6))
def test_max_pool_with_ties(seed):
    layer, params, x = random_case("max_pool", seed)

    def reference(_, x):
        return F.max_pool2d(padded(x, layer, layer.window, -np.inf), layer.window, layer.stride)

    assert_agrees(layer, params, x.round(), on_images(reference))


@pytest.mark.parametrize("counted", [False, True])
@pytest.mark.parametrize(("window", "stride", "pad"), [(2, 2, 1), (3, 2, 1), ((2, 3), 4, (0, 1))])
def test_mean_pool(window, stride, pad, counted):
    layer = jn.MeanPool(window, stride=stride, padding=pad, count_padding=counted)
    x = np.random.default_rng(0).standard_normal((2, 7, 6, 2))
    reference = on_images(lambda _, x: F.avg_pool2d(x, window, stride, pad, False, counted))
    assert_agrees(layer, {}, x, reference)


@pytest.mark.parametrize("size", [(2, 3), (7, 10)])
@pytest.mark.parametrize(
    ("kind", "pool"), [("max", F.adaptive_max_pool2d), ("mean", F.adaptive_avg_pool2d)]
)
def test_pyramid_pool_with_ties(kind, pool, size):
    def reference(_, x):
        grids = [on_images(lambda _, x, n=n: pool(x, n))(_, x) for n in (1, 2, 4)]
        return torch.cat([grid.flatten(1) for grid in grids], 1)

    x = np.random.default_rng(0).standard_normal((2, *size, 2)).round()
    assert_agrees(jn.PyramidPool(kind=kind), {}, x, reference)


def test_layer_norm():
    def reference(params, x):
        return F.layer_norm(x, x.shape[-1:], params["scale"], params["bias"])

    assert_agrees(*random_case("layer_norm", 0), reference)


@pytest.mark.parametrize("train", [False, True])
@pytest.mark.parametrize("shape", [(5, 3), (2, 4, 5, 3)])
def test_batch_norm(shape, train):
    rng, layer = np.random.default_rng(0), jn.BatchNorm()
    x = rng.standard_normal(shape)
    params = random_params(rng, layer, x)
    # After many batches of one size, the weight settles at size / (1 − momentum).
    state = {"mean": rng.random(3), "var": rng.random(3), "weight": np.float64(10 * len(x))}
    mean, var = torch.tensor(state["mean"]), torch.tensor(state["var"])

    def reference(params, x):
        y = F.batch_norm(x.movedim(-1, 1), mean, var, params["scale"], params["bias"], train)
        return y.movedim(1, -1)

    mode = jn.Mode(state=state, train=train)
    assert_agrees(layer, params, x, reference, mode)
    state = jax.jit(lambda x: layer.next_state(state, layer.forward(params, x, mode)[1]))(x)
    np.testing.assert_allclose([state["mean"], state["var"]], [mean.numpy(), var.numpy()], 1e-12)


def test_gelu():
    assert_agrees(*random_case("gelu", 0), lambda _, x: F.gelu(x))


def test_approximate_gelu():
    assert_agrees(*random_case("gelu_approximate", 0), lambda _, x: F.gelu(x, approximate="tanh"))


def test_rms_norm():
    def reference(params, x):
        return F.rms_norm(x, x.shape[-1:], params["scale"], 1e-5)

    assert_agrees(*random_case("rms_norm", 0), reference)


def test_embedding():
    rng = np.random.default_rng(0)
    w, tokens, dy = (
        rng.normal(size=(5, 3)),
        rng.integers(4, size=(2, 6)),
        rng.normal(size=(2, 6, 3)),
    )
    table = torch.tensor(w, requires_grad=True)
    (expected := F.embedding(torch.tensor(tokens), table)).backward(torch.tensor(dy))
    y, (dparams, _) = compiled_by_hand(jn.Embedding(5, 3), {"w": w}, tokens, dy)
    chex.assert_trees_all_close((y, dparams["w"]), (expected.detach().numpy(), table.grad.numpy()))


@pytest.mark.parametrize("causal", [False, True])
def test_attention(causal):
    rng, layer = np.random.default_rng(0), jn.Attention(2, causal=causal)
    x = rng.normal(size=(3, 5, 6))

    def reference(params, x):
        weights = {
            "in_proj_weight": params["qkv"]["w"].T,
            "in_proj_bias": params["qkv"]["b"],
            "out_proj.weight": params["out"]["w"].T,
            "out_proj.bias": params["out"]["b"],
        }
        hidden = {"attn_mask": torch.ones(5, 5, dtype=bool).triu(1)} if causal else {}
        module = torch.nn.MultiheadAttention(6, 2, batch_first=True)
        return torch.func.functional_call(module, weights, (x, x, x), hidden)[0]

    assert_agrees(layer, random_params(rng, layer, x), x, reference)


def test_attention_with_grouped_heads_and_rotary_positions():
    rng = np.random.default_rng(0)
    layer = jn.Attention(4, causal=True, bias=False, kv_heads=2, rotary=True, rotary_base=50)
    x = rng.normal(size=(2, 5, 16))

    def turned(heads):
        """Each pair of features as a complex number, times e^(i·angle)."""
        angles = torch.outer(torch.arange(5.0).double(), 50 ** -(torch.arange(2.0).double() / 2))
        z = torch.complex(*heads.chunk(2, -1)) * torch.exp(1j * angles)
        return torch.cat([z.real, z.imag], -1)

    def reference(params, x):
        q, k, v = (x @ params["qkv"]["w"]).unflatten(-1, (8, 4)).transpose(1, 2).split([4, 2, 2], 1)
        y = F.scaled_dot_product_attention(turned(q), turned(k), v, is_causal=True, enable_gqa=True)
        return y.transpose(1, 2).flatten(2) @ params["out"]["w"]

    assert_agrees(layer, random_params(rng, layer, x), x, reference)


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize(("ours", "theirs"), [(jn.Lstm, "LSTM"), (jn.Gru, "GRU")])
def test_recurrence(ours, theirs, reverse):
    rng, layer = np.random.default_rng(0), ours(3, reverse=reverse)
    x = rng.normal(size=(2, 5, 4))

    def reference(params, x):
        last = params.get("b_n", torch.zeros(3).double())
        weights = {
            "weight_ih_l0": params["w"].T,
            "weight_hh_l0": params["u"].T,
            "bias_ih_l0": params["b"],
            "bias_hh_l0": F.pad(last, (len(params["b"]) - 3, 0)),
        }
        module = getattr(torch.nn, theirs)(4, 3, batch_first=True).double()
        axes = [1] if reverse else []
        return torch.func.functional_call(module, weights, x.flip(axes))[0].flip(axes)

    assert_agrees(layer, random_params(rng, layer, x), x, reference)
