"""The decision table: from what three witnesses say of one slope to a verdict."""

from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias

Verdict: TypeAlias = Literal["ok", "wrong", "inconclusive"]

VERDICTS = ("ok", "inexact", "inconclusive", "wrong")
"""From the best to the worst. Only a row can be `inexact`, which does not fail a check."""


def severity(verdict: str) -> int:
    """A key for which `max` gives the worst verdict."""
    return VERDICTS.index(verdict)


class Interval(NamedTuple):
    """The numbers within `radius` of `centre`."""

    centre: float
    radius: float

    def meets(self, other: "Interval") -> bool:
        return abs(self.centre - other.centre) <= self.radius + other.radius

    def widened_by(self, room: float) -> "Interval":
        return Interval(self.centre, self.radius + room)

    def stretched_to(self, value: float) -> "Interval":
        return Interval(self.centre, max(self.radius, abs(value - self.centre)))


@dataclass(frozen=True)
class Witnesses:
    """Where each witness puts one slope. None is a witness that has nothing to say."""

    rule: Interval
    autodiff: Interval | None
    differences: Interval | None

    def silenced(self) -> "Witnesses":
        """The rule alone."""
        return Witnesses(self.rule, None, None)


def held_to(accepted: float, error: float, is_sharp: bool = True) -> Witnesses:
    """The witnesses of one measured error. Within its limit, it counts only if it `is_sharp`."""
    counts = error > accepted or (is_sharp and error <= accepted)
    return Witnesses(Interval(0, accepted), None, Interval(error, 0) if counts else None)


def decide(witnesses: Witnesses) -> Verdict:
    """Differences decide, and autodiff refines them wherever they bear it out."""
    rule, autodiff, differences = witnesses.rule, witnesses.autodiff, witnesses.differences
    if differences is None:
        return "ok" if autodiff and autodiff.meets(rule) else "inconclusive"
    if not differences.meets(rule):
        return "wrong"
    if autodiff and not autodiff.meets(rule) and autodiff.meets(differences):
        return "wrong"
    return "ok"
