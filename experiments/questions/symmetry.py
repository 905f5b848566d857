"""What happens to hidden units that start with equal weights?"""

from typing import Any

import jax
import matplotlib.pyplot as plt
import numpy as np

import jaxnet as jn
from experiments import style
from experiments.sweep import accuracy, even_digits, sweep

UNITS, EPOCHS = 8, 60
STARTS: dict[str, Any] = {
    "zero": jax.nn.initializers.zeros,
    "constant 0.12": jax.nn.initializers.constant(0.12),
    "uniform in [−0.12, 0.12]": jn.symmetric_uniform(0.12),
}


def train(start: Any, data: Any, test: Any) -> Any:
    """The loss, the test accuracy and the hidden weights, with axes (seed, epoch)."""
    net = jn.chain(jn.Dense(UNITS, w_init=start), jn.Sigmoid(), jn.Dense(10, w_init=start))
    objective = jn.Objective(net, jn.SoftmaxCrossEntropy())

    def measure(params: Any) -> Any:
        return objective(params, data), accuracy(net, params, test), params["dense_0"]["w"]

    found = sweep(objective, data, measure, rates=np.ones(1), seeds=5, epochs=EPOCHS, batch_size=64)
    return [array[0] for array in found]


def main() -> None:
    """Train a 64-8-10 sigmoid network on digits from each start."""
    data, test = even_digits()
    figure, axes = plt.subplot_mosaic([["loss", name] for name in STARTS], width_ratios=[1, 1.4])
    rows = []
    for (name, start), line in zip(STARTS.items(), style.LINES, strict=False):
        loss, right, weights = train(start, data, test)
        final = weights[:, -1]
        apart = np.ptp(final, axis=-1).max()
        rows.append([name, np.median(loss[:, -1]), f"{np.median(right[:, -1]):.1%}", apart])
        style.band(axes["loss"], np.arange(EPOCHS + 1), loss, name, line)
        tiles = np.pad(
            final[0].T.reshape(-1, 8, 8), [(0, 0), (0, 0), (0, 1)], constant_values=np.nan
        )
        picture = axes[name].imshow(np.hstack(list(tiles)), cmap="RdBu_r", vmin=-3, vmax=3)
        axes[name].set_title(f"The {UNITS} hidden units, from {name}")
        axes[name].axis("off")
    figure.colorbar(picture, ax=[axes[name] for name in STARTS], label="weight after training")
    axes["loss"].set(xlabel="epoch", ylabel="training loss", ylim=0, title="Loss, 5 seeds")
    axes["loss"].legend()
    style.table(["start", "loss", "test accuracy", "largest gap between units"], rows)
    style.save(figure, "symmetry")


if __name__ == "__main__":
    main()
