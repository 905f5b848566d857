"""Sequence models rewritten with their layers' twins."""

from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import jax
import numpy as np

from jaxnet.core.container import StandIn
from jaxnet.core.layer import Layer, Mode, Params
from jaxnet.core.loss import Loss
from jaxnet.core.mixed import Mixed
from jaxnet.core.trees import Tree, is_array
from jaxnet.fast.head import FEWEST_CLASSES, FEWEST_ROWS, FusedHead
from jaxnet.fast.recurrent import HoistedLstm
from jaxnet.fast.table import SERIAL, facts, is_sequence_model
from jaxnet.layers.branches import Residual
from jaxnet.layers.dense import Dense
from jaxnet.layers.losses import SoftmaxCrossEntropy
from jaxnet.layers.sequences import Embedding


def with_twins(net: Layer, x: Tree) -> Layer:
    """A network with the same function, parameters and state. Only a sequence model changes."""
    if not is_sequence_model(net):
        return net
    return _twinned(net, tokens=max(map(np.size, jax.tree.leaves(x))))


def for_gpu(net: Layer, loss: Loss | None, target: Tree) -> tuple[Layer, Loss | None]:
    """A network and a loss with the GPU's twins. The loss has one if its logits may be many."""
    if not is_sequence_model(net) and not _headless(
        net.plain if type(net) is Mixed else net, target
    ):
        return net, loss
    make = facts(loss).on_gpu
    return _twinned(net, tokens=0, on_gpu=True), make(loss) if make else loss


def with_fused_head(net: Layer, loss: Loss | None, target: Tree) -> tuple[Layer, Loss | None]:
    """A network and a loss with the same value, in which the loss applies a wide last layer."""
    if type(loss) is SoftmaxCrossEntropy and (headless := _headless(net, target)):
        return headless, FusedHead()
    return net, loss


def _twinned(layer: Layer, tokens: int, on_gpu: bool = False) -> Layer:
    """`layer` with twins. An LSTM takes over an embedding with fewer rows than `tokens`."""
    if type(layer) is Mixed:
        return replace(layer, plain=_twinned(layer.plain, tokens, on_gpu))
    children = layer.named_children()
    if make := facts(layer).on_gpu if on_gpu else facts(layer).on_cpu:
        # A twin knows the children that its layer comes with, and none that were swapped in.
        return make(layer) if not children or children == replace(layer).named_children() else layer
    twins = {name: _twinned(child, tokens, on_gpu) for name, child in children.items()}
    for first, second in pairwise(children if type(layer) in SERIAL else ()):
        table, twin = children[first], twins[second]
        if type(table) is Embedding and table.count < tokens and isinstance(twin, HoistedLstm):
            twins[first], twins[second] = _Postponed(table), replace(twin, embedding=table)
    return layer.with_children(twins)


def _headless(layer: Layer, target: Tree) -> Layer | None:
    """`layer` with its last dense layer postponed, if that is wide and the targets are labels."""
    if type(layer) is Dense:
        is_wide = layer.features >= FEWEST_CLASSES
        are_labels = is_array(target) and target.shape[-1] != layer.features
        return _Postponed(layer) if is_wide and are_labels and target.size > FEWEST_ROWS else None
    children = layer.named_children()
    if type(layer) not in SERIAL or type(layer) is Residual or not children:
        return None
    name = list(children)[-1]
    last = _headless(children[name], target)
    return last and layer.with_children(children | {name: last})


@dataclass(frozen=True)
class _Postponed(StandIn):
    """Hands its parameters and its input to what comes next, which does its work for it."""

    def forward(self, params: Params, x: Tree, mode: Mode) -> tuple[Tree, Any]:
        return (params, x), None

    def backward(self, params: Params, saved: None, dy: Tree) -> tuple[Params, Tree]:
        return dy[0], dy[1]
