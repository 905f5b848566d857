"""The calls of rules in a JAX program, from a tape of its trace."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import jax
import numpy as np
from jax.extend.core.primitives import linear_solve_p
from jax.tree_util import SequenceKey

from jaxnet.check.access.compiled import Function, Subject, Task
from jaxnet.check.access.pullbacks import forward_mode, reverse_mode
from jaxnet.check.attempts import Refusal
from jaxnet.check.auditing.rules import Check, Found, Rule, fails
from jaxnet.check.programs import calls, jaxprs
from jaxnet.check.programs.tape import Place, Step, Tape, Value, jaxpr_of_call
from jaxnet.check.reports.row import Row
from jaxnet.core.programs import names, parts
from jaxnet.core.programs.primitives import Equation, Jaxpr
from jaxnet.core.trees import Tree, all_finite, is_inexact


def find(f: Callable[..., Tree], args: tuple[Tree, ...], seed: int) -> Found:
    """The rules between `args` and `f(*args)`."""
    jaxpr, arrays = jaxpr_of_call(f, args)
    known, rules, rows = list(map(names.rule_name, jaxprs.rules_in(jaxpr.eqns))), [], []
    if known:
        tape = Tape(_holds_live_rule, seed)
        results = tape.run(jaxpr, [Value(a, tape.noise(a), name=n) for n, a in arrays])
        tape.pull_back(results, tape.cotangents_for([value.array for value in results]))
        rules, rows = _rules_on(tape, seed), [*_not_entered(tape), *_unreached(jaxpr, tape)]
    if jaxprs.differentiates(jaxpr):
        rows.append(Row("inconclusive", "audit", hint=_USED_UP))
    held = [
        Row("inexact", "audit", leaf=name, hint=_HELD)
        for name, leaf in zip(names.argument_names(f, args), jax.tree.leaves(args), strict=True)
        if is_inexact(leaf) and name not in dict(arrays)
    ]
    return Found(rules, known, rows + held)


@dataclass(frozen=True, eq=False)
class _Rule:
    calls: list[Step]
    tape: Tape
    seed: int

    @cached_property
    def name(self) -> str:
        return names.rule_name(self.calls[0].equation)

    @property
    def caveat(self) -> str:
        body = jaxprs.body(self.calls[0].equation)
        return _MAY_USE_UP if body and jaxprs.differentiates(body) else ""

    def operands(self, call: Step) -> list[Any]:
        return [np.asarray(value.array) for value in call.operands if value.is_live]

    def alone(self, call: Step, check: Check) -> list[Row]:
        return _by_first_mode(call, check, self._subjects, *calls.alone(call)[1:])

    def in_context(self, call: Step, check: Check, rows: list[Row]) -> list[Row] | None:
        if not (all_finite(call.gradients) and (found := calls.in_context(call, self.tape))):
            return None
        try:
            again = _by_first_mode(call, check, _modes(found[0]), *found[1:]) if found[1] else []
        except Refusal:  # what it failed alone stands
            return None
        return None if fails(again) else again

    def inside(self, call: Step) -> list[Rule]:
        rule, operands = call.equation, [replace(value, cotangent=None) for value in call.operands]
        body = jaxprs.body(rule)
        if rule.primitive is linear_solve_p:  # Only the matrix is differentiated.
            body, places = parts.matrix_of(rule)
            operands = [operands[place] for place in places]
        if not (body and jaxprs.rules_in(body.eqns)):
            return []
        tape = Tape(_holds_live_rule, self.seed)
        results = tape.run(body, operands, Place(shard_map=call.place.shard_map))
        tape.pull_back(results, [value.cotangent for value in call.results[: len(results)]])
        return _rules_on(tape, self.seed)

    @cached_property
    def _subjects(self) -> list[Subject]:
        """All the calls share them, and so their compiled code."""
        return _modes(calls.alone(self.calls[0])[0])


def _by_first_mode(
    step: Step, check: Check, subjects: Iterable[Subject], floats: Tree, fixed: Tree
) -> list[Row]:
    """Rows by the first mode that the rule allows, since JAX cannot transpose every one."""
    received = [value.cotangent for value in step.results if value.cotangent is not None]
    usable, refusals = all_finite(received) and any(map(np.any, received)), []
    for subject in subjects:
        try:
            rows = check(Task(subject, floats, fixed), received if usable else None)
            return [_labelled(row, step) for row in rows]
        except Refusal as refusal:
            refusals.append(refusal)
    raise refusals[0]


def _rules_on(tape: Tape, seed: int) -> list[Rule]:
    groups: dict[Any, list[Step]] = {}
    for step in _on_the_way(tape):
        if jaxprs.is_rule(step.equation):
            groups.setdefault((step.equation, calls.wiring(step)), []).append(step)
    return [_Rule(steps, tape, seed) for steps in groups.values()]


def _on_the_way(tape: Tape) -> Iterator[Step]:
    """The steps that a gradient passes through."""
    for step in tape.steps:
        if step.gradients and any(v.is_live and v.array.size for v in step.operands):
            yield step


def _holds_live_rule(equation: Equation, is_live: bool) -> bool:
    return is_live and not jaxprs.is_rule(equation) and bool(jaxprs.rules_in([equation]))


def _modes(function: Function) -> list[Subject]:
    return [reverse_mode(function), forward_mode(function)]


def _not_entered(tape: Tape) -> Iterator[Row]:
    for equation in (step.equation for step in _on_the_way(tape)):
        if not (jaxprs.is_rule(equation) or tape.entered[equation]):
            yield from _unchecked([equation], _NOT_ENTERED.format(equation.primitive))


def _labelled(row: Row, step: Step) -> Row:
    if not row.path:
        return row
    position, labels = row.path[0].key, names.operand_names(step.equation)
    value = step.operands[position]
    passed = (label for label, v in zip(labels, step.operands, strict=False) if v is value)
    leaf = next(filter(None, passed), value.name or jax.typeof(value.array).str_short(True))
    first = parts.count_constants(step.equation)
    return replace(row, path=(SequenceKey(position - first),), leaf=leaf)


def _unreached(jaxpr: Jaxpr, tape: Tape) -> Iterator[Row]:
    """A row for each rule in a branch that was not taken, or a loop that did not run."""
    for equation in jaxpr.eqns:
        if equation not in tape.entered:
            yield from _unchecked([equation], _UNREACHED)
        elif tape.entered[equation]:
            programs = jaxprs.programs_in(equation)
            if parts.chooses_platform(equation):  # The others are for other machines.
                programs = [p for p in programs if not tape.entered.keys().isdisjoint(p.eqns)]
            for program in programs:
                yield from _unreached(program, tape)


def _unchecked(eqns: list[Equation], hint: str) -> list[Row]:
    rules = jaxprs.rules_in(eqns, nested=False)
    return [Row("inconclusive", names.rule_name(rule), hint=hint) for rule in rules]


_HELD = "the function needs the value of this Python float, so its gradient was not checked"
_MAY_USE_UP = "Its function takes a derivative itself, so a rule used up there may be the cause"
_USED_UP = (
    "the function takes a derivative itself, and the rules that this uses up cannot be seen. "
    "Audit the function that it differentiates"
)
_UNREACHED = "the rule was not checked, since these arguments do not reach it. Audit others too"
_NOT_ENTERED = (
    "the rule was not checked, since it lies in a {} that audit cannot step through. Call "
    "check_vjp on it"
)
