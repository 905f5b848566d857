"""The first question: is the formula right, in the widest dtype that it allows?"""

from collections.abc import Generator, Iterator
from dataclasses import replace
from functools import cached_property
from itertools import islice

import numpy as np

from jaxnet.check.access.compiled import SINGLE
from jaxnet.check.access.layout import Leaf, Vector, length, rms
from jaxnet.check.slopes.differences import Direction, Line, axis
from jaxnet.check.slopes.measure import Measurement, measure
from jaxnet.check.slopes.probes import probes, worst_entry
from jaxnet.check.verdicts import allowances
from jaxnet.check.verdicts.excuses import Dispute, name_of, settle
from jaxnet.check.verdicts.finding import (
    COARSEST,
    NO_FINITE_SLOPE,
    TOO_NOISY,
    Coverage,
    Finding,
    shows_finite_slope,
)
from jaxnet.check.verdicts.gradients import Gradients
from jaxnet.check.verdicts.kinks import Neighbourhood
from jaxnet.check.verdicts.rooms import slack
from jaxnet.check.verdicts.table import Interval, Witnesses, decide
from jaxnet.core.trees import float_info

CONSTANTS = 4
"""How many roundings of its constants a formula may be off by."""

MOST_AMPLIFIED = 1e-3
"""However ill-conditioned an entry is, rounded constants excuse no more than this share of it."""

FINE = 0.01
"""Probes are split into smaller ones, while that is cheap, until they resolve this share."""

SECONDED = 1e-5
"""Where autodiff has confirmed every entry, differences need to confirm it only to this share."""

WORK = 3e7
"""How many numbers the directions of one leaf may touch, which makes about a minute at most."""

FEWEST, MOST = 4, 600
"""The least and the most directions that this may come to."""

PROBES, SPLIT, SINGLY = 3, 8, 32
"""The probes to a block, the blocks to a split, and the most entries that are measured singly."""


class Formula:
    """Weighs the three witnesses at one point, under one cotangent.

    Autodiff covers every entry at once, but has blind spots of its own. So it only accuses, and
    finite differences decide each case. Where there is no autodiff they search as well.
    """

    def __init__(self, gradients: Gradients) -> None:
        self.gradients, self.wide = gradients, gradients.wide
        self.claimed, self.autodiff = gradients.claimed, gradients.autodiff
        self.gaps = np.abs(self.claimed - self.autodiff)
        self.rounding, amplified, self.excused = self._tolerances()
        self.strict = self.rounding + amplified
        self.tolerance = self.strict + sum(self.excused.values())
        self.around = Neighbourhood(gradients, self.tolerance)
        self.disputed = ~(self.gaps <= self.tolerance)
        self.budget = int(np.clip(WORK / (len(self.wide.x) + len(self.wide.y)), FEWEST, MOST))

    def judge(self, leaf: Leaf, thorough: bool) -> Finding:
        """The first fault in a leaf, or else what is unsure, or else how well it was checked.

        Unless `thorough`, it only looks for a fault, and does not ask how fine the look was.
        """
        unsure, miss, excuses = None, 0.0, dict.fromkeys(self._excuses_in(leaf))
        for finding in self._findings(leaf, thorough):
            if finding.verdict == "wrong":
                return finding
            miss = max(miss, finding.miss)
            excuses |= dict.fromkeys(finding.excuses)
            unsure = unsure or (finding if finding.verdict == "inconclusive" else None)
        return unsure or replace(finding, excuses=tuple(excuses), miss=miss)

    def examine(self, entry: int) -> Finding:
        """The verdict on one entry."""
        return self._weigh(axis(entry))[0]

    @cached_property
    def is_plainly_right(self) -> bool:
        """Whether autodiff confirms every entry, and one probe through them all confirms both."""
        probe = next(self._probes(np.flatnonzero(self.wide.sizes)), None)
        return not self.disputed.any() and (not probe or self._weigh(probe)[0].verdict == "ok")

    def _tolerances(self) -> tuple[Vector, Vector | float, dict[str, Vector]]:
        """The room for rounding and, if autodiff leaves a doubt, for its growth and allowances."""
        gradients, point = self.gradients, self.gradients.formula
        scale, eps, as_run = gradients.scale, gradients.constants_eps, gradients.as_run
        if point is not as_run:
            share = max(CONSTANTS * eps, slack(point.eps))
        else:  # the rule's own rounding is in the way; autodiff will judge that more finely
            share = eps**0.5 if self.wide.compiled.autodiff else slack(eps)
        strict = share * scale + point.compiled.inputs.spacing(np.zeros_like(scale))  # or underflow
        if (self.gaps <= strict).all():
            return strict, 0, {}
        # Without autodiff, a claimed zero gets no tolerance.
        is_bare = np.isnan(self.autodiff) & (self.claimed == 0)
        zero = gradients.allowed(allowances.zero_gradient, point.eps)
        zero = np.where(is_bare, 0, zero * eps / point.eps)
        own = slack(eps) / allowances.ROUNDINGS if point is as_run else point.eps
        terms = gradients.allowed(allowances.cancelled_terms, own)
        if (self.gaps <= strict + zero + terms).all():  # the others take ten times as many runs
            names = map(name_of, (allowances.zero_gradient, allowances.small_entry))
            return strict, 0, dict(zip(names, (zero, terms), strict=True))
        amplified = np.maximum(gradients.sensitivity, CONSTANTS * self._autodiff_loss / as_run.eps)
        if point is not as_run:
            usual = gradients.by_leaf(rms, scale)
            amplified = np.minimum(
                amplified / 4, usual / 2 + MOST_AMPLIFIED / eps * scale / CONSTANTS
            )
        kinds = allowances.saturation, allowances.zero_gradient, allowances.small_entry
        saturation, _, small = (gradients.allowed(name, point.eps) for name in kinds)
        # A rule may round a slope to 0 on purpose, once float32 could no longer show it.
        clamped = max(min(as_run.eps, SINGLE) / point.eps, 1)
        rooms = (
            np.where(self.claimed == 0, clamped * saturation, saturation),
            zero,
            np.maximum(small, terms),
        )
        excused = dict(zip(map(name_of, kinds), rooms, strict=True)) | {"rtol": gradients.accepted}
        excused[name_of(allowances.unseen_rounding)] = allowances.unseen_rounding(gradients, eps)
        return strict, 2 * CONSTANTS * eps * amplified, excused

    @property
    def _autodiff_loss(self) -> Vector | float:
        loss = self.gradients.autodiff_loss
        return 0 if loss is None else loss

    def _excuses_in(self, leaf: Leaf) -> Iterator[str]:
        """The allowances that let an entry pass as agreeing with autodiff."""
        beyond = ((self.gaps > self.strict) & ~self.disputed)[leaf.span]
        if beyond.any():
            rooms = np.array([room[leaf.span][beyond] for room in self.excused.values()])
            yield from (list(self.excused)[i] for i in np.unique(rooms.argmax(0)))

    def _findings(self, leaf: Leaf, thorough: bool) -> Iterator[Finding]:
        """Every test of a leaf, the cheapest first. The last sums up the others."""
        span = leaf.span
        if (broken := ~np.isfinite(self.gradients.hand[span])).any():
            yield from (self._not_finite(leaf, entry) for entry in self._picks(leaf, broken))
            return

        disputed = self.disputed[span]
        seen = np.fmax(self.rounding, np.where(self.disputed, 0, self.gaps))[span]
        unproven = np.zeros_like(disputed)
        if disputed.any() and self.wide.compiled.autodiff:
            unproven = disputed & (self.around.outside[span] | np.isinf(self.autodiff[span]))
            yield from map(self.examine, self._picks(leaf, unproven))
        elif disputed.any():
            unproven = disputed
        if disputed.any() and (disputed & self.around.jumps[span]).any():
            yield from self._joint_kinks(leaf)

        entries = leaf.entries[self.wide.sizes[span] > 0]
        # The first probe leaves zeros where they are.
        count = (1 if self.wide.x[entries].all() else 2) if thorough else PROBES
        for direction in islice(self._probes(entries), count):
            yield self._probe(direction)[0]
        coverage: Coverage = "entries"
        if thorough and unproven[entries - span.start].any():
            entries = entries[unproven[entries - span.start]]
            seen[entries - span.start] = np.inf
            coverage = yield from self._search(leaf, entries, seen)
        yield replace(self._summary(leaf, seen, thorough), coverage=coverage)

    def _weigh(self, direction: Direction) -> tuple[Finding, Measurement]:
        """Put one direction to the witnesses."""
        (gradients := self.gradients).tick()
        entries, values = direction
        claimed, single = direction.dot(self.claimed), len(entries) == 1
        tolerance = length(self.tolerance[entries] * values)
        if not single:  # errors add up like a random walk, apart from a common factor
            common = 2 * CONSTANTS * gradients.constants_eps + gradients.unseen_share
            tolerance += (common + gradients.rtol) * abs(claimed)
        agreed = not self.disputed[entries].any()
        enough = max(self.wide.eps**0.5, SECONDED * agreed)
        measured = measure(Line(self.wide, direction, self.claimed), tolerance, enough)
        numeric = Interval(float(measured.best.slope), measured.reach)
        autodiff = direction.dot(self.autodiff)
        heard = np.isfinite(autodiff) and (single or agreed)
        heard_as = Interval(autodiff if single else claimed, 0) if heard else None
        witnesses = Witnesses(Interval(claimed, tolerance), heard_as, numeric)
        dispute = Dispute(self.gradients, self.around, measured, witnesses)
        witnesses, excuses, reason = settle(dispute)
        verdict = decide(witnesses)

        miss, strict = abs(claimed - numeric.centre), length(self.strict[entries] * values)
        if verdict == "ok" and single and not excuses and miss > numeric.radius + strict:
            excuses = (max(self.excused, key=lambda name: self.excused[name][entries[0]]),)
        if verdict == "ok" and witnesses.autodiff and not witnesses.autodiff.meets(witnesses.rule):
            excuses += ("autodiff refuted",)
        # On a kink the rule is one of many right ones, and its distance from their mean no fault.
        kinked = bool(measured.best.kink or any("kink" in excuse for excuse in excuses))
        seen = strict + float(measured.best.bound) + (0 if kinked else miss)
        if kinked and measured.best.kink and verdict == "ok" and not excuses:
            excuses = ("kink",)
        if not self.claimed[entries].any() and dispute.is_terraced:  # jumps inflated the noise
            seen, excuses = strict, excuses or ("stairs",)
        if single and (agreed or self._beside_kink(int(entries[0]), measured)):
            seen = min(seen, max(self.rounding[entries[0]], np.nan_to_num(self.gaps[entries[0]])))
        room = (witnesses.differences or numeric.stretched_to(claimed)).radius + tolerance
        shown = Interval(numeric.centre, room)
        found = Finding(witnesses, int(entries[0]), claimed, shown, reason, excuses, seen)
        shown_miss = max(miss - (witnesses.differences or Interval(0, np.inf)).radius, 0)
        return replace(
            found, miss=shown_miss / length(values), on_kink=bool(measured.best.kink)
        ), measured

    def _beside_kink(self, entry: int, measured: Measurement) -> bool:
        """Whether a kink is so close that it passed for noise and widened the bound."""
        bound, claimed = measured.best.bound, self.claimed[entry]
        if np.isfinite(self.autodiff[entry]) or bound <= FINE * abs(claimed):
            return False
        reach = self.gradients.as_run.eps**0.5 * float(self.wide.sizes[entry])
        sides = [self.gradients.nearby(measured.line.position(t))[entry] for t in (reach, -reach)]
        steady, changed = sorted(np.abs(sides - claimed))
        return bool(steady <= FINE * abs(claimed) and changed > bound)

    def _not_finite(self, leaf: Leaf, entry: int) -> Finding:
        measured = measure(Line(self.wide, axis(entry), np.zeros_like(self.claimed)), 0, 0)
        best, slope = measured.best, self.autodiff[entry]
        if np.isnan(slope) and shows_finite_slope(best, self.gradients.hand[entry]):
            slope = best.slope
        defined = np.isfinite(self.gradients.as_run.y).all() or measured.excludes(0, 0)
        # An infinite input times a slope of 0 is NaN in any rule that follows the chain rule.
        defined &= bool(np.isfinite(self.wide.x).all() or np.isfinite(self.autodiff[entry]))
        numeric = Interval(float(best.slope), measured.reach)
        hand, has_slope = (
            float(self.gradients.hand[entry]),
            defined and abs(slope) <= float(float_info(leaf.dtype).max),
        )
        witnesses = Witnesses(Interval(hand, 0), None, Interval(slope, 0) if has_slope else None)
        return Finding(witnesses, entry, hand, numeric, "" if has_slope else NO_FINITE_SLOPE)

    def _joint_kinks(self, leaf: Leaf) -> Iterator[Finding]:
        """Subgradients that are valid one entry at a time must also be valid together."""
        jumping = leaf.entries[self.around.jumps[leaf.span]]

        def convicted(direction: Direction, witnesses: Witnesses, reason: str) -> Finding:
            entries = np.intersect1d(direction.entries, jumping)
            finding = self.examine(int(entries[np.abs(self.claimed[entries]).argmax()]))
            return replace(finding, witnesses=witnesses, reason=reason)

        yield replace(self.examine(int(jumping[0])), excuses=("kink",))
        for direction in self.around.ties(leaf):
            if (tied := self._weigh(direction)[0]).verdict == "wrong":
                yield convicted(
                    direction, tied.witnesses, _tie(self.around.share(direction.entries))
                )
        positive = self.gradients.weighted(np.abs(self.wide.cotangent))
        if escape := self.around.escape(leaf, positive):
            tolerance = length(self.tolerance[escape.entries] * escape.values)
            measured = measure(Line(positive.wide, escape, positive.claimed), tolerance, 0)
            rule, slope = (
                Interval(escape.dot(positive.claimed), tolerance),
                float(measured.best.slope),
            )
            witnesses = Witnesses(rule, None, Interval(slope, measured.reach))
            if measured.excludes(*rule):
                yield convicted(escape, witnesses, _NO_SUBGRADIENT)

    def _probes(self, entries: Vector) -> Iterator[Direction]:
        if len(entries):
            yield from probes(self.wide, entries, self.claimed, self.gradients.rng)

    def _probe(self, direction: Direction) -> tuple[Finding, float]:
        """Test a direction and, if it is off, find the entry. Also gives what was ruled out."""
        joint, measured = self._weigh(direction)
        if joint.verdict == "ok":
            return joint, joint.resolution + float(measured.best.kink)
        entry = worst_entry(measured.line, float(measured.best.step))
        finding, alone = self._weigh(axis(entry))
        finding = replace(finding, coverage="probes")
        seconded = not self.disputed[direction.entries].any()
        if (
            finding.verdict != "ok"
            or joint.verdict == "inconclusive"
            or "stairs" in finding.excuses
        ):
            return finding, np.inf
        if seconded and self.around.jumps[direction.entries].any():  # several kinks in a row
            return replace(finding, excuses=("kinks that meet",)), np.inf
        others = direction.entries != entry
        move = float(measured.best.step * np.abs(direction.values[~others][0]))
        if others.any() and not alone.best.kink and alone.is_outrun_by(move):
            return self._probe(Direction(*(a[others] for a in direction)))[0], np.inf
        reason = _JOINT.format(joint.hand, *joint.numeric)
        return replace(finding, witnesses=joint.witnesses, reason=reason), np.inf

    def _search(
        self, leaf: Leaf, entries: Vector, seen: Vector
    ) -> Generator[Finding, None, Coverage]:
        """Cover entries by finite differences alone, noting in `seen` how finely."""
        start, largest = leaf.span.start, np.abs(self.claimed[leaf.span]).max()
        coverage: Coverage = "entries"
        # An entry on a kink would blur a whole probe. A few stand for all, and the others have
        # been compared with their neighbours.
        yield from map(self.examine, self._picks(leaf, self.around.jumps[leaf.span]))
        seen[self.around.jumps[leaf.span]] = 0
        entries, blocks = entries[~self.around.jumps[entries]], 1
        while len(entries):
            if len(entries) <= min(max(PROBES * blocks, SINGLY), self.budget):
                for entry in entries:
                    yield (finding := self.examine(int(entry)))
                    seen[entry - start] = min(seen[entry - start], finding.resolution)
                break
            needed = seen[entries - start].max() > COARSEST * largest
            if blocks > 1 and (not largest or PROBES * blocks > self.budget / (1 if needed else 4)):
                break
            coverage = "probes"
            for block in np.array_split(entries, blocks):
                for direction in self._probes(block):
                    finding, reach = self._probe(direction)
                    yield finding
                    seen[block - start] = np.fmin(
                        seen[block - start], reach / np.abs(direction.values)
                    )
            aim = min(FINE, self.gradients.rtol or FINE) * largest
            entries, blocks = entries[seen[entries - start] > aim], blocks * SPLIT
        return coverage

    def _summary(self, leaf: Leaf, seen: Vector, thorough: bool) -> Finding:
        span, gradients = leaf.span, self.gradients
        gaps = np.nan_to_num(np.abs(gradients.hand - self.autodiff)[span], posinf=0)
        # Which entry rounds worst differs between machines, so then the largest one is shown.
        sizes = np.abs(self.claimed[span])
        is_rounding = gaps.max() <= slack(gradients.as_run.eps) * sizes.max()
        entry = span.start + int((sizes if is_rounding else gaps).argmax())
        resolution, level = float(seen.max()), gradients.level[span.start]
        # A gradient of about zero has no scale, so what went unseen must barely move the output.
        as_run, unseen = gradients.as_run, resolution * gradients.as_run.typical(leaf)
        if gradients.vanishing[entry]:
            is_fine = unseen <= max(FINE, gradients.accepted[entry] * as_run.typical(leaf))
        else:
            is_fine = resolution <= max(COARSEST, gradients.rtol) * level
        is_faint = self.wide is not as_run and unseen <= min(FINE, length(as_run.rounding))
        is_seconded = not self.disputed[span].any()
        if thorough and not (is_fine or is_faint or is_seconded):
            finding = self.examine(span.start + int(seen.argmax()))
            return replace(finding, witnesses=finding.witnesses.silenced(), reason=TOO_NOISY)
        return replace(self.examine(entry), resolution=resolution)

    def _picks(self, leaf: Leaf, among: Vector) -> list[int]:
        """A few of the marked entries: the worst outright, the worst in proportion, and any."""
        entries = leaf.entries[among]
        gaps = np.nan_to_num(self.gaps[entries])
        orders = (gaps, gaps / self.tolerance[entries], self.gradients.rng.random(len(entries)))
        worst = [entries[np.argsort(-order, kind="stable")[:PROBES]] for order in orders]
        return list(dict.fromkeys(np.transpose(worst).ravel().tolist()))[: self.budget]


def _tie(share: float) -> str:
    if round(share, 1) > 1:
        return (
            f"ties are paid more than once: tied entries get {share:.3g} times the gradient "
            "between them. Pay the first, or share it"
        )
    if round(share, 1) < 1:
        return f"tied entries get only {share:.3g} times the gradient between them"
    return _NO_SUBGRADIENT


_JOINT = (
    "no single entry shows it, but along one direction the rule gives the slope {:.6g} where "
    "differences give {:.6g} ± {:.1g}"
)
_NO_SUBGRADIENT = (
    "at a kink, each entry is a valid slope alone, but together they are no subgradient"
)
