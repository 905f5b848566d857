"""How a birthplace of a NaN or an infinity reads, and what would cure it."""

from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from jaxnet.check.reports.row import Row

Births: TypeAlias = tuple[Literal["gradient", "value", "nowhere", "nothing"], list[Row]]
"""Where a program is not finite, or that it has nothing to differentiate, and who is to blame."""


class Birthplace(NamedTuple):
    """One entry of one operation's result.

    Attributes:
        operation: Its name, which JAX and PyTorch mostly share.
        rule: That and its place in the source.
        text: The line of source.
        operands: For each, its number at this entry or, if it has no single one, its type.
        entry: Its index.
        value: The result there.
        cotangent: If its slope is to blame and not its value, what arrives at that entry.
        largest: The largest number of the result's dtype.
        is_hidden: Whether a selection keeps the entry from the program's results.
        given: What held the NaN, if the operation only took it in.
        loops: The iteration of each loop around it, the outermost first.
    """

    operation: str
    rule: str
    text: str
    operands: list[Any]
    entry: tuple[int, ...]
    value: Any
    cotangent: Any
    largest: float
    is_hidden: bool
    given: str = ""
    loops: tuple[int, ...] = ()


def row_for(birth: Birthplace) -> Row:
    """The row that blames it."""
    shown = ", ".join(a if isinstance(a, str) else f"{a:.6g}" for a in birth.operands)
    what, cotangent = f"{birth.operation}({shown}) is {birth.value:.6g}", birth.cotangent
    if cotangent is not None:
        what += ", but its gradient is not finite"
        what += f" for dy = {cotangent + 0:.6g}" if np.isfinite(cotangent) else ""
    what += f", at entry {list(birth.entry)}" if birth.entry else ""
    for i, iteration in enumerate(reversed(birth.loops)):
        what += f", in iteration {iteration} of the loop" + " around that" * (i > 0)
    text, cure = birth.text.strip(), _cure(birth)
    hint = f"in `{text}`, " * bool(text) + what + f". {cure}" * bool(cure)
    hand = np.real(birth.value) if cotangent is None else np.nan
    return Row("wrong", birth.rule, hint=hint, index=birth.entry, hand=hand)


def _cure(birth: Birthplace) -> str:
    """What mends a pattern that is known, or else nothing."""
    name, operands = birth.operation, birth.operands or [""]
    first, last = operands[0], operands[-1]
    if birth.given:
        return _GIVEN.format(birth.given)
    if birth.cotangent is not None and birth.largest**0.5 < abs(birth.cotangent) < np.inf:
        return _EXPLODES
    if (name == "sub" and first == last == -np.inf) or (name in _SOFTMAXES and first == -np.inf):
        return _EMPTY_SOFTMAX
    if name in _GROWING and np.isinf(birth.value) and 0 not in operands:
        return _OVERFLOW_THEN_MASK if birth.is_hidden else _OVERFLOW
    if birth.is_hidden:
        return _HIDDEN_BRANCH
    if name in ("sqrt", "rsqrt", "cbrt", "pow") and first == 0:
        return _ROOT_AT_ZERO
    if name in ("log", "log2", "log10") and first == 0:
        return _LOG_OF_ZERO
    if name in ("div", "reciprocal") and last == 0:
        return _DIVISION_BY_ZERO
    if name in ("acos", "asin", "atanh", "acosh") and not isinstance(first, str):
        return _EDGE
    return ""


_GROWING = (
    *("exp", "exp2", "expm1", "sinh", "cosh", "pow", "square", "mul"),
    *("convert_element_type", "to_copy"),
)
_SOFTMAXES = "softmax", "log_softmax"

_EMPTY_SOFTMAX = (
    "This is a softmax over nothing, since a whole row is masked with −inf. Give such a row finite "
    "scores before the softmax, and zero its weights after"
)
_OVERFLOW_THEN_MASK = (
    "It overflows before a mask drops it, and the backward pass multiplies the infinity by 0. Mask "
    "the operand instead, as in exp(where(mask, x, −inf))"
)
_OVERFLOW = "It overflows. Scale or shift the operand, work with logarithms, or use a wider dtype"
_HIDDEN_BRANCH = (
    "A where hides this branch from the value, but the backward pass still multiplies by its "
    "slope. Make the operand safe too: where(ok, f(where(ok, x, 1)), other)"
)
_ROOT_AT_ZERO = (
    "A root, and so a norm, has no finite slope at 0. Add a small number under the root, or write "
    "where(s > 0, sqrt(where(s > 0, s, 1)), 0)"
)
_LOG_OF_ZERO = "Keep the operand above 0, or stay with logarithms: log_softmax, log_sigmoid, xlogy"
_DIVISION_BY_ZERO = "Keep the divisor from 0, as in x / where(y == 0, 1, y)"
_EDGE = "Clip the operand to just inside the function's domain, at whose edge the slope is infinite"
_EXPLODES = "The gradient has grown on its way back until it overflows"
_GIVEN = "The NaN was not made here, but came in with {}. Replace it before it is used"
