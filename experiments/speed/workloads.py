"""What is raced: ReLU classifiers on random data, the same for every contender."""

import math
from dataclasses import dataclass
from typing import Any, Literal

import jax
import numpy as np

import jaxnet as jn
from jaxnet.core.layer import walk

CLASSES, RATE = 10, 0.01


@dataclass(frozen=True)
class Workload:
    """A network on softmax cross-entropy, with its data.

    Attributes:
        shape: One example's: `(features,)` or `(height, width, channels)`.
        hidden: The widths of the hidden dense layers.
        batch: Examples per update.
        examples: Examples per epoch, a multiple of `batch`.
        convs: `(features, kernel, padding)` of each convolution. ReLU and 2×2 max pooling follow.
        optimizer: Plain SGD, or Adam at a tenth of its rate.
        stages: For a ResNet, the width of each block. All but the first halve the image.
        mixed: Whether products are in bfloat16. All else is in float32.
    """

    shape: tuple[int, ...]
    hidden: tuple[int, ...]
    batch: int
    examples: int
    convs: tuple[tuple[int, int, Literal["SAME", "VALID"]], ...] = ()
    optimizer: Literal["sgd", "adam"] = "sgd"
    stages: tuple[int, ...] = ()
    mixed: bool = False

    @property
    def rate(self) -> float:
        return RATE if self.optimizer == "sgd" else RATE / 10

    @property
    def on_images(self) -> bool:
        return len(self.shape) == 3

    def __str__(self) -> str:
        kind = "ResNet" if self.stages else "CNN" if self.convs else "MLP"
        widths = "-".join(map(str, [*self.stages, *(conv[0] for conv in self.convs), *self.hidden]))
        kernel = f" of {self.convs[0][1]}×{self.convs[0][1]}" if self.convs else ""
        return f"{kind} {widths}{kernel} on {'×'.join(map(str, self.shape))}, batch {self.batch}"

    def net(self) -> jn.Chain:
        """The network, which the peers translate layer by layer."""
        layers = _resnet(self.stages, self.shape) if self.stages else []
        for features, kernel, padding in self.convs:
            layers += [jn.Conv(features, kernel, padding=padding), jn.Relu(), jn.MaxPool(2)]
        layers += [jn.Flatten()] * self.on_images
        for width in self.hidden:
            layers += [jn.Dense(width), jn.Relu()]
        return jn.chain(*layers, ("head", jn.Dense(CLASSES)))

    def data(self) -> tuple[np.ndarray, np.ndarray]:
        """Inputs from 0 to 1, and labels."""
        rng = np.random.default_rng(0)
        x = rng.random((self.examples, *self.shape), np.float32)
        return x, rng.integers(CLASSES, size=self.examples, dtype=np.int32)

    def weights(self) -> Any:
        """The starting parameters."""
        rng = np.random.default_rng(1)

        def draw(path: Any, leaf: Any) -> Any:
            if leaf.ndim == 1:
                return np.full(leaf.shape, path[-1].key == "scale", np.float32)
            return rng.normal(0, math.prod(leaf.shape[:-1]) ** -0.5, leaf.shape).astype(np.float32)

        shapes = jax.eval_shape(self.net().init, jax.random.key(0), self._example())
        return jax.tree.map_with_path(draw, shapes)

    def flops(self) -> int:
        """The textbook work for one example: y, dw and, after the first layer, dx."""
        layers = walk(self.net())
        products = [
            2 * math.prod(row.shape) * _fan_in(layers[row.name], row)
            for row in jn.summary(self.net(), self._example()).rows
            if row.kind in ("Conv", "Dense")
        ]
        return 3 * sum(products) - products[0]

    def _example(self) -> np.ndarray:
        return np.zeros((1, *self.shape), np.float32)


def _fan_in(layer: Any, row: Any) -> int:
    return int(row.parameters // layer.features - layer.bias)


def _resnet(stages: tuple[int, ...], shape: tuple[int, ...]) -> list[jn.Layer]:
    def normed(width: int, kernel: int, stride: int = 1) -> list[jn.Layer]:
        conv = jn.Conv(width, kernel, stride=stride, padding=kernel // 2, bias=False)
        return [conv, jn.BatchNorm()]

    layers = [*normed(stages[0], 3), jn.Relu()]
    for place, width in enumerate(stages):
        body = jn.chain(*normed(width, 3, 2 if place else 1), jn.Relu(), *normed(width, 3))
        shortcut = jn.chain(*normed(width, 1, 2))
        layers += [jn.Sum(body, shortcut) if place else jn.Residual(body), jn.Relu()]
    height, width = (-(-side // 2 ** (len(stages) - 1)) for side in shape[:2])
    return [*layers, jn.MeanPool((height, width))]


def drawn(seed: int) -> list[Workload]:
    """Two dense networks, and CNNs and ResNets on small and on large images, all with Adam."""
    rng = np.random.default_rng(seed)

    def one_of(*options: int) -> int:
        return int(rng.choice(options))

    def between(least: int, most: int) -> int:
        return int(rng.integers(least, most + 1))

    def dense(inputs: int, widths: tuple[int, ...], steps: int) -> Workload:
        hidden = tuple(one_of(*widths) for _ in range(between(1, 3)))
        batch = one_of(16, 32, 50, 64, 128)
        return Workload((inputs,), hidden, batch, steps * batch, optimizer="adam")

    def images(large: bool, resnet: bool, pixels: int) -> Workload:
        side = between(*((72, 112) if resnet else (112, 192)) if large else (24, 48))
        batch = one_of(2, 3, 4, 8) if large else one_of(16, 24, 32, 50, 64)
        shape, width = (side, side + one_of(0, 0, 7), 3), one_of(8, 16, 16, 24, 32)
        examples = batch * max(pixels // (batch * side**2), 4)
        if resnet:
            return Workload(shape, (), batch, examples, (), "adam", (width, 2 * width, 4 * width))
        kernel = one_of(3, 3, 5)
        convs: Any = (width, kernel, "SAME"), (2 * width, kernel, "SAME")
        return Workload(shape, (one_of(32, 64),), batch, examples, convs, "adam")

    return [
        dense(between(8, 100), (32, 48, 64, 100), 400),
        dense(between(500, 3072), (128, 256, 300, 512), 60),
        *(images(large, False, 800_000) for large in (False, True)),
        *(images(large, True, 250_000) for large in (False, True)),
    ]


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
