"""The three kinds of objective that training takes, behind one interface."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array

from jaxnet.core.layer import Layer, Mode, Params, snake_name
from jaxnet.core.trace import named_layers
from jaxnet.core.trees import Tree, is_traced, mismatch
from jaxnet.core.validate import count_examples, require_finite
from jaxnet.objective import Batch, Objective, require_pair
from jaxnet.train.devices import gathered


@dataclass(frozen=True)
class Stateful:
    """An outside model that needs a key or carries state, such as Flax's dropout and batch norm.

    Attributes:
        value_and_grad: `(params, batch, mode) -> ((loss, next_state), grads)`, which is what
            `jax.value_and_grad(f, has_aux=True)` gives. `mode` is a `Mode` with a fresh key, the
            run's state and the `train` flag.
    """

    value_and_grad: Callable[[Params, Batch, Mode], tuple[tuple[Array, Tree], Params]]


AnyObjective: TypeAlias = Objective | Stateful | Callable[[Params, Batch], Any]
"""An `Objective`, a `Stateful`, or any function `(params, batch) -> (loss, grads)`."""


def as_objective(objective: AnyObjective) -> AnyObjective:
    """`objective` as `jit` can take it. What cannot be one, such as a bare network, is refused."""
    if isinstance(objective, Layer) or not (callable(objective) or isinstance(objective, Stateful)):
        raise TypeError(
            f"objective is a {type(objective).__name__}, expected Objective(net, loss), a Stateful "
            "or a function (params, batch) -> (loss, grads)"
        )
    if isinstance(objective, Stateful):
        return Stateful(hashable(objective.value_and_grad))
    return hashable(objective)


def hashable(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, known by its identity if it has no hash, as Equinox's gradient functions."""
    try:
        hash(function)
    except TypeError:
        return _ByIdentity(id(function), function)
    return function


@dataclass(frozen=True)
class _ByIdentity:
    identity: int
    function: Callable[..., Any] = field(compare=False)

    def __call__(self, *args: Any) -> Any:
        return self.function(*args)


def backpropagate(
    objective: AnyObjective, params: Params, batch: Batch, mode: Mode
) -> tuple[tuple[Array, Tree], Params]:
    """`((loss, next state), grads)`."""
    if isinstance(objective, Objective):
        return objective.backpropagate(params, batch, mode)
    if isinstance(objective, Stateful):
        form = "((loss, next_state), grads), as jax.value_and_grad(f, has_aux=True) gives"
        aside, grads = _pair(objective.value_and_grad(params, batch, mode), form)
        loss, state = _pair(aside, form)
        if mode.train and (problem := mismatch("state", state, mode.state)):
            raise ValueError(
                f"the objective changed the form of its state: {problem}; "
                "pass the first state as descent.init(params, key, state=...)"
            )
    else:
        form = "(loss, grads), as jax.value_and_grad(f) gives"
        (loss, grads), state = _pair(objective(params, batch), form), mode.state
    if problem := mismatch("loss", loss, 0.0) or mismatch("grads", grads, params):
        raise ValueError(f"the objective must return {form}: {problem}")
    return (loss, state), grads


def value(objective: AnyObjective, params: Params, batch: Batch, mode: Mode) -> Array:
    """The loss alone. Under `jit` the unused gradient costs nothing."""
    if isinstance(objective, Objective):
        return objective(params, batch, mode)
    return backpropagate(objective, params, batch, mode)[0][0]


def check_data(name: str, objective: AnyObjective, params: Params, data: Batch, mode: Mode) -> int:
    """Count the examples, and refuse targets that the loss cannot take.

    The inputs are not searched for NaN here, which would cost a pass over them on every call.
    A NaN shows in the result, and `explain_non_finite` then finds it.
    """
    if isinstance(objective, Objective):
        require_pair(name, data)
    count = count_examples(name, data)
    if isinstance(objective, Objective) and not is_traced(data[1]):
        y = _output.eval_shape(objective.net, params, data[0], mode)
        ending = [snake_name(layer) for layer in named_layers(objective.net).values()][-1:]
        if ending == ["softmax"] and y.shape[-1] == 1:
            raise ValueError(
                "the network ends in a Softmax of one output, which is always 1; use Sigmoid"
            )
        try:
            objective.loss.check_target(y, gathered(data[1]))
        except ValueError as error:
            raise ValueError(f"{name}: {error}") from None
    return count


def explain_non_finite(
    name: str, objective: AnyObjective, params: Params, data: Batch, mode: Mode
) -> None:
    """Raise a `ValueError` if the arguments are to blame for a result that is not finite."""
    data = gathered(data)
    require_finite(name, data)
    require_finite("params", params)
    if isinstance(objective, Objective):  # outside `jit`, a loss can say what is wrong
        objective(params, jax.tree.map(lambda a: jnp.asarray(a[:256]), data), mode)


@partial(jax.jit, static_argnums=0)
def _output(net: Layer, params: Params, x: Tree, mode: Mode) -> Tree:
    return net(params, x, mode)


def _pair(result: Any, form: str) -> tuple[Any, Any]:
    if not isinstance(result, tuple | list) or len(result) != 2:
        raise TypeError(f"the objective returned no pair, expected {form}")
    return result[0], result[1]
