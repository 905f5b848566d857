"""From the calls of rules to rows, whichever framework they were found in."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol

import numpy as np

from jaxnet.check.access.compiled import Task
from jaxnet.check.attempts import Refusal
from jaxnet.check.engine import check
from jaxnet.check.reports.row import Row, as_inexact
from jaxnet.check.verdicts.table import severity

CALLS = 16
"""A rule in a loop is checked on at most this many evenly spaced calls, and the extreme ones."""

Check = Callable[[Task, list[Any] | None], list[Row]]
"""`(task, the cotangent that it really gets) -> rows`."""


class Rule(Protocol):
    """Some calls of one rule that are wired alike."""

    @property
    def name(self) -> str:
        """`name at folder/file.py:line`."""

    @property
    def calls(self) -> Sequence[Any]: ...

    @property
    def caveat(self) -> str:
        """What to add to the hint of a row that fails, if anything."""

    def operands(self, call: Any) -> list[Any]:
        """Those that get a gradient."""

    def alone(self, call: Any, check: Check) -> list[Row]:
        """The rows of a call on its own."""

    def in_context(self, call: Any, check: Check, rows: list[Row]) -> list[Row] | None:
        """Other rows for a call that failed alone, if its place in the program excuses it."""

    def inside(self, call: Any) -> list["Rule"]:
        """The rules that a call makes use of."""


class Found(NamedTuple):
    """The rules of a program.

    Attributes:
        rules: Those that a gradient passes through.
        names: Those of all that it holds.
        rows: For whatever could not be checked.
    """

    rules: list[Rule]
    names: list[str]
    rows: list[Row]


@dataclass(frozen=True)
class Auditor:
    """Checks rules, and blames the innermost that is wrong."""

    on_purpose: set[str]
    rtol: float | None
    seed: int

    def rows(self, rules: list[Rule]) -> list[Row]:
        return [row for rule in rules for row in self._rule(rule)]

    def _rule(self, rule: Rule) -> list[Row]:
        """The worst row for each operand, over a sample of the calls."""
        is_on_purpose = not self.on_purpose.isdisjoint(aliases(rule.name))
        rows, sample = list[Row](), _sample(rule)
        for call in sample:
            found = self._call(rule, call)
            if is_on_purpose:
                found = list(map(as_inexact, found))
            elif fails(found):
                if culprits := [r for r in self.rows(rule.inside(call)) if r.verdict == "wrong"]:
                    hint = _HOLDS_CULPRIT.format(culprits[0].rule)
                    return [*culprits, Row("inconclusive", rule.name, hint=hint)]
                caveat = rule.caveat and f". {rule.caveat}"
                found = [replace(r, hint=r.hint + caveat) if r.fails else r for r in found]
            rows += found
            if any(row.verdict == "wrong" for row in found):
                break
        rows = _worst(rows, lambda row: (row.rule, row.path or (row.leaf, row.use)))
        if len(sample) < len(rule.calls) and not fails(rows):
            note = f"checked on {len(sample)} of {len(rule.calls)} calls"
            rows = [replace(row, hint=row.hint or note) for row in rows]
        return rows

    def _call(self, rule: Rule, call: Any) -> list[Row]:
        """One call alone, and if that fails, within the limits that the program sets it."""

        def checked(task: Task, received: list[Any] | None) -> list[Row]:
            name = rule.name + " (second order)" * (task.subject.order == 2)
            return check(name, *task, self.seed, rtol=self.rtol, received=received)

        try:
            rows = rule.alone(call, checked)
            again = rule.in_context(call, checked, rows) if fails(rows) else None
        except Refusal as refusal:  # One rule that cannot run must not hide the others.
            return [Row("inconclusive", rule.name, hint=f"the rule could not be run ({refusal})")]
        if again is not None:
            rows = [replace(row, hint=row.hint or _IN_CONTEXT) for row in again]
        # An operand that rightly gets no gradient at all is not worth a row beside the others.
        return [row for row in rows if row.verdict != "ok" or row.scale] or rows


def fails(rows: list[Row]) -> bool:
    return any(row.fails for row in rows)


def merged(rows: list[Row]) -> list[Row]:
    """Rows that pass merge by name. Any other merges only with one that reads the same."""
    return _worst(rows, lambda r: (r.rule, r.leaf, r.path, r.verdict == "ok" or repr(r)))


def aliases(name: str) -> tuple[str, str]:
    """What `inexact` may call a rule."""
    return name.partition(" at ")[0], name


def _sample(rule: Rule) -> Sequence[Any]:
    """Evenly spaced calls, and those with the highest, the lowest and the smallest operand."""
    if len(rule.calls) <= CALLS:
        return rule.calls
    scores = []
    for call in rule.calls:
        parts = [array.real for array in rule.operands(call) if 0 not in array.shape]
        sides = ([float(side.max()) for side in (x, -x, -abs(x))] for x in parts)
        scores.append(np.max(list(sides), axis=0))
    spaced = np.linspace(0, len(scores) - 1, CALLS).astype(int)
    return [rule.calls[i] for i in np.union1d(spaced, np.argmax(scores, axis=0))]


def _worst(rows: list[Row], key: Callable[[Row], Any]) -> list[Row]:
    """The worst row for each key."""

    def badness(row: Row) -> tuple[int, float]:
        blur = row.resolution / row.scale if row.scale > 0 else 0
        return severity(row.verdict), blur

    groups: dict[Any, list[Row]] = {}
    for row in rows:
        groups.setdefault(key(row), []).append(row)
    return [max(group, key=badness) for group in groups.values()]


_IN_CONTEXT = "checked for those changes of its operands that this program can make"
_HOLDS_CULPRIT = "it does not pass, but it calls {}, which is wrong. Mend that first"
