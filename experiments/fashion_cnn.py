"""Train a network with two convolutions and batch norm on Fashion-MNIST.

The last 5,000 training images are held out: judge a change of settings by those, with --no-test.
"""

import math
import time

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


def augmented(images: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Each image moved by up to `SHIFT` pixels each way, and half of them mirrored."""
    padded = np.pad(images, [(0, 0), (SHIFT, SHIFT), (SHIFT, SHIFT), (0, 0)])
    crops = np.lib.stride_tricks.sliding_window_view(padded, images.shape[1:3], (1, 2))
    down, across = rng.integers(2 * SHIFT + 1, size=(2, len(images)))
    moved = np.moveaxis(crops[np.arange(len(images)), down, across], 1, -1)
    mirrored = rng.random((len(images), 1, 1, 1)) < 0.5
    return np.asarray(np.where(mirrored, moved[:, :, ::-1], moved))


def accuracy(run: jn.Run, examples: Examples) -> float:
    """The share of `examples` that the network labels correctly."""
    images, labels = examples
    return float(np.mean(np.argmax(jn.predict(NET, run, images), -1) == labels))


def train(examples: Examples, validation: Examples, epochs: int, seed: int) -> jn.Run:
    """Train on freshly augmented images in each epoch, and print how it goes."""
    images, labels = examples
    targets = optax.smooth_labels(jax.nn.one_hot(labels, 10), SMOOTHING)
    steps = epochs * math.ceil(len(images) / BATCH_SIZE)
    rate = optax.warmup_cosine_decay_schedule(0, PEAK_RATE, steps // 10, steps)
    objective = jn.Objective(NET, jn.SoftmaxCrossEntropy(), L2)
    descent = jn.Descent(objective, optax.sgd(rate, 0.9, nesterov=True), batch_size=BATCH_SIZE)
    init_key, run_key = jax.random.split(jax.random.key(seed))
    run = descent.init(NET.init(init_key, images[:1]), run_key)

    rng, began = np.random.default_rng(seed), time.perf_counter()
    for epoch in range(1, epochs + 1):
        data = augmented(images, rng), targets
        run, history = jn.fit(descent, run, data, epochs=1, progress=False)
        print(
            f"epoch {epoch}/{epochs}: loss {history.loss[0]:.3f}, validation accuracy "
            f"{accuracy(run, validation):.2%}, {time.perf_counter() - began:.0f} s",
            flush=True,
        )
    return run


def main(argv: list[str] | None = None) -> None:
    """Print the validation accuracy after each epoch, and the test accuracy after the last."""
    options, sets = options_and_data(__doc__, EPOCHS, argv)
    run = train(sets["train"], sets["validation"], options.epochs, options.seed)
    if test := sets.get("test"):
        print(f"Test accuracy: {accuracy(run, test):.2%} of {len(test[1]):,} images")


if __name__ == "__main__":
    main()
