"""The verdict on one gradient."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from decimal import ROUND_UP, Context
from typing import Any, Literal

from jaxnet.check.access.layout import Vector
from jaxnet.check.reports.errors import Errors
from jaxnet.check.verdicts.finding import Coverage
from jaxnet.check.verdicts.table import Verdict


@dataclass(frozen=True)
class Row:
    """The verdict on one rule's gradient for one leaf. A number that is not known is NaN.

    Attributes:
        verdict: `ok`, `wrong`, `inconclusive`, or `inexact` for a rule that differs on purpose.
        rule: The name of the layer, loss or function.
        path: The leaf's JAX key path. It is empty for the array that a layer takes as input.
        leaf: The leaf's name in the report.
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
        source: Where the rule is defined, as `file.py:line`, if it fails and that is known.
        errors: What `gradients`, the report's sentences and its map are made from.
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
    source: str = field(default="", compare=False)
    errors: Errors | None = field(default=None, compare=False, repr=False)

    @property
    def gradients(self) -> tuple[Vector, Vector] | None:
        """The rule's gradient and the trusted one, as NumPy arrays shaped like the leaf.

        Both are for the same `cotangent`, and the second has NaN where it was not measured. It is
        None for a row that is ok, or that is about no gradient.
        """
        return self.errors.gradients if self.errors else None

    @property
    def fails(self) -> bool:
        """Whether it keeps a check from passing."""
        return self.verdict not in ("ok", "inexact")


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
