"""The second question: is the rule right as it is run, in the user's dtypes?"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import NamedTuple

import numpy as np

from jaxnet.check.access.adapters import NUMPY
from jaxnet.check.access.compiled import SINGLE, Program
from jaxnet.check.access.layout import Leaf, Vector, length, relative_error
from jaxnet.check.slopes import precision
from jaxnet.check.verdicts import allowances, rooms
from jaxnet.check.verdicts.cotangents import Variant
from jaxnet.check.verdicts.excuses import name_of
from jaxnet.check.verdicts.finding import COARSEST
from jaxnet.check.verdicts.formula import Formula
from jaxnet.check.verdicts.rooms import AUTODIFF_MARGIN, Room, slack
from jaxnet.check.verdicts.table import Witnesses, held_to


class Comparison(NamedTuple):
    """One leaf as it is run, beside the trusted gradient.

    Attributes:
        witnesses: They say nothing if it lies within its room, but that is too wide to trust.
        entry: The worst entry.
        room: How far each entry may be off.
        error: The relative error, by the largest entry or by length, whichever is worse.
        excuses: The allowances without which it would not fit.
    """

    witnesses: Witnesses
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
        return self._run(gradients.as_run.compiled.rule) if self.variant else gradients.hand

    @cached_property
    def trusted(self) -> Vector:
        """Autodiff's gradient, or the formula where it has passed in spite of autodiff."""
        return np.where(self.formula.disputed, self.formula.claimed, self.formula.autodiff)

    def compare(self, leaf: Leaf) -> Comparison:
        """The leaf within the fewest allowances that it needs."""
        return rooms.with_fewest(self._rooms(), lambda taken: self._with(leaf, taken))

    def _with(self, leaf: Leaf, taken: list[Room]) -> Comparison:
        span, gradients = leaf.span, self.formula.gradients
        gaps, scale = self._gaps[span], gradients.scale[span]
        level = np.maximum(scale, gradients.vanishing[span])

        def of(kind: str) -> list[Vector]:
            return [values[span] for values in rooms.of_kind(taken, kind)]

        def relative(gaps: Vector) -> float:
            return float(np.nan_to_num(relative_error(gaps, level), posinf=np.inf))

        noise, forgiven = (
            reduce(np.maximum, of("noise"), slack(self._eps) / 2 * scale),
            sum(of("gap")),
        )
        alone, rest = rooms.alone(NUMPY, noise, sum(of("entry"))), np.maximum(gaps - forgiven, 0)
        load = float(
            np.fmax.reduce(
                [0, np.fmax.reduce(rest / alone), np.divide(length(rest), length(noise))]
            )
        )
        beyond = rest > alone
        entry = span.start + int((np.where(beyond, gaps, 0) if beyond.any() else rest).argmax())
        room, names = alone + forgiven + self._underflow[span], tuple(room.name for room in taken)
        return Comparison(
            held_to(1, load, relative(rest) <= COARSEST), entry, room, relative(gaps), names
        )

    def _rooms(self) -> Iterator[Room]:
        gradients, eps = self.formula.gradients, self._eps
        margin = rooms.margin(eps)
        if (loss := gradients.autodiff_loss) is not None:
            yield Room("autodiff loses as much", "noise", margin * self._with_variant(loss))
        elif share := rooms.without_baseline(eps):
            level = np.maximum(gradients.scale, gradients.vanishing)
            yield Room("no baseline", "noise", share * level)
        # A half-precision kernel is expected to keep in float32 what plain autodiff keeps.
        is_half, moved = eps > SINGLE, eps * gradients.sensitivity
        if is_half and loss is None:  # or, with none to show that, what its function keeps
            yield Room("conditioning", "noise", precision.share_inside(*gradients.sites) * moved)
        yield Room("conditioning", "entry" if is_half else "noise", margin * moved)
        # Terms that cancel may lose as many digits as the leaf, or as any other sum.
        small = np.where(
            gradients.may_cancel, np.inf, gradients.allowed(allowances.small_entry, eps)
        )
        yield Room(name_of(allowances.small_entry), "entry", small)
        for allow, fineness in (
            (allowances.zero_gradient, max(eps, slack(eps) / AUTODIFF_MARGIN)),
            (allowances.saturation, eps),
            (allowances.kink_nearby, eps),
        ):
            yield Room(name_of(allow), "gap", gradients.allowed(allow, fineness))
        yield Room("rtol", "gap", gradients.accepted)

    @property
    def _eps(self) -> float:
        return self.formula.gradients.as_run.eps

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
        return self.variant.weight if self.variant else 1

    @cached_property
    def _underflow(self) -> Vector:
        leaves = self.formula.gradients.as_run.compiled.inputs.leaves
        floors = [rooms.underflow(leaf.dtype, self._weight) for leaf in leaves]
        return np.repeat(floors, [leaf.size for leaf in leaves])
