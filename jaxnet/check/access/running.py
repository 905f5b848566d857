"""Traces as compiled code, which is reused for any trace that computes the very same."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import jaxpr_as_fun

from jaxnet.check.programs import jaxprs
from jaxnet.core.digest import SMALL_CONSTANTS, Constants, digest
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
    A program that calls what a digest cannot see into, or closes over large arrays, is not kept.
    """
    known, constants = digest(jaxpr, literal=True), Constants(jaxpr)
    is_light = _entries(jaxpr) <= light * len(list(jaxprs.equations(jaxpr)))
    options = AS_WRITTEN | (quick_options() if is_light else {})
    jitted = jax.jit(jaxpr_as_fun(jaxpr), compiler_options=options)
    if known.complete and constants.size <= SMALL_CONSTANTS:
        slot = _slot(known.sha, is_light)
        if not slot or slot[1].have_changed:
            slot[:] = jitted, constants
        jitted = slot[0]
    return lambda *args: jitted(*jax.tree.leaves(args))


def traced(function: Callable[..., Tree], *example: Tree) -> tuple[Callable[..., Tree], Any]:
    """`function` compiled for arguments like these, and its jaxpr."""
    # The wrapper is new, so that JAX's own caches cannot answer for code that has since changed.
    jaxpr, shapes = jax.make_jaxpr(lambda *args: function(*args), return_shape=True)(*example)
    run, structure = functools.cache(lambda: runner(jaxpr)), jax.tree.structure(shapes)
    return lambda *args: jax.tree.unflatten(structure, run()(*args)), jaxpr


@functools.lru_cache(maxsize=KEPT)
def _slot(sha: bytes, is_light: bool) -> list[Any]:
    """The place for a program's compiled function and its constants, empty at first."""
    return []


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
