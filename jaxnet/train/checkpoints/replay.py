"""Knowing a run by doing its first epochs again, where no digest can speak for it."""

import time
from collections.abc import Callable
from dataclasses import replace

import jax
import numpy as np

from jaxnet.core.trees import float_info
from jaxnet.train.data.stream import Stream
from jaxnet.train.devices.mesh import on_host
from jaxnet.train.devices.processes import Processes
from jaxnet.train.run import Progress, Run

FEWEST_STEPS = 256
"""The first epoch is trained again, and more until they hold so many steps. An optimiser shows
only in the losses that follow its first steps."""

TOLERANCE = 1e-4
"""The relative change in an epoch's loss that another order of float32 sums explains."""

NUDGE = 16
"""By how many floats the start is moved, to see how much this run amplifies rounding."""

MARGIN = 10
"""That is one sample of a random spread, so a true twin may lie so many times further off."""

REREADING_SECONDS = 10.0
"""A stream's finished epochs are read again in order for so long, and then only the latest."""


def trains_the_same(train: Callable[[Run, int], Progress], start: Run, saved: Progress) -> bool:
    """Whether `train(start, epochs)` gives the saved losses, as nearly as rounding allows."""
    held = len(saved.history.loss)
    steps = max(1, int(saved.run.step) - int(start.step)) / held
    epochs = min(held, int(np.ceil(FEWEST_STEPS / steps)))

    def losses(progress: Progress) -> np.ndarray:
        columns = [progress.history.loss, progress.history.validation_loss]
        found = np.stack([a[:epochs] for a in columns if a is not None])
        return np.pad(found, [(0, 0), (0, epochs - found.shape[1])], constant_values=np.inf)

    def travel(progress: Progress) -> np.ndarray:
        """The way from the start, if the saved run is at the end of the same epochs."""
        pairs = zip(*(jax.tree.leaves(r.params) for r in (progress.run, start)), strict=True)
        ways = [
            (on_host(a).astype(complex) - on_host(b).astype(complex)).ravel()
            for a, b in pairs
            if epochs == held
        ]
        return np.concatenate([*ways, [0]])

    def gaps(one: Progress, other: Progress) -> np.ndarray:
        """Relative distances, each at least as large as those of the epochs before."""
        a, b = losses(one), losses(other)
        with np.errstate(invalid="ignore", divide="ignore"):
            scale = np.fmax(abs(a), TOLERANCE * np.fmax.accumulate(abs(a), axis=1))
            by_epoch = np.where((a == b) | (np.isnan(a) & np.isnan(b)), 0, abs(a - b) / scale)
        way = travel(one)
        apart = np.linalg.norm(way - travel(other)) / (np.linalg.norm(way) or 1)
        return np.maximum.accumulate(np.append(by_epoch.max(0), apart))

    again = train(start, epochs)
    if ((found := gaps(saved, again)) <= TOLERANCE).all():
        return True
    nudged = train(replace(start, params=jax.tree.map(_nudged, start.params)), epochs)
    spread = np.nan_to_num(gaps(again, nudged), posinf=0)
    return bool((found <= TOLERANCE + MARGIN * spread).all())


def changed_epoch(stream: Stream, digests: dict[int, bytes], processes: Processes) -> int | None:
    """The first of the finished epochs in which `stream` is seen to give other batches."""
    end = time.monotonic() + REREADING_SECONDS
    first, latest = min(digests), max(digests)
    for epoch, digest in digests.items():
        in_time = epoch in (first, latest) or processes.least(time.monotonic() < end)
        if in_time and stream.reread(epoch) != digest:
            return epoch
    return None


def _nudged(leaf: jax.Array) -> jax.Array:
    values, eps = on_host(leaf), float(float_info(leaf.dtype).eps)
    size = max(eps, NUDGE * min(eps, float(np.finfo(np.float32).eps)))
    signs = np.random.RandomState(0).choice([-1, 1], values.shape)
    return jax.numpy.asarray(values * (1 + size * signs), leaf.dtype)
