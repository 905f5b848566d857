"""The one place where what the user passed as data is told apart and checked."""

from collections.abc import Iterable
from typing import Any

import jax

from jaxnet.core.arrays import as_batch
from jaxnet.core.batches import count_rows
from jaxnet.core.columns import Columns, columns_of, require_columns
from jaxnet.core.layer import Mode, Params
from jaxnet.core.programs.jitted import specs
from jaxnet.objective import Batch
from jaxnet.train.data.arrays import Arrays
from jaxnet.train.data.checks import DataCheck, require_mask_for
from jaxnet.train.data.source import Source
from jaxnet.train.data.stream import Stream
from jaxnet.train.devices.processes import Processes
from jaxnet.train.models import Model

CHECKED_TOGETHER = 256
"""The network is traced on so many examples to learn what the targets in a file must be like."""


def open_data(
    name: str,
    data: Any,
    model: Model,
    params: Params,
    mode: Mode,
    columns: Columns,
    epoch: int,
    processes: Processes,
) -> Source:
    """`data` as a source. A stream's first batch is read from `epoch`.

    Its frames must have the `columns`, if there are any.
    """
    refuses = DataCheck(model)

    def check(name: str, data: Batch, like: Batch = None) -> None:
        refuses(name, params, data, mode, like)

    require_rereadable(name, data)
    if callable(data):
        return Stream(name, data, epoch, check, columns, processes)
    columns = require_columns(name, columns_of(data), columns)
    data = as_batch(name, data)
    model.inputs(name, data)
    source = Arrays(name, data, columns)
    require_mask_for(mode, source.count)
    if source.fits:
        check(name, data)
        return source
    first, is_weightless = 0, True
    for part, size in source.parts(min(CHECKED_TOGETHER, source.count), epoch):
        check(f"from row {first} on, {name}" if first else name, part, specs(part, size))
        first += count_rows(part)
        is_weightless &= model.is_weightless(part)
    if is_weightless:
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
            "generator's function without calling it, or lambda epoch: loader. For a checkpoint, "
            "seed the loader's shuffle by the epoch."
        )
