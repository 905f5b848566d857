"""A report in sentences: first what is wrong and where, and then a count of the rest."""

import html
import math
import re
import textwrap
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
from rich.console import Console

from jaxnet.check.reports.errors import FEWEST, Errors
from jaxnet.check.reports.regions import region_of
from jaxnet.check.reports.row import Row, rounded_up
from jaxnet.check.reports.words import listed, percent
from jaxnet.core.validate import printable

WIDTH = 80

TOLD = 4
"""So many rows of one verdict are told in full, and so many names are listed."""

NEGLIGIBLE = 1e-9
"""A true value below this share of the rule's is not worth its digits, which may be noise."""

LONGEST_CALL = 600
"""A failing call with more characters than this is left to `report.line`."""


class Line(NamedTuple):
    """One paragraph. Its label has a colour, and its further lines are indented."""

    label: str
    text: str
    is_code: bool = False


def lines_of(
    rows: Sequence[Row], found: str, call: str, skipped: Sequence[str], notes: Sequence[str]
) -> list[Line]:
    """What a report with these attributes says."""
    wrong, unsure, inexact, right = (
        [row for row in rows if row.verdict == verdict]
        for verdict in ("wrong", "inconclusive", "inexact", "ok")
    )
    gap = [Line(" ", "")] * (len(wrong) > 1)
    lines = [line for row in wrong[:TOLD] for line in (*_fault(row), *gap)]
    lines += _more(wrong[TOLD:], "wrong")
    lines += _grouped(unsure, "inconclusive", "no verdict on {}")
    if found:
        lines.append(Line("found:", _sentence(found)))
    if call:
        is_short = len(call) <= LONGEST_CALL
        lines.append(Line(" ", call if is_short else "report.line is a call that fails.", is_short))
    if not rows:
        lines.append(Line("inconclusive:", "nothing was checked."))
    lines += _passed(right) + ([] if wrong or unsure else _remarks(right))
    lines += _grouped(inexact, "inexact", "{} may differ on purpose")
    if skipped:
        names = listed((what.partition(": ")[0] for what in skipped), TOLD)
        what = skipped[0] if len(skipped) == 1 else f"{names}. report.table() says why"
        lines.append(Line("note:", _sentence(f"done without {what}")))
    return lines + [Line("note:", _sentence(_lower(note))) for note in notes]


def rendered(lines: list[Line], streams: Sequence[Any]) -> str:
    """The text, in colour if there are streams and each is a terminal."""
    is_coloured = bool(streams) and all(
        (a := Console(file=stream)).is_terminal and not (a.no_color or a.is_dumb_terminal)
        for stream in streams
    )
    return "\n".join(
        f"\x1b[1;{_COLOURS[label.strip()][0]}m{label}\x1b[0m{rest}"
        if is_coloured and label.strip()
        else label + rest
        for label, rest in map(_wrapped, lines)
    ).rstrip()


def as_html(lines: list[Line]) -> str:
    """The same for a `<pre>`."""
    return "\n".join(
        f'<b style="color: {_COLOURS[label.strip()][1]}">{html.escape(label)}</b>'
        + html.escape(rest)
        for label, rest in map(_wrapped, lines)
    )


def _fault(row: Row) -> Iterator[Line]:
    seen, hint = "", row.hint
    if row.use or not row.errors:  # the hint's first sentence is what was seen
        seen, _, hint = re.sub(r"\. (?=[A-Z])", "\0", hint, count=1).partition("\0")
    if row.errors:
        yield Line("wrong:", f"{_rule(row)} gives the wrong gradient{_for(row.leaf)}.")
    else:
        yield Line("wrong:", _sentence(_rule(row) + f": {seen}" * bool(seen)))
    if row.source and " at " not in row.rule:
        yield Line("  -->", f"the rule starts at {row.source}")
    if row.errors:
        texts = seen[:1].upper() + seen[1:], _worst(row), _extent(row.errors, row.leaf)
        yield from (Line(" ", _sentence(text)) for text in texts if text)
    if hint:
        yield Line("  hint:", _sentence(_lower(hint)))


def _worst(row: Row) -> str:
    assert row.errors
    hand, true = row.errors.worst
    digits = next((n for n in (4, 7, 12) if _number(hand, n - 1) != _number(true, n - 1)), 0)
    if not digits:
        return ""  # only entries that move together show the fault
    name = row.cotangent.partition(", ")[0]
    dy = _COTANGENTS.get(name, f"a random dy for {name}") * (not row.use)
    gives = f"{f'For {dy}, it' if dy else 'It'} gives {_number(hand, digits)}"
    where = f" at {row.leaf}{list(row.index)}" if row.index else ""
    truth = "in ordinary use it gives" if row.use else "the true value is"
    is_nothing = 0 < abs(true) < NEGLIGIBLE * abs(hand) < math.inf
    value = "about 0" if is_nothing else _number(true, digits)
    return gives + where + f", but {truth} {value}" * (not np.isnan(true))


def _extent(errors: Errors, leaf: str) -> str:
    wrong, measured = errors.wrong, ~np.isnan(errors.gaps)
    if measured.size == 1:
        return ""
    if wrong is None or not wrong.any():
        size = f", and is {percent(errors.share)} of the gradient's length"
        return "The error is spread over the entries" + size * math.isfinite(errors.share)
    measured = measured | wrong
    count, total = np.count_nonzero(wrong), np.count_nonzero(measured)
    if total < min(FEWEST, wrong.size / 2):
        return f"To learn which others of its {wrong.size:,} entries are wrong, give a reference="
    which = f"{total:,} entries" + f" measured (of {wrong.size:,})" * bool(total < wrong.size)
    if count == total:
        return f"All {which} are wrong"
    region = region_of(wrong, measured, errors.values(), leaf)
    verb = "is" if count == 1 else "are"
    return f"{count:,} of the {which} {verb} wrong" + f", all {region}" * bool(region)


def _grouped(rows: Sequence[Row], verdict: str, words: str) -> list[Line]:
    """One paragraph for the leaves of a rule that have the same hint."""
    groups: dict[tuple[str, str], list[Row]] = {}
    for row in rows:
        groups.setdefault((row.rule, row.hint), []).append(row)
    lines, told = [], list(groups.values())
    for group in told[:TOLD]:
        why = f": {group[0].hint}" * bool(group[0].hint)
        lines.append(Line(f"{verdict}:", _sentence(words.format(_leaves(group)) + why)))
    return lines + _more([row for group in told[TOLD:] for row in group], verdict)


def _more(rows: Sequence[Row], verdict: str) -> list[Line]:
    names = listed((_leaves(list(group)) for _, group in groupby(rows, _rule)), TOLD)
    return [Line(f"{verdict}:", f"also {names}. report.table() has them all.")] if rows else []


def _passed(rows: Sequence[Row]) -> list[Line]:
    """What was shown right, and how finely."""
    if not (rows := list(filter(_is_measured, rows))):
        return []
    rules = list(dict.fromkeys(map(_rule, rows)))
    names = listed(rules) if len(rules) < TOLD else f"{len(rules)} rules"
    what = f"{len(rows)} gradients of {names}"
    if len(rules) == 1 and len(rows) <= TOLD:
        what = f"the gradient{'s' * (len(rows) > 1)} of {_leaves(rows)}"
    return [Line("ok:", f"{what} {_accuracy(rows)}.")]


def _remarks(rows: Sequence[Row]) -> list[Line]:
    """What rows that pass say of themselves. What follows a colon is detail, for the table."""
    rules: dict[str, list[str]] = {}
    for row in (row for row in rows if row.hint):
        rules.setdefault(re.sub(r": [^.]*", "", row.hint), []).append(_rule(row))
    label = "note:" if any(map(_is_measured, rows)) else "ok:"
    return [
        Line(label, _sentence(f"{listed(dict.fromkeys(names), TOLD)}: {remark}"))
        for remark, names in rules.items()
    ]


def _accuracy(rows: Sequence[Row]) -> str:
    verb = "is" if len(rows) == 1 else "are"
    if shares := [row.resolution / row.scale for row in rows if row.resolution < row.scale]:
        share = rounded_up(max(shares))
        return f"{verb} right" + f", to a relative error of {share:.1g}" * (share > 0)
    return f"{verb} rightly zero"


def _is_measured(row: Row) -> bool:
    return row.index is not None or not row.hint


def _for(leaf: str) -> str:
    return f" for {leaf}" * bool(leaf)


def _rule(row: Row) -> str:
    return row.rule.replace("<lambda>", "the function")


def _leaves(rows: Sequence[Row]) -> str:
    """Some rows of one rule."""
    return _rule(rows[0]) + _for(listed((row.leaf for row in rows if row.leaf), TOLD))


def _number(value: complex, digits: int) -> str:
    if isinstance(value, float) and not math.isfinite(value):
        return "NaN" if math.isnan(value) else "infinity" if value > 0 else "minus infinity"
    return f"{value:.{digits}g}"


def _lower(text: str) -> str:
    """A sentence as it follows a label."""
    return re.sub(r"^[A-Z](?=[a-z]*[ ,])", lambda first: first[0].lower(), text)


def _sentence(text: str) -> str:
    return text + "." * (not text.endswith((".", "?")))


def _wrapped(line: Line) -> tuple[str, str]:
    """The label, and the rest within the width. Code breaks only where Python allows it."""
    text = printable(line.text)
    indent = " " * (4 if line.label.startswith("  ") or line.is_code else 2)
    if line.is_code:
        parts = [line.label + " "]
        for piece in re.findall(r"""(?:'[^']*'|"[^"]*"|[^ ])+ ?""", text):
            parts += [indent] * (len((parts[-1] + piece).rstrip()) > WIDTH)
            parts[-1] += piece
    else:
        # A no-break space keeps an index such as [3, 1] on one line.
        text = re.sub(r"(?<=\d,) (?=[\d, ]{1,24}[\])])", "\xa0", text)
        parts = textwrap.wrap(
            f"{line.label} {text}", WIDTH, subsequent_indent=indent, break_on_hyphens=False
        )
    whole = "\n".join(map(str.rstrip, parts)).replace("\xa0", " ")
    return line.label * bool(text), whole[len(line.label) :]


_COTANGENTS = {
    "": "",
    "+1": "",
    "mixed signs": "a random dy",
    "+1 everywhere": "a dy of ones",
    "along the output": "a dy in proportion to the output",
    "as received": "the dy that it gets in this program",
}
_COLOURS = {
    "wrong:": (31, "#d32f2f"),
    "inconclusive:": (33, "#b26a00"),
    "ok:": (32, "#2e7d32"),
    "": (0, "inherit"),
    **dict.fromkeys(("inexact:", "found:", "note:", "hint:", "-->"), (36, "#0288d1")),
}
"""For each label, its ANSI colour and its colour in a notebook."""
