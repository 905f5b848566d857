"""What a layer is, and how its two rules are called."""

import functools
import re
import zlib
from abc import abstractmethod
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array

from jaxnet.core.trees import Tree, is_inexact, mismatch
from jaxnet.core.validate import Description

Params: TypeAlias = Any
"""Parameters, or their gradients: nested dicts of arrays."""


def child_key(key: Array, name: str) -> Array:
    """A key that depends on a child's name, so that adding a layer leaves the others alone."""
    return jax.random.fold_in(key, jnp.uint32(zlib.crc32(name.encode())))


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Mode:
    """What dropout and batch norm need beyond parameters and input.

    Attributes:
        key: The source of randomness.
        state: Running statistics, from `layer.init_state` or `run.state`.
        train: Whether this is training rather than evaluation.
    """

    key: Array | None = None
    state: Tree = None
    train: bool = field(default=False, metadata={"static": True})

    def child(self, name: str) -> "Mode":
        """The mode of the child called `name`: its own key and its share of the state."""
        key = None if self.key is None else child_key(self.key, name)
        return Mode(key, None if self.state is None else self.state.get(name), self.train)


@dataclass(frozen=True)
class Layer(metaclass=Description):
    """A frozen description of a function and its backward rule. It holds no arrays.

    Subclass it as a frozen dataclass, and write `forward` and `backward`.
    """

    # These two and `batch_last` guide `jaxnet.fast`, which believes them of built-in layers only.
    reach: ClassVar[Literal["entry", "example", "batch"]] = "batch"
    """How much of the input one output may depend on. A chain's children may reach further."""

    commutes_with_max: ClassVar[bool] = False
    """Whether max pooling gives the same values and gradients before this layer as after it."""

    def init(self, key: Array, x: Tree) -> Params:
        """Fresh parameters, whose sizes and float dtype follow the sample input `x`."""
        return {}

    @abstractmethod
    def forward(self, params: Params, x: Tree, mode: Mode) -> tuple[Tree, Any]:
        """The output, and whatever `backward` needs."""

    @abstractmethod
    def backward(self, params: Params, saved: Any, dy: Tree) -> tuple[Params, Tree]:
        """The gradients for the parameters and the input, given `dy` for the output."""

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
        leaves, structure = jax.tree.flatten(x)
        specs = tuple(jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) for leaf in leaves)
        if problem := mismatch("params", params, _expected_params(self, structure, specs)):
            raise LayerError(self, f"{problem} for an input of shape {jax.tree.map(jnp.shape, x)}")

    def gives_probabilities(self, given: bool) -> bool:
        """Whether the output is probabilities, `given` that the input is or is not."""
        return False

    def batch_last(self) -> "Layer | None":
        """A twin for images with the axes `(channels, height, width, batch)`, if there is one."""
        return None

    def __call__(self, params: Params, x: Tree, mode: Mode = Mode()) -> Tree:
        """The output alone."""
        return run_forward(self, params, x, mode)[0]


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

    def __init__(self, layer: Layer, problem: str) -> None:
        super().__init__(layer, problem)
        self.path: tuple[str, ...] = ()  # filled in by each enclosing network

    def __str__(self) -> str:
        layer, problem = self.args
        kind = type(layer).__name__
        where = f"layer {'/'.join(self.path)} ({kind})" if self.path else kind
        return f"{where}: {problem}"


def snake_name(thing: object) -> str:
    """The class name as networks and reports spell it: `MaxPool` gives `max_pool`."""
    words = re.sub(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z]{2})", "_", type(thing).__name__)
    return words.lower().lstrip("_")


def is_builtin(thing: object) -> bool:
    """Whether the class of `thing` is one of jaxnet's own, and not a subclass of one."""
    return type(thing).__module__.startswith("jaxnet.")


def run_forward(layer: Layer, params: Params, x: Tree, mode: Mode) -> tuple[Tree, Any]:
    """`layer.forward`, once the input and the parameters are known to fit."""
    if not isinstance(mode, Mode):
        raise TypeError(f"mode is of type {type(mode).__name__}, expected a jaxnet.Mode")
    layer.check_input(x)
    params, x = jax.tree.map(jnp.asarray, (params, x))
    layer.check_params(params, x)
    return _pair(layer, "forward", "(y, saved)", layer.forward(params, x, mode))


def run_backward(
    layer: Layer, params: Params, x: Tree, saved: Any, dy: Tree
) -> tuple[Params, Tree]:
    """`layer.backward`, with its gradients held to the shapes and dtypes of `params` and `x`."""
    dparams, dx = _pair(layer, "backward", "(dparams, dx)", layer.backward(params, saved, dy))
    return _gradient(layer, "dparams", dparams, params), _gradient(layer, "dx", dx, x)


@functools.lru_cache(maxsize=1024)
def _expected_params(layer: Layer, structure: Any, specs: tuple[Any, ...]) -> Params:
    return jax.eval_shape(lambda x: layer.init(jax.random.key(0), x), structure.unflatten(specs))


def _pair(layer: Layer, rule: str, expected: str, result: Any) -> tuple[Any, Any]:
    if not isinstance(result, tuple) or len(result) != 2:
        came = f"{len(result)} values" if isinstance(result, tuple) else "a single value"
        raise LayerError(layer, f"{rule} returned {came}, expected the pair {expected}")
    return result


def _gradient(layer: Layer, name: str, gradient: Tree, of: Tree) -> Tree:
    """Integer leaves have no gradient: whatever the rule gave for them becomes zeros."""
    given = dict(jax.tree.leaves_with_path(gradient))
    known = dict(jax.tree.leaves_with_path(of))
    floats = {path: leaf for path, leaf in known.items() if is_inexact(leaf)}
    if given.keys() - known.keys() or any(
        path not in given or jnp.shape(given[path]) != jnp.shape(leaf)
        for path, leaf in floats.items()
    ):
        problem = mismatch(name, gradient, of)
        raise LayerError(layer, f"backward returned the wrong gradient: {problem}")

    def settle(path: Any, leaf: Any) -> Array:
        if path in floats:
            return jnp.asarray(given[path], jnp.result_type(leaf))
        return jnp.zeros(jnp.shape(leaf))

    return jax.tree.map_with_path(settle, of)
