"""The user's code as a trace, and a trace as compiled code."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import jax
from jax.extend.core import jaxpr_as_fun
from jax.extend.core import primitives as p

from jaxnet.check.attempts import scope, users_code
from jaxnet.core.programs.parts import scan_of
from jaxnet.core.programs.primitives import Jaxpr, Trait, has, programs_of
from jaxnet.core.programs.store import is_transformed, quick_options, shared_code
from jaxnet.core.programs.walk import equations
from jaxnet.core.trees import Tree

AS_WRITTEN = {"xla_allow_excess_precision": False}
"""XLA may skip a rounding in one program and keep it in the next. A check keeps them all."""

LIGHT = 4096
"""With no more entries than this for each operation, a check's few hundred runs of a program take
less time than optimising it would."""

ITERATIONS = 32
"""How often a loop without a fixed length is taken to run."""

_tracing_for = jax.make_user_context()  # type: ignore[no-untyped-call, unused-ignore]


@contextmanager
def afresh() -> Iterator[None]:
    """Where the user's code is traced, or run without a trace, as it is now.

    JAX keeps the trace of a function that was once handed to `jit` or `scan`, though a rule that it
    calls has since been redefined. Under a context of the check's own, it has none to reuse.
    """
    with _tracing_for(scope().token), users_code():
        yield


def fresh_jaxpr(function: Callable[..., Tree], *example: Tree) -> tuple[Jaxpr, Tree]:
    """The jaxpr of the user's code, and the shapes of its results."""
    with afresh():
        return jax.make_jaxpr(lambda *args: function(*args), return_shape=True)(*example)


def jitted(function: Callable[..., Tree], *example: Tree) -> tuple[Callable[..., Tree], Jaxpr]:
    """The user's code compiled for arguments like these, and its jaxpr."""
    jaxpr, shapes = fresh_jaxpr(function, *example)
    run, structure = runner(jaxpr), jax.tree.structure(shapes)
    return lambda *args: jax.tree.unflatten(structure, run(*args)), jaxpr


def runner(jaxpr: Jaxpr, light: int = LIGHT) -> Callable[..., list[Any]]:
    """A closed jaxpr as a function of the leaves of its arguments, compiled at its first call."""

    @functools.cache
    def compiled() -> Any:
        is_light = _entries(jaxpr) <= light * len(list(equations(jaxpr)))
        return shared_code(jaxpr, AS_WRITTEN | (quick_options() if is_light else {})).value

    def run(*args: Tree) -> Any:
        code = jaxpr_as_fun(jaxpr) if is_transformed() else compiled()
        with users_code():
            return jax.block_until_ready(code(*jax.tree.leaves(args)))

    return run


def _entries(jaxpr: Jaxpr) -> float:
    """About how many numbers one run computes."""
    total = 0.0
    for equation in jaxpr.eqns:
        runs = len(scan_of(equation).order) if equation.primitive is p.scan_p else 1
        runs *= ITERATIONS if equation.primitive is p.while_p or has(equation, Trait.KERNEL) else 1
        own = sum(getattr(result.aval, "size", 0) for result in equation.outvars)
        total += own + runs * sum(map(_entries, programs_of(equation)))
    return total
