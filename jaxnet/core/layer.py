"""What a layer is, and how its two rules are called."""

import dataclasses
import functools
import re
import zlib
from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Self, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxnet.core.arrays import as_arrays
from jaxnet.core.programs.jitted import ROOM_FOR_SHAPES, Jitted, signature, specs
from jaxnet.core.programs.store import STORE, Entry
from jaxnet.core.trees import Tree, gradients_for, is_array, is_inexact, is_real, mismatch, refill
from jaxnet.core.validate import Description, add_an_axis, printable

Params: TypeAlias = Any
"""Parameters, or their gradients: nested dicts of arrays."""

Output: TypeAlias = Literal["scores", "probabilities", "distribution"]
"""What is known of an output: nothing, that it lies from 0 to 1, or that its rows sum to 1 too."""


def child_key(key: Array, name: str) -> Array:
    """A key that depends on a child's name, so that adding a layer leaves the others alone."""
    return Jitted(jax.random.fold_in, quick=True)(key, np.uint32(zlib.crc32(name.encode())))  # type: ignore[no-any-return]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Mode:
    """What some layers need beyond parameters and input.

    Attributes:
        key: The source of randomness.
        state: Running statistics, from `layer.init_state` or `run.state`.
        train: Whether this is training rather than evaluation.
        mask: Which places of a batch of sequences are not padding, or None for all.
        dtype: Inside `mixed`, the dtype of products.
    """

    key: Array | None = None
    state: Tree = None
    train: bool = field(default=False, metadata={"static": True})
    mask: Array | None = None
    dtype: str | None = field(default=None, metadata={"static": True})

    def child(self, name: str) -> "Mode":
        """The mode of the child called `name`: its own key and its share of the state."""
        key = None if self.key is None else child_key(self.key, name)
        return replace(self, key=key, state=None if self.state is None else self.state.get(name))

    def for_rows(self, rows: Any) -> "Mode":
        """The mode for some of the examples, which `rows` indexes."""
        return self if self.mask is None else replace(self, mask=self.mask[rows])

    def narrow(self, tree: Tree) -> Tree:
        """`tree` with its real floats in `dtype`, if there is one."""
        if self.dtype is None:
            return tree
        return jax.tree.map(lambda a: jnp.asarray(a, self.dtype) if is_real(a) else a, tree)

    def at(self, step: Array | int) -> "Mode":
        """The mode for one step of a loop, with a key of its own."""
        return replace(self, key=None if self.key is None else jax.random.fold_in(self.key, step))


@dataclass(frozen=True)
class Layer(metaclass=Description):
    """A frozen description of a function and its backward rule. It holds no arrays.

    Subclass it as a frozen dataclass, and write `forward` and `backward`.
    """

    def init(self, key: Array, x: Tree) -> Params:
        """Fresh parameters, whose sizes and float dtype follow the sample input `x`."""
        return {}

    @abstractmethod
    def forward(self, params: Params, x: Tree, mode: Mode) -> tuple[Tree, Any]:
        """The output, and whatever `backward` needs."""

    @abstractmethod
    def backward(self, params: Params, saved: Any, dy: Tree) -> tuple[Params, Tree]:
        """The gradients for the parameters and the input, given `dy` for the output."""

    def mixed_operands(self, params: Params, x: Tree, mode: Mode) -> tuple[Params, Tree]:
        """The parameters and the input as both rules get them inside `mixed`.

        A layer that has parameters and takes one float array is taken to multiply the two.
        """
        multiplies = is_array(x) and is_real(x) and jax.tree.leaves(params)
        return mode.narrow((params, x)) if multiplies else (params, x)

    def init_state(self, params: Params) -> Tree:
        """The state before any training."""
        return {}

    def next_state(self, state: Tree, saved: Any) -> Tree:
        """The state after a training step whose `forward` returned `saved`."""
        return state

    def check_input(self, x: Tree) -> None:
        """Raise a `LayerError` if the shape or dtype of `x` does not suit this layer."""

    def check_params(self, params: Params, x: Tree) -> None:
        """Raise a `LayerError` unless `params` is shaped like what `init` makes for `x`."""
        if type(self).init is Layer.init:  # no `init` to go by
            return
        # Tracing `init` on every call would be slow, so its last answer may pass the parameters.
        fresh = functools.partial(_fresh_shapes, self, x)
        last = STORE.get((self, signature(*jax.tree.flatten(x))), fresh).value
        if mismatch("", params, last) and (problem := mismatch("params", params, fresh().value)):
            shape = jax.tree.map(jnp.shape, x)
            raise LayerError(self, f"{problem} for an input of shape {shape}{add_an_axis(x)}")

    def cannot_learn_from(self, x: Tree) -> str | None:
        """Why training on batches shaped like `x` would teach this layer nothing, if so."""
        return None

    def gives(self, given: Output) -> Output:
        """What is known of the output, `given` what is known of the input."""
        return "scores"

    def named_children(self) -> "dict[str, Layer]":
        """The layers that this one holds. See `Container`."""
        return {}

    def with_children(self, children: "Mapping[str, Layer]") -> Self:
        """The same layer around other children."""
        return self

    def __call__(self, params: Params, x: Tree, mode: Mode = Mode()) -> Tree:
        """The output alone."""
        return run_forward(self, params, as_arrays("x", x), mode)[0]

    def __str__(self) -> str:
        """A line for each layer, with the settings that are not the defaults."""
        return "\n".join(
            printable("  " * path.count("/") + f"  {path.rpartition('/')[2]}: " * bool(path))
            + printable(_described(layer))
            for path, layer in walk(self).items()
        )


class FloatLayer(Layer):
    """A layer on one float array. It refuses integers, such as raw pixels."""

    def check_input(self, x: Tree) -> None:
        if not hasattr(x, "dtype"):
            raise LayerError(self, f"the input is a {type(x).__name__}, expected an array")
        if not jnp.issubdtype(x.dtype, jnp.floating):
            raise LayerError(
                self,
                f"the input has dtype {x.dtype}, expected real floats; "
                "convert and scale it first, for instance images with x / 255",
            )

    def check_params(self, params: Params, x: Tree) -> None:
        if is_builtin(self) and type(self).init is Layer.init and jax.tree.leaves(params):
            raise LayerError(self, f"{mismatch('params', params, {})}: it has no parameters")
        super().check_params(params, x)


class LayerError(ValueError):
    """A layer met a setting, an input or parameters that do not suit it."""

    def __init__(self, layer: Layer, problem: str, path: tuple[str, ...] = ()) -> None:
        super().__init__(layer, problem)
        self.path = path  # each enclosing container adds to it

    def __str__(self) -> str:
        layer, problem = self.args
        kind = type(layer).__name__
        where = f"layer {'/'.join(self.path)} ({kind})" if self.path else kind
        return printable(f"{where}: {problem}")


def require_layer(name: str, layer: object) -> None:
    """Refuse anything but a layer, such as the class `Relu` in place of `Relu()`."""
    if not isinstance(layer, Layer):
        raise TypeError(f"{name} is {layer!r}, expected a jaxnet.Layer instance such as Relu()")


def walk(layer: Layer, path: str = "") -> dict[str, Layer]:
    """`layer` and every layer inside it by its path, parents first. Its own path is empty."""
    found = {path: layer}
    for name, child in layer.named_children().items():
        found |= walk(child, join(path, name))
    return found


def join(path: str, name: str) -> str:
    """The path of a child."""
    return f"{path}/{name}" if path else name


def parameter_dtype(x: Array) -> Any:
    """The dtype of `x`, but at least float32: in half precision, small updates round away."""
    return jnp.promote_types(jnp.result_type(x), jnp.float32)


def snake_name(thing: object) -> str:
    """The class name as networks and reports spell it: `MaxPool` gives `max_pool`."""
    kind = type(stood_for(thing)).__name__
    words = re.sub(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z]{2})", "_", kind)
    return words.lower().lstrip("_")


def stood_for(thing: Any) -> Any:
    """The layer that one of our stand-ins takes the place of, or else `thing` itself."""
    is_stand_in = type(thing).__module__.startswith("jaxnet.") and hasattr(thing, "plain")
    return stood_for(thing.plain) if is_stand_in else thing


def is_builtin(thing: object) -> bool:
    """Whether `thing`, or what it stands in for, is of one of jaxnet's own classes."""
    return type(stood_for(thing)).__module__.startswith("jaxnet.")


def checked(layer: Layer, x: Tree) -> Tree:
    """A sample input for `init` as arrays, once `check_input` has passed it."""
    layer.check_input(x := as_arrays("x", x))
    return x


def run_forward(layer: Layer, params: Params, x: Tree, mode: Mode) -> tuple[Tree, Any]:
    """`layer.forward`, once the input and the parameters are known to fit."""
    if not isinstance(mode, Mode):
        raise TypeError(f"mode is of type {type(mode).__name__}, expected a jaxnet.Mode")
    layer.check_input(x)
    params, x = jax.tree.map(jnp.asarray, (params, x))
    layer.check_params(params, x)
    return require_pair(layer, "forward", "(y, saved)", layer.forward(params, x, mode))


def run_backward(
    layer: Layer, params: Params, x: Tree, saved: Any, dy: Tree
) -> tuple[Params, Tree]:
    """`layer.backward`, with its gradients held to the shapes and dtypes of `params` and `x`."""
    return _gradients(layer, layer.backward(params, saved, dy), params, x)


@jax.tree_util.register_static
@dataclass(frozen=True)
class Casts:
    """The dtypes in which a layer got the leaves of its `(params, x)`, and gave those of `y`."""

    operands: tuple[Any, ...]
    output: tuple[Any, ...]


def run_forward_mixed(
    layer: Layer, params: Params, x: Tree, mode: Mode
) -> tuple[Tree, Any, Casts | None]:
    """`run_forward` on the operands that `mode.dtype` asks for, and the casts to repeat."""
    if mode.dtype is None:
        return *run_forward(layer, params, x, mode), None
    operands = layer.mixed_operands(params, x, mode)
    y, saved = run_forward(layer, *operands, mode)
    return y, saved, Casts(_dtypes(operands), _dtypes(y))


def run_backward_mixed(
    layer: Layer, params: Params, x: Tree, saved: Any, casts: Casts | None, dy: Tree
) -> tuple[Params, Tree]:
    """`run_backward` after `run_forward_mixed`. A sum that the rule keeps wide is not rounded."""
    if casts is None:
        return run_backward(layer, params, x, saved, dy)
    gradients = layer.backward(
        _cast((params, x), casts.operands)[0], saved, _cast(dy, casts.output)
    )
    return _gradients(layer, gradients, params, x)


def _dtypes(tree: Tree) -> tuple[Any, ...]:
    return tuple(jnp.result_type(a).name if is_real(a) else None for a in jax.tree.leaves(tree))


def _cast(tree: Tree, dtypes: tuple[Any, ...]) -> Tree:
    leaves = jax.tree.leaves(tree)
    if len(leaves) < len(dtypes):  # a `dy` with None for the outputs that are integers
        dtypes = tuple(filter(None, dtypes))
    return refill(tree, (jnp.asarray(a, to) for a, to in zip(leaves, dtypes, strict=True)))


def _fresh_shapes(layer: Layer, x: Tree) -> Entry:
    shapes = jax.eval_shape(lambda x: layer.init(jax.random.key(0), x), specs(x))
    return Entry(shapes, ROOM_FOR_SHAPES)


def require_pair(layer: Layer, rule: str, expected: str, result: Any) -> tuple[Any, Any]:
    """The `result` of one of a layer's rules, which must be a pair."""
    if not isinstance(result, tuple) or len(result) != 2:
        came = f"{len(result)} values" if isinstance(result, tuple) else "a single value"
        raise LayerError(layer, f"{rule} returned {came}, expected the pair {expected}")
    return result


def _gradients(layer: Layer, result: Any, params: Params, x: Tree) -> tuple[Params, Tree]:
    dparams, dx = require_pair(layer, "backward", "(dparams, dx)", result)
    return _gradient(layer, "dparams", dparams, params), _gradient(layer, "dx", dx, x)


def _gradient(layer: Layer, name: str, gradient: Tree, of: Tree) -> Tree:
    """Integer leaves have no gradient: whatever the rule gave for them becomes zeros."""
    try:
        given = iter(gradients_for(name, gradient, of))
    except ValueError:
        problem = f"backward returned the wrong gradient: {mismatch(name, gradient, of)}"
        raise LayerError(layer, problem) from None

    def settle(leaf: Any) -> Array:
        if is_inexact(leaf):
            return jnp.asarray(next(given), jnp.result_type(leaf))
        return jnp.zeros(jnp.shape(leaf))

    return jax.tree.map(settle, of)


def _described(layer: Layer) -> str:
    inner = [_described(plain)] if (plain := stood_for(layer)) is not layer else []
    return f"{type(layer).__name__}({', '.join(inner + _settings(layer))})"


def _settings(layer: Layer) -> list[str]:
    """`name=value` for each field that holds no layer and does not have its default."""
    shown = []
    for setting in dataclasses.fields(layer):
        value, default = getattr(layer, setting.name), setting.default
        # Sizes are stored as pairs, and a container without children holds an empty tuple.
        if value not in (default, (default, default), ()) and not _holds_layers(value):
            shown.append(f"{setting.name}={getattr(value, '__name__', None) or repr(value)}")
    return shown


def _holds_layers(value: object) -> bool:
    return any(isinstance(leaf, Layer) for leaf in jax.tree.leaves(value))
