"""A slope with an error bound, from difference quotients on a ladder of growing steps.

Small steps drown in rounding and large ones in curvature. Each run of three rungs is
extrapolated to step 0. Its bound is the noise over its step, plus its distance from the runs
beside it. The noise is what a smooth function would not leave behind on the lowest rungs. Going
up the ladder until a run contradicts a finer one, the tightest bound wins.

Everything here is NumPy over leading axes, with the rungs on the last.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from jaxnet.check.access.layout import Vector

SAFETY = 4.0
"""How many times the largest error that was seen a bound allows for."""

SHORT = 6
"""The rungs of a short ladder, which suffices for an ordinary, smooth function."""

FEATURE = 0.05
"""A step in the output beyond this share of its size is part of the function, not rounding."""


def ratio(eps: float) -> float:
    """The growth from rung to rung. Not a round number, or rounding errors would repeat."""
    return 3.13 if eps < 1e-10 else 2.07 if eps < 1e-5 else 1.47


def short_ladder(eps: float) -> Vector:
    """Steps, relative to the point's size, about the best one for an ordinary function."""
    return np.asarray(eps**0.25 * ratio(eps) ** np.arange(1.0 - SHORT, 1))


def full_ladder(eps: float, reach: float, shift: float = 0.0) -> Vector:
    """Steps, relative to the point's size, from the smallest that moves it up to `reach`."""
    rungs = max(SHORT, int(np.log(reach / eps) / np.log(ratio(eps))))
    return np.asarray(1.37 * eps * ratio(eps) ** (np.arange(rungs + 1) + shift))


def climb(change: Callable[[float], tuple[float, bool]], steps: Vector) -> tuple[Vector, Vector]:
    """The quotients to each side, and where the output stands still.

    `change(t)` gives Φ(x + t) − Φ(x), and whether no output moved.
    """
    quotients, still = np.full((2, len(steps)), np.nan), np.zeros((2, len(steps)), bool)
    for side, sign in enumerate((1, -1)):
        for rung, t in enumerate(sign * steps):
            total, is_still = change(t)
            if not np.isfinite(total):
                break  # the edge of the domain: go no further
            quotients[side, rung], still[side, rung] = total / t, is_still
    return quotients, still


@dataclass(frozen=True)
class Samples:
    """Φ on a ladder. The first axis of `quotients` and `still` is the side: right, then left.

    Attributes:
        steps: The steps.
        quotients: (Φ(x ± step) − Φ(x)) / ±step, or NaN outside the domain.
        still: Whether the output did not change at all.
        rounding: How far Φ moves when the outputs that depend on x are rounded once.
        size: Φ's size, if it were built from numbers no smaller than 1.
        eps: The function's precision.
    """

    steps: Vector
    quotients: Vector
    still: Vector
    rounding: Any
    size: Any
    eps: float

    def at(self, rungs: Any) -> "Samples":
        """Only some of the rungs."""
        parts = {name: getattr(self, name)[..., rungs] for name in ("steps", "quotients", "still")}
        return replace(self, **parts)


@dataclass(frozen=True)
class Estimate:
    """Any valid slope lies within `slope ± (bound + kink)`.

    Attributes:
        slope: The derivative, or the mean of the two one-sided ones.
        bound: Its error bound, infinite if nothing could be measured.
        kink: Half the gap between the one-sided derivatives, or 0 where they agree.
        rung: The rung that was chosen.
        step: Its step.
        noise: The error in one value of Φ.
        slopes: Every run's slope.
        spreads: Every run's distance from its neighbours and from being smooth.
    """

    slope: Any
    bound: Any
    kink: Any
    rung: Any
    step: Any
    noise: Any
    slopes: Vector
    spreads: Vector


def estimate(samples: Samples) -> Estimate:
    """The best slope that the samples support."""
    right, left = samples.quotients
    growth = float((samples.steps[..., 1] / samples.steps[..., 0]).flat[0])
    slopes = _extrapolate((right + left) / 2, growth, 2, 4)
    kinks = _extrapolate((right - left) / 2, growth, 1, 3)
    # On the edge of the domain, the side with room must do.
    edge = ~np.isfinite(slopes[..., :2]).all(-1, keepdims=True)
    room = np.isfinite(samples.quotients).sum(-1, keepdims=True)
    side = np.where(room[0] >= room[1], right, left)
    slopes = np.where(edge, _extrapolate(side, growth, 1, 2), slopes)
    kinks = np.where(edge, 0, kinks)

    drift = np.maximum(np.abs(np.diff(slopes)), np.abs(np.diff(kinks)))
    slopes, kinks, steps = (a[..., : drift.shape[-1]] for a in (slopes, kinks, samples.steps))
    noise = _noise(samples, drift * steps)
    drift = np.maximum(drift, np.concatenate([drift[..., :1], drift[..., :-1]], -1))
    # Half precision has so few rungs that they lie close, and extrapolation inflates what is seen.
    safety = SAFETY if samples.eps < 1e-5 else SAFETY / 2.5
    bounds = np.nan_to_num(safety * (noise[..., None] / steps + drift), nan=np.inf, posinf=np.inf)

    reach = bounds + np.abs(kinks)
    lowest = np.fmax.accumulate(slopes - reach, -1)
    highest = np.fmin.accumulate(slopes + reach, -1)
    rung = np.where((lowest <= highest) & (reach < np.inf), reach, np.inf).argmin(-1)

    def chosen(values: Vector) -> Any:
        values = np.broadcast_to(values, slopes.shape)
        return np.take_along_axis(values, rung[..., None], -1)[..., 0]

    bound, kink = chosen(bounds), np.nan_to_num(np.abs(chosen(kinks)))
    real = kink > bound
    return Estimate(
        slope=chosen(slopes),
        bound=np.where(real, bound, bound + kink),
        kink=np.where(real, kink, 0),
        rung=rung,
        step=chosen(steps),
        noise=noise,
        slopes=slopes,
        spreads=SAFETY * drift + np.abs(kinks),
    )


def _extrapolate(values: Vector, growth: float, *powers: int) -> Vector:
    """Richardson's rule: cancel the error terms in stepᵖ, for each power p."""
    for power in powers:
        values = values[..., :-1] - np.diff(values) / (growth**power - 1)
    return values


def _noise(samples: Samples, residuals: Vector) -> Vector:
    """The error in one value of Φ, given what is not smooth about each run of rungs."""
    runs = np.arange(residuals.shape[-1])
    lowest = runs < (4 if samples.eps < 1e-5 else 2)
    noise = np.maximum(samples.rounding / 2, _largest(residuals, lowest))

    # An output that stands still over the lowest rungs may be rounded somewhere inside, as
    # 1 − cos x is. If it moves on both sides higher up, the jump shows how coarsely.
    moved = ~samples.still & np.isfinite(samples.quotients)
    both = moved.any(-1).all(0)
    first = moved.argmax(-1).max(0)[..., None]
    jump = _largest(residuals, (runs >= first - 3) & (runs <= first))
    noise = np.where(both & (jump < FEATURE * samples.size), np.maximum(noise, jump), noise)

    # Otherwise allow for one rounding of a number near 1, unless it is seen to move by less.
    changes = np.where(moved, np.abs(samples.quotients) * samples.steps, np.inf)
    hidden = np.minimum(changes.min((0, -1)), samples.eps * samples.size)
    return np.asarray(np.where(samples.still[..., 0].any(0), np.maximum(noise, hidden), noise))


def _largest(values: Vector, among: Vector) -> Vector:
    return np.asarray(np.where(among & np.isfinite(values), values, 0).max(-1))
