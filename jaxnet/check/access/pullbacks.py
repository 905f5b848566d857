"""The ways in which users write a gradient, in the one form that the checker takes."""

from collections import OrderedDict
from collections.abc import Callable, Collection
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxnet.check.access.compiled import (
    Function,
    Subject,
    Task,
    jit_if_faithful,
    plain_cotangent,
    require_few_entries,
)
from jaxnet.check.access.sessions import Caller, Habit, Pass
from jaxnet.check.access.tensors import has_tensors, is_pytorch, opened, private
from jaxnet.check.attempts import Refusal, users_code
from jaxnet.check.objects import watch_for_changes
from jaxnet.check.signatures import parameter_names, source_of
from jaxnet.core.trees import (
    Tree,
    cast_like,
    combine,
    on_device,
    partition,
    refill,
    widen,
)

_HABITS = Habit.STATE | Habit.SAVING | Habit.SUBSETS


def reverse_mode(function: Function, reference: Function | None = None) -> Subject:
    """What `jax.vjp` gives."""

    def pullback(floats: Tree, fixed: Tree, cotangents: list[Any]) -> list[Any]:
        y, back = jax.vjp(lambda floats: _float_outputs(function, floats, fixed), floats)
        return jax.tree.leaves(back(cast_like(cotangents, y)))

    def primal(floats: Tree, fixed: Tree) -> Tree:
        return jax.vjp(lambda floats: _float_outputs(function, floats, fixed), floats)[0]

    caller = Caller(lambda *point: nullcontext(_Session(function, *point)), _HABITS)
    return Subject(function, pullback, reference, primal, caller=caller)


def forward_mode(function: Function, reference: Function | None = None) -> Subject:
    """The same gradient, put together from one `jax.jvp` for each input entry."""

    def pullback(floats: Tree, fixed: Tree, cotangents: list[Any]) -> list[Any]:
        leaves, rebuild = jax.tree.leaves(floats), partial(refill, floats)
        require_few_entries(sum(leaf.size for leaf in leaves))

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

    if is_pytorch(f, args):
        from jaxnet.check.pytorch.subjects import tasks_for

        return tasks_for(f, args, reference, seed, forward=mode is forward_mode, order=order)

    (floats, others), names = partition(args), parameter_names(f, len(args))

    def on_floats(f: Callable[..., Tree]) -> Function:
        return lambda floats, _: opened(f(*combine(floats, private(others))))

    function, trusted = on_floats(f), reference and on_floats(reference)
    tasks = [Task(mode(function, trusted), on_device(floats), None)]
    if order == 2:
        tasks += _of_second_order(mode, *tasks[0][:2], seed)
    return [task.but(names=names, source=source_of(f)) for task in tasks]


def _of_second_order(
    mode: Callable[..., Subject], first: Subject, floats: Tree, seed: int
) -> list[Task]:
    """The gradient as a function: of the arguments, and then of the cotangent."""
    outputs = first.compiled(floats, None).outputs.leaves
    dy = OrderedDict(
        (
            "dy" if len(outputs) == 1 else f"dy[{y.number}]",
            plain_cotangent(seed, y.number, y.shape).astype(y.dtype),
        )
        for y in outputs
    )

    def subject(split: Callable[[Tree, Tree], tuple[Tree, Tree]]) -> Subject:
        def gradient_of(function: Function, mode: Callable[..., Subject]) -> Function:
            def gradient(*point: Tree) -> Tree:
                x, cotangents = split(*point)
                return mode(function).pullback(x, None, jax.tree.leaves(cotangents))

            return gradient

        trusted = first.reference and gradient_of(first.reference, reverse_mode)
        return replace(mode(gradient_of(first.function, mode), trusted), caller=None, order=2)

    dy, nothing = on_device(dy), [None] * len(floats)
    of_arguments = Task(subject(lambda x, dy: (x, dy)), floats, dy)
    of_cotangent = Task(subject(lambda dy, x: (x, dy)), (*nothing, dy), floats)
    return [of_arguments, of_cotangent] if mode is reverse_mode else [of_arguments]


def of_gradient(value: Function, gradient: Function, reference: Function | None = None) -> Subject:
    """A real number, and a list of its gradients for the float leaves."""

    def pullback(floats: Tree, fixed: Tree, cotangents: list[Any]) -> list[Any]:
        return [g * cotangents[0] for g in gradient(floats, fixed)]

    return Subject(value, pullback, reference)


def scalar_function(f: Callable[[Tree], Any], others: Tree) -> Function:
    """`f` on the float leaves of its argument, held to returning one real number."""

    def function(floats: Tree, _: Tree) -> Any:
        value = f(combine(floats, private(others)))
        if isinstance(value, tuple | list | dict) or np.shape(value) or np.iscomplexobj(value):
            came = jax.tree.map(lambda a: f"{jnp.result_type(a)}{list(np.shape(a))}", value)
            raise ValueError(f"f returned {came}, expected a real scalar; check_vjp takes others")
        return value

    return function


class AsCalled(NamedTuple):
    """How to call a function that may be NumPy code, which could store any tracer that it got.

    Attributes:
        floats: The arguments: JAX's arrays, unless it is NumPy code or cannot be traced.
        function: The function. If it is NumPy code with any state, it refuses to be traced.
        is_numpy: Whether it gives NumPy's results for NumPy's arguments.
    """

    floats: Tree
    function: Function
    is_numpy: bool = False

    def rule(self, rule: Callable[..., Tree]) -> Callable[..., Tree]:
        """A rule for the function. That of NumPy code is never traced."""
        return _on_numpy(rule) if self.is_numpy else rule


def as_called(f: Callable[..., Tree], function: Function, floats: Tree) -> AsCalled:
    """How to call `function`, which is the user's `f` on its float leaves."""
    if has_tensors(floats):
        return AsCalled(floats, function)
    if not any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(floats)):
        has_changed = watch_for_changes(f)
        with suppress(Refusal), users_code(), np.errstate(all="ignore"):  # JAX code may refuse them
            outputs = jax.tree.leaves(function(private(floats), None))
            if not any(isinstance(y, jax.Array) for y in outputs):
                # Operators and methods alone, as in (w**2).sum(), can be traced for autodiff.
                return AsCalled(floats, _on_numpy(function) if has_changed() else function, True)
    arrays = on_device(floats)
    return AsCalled(arrays if jit_if_faithful(function, arrays, None)[1] else floats, function)


def as_reference(f: Callable[..., Tree], function: Function, called: AsCalled) -> Function:
    """The same for a reference, which gets the arguments of the function that was `called`."""
    return as_called(f, function, called.floats).function if called.is_numpy else function


def _on_numpy(function: Callable[..., Tree]) -> Callable[..., Tree]:
    """NumPy refuses a tracer before the function gets it."""
    return lambda floats, *rest: function(jax.tree.map(np.array, floats), *rest)


def _float_outputs(function: Function, floats: Tree, fixed: Tree) -> list[Any]:
    return jax.tree.leaves(partition(function(floats, fixed))[0])


@dataclass(frozen=True, eq=False)
class _Session:
    """Calls of `jax.vjp`, and of the functions that it gives."""

    function: Function
    floats: Tree
    fixed: Tree
    _found: list[list[Any]] = field(default_factory=list)

    def forward(self, frozen: Collection[int] = (), unused: Collection[int] = ()) -> Pass:
        x = jax.tree.leaves(self.floats)
        wanted = [i for i in range(len(x)) if i not in frozen]

        def used(arrays: list[Any]) -> list[Any]:
            return [array for i, array in enumerate(arrays) if i not in unused]

        def forward(x: list[Any], fixed: Tree) -> Any:
            def of_wanted(live: dict[int, Any]) -> list[Any]:
                floats = refill(self.floats, (live.get(i, a) for i, a in enumerate(x)))
                return used(_float_outputs(self.function, floats, fixed))

            return jax.vjp(of_wanted, {i: x[i] for i in wanted})

        y, back = _run(forward, x, self.fixed)

        def send(cotangents: list[Any], retain_graph: bool = True) -> None:
            (found,) = _run(lambda back, dy: back(cast_like(dy, y)), back, used(cotangents))
            self._found.append([found[i] if i in found else 0 * a for i, a in enumerate(x)])

        return Pass(y, list, send)

    def elsewhere(self, x: list[Any]) -> Pass:
        return replace(self, floats=refill(self.floats, on_device(x))).forward()

    def gradients(self) -> list[Any]:
        (found,) = self._found
        self._found.clear()
        return found


def _run(function: Callable[..., Tree], *args: Tree) -> Tree:
    return jit_if_faithful(function, *args)[0](*args)
