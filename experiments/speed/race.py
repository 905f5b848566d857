"""Timing that a noisy machine cannot tilt: contenders take turns, and rounds are compared."""

import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

PAUSE = 0.15
"""Seconds for the last contender's threads to stop spinning."""


class Contender(NamedTuple):
    """`run` does `units` of work, and returns only when it is finished.

    Unless it is `warm` already, it is run once before it is timed.
    """

    run: Callable[[], Any]
    units: float
    warm: bool = False


def race(contenders: dict[str, Contender], rounds: int) -> dict[str, np.ndarray]:
    """Each contender's units a second in each round."""
    for contender in contenders.values():
        if not contender.warm:
            contender.run()
    speeds = {name: np.zeros(rounds) for name in contenders}
    for turn in range(rounds):
        for name, (run, units, _) in contenders.items():
            time.sleep(PAUSE)
            began = time.perf_counter()
            run()
            speeds[name][turn] = units / (time.perf_counter() - began)
    return speeds


def spread(ratios: np.ndarray) -> str:
    """The median, with the least and the greatest."""
    return f"{np.median(ratios):.2f} ({ratios.min():.2f}–{ratios.max():.2f})"
