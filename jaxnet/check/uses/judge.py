"""Put a rule that is right in a plain call to every other use. No differences are needed."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from itertools import chain
from typing import Any

import numpy as np

from jaxnet.check.access.adapters import NUMPY, TORCH, Adapter, Array, Arrays, adapter_of, are_equal
from jaxnet.check.access.layout import Leaf
from jaxnet.check.access.sessions import Habit
from jaxnet.check.access.site import Site
from jaxnet.check.access.sizes import Size, count_of, difference, entry_of, ratio, size, times
from jaxnet.check.attempts import Refusal, scope, skip
from jaxnet.check.programs import jaxprs
from jaxnet.check.reports.errors import errors_of
from jaxnet.check.reports.row import Row
from jaxnet.check.uses.table import USES, Use
from jaxnet.check.uses.trial import Changed, Seen, Trial
from jaxnet.check.verdicts.rooms import slack, underflow
from jaxnet.check.verdicts.table import decide, held_to

SCALINGS, NUDGES = (-1, 0, 1, 2), 2
"""By how many roundings all of x is scaled, and how often each entry is moved by one."""

MARGIN = 4
"""An entry may be off by this many times the most that it was seen to change by then."""


def with_uses(
    rows: list[Row], site: Site, first: tuple[Arrays, Arrays], rtol: float, goes_on: bool
) -> list[Row]:
    """The rows of the site's leaves, of which some may be wrong now, and any for other arrays.

    Once a leaf is wrong in a plain call, few uses are tried, unless the check `goes_on` from there.
    """
    caller, leaves = site.compiled.subject.caller, site.compiled.inputs.leaves
    sized = dict(zip((leaf for leaf in leaves if leaf.size), rows, strict=True))
    if not (caller and (habits := _habits(site, caller.habits))):
        return rows
    judge, others = _Judge(Trial(site, caller, habits, *first), sized, rtol), list[Row]()
    is_worth_all = goes_on or not any(row.verdict == "wrong" for row in rows)
    for use in (use for use in USES if is_worth_all or use.is_always):
        is_wanted = use.needs in habits and use.name not in scope().skipped_uses
        if is_wanted and judge.leaves_for(use):
            others += judge.put_to(use)
    return [*judge.rows.values(), *others]


def _habits(site: Site, possible: Habit) -> Habit:
    """A trace shows whether there is any state, and whether a rule can tell what is wanted."""
    compiled = site.compiled
    kinds = {adapter_of(leaf.like) for leaf in compiled.inputs.leaves}
    programs = [compiled.function.jaxpr, compiled.rule and compiled.rule.jaxpr]
    if not all(programs):
        memory = Habit.MEMORY if kinds <= {NUMPY, TORCH} else Habit(0)
        tensors = Habit.TENSORS | Habit.AUTOGRAD | Habit.SEARCHED if kinds == {TORCH} else Habit(0)
        return possible & (Habit.STATE | Habit.SAVING | Habit.SUBSETS | memory | tensors)
    habits = Habit.SUBSETS if jaxprs.sees_zeros(programs[0]) else Habit(0)
    if any(map(jaxprs.has_state, programs)):
        habits |= Habit.STATE | Habit.SAVING
    return possible & habits


@dataclass(frozen=True, eq=False)
class _Judge:
    trial: Trial
    rows: dict[Leaf, Row]
    rtol: float

    def leaves_for(self, use: Use) -> list[Leaf]:
        """Those whose rule gives numbers, and is not known to be wrong."""
        rows = ((a, row) for a, row in self.rows.items() if math.isfinite(row.hand) and not row.use)
        return [leaf for leaf, row in rows if row.verdict != "wrong" or use.is_always]

    def put_to(self, use: Use) -> Iterator[Row]:
        """Blame the leaves that fail a use, and give a row for anything else that does."""
        rule, accept = (
            next(iter(self.rows.values())).rule,
            f"To accept it, check with skip=[{use.name!r}]",
        )
        try:
            for seen in use.program(self.trial):
                if isinstance(seen, Changed):
                    hint = f"{seen.words}. {use.advice}. {accept}"
                    yield Row("wrong", rule, leaf=seen.name, hint=hint, use=use.name)
                    continue
                hint = f"the rule gives another gradient {seen.how}. {use.advice}"
                for leaf in self.leaves_for(use):
                    if leaf.number not in seen.ignored and (row := self._fault(leaf, seen)):
                        self.rows[leaf] = replace(row, hint=f"{hint}. {accept}", use=use.name)
        except Refusal as refusal:
            if use.may_raise or (use.needs == Habit.SUBSETS and self.trial.caller.is_guarded):
                skip(f"the use {use.name}", refusal)
            else:
                hint = f"the rule raised in the use {use.name}: {refusal}. {accept}"
                yield Row("inconclusive", rule, hint=hint, use=use.name)

    def _fault(self, leaf: Leaf, seen: Seen) -> Row | None:
        """The leaf's row if the use gave it another gradient than rounding explains."""
        number, on, row = leaf.number, self.trial.site.on, self.rows[leaf]
        pair = seen.gradients[number], (seen.expected or self.trial.plain)[number]
        if are_equal(*pair):
            return None
        got, expected = (leaf.real(on, array, dual=True) for array in pair)
        gaps = on.compute(_gaps, got, expected, underflow(leaf.dtype, 1))
        level = Size(*map(max, size(on, [expected]), size(on, [self._plain[number]])))
        share = max(
            slack(self.trial.site.eps) / 2, self.rtol, 2 * row.error if row.verdict == "ok" else 0
        )
        off = size(on, [gaps]) if count_of(on, "isinf", [gaps]) == 0 else Size(math.inf, math.inf)
        error = max(map(ratio, off, level))
        if error <= share:
            return None
        calm, drift = self._drifts[number]
        noise, rest = size(on, [calm]), on.compute(_beyond, gaps, drift)
        room = max(share * level.peak, 2 * noise.peak), max(share * level.length, noise.length / 2)
        load = max(map(ratio, size(on, [rest]), room)) if off.peak < math.inf else math.inf
        if decide(held_to(1, load)) == "ok":
            return None
        (place,) = on.numbers(_worst, rest)
        wrong = on.compute(_exceeds, rest, share * level.peak)
        return replace(
            row,
            verdict="wrong",
            as_run="wrong",
            index=leaf.index(leaf.span.start + place),
            hand=entry_of(on, got, place),
            autodiff=math.nan,
            numeric=entry_of(on, expected, place),
            bound=share * level.peak + MARGIN * entry_of(on, drift, place),
            scale=level.peak,
            resolution=math.nan,
            coverage="entries",
            cosine=math.nan,
            norm_ratio=math.nan,
            error=error,
            excuses=(),
            errors=errors_of(self.trial.site, leaf, got, expected, wrong, place),
        )

    @cached_property
    def _plain(self) -> Arrays:
        site = self.trial.site
        return site.compiled.inputs.reals(site.on, self.trial.plain, dual=True)

    @cached_property
    def _drifts(self) -> list[tuple[Array, Array]]:
        """How far each entry changes when x and the cotangent are rounded in other ways.

        First while zeros and ties stay as they are, and then also as they come apart.
        """
        site, on, rng = self.trial.site, self.trial.site.on, np.random.default_rng(0)
        dy, found = site.compiled.outputs.reals(on, self.trial.dy, dual=True), []
        scaled = (times(on, site.x, 1 + k * site.eps) for k in SCALINGS)
        nudged = (site.moved(site.nudge(rng), site.eps) for _ in range(NUDGES))
        for x in chain(scaled, nudged):
            factor = rng.uniform(0.6, 0.9)
            near = site.gradient(site.compiled.rule, times(on, dy, factor), x)
            found.append(times(on, near, 1 / factor))
        return [
            (on.compute(_spread, *column[: len(SCALINGS)]), on.compute(_spread, *column))
            for column in zip(*found, strict=True)
        ]


def _gaps(on: Adapter, got: Array, expected: Array, floor: Any) -> Array:
    """How far each entry is off: infinitely if it alone is not finite."""
    xp = on.xp
    gaps = xp.nan_to_num(xp.abs(difference(on, got, expected)), nan=math.inf, posinf=math.inf)
    return xp.where(xp.isfinite(expected) & (gaps > floor), gaps, 0.0)


def _spread(on: Adapter, *arrays: Array) -> Array:
    values = list(map(on.working, arrays))
    return on.finite(reduce(on.xp.fmax, values) - reduce(on.xp.fmin, values))


def _beyond(on: Adapter, gaps: Array, drift: Array) -> Array:
    return on.xp.where(gaps > MARGIN * drift, gaps - MARGIN * drift, 0.0)


def _exceeds(on: Adapter, values: Array, limit: Any) -> Array:
    return values > limit


def _worst(on: Adapter, values: Array) -> tuple[Array]:
    return (on.xp.argmax(on.xp.reshape(values, (-1,))),)
