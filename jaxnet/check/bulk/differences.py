"""What the function's own values say of a whole leaf's gradient."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from jaxnet.check.access.compiled import SINGLE
from jaxnet.check.access.sizes import count_zeros, entry_of, ratio, size
from jaxnet.check.bulk import directions
from jaxnet.check.bulk.crossing import WIDEST_STEP, Crossing, Trial
from jaxnet.check.bulk.directions import Shape
from jaxnet.check.slopes import ladder, precision
from jaxnet.check.slopes.precision import ROUGH
from jaxnet.check.verdicts.finding import COARSEST_LENGTH, TWO_SLOPES
from jaxnet.check.verdicts.rooms import PEAK, without_baseline
from jaxnet.check.verdicts.table import Interval, Witnesses, decide, held_to

LOOKS = 9, 36
"""How many slopes are measured at first, and then if they leave a doubt."""

MOST_DIRECTIONS = 24
"""A scalar output gives one slope for each direction, and gets no more of those than this."""

SHARP = 0.04
"""With a resolution as fine as this, or as a few times half the digits, one look is enough."""

FAR_AWAY = 2.0**20
"""A leaf that moves no output even by this many times its size is not used."""

LEAP = 4
"""Between two rungs, a leap is this many times what the steepest slope and rounding explain."""


class Judgement(NamedTuple):
    """One look at a leaf.

    Attributes:
        witnesses: For the table.
        crossing: What was measured.
        resolution: The error that is not ruled out, as a share of the leaf's length.
        excuses: The names of those that it rests on.
        reason: Why there is no verdict, if there is none.
        place: The entry that was measured alone, if one was.
        numeric: The slope there, with all the room that the rule has.
    """

    witnesses: Witnesses
    crossing: Crossing
    resolution: float = math.inf
    excuses: tuple[str, ...] = ()
    reason: str = ""
    place: int | None = None
    numeric: Interval | None = None

    @property
    def is_off(self) -> bool:
        return decide(self.witnesses) == "wrong"

    def unheard(self) -> "Judgement":
        """The same look, as one that was too rough to say anything."""
        return Judgement(self.witnesses.silenced(), self.crossing, reason=_TOO_ROUGH)


@dataclass(frozen=True, eq=False)
class Differences:
    """Weighs the claims of a trial, which may be off by the share `room` of their length."""

    trial: Trial
    room: float

    def confirms(self, on_kinks: bool) -> bool:
        """Whether a quick look bears out claims that autodiff has seconded."""
        shape = directions.keeping_ties if on_kinks else directions.evenly
        step = min(self.trial.site.eps ** (1 / 3), WIDEST_STEP) / 2
        return self.trial.miss_over(shape, step, count=2) <= self.room

    def judge(self) -> Judgement:
        """The first miss that no kink explains, or else the sharpest look."""
        looks = []
        for found in self._looks():
            if found.is_off or found.reason == TWO_SLOPES:
                return found
            looks.append(found)
        best = min(looks, key=lambda found: found.resolution)
        # A miss that the whole leaf has room for may all lie in a few entries.
        return self._placed(best) if best.crossing.excess and not best.reason else best

    def _looks(self) -> Iterator[Judgement]:
        """Those that may pass the leaf, and then those that can only convict it."""
        trial, finest = self.trial, math.inf
        for shape in directions.evenly, directions.by_size:
            found = self._look(shape)
            if "kink" in found.excuses:  # any subgradients will do, if they are valid together
                tied = self._look(directions.keeping_ties)
                found = (
                    tied._replace(excuses=("kink",)) if tied.is_off or tied.crossing.size else found
                )
            yield found
            if (finest := min(finest, found.resolution)) <= min(SHARP, 16 * trial.site.eps**0.5):
                break
        zeros = count_zeros(trial.site.on, trial.claims[0]) / trial.leaf.size
        if 0 < zeros < 1:
            step, level = found.crossing.step, found.crossing.size * zeros**0.5
            yield self._look(directions.where_zero, step, level)._replace(resolution=math.inf)
        if finest > COARSEST_LENGTH and zeros < 1 and self._is_smooth(found.crossing):
            yield self._look(directions.uphill)._replace(resolution=math.inf)

    def _look(self, shape: Shape, step: float | None = None, level: float = 0.0) -> Judgement:
        """Look once, and again along new directions if that leaves a doubt.

        The room is a share of the slopes that are measured, or of `level` if that is more.
        """
        trial, step = self.trial, step or self.trial.best_step(shape)
        for slopes in LOOKS:
            count = min(math.ceil(slopes / trial.mixed), MOST_DIRECTIONS)
            mixed, *_ = parts = trial.parts(trial.look(shape, step, count))
            usual = max(level, mixed.size)
            rooms = [self.room * max(a.size, trial.terms_under(a) * usual) for a in parts]
            is_off = any(a.miss > 1.5 * a.noise + b / 8 for a, b in zip(parts, rooms, strict=True))
            is_nearly_sharp = (
                COARSEST_LENGTH < ratio(mixed.unseen, mixed.size) < 2 * COARSEST_LENGTH
            )
            if not (is_off or is_nearly_sharp):
                break
        if self._is_smooth(mixed):
            for part, room in zip(parts, rooms, strict=True):
                if part.excess > room:
                    return self._placed(
                        Judgement(held_to(room, part.excess), part), mixed.is_kinked
                    )
        found = self._without_fault(mixed)
        # One output may be lost beside the others, and too coarse to judge alone.
        alone = (part for part in parts[1:] if not trial.terms_under(part))
        if any(part.miss > part.size / 2 > 0 for part in alone):
            return found.unheard()
        return found

    def _is_smooth(self, found: Crossing) -> bool:
        """Whether the step is fine enough for a slope over it to say anything of the point."""
        return found.noise <= max(found.size / 4, ROUGH * self.trial.height / found.step)

    def _without_fault(self, found: Crossing) -> Judgement:
        """A look that found no fault counts only if it would have."""
        resolution, height = ratio(found.unseen, found.size), self.trial.height
        excuses: tuple[str, ...] = ()
        # A gradient of about zero has no scale, so what went unseen must barely move the output.
        is_noise = max(found.size, found.claim) <= found.safety * found.noise
        is_faint = found.unseen <= without_baseline(self.trial.site.eps) * height
        is_still = not (found.size or found.claim)
        is_unused = is_still and not self.trial.look(found.shape, FAR_AWAY, count=1).size
        if is_unused or (is_noise and is_faint):
            resolution, excuses = ratio(found.unseen, height), ("zero gradient",)
        witnesses = held_to(self.room, 0, resolution <= max(COARSEST_LENGTH, self.room))
        reason = "" if decide(witnesses) == "ok" else _TOO_ROUGH
        return Judgement(witnesses, found, resolution, excuses, reason)

    def _placed(self, found: Judgement, looks_kinked: bool = False) -> Judgement:
        """A miss, with the entry that adds most to it measured alone, down to the finest steps."""
        crossing, trial = found.crossing, self.trial.under(found.crossing.columns)
        place, on = trial.locate(crossing), trial.site.on
        samples, claim = trial.at_entry(place, full=True), entry_of(on, trial.claims[0], place)
        best = ladder.estimate(samples)
        # Unless the whole leaf is off, one entry must be so on the scale of the largest.
        scale = abs(claim) if found.is_off else PEAK * size(on, trial.claims[:1]).peak
        rule, slope = Interval(claim, self.room * scale), interval_of(best)
        placed = found._replace(place=place, numeric=slope.widened_by(rule.radius))
        excused = placed._replace(witnesses=found.witnesses.silenced())
        if found.is_off and not best.kink and self._is_on_stairs(samples, place, rule, crossing):
            return excused._replace(reason=TWO_SLOPES)
        if not slope.meets(rule):
            return placed._replace(witnesses=Witnesses(rule, None, slope))
        if not found.is_off:
            return found
        if best.kink and crossing.shape is not directions.keeping_ties:
            return excused._replace(excuses=("kink",), reason=_KINKS)
        if (looks_kinked or best.kink) and crossing.miss <= crossing.kink:
            return excused._replace(reason=_KINKS)
        # In half precision, one entry alone moves too few outputs to clear the rule.
        expected = min(ratio(crossing.miss, crossing.claim), 1) * abs(claim)
        is_cleared = slope.radius < expected / 2 and not best.kink and samples.eps <= SINGLE
        return excused._replace(reason=TWO_SLOPES) if is_cleared else placed

    def _is_on_stairs(
        self, samples: ladder.Samples, place: int, rule: Interval, crossing: Crossing
    ) -> bool:
        """Whether the function leaps near this entry, or has stairs with the claim for a tread."""
        site, i, slope = self.trial.site, self.trial.leaf.number, ladder.estimate(samples).slope
        steepest = max(size(site.on, self.trial.claims[crossing.columns]).peak, abs(slope))
        reach = 4 * crossing.step * max(abs(entry_of(site.on, site.x[i], place)), site.typical[i])
        rises = np.abs(np.diff(samples.quotients * samples.steps, prepend=0))
        runs = np.diff(samples.steps, prepend=0)
        is_leap = rises > LEAP * (steepest * runs + 2 * samples.rounding)
        if is_leap[:, samples.steps <= reach].any():
            return True
        finest = ladder.estimate(samples.at(slice(max(len(runs) // 2, ladder.SHORT))))
        is_tread = interval_of(finest).meets(rule) and finest.bound < abs(slope - rule.centre) / 2
        is_tread |= not crossing.claim and samples.still[:, 0].all()
        return bool(is_tread and precision.leaps(site))


def interval_of(estimate: ladder.Estimate) -> Interval:
    """Where a ladder puts any valid slope."""
    return Interval(float(estimate.slope), float(estimate.bound + estimate.kink))


_TOO_ROUGH = (
    "rounding, kinks or jumps in the function's output hide its slope. Give a reference, or check "
    "fewer entries or in a wider dtype"
)
_KINKS = (
    "many entries lie on kinks, where differences cannot tell one subgradient from another. Check "
    "at a point off them, or give a reference"
)
