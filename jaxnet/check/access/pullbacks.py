"""The ways in which users write a gradient, in the one form that the checker takes."""

from collections.abc import Callable
from functools import partial
from itertools import zip_longest
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxnet.check.access import pytorch
from jaxnet.check.access.adapters import is_float, is_tensor
from jaxnet.check.access.compiled import Function, Subject, is_narrowed, jit_if_faithful
from jaxnet.check.attempts import users_code
from jaxnet.core.trees import (
    Tree,
    cast_like,
    combine,
    gradients_for,
    on_device,
    partition,
    refill,
    widen,
)

Task: TypeAlias = tuple[Subject, Tree, Tree]
"""A subject, the floats to differentiate and the fixed values."""

FORWARD_LIMIT = 20_000
"""The most input entries that forward mode takes, since it runs once for each."""


def reverse_mode(function: Function, reference: Function | None = None) -> Subject:
    """What `jax.vjp` gives."""

    def pullback(floats: Tree, fixed: Tree, cotangents: list[Any]) -> list[Any]:
        y, back = jax.vjp(lambda floats: _float_outputs(function, floats, fixed), floats)
        return jax.tree.leaves(back(cast_like(cotangents, y)))

    def primal(floats: Tree, fixed: Tree) -> Tree:
        return jax.vjp(lambda floats: _float_outputs(function, floats, fixed), floats)[0]

    return Subject(function, pullback, reference, primal)


def forward_mode(function: Function, reference: Function | None = None) -> Subject:
    """The same gradient, put together from one `jax.jvp` for each input entry."""

    def pullback(floats: Tree, fixed: Tree, cotangents: list[Any]) -> list[Any]:
        leaves, rebuild = jax.tree.leaves(floats), partial(refill, floats)
        if (size := sum(leaf.size for leaf in leaves)) > FORWARD_LIMIT:
            raise ValueError(
                f"forward mode got {size:,} input entries, expected at most {FORWARD_LIMIT:,}; "
                "use smaller inputs, or check_vjp"
            )

        def slopes(which: int, unit: complex) -> Array:
            def slope(entry: Array) -> Array:
                # A tangent other than 1 exposes a rule that is not linear in it.
                weight = jnp.where(entry % 2, 0.5, -2).astype(leaves[which].real.dtype)
                tangents = [jnp.zeros_like(leaf) for leaf in leaves]
                tangents[which] = (
                    tangents[which].ravel().at[entry].set(weight * unit).reshape(shape)
                )
                _, changes = jax.jvp(
                    lambda *leaves: _float_outputs(function, rebuild(leaves), fixed),
                    leaves,
                    tangents,
                )
                pairs = zip(cotangents, changes, strict=True)
                return jnp.asarray(sum((c * widen(d)).real.sum() for c, d in pairs) / weight)

            shape = leaves[which].shape
            return jnp.reshape(lax.map(slope, jnp.arange(leaves[which].size)), shape)

        return [
            slopes(i, 1) - 1j * slopes(i, 1j) if jnp.iscomplexobj(leaf) else slopes(i, 1)
            for i, leaf in enumerate(leaves)
        ]

    def primal(floats: Tree, fixed: Tree) -> Tree:
        return jax.jvp(lambda a: _float_outputs(function, a, fixed), [floats], [floats])[0]

    return Subject(function, pullback, reference, primal)


def of_transform(
    mode: Callable[..., Subject],
    f: Callable[..., Tree],
    args: tuple[Tree, ...],
    order: int,
    reference: Callable[..., Tree] | None,
    seed: int,
) -> list[Task]:
    """What JAX in one of its modes, or PyTorch, does for `f`: a task for each order."""
    if order not in (1, 2):
        raise ValueError(f"order is {order!r}, expected 1 or 2")

    def weight(i: int, shape: tuple[int, ...]) -> Any:
        return np.random.default_rng([seed, i]).integers(4, 12, shape) / 8  # exact in any dtype

    if pytorch.has_tensors(args):
        graph, tasks = pytorch.Autograd(args), []
        for _ in range(order):
            tasks.append((graph.subject(f, reference), graph.floats, graph.fixed))
            f = pytorch.gradient_of(f, weight)
            reference = reference and pytorch.gradient_of(reference, weight)
        return tasks

    floats, others = partition(args)

    def on_floats(f: Callable[..., Tree]) -> Function:
        return lambda floats, _: f(*combine(floats, others))

    def gradient_of(function: Function, mode: Callable[..., Subject]) -> Function:
        def gradient(floats: Tree, _: Tree) -> Tree:
            outputs = enumerate(_float_outputs(function, floats, None))
            weights = [jnp.asarray(weight(i, y.shape), y.dtype) for i, y in outputs]
            return mode(function).pullback(floats, None, weights)

        return gradient

    function, trusted = on_floats(f), reference and on_floats(reference)
    second = mode(gradient_of(function, mode), trusted and gradient_of(trusted, reverse_mode))
    floats = on_device(floats)
    return [(subject, floats, None) for subject in (mode(function, trusted), second)[:order]]


def of_pair(
    forward: Callable[..., Tree],
    backward: Callable[..., Tree],
    args: tuple[Tree, ...],
    reference: Callable[..., Tree] | None,
) -> Task:
    """A function and `backward(dy, *args)`, on arrays or on tensors."""
    floats, others = partition(pytorch.detached(args), is_float)
    like, has_tensors = floats, pytorch.has_tensors(args)
    copied: Callable[..., Tree] = pytorch.copied if has_tensors else lambda tree, like=None: tree

    def arguments(floats: Tree) -> Tree:
        return combine(copied(floats, like), others)

    def on_floats(f: Callable[..., Tree]) -> Function:
        return lambda floats, _: copied(f(*arguments(floats)))

    def turned(array: Any) -> Any:
        """A private copy, with complex numbers in the convention of the code that gets it."""
        return array.conj().clone() if is_tensor(array) else array + 0

    def pullback(floats: Tree, _: Tree, cotangents: list[Any]) -> list[Any]:
        # The forward pass may change its arguments in place.
        own = jax.tree.map(lambda a: a.copy() if isinstance(a, np.ndarray) else a, floats)
        y = partition(copied(forward(*arguments(own))), is_float)[0]
        dy = copied(refill(y, map(turned, cotangents)), y)
        given = copied(backward(dy, *arguments(floats)))
        is_bare = not isinstance(given, tuple | list) or (len(args) == 1 and len(given) != 1)
        given = (given,) if is_bare else tuple(given)
        for i, (part, gradient) in enumerate(zip_longest(floats, given[: len(args)])):
            if gradient is None and jax.tree.leaves(part):
                raise ValueError(
                    f"backward gave no gradient for argument {i}, which holds floats, expected "
                    "one; close over a setting that has none"
                )
        given += (None,) * (len(args) - len(given))
        return [
            turned(g) for g in gradients_for("backward", given, combine(floats, others), is_float)
        ]

    function = on_floats(forward)
    subject = Subject(function, pullback, reference and on_floats(reference))
    return subject, as_called(function, floats), None


def of_gradient(value: Function, gradient: Function, reference: Function | None = None) -> Subject:
    """A real number, and a list of its gradients for the float leaves."""

    def pullback(floats: Tree, fixed: Tree, cotangents: list[Any]) -> list[Any]:
        return [g * cotangents[0] for g in gradient(floats, fixed)]

    return Subject(value, pullback, reference)


def scalar_function(f: Callable[[Tree], Any], others: Tree) -> Function:
    """`f` on the float leaves of its argument, held to returning one real number."""

    def function(floats: Tree, _: Tree) -> Any:
        value = f(combine(floats, others))
        if isinstance(value, tuple | list | dict) or np.shape(value) or np.iscomplexobj(value):
            came = jax.tree.map(lambda a: f"{jnp.result_type(a)}{list(np.shape(a))}", value)
            raise ValueError(f"f returned {came}, expected a real scalar; check_vjp takes others")
        return value

    return function


def as_called(function: Function, floats: Tree) -> Tree:
    """The arguments in the dtypes that the function computes in: JAX's, unless it is NumPy code."""
    if pytorch.has_tensors(floats):
        return floats
    arrays = on_device(floats)
    if jit_if_faithful(function, arrays, None)[1] is None:
        return floats
    # Operators and methods alone, as in (w**2).sum(), suit both.
    with users_code():
        outputs = jax.tree.leaves(function(floats, None)) if is_narrowed(floats) else ()
    return floats if outputs and not any(isinstance(y, jax.Array) for y in outputs) else arrays


def _float_outputs(function: Function, floats: Tree, fixed: Tree) -> list[Any]:
    return jax.tree.leaves(partition(function(floats, fixed))[0])
