"""The likely mistake behind a wrong gradient.

Each hint is a hypothesis that is tested against the numbers, and offered only if it holds.
"""

import math
from collections.abc import Callable
from functools import partial

import jax
import numpy as np
from jax.tree_util import keystr

from jaxnet.check.access.compiled import settings, widened
from jaxnet.check.access.layout import Vector, length
from jaxnet.check.access.point import point_of
from jaxnet.check.access.site import site_in
from jaxnet.check.attempts import optional
from jaxnet.check.programs import jaxprs
from jaxnet.check.programs.paths import with_cut
from jaxnet.check.programs.running import jitted
from jaxnet.check.reports import words
from jaxnet.check.reports.evidence import Evidence
from jaxnet.check.reports.mistakes import textbook_mistake
from jaxnet.check.slopes.differences import Direction, Line
from jaxnet.check.slopes.measure import CLEAR
from jaxnet.core.programs import names
from jaxnet.core.programs.primitives import Equation
from jaxnet.core.trees import float_info

MOST_PATHS = 300
"""A dropped term is looked for only in a function with at most this many equations."""


def hint_for(evidence: Evidence, batch_size: int | None) -> str:
    """The first hypothesis that holds, in words."""
    tests: list[Callable[[Evidence], str]] = [
        *(_not_linear, _not_finite, _stopped, _at_kink, _precision_lost, _all_zero),
        *(_cotangent_unused, partial(_factor, batch_size=batch_size), _zeros, _not_summed),
        *(lambda e: textbook_mistake(e.suspect), _transposed, _diagonal, _dropped_term),
    ]
    if evidence.finding.reason:
        return evidence.finding.reason
    found = next(filter(None, (test(evidence) for test in tests)), "")
    formula, run = evidence.gradients.formula, evidence.run
    if run and not run.variant and formula is not evidence.point and "precision" not in found:
        return words.only_as_run(formula.x.dtype, evidence.leaf.dtype, found)
    return found


def _not_linear(e: Evidence) -> str:
    if not (e.run and (variant := e.run.variant)):
        return ""
    weight, part = variant.terms[0]
    if all(np.array_equal(e.rule(c), e.gradients.hand[e.leaf.span]) for c in (part, 2 * part)):
        return words.IGNORED
    how = "gives NaN or infinity" if not np.isfinite(e.values).all() else "goes wrong"
    if np.isfinite(e.values).all() and abs(e.finding.hand) < abs(e.finding.numeric.centre):
        how = "clips it" if 0 < weight < 1 else "loses it" if weight > 1 else how
    return words.not_linear(how, variant.name)


def _not_finite(e: Evidence) -> str:
    if math.isfinite(value := e.finding.hand):
        return ""
    is_finite_wide = math.isfinite(e.formula.claimed[e.finding.entry])
    return words.not_finite(value, e.leaf.dtype, is_finite_wide and e.gradients.formula.x.dtype)


def _stopped(e: Evidence) -> str:
    entry, wide, slope = e.finding.entry, e.gradients.wide, e.finding.numeric.centre
    if e.run or e.formula.disputed[entry] or wide.compiled.subject.reference:
        return ""
    unstopped = wide.compiled.differentiate(stops=False)
    if abs(wide.gradient(unstopped)[entry] - slope) < abs(e.finding.hand - slope) / CLEAR:
        return "a stop_gradient on the path hides part of the slope, from autodiff too"
    return words.BLIND_AUTODIFF


def _at_kink(e: Evidence) -> str:
    exact = e.gradients.wide.eps < float_info(np.float16).eps  # or noise may pass for one
    if e.finding.on_kink and exact and e.off.sum() == 1 and not e.run:
        return "this entry is on a kink, and the rule is outside the two one-sided slopes there"
    return ""


def _precision_lost(e: Evidence) -> str:
    """Tested by running the very code that the user runs, with its roundings taken out."""
    as_run = e.gradients.as_run
    if not e.run or e.gradients.formula is as_run or not e.values.any():
        return ""
    compiled = as_run.compiled.widened(None, np.float64)
    rule = as_run.compiled.rule
    if not (rule and rule.jaxpr):
        return ""
    with optional("a hint"):
        exact = point_of(site_in(compiled, compiled.args, widened(as_run.fixed)))
        unrounded = exact.gradient(compiled.rule, None, as_run.cotangent)[e.entries]
        if length(unrounded - e.true) < length(e.hand - e.true) / 4:
            dtype = max(
                [e.leaf.dtype, *jaxprs.rounded_to(rule.jaxpr)], key=lambda d: float_info(d).eps
            )
            size = f" by {words.percent(e.error)}" if np.isfinite(e.error) else ""
            return (
                f"precision is lost: the formula is right in float64, but rounding to {dtype} "
                f"inside the rule puts it off{size}. Look for a running sum, "
                f"a saved value or a cancellation in {dtype}"
            )
    return ""


def _all_zero(e: Evidence) -> str:
    if e.values.any():
        return ""
    return words.ALL_ZERO


def _cotangent_unused(e: Evidence) -> str:
    cotangent = e.point.cotangent
    if e.unchanged_by(-2 * cotangent):
        return words.IGNORED
    if length(e.rule(-2 * cotangent) + 2 * e.values) > length(e.values) / 4:
        return "the rule is not linear in dy: it clips it, squares it or drops its sign"
    for output in e.gradients.as_run.compiled.outputs.leaves if e.output is None else ():
        rest = cotangent.copy()
        rest[output.span] = 0
        if cotangent[output.span].any() and e.heeds_only(rest):
            return f"the dy of output{keystr(output.path)} is ignored"
    return ""


def _factor(e: Evidence, batch_size: int | None) -> str:
    clear = e.smooth & (np.abs(e.true) > CLEAR * e.margin)
    if not clear.any():
        return ""
    best = np.argmax(np.where(clear, np.abs(e.true) / e.margin, 0))
    factor = float(e.hand[best] / e.true[best])
    doubt = 2 * float(e.margin[best] / abs(e.true[best])) * max(1, abs(factor))
    if not factor or abs(factor - 1) < 4 * doubt:
        return ""
    misses = np.abs(e.hand - factor * e.true) - doubt * np.abs(e.true)
    if (misses > e.margin * (1 + abs(factor)))[e.smooth].any():
        return ""
    counts = words.counts(e.leaf, e.point.compiled, batch_size)
    return words.factor(factor, doubt, counts, several=clear.sum() > 1)


def _not_summed(e: Evidence) -> str:
    if e.output is None or not (shape := e.output.shape):
        return ""
    shared = list(words.aligned(e.leaf, shape))
    for along, groups in dict.fromkeys([*shared, (0, 1)]):
        places, size = np.indices(shape)[along].ravel(), shape[along] // groups
        for which, name in ((0, "first"), (size - 1, "last")) if size > 1 else ():
            for kept in (places % size == which, places // groups == which):
                if not e.heeds_only(e.point.cotangent * kept):
                    continue
                if (along, groups) not in shared and e.leaf.shape[:1] == shape[:1]:
                    return f"dy is ignored, apart from its {name} row"
                return (
                    f"a sum over axis {along} of the output is missing: of the {size} heads or "
                    f"rows that share an entry, only the {name} counts"
                )
    return ""


def _transposed(e: Evidence) -> str:
    shape = e.leaf.shape
    if e.leaf.is_complex:
        flipped = e.is_true((e.values.reshape(-1, 2) * [1, -1]).ravel())
        return "the rule gives the complex conjugate" if flipped else ""
    if sum(n > 1 for n in shape[-2:]) == 2 and e.off.sum() > 1:
        swapped = e.values.reshape(*shape[:-2], shape[-1], shape[-2]).swapaxes(-1, -2)
        if e.is_true(swapped.ravel()):
            return words.TRANSPOSED
    if e.output and e.output.shape == shape and e.off.sum() > 1:
        wide = e.gradients.wide
        line = Line(wide, Direction(e.leaf.entries, wide.cotangent), e.formula.claimed)
        step = wide.eps ** (1 / 3) * wide.typical(e.leaf)
        forward = (line.change(step)[0] - line.change(-step)[0]) / (2 * step)
        if length(forward - e.values) < length(e.hand - e.true) / CLEAR**2:
            return "a transpose is missing: the rule applies the Jacobian, not its transpose"
    return ""


def _diagonal(e: Evidence) -> str:
    if e.output is None or e.output.shape != e.leaf.shape or e.off.sum() < 2:
        return ""
    for entry in {e.finding.entry, *e.entries[e.off][:2]}:
        position = entry - e.leaf.span.start
        alone = np.zeros_like(e.values)
        alone[position] = e.point.cotangent[position]
        gradient = e.rule(alone)
        kept = np.count_nonzero(gradient) == 1 and np.isclose(
            gradient[position], e.values[position]
        )
        if not (kept and e.is_right_for(alone, entry)):
            return ""
    return "only the diagonal of the Jacobian is used: each input also moves other outputs"


def _zeros(e: Evidence) -> str:
    right = e.smooth & ~e.off & (np.abs(e.true) > CLEAR * e.margin)
    if not right.any():
        return ""
    if (np.abs(e.true) <= e.margin)[e.off].all():
        return words.MASK
    if e.hand[e.off].any():
        return ""
    for shape in (e.leaf.shape, e.values.shape) if not e.leaf.is_complex else ():
        nonzero = np.nonzero(e.values.reshape(shape))
        wrong = np.unravel_index(e.entries[e.off] - e.leaf.span.start, shape)
        for along, (kept, lost) in enumerate(zip(nonzero, wrong, strict=True)):
            if lost.min() > kept.max():
                off, fine = e.point.x[e.entries[e.off]], e.point.x[e.entries[right]]
                in_order = off.max() < fine.min() or off.min() > fine.max()
                start = f"index {kept.max() + 1} along axis {along}"
                if shape != e.leaf.shape:
                    start = f"entry {list(e.leaf.index(e.leaf.span.start + kept.max() + 1))} on"
                other = ", or a case for inputs in that range" if in_order else ""
                return words.last_block(start, other)
    return words.ZEROS


def _dropped_term(e: Evidence) -> str:
    """Tested by differentiating the function with each of its paths cut in turn."""
    wide = e.gradients.wide
    jaxpr, inputs = wide.compiled.function.jaxpr, wide.compiled.inputs
    if not wide.compiled.autodiff or not jaxpr or len(list(jaxprs.equations(jaxpr))) > MOST_PATHS:
        return ""
    makers: list[Equation] = []

    def without_path(cut: int, leaves: list[Vector], cotangents: list[Vector]) -> list[Vector]:
        fixed = jax.tree.leaves(wide.fixed)
        _, back = jax.vjp(lambda a: with_cut(jaxpr, [*a, *fixed], cut, makers.append), leaves)
        return list(back(cotangents)[0])

    with optional("a hint"), settings(wide.compiled.wide):
        point = inputs.unpack(wide.x), wide.compiled.outputs.unpack(wide.cotangent, dual=True)
        gradient, _ = jitted(without_path, 0, *point)
        for cut, maker in enumerate(makers):
            guess = inputs.pack(gradient(cut, *point), dual=True)[e.entries]
            if length((guess - e.hand)[e.smooth]) < length((e.true - e.hand)[e.smooth]) / CLEAR:
                what, frame = names.operation_name(maker), names.user_frame([maker])
                return (
                    "a term is dropped: the rule gives the gradient without one path through "
                    + (f"{what} at {frame}" if frame else what)
                )
    return ""
