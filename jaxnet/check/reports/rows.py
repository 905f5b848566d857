"""The answers about one leaf, under all the cotangents, as one row."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from jax.tree_util import keystr

from jaxnet.check.access.layout import Leaf, length
from jaxnet.check.reports.evidence import Evidence
from jaxnet.check.reports.report import Row
from jaxnet.check.verdicts.as_run import AsRun
from jaxnet.check.verdicts.finding import Finding
from jaxnet.check.verdicts.formula import Formula
from jaxnet.check.verdicts.table import Verdict


@dataclass(frozen=True)
class Answer:
    """One question's answer for one leaf and cotangent.

    Attributes:
        verdict: The verdict.
        cotangent: The cotangent's name.
        error: The relative error that was measured.
        excuses: The names of those that the verdict rests on.
        fields: The row's numbers, if this answer is one that a row may show.
        evidence: What hints go by, if the verdict is wrong.
        refusal: What the rule raised, if it did.
    """

    verdict: Verdict
    cotangent: str
    error: float = 0.0
    excuses: tuple[str, ...] = ()
    fields: dict[str, Any] = field(default_factory=dict)
    evidence: Evidence | None = None
    refusal: str = ""

    @property
    def is_final(self) -> bool:
        """Whether no other cotangent can add to it: it is wrong, or there is no finite slope."""
        return self.verdict == "wrong" or not np.isfinite(self.fields.get("hand", 0))

    @staticmethod
    def of_formula(name: str, formula: Formula, leaf: Leaf, found: Finding, main: bool) -> "Answer":
        """The answer to the first question."""
        fields: dict[str, Any] = _numbers(formula, leaf, found) | {"formula": found.verdict}
        if found.verdict == "ok":  # the row shows the rule as it is run, and the room that has
            run = AsRun(formula)
            room = run.compare(leaf).room[found.entry - leaf.span.start] if main else 0
            fields |= {"hand": run.hand[found.entry], "bound": fields["bound"] + room}
        evidence = Evidence(formula, leaf, found) if found.verdict == "wrong" else None
        error = np.nan_to_num(found.miss / formula.gradients.level[found.entry])
        return Answer(
            found.verdict, name, error, found.excuses, fields if main or evidence else {}, evidence
        )

    @staticmethod
    def of_run(name: str, run: AsRun, leaf: Leaf, main: bool) -> "Answer":
        """The answer to the second question."""
        formula, compared = run.formula, run.compare(leaf)
        name += f", {run.variant.name}" if run.variant else ""
        if (verdict := compared.verdict) == "ok":
            # What one saturated output alone has lost says nothing of the leaf as a whole.
            is_lost = not main and "saturation" in compared.excuses
            return Answer("ok", name, 0 if is_lost else compared.error, compared.excuses)
        found = formula.examine(compared.entry)
        room = found.numeric.radius + compared.room[compared.entry - leaf.span.start]
        found = replace(
            found, hand=run.hand[compared.entry], reason=_HOPELESS * (verdict != "wrong")
        )
        fields = _numbers(formula, leaf, found) | {"bound": room, "as_run": verdict}
        is_widest = formula.gradients.formula is formula.gradients.as_run and not run.variant
        fields["formula"] = verdict if is_widest else "ok"
        evidence = Evidence(formula, leaf, found, run) if verdict == "wrong" else None
        return Answer(verdict, name, compared.error, (), fields, evidence)


def row_of(rule: str, leaf: Leaf, answers: list[Answer], hint: Callable[[Evidence], str]) -> Row:
    """The row that shows the worst answer, or else the main one with the worst error of all."""
    order = ["wrong", "inconclusive", "ok"]
    shown = min(answers, key=lambda answer: (order.index(answer.verdict), not answer.fields))
    fields: dict[str, Any] = {
        k: float(v) + 0.0 if isinstance(v, float) else v for k, v in shown.fields.items()
    }
    row = Row(
        shown.verdict, rule, leaf.path, keystr(leaf.path), cotangent=shown.cotangent, **fields
    )
    if shown.evidence:
        evidence = shown.evidence
        row = replace(row, hint=hint(evidence), error=max(shown.error, evidence.error))
        if 0 < (size := length(evidence.true)) < np.inf:
            cosine = (evidence.hand / (length(evidence.hand) or 1)) @ (evidence.true / size)
            row = replace(row, cosine=float(cosine), norm_ratio=length(evidence.hand) / size)
        return replace(row, resolution=np.nan)
    if shown.verdict == "inconclusive":
        error = shown.error if row.as_run else np.nan
        return replace(row, hint=shown.refusal or row.hint, error=error, resolution=np.nan)
    error = float(max(answer.error for answer in answers))
    excuses = tuple(dict.fromkeys(name for answer in answers for name in answer.excuses))
    resolution = max(row.resolution, error * row.scale)
    return replace(
        row,
        as_run="ok",
        error=error,
        excuses=excuses,
        resolution=resolution,
        cosine=1.0,
        norm_ratio=1.0,
    )


def _numbers(formula: Formula, leaf: Leaf, found: Finding) -> dict[str, Any]:
    return {
        "hint": found.reason,
        "index": leaf.index(found.entry),
        "hand": found.hand,
        "autodiff": formula.autodiff[found.entry],
        "numeric": found.numeric.centre,
        "bound": found.numeric.radius,
        "scale": formula.gradients.scale[leaf.span].max(),
        "resolution": found.resolution,
        "coverage": found.coverage,
    }


_HOPELESS = (
    "the formula is right, but this dtype cannot hold the gradient here: rounding alone, as in "
    "plain autodiff, spoils over a quarter of it. Compute in a wider dtype"
)
