"""Does the checker catch five wrong rules from tutorials, and would training have shown them?"""

from typing import Any

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
from jax import Array

import jaxnet as jn
from experiments import style
from experiments.sweep import accuracy, even_digits, sweep
from jaxnet.layers.losses import FLOOR

EPOCHS = 20


class DoubledTanh(jn.Tanh):
    """tanh′ = 2(1 − y)(1 + y)."""

    def backward(self, params: Any, saved: Array, dy: Array) -> tuple[Any, Array]:
        return {}, dy * 2 * (1 - saved) * (1 + saved)


class DiagonalSoftmax(jn.Softmax):
    """dx = dy · y(1 − y), as if each output depended on one input."""

    def backward(self, params: Any, saved: Array, dy: Array) -> tuple[Any, Array]:
        return {}, dy * saved * (1 - saved)


class OneTermEntropy(jn.BinaryCrossEntropy):
    """dy = −t / y, without the term for 1 − t."""

    def backward(self, saved: Any, dlosses: Array) -> Array:
        _, y, t = saved
        return jnp.divide(-dlosses[:, None] * t, jnp.maximum(y, FLOOR))


class FlippedError(jn.MeanSquaredError):
    """dy ∝ t − y."""

    def backward(self, saved: Any, dlosses: Array) -> Array:
        return -super().backward(saved, dlosses)


class PayAllTies(jn.Layer):
    """2×2 max pooling that sends dy wherever x equals y."""

    def forward(self, params: Any, x: Array, mode: jn.Mode) -> tuple[Array, Any]:
        y = jn.MaxPool(2)(params, x)
        return y, (x, y)

    def backward(self, params: Any, saved: Any, dy: Array) -> tuple[Any, Array]:
        x, y = saved
        y, dy = (a.repeat(2, 1).repeat(2, 2) for a in (y, dy))
        return {}, jnp.where(x == y, dy, 0)


def mlp(loss: jn.Loss, tanh: jn.Layer, *ending: jn.Layer) -> jn.Objective:
    """A 64-32-10 network."""
    return jn.Objective(jn.chain(jn.Flatten(), jn.Dense(32), tanh, jn.Dense(10), *ending), loss)


def cnn(pool: jn.Layer) -> jn.Objective:
    """A convolution with four filters, pooled."""
    net = jn.chain(jn.Conv(4, 3), jn.Relu(), pool, jn.Flatten(), jn.Dense(10))
    return jn.Objective(net, jn.SoftmaxCrossEntropy())


CASES = {  # with the right rule, and with the wrong one
    "tanh doubled": [mlp(jn.SoftmaxCrossEntropy(), tanh) for tanh in (jn.Tanh(), DoubledTanh())],
    "softmax diagonal": [
        mlp(jn.CrossEntropy(), jn.Tanh(), end) for end in (jn.Softmax(), DiagonalSoftmax())
    ],
    "no (1 − t) term": [
        mlp(loss, jn.Tanh(), jn.Sigmoid()) for loss in (jn.BinaryCrossEntropy(), OneTermEntropy())
    ],
    "sign flipped": [mlp(loss, jn.Tanh()) for loss in (jn.MeanSquaredError(), FlippedError())],
    "pool pays all ties": [cnn(pool) for pool in (jn.MaxPool(2), PayAllTies())],
}


def train(objective: jn.Objective, data: Any, test: Any) -> Any:
    """The training loss and the test accuracy in percent, with axes (seed, epoch)."""

    def measure(params: Any) -> Any:
        return objective(params, data), 100 * accuracy(objective.net, params, test)

    found = sweep(
        objective, data, measure, rates=np.array([0.3]), seeds=3, epochs=EPOCHS, batch_size=64
    )
    return [array[0] for array in found]


def main() -> None:
    """Check each wrong rule on eight digits, then train with it and with the right one."""
    (x, y), (x_test, y_test) = even_digits()
    x, t = x.reshape(-1, 8, 8, 1), np.eye(10, dtype=np.float32)[y]
    test = x_test.reshape(-1, 8, 8, 1), y_test
    figure, grid = plt.subplots(2, 5, sharex=True, sharey="row", figsize=(style.WIDTH, 4.4))
    rows = []
    for (name, (right, wrong)), (losses, scores) in zip(CASES.items(), grid.T, strict=True):
        params = wrong.net.init(jax.random.key(0), x[:1])
        report = jn.check_objective(wrong, params, (x[:8], t[:8]), raises=False)
        print(f"{name}\n{report}\n")
        rows.append([name, report.verdict])
        for objective, label, line in ((right, "right rule", "-"), (wrong, "wrong rule", "--")):
            loss, score = train(objective, (x, t), test)
            style.band(losses, np.arange(EPOCHS + 1), loss.clip(max=1e6), label, line)
            style.band(scores, np.arange(EPOCHS + 1), score, label, line)
            rows[-1] += [f"{np.median(loss[:, -1]):.3g}", f"{np.median(score[:, -1]):.1f}%"]
        losses.set(title=name, yscale="log", ylim=(1e-2, 1e3))
        scores.set(xlabel="epoch", ylim=(0, 100))
    grid[0, 0].set_ylabel("training loss")
    grid[1, 0].set_ylabel("test accuracy, %")
    grid[0, 0].legend()
    style.table(["rule", "verdict", "right: loss", "accuracy", "wrong: loss", "accuracy"], rows)
    style.save(figure, "wrong_rules")


if __name__ == "__main__":
    main()
