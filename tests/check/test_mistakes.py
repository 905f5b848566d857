"""The mistakes of a first course, each with autodiff, without it, and in a large array."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxnet as jn
from tests.check.rules import normal, report, with_rule


def overwritten(n):
    ids = np.array([[1, 3, 4], [0, 1, 3]])
    return lambda t: t[ids], lambda g, t: (jnp.zeros_like(t).at[ids].set(g),), [(5, n)]


def constant_statistics(n):
    def norm(x):
        return (x - x.mean(0)) / jnp.sqrt(x.var(0) + 1e-5)

    return norm, lambda g, x: (g / jnp.sqrt(x.var(0) + 1e-5),), [(6, n)]


def constant_root(n):
    def root(x):
        return jnp.sqrt((x * x).mean(2, keepdims=True))

    return lambda x: x / root(x), lambda g, x: (g / root(x),), [(n, 2, 4)]


def correlated(x, w):
    return sum(w[i] * jnp.pad(x, ((0, 0), (1, 1)))[:, i : i + x.shape[1]] for i in range(3))


def unflipped(n):
    def backward(g, x, w):
        return correlated(g, w), jax.vjp(lambda w: correlated(x, w), w)[1](g)[0]

    return correlated, backward, [(n, 6), (3,)]


def unflipped_constant(n):
    w = np.float32([1, 2, 5])
    return lambda x: correlated(x, w), lambda g, x: (correlated(g, w),), [(n, 6)]


def input_for_output(n):
    return jnp.tanh, lambda g, x: (g * (1 - x * x),), [(n, 5)]


def output_for_input(n):
    return jnp.sin, lambda g, x: (g * jnp.cos(jnp.sin(x)),), [(n, 5)]


HINTS = {
    overwritten: "terms are overwritten, not added",
    constant_statistics: "constants: the mean or the variance over axis 0",
    constant_root: "constants: the root mean square over axis 2",
    unflipped: "a kernel is not flipped: the rule is right if the array of shape (3,)",
    unflipped_constant: "the rule runs the wrong way along axis 1",
    input_for_output: "the input is used where the output belongs",
    output_for_input: "the output is used where the input belongs",
}


def untraced(f):
    """The same function on NumPy arrays, which no trace can enter."""
    f = jax.jit(f)
    return lambda *args: jax.tree.map(np.array, f(*map(np.array, args)))


@pytest.mark.parametrize("mistake", HINTS)
def test_with_and_without_autodiff(mistake):
    forward, backward, shapes = mistake(3)
    args = [normal(*shape, seed=i) for i, shape in enumerate(shapes)]
    assert HINTS[mistake] in report(with_rule(forward, backward), *args).rows[0].hint
    found = jn.check_rule(untraced(forward), untraced(backward), *map(np.array, args), raises=False)
    assert HINTS[mistake] in found.rows[0].hint


@pytest.mark.ci
@pytest.mark.parametrize("mistake", [a for a in HINTS if a is not unflipped_constant])
def test_in_bulk(mistake):
    forward, backward, shapes = mistake(30_000)
    args = [normal(*shape, seed=i) for i, shape in enumerate(shapes)]
    assert HINTS[mistake] in report(with_rule(forward, backward), *args).rows[0].hint


def test_other_faults_get_none_of_these_hints():
    rng = np.random.default_rng(0)
    for shape in [(), (2,), (4, 3), (2, 3, 3)] * 5:
        x, factors = rng.normal(size=shape), rng.uniform(1.1, 2, shape)
        backward = lambda dy, x, factors=factors: dy * np.cos(x) * factors  # noqa: E731
        (row,) = jn.check_rule(np.sin, backward, x, raises=False).rows
        assert (row.verdict, row.hint) == ("wrong", "")
