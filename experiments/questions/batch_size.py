"""How do full-batch, stochastic and mini-batch descent compare, each at its best rate?"""

import time
from typing import Any

import jax
import matplotlib.pyplot as plt
import numpy as np
import optax
from matplotlib.axes import Axes

import jaxnet as jn
from experiments import style
from experiments.sweep import best_rate, even_digits, seed_keys, sweep

KINDS = {"full batch": None, "batch 64": 64, "batch 10": 10, "stochastic": 1}
OBJECTIVE = jn.Objective(jn.chain(jn.Dense(32), jn.Relu(), jn.Dense(10)), jn.SoftmaxCrossEntropy())
RATES, SEEDS, EPOCHS = 2.0 ** np.arange(-8, 2), 3, 30
SECONDS, UPDATES = 0.2, 40


def against_time(descent: jn.Descent, data: Any) -> tuple[np.ndarray, np.ndarray]:
    """Seconds, and each seed's loss by then. The time is that of `fit`, once compiled."""
    starts = [descent.init(OBJECTIVE.net.init(key, data[0]), key) for key in seed_keys(SEEDS)]
    paces = []
    for _ in range(4):
        began = time.perf_counter()
        jn.fit(descent, starts[0], data, epochs=100, progress=False)
        paces.append((time.perf_counter() - began) / 100)
    epochs = np.unique(np.geomspace(1, max(1, SECONDS / min(paces)), 16).round().astype(int))
    losses = np.zeros((SEEDS, len(epochs)))
    for seed, run in enumerate(starts):
        for i, more in enumerate(np.diff(epochs, prepend=0)):
            run, _ = jn.fit(descent, run, data, epochs=more, progress=False)
            losses[seed, i] = jn.evaluate(OBJECTIVE, run, data)
    return epochs * min(paces), losses


def draw_path(axes: Axes, batch_size: int | None, colour: str) -> None:
    """The first updates of a straight line's slope and intercept, at a rate of 0.1."""
    rng = np.random.default_rng(0)
    x = rng.normal(0.5, 1, (64 * UPDATES, 1))
    y = 2 * x + 1 + rng.normal(0, 1.5, x.shape)
    line = jn.Objective(jn.Dense(1), jn.MeanSquaredError())
    descent = jn.Descent(line, optax.sgd(0.1), batch_size=batch_size)
    run = descent.init({"w": np.array([[-1.0]]), "b": np.array([2.5])}, jax.random.key(0))
    path = [run.params]
    for i in range(UPDATES):
        rows = slice(i * batch_size, (i + 1) * batch_size) if batch_size else slice(None)
        run, _ = descent.step(run, (x[rows], y[rows]))
        path.append(run.params)
    w, b = np.meshgrid(np.linspace(-1.5, 4, 40), np.linspace(-0.5, 4.5, 40))
    cost = np.mean((w[..., None] * x[:, 0] + b[..., None] - y[:, 0]) ** 2, -1)
    axes.contour(w, b, np.sqrt(cost - cost.min()), 8, colors="#BBBBBB", linewidths=0.7)
    axes.plot(*np.array([[p["w"].item(), p["b"].item()] for p in path]).T, ".-", c=colour, lw=1)
    axes.set(xlabel="slope", ylabel="intercept")
    axes.grid(False)


def main() -> None:
    """Train a 64-32-10 network on digits, and fit a straight line, in each way."""
    data = jax.device_put(even_digits()[0])
    layout: Any = [["epochs", "epochs", "time", "time"], list(KINDS)]
    figure, axes = plt.subplot_mosaic(layout, figsize=(style.WIDTH, 6), height_ratios=[1.7, 1])
    rows = []
    for (name, size), colour, line in zip(KINDS.items(), style.COLOURS, style.LINES, strict=False):
        losses = sweep(
            OBJECTIVE,
            data,
            lambda params: OBJECTIVE(params, data),
            rates=RATES,
            seeds=SEEDS,
            epochs=EPOCHS,
            batch_size=size,
        )
        best = best_rate(losses[..., -1])
        rate, loss = float(RATES[best]), losses[best]
        seconds, timed = against_time(jn.Descent(OBJECTIVE, optax.sgd(rate), batch_size=size), data)
        style.band(axes["epochs"], np.arange(EPOCHS + 1), loss, f"{name}, rate {rate:.2g}", line)
        style.band(axes["time"], seconds, timed, name, line)
        draw_path(axes[name], size, colour)
        axes[name].set_title(f"{name}: {UPDATES} updates", fontsize=10)
        rows.append([name, rate, 1e3 * seconds[0], np.median(loss[:, -1]), np.median(timed[:, -1])])
    axes["epochs"].set(xlabel="epoch", ylabel="training loss", yscale="log", title="By epoch")
    axes["time"].set(xlabel="seconds", xscale="log", yscale="log", title="By time")
    axes["time"].set_ylabel("training loss")
    axes["time"].legend(*axes["epochs"].get_legend_handles_labels(), loc="lower left")
    style.table(
        ["descent", "rate", "ms an epoch", f"loss at epoch {EPOCHS}", f"at {SECONDS} s"], rows
    )
    style.save(figure, "batch_size")


if __name__ == "__main__":
    main()
