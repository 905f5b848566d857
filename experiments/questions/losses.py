"""Does a classifier learn faster by cross-entropy than by squared error, at tuned rates?"""

from typing import Any

import matplotlib.pyplot as plt
import numpy as np

import jaxnet as jn
from experiments import style
from experiments.sweep import accuracy, best_rate, even_digits, sweep

LAYERS = jn.Dense(32), jn.Relu(), jn.Dense(10)
OBJECTIVES = {
    "cross-entropy, softmax": jn.Objective(jn.chain(*LAYERS), jn.SoftmaxCrossEntropy()),
    "squared error, softmax": jn.Objective(jn.chain(*LAYERS, jn.Softmax()), jn.MeanSquaredError()),
    "squared error, sigmoid": jn.Objective(jn.chain(*LAYERS, jn.Sigmoid()), jn.MeanSquaredError()),
    "squared error, linear": jn.Objective(jn.chain(*LAYERS), jn.MeanSquaredError()),
}
RATES, EPOCHS = 2.0 ** np.arange(-4, 7), 30


def errors(objective: jn.Objective, train: Any, test: Any) -> Any:
    """The training and the test error in percent, with axes (rate, seed, epoch)."""

    def measure(params: Any) -> Any:
        return [100 * (1 - accuracy(objective.net, params, data)) for data in (train, test)]

    data = train[0], np.eye(10, dtype=np.float32)[train[1]]
    return sweep(objective, data, measure, rates=RATES, seeds=5, epochs=EPOCHS, batch_size=64)


def main() -> None:
    """Train a 64-32-10 network on digits. The best rate has the least mean training error."""
    train, test = even_digits()
    figure, (curves, tuning) = plt.subplots(1, 2)
    rows = []
    for (name, objective), line in zip(OBJECTIVES.items(), style.LINES, strict=True):
        trained, tested = errors(objective, train, test)
        mean = trained[..., 1:].mean(-1)
        best = best_rate(mean)
        style.band(curves, np.arange(EPOCHS + 1), tested[best], f"{name}: {RATES[best]:g}", line)
        style.band(tuning, RATES, mean.T, name, line)
        median = np.median(tested[best], 0)
        reached = np.flatnonzero(median <= 5)
        rows.append([name, RATES[best], reached[0] if len(reached) else "never", median[-1]])
    curves.set(xlabel="epoch", ylabel="test error, %", yscale="log", title="At the best rate")
    curves.legend(title="loss, output: rate")
    tuning.set(xlabel="rate", ylabel="mean training error, %", title="At every rate")
    tuning.set(xscale="log", yscale="log")
    for axes in (curves, tuning):
        axes.set_yticks([2, 5, 10, 20, 50, 100], ["2", "5", "10", "20", "50", "100"])
    style.table(["loss, output", "rate", "epochs to 5% test error", "final test error, %"], rows)
    style.save(figure, "losses")


if __name__ == "__main__":
    main()
