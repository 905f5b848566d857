"""Knowing a run by doing its first epochs again, where no digest can speak for it."""

import math
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import jax
import numpy as np

from jaxnet.core.trees import float_info
from jaxnet.train.data.stream import Stream
from jaxnet.train.devices.mesh import on_host
from jaxnet.train.devices.processes import Processes
from jaxnet.train.run import Progress, Run
from jaxnet.train.trainer import Trainer

FEWEST_STEPS = 256
"""The first epoch is trained again, and more until they hold so many steps. An optimiser shows
only in the losses that follow its first steps."""

RETRAINING_SECONDS = 3.0
"""After those, the saved epochs are trained again for so long, which for a small run is all."""

TOLERANCE = 1e-4
"""The relative change in an epoch's loss that another order of float32 sums explains."""

NUDGES = (16, 128)
"""By how many floats the start is moved, to see how much this run amplifies rounding.
Rounding may tip a unit over a kink that the smaller nudge leaves alone."""

MARGIN = 10
"""That is one sample of a random spread, so a true twin may lie so many times further off."""

REREADING_SECONDS = 10.0
"""A stream's finished epochs are read again in order for so long, and then only the latest."""


def trains_the_same(
    train: Callable[[Run], Trainer], start: Run, saved: Progress, held: int, processes: Processes
) -> bool:
    """Whether `train(start)` comes to the first `held` saved losses, apart from rounding."""
    fewest = FEWEST_STEPS * len(saved.history.loss) / max(1, int(saved.run.step) - int(start.step))

    def trained(run: Run, most: int, seconds: float) -> Progress:
        trainer = train(run)
        trainer.advance(1)  # it compiles, which is not counted
        end = time.monotonic() + seconds
        while trainer.finished < most and not trainer.diverged:
            if trainer.finished >= fewest and not processes.least(time.monotonic() < end):
                break
            trainer.advance(processes.least(min(trainer.stretch, most - trainer.finished)))
        return trainer.progress()

    again = trained(start, held, RETRAINING_SECONDS)
    epochs = min(held, max(len(again.history.loss), math.ceil(fewest)))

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
            if epochs == len(saved.history.loss)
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

    found, spread = gaps(saved, again), np.zeros(1)
    for floats in NUDGES:
        if (found <= TOLERANCE + MARGIN * spread).all():
            return True
        params = jax.tree.map(partial(_nudged, floats), start.params)
        nudged = trained(replace(start, params=params), epochs, math.inf)
        spread = np.maximum(spread, np.nan_to_num(gaps(again, nudged), posinf=0))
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


def _nudged(floats: int, leaf: jax.Array) -> jax.Array:
    values, eps = on_host(leaf), float(float_info(leaf.dtype).eps)
    size = max(eps, floats * min(eps, float(np.finfo(np.float32).eps)))
    signs = np.random.RandomState(0).choice([-1, 1], values.shape)
    return jax.numpy.asarray(values * (1 + size * signs), leaf.dtype)
