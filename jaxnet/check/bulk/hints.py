"""The likely mistake behind a wrong gradient of whole arrays, from hypotheses that are cheap."""

import numpy as np

from jaxnet.check.access.adapters import Adapter, Array
from jaxnet.check.access.layout import Leaf
from jaxnet.check.access.sizes import distance, size, times
from jaxnet.check.bulk.crossing import Crossing
from jaxnet.check.bulk.directions import keeping_ties
from jaxnet.check.bulk.entries import Comparison
from jaxnet.check.bulk.gradients import Gradients
from jaxnet.check.reports import words
from jaxnet.check.reports.mistakes import textbook_mistake
from jaxnet.check.reports.suspect import Suspect
from jaxnet.check.verdicts.rooms import slack


def of_comparison(
    found: Comparison, suspect: Suspect, question: str, batch_size: int | None
) -> str:
    """For a gradient that is wrong beside a trusted one."""
    gradients, leaf = found.gradients, found.leaf
    hint = _mended(found, suspect.place, batch_size) or textbook_mistake(suspect)
    is_plain = not (found.variant or gradients.cotangent.coherent)
    if question == "as_run" and is_plain and gradients.formula is not gradients.as_run:
        return words.only_as_run(gradients.widest_dtype(leaf), leaf.dtype, hint)
    return hint


def _mended(found: Comparison, place: int, batch_size: int | None) -> str:
    """A hypothesis holds if the gradient passes once it is mended."""
    gradients, on, leaf = found.gradients, found.gradients.on, found.leaf
    hand, trusted = found.hand, found.trusted
    if found.variant:
        return _ignored(gradients, leaf) or words.not_linear("goes wrong", found.variant.name)
    if not size(on, [hand]).peak:
        return words.ALL_ZERO
    if ignored := _ignored(gradients, leaf):
        return ignored
    cosine, ratio = found.angle
    if abs(factor := cosine * ratio) > 0 and found.would_fit(on.compute(_over, hand, factor)):
        counts = words.counts(leaf, gradients.as_run.compiled, batch_size)
        return words.factor(
            factor, slack(gradients.as_run.eps) / 8 * max(1, abs(factor)), counts, leaf.size > 1
        )
    if found.would_fit(on.compute(_filled_in, hand, trusted)):
        return _last_block(on, leaf, hand, place) or words.ZEROS
    if size(on, [trusted]).peak and found.would_fit(on.compute(_masked, hand, trusted)):
        return words.MASK
    if (
        len(leaf.shape) > 1
        and not leaf.is_complex
        and found.would_fit(on.compute(_transposed, hand))
    ):
        return words.TRANSPOSED
    return ""


def of_crossing(
    gradients: Gradients, found: Crossing, suspect: Suspect, room: float, batch_size: int | None
) -> str:
    """The same where only some slopes of the true gradient are known."""
    on, leaf, claimed, place = suspect.on, suspect.leaf, suspect.hand, suspect.place
    if not size(on, [claimed]).peak:
        return words.ALL_ZERO
    if ignored := _ignored(gradients, leaf):
        return ignored
    if not found.noise < found.size / 4:
        return _last_block(on, leaf, claimed, place)
    slopes, claims = found.slopes / found.size, found.claims / found.size
    factor, noise = float(claims @ slopes / (slopes @ slopes)), found.noise / found.size
    if factor and np.sqrt(np.mean((claims / factor - slopes) ** 2)) <= 1.5 * noise + room / 2:
        doubt = (2 * noise / len(slopes) ** 0.5 + room / 4) * max(1, abs(factor))
        counts = words.counts(leaf, gradients.as_run.compiled, batch_size)
        return words.factor(factor, doubt, counts, leaf.size > 1)
    ties = _TIES.format("more than once" if found.claim > found.size else "too little")
    hint = _last_block(on, leaf, claimed, place) or ties * (found.shape is keeping_ties)
    return hint or textbook_mistake(suspect)


def _ignored(gradients: Gradients, leaf: Leaf) -> str:
    site, on, i = gradients.as_run, gradients.on, leaf.number
    other = site.gradient(site.compiled.rule, times(on, gradients.cotangent.values, -2.0), site.x)
    is_same = (
        distance(on, [other[i]], [gradients.hand[i]]).length
        <= site.eps * size(on, [other[i]]).length
    )
    return words.IGNORED if is_same and size(on, [other[i]]).peak else ""


def _last_block(on: Adapter, leaf: Leaf, hand: Array, place: int) -> str:
    """If the wrong entry lies beyond the last that is not zero, along an axis or in all."""
    if leaf.is_complex or not leaf.shape:
        return ""
    *ends, end = on.numbers(_last_nonzero, hand)
    for along, (index, last) in enumerate(
        zip(leaf.index(leaf.span.start + place), ends, strict=True)
    ):
        if index > last:
            return words.last_block(f"index {last + 1} along axis {along}")
    if place > end and leaf.size - end > 2:
        return words.last_block(f"entry {list(leaf.index(leaf.span.start + end + 1))} on")
    return ""


def _last_nonzero(on: Adapter, array: Array) -> list[Array]:
    xp, axes = on.xp, range(array.ndim)
    kept = array != 0
    marks = [
        xp.any(kept, axis=tuple(a for a in axes if a != along)) for along in axes if array.ndim > 1
    ]
    return [xp.max(on.places(mark) * mark) for mark in (*(marks or [kept]), kept)]


def _over(on: Adapter, hand: Array, factor: float) -> Array:
    return on.working(hand) / factor


def _filled_in(on: Adapter, hand: Array, trusted: Array) -> Array:
    return on.xp.where(hand == 0, trusted, on.working(hand))


def _masked(on: Adapter, hand: Array, trusted: Array) -> Array:
    return on.working(hand) * (trusted != 0)


def _transposed(on: Adapter, hand: Array) -> Array:
    *batch, rows, columns = hand.shape
    return on.xp.reshape(on.xp.reshape(hand, (*batch, columns, rows)).mT, hand.shape)


_TIES = "the rule is off where tied entries move as one: are ties paid {}?"
