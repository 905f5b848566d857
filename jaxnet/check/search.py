"""Search for the values, shapes and transformations under which a gradient is wrong."""

import time
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from jaxnet.check.attempts import public
from jaxnet.check.engine import PATIENCE
from jaxnet.check.hunting.hunt import ORDINARY, Hunt, found_at, summary
from jaxnet.check.hunting.kinds import of_bare_pair, of_function, of_layer, of_objective
from jaxnet.check.hunting.pace import SECONDS, Pace
from jaxnet.check.hunting.target import Settings, holds
from jaxnet.check.hunting.values import Candidate
from jaxnet.check.reports.report import Report, conclude
from jaxnet.check.signatures import title_of
from jaxnet.check.uses.table import skip_uses
from jaxnet.core.layer import Layer
from jaxnet.core.progress import progress_bar
from jaxnet.core.trees import Tree
from jaxnet.core.validate import require_count
from jaxnet.objective import Objective

BUDGET = 320
"""How many points are tried by default."""


@public
def search(
    f: Any,
    *args: Tree,
    backward: Callable[..., Tree] | None = None,
    order: int = 1,
    reference: Callable[..., Tree] | None = None,
    where: Callable[..., Any] | None = None,
    budget: int | None = None,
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
        budget: The most points to try. With the same seed they are the same points. By
            default 320 or, for a Triton kernel, as many of those as fit into about 8 s.
        rtol: The error to accept, as in `check_vjp`.
        inexact: Rules or leaves that differ on purpose.
        skip: The uses that the rule does not promise to serve.
        seed: The seed of the points and of the checks.
        raises: Whether to raise unless the verdict is ok.

    Raises:
        GradientError: The verdict is wrong or inconclusive.
    """
    __tracebackhide__ = True
    if budget is not None:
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

    began, name = time.monotonic(), title_of(f, backward or f)
    start = target.report(args)
    if start.verdict != "wrong" and all(row.index is None for row in start.rows):
        return conclude(start.rows, raises)  # there is nothing to start from

    is_timed = budget is None and target.is_kernel
    pace = Pace(began, target.time_of_pass(), SECONDS) if is_timed else Pace(began)
    with np.errstate(all="ignore"), progress_bar("point", budget or BUDGET, after=PATIENCE) as bar:
        hunt = Hunt(target, budget or BUDGET, pace, np.random.default_rng(seed), bar)
        if start.verdict == "wrong":
            example = target.example
            found = hunt.shrunk(Candidate("", example, example)) if example else None
            return conclude(
                found_at(target, start, args, ORDINARY) if found is None else found, raises
            )
        for found in hunt.finds(name):
            if found is not None:
                return conclude(found, raises)
    return conclude([*start.rows, summary(name, hunt.tried, bool(target.programs))], raises)
