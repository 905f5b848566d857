"""Train a 784-256-10 network on Fashion-MNIST.

The last 5,000 training images are held out: judge a change of settings by those, not by the test.
"""

import argparse
import math
import time

import jax
import numpy as np
import optax

import jaxnet as jn
from experiments.data import DataError, fashion_mnist
from experiments.style import table

NET = jn.chain(jn.Flatten(), jn.Dense(256), jn.Relu(), jn.Dense(10))
HELD_OUT, BATCH_SIZE, PEAK_RATE, L2 = 5000, 128, 0.1, 1e-4


def main(argv: list[str] | None = None) -> None:
    """Print the accuracy on the training, validation and test images."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", help="where the four files are, gzipped or unpacked")
    parser.add_argument("--epochs", type=int, default=20, help="default: %(default)s")
    parser.add_argument("--seed", type=int, default=0, help="default: %(default)s")
    options = parser.parse_args(argv)
    if options.epochs < 1:
        parser.error(f"--epochs is {options.epochs}, expected at least 1")
    try:
        (x, y), test = fashion_mnist(options.folder)
    except DataError as error:
        parser.exit(1, f"error: {error}\n")
    cut = len(x) - min(HELD_OUT, len(x) // 2)
    train, validation = (x[:cut], y[:cut]), (x[cut:], y[cut:])

    steps = options.epochs * math.ceil(cut / BATCH_SIZE)
    rate = optax.warmup_cosine_decay_schedule(0, PEAK_RATE, steps // 10, steps)
    objective = jn.Objective(NET, jn.SoftmaxCrossEntropy(), L2)
    descent = jn.Descent(objective, optax.sgd(rate, momentum=0.9), batch_size=BATCH_SIZE)
    init_key, run_key = jax.random.split(jax.random.key(options.seed))
    run = descent.init(NET.init(init_key, x[:1]), run_key)
    began = time.perf_counter()
    run, _ = jn.fit(descent, run, train, epochs=options.epochs, validation=validation)
    print(f"{options.epochs} epochs took {time.perf_counter() - began:.1f} s, with compilation.")

    rows = []
    for name, (images, labels) in {"train": train, "validation": validation, "test": test}.items():
        right = np.argmax(jn.predict(NET, run, images), -1) == labels
        rows.append([name, f"{len(labels):,}", f"{right.mean():.2%}"])
    table(["images", "count", "accuracy"], rows)


if __name__ == "__main__":
    main()
