"""Reading from a program which of its results are weighted means, and over how much weight."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from jax.extend.core import primitives as p

from jaxnet.core.programs.parts import apply, called
from jaxnet.core.programs.primitives import Equation, Jaxpr, Trait, has
from jaxnet.core.programs.walk import interpret


class Reading(NamedTuple):
    """What is known of one value.

    Attributes:
        array: The value, if it comes from the batch and constants alone.
        is_of_batch: Whether that array depends on the batch.
        total: The sum over the batch that it stands for, if it is one, as `max(w.sum(), 1)` is.
        divisors: The totals by which it, or the terms that it sums, have been divided.
        is_probability: Whether it comes straight from a sigmoid.
    """

    array: Any = None
    is_of_batch: bool = False
    total: Any = None
    divisors: tuple[Any, ...] = ()
    is_probability: bool = False

    @property
    def weight(self) -> Any:
        """Σw if it is Σw·value / Σw, however that is written, and else None."""
        return sum(self.divisors) if self.divisors else None


def read_means(jaxpr: Jaxpr, batch: Sequence[Any]) -> list[Reading]:
    """A reading of each result of a program whose last inputs are the arrays of `batch`."""
    others = [Reading()] * (len(jaxpr.in_avals) - len(batch))
    return _read(jaxpr, [*others, *(Reading(array, is_of_batch=True) for array in batch)])


def _read(jaxpr: Jaxpr, inputs: list[Reading]) -> list[Reading]:
    return interpret(jaxpr, inputs, _run, lambda array, _: Reading(array))


def _run(equation: Equation, operands: list[Reading]) -> list[Reading]:
    if body := called(equation):
        return _read(body, operands)
    arrays = [None] * len(equation.outvars)
    if all(a.array is not None for a in operands) and not equation.effects:
        arrays = apply(equation, [a.array for a in operands])
    is_of_batch = any(a.is_of_batch for a in operands)
    is_probability = equation.primitive is p.logistic_p or (
        has(equation, Trait.REARRANGES | Trait.MOVES) and operands[0].is_probability
    )
    return [
        Reading(
            a,
            is_of_batch,
            _total(equation, operands, a),
            _divisors(equation, operands),
            is_probability,
        )
        for a in arrays
    ]


def _total(equation: Equation, operands: list[Reading], array: Any) -> Any:
    """A total is a sum over all axes, which may then be rescaled, or kept from 0."""
    is_choice = equation.primitive is p.select_n_p
    totals = [a.total for a in operands[is_choice:] if a.is_of_batch]
    if array is None or not totals:
        return None
    if any(total is None for total in totals):
        return array if equation.primitive is p.reduce_sum_p and not array.ndim else None
    if equation.primitive is p.add_p or is_choice:
        return sum(totals)
    keeps = has(equation, Trait.REARRANGES | Trait.MOVES | Trait.SCALES | Trait.COMPARES)
    is_divisor = equation.primitive is p.div_p and operands[1].is_of_batch
    return totals[0] if keeps and len(totals) == 1 and not is_divisor else None


def _divisors(equation: Equation, operands: list[Reading]) -> tuple[Any, ...]:
    found = [a.divisors for a in operands if a.divisors]
    if equation.primitive is p.div_p:
        return operands[0].divisors if operands[1].total is None else (operands[1].total,)
    if has(equation, Trait.REARRANGES | Trait.MOVES | Trait.SUMS):
        return sum(found, ())
    return found[0] if has(equation, Trait.SCALES) and len(found) == 1 else ()
