"""The one place where the shortcuts are applied, for training, evaluation and prediction."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxnet.core.batches import count_rows
from jaxnet.core.layer import Layer, Mode, Params, walk
from jaxnet.core.loss import Loss
from jaxnet.core.mixed import Mixed
from jaxnet.core.trace import Visit, visited_shapes
from jaxnet.core.trees import Tree, is_traced
from jaxnet.core.validate import require_rows
from jaxnet.fast.chunks import chunk_size, image_part, in_chunks, treats_alone, with_front_in_chunks
from jaxnet.fast.conv import TiledConv
from jaxnet.fast.costs import SWAPPED_ENTRY
from jaxnet.fast.images import needs_images, with_image_twins
from jaxnet.fast.pixels import BATCH_LAST, CHANNELS_LAST, Use
from jaxnet.fast.table import facts, is_sequence_model
from jaxnet.fast.twins import for_gpu, with_fused_head, with_twins

LONGEST_SIDE = 1024
"""The twins' maps on pixels grow with the square of a side, so larger images get no twins."""

FEWEST_IMAGES = 16
"""With fewer, the batch axis is too short to be the innermost loop."""


def fastest(
    compute: Callable[..., Any],
    net: Layer,
    loss: Loss | None,
    params: Params,
    batch: tuple[Tree, Tree, Array | None],
    mode: Mode,
    *,
    trains: bool = False,
    reads_output: bool = True,
) -> Any:
    """`compute(net, loss, x, target, weights)` for a batch of the last three, by the best route.

    Given a loss, the results must add up over parts of the batch. Only if it `trains` does
    `compute` run the backward rules, and unless it `reads_output`, it only passes that to the loss.
    The shortcuts are for code that is compiled for a single CPU or GPU.
    """
    plain = partial(compute, net, loss, *batch)
    if not is_traced((params, batch)) or not jax.sharding.get_abstract_mesh().empty:
        return plain()
    routes = {}
    if (found := _for_cpu(net, loss, params, batch, mode, trains, reads_output)) is not None:
        twin, twin_loss, size = found
        whole = partial(compute, twin, twin_loss)
        is_whole = size == count_rows(batch[0])
        routes["cpu"] = (
            partial(whole, *batch) if is_whole else partial(in_chunks, whole, batch, size)
        )
    if (twins := for_gpu(net, loss, batch[1])) != (net, loss):
        routes["cuda"] = partial(compute, *twins, *batch)
    if not routes:
        return plain()
    plain_once = jax.jit(plain)  # traced here for its error messages, and reused below
    plain_once.eval_shape()
    return lax.platform_dependent(**routes, default=plain_once)


def _for_cpu(
    net: Layer,
    loss: Loss | None,
    params: Params,
    batch: tuple[Tree, Tree, Array | None],
    mode: Mode,
    trains: bool,
    reads_output: bool,
) -> tuple[Layer, Loss | None, int] | None:
    """The twins of the network and the loss, and the examples to take at a time, if any differs."""
    x, twin, twin_loss = batch[0], net, loss
    if not reads_output:
        twin, twin_loss = with_fused_head(twin, loss, batch[1])
    seen = cache(partial(visited_shapes, twin, params, x, mode))
    size = count = count_rows(x)
    has_twins = needs_images(net) and _in_full_precision(net, params, mode)
    if has_twins and not trains and (front := image_part(twin)) and treats_alone(front, mode):
        piece = chunk_size(front, seen(), {}, count)
        twin = with_front_in_chunks(
            twin, front, _for_images(front, seen(), piece / count, mode), piece
        )
    else:
        if facts(loss).per_example and treats_alone(net, mode) and not jax.tree.leaves(mode.state):
            size = chunk_size(twin, seen(), params, count)
        twin = _for_images(twin, seen(), size / count, mode, trains) if has_twins else twin
    twin = with_twins(twin, x)
    return None if size == count and twin == net else (twin, twin_loss, size)


def fastest_output(net: Layer, params: Params, x: Tree, mode: Mode) -> Tree:
    """`net(params, x, mode)` for a batch `x`, by the best route."""

    def output(net: Layer, *_: None) -> Tree:
        return require_rows(x, net(params, x, mode))

    return fastest(output, net, None, params, (x, None, None), mode)


def _in_full_precision(net: Layer, params: Params, mode: Mode) -> bool:
    dtypes = map(jnp.result_type, jax.tree.leaves(params))
    is_mixed = mode.dtype or any(type(layer) is Mixed for layer in walk(net).values())
    return not is_mixed and all(dtype in ("float32", "float64") for dtype in dtypes)


def _for_images(
    net: Layer, seen: dict[str, list[Visit]], share: float, mode: Mode, trains: bool = False
) -> Layer:
    """`net` with its twins in the order that is cheaper, for a `share` of the batch at a time."""

    def cost(twin: Layer) -> float:
        return sum(
            layer.route((round(shape[0] * share), *shape[1:])).cost
            for path, layer in walk(twin).items()
            if isinstance(layer, TiledConv)
            for shape in (visit.input.shape for visit in seen[path])
        )

    images = [
        v.input for p, layer in walk(net).items() if facts(layer).needs_images for v in seen[p]
    ]
    if any(max(image.shape[1:3]) > LONGEST_SIDE for image in images):
        return net
    usual = with_image_twins(net, Use(CHANNELS_LAST, trains))
    # A mask goes by the first two axes, so those must stay where they are.
    may_be_masked = mode.mask is not None or is_sequence_model(net)
    if may_be_masked or not images or min(a.shape[0] for a in images) * share < FEWEST_IMAGES:
        return usual
    turned = with_image_twins(net, Use(BATCH_LAST, trains))
    turning = SWAPPED_ENTRY * share * images[0].size
    return turned if cost(turned) + turning < cost(usual) else usual
