import inspect
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import Mesh, PartitionSpec

import jaxnet as jn
from jaxnet.check.finite import births_in_gradient, births_in_results, check_finite

X = np.float32([[3, 4], [0, 0], [-1, 2]])


def marked(f, mark="# here"):
    """`file:line` of the line of a function that bears a mark."""
    lines, first = inspect.getsourcelines(f)
    (offset,) = (i for i, line in enumerate(lines) if line.rstrip().endswith(mark))
    return f"test_finite.py:{first + offset}"


def rows_of(f, *args):
    report = check_finite(f, *args, raises=False)
    assert report.verdict == "wrong"
    return report.rows


def lengths(x):
    harmless = jnp.where(x[..., 0] > -0.5, jnp.log(x[..., 0] + 0.5), 0)
    return harmless + jnp.linalg.norm(x, axis=-1)  # here


def sharded(f, x):
    rows = PartitionSpec("i")
    return jax.shard_map(f, mesh=Mesh(jax.devices()[:1], ("i",)), in_specs=rows, out_specs=rows)(x)


def looped(f, x):
    return lax.while_loop(lambda c: c[0] < 3, lambda c: (c[0] + 1, c[1] + f(x[c[0]])), (0, 0.0))[1]


WRAPPERS = {
    "plain": (lambda f, x: f(x), "at entry [1]"),
    "jit": (lambda f, x: jax.jit(f)(x), "at entry [1]"),
    "vmap": (lambda f, x: jax.vmap(f)(x), "at entry [1]"),
    "checkpoint": (lambda f, x: jax.checkpoint(f)(x), "at entry [1]"),
    "cond": (lambda f, x: lax.cond(x[0, 0] > 0, f, lambda x: x[:, 0], x), "at entry [1]"),
    "scan": (lax.map, "in iteration 1 "),
    "while": (looped, "in iteration 1 "),
    "shard_map": (sharded, "at entry [1, 0]"),
}


@pytest.mark.ci
@pytest.mark.parametrize(("wrap", "where"), WRAPPERS.values(), ids=WRAPPERS)
def test_the_norm_of_zero_is_found_inside_each_transformation(wrap, where):
    def loss(x):
        return wrap(lengths, x).sum()

    (row,) = rows_of(loss, X)
    assert row.rule == f"sqrt at {marked(lengths)}"
    for words in ("jnp.linalg.norm(x, axis=-1)", "sqrt(0)", where, "no finite slope at 0"):
        assert words in row.hint
    assert check_finite(loss, X + np.float32([0, 1]))


def hidden_branch(x):
    return jnp.where(x > 0, jnp.sqrt(x), 0).sum()  # here


def overflow_before_a_mask(x):
    growth = jnp.exp(30 * x)  # here
    return jnp.where(x < 1, 2 * growth, 0).sum()


def sigmoid_by_hand(x):
    growth = jnp.exp(30 * x)  # here
    return (growth / (1 + growth)).sum()


def softmax_over_nothing(x):
    weights = jax.nn.softmax(x + jnp.where(x != 0, 0, -jnp.inf))  # here
    return jnp.where(x != 0, weights * x, 0).sum()


def entropy(x):
    logs = jnp.log(abs(x))  # here
    return (abs(x) * logs).sum()


def mean_of_none(x):
    share = 1 / (x > 9).sum()  # here
    return (x * (x > 9) * share).sum()


def angle(x):
    return jnp.arccos(x / 4).sum()  # here


def missing_labels(x):
    labels = np.float32([np.nan, 1])
    misses = x - labels  # here
    return jnp.where(np.isnan(labels), 0, misses**2).sum()


def sorted_first(x):
    roots = jnp.sqrt(x + 0.5)  # here
    return (jnp.sort(roots.ravel())[-1] * x).sum()


def exploding(x):
    def step(h, _):
        return 1e4 * jnp.sin(h), None  # here

    return lax.scan(step, x, length=40)[0].sum()


PATTERNS = [
    (hidden_branch, "sqrt", "A where hides"),
    (overflow_before_a_mask, "exp", "overflows before a mask"),
    (sigmoid_by_hand, "exp", "exp(90) is inf, at entry [0, 0]. It overflows."),
    (softmax_over_nothing, "sub", "softmax over nothing"),
    (entropy, "log", "log(0) is -inf"),
    (mean_of_none, "div", "div(1, 0) is inf"),
    (angle, "acos", "acos(1)"),
    (missing_labels, "sub", "came in with a constant"),
    (sorted_first, "sqrt", "sqrt(-0.5) is nan, at entry [2, 0]"),
    (exploding, "mul", "has grown"),
]


@pytest.mark.parametrize(("f", "operation", "words"), PATTERNS)
def test_each_pattern_is_blamed_on_its_line_alone(f, operation, words):
    assert not np.isfinite(jax.grad(f)(X)).all()
    (row,) = rows_of(f, X)
    assert row.rule == f"{operation} at {marked(f)}"
    assert words in row.hint


def test_of_two_nans_in_one_array_only_the_one_that_reaches_the_gradient_is_followed():
    def loss(x):
        dropped = jnp.log(x[2] - 5)
        kept = jnp.log(x[0] - 3.5)  # here
        return jnp.sum(jnp.concatenate([dropped, kept])[2:] ** 2)

    (row,) = rows_of(loss, X)
    assert (row.rule, row.index) == (f"log at {marked(loss)}", (0,))


def test_every_birthplace_is_listed_and_the_earliest_first():
    def loss(x):
        first = jnp.sqrt(x * x)  # here
        return jnp.cbrt(first).sum()  # and here

    expected = [f"sqrt at {marked(loss)}", f"cbrt at {marked(loss, '# and here')}"]
    assert [row.rule for row in rows_of(loss, X)] == expected
    assert not check_finite(loss, X, inexact=["sqrt"], raises=False)
    assert check_finite(loss, X, inexact=["sqrt", expected[1]])
    with pytest.raises(jn.GradientError, match="cbrt"):
        check_finite(loss, X)


def test_nested_and_reversed_loops_count_their_iterations():
    def loss(x):
        inner = partial(lax.map, lambda entry: jnp.sqrt(abs(entry)))
        return lax.scan(lambda c, row: (c + inner(row).sum(), None), 0.0, x, reverse=True)[0]

    (row,) = rows_of(loss, jnp.ones((40, 2)).at[37, 1].set(0))
    assert "iteration 1 of the loop, in iteration 37 of the loop around that" in row.hint


def test_a_line_inside_a_hand_written_rule():
    def backward(x, g):
        return (g * x / abs(x),)  # here

    size = jax.custom_vjp(lambda x: abs(x))
    size.defvjp(lambda x: (abs(x), x), backward)
    (row,) = rows_of(size, X)
    assert (row.rule, row.index) == (f"div at {marked(backward)}", (1, 0))


def test_a_rule_that_mends_the_slope_is_believed():
    root = jax.custom_jvp(lambda x: jnp.sqrt(abs(x)))
    root.defjvps(lambda t, y, x: t * jnp.sign(x) / jnp.where(y > 0, 2 * y, 1))
    assert check_finite(root, X)


def test_a_nan_argument_is_named():
    (row,) = rows_of(lambda params: (params["w"] ** 2).sum(), {"w": jnp.array([1, jnp.nan])})
    assert "came in with params['w']" in row.hint


def test_a_nan_value_fails_though_its_gradient_is_finite():
    (row,) = rows_of(lambda x: jnp.log(x - 0.5).sum(), X)
    assert row.rule.startswith("log at ")
    assert "reaches the value" in row.hint
    assert check_finite(lambda x: jnp.where(x > 0, x, -jnp.inf), X)


def test_what_cannot_be_checked():
    assert check_finite(lambda x, key: (x * x, x.argmax(), key), X, jax.random.key(0))
    assert check_finite(lambda n: n * 2.0, jnp.arange(3), raises=False).verdict == "inconclusive"
    with pytest.raises(TypeError, match="tracers"):
        jax.jit(partial(check_finite, jnp.sin))(X)


def test_the_inner_functions_take_a_cotangent_or_a_gradient_written_by_hand():
    def by_hand(x):
        return x / jnp.sqrt((x * x).sum(-1, keepdims=True))  # here

    assert [row.rule for row in births_in_results(by_hand, X)] == [f"div at {marked(by_hand)}"]
    assert births_in_results(by_hand, X + 1) == []
    assert births_in_gradient(lambda x: 1e30 * x, X, cotangents=[np.ones_like(X)]) == []
    assert len(births_in_gradient(lambda x: 1e30 * x, X, cotangents=[1e30 * X])) == 1


def test_a_rule_that_jax_refuses_raises_its_own_error():
    f = jax.custom_vjp(lambda x: x.sum())
    f.defvjp(lambda x: (x.sum(), None), lambda _, g: (g,))
    with pytest.raises(ValueError, match="shape"):
        jn.check_finite(f, jnp.ones(3))
