"""From a function, its rule and a point to the rows of a report. Every check comes here."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import numpy as np

from jaxnet.check.access.compiled import Subject
from jaxnet.check.access.layout import Leaf, Vector
from jaxnet.check.access.point import Point, point_as_run, widest_point
from jaxnet.check.attempts import Refusal, optional
from jaxnet.check.finite import births_in_gradient, births_in_results
from jaxnet.check.reports import tolerances
from jaxnet.check.reports.hints import hint
from jaxnet.check.reports.report import Row
from jaxnet.check.reports.rows import Answer, of_formula, of_run, row_of
from jaxnet.check.verdicts import cotangents, solvers
from jaxnet.check.verdicts.as_run import AsRun
from jaxnet.check.verdicts.cotangents import Cotangent
from jaxnet.check.verdicts.formula import Formula
from jaxnet.check.verdicts.gradients import Gradients
from jaxnet.check.verdicts.values import disagreement
from jaxnet.core.progress import progress_bar
from jaxnet.core.trees import Tree, is_traced
from jaxnet.core.validate import require_number

PATIENCE = 2.0
"""After this many seconds, long work shows its progress."""

REPEATS = 3
"""How often the function is called again to see that it gives the same values."""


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
) -> list[Row]:
    """One row for each leaf of `args`, a tree of floats, or one that says why there are none.

    `received` is a cotangent that the rule really gets, with an array for each float output.
    Unless `explain`, no time is spent on hints.
    """
    if is_traced((args, fixed)):
        raise TypeError("a check needs values, but got tracers: call it outside jit, vmap and grad")
    if rtol is not None:
        require_number("rtol", rtol, least=0)
    if not any(np.size(leaf) for leaf in jax.tree.leaves(args)):
        return [Row("inconclusive", name, hint=_NO_FLOATS)]
    with np.errstate(all="ignore"):
        as_run = point_as_run(subject, args, fixed)
        if obstacle := _obstacle(as_run):
            return [Row("inconclusive", name, hint=obstacle)]
        outputs = as_run.compiled.outputs
        usual = np.ones(outputs.size) if received is None else outputs.pack(received, dual=True)
        _rehearse(as_run.weighted(usual))
        wide = widest_point(as_run, args)
        if words := disagreement(as_run, wide):
            return [Row("wrong", name, leaf="output", hint=words)]

        rng = np.random.default_rng(seed)
        main, tried = _cotangents(as_run, None if received is None else usual, rng)
        gradients = Gradients(as_run, wide, rng).weighted(main.values)
        hints = partial(hint, batch_size=batch_size) if explain else lambda _: ""

        def rows(leaves: list[Leaf], rtol: float) -> list[Row]:
            with progress_bar(
                f"checking {name}, cotangent", len(tried), explain, PATIENCE
            ) as report:
                answers = _answers(replace(gradients, rtol=rtol), leaves, tried, main, report)
                return [row_of(name, leaf, answers[leaf], hints) for leaf in leaves]

        leaves = [leaf for leaf in as_run.compiled.inputs.leaves if len(leaf.entries)]
        found = dict(zip(leaves, rows(leaves, rtol or 0), strict=True))
        if solvers.samples(wide.compiled.function):
            found = {leaf: tolerances.of_sampler(row) for leaf, row in found.items()}
        if rtol is None:
            found |= tolerances.of_solver(found, gradients, rows)
        else:
            found = {leaf: tolerances.within(row, rtol) for leaf, row in found.items()}
        return [
            _with_birthplace(row, gradients.as_run) if explain else row for row in found.values()
        ]


def _cotangents(
    point: Point, received: Vector | None, rng: np.random.Generator
) -> tuple[Cotangent, list[Cotangent]]:
    """The cotangent under which a rule must be shown right, and all that it is tried with."""
    main = cotangents.mixed(point, rng)
    tried = [main, *cotangents.others(point, main)]
    if received is None or not received.any():
        return main, tried
    real = cotangents.sendable("as received", point, received)
    # A solver may rely on what its program sends, as for a singular system.
    return (real, [real]) if solvers.solves_adjoint(point.compiled) else (main, [real, *tried])


def _obstacle(point: Point) -> str:
    """Why no gradient can be judged here, if so."""
    if not len(point.y):
        return "there is nothing to check: no output is a float"
    if np.isnan(point.x).any():
        return "the input holds NaN. Check at a finite point"
    if np.isnan(point.y).any() or not np.isfinite(point.y).any():
        return "the function's value is NaN or infinite here. Check at a point inside its domain"
    if not all(np.array_equal(point.output(point.x), point.y) for _ in range(REPEATS)):
        return (
            "the function gives different values on each call. Fix its random key or seed, and "
            "choose deterministic kernels"
        )
    return ""


def _rehearse(point: Point) -> None:
    """Run the rule. If it raises whatever the cotangent, that is the user's to see as it is."""
    refusals = []
    for cotangent in (point.cotangent, 0 * point.cotangent):
        try:
            point.gradient(point.compiled.rule, None, cotangent)
            return
        except Refusal as refusal:
            refusals.append(refusal)
    if isinstance(cause := refusals[0].__cause__, jax.errors.TracerArrayConversionError):
        cause.add_note("For a function and a rule that are written in NumPy, use check_rule.")
    raise refusals[0]


def _with_birthplace(row: Row, point: Point) -> Row:
    """A row whose gradient is not finite, with the line at which that was born."""
    compiled, rule = point.compiled, point.compiled.rule
    if row.index is None or np.isfinite(row.hand) or not (rule and rule.jaxpr):
        return row
    subject, args = compiled.subject, compiled.tree(compiled.inputs.unpack(point.x))
    dy = compiled.outputs.unpack(point.cotangent, dual=True)
    with optional("the birthplace of a NaN"):
        if subject.primal:  # JAX differentiates it, so the forward line is known
            births = births_in_gradient(
                lambda a: subject.function(a, point.fixed), args, cotangents=dy
            )
        else:
            births = births_in_results(lambda a: subject.pullback(a, point.fixed, dy), args)
        for first in births:
            return replace(row, hint=f"{row.hint}. It is born in {first.rule}: {first.hint}")
    return row


def _answers(
    start: Gradients,
    leaves: list[Leaf],
    tried: list[Cotangent],
    main: Cotangent,
    report: Callable[..., None],
) -> dict[Leaf, list[Answer]]:
    """Each leaf's answers, up to the first that is final."""
    answers: dict[Leaf, list[Answer]] = {leaf: [] for leaf in leaves}
    for done, cotangent in enumerate(tried):
        start = replace(start, tick=partial(report, done, cotangent.name))
        try:
            for leaf, answer in _ask(start, leaves, cotangent, cotangent is main):
                answers[leaf].append(answer)
        except Refusal as error:
            refusal = (
                f"the rule raised under the cotangent “{cotangent.name}” or a variant: {error}"
            )
            for leaf in leaves:
                answers[leaf].append(Answer(Row("inconclusive", "", hint=refusal)))
        leaves = [leaf for leaf in leaves if not any(answer.is_final for answer in answers[leaf])]
    return answers


def _ask(
    start: Gradients, leaves: list[Leaf], cotangent: Cotangent, thorough: bool
) -> Iterator[tuple[Leaf, Answer]]:
    """Both questions under one cotangent. Only the main one need show that a formula is right."""
    if not leaves:
        return
    formula = Formula(start.weighted(cotangent.values))
    sound = []
    for leaf in leaves:
        finding = (
            formula.judge(leaf, thorough) if thorough or not formula.is_plainly_right else None
        )
        if finding and (thorough or finding.verdict != "inconclusive"):
            yield leaf, of_formula(cotangent.name, formula, leaf, finding, thorough)
        sound += [leaf] * (not finding or finding.verdict == "ok")

    gradients = formula.gradients
    variants: list[cotangents.Variant | None] = [None]
    if thorough:
        # A solver's tolerance may be absolute, and out of reach at another scale.
        scaled = not solvers.solves_adjoint(gradients.as_run.compiled)
        variants += cotangents.variants(gradients.as_run, gradients.scale, gradients.rng, scaled)
    for variant in variants:
        run = AsRun(formula, variant)
        for leaf in list(sound):
            yield leaf, (answer := of_run(cotangent.name, run, leaf, thorough))
            if answer.row.verdict == "wrong":
                sound.remove(leaf)


_NO_FLOATS = (
    "there is nothing to check: no input is a float array, or a tensor that requires a gradient"
)
