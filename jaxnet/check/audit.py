"""Find every hand-written rule that a program differentiates, and check each on its own."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np
from jax.extend.core.primitives import linear_solve_p
from jax.tree_util import SequenceKey

from jaxnet.check.access.compiled import Function, Subject, settings
from jaxnet.check.access.pullbacks import forward_mode, reverse_mode
from jaxnet.check.attempts import Refusal, public
from jaxnet.check.engine import check
from jaxnet.check.programs import calls, jaxprs
from jaxnet.check.programs.tape import Place, Step, Tape, Value, jaxpr_of_call
from jaxnet.check.reports.report import Report, Row, as_inexact, conclude, inexact_names
from jaxnet.check.verdicts.table import severity
from jaxnet.core.programs import names, parts
from jaxnet.core.programs.primitives import Equation, Jaxpr
from jaxnet.core.trees import Tree, all_finite, is_inexact
from jaxnet.core.validate import require_number

CALLS = 16
"""A rule in a loop is checked on at most this many evenly spaced calls, and the extreme ones."""


@public
def audit(
    f: Callable[..., Tree],
    *args: Tree,
    inexact: Iterable[str] = (),
    rtol: float | None = None,
    seed: int = 0,
    raises: bool = True,
) -> Report:
    """Check every hand-written rule between `args` and `f(*args)`, at the values that it gets.

    A rule is a `custom_vjp`, `custom_jvp`, `custom_linear_solve`, `custom_root` or `linear_call`,
    or a primitive from outside JAX. Its rows are named `function at file:line`. One that could
    not be checked is listed as inconclusive.

    Args:
        f: Any function that JAX can trace, such as a Flax or Equinox loss.
        args: Its arguments.
        inexact: Rules that differ from the true gradient on purpose, by function or full name.
        rtol: The relative error to accept of each rule, such as a solver's tolerance.
        seed: The seed of the random cotangents and probes.
        raises: Whether to raise unless the verdict is ok.

    Raises:
        GradientError: The verdict is wrong or inconclusive.
    """
    __tracebackhide__ = True
    if rtol is not None:
        require_number("rtol", rtol, least=0)
    with settings(wide=False):
        jaxpr, arrays = jaxpr_of_call(f, args)
        rules = [names.rule_name(rule) for rule in jaxprs.rules_in(jaxpr.eqns)]
        on_purpose = inexact_names(inexact, [alias for name in rules for alias in _aliases(name)])
        rows: list[Row] = []
        if rules:
            tape = Tape(_holds_live_rule, seed)
            results = tape.run(jaxpr, [Value(a, tape.noise(a), name=n) for n, a in arrays])
            tape.pull_back(results, tape.cotangents_for([value.array for value in results]))
            rows = _Auditor(on_purpose, rtol, seed).rows(tape) + list(_unreached(jaxpr, tape))
    if jaxprs.differentiates(jaxpr):
        rows.append(Row("inconclusive", "audit", hint=_USED_UP))
    nothing = Row("inconclusive", "audit", hint=_NO_GRADIENT if rules else _NO_RULES)
    held = [
        Row("inexact", "audit", leaf=name, hint=_HELD)
        for name, leaf in zip(names.argument_names(f, args), jax.tree.leaves(args), strict=True)
        if is_inexact(leaf) and name not in dict(arrays)
    ]
    return conclude((_merged(rows) or [nothing]) + held, raises)


@dataclass(frozen=True)
class _Auditor:
    on_purpose: set[str]
    rtol: float | None
    seed: int

    def rows(self, tape: Tape) -> list[Row]:
        """The rows of every rule on a tape that a gradient passes through."""
        uses: dict[Any, list[Step]] = {}
        rows = []
        for step in tape.steps:
            if not (step.gradients and any(v.is_live and v.array.size for v in step.operands)):
                continue
            if jaxprs.is_rule(step.equation):
                uses.setdefault((step.equation, calls.wiring(step)), []).append(step)
            elif not tape.entered[step.equation]:
                hint = _NOT_ENTERED.format(step.equation.primitive)
                rows += _unchecked([step.equation], hint)
        return [row for steps in uses.values() for row in self._rule(steps, tape)] + rows

    def _rule(self, steps: list[Step], tape: Tape) -> list[Row]:
        """The worst row for each operand, over a sample of calls that are wired alike."""
        name, sample = names.rule_name(steps[0].equation), _sample(steps)
        subjects = _modes(calls.alone(steps[0])[0])
        is_on_purpose = not self.on_purpose.isdisjoint(_aliases(name))
        rows: list[Row] = []
        for step in sample:
            found = self._call(name, subjects, step, tape)
            if is_on_purpose:
                found = list(map(as_inexact, found))
            elif _fails(found) and (culprits := self._inside(step)):
                hint = _HOLDS_CULPRIT.format(culprits[0].rule)
                return [*culprits, Row("inconclusive", name, hint=hint)]
            elif (
                (body := jaxprs.body(step.equation))
                and _fails(found)
                and jaxprs.differentiates(body)
            ):
                found = [
                    replace(r, hint=f"{r.hint}. {_MAY_USE_UP}") if _fails([r]) else r for r in found
                ]
            rows += found
            if any(row.verdict == "wrong" for row in found):
                break
        rows = _worst(rows, lambda row: row.path)
        if len(sample) < len(steps) and not _fails(rows):
            note = f"checked on {len(sample)} of {len(steps)} calls"
            rows = [replace(row, hint=row.hint or note) for row in rows]
        return rows

    def _call(self, name: str, subjects: Iterable[Subject], step: Step, tape: Tape) -> list[Row]:
        """One call alone, and if that fails, within the limits that the program sets it."""
        received = [value.cotangent for value in step.results if value.cotangent is not None]
        rows = self._check(name, subjects, *calls.alone(step)[1:], received)
        if _fails(rows) and all_finite(step.gradients) and (call := calls.in_context(step, tape)):
            again = self._check(name, _modes(call[0]), *call[1:], received) if call[1] else []
            if not _fails(again):
                rows = [replace(row, hint=row.hint or _IN_CONTEXT) for row in again]
        # An operand that rightly gets no gradient at all is not worth a row beside the others.
        shown = [row for row in rows if row.verdict != "ok" or row.scale]
        return [_labelled(row, step) for row in shown or rows]

    def _check(
        self, name: str, subjects: Iterable[Subject], floats: Tree, fixed: Tree, received: list[Any]
    ) -> list[Row]:
        """Rows by the first mode that the rule allows, since JAX cannot transpose every one."""
        usable = all_finite(received) and any(map(np.any, received))
        first = received if usable else None
        errors = []
        for subject in subjects:
            try:
                return check(
                    name, subject, floats, fixed, self.seed, rtol=self.rtol, received=first
                )
            except Refusal as refusal:  # One rule that cannot run must not hide the others.
                errors.append(str(refusal))
        return [Row("inconclusive", name, hint=f"the rule could not be run ({errors[0]})")]

    def _inside(self, step: Step) -> list[Row]:
        """The wrong rules within the function of a rule that failed, which may well use them."""
        rule, operands = step.equation, [replace(value, cotangent=None) for value in step.operands]
        body = jaxprs.body(rule)
        if rule.primitive is linear_solve_p:  # Only the matrix is differentiated.
            body, places = parts.matrix_of(rule)
            operands = [operands[place] for place in places]
        if not (body and jaxprs.rules_in(body.eqns)):
            return []
        tape = Tape(_holds_live_rule, self.seed)
        results = tape.run(body, operands, Place(shard_map=step.place.shard_map))
        tape.pull_back(results, [value.cotangent for value in step.results[: len(results)]])
        return [row for row in self.rows(tape) if row.verdict == "wrong"]


def _holds_live_rule(equation: Equation, is_live: bool) -> bool:
    return is_live and not jaxprs.is_rule(equation) and bool(jaxprs.rules_in([equation]))


def _modes(function: Function) -> list[Subject]:
    return [reverse_mode(function), forward_mode(function)]


def _sample(steps: list[Step]) -> list[Step]:
    """Evenly spaced calls, and those with the highest, the lowest and the smallest operand."""
    if len(steps) <= CALLS:
        return steps
    scores = []
    for step in steps:
        x = np.concatenate(
            [np.ravel(v.array).real for v in step.operands if v.is_live], dtype=float
        )
        scores.append([side.max(initial=-np.inf) for side in (x, -x, -abs(x))])
    spaced = np.linspace(0, len(steps) - 1, CALLS).astype(int)
    return [steps[i] for i in np.union1d(spaced, np.argmax(scores, axis=0))]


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


def _fails(rows: list[Row]) -> bool:
    return any(row.fails for row in rows)


def _merged(rows: list[Row]) -> list[Row]:
    """Rows that pass merge by name. Any other merges only with one that reads the same."""
    return _worst(rows, lambda r: (r.rule, r.leaf, r.path, r.verdict == "ok" or repr(r)))


def _worst(rows: list[Row], key: Callable[[Row], Any]) -> list[Row]:
    """The worst row for each key."""

    def badness(row: Row) -> tuple[int, float]:
        blur = row.resolution / row.scale if row.scale > 0 else 0
        return severity(row.verdict), blur

    groups: dict[Any, list[Row]] = {}
    for row in rows:
        groups.setdefault(key(row), []).append(row)
    return [max(group, key=badness) for group in groups.values()]


def _aliases(name: str) -> tuple[str, str]:
    """What `inexact` may call a rule."""
    return name.partition(" at ")[0], name


_IN_CONTEXT = "checked for those changes of its operands that this program can make"
_HELD = "the function needs the value of this Python float, so its gradient was not checked"
_HOLDS_CULPRIT = "it does not pass, but it calls {}, which is wrong. Mend that first"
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
_NO_GRADIENT = (
    "the program has hand-written rules, but no gradient passes through any of them on its way "
    "to the arguments. Pass the parameters among the arguments"
)
_NO_RULES = (
    "the program has no hand-written rule, so there is nothing to audit: its gradient is JAX's "
    "own. check_vjp checks that gradient as a whole"
)
