"""Find every custom rule that a program reaches, and check each on its own."""

import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from itertools import product
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import SequenceKey

from jaxnet.check.access.compiled import Subject, settings
from jaxnet.check.access.point import widened
from jaxnet.check.access.pullbacks import forward_mode, reverse_mode
from jaxnet.check.engine import check
from jaxnet.check.programs import jaxprs
from jaxnet.check.programs.jaxprs import Equation, Value
from jaxnet.check.reports.report import Report, Row, conclude, excuse, inexact_names
from jaxnet.core.trees import Tree, is_array, is_inexact, split

CALLS = 16
"""A rule in a loop is checked on at most this many evenly spaced calls, and the extreme ones."""


def audit(
    f: Callable[..., Tree],
    *args: Tree,
    inexact: Iterable[str] = (),
    seed: int = 0,
    raises: bool = True,
) -> Report:
    """Check every `custom_vjp` and `custom_jvp` that `f(*args)` reaches, at the values it gets.

    Rules are found inside `jit`, `scan`, `while_loop`, `cond`, `vmap` and `checkpoint`, and are
    named `function at file:line`. One that could not be checked is listed as inconclusive.

    Args:
        f: Any function that JAX can trace, such as a Flax or Equinox loss.
        args: Its arguments.
        inexact: Rules that differ from the true gradient on purpose, by function or full name.
        seed: The seed of the random cotangents and probes.
        raises: Whether to raise unless the verdict is ok.

    Raises:
        GradientError: The verdict is wrong or inconclusive.
    """
    __tracebackhide__ = True
    # Beside arrays, a Python float is a setting, on which `f` may branch.
    settings_too = not any(is_array(leaf) and is_inexact(leaf) for leaf in jax.tree.leaves(args))
    arrays, frame = split(args, lambda leaf: is_array(leaf) or (settings_too and is_inexact(leaf)))

    def trace(arrays: list[Any]) -> jaxprs.Jaxpr:
        return jax.make_jaxpr(
            lambda *arrays: jax.tree.leaves(split(f(*frame.fill(list(arrays))), is_array)[0])
        )(*arrays)

    with settings(wide=False):
        arrays = [jnp.asarray(array) for array in arrays]
        jaxpr = trace(arrays)
        rules = jaxprs.rules_in(jaxpr.eqns)
        names = [_shortened(jaxprs.rule_source(rule)) for rule in rules]
        excused = inexact_names(inexact, [alias for name in names for alias in _aliases(name)])
        logs = {id(rule): _Log() for rule in rules}
        given = [Value(array, is_inexact(array)) for array in arrays]
        jaxprs.watch(jaxpr, given, lambda rule, operands: logs[id(rule)].add(operands))

    found: dict[str, list[Row]] = {}
    for rule, twin, name in zip(rules, _twins(rules, trace, arrays), names, strict=True):
        log = logs.pop(id(rule), None)  # a jitted function's equations recur
        if log and jaxprs.rule_operands(rule):  # without floats, it has no gradient to get wrong
            found.setdefault(name, []).extend(_check_rule(name, rule, twin, log, seed))

    rows: list[Row] = []
    for name, candidates in found.items():
        worst = _worst_by_leaf(candidates) or [Row("inconclusive", name, hint=_UNREACHED)]
        rows += map(excuse, worst) if excused.intersection(_aliases(name)) else worst
    if jaxprs.differentiates(jaxpr):
        rows.append(Row("inconclusive", "audit", hint=_USED_UP))
    return conclude(rows or [Row("inconclusive", "audit", hint=_NO_RULES)], raises)


@dataclass
class _Log:
    """A bounded sample of the calls of one rule."""

    count: int = 0
    stride: int = 1
    spaced: dict[int, list[Value]] = field(default_factory=dict)
    extreme: dict[str, tuple[float, int, list[Value]]] = field(default_factory=dict)

    def add(self, operands: list[Value]) -> None:
        if self.count % self.stride == 0:
            self.spaced[self.count] = operands
        if len(self.spaced) > CALLS:
            self.stride *= 2
            self.spaced = {n: call for n, call in self.spaced.items() if n % self.stride == 0}
        floats = [
            np.asarray(v.array).real.astype(float).ravel() for v in operands if is_inexact(v.array)
        ]
        values = np.concatenate([np.zeros(0), *floats])
        scores = {
            "highest": values.max(initial=-np.inf),
            "lowest": -values.min(initial=np.inf),
            "nearest zero": -np.abs(values).min(initial=np.inf),
            "last": self.count,
        }
        for kind, score in scores.items():
            if kind not in self.extreme or score > self.extreme[kind][0]:
                self.extreme[kind] = (score, self.count, operands)
        self.count += 1

    def calls(self) -> list[list[Value]]:
        kept = self.spaced | {n: call for _, n, call in self.extreme.values()}
        return [kept[n] for n in sorted(kept)]


def _twins(
    rules: list[Equation], trace: Callable[[list[Any]], jaxprs.Jaxpr], arrays: list[Any]
) -> list[Equation | None]:
    """The same rules from a float64 trace of the program, if it allows one."""

    def outline(rules: list[Equation]) -> list[Any]:
        return [
            (jaxprs.rule_source(rule), [kind.shape for kind in jaxprs.operand_types(rule)])
            for rule in rules
        ]

    try:
        with settings(wide=True):
            twins: list[Equation | None] = [
                *jaxprs.rules_in(trace(list(map(widened, arrays))).eqns)
            ]
    except Exception:  # it allows only its own dtypes
        twins = []
    return twins if outline(twins) == outline(rules) else [None] * len(rules)


def _check_rule(
    name: str, rule: Equation, twin: Equation | None, log: _Log, seed: int
) -> list[Row]:
    """The rows of every sampled call of one rule."""
    names = jaxprs.rule_operands(rule)

    def function(floats: dict[int, Any], fixed: dict[int, Any]) -> Tree:
        own = jaxprs.operand_types(rule)
        wide = any(array.dtype != own[i].dtype for i, array in floats.items())
        equation = twin if wide else rule
        if equation is None:
            raise TypeError("the program does not run in float64")
        operands = floats | fixed
        kinds = enumerate(jaxprs.operand_types(equation))
        return jaxprs.apply(equation, [_cast(operands[i], kind) for i, kind in kinds])

    subjects = [reverse_mode(function), forward_mode(function)]
    rows = []
    for call in log.calls():
        arrays = dict(enumerate(map(_cast, (v.array for v in call), jaxprs.operand_types(rule))))
        live = [i for i in names if call[i].live]
        choices = [list(names), live] if 0 < len(live) < len(names) else [list(names)]
        reached = any(value.live for value in call)
        for row in _attempt(name, subjects, arrays, choices, seed):
            if row.path:
                position = row.path[0].key
                row = replace(row, path=(SequenceKey(position - min(names)),), leaf=names[position])
                # Zeros are the way to say that a constant, such as a mask, has no gradient.
                if row.verdict != "ok" and row.scale == 0 and reached and not call[position].live:
                    row = replace(row, verdict="inexact", hint=_CONSTANT)
            elif row.hint.startswith(_REFUSED) and not reached:  # and no gradient asks it to
                row = replace(row, verdict="inexact")
            rows.append(row)
    if (checked := len(log.calls())) < log.count:
        note = f"checked on {checked} of {log.count} calls"
        rows = [replace(row, hint=note) if row.verdict == "ok" else row for row in rows]
    return rows


def _attempt(
    name: str, subjects: list[Subject], arrays: dict[int, Any], choices: list[list[int]], seed: int
) -> list[Row]:
    """Rows by the first mode and the first choice of operands that the rule allows.

    JAX cannot transpose every rule, and some refuse a gradient for some of their operands.
    """
    errors = []
    for chosen, subject in product(choices, subjects):
        floats = {i: arrays[i] for i in chosen}
        fixed = {i: array for i, array in arrays.items() if i not in chosen}
        try:
            return check(name, subject, floats, fixed, seed)
        except Exception as error:  # one rule that cannot run must not hide the others
            errors.append(f"{type(error).__name__}: {str(error).partition(chr(10))[0]}")
    return [Row("inconclusive", name, hint=f"{_REFUSED} ({errors[0]})")]


def _worst_by_leaf(rows: list[Row]) -> list[Row]:
    def badness(row: Row) -> tuple[int, float]:
        blur = row.resolution / row.scale if row.scale > 0 else 0
        return ["ok", "inexact", "inconclusive", "wrong"].index(row.verdict), blur

    paths = dict.fromkeys(row.path for row in rows)
    return [max((row for row in rows if row.path == path), key=badness) for path in paths]


def _cast(array: Any, kind: Any) -> Any:
    return jnp.asarray(array, kind.dtype) if is_inexact(kind) else jnp.asarray(array)


def _shortened(source: str) -> str:
    """`name at file:line`, with no more of the file's path than its folder."""
    name, at, place = source.partition(" at ")
    return name + at + os.sep.join(place.split(os.sep)[-2:])


def _aliases(name: str) -> tuple[str, str]:
    """What `inexact` may call a rule."""
    return name.partition(" at ")[0], name


_REFUSED = "the rule could not be run"
_CONSTANT = (
    "the rule gives zeros for this operand, which is a constant here. If it is a parameter, pass "
    "it among the arguments"
)
_USED_UP = (
    "the function takes a derivative itself, and the rules that this uses up cannot be seen. "
    "Audit the function that it differentiates"
)
_UNREACHED = (
    "the rule was not checked: these arguments do not reach it, or it lies inside a construct "
    "that audit cannot enter. Audit other arguments, or call check_vjp on it"
)
_NO_RULES = "there is nothing to check: the function reaches no custom_vjp or custom_jvp"
