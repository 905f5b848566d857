"""What a check returns, and how it reads in a terminal, in pytest and in a notebook."""

import html
import math
import textwrap
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from decimal import ROUND_UP, Context
from io import StringIO
from typing import Any, Literal

from rich.console import Console
from rich.table import Table
from rich.text import Text

from jaxnet.check.attempts import scope
from jaxnet.check.verdicts.finding import Coverage
from jaxnet.check.verdicts.table import VERDICTS, Verdict
from jaxnet.core.validate import printable


@dataclass(frozen=True)
class Row:
    """The verdict on one rule's gradient for one leaf. A number that is not known is NaN.

    Attributes:
        verdict: `ok`, `wrong`, `inconclusive`, or `inexact` for a rule that differs on purpose.
        rule: The name of the layer, loss or function.
        path: The leaf's JAX key path. It is empty for the array that a layer takes as input.
        leaf: The leaf's name in the table.
        hint: The likely mistake, or why there is no verdict and what to do. May be empty.
        index: The worst entry.
        hand: The rule's gradient there.
        autodiff: Autodiff's, with the rule taken out.
        numeric: Finite differences'.
        bound: How far `hand` may lie from `numeric`.
        scale: The size of the largest entry of this leaf's gradient, or of its terms.
        resolution: For an ok row, how far any entry may be off, in the formula or as it is run.
        coverage: `entries` if each entry was compared, `probes` if random directions were, and
            `length` if they bound only the whole error: by `resolution / scale` of its length.
        cosine: The cosine between the rule's gradient and the true one.
        norm_ratio: The rule's length over the true length.
        formula: The verdict on the formula, in the widest dtype that it allows.
        as_run: The verdict on the rule in the user's dtypes. It is asked of a right formula only.
        error: The measured relative error of the rule as the user runs it, at its worst.
        cotangent: The cotangent under which the numbers were taken.
        excuses: The names of those that the verdict rests on, such as `kink` or `saturation`.
        use: The use that it fails, if a plain call is right. `numeric` is then that call's value.
    """

    verdict: Verdict | Literal["inexact"]
    rule: str
    path: tuple[Any, ...] = ()
    leaf: str = ""
    hint: str = ""
    index: tuple[int, ...] | None = None
    hand: float = math.nan
    autodiff: float = math.nan
    numeric: float = math.nan
    bound: float = math.nan
    scale: float = math.nan
    resolution: float = math.nan
    coverage: Coverage = ""
    cosine: float = math.nan
    norm_ratio: float = math.nan
    formula: Verdict | Literal[""] = ""
    as_run: Verdict | Literal[""] = ""
    error: float = math.nan
    cotangent: str = ""
    excuses: tuple[str, ...] = ()
    use: str = ""

    @property
    def fails(self) -> bool:
        """Whether it keeps a check from passing."""
        return self.verdict not in ("ok", "inexact")


@dataclass(frozen=True, repr=False)
class Report:
    """The rows of a check. It is true only when ok, and prints as a table.

    Attributes:
        rows: The rows.
        args: The failing arguments, if a search found some.
        found: What is special about them.
        line: The source text of a check that fails on them.
        skipped: What the check did without, and why.
        notes: What else is worth knowing of how it was made.
    """

    rows: tuple[Row, ...]
    args: tuple[Any, ...] | None = field(default=None, compare=False)
    found: str = ""
    line: str = ""
    skipped: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()

    @property
    def verdict(self) -> Verdict:
        """`wrong` if any row is, or else `inconclusive` if any row is, or else `ok`."""
        verdicts = {row.verdict for row in self.rows}
        if "wrong" in verdicts:
            return "wrong"
        return "inconclusive" if "inconclusive" in verdicts or not verdicts else "ok"

    def __bool__(self) -> bool:
        return self.verdict == "ok"

    def __repr__(self) -> str:
        table = Table(box=None, pad_edge=False, padding=(0, 1))
        for title in _COLUMNS:
            table.add_column(title, justify="right" if title in _NUMBERS else "left", no_wrap=True)
        for row in self.rows:
            table.add_row(*map(Text, _cells(row)))
        text = StringIO()
        Console(file=text, width=1000, color_system=None, force_jupyter=False).print(table)
        lines = [line.rstrip() for line in text.getvalue().splitlines()]
        notes = [textwrap.fill(note, 100, subsequent_indent="    ") for note in self._notes()]
        return "\n".join([self._headline(), *lines, *notes, *filter(None, [printable(self.line)])])

    def _repr_html_(self) -> str:
        def tags(tag: str, cells: Iterable[str], style: str = "") -> str:
            inner = "".join(f"<{tag}>{html.escape(cell)}</{tag}>" for cell in cells)
            return f'<tr style="{style}">{inner}</tr>'

        rows = [tags("td", _cells(row), _STYLES.get(row.verdict, "")) for row in self.rows]
        notes = "".join(f"<p>{html.escape(note)}</p>" for note in self._notes())
        line = self.line and f"<pre>{html.escape(self.line)}</pre>"
        table = f"<table>{tags('th', _COLUMNS)}{''.join(rows)}</table>"
        return f"<p><b>{self._headline()}</b></p>{table}{notes}{line}"

    def _headline(self) -> str:
        verdicts = [row.verdict for row in self.rows]
        counts = ", ".join(f"{verdicts.count(v)} {v}" for v in VERDICTS[::-1] if v in verdicts)
        return f"Gradient check: {self.verdict} ({counts})"

    def _notes(self) -> list[str]:
        noted = (row for row in self.rows if row.hint)
        notes = [f"{row.rule} {row.leaf}".strip() + f": {row.hint}" for row in noted]
        notes += [f"Done without {what}" for what in self.skipped]
        return [printable(note) for note in (*notes, *self.notes, self.found) if note]


class GradientError(AssertionError):
    """A check did not pass. It prints as the report, and carries it as `.report`."""

    def __init__(self, report: Report) -> None:
        super().__init__(report)
        self.report = report


def conclude(rows: Report | Iterable[Row], raises: bool) -> Report:
    """The report of these rows, raised as a `GradientError` unless it is ok."""
    __tracebackhide__ = True  # pytest shows the caller's line and the table
    report = rows if isinstance(rows, Report) else Report(tuple(rows))
    skipped = tuple(map(": ".join, scope().skipped.items()))
    report = replace(report, skipped=skipped, notes=tuple(scope().notes))
    if raises and not report:
        raise GradientError(report)
    return report


def as_inexact(row: Row) -> Row:
    """The row of a rule that differs on purpose: measured, but no failure unless it is NaN."""
    if row.verdict == "ok" or not math.isfinite(row.hand):
        return row
    if math.isfinite(row.norm_ratio):
        size = (
            f"cosine {row.cosine:.3f} to the true gradient, {row.norm_ratio:.3g} times its length"
        )
    else:
        size = "the true gradient is zero or unknown, so there is no cosine"
    return replace(row, verdict="inexact", hint=size)


def inexact_names(inexact: Iterable[str], known: Iterable[str]) -> set[str]:
    """The names in `inexact`, each of which must be known."""
    names = {inexact} if isinstance(inexact, str) else set(inexact)
    known = list(dict.fromkeys(known))
    if unknown := names.difference(known):
        raise ValueError(f"inexact names {sorted(unknown)}, expected some of {known}")
    return names


def rounded_up(bound: float) -> float:
    """A bound with one digit that is still a bound."""
    if not 0 < bound < math.inf:
        return bound
    return float(Context(prec=1, rounding=ROUND_UP).create_decimal(repr(float(bound))))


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
