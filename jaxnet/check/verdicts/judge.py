"""The verdict on one leaf, from the rule, autodiff and finite differences."""

from collections.abc import Generator, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import islice

import numpy as np

from jaxnet.check.access.layout import Leaf, Vector
from jaxnet.check.access.point import Site
from jaxnet.check.reports.report import Coverage, Verdict
from jaxnet.check.slopes.differences import Direction, Line, axis, length
from jaxnet.check.slopes.probes import narrow, probes
from jaxnet.check.verdicts.claims import Claim, measure_gradients, slack
from jaxnet.check.verdicts.kinks import Neighbourhood
from jaxnet.check.verdicts.trial import Trial, try_claim
from jaxnet.core.trees import float_info

COARSEST = 0.25
"""A leaf is ok only if a fault of this share of its largest entry would have been seen."""

FINE = 0.01
"""Probes are split into smaller ones, while that is cheap, until they resolve this share."""

LARGE = 1024
"""How much larger a second cotangent is. A power of two changes no rounding."""


@dataclass(frozen=True)
class Finding:
    """What was found in one leaf.

    Attributes:
        verdict: The verdict.
        entry: The worst entry, as a position in the vector of all leaves.
        claim: The run of the rule that the verdict is about.
        trial: Finite differences at that entry.
        reason: What is known of the cause before looking for patterns.
        joint: The trial of a direction, if no single entry shows the fault.
        resolution: The smallest fault in one entry that would have been seen.
        coverage: How the entries were covered.
    """

    verdict: Verdict
    entry: int
    claim: Claim
    trial: Trial
    reason: str = ""
    joint: Trial | None = None
    resolution: float = np.nan
    coverage: Coverage = "entries"


class Judge:
    """Weighs the three witnesses at one point, under one cotangent.

    Autodiff covers every entry at once, but has blind spots of its own. So it only accuses, and
    finite differences decide each case. Where there is no autodiff they search as well.
    """

    def __init__(self, own: Site, sharp: Site, other: Vector, rng: np.random.Generator) -> None:
        self.own, self.sharp, self.other_cotangent, self.rng = own, sharp, other, rng
        self.gradients = measure_gradients(own, sharp, other)
        self.formula, self.autodiff = self.gradients.formula, self.gradients.autodiff
        nearby = self.gradients.truth or partial(self.formula.site.gradient, self.formula.rule)
        self.around = Neighbourhood(self.formula, nearby, rng)
        self.budget = int(np.clip(3e7 / (len(own.x) + len(own.y)), 4, 600))
        """How many directions to measure in one leaf, at most."""

    def leaf(self, leaf: Leaf) -> Finding:
        """The first fault in a leaf, or else what is unsure, or else how well it was checked."""
        unsure = None
        for finding in self._findings(leaf):
            if finding.verdict == "wrong":
                return finding
            unsure = unsure or (finding if finding.verdict == "inconclusive" else None)
        return unsure or finding

    def _findings(self, leaf: Leaf) -> Iterator[Finding]:
        """Every test of a leaf, the cheapest first. The last sums up the others."""
        claim, own, span = self.formula, self.gradients.own, leaf.span
        if (broken := ~np.isfinite(own.values[span] + claim.values[span])).any():
            yield from (self._not_finite(leaf, e) for e in self._picks(leaf, broken, own))
            return

        disputed = ~(np.abs(claim.values - self.autodiff)[span] <= claim.tolerance[span])
        seen = claim.tolerance[span].copy()
        unproven = np.zeros_like(disputed)
        if disputed.any():
            suspects = disputed & (self.around.outside[span] | np.isinf(self.autodiff[span]))
            unproven = disputed if self.gradients.truth is None else unproven
            for entry in self._picks(leaf, suspects, claim):
                yield (finding := self.examine(entry, claim))
                seen[entry - span.start] = finding.resolution
                if np.isnan(truth := self.autodiff[entry]) or finding.trial.excludes(truth):
                    unproven = unproven | suspects  # autodiff is no guide to these
            if (disputed & self.around.jumps[span]).any():
                yield from self._joint_kinks(leaf)
        if own is not claim:
            yield from (self.examine(e, own) for e in self._picks(leaf, self._lost(leaf), own))

        entries = leaf.entries[self.own.sizes[span] > 0]
        # The first probe leaves zeros where they are.
        for direction in islice(self._probes(entries), 1 if self.own.x[entries].all() else 2):
            yield from self._probe(direction)[1]
        coverage: Coverage = "entries"
        if unproven[entries - span.start].any():
            entries = entries[unproven[entries - span.start]]
            seen[entries - span.start] = np.inf
            coverage = yield from self._search(leaf, entries, seen)
        yield from self._clipped(leaf)
        yield self._summary(leaf, seen, coverage)

    def _clipped(self, leaf: Leaf) -> Iterator[Finding]:
        """A rule is linear in the cotangent, so one that is far larger gives the same, scaled."""
        own = self.gradients.own
        usual, scaled = np.abs(own.values[leaf.span]), np.abs(self._scaled[leaf.span])
        lost = usual / 2 - scaled > own.tolerance[leaf.span] + FINE * usual.max()
        if lost.any():
            finding = self.examine(leaf.span.start + int((usual * lost).argmax()), own)
            yield replace(finding, verdict="wrong", reason=_CLIPS)

    @cached_property
    def _scaled(self) -> Vector:
        cotangent = LARGE * self.own.cotangent
        return self.own.gradient(self.gradients.own.rule, cotangent=cotangent) / LARGE

    def examine(self, entry: int, claim: Claim) -> Finding:
        """The verdict on one entry."""
        trial = try_claim(self.sharp, claim, axis(entry), self.around)
        verdict, truth, seen = trial.verdict, self.autodiff[entry], trial.bound
        miss, disputed = abs(trial.claimed - truth), False
        if miss <= claim.tolerance[entry]:
            seen = min(seen, claim.tolerance[entry])
            verdict = "ok" if verdict == "inconclusive" or trial.is_rough else verdict
        elif verdict == "ok" and np.isfinite(truth) and not trial.excludes(truth):
            # Differences are too coarse to choose. Autodiff is right unless it is at a kink, or
            # the two differ by no more than the rounding of the output.
            disputed = not trial.kink and not self.around.jumps[entry]
            seen = miss if disputed else claim.tolerance[entry]
            if disputed and miss > trial.faintest:
                verdict = "wrong"
        if (verdict == "wrong" or disputed) and self._saturated(entry, claim, trial):
            verdict, seen = "ok", claim.tolerance[entry]
        elif np.isnan(truth) and verdict == "ok" and self._beside_kink(entry, trial):
            seen = claim.tolerance[entry]
        if verdict == "ok" and np.isinf(truth) and trial.bound > abs(trial.slope):
            return Finding("inconclusive", entry, claim, trial, _INFINITE_SLOPE)
        reason = _TWO_SLOPES if verdict == "inconclusive" else ""
        return Finding(verdict, entry, claim, trial, reason, resolution=seen)

    def _beside_kink(self, entry: int, trial: Trial) -> bool:
        """Whether a kink or a leap is so close that it passed for noise and widened the bound."""
        if trial.claimed == 0 and trial.is_terraced:
            return True
        line = Line(self.formula.site, axis(entry), self.formula.values)
        reach = self.own.machine.eps**0.5 * float(self.own.sizes[entry])
        sides = (self.formula.at(line.point(t))[entry] for t in (reach, -reach))
        blunt = trial.bound > FINE * abs(trial.claimed)
        return blunt and any(abs(side - trial.claimed) > trial.bound for side in sides)

    def _saturated(self, entry: int, claim: Claim, trial: Trial) -> bool:
        """Whether the rule loses only a slope that the function's own output loses too."""
        truth = self.autodiff[entry]
        miss = abs(
            trial.claimed - (trial.slope if np.isnan(truth) or trial.excludes(truth) else truth)
        )
        site = self.own if claim.site is self.own or trial.claimed == 0 else self.sharp
        if site is not self.sharp:
            trial = try_claim(site, claim, axis(entry), self.around)
        sound = claim is not self.formula  # the formula has passed in float64
        return trial.verdict != "wrong" and (
            sound or miss <= slack(site.machine.eps) * trial.steepest
        )

    def _lost(self, leaf: Leaf) -> Vector:
        """The entries that the rule misses in the user's precision, where autodiff does not."""
        own, span = self.gradients.own, leaf.span
        lost = np.abs(own.values - self.formula.values)[span] > own.tolerance[span]
        if lost.any() and (program := self.own.machine.autodiff):
            lost &= ~(np.abs(own.values - self.own.gradient(program))[span] <= own.tolerance[span])
        return np.asarray(lost)

    def _not_finite(self, leaf: Leaf, entry: int) -> Finding:
        own = self.gradients.own
        claim = self.formula if np.isfinite(own.values[entry]) else own
        zero = replace(claim, values=np.zeros_like(claim.values))
        trial = try_claim(self.sharp, zero, axis(entry), None)
        trial = replace(trial, claimed=float(claim.values[entry]))
        slope = self.autodiff[entry]
        if np.isnan(slope) and trial.bound < COARSEST * max(abs(trial.slope), trial.kink, 1):
            slope = trial.slope
        defined = np.isfinite(self.own.y).all() or trial.excludes(0)  # not only infinite outputs
        if abs(slope) <= float(float_info(leaf.dtype).max) and defined:
            return Finding("wrong", entry, claim, trial)
        return Finding("inconclusive", entry, claim, trial, _NO_FINITE_SLOPE)

    def _joint_kinks(self, leaf: Leaf) -> Iterator[Finding]:
        """Subgradients that are valid one entry at a time must also be valid together."""
        for direction in self.around.ties(leaf):
            trial = try_claim(self.sharp, self.formula, direction, self.around)
            if trial.verdict == "wrong":
                yield self._jointly_wrong(leaf, direction, trial, _tie(self.around, direction))
        positive = np.abs(self.own.cotangent)  # keeps a sum of convex outputs convex
        site = self.formula.site.weighted(positive)
        claim = replace(self.formula, site=site, values=site.gradient(self.formula.rule))
        if escape := self.around.escape(leaf, claim.values, positive):
            trial = try_claim(self.sharp.weighted(positive), claim, escape, None)
            if trial.verdict == "wrong":
                yield self._jointly_wrong(leaf, escape, trial, _NO_SUBGRADIENT)

    def _jointly_wrong(self, leaf: Leaf, direction: Direction, joint: Trial, why: str) -> Finding:
        entries = np.intersect1d(direction.entries, leaf.entries[self.around.jumps[leaf.span]])
        finding = self.examine(
            int(entries[np.abs(self.formula.values[entries]).argmax()]), self.formula
        )
        return replace(finding, verdict="wrong", reason=why, joint=joint)

    def _probes(self, entries: Vector) -> Iterator[Direction]:
        if len(entries):
            yield from probes(self.sharp, entries, self.formula.values, self.rng)

    def _probe(self, direction: Direction) -> tuple[Trial, list[Finding]]:
        """Test a direction and, if it is off, find the entry."""
        claim = self.formula
        trial = try_claim(self.sharp, claim, direction, self.around)
        if trial.verdict != "wrong":
            return trial, []
        entry = narrow(Line(self.sharp, direction, claim.values), trial.step)
        finding = replace(self.examine(entry, claim), coverage="probes")
        if finding.verdict == "wrong" or finding.trial.verdict == "wrong":  # or saturated
            return trial, [finding]
        agreed = (np.abs(claim.values - self.autodiff) <= claim.tolerance)[direction.entries].all()
        if agreed and (trial.is_rough or self.around.jumps[direction.entries].any()):
            return trial, []  # autodiff knows better, as with several kinks in a row
        return trial, [replace(finding, verdict="wrong", joint=trial)]

    def _search(
        self, leaf: Leaf, entries: Vector, seen: Vector
    ) -> Generator[Finding, None, Coverage]:
        """Cover entries by finite differences alone, noting in `seen` how finely."""
        start = leaf.span.start
        coverage: Coverage = "entries"
        largest = np.abs(self.formula.values[leaf.span]).max()
        # An entry on a kink would blur a whole probe. A few stand for all, and the others have
        # been compared with their neighbours.
        for entry in self._picks(leaf, self.around.jumps[leaf.span], self.formula):
            yield self.examine(entry, self.formula)
        seen[self.around.jumps[leaf.span]] = 0
        entries = entries[~self.around.jumps[entries]]
        for blocks in (1, 8, 64, 512):
            if len(entries) <= min(max(3 * blocks, 32), self.budget):
                for entry in entries:
                    yield (finding := self.examine(int(entry), self.formula))
                    seen[entry - start] = min(seen[entry - start], finding.resolution)
                break
            needed = seen[entries - start].max() > COARSEST * largest > 0
            if blocks > 1 and 3 * blocks > self.budget / (1 if needed else 4):
                break
            coverage = "probes"
            for block in np.array_split(entries, blocks):
                for direction in self._probes(block):
                    trial, findings = self._probe(direction)
                    yield from findings
                    if trial.verdict == "ok":
                        each = (trial.bound + trial.kink) / np.abs(direction.values)
                        seen[block - start] = np.fmin(seen[block - start], each)
            entries = entries[seen[entries - start] > FINE * largest]
            if not len(entries) or not largest:
                break
        return coverage

    def _summary(self, leaf: Leaf, seen: Vector, coverage: Coverage) -> Finding:
        claim, span = self.formula, leaf.span
        sizes, resolution = np.abs(claim.values[span]), float(seen.max())
        gaps = np.nan_to_num(np.abs(self.gradients.own.values - self.autodiff)[span])
        entry = span.start + int((gaps if gaps.any() else sizes).argmax())
        # A zero gradient has no scale of its own, so what went unseen must barely move the output.
        height = max(length(self.own.rounding) / self.own.machine.eps, 1)
        unseen = np.nanmax(seen * self.own.sizes[span], initial=0)
        faint = unseen <= (COARSEST * height if self.gradients.truth else FINE)
        zero = faint and sizes.max() <= claim.noise[span].max()
        if not zero and resolution > COARSEST * sizes.max():
            finding = self.examine(span.start + int(seen.argmax()), claim)
            finding = replace(finding, verdict="inconclusive", reason=_TOO_NOISY)
        else:
            finding = self.examine(entry, claim)
        return replace(finding, resolution=resolution, coverage=coverage)

    def _picks(self, leaf: Leaf, among: Vector, claim: Claim) -> list[int]:
        """A few of the marked entries: the worst outright, the worst in proportion, and any."""
        entries = leaf.entries[among]
        gaps = np.nan_to_num(np.abs(claim.values[entries] - self.autodiff[entries]))
        orders = (gaps, gaps / claim.tolerance[entries], self.rng.random(len(entries)))
        worst = [entries[np.argsort(-order, kind="stable")[:3]] for order in orders]
        return list(dict.fromkeys(np.transpose(worst).ravel().tolist()))[: self.budget]


def _tie(around: Neighbourhood, direction: Direction) -> str:
    share = around.share(direction.entries)
    if share > 1.05:
        return (
            f"ties are paid more than once: tied entries get {share:.3g} times the gradient "
            "between them. Pay the first, or share it"
        )
    if share < 0.95:
        return f"tied entries get only {share:.3g} times the gradient between them"
    return _NO_SUBGRADIENT


_NO_SUBGRADIENT = (
    "at a kink, each entry is a valid slope alone, but together they are no subgradient"
)
_CLIPS = f"the rule is right for this cotangent but not for {LARGE} times it: it clips the gradient"
_TWO_SLOPES = (
    "small and large steps measure different slopes, and the rule matches one of them: the "
    "function has ripples or steps here. Pass a smooth reference=, or check at another point"
)
_NO_FINITE_SLOPE = (
    "the rule is not finite, but the function has no finite slope here in this dtype either. "
    "Check at a point inside its domain"
)
_INFINITE_SLOPE = "the slope is infinite here, so no rule is right. Check inside the domain"
_TOO_NOISY = (
    "rounding in the function's output hides its slope. Pass a float64 reference=, or check "
    "fewer entries, in a wider dtype or without a large offset"
)
