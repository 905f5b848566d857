"""A claimed slope on trial: it is wrong only when every innocent explanation has failed."""

from dataclasses import dataclass, replace

import numpy as np

from jaxnet.check.access.point import Site
from jaxnet.check.reports.report import Verdict
from jaxnet.check.slopes import ladder
from jaxnet.check.slopes.differences import Direction, Line, length
from jaxnet.check.verdicts.claims import Claim
from jaxnet.check.verdicts.kinks import Neighbourhood

COSTLY = 2**18
"""With more inputs and outputs than this, a plain fault is spared the full ladders."""


@dataclass(frozen=True)
class Trial:
    """What finite differences say of the claim along one direction.

    Attributes:
        verdict: `inconclusive` means that fine and coarse steps disagree, and one side agrees
            with the claim.
        claimed: The rule's slope.
        slope: The measured slope.
        bound: How far apart the two may be, leaving a kink aside.
        kink: Half the gap between the one-sided slopes.
        samples: The ladder.
        step: The step that was chosen.
    """

    verdict: Verdict
    claimed: float
    slope: float
    bound: float
    kink: float
    samples: ladder.Samples
    step: float

    def excludes(self, slope: float) -> bool:
        """Whether `slope` lies outside what was measured."""
        return abs(slope - self.slope) > self.bound + self.kink

    @property
    def is_rough(self) -> bool:
        """Whether the function is far from smooth even over the smallest step that moves x."""
        samples = self.samples
        change = np.fmax.reduce(np.abs(samples.quotients[:, 0])) * samples.steps[0]
        size = samples.rounding / samples.eps + change  # an output of 0 has no rounding to go by
        moving = not samples.still[:, 0].all()
        return bool(moving and ladder.estimate(samples).noise > samples.eps**0.5 * size)

    @property
    def is_terraced(self) -> bool:
        """Whether the output stands still and then leaps, by far more than rounding would."""
        samples = self.samples
        leaps = np.abs(samples.quotients * samples.steps)[~samples.still]
        leaps = leaps[np.isfinite(leaps)]
        flat = samples.still[:, 0].all() and len(leaps)
        return bool(flat and leaps.min() > ladder.FEATURE * samples.size)

    @property
    def faintest(self) -> float:
        """The slope that moves the output by a few roundings before the function bends away."""
        samples = self.samples
        room = abs(self.slope) + abs(self.claimed) + 8 * samples.rounding / samples.steps
        bent = (np.abs(samples.quotients - self.slope) > room).any(0)
        return float(8 * samples.rounding / samples.steps[bent.argmax() if bent.any() else -1])

    @property
    def steepest(self) -> float:
        """The steepest slope within reach, beside which a saturated one is negligible."""
        samples = self.samples
        noise = ladder.SAFETY * ladder.estimate(samples).noise / samples.steps
        return float(np.fmax.reduce(np.abs(samples.quotients) - noise, None, initial=0))


def try_claim(
    site: Site, claim: Claim, direction: Direction, around: Neighbourhood | None
) -> Trial:
    """Measure the slope along `direction`, and judge the claim by it."""
    line = Line(site, direction, claim.values)
    claimed, tolerance = direction.dot(claim.values), claim.tolerance_along(direction)

    def trial(verdict: Verdict, samples: ladder.Samples, bound: float = 0) -> Trial:
        best = ladder.estimate(samples)
        bound = max(bound, float(best.bound) + tolerance)
        slope, kink, step = float(best.slope), float(best.kink), float(best.step)
        return Trial(verdict, claimed, slope, bound, kink, samples, step)

    quick = trial("ok", line.short_ladder())
    enough = max(site.machine.eps**0.5, 1e-5 if claim.seconded else 0)  # autodiff did the rest
    sharp = enough * length(claim.values[direction.entries] * direction.values)
    if quick.bound + quick.kink <= sharp + tolerance and not quick.excludes(claimed):
        return quick
    costly = len(site.x) + len(site.y) > COSTLY
    if costly and _plainly_wrong(line, claim, quick):
        return replace(quick, verdict="wrong")
    # Chance alone will not put the claim outside on two ladders.
    for shift in (0,) if costly and quick.excludes(claimed) else (0, 0.41):
        found = trial("ok", line.full_ladder(shift))
        if not found.excludes(claimed):
            return found

    samples, miss = found.samples, abs(claimed - found.slope)
    if miss <= found.bound + _kink_by_output(line, found.step):
        return Trial("ok", claimed, found.slope, found.bound, miss, samples, found.step)
    if around and around.blends(direction, found.slope, found.bound):
        return Trial("ok", claimed, found.slope, found.bound, miss, samples, found.step)
    if _hidden_in_still_outputs(line, claim, found):
        return trial("ok", samples, bound=miss)
    if (verdict := _on_average(line, claim, found)) != "wrong":
        return trial(verdict, samples, bound=miss)
    roughness = _roughness_of_rival(found, tolerance)
    if roughness <= site.machine.eps**0.5:  # that is rounding inside the function
        return trial("ok", samples, bound=miss)
    return trial("inconclusive" if roughness <= ladder.FEATURE else "wrong", samples)


def _plainly_wrong(line: Line, claim: Claim, quick: Trial) -> bool:
    """Whether the function is smooth, and the rule steady, across a step that refutes it."""
    miss, rounded = abs(quick.claimed - quick.slope), claim.site.machine.inputs.rounded
    if quick.kink or quick.samples.still.any() or not miss > 10 * quick.bound:
        return False
    steady = all(
        abs(line.direction.dot(claim.at(rounded(line.point(t)))) - quick.claimed) < miss / 4
        for t in quick.samples.steps[0] * np.array([-0.83, -0.19, 0.37, 0.71])
    )
    return steady and not _hidden_in_still_outputs(line, claim, quick)


def _kink_by_output(line: Line, step: float) -> float:
    """The room at a kink when each output may follow its own convention, so that none cancel."""
    near, far = ((line.change(t)[0] + line.change(-t)[0]) / (2 * t) for t in (step, 2 * step))
    kinks = np.abs(2 * near - far)  # curvature grows with the step, and a kink does not
    weighted = kinks * np.abs(line.site.cotangent)
    real = (kinks > np.abs(far - near)) & (weighted > 16 * line.site.rounding / step)
    return float(weighted[real].sum())


def _hidden_in_still_outputs(line: Line, claim: Claim, found: Trial) -> bool:
    """Whether the miss is slope that the rule credits to outputs too coarse to show it.

    A softmax output that has rounded to 1 stands still, while its tiny neighbours move.
    """
    moved = line.moved(found.step * np.array([1.0, 4.0]))
    if abs(found.claimed - found.slope) > length(line.site.rounding[~moved]) / found.step:
        return False
    visible = claim.site.gradient(claim.rule, cotangent=line.site.cotangent * moved)
    return not found.excludes(line.direction.dot(visible))


def _on_average(line: Line, claim: Claim, found: Trial) -> Verdict:
    """Whether the rule itself changes within the step, in just the way that was measured.

    A difference quotient is the mean of the derivative over the step. If the rule has that
    mean, then a kink lies too close to resolve, and the fault is the quotient's. A ripple that is
    faster than the samples has any mean, and proves nothing.
    """
    count, step = 32, found.step
    inner = step / count * np.array([-1 / 8, 1 / 8, -1 / 512, 1 / 512])
    offsets = np.concatenate([step * np.linspace(-1, 1, 2 * count + 1)[1::2], inner])
    rounded = claim.site.machine.inputs.rounded
    slopes, moved = np.zeros(len(offsets)), np.zeros(len(offsets), bool)
    for i, t in enumerate(offsets):
        x = rounded(line.point(t))
        slopes[i], moved[i] = line.direction.dot(claim.at(x)), (x != claim.site.x).any()
    if not moved.any():
        return "wrong"
    tolerance = claim.tolerance_along(line.direction)
    bends = np.abs(np.diff(slopes[:count], 2))
    room = tolerance + np.median(bends)  # a few samples miss the peaks of a fast ripple
    among = slopes[moved].min() - room <= found.claimed <= slopes[moved].max() + room
    noise = ladder.SAFETY * float(ladder.estimate(found.samples).noise) / step
    error = bends.sum() / count
    miss = abs(slopes[:count].mean() - line.central(step))
    if not (among and miss <= noise + error + tolerance):
        return "wrong"
    ripples = np.median(bends) > tolerance + np.abs(slopes).max() / 4
    return "inconclusive" if ripples else "ok"


def _roughness_of_rival(found: Trial, tolerance: float) -> float:
    """Look for steps of another size that clearly measure the claim and not the chosen slope.

    Returns how rough the function is between the two sizes, relative to its own size, or
    infinity if there are none.
    """
    samples, best = found.samples, ladder.estimate(found.samples)
    runs, steps = np.arange(len(best.slopes)), samples.steps[: len(best.slopes)]
    finer = runs < best.rung
    reach = (
        best.spreads + np.where(finer, 1000, ladder.SAFETY) * samples.rounding / steps + tolerance
    )
    miss = abs(found.claimed - found.slope)
    rival = (np.abs(best.slopes - found.claimed) <= reach) & (reach < miss / 2)
    rival[:-1] &= rival[1:]  # twice in a row
    rival[-1] = False
    if (rival & finer).any():
        return ladder.FEATURE
    if not rival.any():
        return np.inf
    between = (runs >= best.rung) & (runs <= rival.argmax())
    return float(
        (best.spreads * steps)[between].max() / ladder.SAFETY * samples.eps / samples.rounding
    )
