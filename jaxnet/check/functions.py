"""Checks of plain functions: a gradient function, a bare pair, a reverse- or forward-mode rule."""

import inspect
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from typing import Any

from jax.tree_util import keystr

from jaxnet.check.access import pytorch
from jaxnet.check.access.pullbacks import (
    Task,
    as_called,
    forward_mode,
    of_gradient,
    of_pair,
    of_transform,
    reverse_mode,
    scalar_function,
)
from jaxnet.check.attempts import public
from jaxnet.check.engine import check
from jaxnet.check.reports.report import Report, Row, as_inexact, conclude, inexact_names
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
    seed: int = 0,
    raises: bool = True,
) -> Report:
    """Check that `grad_f(params)` is the gradient of the scalar `f(params)`.

    Either may be NumPy code. The keyword arguments are those of `check_vjp`.
    """
    __tracebackhide__ = True
    if pytorch.has_tensors(params):
        raise TypeError(
            "params holds PyTorch tensors, expected arrays; use check_vjp or check_rule"
        )
    floats, others = partition(params)

    def gradient(floats: Tree, _: Tree) -> list[Any]:
        params = combine(floats, others)
        return gradients_for("grad_f(params)", grad_f(params), params)

    trusted = reference and scalar_function(reference, others)
    subject = of_gradient(scalar_function(f, others), gradient, trusted)
    floats = as_called(subject.function, floats)
    rows = check(name_of(grad_f), subject, floats, None, seed, rtol=rtol)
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
    seed: int = 0,
    raises: bool = True,
) -> Report:
    """Check whatever `jax.vjp` does for `f(*args)`, custom rules included.

    Given PyTorch tensors, it checks what `torch.autograd` does, for the tensors and the outputs
    that require a gradient.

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
        seed: The seed of the random cotangents and probes.
        raises: Whether to raise unless the verdict is ok.

    Raises:
        GradientError: The verdict is wrong or inconclusive.
    """
    __tracebackhide__ = True
    tasks = of_transform(reverse_mode, f, args, order, reference, seed)
    return conclude(_rows(f, name_of(f), args, tasks, rtol, inexact, seed), raises)


@public
def check_jvp(
    f: Callable[..., Tree],
    *args: Tree,
    order: int = 1,
    reference: Callable[..., Tree] | None = None,
    rtol: float | None = None,
    inexact: Iterable[str] = (),
    seed: int = 0,
    raises: bool = True,
) -> Report:
    """Check whatever `jax.jvp` does for `f(*args)`. The arguments are those of `check_vjp`.

    It runs the rule once for each input entry, so `args` may hold at most 20,000 floats.
    `check_vjp` covers larger inputs, for any `custom_jvp` that JAX can transpose.
    """
    __tracebackhide__ = True
    if pytorch.has_tensors(args):
        raise TypeError("args holds PyTorch tensors, expected arrays; check_vjp takes tensors")
    tasks = of_transform(forward_mode, f, args, order, reference, seed)
    return conclude(_rows(f, name_of(f), args, tasks, rtol, inexact, seed), raises)


@public
def check_rule(
    forward: Callable[..., Tree],
    backward: Callable[..., Tree],
    *args: Tree,
    reference: Callable[..., Tree] | None = None,
    rtol: float | None = None,
    inexact: Iterable[str] = (),
    seed: int = 0,
    raises: bool = True,
) -> Report:
    """Check a bare pair of functions, written in NumPy, JAX or PyTorch.

    `backward(dy, *args)` gives one gradient for each argument of `forward(*args)`, and anything,
    such as None, for one that holds no floats. The keyword arguments are those of `check_vjp`.
    """
    __tracebackhide__ = True
    tasks = [of_pair(forward, backward, args, reference)]
    return conclude(_rows(forward, name_of(backward), args, tasks, rtol, inexact, seed), raises)


def name_of(f: Callable[..., Any]) -> str:
    """What a report calls a function. A PyTorch `Function.apply` goes by its class."""
    owner = getattr(f, "__self__", None)
    return str(getattr(owner if isinstance(owner, type) else f, "__name__", type(f).__name__))


def parameter_names(f: Callable[..., Any], count: int) -> list[str]:
    """The names of a function's first parameters, or `args[i]` for those that have none."""
    names: list[str] = []
    with suppress(TypeError, ValueError):  # compiled code has no signature
        owner = getattr(f, "__self__", f)
        is_torch = type(owner).__module__.startswith("torch.") or hasattr(owner, "named_buffers")
        parameters = inspect.signature(getattr(owner, "forward", f) if is_torch else f).parameters
        names = [p.name for p in parameters.values() if p.kind <= p.POSITIONAL_OR_KEYWORD]
        names = names[is_torch and names[:1] == ["ctx"] :]
    return [names[i] if i < len(names) else f"args[{i}]" for i in range(count)]


def _rows(
    f: Callable[..., Tree],
    name: str,
    args: tuple[Tree, ...],
    tasks: list[Task],
    rtol: float | None,
    inexact: Iterable[str],
    seed: int,
) -> list[Row]:
    rows = []
    for task, suffix in zip(tasks, ("", " (second order)"), strict=False):
        rows += check(name + suffix, *task, seed, rtol=rtol)
    names = parameter_names(f, len(args))
    return _labelled(
        rows, lambda path: (names[path[0].idx] + keystr(path[1:]), "args" + keystr(path)), inexact
    )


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
