"""Outputs for a whole data set, a batch at a time."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.core import Tracer
from jax.tree_util import keystr

from jaxnet.core.arrays import as_arrays
from jaxnet.core.batches import count_rows
from jaxnet.core.columns import columns_of, require_columns
from jaxnet.core.frozen import freeze, thaw
from jaxnet.core.layer import Layer, Mode, Params
from jaxnet.core.programs.jitted import Jitted, specs
from jaxnet.core.trees import Tree, is_inexact, refill
from jaxnet.core.validate import count_examples, require_count, require_finite
from jaxnet.fast.choose import fastest_output
from jaxnet.train.data.arrays import Arrays
from jaxnet.train.data.checks import (
    EXPLAINED_TOGETHER,
    fails,
    may_be_non_finite,
    require_finite_inputs,
    require_mask_for,
    screen,
)
from jaxnet.train.evaluate import in_batches, opened_run
from jaxnet.train.run import Run
from jaxnet.train.sizes import EVALUATED_TOGETHER


def predict(
    net: Layer | Callable[[Params, Tree], Tree],
    run: Run | Params,
    x: Tree,
    *,
    batch_size: int = EVALUATED_TOGETHER,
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
    if mode is not None and not isinstance(net, Layer):
        raise TypeError("mode goes with a jaxnet layer, but net is a function of (params, x)")
    params, mode, columns = opened_run(run, mode)
    if columns:
        require_columns("x", columns_of((x,)), columns, anywhere=not isinstance(net, Layer))
    source = Arrays("x", as_arrays("x", x))
    require_mask_for(mode, source.count)
    is_split = source.count > batch_size
    outputs, first, parts = Jitted(_outputs, net, batch_size, is_split), 0, []
    for part, _ in source.parts(batch_size, 0):
        count = source.count if source.fits else count_examples("x", part)
        own = mode.for_rows(slice(first, first + count))
        with jax.transfer_guard_host_to_device("allow"):  # `device_put` would take longer
            y, axes, screened = outputs(params, part, own, None if source.fits else first)
        if fails(screened) or isinstance(screened, Tracer):  # x may be known all the same
            part = jax.device_put(part)
            require_finite_inputs("x", part, not isinstance(net, Layer), first)
            if may_be_non_finite(y):
                _explain_outputs(net, params, part, y, own)
        parts.append(y)
        first += count
    if len(parts) == 1:
        return parts[0]
    return jax.tree.map(lambda axis, *a: jnp.concatenate(a, axis), refill(y, thaw(axes)), *parts)


def _outputs(
    net: Callable[..., Tree],
    size: int,
    is_split: bool,
    params: Params,
    x: Tree,
    mode: Mode,
    first: Array | None,
) -> Tree:
    """The outputs, the axis of the examples in each, and a `screen` of inputs and outputs."""

    def output(x: Tree, mode: Mode) -> Tree:
        return fastest_output(net, params, x, mode) if isinstance(net, Layer) else net(params, x)

    if not is_split:
        return (y := output(x, mode)), None, screen((x, y))

    def shapes_for(count: int) -> Tree:
        call = net if isinstance(net, Layer) else lambda params, x, _: net(params, x)
        some = replace(mode, mask=specs(mode.mask, count))
        return jax.eval_shape(partial(call, params), specs(x, count), some)

    axes, like = _axes_of_examples(shapes_for, size)

    def rows(x: Tree, mode: Mode) -> Tree:
        def examples_first(y: Array, axis: int, like: Any) -> Array:
            shape = (*like.shape[:axis], count_rows(x), *like.shape[axis + 1 :])
            return jnp.moveaxis(jnp.reshape(y, shape), axis, 0)  # it may have squeezed a batch of 1

        y = output(x, mode)
        return jax.tree.map(examples_first, y, axes, like), screen((x, y))[None]

    y, screens = in_batches(rows, x, size, mode, first)
    y = jax.tree.map(lambda a, axis: jnp.moveaxis(a, 0, axis), y, axes)
    return y, freeze(jax.tree.leaves(axes)), screens.sum()


def _axes_of_examples(shapes_for: Callable[[int], Tree], size: int) -> tuple[Tree, Tree]:
    """Which axis of each output follows the batch, and the outputs' shapes for some batch."""
    count = max(size, 2)  # an axis of 1 may be squeezed away
    try:
        like, more = shapes_for(count), shapes_for(count + 1)
    except (AssertionError, TypeError, ValueError):  # it takes one size only, or raises again
        like, count = shapes_for(size), size
        more = jax.tree.map(lambda a: specs(a, size + 1) if a.shape[:1] == (size,) else a, like)

    def axis(path: Any, a: Any, b: Any) -> int:
        changes = {
            i: pair
            for i, pair in enumerate(zip(a.shape, b.shape, strict=False))
            if pair[0] != pair[1]
        }
        if a.ndim != b.ndim or list(changes.values()) != [(count, count + 1)]:
            raise ValueError(
                f"the output{keystr(path)} has shape {a.shape} for {count} examples and {b.shape} "
                f"for {count + 1}, expected one axis with an entry for each example, along which "
                "to join the batches; or give a batch_size that holds all of x"
            )
        return int(min(changes))

    return jax.tree.map_with_path(axis, like, more), like


def _explain_outputs(net: Any, params: Params, x: Tree, y: Tree, mode: Mode) -> None:
    """Raise if the inputs are to blame for outputs that are not finite."""
    require_finite("x", x := jax.device_get(x))
    floats = filter(is_inexact, jax.tree.leaves(jax.device_get(y)))
    if isinstance(net, Layer):  # outside `jit`, a layer can raise
        rows = np.unique(np.concatenate([np.nonzero(~np.isfinite(a))[0] for a in floats]))
        if len(rows := rows[rows < count_rows(x)][:EXPLAINED_TOGETHER]):
            net(params, jax.tree.map(lambda a: a[rows], x), mode.for_rows(rows))
