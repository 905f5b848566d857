"""Layers that hold other layers."""

import copy
import dataclasses
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxnet.core.frozen import Frozen, freeze, thaw
from jaxnet.core.layer import (
    Casts,
    Layer,
    LayerError,
    Mode,
    Output,
    Params,
    checked,
    child_key,
    is_builtin,
    require_layer,
    run_backward_mixed,
    run_forward_mixed,
    walk,
)
from jaxnet.core.trees import Tree, find, widen_floats
from jaxnet.core.validate import printable


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Call:
    """What one call of a child leaves for its backward rule. A `scan` can stack it.

    `loops` is a scalar, so after stacking, its shape is that of the loops around the call.
    """

    name: str = field(metadata={"static": True})
    x: Tree
    saved: Frozen
    casts: Casts | None = None
    loops: Any = np.False_


@dataclass(frozen=True)
class Container(Layer):
    """A layer that holds others, its children, and calls them as often as it likes.

    A field that holds a layer is a child of that name, and a field `blocks` that holds a tuple
    of them gives `blocks_0`, `blocks_1`… Parameters and state are dicts by child name, without
    the children that have none. Write `forward` with `forward_child`, keep in `saved` what that
    returns, and hand it to `backward_child`.
    """

    def named_children(self) -> dict[str, Layer]:
        return {name: layer for slot in self._slots().values() for name, layer in slot.items()}

    def with_children(self, children: Mapping[str, Layer]) -> Self:
        fields = {
            slot: children[slot] if slot in names else tuple(children[name] for name in names)
            for slot, names in self._slots().items()
        }
        return self._with_fields(**fields)

    def init(self, key: Array, x: Tree) -> Params:
        """Each child's parameters for the input `x`. Override it if a child gets another input."""
        children = self.named_children()
        return without_empty({name: self.init_child(name, key, x) for name in children})

    def init_child(self, name: str, key: Array, x: Tree) -> Params:
        """The parameters of one child, given the container's key and the child's input."""
        layer = self._child(name)
        with inside(name):
            x = checked(layer, x)
            # A layer that takes its dtype from `x` must not get half-precision parameters.
            return layer.init(child_key(key, name), widen_floats(x))

    def forward_child(self, name: str, params: Params, x: Tree, mode: Mode) -> tuple[Tree, Call]:
        """A child's `(y, saved)`, given the container's own `params` and `mode`."""
        layer = self._child(name)
        with inside(name):
            y, saved, casts = run_forward_mixed(layer, params.get(name, {}), x, mode.child(name))
        y = widen_floats(y) if casts and not is_builtin(self) else y
        return y, Call(name, x, freeze(saved), casts)

    def backward_child(
        self, name: str, params: Params, saved: Call, dy: Tree
    ) -> tuple[Params, Tree]:
        """A child's `(dparams, dx)`, given the container's `params` and that call's `saved`."""
        layer = self._child(name)
        if not (isinstance(saved, Call) and saved.name == name):
            came = f"that of {saved.name!r}" if isinstance(saved, Call) else type(saved).__name__
            raise LayerError(
                self, f"saved is {came}, expected what forward_child returned for {name!r}"
            )
        with inside(name):
            own = params.get(name, {})
            return run_backward_mixed(layer, own, saved.x, thaw(saved.saved), saved.casts, dy)

    def mixed_operands(self, params: Params, x: Tree, mode: Mode) -> tuple[Params, Tree]:
        """Each child casts its own. A user's container sees only float32, as a `scan` needs."""
        return params, x if is_builtin(self) else widen_floats(x)

    def init_state(self, params: Params) -> Tree:
        self.check_params(params, None)
        state = {}
        for name, layer in self.named_children().items():
            with inside(name):
                state[name] = layer.init_state(params.get(name, {}))
        return without_empty(state)

    def next_state(self, state: Tree, saved: Any) -> Tree:
        """Each child's state after all its calls, in the order in which `saved` holds them."""
        state, calls = dict(state), find(saved, Call) if state else []
        for name, layer in self.named_children().items():
            if name in state:
                if not (own := [call for call in calls if call.name == name]):
                    raise LayerError(
                        self,
                        f"saved holds no call of {name!r}, whose running statistics need it: "
                        "keep what forward_child returns in saved, or override next_state",
                    )
                with inside(name):
                    for call in own:
                        state[name], _ = _advance(layer, state[name], call)
        return state

    def check_params(self, params: Params, x: Tree) -> None:
        if not isinstance(params, Mapping):
            names = list(self.named_children())
            raise LayerError(
                self, f"params is a {type(params).__name__}, expected a dict with keys from {names}"
            )

    def replace(self, **swaps: Layer) -> Self:
        """The same network and parameter names, with the named children swapped.

        Reach a nested child with `net.replace(**{"block/dense_0": layer})`.
        """
        net = self
        for path, layer in swaps.items():
            require_layer(path, layer)
            if path not in (paths := list(walk(net))[1:]):
                raise ValueError(f"there is no layer {path!r} to replace, expected one of {paths}")
            net = _swapped(net, path, layer)
        return net

    def _child(self, name: str) -> Layer:
        if name not in (children := self.named_children()):
            raise LayerError(self, f"there is no child {name!r}, expected one of {list(children)}")
        return children[name]

    def _slots(self) -> dict[str, dict[str, Layer]]:
        """The children that each field holds."""
        slots = {}
        for name in (slot.name for slot in dataclasses.fields(self)):
            held = getattr(self, name)
            if isinstance(held, Layer):
                slots[name] = {name: held}
            elif isinstance(held, tuple) and all(isinstance(layer, Layer) for layer in held):
                slots[name] = {f"{name}_{i}": layer for i, layer in enumerate(held)}
        return slots

    def _with_fields(self, **fields: Any) -> Self:
        changed = copy.copy(self)  # a subclass may take other arguments than its fields
        vars(changed).update(fields)
        return changed


@dataclass(frozen=True)
class StandIn(Layer):
    """Takes the place of a `plain` layer, whose settings a container can still read from it."""

    plain: Any

    def __getattr__(self, name: str) -> Any:
        if name == "plain":  # `copy` and `pickle` ask before it is set
            raise AttributeError(name)
        return getattr(self.plain, name)

    def init(self, key: Array, x: Tree) -> Params:
        return self.plain.init(key, x)

    def mixed_operands(self, params: Params, x: Tree, mode: Mode) -> tuple[Params, Tree]:
        return self.plain.mixed_operands(params, x, mode)  # type: ignore[no-any-return]

    def init_state(self, params: Params) -> Tree:
        return self.plain.init_state(params)

    def gives(self, given: Output) -> Output:
        return self.plain.gives(given)  # type: ignore[no-any-return]

    def named_children(self) -> dict[str, Layer]:
        return self.plain.named_children()  # type: ignore[no-any-return]

    def check_params(self, params: Params, x: Tree) -> None:
        """That is left to the plain layer."""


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
        error.add_note(f"in layer {printable(name)}")
        raise


def _advance(layer: Layer, state: Tree, call: Call) -> tuple[Tree, None]:
    if jnp.ndim(call.loops):
        return lax.scan(partial(_advance, layer), state, call)
    return layer.next_state(state, thaw(call.saved)), None


def _swapped(net: Any, path: str, layer: Layer) -> Any:
    name, _, rest = path.partition("/")
    children = net.named_children()
    children[name] = _swapped(children[name], rest, layer) if rest else layer
    return net.with_children(children)
