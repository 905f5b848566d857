"""Networks rewritten so that runs of image layers keep the batch axis last."""

from dataclasses import dataclass, replace
from itertools import groupby
from typing import TypeAlias

import jax.numpy as jnp
from jax import Array

from jaxnet.core.chain import Chain
from jaxnet.core.layer import Layer, Mode, Params, is_builtin
from jaxnet.fast.conv import BatchLastConv
from jaxnet.fast.pixels import apart
from jaxnet.fast.pooling import BatchLastMaxPool, BatchLastMeanPool

Children: TypeAlias = list[tuple[str, Layer]]

_NEED_IMAGES = (BatchLastConv, BatchLastMaxPool, BatchLastMeanPool)


def with_batch_last(net: Layer) -> Layer:
    """A network with the same function, parameters and state, and twins for its image layers."""
    if not (isinstance(net, Chain) and is_builtin(net)):
        return net
    children: Children = []
    for _, group in groupby(net.children, lambda child: _twin(child[1]) is None):
        run = list(group)
        # Activations and batch norm take other inputs too, so they cannot open a run.
        while run and not isinstance(_twin(run[0][1]), _NEED_IMAGES):
            name, layer = run.pop(0)
            children.append((name, with_batch_last(layer)))
        if run:
            name = run[0][0]  # and no other child has a slash in its name
            children += [(f"{name}/in", _SwapAxes()), *_twins(run), (f"{name}/out", _SwapAxes())]
    return net.with_children(children)


@dataclass(frozen=True)
class _SwapAxes(Layer):
    """Exchanges the batch axis and the channel axis of images."""

    def forward(self, params: Params, x: Array, mode: Mode) -> tuple[Array, None]:
        return apart(_swapped, x), None

    def backward(self, params: Params, saved: None, dy: Array) -> tuple[Params, Array]:
        return {}, apart(_swapped, dy)


def _swapped(images: Array) -> Array:
    return jnp.swapaxes(images, 0, 3)


def _twin(layer: Layer) -> Layer | None:
    """What stands in for `layer` on batch-last images, if anything can."""
    if not is_builtin(layer):
        return None
    if layer.reach != "entry":
        return layer.batch_last()
    if not isinstance(layer, Chain):
        return layer
    whole = all(_twin(child) is not None for _, child in layer.children)
    return layer.with_children(_twins(list(layer.children))) if whole else None


def _twins(run: Children) -> Children:
    """The twins of a run, with each max pooling as early as it can be."""
    twins: Children = []
    for name, layer in run:
        twin, place = _twin(layer) or layer, len(twins)
        if isinstance(twin, BatchLastMaxPool):
            while place and twins[place - 1][1].commutes_with_max:
                place -= 1
            conv_name, conv = twins[place - 1] if place else ("", None)
            if twin.halves and isinstance(conv, BatchLastConv) and conv.can_pool:
                twins[place - 1] = conv_name, replace(conv, pooled=True, can_pool=False)
                continue
        twins.insert(place, (name, twin))
    return twins
