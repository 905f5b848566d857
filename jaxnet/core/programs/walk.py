"""The one loop that reads a program, and the one that rewrites it."""

import copy
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np
from jax.extend import core

from jaxnet.core.programs.primitives import Equation, Jaxpr, programs_of

T = TypeVar("T")

Change: TypeAlias = Callable[[Equation, Callable[[Equation], Equation]], Equation]
"""`(equation, descend) -> its replacement`, where `descend` rewrites all that an equation holds."""


def interpret(
    jaxpr: Jaxpr,
    operands: Sequence[T],
    run: Callable[[Equation, list[T]], Sequence[T]],
    constant: Callable[[Any, Any], T],
) -> list[T]:
    """The results of a program, in whatever values `run(equation, operands)` deals in.

    `constant(array, aval)` makes such a value of each constant and literal.
    """
    inner, consts = _opened(jaxpr)
    values = [constant(c, v.aval) for c, v in zip(consts, inner.constvars, strict=False)]
    known = dict(zip([*inner.constvars, *inner.invars], [*values, *operands], strict=True))

    def read(atom: Any) -> T:
        return constant(atom.val, atom.aval) if isinstance(atom, core.Literal) else known[atom]

    for equation in inner.eqns:
        results = run(equation, [read(atom) for atom in equation.invars])
        known.update(zip(equation.outvars, results, strict=True))
    return [read(atom) for atom in inner.outvars]


def inputs_of(jaxpr: Jaxpr) -> list[Any]:
    """The variables that `interpret` needs operands for. An open jaxpr's constants are such."""
    inner, consts = _opened(jaxpr)
    return [*inner.constvars[len(consts) :], *inner.invars]


def equations(
    jaxpr: Jaxpr, programs: Callable[[Equation], list[Jaxpr]] = programs_of
) -> Iterator[Equation]:
    """Every equation, at any depth."""
    for equation in jaxpr.eqns:
        yield equation
        for inner in programs(equation):
            yield from equations(inner, programs)


def constants(
    jaxpr: Jaxpr, programs: Callable[[Equation], list[Jaxpr]] = programs_of
) -> Iterator[Any]:
    """Every constant and literal, at any depth."""
    inner, consts = _opened(jaxpr)
    atoms = [*inner.outvars, *(atom for equation in inner.eqns for atom in equation.invars)]
    yield from consts
    yield from (atom.val for atom in atoms if isinstance(atom, core.Literal))
    for equation in inner.eqns:
        for program in programs(equation):
            yield from constants(program, programs)


class Dependence(NamedTuple):
    """For each result, and each operand of an equation, the places of the inputs behind it."""

    results: list[frozenset[int]]
    operands: dict[Equation, list[frozenset[int]]]


def dependence(jaxpr: Jaxpr) -> Dependence:
    """What depends on which inputs, taking each result of an equation to need every operand."""
    operands: dict[Equation, list[frozenset[int]]] = {}

    def run(equation: Equation, sources: list[frozenset[int]]) -> list[frozenset[int]]:
        operands[equation] = sources
        return [frozenset().union(*sources)] * len(equation.outvars)

    inputs = [frozenset([place]) for place in range(len(inputs_of(jaxpr)))]
    return Dependence(interpret(jaxpr, inputs, run, lambda *_: frozenset()), operands)


def rewrite(
    root: T,
    change: Change = lambda equation, descend: descend(equation),
    leaf: Callable[[Any], Any] = lambda item: item,
) -> T:
    """A jaxpr or an equation, with `change` of each equation and `leaf` of each array and type.

    Whatever comes out unchanged is the very same object.
    """
    done: dict[int, tuple[Any, Any]] = {}  # holds each original, so that its id stays its own

    def rewritten(item: Any) -> Any:
        if id(item) not in done:
            done[id(item)] = item, rebuilt(item)
        return done[id(item)][1]

    def changes(item: Any, *names: str) -> dict[str, Any]:
        old = {name: getattr(item, name) for name in names if hasattr(item, name)}
        new = {name: rewritten(value) for name, value in old.items()}
        return {} if _same(old.values(), new.values()) else new

    def descend(equation: Equation) -> Equation:
        new = changes(equation, "invars", "outvars", "params", "effects")
        return equation.replace(**new) if new else equation

    def rebuilt(item: Any) -> Any:
        if isinstance(item, core.JaxprEqn):
            return change(item, descend)
        if isinstance(item, core.Jaxpr):
            new = changes(item, "constvars", "invars", "outvars", "eqns", "effects", "consts")
            return item.replace(**new, debug_info=item.debug_info) if new else item
        if isinstance(item, core.ClosedJaxpr):
            return item.replace(**new) if (new := changes(item, "jaxpr", "consts")) else item
        if isinstance(item, core.Literal):
            aval = rewritten(item.aval)
            value = rewritten(item.val if aval is item.aval else np.asarray(item.val))
            return item if value is item.val else core.Literal(value, aval)
        if isinstance(item, core.Var | core.Effect):  # a read or a write names its variable
            return _copied(item, changes(item, "aval", "input"))
        if type(item) is dict:
            values = [rewritten(value) for value in item.values()]
            return item if _same(item.values(), values) else dict(zip(item, values, strict=True))
        if isinstance(item, tuple | list | set | frozenset):
            parts = [rewritten(member) for member in item]
            return item if _same(item, parts) else getattr(item, "_make", type(item))(parts)
        if (new := leaf(item)) is not item or isinstance(item, type):
            return new
        fields = dataclasses.fields(item) if dataclasses.is_dataclass(item) else ()
        return _copied(item, changes(item, *(field.name for field in fields)))

    return rewritten(root)  # type: ignore[no-any-return]


def _opened(jaxpr: Jaxpr) -> tuple[Jaxpr, Sequence[Any]]:
    return getattr(jaxpr, "jaxpr", jaxpr), getattr(jaxpr, "consts", ())


def _same(old: Any, new: Any) -> bool:
    return all(a is b for a, b in zip(old, new, strict=True))


def _copied(item: T, attributes: dict[str, Any]) -> T:
    item = copy.copy(item) if attributes else item
    for name, value in attributes.items():
        object.__setattr__(item, name, value)
    return item
