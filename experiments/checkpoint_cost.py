"""What does `fit(..., checkpoint=folder)` cost? Shares of one profiled call, for three sizes."""

import cProfile
import pstats
import tempfile
from typing import Any

import jax
import numpy as np
import optax
import rich
from rich.table import Table

import jaxnet as jn
from jaxnet.train.checkpoints.folder import Checkpoint
from jaxnet.train.checkpoints.identity import Identity

CASES = [
    ((4, 8, 10), 16, None, 400_000),
    ((784, 128, 10), 60_000, 64, 25),
    ((784, 2048, 2048, 10), 64, None, 600),
]


def measure(sizes: tuple[int, ...], count: int, batch_size: int | None, epochs: int) -> list[str]:
    """One row of the table, from training with Adam on random data."""
    random = np.random.default_rng(0)
    data = jax.device_put(
        (random.random((count, sizes[0]), np.float32), random.integers(sizes[-1], size=count))
    )
    hidden = [layer for size in sizes[1:-1] for layer in (jn.Dense(size), jn.Relu())]
    net = jn.chain(*hidden, jn.Dense(sizes[-1]))
    objective = jn.Objective(net, jn.SoftmaxCrossEntropy())
    descent = jn.Descent(objective, optax.adam(1e-4), batch_size=batch_size)
    run = descent.init(net.init(jax.random.key(0), data[0][:1]), jax.random.key(1))

    jn.fit(descent, run, data, epochs=1, progress=False)  # compiles
    with tempfile.TemporaryDirectory() as folder, cProfile.Profile() as profile:
        jn.fit(descent, run, data, epochs=epochs, checkpoint=folder, progress=False)

    def seconds(function: Any) -> float:
        code, stats = function.__code__, vars(pstats.Stats(profile))["stats"]
        return float(stats[code.co_filename, code.co_firstlineno, code.co_name][3])

    recognising, saving = seconds(Identity.__init__), seconds(Checkpoint.save)
    training = seconds(jn.fit) - recognising - saving
    return [
        "-".join(map(str, sizes)),
        f"{count:,}",
        f"{1000 * training / epochs:.3g} ms",
        f"{training:.1f} s",
        f"{saving / training:.1%}",
        f"{recognising:.2f} s",
    ]


def main() -> None:
    """Print the table."""
    table = Table("network", "examples", "epoch", "training", "saving", "recognising, once")
    for case in CASES:
        table.add_row(*measure(*case))
    rich.print(table)


if __name__ == "__main__":
    main()
