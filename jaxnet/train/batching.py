"""Whether a model's loss and metrics over all the data follow from those of its batches.

An outside model's need not: a `nanmean` has weights that cannot be read, and a root of a mean has
none. So its data is evaluated whole where that fits, and else its batches are put to a test.
"""

from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from itertools import chain, groupby, islice
from typing import NamedTuple

import jax
import numpy as np

from jaxnet.core.batches import count_rows
from jaxnet.core.frozen import freeze, thaw
from jaxnet.core.layer import Mode, Params
from jaxnet.core.programs.jitted import Jitted, specs
from jaxnet.core.trees import Tree, is_traced
from jaxnet.objective import Batch
from jaxnet.train.data.source import Source, room_for
from jaxnet.train.devices.mesh import on_host
from jaxnet.train.metrics import Tally
from jaxnet.train.models import Model
from jaxnet.train.sizes import Footprint, footprint

WHOLE_BYTES = 2**26
"""Data is evaluated whole if no array then grows beyond this."""

LOSS_TOLERANCE, METRIC_TOLERANCE = 1e-4, 1e-3
"""The relative change that other batches may bring. Rounding can tip a prediction in a metric."""

NOISE_MARGIN, NOISE_DRAWS = 30, 3
"""A random loss may change by so many times the most that so many other keys change it."""

IF_ALL_MISSING = (
    "If NaN marks a missing value, a batch may hold nothing else: return each batch's total weight "
    'as aux, {"weight": w}'
)
"""The advice for a loss that is not finite in some batch."""


class Batching(NamedTuple):
    """How to evaluate some data.

    Attributes:
        size: How many examples to take at a time.
        is_tested: Whether the results must be held against those of other batches.
        eps: The precision of the coarsest dtype that the model computes in.
    """

    size: int
    is_tested: bool = False
    eps: float = 0.0


def batching_for(model: Model, params: Params, data: Source, size: int, mode: Mode) -> Batching:
    """How to get the results for all of `data`, given batches of `size` by default."""
    count = count_rows(data.like)
    if model.by_hand or (data.fits and count <= size):
        return Batching(size)
    usual = count if data.arrays is None else min(size, count)

    def example(length: int) -> tuple[Params, Batch, Mode]:
        return params, specs(data.like, length), mode.for_rows(slice(length))

    def traced(length: int) -> Footprint | None:
        with suppress(TypeError, ValueError, IndexError, AssertionError):  # it takes one size only
            return footprint(model, *example(length))
        return None

    if thaw(Jitted(_states_weight, model).shapes(*example(usual))):
        return Batching(size)
    whole = data.fits and traced(count)
    is_hidden = is_traced((params, data.arrays, mode))  # so that no test could be read
    if whole and (whole.largest <= WHOLE_BYTES or is_hidden):
        return Batching(count)
    other = None if is_hidden else whole or traced(other_size(usual))
    return Batching(size, is_tested=bool(other), eps=other.eps if other else 0)


def other_size(size: int) -> int:
    """The size of the batches that those of `size` are held against."""
    return size // 2 if size > 3 else size + 2


def joined(batches: Iterable[tuple[Batch, int]]) -> Iterator[tuple[Batch, int]]:
    """A stream's batches, with neighbours joined so that their examples can be shuffled together.

    Each part comes with the size of its first batch.
    """

    def form(pair: tuple[Batch, int]) -> list[tuple[int, ...]]:
        return [leaf.shape[1:] for leaf in jax.tree.leaves(pair[0])]

    for _, alike in groupby(batches, form):
        for first, size in alike:
            run = [first, *(batch for batch, _ in islice(alike, room_for(first)))]
            yield jax.tree.map(lambda *a: np.concatenate(list(map(on_host, a))), *run), size


def require_same_means(
    name: str,
    usual: Tally,
    shuffled: Tally,
    magnitudes: Tally,
    eps: float,
    wanted: Collection[str],
    noise: Callable[[str, int], float],
) -> None:
    """Refuse results that change when the examples are shuffled into batches of another size.

    `magnitudes` sums the batches' absolute values. `noise(key, draw)` is how far a result moves
    under another random key.
    """
    ours, theirs, scales = (
        jax.device_get(tally).means() for tally in (usual, shuffled, magnitudes)
    )
    for key in wanted:
        share = max(LOSS_TOLERANCE if key == "loss" else METRIC_TOLERANCE, 2 * eps)
        atol = share * np.nan_to_num(scales[key], posinf=0)
        rooms = chain([0.0], (NOISE_MARGIN * noise(key, draw) for draw in range(NOISE_DRAWS)))
        if not any(np.isclose(ours[key], theirs[key], 0, atol + a, equal_nan=True) for a in rooms):
            raise ValueError(
                f"the objective's {key!r} on {name} is {ours[key]:.6g} in the usual batches and "
                f"{theirs[key]:.6g} in others, expected the same: it is no mean over the examples "
                "whose weights can be read, and the data is too large or a stream, so it cannot be "
                'evaluated whole. Return each batch\'s total weight as aux, {"weight": w}, or make '
                "all the data one batch. Compute a function of a mean, such as a perplexity, from "
                "the mean afterwards."
            )


def _states_weight(model: Model, params: Params, batch: Batch, mode: Mode) -> Tree:
    return freeze(model.states_weight(params, batch, mode))
