"""Rows held to a tolerance: the user's `rtol`, or the one that a solver is seen to have."""

from collections.abc import Callable
from dataclasses import replace

from jaxnet.check.access.layout import Leaf
from jaxnet.check.reports.row import Row, rounded_up
from jaxnet.check.verdicts import solvers
from jaxnet.check.verdicts.gradients import Gradients
from jaxnet.check.verdicts.table import decide, held_to

MARGIN = 8
"""How many jumps of its own slope a solver may be from the solution's. Each gains a share."""

LOOSEST = 0.005
"""However rough a solver is, a rule that is further off than this is not called ok."""

UNSEEN = 1e-3
"""A tolerance up to this may leave no jump to see, so such a miss is no proof of a fault."""

GROSS = 0.5
"""However rough a solver is, a rule that is further off than this is wrong."""


def of_solver(
    rows: dict[Leaf, Row],
    gradients: Gradients,
    again: Callable[[list[Leaf], float], dict[Leaf, Row]],
) -> dict[Leaf, Row]:
    """New rows for the wrong ones that a solver's tolerance may explain.

    `again(leaves, rtol)` checks some leaves anew, which measures them to the end.
    """

    def miss(leaf: Leaf) -> float:
        row, zero = rows[leaf], gradients.vanishing[leaf.span.start]  # as for a first guess
        return float(abs(row.hand - row.numeric) / zero) if zero else row.error

    suspects = [leaf for leaf in rows if rows[leaf].verdict == "wrong" and miss(leaf) <= GROSS]
    if not (suspects and solvers.may_be_a_solver(gradients)):
        return {}
    # Far away a solver may be much rougher, which is evidence enough for a small miss only.
    wanted = {leaf: miss(leaf) / MARGIN * (miss(leaf) <= LOOSEST) for leaf in suspects}
    jumps = {leaf: solvers.roughness(gradients, leaf, wanted[leaf]) for leaf in suspects}
    # One leaf's jumps are the whole solver's. Without a trace, only they show it to be one.
    roughest = max(jumps.values())
    is_seen = gradients.wide.compiled.function.jaxpr or roughest[0] > solvers.SMOOTH
    limit = max(MARGIN * sum(roughest), UNSEEN if is_seen else 0)
    near = [leaf for leaf in suspects if miss(leaf) <= limit]
    return {
        leaf: _held_to(row, miss(leaf), min(MARGIN * roughest[0], LOOSEST))
        for leaf, row in again(near, GROSS).items()
        if row.verdict != "ok" or row.error <= limit
    }


def _held_to(row: Row, miss: float, tolerance: float) -> Row:
    if row.verdict != "ok":
        return row
    error = max(row.error, miss)
    resolution = max(row.resolution, error * row.scale)
    bound = max(resolution, abs(row.hand - row.numeric))
    row = replace(row, error=error, resolution=resolution, bound=bound)
    excuses = tuple("solver's tolerance" if name == "rtol" else name for name in row.excuses)
    if (verdict := decide(held_to(GROSS, row.error, is_sharp=row.error <= tolerance))) == "ok":
        return replace(row, excuses=excuses)
    hint = (
        f"the program seems to iterate to a tolerance, and the rule agrees with it to "
        f"{row.error:.0e}, which may be that tolerance. Tighten it, or accept this "
        f"with rtol={rounded_up(2 * _share(row)):g}"
    )
    return replace(row, verdict=verdict, formula=verdict, hint=hint, excuses=())


def within(row: Row, rtol: float) -> Row:
    """An ok row, held to the error that the user accepts."""
    if row.verdict != "ok":
        return row
    if (verdict := decide(held_to(rtol, row.error, is_sharp=_share(row) <= rtol))) == "ok":
        return row
    if verdict == "wrong":
        hint = f"the rule is off by {row.error:.1e} in your dtype, which is more than rtol={rtol:g}"
        return replace(row, verdict=verdict, as_run=verdict, hint=hint)
    hint = (
        f"the rule could be shown right only to {rounded_up(_share(row)):g}, not to rtol={rtol:g}"
    )
    return replace(row, verdict=verdict, hint=hint)


def _share(row: Row) -> float:
    return row.resolution / row.scale if row.resolution < row.scale else row.error
