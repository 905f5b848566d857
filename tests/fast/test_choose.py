"""Where the shortcuts apply, seen from outside."""

from functools import partial

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AbstractMesh

import jaxnet as jn
from jaxnet.fast.choose import fastest_output
from tests.layers.helpers import random_params

NET = jn.chain(jn.Conv(8, 3), jn.Relu(), jn.MaxPool(2), jn.Flatten(), jn.Dense(3))
OBJECTIVE = jn.Objective(NET, jn.SoftmaxCrossEntropy())


def problem(shape=(16, 28, 28, 1), dtype="float32"):
    rng = np.random.default_rng(0)
    x = rng.standard_normal(shape).astype(dtype)
    return random_params(rng, NET, x), (x, rng.integers(3, size=len(x)))


def convolves(f, *args, platform="cpu"):
    traced = jax.jit(lambda *args: f(*args)).trace(*args)
    return "stablehlo.convolution" in traced.lower(lowering_platforms=(platform,)).as_text()


def test_only_the_hand_gradient_on_a_cpu_leaves_xlas_convolution():
    assert not convolves(OBJECTIVE.grad, *problem())
    assert convolves(OBJECTIVE.grad, *problem(), platform="cuda")
    assert convolves(OBJECTIVE.grad, *problem(), platform="tpu")
    assert convolves(OBJECTIVE, *problem())
    assert convolves(OBJECTIVE.trace, *problem())


def test_evaluation_and_prediction_take_the_same_route():
    params, batch = problem()
    output = partial(fastest_output, NET)
    assert not convolves(OBJECTIVE.value, params, batch)
    assert not convolves(output, params, batch[0], jn.Mode())
    got = jax.jit(lambda p, b: (OBJECTIVE.value(p, b), output(p, b[0], jn.Mode())))(params, batch)
    expected = jax.jit(lambda p, b: (OBJECTIVE(p, b), NET(p, b[0])))(params, batch)
    chex.assert_trees_all_close(got, expected, rtol=1e-5, atol=1e-5)


def test_a_mesh_keeps_the_plain_rules():
    def on_mesh(params, batch):
        with jax.sharding.use_abstract_mesh(AbstractMesh((1,), ("data",))):
            return OBJECTIVE.grad(params, batch)

    assert "optimization_barrier" in str(jax.make_jaxpr(OBJECTIVE.grad)(*problem()))
    assert "optimization_barrier" not in str(jax.make_jaxpr(on_mesh)(*problem()))


def test_large_images_and_half_precision_keep_the_plain_rules():
    assert "barrier" not in str(jax.make_jaxpr(OBJECTIVE.grad)(*problem((2, 4, 1100, 1))))
    assert convolves(OBJECTIVE.grad, *problem(dtype=jnp.bfloat16))


def test_errors_still_name_the_layer():
    params, _ = problem()
    with pytest.raises(jn.LayerError, match=r"layer conv_0 \(Conv\).*expected \(3, 3, 2, 8\)"):
        jax.jit(OBJECTIVE.grad)(params, problem((16, 28, 28, 2))[1])


def test_the_shortcut_works_under_vmap_and_jvp(x64):
    params, batch = problem(dtype="float64")

    def curvatures(grad):
        def along_itself(params):
            return jax.jvp(lambda params: grad(params, batch), (params,), (params,))

        return jax.jit(jax.vmap(along_itself))(jax.tree.map(lambda a: np.stack([a, -a]), params))

    chex.assert_trees_all_close(
        curvatures(OBJECTIVE.grad), curvatures(jax.grad(OBJECTIVE)), rtol=0, atol=1e-11
    )
