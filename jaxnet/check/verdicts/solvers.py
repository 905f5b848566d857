"""Programs that are right only to a tolerance, or only on average: solvers and samplers."""

from math import comb

import numpy as np

from jaxnet.check.access.adapters import NUMPY
from jaxnet.check.access.compiled import DOUBLE, Compiled, Program
from jaxnet.check.access.layout import Leaf, Vector, largest_finite, length
from jaxnet.check.access.site import away_from_zero
from jaxnet.check.programs import jaxprs, loops
from jaxnet.check.slopes.differences import Line
from jaxnet.check.slopes.probes import probes
from jaxnet.check.verdicts.gradients import Gradients

SHARES = np.linspace(-1, 1, 32)
"""Where along a probe the slope is watched, as shares of the reach. 0 may be a kink."""

NEAR, FAR, INWARDS = 0.15 * SHARES, 0.6 * SHARES, np.linspace(0.03, 0.9, len(SHARES))
"""Where to look for a change in the count of iterations: to both sides, and then towards 0."""

SMOOTH = 1e-6
"""A slope that jumps by less than this has not met such a change."""

ORDER = 8
"""Differences of this order leave nothing of a smooth slope, and magnify a jump."""


def solves_adjoint(compiled: Compiled) -> bool:
    """Whether the rule iterates on its cotangent until a test is met."""
    return loops.iterates_on(compiled.rule and compiled.rule.jaxpr, len(compiled.outputs.leaves))


def samples(program: Program) -> bool:
    """Whether the program draws numbers by rejection, from a law that depends on floats."""
    return program.jaxpr is not None and any(
        map(jaxprs.is_sampler, jaxprs.equations(program.jaxpr))
    )


def may_be_a_solver(gradients: Gradients) -> bool:
    """Whether the function or its rule is seen to iterate, or might do so unseen."""
    compiled = gradients.wide.compiled
    unseen = compiled.function.jaxpr is None and gradients.wide.eps == DOUBLE
    return (
        unseen
        or loops.iterates(compiled.function.jaxpr)
        or solves_adjoint(gradients.as_run.compiled)
    )


def roughness(gradients: Gradients, leaf: Leaf, wanted: float) -> tuple[float, float]:
    """How much the function's slope jumps about, and its rule's, as shares of the leaf's gradient.

    A solver's slope jumps wherever it takes one step more, by about as much as it is off. At a
    kink the rule jumps with it, and that does not count. It looks further away only while the
    function's jumps are less than `wanted`, or if there are none.
    """
    found, seen = (0.0, 0.0), []
    # A loop in Python may never end far from the point, and is safest towards 0.
    is_traced = gradients.wide.compiled.function.jaxpr is not None
    for places in (NEAR, FAR, INWARDS, FAR) if is_traced else (NEAR, INWARDS):
        if found[0] < max(wanted, SMOOTH):
            seen += _jumps(gradients, leaf, places)
            # One probe alone may stray to where the solver breaks down, so the largest is left out.
            own, rules = np.sort(np.nan_to_num(seen), axis=0)[-2:][0]
            found = float(own), float(rules)
    return found


def _jumps(gradients: Gradients, leaf: Leaf, places: Vector) -> list[Vector]:
    point, rule = gradients.wide, gradients.formula
    entries, step = leaf.entries[point.sizes[leaf.span] > 0], point.eps**0.4
    jumps = []
    for direction in probes(point, entries, gradients.claimed, gradients.rng):
        if places is INWARDS:
            shares = away_from_zero(NUMPY, gradients.rng.random(len(entries)))
            direction = direction._replace(values=-shares * np.nan_to_num(point.x[entries]))
        line = Line(point, direction, gradients.claimed)
        points = (rule.compiled.inputs.rounded(line.position(t)) for t in places)
        claimed = [direction.dot(rule.gradient(rule.compiled.rule, x)) for x in points]
        own, rules = np.diff([[line.central(step, around=t) for t in places], claimed], ORDER)
        erratic = np.abs(own - rules) > np.abs(own) / 4
        found = [largest_finite(changes[erratic]) for changes in (own, rules)]
        jumps.append(np.divide(found, length(direction.values)))
    return [jump / comb(ORDER - 1, ORDER // 2) / gradients.level[leaf.span][0] for jump in jumps]
