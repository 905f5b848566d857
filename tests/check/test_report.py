import ast
import pickle
import re
import sys
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxnet as jn
from tests.check.rules import normal, report, with_rule


@pytest.mark.parametrize(
    ("verdicts", "verdict"),
    [
        (["ok", "inexact"], "ok"),
        (["ok", "inconclusive"], "inconclusive"),
        (["inconclusive", "wrong", "ok"], "wrong"),
        ([], "inconclusive"),
    ],
)
def test_the_worst_row_decides(verdicts, verdict):
    report = jn.Report(tuple(jn.Row(v, "rule") for v in verdicts))
    assert (report.verdict, bool(report)) == (verdict, verdict == "ok")


def said(report):
    """The text without its line breaks."""
    return " ".join(str(report).split())


def scale_rows(x):
    return 3 * x


def last_rows_halved(dy, x):
    return np.where(np.arange(len(x))[:, None] < 6, 3, 1.5) * dy


def faulty():
    return jn.check_rule(scale_rows, last_rows_halved, np.ones((8, 3)), raises=False)


def test_a_failure_starts_with_the_fault():
    found = faulty()
    (row,), line = found.rows, last_rows_halved.__code__.co_firstlineno
    assert str(found).splitlines()[:2] == [
        "wrong: scale_rows gives the wrong gradient for x.",
        f"  --> the rule starts at tests/check/test_report.py:{line}",
    ]
    hand, true = (gradient[row.index] for gradient in row.gradients)
    assert true == pytest.approx(2 * hand)
    assert f"{hand:.4g} at x{list(row.index)}, but the true value is {true:.4g}." in said(found)
    assert "6 of the 24 entries are wrong, all in rows 6 and 7." in said(found)


def test_a_pass_says_what_was_checked_how_finely_and_what_was_not():
    found = jn.check_rule(scale_rows, lambda dy, x: 3 * dy, np.ones(3), skip=["repeats"])
    first, second = str(found).splitlines()
    start, _, error = first.rpartition(" ")
    assert start == "ok: the gradient of scale_rows for x is right, to a relative error of"
    assert found.rows[0].error <= float(error[:-1]) < 1e-6
    assert "repeats" in second
    assert found.rows[0].gradients is None


def test_many_rows_are_counted_and_the_table_keeps_them_all():
    rows = [
        jn.Row(verdict, f"{'block/' * 20}{i}", leaf="w", hint="why " * 30)
        for i in range(30)
        for verdict in ("wrong", "inconclusive", "inexact")
    ]
    found = jn.Report(tuple(rows), line=f"jn.check_vjp(f, {{'a b c': {list(range(60))}}})")
    assert max(map(len, str(found).splitlines())) <= 80
    assert "and 22 more" in said(found)
    assert len(found.table().splitlines()) == 1 + 90 + 90 + 1
    code = re.search(r"jn\..*\}\)", str(found), re.DOTALL)[0]
    assert ast.dump(ast.parse(code)) == ast.dump(ast.parse(found.line))


@dataclass(frozen=True)
class Doubled(jn.Layer):
    def forward(self, params, x, mode):
        return x, None

    def backward(self, params, saved, dy):
        return {}, 2 * dy


def test_the_rule_is_found_in_a_network_and_inside_a_function():
    def backward(_, dy):
        return (2 * dy,)

    same = jax.custom_vjp(lambda x: x)
    same.defvjp(lambda x: (x, None), backward)
    for found, rule in [
        (jn.check_layer(jn.chain(Doubled()), {}, normal(1, 2), raises=False), Doubled.backward),
        (report(lambda x: jax.nn.relu(same(x)), jnp.ones(2)), backward),
    ]:
        assert found.rows[0].source.endswith(f"test_report.py:{rule.__code__.co_firstlineno}")


def test_a_right_rule_is_not_blamed_alone_for_the_code_around_it():
    def f(x):
        return with_rule(jnp.sin, lambda g, x: (g * jnp.cos(x),))(x) * jax.lax.stop_gradient(x)

    source = report(f, normal(3)).rows[0].source
    assert source.startswith(f"tests/check/test_report.py:{f.__code__.co_firstlineno}, and calls")


def test_the_rule_is_found_in_a_graph_of_tensors():
    from tests.check.torch_rules import Gain, leaf, rule

    def backward(ctx, dy):
        return dy * ctx.saved_tensors[1], dy[0]

    found = report(Gain(rule(lambda ctx, x, w: x * w, backward)), leaf(3, 4))
    assert found.rows[1].source.endswith(f"test_report.py:{backward.__code__.co_firstlineno}")


@pytest.mark.parametrize(
    ("is_terminal", "no_color", "has_colour"),
    [(True, "", True), (True, "1", False), (False, "", False)],
)
def test_colour_is_for_a_terminal(monkeypatch, is_terminal, no_color, has_colour):
    found = jn.Report((jn.Row("wrong", "rule", hint="why"),))
    for name in "FORCE_COLOR", "NO_COLOR", "TTY_COMPATIBLE", "TERM":
        monkeypatch.delenv(name, raising=False)
    if no_color:
        monkeypatch.setenv("NO_COLOR", no_color)
    monkeypatch.setattr(sys.stdout, "isatty", lambda: is_terminal)
    assert ("\x1b[" in str(found)) == has_colour
    assert "\x1b" not in f"{found}{found!r}{found.table()}"


def test_names_stay_text():
    name = "[red]<b>\x1b[2J$\\no$"
    found = jn.Report((replace(faulty().rows[0], rule=name, leaf=name, hint="a < b"),))
    for text in str(found), found.table():
        assert "[red]<b>\\x1b[2J" in text
        assert "\x1b" not in text
    page = found._repr_html_()  # which draws the map
    assert "[red]&lt;b&gt;" in page
    assert "[red]<b>" not in page
    assert "a &lt; b" in page


def test_the_error_crosses_processes():
    f = with_rule(jnp.sin, lambda g, x: (g * jnp.cos(x).at[0].set(0),))
    error = jn.GradientError(report(f, normal(3, dtype=jnp.bfloat16)))
    again = pickle.loads(pickle.dumps(error))
    assert str(again) == str(error)
    np.testing.assert_array_equal(again.report.rows[0].gradients, error.report.rows[0].gradients)


def test_a_notebook_shows_the_map_of_an_error_too(monkeypatch):
    shown = []
    monkeypatch.setattr("IPython.display.display", lambda data, raw: shown.append(data))
    error = jn.GradientError(faulty())
    assert "wrong: scale_rows" in error._render_traceback_()[0]
    error._render_traceback_()
    assert len(shown) == 1
    assert shown[0]["text/html"].startswith('<img src="data:image/png;base64,')


@pytest.mark.parametrize(
    ("slope", "ending"), [(0, "."), (2, ", and is 50% of the gradient's length.")]
)
def test_an_error_is_no_share_of_a_true_gradient_of_zero(slope, ending):
    (row,) = report(with_rule(lambda x: slope * x, lambda dy, x: (dy,)), normal(8)).rows
    spread = jn.Report((replace(row, errors=replace(row.errors, off=None)),))
    assert f"The error is spread over the entries{ending}" in " ".join(str(spread).split())
