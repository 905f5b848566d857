"""Bare pairs in NumPy, JAX and PyTorch, and what `torch.autograd` does."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxnet as jn
from tests.check.rules import normal, report

X, W = np.float64(normal(4, 3)), np.float64(normal(3, 2, seed=1))


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


def verdicts(found):
    return {row.leaf: row.verdict for row in found.rows}


@pytest.mark.parametrize("kind", [np.asarray, np.float32, jnp.asarray])
def test_a_pair_is_blamed_by_the_names_of_its_parameters(kind):
    def forward(x, w, rows):
        return (x @ w)[rows]

    def backward(dy, x, w, rows):
        dz = kind(np.eye(4)[rows].T) @ dy
        return dz @ w.T, 2 * x.T @ dz, None

    found = jn.check_rule(forward, backward, kind(X), kind(W), np.array([0, 0, 3]), raises=False)
    assert verdicts(found) == {"x": "ok", "w": "wrong"}
    assert "2 times" in found.rows[1].hint


def test_a_dropped_gradient_passes_at_no_rtol():
    pair = np.dot, lambda dy, x, w: (np.dot(dy, w.T), np.zeros_like(w))
    found = jn.check_rule(*pair, 1e-3 * X, W, rtol=0.01, raises=False).rows[1]
    assert (found.verdict, found.error) == ("wrong", pytest.approx(1))


def test_misuse_of_a_pair_names_its_cause():
    with pytest.raises(ValueError, match="no gradient for argument 1"):
        jn.check_rule(np.multiply, lambda dy, x, k: (dy * k, None), X, 2.0)
    with pytest.raises(TypeError) as caught:
        jn.check_vjp(np.tanh, X)
    assert "check_rule" in caught.value.__notes__[-1]


def test_a_pair_may_work_in_place():
    assert jn.check_rule(lambda x: np.square(x, out=x), lambda dy, x: 2 * dy * x, X)


def test_integer_tensors_are_left_as_they_were(torch):
    count = torch.zeros(1, dtype=torch.int64)
    assert report(lambda x, n: x * n.add_(1), torch.ones(2, requires_grad=True), count)
    assert not count.any()


def function(torch, forward, backward):
    class Rule(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return forward(x)

        @staticmethod
        def backward(ctx, dy):
            return backward(dy, *ctx.saved_tensors)

    return Rule.apply


@pytest.mark.parametrize("dtype", ["float64", "float32", "bfloat16", "float16"])
def test_an_autograd_function_that_computes_in_float32(torch, dtype):
    def silu(factor):
        def backward(dy, x):
            s = x.float().sigmoid()
            return (factor * dy * s * (1 + x.float() * (1 - s))).to(x.dtype)

        return function(torch, lambda x: (x.float() * x.float().sigmoid()).to(x.dtype), backward)

    x = torch.tensor(X, dtype=getattr(torch, dtype), requires_grad=True)
    (wrong,) = report(silu(1.03), x).rows
    assert (wrong.rule, wrong.leaf, wrong.verdict) == ("Rule", "x", "wrong")
    assert report(silu(1), x)
    assert x.grad is None


def test_only_what_requires_a_gradient_is_checked(torch):
    def f(x, w):
        return *(x @ w).max(1), x.detach() * 2

    x, w = torch.tensor(X).float().requires_grad_(), torch.tensor(W).float()
    (found,) = jn.check_vjp(f, x, w).rows
    assert found.resolution < 1e-5 * found.scale  # the constant was widened too
    assert "requires a gradient" in report(f, x.detach(), w).rows[0].hint


def test_a_module_is_widened_and_left_as_it_was(torch):
    torch.manual_seed(0)
    module = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.BatchNorm1d(3)).bfloat16()
    assert jn.check_vjp(module, torch.tensor(X).bfloat16().requires_grad_())
    assert not module[1].running_mean.any()


def test_complex_tensors_second_order_and_a_reference(torch):
    z = torch.tensor(X[0] + 1j * X[1], requires_grad=True)
    assert jn.check_vjp(lambda z: z.exp() * z.abs(), z)
    assert jn.check_rule(torch.exp, lambda dy, z: dy * z.exp().conj(), z)
    frozen = function(torch, torch.sin, lambda dy, x: dy * x.detach().cos())
    found = report(frozen, torch.tensor(X, requires_grad=True), order=2, reference=torch.sin)
    assert [row.verdict for row in found.rows] == ["ok", "wrong", "ok"]
    assert found.rows[0].autodiff == pytest.approx(found.rows[0].hand)


def test_arguments_keep_their_sharding():
    mesh = jax.make_mesh((1,), ("rows",))
    rows = jax.NamedSharding(mesh, jax.P("rows"))

    def f(x):
        assert jax.typeof(x).sharding.spec[0] == "rows"
        return jax.shard_map(jnp.sin, out_specs=jax.P("rows"))(x)

    with jax.set_mesh(mesh):
        (found,) = jn.check_vjp(f, jax.device_put(normal(4), rows)).rows
    assert found.resolution < 1e-6
