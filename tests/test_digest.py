import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas

from jaxnet.core.programs.digest import digest, output_digests

X = np.ones(3, np.float32)


def of(f, literal=False):
    return digest(jax.make_jaxpr(f)(X), literal)


def in_a_loop(f):
    return lambda x: jax.lax.fori_loop(0, 3, lambda _, x: jax.jit(f)(x), x)


def kernel(first, second):
    def body(x, y):
        y[...] = x[...] * first
        y[...] = x[...] * second

    return pallas.pallas_call(body, jax.ShapeDtypeStruct(X.shape, X.dtype), interpret=True)


def with_one_entry(value):
    table = np.zeros(5000, np.float32)
    table[2500] = value
    return lambda x: x.sum() * table


@pytest.mark.parametrize(
    ("make", "one", "other"),
    [
        (lambda c: lambda x: x * c, 0.1, float(np.nextafter(np.float32(0.1), 1))),
        (lambda c: lambda x: x * c, 0.0, -0.0),
        (with_one_entry, 1, 2),
        (lambda c: in_a_loop(lambda x: x * c), 2.0, 3.0),
        (lambda f: f, jax.nn.relu, jax.nn.relu6),
        (lambda f: f, lambda x: x - x[0], lambda x: x[0] - x),
        (lambda n: lambda x: x**n, 2, 3),
        (lambda key: lambda x: jax.random.normal(key) * x, jax.random.key(0), jax.random.key(1)),
        (lambda pair: kernel(*pair), (2, 3), (3, 2)),
    ],
)
@pytest.mark.parametrize("literal", [False, True])
def test_any_change_shows_and_a_twin_does_not(make, one, other, literal):
    assert of(make(one), literal) == of(make(one), literal) != of(make(other), literal)
    assert of(make(one), literal).complete


def test_other_words_for_the_same_computation_count_only_literally():
    def plain(x):
        return jnp.sin(x) + 2 * jnp.cos(x)

    def reworded(x):
        later = jax.jit(jnp.cos)(x) * 2
        jax.debug.print("{}", jnp.exp(x))
        return later + jax.checkpoint(jnp.sin)(x)

    assert of(plain) == of(reworded)
    assert of(plain, literal=True) != of(reworded, literal=True)


def test_a_callback_is_a_gap_only_in_what_depends_on_it():
    def f(x):
        return x + 1, jax.pure_callback(np.sin, x, x)

    assert [found.complete for found in output_digests(jax.make_jaxpr(f)(X))] == [True, False]
    assert of(lambda x: jax.debug.callback(print, x)).complete
    assert not of(lambda x: jax.debug.callback(print, x), literal=True).complete


def test_an_open_jaxpr_takes_its_constants_as_inputs():
    def opened(f):
        return digest(jax.make_jaxpr(f)(X).jaxpr, literal=True)

    assert opened(lambda x: x - X) == opened(lambda x: x - X) != opened(lambda x: X - x)


def test_a_weak_type_counts_literally():
    weak, strong = (jax.make_jaxpr(lambda x: x * 2)(x) for x in (1.0, np.float32(1)))
    assert digest(weak) == digest(strong)
    assert digest(weak, literal=True) != digest(strong, literal=True)


def test_every_dtype_is_known():
    dtypes = "bfloat16", "float16", "float8_e4m3fn", "float8_e5m2", "int4"
    found = [of(lambda x, dtype=dtype: x.astype(dtype).astype(x.dtype)) for dtype in dtypes]
    assert all(digest.complete for digest in found)
    assert len(set(found)) == len(dtypes)
