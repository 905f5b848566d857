"""How far a gradient may lie from a trusted one, entry by entry and in length."""

from collections.abc import Callable, Iterable
from typing import Any, Literal, NamedTuple, Protocol, TypeVar

import numpy as np

from jaxnet.check.access.adapters import Adapter, Array
from jaxnet.check.access.compiled import SINGLE
from jaxnet.check.verdicts.table import Witnesses, decide
from jaxnet.core.trees import float_info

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
    values: Array


class _Attempt(Protocol):
    @property
    def witnesses(self) -> Witnesses: ...


T = TypeVar("T", bound=_Attempt)


def slack(eps: float) -> float:
    """A relative size between rounding and anything else: a third of the digits."""
    return float(eps ** (2 / 3))


def margin(eps: float) -> float:
    """How many times the loss of plain autodiff, or of rounding the input, a rule may have."""
    return min(slack(eps) / eps, AUTODIFF_MARGIN)


def of_formula(eps: float) -> float:
    """By what share a formula may be off in bulk: a rounding of the user's, or float32's room."""
    return max(eps, slack(min(eps, SINGLE)) / 2)


def without_baseline(eps: float) -> float:
    """The share by which a rule may be off if no autodiff shows what its dtype costs."""
    return eps**0.5 / UNKNOWN_LOSS if eps <= SINGLE else 0


def underflow(dtype: Any, weight: float) -> float:
    """What may be flushed to 0, under a cotangent that was divided by `weight`.

    That is anything below the smallest normal number, though not in float16. Scaling the cotangent
    up lowers only float16's floor: a rule may work out the slope itself in float32, where it
    underflows before the cotangent meets it.
    """
    if dtype == np.float16 and weight <= 1:
        return PEAK * weight * float(np.finfo(np.float16).smallest_subnormal)
    return PEAK * max(weight, 1) * float(float_info(dtype).tiny)


def with_fewest(rooms: Iterable[Room], attempt: Callable[[list[Room]], T]) -> T:
    """Take allowances, the least doubtful first, until the leaf is ok. Keep those that it needs."""
    taken: list[Room] = []
    found, rooms = attempt([]), iter(rooms)
    while decide(found.witnesses) != "ok" and (room := next(rooms, None)):
        found = attempt(taken := [*taken, room])
    for room in taken[:-1] if decide(found.witnesses) == "ok" else ():
        fewer = [other for other in taken if other is not room]
        if decide((without := attempt(fewer)).witnesses) == "ok":
            taken, found = fewer, without
    return found


def of_kind(rooms: list[Room], kind: str) -> list[Array]:
    """The values of some of the rooms."""
    return [room.values for room in rooms if room.kind == kind]


def alone(on: Adapter, noise: Array, extra: Any, own: float = OWN_SCALE) -> Array:
    """How far each entry may be off while the others are right."""
    return on.xp.minimum(own * noise + extra, PEAK * on.xp.max(noise))
