"""Train a 784-256-10 network on Fashion-MNIST.

The last 5,000 training images are held out: judge a change of settings by those, with --no-test.
"""

import math
import time

import jax
import optax

import jaxnet as jn
from experiments.fashion_options import options_and_data
from experiments.style import table

NET = jn.chain(jn.Flatten(), jn.Dense(256), jn.Relu(), jn.Dense(10))
EPOCHS, BATCH_SIZE, PEAK_RATE, L2 = 20, 128, 0.1, 1e-4


def main(argv: list[str] | None = None) -> None:
    """Print the accuracy on the training, validation and test images."""
    options, sets = options_and_data(__doc__, EPOCHS, argv)
    x, _ = sets["train"]
    steps = options.epochs * math.ceil(len(x) / BATCH_SIZE)
    rate = optax.warmup_cosine_decay_schedule(0, PEAK_RATE, steps // 10, steps)
    objective = jn.Objective(NET, jn.SoftmaxCrossEntropy(), L2)
    descent = jn.Descent(objective, optax.sgd(rate, momentum=0.9), batch_size=BATCH_SIZE)
    init_key, run_key = jax.random.split(jax.random.key(options.seed))
    run = descent.init(NET.init(init_key, x[:1]), run_key)
    began = time.perf_counter()
    run, _ = jn.fit(
        descent, run, sets["train"], epochs=options.epochs, validation=sets["validation"]
    )
    print(f"{options.epochs} epochs took {time.perf_counter() - began:.1f} s, with compilation.")

    rows = []
    for name, examples in sets.items():
        scores = jn.evaluate(objective, run, examples, metrics={"accuracy": jn.accuracy})
        rows.append([name, f"{len(examples[1]):,}", f"{scores['accuracy']:.2%}"])
    table(["images", "count", "accuracy"], rows)


if __name__ == "__main__":
    main()
