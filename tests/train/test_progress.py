import os
import pty
from contextlib import redirect_stderr, suppress
from types import SimpleNamespace

import pytest
from rich.console import Console
from rich.text import Text

import jaxnet as jn
from jaxnet.core.progress import progress_bar
from tests.train.problems import LINE_DESCENT, X, Y, line_run


def train(**options):
    return jn.fit(LINE_DESCENT, line_run(), (X, Y), epochs=3, **options)[1]


def on_a_terminal(work=train, **options):
    ours, theirs = pty.openpty()
    with open(theirs, "w", encoding="utf-8") as terminal, redirect_stderr(terminal):
        history = work(**options)
    shown = b""
    with open(ours, "rb", buffering=0) as screen, suppress(OSError):  # Linux's end of file
        while part := screen.read(4096):
            shown += part
    return history, Text.from_ansi(shown.decode().replace("\r", "")).plain


@pytest.fixture(autouse=True)
def terminal(monkeypatch):
    monkeypatch.setattr(os, "environ", os.environ | {"TERM": "xterm", "COLUMNS": "100"})


def test_a_terminal_shows_the_epochs_and_the_losses():
    history, shown = on_a_terminal(validation=(X, Y))
    assert "3/3" in shown
    assert (
        f"loss {history.loss[-1]:.4g}, validation loss {history.validation_loss[-1]:.4g}" in shown
    )


def test_a_metrics_name_stays_text():
    _, shown = on_a_terminal(metrics={"[/b]\x1b[2J": lambda y, target: 0 * y + 7})
    assert r"[/b]\x1b[2J 7" in shown


@pytest.mark.parametrize("after", [1e-9, 99])
def test_a_bar_may_wait_to_see_if_the_work_is_long(after):
    def work():
        with progress_bar("entry", 7, after=after) as report:
            report(5)

    assert ("entry 5/7" in on_a_terminal(work)[1]) == (after < 1)


def test_it_can_be_switched_off():
    assert on_a_terminal(progress=False)[1] == ""


def test_a_log_gets_nothing_even_with_colour_forced(capfd, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    train()
    assert capfd.readouterr() == ("", "")


def test_a_notebook_updates_one_output(monkeypatch, capfd):
    class ZMQInteractiveShell:
        """The name by which rich knows a Jupyter kernel."""

    frames, outputs = [], []

    def display(table, display_id):
        outputs.append(table)
        return SimpleNamespace(update=lambda table: frames.append(table._repr_mimebundle_((), ())))

    monkeypatch.setattr("builtins.get_ipython", ZMQInteractiveShell, raising=False)
    monkeypatch.setattr("IPython.display.display", display)
    monkeypatch.setattr("rich._console", Console())
    history = train()
    assert len(outputs) == 1
    assert "1/3" in frames[1]["text/html"]
    assert f"loss {history.loss[-1]:.4g}" in frames[-1]["text/html"]
    assert capfd.readouterr() == ("", "")
