"""From a function, its rule and a point to the rows of a report. Every check comes here."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import jax
import numpy as np

from jaxnet.check.access.adapters import FEW_ENTRIES, Arrays, size_of
from jaxnet.check.access.compiled import DOUBLE, SINGLE, Subject
from jaxnet.check.access.layout import Leaf
from jaxnet.check.access.site import Site, site_as_run
from jaxnet.check.access.sizes import times
from jaxnet.check.access.widest import widest
from jaxnet.check.attempts import Refusal, optional
from jaxnet.check.bulk import gradients as in_bulk
from jaxnet.check.bulk.questions import Questions
from jaxnet.check.finite import births_in_gradient, births_in_results
from jaxnet.check.ladders import Ladders
from jaxnet.check.programs import jaxprs, loops
from jaxnet.check.reports import tolerances
from jaxnet.check.reports.row import Row
from jaxnet.check.reports.rows import Answer, row_of
from jaxnet.check.reports.survey import at_its_worst
from jaxnet.check.signatures import with_inner
from jaxnet.check.slopes import precision
from jaxnet.check.uses.judge import with_uses
from jaxnet.check.verdicts import cotangents, solvers, values
from jaxnet.check.verdicts.cotangents import Plan
from jaxnet.check.verdicts.formula import SINGLY
from jaxnet.core.programs import names
from jaxnet.core.programs.primitives import Trait
from jaxnet.core.progress import progress_bar
from jaxnet.core.trees import Tree, is_traced
from jaxnet.core.validate import require_number

PATIENCE = 2.0
"""After this many seconds, long work shows its progress."""

BLURRED = 0.002
"""A pass in bulk that is no finer than this share is worth ladders, if the dtype is fine."""

GROSS = 0.02
"""A fault of more than this share, found in bulk, is worth no ladders."""


def check(
    name: str,
    subject: Subject,
    args: Tree,
    fixed: Tree,
    seed: int,
    batch_size: int | None = None,
    *,
    rtol: float | None = None,
    received: list[Any] | None = None,
    explain: bool = True,
    hasty: bool = False,
    goes_on: bool = False,
) -> list[Row]:
    """One row for each leaf of `args`, a tree of floats, or one that says why there are none.

    `received` is a cotangent that the rule really gets, with an array for each float output.
    Unless `explain`, no time is spent on hints. If `hasty`, ladders only confirm a fault.
    If it `goes_on`, a wrong leaf may be so on purpose, and the others are put to every use.
    """
    if is_traced((args, fixed)):
        raise TypeError("a check needs values, but got tracers: call it outside jit, vmap and grad")
    if rtol is not None:
        require_number("rtol", rtol, least=0)
    if not any(map(size_of, jax.tree.leaves(args))):
        return [Row("inconclusive", name, hint=_NO_FLOATS)]
    with np.errstate(all="ignore"):
        # The function must have values here, to a precision that can be measured.
        as_run = site_as_run(subject, args, fixed)
        if obstacle := values.obstacle(as_run):
            return [Row("inconclusive", name, hint=obstacle)]
        if not _is_known(as_run):
            is_whole = precision.is_whole(as_run)
            eps = as_run.eps if is_whole else precision.measured(as_run)
            as_run = replace(as_run, eps=eps, is_whole=is_whole)
            if obstacle := values.randomness(as_run):
                return [Row("inconclusive", name, hint=obstacle)]

        # The rule must run, and whatever else stands for the function must give its values.
        rng, is_large = np.random.default_rng(seed), not (as_run.is_small or _iterates(as_run))
        real = received and as_run.compiled.outputs.reals(as_run.on, received, dual=True)
        plan = cotangents.plan(as_run, real, rng)
        first = _first_call(as_run, plan.tried[0].values)
        with_rule = as_run.eps > SINGLE or not is_large
        wide = widest(as_run, args, with_rule=with_rule, thrifty=is_large)
        if words := values.disagreement(as_run, wide):
            return _with_source([Row("wrong", name, leaf="output", hint=words)], as_run)

        # Each leaf's gradient must be right, in the formula and as it is run.
        with progress_bar(f"checking {name}, round", len(plan.tried), explain, PATIENCE) as bar:
            judge = _Judge(name, as_run, wide, plan, rng, batch_size, explain, hasty, bar)
            rows = judge.rows(rtol)
        if explain:
            rows = [_with_birthplace(row, as_run, plan.main.values) for row in rows]

        # Every other use of the rule must give the same gradient.
        return _with_source(with_uses(rows, as_run, first, rtol or 0, goes_on), as_run)


@dataclass(frozen=True, eq=False)
class _Judge:
    """Puts the leaves to the instrument that suits them: ladders, or whole arrays in bulk."""

    name: str
    as_run: Site
    wide: Site
    plan: Plan
    rng: np.random.Generator
    batch_size: int | None
    explain: bool
    hasty: bool
    report: Callable[..., None]

    def rows(self, rtol: float | None) -> list[Row]:
        leaves = [leaf for leaf in self.as_run.compiled.inputs.leaves if leaf.size]
        if self._suits_ladders:
            rows = self._by_ladders(leaves, rtol)
        else:
            rows = self._in_bulk(leaves, rtol)
            doubts = [leaf for leaf in leaves if self._is_worth_ladders(rows[leaf])]
            closer = self._by_ladders(doubts, rtol)
            rows |= {leaf: row for leaf, row in closer.items() if _overrules(row, rows[leaf])}
        held = (rows[a] if rtol is None else tolerances.within(rows[a], rtol) for a in leaves)
        return [
            replace(row, errors=None) if row.verdict == "ok" else at_its_worst(row) for row in held
        ]

    @property
    def _suits_ladders(self) -> bool:
        """Ladders take hundreds of calls, and thousands with neither autodiff nor float64."""
        compiled, largest = self.wide.compiled, self.wide.compiled.inputs.largest
        if self.hasty or not self.as_run.is_small:
            return _iterates(self.as_run)
        is_quick = (
            compiled.function.jaxpr and compiled.autodiff and self.as_run.compiled.function.jaxpr
        )
        is_fine = self.wide.eps == DOUBLE or compiled.autodiff
        return bool(
            is_quick or largest <= (FEW_ENTRIES if is_fine else SINGLY) or _iterates(self.as_run)
        )

    def _is_worth_ladders(self, row: Row) -> bool:
        """Whether they may settle a doubt, explain a slight miss, or cheaply find a hint."""
        if not self.as_run.is_small or (self.hasty and row.verdict != "wrong"):
            return False
        is_fine = self.wide.eps <= SINGLE
        if row.verdict == "ok":  # kinks or jumps have blurred what a fine dtype should resolve
            return is_fine and row.resolution > max(BLURRED, 2 * row.error) * row.scale > 0
        is_slight = is_fine and not (row.verdict == "wrong" and row.error > GROSS)
        return is_slight or self.as_run.compiled.inputs.largest <= FEW_ENTRIES

    def _in_bulk(self, leaves: list[Leaf], rtol: float | None) -> dict[Leaf, Row]:
        main, others = self.plan.main, [c for c in self.plan.tried if c is not self.plan.main]
        tick = partial(self.report, 0, main.name)
        gradients = in_bulk.Gradients(self.as_run, self.wide, main, self.rng, rtol or 0, tick)
        return self._rows(Questions(gradients, others, self.batch_size).answers(leaves), rtol)

    def _by_ladders(self, leaves: list[Leaf], rtol: float | None) -> dict[Leaf, Row]:
        def rows(leaves: list[Leaf], rtol: float | None) -> dict[Leaf, Row]:
            answers = self._ladders.answers(leaves, rtol or 0, self.report) if leaves else {}
            return self._rows(answers, rtol)

        found = rows(leaves, rtol)
        if rtol is None and any(row.verdict == "wrong" for row in found.values()):
            found |= tolerances.of_solver(found, self._ladders.gradients, rows)
        return found

    @cached_property
    def _ladders(self) -> Ladders:
        return Ladders(self.as_run, self.wide, self.plan, self.rng, self.batch_size)

    def _rows(self, answers: dict[Leaf, list[Answer]], rtol: float | None) -> dict[Leaf, Row]:
        may_fail = rtol is not None  # an ok row has yet to be held to it
        return {a: row_of(self.name, a, answers[a], self.explain, may_fail) for a in answers}


def _iterates(site: Site) -> bool:
    """Whether its trace is a solver's or a sampler's, whose slopes only ladders can judge."""
    function = site.compiled.function
    return loops.iterates(function.jaxpr) or solvers.samples(function)


def _overrules(close: Row, bulk: Row) -> bool:
    """Whether a row by ladders says more than one in bulk: a pass must be finer than the fault."""
    if bulk.verdict != "wrong" or close.verdict == "wrong":
        return close.verdict != "inconclusive"
    return close.verdict == "ok" and close.resolution < bulk.error * close.scale


def _is_known(site: Site) -> bool:
    """Whether a trace shows the function's dtypes, and its own autodiff what they cost.

    Kernels, foreign code and code without a trace must be measured, and so must the twin of a
    reference, which may be finer.
    """
    jaxpr = site.compiled.function.jaxpr
    is_plain = jaxpr and not jaxprs.holds(jaxpr, Trait.RAW_BUFFERS | Trait.KERNEL)
    return bool(is_plain and not site.compiled.subject.reference)


def _first_call(site: Site, cotangent: Arrays) -> tuple[Arrays, Arrays]:
    """The cotangent and the gradients of the rule's first call, as the user's code has them.

    If it raises whatever the cotangent, that is the user's to see as it is.
    """
    refusals, rule, caller = [], site.compiled.rule, site.compiled.subject.caller
    assert rule
    if caller and caller.first:
        return caller.first
    for factor in 1.0, 0.0:
        try:
            dy = site.cotangents(times(site.on, cotangent, factor))
            gradients = rule(site.arguments(), site.fixed, dy)
            site.taken(site.compiled.inputs, gradients)
            return dy, gradients
        except Refusal as refusal:
            refusals.append(refusal)
    if isinstance(cause := refusals[0].__cause__, jax.errors.TracerArrayConversionError):
        cause.add_note("For a function and a rule that are written in NumPy, use check_rule.")
    raise refusals[0]


def _with_source(rows: list[Row], site: Site) -> list[Row]:
    """Rows that say where the rule is written, if they fail. A trace may show rules inside."""
    subject, jaxpr = site.compiled.subject, site.compiled.function.jaxpr
    if not any(row.fails for row in rows):
        return rows
    inside = jaxprs.rules_in(jaxpr.eqns, nested=False) if jaxpr and subject.primal else []
    source = with_inner(subject.source, map(names.backward_of, inside))
    return [replace(row, source=source) if row.fails else row for row in rows]


def _with_birthplace(row: Row, site: Site, cotangent: Arrays) -> Row:
    """A row whose gradient is not finite, with the line at which that was born."""
    compiled, rule = site.compiled, site.compiled.rule
    if row.index is None or np.isfinite(row.hand) or not (rule and rule.jaxpr):
        return row
    subject, args, dy = (
        compiled.subject,
        compiled.tree(site.arguments()),
        site.cotangents(cotangent),
    )
    with optional("the birthplace of a NaN"):
        if subject.primal:  # JAX differentiates it, so the forward line is known
            births = births_in_gradient(
                lambda a: subject.function(a, site.fixed), args, cotangents=dy
            )
        else:
            births = births_in_results(lambda a: subject.pullback(a, site.fixed, dy), args)
        for first in births:
            return replace(row, hint=f"{row.hint}. It is born in {first.rule}: {first.hint}")
    return row


_NO_FLOATS = (
    "there is nothing to check: no input is a float array, or a tensor that requires a gradient"
)
