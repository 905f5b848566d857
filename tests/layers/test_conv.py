import re
from functools import partial

import chex
import jax
import numpy as np
import pytest
from jax import lax

import jaxnet as jn
from tests.layers.helpers import both_ways, by_hand, random_case, random_dy, random_params


def test_a_stride_that_leaves_pixels_unused_gives_them_no_gradient():
    x = np.arange(6, dtype="float32").reshape(1, 1, 6, 1)
    params = {"w": np.float32([1, 10]).reshape(1, 2, 1, 1), "b": np.float32([100])}
    layer, dy = jn.Conv(1, (1, 2), stride=3, padding="VALID"), np.float32([[[[1], [2]]]])
    for y, (dparams, dx) in both_ways(layer, params, x, dy):
        assert y.ravel().tolist() == [110, 143]
        assert (dparams["w"].ravel().tolist(), dparams["b"].tolist()) == ([6, 9], [3])
        assert dx.ravel().tolist() == [1, 10, 0, 2, 20, 0]


def test_same_padding_is_xlas():
    for length, size, stride, dilation in np.ndindex(7, 4, 4, 2):
        layer = jn.Conv(1, size + 1, stride=stride + 1, dilation=dilation + 1)
        slide, _ = layer.slides((1, length + 1, 1, 1))
        span = size * (dilation + 1) + 1
        expected = lax.padtype_to_pads([length + 1], [span], [stride + 1], "SAME")
        assert [(slide.before, slide.after)] == expected


@pytest.mark.parametrize("seed", range(2))
def test_the_branch_for_accelerators_agrees(x64, monkeypatch, seed):
    layer, params, x = random_case("conv", seed)
    arguments = params, x, random_dy(layer, params, x)
    _, expected = both_ways(layer, *arguments)
    monkeypatch.setattr(lax, "platform_dependent", lambda *args, cpu, default: default(*args))
    got = jax.jit(partial(by_hand, layer))(*arguments)
    chex.assert_trees_all_close(got, expected, rtol=0, atol=1e-12)


def test_a_loop_on_the_cpu_has_only_the_order_of_axes_that_is_fast_there():
    layer, x = jn.Conv(4, 3, stride=2), np.ones((2, 7, 7, 3), "float32")
    params = random_params(np.random.default_rng(0), layer, x)
    dy = random_dy(layer, params, x)

    def loop(xs):
        return lax.map(lambda x: by_hand(layer, params, x, dy * x[0, 0, 0, 0]), xs)

    program = jax.jit(loop).trace(np.stack([x, x])).lower(lowering_platforms=("cpu",)).as_text()
    orders = re.findall(r"convolution.*dim_numbers = (.*?), window", program)
    assert orders == ["[b, 0, 1, f]x[0, 1, i, o]->[b, 0, 1, f]"] * 3
