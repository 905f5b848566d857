"""Large arrays, which are checked where they lie and in a fixed number of calls."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxnet as jn
from tests.check.rules import normal, report, row, with_rule

SIDE = 300  # with as many outputs, too large for ladders
X = np.random.default_rng(0).normal(size=(SIDE, SIDE))


def in_numpy(forward, backward, x, dtype=np.float32, **options):
    """A pair that takes one dtype only, and so has differences for its only witness."""

    def strict(x):
        if np.asarray(x).dtype != dtype:
            raise TypeError(f"only {dtype}")
        return forward(np.float32(x)).astype(dtype)

    def rule(dy, x):
        return backward(np.float32(dy), np.float32(x)).astype(dtype)

    return jn.check_rule(strict, rule, x.astype(dtype), raises=False, **options).rows[0]


def sine(spoil):
    return with_rule(jnp.sin, lambda g, x: (spoil(g * jnp.cos(x), g, x).astype(x.dtype),))


FAULTS = {
    "1.012 times": lambda dx, g, x: 1.012 * dx,
    "sign is flipped": lambda dx, g, x: -dx,
    "factor of 300": lambda dx, g, x: dx / SIDE,
    "transposed": lambda dx, g, x: dx.T,
    "from index 299 along axis 1": lambda dx, g, x: dx.at[:, -1].set(0),
    "gives zero where it is wrong": lambda dx, g, x: dx.at[5].set(0),
    "only zeros": lambda dx, g, x: 0 * dx,
    "dy is ignored": lambda dx, g, x: jnp.cos(x),
    "not linear": lambda dx, g, x: g.clip(-9, 9) * jnp.cos(x),
    "where the slope is finite": lambda dx, g, x: dx.at[5, 5].set(jnp.nan),
}


@pytest.mark.parametrize("hint", FAULTS)
def test_a_fault_beside_autodiff_is_named(hint):
    found = row(sine(FAULTS[hint]), jnp.bfloat16(X))
    assert found.verdict == "wrong"
    assert hint in found.hint


def test_every_entry_is_compared_with_autodiff():
    x = jnp.bfloat16(X)
    sound = row(sine(lambda dx, g, x: dx), x)
    assert (sound.verdict, sound.coverage) == ("ok", "entries")
    assert 2**-10 < sound.error < 2**-6
    found = row(sine(lambda dx, g, x: dx.at[7, 9].multiply(1.2)), x)
    assert (found.verdict, found.index) == ("wrong", (7, 9))
    assert found.hand / found.numeric == pytest.approx(1.2, rel=0.01)


def test_differences_check_autodiff_too():
    assert row(lambda x: x * jax.lax.stop_gradient(jnp.sin(x)), jnp.bfloat16(X)).verdict == "wrong"


def test_a_fault_in_many_small_entries_beside_a_few_large_ones():
    def loss(x):
        x = x.astype(jnp.float32)
        return (jax.nn.logsumexp(x, 1) - x[:, 0]).sum()

    def with_softmax_times(factor):
        def backward(g, x):
            dx = (factor * jax.nn.softmax(x.astype(jnp.float32))).at[:, 0].add(-1)
            return ((g * dx).astype(x.dtype),)

        return with_rule(loss, backward)

    x = normal(5, 30_000, dtype=jnp.bfloat16)
    assert [row(with_softmax_times(k), x).verdict for k in (1, 0.9)] == ["ok", "wrong"]


def test_a_nan_under_a_variant_counts_whatever_the_rooms():
    f = sine(lambda dx, g, x: dx.at[3, 3].divide(g[3, 3] * g[3, 4] * g[3, 5] != 0))
    assert "with zeros" in row(f, jnp.bfloat16(X)).cotangent


@settings(max_examples=6)
@given(st.sampled_from([np.float32, np.float16, jnp.bfloat16]), st.integers(0, 99))
def test_differences_alone_measure_the_error_in_length(dtype, seed):
    def backward(lost):
        return lambda dy, x: dy * np.cos(x) * (np.arange(SIDE) < SIDE - lost)[:, None]

    sound, found = (in_numpy(np.sin, backward(lost), X, dtype, seed=seed) for lost in (0, 6))
    assert (sound.verdict, sound.coverage) == ("ok", "length")
    assert found.verdict == "wrong"
    assert found.error == pytest.approx((6 / SIDE) ** 0.5, rel=0.5)
    assert "from index 294 along axis 0" in found.hint


def test_the_number_of_calls_does_not_grow_with_the_size():
    def calls(x):
        count = []
        found = in_numpy(
            lambda x: count.append(0) or np.tanh(x), lambda dy, x: dy / np.cosh(x) ** 2, x
        )
        assert found.verdict == "ok"
        return len(count)

    assert calls(np.tile(X, 4)) <= 1.2 * calls(X[:4]) < 120


def test_a_dropped_projection_shows_along_the_output():
    def norm(x):
        return x / np.sqrt((x * x).mean(1, keepdims=True))

    def backward(dy, x):
        return dy / np.sqrt((x * x).mean(1, keepdims=True))

    found = in_numpy(norm, backward, X.reshape(9, -1), jnp.bfloat16)
    assert (found.verdict, found.cotangent) == ("wrong", "along the output")


def test_a_large_offset_makes_no_gradient_of_zero():
    found = in_numpy(lambda x: np.sin(x) + 300, lambda dy, x: 1.1 * dy * np.cos(x), X, jnp.bfloat16)
    assert found.verdict != "ok"


def test_a_coarse_scalar_is_inconclusive_unless_its_gradient_shows_a_fault():
    def verdict(factor):
        pair = (lambda x: np.square(x).mean()), lambda dy, x: factor * dy * 2 * x / x.size
        return in_numpy(*pair, X, jnp.bfloat16).verdict

    assert [verdict(1), verdict(1.3)] == ["inconclusive", "wrong"]


@pytest.mark.parametrize(
    ("at_zero", "verdict"), [(0, "ok"), (1, "ok"), (3, "wrong"), (-1, "wrong")]
)
def test_any_subgradient_passes_at_exact_zeros(at_zero, verdict):
    def slope(x):
        return (x > 0) + at_zero * (x == 0)

    x = np.maximum(X, 0)
    assert in_numpy(lambda x: np.maximum(x, 0), lambda dy, x: dy * slope(x), x).verdict == verdict
    f = with_rule(lambda x: jnp.maximum(x, 0), lambda g, x: ((g * slope(x)).astype(x.dtype),))
    assert row(f, jnp.bfloat16(x)).verdict == verdict


def test_ties_are_paid_once():
    first = lambda dy, x: dy[:, None] * (np.arange(SIDE) == x.argmax(1)[:, None])  # noqa: E731
    every = lambda dy, x: dy[:, None] * (x == x.max(1, keepdims=True))  # noqa: E731
    assert in_numpy(lambda x: x.max(1), first, X.round()).excuses == ("kink",)
    assert "ties" in in_numpy(lambda x: x.max(1), every, X.round()).hint


def test_steps_that_climb_stairs_raise_no_alarm():
    assert report(lambda x: x + jnp.round(x, 3), jnp.bfloat16(X))
    assert in_numpy(lambda x: x // 0.01, lambda dy, x: 0 * dy, X).excuses == ("stairs",)
    assert in_numpy(lambda x: x.round(2), lambda dy, x: 0 * dy, X).verdict == "inconclusive"


def test_jumps_raise_no_alarm_in_half_precision():
    pair = (lambda x: x * (abs(x) > 0.5)), lambda dy, x: dy * (abs(x) > 0.5)
    assert in_numpy(*pair, X[:24], jnp.bfloat16).verdict != "wrong"


def test_a_pass_that_jumps_have_blurred_goes_on_to_ladders():
    found = in_numpy(lambda x: (5 * x + 3.14) % 6.28, lambda dy, x: 5.025 * dy, X[:16, :64])
    assert found.verdict == "wrong"


def only_bfloat16(f):
    def call(*args):
        if any(np.asarray(a).dtype != jnp.bfloat16 for a in args):
            raise TypeError("only bfloat16")
        return jax.tree.map(jnp.bfloat16.dtype.type, f(*map(np.float32, args)))

    return call


def test_a_small_output_whose_cotangent_is_ignored_does_not_pass():
    f = only_bfloat16(lambda x: (x, np.log(np.exp(x).sum(1)) / 100))
    assert not jn.check_rule(f, lambda dy, x: dy[0], X[:16].astype(jnp.bfloat16), raises=False)


@pytest.mark.parametrize(("weight", "verdict"), [(0, "ok"), (1e-4, "inconclusive")])
def test_only_an_unused_leaf_has_no_gradient_for_standing_still(weight, verdict):
    f, x = only_bfloat16(lambda x, w: x * (1 + weight * w)), X[:16].astype(jnp.bfloat16)
    found = jn.check_rule(f, lambda dy, x, w: (dy, 0 * w), x, x[0], raises=False)
    assert found.rows[1].verdict == verdict


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_kinks_that_rounding_inside_crosses(dtype):
    torch = pytest.importorskip("torch")
    torch.manual_seed(2)
    x, w, v = (
        torch.randn(n, 128).to(getattr(torch, dtype)).requires_grad_() for n in (999, 128, 32)
    )
    found = report(lambda x, w, v: (x @ w / 11 @ v.T / 11).relu(), x, w, v)
    assert found
    assert "kinks inside" in found.rows[0].excuses


def test_their_room_hides_no_fault_where_nothing_else_vouches_for_the_formula():
    w, v = (np.float32(normal(n, 64, seed=n)) / 8 for n in (SIDE, 8))

    def backward(dy, x):
        return 1.1 * (dy @ v * (x @ w > 0)) @ w.T

    def plain(x):
        return (jnp.maximum(x @ w, 0) @ v.T).astype(x.dtype)

    found = in_numpy(
        lambda x: np.maximum(x @ w, 0) @ v.T, backward, X, jnp.bfloat16, reference=plain
    )
    assert found.verdict != "ok"


def test_a_steep_part_far_away_is_no_leap():
    def backward(dy, x):
        return 1.1 * dy[:, None] * np.exp(x) / np.exp(x).sum(1, keepdims=True)

    assert (
        in_numpy(lambda x: np.log(np.exp(x).sum(1)), backward, np.tile(X, 2) + 10).verdict
        == "wrong"
    )


def test_a_sawtooth_is_not_taken_for_a_line():
    assert in_numpy(lambda x: x % 0.7, lambda dy, x: dy, X, np.float16).verdict != "wrong"


def test_strict_promotion():
    with jax.numpy_dtype_promotion("strict"):
        assert report(jnp.sin, jnp.float32(X))


@pytest.mark.ci
def test_a_bias_that_a_norm_cancels():
    def centred(x, bias):
        return (x + bias) - (x + bias).mean(0)

    found = row(centred, jnp.float32(X), normal(SIDE))
    assert found.verdict == "ok"


@pytest.mark.ci
def test_complex_numbers_and_rtol():
    z = jnp.complex64(X + 1j * X.T)
    assert report(jnp.exp, z)
    assert not report(with_rule(jnp.exp, lambda g, z: ((g * jnp.exp(z)).conj(),)), z)
    f = sine(lambda dx, g, x: 1.05 * dx)
    assert [row(f, jnp.bfloat16(X), rtol=r).verdict for r in (0.1, 0.03)] == ["ok", "wrong"]


@pytest.mark.ci
def test_shards_stay_where_they_are():
    mesh = jax.make_mesh((jax.device_count(),), ("rows",))

    def sharded_sine(x):
        assert jax.typeof(x).sharding.spec[0] == "rows"
        return jnp.sin(x)

    x = jax.device_put(normal(256, 512, dtype=jnp.bfloat16), jax.NamedSharding(mesh, jax.P("rows")))
    for factor, verdict in (1, "ok"), (1.1, "wrong"):
        f = with_rule(sharded_sine, lambda g, x, factor=factor: (factor * g * jnp.cos(x),))
        assert row(f, x).verdict == verdict


@pytest.mark.parametrize("factor", [1, 1.1])
def test_only_scalars_reach_numpy(factor):
    torch = pytest.importorskip("torch")
    from experiments.checkers.large import copies_to_numpy

    def in_torch(x):
        assert x.stride() == (1, 2 * SIDE)
        x.register_hook(lambda dx: factor * dx)
        return x.sin()

    tensor = torch.tensor(np.tile(X, 2)).bfloat16()[:, :SIDE].T.requires_grad_()
    state, array = torch.get_rng_state(), jnp.bfloat16(X)
    with copies_to_numpy() as sizes:
        rows = row(in_torch, tensor), row(sine(lambda dx, g, x: factor * dx), array)
        np.asarray(array)
    assert [found.verdict for found in rows] == 2 * ["ok" if factor == 1 else "wrong"]
    assert sizes[-1] == array.nbytes > 100 * sum(sizes[:-1])
    assert torch.equal(state, torch.get_rng_state())
