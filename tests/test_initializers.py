import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxnet as jn
from jaxnet.layers.initializers import HE_UNIFORM


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
@pytest.mark.parametrize("initializer", [jn.symmetric_uniform(0.125), HE_UNIFORM])
def test_draws_fill_a_range_that_is_centred_on_zero(initializer, dtype):
    """With a fan-in of 384, He's limit √(6 / fan-in) is 0.125 too."""
    w = np.asarray(initializer(jax.random.key(0), (384, 2000), dtype))
    assert w.dtype == dtype
    w = w.astype(float) / 0.125
    np.testing.assert_allclose([w.min(), w.max(), 3 * w.var()], [-1, 1, 1], rtol=0.005)
    assert abs(w.mean()) < 4 / np.sqrt(3 * w.size)


def test_a_key_gives_the_bits_that_jax_gives():
    key, draw = jax.random.key(3), jn.symmetric_uniform(0.3)
    expected = jax.random.uniform(key, (5, 7), jnp.float32, -0.3, 0.3)
    np.testing.assert_array_equal(draw(key, (5, 7), jnp.float32), expected)
    np.testing.assert_array_equal(jax.jit(lambda: draw(key, (5, 7), jnp.float32))(), expected)


def test_equal_ranges_are_equal():
    assert jn.symmetric_uniform(jnp.float32(0.5)) == jn.symmetric_uniform(0.5)
    assert jn.symmetric_uniform(0.25) != jn.symmetric_uniform(0.5)


@pytest.mark.parametrize("delta", [-0.1, np.nan, np.inf, "0.1", np.ones(2)])
def test_a_bad_range_is_refused(delta):
    with pytest.raises(ValueError, match="delta is"):
        jn.symmetric_uniform(delta)
