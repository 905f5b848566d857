"""What a check returns, and how it shows in a terminal, in pytest and in a notebook."""

import base64
import html
import sys
import traceback
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from io import BytesIO
from typing import Any

from jaxnet.check.attempts import scope
from jaxnet.check.reports import maps, sentences, table
from jaxnet.check.reports.row import Row
from jaxnet.check.verdicts.table import Verdict
from jaxnet.core.validate import printable


@dataclass(frozen=True, repr=False)
class Report:
    """The rows of a check. It is true only when ok, and prints as a few sentences.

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

    def table(self) -> str:
        """Every row with every number, and then every hint and note."""
        lines = [
            f"{row.rule} {row.leaf}".strip() + f": {row.hint}" for row in self.rows if row.hint
        ]
        lines += [*(f"Done without {what}" for what in self.skipped), *self.notes]
        lines += filter(None, [self.found, self.line])
        return "\n".join([table.as_text(self.rows), *map(printable, lines)])

    def plot(self) -> Any:
        """A matplotlib figure with a map of the error for each wrong leaf."""
        from matplotlib import pyplot

        return maps.draw(self.rows, pyplot.figure())

    def __repr__(self) -> str:
        return self._text()

    def __str__(self) -> str:
        return self._text(sys.stdout)

    def __format__(self, spec: str) -> str:
        return format(self._text(), spec)

    def _text(self, *streams: Any) -> str:
        """With colour if it is meant for streams that are all terminals."""
        return sentences.rendered(self._lines(), streams)

    def _lines(self) -> list[sentences.Line]:
        return sentences.lines_of(self.rows, self.found, self.line, self.skipped, self.notes)

    def _repr_html_(self) -> str:
        rows = f"<details><summary>Every number</summary>{table.as_html(self.rows)}</details>"
        return f"<pre>{sentences.as_html(self._lines())}</pre>{self._picture()}{rows}"

    def _picture(self) -> str:
        """The maps of the faults that the sentences tell of, as an HTML image."""
        drawn = [row for row in self.rows if row.verdict == "wrong" and row.errors]
        if not drawn:
            return ""
        from matplotlib.figure import Figure

        png, names = BytesIO(), ", ".join(row.leaf for row in drawn[: sentences.TOLD])
        maps.draw(drawn[: sentences.TOLD], Figure()).savefig(png, format="png", dpi=100)
        data, text = base64.b64encode(png.getvalue()).decode(), html.escape(printable(names))
        return f'<img src="data:image/png;base64,{data}" alt="Where the error lies in {text}">'


class GradientError(AssertionError):
    """A check did not pass. It prints as the report, and carries it as `.report`."""

    def __init__(self, report: Report) -> None:
        super().__init__(report)
        self.report = report

    def __str__(self) -> str:
        return self.report._text(sys.stdout, sys.stderr)

    def _render_traceback_(self) -> list[str]:
        """IPython asks for these lines twice. The first time, a notebook shows the map."""
        return self._traceback

    @cached_property
    def _traceback(self) -> list[str]:
        from IPython.display import display

        display({"text/html": self.report._picture()}, raw=True)
        return "".join(traceback.format_exception(self)).splitlines()


def conclude(rows: Report | Iterable[Row], raises: bool) -> Report:
    """The report of these rows, raised as a `GradientError` unless it is ok."""
    __tracebackhide__ = True  # pytest shows the caller's line and the report
    report = rows if isinstance(rows, Report) else Report(tuple(rows))
    skipped = tuple(map(": ".join, scope().skipped.items()))
    report = replace(report, skipped=skipped, notes=tuple(scope().notes))
    if raises and not report:
        raise GradientError(report)
    return report
