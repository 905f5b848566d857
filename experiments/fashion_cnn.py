"""Train a network with two convolutions and batch norm on Fashion-MNIST.

The last 5,000 training images are held out: judge a change of settings by those, with --no-test.
"""

import math
import time
from collections.abc import Iterator

import jax
import numpy as np
import optax

import jaxnet as jn
from experiments.data import Examples
from experiments.fashion_options import options_and_data


def block(features: int, kernel: int) -> list[jn.Layer]:
    """Pooling comes first, which leaves batch norm a quarter of the pixels."""
    return [jn.Conv(features, kernel, bias=False), jn.MaxPool(2), jn.BatchNorm(), jn.Relu()]


NET = jn.chain(
    *block(32, 3),
    *block(64, 3),
    jn.Flatten(),
    jn.Dense(256, bias=False),
    jn.BatchNorm(),
    jn.Relu(),
    jn.Dropout(0.2),
    jn.Dense(10),
)
BATCH_SIZE, EPOCHS = 64, 40
PEAK_RATE, L2, SMOOTHING, SHIFT = 0.03, 5e-4, 0.1, 1
OBJECTIVE, METRICS = jn.Objective(NET, jn.SoftmaxCrossEntropy(), L2), {"accuracy": jn.accuracy}

PATIENCE = 20
"""The accuracy wanders while the rate is high, and gains most as it falls. So wait for long."""


def augmented(images: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Each image moved by up to `SHIFT` pixels each way, and half of them mirrored."""
    padded = np.pad(images, [(0, 0), (SHIFT, SHIFT), (SHIFT, SHIFT), (0, 0)])
    crops = np.lib.stride_tricks.sliding_window_view(padded, images.shape[1:3], (1, 2))
    down, across = rng.integers(2 * SHIFT + 1, size=(2, len(images)))
    moved = np.moveaxis(crops[np.arange(len(images)), down, across], 1, -1)
    mirrored = rng.random((len(images), 1, 1, 1)) < 0.5
    return np.asarray(np.where(mirrored, moved[:, :, ::-1], moved))


def train(examples: Examples, validation: Examples, epochs: int, seed: int) -> jn.Run:
    """Train on freshly augmented images in each epoch, and return the best run on `validation`."""
    images, labels = examples
    targets = np.asarray(optax.smooth_labels(jax.nn.one_hot(labels, 10), SMOOTHING))
    steps = epochs * math.ceil(len(images) / BATCH_SIZE)
    rate = optax.warmup_cosine_decay_schedule(0, PEAK_RATE, steps // 10, steps)
    descent = jn.Descent(OBJECTIVE, optax.sgd(rate, 0.9, nesterov=True), batch_size=BATCH_SIZE)
    init_key, run_key = jax.random.split(jax.random.key(seed))
    run = descent.init(NET.init(init_key, images[:1]), run_key)

    def batches(epoch: int) -> Iterator[Examples]:
        rng = np.random.default_rng([seed, epoch])
        order = rng.permutation(len(images))
        for rows in np.split(order, range(BATCH_SIZE, len(order), BATCH_SIZE)):
            yield augmented(images[rows], rng), targets[rows]

    def report(run: jn.Run, history: jn.History) -> None:
        accuracy = history.metrics["validation_accuracy"][-1]
        print(
            f"epoch {run.epoch}/{epochs}: loss {history.loss[-1]:.3f}, validation accuracy "
            f"{accuracy:.2%}, {time.perf_counter() - began:.0f} s",
            flush=True,
        )

    began = time.perf_counter()
    run, _ = jn.fit(
        descent,
        run,
        batches,
        epochs=epochs,
        validation=validation,
        metrics=METRICS,
        stop=jn.EarlyStopping(PATIENCE, "validation_accuracy"),
        on_epoch=report,
        progress=False,
    )
    return run


def main(argv: list[str] | None = None) -> None:
    """Print the validation accuracy after each epoch, and the test accuracy of the best."""
    options, sets = options_and_data(__doc__, EPOCHS, argv)
    run = train(sets["train"], sets["validation"], options.epochs, options.seed)
    print(f"Epoch {run.epoch} did best on the validation images.")
    if test := sets.get("test"):
        accuracy = jn.evaluate(OBJECTIVE, run, test, metrics=METRICS)["accuracy"]
        print(f"Test accuracy: {accuracy:.2%} of {len(test[1]):,} images")


if __name__ == "__main__":
    main()
