"""Race jaxnet against PyTorch, scikit-learn and plain JAX. Run nothing else meanwhile."""

import argparse
import os
from dataclasses import replace
from importlib.metadata import version
from typing import Any

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import psutil
import torch

from experiments import style
from experiments.speed import costs, interfaces, on_gpu, sequences, streaming, waiting
from experiments.speed.checking import checkers
from experiments.speed.race import Contender, race, spread
from experiments.speed.with_jax import Flax, Scan
from experiments.speed.with_jaxnet import Jaxnet
from experiments.speed.with_sklearn import scikit_learn
from experiments.speed.with_torch import PyTorch
from experiments.speed.workloads import MAIN, OTHERS, Workload, drawn

PEERS = ("scan", "step loop", "PyTorch", "torch.compile", "scikit-learn")
PARTS = (
    "interfaces",
    "training",
    "sequences",
    "memory",
    "streams",
    "checking",
    "costs",
    "waiting",
    "gpu",
)

Speeds = dict[str, np.ndarray]


def contenders(work: Workload, compiled: bool) -> dict[str, Contender]:
    """Everyone who can train this workload."""
    crawls = work.on_images and jax.default_backend() == "cpu"  # so give `scan` a shorter epoch
    models: dict[str, Any] = {
        "jaxnet": Jaxnet(work),
        "scan": Scan(replace(work, examples=2 * work.batch) if crawls else work),
        "step loop": Flax(work),
        "PyTorch": PyTorch(work),
    }
    if compiled:
        models["torch.compile"] = PyTorch(work, compiled=True)
    found = {name: Contender(model.epoch, model.work.examples) for name, model in models.items()}
    return found if work.on_images else found | {"scikit-learn": scikit_learn(work)}


def matmul_peak() -> float:
    """The most floating-point operations a second that a large product was seen to reach."""
    size = 1536 if jax.default_backend() == "cpu" else 8192
    a = np.random.default_rng(0).random((size, size), np.float32)
    ours, theirs, multiply = jnp.asarray(a), torch.from_numpy(a), jax.jit(jnp.matmul)
    products = {"jax": Contender(lambda: multiply(ours, ours).block_until_ready(), 2 * size**3)}
    if jax.default_backend() == "cpu":
        products["torch"] = Contender(lambda: theirs @ theirs, 2 * size**3)
    return float(np.max(list(race(products, 8).values())))


def training(workloads: dict[str, Workload], rounds: int, compiled: bool) -> dict[str, Speeds]:
    """Print each contender's pace, and jaxnet's over the fastest peer's."""
    peak, results, paces, ratios = matmul_peak(), {}, [], []
    for name, work in workloads.items():
        print(f"Racing: {name}", flush=True)
        speeds = results[name] = race(contenders(work, compiled and name in MAIN), rounds)
        usual = {who: float(np.median(speed)) for who, speed in speeds.items()}
        paces.append(
            [name, *(f"{usual[w]:,.0f}" if w in usual else "" for w in ("jaxnet", *PEERS))]
        )
        best = max(usual.keys() - {"jaxnet"}, key=usual.__getitem__)
        over = [spread(speeds["jaxnet"] / speeds[peer]) for peer in (best, "PyTorch")]
        ratios.append([name, best, *over, f"{usual['jaxnet'] * work.flops() / peak:.0%}"])
    style.table(["examples a second", "jaxnet", *PEERS], paces)
    style.table(["jaxnet's speed", "fastest peer", "over it", "over PyTorch", "of peak"], ratios)
    print(f"Medians of {rounds} rounds, with ranges. The matmul peak is {peak / 1e9:.0f} GFLOP/s.")
    return results


def draw(results: dict[str, Speeds]) -> None:
    """Chart jaxnet's speed over each peer's."""
    figure, axes = plt.subplots(figsize=(style.WIDTH, 5))
    for i, (peer, marker) in enumerate(zip(PEERS, "osD^v", strict=True)):
        places = [row for row, speeds in enumerate(results.values()) if peer in speeds]
        ratios = np.array([s["jaxnet"] / s[peer] for s in results.values() if peer in s])
        if places:
            middle, rows = np.median(ratios, 1), np.array(places) + 0.14 * (i - 2)
            reach = middle - ratios.min(1), ratios.max(1) - middle
            axes.errorbar(middle, rows, xerr=reach, fmt=marker, lw=1, label=peer)
    axes.axvline(1, color=style.BLACK, lw=1)
    axes.set(xscale="log", xlabel="jaxnet's speed over the peer's (right of 1, jaxnet is faster)")
    axes.set_xticks(ticks := [1, 2, 5, 10, 20, 50], map(str, ticks))
    axes.set_yticks(range(len(results)), results)
    axes.invert_yaxis()
    figure.legend(loc="outside upper center", ncols=len(PEERS))
    style.save(figure, "speed")


def checking(rounds: int) -> None:
    """Print how long each checker takes."""
    with jax.enable_x64(True):
        speeds = race(checkers(), rounds)
    ours = speeds["check_objective"]
    style.table(
        ["400-25-10, float64", "seconds", "check_objective's speed over it"],
        ([name, 1 / np.median(speed), spread(ours / speed)] for name, speed in speeds.items()),
    )


def other_costs(workloads: dict[str, Workload], rounds: int) -> None:
    """Print memory, and the effect of more data."""
    rows = []
    for name, work in workloads.items():
        ours, theirs = costs.temporaries(work)
        copies = costs.data_copies(replace(work, examples=60_000))
        slowdown = spread(costs.slowdown(work, rounds))
        rows.append([name, ours / 1e6, theirs / 1e6, f"{copies:.2f}", slowdown])
    headers = ["jaxnet, MB", "jax.grad, MB", "data copies", "time per example at 10× the data"]
    style.table(["temporaries", *headers], rows)


def main() -> None:
    """Run the parts that are asked for."""
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # leave a GPU room for PyTorch
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--part", choices=PARTS, action="append", help="default: all")
    parser.add_argument("--only", default="", help="only workloads whose name holds this text")
    parser.add_argument("--rounds", type=int, default=7, help="default: %(default)s")
    parser.add_argument("--seed", type=int, default=0, help="of the interfaces' networks")
    parser.add_argument("--no-compile", action="store_true", help="leave torch.compile out")
    options = parser.parse_args()
    workloads = {name: work for name, work in (MAIN | OTHERS).items() if options.only in name}
    models = {name: work for name, work in sequences.MODELS.items() if options.only in name}
    spread = [work for work in drawn(options.seed) if options.only in str(work)]
    large = {name: work for name, work in on_gpu.WORKLOADS.items() if options.only in name}
    if not (workloads or models or spread or large):
        names = [
            *MAIN,
            *OTHERS,
            *sequences.MODELS,
            *on_gpu.WORKLOADS,
            *map(str, drawn(options.seed)),
        ]
        parser.error(f"--only is {options.only!r}, expected part of one of {names}")
    if options.rounds < 1:
        parser.error(f"--rounds is {options.rounds}, expected at least 1")
    if (busy := psutil.cpu_percent(1)) > 20:  # PyTorch's threads would suffer most
        parser.exit(1, f"error: the CPU is {busy:.0f}% busy, expected an idle machine\n")

    packages = ", ".join(f"{name} {version(name)}" for name in ("jax", "torch", "scikit-learn"))
    print(f"{packages}; {jax.devices()[0].device_kind}, {psutil.cpu_count()} cores")
    parts = options.part or PARTS
    if "interfaces" in parts and spread:
        interfaces.main(spread, options.rounds)
    if "training" in parts and workloads:
        results = training(workloads, options.rounds, not options.no_compile)
        if not (options.only or options.no_compile):
            draw(results)
    if "sequences" in parts and models:
        sequences.pace(models, options.rounds)
    if "memory" in parts and models:
        sequences.memory(models)
    if "streams" in parts:
        streaming.main(options.rounds)
    if "checking" in parts:
        checking(min(options.rounds, 3))
    if "costs" in parts and workloads:
        main_ones = {name: work for name, work in workloads.items() if name in MAIN}
        other_costs(main_ones, min(options.rounds, 3))
    if "waiting" in parts:
        waiting.main(min(options.rounds, 3))
    if "gpu" in parts and large:
        if jax.default_backend() == "gpu":
            on_gpu.main(large, options.rounds)
        else:
            print("JAX finds no GPU, so that part is left out.")


if __name__ == "__main__":
    main()
