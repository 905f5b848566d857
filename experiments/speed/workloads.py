"""What is trained: ReLU classifiers on random data, the same for every contender."""

import math
from dataclasses import dataclass
from itertools import pairwise
from typing import Literal

import numpy as np

CLASSES, RATE = 10, 0.01

Weights = list[tuple[np.ndarray, np.ndarray]]


@dataclass(frozen=True)
class Workload:
    """One epoch of float32 training on softmax cross-entropy.

    Attributes:
        shape: One example's: `(features,)` or `(height, width, channels)`.
        hidden: The widths of the hidden dense layers.
        batch: Examples per update.
        examples: Examples per epoch, a multiple of `batch`.
        convs: `(features, kernel, padding)` of each convolution. ReLU and 2×2 max pooling follow.
        optimizer: Plain SGD, or Adam at a tenth of its rate.
    """

    shape: tuple[int, ...]
    hidden: tuple[int, ...]
    batch: int
    examples: int
    convs: tuple[tuple[int, int, Literal["SAME", "VALID"]], ...] = ()
    optimizer: Literal["sgd", "adam"] = "sgd"

    @property
    def rate(self) -> float:
        return RATE if self.optimizer == "sgd" else RATE / 10

    def data(self) -> tuple[np.ndarray, np.ndarray]:
        """Inputs from 0 to 1, and labels."""
        rng = np.random.default_rng(0)
        x = rng.random((self.examples, *self.shape), np.float32)
        return x, rng.integers(CLASSES, size=self.examples, dtype=np.int32)

    def weights(self) -> Weights:
        """The starting `(w, b)` of each layer, shaped as jaxnet shapes them."""
        rng, made = np.random.default_rng(1), []
        for shape, _ in self._layers():
            w = rng.normal(0, math.prod(shape[:-1]) ** -0.5, shape).astype(np.float32)
            made.append((w, np.zeros(shape[-1], np.float32)))
        return made

    def flops(self) -> int:
        """The textbook work for one example: y, dw and, after the first layer, dx."""
        products = [2 * math.prod(shape) * uses for shape, uses in self._layers()]
        return 3 * sum(products) - products[0]

    def _layers(self) -> list[tuple[tuple[int, ...], int]]:
        """The shape of each layer's weights, and how often one example uses them."""
        *sides, channels = self.shape
        found: list[tuple[tuple[int, ...], int]] = []
        for features, kernel, padding in self.convs:
            sides = [n if padding == "SAME" else n - kernel + 1 for n in sides]
            found.append(((kernel, kernel, channels, features), math.prod(sides)))
            sides, channels = [n // 2 for n in sides], features
        widths = (math.prod(sides) * channels, *self.hidden, CLASSES)
        return found + [(shape, 1) for shape in pairwise(widths)]


MAIN = {
    "MLP, batch 1": Workload((784,), (128,), 1, 2_000),
    "MLP, batch 10": Workload((784,), (128,), 10, 10_000),
    "MLP, batch 64": Workload((784,), (128,), 64, 32_000),
    "MLP, full batch": Workload((784,), (128,), 60_000, 60_000),
    "LeNet": Workload((28, 28, 1), (120, 84), 64, 4_096, ((6, 5, "SAME"), (16, 5, "VALID"))),
    "32-64 CNN": Workload((28, 28, 1), (128,), 64, 1_024, ((32, 3, "SAME"), (64, 3, "SAME"))),
}

OTHERS = {
    "deep MLP, batch 32": Workload((200,), (100, 100, 100, 100), 32, 32_000),
    "MLP, Adam, batch 128": Workload((784,), (256, 128), 128, 12_800, optimizer="adam"),
    "colour CNN, batch 32": Workload(
        (32, 32, 3), (64,), 32, 1_024, ((16, 3, "SAME"), (32, 3, "SAME"))
    ),
    "odd CNN, Adam, batch 50": Workload(
        (27, 23, 2), (40,), 50, 2_000, ((10, 5, "VALID"), (20, 3, "SAME")), "adam"
    ),
}
