"""The answers about one leaf, under all the cotangents, as one row."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
from jax.tree_util import keystr

from jaxnet.check.access.layout import Leaf, Vector, length
from jaxnet.check.attempts import Refusal
from jaxnet.check.reports.evidence import Evidence, suspect_of
from jaxnet.check.reports.hints import hint_for
from jaxnet.check.reports.row import Row
from jaxnet.check.reports.survey import errors_in
from jaxnet.check.reports.suspect import Suspect
from jaxnet.check.verdicts.as_run import AsRun
from jaxnet.check.verdicts.finding import HOPELESS, Finding
from jaxnet.check.verdicts.formula import Formula
from jaxnet.check.verdicts.table import decide, severity


class Answer(NamedTuple):
    """One question's answer for one leaf and cotangent, and how to say more if it fails."""

    row: Row
    hint: Callable[[], str] | None = None
    suspect: Callable[[], Suspect] | None = None

    @property
    def is_final(self) -> bool:
        """Whether no other cotangent can add to it: it is wrong, or there is no finite slope."""
        row = self.row
        return row.verdict == "wrong" or (row.index is not None and not np.isfinite(row.hand))


def of_formula(
    cotangent: str, formula: Formula, leaf: Leaf, found: Finding, main: bool, batch_size: int | None
) -> Answer:
    """The answer to the first question."""
    error = float(np.nan_to_num(found.miss / formula.gradients.level[found.entry]))
    if found.verdict == "ok" and not main:
        return passed(error, found.excuses)
    row = replace(_shown(cotangent, formula, leaf, found), formula=found.verdict)
    if found.verdict == "wrong":
        return _of_fault(row, Evidence(formula, leaf, found), batch_size)
    if found.verdict != "ok":
        return Answer(row, None, partial(suspect_of, formula, leaf, found))
    run = AsRun(formula)  # an ok row shows the rule as it is run, with the room that it has there
    room = run.compare(leaf).room[found.entry - leaf.span.start]
    row = _compared(row, run.hand[leaf.span], run.trusted[leaf.span])
    row = replace(row, hand=float(run.hand[found.entry]) + 0.0, bound=float(row.bound + room))
    row = replace(row, error=error, excuses=found.excuses, resolution=found.resolution)
    return Answer(row, None, partial(suspect_of, formula, leaf, found, run, run.trusted))


def of_run(cotangent: str, run: AsRun, leaf: Leaf, main: bool, batch_size: int | None) -> Answer:
    """The answer to the second question."""
    formula, (witnesses, entry, room, error, excuses) = run.formula, run.compare(leaf)
    if (verdict := decide(witnesses)) == "ok":
        # What one saturated output alone has lost says nothing of the leaf as a whole.
        is_lost = not main and "saturation" in excuses
        return passed(0 if is_lost else error, excuses)
    reason = "" if verdict == "wrong" else HOPELESS
    found = replace(
        formula.examine(entry), witnesses=witnesses, hand=run.hand[entry], reason=reason
    )
    row = _shown(
        f"{cotangent}, {run.variant.name}" if run.variant else cotangent, formula, leaf, found
    )
    is_widest = formula.gradients.formula is formula.gradients.as_run and not run.variant
    row = replace(row, formula=verdict if is_widest else "ok", as_run=verdict, error=error)
    row = replace(row, bound=float(row.bound + room[entry - leaf.span.start]))
    if verdict == "wrong":
        return _of_fault(row, Evidence(formula, leaf, found, run), batch_size)
    return Answer(row, None, partial(suspect_of, formula, leaf, found, run, run.trusted))


def passed(error: float = 0.0, excuses: tuple[str, ...] = ()) -> Answer:
    """An answer that adds to an ok row only its error and its excuses."""
    return Answer(Row("ok", "", error=error, excuses=excuses))


def refused(cotangent: str, refusal: Refusal) -> Answer:
    """The answer of a rule that raised."""
    hint = f"the rule raised for the dy “{cotangent}” or a multiple of it: {refusal}"
    return Answer(Row("inconclusive", "", hint=hint))


def row_of(rule: str, leaf: Leaf, answers: list[Answer], explain: bool, may_fail: bool) -> Row:
    """The row of the worst answer, or else of the main one with the worst error of all.

    If an ok row `may_fail` later, it keeps its gradients too.
    """
    row, hint, suspect = max(
        answers, key=lambda a: (severity(a.row.verdict), a.row.index is not None)
    )
    row = replace(row, rule=rule, path=leaf.path, leaf=keystr(leaf.path))
    if suspect and explain and (row.verdict != "ok" or may_fail):
        row = replace(row, errors=errors_in(suspect(), row.verdict == "wrong"))
    if row.verdict != "ok":
        return replace(row, hint=hint()) if hint and explain else row
    error = max(answer.row.error for answer in answers)
    excuses = tuple(dict.fromkeys(name for answer in answers for name in answer.row.excuses))
    resolution = max(row.resolution, error * row.scale)
    return replace(row, as_run="ok", error=error, excuses=excuses, resolution=resolution)


def _of_fault(row: Row, evidence: Evidence, batch_size: int | None) -> Answer:
    row = _compared(replace(row, error=evidence.error), evidence.hand, evidence.true)
    return Answer(row, partial(hint_for, evidence, batch_size), lambda: evidence.suspect)


def _shown(cotangent: str, formula: Formula, leaf: Leaf, found: Finding) -> Row:
    return Row(
        found.verdict,
        "",
        hint=found.reason,
        index=leaf.index(found.entry),
        hand=float(found.hand) + 0.0,  # adding 0 drops the sign of −0
        autodiff=float(formula.autodiff[found.entry]) + 0.0,
        numeric=found.numeric.centre + 0.0,
        bound=float(found.numeric.radius),
        scale=float(formula.gradients.scale[leaf.span].max()),
        coverage=found.coverage,
        cotangent=cotangent,
    )


def _compared(row: Row, hand: Vector, true: Vector) -> Row:
    """The row with the angle and the ratio between two gradients, if the true one has a length."""
    if not 0 < (size := length(true)) < np.inf:
        return row
    cosine = float((hand / (length(hand) or 1)) @ (true / size))
    return replace(row, cosine=cosine, norm_ratio=length(hand) / size)
