"""The order in which a search tries things, and what it says of them."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain, islice
from typing import Any

import jax
import numpy as np

from jaxnet.check.access.adapters import size_of
from jaxnet.check.access.sessions import Habit
from jaxnet.check.attempts import Refusal, note, skip
from jaxnet.check.functions import rows_of
from jaxnet.check.hunting import shapes, values
from jaxnet.check.hunting.options import variations
from jaxnet.check.hunting.pace import Pace
from jaxnet.check.hunting.shrink import shrink
from jaxnet.check.hunting.source import source_of
from jaxnet.check.hunting.target import Target
from jaxnet.check.hunting.values import Arrays, Candidate
from jaxnet.check.programs import jaxprs
from jaxnet.check.reports.report import Report
from jaxnet.check.reports.row import Row
from jaxnet.check.verdicts.table import Verdict

POINTS_A_SHAPE = 16
"""The budget allows one new shape for this many points, since each shape is compiled."""

FEWEST_INSIDE = 0.1
"""A search says nothing if it has fewer points inside the domain than this for each outside."""

MEMBERS = 3
"""The length of the axis that `vmap` is tried over."""

FORWARD_ENTRIES = 1024
"""Forward mode is tried on an example of up to so many entries."""


@dataclass(frozen=True, eq=False)
class Hunt:
    """A search from an example that passes. `tried` counts its points, by kind or outcome."""

    target: Target
    budget: int
    pace: Pace
    rng: np.random.Generator
    progress: Callable[..., None]
    tried: Counter[str] = field(default_factory=Counter)

    def finds(self, name: str) -> Iterator[Report | None]:
        """For each thing that is tried, the cheapest first, a report if the rule fails it."""
        target, pace, new_shapes = self.target, self.pace, self.budget // POINTS_A_SHAPE
        yield _in_longer_use(target, name, pace.passes(0.05, self.budget))
        for variation in pace.until(0.35, variations(target)):
            other = replace(target, args=variation.args)
            yield self._at_example(
                other, variation.kind, f"when {variation.when}", variation.shares_memory
            )
        values_first = pace.until(0.6, islice(self._special_values(), self.budget - new_shapes), 8)
        for candidate in chain(values_first, pace.until(0.9, islice(self._shapes(), new_shapes))):
            self.progress(self.tried.total(), candidate.kind)
            if self._convicts(target, candidate.arrays, candidate.kind):
                yield self.shrunk(candidate)
        transformed = chain(_in_forward_mode(target), _under_vmap(target, self.rng))
        for kind, other in pace.until(1, transformed):
            yield self._at_example(other, kind, f"only under {kind}") if other.runs else None

    def shrunk(self, candidate: Candidate) -> Report | None:
        """The report at the simplest failing point, unless only inexact rules fail there."""
        target, first = self.target, shapes.shapes_of(candidate.arrays)
        arrays, special = shrink(target, candidate, self._free)
        if (report := target.report(args := target.arguments(arrays))).verdict != "wrong":
            return None
        if any(
            a.shape.count(1) > b.shape.count(1) for a, b in zip(arrays, target.example, strict=True)
        ):
            is_usual = first == shapes.shapes_of(target.example)
            note(_ORDINARY_FAIL if is_usual else _ORDINARY_PASS.format(", ".join(map(str, first))))
        return found_at(target, report, args, f"when {special}" if special else ORDINARY)

    def _at_example(
        self, other: Target, kind: str, when: str, is_suspect: bool = False
    ) -> Report | None:
        if not self._convicts(other, other.example, kind, is_suspect):
            return None
        report = other.report(other.args)
        return found_at(other, report, other.args, when) if report.verdict == "wrong" else None

    def _convicts(
        self, target: Target, arrays: Arrays, kind: str, is_suspect: bool = False
    ) -> bool:
        outcome: str = target.screen(arrays)
        if outcome == "suspect" or (is_suspect and outcome == "clear"):
            outcome = target.judge(arrays)
        self.tried[outcome if outcome in _NOT_JUDGED else kind] += 1
        return outcome == "wrong"

    def _special_values(self) -> Iterator[Candidate]:
        example, programs = self.target.example, self.target.programs
        points = values.special_points(
            example, values.thresholds_in(programs), bool(programs), self.rng
        )
        return (point for point in points if not all(map(np.array_equal, point.arrays, example)))

    def _shapes(self) -> Iterator[Candidate]:
        target, usual = self.target, shapes.shapes_of(self.target.example)

        def accepts(new: shapes.Shapes) -> bool:
            growth = shapes.entries_in(new) / shapes.entries_in(usual)
            return self.pace.affords(growth) and target.accepts(new)

        # A kernel takes any shapes on trust, and PyTorch's own do so for all but the batch.
        lone_axes = 0 if target.is_kernel else 1 if target.is_pytorch else None
        blocks = shapes.blocks_in(target.programs, usual)
        for new in shapes.special_shapes(
            usual, self._free, blocks, accepts, target.broadcasts, lone_axes, self.rng
        ):
            arrays = shapes.with_shapes(target.example, new, self.rng)
            yield Candidate("shapes", arrays, arrays)

    @cached_property
    def _free(self) -> list[shapes.Dimension]:
        usual = shapes.shapes_of(self.target.example)
        self.target.accepts(usual)  # as a measure for the others
        return shapes.dimensions(usual, self.target.accepts, is_wary=self.target.is_pytorch)


def summary(name: str, tried: Counter[str], is_jitted: bool) -> Row:
    """The row of a search that found nothing. It passes only if it could judge its points."""
    left = {outcome: tried.pop(outcome, 0) for outcome in _NOT_JUDGED}
    kinds = ", ".join(f"{kind} ({count})" for kind, count in tried.items())
    hint = f"no fault was found at {tried.total()} points{', all under jit' * is_jitted}: {kinds}"
    hint = hint if tried else "no other point was found at which to judge it"
    others = [_NOT_JUDGED[outcome].format(count) for outcome, count in left.items() if count]
    passes = tried.total() > max(FEWEST_INSIDE * left["outside"], left["inconclusive"])
    verdict: Verdict = "ok" if passes and not left["failed"] else "inconclusive"
    return Row(verdict, name, hint=". ".join([hint, *others]))


def _under_vmap(target: Target, rng: np.random.Generator) -> Iterator[tuple[str, Target]]:
    """The function under `vmap`: over all its arguments, over each alone, and over other axes."""
    leaves = [jax.tree.leaves(arg) for arg in target.args]
    places = [i for i, found in enumerate(leaves) if found and all(map(target.varies, found))]
    owners = [i for i, found in enumerate(leaves) for leaf in found if target.varies(leaf)]
    ranks = {i: min(map(np.ndim, leaves[i])) for i in places}
    choices = [dict.fromkeys(places, 0), *({i: 0} for i in places[:MEMBERS])]
    choices += [{i: min(rank, 1) for i, rank in ranks.items()}, ranks]
    can_map = target.mapped and (target.programs or target.is_pytorch) and places
    for axes in [a for i, a in enumerate(choices) if a not in choices[:i]] if can_map else ():
        pairs = list(zip(target.example, owners, strict=True))
        drawn = (
            [values.redrawn(a, a.shape, rng) if owner in axes else a for a, owner in pairs]
            for _ in range(2 * MEMBERS)
        )
        inside = (arrays for arrays in drawn if target.screen(arrays) == "clear")
        members = [target.example, *islice(inside, MEMBERS - 1)]
        if len(members) == 1:
            continue
        columns = zip(zip(*members, strict=True), owners, strict=True)
        stacked = [np.stack(a, axes[owner]) if owner in axes else a[0] for a, owner in columns]
        in_axes = tuple(map(axes.get, range(len(leaves))))
        yield "vmap", target.mapped(in_axes, target.arguments(stacked))


def _in_forward_mode(target: Target) -> Iterator[tuple[str, Target]]:
    """It takes a pass for each entry. JAX has no other rule for it unless a primitive does."""
    floats = target.tasks(target.args)[0].floats
    is_small = sum(map(size_of, jax.tree.leaves(floats))) <= FORWARD_ENTRIES
    has_rules = target.is_pytorch or any(jaxprs.rules_in(a.eqns) for a in target.programs[:1])
    if target.forward and has_rules and is_small:
        yield "forward mode", target.forward
    elif target.forward and has_rules:
        skip("forward mode", Refusal(f"the example has over {FORWARD_ENTRIES:,} entries"))


def _in_longer_use(target: Target, name: str, repeats: int) -> Report | None:
    """The report at the example if many repeats, or a use that costs too much for a check, fail."""
    (task, *higher), settings = target.tasks(target.args), target.settings
    caller = task.subject.caller
    if not caller or (target.programs and not any(map(jaxprs.has_state, target.programs))):
        return None
    task = task.but(caller=caller._replace(habits=caller.habits | Habit.SEARCHED, repeats=repeats))
    tasks = [task, *(higher if settings.inexact else ())]  # it may name their rows
    rows = rows_of(name, tasks, settings.rtol, settings.inexact, settings.seed, target.is_kernel)
    if not any(row.use and row.verdict == "wrong" for row in rows):
        return None
    found = "the gradient is wrong at the example itself, in a use that only a search tries"
    return Report(tuple(rows), target.args, found)


def found_at(target: Target, report: Report, args: Any, when: str) -> Report:
    """A failing report, with the arguments at which it fails and the line that shows it."""
    line = target.call.replace("…", source_of(args))
    return replace(report, args=args, found=f"the gradient is wrong {when}", line=line)


ORDINARY = "at the example itself"
_ORDINARY_FAIL = "Sizes were cut down to 1 only to show it plainly: the ordinary sizes fail too"
_ORDINARY_PASS = "The ordinary sizes pass. It was first found at the shapes {}"
_NOT_JUDGED = {
    "outside": "Another {} lay outside the domain",
    "inconclusive": "At another {} the check was inconclusive",
    "unfair": "At another {} the rule was off, but by no more than the dtype explains",
    "failed": "At another {} the function has a value, but its gradient could not be checked. If "
    "they do not matter, leave them out with where=",
}
