"""Train a small GPT on characters by hand rules, with nanoGPT's recipe for a CPU or a GPU."""

import argparse
import hashlib
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import jax
import matplotlib.pyplot as plt
import numpy as np
import optax
import pooch

import jaxnet as jn
from experiments import style
from experiments.gpt import as_text, continued, gpt

URL = (
    "https://raw.githubusercontent.com/karpathy/char-rnn/"
    "6f9487a6fe5b420b7ca9afb0d7c078e37c1d1b4e/data/tinyshakespeare/input.txt"
)
SHA256 = "86c4e6aa9db7c042ec79f339dcb96d42b0075e16b8fc2e86bf0ca57e2dc565ed"


class Recipe(NamedTuple):
    """One of nanoGPT's, with the validation loss that it `published` for Tiny Shakespeare.

    Attributes:
        glimpse: How many windows of the validation text the curve is measured on, at most.
        overfits: Whether the published loss is that of the best round, and not of the last.
    """

    layers: int
    heads: int
    width: int
    length: int
    steps: int
    batch: int
    published: float
    glimpse: int
    dropout: float = 0.0
    mixed: bool = False
    overfits: bool = False


RECIPES = {
    "cpu": Recipe(4, 4, 128, 64, steps=2000, batch=12, published=1.88, glimpse=120),
    "gpu": Recipe(
        6,
        6,
        384,
        256,
        5000,
        64,
        published=1.4697,
        glimpse=500,
        dropout=0.2,
        mixed=True,
        overfits=True,
    ),
}

ROUND = 100
"""Steps between two points of the curve. `fit` counts each round as an epoch."""


def read(path: Path | None, length: int) -> str:
    """The user's text, or else Tiny Shakespeare by a download that is kept."""
    shortest = 2 * length  # a window to train on, and a few characters to validate
    if path is None:
        cache = pooch.os_cache("jaxnet")
        path = Path(pooch.retrieve(URL, f"sha256:{SHA256}", "tinyshakespeare.txt", cache))
    text = path.expanduser().read_text(encoding="utf-8-sig")
    if len(text) < shortest or len(set(text)) < 2:
        raise ValueError(
            f"it has {len(text)} characters of {len(set(text))} kinds, "
            f"expected at least {shortest} of at least 2 kinds"
        )
    return text


def windows(tokens: np.ndarray, length: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """A batch that asks for every token but the first just once. The padding has weight 0."""
    parts = tokens[:-1], tokens[1:], np.ones(len(tokens) - 1, bool)
    x, labels, weights = (np.pad(a, (0, -len(a) % length)).reshape(-1, length) for a in parts)
    return x, labels, weights


def optimizer(steps: int) -> Any:
    """AdamW with clipping. The rate warms up to 1e-3, then follows a cosine down to 1e-4."""
    rate = optax.warmup_cosine_decay_schedule(0, 1e-3, min(steps // 20, 100), steps, 1e-4)

    def matrices(params: Any) -> Any:
        return jax.tree.map(lambda leaf: leaf.ndim > 1, params)

    adamw = optax.adamw(rate, b1=0.9, b2=0.99, weight_decay=0.1, mask=matrices)
    return optax.chain(optax.clip_by_global_norm(1), adamw)


def train(
    objective: jn.Objective, tokens: np.ndarray, held: Any, recipe: Recipe, seed: int
) -> tuple[jn.Run, jn.History]:
    """Take the recipe's steps on windows at random offsets."""
    steps, length, rounds = recipe.steps, recipe.length, -(-recipe.steps // ROUND)

    def batches(epoch: int) -> Iterator[tuple[np.ndarray, ...]]:
        rng, count = np.random.default_rng([seed, epoch]), min(ROUND, steps - epoch * ROUND)
        for starts in rng.integers(len(tokens) - length, size=(count, recipe.batch, 1)):
            places = starts + np.arange(length)
            # A weight for each position makes the loss a mean over characters, and not a sum.
            yield tokens[places], tokens[places + 1], np.ones(places.shape, bool)

    descent = jn.Descent(objective, optimizer(steps), batch_size=recipe.batch)
    key = jax.random.key(seed)
    run = descent.init(objective.net.init(key, tokens[None, :length]), key)
    glimpse = tuple(part[:: -(-len(part) // recipe.glimpse)] for part in held)
    best = jn.EarlyStopping(patience=rounds) if recipe.overfits else None
    return jn.fit(descent, run, batches, epochs=rounds, validation=glimpse, stop=best)


def draw(history: jn.History, recipe: Recipe, name: str, is_published: bool) -> None:
    """Plot both losses. Only a published recipe gets a figure under its `name`."""
    figure, axes = plt.subplots()
    ends = np.minimum(ROUND * np.arange(1, len(history.loss) + 1), recipe.steps)
    axes.plot(ends, history.loss, ".-", label=f"training, mean of {ROUND} steps")
    axes.plot(ends, np.asarray(history.validation_loss), ".--", label="validation, on a sample")
    if is_published:
        axes.axhline(
            recipe.published, color=style.GREY, ls=":", label=f"nanoGPT's {recipe.published}"
        )
    axes.set(xlabel="step", ylabel="loss for each character")
    axes.legend()
    style.save(figure, name if is_published else "own_text")


def main() -> None:
    """Train on the first nine tenths of the text, and validate on the whole of the rest."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, help="a UTF-8 file; default: Tiny Shakespeare")
    parser.add_argument("--recipe", choices=RECIPES, default="cpu", help="default: %(default)s")
    parser.add_argument("--steps", type=int, help="default: the recipe's")
    parser.add_argument("--seed", type=int, default=0, help="default: %(default)s")
    options = parser.parse_args()
    usual = RECIPES[options.recipe]
    recipe = usual if options.steps is None else usual._replace(steps=options.steps)
    length = recipe.length
    if recipe.steps < 1 or options.seed < 0:
        parser.error("expected --steps of at least 1 and --seed of at least 0")
    try:
        text = read(options.text, length)
    except (OSError, ValueError) as error:
        problem = as_text(f"could not read {options.text or URL}: {error}")
        parser.exit(1, f"error: {problem}\nName a UTF-8 text file with --text.\n")

    alphabet = sorted(set(text))
    numbers = {character: number for number, character in enumerate(alphabet)}
    tokens = np.array([numbers[character] for character in text], np.int32)
    seen, unseen = np.split(tokens, [len(tokens) * 9 // 10])
    sizes = len(alphabet), length, recipe.width, recipe.layers, recipe.heads
    net: jn.Layer = gpt(*sizes, bias=False, dropout=recipe.dropout)
    net = jn.mixed(net) if recipe.mixed else net
    count = jn.summary(net, tokens[None, :length]).total
    print(f"{len(text):,} characters of {len(alphabet)} kinds; {count:,} parameters", flush=True)

    objective, held = jn.Objective(net, jn.SoftmaxCrossEntropy()), windows(unseen, length)
    run, history = train(objective, seen, held, recipe, options.seed)
    is_published = hashlib.sha256(text.encode()).hexdigest() == SHA256 and recipe == usual
    draw(history, recipe, "shakespeare" + "_gpu" * (options.recipe == "gpu"), is_published)
    sample = continued(net, run.params, [int(seen[0])], length, 0.8, run.key)
    print(as_text(f"\n{text[0]}{''.join(alphabet[token] for token in islice(sample, 400))}\n"))
    print(f"validation loss {jn.evaluate(objective, run, held, batch_size=64):.3f}")


if __name__ == "__main__":
    main()
