"""The answer to one question about one leaf."""

from dataclasses import dataclass
from typing import Literal, TypeAlias

import numpy as np

from jaxnet.check.slopes.ladder import Estimate
from jaxnet.check.verdicts.table import Interval, Verdict, Witnesses, decide

Coverage: TypeAlias = Literal["entries", "probes", "length", ""]

COARSEST = 0.25
"""A leaf is ok only if it is shown to be right to this share of its largest entry."""

COARSEST_LENGTH = 0.08
"""In bulk, a formula is ok only if it is shown to be right to this share of the leaf's length."""


@dataclass(frozen=True)
class Finding:
    """What was found in one leaf, under one cotangent.

    Attributes:
        witnesses: What the table decides on.
        entry: The worst entry, as a position in the vector of all leaves.
        hand: The rule's value there.
        numeric: What finite differences measured there, with all the room that the rule has.
        reason: What is known of the cause before looking for patterns.
        excuses: The names of those that the verdict rests on.
        resolution: The largest fault in one entry that is not ruled out.
        miss: The largest error in one entry that differences have shown.
        coverage: How the entries were covered.
        on_kink: Whether the two sides of that entry have different slopes.
    """

    witnesses: Witnesses
    entry: int
    hand: float
    numeric: Interval
    reason: str = ""
    excuses: tuple[str, ...] = ()
    resolution: float = np.nan
    miss: float = 0.0
    coverage: Coverage = "entries"
    on_kink: bool = False

    @property
    def verdict(self) -> Verdict:
        return decide(self.witnesses)


def shows_finite_slope(best: Estimate, hand: float) -> bool:
    """Whether differences refute a rule that is not finite.

    A slope that grows like a logarithm looks roughly finite, so an infinity takes more to refute.
    """
    share = COARSEST**3 if np.isinf(hand) else COARSEST
    return bool(best.bound < share * max(abs(best.slope), best.kink, 1))


TWO_SLOPES = (
    "small and large steps measure different slopes, and the rule matches one of them: the "
    "function has ripples or steps here. Compare with a smooth twin, or check at another point"
)
NO_FINITE_SLOPE = (
    "the rule is not finite, but the function has no finite slope here in this dtype either. "
    "Check at a point inside its domain"
)
TOO_NOISY = (
    "rounding in the function's output hides its slope. Check fewer entries, in a wider dtype or "
    "without a large offset"
)
HOPELESS = (
    "in this dtype the rule is too far off to be called right. Its rounding would spoil "
    "plain autodiff as much, so compute in a wider one"
)
