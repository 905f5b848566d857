"""What can a network learn, or show, when one backward rule is wrong on purpose?"""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
from jax import Array
from jax.flatten_util import ravel_pytree

import jaxnet as jn
from experiments import style
from experiments.sweep import accuracy, even_digits, sweep

UNITS, EPOCHS, SEEDS, RATE, SHOWN = 64, 40, 5, 0.2, 8


@dataclass(frozen=True)
class FeedbackAlignment(jn.Dense):
    """dx = dy·Bᵀ, for a fixed random B in place of w."""

    def backward(self, params: Any, saved: Array, dy: Array) -> tuple[Any, Array]:
        feedback = self.w_init(jax.random.key(0), params["w"].shape, jnp.float32)
        return super().backward(params | {"w": feedback}, saved, dy)


@dataclass(frozen=True)
class StraightThroughSign(jn.Layer):
    """y = ±1, but dx = dy where |x| ≤ 1, as if y were x clipped to [−1, 1]."""

    def forward(self, params: Any, x: Array, mode: jn.Mode) -> tuple[Array, Array]:
        return jnp.sign(x), x

    def backward(self, params: Any, saved: Array, dy: Array) -> tuple[Any, Array]:
        return {}, jnp.where(abs(saved) <= 1, dy, 0)


@dataclass(frozen=True)
class GuidedRelu(jn.Relu):
    """Only positive gradients pass."""

    def backward(self, params: Any, saved: Array, dy: Array) -> tuple[Any, Array]:
        return super().backward(params, saved, jnp.maximum(dy, 0))


NET = jn.chain(jn.Dense(UNITS), jn.Relu(), jn.Dense(10))
SWAPS: dict[str, dict[str, jn.Layer]] = {
    "backpropagation": {},
    "feedback alignment": {"dense_1": FeedbackAlignment(10)},
    "straight-through sign": {"relu_0": StraightThroughSign()},
    "guided backpropagation": {"relu_0": GuidedRelu()},
}
SMOOTHED = {"straight-through sign": NET.replace(relu_0=jn.Tanh())}
"""A sign's true gradient is zero and has no direction, so tanh's stands in for it."""


def train(net: jn.Layer, reference: jn.Layer, data: Any, test: Any) -> Any:
    """The test accuracy, the first layer's cosine and the parameters, with axes (seed, epoch)."""
    objective = jn.Objective(net, jn.SoftmaxCrossEntropy())

    def measure(params: Any) -> Any:
        hand, true = (
            ravel_pytree(grad(params, data)["dense_0"])[0]
            for grad in (objective.grad, jax.grad(jn.Objective(reference, objective.loss)))
        )
        cosine = hand @ true / (jnp.linalg.norm(hand) * jnp.linalg.norm(true))
        return accuracy(net, params, test), cosine, params

    rates = np.array([RATE])
    found = sweep(objective, data, measure, rates=rates, seeds=SEEDS, epochs=EPOCHS, batch_size=64)
    return jax.tree.map(lambda array: array[0], found)


def saliency(net: jn.Layer, params: Any, x: Any, labels: Any) -> Any:
    """What the backward rules make of the right class's logit, at the input."""
    _, saved = net.forward(params, x, jn.Mode())
    return net.backward(params, saved, jax.nn.one_hot(labels, 10))[1]


def main() -> None:
    """Train a 64-64-10 network on digits with each rule, and check the rule where it ends."""
    data, test = even_digits()
    maps = ["input", "gradient of the right logit", "guided backpropagation"]
    figure, axes = plt.subplot_mosaic([["accuracy", "cosine", name] for name in maps])
    rows, trained, epochs = [], {}, np.arange(EPOCHS + 1)
    for (name, swap), line in zip(SWAPS.items(), style.LINES, strict=True):
        net = NET.replace(**swap)
        right, cosine, params = train(net, SMOOTHED.get(name, net), data, test)
        trained[name] = jax.tree.map(lambda array: array[0, -1], params)
        report = jn.check_layer(net, trained[name], data[0][:64], inexact=list(swap))
        own = next((f"{r.cosine:.2f}" for r in report.rows if r.verdict == "inexact"), "exact")
        first = f"{np.median(cosine[:, -1]):.2f}" + (" to tanh's" if name in SMOOTHED else "")
        rows.append([name, f"{np.median(right[:, -1]):.1%}", own.replace("nan", "none"), first])
        style.band(axes["accuracy"], epochs, right, name, line)
        style.band(axes["cosine"], epochs, cosine, name, line)
    axes["accuracy"].set(xlabel="epoch", title=f"Test accuracy, {SEEDS} seeds", ylim=(0, 1))
    axes["cosine"].set(
        xlabel="epoch", title="First layer's cosine to the gradient\n(for the sign, to tanh's)"
    )
    axes["accuracy"].legend(loc=(0.15, 0.5))

    x, labels = (array[:SHOWN] for array in test)
    nets = NET, NET.replace(**SWAPS["guided backpropagation"])
    pictures = [x, *(saliency(net, trained["backpropagation"], x, labels) for net in nets)]
    for name, picture in zip(maps, pictures, strict=True):
        tiles = np.reshape(picture / np.abs(picture).max(1, keepdims=True), (-1, 8, 8))
        tiles = np.pad(tiles, [(0, 0), (0, 0), (0, 1)], constant_values=np.nan)
        axes[name].imshow(np.hstack(list(tiles)), cmap="RdBu_r", vmin=-1, vmax=1)
        axes[name].set_title(name.capitalize())
        axes[name].axis("off")
    style.table(["rule", "test accuracy", "rule's cosine", "first layer's cosine"], rows)
    style.save(figure, "learning_rules")


if __name__ == "__main__":
    main()
