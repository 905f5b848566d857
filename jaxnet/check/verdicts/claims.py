"""What a rule says the gradient is, and how far rounding alone may carry it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TypeAlias

import numpy as np

from jaxnet.check.access.compiled import Program
from jaxnet.check.access.layout import Vector
from jaxnet.check.access.point import Site
from jaxnet.check.slopes.differences import Direction, length

Gradient: TypeAlias = Callable[[Vector, Vector], Vector]
"""`(x, cotangent) -> gradient`."""

SINGLE = float(np.finfo(np.float32).eps)

_SHRINKS = (0.31, 0.47, 0.74, 0.89, 1.13, 1.29, 1.57, 1.71, 1.97, 2.19)


def slack(eps: float) -> float:
    """The relative error that any implementation is allowed: a third of its digits."""
    return float(eps ** (2 / 3))


@dataclass(frozen=True, eq=False)
class Claim:
    """A rule's gradient at a site.

    Attributes:
        site: Where, and at which precision, the rule ran.
        rule: The rule.
        values: Its gradient.
        noise: Each entry's rounding error, as measured.
        tolerance: How far each entry may lie from the truth.
        eps: The precision to which the rule is held.
        seconded: Whether autodiff gives the same for every entry.
    """

    site: Site
    rule: Program
    values: Vector
    noise: Vector
    tolerance: Vector
    eps: float
    seconded: bool

    def at(self, x: Vector) -> Vector:
        """The rule's gradient at a point nearby."""
        return self.site.gradient(self.rule, x)

    def tolerance_along(self, direction: Direction) -> float:
        """How far the claimed slope along a direction may lie from the truth."""
        entries, values = direction
        scattered = length(self.tolerance[entries] * values)
        if len(entries) == 1:
            return scattered
        # Errors add up like a random walk, apart from a common factor.
        return scattered + 8 * self.eps * abs(direction.dot(self.values))


@dataclass(frozen=True, eq=False)
class Gradients:
    """The rule's gradient and autodiff's, entry by entry.

    Attributes:
        own: The rule in the user's precision.
        formula: The rule in float64 if it runs there, or else `own`.
        autodiff: Autodiff's gradient at the best precision, or NaN if there is none.
        truth: That gradient as a function of `(x, cotangent)`, or None.
    """

    own: Claim
    formula: Claim
    autodiff: Vector
    truth: Gradient | None


def measure_gradients(own: Site, sharp: Site, other_cotangent: Vector) -> Gradients:
    """Run the rule and autodiff. `sharp` is the float64 site, or `own` if there is none."""
    rule = own.machine.rule
    assert rule is not None
    values = own.gradient(rule)
    witness = sharp if sharp.machine.autodiff else own
    program = witness.machine.autodiff
    truth = partial(witness.gradient, program) if program else None
    autodiff = truth(witness.x, own.cotangent) if truth else np.full(len(values), np.nan)

    # An entry can be small by chance, as a sum of terms that are not. A second cotangent tells.
    second = (truth or partial(own.gradient, rule))(own.x, other_cotangent)
    scale = np.fmax(np.abs(autodiff if truth else values), np.abs(second))
    scale[~np.isfinite(scale)] = 0

    def claim(site: Site, rule: Program, values: Vector, eps: float, allowed: Vector) -> Claim:
        def error(x: Vector, cotangent: Vector) -> Vector:
            return site.gradient(rule, x, cotangent) - (truth(x, cotangent) if truth else 0)

        allowed = allowed + site.machine.inputs.spacing(np.zeros_like(values))  # underflow
        settled = bool((np.abs(values - autodiff) <= allowed).all())
        # Untraced code may round to float32 inside, unseen.
        finest = max(site.machine.eps, rule.eps) if rule.jaxpr else eps
        noise = np.zeros_like(values) if settled else rounding_noise(site, error, finest)
        return Claim(site, rule, values, noise, allowed + noise, eps, settled)

    eps = max(own.machine.eps, rule.eps)
    wide_rule = sharp.machine.rule if sharp is not own else None
    if wide_rule is None or eps < SINGLE:
        only = claim(own, rule, values, eps, slack(eps) * scale)
        return Gradients(only, only, autodiff, truth)

    # Written for float32, a formula may hold constants that are good to float32 only.
    fine = max(SINGLE, sharp.machine.eps, wide_rule.eps)
    allowed = 4 * fine * scale
    for leaf in own.machine.inputs.leaves:
        allowed[leaf.span] += (
            2 * fine * length(scale[leaf.span]) / max(len(scale[leaf.span]), 1) ** 0.5
        )
    formula = claim(sharp, wide_rule, sharp.gradient(wide_rule), fine, allowed)
    return Gradients(claim(own, rule, values, eps, eps**0.5 * scale), formula, autodiff, truth)


def rounding_noise(site: Site, gradient: Gradient, eps: float) -> Vector:
    """A bound on each entry's rounding error in `gradient(x, cotangent)`.

    Shrinking x and the cotangent by a hair changes every rounding, keeps ties tied and zeros
    zero, and moves the exact result along a straight line. What leaves that line is noise.
    """
    recent: list[tuple[float, Vector]] = []
    largest = np.zeros((3, len(site.x)))
    for shrink in _SHRINKS:
        factor = 1 - shrink * slack(eps)
        x = site.machine.inputs.rounded(site.x.astype(np.float64) * factor)
        cotangent = site.machine.outputs.rounded(site.cotangent * factor).astype(np.float64)
        recent = [*recent[-2:], (shrink, gradient(x, cotangent))]
        if len(recent) == 3:
            (s0, g0), (s1, g1), (s2, g2) = recent
            residual = np.abs(g1 - g0 - (g2 - g0) * ((s1 - s0) / (s2 - s0)))
            residual[~np.isfinite(residual)] = 0
            for row in largest:
                residual, row[:] = np.minimum(row, residual), np.maximum(row, residual)
    return np.asarray(12 * largest[2])  # crossing a kink would account for the top two
