"""What the shortcuts know of each built-in layer and loss.

The table goes by exact type. A subclass may compute anything, so it is never moved or replaced.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from jaxnet.core.chain import Chain
from jaxnet.core.layer import Layer, walk
from jaxnet.core.mixed import Mixed
from jaxnet.fast.attention import BlockedAttend
from jaxnet.fast.conv import TiledConv
from jaxnet.fast.cudnn import CudnnAttend
from jaxnet.fast.gelu import ErfGelu
from jaxnet.fast.norm import BatchLastNorm, ChannelsLastNorm
from jaxnet.fast.pixels import BATCH_LAST, Use
from jaxnet.fast.pooling import LARGEST_WINDOW, MeanByEntries, PoolByEntries
from jaxnet.fast.recurrent import HoistedLstm
from jaxnet.fast.softmax import LeanSoftmaxCrossEntropy
from jaxnet.layers import (
    activations,
    attention,
    branches,
    conv,
    dense,
    dropout,
    losses,
    norm,
    pooling,
    recurrent,
    sequences,
    tied,
)


def _none(layer: Layer, use: Use) -> None:
    return None


@dataclass(frozen=True)
class Facts:
    """What is known of one class. Of a container it holds apart from the children.

    Attributes:
        per_example: An example gets the same output in any batch.
        per_example_in_evaluation: That holds outside training.
        commutes_with_max: Max pooling gives the same values and gradients before it as after it.
        needs_images: It refuses any other input.
        on_images: Makes its twin for images in either order, if it has one.
        on_sequences: It marks a network as a sequence model.
        on_cpu, on_gpu: Make the twin that stands in for it there, in a sequence model.
    """

    per_example: bool = False
    per_example_in_evaluation: bool = False
    commutes_with_max: bool = False
    needs_images: bool = False
    on_images: Callable[[Any, Use], Layer | None] = _none
    on_sequences: bool = False
    on_cpu: Callable[[Any], Any] | None = None
    on_gpu: Callable[[Any], Any] | None = None


def _sliding(twin: Callable[[Any, Use], Layer], window: str) -> Facts:
    def on_images(layer: Layer, use: Use) -> Layer | None:
        return twin(layer, use) if math.prod(getattr(layer, window)) <= LARGEST_WINDOW else None

    return Facts(per_example=True, needs_images=True, on_images=on_images)


def _itself(layer: Layer, use: Use) -> Layer:
    return layer


def _norm(layer: norm.BatchNorm, use: Use) -> Layer:
    if use.order == BATCH_LAST:
        return BatchLastNorm(layer)
    return ChannelsLastNorm(eps=layer.eps, momentum=layer.momentum) if use.trains else layer


def _mean(layer: pooling.MeanPool, use: Use) -> Layer:
    return MeanByEntries(layer, use.order)


def _erf_gelu(layer: activations.Gelu) -> Layer:
    return ErfGelu(approximate=layer.approximate)


def _fused_attend(layer: attention.Attend) -> Layer:
    return CudnnAttend(layer, otherwise=BlockedAttend(layer, on_gpu=True))


_PER_ENTRY = Facts(per_example=True, on_images=_itself)
_PER_EXAMPLE = Facts(per_example=True)
_ON_SEQUENCES = Facts(per_example=True, on_sequences=True)

TABLE: dict[type, Facts] = {
    Chain: _PER_ENTRY,
    branches.Residual: _PER_ENTRY,
    branches.Sum: _PER_ENTRY,
    branches.Product: _PER_ENTRY,
    branches.Concatenate: _PER_EXAMPLE,
    tied.Tied: _PER_ENTRY,
    activations.Relu: Facts(per_example=True, commutes_with_max=True, on_images=_itself),
    activations.LeakyRelu: _PER_ENTRY,
    activations.Gelu: Facts(per_example=True, on_images=_itself, on_cpu=_erf_gelu),
    activations.Silu: _PER_ENTRY,
    activations.Sigmoid: _PER_ENTRY,
    activations.Tanh: _PER_ENTRY,
    activations.Softmax: _PER_EXAMPLE,
    dense.Dense: _PER_EXAMPLE,
    dense.Flatten: _PER_EXAMPLE,
    conv.Conv: _sliding(lambda layer, use: TiledConv(layer, *use), "kernel"),
    pooling.MaxPool: _sliding(lambda layer, use: PoolByEntries(layer, use.order), "window"),
    pooling.MeanPool: Facts(per_example=True, needs_images=True, on_images=_mean),
    pooling.PyramidPool: _PER_EXAMPLE,
    norm.LayerNorm: _PER_EXAMPLE,
    norm.BatchNorm: Facts(per_example_in_evaluation=True, on_images=_norm),
    dropout.Dropout: Facts(per_example_in_evaluation=True),
    norm.RmsNorm: _PER_EXAMPLE,
    sequences.Embedding: _ON_SEQUENCES,
    sequences.Positions: _ON_SEQUENCES,
    sequences.LastPosition: _ON_SEQUENCES,
    sequences.Padded: _ON_SEQUENCES,
    attention.Attention: Facts(on_sequences=True),
    attention.Attend: Facts(on_cpu=BlockedAttend, on_gpu=_fused_attend),
    recurrent.Recurrent: Facts(on_sequences=True),
    recurrent.Lstm: Facts(
        on_sequences=True, on_cpu=HoistedLstm, on_gpu=partial(HoistedLstm, on_gpu=True)
    ),
    recurrent.Gru: Facts(on_sequences=True),
    losses.MeanSquaredError: _PER_EXAMPLE,
    losses.SoftmaxCrossEntropy: Facts(per_example=True, on_gpu=lambda _: LeanSoftmaxCrossEntropy()),
    losses.SigmoidCrossEntropy: _PER_EXAMPLE,
    losses.CrossEntropy: _PER_EXAMPLE,
    losses.BinaryCrossEntropy: _PER_EXAMPLE,
}

SERIAL = (Chain, branches.Residual, tied.Tied, sequences.Padded)
"""The containers in which each child feeds the next, so that neighbours can be rearranged."""


def facts(thing: object) -> Facts:
    """What is known of a layer or a loss, which is nothing unless its class is in the table."""
    if type(thing) is Mixed:  # its twins are those of the layer inside, and none is for images
        return replace(facts(thing.plain), on_images=_none, on_cpu=None, on_gpu=None)
    return TABLE.get(type(thing), Facts())


def is_sequence_model(net: Layer) -> bool:
    """Whether any layer of `net` is known to work on sequences."""
    return any(facts(part).on_sequences for part in walk(net).values())
