import jax
import jax.numpy as jnp
import pytest

import jaxnet as jn
from tests.check.rules import normal, row, with_rule


def test_a_dropped_term_is_traced_to_its_line():
    def gated(x):
        return x * jnp.tanh(x)

    hint = row(with_rule(gated, lambda g, x: (g * jnp.tanh(x),)), normal(6)).hint
    assert hint.endswith(f"through tanh at test_hints.py:{gated.__code__.co_firstlineno + 1}")


@pytest.mark.parametrize(
    ("reduce", "hint"),
    [
        (lambda g: g[:, :, 0], "a sum over axis 1 of the output is missing: of the 3 heads"),
        (lambda g: g.mean(2), "factor of 3, which is how many heads or rows share each entry"),
    ],
)
def test_heads_that_are_not_summed(reduce, hint):
    f = with_rule(lambda k: jnp.repeat(k, 3, 1), lambda g, k: (reduce(g.reshape(5, 2, 3, 4)),))
    assert hint in row(f, normal(5, 2, 4)).hint


def test_a_skipped_block_is_placed_by_its_index():
    covered = (jnp.arange(24) < 18).reshape(2, 12)
    f = with_rule(jnp.exp, lambda g, x: (g * jnp.exp(x) * covered,))
    assert "from entry [1, 6] on" in row(f, normal(2, 12, dtype=jnp.bfloat16)).hint


def test_a_nan_is_traced_to_its_birth():
    def length(x):
        return jnp.sqrt((x * x).sum()) * x[0]

    assert "born in sqrt at test_hints.py" in row(length, jnp.zeros(2)).hint


def test_leaves_go_by_name_and_inexact_by_either():
    @jax.custom_vjp
    def attend(q, cache):
        return q * cache["k"]

    attend.defvjp(lambda q, c: (q * c["k"], (q, c)), lambda r, g: (g * r[1]["k"], {"k": g}))
    for name in ("cache['k']", "args[1]['k']"):
        rows = jn.check_vjp(attend, normal(3), {"k": normal(3)}, inexact=[name]).rows
        assert [(r.leaf, r.verdict) for r in rows] == [("q", "ok"), ("cache['k']", "inexact")]
