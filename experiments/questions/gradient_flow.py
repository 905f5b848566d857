"""How much gradient reaches the early layers, and which pixels does pooling pass it to?"""

from typing import Any

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
from jax import Array
from matplotlib.colors import LogNorm

import jaxnet as jn
from experiments import style
from experiments.data import digits
from experiments.sweep import seed_keys

DEPTH = 12
ACTIVATIONS = {"sigmoid": jn.Sigmoid(), "tanh": jn.Tanh(), "ReLU": jn.Relu()}
STARTS = {"variance 2 / fan-in (the default)": 1.0, "variance 1 / fan-in": 0.5**0.5}
POOLS = {
    "max 2×2": jn.MaxPool(2),
    "mean 2×2": jn.MeanPool(2),
    "max 3×3, stride 1": jn.MaxPool(3, stride=1),
    "pyramid 1, 2, 4": jn.PyramidPool((1, 2, 4)),
}


def network(activation: jn.Layer) -> jn.Chain:
    """Hidden layers of 64 units, then the ten outputs."""
    return jn.chain(*[jn.Dense(64), activation] * DEPTH, jn.Dense(10))


def gradient_sizes(activation: jn.Layer, seeds: Any, batch: Any) -> np.ndarray:
    """The norm of the gradient at each hidden layer's sums, with axes (start, seed, layer)."""
    objective = jn.Objective(network(activation), jn.SoftmaxCrossEntropy())

    def sizes(scale: Array, params: Any) -> Array:
        steps = objective.trace(jax.tree.map(lambda p: scale * p, params), batch)
        return jnp.array([jnp.linalg.norm(steps[f"dense_{i}"].doutput) for i in range(DEPTH)])

    grid = jax.jit(jax.vmap(jax.vmap(sizes, (None, 0)), (0, None)))
    return np.asarray(grid(jnp.array(list(STARTS.values())), seeds))


def received(pool: jn.Layer, image: np.ndarray) -> np.ndarray:
    """The gradient that each pixel gets when every output gets 1."""
    total = jax.grad(lambda x: jn.custom_vjp(pool)({}, x).sum())
    return np.asarray(jax.jit(total)(image[None, ..., None]))[0, ..., 0]


def main() -> None:
    """Trace untrained networks on 256 digits, and pool one digit."""
    (x, y), _ = digits()
    figure = plt.figure(figsize=(style.WIDTH, 5.6))
    top, bottom = np.array(figure.subfigures(2, 1, height_ratios=[1.5, 1]))
    panels, pictures = top.subplots(1, 2, sharey=True), bottom.subplots(1, 1 + len(POOLS))

    seeds = jax.vmap(network(jn.Relu()).init, (0, None))(seed_keys(10), x[:1])
    rows: list[list[object]] = []
    for (name, activation), line in zip(ACTIVATIONS.items(), style.LINES, strict=False):
        sizes = gradient_sizes(activation, seeds, (x[:256], y[:256]))
        for axes, start, size in zip(panels, STARTS, sizes, strict=True):
            style.band(axes, np.arange(DEPTH) + 1, size, name, line)
            axes.set(
                xlabel="hidden layer, from the input", yscale="log", title=f"Weights of {start}"
            )
        rows.append([name, *np.median(sizes[..., 0] / sizes[..., -1], 1)])
    panels[0].set_ylabel("norm of the gradient")
    panels[0].legend()
    style.table(["first layer / last", *STARTS], rows)

    image, rows = x[y == 3][0].reshape(8, 8), []
    pictures[0].imshow(image, cmap="gray_r")
    for axes, (name, pool) in zip(pictures[1:], POOLS.items(), strict=True):
        dx = received(pool, image)
        shown = axes.imshow(np.ma.masked_equal(dx, 0), cmap="Blues", norm=LogNorm(0.1, 9))
        rows.append([name, np.count_nonzero(dx), dx.max(), dx.sum()])
    for axes, name in zip(pictures, ["input", *POOLS], strict=True):
        axes.set(title=name, xticks=[], yticks=[])
        axes.spines[:].set_visible(True)
    bar = bottom.colorbar(shown, ax=pictures, label="gradient (white: none)", shrink=0.7)
    bar.set_ticks([0.25, 1, 3, 9], labels=["¼", "1", "3", "9"])
    style.table(["pooling", "pixels reached, of 64", "most on one pixel", "total"], rows)
    style.save(figure, "gradient_flow")


if __name__ == "__main__":
    main()
