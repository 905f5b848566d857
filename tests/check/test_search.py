from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxnet as jn
from tests.check.rules import normal, report, with_rule

QUICK = {"budget": 64, "raises": False}


def fails_when_pasted(found, **names):
    with pytest.raises(jn.GradientError):
        eval(found.line, {"jax": jax, "jn": jn, "jnp": jnp, "np": np, **names})
    return True


def test_a_zero_is_found_shrunk_and_written_down():
    f = with_rule(jnp.prod, lambda g, x: (g * jnp.nan_to_num(x.prod() / x),))
    found = jn.search(f, normal(5), **QUICK)
    assert found.found == "the gradient is wrong when args[0][0] = 0"
    assert found.args[0].tolist() == [0]
    assert not report(f, *found.args)
    assert fails_when_pasted(found, f=f)
    assert found.line in str(found)


def test_where_narrows_the_domain_and_the_report_says_what_was_tried():
    f = with_rule(jnp.abs, lambda g, x: (g,))
    assert not jn.search(f, jnp.arange(1.0, 4), **QUICK)
    found = jn.search(f, jnp.arange(1.0, 4), where=lambda x: x > 0, budget=32)
    assert found.args is None
    assert "tiny and huge scales" in found.rows[-1].hint
    with pytest.raises(ValueError, match="inside the domain"):
        jn.search(f, -jnp.ones(2), where=lambda x: x > 0)


def test_a_search_that_finds_no_point_in_the_domain_says_nothing():
    shares = jnp.array([0.2, 0.3, 0.5])
    found = jn.search(jnp.log, shares, where=lambda p: p.sum() == 1, **QUICK)
    assert found.verdict == "inconclusive"
    assert "outside the domain" in found.rows[-1].hint


@pytest.mark.ci
def test_a_block_of_thousands_is_read_from_the_program():
    f = with_rule(jnp.exp, lambda g, x: (g * jnp.exp(x) * (jnp.arange(len(x)) < 20_480),))
    assert jn.search(f, normal(5), raises=False).args[0].shape == (20_481,)


def test_a_threshold_is_read_from_the_program():
    f = with_rule(lambda x: jnp.clip(x, -6.3, 6.3), lambda g, x: (g * (abs(x) < 6.4),))
    assert 6.3 < abs(jn.search(f, normal(4), **QUICK).args[0].item()) < 6.4


@pytest.mark.ci
def test_sizes_that_must_change_together():
    def backward(g, a, b):
        return g @ b.T, a.T @ g * (a.shape[1] <= 100)

    found = jn.search(with_rule(jnp.matmul, backward), normal(4, 4), normal(4, 4), raises=False)
    assert [a.shape for a in found.args] == [(1, 101), (101, 1)]


@pytest.mark.ci
def test_indices_repeat_but_stay_inside_the_table():
    def lookup(how):
        def backward(g, table, ids):
            return getattr(jnp.zeros_like(table).at[ids], how)(g), None

        return (
            with_rule(lambda table, ids: table[ids], backward),
            normal(9, 2),
            jnp.array([8, 2, 5]),
        )

    ids = jn.search(*lookup("set"), **QUICK).args[1]
    assert ids.tolist() == [ids[0]] * 2
    assert jn.search(*lookup("add"), **QUICK)


def test_a_fault_under_vmap_alone():
    double = jax.custom_batching.custom_vmap(lambda g: 2 * g)
    double.def_vmap(lambda size, batched, g: (2 * g[::-1], True))
    f = with_rule(lambda x: 2 * x, lambda g, x: (double(g),))
    found = jn.search(f, normal(3), budget=2, raises=False)
    assert found.found.endswith("only under vmap")
    assert fails_when_pasted(found, f=f)


def test_a_numpy_pair_and_the_same_points_for_a_seed():
    def largest(x):
        return np.asarray(x).max()

    def backward(dy, x):
        return dy * (x == x.max())

    first, again = (jn.search(largest, np.arange(5.0), backward=backward, **QUICK) for _ in "ab")
    assert first.line == again.line
    assert first.args[0].tolist() == [first.args[0][0]] * 2
    assert fails_when_pasted(first, largest=largest, backward=backward)


def test_a_pytorch_function():
    torch = pytest.importorskip("torch")
    x = torch.tensor([[1.0, 2], [3, 4]], requires_grad=True)
    f = lambda x: (x * x).sum(1).sqrt() * x[:, 0]  # noqa: E731
    found = jn.search(f, x, **QUICK)
    assert not found.args[0].any()
    assert fails_when_pasted(found, f=f, torch=torch)


@dataclass(frozen=True)
class Softplus(jn.Layer):
    def forward(self, params, x, mode):
        return jnp.logaddexp(x, 0), x

    def backward(self, params, saved, dy):
        return {}, dy * jnp.exp(saved) / (1 + jnp.exp(saved))


@pytest.mark.ci
def test_a_layer_and_an_objective():
    net, x = jn.chain(jn.Dense(2), Softplus()), normal(3, 4)
    params, objective = net.init(jax.random.key(0), x), jn.Objective(net, jn.MeanSquaredError())
    for found in (
        jn.search(net, params, x, **QUICK),
        jn.search(objective, params, (x, x[:, :2]), **QUICK),
    ):
        assert {row.rule for row in found.rows if row.verdict == "wrong"} == {"softplus_0"}
        assert fails_when_pasted(found, layer=net, objective=objective)


@pytest.mark.ci
def test_a_right_rule_raises_no_alarm():
    assert jn.search(
        lambda x, w: jax.nn.softmax(x @ w) @ w.T, normal(3, 4), normal(4, 2), budget=160
    )


def test_misuse_names_its_cause():
    with pytest.raises(ValueError, match="budget"):
        jn.search(jnp.sin, normal(2), budget=0)
    with pytest.raises(TypeError, match="two arguments"):
        jn.search(jn.Tanh(), normal(2))
    assert jn.search(jnp.log, -jnp.ones(2), raises=False).verdict == "inconclusive"


def test_an_ignored_label_is_tried_only_where_the_code_knows_of_one():
    def backward(g, z, t):
        return jnp.zeros_like(z).at[t % len(z)].add(g), None

    labels = jnp.array([0, 2, 1])
    masked = with_rule(lambda z, t: jnp.where(t == -100, 0, z[t]), backward)
    assert jn.search(masked, normal(4), labels, budget=2, raises=False).found.endswith("holds -100")
    assert jn.search(lambda z, t: z[t], normal(4), labels, budget=2)


def test_vmap_over_another_axis():
    flip = jax.extend.core.Primitive("flip")
    flip.def_abstract_eval(lambda g: g)
    jax.interpreters.mlir.register_lowering(
        flip, jax.interpreters.mlir.lower_fun(lambda g: g[..., ::-1], multiple_results=False)
    )
    jax.interpreters.batching.primitive_batchers[flip] = lambda g, axes: (flip.bind(*g), *axes)
    f = with_rule(lambda x: x[::-1], lambda g, x: (flip.bind(0 * x + g),))
    assert jn.search(f, normal(4), budget=2, raises=False).found.endswith("only under vmap")
