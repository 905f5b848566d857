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
