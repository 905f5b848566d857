"""Backpropagation laid open: what each layer received and returned."""

from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax

from jaxnet.core.chain import Chain, leaf_layers
from jaxnet.core.layer import Layer, Mode, Params, run_backward, run_forward, snake_name
from jaxnet.core.trees import Tree


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class LayerTrace:
    """One layer's part in a forward and a backward pass.

    It was called with `params`, `input` and `mode`, and returned `output`. Its backward rule
    turned the gradient `doutput` into `dparams` and `dinput`.
    """

    params: Params
    input: Tree
    mode: Mode
    output: Tree
    doutput: Tree
    dparams: Params
    dinput: Tree


def named_layers(net: Layer) -> dict[str, Layer]:
    """The layers of a network by full name. A lone layer goes by its kind."""
    return leaf_layers(net) if isinstance(net, Chain) else {snake_name(net): net}


def trace(
    net: Layer, params: Params, x: Tree, mode: Mode, gradient_at: Callable[[Tree], Tree]
) -> OrderedDict[str, LayerTrace]:
    """Run `net` forward, then backward from `gradient_at(output)`, watching every layer."""
    log: dict[str, LayerTrace] = {}
    watched = {
        name: _Watched(layer, partial(log.__setitem__, name))
        for name, layer in named_layers(net).items()
    }
    net = net.replace(**watched) if isinstance(net, Chain) else watched[snake_name(net)]
    y, saved = run_forward(net, params, x, mode)
    run_backward(net, params, x, saved, gradient_at(y))
    return OrderedDict((name, log[name]) for name in watched)  # JAX sorts a plain dict


@dataclass(frozen=True)
class _Watched(Layer):
    layer: Layer
    tell: Callable[[LayerTrace], None]

    def forward(self, params: Params, x: Tree, mode: Mode) -> tuple[Tree, Any]:
        y, saved = run_forward(self.layer, params, x, mode)
        return y, (x, mode, y, saved)

    def backward(self, params: Params, saved: Any, dy: Tree) -> tuple[Params, Tree]:
        x, mode, y, kept = saved
        dparams, dx = run_backward(self.layer, params, x, kept, dy)
        self.tell(LayerTrace(params, x, mode, y, dy, dparams, dx))
        return dparams, dx
