"""Every number of a report, in columns."""

import html
import math
from collections.abc import Iterable, Sequence
from io import StringIO

from rich.console import Console
from rich.table import Table
from rich.text import Text

from jaxnet.check.reports.row import Row, rounded_up
from jaxnet.core.validate import printable


def as_text(rows: Sequence[Row]) -> str:
    """The table, as wide as it needs to be."""
    table = Table(box=None, pad_edge=False, padding=(0, 1))
    for title in _COLUMNS:
        table.add_column(title, justify="right" if title in _NUMBERS else "left", no_wrap=True)
    for row in rows:
        table.add_row(*map(Text, _cells(row)))
    text = StringIO()
    Console(file=text, width=10_000, color_system=None, force_jupyter=False).print(table)
    return "\n".join(line.rstrip() for line in text.getvalue().splitlines())


def as_html(rows: Sequence[Row]) -> str:
    """The same for a notebook."""

    def tags(tag: str, cells: Iterable[str], style: str = "") -> str:
        inner = "".join(f"<{tag}>{html.escape(cell)}</{tag}>" for cell in cells)
        return f'<tr style="{style}">{inner}</tr>'

    lines = [tags("td", _cells(row), _STYLES.get(row.verdict, "")) for row in rows]
    return f"<table>{tags('th', _COLUMNS)}{''.join(lines)}</table>"


_NUMBERS = ("hand", "autodiff", "numeric", "bound")
_COLUMNS = ("rule", "leaf", "entry", *_NUMBERS, "formula", "as run", "verdict")
_STYLES = {"wrong": "color: #d55e00; font-weight: bold", "inconclusive": "color: #0072b2"}


def _cells(row: Row) -> list[str]:
    def number(value: float, digits: int) -> str:
        return "-" if math.isnan(value) else f"{value:.{digits}g}"

    verdict: str = row.verdict
    if row.verdict == "ok" and row.resolution < row.scale:
        verdict += f" to {rounded_up(row.resolution / row.scale):.0e}"
    elif row.verdict == "ok" and math.isfinite(row.resolution):
        verdict += f", 0 ± {rounded_up(row.resolution):.0e}"
    if row.coverage:
        verdict += f", by {row.coverage}"
    if row.excuses:
        verdict += f" ({', '.join(row.excuses)})"
    # Enough digits to show where a wrong value parts from the right one.
    close = row.verdict == "wrong" and math.isclose(row.hand, row.numeric, rel_tol=1e-4)
    digits = 12 if close else 6
    return [
        printable(row.rule),
        printable(row.leaf),
        "-" if row.index is None else str(list(row.index)),
        "-" if row.index is None else f"{row.hand:.{digits}g}",
        number(row.autodiff, digits),
        number(row.numeric, digits),
        number(rounded_up(row.bound), 1),
        row.formula or "-",
        f"{row.as_run} {row.error:.0e}".strip() if math.isfinite(row.error) else row.as_run or "-",
        verdict,
    ]
