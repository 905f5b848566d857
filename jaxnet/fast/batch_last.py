"""Networks rewritten so that runs of image layers keep the batch axis last."""

from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any, TypeAlias

import jax.numpy as jnp
from jax import Array

from jaxnet.core.container import StandIn
from jaxnet.core.layer import Layer, Mode, Params
from jaxnet.core.trees import Tree
from jaxnet.fast.apart import apart
from jaxnet.fast.conv import BatchLastConv
from jaxnet.fast.pooling import BatchLastMaxPool
from jaxnet.fast.table import SERIAL, facts
from jaxnet.layers.pooling import MaxPool

Run: TypeAlias = list[tuple[str, Layer]]


def with_batch_last(net: Layer) -> Layer:
    """A network with the same function, parameters and state, and twins for its image layers."""
    children = net.named_children().items()
    if type(net) not in SERIAL:
        return net.with_children({name: _in_disguise(child) for name, child in children})
    rewritten: Run = []
    for is_plain, group in groupby(children, lambda child: _twin(child[1]) is None):
        run = list(group)
        # Activations and batch norm take other inputs too, so they cannot open a run.
        while run and (is_plain or not _needs_images(run[0][1])):
            name, layer = run.pop(0)
            rewritten.append((name, with_batch_last(layer)))
        if run:
            name = run[0][0]  # and no other child has a slash in its name
            rewritten += [(f"{name}/in", _SwapAxes()), *_twins(run), (f"{name}/out", _SwapAxes())]
    return net.with_children(dict(rewritten))


def _in_disguise(layer: Layer) -> Layer:
    twin = with_batch_last(layer)
    return layer if twin == layer else _Rewritten(layer, twin)


@dataclass(frozen=True)
class _Rewritten(StandIn):
    """Runs `twin`, and shows a container that looks inside it the children that it expects."""

    twin: Layer

    def forward(self, params: Params, x: Tree, mode: Mode) -> tuple[Tree, Any]:
        return self.twin.forward(params, x, mode)

    def backward(self, params: Params, saved: Any, dy: Tree) -> tuple[Params, Tree]:
        return self.twin.backward(params, saved, dy)

    def next_state(self, state: Tree, saved: Any) -> Tree:
        return self.twin.next_state(state, saved)


@dataclass(frozen=True)
class _SwapAxes(Layer):
    """Exchanges the batch axis and the channel axis of images."""

    def forward(self, params: Params, x: Array, mode: Mode) -> tuple[Array, None]:
        return apart(_swapped, x), None

    def backward(self, params: Params, saved: None, dy: Array) -> tuple[Params, Array]:
        return {}, apart(_swapped, dy)


def _swapped(images: Array) -> Array:
    return jnp.swapaxes(images, 0, 3)


def _needs_images(layer: Layer) -> bool:
    return facts(layer).needs_images or any(map(_needs_images, layer.named_children().values()))


def _twin(layer: Layer) -> Layer | None:
    """What stands in for `layer` on batch-last images, if anything can."""
    twin, children = facts(layer).batch_last(layer), layer.named_children()
    twins = {name: made for name, child in children.items() if (made := _twin(child)) is not None}
    if twin is None or len(twins) < len(children):
        return None
    return twin.with_children(dict(_fused(list(twins.items()))) if type(layer) in SERIAL else twins)


def _twins(run: Run) -> Run:
    return _fused([(name, _twin(layer) or layer) for name, layer in run])


def _fused(run: Run) -> Run:
    """A run of twins with each max pooling as early as it can be, or inside a convolution."""
    twins: Run = []
    for name, twin in run:
        place = len(twins)
        if isinstance(twin, BatchLastMaxPool):
            while place and facts(twins[place - 1][1]).commutes_with_max:
                place -= 1
            conv_name, conv = twins[place - 1] if place else ("", None)
            if twin.plain == MaxPool(2) and isinstance(conv, BatchLastConv) and conv.can_pool:
                twins[place - 1] = conv_name, replace(conv, pooled=True)
                continue
        twins.insert(place, (name, twin))
    return twins
