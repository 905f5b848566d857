"""Compiling quickly, for programs whose compilation would take longer than all their runs."""

from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import get_opaque_trace_state

_UNTRACED = get_opaque_trace_state()


def quick_options() -> dict[str, Any]:
    """XLA's options for it. The code runs about half as fast, and floats may round otherwise."""
    if jax.default_backend() != "cpu":
        return {}
    # jax 0.10 still has XLA's older code generator, which takes a third of the time.
    older = {"xla_cpu_use_fusion_emitters": False} if jax.__version_info__ < (0, 11) else {}
    return {"xla_backend_optimization_level": 0, "xla_cpu_parallel_codegen_split_count": 1} | older


def quick_jit(function: Callable[..., Any], *static: int) -> Callable[..., Any]:
    """`jax.jit` with those options. Inside another trace, it is `function` itself."""
    jitted: list[Callable[..., Any]] = []

    def call(*args: Any) -> Any:
        if get_opaque_trace_state() != _UNTRACED:
            return function(*args)
        if not jitted:  # the options start a backend, which importing must not do
            jitted.append(
                jax.jit(function, static_argnums=static, compiler_options=quick_options())
            )
        return jitted[0](*args)

    return call
