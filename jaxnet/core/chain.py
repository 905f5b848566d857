"""Layers made of named layers."""

import copy
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxnet.core.layer import (
    Layer,
    LayerError,
    Mode,
    Params,
    child_key,
    is_builtin,
    run_backward,
    run_forward,
    snake_name,
)
from jaxnet.core.trees import Tree


@dataclass(frozen=True)
class Chain(Layer):
    """y = fₙ(…f₂(f₁(x))), so the gradient passes through the children in reverse.

    Parameters and state are dicts by child name, without the children that have none.
    """

    children: tuple[tuple[str, Layer], ...]

    reach = "entry"

    def init(self, key: Array, x: Tree) -> Params:
        params = {}
        for position, (name, layer) in enumerate(self.children):
            with inside(name):
                layer.check_input(x)
                x = jax.tree.map(jnp.asarray, x)
                params[name] = layer.init(child_key(key, name), x)
                arguments = params[name], x, Mode(key, layer.init_state(params[name]))
                if all(_goes_by_shape(later) for _, later in self.children[position:]):
                    y = jax.eval_shape(layer, *arguments)  # spares compiling each operation
                    x = jax.tree.map(lambda a: np.zeros(a.shape, a.dtype), y)
                else:
                    x = layer(*arguments)
        return without_empty(params)

    def forward(self, params: Params, x: Tree, mode: Mode) -> tuple[Tree, Any]:
        tape = {}
        for name, layer in self.children:
            with inside(name):
                y, saved = run_forward(layer, params.get(name, {}), x, mode.child(name))
            tape[name], x = (x, saved), y
        return x, tape

    def backward(self, params: Params, saved: Any, dy: Tree) -> tuple[Params, Tree]:
        dparams = {}
        for name, layer in reversed(self.children):
            x, kept = saved[name]
            with inside(name):
                dparams[name], dy = run_backward(layer, params.get(name, {}), x, kept, dy)
        return {name: dparams.get(name, params[name]) for name in params}, dy

    def init_state(self, params: Params) -> Tree:
        self.check_params(params, None)
        state = {}
        for name, layer in self.children:
            with inside(name):
                state[name] = layer.init_state(params.get(name, {}))
        return without_empty(state)

    def next_state(self, state: Tree, saved: Any) -> Tree:
        layers = dict(self.children)
        return {name: layers[name].next_state(state[name], saved[name][1]) for name in state}

    def check_params(self, params: Params, x: Tree) -> None:
        names = [name for name, _ in self.children]
        if not isinstance(params, Mapping):
            raise LayerError(
                self, f"params is a {type(params).__name__}, expected a dict with keys from {names}"
            )
        if strangers := [name for name in without_empty(params) if name not in names]:
            raise LayerError(self, f"params has {strangers}, but the layers are {names}")

    def gives_probabilities(self, given: bool) -> bool:
        for _, layer in self.children:
            given = layer.gives_probabilities(given)
        return given

    def replace(self, **swaps: Layer) -> Self:
        """The same network and parameter names, with the named children swapped.

        Reach a nested child with `net.replace(**{"block/dense_0": layer})`.
        """
        children = dict(self.children)
        for path, layer in swaps.items():
            name, _, rest = path.partition("/")
            require_layer(path, layer)
            if rest and isinstance(child := children.get(name), Chain):
                children[name] = child.replace(**{rest: layer})
            elif path in children:
                children[name] = layer
            else:
                names = list(leaf_layers(self))
                raise ValueError(f"there is no layer {path!r} to replace, expected one of {names}")
        return self.with_children(children.items())

    def with_children(self, children: Iterable[tuple[str, Layer]]) -> Self:
        """The same kind of chain around other children."""
        swapped = copy.copy(self)  # a subclass may take other arguments than `children`
        object.__setattr__(swapped, "children", tuple(children))
        return swapped


def chain(*layers: Layer | tuple[str, Layer]) -> Chain:
    """The layers one after another, as one layer.

    Children are named by kind and count (`dense_0`, `relu_0`, `dense_1`), unless given as
    `("head", layer)`.
    """
    counts: Counter[str] = Counter()
    children: dict[str, Layer] = {}
    for position, entry in enumerate(layers):
        if isinstance(entry, tuple) and len(entry) == 2:
            name, layer = entry
        else:
            layer, kind = entry, snake_name(entry)
            name = f"{kind}_{counts[kind]}"
            counts[kind] += 1
        require_layer(f"argument {position} of chain", layer)
        if not isinstance(name, str) or not name or "/" in name:
            raise ValueError(f"a layer is named {name!r}, expected a string without '/'")
        if name in children:
            raise ValueError(f"two layers are named {name!r}, expected distinct names")
        children[name] = layer
    return Chain(tuple(children.items()))


def leaf_layers(net: Chain) -> dict[str, Layer]:
    """Every layer in `net` that is not a chain itself, by its full name."""
    found: dict[str, Layer] = {}
    for name, layer in net.children:
        if isinstance(layer, Chain):
            found |= {f"{name}/{rest}": leaf for rest, leaf in leaf_layers(layer).items()}
        else:
            found[name] = layer
    return found


def _goes_by_shape(layer: Layer) -> bool:
    """Whether `init` is known to ignore the values of its input, as a user's might not."""
    return is_builtin(layer) and not isinstance(layer, Chain)


def require_layer(name: str, layer: object) -> None:
    """Refuse anything but a layer, such as the class `Relu` in place of `Relu()`."""
    if not isinstance(layer, Layer):
        raise TypeError(f"{name} is {layer!r}, expected a jaxnet.Layer instance such as Relu()")


def without_empty(trees: Mapping[str, Tree]) -> dict[str, Tree]:
    """The entries that hold at least one array."""
    return {name: tree for name, tree in trees.items() if jax.tree.leaves(tree)}


@contextmanager
def inside(name: str) -> Iterator[None]:
    """Add a child's name to any error that comes out of it."""
    try:
        yield
    except LayerError as error:
        error.path = (name, *error.path)
        raise
    except Exception as error:
        error.add_note(f"in layer {name}")
        raise
