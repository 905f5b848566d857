"""Reasons for which a right rule may miss by more than rounding, for every entry at once.

Each gives how far an entry may be off, in a dtype of precision `eps`. They rest on the function
and its trusted gradient, so a rule never sets its own tolerance.
"""

import numpy as np

from jaxnet.check.access.compiled import DOUBLE, SINGLE
from jaxnet.check.access.layout import Vector, rms
from jaxnet.check.verdicts.gradients import Gradients, largest
from jaxnet.check.verdicts.rooms import slack

ROUNDINGS = 4
"""How many roundings of a leaf's largest entry a small one may be off by."""

FINEST = 64 * DOUBLE
"""No small entry is held to less than this share of its leaf, since float64 has digits to spare."""

SHRINKS = 2.0 ** -np.array([1, 2, 3, 4, 6, 8, 10, 12])
"""The shares of the input at which a saturated function is looked at for its steep part."""

FURTHER = 1.5
"""And the share at which its slope must still be small."""

STEEPER = 1.25
"""How much steeper that part must be. A scale-free function is as steep at every share."""

STEEP_ROUNDINGS = 16
"""How many roundings of the steepest slope a saturated one may lose. σ′ is at most ¼."""


def saturation(gradients: Gradients, eps: float) -> Vector:
    """The slope has died away, and what the rule loses of it the output loses too.

    The textbook y(1 − y) gives 0 once y has rounded to 1.
    """
    reach, steepest = STEEPER * gradients.scale, np.zeros(len(gradients.scale))
    for shrink in SHRINKS:
        slope = largest(
            gradients.nearby(shrink * gradients.reference_point.x, c)
            for c in gradients.sign_flipped_cotangents(2)
        )
        peak = shrink * slope > reach
        reach, steepest = np.where(peak, shrink * slope, reach), np.where(peak, slope, steepest)
    # A slope that merely passes through 0, as beside a target, is as steep further out.
    outside = largest([gradients.nearby(FURTHER * gradients.reference_point.x)])
    steepest = np.where(outside < steepest / ROUNDINGS, steepest, 0)
    hidden = gradients.resolvable > ROUNDINGS * gradients.scale
    roundings = ROUNDINGS if eps <= SINGLE else 1  # half precision has no more to spare
    lost = np.minimum(roundings * gradients.resolvable, STEEP_ROUNDINGS * steepest)
    return np.where(hidden & ~peak, eps * lost, 0)  # a slope that still grows is a pole's


def zero_gradient(gradients: Gradients, eps: float) -> Vector:
    """A leaf's terms cancel, so all that any rule computes for it is their rounding."""
    return STEEP_ROUNDINGS * eps * gradients.vanishing


def small_entry(gradients: Gradients, eps: float) -> Vector:
    """The miss is lost in the rounding of the leaf, and the entry has no finer scale of its own.

    It has one if it feeds a single output that resolves it. Terms from several may cancel.
    """
    resolved = np.minimum(_largest_entry(gradients), STEEP_ROUNDINGS * gradients.resolvable)
    terms = gradients.allowed(cancelled_terms, eps)
    return np.where(terms > 0, terms, ROUNDINGS * max(eps, FINEST) * resolved)


def cancelled_terms(gradients: Gradients, eps: float) -> Vector:
    """The part of `small_entry` for entries that are sums. It costs far less than the rest."""
    is_noise = (gradients.hand != 0) | (gradients.claimed != 0)
    # Terms cancel no more exactly than the constants in them are written.
    coarsest = max(eps, min(gradients.constants_eps, SINGLE), slack(DOUBLE) / ROUNDINGS)
    room = ROUNDINGS * coarsest * _largest_entry(gradients)
    return np.where(is_noise & gradients.may_cancel, room, 0)


def unseen_rounding(gradients: Gradients, eps: float) -> Vector:
    """Code without a trace keeps a float32 step, TF32 or a tolerance when it is widened."""
    usual = np.where(gradients.may_cancel, gradients.by_leaf(rms, gradients.scale), 0)
    return gradients.unseen_share * np.maximum(gradients.scale, usual)


def kink_nearby(gradients: Gradients, eps: float) -> Vector:
    """Rounding decides on which side of a kink the point lies, and either side's slope is right.

    Rounding inside the function reaches further than that of the input, as when it makes two
    numbers tie. A jump that far away counts only as much as plain autodiff falls for it too.
    """

    def jump(distance: float) -> Vector:
        low = high = gradients.nearby()
        for neighbour in gradients.neighbours(distance):
            low, high = np.fmin(low, neighbour), np.fmax(high, neighbour)
        gap = np.nan_to_num(high - low, posinf=0)
        return np.where(
            gap > max(STEEP_ROUNDINGS * eps, ROUNDINGS * distance) * gradients.sensitivity, gap, 0
        )

    loss = gradients.autodiff_loss
    far = 0 if loss is None else np.minimum(jump(STEEP_ROUNDINGS * eps), loss)
    return np.asarray(np.maximum(jump(eps), far))


def _largest_entry(gradients: Gradients) -> Vector:
    return gradients.by_leaf(np.max, gradients.scale)
