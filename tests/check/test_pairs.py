"""The benchmark's rules, seen directly and behind a callback."""

import jax
import pytest

import jaxnet as jn
from experiments.checkers.kernels import KERNELS
from experiments.checkers.rules import PAIRS, opaque

QUICK = {
    ("maximum_pays_both", "float32", False),
    ("length_too_steep_at_origin", "float32", False),
    ("softplus_tail_cancels", "float32", False),
    ("bisection_with_implicit_rule", "float64", False),
    ("median_pays_every_tie", "float32", True),
    ("arccos_near_one", "float32", True),
    ("tiles_skip_last_columns", "float64", True),
}


@pytest.mark.parametrize(
    ("pair", "dtype", "hidden"),
    [
        pytest.param(
            pair,
            dtype,
            hidden,
            id=f"{pair.name}-{dtype}-{'opaque' if hidden else 'plain'}",
            marks=() if (pair.name, dtype, hidden) in QUICK else pytest.mark.ci,
        )
        for pair in PAIRS
        for dtype in ("float32", "float64")
        for hidden in (False, True)
    ],
)
def test_tells_the_wrong_rule_from_the_right_one(pair, dtype, hidden):
    def report(bug):
        f, args = pair.build(bug, dtype)
        return jn.check_vjp(opaque(f, args) if hidden else f, *args, raises=False)

    jax.config.update("jax_enable_x64", dtype == "float64")
    try:
        wrong, right = report(True), report(False)
    finally:
        jax.config.update("jax_enable_x64", False)
    assert tuple(row.path[0].idx for row in wrong.rows if row.verdict == "wrong") == pair.faulty
    assert right.verdict == "ok", right


@pytest.mark.ci
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("pair", KERNELS, ids=lambda pair: pair.name)
def test_tells_half_precision_kernels_apart(pair, dtype):
    wrong, right = (
        jn.check_vjp(f, *args, raises=False)
        for f, args in (pair.build(bug, dtype) for bug in (True, False))
    )
    assert tuple(row.path[0].idx for row in wrong.rows if row.verdict == "wrong") == pair.faulty
    assert right.verdict == "ok", right
