"""The one place where what the user passed as data is told apart and checked."""

from collections.abc import Iterable
from typing import Any

import jax
import numpy as np

from jaxnet.core.arrays import as_batch
from jaxnet.core.batches import count_rows
from jaxnet.core.layer import Mode, Params
from jaxnet.core.programs.jitted import specs
from jaxnet.objective import Batch
from jaxnet.train.data.arrays import Arrays
from jaxnet.train.data.checks import DataCheck
from jaxnet.train.data.source import Source
from jaxnet.train.data.stream import Stream
from jaxnet.train.devices.processes import Processes
from jaxnet.train.models import Model

CHECKED_TOGETHER = 256
"""The network is traced on so many examples to learn what the targets in a file must be like."""


def open_data(
    name: str, data: Any, model: Model, params: Params, mode: Mode, epoch: int, processes: Processes
) -> Source:
    """`data` as a source. A stream's first batch is read from `epoch`."""
    refuses = DataCheck(model)

    def check(name: str, data: Batch, like: Batch = None) -> None:
        refuses(name, params, data, mode, like)

    require_rereadable(name, data)
    if callable(data):
        return Stream(name, data, epoch, check, processes)
    data = as_batch(name, data)
    model.inputs(name, data)
    source = Arrays(name, data)
    if source.fits:
        check(name, data)
        return source
    first, weight = 0, 0.0
    for part, size in source.parts(min(CHECKED_TOGETHER, source.count), epoch):
        check(f"from row {first} on, {name}" if first else name, part, specs(part, size))
        first += count_rows(part)
        weight = weight or float(np.asarray(model.weight(part)))
    if not weight:
        raise ValueError(f"{name}: the weights are all 0, expected some above 0")
    return source


def require_rereadable(name: str, data: Any) -> None:
    """Refuse a generator or a loader in place of the function that makes one."""
    is_leaf = jax.tree_util.all_leaves([data]) and not callable(data)
    if (
        is_leaf
        and isinstance(data, Iterable)
        and not (hasattr(data, "__array__") or isinstance(data, str | jax.Array))
    ):
        raise TypeError(
            f"{name} is a {type(data).__name__}, expected arrays or a function batches(epoch) that "
            "gives each epoch's batches anew, since a generator would run dry after one. Pass the "
            "generator's function without calling it, or lambda epoch: loader."
        )


def require_same_columns(data: Any, validation: Any) -> None:
    """Refuse frames with the same columns in another order, since arrays go by position."""

    def columns(tree: Any) -> list[list[Any]]:
        parts = tree[:3] if isinstance(tree, list | tuple) else [tree]
        return [list(getattr(part, "columns", ())) for part in parts]

    for ours, theirs in zip(columns(data), columns(validation), strict=False):
        if ours != theirs and set(ours) == set(theirs):
            raise ValueError(f"validation has the columns {theirs}, expected data's order, {ours}")
