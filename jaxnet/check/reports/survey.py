"""Where a gradient is wrong, if no trusted one is at hand: from some entries, measured singly."""

import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import chain

import numpy as np

from jaxnet.check.access.adapters import FEW_ENTRIES
from jaxnet.check.access.layout import Vector
from jaxnet.check.access.sizes import entry_of, size
from jaxnet.check.reports.errors import FEWEST, Errors, errors_of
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
    trusted, off = suspect.trusted, suspect.off
    if trusted is None:
        survey = _Survey(suspect, {suspect.place: (suspect.slope, True)})
        if is_wrong:
            survey.run()
        trusted, off = survey.arrays()
    return errors_of(suspect.site, suspect.leaf, suspect.hand, trusted, off, suspect.place)


@dataclass(frozen=True, eq=False)
class _Survey:
    """`found` has the slope at some places, NaN if it is too uncertain, and if the rule is off."""

    suspect: Suspect
    found: dict[int, tuple[float, bool]] = field(default_factory=dict)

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
        places = list(self.found)
        trusted.flat[places], off.flat[places] = zip(*self.found.values(), strict=True)
        return trusted, off

    def _measured(self, place: int, peak: float) -> tuple[float, bool]:
        s = self.suspect
        (slope, doubt), hand = s.slope_at(place), entry_of(s.on, s.hand, place)
        if not doubt <= KNOWN_TO * max(abs(slope), min(peak, 4 * abs(s.slope)) or peak):
            return np.nan, False
        return slope, not abs(hand - slope) <= doubt + max(slack(s.site.eps), CONSTANTS) * peak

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
                    inside, outside = (probe, outside) if self.found[place][1] else (inside, probe)
                    probe = inside + int((outside - inside) / 2)
