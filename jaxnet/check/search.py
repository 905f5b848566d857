"""Search for the values, shapes and transformations under which a gradient is wrong."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from itertools import chain, islice
from typing import Any

import jax
import numpy as np

from jaxnet.check.attempts import public
from jaxnet.check.engine import PATIENCE
from jaxnet.check.hunting import shapes, values
from jaxnet.check.hunting.kinds import of_bare_pair, of_function, of_layer, of_objective
from jaxnet.check.hunting.shrink import shrink
from jaxnet.check.hunting.source import source_of
from jaxnet.check.hunting.target import Settings, Target, holds, varies
from jaxnet.check.hunting.values import Arrays, Candidate
from jaxnet.check.reports.report import Report, Row, conclude
from jaxnet.check.signatures import name_of
from jaxnet.check.uses.table import skip_uses
from jaxnet.check.verdicts.table import Verdict
from jaxnet.core.layer import Layer
from jaxnet.core.progress import progress_bar
from jaxnet.core.trees import Tree
from jaxnet.core.validate import require_count
from jaxnet.objective import Objective

POINTS_A_SHAPE = 16
"""The budget allows one new shape for this many points, since each shape is compiled."""

FEWEST_INSIDE = 0.1
"""A search says nothing if it has fewer points inside the domain than this for each outside."""

MEMBERS = 3
"""The length of the axis that `vmap` is tried over."""


@public
def search(
    f: Any,
    *args: Tree,
    backward: Callable[..., Tree] | None = None,
    order: int = 1,
    reference: Callable[..., Tree] | None = None,
    where: Callable[..., Any] | None = None,
    budget: int = 320,
    rtol: float | None = None,
    inexact: Iterable[str] = (),
    skip: Iterable[str] = (),
    seed: int = 0,
    raises: bool = True,
) -> Report:
    """Look for values and shapes, starting from `args`, at which the gradient of `f` is wrong.

    What it finds is confirmed by the full check, and shrunk. The report's `args` holds the
    failing arguments, and its `line` a call to paste into a test.

    Args:
        f: A JAX or PyTorch function, a layer with `(params, x)`, or an objective with
            `(params, batch)`.
        args: One ordinary example.
        backward: For a bare pair, as in `check_rule`, the rule of `f`.
        order: With 2, also search the derivative of a function's gradient.
        reference: A slow, trusted twin of a function, as in `check_vjp`.
        where: `where(*args)` says whether a point lies in the domain that matters. Points at
            which `f` raises or is not finite never count.
        budget: The most points to try. With the same seed they are the same points.
        rtol: The error to accept, as in `check_vjp`.
        inexact: Rules or leaves that differ on purpose.
        skip: The uses that the rule does not promise to serve.
        seed: The seed of the points and of the checks.
        raises: Whether to raise unless the verdict is ok.

    Raises:
        GradientError: The verdict is wrong or inconclusive.
    """
    __tracebackhide__ = True
    require_count("budget", budget)
    inexact = [inexact] if isinstance(inexact, str) else list(inexact)
    settings = Settings(where, rtol, inexact, skip_uses(skip), seed)
    if isinstance(f, Layer | Objective):
        if len(args) != 2 or backward or reference or order != 1:
            raise TypeError(
                "a layer or an objective takes two arguments, the parameters and an input or a "
                "batch, and no backward, reference or order"
            )
        target = (
            of_layer(f, args, settings) if isinstance(f, Layer) else of_objective(f, args, settings)
        )
    elif backward and order != 1:
        raise ValueError(f"order is {order!r}, expected 1 for a bare pair")
    elif backward:
        target = of_bare_pair(f, backward, args, reference, settings)
    else:
        target = of_function(f, args, order, reference, settings)
    if where and not holds(where, args):
        raise ValueError("where(*args) is false, expected an example inside the domain")

    start, name = target.report(args), name_of(backward or f)
    if start.verdict != "wrong" and all(row.index is None for row in start.rows):
        return conclude(start.rows, raises)  # there is nothing to start from

    rng, tried = np.random.default_rng(seed), Counter[str]()
    with np.errstate(all="ignore"), progress_bar("point", budget, after=PATIENCE) as progress:
        target.accepts(shapes.shapes_of(target.example))  # as a measure for the others
        free = shapes.dimensions(shapes.shapes_of(target.example), target.accepts)
        if start.verdict == "wrong":
            example = Candidate("", target.example, target.example)
            found = _shrunk(target, example, free)
            return conclude(
                _found(target, start, args, _ORDINARY) if found is None else found, raises
            )
        for done, candidate in enumerate(_candidates(target, free, budget, rng)):
            progress(done, candidate.kind)
            if (
                _convicts(target, candidate.arrays, candidate.kind, tried)
                and (found := _shrunk(target, candidate, free)) is not None
            ):
                return conclude(found, raises)
        for mapped in _under_vmap(target, rng):
            if (
                _convicts(mapped, mapped.example, "vmap", tried)
                and (report := mapped.report(mapped.args)).verdict == "wrong"
            ):
                return conclude(_found(mapped, report, mapped.args, "only under vmap"), raises)

    return conclude([*start.rows, _summary(name, tried, bool(target.programs))], raises)


def _convicts(target: Target, arrays: Arrays, kind: str, tried: Counter[str]) -> bool:
    """Whether the rule is wrong here. A point that is cleared is counted under its `kind`."""
    outcome: str = target.screen(arrays)
    outcome = target.judge(arrays) if outcome == "suspect" else outcome
    tried[outcome if outcome in _NOT_JUDGED else kind] += 1
    return outcome == "wrong"


def _summary(name: str, tried: Counter[str], is_jitted: bool) -> Row:
    """The row of a search that found nothing. It passes only if it could judge its points."""
    left = {outcome: tried.pop(outcome, 0) for outcome in _NOT_JUDGED}
    kinds = ", ".join(f"{kind} ({count})" for kind, count in tried.items())
    hint = f"no fault was found at {tried.total()} points{', all under jit' * is_jitted}: {kinds}"
    others = [_NOT_JUDGED[outcome].format(count) for outcome, count in left.items() if count]
    passes = tried.total() > max(FEWEST_INSIDE * left["outside"], left["inconclusive"])
    verdict: Verdict = "ok" if passes and not left["failed"] else "inconclusive"
    return Row(verdict, name, hint=". ".join([hint, *others]))


def _shrunk(target: Target, candidate: Candidate, free: list[shapes.Dimension]) -> Report | None:
    """The report at the simplest failing point, unless only inexact rules fail there."""
    arrays, special = shrink(target, candidate, free)
    report = target.report(args := target.arguments(arrays))
    when = f"when {special}" if special else _ORDINARY
    return _found(target, report, args, when) if report.verdict == "wrong" else None


def _candidates(
    target: Target, free: list[shapes.Dimension], budget: int, rng: np.random.Generator
) -> Iterator[Candidate]:
    """Special values at the example's shapes, which cost least, and then other shapes."""
    example, usual = target.example, shapes.shapes_of(target.example)
    thresholds = values.thresholds_in(target.programs)
    blocks, count = shapes.blocks_in(target.programs, usual), budget // POINTS_A_SHAPE
    other_shapes = islice(shapes.special_shapes(usual, free, blocks, target.accepts, rng), count)

    def at(new: shapes.Shapes) -> Candidate:
        arrays = shapes.with_shapes(example, new, rng)
        return Candidate("shapes", arrays, arrays)

    special = values.special_points(example, thresholds, rng)
    new = (point for point in special if not all(map(np.array_equal, point.arrays, example)))
    return chain(islice(new, budget - count), map(at, other_shapes))


def _under_vmap(target: Target, rng: np.random.Generator) -> Iterator[Target]:
    """The function under `vmap`: over all its arguments, and over each with the others shared."""
    leaves = [jax.tree.leaves(arg) for arg in target.args]
    places = [i for i, found in enumerate(leaves) if found and all(map(varies, found))]
    owners = [i for i, found in enumerate(leaves) for leaf in found if varies(leaf)]
    choices = dict.fromkeys([tuple(places), *((i,) for i in places[:MEMBERS])])
    for chosen in choices if target.mapped and target.programs else ():
        pairs = list(zip(target.example, owners, strict=True))
        drawn = (
            [values.redrawn(a, a.shape, rng) if owner in chosen else a for a, owner in pairs]
            for _ in range(2 * MEMBERS)
        )
        inside = (arrays for arrays in drawn if target.screen(arrays) != "outside")
        members = [target.example, *islice(inside, MEMBERS - 1)]
        if len(members) == 1:
            continue
        columns = zip(zip(*members, strict=True), owners, strict=True)
        stacked = [np.stack(column) if owner in chosen else column[0] for column, owner in columns]
        axes = tuple(0 if i in chosen else None for i in range(len(leaves)))
        yield target.mapped(axes, target.arguments(stacked))


def _found(target: Target, report: Report, args: Any, when: str) -> Report:
    line = target.call.replace("…", source_of(args))
    return replace(report, args=args, found=f"the gradient is wrong {when}", line=line)


_ORDINARY = "at the example itself"
_NOT_JUDGED = {
    "outside": "Another {} lay outside the domain",
    "inconclusive": "At another {} the check was inconclusive",
    "failed": "At another {} the function has a value, but its gradient could not be checked. If "
    "they do not matter, leave them out with where=",
}
