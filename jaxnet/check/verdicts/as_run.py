"""The second question: is the rule right as it is run, in the user's dtypes?"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import Literal, NamedTuple

import numpy as np

from jaxnet.check.access.compiled import SINGLE, Program
from jaxnet.check.access.layout import Leaf, Vector, length, relative_error
from jaxnet.check.verdicts import allowances
from jaxnet.check.verdicts.cotangents import Variant
from jaxnet.check.verdicts.excuses import name_of
from jaxnet.check.verdicts.finding import COARSEST
from jaxnet.check.verdicts.formula import Formula
from jaxnet.check.verdicts.gradients import slack
from jaxnet.check.verdicts.table import Verdict

AUTODIFF_MARGIN = 16
"""How many times plain autodiff's error a rule may have. Half precision has less to spare."""

UNKNOWN_LOSS = 4
"""Without autodiff, a rule must keep this many times half its digits, which float16 would not."""

OWN_SCALE = 16
"""How many times its share of the leaf's room one entry may take, since errors vary by chance."""

PEAK = 2
"""And how many times the room of the leaf's largest entry."""


class Room(NamedTuple):
    """An allowance: `noise` stands in for rounding, a `gap` is forgiven, `entry` is for one."""

    name: str
    kind: Literal["noise", "gap", "entry"]
    values: Vector


class Comparison(NamedTuple):
    """One leaf as it is run, beside the trusted gradient.

    Attributes:
        verdict: `inconclusive` if it lies within its room, but that room is too wide to trust.
        entry: The worst entry.
        room: How far each entry may be off.
        error: The relative error, by the largest entry or by length, whichever is worse.
        excuses: The allowances without which it would not fit.
    """

    verdict: Verdict
    entry: int
    room: Vector
    error: float
    excuses: tuple[str, ...]


@dataclass(frozen=True, eq=False)
class AsRun:
    """The rule's result for the user, under a cotangent or a variant of it."""

    formula: Formula
    variant: Variant | None = None

    @cached_property
    def hand(self) -> Vector:
        gradients = self.formula.gradients
        return (
            self._run(self.variant.rule or gradients.as_run.compiled.rule)
            if self.variant
            else gradients.hand
        )

    @cached_property
    def trusted(self) -> Vector:
        """Autodiff's gradient, or the formula where it has passed in spite of autodiff."""
        return np.where(self.formula.disputed, self.formula.claimed, self.formula.autodiff)

    def compare(self, leaf: Leaf) -> Comparison:
        """Take allowances, the least doubtful first, until the leaf is ok or none is left."""
        taken: list[Room] = []
        rooms, found = self._rooms(), self._with(leaf, [])
        while found.verdict != "ok" and (room := next(rooms, None)):
            taken.append(room)
            found = self._with(leaf, taken)
        for room in list(taken) if found.verdict == "ok" else ():  # name only those that it needs
            fewer = [other for other in taken if other is not room]
            if (without := self._with(leaf, fewer)).verdict == "ok":
                taken, found = fewer, without
        return found

    def _with(self, leaf: Leaf, rooms: list[Room]) -> Comparison:
        span, gradients = leaf.span, self.formula.gradients
        gaps, scale = self._gaps[span], gradients.scale[span]
        level = np.maximum(scale, gradients.vanishing[span])

        def of(kind: str) -> list[Vector]:
            return [room.values[span] for room in rooms if room.kind == kind]

        def relative(gaps: Vector) -> float:
            return float(np.nan_to_num(relative_error(gaps, level), posinf=np.inf))

        noise = reduce(np.maximum, of("noise"), slack(self._eps) / 2 * scale)
        alone = np.minimum(OWN_SCALE * noise + sum(of("entry")), PEAK * noise.max())
        forgiven = sum(of("gap"))
        rest = np.maximum(gaps - forgiven, 0)
        verdict: Verdict = "ok" if relative(rest) <= COARSEST else "inconclusive"
        if (beyond := rest > alone).any() or length(rest) > length(noise):
            verdict = "wrong"
        entry = span.start + int((np.where(beyond, gaps, 0) if beyond.any() else rest).argmax())
        room, names = alone + forgiven + self._underflow[span], tuple(room.name for room in rooms)
        return Comparison(verdict, entry, room, relative(gaps), names)

    def _rooms(self) -> Iterator[Room]:
        gradients, eps = self.formula.gradients, self._eps
        margin = min(slack(eps) / eps, AUTODIFF_MARGIN)
        if (loss := gradients.autodiff_loss) is not None:
            yield Room("autodiff loses as much", "noise", margin * self._with_variant(loss))
        elif eps <= SINGLE:
            yield Room(
                "no baseline",
                "noise",
                eps**0.5 / UNKNOWN_LOSS * np.maximum(gradients.scale, gradients.vanishing),
            )
        # A half-precision kernel is expected to keep in float32 what plain autodiff keeps.
        is_half, moved = eps > SINGLE, eps * gradients.sensitivity
        if is_half and loss is not None:
            yield Room("conditioning", "entry", margin * moved)
        else:
            yield Room("conditioning", "noise", moved if is_half else margin * moved)
        # Terms that cancel may lose as many digits as the leaf, or as any other sum.
        small = np.where(
            gradients.may_cancel, np.inf, gradients.allowed(allowances.small_entry, eps)
        )
        yield Room(name_of(allowances.small_entry), "entry", small)
        for allow, precision in (
            (allowances.zero_gradient, max(eps, slack(eps) / AUTODIFF_MARGIN)),
            (allowances.saturation, eps),
            (allowances.kink_nearby, eps),
        ):
            yield Room(name_of(allow), "gap", gradients.allowed(allow, precision))
        yield Room("rtol", "gap", gradients.accepted)

    @property
    def _eps(self) -> float:
        return self.formula.gradients.as_run.compiled.eps

    def _run(self, program: Program | None) -> Vector:
        assert self.variant
        point = self.formula.gradients.as_run
        terms = (w * point.gradient(program, None, part) for w, part in self.variant.terms)
        return np.asarray(sum(terms))

    @cached_property
    def _plain(self) -> Vector:
        return self._run(self.formula.gradients.as_run.compiled.autodiff)

    def _with_variant(self, loss: Vector) -> Vector:
        """What plain autodiff loses under the variant. Scaling up cures an underflow."""
        if not self.variant:
            return loss
        compiled = self.formula.gradients.as_run.compiled
        here = np.nan_to_num(np.abs(self._plain - self.trusted), posinf=0)
        cured = compiled.inputs.spacing(np.zeros_like(loss)) if self._weight < 1 else 0
        return np.asarray(np.maximum(here, loss - cured))

    @cached_property
    def _gaps(self) -> Vector:
        """How far each entry is off, unless its true value or autodiff's is out of range."""
        counts = np.isfinite(self.formula.gradients.hand) & np.isfinite(self.trusted)
        if self.variant and (counts & ~np.isfinite(self.hand)).any():
            has_plain = self.formula.gradients.as_run.compiled.autodiff
            counts &= np.isfinite(self._plain) if has_plain else True
        gaps = np.nan_to_num(np.abs(self.hand - self.trusted), nan=np.inf, posinf=np.inf)
        return np.where(counts, np.maximum(gaps - self._underflow, 0), 0)

    @property
    def _weight(self) -> float:
        return max(abs(weight) for weight, _ in self.variant.terms) if self.variant else 1

    @cached_property
    def _underflow(self) -> Vector:
        """What is below the smallest normal number may be flushed to 0, though not in float16.

        Scaling the cotangent up lowers only float16's floor. A rule may work out the slope itself
        in float32, where it underflows before the cotangent meets it.
        """
        inputs = self.formula.gradients.as_run.compiled.inputs
        floor = max(self._weight, 1) * inputs.spacing(np.zeros(inputs.size))
        for leaf in inputs.leaves if self._weight <= 1 else ():
            if leaf.dtype == np.float16:
                floor[leaf.span] = self._weight * float(np.finfo(np.float16).smallest_subnormal)
        return PEAK * floor
