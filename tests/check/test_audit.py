import inspect
from functools import partial

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from jax.experimental import pallas
from jax.extend.core import Primitive
from jax.interpreters import ad, mlir
from jax.sharding import Mesh, PartitionSpec

import jaxnet as jn

X = np.random.default_rng(0).normal(size=(3, 4)).astype(np.float32)


@jax.custom_vjp
def good(x):
    return jnp.sin(x)


good.defvjp(lambda x: (good(x), x), lambda x, g: (g * jnp.cos(x),))


@jax.custom_vjp
def bad_above_ten(x):
    return x * x / 2


bad_above_ten.defvjp(lambda x: (x * x / 2, x), lambda x, g: (g * jnp.minimum(x, 10),))


def verdicts(report):
    return {row.rule.split()[0]: row.verdict for row in report.rows}


def scanned(f, x):
    return lax.scan(lambda c, row: (c + x[0] * 0, f(row) + c), x[0] * 0, x, reverse=True)[1]


def looped(f, x):
    return lax.while_loop(lambda c: c[0] < 2, lambda c: (c[0] + 1, f(x) + c[1]), (0, x * 0))[1]


def through_a_ref(f, x):
    store = jax.new_ref(jnp.zeros_like(x))
    lax.fori_loop(0, len(x), lambda i, _: jax.ref.addupdate(store, i, x[i]), None)
    store[...] = f(store[...])
    return jax.freeze(store)


def sharded(f, x):
    rows = PartitionSpec("i")
    return jax.shard_map(f, mesh=Mesh(jax.devices()[:1], ("i",)), in_specs=rows, out_specs=rows)(x)


WRAPPERS = {
    "ref": through_a_ref,
    "shard_map": lambda f, x: sharded(partial(scanned, f), x),
    "pmap": lambda f, x: jax.pmap(f)(x[None])[0],
    "jit": lambda f, x: jax.jit(f)(x),
    "vmap": lambda f, x: jax.vmap(f)(x),
    "checkpoint": lambda f, x: jax.checkpoint(f)(x),
    "cond": lambda f, x: lax.cond(x.sum() < 1e9, f, jnp.negative, x),
    "scan": scanned,
    "while": looped,
    "nested": lambda f, x: jax.jit(partial(scanned, jax.checkpoint(jax.vmap(f))))(x),
}


@pytest.mark.ci
@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
def test_rules_are_found_inside_each_transformation(wrap):
    def loss(x):
        return wrap(bad_above_ten, 20 * wrap(good, x)).sum()

    assert verdicts(jn.audit(loss, X, raises=False)) == {"good": "ok", "bad_above_ten": "wrong"}


def test_a_rule_is_named_by_file_and_line_and_judged_at_its_real_values():
    (row,) = jn.audit(lambda x: bad_above_ten(jnp.tanh(x)), 100 * X).rows
    line = inspect.getsourcelines(bad_above_ten.fun)[1]
    assert row.rule.startswith("bad_above_ten at ")
    assert row.rule.endswith(f"test_audit.py:{line}")


def test_one_extreme_step_of_a_long_loop_is_checked():
    steps = jnp.ones(100).at[37].set(11)
    assert not jn.audit(lambda x: lax.map(bad_above_ten, x), steps, raises=False)
    (row,) = jn.audit(lambda x: lax.map(good, x), steps).rows
    assert "of 100 calls" in row.hint


def test_members_of_a_vmapped_loop_stop_in_their_own_time():
    def count_up(x):
        return lax.while_loop(lambda x: x < 8, lambda x: x + 1 + 0 * good(x), x)

    assert jn.audit(lambda x: bad_above_ten(jax.vmap(count_up)(x)), jnp.array([0.0, 7.0]))


def test_what_was_not_checked_is_listed():
    @jax.custom_vjp
    def broken(x):
        return x

    broken.defvjp(lambda x: (x, None), lambda _, g: 1 / 0)
    report = jn.audit(lambda x: lax.cond(x[0, 0] > 99, good, broken, x), X, raises=False)
    assert verdicts(report) == {"good": "inconclusive", "broken": "inconclusive"}
    assert "ZeroDivisionError" in str(report)


def test_a_program_with_nothing_to_audit_is_told_why():
    plain = jn.audit(jnp.sin, X, raises=False)
    assert plain.verdict == "inconclusive"
    assert "no hand-written rule" in plain.rows[0].hint
    stopped = jn.audit(lambda x: x + lax.stop_gradient(good(x)), X, raises=False)
    assert stopped.verdict == "inconclusive"
    assert "no gradient passes" in stopped.rows[0].hint


def test_a_constant_may_go_without_a_gradient_but_an_input_may_not():
    @jax.custom_vjp
    def masked(x, mask):
        return x * mask

    masked.defvjp(lambda x, mask: (x * mask, mask), lambda mask, g: (g * mask, None))
    assert jn.audit(lambda x: masked(x, (x > 0) * 1.0), X)
    rows = jn.audit(lambda x: masked(x, 2 * x), X, raises=False).rows
    assert [(row.path[0].idx, row.verdict) for row in rows] == [(0, "ok"), (1, "wrong")]


def test_a_forward_rule_that_cannot_be_transposed():
    @jax.custom_jvp
    def square(x):
        return x * x

    @square.defjvp
    def _(xs, ts):
        return square(*xs), jax.pure_callback(np.multiply, xs[0], xs[0], ts[0])

    assert jn.audit(square, X, raises=False).verdict == "wrong"


def test_a_small_fault_shows_in_float64():
    @jax.custom_vjp
    def exp(x):
        return jnp.exp(x)

    exp.defvjp(lambda x: (exp(x), x), lambda x, g: (g * jnp.exp(x) * (1 + 5e-6),))
    assert jn.audit(jax.jit(exp), X, raises=False).verdict == "wrong"


def test_inexact_rules():
    f = lambda x: optax.scale_gradient(x, 0.25)  # noqa: E731
    assert not jn.audit(f, X, raises=False)
    (row,) = jn.audit(f, X, inexact=["_scale_gradient"]).rows
    assert row.norm_ratio == pytest.approx(0.25)


@pytest.mark.ci
def test_flax_and_equinox_models():
    model = nn.Sequential([nn.Dense(5), nn.relu, nn.Dense(2), good])
    params = model.init(jax.random.key(0), X)
    assert verdicts(jn.audit(model.apply, params, X)) == {"relu": "ok", "good": "ok"}
    mlp = eqx.nn.MLP(4, 2, 5, 1, activation=bad_above_ten, key=jax.random.key(0))
    report = jn.audit(lambda mlp, x: jax.vmap(mlp)(x).sum(), mlp, 100 * X, raises=False)
    assert verdicts(report) == {"bad_above_ten": "wrong"}


def test_a_derivative_inside_the_function_is_not_passed_over():
    def penalised(x):
        return good(x).sum() + jax.grad(lambda x: bad_above_ten(x).sum())(x).sum()

    assert verdicts(jn.audit(penalised, X, raises=False)) == {"good": "ok", "audit": "inconclusive"}


def test_rules_that_equinox_wraps_keep_their_names():
    @eqx.filter_custom_vjp
    def raised(base, power):
        return base**power

    raised.def_fwd(lambda perturbed, x, power: (x**power, None))
    raised.def_bwd(lambda _, g, perturbed, x, power: g * power * x ** (power - 1))

    @eqx.filter_custom_jvp
    def scaled(label, signal):
        return 2 * signal

    scaled.def_jvp(lambda primals, tangents: (scaled(*primals), 2 * tangents[1]))
    untouched = eqx.filter_custom_jvp(lambda x: x)
    untouched.def_jvp(lambda primals, tangents: (primals[0], tangents[0]))

    def program(x):
        x = untouched(x)
        return scaled("twice", raised(x, jnp.float32(3)))

    rows = jn.audit(program, abs(X)).rows
    assert [row.rule.split()[0] for row in rows] == ["untouched", "raised", "scaled"]
    assert [row.leaf for row in rows[1:]] == ["base", "signal"]


def test_rules_that_a_decorator_names_alike_stay_apart():
    right = jax.custom_gradient(lambda x: (2 * x, lambda g: 2 * g))
    wrong = jax.custom_gradient(lambda x: (2 * x, lambda g: g))
    rows = jn.audit(lambda x: right(x) + wrong(x), X, raises=False).rows
    assert [row.verdict for row in rows] == ["ok", "wrong"]
    assert all("test_audit.py" in row.rule for row in rows)


def test_a_python_float_is_differentiated_unless_the_function_needs_its_value():
    @jax.custom_vjp
    def scaled(x, gain):
        return x * gain

    scaled.defvjp(lambda x, gain: (x * gain, gain), lambda gain, g: (g * gain, g.sum()))

    def program(params):
        return scaled(params["x"], params["gain"]) if params["rate"] > 0 else 0

    rows = jn.audit(program, {"x": X, "gain": 0.7, "rate": 0.5}, raises=False).rows
    expected = {"x": "ok", "gain": "wrong", "params['rate']": "inexact"}
    assert {row.leaf: row.verdict for row in rows} == expected
    assert jn.audit(lambda x, rate: good(x) if rate > 0 else x, X, 0.5)


def test_a_rule_that_refuses_one_gradient_is_checked_for_the_others():
    power = jax.custom_jvp(lambda x, p: x**p)

    def jvp(primals, tangents):
        if not isinstance(tangents[1], jax.custom_derivatives.SymbolicZero):
            raise NotImplementedError("no gradient for the exponent")
        x, p = primals
        return x**p, tangents[0] * p * x ** (p - 1)

    power.defjvp(jvp, symbolic_zeros=True)
    (row,) = jn.audit(lambda x: power(x, jnp.float32(1.5)), abs(X)).rows
    assert (row.leaf, row.verdict) == ("x", "ok")


def blamed(f, *args):
    """The names of the rules that are wrong, in a report that is wrong or else ok."""
    report = jn.audit(f, *args, raises=False)
    assert report.verdict != "inconclusive", report
    return {row.rule.split()[0] for row in report.rows if row.verdict == "wrong"}


MATRIX = X[:, :3] + 3 * np.eye(3, dtype=np.float32)


def factored_solve(error):
    """The factors are computed from the matrix, but no gradient passes through them."""

    def solve(matrix):
        factors = jax.scipy.linalg.lu_factor(lax.stop_gradient(matrix))
        return lax.custom_linear_solve(
            lambda v: matrix @ v,
            jnp.sin(X[:, 3]),
            lambda _, b: jax.scipy.linalg.lu_solve(factors, b),
            lambda _, b: jax.scipy.linalg.lu_solve(factors, b, trans=0 if error else 1),
        )

    return solve


def own_primitive(error):
    cube = Primitive("cube")
    cube.def_impl(lambda base: base**3)
    cube.def_abstract_eval(lambda base: base)
    mlir.register_lowering(cube, mlir.lower_fun(lambda base: base**3, multiple_results=False))
    ad.defjvp(cube, lambda change, base: (3 + error) * base**2 * change)
    return cube.bind


def square_root(error):
    def root(matrix):
        target = 1 + matrix**2
        return lax.custom_root(
            lambda y: y * y - target,
            jnp.ones_like(target),
            lambda f, y: jnp.sqrt(target),
            lambda g, y: (1 + error) * y / g(jnp.ones_like(y)),
        )

    return root


def running_sum(error):
    def total(_, x):
        return jnp.cumsum(x, 0)

    def transpose(_, g):
        return lax.cumsum(g, 0, reverse=not error)

    return lambda x: jax.custom_derivatives.linear_call(total, transpose, (), x)


def half_used_pair(error):
    @jax.custom_vjp
    def pair(x):
        return x * x, jnp.exp(x)

    def backward(x, g):
        if isinstance(g[0], jax.custom_derivatives.SymbolicZero):
            return ((1 + error) * g[1] * jnp.exp(x),)
        raise AssertionError("the program does not use the first output")

    pair.defvjp(lambda x: (pair(x.value), x.value), backward, symbolic_zeros=True)
    return lambda x: pair(x)[1]


def slot_writer(error):
    """The rule relies on each slot being empty, and so constant, before it is written."""

    @partial(jax.custom_vjp, nondiff_argnums=(0,))
    def write(i, buffer, row):
        return buffer.at[i].set(row)

    write.defvjp(lambda *args: (write(*args), None), lambda i, _, g: (g, g[i]))
    return lambda x: write(0 if error else 1, write(0, jnp.zeros((2, 3)), x[0]), x[1])


KINDS = {
    "custom_linear_solve": factored_solve,
    "cube": own_primitive,
    "custom_root": square_root,
    "total": running_sum,
    "pair": half_used_pair,
    "write": slot_writer,
}


@pytest.mark.ci
@pytest.mark.parametrize("name", KINDS)
def test_each_kind_of_rule_is_judged_as_the_program_uses_it(name):
    assert blamed(KINDS[name](0), MATRIX) == set()
    assert blamed(KINDS[name](0.1), MATRIX) == {name}


@pytest.mark.parametrize("setting", ["custom_vjp3", "custom_jvp3", "remat3", "scan3"])
def test_jaxs_newer_implementations_hide_no_rule(setting):
    if not hasattr(jax.config, f"jax_{setting}"):
        pytest.skip("this JAX has no such setting")

    def program(error):
        @jax.custom_vjp
        def backward(x):
            return jnp.sin(x)

        @jax.custom_jvp
        def forward(x):
            return jnp.sin(x)

        backward.defvjp(lambda x: (jnp.sin(x), x), lambda x, g: (g * jnp.cos(x) + error * g,))
        forward.defjvps(lambda t, _, x: t * jnp.cos(x) + error * t)
        return lambda x: lax.map(jax.checkpoint(lambda row: backward(forward(row))), x)

    jax.config.update(f"jax_{setting}", True)
    try:
        assert blamed(program(0), X) == set()
        assert blamed(program(0.1), X) == {"backward", "forward"}
    finally:
        jax.config.update(f"jax_{setting}", False)


def test_a_rule_in_a_program_that_cannot_be_entered_is_listed():
    def kernel(source, target):
        target[...] = jax.nn.relu(source[...])

    call = pallas.pallas_call(kernel, jax.ShapeDtypeStruct(X.shape, X.dtype), interpret=True)
    report = jn.audit(lambda x: call(good(x)), X, raises=False)
    assert verdicts(report) == {"good": "ok", "relu": "inconclusive"}
    assert "pallas_call" in report.rows[1].hint


def test_a_call_that_passes_does_not_hide_one_that_was_not_reached():
    rows = jn.audit(lambda x: lax.cond(x[0, 0] > 99, good, abs, good(x)), X, raises=False).rows
    assert [row.verdict for row in rows] == ["ok", "inconclusive"]


def test_rules_off_the_path_of_the_gradient_are_left_alone():
    def program(x):
        unused, constant = bad_above_ten(99 * x), bad_above_ten(99 * X)
        return good(x) + constant + lax.stop_gradient(unused) + (unused > 0)

    assert verdicts(jn.audit(program, X)) == {"good": "ok"}


def test_a_fault_is_blamed_on_the_innermost_rule_that_the_program_differentiates():
    @jax.custom_vjp
    def delegating(x):
        return 2 * bad_above_ten(x)

    @jax.custom_vjp
    def overriding(x):
        return 2 * bad_above_ten(x)

    delegating.defvjp(lambda x: jax.vjp(delegating.fun, x), lambda back, g: back(g))
    overriding.defvjp(lambda x: (x * x, x), lambda x, g: (2 * g * x,))
    assert blamed(delegating, 99 * X) == {"bad_above_ten"}
    assert blamed(overriding, 99 * X) == set()
    excused = jn.audit(delegating, 99 * X, inexact=["bad_above_ten"], raises=False)
    assert verdicts(excused) == {"delegating": "wrong"}


def test_leaves_are_named_after_parameters():
    @partial(jax.custom_vjp, nondiff_argnums=(0,))
    def affine(power, signal, params):
        return signal**power * params["gain"]

    def backward(power, saved, g):
        signal, gain = saved[1], saved[2]["gain"]
        return g * power * signal ** (power - 1) * gain, {"gain": g * signal**power}

    affine.defvjp(lambda *args: (affine(*args), (None, *args[1:])), backward)
    rows = jn.audit(jax.vmap(lambda x: affine(2, x, {"gain": X[0] * 0 + x[::-1]})), X).rows
    assert [row.leaf for row in rows] == ["signal", "params['gain']"]
    assert [row.leaf for row in jn.audit(own_primitive(0), X).rows] == ["base"]


def test_a_matrix_stays_symmetric_only_if_the_program_keeps_it_so():
    @jax.custom_vjp
    def lower(matrix):
        return jnp.tril(matrix, -1).sum()

    lower.defvjp(lambda m: (lower(m), None), lambda _, g: (g * (1 - jnp.eye(3)) / 2,))
    assert blamed(lambda x: lower(x @ x.T), X) == set()
    assert blamed(lower, X @ X.T) == {"lower"}


def test_a_staircase_before_a_wrong_rule_does_not_freeze_its_operand():
    @jax.custom_vjp
    def rounded(x):
        return jnp.round(x)

    rounded.defvjp(lambda x: (rounded(x), None), lambda _, g: (g,))
    report = jn.audit(lambda x: bad_above_ten(rounded(x)), 99 * X, inexact="rounded", raises=False)
    assert verdicts(report) == {"rounded": "inexact", "bad_above_ten": "wrong"}


def test_empty_and_donated_operands():
    counted = jax.jit(lambda count: count + 1, donate_argnums=0)
    count = jnp.ones(4, int)
    assert jn.audit(lambda x, n: good(x[:0]).sum() + good(x * counted(n)).sum(), X, count)
    assert not count.is_deleted()


def test_a_rule_that_drops_its_whole_gradient():
    def backward(x):
        return jnp.sin(x)

    def forward(x):
        return jnp.sin(x)

    def symbolic(x):
        return jnp.sin(x)

    rules = jax.custom_vjp(backward), jax.custom_jvp(forward), eqx.filter_custom_jvp(symbolic)
    rules[0].defvjp(lambda x: (jnp.sin(x), None), lambda _, g: (None,))
    rules[1].defjvps(lambda t, y, x: jnp.zeros_like(y))
    rules[2].def_jvp(lambda primals, _: (jnp.sin(*primals), None))
    report = blamed(lambda x: good(x) + sum(rule(x) for rule in rules), X)
    assert report == {"backward", "forward", "symbolic"}


def test_rtol():
    slightly = own_primitive(0.003)
    assert blamed(slightly, X) == {"cube"}
    assert jn.audit(slightly, X, rtol=0.01)
    assert not jn.audit(slightly, X, rtol=1e-4, raises=False)
    with pytest.raises(ValueError, match="rtol is -1"):
        jn.audit(slightly, X, rtol=-1)
