"""Reasons for which a witness may contradict a right formula, along one line.

Each excuse looks for its own evidence. If it finds it, it widens or silences one witness, and the
decision table is asked again. A row names the excuses that its verdict rests on.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from jaxnet.check.access.compiled import DOUBLE, SINGLE
from jaxnet.check.access.layout import Vector, length
from jaxnet.check.programs import jaxprs
from jaxnet.check.slopes import ladder
from jaxnet.check.slopes.measure import FINEST_STAIRS, HIDDEN_ROUNDING, Measurement
from jaxnet.check.verdicts import solvers
from jaxnet.check.verdicts.finding import TWO_SLOPES
from jaxnet.check.verdicts.gradients import Gradients
from jaxnet.check.verdicts.kinks import Neighbourhood
from jaxnet.check.verdicts.rooms import slack
from jaxnet.check.verdicts.table import Interval, Verdict, Witnesses, decide
from jaxnet.core.trees import float_info

ABOVE_ROUNDING = 16
"""A kink in one output is real if it is this many times that output's rounding."""


@dataclass(frozen=True)
class Dispute:
    """What the witnesses say along one line, and the evidence behind it."""

    gradients: Gradients
    around: Neighbourhood
    measured: Measurement
    witnesses: Witnesses

    @property
    def claimed(self) -> float:
        return self.witnesses.rule.centre

    @property
    def miss(self) -> float:
        return float(abs(self.claimed - self.measured.best.slope))

    @property
    def room(self) -> float:
        """How far apart the claimed and the measured slope may be, kinks aside."""
        return float(self.measured.best.bound) + self.witnesses.rule.radius

    def accept(self, holds: bool) -> Witnesses | None:
        """The witnesses with the differences stretched to the claim, if the excuse holds."""
        stretched = Interval(float(self.measured.best.slope), 0).stretched_to(self.claimed)
        return replace(self.witnesses, differences=stretched) if holds else None

    def silence(self, holds: bool) -> Witnesses | None:
        """The witnesses without the differences, if the excuse holds."""
        return replace(self.witnesses, differences=None) if holds else None

    @cached_property
    def is_terraced(self) -> bool:
        """Whether the outputs move only by leaps that are no rounding."""
        return self.gradients.sites[0].is_whole or self.measured.is_terraced

    @cached_property
    def rivals(self) -> Vector:
        """The rungs at which two runs in a row clearly measure the claim, not the chosen slope."""
        samples, best = self.measured.samples, self.measured.best
        runs, steps = np.arange(len(best.slopes)), samples.steps[: len(best.slopes)]
        noise = np.where(runs < best.rung, HIDDEN_ROUNDING, ladder.SAFETY) * samples.rounding
        reach = best.spreads + noise / steps + self.witnesses.rule.radius
        rival = (np.abs(best.slopes - self.claimed) <= reach) & (reach < self.miss / 2)
        return np.flatnonzero(rival[:-1] & rival[1:])


def kink(dispute: Dispute) -> Witnesses | None:
    """Any subgradient is as good as autodiff's, and each output may have its own."""
    line, step = dispute.measured.line, float(dispute.measured.best.step)
    near, far = ((line.change(t)[0] + line.change(-t)[0]) / (2 * t) for t in (step, 2 * step))
    kinks = np.abs(2 * near - far)  # curvature grows with the step, and a kink does not
    weighted = kinks * np.abs(line.point.cotangent)
    real = (kinks > np.abs(far - near)) & (weighted > ABOVE_ROUNDING * line.point.rounding / step)
    holds = real.any() and dispute.miss <= dispute.room + weighted[real].sum()
    return _without_autodiff(dispute.accept(holds))


def kinks_that_meet(dispute: Dispute) -> Witnesses | None:
    """The claim blends the slopes of neighbouring points, as for the middle of three ties."""
    slopes = (dispute.claimed, float(dispute.measured.best.slope))
    holds = dispute.around.blends(dispute.measured.line.direction, slopes, dispute.room)
    return _without_autodiff(dispute.accept(holds))


def still_outputs(dispute: Dispute) -> Witnesses | None:
    """The miss is slope that belongs to outputs too coarse to show it.

    A softmax output that has rounded to 1 stands still, while its tiny neighbours move.
    """
    line, step = dispute.measured.line, float(dispute.measured.best.step)
    moved, formula = line.moved(step * np.array([1.0, 4.0])), dispute.gradients.formula
    if dispute.miss > length(line.point.rounding[~moved]) / step:
        return None
    visible = formula.gradient(formula.compiled.rule, cotangent=line.point.cotangent * moved)
    off = dispute.measured.excludes(line.direction.dot(visible), dispute.witnesses.rule.radius)
    return dispute.accept(not off)


def faint_slope(dispute: Dispute) -> Witnesses | None:
    """The miss is no more than the rounding of large terms that cancel, as the output shows them.

    With autodiff against it, that must be float64's, far below what the user's dtype holds.
    """
    samples, autodiff = dispute.measured.samples, dispute.witnesses.autodiff
    height = samples.rounding / samples.eps / dispute.measured.line.unit
    if autodiff and autodiff.meets(dispute.witnesses.rule):
        return dispute.accept(dispute.miss <= slack(samples.eps) * height)
    has_spare_digits = samples.eps == DOUBLE < dispute.gradients.as_run.eps
    miss = max(dispute.miss, abs(dispute.claimed - autodiff.centre) if autodiff else 0)
    return _without_autodiff(
        dispute.accept(has_spare_digits and miss <= HIDDEN_ROUNDING * DOUBLE * height)
    )


def ripple(dispute: Dispute) -> Witnesses | None:
    """The function is far from smooth even over the smallest step, so quotients say nothing."""
    samples = dispute.measured.samples
    change = np.fmax.reduce(np.abs(samples.quotients[:, 0])) * samples.steps[0]
    size = samples.rounding / samples.eps + change  # an output of 0 has no rounding to go by
    autodiff = dispute.witnesses.autodiff
    seconded = autodiff is not None and autodiff.meets(dispute.witnesses.rule)
    least = samples.eps**0.5 * size if seconded else ladder.FEATURE * max(size, samples.size)
    rough = dispute.measured.best.noise > least and not samples.still[:, 0].all()
    return dispute.silence(bool(rough))


def rounding_inside(dispute: Dispute) -> Witnesses | None:
    """Wider steps measure the claim, and the finer ones only saw a tread of hidden rounding."""
    samples, best, rivals = dispute.measured.samples, dispute.measured.best, dispute.rivals
    if not len(rivals) or rivals[0] < best.rung:
        return None
    between = slice(int(best.rung), rivals[0] + 1)
    leap = (best.spreads[between] * samples.steps[between]).max() / ladder.SAFETY
    share = leap * samples.eps / samples.rounding
    if share <= max(samples.eps**0.5, ladder.SAFETY * SINGLE):
        return _without_autodiff(dispute.accept(True))
    return dispute.silence(share <= ladder.FEATURE)


def stairs(dispute: Dispute) -> Witnesses | None:
    """Fine steps measure the claim on a tread, while wider ones climb a staircase.

    If the program rounds on purpose, the tread's slope is the true one. Otherwise the stairs may
    be a search that has not ended, and autodiff, which sees only the tread, is no evidence.
    """
    measured = dispute.measured
    is_still = measured.samples.still[:, 0].all() or dispute.gradients.sites[0].is_whole
    if dispute.claimed == 0 and is_still and dispute.is_terraced:
        return dispute.accept(True)
    finer = dispute.rivals[dispute.rivals < measured.best.rung]
    if not len(finer):
        return None
    if _rounds_on_purpose(dispute):
        return dispute.silence(True)
    tread = measured.samples.steps[finer[-1] + ladder.SHORT - 2]  # the widest step of those runs
    tread = max([tread, *map(abs, measured.first_moves)])  # the point may lie near one edge
    return _without_autodiff(dispute.silence(tread > FINEST_STAIRS * measured.line.unit))


EXCUSES: tuple[Callable[[Dispute], Witnesses | None], ...] = (
    kink,
    kinks_that_meet,
    still_outputs,
    faint_slope,
    ripple,
    rounding_inside,
    stairs,
)


def infinite_slope(dispute: Dispute) -> bool:
    """Autodiff says so, and differences have no bound."""
    entries, measured = dispute.measured.line.direction.entries, dispute.measured
    is_infinite = len(entries) == 1 and np.isinf(dispute.gradients.autodiff[entries[0]])
    return bool(is_infinite and max(measured.reach, dispute.miss) > abs(measured.best.slope))


def zeros_through_stairs(dispute: Dispute) -> bool:
    """They are no evidence, even if the leaps are wide enough to allow them."""
    measured = dispute.measured
    is_blind = dispute.claimed == 0 and measured.is_on_stairs
    return is_blind and not (dispute.is_terraced or _rounds_on_purpose(dispute))


def zeros_on_unseen_stairs(dispute: Dispute) -> bool:
    """Without a trace, stairs that are meant cannot be told from a rounding inside."""
    measured, compiled = dispute.measured, dispute.gradients.wide.compiled
    is_unseen = not (compiled.function.jaxpr or compiled.autodiff)
    is_wide = min(map(abs, measured.first_moves), default=0) > FINEST_STAIRS * measured.line.unit
    return is_unseen and is_wide and zeros_through_stairs(dispute)


def underflow(dispute: Dispute) -> bool:
    """The claim and the truth are both 0 for the user, even under loss scaling."""
    entries, values = dispute.measured.line.direction
    dtype = dispute.gradients.as_run.compiled.inputs.leaf_at(entries[0]).dtype
    least = min(float(float_info(dtype).tiny), float(np.finfo(np.float32).tiny))
    return bool(
        max(abs(dispute.claimed), abs(dispute.measured.best.slope)) < least * length(values)
    )


def sampler(dispute: Dispute) -> bool:
    """Differences cannot convict a sampler's rule that autodiff does not accuse."""
    rule, autodiff = dispute.witnesses.rule, dispute.witnesses.autodiff
    is_accused = autodiff and not autodiff.meets(Interval(rule.centre, dispute.room))
    return not is_accused and solvers.samples(dispute.gradients.wide.compiled.function)


DOUBTS: tuple[tuple[Callable[[Dispute], bool], tuple[Verdict, ...], str], ...] = (
    (
        infinite_slope,
        ("ok", "wrong", "inconclusive"),
        "the slope is infinite here, so no rule is right. Check inside the domain",
    ),
    (zeros_through_stairs, ("ok",), TWO_SLOPES),
    (zeros_on_unseen_stairs, ("wrong",), TWO_SLOPES),
    (
        underflow,
        ("wrong",),
        "the formula is off only where the slope underflows in this dtype, as a clamp would be. "
        "Check at a less extreme point, or in float64",
    ),
    (
        sampler,
        ("wrong",),
        "the function draws samples by rejection. Their gradient is an implicit "
        "reparameterisation, right on average, and not the slope at a fixed key that differences "
        "measure. Check the rest with the samples held fixed",
    ),
)
"""Evidence that no witness can be heard, the verdicts that it would overturn, and why."""


def settle(dispute: Dispute) -> tuple[Witnesses, tuple[str, ...], str]:
    """The witnesses for the table, the excuse that they rest on, and why they are silent if so."""
    witnesses = dispute.witnesses
    names: tuple[str, ...] = ()
    for excuse in EXCUSES:
        if decide(witnesses) == "ok":
            break
        if (heard := excuse(dispute)) and decide(heard) not in ("wrong", decide(witnesses)):
            witnesses, names = heard, (name_of(excuse),)
    for doubt, verdicts, reason in DOUBTS:
        if decide(witnesses) in verdicts and doubt(dispute):
            return witnesses.silenced(), ("stairs",) * (doubt is zeros_through_stairs), reason
    return witnesses, names, TWO_SLOPES * (decide(witnesses) == "inconclusive")


def name_of(excuse: Callable[..., object]) -> str:
    """An excuse as a report spells it."""
    return excuse.__name__.replace("_", " ")


def _without_autodiff(witnesses: Witnesses | None) -> Witnesses | None:
    return witnesses and replace(witnesses, autodiff=None)


def _rounds_on_purpose(dispute: Dispute) -> bool:
    jaxpr = dispute.gradients.wide.compiled.function.jaxpr
    return jaxpr is not None and jaxprs.rounds_to_integers(jaxpr)
