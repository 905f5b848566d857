"""Follow a NaN or an infinity along a tape, entry by entry, back to where it was born.

Which entries of an operation's operands feed which entries of its results is found by sending NaN
through its derivative, where it survives a product with 0 and stops only at a selection.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from jax.extend.core.primitives import select_n_p
from numpy.typing import NDArray

from jaxnet.check.attempts import Refusal
from jaxnet.check.programs.operations import pull, push
from jaxnet.check.programs.tape import Step, Value, typed
from jaxnet.core.trees import is_inexact

Mask: TypeAlias = NDArray[np.bool_]
Marks: TypeAlias = dict[Value, Mask]


class Birth(NamedTuple):
    """A step that made a number that is not finite.

    Attributes:
        step: The step.
        entries: For each of its results, the entries concerned.
        in_slope: Whether the step's derivative made it, and not its value.
        given: The argument or constant that held the NaN, if the step only took it in.
    """

    step: Step
    entries: list[Mask]
    in_slope: bool
    given: Value | None = None


def not_finite(array: Any) -> Mask:
    """Which entries are NaN or infinite. None, integers and keys have none."""
    return np.asarray(~np.isfinite(array) if is_inexact(array) else np.zeros(np.shape(array), bool))


def of_values(
    steps: Sequence[Step], marks: Marks, suspects: dict[Value, Birth] | None = None
) -> list[Birth]:
    """Where the marked entries of values were born.

    An infinity that no step made, such as a mask's, is there on purpose. The blame then falls on
    its suspect: the step that turned it into NaN.
    """
    marks, suspects, births = dict(marks), dict(suspects or {}), []
    made = {value for step in steps for value in step.results}
    for step in reversed(steps):
        if not any(value in marks for value in step.results):
            continue
        entries = _masks(marks, step.results)
        here, causes = Birth(step, entries, in_slope=False), _causes(step, entries)
        nans = _marked([(value, mask & np.isnan(value.array)) for value, mask in causes.items()])
        suspect = next((suspects[value] for value in step.results if value in suspects), None)
        pairs = zip(step.results, entries, strict=True)
        if nans:  # If it was given, the first step to combine it with anything is the suspect.
            causes, suspect = nans, suspect if len(step.operands) == 1 else here
        elif any(np.isnan(value.array)[mask].any() for value, mask in pairs if mask.any()):
            suspect = here
        if not causes:
            births.append(here)
        for value, mask in causes.items():
            marks[value] = marks.get(value, False) | mask
            if value not in made:
                births.append((suspect or here)._replace(given=value if nans else None))
            elif suspect:
                suspects[value] = suspect
    return births


def of_gradients(steps: Sequence[Step], arguments: Sequence[Value]) -> list[Birth]:
    """Where the NaNs and infinities in the cotangents of the arguments were born."""
    wanted = _marked([(value, not_finite(value.cotangent)) for value in arguments])
    made = {value for step in steps for value in step.results}
    marks: Marks = {}
    suspects: dict[Value, Birth] = {}
    births = []
    for step in steps:
        if not step.gradients or not any(value in wanted for value in step.operands):
            continue
        passed = _both(_masks(wanted, step.operands), step.gradients)
        if not any(map(np.any, passed)):
            continue
        received = [value.cotangent for value in step.results]
        wanted |= _marked(zip(step.results, _both(_fed(step, passed), received), strict=True))

        # What it gives even for a finite cotangent comes from its own values, or its own slope.
        live = [value.tangent for value in step.operands]
        own = _both(passed, pull(step.operation, step.arrays, live, list(map(cleaned, received))))
        if not any(map(np.any, own)):
            continue
        here = Birth(step, _fed(step, own), in_slope=True)
        results = _both(here.entries, [value.array for value in step.results])
        causes = _marked(zip(step.results, results, strict=True)) or _marked(
            zip(step.operands, _both(_feeding(step, here.entries), step.arrays), strict=True)
        )
        given = [value for value in causes if value not in made]
        if given or not causes:
            nans = (value for value in given if np.isnan(value.array)[causes[value]].any())
            births.append(here._replace(given=next(nans, None)))
        for value, mask in causes.items():
            marks[value] = marks.get(value, False) | mask
            suspects.setdefault(value, here)
    return births + of_values(steps, marks, suspects)


def is_hidden(birth: Birth, steps: Sequence[Step], results: Sequence[Value]) -> bool:
    """Whether a selection, such as `jnp.where`, keeps these entries from the program's results."""
    marks, dropped = _marked(zip(birth.step.results, birth.entries, strict=True)), False
    for step in steps[steps.index(birth.step) + 1 :]:
        if any(value in marks for value in step.operands):
            reached = _marked(
                zip(step.results, _fed(step, _masks(marks, step.operands)), strict=True)
            )
            dropped |= not reached and step.equation.primitive is select_n_p
            marks |= reached
    return dropped and not any(value in marks for value in results)


def _causes(step: Step, entries: list[Mask]) -> Marks:
    """The entries of the operands that are not finite, and are why these of the results are not."""
    bad = _marked((value, not_finite(value.array)) for value in step.operands)
    if not bad:
        return {}
    causes = _marked(zip(step.operands, _both(_feeding(step, entries), step.arrays), strict=True))
    if causes:
        return causes
    # In a sort, the values themselves decide where each entry goes.
    remains = _both(entries, step.operation(*map(cleaned, step.arrays)))
    return {} if any(map(np.any, remains)) else bad


def _feeding(step: Step, entries: list[Mask]) -> list[Mask]:
    """The entries of the operands that feed these entries of the results."""
    cotangents = list(map(_poisoned, entries, [value.array for value in step.results]))
    arrays = list(map(cleaned, step.arrays))
    try:
        found = pull(
            step.operation, arrays, [a if is_inexact(a) else None for a in arrays], cotangents
        )
    except Refusal:  # It has no reverse mode, so any entry may.
        found = [None] * len(arrays)
    return _reached(found, step.arrays, entries)


def _fed(step: Step, entries: list[Mask]) -> list[Mask]:
    """The entries of the results that these entries of the operands feed."""
    pairs = zip(entries, step.arrays, strict=True)
    tangents = [_poisoned(mask, array) if mask.any() else None for mask, array in pairs]
    try:
        found = push(step.operation, list(map(cleaned, step.arrays)), tangents)[1]
    except Refusal:  # It has no forward mode, so any entry may be.
        found = [None] * len(step.results)
    return _reached(found, [value.array for value in step.results], entries)


def _reached(found: list[Any], arrays: list[Any], sent: list[Mask]) -> list[Mask]:
    """Where the NaNs arrived. With no derivative to go by: in the same places, or everywhere."""
    if any(array is not None for array in found):
        return [
            np.broadcast_to(not_finite(f), np.shape(a)) for f, a in zip(found, arrays, strict=True)
        ]
    mask = next(mask for mask in sent if mask.any())
    return [
        (mask if mask.shape == np.shape(a) else np.ones(np.shape(a), bool)) & is_inexact(a)
        for a in arrays
    ]


def _poisoned(mask: Mask, like: Any) -> Any:
    return typed(np.where(mask, np.nan, 0), like) if is_inexact(like) else None


def cleaned(array: Any) -> Any:
    """The array with 1 for each entry that is not finite."""
    bad = not_finite(array)
    return typed(np.where(bad, 1, array), array) if bad.any() else array


def _both(masks: Sequence[Mask], arrays: Sequence[Any]) -> list[Mask]:
    """The entries of each array that are marked and are not finite."""
    return [mask & not_finite(array) for mask, array in zip(masks, arrays, strict=True)]


def _masks(marks: Marks, values: Sequence[Value]) -> list[Mask]:
    return [marks.get(value, np.zeros(np.shape(value.array), bool)) for value in values]


def _marked(pairs: Any) -> Marks:
    marks: Marks = {}
    for value, mask in pairs:
        if mask.any():
            marks[value] = marks.get(value, False) | mask
    return marks
