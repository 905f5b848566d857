"""Reading from a program which of its results are weighted means, and over how much weight.

A result counts only if it is plainly one sum over the batch divided by another, plus terms that do
not depend on the batch. One that has any other term has no single weight.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jax.extend.core import primitives as p

from jaxnet.core.programs.digest import Digest, joined, operation_digest
from jaxnet.core.programs.parts import apply, called, is_reciprocal, sums_first_axis
from jaxnet.core.programs.primitives import Equation, Jaxpr, Trait, has, programs_of
from jaxnet.core.programs.walk import interpret
from jaxnet.core.trees import is_inexact

_KEEPS = Trait.REARRANGES | Trait.MOVES


class Total(NamedTuple):
    """A sum over the batch, and a digest by which it is known when it is computed again."""

    array: Any
    name: Digest


class Reading(NamedTuple):
    """What is known of one value.

    Attributes:
        array: The value, if it comes from the batch and constants alone.
        name: The digest of that array.
        is_of_batch: Whether it depends on the batch.
        total: The total that it stands for, as `max(w.sum(), 1)` stands for Σw.
        divisor: The total by which each of its terms from the batch has been divided.
        sums: How many sums over the batch it is a product of, apart from that. 2 stands for worse.
        is_probability: Whether it comes straight from a sigmoid.
    """

    array: Any = None
    name: Digest = joined("unknown")
    is_of_batch: bool = False
    total: Total | None = None
    divisor: Total | None = None
    sums: int = 0
    is_probability: bool = False

    @property
    def weight(self) -> Any:
        """Σw if it is Σw·value / Σw, and else None."""
        return self.divisor.array if self.divisor and self.sums == 1 else None


def read_means(jaxpr: Jaxpr, batch: Sequence[Any]) -> list[Reading]:
    """A reading of each result of a program whose last inputs are the arrays of `batch`."""
    others = [Reading()] * (len(jaxpr.in_avals) - len(batch))
    given = [Reading(array, joined(i), is_of_batch=True) for i, array in enumerate(batch)]
    return _read(jaxpr, [*others, *given])


def _read(jaxpr: Jaxpr, inputs: list[Reading]) -> list[Reading]:
    def constant(array: Any, aval: Any) -> Reading:
        return Reading(array, joined(id(array) if np.ndim(array) else (repr(array), aval)))

    return interpret(jaxpr, inputs, _run, constant)


def _run(equation: Equation, operands: list[Reading]) -> list[Reading]:
    if body := called(equation):
        return _read(body, operands)
    if equation.primitive is p.cond_p:
        branches = [_read(branch, operands[1:]) for branch in programs_of(equation)]
        is_of_batch = any(a.is_of_batch for a in operands)
        results = zip(*branches, strict=True)
        return [_sum_of(choices)._replace(is_of_batch=is_of_batch) for choices in results]
    form = _form(equation, operands)._replace(
        is_of_batch=any(a.is_of_batch for a in operands),
        is_probability=equation.primitive is p.logistic_p
        or (has(equation, _KEEPS) and operands[0].is_probability),
    )
    if equation.effects or any(a.array is None for a in operands):
        return [form] * len(equation.outvars)
    made = operation_digest(equation, [a.name for a in operands])
    arrays = enumerate(apply(equation, [a.array for a in operands]))
    known = [form._replace(array=array, name=joined(i, [made])) for i, array in arrays]
    return [value._replace(total=_total(equation, operands, value)) for value in known]


def _form(equation: Equation, operands: list[Reading]) -> Reading:
    """The `divisor` and the `sums` of an equation's results."""
    parts = [a for a in _terms(equation, operands) if a.is_of_batch]
    if equation.primitive is p.div_p or is_reciprocal(equation):
        *above, below = operands
        if below.total and not any(a.divisor for a in above):
            return Reading(divisor=below.total, sums=sum(a.sums for a in above))
        if below.is_of_batch and (below.sums or below.divisor):
            return Reading(sums=2)
    if has(equation, Trait.SCALES):
        divisors = [a.divisor for a in parts if a.divisor]
        sums = sum(a.sums for a in parts) + 2 * (len(divisors) > 1)
        form = Reading(divisor=next(iter(divisors), None), sums=sums)
    elif has(equation, _KEEPS | Trait.SUMS):
        form = _sum_of(parts)
    else:  # a comparison or an index only picks
        gives_floats = any(is_inexact(result.aval) for result in equation.outvars)
        return Reading(sums=2 * (gives_floats and any(a.sums or a.divisor for a in parts)))
    is_summed = form.sums and equation.invars[0].aval.size == 1
    is_new_sum = bool(parts) and sums_first_axis(equation) and not is_summed
    return form._replace(sums=min(form.sums + is_new_sum, 2))


def _sum_of(terms: Sequence[Reading]) -> Reading:
    forms = {(a.divisor and a.divisor.name, a.sums): a for a in terms if a.is_of_batch}
    if len(forms) > 1:
        return Reading(sums=2)
    return next((Reading(divisor=a.divisor, sums=a.sums) for a in forms.values()), Reading())


def _total(equation: Equation, operands: list[Reading], result: Reading) -> Total | None:
    """A sum over the batch may be rescaled, or kept from 0."""
    parts = [a for a in _terms(equation, operands) if a.is_of_batch]
    if parts and sums_first_axis(equation) and result.sums == 1 and not result.divisor:
        return Total(result.array.reshape(()), result.name)
    is_divided_by = equation.primitive is p.div_p and operands[1].is_of_batch
    keeps = has(equation, _KEEPS | Trait.SUMS | Trait.SCALES | Trait.COMPARES)
    is_taken_away = equation.primitive in (p.sub_p, p.neg_p)
    return (
        parts[0].total
        if keeps and len(parts) == 1 and not (is_divided_by or is_taken_away)
        else None
    )


def _terms(equation: Equation, operands: list[Reading]) -> list[Reading]:
    """The operands, without the condition of a choice."""
    return operands[1:] if equation.primitive is p.select_n_p else operands
