"""A wrong gradient beside the true one, and the experiments that hints may run on it."""

from functools import cached_property

import numpy as np

from jaxnet.check.access.layout import Leaf, Vector, relative_error
from jaxnet.check.reports.suspect import Suspect, on_host
from jaxnet.check.slopes.differences import Line, axis
from jaxnet.check.slopes.measure import measure
from jaxnet.check.verdicts.as_run import AsRun
from jaxnet.check.verdicts.finding import Finding
from jaxnet.check.verdicts.formula import Formula

SAMPLED = 32
"""Without autodiff, the truth is measured at no more entries than this."""


class Evidence:
    """One leaf's faulty gradient: the formula's, or that of `run` if the formula is right.

    Attributes:
        point: Where, and at which precision, the rule went wrong.
        values: The rule's gradient for the whole leaf.
        entries: Where the truth is known: everywhere by autodiff, or on a sample by differences.
        hand: The rule's values at those entries.
        true: The true ones.
        margin: How far apart the two may be.
    """

    def __init__(self, formula: Formula, leaf: Leaf, found: Finding, run: AsRun | None = None):
        self.formula, self.leaf, self.finding, self.run = formula, leaf, found, run
        self.gradients = gradients = formula.gradients
        self.point = gradients.as_run if run else gradients.formula
        self.values = (run.hand if run else formula.claimed)[leaf.span]
        truth = run.trusted if run else formula.autodiff
        self._truth = None
        if run or abs(truth[found.entry] - found.numeric.centre) <= found.numeric.radius:
            self.entries = np.union1d(leaf.entries[np.isfinite(truth[leaf.span])], [found.entry])
            self.true, self._truth = truth[self.entries], truth
            room = run.compare(leaf).room if run else formula.tolerance[leaf.span]
            self.margin = room[self.entries - leaf.span.start]
        else:
            sample = gradients.rng.permutation(leaf.entries[gradients.wide.sizes[leaf.span] > 0])
            self.entries = np.union1d(sample[: min(SAMPLED, formula.budget // 8)], [found.entry])
            measured = [formula.examine(int(entry)).numeric for entry in self.entries]
            self.true, self.margin = np.nan_to_num(measured).T
        self.hand = self.values[self.entries - leaf.span.start]

    @property
    def error(self) -> float:
        """The relative error of the rule as it is run, at the known entries."""
        if self.run:
            return self.run.compare(self.leaf).error
        hand = self.gradients.hand[self.entries]
        gaps = np.nan_to_num(np.abs(hand - self.true), nan=np.inf, posinf=np.inf)
        has_size = (np.abs(self.true) > self.margin).any()
        sizes = np.abs(self.true) if has_size else self.gradients.level[self.entries]
        return relative_error(gaps, sizes)

    @cached_property
    def smooth(self) -> Vector:
        """The known entries that are not on a kink."""
        return np.asarray(~self.formula.around.jumps[self.entries])

    @cached_property
    def off(self) -> Vector:
        """The known entries that are wrong."""
        off = ~(np.abs(self.hand - self.true) <= self.margin) & self.smooth
        return np.asarray(off | (self.entries == self.finding.entry))

    @cached_property
    def suspect(self) -> Suspect:
        """The same as whole arrays."""
        off = np.zeros(len(self.point.x), bool)
        off[self.entries[self.off]] = True
        return suspect_of(self.formula, self.leaf, self.finding, self.run, self._truth, off)

    @property
    def output(self) -> Leaf | None:
        """The function's output, if that is one real array."""
        leaves = self.gradients.as_run.compiled.outputs.leaves
        return leaves[0] if len(leaves) == 1 and not leaves[0].is_complex else None

    def is_true(self, guess: Vector) -> bool:
        """Whether `guess`, for the whole leaf, is the true gradient at every known entry."""
        gaps = np.abs(guess[self.entries - self.leaf.span.start] - self.true)
        return bool((gaps <= 2 * self.margin)[self.smooth].all())

    def rule(self, cotangent: Vector) -> Vector:
        """The rule's gradient for this leaf under another cotangent."""
        return self.point.gradient(self.point.compiled.rule, self.point.x, cotangent)[
            self.leaf.span
        ]

    def unchanged_by(self, cotangent: Vector) -> bool:
        """Whether the rule gives the very same gradient under another cotangent."""
        return bool(np.array_equal(self.rule(cotangent), self.values))

    def is_right_for(self, cotangent: Vector, entry: int) -> bool:
        """Whether the rule is clearly right at one entry under another cotangent."""
        claimed = np.zeros(len(self.point.x))
        claimed[self.leaf.span] = self.rule(cotangent)
        margin = float(self.margin[np.searchsorted(self.entries, entry)])
        line = Line(self.gradients.wide.weighted(cotangent), axis(entry), claimed)
        measured = measure(line, margin, 0)
        clear = measured.reach + margin < abs(self.finding.hand - self.finding.numeric.centre) / 2
        return clear and not measured.excludes(claimed[entry], margin)

    def heeds_only(self, part: Vector) -> bool:
        """Whether the rule heeds only this part of the cotangent, and is right for it."""
        return self.unchanged_by(part) and self.is_right_for(part, self.finding.entry)


def suspect_of(
    formula: Formula,
    leaf: Leaf,
    found: Finding,
    run: AsRun | None = None,
    truth: Vector | None = None,
    off: Vector | None = None,
) -> Suspect:
    """A leaf's part of some vectors: the formula's gradient or that of `run`, and the truth."""
    gradients = formula.gradients
    as_run, wide = map(on_host, gradients.sites)
    hand, site = run.hand if run else gradients.hand, as_run
    if not run and np.isfinite(found.hand) and gradients.formula is not gradients.as_run:
        hand, site = formula.claimed, wide
    dy = [a.part(gradients.wide.cotangent) for a in wide.compiled.outputs.leaves]
    slope = found.numeric.centre if truth is None else truth[found.entry]
    if not np.isfinite(found.hand) and abs(slope) <= found.numeric.radius:
        slope = 0
    whole = () if truth is None else (leaf.part(truth), None if off is None else leaf.part(off))
    place = found.entry - leaf.span.start
    return Suspect(site, wide, leaf, dy, leaf.part(hand), place, float(slope), *whole)
