"""Every code block in the README and the docs runs, and prints what the page says.

A page's Python blocks run in order, in one namespace and an empty folder. A `text` block shows
what the Python block before it prints, up to its numbers. `sh` blocks hold `make` targets, which
are run dry here.
"""

import re
import shlex
import subprocess
import sys
import types
from pathlib import Path

import pytest

import jaxnet as jn

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page):
    return re.findall(r"^```(\w*)\n(.*?)^```$", page.read_text(), re.MULTILINE | re.DOTALL)


def words(text):
    return re.sub(r"-?\d+(\.\d+)?(e[-+]\d+)?", "0", text).split()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_code_runs_and_prints_what_is_shown(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    module = types.ModuleType("page")
    monkeypatch.setitem(sys.modules, "page", module)
    printed = None
    for kind, code in blocks(page):
        if kind == "python":
            exec(compile(code, page.name, "exec"), vars(module))
            printed = capsys.readouterr().out
        elif kind == "text":
            assert words(printed) == words(code)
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
