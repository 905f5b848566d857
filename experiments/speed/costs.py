"""What training costs apart from its steady pace: memory, and more data."""

from dataclasses import replace
from functools import partial
from typing import Any

import jax
import numpy as np

import jaxnet as jn
from experiments.speed import with_jax, with_jaxnet
from experiments.speed.race import race
from experiments.speed.workloads import Workload


def temporaries(work: Workload) -> tuple[int, int]:
    """The bytes that one step needs beside its arguments and results: by hand, and `jax.grad`'s."""
    descent, run = with_jaxnet.set_up(work)
    batch = replace(work, examples=work.batch).data()
    automatic = jax.grad(partial(with_jax.loss, work), has_aux=True)
    assert isinstance(descent.objective, jn.Objective)
    return (
        temporary_bytes(descent.objective.grad, run.params, batch),
        temporary_bytes(automatic, *with_jax.Flax(work).state[:2], *batch),
    )


def data_copies(work: Workload) -> float:
    """What a compiled epoch holds, in copies of its data."""
    (descent, run), data = with_jaxnet.set_up(work), work.data()
    return 1 + temporary_bytes(descent.epoch, run, data) / sum(array.nbytes for array in data)


def slowdown(work: Workload, rounds: int) -> np.ndarray:
    """The time per example with ten times the data, over that with the data, in each round."""
    examples = 10 * work.examples
    batch = examples if work.batch == work.examples else work.batch
    larger = replace(work, examples=examples, batch=batch)
    speeds = race({"small": with_jaxnet.fit(work), "large": with_jaxnet.fit(larger)}, rounds)
    return np.asarray(speeds["small"] / speeds["large"])


def temporary_bytes(f: Any, *args: Any) -> int:
    """What the compiled `f` needs beside its arguments and results."""
    analysis: Any = jax.jit(f).lower(*args).compile().memory_analysis()
    return int(analysis.temp_size_in_bytes)
