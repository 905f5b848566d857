"""Outputs and losses over a whole data set, a batch at a time."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxnet.core.layer import Layer, Mode, Params
from jaxnet.core.trees import Tree, all_finite, is_traced, widen
from jaxnet.core.validate import count_examples, require_count, require_finite
from jaxnet.objective import Batch
from jaxnet.train.devices import split_rows
from jaxnet.train.objectives import (
    AnyObjective,
    as_objective,
    check_data,
    explain_non_finite,
    hashable,
    value,
)
from jaxnet.train.run import Run

BATCH_SIZE = 256


def predict(
    net: Layer | Callable[[Params, Tree], Tree],
    run: Run | Params,
    x: Tree,
    *,
    batch_size: int = BATCH_SIZE,
    mode: Mode | None = None,
) -> Tree:
    """The output for every example in `x`, in order.

    Args:
        net: A layer, or any function `(params, x) -> y` such as a Flax model's `apply`.
        run: A `Run`, or bare parameters if the network has no state.
        x: The inputs.
        batch_size: How many examples to hold at a time.
        mode: Replaces evaluation mode with the run's state.
    """
    require_count("batch_size", batch_size)
    count_examples("x", x)
    if mode is not None and not isinstance(net, Layer):
        raise TypeError("mode goes with a jaxnet layer, but net is a function of (params, x)")
    params, mode = _opened(run, mode)
    y = _outputs(hashable(net), batch_size, params, x, mode)
    if not is_traced(finite := all_finite(y)) and not finite:
        require_finite("x", x)
    return y


def evaluate(
    objective: AnyObjective,
    run: Run | Params,
    data: Batch,
    *,
    batch_size: int = BATCH_SIZE,
    mode: Mode | None = None,
) -> Array:
    """The objective over all of `data`, penalty included. The other arguments are `predict`'s."""
    objective = as_objective(objective)
    require_count("batch_size", batch_size)
    params, mode = _opened(run, mode)
    check_data("data", objective, params, data, mode)
    loss: Array = mean_loss(objective, batch_size, params, data, mode)
    if not is_traced(finite := jnp.isfinite(loss)) and not finite:
        explain_non_finite("data", objective, params, data, mode)
    return loss


def evaluation_mode(run: Run) -> Mode:
    """The mode in which a run is evaluated."""
    return Mode(run.key, run.state, train=False)


@partial(jax.jit, static_argnums=(0, 1))
def mean_loss(
    objective: AnyObjective, batch_size: int, params: Params, data: Batch, mode: Mode
) -> Array:
    """The mean of the batches' losses, each weighted by its size."""

    def for_each_example(batch: Batch, mode: Mode) -> Array:
        loss = widen(value(objective, params, split_rows(batch), mode))
        return jnp.full(count_examples("batch", batch), loss)

    return jnp.mean(_in_batches(for_each_example, data, batch_size, mode))


@partial(jax.jit, static_argnums=(0, 1))
def _outputs(
    net: Callable[..., Tree], batch_size: int, params: Params, x: Tree, mode: Mode
) -> Tree:
    def output(x: Tree, mode: Mode) -> Tree:
        return net(params, x, mode) if isinstance(net, Layer) else net(params, x)

    return _in_batches(output, x, batch_size, mode)


def _in_batches(f: Callable[[Batch, Mode], Tree], data: Batch, size: int, mode: Mode) -> Tree:
    """The rows that `f` gives for consecutive batches, each with its own key, joined up."""
    count = count_examples("data", data)
    if count <= size:
        return f(data, mode)

    def apply(start: Array | int, length: int) -> Tree:
        batch = jax.tree.map(lambda a: lax.dynamic_slice_in_dim(a, start, length), data)
        key = None if mode.key is None else jax.random.fold_in(mode.key, start)
        return f(batch, Mode(key, mode.state, mode.train))

    whole = count - count % size
    stacked = lax.map(partial(apply, length=size), jnp.arange(0, whole, size))
    parts = [jax.tree.map(lambda a: a.reshape(whole, *a.shape[2:]), stacked)]
    if whole < count:
        parts.append(apply(whole, count - whole))
    return jax.tree.map(lambda *rows: jnp.concatenate(rows), *parts)


def _opened(run: Run | Params, mode: Mode | None) -> tuple[Params, Mode]:
    if isinstance(run, Run):
        return run.params, mode or evaluation_mode(run)
    return run, mode or Mode()
