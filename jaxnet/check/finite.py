"""Name the line at which a NaN or an infinity is born, and say what would cure it."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import jaxpr_as_fun

from jaxnet.check.access.compiled import jit_if_faithful, settings
from jaxnet.check.access.tensors import is_pytorch
from jaxnet.check.attempts import Refusal, public
from jaxnet.check.programs import births, jaxprs
from jaxnet.check.programs.births import Birth, Mask, not_finite
from jaxnet.check.programs.operations import one_at_a_time, operation_of, pull
from jaxnet.check.programs.tape import Place, Tape, Value, jaxpr_of_call
from jaxnet.check.reports.cures import Birthplace, Births, row_for
from jaxnet.check.reports.report import Report, conclude
from jaxnet.check.reports.row import Row
from jaxnet.check.signatures import title_of
from jaxnet.check.uses.table import skip_uses
from jaxnet.core.programs import names
from jaxnet.core.programs.parts import with_own_lines
from jaxnet.core.programs.primitives import Equation, Jaxpr, Trait, has
from jaxnet.core.trees import (
    Tree,
    all_finite,
    combine,
    float_info,
    is_inexact,
    is_traced,
    partition,
)


@public
def check_finite(
    f: Callable[..., Tree],
    *args: Tree,
    inexact: Iterable[str] = (),
    skip: Iterable[str] = (),
    seed: int = 0,
    raises: bool = True,
) -> Report:
    """Check that the gradient of `f(*args)` is finite, and name the line to blame if it is not.

    There is one row for each operation that gives birth to a NaN or an infinity which reaches the
    gradient, the earliest first, named like `sqrt at model.py:8`. A NaN that reaches only the value
    fails the check too. Any that reaches neither, as in a masked branch, is passed over.

    Args:
        f: Any function that JAX can trace, or any PyTorch function or module. It needs
            no custom rule.
        args: Its arguments. The gradient is taken for all their floats or, in PyTorch, for
            every argument and weight that requires one.
        inexact: Rows to show and not to fail on, by operation or full name.
        skip: Uses to leave out, as for `check_vjp`. This check makes only the plain one.
        seed: The seed of the random cotangent, which is used where a result is not a scalar.
        raises: Whether to raise unless the verdict is ok.

    Raises:
        GradientError: The verdict is wrong or inconclusive.
    """
    __tracebackhide__ = True
    if is_traced(args):
        raise TypeError("a check needs values, but got tracers: call it outside jit, vmap and grad")
    skip_uses(skip)
    find = _births
    if is_pytorch(f, args):
        from jaxnet.check.pytorch.births import births as find
    name, (where, rows) = title_of(f), find(f, args, seed)
    if where == "nothing":
        hint = "there is no gradient to check: it needs a float argument and a float result"
        rows = [Row("inconclusive", name, hint=hint)]
    elif where == "nowhere":
        rows = rows or [Row("ok", name, hint="every entry of the gradient is finite")]
    rows = rows or [Row("wrong", name, hint=_UNTRACED)]
    if where == "value":
        rows = [replace(row, hint=f"{row.hint}. {_VALUE_ONLY}") for row in rows]
    on_purpose = {inexact} if isinstance(inexact, str) else set(inexact)
    for i, row in enumerate(rows):
        if row.verdict == "wrong" and on_purpose & {row.rule, row.rule.partition(" at ")[0]}:
            rows[i] = replace(row, verdict="inexact")
    return conclude(rows, raises)


@public
def births_in_gradient(
    f: Callable[..., Tree], *args: Tree, cotangents: Sequence[Any] | None = None
) -> list[Row]:
    """A row for each birthplace of what is not finite in JAX's gradient of `f(*args)`.

    `cotangents` holds an array for each float result. By default a scalar gets 1, as from
    `jax.grad`, and an array random numbers.
    """
    with settings(wide=False):
        jaxpr, named = jaxpr_of_call(f, args)
        if cotangents is not None:
            given = iter(cotangents)
            cotangents = [next(given) if is_inexact(kind) else None for kind in jaxpr.out_avals]
        return _in_gradient(jaxpr, named, cotangents)


@public
def births_in_results(f: Callable[..., Tree], *args: Tree) -> list[Row]:
    """The same for the results of `f(*args)`, such as a loss or a gradient written by hand."""
    with settings(wide=False):
        return _in_results(*jaxpr_of_call(f, args), None)


def _births(f: Callable[..., Tree], args: tuple[Tree, ...], seed: int) -> Births:
    with settings(wide=False):
        jaxpr, named = jaxpr_of_call(f, args)
        arrays = [array for _, array in named]
        if not (any(map(is_inexact, arrays)) and any(map(is_inexact, jaxpr.out_avals))):
            return "nothing", []
        results, derivatives, cotangents = _differentiated(jaxpr, arrays, seed)
        nans = [np.isnan(0 if result is None else result) for result in results]
        if not all_finite(derivatives):
            return "gradient", _in_gradient(jaxpr, named, cotangents)
        if any(map(np.any, nans)):
            return "value", _in_results(jaxpr, named, nans)
        return "nowhere", []


def _differentiated(jaxpr: Jaxpr, arrays: list[Any], seed: int) -> tuple[Any, Any, list[Any]]:
    """The results, their derivatives as JAX computes them, and the cotangents for them."""
    tape, (floats, others) = Tape(_enters, seed), partition(arrays)

    def function(floats: list[Any]) -> Tree:
        copies = map(jnp.copy, combine(floats, others))  # A jit inside may donate them.
        return partition(list(jaxpr_as_fun(jaxpr)(*copies)))[0]

    def backward(floats: list[Any]) -> Tree:
        return jax.vjp(function, floats)[1](cotangents)

    def forward(floats: list[Any]) -> Tree:
        return jax.jvp(function, [floats], [tangents])[1]

    results = partition(one_at_a_time(jaxpr, arrays))[0]
    cotangents, tangents = tape.cotangents_for(results), list(map(tape.noise, floats))
    try:
        return results, _uncompiled(backward, floats), cotangents
    except Refusal as refusal:
        if isinstance(refusal.__cause__, ValueError):  # a while loop allows only forward mode
            with suppress(Refusal):
                return results, _uncompiled(forward, floats), cotangents
        raise


def _uncompiled(function: Callable[..., Tree], floats: list[Any]) -> Tree:
    untraced, jaxpr = jit_if_faithful(function, floats)
    return one_at_a_time(jaxpr, jax.tree.leaves(floats)) if jaxpr else untraced(floats)


def _enters(equation: Equation, is_live: bool) -> bool:
    return not (is_live and jaxprs.is_rule(equation))


def _in_gradient(
    jaxpr: Jaxpr, named: list[tuple[str, Any]], cotangents: Sequence[Any] | None
) -> list[Row]:
    tape = Tape(_enters, seed=0)
    arguments = [Value(array, tape.noise(array), name=name) for name, array in named]
    results = tape.run(jaxpr, arguments)
    tape.pull_back(results, cotangents or tape.cotangents_for([v.array for v in results]))
    return _rows(births.of_gradients(tape.steps, arguments), tape, results)


def _in_results(
    jaxpr: Jaxpr,
    named: list[tuple[str, Any]],
    entries: list[Mask] | None,
    place: Place | None = None,
) -> list[Row]:
    tape = Tape(_enters, seed=0)
    results = tape.run(jaxpr, [Value(array, name=name) for name, array in named], place)
    masks = entries or [not_finite(value.array) for value in results]
    marks = {value: mask for value, mask in zip(results, masks, strict=True) if mask.any()}
    return _rows(births.of_values(tape.steps, marks), tape, results)


def _rows(found: list[Birth], tape: Tape, results: list[Value]) -> list[Row]:
    """A row for the first birth at each operation, in the order in which the program ran."""
    order = {step: i for i, step in enumerate(tape.steps)}
    first: dict[Any, Birth] = {}
    for birth in sorted(found, key=lambda birth: (order[birth.step], birth.in_slope)):
        first.setdefault(birth.step.place.calls, birth)
    rows: dict[str, Row] = {}
    for birth in first.values():
        for row in _inside(birth) or [_row(birth, births.is_hidden(birth, tape.steps, results))]:
            rows.setdefault(row.rule, row)
    return list(rows.values())


def _inside(birth: Birth) -> list[Row]:
    """The births within the function or the derivative of a rule that was run as one step."""
    step, rule = birth.step, birth.step.equation
    if _enters(rule, any(v.is_live for v in step.operands)) or birth.given or step.place.shard_map:
        return []
    if not birth.in_slope:
        return _in_results(
            *jaxpr_of_call(step.operation.run, tuple(step.arrays)), birth.entries, step.place
        )
    live = [value.tangent for value in step.operands]
    received = [births.cleaned(value.cotangent) for value in step.results]
    backward = partial(pull, operation_of(with_own_lines(rule), None))
    return _in_results(
        *jaxpr_of_call(lambda: backward(step.arrays, live, received), ()), None, step.place
    )


def _row(birth: Birth, is_hidden: bool) -> Row:
    step, frame = birth.step, names.user_frame(birth.step.place.calls)
    operation = str(step.equation.primitive)
    rule = f"{operation} at {frame}" if frame else operation
    if jaxprs.is_rule(step.equation):
        operation = (name := names.rule_name(step.equation)).partition(" at ")[0]
        rule = f"{operation} at {frame}" if frame else name
    which = next(i for i, mask in enumerate(birth.entries) if mask.any())
    result, shape = step.results[which], birth.entries[which].shape
    index = tuple(int(i) for i in np.argwhere(birth.entries[which])[0])
    entries = [_entry(array, shape, index, step.equation) for array in step.arrays]
    pairs = zip(entries, step.arrays, strict=True)
    cotangent = 0 if result.cotangent is None else np.asarray(result.cotangent)[index].item()
    return row_for(
        Birthplace(
            operation,
            rule,
            frame.text if frame else "",
            [jax.typeof(a).str_short(True) if entry is None else entry for entry, a in pairs],
            index,
            np.asarray(result.array)[index].item(),
            cotangent if birth.in_slope else None,
            float(float_info(result.array.dtype).max) if birth.in_slope else np.inf,
            is_hidden,
            (birth.given.name or "a constant") if birth.given else "",
            tuple(step.place.iterations),
        )
    )


def _entry(array: Any, shape: tuple[int, ...], index: tuple[int, ...], equation: Equation) -> Any:
    """An operand's number at an entry of the result, or None if it has no single one."""
    mixes = has(equation, Trait.MIXES)
    lines_up = np.ndim(array) == len(shape) and all(
        n in (1, m) for n, m in zip(np.shape(array), shape, strict=True)
    )
    if not jnp.issubdtype(jax.typeof(array).dtype, np.number) or (
        np.ndim(array) and (mixes or not lines_up)
    ):
        return None
    return np.broadcast_to(array, shape)[index].item()


_VALUE_ONLY = "The NaN reaches the value, though the gradient is finite"
_UNTRACED = (
    "the gradient or the value is not finite, but no single operation is to blame: a sum of "
    "gradients overflows, the compiler's rewriting matters, an input is infinite, or an argument "
    "is returned as it came"
)
