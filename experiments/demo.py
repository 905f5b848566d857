"""Check a network's gradients, then train it on handwritten digits in three ways."""

import time

import jax
import numpy as np
import optax

import jaxnet as jn
from experiments.data import Splits, digits
from experiments.style import table

NET = jn.chain(jn.Dense(64), jn.Relu(), jn.Dense(10))
OBJECTIVE = jn.Objective(NET, jn.SoftmaxCrossEntropy(), l2=1e-4)
KINDS = {  # batch size, learning rate, epochs
    "full batch": (None, 0.5, 1000),
    "stochastic": (1, 0.01, 40),
    "mini-batch": (64, 0.3, 100),
}


def train(kind: str, data: Splits) -> tuple[float, float, float]:
    """The last epoch's loss, the test accuracy and the seconds, compilation included."""
    (batch_size, rate, epochs), (training, (x_test, y_test)) = KINDS[kind], data
    init_key, run_key = jax.random.split(jax.random.key(0))
    descent = jn.Descent(OBJECTIVE, optax.sgd(rate), batch_size=batch_size)
    run = descent.init(NET.init(init_key, x_test[:1]), run_key)
    began = time.perf_counter()
    run, history = jn.fit(descent, run, training, epochs=epochs)
    seconds = time.perf_counter() - began
    right = np.argmax(jn.predict(NET, run, x_test), -1) == y_test
    return float(history.loss[-1]), float(right.mean()), seconds


def main() -> None:
    """Print the gradient report and a table of the three runs."""
    data = (x, y), (x_test, _) = digits()
    print("Hand rules against jax.grad and finite differences, for a 64-64-10 network:")
    print(jn.check_objective(OBJECTIVE, NET.init(jax.random.key(0), x[:1]), (x[:8], y[:8])))

    print(f"\nTraining on {len(x):,} digits and testing on {len(x_test)} others:")
    rows = []
    for kind, (batch_size, rate, epochs) in KINDS.items():
        loss, accuracy, seconds = train(kind, data)
        rows.append([kind, batch_size or len(x), rate, epochs, loss, f"{accuracy:.1%}", seconds])
    table(["descent", "batch", "rate", "epochs", "loss", "test accuracy", "seconds"], rows)
    print("The seconds include compilation.")


if __name__ == "__main__":
    main()
