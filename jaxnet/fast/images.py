"""Networks rewritten with twins for their image layers, with the channels or the batch last."""

from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any, TypeAlias

from jax import Array

from jaxnet.core.container import StandIn
from jaxnet.core.layer import Layer, Mode, Params
from jaxnet.core.trees import Tree
from jaxnet.fast.conv import TiledConv
from jaxnet.fast.pixels import BATCH_LAST, Use, swapped
from jaxnet.fast.pooling import PoolByEntries
from jaxnet.fast.table import SERIAL, facts
from jaxnet.layers.pooling import MaxPool

Named: TypeAlias = list[tuple[str, Layer]]


def with_image_twins(net: Layer, use: Use) -> Layer:
    """A network with the same function, parameters and state, and twins for its image layers."""
    children = net.named_children().items()
    if type(net) not in SERIAL:
        return net.with_children({name: _in_disguise(child, use) for name, child in children})
    rewritten: Named = []
    for is_plain, group in groupby(children, lambda child: _twin(child[1], use) is None):
        run = list(group)
        # Activations and batch norm take other inputs too, so they cannot open a run.
        while run and (is_plain or not needs_images(run[0][1])):
            name, layer = run.pop(0)
            rewritten.append((name, with_image_twins(layer, use)))
        twins = _fused([(name, _twin(layer, use) or layer) for name, layer in run])
        if run and use.order == BATCH_LAST:
            name = run[0][0]  # and no other child has a slash in its name
            twins = [(f"{name}/in", _SwapAxes()), *twins, (f"{name}/out", _SwapAxes())]
        rewritten += twins
    return net.with_children(dict(rewritten))


def needs_images(layer: Layer) -> bool:
    """Whether `layer` is, or holds, one that takes nothing else."""
    return facts(layer).needs_images or any(map(needs_images, layer.named_children().values()))


def _in_disguise(layer: Layer, use: Use) -> Layer:
    twin = with_image_twins(layer, use)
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
        return swapped(x), None

    def backward(self, params: Params, saved: None, dy: Array) -> tuple[Params, Array]:
        return {}, swapped(dy)


def _twin(layer: Layer, use: Use) -> Layer | None:
    """What stands in for `layer` on images in that order, if anything can."""
    twin, children = facts(layer).on_images(layer, use), layer.named_children()
    twins = {name: made for name, child in children.items() if (made := _twin(child, use))}
    if twin is None or len(twins) < len(children):
        return None
    return twin.with_children(dict(_fused(list(twins.items()))) if type(layer) in SERIAL else twins)


def _fused(run: Named) -> Named:
    """A run of twins with each max pooling as early as it can be, or inside a convolution."""
    twins: Named = []
    for name, twin in run:
        place = len(twins)
        if isinstance(twin, PoolByEntries):
            while place and facts(twins[place - 1][1]).commutes_with_max:
                place -= 1
            conv_name, conv = twins[place - 1] if place else ("", None)
            if twin.plain == MaxPool(2) and isinstance(conv, TiledConv) and conv.can_pool:
                twins[place - 1] = conv_name, replace(conv, pooled=True)
                continue
        twins.insert(place, (name, twin))
    return twins
