"""What the function's own values say of a whole leaf's gradient."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from jaxnet.check.access.sizes import count_zeros, entry_of, place_of_largest
from jaxnet.check.bulk import crossing
from jaxnet.check.bulk.crossing import Crossing, Shape, Trial
from jaxnet.check.slopes import ladder
from jaxnet.check.slopes.precision import ROUGH
from jaxnet.check.verdicts.finding import TOO_NOISY, TWO_SLOPES
from jaxnet.check.verdicts.table import Interval, Witnesses, decide, held_to

FIRST_LOOK, SECOND_LOOK = 9, 36
"""How many slopes are measured at first, and then if they miss by more than their noise."""

COARSEST = 0.08
"""A leaf is ok only if it is shown to be right to this share of its length."""

SHARP = 0.04
"""With a resolution as fine as this, or half the digits, no other kind of direction is tried."""

KINKED = 2.5
"""The point is on kinks if their room is this many times the noise. Rounding alone gives 1.7."""


class Judgement(NamedTuple):
    """One look at a leaf. Errors are shares of the leaf's length.

    Attributes:
        witnesses: For the table.
        crossing: What was measured.
        column: The cotangent that it speaks of.
        resolution: The error that is not ruled out.
        excuses: The names of those that it rests on.
        reason: Why there is no verdict, or what is known of the fault.
        place: The entry that was measured alone, if one was.
        numeric: The slope there, with all the room that the rule has.
    """

    witnesses: Witnesses
    crossing: Crossing
    column: int = 0
    resolution: float = math.inf
    excuses: tuple[str, ...] = ()
    reason: str = ""
    place: int | None = None
    numeric: Interval = Interval(math.nan, math.nan)

    @property
    def is_off(self) -> bool:
        return decide(self.witnesses) == "wrong"


@dataclass(frozen=True, eq=False)
class Differences:
    """Weighs the claims of a trial.

    Attributes:
        trial: The trial.
        room: The share of the leaf's length by which they may be off.
        levels: For each cotangent, the least size of its slopes beside those of the first.
    """

    trial: Trial
    room: float
    levels: list[float]

    def confirm(self, on_kinks: bool) -> Judgement | None:
        """A quick look at claims that autodiff has seconded. None if it leaves a doubt."""
        shape = crossing.keeping_ties if on_kinks else crossing.evenly
        step = min(self.trial.site.eps ** (1 / 3), crossing.WIDEST_STEP) / 2
        found = self.trial.look(shape, step, 1 if self.trial.mixed > 1 else 2)
        allowed = self.room * found.size + 2 * found.noise
        if found.miss <= allowed and found.noise <= COARSEST * found.size:
            return Judgement(held_to(allowed, found.miss), found)
        return None

    def judge(self) -> Judgement:
        """The first fault, placed at an entry, or else the sharpest look."""
        looks = []
        for found in self._looks():
            if found.is_off:
                return self._placed(found)
            looks.append(found)
        best = min(looks, key=lambda found: found.resolution)
        # A miss that the whole leaf has room for may all lie in a few entries.
        if best.crossing.under(slice(self.trial.mixed)).excess() > 0:
            return self._placed(best)
        return best

    def _looks(self) -> Iterator[Judgement]:
        finest = math.inf
        for shape in crossing.evenly, crossing.by_size:
            found = self._look(shape)
            if found.excuses == ("kink",):  # any subgradient will do, if they are valid together
                tied = self._look(crossing.keeping_ties)
                reason = _NO_SUBGRADIENT if tied.is_off else tied.reason
                found = tied._replace(excuses=("kink",), reason=reason)
            yield found
            if (finest := min(finest, found.resolution)) <= min(
                SHARP, self.trial.site.eps**0.5 * 16
            ):
                break
        on, claims, size = (
            self.trial.site.on,
            self.trial.claims[0],
            found.crossing.under(slice(self.trial.mixed)).size,
        )
        if 0 < (zeros := count_zeros(on, claims)) < self.trial.leaf.size:
            level = size * (zeros / self.trial.leaf.size) ** 0.5
            yield self._look(crossing.where_zero, found.crossing.step, level)._replace(
                resolution=math.inf
            )
        if finest > COARSEST and zeros < self.trial.leaf.size:
            yield self._look(crossing.uphill)._replace(resolution=math.inf)

    def _look(self, shape: Shape, step: float | None = None, level: float = 0.0) -> Judgement:
        """Look once, and again with new directions if the first look leaves a doubt."""
        trial, step = self.trial, step or self.trial.best_step(shape)
        for slopes in FIRST_LOOK, SECOND_LOOK:
            whole = trial.look(shape, step, min(-(-slopes // trial.mixed), 24))
            mixed = whole.under(slice(trial.mixed))
            columns = [
                mixed,
                *(whole.under(slice(i, i + 1)) for i in range(trial.mixed, len(trial.claims))),
            ]
            rooms = [
                self.room * max(c.size, share * max(level, mixed.size))
                for c, share in zip(columns, self.levels[trial.mixed - 1 :], strict=True)
            ]
            doubts = (
                c.miss > 1.5 * c.noise + room / 8 for c, room in zip(columns, rooms, strict=True)
            )
            if not any(doubts):
                break
        is_kinked = mixed.kink > KINKED * mixed.noise
        for number, (found, room) in enumerate(zip(columns, rooms, strict=True)):
            if found.excess(found.kink * is_kinked) > room and self._is_smooth(mixed):
                column = number and trial.mixed - 1 + number
                return Judgement(held_to(room, found.excess()), whole, column)
        if is_kinked and mixed.excess() > rooms[0]:
            return Judgement(held_to(rooms[0], 0, False), whole, excuses=("kink",), reason=_KINKS)
        return self._resolved(whole, mixed, rooms[0])

    def _resolved(self, whole: Crossing, mixed: Crossing, room: float) -> Judgement:
        """A look that found no fault. It counts only if it would have."""
        unseen, size, excuses = mixed.safety * max(mixed.miss, mixed.noise / 2), mixed.size, ()
        # A gradient of about zero has no scale, so what went unseen must barely move the output.
        faint = max(self.room, self.trial.site.eps**0.5 / 16) * self.trial.height
        if (
            size <= mixed.safety * mixed.noise
            and unseen <= faint
            and (self.trial.mixed > 1 or self.trial.site.eps < 1e-5)
        ):
            size, excuses = self.trial.height or 1, ("zero gradient",)
        resolution = (
            float(np.nan_to_num(np.divide(unseen, size), nan=math.inf, posinf=math.inf))
            if unseen
            else 0.0
        )
        witnesses = held_to(room, 0, resolution <= max(COARSEST, self.room))
        return Judgement(
            witnesses, whole, 0, resolution, excuses, TOO_NOISY * (decide(witnesses) != "ok")
        )

    def _is_smooth(self, found: Crossing) -> bool:
        """Whether the step is fine enough for a slope over it to say anything of the point."""
        return found.noise <= max(found.size / 4, ROUGH * self.trial.height / found.step)

    def _placed(self, found: Judgement) -> Judgement:
        """A miss, with the entry that adds most to it measured alone, down to the finest steps."""
        trial, on, column = self.trial, self.trial.site.on, found.column
        place = trial.locate(found.crossing, column)
        claim, samples = (
            entry_of(on, trial.claims[column], place),
            trial.at_entry(place, column, full=True),
        )
        best = ladder.estimate(samples)
        largest = abs(
            entry_of(on, trial.claims[column], place_of_largest(on, trial.claims[column]))
        )
        slope, rule = (
            Interval(float(best.slope), float(best.bound + best.kink)),
            Interval(claim, 2 * self.room * largest * (not found.is_off) + self.room * abs(claim)),
        )
        found = found._replace(
            place=place, numeric=Interval(slope.centre, slope.radius + rule.radius)
        )
        on_stairs = claim == 0 and samples.still[:, : ladder.SHORT].all() and best.slope
        if not (slope.meets(rule) or on_stairs):
            return found._replace(witnesses=Witnesses(rule, None, slope))
        if not found.is_off:
            return found._replace(place=None)
        if found.reason:
            return found
        # The wide steps of the crossing may have climbed stairs, or passed over a kink.
        unit = max(
            abs(entry_of(on, trial.site.x[trial.leaf.number], place)),
            trial.site.typical[trial.leaf.number],
        )
        rung = np.abs(np.log(samples.steps / (2 * found.crossing.step * unit))).argmin()
        if (
            on_stairs
            or best.kink
            or not slope.meets(Interval(float(samples.quotients[:, rung].mean()), rule.radius))
        ):
            return found._replace(
                witnesses=replace(found.witnesses, differences=None), reason=TWO_SLOPES
            )
        return found


_KINKS = (
    "many entries lie on kinks, where differences cannot tell one subgradient from another. Check "
    "at a point off them, or give a reference"
)
_NO_SUBGRADIENT = (
    "the point is on kinks, and the rule is off where tied entries move as one: are ties paid more "
    "than once?"
)
