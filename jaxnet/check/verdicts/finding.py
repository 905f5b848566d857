"""The answer to one question about one leaf."""

from dataclasses import dataclass
from typing import Literal, TypeAlias

import numpy as np

from jaxnet.check.verdicts.table import Interval, Verdict

Coverage: TypeAlias = Literal["entries", "probes", ""]

COARSEST = 0.25
"""A leaf is ok only if it is shown to be right to this share of its largest entry."""


@dataclass(frozen=True)
class Finding:
    """What was found in one leaf, under one cotangent.

    Attributes:
        verdict: The verdict.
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

    verdict: Verdict
    entry: int
    hand: float
    numeric: Interval
    reason: str = ""
    excuses: tuple[str, ...] = ()
    resolution: float = np.nan
    miss: float = 0.0
    coverage: Coverage = "entries"
    on_kink: bool = False
