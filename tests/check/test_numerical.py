import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxnet as jn

X = np.array([[0.3, -1.2, 2.0], [0.0, 1e-6, -0.7]])


def cubes(x):
    return (x**3).sum()


@pytest.mark.usefixtures("x64")
def test_a_given_step_is_the_textbook_formula():
    eps = 1e-2
    chex.assert_trees_all_close(jn.numerical_grad(cubes, X, eps=eps), 3 * X**2 + eps**2, atol=1e-12)
    one_sided = jn.numerical_grad(cubes, X, eps=eps, sides=1)
    chex.assert_trees_all_close(one_sided, 3 * X**2 + 3 * X * eps + eps**2, atol=1e-12)


def test_a_given_step_keeps_float32_and_works_under_vmap():
    slopes = jax.vmap(lambda eps: jn.numerical_grad(cubes, jnp.ones(2), eps=eps))(
        jnp.array([0.5, 1e-9])
    )
    chex.assert_trees_all_close(slopes, jnp.array([[3.25, 3.25], [0, 0]]))


@pytest.mark.parametrize("sides", [1, 2])
def test_the_default_step_is_right_in_float32(sides):
    params = {"x": X.astype(np.float32), "tiny": jnp.array([1e-7, 5.0]), "n": 2}

    def f(p):
        return 1e4 + cubes(p["x"]) + jnp.log(p["tiny"]).sum() * p["n"]

    slopes = jn.numerical_grad(f, params, sides=sides)
    expected = {"x": 3 * params["x"] ** 2, "tiny": 2 / params["tiny"], "n": None}
    chex.assert_trees_all_close(slopes, expected, rtol=1e-5, atol=1e-6)
    chex.assert_trees_all_equal_dtypes(slopes, expected)


def test_numpy_code():
    for eps in (None, 1e-5):
        slopes = jn.numerical_grad(lambda x: float(np.sum(np.sin(x))), X, eps=eps)
        np.testing.assert_allclose(slopes, np.cos(X), rtol=1e-9)


@settings(max_examples=25)
@given(st.integers(0, 2**32 - 1), st.floats(-1, 3), st.floats(0, 4))
def test_the_bound_holds_for_float32_numpy_code(seed, log_frequency, log_offset):
    k, offset = np.float32(10**log_frequency), np.float32(10**log_offset)
    x = np.random.default_rng(seed).normal(size=5).astype(np.float32)
    found = jn.numerical_estimate(lambda x: offset + np.sin(k * np.float32(x)).sum(), x)
    assert (abs(found.slope - k * np.cos(float(k) * x.astype(float))) <= found.bound).all()
    assert (found.bound < 0.3 * k).all()


@pytest.mark.parametrize(
    ("kwargs", "message"), [({"sides": 3}, "sides is 3"), ({"eps": 0.0}, "eps is 0.0")]
)
def test_bad_settings(kwargs, message):
    with pytest.raises(ValueError, match=message):
        jn.numerical_grad(cubes, X, **kwargs)


@pytest.mark.parametrize("sides", [1, 2])
def test_a_given_step_gets_products_at_full_precision(sides):
    def gradient(w):
        return jn.numerical_grad(lambda w: (w @ w).sum(), w, eps=1e-2, sides=sides)

    text = jax.jit(gradient).trace(jnp.ones((2, 2))).lower(lowering_platforms=("cuda",)).as_text()
    products = [line for line in text.splitlines() if "dot_general" in line]
    assert {"HIGHEST" in line for line in products} == {True}
