"""One whole gradient beside a trusted one: by the worst entry, by length and by their sum."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from typing import Any, NamedTuple

from jaxnet.check.access.adapters import Adapter, Array
from jaxnet.check.access.compiled import SINGLE
from jaxnet.check.access.layout import Leaf
from jaxnet.check.access.sizes import length_of, ratio, size
from jaxnet.check.bulk.gradients import Gradients
from jaxnet.check.verdicts import rooms
from jaxnet.check.verdicts.cotangents import Variant
from jaxnet.check.verdicts.finding import COARSEST, COARSEST_LENGTH
from jaxnet.check.verdicts.rooms import PEAK, Room, of_kind, slack
from jaxnet.check.verdicts.table import Witnesses, decide, held_to

OUTLIER = 64
"""A small entry may lose to cancellation this many times the leaf's mean error, of its largest."""

OWN_SHARE = 4
"""How many times its share of the room one entry may take beyond that."""

LEAST_MARGIN = 2
"""How many times plain autodiff's error a large half-precision gradient may have."""

ZERO_ROUNDINGS = 16
"""How many roundings of its terms a gradient of zero may come to."""

LARGEST_FLIP = 4
"""Kinks inside are few and unlike, so one entry may be off by this many times the most seen."""

FLIPS_ALONE = 0.015
"""Their room would hide a fault, so they pass only this share of a formula not shown right."""

KINK, FLIPS = "kink nearby", "kinks inside"


class Norms(NamedTuple):
    """Of some sizes: the largest, the Euclidean length and the sum.

    The sum sees what the others miss, a fault in very many small entries beside a few large ones.
    """

    peak: float
    length: float
    total: float


class Fit(NamedTuple):
    """How a gradient lies within some rooms.

    Attributes:
        witnesses: For the table.
        error: The relative error, by the largest entry or by length, whichever is worse.
        scale: The size of the largest entry, or of its terms.
        rooms: The allowances that were taken.
    """

    witnesses: Witnesses
    error: float
    scale: float
    rooms: list[Room]

    @property
    def excuses(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(room.name for room in self.rooms))


@dataclass(frozen=True, eq=False)
class Comparison:
    """A leaf's gradient and the one that it is held to.

    Attributes:
        gradients: All those under the same cotangent.
        leaf: The leaf.
        hand: What the rule gave.
        trusted: What it should have given.
        is_formula: Whether the rule ran wider than it does for the user.
        variant: How the cotangent came, if not plainly.
        is_hasty: Whether to do without the rooms that take more gradients to work out.
    """

    gradients: Gradients
    leaf: Leaf
    hand: Array
    trusted: Array
    is_formula: bool = False
    variant: Variant | None = None
    is_hasty: bool = False

    @cached_property
    def fit(self) -> Fit:
        """Within rounding of the trusted entries themselves, or else within the fewest rooms."""
        found = self.within([], self.trusted)
        if decide(found.witnesses) == "ok" or self.is_hasty:
            return found
        return rooms.with_fewest(self._rooms(), lambda taken: self.within(taken, self._scale))

    @cached_property
    def angle(self) -> tuple[float, float]:
        """The cosine between the two and the ratio of their lengths, if the trusted one has one."""
        on = self.gradients.on
        ours, theirs = (size(on, [array]).length for array in (self.hand, self.trusted))
        if not theirs:
            return math.nan, math.nan
        return on.numbers(_cosine, self.hand, self.trusted, ours or 1.0, theirs)[0], ours / theirs

    def would_fit(self, hand: Array) -> bool:
        """Whether another gradient would pass, with the same rooms."""
        found = replace(self, hand=hand).within(self.fit.rooms, self._scale)
        return decide(found.witnesses) == "ok"

    def within(self, taken: list[Room], scale: Array) -> Fit:
        """How the gradient lies within rounding of `scale` and these rooms."""
        on, level = self.gradients.on, self._level(scale, self._vanishing if taken else 0)
        if taken:
            allowed, off = map(self._norms_of, self._noise_and_rest(taken, scale))
        else:  # the usual case, in few passes over the arrays
            allowed, off = Norms(*(self._share * a for a in level)), self._gap_norms
        flip = LARGEST_FLIP * sum(self._norms_of(a).peak for a in _named(taken, FLIPS))
        limits = PEAK * allowed.peak + flip, allowed.length, allowed.total
        load = max(ratio(a, b) for a, b in zip(off, limits, strict=True))
        if load <= 1 and off.peak > max(extra := self._extra(off, level), flip):
            noise, rest = self._noise_and_rest(taken, scale)
            load = max(load, on.numbers(_worst_entry, rest, noise, extra)[0])

        has_passed = not self.is_formula and self.gradients.formula is not self.gradients.as_run
        is_sharp = _relative(off, level) <= COARSEST
        coarsest = FLIPS_ALONE if flip else COARSEST_LENGTH
        is_sharp &= has_passed or ratio(off.length, level.length) <= coarsest
        kinks = _named(taken, KINK)  # another subgradient is no error
        error = self._norms_of(on.compute(_rest, self._gaps, kinks)) if kinks else self._gap_norms
        return Fit(held_to(1, load, is_sharp), _relative(error, level), level.peak, taken)

    def worst(self) -> tuple[int, float]:
        """The place of the entry that is furthest beyond its room, and that room."""
        on = self.gradients.on
        noise, rest = self._noise_and_rest(self.fit.rooms, self._scale)
        extra = self._extra(self._level(rest, 0), self._level(self._scale, 0))
        place, room = on.numbers(_furthest, self._gaps, rest, noise, extra)
        return place, room + self._underflow

    def off(self) -> Array:
        """The entries that are beyond their room."""
        noise, rest = self._noise_and_rest(self.fit.rooms, self._scale)
        least = self._share * self.fit.scale / OWN_SHARE  # small entries may be cancelled terms
        return self.gradients.on.compute(_beyond, rest, noise, least)

    @property
    def _share(self) -> float:
        eps = self.gradients.as_run.eps
        return rooms.of_formula(eps) if self.is_formula else slack(eps) / 2

    @property
    def _scale(self) -> Array:
        return self.trusted if self.is_hasty else self.gradients.scale[self.leaf.number]

    @cached_property
    def _vanishing(self) -> float:
        return self.gradients.vanishing(self.leaf)

    @property
    def _underflow(self) -> float:
        return rooms.underflow(self.leaf.dtype, self.variant.weight if self.variant else 1)

    @cached_property
    def _gaps(self) -> Array:
        on = self.gradients.on
        gaps = on.compute(_distances, self.hand, self.trusted)
        if self._underflow * self.leaf.size < on.numbers(_total, gaps)[0] / 1000 < math.inf:
            return gaps  # the usual case: all are finite, and underflow is no part of them
        return on.compute(_gaps, self.hand, self.trusted, self._underflow)

    @cached_property
    def _gap_norms(self) -> Norms:
        return self._norms_of(self._gaps)

    def _norms_of(self, sizes: Array) -> Norms:
        return Norms(*self.gradients.on.numbers(_norms, sizes, are_sizes=True))

    def _level(self, scale: Array, least: float) -> Norms:
        """The norms of a scale, or of entries that are all `least`."""
        (peak, length, total), count = self.gradients.on.numbers(_norms, scale), self.leaf.size
        return Norms(max(peak, least), max(length, least * count**0.5), max(total, least * count))

    def _extra(self, off: Norms, level: Norms) -> float:
        mean = max(ratio(off.total, level.total), self.gradients.wide.eps)
        return OUTLIER * min(mean, 1) * level.peak

    def _noise_and_rest(self, taken: list[Room], scale: Array) -> tuple[Array, Array]:
        on = self.gradients.on
        noise = on.compute(_noise, scale, self._share, of_kind(taken, "noise"))
        return noise, on.compute(_rest, self._gaps, of_kind(taken, "gap"))

    def _rooms(self) -> Iterator[Room]:
        """The allowances, the cheapest and least doubtful first."""
        gradients = self.gradients
        eps = (gradients.formula if self.is_formula else gradients.as_run).eps
        if gradients.rtol:
            yield Room("rtol", "gap", gradients.rtol * self._level(self._scale, 0).peak)
        if self._vanishing:
            lost = max(ZERO_ROUNDINGS * eps, slack(eps))
            yield Room("zero gradient", "gap", lost * self._vanishing)
        if not self.is_formula:
            yield from self._for_the_dtype(eps)
        yield from self._for_the_point(eps)

    def _for_the_dtype(self, eps: float) -> Iterator[Room]:
        gradients, on, i = self.gradients, self.gradients.on, self.leaf.number
        if not (plain := gradients.plain):
            if share := rooms.without_baseline(eps):
                yield Room("no baseline", "noise", on.compute(_noise, self._scale, share, []))
            return
        if self.variant:
            plain = gradients.under(self.variant, gradients.as_run.compiled.autodiff)
        margin = rooms.margin(eps)
        if eps > SINGLE:  # it has little to spare, and over many entries chance hardly counts
            margin = min(margin, LEAST_MARGIN + 16 / self.leaf.size**0.5)
        loss, overflow = on.compute(_loss, plain[i], gradients.autodiff[i], margin)
        yield Room("autodiff loses as much", "noise", loss)
        if self.variant:
            yield Room("autodiff loses as much", "gap", overflow)

    def _for_the_point(self, eps: float) -> Iterator[Room]:
        gradients, on, i = self.gradients, self.gradients.on, self.leaf.number
        drift, flips, low, high = gradients.around[i]

        def noise(name: str, sizes: Array, factor: float) -> Room:
            return Room(name, "noise", on.compute(_noise, sizes, float(factor), []))

        yield Room(KINK, "gap", on.compute(_towards, self.hand, gradients.best[i], low, high))
        if eps <= SINGLE:
            yield noise("conditioning", drift, rooms.margin(eps) * eps / gradients.as_run.eps)
        if not self.is_formula:
            yield noise(FLIPS, flips, gradients.share_inside)
        if eps > SINGLE and not gradients.plain:  # or it must keep in float32 what autodiff keeps
            yield noise("conditioning", drift, gradients.share_inside)


def _named(taken: list[Room], name: str) -> list[Array]:
    return [room.values for room in taken if room.name == name]


def _relative(gaps: Norms, level: Norms) -> float:
    return max(ratio(gaps.peak, level.peak), ratio(gaps.length, level.length))


def _norms(on: Adapter, array: Array, are_sizes: bool = False) -> tuple[Array, Array, Array]:
    sizes = array if are_sizes else on.xp.abs(on.finite(on.working(array)))
    peak = on.xp.max(sizes)
    return peak, length_of(on, sizes, peak), on.xp.sum(sizes)


def _cosine(on: Adapter, first: Array, second: Array, *lengths: float) -> tuple[Array]:
    first, second = on.working(first) / lengths[0], on.working(second) / lengths[1]
    return (on.dot(on.finite(on.cast(first, on.dtype(second))), on.finite(second)),)


def _distances(on: Adapter, hand: Array, trusted: Array) -> Array:
    return on.xp.abs(on.working(hand) - on.working(trusted))


def _total(on: Adapter, array: Array) -> tuple[Array]:
    return (on.xp.sum(array),)


def _gaps(on: Adapter, hand: Array, trusted: Array, underflow: Any) -> Array:
    """How far each entry is off. Where the truth is not finite, nothing is."""
    xp, hand, trusted = on.xp, on.working(hand), on.working(trusted)
    gaps = xp.abs(xp.nan_to_num(hand, nan=math.inf, posinf=math.inf, neginf=math.inf) - trusted)
    gaps = xp.nan_to_num(gaps - 0 * trusted, nan=0.0, posinf=math.inf)
    return _rest(on, gaps, [underflow])


def _noise(on: Adapter, scale: Array, share: Any, others: list[Array]) -> Array:
    return reduce(on.xp.maximum, others, share * on.xp.abs(on.finite(on.working(scale))))


def _rest(on: Adapter, gaps: Array, forgiven: list[Any]) -> Array:
    if not forgiven:
        return gaps
    rest = gaps - sum(forgiven[1:], forgiven[0])
    return on.xp.where(rest > 0, rest, 0.0)


def _towards(on: Adapter, hand: Array, trusted: Array, low: Array, high: Array) -> Array:
    """From the trusted value to the one between `low` and `high` that is nearest the rule's."""
    nearest = on.xp.minimum(on.xp.maximum(on.working(hand), low), high)
    return on.finite(on.xp.abs(nearest - on.working(trusted)))


def _loss(on: Adapter, plain: Array, trusted: Array, margin: Any) -> tuple[Array, Array]:
    """What plain autodiff loses, with a margin, and infinity where it overflows."""
    gaps = on.xp.abs(on.working(plain) - on.working(trusted))
    return margin * on.finite(gaps), on.xp.where(on.xp.isfinite(gaps), 0.0, math.inf)


def _worst_entry(on: Adapter, rest: Array, noise: Array, extra: Any) -> tuple[Array]:
    return (on.xp.max(rest / rooms.alone(on, noise, extra, OWN_SHARE)),)


def _beyond(on: Adapter, rest: Array, noise: Array, least: Any) -> Array:
    """Those below `least` count only if they are most of the others, which is no chance."""
    xp, clear, faint = on.xp, rest > OWN_SHARE * noise + least, rest > OWN_SHARE * noise
    return clear | (faint & (xp.count_nonzero(faint & ~clear) > xp.count_nonzero(~faint)))


def _furthest(
    on: Adapter, gaps: Array, rest: Array, noise: Array, extra: Any
) -> tuple[Array, Array]:
    """An entry beyond the room that it has alone, or else one that adds most to a sum's excess."""
    xp, alone = on.xp, rooms.alone(on, noise, extra, OWN_SHARE)
    room = xp.where(xp.any(rest > alone), alone, noise)
    place = xp.argmax(xp.reshape(rest - room, (-1,)))
    return place, xp.reshape(room + on.finite(gaps - rest), (-1,))[place]
