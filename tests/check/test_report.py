import pickle

import pytest

import jaxnet as jn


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


def test_names_stay_text():
    report = jn.Report((jn.Row("wrong", "[red]<b>\x1b[2J:smile:", leaf="w", hint="a < b"),))
    assert str(report).count("[red]<b>\\x1b[2J:smile:") == 2
    assert "\x1b" not in str(report)
    assert "[red]&lt;b&gt;" in report._repr_html_()
    assert "a &lt; b" in report._repr_html_()


def test_the_error_crosses_processes():
    error = jn.GradientError(jn.Report((jn.Row("wrong", "rule", hint="why"),)))
    assert str(pickle.loads(pickle.dumps(error))) == str(error)
