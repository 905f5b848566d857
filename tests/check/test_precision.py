"""A rule is held to the precision that its function is measured to have, and to no less."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxnet as jn
from tests.check.rules import normal, report, row, with_rule


@pytest.fixture
def torch():
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    return torch


def spoiled(f, factor):
    """`f` with the gradient of its first tensor times a factor."""

    def call(x, *rest):
        x.register_hook(lambda dx: factor * dx)
        return f(x, *rest)

    return call


def ten_bits(a):
    """float32 as tensor cores read it. Any other dtype stays."""
    fraction, exponent = np.frexp(a)
    return np.ldexp(np.round(fraction * 2**11) / 2**11, exponent) if a.dtype == np.float32 else a


def verdicts(forward, backward, *args, factor=1.05, **options):
    """Of a NumPy pair, and of the same with its first gradient times a factor."""

    def verdict(factor):
        def rule(*args):
            first, *rest = backward(*map(np.asarray, args))
            return (factor * first).astype(first.dtype), *rest

        untraced = lambda *args: forward(*map(np.asarray, args))  # noqa: E731
        return jn.check_rule(untraced, rule, *args, raises=False, **options).verdict

    return [verdict(1), verdict(factor)]


def arrays(*shapes, dtype=np.float32):
    return [np.asarray(normal(*shape, seed=i), dtype) for i, shape in enumerate(shapes)]


@pytest.mark.parametrize("reference", [None, jnp.matmul])
@pytest.mark.parametrize("rows", [3, 200])
@pytest.mark.parametrize("scale", [1, 0])
def test_products_in_tf32(reference, rows, scale):
    def product(a, b):
        return ten_bits(a) @ ten_bits(b)

    def backward(dy, x, w):
        return product(dy, w.T), product(x.T, dy)

    x, w = arrays((rows, 8), (8, 4))
    assert verdicts(product, backward, scale * x, w, reference=reference) == ["ok", "wrong"]


def test_a_rule_in_tf32_is_wrong_for_a_function_in_float32():
    def backward(dy, x, w):
        return ten_bits(dy) @ ten_bits(w).T, x.T @ dy

    assert verdicts(np.matmul, backward, *arrays((5, 8), (8, 4))) == ["wrong", "wrong"]


@pytest.mark.parametrize("dtype", [np.float64, np.float32, np.float16])
@pytest.mark.parametrize("reference", [None, jnp.tanh])
def test_a_step_in_float32_whatever_the_dtype(dtype, reference):
    def forward(x):
        return np.tanh(np.float32(x)).astype(x.dtype)

    def backward(dy, x):
        return (dy / np.cosh(np.float32(x)).astype(x.dtype) ** 2,)

    (x,) = arrays((20,), dtype=dtype)
    assert verdicts(forward, backward, x, reference=reference) == ["ok", "wrong"]


def test_a_rule_without_a_trace_may_approximate_below_the_users_rounding():
    def backward(dy, x):
        return (dy * np.cos(x) * (1 + 3e-6),)

    assert verdicts(np.sin, backward, *arrays((9,)), factor=1.0002) == ["ok", "wrong"]


def test_sums_in_no_fixed_order_are_noise_but_dropout_is_not():
    rng = np.random.default_rng(0)

    def total(x):
        return rng.permuted(x * x, axis=1).cumsum(1)[:, -1]

    (x,) = arrays((4, 300))
    assert verdicts(total, lambda dy, x: (2 * dy[:, None] * x,), x) == ["ok", "wrong"]
    dropout = lambda x: x * (rng.random(x.shape) > 0.01)  # noqa: E731
    assert verdicts(dropout, lambda dy, x: (dy,), x) == 2 * ["inconclusive"]


def test_rounding_where_the_gradient_is_exactly_zero():
    def forward(x):
        if x.dtype != np.float32:
            raise TypeError("only float32")
        return x.cumsum() - x[0]

    def plain(x):
        return jnp.cumsum(x.at[0].set(0))

    def backward(dy, x):
        dx = dy[::-1].cumsum()[::-1]
        return (np.concatenate([dx[:1] - dy.cumsum()[-1], dx[1:]]),)

    assert verdicts(forward, backward, *arrays((200,)), reference=plain) == ["ok", "wrong"]


@pytest.mark.parametrize("has_reference", [False, True])
def test_autocast_with_a_float32_result(torch, has_reference):
    def plain(x, w):
        return (x @ w).tanh()

    def mixed(x, w):
        with torch.autocast("cpu", torch.bfloat16):
            return plain(x, w).float()

    args = [torch.randn(shape).requires_grad_() for shape in [(16, 8), (8, 4)]]
    found = [
        report(spoiled(mixed, k), *args, reference=plain if has_reference else None)
        for k in (1, 1.1)
    ]
    assert [a.verdict for a in found] == ["ok", "wrong"]


def test_autocast_that_a_mean_averages_away(torch):
    def plain(x, w):
        return (x @ w).to(x.dtype).square().mean()

    x, w = (torch.randn(n, 128).requires_grad_() for n in (1024, 128))
    assert report(torch.autocast("cpu", torch.bfloat16)(plain), x, w, reference=plain)


def test_what_a_rule_saves_for_itself_sets_no_tolerance(torch):
    class Sine(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x.cos().bfloat16())
            return x.sin()

        @staticmethod
        def backward(ctx, dy):
            return dy * ctx.saved_tensors[0]

    assert not report(Sine.apply, torch.randn(20, requires_grad=True))


BUILT_IN = {
    "gelu's tail": lambda t: (t.nn.functional.gelu, t.linspace(-12, 6, 90)),
    "eps by dtype": lambda t: (t.nn.RMSNorm(16), 0.02 * t.randn(4, 16)),
    "a sine far out": lambda t: (t.sin, t.tensor([3e7])),
}


@pytest.mark.parametrize("case", BUILT_IN)
def test_pytorchs_own_operators(torch, case):
    f, x = BUILT_IN[case](torch)
    assert report(f, x.requires_grad_())
    assert not report(spoiled(f, 1.01), x)


def test_an_eps_that_shows_only_at_zeros(torch):
    assert report(torch.nn.RMSNorm(2), torch.zeros(1, 2, requires_grad=True)).verdict != "wrong"


def test_floor_division(torch):
    x, y = (5 * torch.randn(2, 4, 5)).requires_grad_()
    assert report(lambda x, y: torch.div(x, y, rounding_mode="floor"), x, y)
    assert verdicts(np.floor, lambda dy, x: (dy,), *arrays((9,)))[0] == "wrong"


def test_a_logit_at_both_ends_behind_a_callback():
    def logit(factor):
        forward = lambda p: jax.pure_callback(lambda p: np.log(p) - np.log1p(-p), p, p)  # noqa: E731
        return with_rule(forward, lambda g, p: (factor * g / (p * (1 - p)),))

    p = jnp.array([3e-7, 0.3, 0.5, 1 - 5e-5])
    assert [row(logit(k), p).verdict for k in (1, 1.02)] == ["ok", "wrong"]


@pytest.mark.parametrize("tolerance", [1e-4, 1e-6])
def test_a_solver_without_a_trace_that_is_right_to_its_tolerance(tolerance):
    def solve(a):
        z = 0 * a
        while np.abs(z - (z := np.cos(a * z))).max() > tolerance:
            pass
        return z

    def backward(dy, a):
        z = solve(a)
        return (-dy * z * np.sin(a * z) / (1 + a * np.sin(a * z)),)

    assert verdicts(solve, backward, np.float32([[0.2], [0.3], [0.25]])) == ["ok", "wrong"]


@pytest.mark.parametrize("traced", [True, False])
def test_a_rule_that_rounds_a_prediction_where_its_function_does_not(traced):
    x, w, noise = (normal(200, dtype=jnp.bfloat16, seed=seed) for seed in range(3))
    w, target = np.float32(w), np.float32(x) * np.float32(w) * (1 + np.float32(noise) / 100)
    as_given = (lambda x: x) if traced else np.asarray

    def wide(x):
        return as_given(x).astype(jnp.promote_types(x.dtype, np.float32))

    def loss(x):
        return ((wide(x) * w - target) ** 2).mean() / 2

    def verdict(rounds):
        def backward(dy, x):
            prediction = wide(x) * w
            prediction = prediction.astype(x.dtype) if rounds else prediction
            return (dy * (wide(prediction) - target) * w / 200).astype(x.dtype)

        return jn.check_rule(loss, backward, x, raises=False).verdict

    assert [verdict(False), verdict(True)] == ["ok", "wrong"]


def test_a_rule_runs_under_the_users_matmul_precision():
    seen = set()

    def backward(g, x):
        seen.add((x.dtype.name, jax.config.jax_default_matmul_precision))
        return (g * jnp.cos(x),)

    with jax.default_matmul_precision("bfloat16"):
        assert report(with_rule(jnp.sin, backward), normal(3, dtype=jnp.bfloat16))
    assert seen == {("bfloat16", "bfloat16"), ("float32", "highest")}
