"""Layers one after another."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Self, TypeAlias

import jax
import numpy as np
from jax import Array

from jaxnet.core.arrays import as_arrays
from jaxnet.core.container import Container, inside, without_empty
from jaxnet.core.layer import (
    Layer,
    LayerError,
    Mode,
    Output,
    Params,
    is_builtin,
    require_layer,
    snake_name,
    walk,
)
from jaxnet.core.mixed import Mixed
from jaxnet.core.trees import Tree, on_device

Children: TypeAlias = tuple[tuple[str, Layer], ...]


@dataclass(frozen=True)
class Group(Container):
    """A container of any number of named layers, without parameters of its own."""

    children: Children

    def named_children(self) -> dict[str, Layer]:
        return dict(self.children)

    def with_children(self, children: Mapping[str, Layer]) -> Self:
        return self._with_fields(children=tuple(children.items()))

    def check_params(self, params: Params, x: Tree) -> None:
        super().check_params(params, x)
        names = list(self.named_children())
        if strangers := [name for name in without_empty(params) if name not in names]:
            raise LayerError(self, f"params has {strangers}, but the layers are {names}")


@dataclass(frozen=True)
class Chain(Group):
    """y = fₙ(…f₂(f₁(x))), so the gradient passes through the children in reverse."""

    def init(self, key: Array, x: Tree) -> Params:
        params, x = {}, as_arrays("x", x)
        for position, (name, layer) in enumerate(self.children):
            params[name] = self.init_child(name, key, x)
            # The `init` of a user's layer may read the values of its input. Ours go by shape.
            later = (part for _, child in self.children[position:] for part in walk(child).values())
            with inside(name):
                arguments = params[name], x, Mode(key, layer.init_state(params[name]))
                if all(map(is_builtin, later)):
                    y = jax.eval_shape(layer, *arguments)  # spares compiling each operation
                    x = on_device(jax.tree.map(lambda a: np.zeros(a.shape, a.dtype), y))
                else:
                    x = layer(*arguments)
        return without_empty(params)

    def forward(self, params: Params, x: Tree, mode: Mode) -> tuple[Tree, Any]:
        saved = {}
        for name, _ in self.children:
            x, saved[name] = self.forward_child(name, params, x, mode)
        return x, saved

    def backward(self, params: Params, saved: Any, dy: Tree) -> tuple[Params, Tree]:
        dparams = {}
        for name, _ in reversed(self.children):
            dparams[name], dy = self.backward_child(name, params, saved[name], dy)
        return {name: dparams.get(name, params[name]) for name in params}, dy

    def gives(self, given: Output) -> Output:
        for _, layer in self.children:
            given = layer.gives(given)
        return given


def chain(*layers: Layer | tuple[str, Layer]) -> Chain:
    """The layers one after another, as one layer.

    Children are named by kind and count (`dense_0`, `relu_0`, `dense_1`), unless given as
    `("head", layer)`.
    """
    return Chain(named("chain", layers))


def named(caller: str, layers: Iterable[Layer | tuple[str, Layer]]) -> Children:
    """The arguments of `caller`, each with its name."""
    counts: Counter[str] = Counter()
    children: dict[str, Layer] = {}
    for position, entry in enumerate(layers):
        if isinstance(entry, tuple) and len(entry) == 2:
            name, layer = entry
        else:
            layer, kind = entry, snake_name(entry)
            name = f"{kind}_{counts[kind]}"
            counts[kind] += 1
        require_layer(f"argument {position} of {caller}", layer)
        if not isinstance(name, str) or not name or "/" in name:
            raise ValueError(f"a layer is named {name!r}, expected a string without '/'")
        if name in children:
            raise ValueError(f"two layers are named {name!r}, expected distinct names")
        children[name] = layer
    return tuple(children.items())


def links(caller: str, layer: Layer) -> Children:
    """The children of a chain that computes `layer`: its own, if it is a plain chain already."""
    require_layer(f"{caller}: layer", layer)
    if isinstance(layer, Mixed) and type(layer.plain) is Chain:  # its names stay
        return tuple((name, Mixed(child, layer.dtype)) for name, child in layer.plain.children)
    return layer.children if type(layer) is Chain else chain(layer).children
