"""A library's kernel, made to work under every transformation that the plain rule works under."""

from collections.abc import Callable
from typing import Any

import jax
from jax import Array
from jax.custom_batching import sequential_vmap
from jax.custom_derivatives import zero_from_primal
from jax.extend.core import jaxpr_as_fun

from jaxnet.core.trees import Tree, refill


def transformable(
    kernel: Callable[..., tuple[Array, Tree]], plain: Callable[..., Array], *args: Tree
) -> tuple[Array, Tree]:
    """`kernel(*args)`, which gives the array `plain(*args)` and whatever it saves beside that.

    Under `vmap` it runs once for each member. Its derivatives, of any order, are those of `plain`,
    and what it saves has none.
    """
    jaxpr, results = jax.make_jaxpr(kernel, return_shape=True)(*args)
    run = jax.custom_jvp(sequential_vmap(jaxpr_as_fun(jaxpr)))

    @run.defjvp
    def tangents(primals: Any, changes: Any) -> Any:
        y, *saved = run(*primals)
        _, dy = jax.jvp(lambda *leaves: plain(*refill(args, leaves)), primals, changes)
        return [y, *saved], [dy.astype(y.dtype), *map(zero_from_primal, saved)]

    return refill(results, jax.jit(run)(*jax.tree.leaves(args)))  # type: ignore[no-any-return]
