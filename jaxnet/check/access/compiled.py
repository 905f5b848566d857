"""A function, its gradient rule and autodiff's gradient, compiled for one precision."""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxnet.check.access.layout import Layout, Vector, partition
from jaxnet.check.programs import jaxprs
from jaxnet.core.trees import Tree, float_info


@dataclass(frozen=True, eq=False)
class Subject:
    """What is to be checked. `args` is a tree of floats, and `fixed` is not differentiated.

    Attributes:
        function: `(args, fixed) -> output`.
        pullback: `(args, fixed, cotangents) -> gradients`, the rule. Both are lists, with one
            array for each float leaf of the output and of `args`.
        reference: A trusted twin of `function`, to differentiate in its place.
        primal: The output as it comes out while `function` is differentiated.
    """

    function: Callable[[Tree, Tree], Tree]
    pullback: Callable[[Tree, Tree, list[Any]], list[Any]]
    reference: Callable[[Tree, Tree], Tree] | None = None
    primal: Callable[[Tree, Tree], Tree] | None = None
    _machines: dict[Any, "Machine"] = field(default_factory=dict)

    def machine(self, args: Tree, fixed: Tree, *, wide: bool = False) -> "Machine":
        """The programs for arguments of these types, compiled once."""
        leaves, structure = jax.tree.flatten((args, fixed))
        types = tuple((np.shape(leaf), getattr(leaf, "dtype", type(leaf))) for leaf in leaves)
        key = (structure, types, wide, jnp.result_type(float))
        if key not in self._machines:
            self._machines[key] = Machine(self, args, fixed, wide)
        return self._machines[key]


def settings(wide: bool) -> AbstractContextManager[Any]:
    """The JAX settings that a check runs under. The user's return when the block ends."""
    stack = ExitStack()
    stack.enter_context(jax.default_matmul_precision("highest"))
    stack.enter_context(jax.debug_nans(False))
    stack.enter_context(jax.debug_infs(False))
    if wide:
        stack.enter_context(jax.enable_x64(True))
    return stack


def is_narrowed(tree: Tree) -> bool:
    """Whether JAX would round any of these floats to fewer bits."""
    floats = jax.tree.leaves(partition(tree)[0])
    return any(jnp.result_type(a) != getattr(a, "dtype", type(a)) for a in floats)


def trace(function: Callable[..., Any], *example: Any) -> tuple[Any, jaxprs.Jaxpr | None]:
    """`function` jitted and its jaxpr, or as it is and None if `jit` would not be faithful.

    NumPy code cannot be traced, and a trace would freeze a function that draws its own random
    numbers. Each wrapper is new, so that no cache can answer for code that has since changed.
    """
    if is_narrowed(example):
        return function, None
    jitted = jax.jit(lambda *args: function(*args))
    try:
        jaxpr = jitted.trace(*example).jaxpr
        again = jax.make_jaxpr(lambda *args: function(*args))(*example)
    except Exception:  # a real fault will raise again when the function is called
        return function, None
    return (jitted, jaxpr) if jaxprs.same_constants(jaxpr, again) else (function, None)


class Program:
    """A function from lists of arrays to a list of arrays, compiled if it allows.

    Attributes:
        jaxpr: Its trace, if there is one.
        eps: The relative rounding error of the coarsest dtype that it is seen to use.
    """

    def __init__(self, function: Callable[..., Tree], example: tuple[Any, ...], wide: bool) -> None:
        self.wide = wide
        with settings(wide):
            self.function, self.jaxpr = trace(function, *example)
        if wide and self.is_foreign:
            raise TypeError("foreign code may read a float64 buffer as another dtype")
        self.result = self(*example)
        dtypes = [leaf.dtype for leaf in Layout(self.result).leaves]
        dtypes += jaxprs.narrowed_dtypes(self.jaxpr) if self.jaxpr else []
        self.eps = max((float(float_info(dtype).eps) for dtype in dtypes), default=0.0)

    @property
    def is_foreign(self) -> bool:
        return self.jaxpr is not None and jaxprs.calls_foreign_code(self.jaxpr)

    def __call__(self, *args: Any) -> Tree:
        with settings(self.wide):
            return jax.block_until_ready(self.function(*args))


class Machine:
    """A subject at the user's precision or, if `wide`, in float64. It works on vectors."""

    def __init__(self, subject: Subject, args: Tree, fixed: Tree, wide: bool) -> None:
        self.subject, self.wide = subject, wide
        self.inputs = Layout(args)
        self._kinds = [_kind(leaf) for leaf in jax.tree.leaves(args)]
        self._example = (self.inputs.unpack(self.inputs.pack(jax.tree.leaves(args))), fixed)
        function = subject.reference if wide and subject.reference else subject.function
        self.value = Program(self._on_leaves(function), self._example, wide)
        self.outputs = Layout(self.value.result)
        self.eps = max(
            self.value.eps, *(float(float_info(a.dtype).eps) for a in self.inputs.leaves)
        )

    @cached_property
    def rule(self) -> Program | None:
        """The rule. In the user's own precision it must run, and its errors are the user's."""

        def pullback(leaves: list[Any], fixed: Tree, cotangents: list[Any]) -> list[Any]:
            return self.subject.pullback(self.tree(leaves), fixed, cotangents)

        if self.wide:
            return self._attempt(pullback)
        return Program(pullback, (*self._example, self._ones()), self.wide)

    @cached_property
    def primal(self) -> Program | None:
        """The function as its custom rules compute it, if it may have any."""
        jaxpr = self.value.jaxpr
        if self.subject.primal is None or (jaxpr and not jaxprs.rules_in(jaxpr.eqns)):
            return None
        return Program(self._on_leaves(self.subject.primal), self._example, self.wide)

    @cached_property
    def autodiff(self) -> Program | None:
        """The gradient of the reference, or of the function with its custom rules taken out."""
        return self.differentiate(stops=True)

    def differentiate(self, stops: bool) -> Program | None:
        """`autodiff`, which unless `stops` also sees through `stop_gradient`."""
        if self.subject.reference is None and self.value.jaxpr is None:
            return None

        def plain(leaves: list[Any], fixed: Tree) -> list[Any]:
            if self.subject.reference:
                return jax.tree.leaves(self._on_leaves(self.subject.reference)(leaves, fixed))
            return jaxprs.without_rules(self.value.jaxpr, stops)(*leaves, *jax.tree.leaves(fixed))

        def pullback(leaves: list[Any], fixed: Tree, cotangents: list[Any]) -> list[Any]:
            outputs, back = jax.vjp(lambda leaves: plain(leaves, fixed), leaves)
            pairs = zip(cotangents, outputs, strict=True)
            return list(back([jnp.asarray(c, y.dtype) for c, y in pairs])[0])

        return self._attempt(pullback)

    def output(self, x: Vector, fixed: Tree, program: Program | None = None) -> Vector:
        """The function's value, by `self.value` unless given `self.primal`."""
        result = (program or self.value)(self.inputs.unpack(x), fixed)
        return self.outputs.pack(jax.tree.leaves(result))

    def gradient(self, program: Program, x: Vector, fixed: Tree, cotangent: Vector) -> Vector:
        """What `self.rule` or `self.autodiff` gives."""
        cotangents = self.outputs.unpack(cotangent, dual=True)
        return self.inputs.pack(program(self.inputs.unpack(x), fixed, cotangents), dual=True)

    def _attempt(self, pullback: Callable[..., list[Any]]) -> Program | None:
        try:
            return Program(pullback, (*self._example, self._ones()), self.wide)
        except Exception:  # this witness is not to be had, and the others must do
            return None

    def _ones(self) -> list[Any]:
        return self.outputs.unpack(np.ones(self.outputs.size))

    def tree(self, leaves: list[Any]) -> Tree:
        """The arguments, from their leaves."""
        typed = (kind(leaf) for kind, leaf in zip(self._kinds, leaves, strict=True))
        return self.inputs.structure.unflatten(typed)

    def _on_leaves(self, function: Callable[[Tree, Tree], Tree]) -> Callable[..., Tree]:
        return lambda leaves, fixed: partition(function(self.tree(leaves), fixed))[0]


def _kind(leaf: Any) -> Callable[[Any], Any]:
    """How to hand code that runs untraced the kind of array that its user gave it."""
    if isinstance(leaf, jax.Array):
        return jnp.asarray
    return lambda array: array if isinstance(array, jax.Array) else np.array(array)
