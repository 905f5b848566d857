"""Race every interface on a seeded spread of networks, image sizes and batch sizes."""

import time
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import numpy as np

from experiments import style
from experiments.speed.race import Contender, race
from experiments.speed.with_jax import Flax, Scan
from experiments.speed.with_jaxnet import Jaxnet
from experiments.speed.with_torch import PyTorch
from experiments.speed.workloads import Workload

INTERFACES = ("predict one", "predict all", "evaluate", "step", "fit", "fit, watched", "stream")

SHORTEST_TURN = 0.1
"""A call is repeated until it has taken so many seconds."""


def calls(model: Any) -> dict[str, Callable[[], Any]]:
    """One call of each interface. A stream's batches are NumPy's, and the rest the model's own."""
    (x, labels), work = model.data, model.work
    cuts = [slice(first, first + work.batch) for first in range(0, work.examples, work.batch)]
    arrays = work.data()
    stream = [(arrays[0][cut], arrays[1][cut]) for cut in cuts]
    return {
        "predict one": partial(model.predict, x[:1]),
        "predict all": partial(model.predict, x),
        "evaluate": model.evaluate,
        "step": partial(model.steps, [(x[cut], labels[cut]) for cut in cuts]),
        "fit": model.epoch,
        "fit, watched": model.watched_epoch,
        "stream": partial(model.stream, stream),
    }


def races(work: Workload, interfaces: Iterable[str], rounds: int) -> dict[str, dict[str, Any]]:
    """For each interface, each contender's calls a second in each round."""
    models = {"jaxnet": Jaxnet(work), "Flax": Flax(work), "PyTorch": PyTorch(work)}
    ways = {name: calls(model) for name, model in models.items()}
    if work.on_images:  # small batches stay in the cache
        for name, peer in (("Flax", Flax), ("PyTorch", PyTorch)):
            found = calls(peer(work, reach=work.batch))
            ways[f"{name}, small batches"] = {k: found[k] for k in ("predict all", "evaluate")}
    else:  # inside a `scan`, XLA's convolution crawls
        found = calls(Scan(work))
        ways["Flax, scan"] = {k: found[k] for k in ("fit", "fit, watched")}
    return {
        interface: race(
            {name: _repeated(way[interface]) for name, way in ways.items() if interface in way},
            rounds,
        )
        for interface in interfaces
    }


def lead(speeds: dict[str, np.ndarray], peers: str) -> float:
    """jaxnet's speed over the fastest peer whose name starts so, as the median over rounds."""
    rivals = [speed for name, speed in speeds.items() if name.startswith(peers)]
    return min(float(np.median(speeds["jaxnet"] / speed)) for speed in rivals)


def main(workloads: list[Workload], rounds: int) -> None:
    """Print jaxnet's speed over plain JAX's and over PyTorch's."""
    rows = []
    for work in workloads:
        print(f"Racing: {work}", flush=True)
        results = races(work, INTERFACES, rounds).values()
        rows.append([work, *(f"{lead(s, 'Flax'):.2f}, {lead(s, 'PyTorch'):.2f}" for s in results)])
    style.table(["over Flax, over PyTorch", *INTERFACES], rows)


def _repeated(call: Callable[[], Any]) -> Contender:
    call()  # it compiles
    began = time.perf_counter()
    call()
    count = 1 + int(SHORTEST_TURN / (time.perf_counter() - began))
    return Contender(lambda: [call() for _ in range(count)], count, warm=True)
