"""Checks of plain functions: a gradient function, a bare pair, a reverse- or forward-mode rule."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

from jax.tree_util import keystr

from jaxnet.check.access.compiled import Task
from jaxnet.check.access.pairs import of_pair
from jaxnet.check.access.pullbacks import (
    as_called,
    as_reference,
    forward_mode,
    of_gradient,
    of_transform,
    reverse_mode,
    scalar_function,
)
from jaxnet.check.access.tensors import has_tensors, private
from jaxnet.check.attempts import Refusal, public
from jaxnet.check.engine import check
from jaxnet.check.reports.report import Report, conclude
from jaxnet.check.reports.row import Row, as_inexact, inexact_names
from jaxnet.check.signatures import label_of, parameter_names, source_of, title_of
from jaxnet.check.uses.table import skip_uses
from jaxnet.core.trees import Tree, combine, gradients_for, partition


@public
def check_grad(
    f: Callable[[Tree], Any],
    grad_f: Callable[[Tree], Tree],
    params: Tree,
    *,
    reference: Callable[[Tree], Any] | None = None,
    rtol: float | None = None,
    inexact: Iterable[str] = (),
    skip: Iterable[str] = (),
    seed: int = 0,
    raises: bool = True,
) -> Report:
    """Check that `grad_f(params)` is the gradient of the scalar `f(params)`.

    Either may be NumPy code. The keyword arguments are those of `check_vjp`.
    """
    __tracebackhide__ = True
    skip_uses(skip)
    if has_tensors(params):
        raise TypeError(
            "params holds PyTorch tensors, expected arrays; use check_vjp or check_rule"
        )
    floats, others = partition(params)

    def gradient(floats: Tree, _: Tree) -> list[Any]:
        params = combine(floats, private(others))
        return gradients_for("grad_f(params)", grad_f(params), params)

    called = as_called(f, scalar_function(f, others), floats)
    trusted = reference and as_reference(reference, scalar_function(reference, others), called)
    subject = of_gradient(called.function, called.rule(gradient), trusted)
    subject = replace(subject, source=source_of(grad_f))
    rows = check(title_of(grad_f, f), subject, called.floats, None, seed, rtol=rtol)
    (root,) = parameter_names(f, 1)
    return conclude(
        _labelled(rows, lambda path: (root + keystr(path), "params" + keystr(path)), inexact),
        raises,
    )


@public
def check_vjp(
    f: Callable[..., Tree],
    *args: Tree,
    order: int = 1,
    reference: Callable[..., Tree] | None = None,
    rtol: float | None = None,
    inexact: Iterable[str] = (),
    skip: Iterable[str] = (),
    seed: int = 0,
    raises: bool = True,
) -> Report:
    """Check whatever `jax.vjp` does for `f(*args)`, custom rules included.

    Given PyTorch tensors or a module, it checks what `backward()` leaves in `.grad`, for every
    argument and weight that requires a gradient.

    Args:
        f: A function from pytrees to a pytree. Leaves that are not floats are left alone.
        args: The point at which to check.
        order: With 2, also check the derivative of the gradient.
        reference: A slow, trusted twin of `f`. Its values must match, and its gradient is the
            one to compare with.
        rtol: The error to accept, as a share of each leaf's gradient, such as a solver's
            tolerance. The check fails unless it shows the rule to be within it.
        inexact: Rules or leaves that differ on purpose, by name or as `args[0]`. They are
            measured and shown, and do not fail the check.
        skip: The uses that the rule does not promise to serve, such as `dy_unchanged`.
        seed: The seed of the random cotangents and probes.
        raises: Whether to raise unless the verdict is ok.

    Raises:
        GradientError: The verdict is wrong or inconclusive.
    """
    __tracebackhide__ = True
    skip_uses(skip)
    tasks = of_transform(reverse_mode, f, args, order, reference, seed)
    return conclude(rows_of(title_of(f), tasks, rtol, inexact, seed), raises)


@public
def check_jvp(
    f: Callable[..., Tree],
    *args: Tree,
    order: int = 1,
    reference: Callable[..., Tree] | None = None,
    rtol: float | None = None,
    inexact: Iterable[str] = (),
    skip: Iterable[str] = (),
    seed: int = 0,
    raises: bool = True,
) -> Report:
    """Check whatever `jax.jvp` does for `f(*args)`. The arguments are those of `check_vjp`.

    It runs the rule once for each input entry, so `args` may hold at most 20,000 floats.
    `check_vjp` covers larger inputs, for any `custom_jvp` that JAX can transpose.
    """
    __tracebackhide__ = True
    skip_uses(skip)
    tasks = of_transform(forward_mode, f, args, order, reference, seed)
    return conclude(rows_of(title_of(f), tasks, rtol, inexact, seed), raises)


@public
def check_rule(
    forward: Callable[..., Tree],
    backward: Callable[..., Tree],
    *args: Tree,
    reference: Callable[..., Tree] | None = None,
    rtol: float | None = None,
    inexact: Iterable[str] = (),
    skip: Iterable[str] = (),
    seed: int = 0,
    raises: bool = True,
) -> Report:
    """Check a bare pair of functions, written in NumPy, JAX or PyTorch.

    `backward(dy, *args)` gives one gradient for each argument of `forward(*args)`, and anything,
    such as None, for one that holds no floats. The keyword arguments are those of `check_vjp`.
    """
    __tracebackhide__ = True
    skip_uses(skip)
    tasks = [of_pair(forward, backward, args, reference)]
    return conclude(rows_of(title_of(forward, backward), tasks, rtol, inexact, seed), raises)


def rows_of(
    name: str,
    tasks: list[Task],
    rtol: float | None,
    inexact: Iterable[str],
    seed: int,
    hasty: bool = False,
) -> list[Row]:
    """The rows of a function's tasks, with each leaf under its name."""
    rows, names = [], tasks[0].subject.names
    for task in tasks:
        rule = name + " (second order)" * (task.subject.order == 2)
        try:
            rows += check(rule, *task, seed, rtol=rtol, hasty=hasty, goes_on=bool(inexact))
        except Refusal as refusal:
            if task.subject.order == 1:
                raise
            hint = f"the gradient cannot be differentiated: {refusal}"
            rows.append(Row("inconclusive", rule, hint=hint))
    rows = _labelled(rows, lambda path: (label_of(names, path), "args" + keystr(path)), inexact)
    # A weight is no argument, so its path is its name alone.
    return [
        replace(r, path=r.path[1:]) if r.path and r.path[0].idx == len(names) else r for r in rows
    ]


def _labelled(
    rows: list[Row], spellings: Callable[[Any], tuple[str, str]], inexact: Iterable[str]
) -> list[Row]:
    """Rows whose leaves go by name, though `inexact` may also give them by position."""
    known = [
        (row.rule, *spellings(row.path))
        if row.path or row.index is not None
        else (row.rule, row.leaf)
        for row in rows
    ]
    names = inexact_names(inexact, [name for aliases in known for name in aliases if name])
    rows = [replace(row, leaf=aliases[1]) for row, aliases in zip(rows, known, strict=True)]
    return [
        as_inexact(row) if names.intersection(aliases) else row
        for row, aliases in zip(rows, known, strict=True)
    ]
