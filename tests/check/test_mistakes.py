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
    constant_statistics: "through the mean and the variance of the input, over axis 0",
    constant_root: "through the root mean square of the input, over axis 2",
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


def softmax(x):
    return np.exp(x) / np.exp(x).sum(1, keepdims=True)


@pytest.mark.parametrize(
    ("forward", "backward", "scale", "hint"),
    [
        (softmax, lambda dy, x: dy * softmax(x) * (1 - softmax(x)), 1, "overwritten"),
        (lambda x: np.cumsum(x, 1), lambda dy, x: dy, 1, "overwritten"),
        (lambda x: np.sin(x / 255), lambda dy, x: dy * np.sin(x / 255) / 255, 100, "belongs"),
    ],
)
def test_a_fault_that_only_looks_like_one_of_them(forward, backward, scale, hint):
    x = scale * np.array(normal(4, 2), float)
    assert hint not in jn.check_rule(forward, backward, x, raises=False).rows[0].hint


def test_what_a_hint_could_not_try_is_not_reported():
    def log(x):
        assert (np.asarray(x) > 0).all()
        return np.log(x)

    found = jn.check_rule(log, lambda dy, x: dy * log(x), np.linspace(0.3, 0.9, 5), raises=False)
    assert (found.verdict, found.skipped) == ("wrong", ())


def test_a_factor_in_one_part():
    f = with_rule(jnp.sin, lambda g, x: ((g * jnp.cos(x)).at[2].multiply(-1),))
    assert (
        report(f, normal(4, 5)).rows[0].hint == "where the gradient is wrong, its sign is flipped"
    )


def test_other_faults_get_none_of_these_hints():
    rng = np.random.default_rng(0)
    for shape in [(), (2,), (4, 3), (2, 3, 3)] * 5:
        x, factors = rng.normal(size=shape), rng.uniform(1.1, 2, shape)
        backward = lambda dy, x, factors=factors: dy * np.cos(x) * factors  # noqa: E731
        (row,) = jn.check_rule(np.sin, backward, x, raises=False).rows
        assert (row.verdict, row.hint) == ("wrong", "")
