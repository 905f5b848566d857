"""A step of a tape as a function `(floats, fixed) -> results`, which the engine can check."""

from collections.abc import Callable
from typing import Any, TypeAlias

import jax.numpy as jnp
import numpy as np

from jaxnet.check.programs import jaxprs
from jaxnet.check.programs.tape import Step, Tape, Value, typed
from jaxnet.core.trees import float_info

Arrays: TypeAlias = dict[int, Any]
"""Operands, by position."""

Call: TypeAlias = tuple[Callable[[Arrays, Arrays], list[Any]], Arrays, Arrays]
"""A function, and its two arguments. It gives only the results that the program uses."""

SYMMETRY_ROUNDINGS = 8
"""How many roundings apart the two halves of a symmetric matrix may be, after a few products."""


def wiring(step: Step) -> tuple[tuple[int | None, ...], tuple[int, ...]]:
    """For each live operand, the first place at which it is passed; and the results in use."""
    sources = (step.operands.index(value) if value.is_live else None for value in step.operands)
    return tuple(sources), tuple(i for i, v in enumerate(step.results) if v.cotangent is not None)


def alone(step: Step) -> Call:
    """The step as a function of its live operands. It serves any step that is wired alike."""
    (sources, used), run = wiring(step), step.operation.run
    given = {i: step.arrays[i] for i in sources if i is not None}

    def function(floats: Arrays, fixed: Arrays) -> list[Any]:
        _require_dtypes(floats, given)
        results = run(*(fixed[i] if s is None else floats[s] for i, s in enumerate(sources)))
        return [results[i] for i in used]

    return function, given, {i: step.arrays[i] for i, s in enumerate(sources) if s is None}


def in_context(step: Step, tape: Tape) -> Call | None:
    """The step as a function of only what the program can move, if that is any less.

    An operand that is computed from the others, such as a matrix's factors, moves with them. An
    entry that no tangent reaches, such as an empty slot of a buffer, stays where it is. A matrix
    that can only be symmetric stays so.
    """
    recipe, free = _recipe(step, tape.steps[: tape.steps.index(step)])
    symmetric = {v for v in free if _is_symmetric(v.array) and _is_symmetric(v.tangent)}
    if recipe == [step] and not symmetric and all(np.all(value.tangent) for value in free):
        return None

    def confined(value: Value, array: Any, rest: Any) -> Any:
        array = (array + array.mT.conj()) / 2 if value in symmetric else array
        return jnp.where(np.asarray(value.tangent) != 0, array, rest)

    # Tangents only suggest these limits. The backward pass must confirm that a gradient outside
    # them never reaches the arguments.
    noises = {value: np.asarray(tape.noise(value.array)) for value in free}
    outside = {v: typed(noise - confined(v, noise, 0), v.array) for v, noise in noises.items()}
    room = sum(
        float_info(value.array.dtype).eps ** 0.5 * np.linalg.norm(_paired(c, value))
        for value, c in outside.items()
    )
    arrived = tape.send_back({value: c for value, c in outside.items() if np.any(c)})
    if not abs(sum(_paired(c, value).sum() for value, c in arrived.items())) <= room:
        return None
    given = {step.operands.index(value): value.array for value in free if np.any(value.tangent)}

    def function(floats: Arrays, _: Arrays) -> list[Any]:
        _require_dtypes(floats, given)
        moved = {step.operands[i]: array for i, array in floats.items()}
        arrays = {value: confined(value, array, value.array) for value, array in moved.items()}
        for link in recipe:
            results = link.operation.run(*(arrays.get(v, v.array) for v in link.operands))
            arrays.update(zip(link.results, results, strict=True))
        return [arrays[value] for value in step.results if value.cotangent is not None]

    return function, given, {}


def _recipe(step: Step, before: list[Step]) -> tuple[list[Step], list[Value]]:
    """The step, after those that compute some of its operands from others; and those others."""
    known, derived = {value for value in step.operands if value.is_live}, []
    for earlier in before:
        live = {value for value in earlier.operands if value.is_live}
        is_plain = not (live and jaxprs.is_rule(earlier.equation))
        if is_plain and live <= known and not known.isdisjoint(earlier.operands):
            derived.append(earlier)
            known.update(earlier.results)
    needed, recipe = set(step.operands), [step]
    for earlier in reversed(derived):
        if not needed.isdisjoint(earlier.results):
            needed = needed.difference(earlier.results).union(earlier.operands)
            recipe.insert(0, earlier)
    return recipe, [v for v in dict.fromkeys(step.operands) if v in needed and v.is_live]


def _is_symmetric(array: Any) -> bool:
    array = np.asarray(array)
    if array.ndim < 2 or not (array.shape[-1] == array.shape[-2] > 1 and np.isfinite(array).all()):
        return False
    room = SYMMETRY_ROUNDINGS * float_info(array.dtype).eps * abs(array).max(initial=0)
    return bool((abs(array - array.mT.conj()) <= room).all())


def _paired(cotangent: Any, value: Value) -> Any:
    return np.asarray(cotangent * value.tangent, complex).real


def _require_dtypes(floats: Arrays, given: Arrays) -> None:
    if any(floats[i].dtype != array.dtype for i, array in given.items()):
        raise TypeError("a traced rule takes only the dtypes that it was traced with")
