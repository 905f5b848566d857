"""Losses and metrics over a whole data set, a batch at a time."""

from collections import OrderedDict
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import replace
from typing import Any, overload

import jax
import jax.numpy as jnp
from jax import Array
from jax.core import Tracer
from jax.sharding import Mesh

from jaxnet.core.arrays import as_arrays
from jaxnet.core.batches import count_rows, scan_batches, slice_rows
from jaxnet.core.columns import Columns
from jaxnet.core.layer import Mode, Params
from jaxnet.core.programs.jitted import Jitted
from jaxnet.core.trees import Tree
from jaxnet.core.validate import count_examples, require_count
from jaxnet.objective import Batch
from jaxnet.train.batching import (
    IF_ALL_MISSING,
    Batching,
    batching_for,
    joined,
    other_size,
    require_same_means,
)
from jaxnet.train.data.checks import (
    explain_non_finite,
    fails,
    require_finite_inputs,
    require_mask_for,
    screen,
)
from jaxnet.train.data.opening import open_data
from jaxnet.train.data.shuffle import shuffled
from jaxnet.train.data.source import Source
from jaxnet.train.devices.mesh import from_mesh, keep_whole, split_rows, to_mesh, using
from jaxnet.train.devices.processes import Processes
from jaxnet.train.metrics import Metric, Tally
from jaxnet.train.models import Model
from jaxnet.train.objectives import AnyObjective, as_model
from jaxnet.train.run import Run
from jaxnet.train.sizes import EVALUATED_TOGETHER


@overload
def evaluate(
    objective: AnyObjective,
    run: Run | Params,
    data: Batch,
    *,
    batch_size: int = ...,
    mode: Mode | None = ...,
    metrics: None = None,
) -> Array: ...
@overload
def evaluate(
    objective: AnyObjective,
    run: Run | Params,
    data: Batch,
    *,
    batch_size: int = ...,
    mode: Mode | None = ...,
    metrics: Mapping[str, Metric],
) -> dict[str, Array]: ...
def evaluate(
    objective: AnyObjective,
    run: Run | Params,
    data: Batch,
    *,
    batch_size: int = EVALUATED_TOGETHER,
    mode: Mode | None = None,
    metrics: Mapping[str, Metric] | None = None,
) -> Array | dict[str, Array]:
    """The objective over all of `data`, penalty included.

    With `metrics`, it is a dict of `"loss"` and each metric, and `metrics={}` gives an outside
    model's own. `data` is what `fit` takes, and the other arguments are `predict`'s.
    """
    model = as_model(objective, metrics)
    require_count("batch_size", batch_size)
    params, mode, columns = opened_run(run, mode)
    source = open_data("data", data, model, params, mode, columns, 0, Processes(None))
    evaluation = Evaluation(model, source, batching_for(model, params, source, batch_size, mode))
    means = evaluation.means(params, mode, 0, tested=["loss"] if metrics is None else None)
    means = {name: a if isinstance(a, Array) else jnp.asarray(a) for name, a in means.items()}
    return means["loss"] if metrics is None else means


class Evaluation:
    """A model on some data, which may be evaluated again and again.

    Attributes:
        batching: How it is cut into batches.
        resident: The data on the devices once it has settled, or None if it is read each time.
    """

    def __init__(
        self, model: Model, source: Source, batching: Batching, mesh: Mesh | None = None
    ) -> None:
        self._model, self._source, self.batching, self._mesh = model, source, batching, mesh
        self._compiled: dict[tuple[Any, int], Jitted] = {}
        self.resident: Batch = None

    def settle(self) -> None:
        """Put data that fits on the devices for good, and refuse its bad inputs now."""
        if self._source.fits:
            self.resident = to_mesh(self._source.arrays, self._mesh)
            self._require_finite_inputs(self.resident, 0)

    def means(
        self, params: Params, mode: Mode, epoch: int, tested: Collection[str] | None = ()
    ) -> dict[str, Any]:
        """The loss and the metrics. `epoch` is what a stream is asked for.

        Where the batching is in doubt, those that are `tested`, or all for None, are refused unless
        other batches give the same.
        """
        total, means, batches = self._tally(params, mode, epoch)
        if self.batching.is_tested and batches > 1 and tested != ():

            def noise(name: str, draw: int) -> float:
                key = None if mode.key is None else jax.random.fold_in(mode.key, draw + 1)
                again = self._tally(params, replace(mode, key=key), epoch)[1][name]
                return float(jnp.nan_to_num(abs(again - means[name])))

            other, sizes = self._shuffled_tallies(params, mode, epoch)
            name, eps = self._source.name, self.batching.eps
            require_same_means(name, total, other, sizes, eps, tested or list(means), noise)
        return means

    def _tally(self, params: Params, mode: Mode, epoch: int) -> tuple[Tally, dict[str, Any], int]:
        """The tally of all the data, its means, and the number of batches."""
        total, batches, count = None, 0, 0
        for part, size, own, first in self._parts(mode, epoch):
            tally, means = self._measure(params, part, size, own, first)
            batches, count = batches - (-count_rows(part) // size), count + count_rows(part)
            if first is None:
                return tally, means, batches
            total = jax.device_get(tally).after(total)
        assert total is not None
        require_mask_for(mode, count)
        if not total.weight:
            raise ValueError(f"{self._source.name}: the weights are all 0, expected some above 0")
        return total, total.means(), batches

    def _shuffled_tallies(self, params: Params, mode: Mode, epoch: int) -> list[Any]:
        """What `_in_other_batches` gives, summed over the parts."""
        totals: list[Any] = [None, None]
        for part, size, own, _ in self._parts(mode, epoch, joins=True):
            tallies = self._run(_in_other_batches, other_size(size), params, part, own)
            totals = list(map(Tally.after, jax.device_get(tallies), totals))
        return totals

    def _parts(
        self, mode: Mode, epoch: int, joins: bool = False
    ) -> Iterator[tuple[Batch, int, Mode, int | None]]:
        """Each part of the data on the devices, its batch size, its mode and its first example.

        The last is None for a part that is all the data. If it `joins`, a part holds many of a
        stream's batches.
        """
        size, source, first = self.batching.size, self._source, 0
        if source.fits:
            data = to_mesh(source.arrays, self._mesh) if self.resident is None else self.resident
            yield data, size, mode, None
            return
        parts = source.parts(size, epoch)
        for part, own_size in joined(parts) if joins and source.arrays is None else parts:
            own = mode.for_rows(slice(first, first + count_rows(part)))
            require_mask_for(own, count_rows(part))
            yield to_mesh(part, self._mesh), own_size, own, first
            first += count_rows(part)

    def _run(self, function: Callable[..., Any], size: int, *arrays: Any) -> Any:
        if (function, size) not in self._compiled:
            self._compiled[function, size] = Jitted(function, self._model, size)
        with using(self._mesh):
            return self._compiled[function, size](*arrays)

    def _require_finite_inputs(self, part: Batch, first: int) -> None:
        name, model = self._source.name, self._model
        with using(self._mesh):
            require_finite_inputs(name, model.inputs(name, part), model.allows_nan, first)

    def _measure(
        self, params: Params, part: Batch, size: int, mode: Mode, first: Any
    ) -> tuple[Tally, dict[str, Any]]:
        tally, means, screened = self._run(_measured, size, params, part, mode, first)
        if fails(screened) or isinstance(screened, Tracer):
            self._require_finite_inputs(part, first or 0)
            if fails(tally.sums["loss"]):
                self._explain(*from_mesh((params, part, mode)))
        return tally, means

    def _explain(self, params: Params, part: Batch, mode: Mode) -> None:
        try:
            explain_non_finite(self._source.name, self._model, params, part, mode)
        except ValueError as error:
            if self.batching.is_tested:
                raise ValueError(f"{error}. {IF_ALL_MISSING}") from error
            raise


def tally_all(model: Model, size: int, params: Params, data: Batch, mode: Mode) -> Tally:
    """The tally of all of `data`, `size` examples at a time, for code that is being traced."""
    return _measured(model, size, params, data, mode, None)[0]


def _measured(
    model: Model, size: int, params: Params, data: Batch, mode: Mode, first: Array | None
) -> tuple[Tally, dict[str, Array], Array]:
    """The tally, its means, and a `screen` of the inputs and the loss.

    `data` is all of the data, unless it starts at the example `first`.
    """

    def tally(batch: Batch, mode: Mode) -> Tree:
        found = model.tally(params, batch := split_rows(batch), mode)
        screened = screen((model.inputs("data", batch), found.sums["loss"]))
        return jax.tree.map(jnp.atleast_1d, (found, screened))

    tallies, screens = in_batches(tally, data, size, mode, first)
    return keep_whole((total := tallies.total(), OrderedDict(total.means()), screens.sum()))  # type: ignore[no-any-return]


def _in_other_batches(
    model: Model, size: int, params: Params, data: Batch, mode: Mode
) -> tuple[Tally, Tally]:
    """The tally of the examples in a random order, and that of its batches' absolute values."""

    def tally(rows: Array, own: Mode) -> Tree:
        batch, mask = jax.tree.map(lambda a: a[rows], (data, mode.mask))
        found = model.tally(params, split_rows(batch), replace(own, mask=mask))
        return jax.tree.map(jnp.atleast_1d, found)

    order = shuffled(jax.random.key(0), count_rows(data))
    tallies = in_batches(tally, order, size, replace(mode, mask=None), None)
    return keep_whole((tallies.total(), jax.tree.map(abs, tallies).total()))  # type: ignore[no-any-return]


def in_batches(
    f: Callable[[Batch, Mode], Tree], data: Batch, size: int, mode: Mode, first: Array | None
) -> Tree:
    """The rows that `f` gives for consecutive batches, each with its own key, joined up."""
    count = count_examples("data", data)
    if count <= size and first is None:
        return f(data, mode)

    def apply(_: None, start: Array | int, length: int) -> tuple[None, Tree]:
        place = start if first is None else first + start
        key = None if mode.key is None else jax.random.fold_in(mode.key, place)
        batch, mask = slice_rows((data, mode.mask), start, length)
        return None, f(batch, replace(mode, key=key, mask=mask))

    return scan_batches(apply, None, count, size)[1]


def opened_run(run: Run | Params, mode: Mode | None) -> tuple[Params, Mode, Columns]:
    """The parameters to evaluate, the mode, and the columns that data frames must have."""
    if isinstance(mode, Mode) and mode.mask is not None:
        mode = replace(mode, mask=as_arrays("mode.mask", mode.mask))
    if isinstance(run, Run):
        return run.eval_params, mode or run.mode(), run.columns
    return run, mode or Mode(), ()
