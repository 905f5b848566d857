"""Traces as compiled code, which is reused for any trace that computes the very same."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import jax
from jax.extend.core import jaxpr_as_fun

from jaxnet.check.programs import jaxprs
from jaxnet.core.digest import Constants, digest
from jaxnet.core.quick import quick_options
from jaxnet.core.trees import Tree

AS_WRITTEN = {"xla_allow_excess_precision": False}
"""XLA may skip a rounding in one program and keep it in the next. A check keeps them all."""

KEPT = 64
"""How many programs outlive their checks. Each holds memory, and up to a few hundred of the 65,530
memory maps that Linux allows a process."""

LIGHT = 4096
"""With no more entries than this for each operation, a check's few hundred runs of a program take
less time than optimising it would."""

ITERATIONS = 32
"""How often a loop without a fixed length is taken to run."""


def runner(jaxpr: jaxprs.Jaxpr, light: int = LIGHT) -> Callable[..., list[Any]]:
    """A closed jaxpr as a compiled function of the leaves of its arguments.

    The key is a digest of the operations and constants, so code that has changed is never served.
    A program that calls what a digest cannot see into is compiled afresh.
    """
    known, equations = digest(jaxpr, literal=True), list(jaxprs.equations(jaxpr))
    trace = _Trace(known.sha, _entries(jaxpr) <= light * len(equations), jaxpr)
    is_kept = known.complete and not _kept(trace)[1].have_changed
    jitted = _kept(trace)[0] if is_kept else _compiled(trace)
    return lambda *args: jitted(*jax.tree.leaves(args))


def traced(function: Callable[..., Tree], *example: Tree) -> tuple[Callable[..., Tree], Any]:
    """`function` compiled for arguments like these, and its jaxpr."""
    # The wrapper is new, so that JAX's own caches cannot answer for code that has since changed.
    jaxpr, shapes = jax.make_jaxpr(lambda *args: function(*args), return_shape=True)(*example)
    run, structure = functools.cache(lambda: runner(jaxpr)), jax.tree.structure(shapes)
    return lambda *args: jax.tree.unflatten(structure, run()(*args)), jaxpr


@dataclass(frozen=True)
class _Trace:
    sha: bytes
    is_light: bool
    jaxpr: jaxprs.Jaxpr = field(compare=False)


@functools.lru_cache(maxsize=KEPT)
def _kept(trace: _Trace) -> tuple[Any, Constants]:
    return _compiled(trace), Constants(trace.jaxpr)


def _compiled(trace: _Trace) -> Any:
    options = AS_WRITTEN | (quick_options() if trace.is_light else {})
    return jax.jit(jaxpr_as_fun(trace.jaxpr), compiler_options=options)


def _entries(jaxpr: jaxprs.Jaxpr) -> float:
    """About how many numbers one run computes."""
    total = 0.0
    for equation in jaxpr.eqns:
        name, inner = equation.primitive.name, jaxprs.programs_in(equation)
        runs = equation.params["length"] if name == "scan" else 1
        runs *= ITERATIONS if name in ("while", "pallas_call") else 1
        own = sum(getattr(result.aval, "size", 0) for result in equation.outvars)
        total += own + runs * sum(map(_entries, inner))
    return total
