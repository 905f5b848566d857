"""One operation of a program, run forwards and backwards. JAX says what a derivative reaches.

A list of tangents, cotangents or gradients holds None wherever JAX has a symbolic zero.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jax.sharding import PartitionSpec

from jaxnet.check.programs import jaxprs
from jaxnet.check.programs.jaxprs import Equation
from jaxnet.core.trees import combine, partition


@dataclass(frozen=True)
class Operation:
    """A function from arrays to a sequence of arrays. Those with equal keys share compiled code."""

    key: Hashable
    run: Callable[..., Sequence[Any]] = field(compare=False)


def operation_of(equation: Equation, shard_map: Equation | None) -> Operation:
    """An equation as a pure function. It takes a ref's contents, and returns them as results."""
    if donated := equation.params.get("donated_invars"):  # A tape needs its arrays again.
        equation = equation.replace(
            params=equation.params | {"donated_invars": (False,) * len(donated)}
        )
    refs = [i for i, atom in enumerate(equation.invars) if is_ref(atom.aval)]

    def run(*arrays: Any) -> list[Any]:
        operands = [jax.new_ref(a) if i in refs else a for i, a in enumerate(arrays)]
        return jaxprs.apply(equation, operands) + [jax.freeze(operands[i]) for i in refs]

    key: Hashable = (equation.primitive, tuple(equation.params.items()), equation.ctx, tuple(refs))
    if (
        jaxprs.is_rule(equation) or "_prim" in equation.params
    ):  # Its parameters need not be hashable.
        key = equation
    if shard_map is None:
        return Operation(key, run)
    results = [*equation.outvars, *(equation.invars[i] for i in refs)]
    return on_shards(shard_map, Operation(key, run), equation.invars, results)


def on_shards(
    shard_map: Equation, operation: Operation, operands: Sequence[Any], results: Sequence[Any]
) -> Operation:
    """An operation inside a `shard_map`, as one on whole arrays.

    Each operand and result is given as a variable of the body, whose shards are stacked on a new
    last axis, or as the `PartitionSpec` with which it enters or leaves.
    """
    params = shard_map.params
    axes, typed = params["newly_manual_axes"], params["check_vma"]

    def spec(item: Any) -> PartitionSpec:
        if isinstance(item, PartitionSpec):
            return item
        varying = tuple(sorted(item.aval.manual_axis_type.varying if typed else axes))
        return PartitionSpec(*[None] * item.aval.ndim, varying or None)

    def each(change: Callable[[Any], Any], arrays: Any, items: Any) -> tuple[Any, ...]:
        pairs = zip(arrays, items, strict=True)
        return tuple(a if isinstance(item, PartitionSpec) else change(a) for a, item in pairs)

    def run(*arrays: Any) -> tuple[Any, ...]:
        local = operation.run(*each(lambda a: a[..., 0], arrays, operands))
        return each(lambda a: jnp.expand_dims(a, -1), local, results)

    ins, outs = tuple(map(spec, operands)), tuple(map(spec, results))
    whole = jax.shard_map(
        run, mesh=params["mesh"], in_specs=ins, out_specs=outs, axis_names=axes, check_vma=typed
    )
    return Operation((operation, params["mesh"], ins, outs, typed), jax.jit(whole))


def plain(operation: Operation) -> Operation:
    """The operation with its rules taken out."""

    def run(*arrays: Any) -> list[Any]:
        return jaxprs.without_rules(jax.make_jaxpr(operation.run)(*arrays))(*arrays)

    return Operation((plain, operation), run)


def is_ref(aval: Any) -> bool:
    """Whether this is the type of a mutable array."""
    return isinstance(aval, jax.ref.AbstractRef)


@partial(jax.jit, static_argnums=0)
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


@partial(jax.jit, static_argnums=0)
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
