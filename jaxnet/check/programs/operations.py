"""One operation of a program, run forwards and backwards. JAX says what a derivative reaches.

A list of tangents, cotangents or gradients holds None wherever JAX has a symbolic zero.
"""

from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial, wraps
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import jaxpr_as_fun
from jax.sharding import PartitionSpec

from jaxnet.check.attempts import Refusal, scope, users_code
from jaxnet.check.programs.jaxprs import is_rule, without_rules
from jaxnet.check.programs.running import jitted
from jaxnet.core.programs import parts
from jaxnet.core.programs.jitted import signature
from jaxnet.core.programs.primitives import Equation, Jaxpr, is_ref, programs_of
from jaxnet.core.programs.walk import interpret
from jaxnet.core.trees import combine, partition


@dataclass(frozen=True)
class Operation:
    """A function from arrays to a sequence of arrays. Those with equal keys share compiled code."""

    key: Hashable
    run: Callable[..., Sequence[Any]] = field(compare=False)
    holds_programs: bool = field(default=False, compare=False)

    def __call__(self, *arrays: Any) -> Any:
        """The results. Left to itself, JAX would compile each new trace anew, and keep it."""
        if self.holds_programs:
            with suppress(Refusal):  # NumPy code in a primitive cannot be compiled
                return _run(self, *arrays)
        with users_code():
            return self.run(*arrays)


def operation_of(equation: Equation, shard_map: Equation | None) -> Operation:
    """An equation as a pure function. It takes a ref's contents, and returns them as results."""
    refs = [i for i, atom in enumerate(equation.invars) if is_ref(atom.aval)]

    def run(*arrays: Any) -> list[Any]:
        operands = [jax.new_ref(a) if i in refs else a for i, a in enumerate(arrays)]
        return parts.apply(equation, operands) + [jax.freeze(operands[i]) for i in refs]

    key = parts.operation_key(equation), tuple(refs)
    if shard_map is None:
        return Operation(key, run, bool(programs_of(equation)))
    results = [*equation.outvars, *(equation.invars[i] for i in refs)]
    return on_shards(shard_map, Operation(key, run), equation.invars, results)


def one_at_a_time(jaxpr: Jaxpr, operands: Sequence[Any]) -> list[Any]:
    """A program's results as JAX gives them outside `jit`, which may simplify a NaN away."""

    def run(equation: Equation, arrays: list[Any]) -> Any:
        if is_rule(equation) and (body := parts.called(equation)):
            return one_at_a_time(body, arrays)
        if programs_of(equation) and not any(is_ref(atom.aval) for atom in equation.invars):
            return operation_of(equation, None)(*arrays)
        with users_code():
            return parts.apply(equation, arrays)

    return interpret(jaxpr, operands, run, lambda array, _: array)


def on_shards(
    shard_map: Equation, operation: Operation, operands: Sequence[Any], results: Sequence[Any]
) -> Operation:
    """An operation inside a `shard_map`, as one on whole arrays.

    Each operand and result is given as a variable of the body, whose shards are stacked on a new
    last axis, or as the `PartitionSpec` with which it enters or leaves.
    """
    _, mesh, axes, typed, *_ = parts.shards_of(shard_map)

    def spec(item: Any) -> PartitionSpec:
        if isinstance(item, PartitionSpec):
            return item
        varying = tuple(sorted(parts.varying_axes(item.aval) if typed else axes))
        return PartitionSpec(*[None] * item.aval.ndim, varying or None)

    def each(change: Callable[[Any], Any], arrays: Any, items: Any) -> tuple[Any, ...]:
        pairs = zip(arrays, items, strict=True)
        return tuple(a if isinstance(item, PartitionSpec) else change(a) for a, item in pairs)

    def run(*arrays: Any) -> tuple[Any, ...]:
        local = operation.run(*each(lambda a: a[..., 0], arrays, operands))
        return each(lambda a: jnp.expand_dims(a, -1), local, results)

    ins, outs = tuple(map(spec, operands)), tuple(map(spec, results))
    whole = jax.shard_map(
        run, mesh=mesh, in_specs=ins, out_specs=outs, axis_names=axes, check_vma=typed
    )
    return Operation((operation, mesh, ins, outs, typed), jax.jit(whole))


def plain(operation: Operation) -> Operation:
    """The operation with its rules taken out."""

    def run(*arrays: Any) -> Any:
        return jaxpr_as_fun(without_rules(jax.make_jaxpr(operation.run)(*arrays)))(*arrays)

    return Operation((plain, operation), run)


def _compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function(operation, *arrays)`, traced once in a check for each operation and types."""

    @wraps(function)
    def call(operation: Operation, *arrays: Any) -> Any:
        key, known = (
            (function, operation, signature(*jax.tree.flatten(arrays))),
            scope().programs,
        )
        if key not in known:
            known[key] = jitted(partial(function, operation), *arrays)[0]
        return known[key](*arrays)

    return call


@_compiled
def _run(operation: Operation, *arrays: Any) -> Any:
    return list(operation.run(*arrays))


@_compiled
def push(operation: Operation, arrays: list[Any], tangents: list[Any]) -> tuple[Any, list[Any]]:
    """The results, and their tangents."""
    zeros: list[Any] = []

    def note(primals: Any, tangents: Any) -> Any:
        zeros.extend(isinstance(tangent, SymbolicZero) for tangent in tangents[0])
        return primals[0], tangents[0]

    spy = jax.custom_jvp(lambda results: results)
    spy.defjvp(note, symbolic_zeros=True)

    def function(live: list[Any]) -> tuple[Any, Any]:
        results = list(operation.run(*combine(live, arrays)))
        return spy(partition(results)[0]), results

    _, moved, results = jax.jvp(function, [_where(tangents, arrays)], [tangents], has_aux=True)
    return results, _without(zeros, moved)


@_compiled
def pull(operation: Operation, arrays: list[Any], live: list[Any], cotangents: list[Any]) -> Any:
    """The gradients of the operands for which `live` is not None."""
    zeros: list[Any] = []

    def note(_: None, gradients: list[Any]) -> tuple[list[Any]]:
        zeros.extend(isinstance(gradient, SymbolicZero) for gradient in gradients)
        return (gradients,)

    spy = jax.custom_vjp(lambda operands: operands)
    spy.defvjp(lambda operands: ([a and a.value for a in operands], None), note, True)

    def function(live: list[Any]) -> list[Any]:
        return _where(cotangents, operation.run(*combine(spy(live), arrays)))

    return _without(zeros, jax.vjp(function, _where(live, arrays))[1](cotangents)[0])


def _where(marks: Sequence[Any], arrays: Sequence[Any]) -> list[Any]:
    return [None if mark is None else a for mark, a in zip(marks, arrays, strict=True)]


def _without(zeros: list[bool], arrays: list[Any]) -> list[Any]:
    """None for each symbolic zero. A spy that was never called saw nothing else."""
    zeros = zeros or [True] * len(arrays)
    return [None if zero else a for zero, a in zip(zeros, arrays, strict=True)]
