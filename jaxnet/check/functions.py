"""Checks of plain functions: a gradient function, a reverse-mode rule, a forward-mode rule."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import keystr

from jaxnet.check.access.compiled import Subject, is_narrowed, trace
from jaxnet.check.access.layout import combine, partition
from jaxnet.check.access.pullbacks import Function, forward_mode, gradients_for, reverse_mode
from jaxnet.check.engine import check
from jaxnet.check.reports.report import Report, Row, conclude, excuse, inexact_names
from jaxnet.core.trees import Tree


def check_grad(
    f: Callable[[Tree], Any],
    grad_f: Callable[[Tree], Tree],
    params: Tree,
    *,
    reference: Callable[[Tree], Any] | None = None,
    inexact: Iterable[str] = (),
    seed: int = 0,
    raises: bool = True,
) -> Report:
    """Check that `grad_f(params)` is the gradient of the scalar `f(params)`.

    Either may be NumPy code. The keyword arguments are those of `check_vjp`.
    """
    __tracebackhide__ = True
    floats, others = partition(params)

    def gradient(floats: Tree, _: Tree, cotangents: list[Any]) -> list[Any]:
        gradients = gradients_for("grad_f(params)", grad_f(combine(floats, others)), floats)
        return [g * cotangents[0] for g in gradients]

    function = scalar_function(f, others)
    subject = Subject(function, gradient, reference and scalar_function(reference, others))
    rows = check(_name(grad_f), subject, as_called(function, floats), None, seed)
    return conclude(_labelled(rows, "params", inexact), raises)


def check_vjp(
    f: Callable[..., Tree],
    *args: Tree,
    order: int = 1,
    reference: Callable[..., Tree] | None = None,
    inexact: Iterable[str] = (),
    seed: int = 0,
    raises: bool = True,
) -> Report:
    """Check whatever `jax.vjp` does for `f(*args)`, custom rules included.

    Args:
        f: A function from pytrees to a pytree. Leaves that are not floats are left alone.
        args: The point at which to check.
        order: With 2, also check the derivative of the gradient.
        reference: A slow, trusted twin of `f`. Its values must match, and its gradient is the
            one to compare with.
        inexact: Names, of the rule or of leaves as the report shows them, that differ on
            purpose. They are measured and shown, and do not fail the check.
        seed: The seed of the random cotangents and probes.
        raises: Whether to raise unless the verdict is ok.

    Raises:
        GradientError: The verdict is wrong or inconclusive.
    """
    __tracebackhide__ = True
    rows = _check_transform(reverse_mode, f, args, order, reference, seed)
    return conclude(_labelled(rows, "args", inexact), raises)


def check_jvp(
    f: Callable[..., Tree],
    *args: Tree,
    order: int = 1,
    reference: Callable[..., Tree] | None = None,
    inexact: Iterable[str] = (),
    seed: int = 0,
    raises: bool = True,
) -> Report:
    """Check whatever `jax.jvp` does for `f(*args)`. The arguments are those of `check_vjp`.

    It runs the rule once for each input entry, so `args` may hold at most 20,000 floats.
    `check_vjp` covers larger inputs, for any `custom_jvp` that JAX can transpose.
    """
    __tracebackhide__ = True
    rows = _check_transform(forward_mode, f, args, order, reference, seed)
    return conclude(_labelled(rows, "args", inexact), raises)


def scalar_function(f: Callable[[Tree], Any], others: Tree) -> Function:
    """`f` on the float leaves of its argument, held to returning one real number."""

    def function(floats: Tree, _: Tree) -> Any:
        value = f(combine(floats, others))
        if isinstance(value, tuple | list | dict) or np.shape(value) or np.iscomplexobj(value):
            came = jax.tree.map(lambda a: f"{jnp.result_type(a)}{list(np.shape(a))}", value)
            raise ValueError(f"f returned {came}, expected a real scalar; check_vjp takes others")
        return value

    return function


def as_called(function: Function, floats: Tree) -> Tree:
    """The arguments in the dtypes that the function computes in: JAX's, unless it is NumPy code."""
    arrays = jax.tree.map(jnp.asarray, floats)
    if trace(function, arrays, None)[1] is None:
        return floats
    # Operators and methods alone, as in (w**2).sum(), suit both.
    in_numpy = is_narrowed(floats) and not isinstance(function(floats, None), jax.Array)
    return floats if in_numpy else arrays


def _check_transform(
    mode: Callable[..., Subject],
    f: Callable[..., Tree],
    args: tuple[Tree, ...],
    order: int,
    reference: Callable[..., Tree] | None,
    seed: int,
) -> list[Row]:
    if order not in (1, 2):
        raise ValueError(f"order is {order!r}, expected 1 or 2")
    floats, others = partition(args)
    floats = jax.tree.map(jnp.asarray, floats)

    def on_floats(f: Callable[..., Tree]) -> Function:
        return lambda floats, _: f(*combine(floats, others))

    def gradient_of(function: Function, mode: Callable[..., Subject]) -> Function:
        def gradient(floats: Tree, _: Tree) -> Tree:
            rng = np.random.default_rng(seed)
            outputs = jax.tree.leaves(partition(function(floats, None))[0])
            weights = [jnp.asarray(rng.integers(4, 12, y.shape) / 8, y.dtype) for y in outputs]
            return mode(function).pullback(floats, None, weights)

        return gradient

    function, trusted = on_floats(f), reference and on_floats(reference)
    rows = check(_name(f), mode(function, trusted), floats, None, seed)
    if order == 2:
        subject = mode(gradient_of(function, mode), trusted and gradient_of(trusted, reverse_mode))
        rows += check(f"{_name(f)} (second order)", subject, floats, None, seed)
    return rows


def _labelled(rows: list[Row], root: str, inexact: Iterable[str]) -> list[Row]:
    rows = [
        replace(row, leaf=root + keystr(row.path)) if row.index is not None else row for row in rows
    ]
    names = inexact_names(inexact, [name for row in rows for name in (row.rule, row.leaf) if name])
    return [excuse(row) if {row.rule, row.leaf} & names else row for row in rows]


def _name(f: Callable[..., Any]) -> str:
    return str(getattr(f, "__name__", type(f).__name__))
