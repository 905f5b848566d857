"""The race on a GPU, at sizes that fill one, and in mixed precision where people would use it.

Each contender has a process of its own, so that the peak of memory is its own too.
"""

from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from typing import Any

import jax
import numpy as np
import torch

from experiments import style
from experiments.speed import sequences
from experiments.speed.race import Contender, race
from experiments.speed.sequence_models import Model
from experiments.speed.with_jax import Flax, Scan
from experiments.speed.with_jaxnet import Jaxnet
from experiments.speed.with_torch import PyTorch
from experiments.speed.workloads import Workload

_CONVS: Any = (32, 3, "SAME"), (64, 3, "SAME")

WORKLOADS: dict[str, Workload | Model] = {
    "mlp-64": Workload((784,), (128,), 64, 64 * 2000, optimizer="adam"),
    "cnn": Workload((28, 28, 1), (), 128, 128 * 400, _CONVS, "adam"),
    "resnet": Workload((32, 32, 3), (), 512, 512 * 40, (), "adam", (64, 128, 256), mixed=True),
    "lstm": Model(65, length=256, batch=64, width=512, layers=0, steps=20, mixed=True),
    "gpt-char": Model(65, 256, 64, width=384, layers=6, steps=40, heads=6, mixed=True),
    "gpt2": Model(50304, 1024, 8, width=768, layers=12, steps=12, heads=12, mixed=True),
}


def contenders(work: Workload | Model) -> dict[str, Callable[[], Contender]]:
    """What makes each contender, whose turn is one epoch."""
    if isinstance(work, Model):
        found: dict[str, Any] = sequences.CONTENDERS.copy()
        if work.layers:  # it does not compile an LSTM
            found["torch.compile"] = partial(sequences.pytorch, compiled=True)
        return {name: partial(make, work) for name, make in found.items()}

    def of(kind: Any, **options: Any) -> Callable[[], Contender]:
        return lambda: Contender(kind(work, **options).epoch, work.examples)

    return {
        "jaxnet": of(Jaxnet),
        "scan": of(Scan, unroll=1 if work.stages else 16),
        "step loop": of(Flax),
        "PyTorch": of(PyTorch),
        "torch.compile": of(PyTorch, compiled=True),
    }


def measure(work: Workload | Model, name: str, rounds: int) -> tuple[float, float]:
    """One contender's median milliseconds a step, and its peak of gigabytes on the device."""
    steps = work.steps if isinstance(work, Model) else work.examples // work.batch
    turn = contenders(work)[name]().run
    turn()  # a CUDA graph is recorded in the second
    pace = np.median(race({name: Contender(turn, steps)}, rounds)[name])
    of_jax = (jax.devices()[0].memory_stats() or {}).get("peak_bytes_in_use", 0)
    peak = torch.cuda.max_memory_allocated() if "torch" in name.lower() else of_jax
    return float(1e3 / pace), peak / 1e9


def main(workloads: dict[str, Workload | Model], rounds: int) -> None:
    """Print each contender's time and memory, and jaxnet's speed over the fastest peer's."""
    names, rows = ("jaxnet", "scan", "step loop", "PyTorch", "torch.compile"), []
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
        for title, work in workloads.items():
            print(f"Racing: {title}", flush=True)
            found = {
                name: pool.submit(measure, work, name, rounds).result() for name in contenders(work)
            }
            best = min(time for name, (time, _) in found.items() if name != "jaxnet")
            cells = [
                "{:.3g}, {:.1f}".format(*found[name]) if name in found else "" for name in names
            ]
            rows.append([title, *cells, f"{best / found['jaxnet'][0]:.2f}"])
    style.table(["ms a step, peak GB", *names, "over the fastest"], rows)
