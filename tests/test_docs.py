"""Every code block in the README and the docs runs, and prints what the page says.

A page's Python blocks run in order, in one namespace and an empty folder. A `text` block shows
what the Python block before it prints, its numbers to within `tolerance`. `sh` blocks hold `make`
targets, which are run dry here.
"""

import re
import shlex
import subprocess
import sys
import types
from decimal import Decimal
from pathlib import Path

import pytest

import jaxnet as jn

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
NUMBER = re.compile(r"-?\d+(?:\.\d+)?(?:e[-+]\d+)?")


def blocks(page):
    return re.findall(r"^```(\w*)\n(.*?)^```$", page.read_text(), re.MULTILINE | re.DOTALL)


def tolerance(shown):
    """The least and the greatest that a number may be printed as, on any CPU and any JAX."""
    value, (_, digits, exponent) = float(shown), Decimal(shown).as_tuple()
    if shown.lstrip("-").isdigit():
        return value, value
    if 0 < value < 0.01 and len(digits) <= 1 + ("e" in shown):  # a rounding error, or its bound
        return value / 10, value * 10
    slack = 1.01 * 10.0**exponent + 0.005 * abs(value)
    return value - slack, value + slack


def differences(printed, shown):
    """The two texts if their words differ, or else the pairs of numbers that do."""
    if NUMBER.sub("0", printed).split() != NUMBER.sub("0", shown).split():
        return [(printed, shown)]
    pairs = zip(NUMBER.findall(printed), NUMBER.findall(shown), strict=True)
    return [(a, b) for a, b in pairs if not tolerance(b)[0] <= float(a) <= tolerance(b)[1]]


@pytest.mark.parametrize(
    ("printed", "shown", "same"),
    [
        ("loss 1.32", "loss 1.31", True),
        ("loss 1.35", "loss 1.31", False),
        ("loss -1.31", "loss 1.31", False),
        ("cost 1.31", "loss 1.31", False),
        ("epoch 1001", "epoch 1000", False),
        ("ok to 2e-07", "ok to 6e-07", True),
        ("ok to 2e-04", "ok to 6e-07", False),
        ("0.0030", "0.0015", False),
    ],
)
def test_a_stale_number_is_noticed(printed, shown, same):
    assert (differences(printed, shown) == []) == same


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_code_runs_and_prints_what_is_shown(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    module = types.ModuleType("page")
    monkeypatch.setitem(sys.modules, "page", module)
    printed = None
    for kind, code in blocks(page):
        if kind == "python":
            if "from flax import nnx" in code:  # it reaches into JAX, and lags behind a new release
                pytest.importorskip("flax.nnx", exc_type=ImportError)
            if "import torch" in code:
                pytest.importorskip("torch")
            exec(compile(code, "example.py", "exec"), vars(module))
            printed = capsys.readouterr().out
        elif kind == "text":
            assert differences(printed, code) == [], printed
        else:
            assert kind == "sh"
            for line in code.splitlines():
                program, *arguments = shlex.split(line, comments=True)
                assert program == "make"
                subprocess.run(["make", "--dry-run", *arguments], cwd=ROOT, check=True)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page.name for page in PAGES[2:] if f"docs/{page.name}" not in readme] == []


@pytest.mark.parametrize("name", jn.__all__)
def test_every_public_name_is_documented(name):
    docstring = getattr(jn, name).__doc__
    assert docstring
    assert not docstring.startswith(f"{name}(")  # what `dataclass` makes up
    assert re.search(rf"`{name}\b", (ROOT / "docs/api.md").read_text())
