"""The time that a search of a Triton kernel may take.

Each new shape may compile a kernel for seconds, and the interpreter takes a millisecond for each
block. No count of points suits both, so a clock decides how far the usual sequence gets.
"""

import math
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import TypeVar

from jaxnet.check.attempts import note

T = TypeVar("T")

SECONDS = 8.0
"""No new point is begun after this time."""

PASSES = 12
"""About how many passes a look at a new shape costs."""


@dataclass(frozen=True)
class Pace:
    """When a search began, how long one pass takes at its example, and how long it may go on."""

    began: float
    one_pass: float = 0.0
    seconds: float = math.inf

    def until(self, share: float, items: Iterable[T], least: int = 1) -> Iterator[T]:
        """The `least` first items, and more until this share of the time is gone."""
        for done, item in enumerate(items, 1):
            yield item
            if done >= least and self._left(share) < 0:
                return note(_CUT_SHORT)
        return None

    def affords(self, growth: float) -> bool:
        """Whether there is time for a shape with this many times the example's entries."""
        return growth <= 2 or PASSES * growth * self.one_pass < self._left(1)

    def passes(self, share: float, most: int) -> int:
        """How many passes fit into this share of the time."""
        return math.ceil(min(most, share * self.seconds / (self.one_pass or 1e-9)))

    def _left(self, share: float) -> float:
        return self.began + share * self.seconds - time.monotonic()


_CUT_SHORT = (
    f"A search of a Triton kernel ends after about {SECONDS:.0f} s, and this one had points left. "
    "Give a budget=, such as 320, to try that many however long they take"
)
