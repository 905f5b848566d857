"""How fast is an epoch whose data is not in memory? A 784-128-10 network at batch 64."""

import tempfile
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np
import torch
from torch.utils import data

from experiments.speed.race import Contender, race, spread
from experiments.speed.with_jaxnet import Jaxnet
from experiments.speed.with_torch import PyTorch
from experiments.speed.workloads import Workload
from experiments.style import table

WORK = Workload((784,), (128,), 64, 128_000)
"""Its inputs take 400 MB."""

IN_MEMORY, PEER = "in memory", "PyTorch, usual loader"


def contenders(work: Workload, folder: Path) -> dict[str, Contender]:
    """Each trains for an epoch, by default with jaxnet. All but the first read a file."""
    x, labels = work.data()
    np.save(folder / "x.npy", x)
    mapped = np.load(folder / "x.npy", mmap_mode="r")

    def batches(epoch: int) -> Iterator[Any]:
        for rows in np.random.default_rng(epoch).permutation(len(x)).reshape(-1, work.batch):
            yield mapped[rows], labels[rows]

    def fit(source: Any) -> Contender:
        return Contender(partial(Jaxnet(hollow).epoch, source), work.examples)

    def pytorch(by_batch: bool) -> Contender:
        loader = _loader(work, mapped, labels, by_batch)
        return Contender(partial(PyTorch(hollow).steps, loader), work.examples)

    hollow = replace(work, examples=work.batch)  # a model is handed the data, so needs none
    return {
        IN_MEMORY: fit(jax.device_put((x, labels))),
        "memory-mapped": fit((mapped, labels)),
        "batches(epoch)": fit(batches),
        "fastest loader": fit(lambda epoch: _loader(work, mapped, labels, by_batch=True)),
        PEER: pytorch(by_batch=False),
        "PyTorch, fastest loader": pytorch(by_batch=True),
    }


def _loader(work: Workload, x: np.ndarray, labels: np.ndarray, by_batch: bool) -> Any:
    """A `DataLoader` that reads an example at a time, as is usual, or a batch, as is fastest."""

    class Examples:
        def __len__(self) -> int:
            return len(x)

        def __getitem__(self, rows: Any) -> Any:
            return torch.from_numpy(np.array(x[rows], copy=not by_batch or None)), targets[rows]

    x, targets = np.asarray(x), torch.from_numpy(labels).long()
    if not by_batch:
        return data.DataLoader(Examples(), work.batch, shuffle=True)
    order = data.BatchSampler(data.RandomSampler(range(len(x))), work.batch, drop_last=False)
    return data.DataLoader(Examples(), batch_size=None, sampler=order)


def main(rounds: int = 5) -> None:
    """Print each contender's speed, and its ratios to training in memory and to PyTorch."""
    with tempfile.TemporaryDirectory() as folder:
        speeds = race(contenders(WORK, Path(folder)), rounds)
    rows = [
        [name, f"{np.median(a):,.0f}", spread(a / speeds[IN_MEMORY]), spread(a / speeds[PEER])]
        for name, a in speeds.items()
    ]
    table(["data", "examples a second", "× in memory", "× PyTorch"], rows)


if __name__ == "__main__":
    main()
