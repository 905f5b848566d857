"""Which shortcuts apply to one pass forward and back."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxnet.core.layer import Layer, Mode, Params, is_builtin
from jaxnet.core.loss import Loss
from jaxnet.core.trees import Tree, is_array, is_traced
from jaxnet.fast.batch_last import with_batch_last
from jaxnet.fast.chunks import count_chunks, in_chunks, is_per_example

FEWEST_IMAGES = 4
"""With fewer, the batch axis is too short to be the innermost loop."""

LONGEST_SIDE = 128
"""The twins copy each pixel several times over, which on larger images costs too much memory."""


def fastest(
    both_ways: Callable[..., Any],
    net: Layer,
    loss: Loss,
    params: Params,
    batch: tuple[Tree, Tree],
    mode: Mode,
) -> Any:
    """`both_ways(net, batch)`, which is `((mean loss, next state), gradient)`, by the best route.

    The shortcuts are for code that is compiled for a single CPU. See `in_chunks` for the third
    argument of `both_ways`.
    """
    plain = partial(both_ways, net, batch)
    if not is_traced((params, batch)) or not jax.sharding.get_abstract_mesh().empty:
        return plain()

    x = batch[0]
    twin = with_batch_last(net) if _suits_batch_last(params, x) else net
    divisible = is_per_example(net) and is_builtin(loss) and not jax.tree.leaves(mode.state)
    chunks = count_chunks(net, params, x, mode) if divisible else 1
    if chunks == 1 and twin == net:
        return plain()

    jax.eval_shape(plain)  # the plain rules have the error messages
    if chunks == 1:
        return lax.platform_dependent(cpu=partial(both_ways, twin, batch), default=plain)
    fast = partial(in_chunks, partial(both_ways, twin), batch, chunks)
    return lax.platform_dependent(cpu=fast, default=plain)


def _suits_batch_last(params: Params, x: Tree) -> bool:
    return (
        is_array(x)
        and x.ndim == 4
        and len(x) >= FEWEST_IMAGES
        and max(x.shape[1:3]) <= LONGEST_SIDE
        and all(jnp.result_type(p) in ("float32", "float64") for p in jax.tree.leaves(params))
    )
