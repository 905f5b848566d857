"""The one place where the shortcuts are applied, for training, evaluation and prediction."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxnet.core.layer import Layer, Mode, Params, walk
from jaxnet.core.loss import Loss
from jaxnet.core.trees import Tree, is_array, is_traced
from jaxnet.core.validate import require_rows
from jaxnet.fast.batch_last import with_batch_last
from jaxnet.fast.chunks import count_chunks, in_chunks
from jaxnet.fast.table import facts
from jaxnet.fast.twins import with_fused_head, with_twins

FEWEST_IMAGES = 4
"""With fewer, the batch axis is too short to be the innermost loop."""

LONGEST_SIDE = 128
"""The twins copy each pixel several times over, which on larger images costs too much memory."""


def fastest(
    compute: Callable[..., Any],
    net: Layer,
    loss: Loss | None,
    params: Params,
    batch: tuple[Tree, Tree, Array | None],
    mode: Mode,
    reads_output: bool = True,
) -> Any:
    """`compute(net, loss, x, target, weights)` for a batch of the last three, by the best route.

    Given a loss, the results must add up over parts of the batch. Unless `compute`
    `reads_output`, it must only pass the output to the loss. The shortcuts are for code that is
    compiled for a single CPU.
    """
    plain = partial(compute, net, loss, *batch)
    if not is_traced((params, batch)) or not jax.sharding.get_abstract_mesh().empty:
        return plain()

    x = batch[0]
    twin, twin_loss = with_batch_last(net) if _suits_batch_last(params, x) else net, loss
    if not reads_output:
        twin, twin_loss = with_fused_head(twin, loss, batch[1])
    twin = with_twins(twin, x)
    separate = all(facts(part).per_example for part in (*walk(net).values(), loss))
    divisible = separate and not jax.tree.leaves((mode.state, mode.mask))
    chunks = count_chunks(net if twin_loss is loss else twin, params, x, mode) if divisible else 1
    if chunks == 1 and twin == net:
        return plain()

    plain_once = jax.jit(plain)  # traced here for its error messages, and reused below
    plain_once.eval_shape()
    fast = partial(compute, twin, twin_loss)
    fast = partial(fast, *batch) if chunks == 1 else partial(in_chunks, fast, batch, chunks)
    return lax.platform_dependent(cpu=fast, default=plain_once)


def fastest_output(net: Layer, params: Params, x: Tree, mode: Mode) -> Tree:
    """`net(params, x, mode)` for a batch `x`, by the best route."""

    def output(net: Layer, *_: None) -> Tree:
        return require_rows(x, net(params, x, mode))

    return fastest(output, net, None, params, (x, None, None), mode)


def _suits_batch_last(params: Params, x: Tree) -> bool:
    return (
        is_array(x)
        and x.ndim == 4
        and len(x) >= FEWEST_IMAGES
        and max(x.shape[1:3]) <= LONGEST_SIDE
        and all(jnp.result_type(p) in ("float32", "float64") for p in jax.tree.leaves(params))
    )
