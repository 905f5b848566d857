"""Where a gradient is wrong, if no trusted one is at hand: from some entries, measured singly."""

import math
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from jaxnet.check.access.adapters import FEW_ENTRIES
from jaxnet.check.access.layout import Vector
from jaxnet.check.access.sizes import entry_of, size
from jaxnet.check.attempts import aside
from jaxnet.check.reports.errors import FEWEST, Errors, errors_of
from jaxnet.check.reports.row import Row
from jaxnet.check.reports.suspect import Suspect
from jaxnet.check.verdicts.rooms import slack

SECONDS = 0.5
"""How long a survey may take. No verdict and no hint rests on it."""

KNOWN_TO = 0.02
"""An entry counts as measured if it is known to this share of the largest."""

CONSTANTS = 1e-6
"""It is wrong only if it is off by more than this share, which rounded constants explain."""


def errors_in(suspect: Suspect, is_wrong: bool) -> Errors:
    """What the row of a gradient keeps. Only a wrong one is worth a survey."""
    s = suspect
    if s.trusted is not None:
        return errors_of(s.site, s.leaf, s.hand, s.trusted, s.off, s.place)
    miss = abs(entry_of(s.on, s.hand, s.place) - s.slope)
    survey = _Survey(s, {s.place: _Entry(s.slope, True, miss, math.nan)})
    if is_wrong:
        survey.run()
    found = {} if s.leaf.is_complex else survey.found
    worse = {place: a for place, a in found.items() if a.is_off and a.miss > 1.01 * miss}
    place = max(worse, key=lambda place: worse[place].miss, default=s.place)
    errors = errors_of(s.site, s.leaf, s.hand, *survey.arrays(), place)
    return replace(errors, room=survey.found[place].room)


def at_its_worst(row: Row) -> Row:
    """A row that shows the worst entry of its survey, if that is worse than the first found."""
    if not row.errors or math.isnan(row.errors.room):
        return row
    hand, true = (value.real for value in row.errors.worst)
    found: dict[str, Any] = {"hand": hand, "numeric": true, "bound": row.errors.room}
    return replace(row, index=row.errors.index, autodiff=math.nan, **found)


class _Entry(NamedTuple):
    """The slope is NaN if it is too uncertain. The rule is off if it misses by over the room."""

    slope: float
    is_off: bool
    miss: float
    room: float


@dataclass(frozen=True, eq=False)
class _Survey:
    suspect: Suspect
    found: dict[int, _Entry]

    @aside()
    def run(self) -> None:
        """Measure a few entries at random, then the edges of the fault, then more at random."""
        s, deadline = self.suspect, None
        peak = max(size(s.on, [s.hand]).peak, np.nan_to_num(abs(s.slope)))
        drawn = np.random.default_rng(0).choice(s.leaf.size, min(s.leaf.size, FEW_ENTRIES), False)
        for place in chain(drawn[:FEWEST].tolist(), self._edges(), drawn[FEWEST:].tolist()):
            if len(self.found) == FEW_ENTRIES or (deadline and time.monotonic() > deadline):
                break
            if place not in self.found:
                self.found[place] = self._measured(place, peak)
                deadline = deadline or time.monotonic() + SECONDS  # the first may compile

    def arrays(self) -> tuple[Vector, Vector]:
        """The true gradient, and which entries are wrong."""
        shape, dtype = self.suspect.hand.shape, float if self.suspect.site.is_small else np.float32
        trusted, off = np.full(shape, np.nan, dtype), np.zeros(shape, bool)
        for place, entry in self.found.items():
            trusted.flat[place], off.flat[place] = entry.slope, entry.is_off
        return trusted, off

    def _measured(self, place: int, peak: float) -> _Entry:
        s = self.suspect
        (slope, doubt), hand = s.slope_at(place), entry_of(s.on, s.hand, place)
        if not doubt <= KNOWN_TO * max(abs(slope), min(peak, 4 * abs(s.slope)) or peak):
            return _Entry(math.nan, False, math.nan, math.nan)
        miss, room = abs(hand - slope), doubt + max(slack(s.site.eps), CONSTANTS) * peak
        return _Entry(slope, not miss <= room, miss, room)

    def _edges(self) -> Iterator[int]:
        """By bisection along each axis, from the worst entry to either end."""
        shape = tuple(self.suspect.hand.shape)
        worst = np.unravel_index(self.suspect.place, shape)
        for axis, length in enumerate(shape):
            for end in 0, length - 1:
                inside, outside, probe = int(worst[axis]), end, end
                while probe != inside:
                    index = (*worst[:axis], probe, *worst[axis + 1 :])
                    yield (place := int(np.ravel_multi_index(index, shape)))
                    inside, outside = (
                        (probe, outside) if self.found[place].is_off else (inside, probe)
                    )
                    probe = inside + int((outside - inside) / 2)
