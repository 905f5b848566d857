"""A GPT out of jaxnet's layers, and text from one."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array

import jaxnet as jn
from jaxnet.core.validate import printable

DEVIATION = 0.02
"""Of the starting weights, as in GPT-2."""


def gpt(
    vocabulary: int,
    length: int,
    width: int,
    layers: int,
    heads: int,
    *,
    bias: bool = True,
    approximate_gelu: bool = False,
    dropout: float = 0.0,
) -> jn.Tied:
    """GPT-2's design: a norm before each branch, learned positions and a tied head."""
    normal = jax.nn.initializers.normal(DEVIATION)
    # Each layer adds two branches to one sum, whose variance should not grow with the depth.
    into_sum = jax.nn.initializers.normal(DEVIATION / math.sqrt(2 * layers))
    norm = "norm", jn.LayerNorm(bias=bias)
    attention = jn.Attention(
        heads, causal=True, bias=bias, dropout=dropout, w_init=normal, out_init=into_sum
    )
    drop = [jn.Dropout(dropout)] if dropout else []
    mlp = (
        ("up", jn.Dense(4 * width, bias=bias, w_init=normal)),
        ("gelu", jn.Gelu(approximate=approximate_gelu)),
        ("down", jn.Dense(width, bias=bias, w_init=into_sum)),
    )
    block = jn.chain(
        ("mix", jn.Residual(jn.chain(norm, ("attention", attention), *drop))),
        ("mlp", jn.Residual(jn.chain(norm, *mlp, *drop))),
    )
    net = jn.chain(
        ("tokens", jn.Embedding(vocabulary, width, w_init=normal)),
        ("places", jn.Positions(length, w_init=normal)),
        *drop,
        *((f"block_{i}", block) for i in range(layers)),
        norm,
        ("head", jn.Dense(vocabulary, bias=False)),
    )
    return jn.tie(net, "head/w", to="tokens/w", transpose=True)


def continued(
    net: jn.Layer, params: Any, prompt: Sequence[int], length: int, temperature: float, key: Array
) -> Iterator[int]:
    """The tokens after `prompt`, each drawn given the last `length`. At 0, the likeliest."""

    @jax.jit
    def draw(params: Any, window: Array, last: Array, key: Array) -> Array:
        logits = net(params, window[None])[0, last]
        return jax.random.categorical(key, logits / temperature) if temperature else logits.argmax()

    tokens = list(prompt)
    while True:
        # Causal attention ignores what follows, so zeros can fill the window to one shape.
        window = tokens[-length:]
        filled = np.pad(window, (0, length - len(window)))
        tokens.append(
            int(draw(params, filled, len(window) - 1, jax.random.fold_in(key, len(tokens))))
        )
        yield tokens[-1]


def as_text(text: str) -> str:
    """`text` with any control character but a newline or a tab spelt out, for a terminal."""
    return "".join(c if c in "\n\t" else printable(c) for c in text)
