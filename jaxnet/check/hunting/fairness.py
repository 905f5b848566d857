"""Whether a miss at a point that a search made up is the rule's fault, or only the dtype's.

A user answers for the point that they pass. A search goes to extremes on its own, and among
hundreds of points it would always find one at which a sound rule has lost its digits.
"""

import math
from dataclasses import dataclass
from functools import cached_property

import jax
import numpy as np

from jaxnet.check.access.adapters import NUMPY, Adapter, Array
from jaxnet.check.access.compiled import SINGLE, Task
from jaxnet.check.access.site import Site, site_as_run
from jaxnet.check.access.sizes import distance, size, times
from jaxnet.check.access.widest import widest
from jaxnet.check.reports.row import Row
from jaxnet.check.slopes import precision
from jaxnet.check.verdicts.rooms import AUTODIFF_MARGIN, slack

UNSTABLE = 0.01
"""If one rounding of x moves the outputs by this share, the dtype cannot hold the problem."""

LOST = 0.02
"""Without autodiff to compare, a right formula may lose this share at an extreme point."""

OFF_ZERO = 1e-12
"""A zero is moved by this share of a rounding, which is finer than any epsilon that guards it."""


@dataclass(frozen=True, eq=False)
class Ordinary:
    """The sizes and the precision that a task has at the user's example."""

    task: Task

    @cached_property
    def site(self) -> Site:
        return site_as_run(*self.task)

    @cached_property
    def eps(self) -> float:
        """Zeros and saturation can hide how coarsely a function rounds, so it is measured here."""
        site = self.site
        return site.eps if site.compiled.function.jaxpr else precision.measured(site)

    def is_at_fault(self, task: Task, rows: list[Row]) -> bool:
        """Whether the dtype fails to explain any of a task's wrong rows."""
        site = site_as_run(*task)
        return any(self._matters(row, task, site) for row in rows) and self._is_stable(site)

    def _is_stable(self, site: Site) -> bool:
        if self.eps > SINGLE:
            return True
        nudges = zip(site.x, site.nudge(np.random.default_rng(0)), strict=True)
        x = site.moved([site.on.compute(_gently, *pair) for pair in nudges], site.eps)
        height = max(site.height.peak, self.site.height.peak)
        return distance(site.on, site.output(x), site.y).peak <= UNSTABLE * height

    def _matters(self, row: Row, task: Task, site: Site) -> bool:
        """Where there is autodiff, the check has already seen what the dtype costs."""
        miss = abs(row.hand - row.numeric)
        if row.index is None:
            return True
        if self.eps > SINGLE and row.error <= slack(self.eps):
            return False
        if math.isfinite(row.autodiff) or not math.isfinite(miss):
            return True
        # Half precision holds no extreme values, though a long sum must not be kept in it.
        is_at_other_values = _shapes(site) == _shapes(self.site)
        if self.eps > SINGLE and row.formula == "ok" and is_at_other_values:
            return False
        if row.use:
            return True
        number = [leaf.path for leaf in site.compiled.inputs.leaves].index(row.path)
        entry = abs(NUMPY.take(jax.tree.leaves(task.floats)[number])[row.index].item())
        # How far the outputs would be off, if the entry moved by its size or an ordinary one.
        effect = miss * max(entry, max(self.site.typical))
        if miss <= AUTODIFF_MARGIN * _wobble(site, number, row.index):
            return False
        if row.formula == "ok":
            if row.error <= LOST:
                return False
            wide = widest(site, task.floats, with_rule=False)
            if effect <= AUTODIFF_MARGIN * distance(site.on, site.y, wide.y).peak:
                return False
        is_faint = effect <= slack(self.eps) * max(site.height.peak, self.site.height.peak)
        return not (is_faint and miss <= slack(self.eps) * self._slope)

    @cached_property
    def _slope(self) -> float:
        """The largest entry of a gradient at the example."""
        site = self.site
        signs = site.on.signs(site.y, np.random.default_rng(0))
        return size(site.on, site.gradient(site.compiled.rule, signs)).peak


def _wobble(site: Site, leaf: int, index: tuple[int, ...]) -> float:
    """How much one entry of the rule's gradient changes when x is rounded in other ways."""
    on, rule = site.on, site.compiled.rule
    dy = on.signs(site.y, np.random.default_rng(0))
    points = (times(on, site.x, 1 + k * site.eps) for k in (-2, -1, 1, 2))
    values = [NUMPY.take(site.gradient(rule, dy, x)[leaf])[index] for x in points]
    return float(np.nan_to_num(np.ptp(np.array(values, float), axis=0)).max())


def _shapes(site: Site) -> list[tuple[int, ...]]:
    return [leaf.shape for leaf in site.compiled.inputs.leaves]


def _gently(on: Adapter, x: Array, nudge: Array) -> Array:
    return on.xp.where(x == 0, OFF_ZERO * nudge, nudge)
