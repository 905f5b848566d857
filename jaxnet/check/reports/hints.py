"""The likely mistake behind a wrong gradient.

Each hint is a hypothesis that is tested against the numbers, and offered only if it holds.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property

import numpy as np
from jax.tree_util import keystr

from jaxnet.check.access.layout import Leaf, Vector
from jaxnet.check.slopes.differences import Direction, Line, axis, length
from jaxnet.check.verdicts.judge import Finding, Judge
from jaxnet.check.verdicts.trial import try_claim


class Evidence:
    """One leaf's claimed gradient beside the true one.

    Attributes:
        entries: Where the truth is known: everywhere by autodiff, or on a sample by differences.
        hand: The rule's values at those entries.
        true: The true ones.
        margin: How far apart the two may be.
    """

    def __init__(self, judge: Judge, leaf: Leaf, finding: Finding) -> None:
        self.judge, self.leaf, self.finding, self.claim = judge, leaf, finding, finding.claim
        self.values = self.claim.values[leaf.span]
        truth = judge.autodiff[finding.entry]
        if np.isfinite(truth) and not finding.trial.excludes(truth):
            self.entries = leaf.entries[np.isfinite(judge.autodiff[leaf.span])]
            self.true = judge.autodiff[self.entries]
            self.margin = self.claim.tolerance[self.entries]
        else:
            sample = judge.rng.permutation(leaf.entries[judge.own.sizes[leaf.span] > 0])
            self.entries = np.union1d(sample[: judge.budget // 8], [finding.entry])
            trials = [
                finding.trial
                if entry == finding.entry
                else try_claim(judge.sharp, self.claim, axis(entry), judge.around)
                for entry in self.entries
            ]
            self.true = np.nan_to_num([trial.slope for trial in trials])
            self.margin = np.array([trial.bound + trial.kink for trial in trials])
        self.hand = self.claim.values[self.entries]

    @cached_property
    def smooth(self) -> Vector:
        """The known entries that are not on a kink."""
        return ~self.judge.around.jumps[self.entries]

    @cached_property
    def off(self) -> Vector:
        """The known entries that are wrong."""
        off = (np.abs(self.hand - self.true) > self.margin) & self.smooth
        return np.asarray(off | (self.entries == self.finding.entry))

    def explains(self, guess: Vector, factor: float = 1) -> bool:
        """Whether `guess` is the true gradient at every known entry."""
        return bool((np.abs(guess - self.true) <= self.margin * (1 + factor))[self.smooth].all())

    def rule(self, cotangent: Vector) -> Vector:
        """The rule's gradient for this leaf under another cotangent."""
        return self.claim.site.gradient(self.claim.rule, cotangent=cotangent)[self.leaf.span]

    def unchanged_by(self, cotangent: Vector) -> bool:
        """Whether the rule gives the very same gradient under another cotangent."""
        return bool(np.array_equal(self.rule(cotangent), self.values))

    def right_for_only(self, part: Vector) -> bool:
        """Whether the rule heeds only this part of the cotangent, and is right for it."""
        claim, site = replace(self.claim, site=self.claim.site.weighted(part)), self.judge.sharp
        return (
            self.unchanged_by(part)
            and try_claim(site.weighted(part), claim, axis(self.finding.entry), None).verdict
            == "ok"
        )

    @property
    def output(self) -> Leaf | None:
        """The function's output, if that is one real array."""
        leaves = self.claim.site.machine.outputs.leaves
        return leaves[0] if len(leaves) == 1 and not leaves[0].is_complex else None


def hint(evidence: Evidence, batch_size: int | None) -> str:
    """The first hypothesis that holds, in words."""
    if evidence.finding.reason:
        return evidence.finding.reason
    for test in (_not_finite, _stopped, _at_kink, _lost_in_rounding, _all_zero, _cotangent_unused):
        if words := test(evidence):
            return words
    tests: list[Callable[[Evidence], str]] = [_first_row_only, _transposed, _diagonal, _zeros]
    words = _factor(evidence, batch_size) or next(filter(None, (t(evidence) for t in tests)), "")
    if not words and (joint := evidence.finding.joint):
        return (
            "no single entry shows it, but along one direction the rule gives the slope "
            f"{joint.claimed:.6g} where differences give {joint.slope:.6g} ± {joint.bound:.1g}"
        )
    return words


def _not_finite(e: Evidence) -> str:
    value = e.finding.trial.claimed
    if math.isfinite(value):
        return ""
    what = "NaN" if math.isnan(value) else "infinity"
    if math.isfinite(e.judge.formula.values[e.finding.entry]):
        return (
            f"the rule gives {what} in {e.leaf.dtype} but not in float64: an overflow or underflow"
        )
    return f"the rule gives {what} where the slope is finite: look for an overflow, 0/0 or 0·∞"


def _stopped(e: Evidence) -> str:
    entry, trial, site = e.finding.entry, e.finding.trial, e.judge.sharp
    agrees = abs(e.claim.values[entry] - e.judge.autodiff[entry]) <= e.claim.tolerance[entry]
    if not agrees or e.judge.own.machine.subject.reference:
        return ""
    unstopped = site.machine.differentiate(stops=False)
    slope = site.gradient(unstopped)[entry] if unstopped else math.nan
    if abs(slope - trial.slope) < abs(trial.claimed - trial.slope) / 10:
        return "a stop_gradient on the path hides part of the slope, from autodiff too"
    return "autodiff agrees with the rule, but the function's own values do not"


def _at_kink(e: Evidence) -> str:
    if e.finding.trial.kink and e.off.sum() == 1:
        return "this entry is on a kink, and the rule is outside the two one-sided slopes there"
    return ""


def _lost_in_rounding(e: Evidence) -> str:
    entry, formula = e.finding.entry, e.judge.formula
    true = e.true[e.entries == entry][0]
    if abs(formula.values[entry] - true) < abs(e.claim.values[entry] - true) / 1000:
        return (
            f"the formula is right in float64, but in {e.leaf.dtype} it misses a slope that the "
            "output still resolves: look for a cancellation, an overflow or code for one dtype"
        )
    return ""


def _all_zero(e: Evidence) -> str:
    if e.values.any():
        return ""
    return "the rule gives only zeros: this gradient is dropped, or lost to saturation"


def _cotangent_unused(e: Evidence) -> str:
    site = e.claim.site
    if e.unchanged_by(e.judge.other_cotangent):
        return "the cotangent is ignored: the rule gives the same for any incoming gradient"
    if length(e.rule(-2 * site.cotangent) + 2 * e.values) > length(e.values) / 4:
        return "the rule is not linear in the cotangent: it clips it, squares it or drops its sign"
    for output in site.machine.outputs.leaves if e.output is None else ():
        alone = np.zeros_like(site.cotangent)
        alone[output.span] = site.cotangent[output.span]
        if alone.any() and e.right_for_only(site.cotangent - alone):
            return f"the cotangent of output{keystr(output.path)} is ignored"
    return ""


def _factor(e: Evidence, batch_size: int | None) -> str:
    clear = e.smooth & (np.abs(e.true) > 10 * e.margin)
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

    def near(value: float) -> bool:
        return abs(factor - value) <= doubt * min(1, abs(value))

    if near(-1):
        return "the sign is flipped"
    machine = e.claim.site.machine
    leading = {a.shape[0] for a in machine.inputs.leaves + machine.outputs.leaves if a.shape}
    for n in [batch_size] if batch_size else sorted(leading - {2}):
        name = "the batch size" if batch_size else "the length of a leading axis (the batch size?)"
        if n > 1 and near(n):
            return f"too large by a constant factor of {n}, which is {name}: a sum for a mean?"
        if n > 1 and near(1 / n):
            return f"too small by a constant factor of {n}, which is {name}: a mean for a sum?"
    if clear.sum() < 2 and not (near(2) or near(0.5)):  # any one number is a multiple of another
        return ""
    digits = 3 + max(0, -math.floor(math.log10(abs(factor - 1))))
    return f"off by a constant factor: the rule gives {factor:.{digits}g} times the true gradient"


def _first_row_only(e: Evidence) -> str:
    if e.output is None or not e.output.shape or e.output.shape[0] < 2:
        return ""
    rows = e.claim.site.cotangent.reshape(e.output.shape[0], -1)
    for row, name in ((0, "first"), (-1, "last")):
        alone = np.zeros_like(rows)
        alone[row] = rows[row]
        if e.right_for_only(alone.ravel()):
            if e.leaf.shape[:1] == e.output.shape[:1] and len(e.leaf.shape) >= len(e.output.shape):
                return f"the cotangent is ignored, apart from its {name} row"
            return f"a sum over the first axis is missing: only the cotangent's {name} row counts"
    return ""


def _transposed(e: Evidence) -> str:
    shape, start = e.leaf.shape, e.leaf.span.start
    if e.leaf.is_complex:
        conjugate = (e.values.reshape(-1, 2) * [1, -1]).ravel()
        flipped = e.explains(conjugate[e.entries - start])
        return "the rule gives the complex conjugate" if flipped else ""
    if len(shape) >= 2 and e.off.sum() > 1:
        swapped = e.values.reshape(*shape[:-2], shape[-1], shape[-2]).swapaxes(-1, -2)
        if e.explains(swapped.ravel()[e.entries - start]):
            return "the gradient is transposed"
    if e.output and e.output.shape == shape and e.off.sum() > 1:
        site = e.judge.sharp
        line = Line(site, Direction(e.leaf.entries, site.cotangent), e.claim.values)
        step = site.machine.eps ** (1 / 3) * site.typical(e.leaf)
        forward = (line.change(step)[0] - line.change(-step)[0]) / (2 * step)
        if length(forward - e.values) < length(e.hand - e.true) / 100:
            return "a transpose is missing: the rule applies the Jacobian, not its transpose"
    return ""


def _diagonal(e: Evidence) -> str:
    if e.output is None or e.output.shape != e.leaf.shape or e.off.sum() < 2:
        return ""
    for entry in e.entries[e.off][:3]:
        position = entry - e.leaf.span.start
        alone = np.zeros_like(e.values)
        alone[position] = e.claim.site.cotangent[position]
        gradient = e.rule(alone)
        if np.count_nonzero(gradient) != 1 or not np.isclose(
            gradient[position], e.values[position]
        ):
            return ""
        claim = replace(e.claim, site=e.claim.site.weighted(alone))
        trial = try_claim(e.judge.sharp.weighted(alone), claim, axis(entry), None)
        if trial.verdict != "ok" or trial.bound > abs(trial.claimed) / 100:
            return ""
    return "only the diagonal of the Jacobian is used: each input also moves other outputs"


def _zeros(e: Evidence) -> str:
    right = e.smooth & ~e.off & (np.abs(e.true) > 10 * e.margin)
    if not right.any():
        return ""
    count = f"{e.off.sum()} of the {len(e.entries)} entries compared"
    if (np.abs(e.true) <= e.margin)[e.off].all():
        return f"the true gradient is zero at {count}, and the rest are right: a missing mask?"
    if e.hand[e.off].any():
        return "only this entry is off among those compared" if e.off.sum() == 1 else ""
    for shape in (e.values.shape, e.leaf.shape) if not e.leaf.is_complex else ():
        nonzero = np.nonzero(e.values.reshape(shape))
        wrong = np.unravel_index(e.entries[e.off] - e.leaf.span.start, shape)
        for along, (kept, lost) in enumerate(zip(nonzero, wrong, strict=True)):
            if lost.min() > kept.max():
                x = e.claim.site.x
                off, fine = x[e.entries[e.off]], x[e.entries[right]]
                in_order = off.max() < fine.min() or off.min() > fine.max()
                where = f"along axis {along}" if len(shape) > 1 else "in flat order"
                other = ", or a case for inputs in that range" if in_order else ""
                return (
                    f"the last block is all zeros, from index {kept.max() + 1} {where}: is a "
                    f"remainder skipped{other}?"
                )
    return f"the rule gives zero at {count}, and the rest are right: a term or a case is missing"
