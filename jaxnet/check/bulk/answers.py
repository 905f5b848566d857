"""What was found in whole arrays, as rows. Only the entry that a row shows comes to the host."""

import math
from dataclasses import replace
from functools import partial
from typing import Literal

import numpy as np

from jaxnet.check.access.adapters import Adapter, Array
from jaxnet.check.access.layout import Leaf, length
from jaxnet.check.access.sizes import entry_of, place_of_largest, ratio, size, times
from jaxnet.check.bulk import directions, hints
from jaxnet.check.bulk.differences import Judgement, interval_of
from jaxnet.check.bulk.entries import Comparison
from jaxnet.check.bulk.gradients import Gradients
from jaxnet.check.reports import words
from jaxnet.check.reports.row import Row
from jaxnet.check.reports.rows import Answer, passed
from jaxnet.check.reports.suspect import Suspect
from jaxnet.check.slopes import ladder
from jaxnet.check.verdicts.finding import HOPELESS, NO_FINITE_SLOPE, shows_finite_slope
from jaxnet.check.verdicts.table import Interval, Witnesses, decide
from jaxnet.core.trees import float_info


def of_not_finite(gradients: Gradients, leaf: Leaf) -> Answer:
    """A gradient that is not finite is wrong wherever the function has a slope."""
    on, hands = gradients.on, gradients.hand[leaf.number]
    autodiff = gradients.autodiff[leaf.number] if gradients.has_autodiff else None
    (place,) = on.numbers(_first_not_finite, hands, autodiff)
    best = _ladder(gradients, leaf, times(on, [hands], 0.0)[0], place)
    row = _row(gradients, leaf, place, interval_of(best))
    slope = row.autodiff
    if math.isnan(slope) and shows_finite_slope(best, row.hand):
        slope = float(best.slope)
    truth = Interval(slope, 0) if abs(slope) <= float(float_info(leaf.dtype).max) else None
    verdict = decide(Witnesses(Interval(row.hand, 0), None, truth))
    is_finite_wide = math.isfinite(entry_of(on, gradients.claimed[leaf.number], place))
    hint = words.not_finite(row.hand, leaf.dtype, is_finite_wide and gradients.widest_dtype(leaf))
    row = replace(row, verdict=verdict, formula=verdict, error=math.inf)
    off = on.compute(_not_finite, hands)
    suspect = partial(_suspect, gradients, leaf, hands, place, slope, autodiff, off)
    return Answer(replace(row, hint=hint if truth else NO_FINITE_SLOPE), None, suspect)


def of_stairs(gradients: Gradients, leaf: Leaf) -> Answer:
    """A gradient of zeros, for a function whose values are whole numbers."""
    row = _row(gradients, leaf, 0)
    return Answer(replace(row, error=0, scale=0, resolution=0, excuses=("stairs",)))


def of_comparison(
    found: Comparison, question: Literal["formula", "as_run"], batch_size: int | None
) -> Answer:
    """A fault stands unless a ladder at its worst entry takes the rule's side."""
    gradients, on, leaf, fit = found.gradients, found.gradients.on, found.leaf, found.fit
    verdict = decide(fit.witnesses)
    if verdict == "ok" and question == "as_run":
        return passed(fit.error, fit.excuses)
    if verdict == "ok":
        place = place_of_largest(on, found.trusted)
        row = _compared(_row(gradients, leaf, place), found)
        row = replace(row, excuses=fit.excuses, resolution=fit.error * fit.scale)
        hand = gradients.hand[leaf.number]
        return Answer(
            row, None, partial(_suspect, gradients, leaf, hand, place, row.autodiff, found.trusted)
        )

    place, room = found.worst()
    best = _ladder(gradients, leaf, found.trusted, place)
    rule = Interval(entry_of(on, found.hand, place), room)
    slope = interval_of(best)
    # On a kink, autodiff picks one subgradient by convention, and any other is as good.
    trusted = None if best.kink else Interval(entry_of(on, found.trusted, place), 0)
    if (
        question == "formula"
        and verdict == "wrong"
        and decide(Witnesses(rule, trusted, slope)) == "ok"
    ):
        return passed(0, ("kink" if best.kink else "autodiff refuted",))

    row = _row(gradients, leaf, place, slope.widened_by(room))
    row = replace(_compared(row, found), verdict=verdict, hand=rule.centre)
    row = replace(row, formula=verdict) if question == "formula" else replace(row, as_run=verdict)
    if found.variant:
        row = replace(row, cotangent=f"{row.cotangent}, {found.variant.name}")
    true = entry_of(on, found.trusted, place)
    suspect = _suspect(gradients, leaf, found.hand, place, true, found.trusted, found.off())
    if verdict != "wrong":
        return Answer(replace(row, hint=HOPELESS), None, lambda: suspect)
    return Answer(
        row, partial(hints.of_comparison, found, suspect, question, batch_size), lambda: suspect
    )


def of_differences(
    gradients: Gradients,
    leaf: Leaf,
    found: Judgement,
    room: float,
    is_seconded: bool,
    batch_size: int | None,
) -> Answer:
    """The answer of a crossing, whose errors are shares of the leaf's length."""
    on, crossing, verdict = gradients.on, found.crossing, decide(found.witnesses)
    claimed = gradients.claimed[leaf.number]
    place = place_of_largest(on, claimed) if found.place is None else found.place
    row = replace(
        _row(gradients, leaf, place, found.numeric),
        verdict=verdict,
        formula=verdict,
        coverage="length",
        scale=size(on, [claimed]).peak,
        hint=found.reason,
    )
    if crossing.size:
        slopes, claims = (a / (length(a) or 1) for a in (crossing.slopes, crossing.claims))
        row = replace(row, cosine=float(slopes @ claims), norm_ratio=crossing.claim / crossing.size)
    suspect = _suspect(gradients, leaf, claimed, place, row.numeric)
    if verdict == "inconclusive":
        return Answer(row, None, lambda: suspect)
    if verdict == "ok":
        error, resolution = ratio(crossing.excess, crossing.size), found.resolution
        if "zero gradient" in found.excuses:
            return Answer(
                replace(row, error=0, scale=0, resolution=resolution, excuses=found.excuses)
            )
        row = replace(row, error=error, resolution=resolution * row.scale)
        return Answer(replace(row, excuses=found.excuses), None, lambda: suspect)
    row = replace(row, error=ratio(crossing.miss, crossing.size))
    if is_seconded and crossing.shape is not directions.keeping_ties:
        return Answer(replace(row, hint=words.BLIND_AUTODIFF), None, lambda: suspect)
    hint = partial(hints.of_crossing, gradients, crossing, suspect, room, batch_size)
    return Answer(row, hint, lambda: suspect)


def _suspect(
    gradients: Gradients, leaf: Leaf, hand: Array, place: int, slope: float, *whole: Array | None
) -> Suspect:
    is_as_run = hand.dtype == gradients.as_run.x[leaf.number].dtype
    site = gradients.as_run if is_as_run else gradients.formula
    dy = gradients.cotangent.values
    return Suspect(site, gradients.wide, leaf, dy, hand, place, slope, *whole)


def _row(gradients: Gradients, leaf: Leaf, place: int, numeric: Interval | None = None) -> Row:
    """An ok row that shows one entry."""
    on, i = gradients.on, leaf.number
    return Row(
        "ok",
        "",
        index=leaf.index(leaf.span.start + place),
        hand=entry_of(on, gradients.hand[i], place),
        autodiff=entry_of(on, gradients.autodiff[i], place) if gradients.has_autodiff else math.nan,
        numeric=numeric.centre if numeric else math.nan,
        bound=numeric.radius if numeric else math.nan,
        coverage="entries",
        formula="ok",
        cotangent=gradients.cotangent.name,
    )


def _compared(row: Row, found: Comparison) -> Row:
    cosine, norm_ratio = found.angle
    fit = found.fit
    return replace(row, error=fit.error, scale=fit.scale, cosine=cosine, norm_ratio=norm_ratio)


def _ladder(gradients: Gradients, leaf: Leaf, claim: Array, place: int) -> ladder.Estimate:
    trial = gradients.trial(leaf, [gradients], [claim], mixed=1)
    return ladder.estimate(trial.at_entry(place, full=False))


def _not_finite(on: Adapter, hand: Array) -> Array:
    return ~on.xp.isfinite(hand)


def _first_not_finite(on: Adapter, hand: Array, trusted: Array | None) -> tuple[Array]:
    """One at which the trusted gradient is finite, if there is any."""
    xp = on.xp
    marks = on.cast(~xp.isfinite(hand), np.int8)
    marks = marks if trusted is None else marks * (1 + on.cast(xp.isfinite(trusted), np.int8))
    return (xp.argmax(xp.reshape(marks, (-1,))),)
